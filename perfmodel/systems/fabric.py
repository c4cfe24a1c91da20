"""The shape of an interconnect, without its rates: its levels, and where each rank sits."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array, Mask, Num, ceil, maximum, some, where

# Classes of link, each named for what it leads up from.
SCALE_UP_LINKS = ("scale_up", "board")
SCALE_OUT_LINKS = ("nic", "leaf", "spine")
LINKS = SCALE_UP_LINKS + SCALE_OUT_LINKS


class TorusRule(NamedTuple):
    """What decides the axes of a slice of any size."""

    shape: tuple[int, ...]  # empty for the squarest
    wraparound: bool | tuple[bool, ...] | None  # None for the chip's rule
    dimensions: int  # the chip's; 0 if it has none of its own
    wrap_multiple: int
    wraps_together: bool


class Fabric(NamedTuple):
    """All that routing depends on. Numbers may be arrays; with none, it is a cache key."""

    topology: str  # between nodes
    num_devices: Num
    node_size: Num
    mesh_peers: Num  # direct links of a GPU; 0 behind a switch
    board_size: Num  # 0 for one level of scale-up switch
    board_oversubscription: Num
    radix: Num
    tiers: Num  # 0 for the fewest that the radix allows
    leaf_nodes: Num
    pod_nodes: Num
    oversubscription: Num
    spine_oversubscription: Num
    cluster_nodes: Num  # 0 for those that the job needs
    scatter_seed: Num  # -1 for none
    rank_to_device: tuple[int, ...]
    graph_file: tuple[str, int] | None  # the path, and when it last changed
    degraded: tuple[tuple[str, float], ...]
    failed: tuple[str, ...]
    node_ranks: Num  # the first GPUs of each node get a rank, and the rest stay idle
    torus: TorusRule | None = None  # inside nodes
    switch_endpoints: Num = 0  # these four describe a dragonfly
    group_switches: Num = 0
    groups: Num = 0  # 0 for those that the cluster fills
    global_taper: Num = 1.0
    sites: int = 1  # that share `num_devices`; the fields above describe each
    wan_gbps: Num = 0.0
    wan_latency_ms: Num = 0.0

    def __hash__(self) -> int:
        return hash(self[:])

    @property
    def one_site(self) -> "Fabric":
        if self.sites == 1:
            return self
        devices = ceil(self.num_devices / self.sites)
        return self._replace(num_devices=devices, sites=1, wan_gbps=0.0, wan_latency_ms=0.0)

    @property
    def edited(self) -> bool:
        """Whether only its graph describes it."""
        return bool(self.graph_file or self.degraded or self.failed)

    @property
    def mapped(self) -> Mask:
        """Whether the ranks may take the nodes out of order, or pass over a switch's ports."""
        if self.topology == "dragonfly" and some(self.node_ranks < self.node_size):
            return True
        return bool(self.rank_to_device) or self.scatter_seed >= 0

    @property
    def cluster_devices(self) -> Num:
        """Those of `nodes`, for a batch."""
        reach = max(self.rank_to_device) + 1 if self.rank_to_device else self.num_devices
        return maximum(self.cluster_nodes, ceil(reach / self.node_ranks)) * self.node_size

    @property
    def has_cores(self) -> Mask:
        """Whether a tree has three tiers."""
        rails = self.node_size if self.topology == "rail" else 1
        leaves = ceil(self.cluster_devices / self.node_size / self.leaf_nodes) * rails
        needed = (self.spine_oversubscription > 1) | (leaves > self.radix)
        return (self.tiers == 3) | ((self.tiers == 0) & needed)

    @property
    def dragonfly(self) -> "Dragonfly":
        switches = ceil(self.cluster_devices / self.switch_endpoints)
        size = where(
            self.group_switches > 0, self.group_switches, ceil(switches / maximum(self.groups, 1))
        )
        groups = where(self.groups > 0, self.groups, ceil(switches / size))
        return Dragonfly(groups, size, self.switch_endpoints)

    @property
    def nodes(self) -> int:
        """Nodes of the whole cluster. The last one is whole, even if the job uses part of it."""
        if self.sites > 1:
            return self.sites * self.one_site.nodes
        highest = max(self.rank_to_device, default=int(self.num_devices) - 1)
        return max(int(self.cluster_nodes), highest // int(self.node_ranks) + 1)

    @property
    def without_idle(self) -> "Fabric":
        """A fabric with the same loads, in which rank r is on device r. A switch that serves whole
        nodes keeps the uplinks of their idle GPUs; a rail's switch has no idle GPU."""
        if self.edited or self.mapped or not some(self.node_ranks < self.node_size):
            return self
        used = self.node_ranks / self.node_size
        return self._replace(
            node_size=self.node_ranks,
            oversubscription=self.oversubscription * (used if self.topology == "fat_tree" else 1),
            spine_oversubscription=self.spine_oversubscription
            * (used if self.topology == "rail" else 1),
        )

    @property
    def leaves_to_join(self) -> int:
        """The leaves that must reach each other: those of one rail where rails stay apart."""
        rails = int(self.node_size) if self.topology == "rail" else 1
        return math.ceil(self.nodes / self.leaf_nodes) * rails

    @property
    def pods(self) -> "Tier":
        """The sets of spines. In two tiers, one pod holds every leaf."""
        level = levels(self)["spine"]
        if self.has_cores:
            return level
        nodes = math.ceil(self.nodes / self.leaf_nodes) * self.leaf_nodes
        return level._replace(devices=nodes * self.node_size)


class Dragonfly(NamedTuple):
    groups: Num
    switches: Num  # of a group
    endpoints: Num  # of a switch


class Tier(NamedTuple):
    """A tier of switches whose uplinks can be the bottleneck."""

    link: str
    devices: Num  # consecutive devices under one switch, or under one switch for each rail
    by_rail: bool
    oversubscription: Num  # against the GPUs' own links

    def switch_of(self, device: Array, node_size: int) -> Array:
        block = device // int(self.devices)
        return block * node_size + device % node_size if self.by_rail else block

    def uplink_share(self, node_size: int) -> float:
        """The rate of all of a switch's uplinks, as a multiple of one GPU's link."""
        return float(self.devices / (node_size if self.by_rail else 1) / self.oversubscription)


def levels(fabric: Fabric) -> dict[str, Tier]:
    """The tiers above the GPUs' own links. A pod's spines count as one switch."""
    size, topology = fabric.node_size, fabric.topology
    thinning = fabric.oversubscription * fabric.spine_oversubscription
    found = (
        Tier("board", fabric.board_size, False, fabric.board_oversubscription),
        Tier("leaf", fabric.leaf_nodes * size, topology != "fat_tree", fabric.oversubscription),
        Tier("spine", fabric.pod_nodes * size, topology == "rail_only", thinning),
    )
    if topology == "dragonfly":  # a group stands for a pod, and its global links for uplinks
        _, switches, endpoints = fabric.dragonfly
        group = Tier("spine", switches * endpoints, False, 1 / fabric.global_taper)
        found = found[0], Tier("leaf", endpoints, False, 1), group
    return {level.link: level for level in found}


def thin_levels(fabric: Fabric) -> list[Tier]:
    """The oversubscribed tiers. No other is ever busier than the tier below it."""
    ratios = fabric.board_oversubscription, fabric.oversubscription, fabric.spine_oversubscription
    thin = [some(ratio > 1) for ratio in ratios]
    thin[2] |= fabric.topology == "dragonfly"  # a detour takes two global links
    if not any(thin):
        return []
    return [level for level, keep in zip(levels(fabric).values(), thin, strict=True) if keep]


@lru_cache(maxsize=8)
def devices_of_ranks(fabric: Fabric) -> Array:
    """The device of each rank of the job."""
    if fabric.rank_to_device:
        return np.array(fabric.rank_to_device)
    if fabric.sites > 1:
        site = fabric.one_site
        firsts = np.arange(fabric.sites)[:, None] * site.nodes * int(site.node_size)
        return np.ravel(firsts + devices_of_ranks(site))[: int(fabric.num_devices)]
    node, place = np.divmod(np.arange(int(fabric.num_devices)), int(fabric.node_ranks))
    if fabric.scatter_seed >= 0:
        node = np.random.default_rng(int(fabric.scatter_seed)).permutation(fabric.nodes)[node]
    return np.asarray(node * int(fabric.node_size) + place)
