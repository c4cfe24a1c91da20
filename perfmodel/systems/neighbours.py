"""Traffic that follows direct links: along a torus's axes, or from neighbour to neighbour."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from scipy.sparse.csgraph import dijkstra

from perfmodel.arrays import Array
from perfmodel.systems.flows import Flows, cliques, pairs, together
from perfmodel.systems.patterns import Pattern
from perfmodel.systems.torus import Torus

_NOTHING = pairs(np.zeros(0, dtype=int), np.zeros(0, dtype=int), 0.0)
_LONGEST_WALK = 2**12  # a larger group keeps its rank order


def along_axes(members: Array, sends: Flows, pattern: Pattern, torus: Torus) -> Flows:
    """The flows inside slices. `sends` are those that a switch would carry."""
    if pattern in ("chain", "cycle"):
        senders, receivers = sends
        return _axis_by_axis(senders.device, receivers.device, senders.weight, torus)
    chips = torus.chips
    teams = (row[row // chips == node] for row in members for node in np.unique(row // chips))
    parts = [part for team in teams for part in _team(np.sort(team), pattern, torus)]
    while len(parts) > 1:  # in pairs, so that each is copied a few times only
        parts = [reduce(together, parts[i : i + 2]) for i in range(0, len(parts), 2)]
    return parts[0] if parts else _NOTHING


def coordinates(devices: Array, torus: Torus) -> Array:
    """A row for each axis."""
    lengths, strides = (np.array(x, dtype=int)[:, None] for x in (torus.lengths, torus.strides))
    return np.asarray(devices // strides % lengths)


def _axis_by_axis(source: Array, target: Array, size: Array | float, torus: Torus) -> Flows:
    """Dimension-order routing: each send becomes a straight leg for each axis."""
    moves = coordinates(target, torus) - coordinates(source, torus)
    stops = source + np.cumsum(moves * np.array(torus.strides, dtype=int)[:, None], axis=0)
    starts, moved = np.vstack([source, stops[:-1]]), moves != 0
    return pairs(starts[moved], stops[moved], np.broadcast_to(size, moved.shape)[moved])


def _team(team: Array, pattern: Pattern, torus: Torus) -> Iterator[Flows]:
    """One group's ranks in one slice, in device order."""
    places = coordinates(team, torus)
    used = [np.unique(row) for row in places]
    if math.prod(map(len, used)) > len(team):
        yield _ragged(team, places, pattern, torus)
        return
    grid = team.reshape([len(each) for each in used], order="F")
    rows = {
        axis: np.moveaxis(grid, axis, -1).reshape(-1, len(each))
        for axis, each in enumerate(used)
        if len(each) > 1
    }
    if pattern == "all_to_all":
        for line in rows.values():
            count, ranks = line.shape
            yield cliques(np.repeat(np.arange(count), ranks), line.ravel(), 1 / ranks)
        return
    gaps = {i: np.diff(used[i], append=used[i][0] + torus.lengths[i]) for i in rows}
    closed = {i: bool(torus.wrapped[i] and np.ptp(gaps[i]) == 0) for i in rows}
    rate = {i: (1 + closed[i]) / gaps[i][:-1].max() for i in rows}
    for axis, line in rows.items():
        ends = (line, np.roll(line, -1, axis=1)) if closed[axis] else (line[:, :-1], line[:, 1:])
        a, b = (end.ravel() for end in ends)
        share = rate[axis] / sum(rate.values()) / (1 + closed[axis])
        yield pairs(np.concatenate([a, b]), np.concatenate([b, a]), share)


def _ragged(team: Array, places: Array, pattern: Pattern, torus: Torus) -> Flows:
    """Ranks that form no grid. Their ring snakes through the slice, both ways."""
    if pattern == "all_to_all":
        return cliques(np.zeros(len(team), dtype=int), team, 1 / len(team))
    order = np.zeros(len(team), dtype=int)
    for row, length in zip(places[::-1], torus.lengths[::-1], strict=True):
        order = order * int(length) + np.where(order % 2, int(length) - 1 - row, row)
    a = team[np.argsort(order)]
    b = np.roll(a, -1)
    return _axis_by_axis(np.concatenate([a, b]), np.concatenate([b, a]), 0.5, torus)


def in_ring_order(members: Array, gpus: Array, costs: Any) -> Array:
    """Each group in the order of a short tour. `costs` are those of the graph's links, as a sparse
    matrix, and `gpus` each device's vertex."""
    if not 3 < members.shape[1] <= _LONGEST_WALK:
        return members
    return np.array([row[_tour(_distances(gpus[row], costs))] for row in members])


def _distances(vertices: Array, costs: Any) -> Array:
    blocks = np.array_split(vertices, 1 + len(vertices) // 256)
    found = np.vstack([dijkstra(costs, indices=block)[:, vertices] for block in blocks])
    return np.asarray(np.minimum(found, 1e9))  # a group cut in two is reported when it is routed


def _tour(distance: Array) -> Array:
    """Always to the nearest rank left; of equals, to the one with the fewest neighbours left, which
    would otherwise be stranded. Rank order stands unless this is shorter."""
    given = np.arange(len(distance))
    apart = distance + np.diag(np.full(len(given), np.inf))
    near = apart == apart.min(axis=1, keepdims=True)
    exits, left, order = near.sum(axis=1), given > 0, [0]
    while left.any():
        exits = exits - near[:, order[-1]]
        away = np.where(left, apart[order[-1]], np.inf)
        order.append(int(np.argmin(np.where(away == away.min(), exits, np.inf))))
        left[order[-1]] = False
    return min(given, np.array(order), key=lambda tour: distance[tour, np.roll(tour, 1)].sum())
