"""A cluster: its accelerator, how many there are, and what joins them."""

import math
import os
import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_serializer, model_validator

from perfmodel.arrays import Array, Num, ceil, collapsed, maximum, minimum, total, where
from perfmodel.config import (
    Amount,
    Batched,
    Config,
    Degree,
    Fraction,
    Items,
    Positive,
    Share,
    Word,
    parse,
    with_key,
    without_key,
)
from perfmodel.display import Displayed
from perfmodel.errors import ConfigError
from perfmodel.files import Source, mark_input, read_config
from perfmodel.systems import madmax_format
from perfmodel.systems.accelerators import Accelerator
from perfmodel.systems.checks import check_fabric, check_ranks_per_node, check_topology
from perfmodel.systems.fabric import Fabric, TorusRule, devices_of_ranks
from perfmodel.systems.network import Network
from perfmodel.systems.prices import Prices

USUAL_HOST_GIB = 256.0  # for each GPU, where a choice needs a size: a DGX H100 has 2 TiB for 8


class Utilisation(Config):
    """The flat shares of peak that the `madmax` cost model prices by. The defaults are ZionEX's
    (Hsia et al., ISCA 2024)."""

    flops_util: Batched[Fraction] = 0.705
    mem_bw_util: Batched[Fraction] = 0.836
    nvlink_util: Batched[Fraction] = 0.6667
    ibroce_util: Batched[Fraction] = 0.56
    ar_perc_intra: Batched[Share] = 0.2746
    nic_share: Batched[Positive] = 1.0
    """The share of nic_gbps_per_gpu that ibroce_util applies to: 0.5 where MAD-Max halves a rate
    that was one way already."""


