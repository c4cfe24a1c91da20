"""Route flows on the graph, split evenly at each hop among the links on shortest paths."""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, dijkstra

from perfmodel.arrays import Array, scalar
from perfmodel.errors import ConfigError
from perfmodel.systems.cluster import System
from perfmodel.systems.dragonfly import LOCAL_HOPS, detour, groups_spanned, spread_over
from perfmodel.systems.fabric import LINKS, SCALE_UP_LINKS, Fabric, devices_of_ranks
from perfmodel.systems.flows import Flows, crossing, relay, together, without_local
from perfmodel.systems.graphs import LINK_MARK, devices_in, link_class, torus_in, working_graph
from perfmodel.systems.neighbours import along_axes, in_ring_order
from perfmodel.systems.patterns import Pattern, Shape, Spread, spread_of, traffic

_TREE_DEPTH = 4  # GPU, NIC, leaf and one more: deeper trees are routed like any other part
_DETOUR = 64  # hops that a network path would rather take than pass through a GPU
_MESH = 0.75  # GPUs are a mesh, perhaps with faults, if more than this share of pairs are linked
_MOST_SOURCES = 64  # from which latencies are searched; more are sampled evenly
_BLOCK = 2**21  # destinations x links worked on at once


class Plane:
    """The scale-up links, or the network's. Arcs are links in one direction.

    Most of a fabric is trees that hang from a small core: a GPU on its NIC on its leaf. All that
    leaves a subtree takes its one uplink, so only the core needs shortest paths.
    """

    def __init__(self, tail: Array, head: Array, hops: Array, gpus: Array, vertices: int) -> None:
        self.tail, self.head, self.vertices = tail, head, vertices
        self.twin = np.roll(np.arange(len(tail)), len(tail) // 2)
        part = connected_components(self._matrix(np.arange(len(tail)), hops), directed=False)[1]
        self.part_of = np.unique(part[gpus], return_inverse=True)[1]

        self.layers: list[tuple[Array, Array]] = []  # each device's subtree; the subtrees' uplinks
        self.core, self.root_of = np.arange(len(tail)), gpus
        for _ in range(_TREE_DEPTH):
            self._prune()
        self.hops, self.costs = hops[self.core], self._matrix(self.core, hops)
        # Parts do not meet, so one column of the traffic matrix serves a destination in each.
        self.roots = np.unique(self.root_of)
        self.column_of = np.zeros(vertices, dtype=int)
        self.column_of[self.roots] = _places(part[self.roots])
        self._distances: dict[int, Array] = {}

    def loads(self, flows: Flows) -> Array:
        """Bytes on each arc."""
        loads = np.zeros(len(self.tail))
        if not len(flows.senders.device):
            return loads
        for subtree_of, uplinks in self.layers:
            leaving, arriving = crossing(flows, subtree_of, self.vertices)
            loads[uplinks] = leaving[self.tail[uplinks]]
            loads[self.twin[uplinks]] = arriving[self.tail[uplinks]]
        if len(self.core):
            loads[self.core] = self._core_loads(flows)
        return loads

    def _matrix(self, arcs: Array, values: Array) -> Any:
        return csr_array((values[arcs], (self.tail[arcs], self.head[arcs])), (self.vertices,) * 2)

    def _prune(self) -> None:
        """Fold each vertex that has one link into its neighbour."""
        tail, head = self.tail[self.core], self.head[self.core]
        degree = np.bincount(tail, minlength=self.vertices)
        uplinks = self.core[(degree[tail] == 1) & ((degree[head] > 1) | (tail < head))]
        if len(uplinks):
            self.layers.append((self.root_of, uplinks))
            parent = np.arange(self.vertices)
            parent[self.tail[uplinks]] = self.head[uplinks]
            self.root_of = parent[self.root_of]
            self.core = np.setdiff1d(self.core, [uplinks, self.twin[uplinks]])

    def _core_loads(self, flows: Flows) -> Array:
        senders, receivers = flows
        size = (flows.bundles, self.vertices)
        sent = csr_array((senders.weight, (senders.bundle, self.root_of[senders.device])), size)
        column = self.column_of[self.root_of[receivers.device]]
        wanted = csr_array((receivers.weight, (receivers.bundle, column)), size).tocsc()

        used, ends = np.unique([self.tail[self.core], self.head[self.core]], return_inverse=True)
        tail, head = ends.reshape(2, -1)
        arcs = np.arange(len(tail))
        out_of, into = (
            csr_array((np.ones(len(arcs)), (end, arcs)), (len(used), len(arcs)))
            for end in (tail, head)
        )
        sent, loads = sent[:, used].T, np.zeros(len(arcs))
        columns = np.unique(column)
        for block in np.array_split(
            columns, min(1 + len(columns) * len(arcs) // _BLOCK, len(columns))
        ):
            distance = np.stack([self._distance(c, used) for c in block.tolist()], axis=1)
            onward = distance[tail] == distance[head] + self.hops[:, None]
            share = onward / np.maximum(out_of @ onward, 1)[tail]
            waiting = (sent @ wanted[:, block]).toarray()
            while (moving := waiting[tail] * share).any():
                loads += moving.sum(axis=1)
                waiting = into @ moving
        return loads

    def _distance(self, column: int, used: Array) -> Array:
        """Hops from each vertex of the core to this column's destination; -1 if it has none."""
        if column not in self._distances:
            targets = self.roots[self.column_of[self.roots] == column]
            hops = dijkstra(self.costs, indices=targets, min_only=True)[used]
            self._distances[column] = np.where(np.isfinite(hops), hops, -1).astype(np.int32)
        return self._distances[column]


class Wiring:
    """A graph as arrays."""

    def __init__(self, fabric: Fabric) -> None:
        graph = working_graph(fabric)
        self.names = list(graph)
        self.kinds = [kind for _, kind in graph.nodes(data="kind")]
        index = {name: i for i, name in enumerate(self.names)}
        links = list(graph.edges(data=True))
        self.ends = np.array([(index[a], index[b]) for a, b, _ in links], dtype=int).reshape(-1, 2)
        classes = [link_class(self.kinds[a], self.kinds[b]) for a, b in self.ends.tolist()]
        self.classes = np.array(classes, dtype=str)
        self.scale_up = np.isin(self.classes, SCALE_UP_LINKS)
        self.own_rate = np.array(["gbytes_per_s" in data for *_, data in links], dtype=bool)
        self.latency_us = np.array([data.get("latency_us", 0.0) for *_, data in links])
        self.speed = np.array([data.get("speed", 1.0) for *_, data in links])
        # Bytes per second for a link with its own rate, else a multiple of the system's rate.
        self.capacity = self.speed * [
            data["gbytes_per_s"] * 1e9 if "gbytes_per_s" in data else data.get("share", 1.0)
            for *_, data in links
        ]

        self.gpus = np.array([index[name] for name in devices_in(graph)])
        at_gpu = np.isin(self.ends, self.gpus)
        direct = at_gpu.all(axis=1)
        hops = np.where(at_gpu.any(axis=1) & ~self.scale_up, _DETOUR, 1)
        self.inside, self.between = (self._plane(m, hops) for m in (self.scale_up, ~self.scale_up))
        self.node_of = self.inside.part_of
        self.rail_of = _places(self.node_of)
        island = self.between.part_of
        reached = np.bincount(np.unique([island, self.node_of], axis=1)[0])
        self.island_of = np.where(reached > 1, np.cumsum(reached > 1) - 1, -1)[island]

        self.torus = torus_in(graph)
        sizes = np.bincount(self.node_of)
        dense = direct.sum() > _MESH * (sizes * (sizes - 1) / 2).sum()
        self.mesh = bool(direct.any() and not self.torus and (dense or not fabric.graph_file))
        self.group_of = np.array([group for _, group in graph.nodes("dragonfly_group", -1)])
        groups = self.group_of[self.ends]
        self.adaptive = (groups >= 0).all(axis=1)  # a dragonfly's links between switches
        self.is_global = self.adaptive & (groups[:, 0] != groups[:, 1])
        self.classes = np.where(self.is_global, "spine", self.classes)
        # Where equals are linked to each other, some orders of a ring are better than others.
        kinds = np.array(self.kinds)[self.ends]
        peers = (kinds[:, 0] == kinds[:, 1]) & ~self.adaptive
        self.seeks_ring = bool((peers & ~(self.scale_up & bool(self.mesh or self.torus))).any())

    def tour_costs(self) -> Any:
        """A ring visits all of a node before it leaves."""
        a, b = self.ends.T
        cost = np.tile(np.where(self.scale_up, 1.0, len(self.names)), 2)
        return csr_array((cost, (np.r_[a, b], np.r_[b, a])), (len(self.names),) * 2)

    def switch_of_devices(self) -> Array:
        """The vertex of each device's switch in a dragonfly; its own, if it has none."""
        switch = np.where(self.group_of >= 0, np.arange(len(self.names)), -1)
        tail, head = self.between.tail, self.between.head
        for _ in ("nic", "gpu"):
            reached = (switch[tail] >= 0) & (switch[head] < 0)
            switch[head[reached]] = switch[tail[reached]]
        return np.where(switch[self.gpus] >= 0, switch[self.gpus], self.gpus)

    def _plane(self, chosen: Array, hops: Array) -> Plane:
        a, b = self.ends[chosen].T
        tail, head = np.concatenate([a, b]), np.concatenate([b, a])
        return Plane(tail, head, np.tile(hops[chosen], 2), self.gpus, len(self.names))

    def bytes_per_s(self, system: System) -> Array:
        """Each link's rate."""
        rates = np.where(self.own_rate, 1.0, scalar(system.nic_bytes_per_s))
        if (relative := self.scale_up & ~self.own_rate).any():
            rates[relative] = scalar(system.scaleup_bytes_per_s)
        return np.asarray(rates * self.capacity)

    def link_name(self, link: int) -> str:
        return LINK_MARK.join(self.names[end] for end in self.ends[link])


@lru_cache(maxsize=2)
def wiring(fabric: Fabric) -> Wiring:
    return Wiring(fabric)


@lru_cache(maxsize=32)
def link_loads(shape: Shape, fabric: Fabric, pattern: Pattern) -> Array:
    """Bytes on each link, per byte of the pattern: a row for each direction."""
    wires = wiring(fabric)
    members = devices_of_ranks(fabric)[shape.members()]
    if pattern == "ring" and wires.seeks_ring:
        members = in_ring_order(members, wires.gpus, wires.tour_costs())
    inside, between = traffic(members, pattern, wires.node_of, wires.rail_of, wires.mesh)
    if wires.torus:
        _check_whole(wires, members, wires.torus.chips)
        inside = along_axes(members, inside, pattern, wires.torus)
    if between.bundles:
        if wires.island_of.any():
            relayed, between = relay(between, wires.node_of, wires.island_of)
            inside = together(inside, relayed)
        between = without_local(between, wires.node_of)
    loads = np.zeros((2, len(wires.ends)))
    loads[:, wires.scale_up] = wires.inside.loads(inside).reshape(2, -1)
    loads[:, ~wires.scale_up] = wires.between.loads(between).reshape(2, -1)
    if wires.adaptive.any():
        _route_adaptively(loads, wires, between, members, pattern)
    loads[loads < 1e-12] = 0  # what is left where bundles cancel
    return loads


def _check_whole(wires: Wiring, members: Array, chips: int) -> None:
    cut = wires.node_of[members] != wires.node_of[members // chips * chips]
    if cut.any():
        device = members[cut][0]
        raise ConfigError(
            f"network: the torus is disconnected: no path joins device {device} to device "
            f"{device // chips * chips}; restore a link (network.failed, network.graph)"
        )


def _route_adaptively(
    loads: Array, wires: Wiring, flows: Flows, members: Array, pattern: Pattern
) -> None:
    """Replace the loads between a dragonfly's switches, which shortest paths would crowd."""
    switch, local = wires.switch_of_devices(), wires.adaptive & ~wires.is_global
    group_of = wires.group_of + 1  # 0 for a device with no way out
    groups = len(np.unique(wires.group_of[wires.group_of >= 0]))
    attached = np.where(group_of[switch] > 0, np.arange(len(switch)), 0)
    nearest = np.maximum.accumulate(attached)  # such a device counts with its neighbour
    hops = detour(groups, groups_spanned(group_of[switch[nearest]][members]), pattern)
    for links, part_of, times in (
        (local, np.arange(len(group_of)), LOCAL_HOPS),
        (wires.is_global, group_of, hops),
    ):
        ends, capacity = part_of[wires.ends[links]], wires.capacity[links]
        loads[:, links] = times * spread_over(flows, part_of[switch], ends, capacity)


def routed_spread(shape: Shape, fabric: Fabric) -> Spread:
    return spread_of(wiring(fabric).node_of[devices_of_ranks(fabric)[shape.members()]])


@lru_cache(maxsize=2**10)
def path_latency_us(shape: Shape, fabric: Fabric, neighbours: bool) -> list[float]:
    """Return the links' own latencies on the longest way between two ranks of a group: from each
    to the next, and unless only `neighbours` talk, from the first to all."""
    wires = wiring(fabric)
    if not wires.latency_us.any():
        return [0.0]
    size, (a, b), free = (len(wires.names),) * 2, wires.ends.T, wires.latency_us == 0
    # Vertices that are joined with no latency count as one, which leaves few to search from.
    joined = csr_array((np.ones(free.sum()), (a[free], b[free])), size)
    part = connected_components(joined, directed=False)[1]
    members = part[wires.gpus[devices_of_ranks(fabric)[shape.members()]]]
    starts = [members[:, :-1], *(() if neighbours else (members[:, :1],))]
    pairs = np.hstack([np.reshape(np.broadcast_arrays(x, members[:, 1:]), (2, -1)) for x in starts])
    sources = np.unique(pairs[0])
    sources = sources[:: 1 + len(sources) // _MOST_SOURCES]
    pairs = pairs[:, np.isin(pairs[0], sources)]
    costs = csr_array((np.maximum(wires.latency_us, 1e-12), (a, b)), size)
    vertex = np.unique(part, return_index=True)[1]
    found = dijkstra(costs, directed=False, indices=vertex[sources])
    found = found[np.searchsorted(sources, pairs[0]), vertex[pairs[1]]]
    return [float(found.max(where=np.isfinite(found), initial=0.0))]


def class_loads(shape: Shape, fabric: Fabric, pattern: Pattern) -> list[float]:
    """For each class, the worst load of links at the system's rates; then, for each, the worst
    seconds per byte of links with rates of their own."""
    wires = wiring(fabric)
    strain = link_loads(shape, fabric, pattern).max(axis=0) / wires.capacity
    return [
        float(strain.max(where=(wires.classes == link) & (wires.own_rate == own), initial=0))
        for own in (False, True)
        for link in LINKS
    ]


def busiest_of_class(shape: Shape, system: System, pattern: Pattern, link: str) -> str:
    """The name of the link that is busy the longest."""
    wires = wiring(system.plain_fabric)
    busy = link_loads(shape, system.plain_fabric, pattern).max(axis=0) / wires.bytes_per_s(system)
    return wires.link_name(int(np.argmax(busy * (wires.classes == link))))


def _places(labels: Array) -> Array:
    """For each entry, how many before it have the same label."""
    order = np.argsort(labels, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return places
