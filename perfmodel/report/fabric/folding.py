"""Fold a fabric's equal parts into a dozen boxes a tier, keeping faults and one group in view."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from perfmodel.systems.graphs import Graph
from perfmodel.systems.paths import Wiring

_NODES_APART = 3  # drawn one by one: the first rank's, then those with faults
_GPUS_APART = 8  # of the first node, where it alone is drawn
_SPINES_APART = 4
_FAULTS_APART = 8
# The most boxes of each tier, in the order that they are folded.
_WIDEST = {"board": 12, "switch": 12, "nic": 16, "leaf": 12, "spine": 8, "core": 8, "wan": 8}


class Box(NamedTuple):
    """Vertices of one kind that are drawn as one."""

    kind: str
    members: list[str]
    nodes: tuple[int, ...]  # for GPUs: the nodes that they are in


def fold(graph: Graph, wires: Wiring, faulty: Sequence[str], group: Collection[int]) -> list[Box]:
    """Boxes for every vertex, the GPUs' in drawing order. `wires` are the healthy `graph`'s;
    `faulty` names vertices, and `group` the devices of the ranks to keep apart."""
    gpus = [wires.names[vertex] for vertex in wires.gpus]
    node_of, rail_of = wires.node_of.tolist(), wires.rail_of.tolist()
    device_of = {name: device for device, name in enumerate(gpus)}
    near = (_gpu_at(graph, name) for name in faulty)
    hurt = [device_of[name] for name in near if name]
    seats = dict(zip(gpus, _seats(node_of, rail_of, hurt, group), strict=True))
    key: dict[str, Hashable] = dict(seats)
    boxes = [
        Box("gpu", names, tuple(sorted({node_of[device_of[name]] for name in names})))
        for names in _grouped(sorted(gpus, key=seats.__getitem__), key)
    ]
    rails = {name: frozenset([seats[name][1]]) for name in gpus}
    for kind in _WIDEST:
        tier = [name for name, its in graph.nodes(data="kind") if its == kind]
        below = {name: [rails[other] for other in graph[name] if other in rails] for name in tier}
        rails |= {name: frozenset().union(*below[name]) for name in tier}
        key |= _tier_keys(graph, kind, tier, key, rails)
        key |= {name: name for name in faulty[:_FAULTS_APART] if name in below and kind != "nic"}
        boxes += [Box(kind, names, ()) for names in _grouped(tier, key)]
    return boxes


def _gpu_at(graph: Graph, name: str) -> str | None:
    """The GPU itself, or the first that the part joins."""
    kinds = graph.nodes
    return next((other for other in (name, *graph[name]) if kinds[other]["kind"] == "gpu"), None)


def _seats(
    node_of: list[int], rail_of: list[int], hurt: list[int], group: Collection[int]
) -> list[tuple[tuple[int, int], int]]:
    """Each device's box: a key for its node, and one for its place in the node."""
    held, held_nodes = set(group), dict.fromkeys(node_of[device] for device in group)
    wanted = dict.fromkeys([next(iter(held_nodes), 0), *(node_of[device] for device in hurt)])
    apart, rails = list(wanted)[:_NODES_APART], max(rail_of) + 1
    alone = set([x for x in dict.fromkeys(hurt) if node_of[x] in apart][:_NODES_APART])
    if len(apart) == 1:
        first = [device for device, node in enumerate(node_of) if node == apart[0]]
        alone.update(first if rails <= _GPUS_APART else first[:2])
    return [
        (
            (0, node) if node in apart else (1 if node in held_nodes else 2, 0),
            rail if device in alone else rails + (device not in held),
        )
        for device, (node, rail) in enumerate(zip(node_of, rail_of, strict=True))
    ]


def _tier_keys(
    graph: Graph,
    kind: str,
    tier: list[str],
    placed: dict[str, Hashable],
    rails: dict[str, frozenset[int]],
) -> dict[str, Hashable]:
    """Parts are equal if they join the same boxes below; in a crowded tier, the same rails."""
    by_box: dict[str, Hashable] = {
        name: (kind, frozenset(placed[other] for other in graph[name] if other in placed))
        for name in tier
    }
    by_rail: dict[str, Hashable] = {name: (kind, rails[name]) for name in tier}
    if kind in ("spine", "core", "wan") and len(tier) <= _SPINES_APART:
        return {name: name for name in tier}
    fitting = (keys for keys in (by_box, by_rail) if len(set(keys.values())) <= _WIDEST[kind])
    return next(fitting, dict.fromkeys(tier, kind))


def _grouped(names: Sequence[str], key: dict[str, Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key[name]].append(name)
    return list(groups.values())