class System(Displayed, Config):
    """A cluster."""

    name: str = ""
    type: Annotated[Literal["gpu"], Word] = "gpu"
    gpu: Accelerator
    """A catalogue name, or a datasheet."""
    num_devices: Batched[Degree]
    """GPUs in the job, or TPU chips; `num_gpus` means the same."""
    gpus_per_node: Batched[Degree] | None = None
    """GPUs that share one scale-up domain. Default: the GPU's `scaleup_domain`; on a torus, the
    slice: `network.shape`, or else as many of the job's chips as one torus holds."""
    gpus_per_host: Degree | None = None
    """GPUs of the job under one operating system. It is the node's size, unless the GPU's scale-up
    domain spans hosts."""
    nic_gbps_per_gpu: Batched[Positive] | None = None
    """Gbit/s, one way. Default: the GPU's `default_nic_gbps`."""
    network: Network = Field(default_factory=Network)
    price_per_gpu_hour: Batched[Amount] | None = None
    """Dollars, for this GPU: it lapses when a sweep or --set puts another in its place."""
    utilisation: Utilisation | None = None
    """For the `madmax` cost model. A MAD-Max file brings its own."""
    madmax_format: bool = False
    """Whether the system came from a file in MAD-Max's format."""
    note: str = ""
    host_memory_gib: Batched[Positive] | None = None
    """The second memory tier, per GPU: the host's, CXL's or Grace's. Default: large enough."""
    host_gbytes_per_s: Batched[Positive] | None = None
    """One GPU's link to that tier, one way. Default: the GPU's own."""
    host_update_gparams_per_s: Batched[Positive] | None = None
    """Billions of parameters that the CPU updates in a second, for each GPU. Default: a server
    CPU's, shared among the host's GPUs."""
    packing: Annotated[Literal["aligned", "dense"], Word] = "aligned"
    """In a rack, a scale-up domain of more than 8 GPUs. aligned: leave GPUs idle so that groups
    stay whole, such as 8 of 72. dense: give every GPU a rank."""
    ranks_per_node: Degree | None = None
    """GPUs of each node that get a rank. Default: by `packing`."""
    mtbf_gpu_hours: Batched[Positive] | None = None
    """GPU-hours between failures that stop the job. Default: nothing fails."""
    checkpoint_gbytes_per_s: Batched[Positive] | None = None
    """The rate at which the whole job writes a checkpoint. Default: it grows with the job, up to
    that of a large cluster's storage."""
    prices: Prices | None = None
    """Dollars and watts for each part, from which capital, power and cost follow: `illustrative`,
    or {"base": "illustrative"} with the keys that differ."""
    power_limit_w: Batched[Positive] | None = None
    """A cap on each GPU, as `nvidia-smi -pl` sets it. Kernels that would draw more run slower."""
    carbon_g_per_kwh: Batched[Amount] | None = None
    """Grams of CO2 for a kWh of its electricity. With it, results give carbon."""
    host_speed: Batched[Positive] | None = None
    """How fast its CPUs launch kernels and schedule requests, against a usual x86 server's.
    Default: the GPU's own, which is 1 unless it is sold with its CPU."""
    peer_access: bool | None = None
    """Whether PCIe cards read each other's memory, or must copy through the host. Default: the
    GPU's own, which is false for GeForce cards."""
    stage_gpus: (
        Annotated[tuple[Accelerator, ...], Field(min_length=1, max_length=256), Items] | None
    ) = None
    """In training, a GPU for each pipeline stage. It sets the task's `pp`, and layers are shared
    out so that the stages take equally long. `gpu` may then be left out."""

    untried = (*Config.untried, "gpu", "num_devices", "gpus_per_node", "nic_gbps_per_gpu")
    untried += ("price_per_gpu_hour", "madmax_format", "host_memory_gib")
    untried += ("host_gbytes_per_s", "host_update_gparams_per_s")
    untried += ("mtbf_gpu_hours", "checkpoint_gbytes_per_s", "gpus_per_host")
    untried += ("power_limit_w", "host_speed", "peer_access", "stage_gpus")

    @model_validator(mode="before")
    @classmethod
    def _gpu_of_first_stage(cls, data: Any) -> Any:
        stages = data.get("stage_gpus") if isinstance(data, dict) and "gpu" not in data else None
        if isinstance(stages, str):
            stages = re.split("[,;]", stages)
        return {**data, "gpu": stages[0]} if isinstance(stages, list | tuple) and stages else data

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if min(self.num_devices, self.node_size) > 1 and self.network.graph is None:
            _ = self.scaleup_bytes_per_s
        if self.ranks_per_node is not None and self.packing == "dense":
            raise ValueError("ranks_per_node and packing = dense both fill the nodes; give one")
        if self.stage_gpus and self.gpu not in self.stage_gpus:
            raise ValueError(
                f"gpu ({self.gpu.name}) differs from that of every stage, so would have no effect; "
                "give each datasheet in stage_gpus, and leave gpu out"
            )
        if self.peer_access is False and self.gpu.scaleup_kind != "pcie":
            raise ValueError(
                f"peer_access = false is for PCIe cards, and {self.gpu.name} has links of its own; "
                "leave it out, or set gpu.scaleup_kind to pcie and give gpu.scaleup_gbytes_per_s"
            )
        check_topology(self.topology, self.network, self.gpus_per_node, self.ranks_per_node)
        check_ranks_per_node(self.ranks_per_node, int(self.node_size), self.network)
        check_fabric(self.fabric, self.network)
        return self

    @classmethod
    def fixed_keys(cls, data: Mapping[str, Any]) -> Collection[str]:
        """An irregular fabric is built for one size at a time."""
        network = data.get("network") if isinstance(data.get("network"), Mapping) else None
        uneven = ("graph", "degraded", "failed", "slow_gpus", "rank_to_device", "scatter_seed")
        regular = not network or all(network.get(key) in (None, [], {}) for key in uneven)
        # So is a dragonfly of a stated size, which not every job fits.
        regular = regular and not (network and network.get("groups"))
        return ("gpus_per_node",) if regular else ("gpus_per_node", "num_devices")

    @field_serializer("stage_gpus")
    def _each_by_name(self, gpus: tuple[Accelerator, ...] | None) -> list[Any] | None:
        return None if gpus is None else list(map(self._name_or_changes, gpus))

    @field_serializer("gpu")
    def _name_or_changes(self, gpu: Accelerator) -> str | dict[str, Any]:
        """Write only what differs from the catalogue, so that a sweep can change the base."""
        if gpu.base is None:
            return gpu.given()
        changes = gpu.changes()
        return {"base": gpu.base, **changes} if changes else gpu.base

    @property
    def topology(self) -> str:
        network = self.network
        direct = network.graph is None and (network.shape or self.gpu.scaleup_kind == "torus")
        return network.topology or ("torus" if direct else "rail")

    @property
    def node_size(self) -> Num:
        if self.gpus_per_node is not None:
            return self.gpus_per_node
        if self.topology != "torus":
            host = self.gpus_per_host if self.gpu.gpus_per_host is None else None
            return _or(host, self.gpu.scaleup_domain)
        if self.network.shape:
            return math.prod(self.network.shape)
        # The domain of a chip that was built for switches says nothing of its largest torus.
        limited = self.gpu.scaleup_kind == "torus" and "scaleup_domain" in self.gpu.model_fields_set
        return minimum(self.site_devices, self.gpu.scaleup_domain) if limited else self.site_devices

    @property
    def site_devices(self) -> Num:
        sites = self.network.sites
        return self.num_devices if sites == 1 else ceil(self.num_devices / sites)

    @property
    def one_site(self) -> "System":
        if self.network.sites == 1:
            return self
        network = self.network.model_copy(update={"sites": 1})
        return self.model_copy(update={"num_devices": self.site_devices, "network": network})

    @property
    def stage_systems(self) -> list["System"]:
        """For each of `stage_gpus`, the whole system as if all its GPUs were of that kind."""
        shared = {"stage_gpus": None, "gpus_per_node": self.node_size}
        kinds = {x: self.model_copy(update={**shared, "gpu": x}) for x in self.stage_gpus or ()}
        return [kinds[gpu] for gpu in self.stage_gpus or ()]

    def peak_flops(self, dtype: str) -> Num:
        """Return one GPU's: the mean, where the stages' differ."""
        if not self.stage_gpus:
            return self.gpu.peak_flops(dtype)
        return total(gpu.peak_flops(dtype) for gpu in self.stage_gpus) / len(self.stage_gpus)

    @property
    def node_ranks(self) -> Num:
        return _or(self.ranks_per_node, self.node_size)

    @property
    def nic_bytes_per_s(self) -> Num:
        gbps = self.gpu.default_nic_gbps if self.nic_gbps_per_gpu is None else self.nic_gbps_per_gpu
        return gbps * 1e9 / 8

    @property
    def host_bytes_per_s(self) -> Num:
        return _or(self.host_gbytes_per_s, self.gpu.host_gbytes_per_s) * 1e9

    @property
    def cpu_speed(self) -> Num:
        return _or(self.host_speed, self.gpu.host_speed)

    @property
    def copies_through_host(self) -> bool:
        """Whether the GPUs of a node reach each other only by way of the host's memory."""
        direct = self.gpu.peer_access if self.peer_access is None else self.peer_access
        return not direct and self.gpu.scaleup_kind == "pcie"

    @property
    def ranks_per_host(self) -> Num:
        in_node = minimum(self.num_devices, self.node_ranks)
        return minimum(in_node, _or(self.gpus_per_host or self.gpu.gpus_per_host, in_node))

    @property
    def scaleup_bytes_per_s(self) -> Num:
        if self.gpu.scaleup_gbytes_per_s is None:
            raise ConfigError(
                f"gpu {self.gpu.name} has no link rate; give gpu.scaleup_gbytes_per_s (one way)"
            )
        return self.gpu.scaleup_gbytes_per_s * 1e9

    @property
    def slowest_gpu_speed(self) -> Num:
        """The speed of the job's slowest GPU, as a share of a healthy one's."""
        return self.slowest_speed(1, 1, 0, 0)

    def slowest_speed(self, stages: Num, stride: Num, first: Num, last: Num) -> Num:
        """Return that among the ranks of some stages of a pipeline, which lie `stride` apart."""
        if not self.network.slow_gpus:
            return 1.0
        fabric, slow = self.fabric, self.network.slow_gpus
        arrays = {k: v for k, v in fabric._asdict().items() if isinstance(v, np.ndarray)}

        @cache
        def slow_ranks(*row: Any) -> tuple[Array, Array]:
            devices = devices_of_ranks(fabric._replace(**dict(zip(arrays, row, strict=True))))
            ranks = np.flatnonzero(np.isin(devices, list(slow)))
            return ranks, np.array([slow[device] for device in devices[ranks].tolist()])

        @cache
        def slowest(stages: float, stride: float, first: float, last: float, *row: Any) -> float:
            ranks, speeds = slow_ranks(*row)
            stage = ranks // max(stride, 1) % max(stages, 1)
            return float(speeds.min(where=(first <= stage) & (stage <= last), initial=1.0))

        speeds = np.vectorize(slowest, [float])(stages, stride, first, last, *arrays.values())
        return np.asarray(speeds) if speeds.ndim else float(speeds)

    @property
    def fabric(self) -> Fabric:
        """The interconnect's shape, with every default filled in."""
        net, gpu, size = self.network, self.gpu, self.node_size
        ports = net.radix / 2
        on_torus = self.topology == "torus"
        topology = "fat_tree" if on_torus else self.topology
        filled = maximum(ports // size, 1) if topology == "fat_tree" else ports
        if topology == "rail_only" and net.tiers is None and net.nodes_per_pod is None:
            # A rail that fits one switch needs no uplinks, so all of its ports face the nodes.
            nodes = maximum(ceil(self.site_devices / self.node_ranks), _or(net.cluster_nodes, 0))
            filled = collapsed(where(nodes <= net.radix, net.radix, ports))
        leaf_nodes = _or(net.nodes_per_leaf, filled)
        rails = size if topology == "rail" else 1  # leaves that a node has in its pod
        # A node larger than the GPU's mesh needs switches.
        mesh = gpu.scaleup_kind == "mesh" and not on_torus and size <= gpu.scaleup_domain
        chip = gpu.torus_dimensions or 0, gpu.torus_wrap_multiple, gpu.torus_wraps_together
        return Fabric(
            topology=topology,
            num_devices=self.num_devices,
            node_size=size,
            mesh_peers=mesh * (gpu.scaleup_domain - 1),
            board_size=_or(net.gpus_per_board, 0),
            board_oversubscription=net.board_oversubscription,
            radix=net.radix,
            tiers=_or(net.tiers, 0 if net.nodes_per_pod is None else 3),
            leaf_nodes=leaf_nodes,
            pod_nodes=_or(net.nodes_per_pod, leaf_nodes * maximum(ports // rails, 1)),
            oversubscription=net.oversubscription,
            spine_oversubscription=net.spine_oversubscription,
            cluster_nodes=_or(net.cluster_nodes, 0),
            scatter_seed=_or(net.scatter_seed, -1),
            rank_to_device=net.rank_to_device or (),
            graph_file=None if net.graph is None else (net.graph, _changed_at(net.graph)),
            degraded=tuple(net.degraded.items()),
            failed=net.failed,
            node_ranks=self.node_ranks,
            torus=TorusRule(net.shape or (), net.wraparound, *chip) if on_torus else None,
            switch_endpoints=_or(net.endpoints_per_switch, net.radix // 4),
            group_switches=_or(net.switches_per_group, 0 if net.groups else net.radix // 2),
            groups=_or(net.groups, 0),
            global_taper=net.global_taper,
            sites=net.sites,
            wan_gbps=0.0 if net.sites == 1 else _or(net.wan_gbps, 0.0),
            wan_latency_ms=0.0 if net.sites == 1 else net.wan_latency_ms,
        )

    @property
    def plain_fabric(self) -> Fabric:
        """The fabric of a batch's first row."""
        row: list[Any] = [v.item(0) if isinstance(v, np.ndarray) else v for v in self.fabric]
        return Fabric(*row)


def _or(value: Num | None, default: Num) -> Num:
    return default if value is None else value


def _changed_at(path: str) -> int:
    try:
        return Path(path).stat().st_mtime_ns
    except (OSError, ValueError) as error:
        raise ConfigError(f"network.graph = {path!r}: cannot be read: {error}") from None


def load_system(source: Source | System) -> System:
    """A system from a preset name, a path or a dict, in perfmodel's format or MAD-Max's."""
    if isinstance(source, System):
        return source
    data, origin = read_config("system", source)
    data = _without_nulls(data)
    if not data.keys().isdisjoint(madmax_format.KEYS):
        data = madmax_format.translated(data, origin)
    data = _with_nic_share(data, origin)
    network = data.get("network")
    if isinstance(network, Mapping) and isinstance(network.get("graph"), str | os.PathLike):
        folder = Path() if isinstance(source, Mapping) else Path(origin).parent
        data["network"] = {**network, "graph": str((folder / network["graph"]).absolute())}
    system = parse(System, data, origin)
    if system.network.graph is not None:
        mark_input(Path(system.network.graph))  # its reading may have been cached
    return system


class _OlderRate(Config):
    default_nic_gbps: Positive | None


def _with_nic_share(data: dict[str, Any], origin: str) -> dict[str, Any]:
    """Migrate a stored system whose `utilisation` has a NIC rate of its own for MAD-Max's costs."""
    shares = data.get("utilisation")
    if not (isinstance(shares, dict) and "default_nic_gbps" in shares):
        return data
    older = parse(_OlderRate, {"default_nic_gbps": shares["default_nic_gbps"]}, origin)
    data = without_key(data, "utilisation.default_nic_gbps")
    if older.default_nic_gbps is None or "nic_gbps_per_gpu" in data:
        return data
    gbps = parse(System, data, origin).gpu.default_nic_gbps
    return with_key(data, "utilisation.nic_share", older.default_nic_gbps / gbps)


def with_system_keys(data: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a system's keys with some (dotted) ones changed. A price belongs to a GPU, so it is
    dropped if the changes put another GPU in its place and give no price."""
    changed = dict(data)
    for path, value in changes.items():
        changed = with_key(changed, path, value)
    if changes.get("stage_gpus") and not any(x.partition(".")[0] == "gpu" for x in changes):
        stale = {"gpu", "price_per_gpu_hour"} - changes.keys()  # the stages' GPUs replace it
        return {key: value for key, value in changed.items() if key not in stale}
    replaces_gpu = not changes.keys().isdisjoint(("gpu", "gpu.base"))
    if replaces_gpu and "price_per_gpu_hour" in data.keys() - changes.keys():
        swapped = dict(data)
        for path in sorted(changes.keys() & {"gpu", "gpu.base"}):
            swapped = with_key(swapped, path, changes[path])
        if _datasheet(data) not in (None, _datasheet(swapped)):
            del changed["price_per_gpu_hour"]
    return changed


def _datasheet(data: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the figures of the GPU in a system's keys, however it is spelled; None without one."""
    try:
        gpu = load_system(data).gpu if "gpu" not in data else parse(Accelerator, data["gpu"], "gpu")
    except ConfigError:
        return None
    return gpu.model_dump(exclude={"name", "note", "source"})


def _without_nulls(data: Mapping[str, Any]) -> dict[str, Any]:
    """A null leaves a key of the system or of its network to its default."""
    given = {key: value for key, value in data.items() if value is not None}
    if isinstance(given.get("network"), Mapping):
        given["network"] = _without_nulls(given["network"])
    return given
