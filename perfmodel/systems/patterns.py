"""Who sends to whom when every group of a domain runs one pattern of traffic."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from perfmodel.arrays import Array, Num
from perfmodel.operations import Collective
from perfmodel.systems.flows import Flows, cliques, pairs, together

# Per rank: a byte round a ring of many channels; a byte shared among all; a byte to the next rank,
# without and with a send from the last rank to the first.
Pattern: TypeAlias = Literal["ring", "all_to_all", "chain", "cycle"]


def pattern_of(op: Collective) -> Pattern:
    """The pattern that stands for a collective on the links. Trees use the same ones as rings."""
    if op.kind == "send_recv":
        return "cycle" if op.ring else "chain"
    return "all_to_all" if op.kind == "all_to_all" else "ring"


class Shape(NamedTuple):
    """One legal row of a `Group`."""

    axes: tuple[tuple[int, int], ...]  # (size, stride) by rising stride; no size is 1
    world: int

    @property
    def span(self) -> int:
        """The ranks after which the groups repeat."""
        return self.axes[-1][0] * self.axes[-1][1] if self.axes else 1

    def members(self) -> Array:
        """The ranks of each group, a group to a row."""
        sizes, inner = [], 1
        for size, stride in self.axes:
            sizes += [stride // inner, size]
            inner = size * stride
        grid = np.arange(self.world).reshape(self.world // inner, *reversed(sizes))
        grid = grid.transpose(*range(0, grid.ndim, 2), *range(1, grid.ndim, 2))
        return grid.reshape(-1, int(np.prod(sizes[1::2])))


class Spread(NamedTuple):
    """How a domain's groups lie on nodes. The worst group decides each figure."""

    ranks: Num
    nodes: Num  # the most that a group spans
    most: Num  # ranks of one group on one node
    fewest: Num
    fewest_sharing: Num  # the fewest, where there are at least two


def spread_of(nodes: Array) -> Spread:
    """From the node of each member of each group."""
    groups, ranks = nodes.shape
    ordered = np.sort(nodes, axis=1)
    first = np.ones(nodes.shape, dtype=bool)
    first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    local = np.diff(np.flatnonzero(first), append=groups * ranks)
    most = int(local.max())
    sharing = int(local.min(where=local > 1, initial=max(most, 2)))
    return Spread(ranks, int(first.sum(axis=1).max()), most, int(local.min()), sharing)


class _Seating(NamedTuple):
    """Members sorted into teams: the ranks of one group on one node, in rank order."""

    device: Array
    position: Array  # in the flattened table of members
    group: Array
    team: Array
    start: Array  # of each team
    size: Array  # of each team
    lane: Array  # equal for the members of one group on one rail
    on_rails: Array  # whether the member's group holds the same rails on each of its nodes


def traffic(
    devices: Array, pattern: Pattern, node_of: Array, rail_of: Array, mesh: bool
) -> tuple[Flows, Flows]:
    """The flows inside nodes and between them, from the devices of each group."""
    seats = _seat(devices, node_of, rail_of)
    if pattern == "ring":
        return _ring_inside(seats, mesh), _ring_between(seats)
    if pattern == "all_to_all":
        return _all_to_all(seats, devices.shape[1])
    return _neighbours(seats, devices.shape[1], wrap=pattern == "cycle")


def _seat(devices: Array, node_of: Array, rail_of: Array) -> _Seating:
    device = devices.ravel()
    group = np.arange(device.size) // devices.shape[1]
    keys = group * (int(node_of.max()) + 1) + node_of[device]
    _, first, index = np.unique(keys, return_index=True, return_inverse=True)
    position = np.argsort(first[index], kind="stable")
    device = device[position]
    _, start, team, count = np.unique(first[index][position], True, True, True)
    keys = group * (int(rail_of.max()) + 1) + rail_of[device]
    _, lane, per_lane = np.unique(keys, return_inverse=True, return_counts=True)
    on_rails = (per_lane[lane] == np.bincount(group[start])[group]).reshape(devices.shape)
    return _Seating(device, position, group, team, start, count, lane, on_rails.all(axis=1)[group])


def _ring_inside(seats: _Seating, mesh: bool) -> Flows:
    local, start = seats.size[seats.team], seats.start[seats.team]
    if mesh:  # the channels go round in different orders, and so use every direct link
        return cliques(seats.team, seats.device, 1 / np.maximum(local - 1, 1))
    following = start + (np.arange(len(local)) - start + 1) % local
    return pairs(seats.device, seats.device[following], 1.0)


def _ring_between(seats: _Seating) -> Flows:
    """A channel for each NIC of the group's smallest team, from each node to the next."""
    _, first, teams = np.unique(seats.group[seats.start], return_index=True, return_counts=True)
    channels = np.minimum.reduceat(seats.size, first)[seats.group]
    first, teams = first[seats.group], teams[seats.group]
    channel = np.arange(len(channels)) - seats.start[seats.team]
    used = (channel < channels) & (teams > 1)
    following = seats.start[first + (seats.team - first + 1) % teams] + channel
    return pairs(seats.device[used], seats.device[following[used]], 1 / channels[used])


def _all_to_all(seats: _Seating, ranks: int) -> tuple[Flows, Flows]:
    """Under PXN a rank hands each neighbour all that is bound for that neighbour's rail."""
    local = seats.size[seats.team]
    used = local < ranks
    bundle = np.where(seats.on_rails, seats.lane, len(local) + seats.group)
    size = np.where(seats.on_rails, local, 1) / ranks
    between = cliques(bundle[used], seats.device[used], size[used])
    return cliques(seats.team, seats.device, 1 / local), between


def _neighbours(seats: _Seating, ranks: int, wrap: bool) -> tuple[Flows, Flows]:
    column = seats.position % ranks
    source = np.flatnonzero(wrap | (column < ranks - 1))
    seat_at = np.argsort(seats.position)
    target = seat_at[seats.position - column + (column + 1) % ranks][source]
    remote = seats.team[source] != seats.team[target]

    # PXN: leave the node by the NIC of the group's rank that is on the receiver's rail.
    by_lane = np.lexsort((seats.lane, seats.team))
    place = np.argsort(by_lane) - seats.start[seats.team]
    relayed = remote & seats.on_rails[source]
    port = source.copy()
    port[relayed] = by_lane[seats.start[seats.team[source[relayed]]] + place[target[relayed]]]

    def flows(origin: Array, end: Array, used: Array) -> Flows:
        return pairs(seats.device[origin[used]], seats.device[end[used]], 1.0)

    inside = together(flows(source, target, ~remote), flows(source, port, relayed))
    return inside, flows(port, target, remote)
