"""A torus: its axes, how rank groups lie along them, and their link loads in closed form.

Devices fill the first axis, then the second. Loads are scaled to all of a chip's links together.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Mask, Num, clip, divisors, floor, largest, maximum, minimum, where
from perfmodel.config import MAX_DEVICES
from perfmodel.operations import Axis
from perfmodel.systems.closed_form import misaligned
from perfmodel.systems.fabric import Fabric, TorusRule
from perfmodel.systems.patterns import Pattern


class Torus(NamedTuple):
    """One slice. Its numbers are arrays where its size is."""

    lengths: tuple[Num, ...]
    wrapped: tuple[Mask, ...]
    ports: Num  # of a chip, which share its scale-up rate

    @property
    def chips(self) -> int:
        return int(math.prod(self.lengths))

    @property
    def strides(self) -> list[Num]:
        return [math.prod(self.lengths[:axis]) for axis in range(len(self.lengths))]

    @property
    def links_per_chip(self) -> Num:
        pairs = zip(self.lengths, self.wrapped, strict=True)
        return sum(where(wrapped, 1.0, 1 - 1 / length) for length, wrapped in pairs)

    @property
    def label(self) -> str:
        return "x".join(f"{length:.0f}" for length in self.lengths)


class Line(NamedTuple):
    """The ranks of one group along one axis."""

    ranks: Num
    step: Num  # hops between neighbours, and so the number of groups that share a link
    closed: Mask  # whether they go right round the axis
    even: Mask  # whether they are equally spaced, in every group


def torus_of(fabric: Fabric) -> Torus | None:
    if (rule := fabric.torus) is None:
        return None
    if not isinstance(fabric.node_size, np.ndarray) or rule.shape:
        return _built(rule, math.prod(rule.shape) if rule.shape else int(fabric.node_size))
    sizes, index = np.unique(fabric.node_size, return_inverse=True)
    index = index.reshape(fabric.node_size.shape)
    each = [_built(rule, int(max(size, 1))) for size in sizes]
    lengths, wrapped, ports = (np.array(column) for column in zip(*each, strict=True))
    return Torus(tuple(lengths.T[:, index]), tuple(wrapped.T[:, index]), ports[index])


@lru_cache(maxsize=2**10)
def _built(rule: TorusRule, chips: int) -> Torus:
    by_axis = rule.wraparound if isinstance(rule.wraparound, tuple) else ()
    lengths = rule.shape or squarest(chips, len(by_axis) or rule.dimensions or 3)
    wanted = [length % rule.wrap_multiple == 0 for length in lengths]
    if rule.wraparound is not None:
        wanted = list(by_axis or [bool(rule.wraparound)] * len(lengths))
    elif rule.wraps_together:
        wanted = [all(wanted)] * len(lengths)
    wrapped = tuple(wrap and length > 1 for wrap, length in zip(wanted, lengths, strict=True))
    return Torus(lengths, wrapped, 2 * max(rule.dimensions, sum(n > 1 for n in lengths), 1))


@lru_cache(maxsize=2**12)
def squarest(chips: int, dimensions: int) -> tuple[int, ...]:
    """The shape with the shortest diameter, its short axes first."""
    if dimensions == 1:
        return (chips,)
    firsts = (n for n in divisors(chips) if n**dimensions <= chips)
    return min((tuple(sorted((n, *squarest(chips // n, dimensions - 1)))) for n in firsts), key=sum)


def lines(axes: Sequence[Axis], torus: Torus) -> list[Line]:
    """A group's line on each axis. Exact where all are even."""
    found = []
    for length, wrapped, below in zip(torus.lengths, torus.wrapped, torus.strides, strict=True):
        ranks: Num = 1.0
        step, reach = length, ranks
        for size, stride in axes:
            low, high = (clip(x / below, 1, length) for x in (stride, stride * size))
            ranks = ranks * high / low
            step = minimum(step, where(high > low, low, length))
            reach = maximum(reach, where(high > low, high, 1.0))
        cut = misaligned(axes, math.inf, below * length)
        even = (cut ^ True) & ((ranks == 1) | (ranks * step == reach))
        found.append(Line(ranks, step, wrapped & (ranks * step == length), even))
    return found


def load(found: Sequence[Line], torus: Torus, pattern: Pattern) -> Num:
    """The bytes on the busiest link for each byte of the pattern, times a chip's ports."""
    # Round a closed line, half of the traffic goes each way.
    crowding = [line.step * where(line.closed, 0.5, 1.0) for line in found]
    pairs = list(zip(found, crowding, strict=True))
    if pattern == "ring":  # the buffer is shared among the axes, so that all finish together
        rate = sum((line.ranks > 1) / crowd for line, crowd in pairs)
        return torus.ports * (rate > 0) / maximum(rate, 1 / MAX_DEVICES)
    each: list[Num]
    if pattern == "all_to_all":  # an axis at a time; the middle link is the busiest
        each = [crowd * floor(line.ranks**2 / 4) / line.ranks for line, crowd in pairs]
    else:  # a send takes the shorter way, so only two opposite ranks have a choice
        each = [where(x.ranks == 2, crowd, x.step) * (x.ranks > 1) for x, crowd in pairs]
    return torus.ports * largest(each)


def diameter(found: Sequence[Line]) -> Num:
    """Hops between a group's two farthest ranks."""
    return sum(x.step * where(x.closed, floor(x.ranks / 2), x.ranks - 1) for x in found)


def neighbour_hops(found: Sequence[Line]) -> Num:
    """Hops from a group's first rank to its second."""
    hops: Num = 0.0
    for line in reversed(found):
        hops = where(line.ranks > 1, line.step, hops)
    return hops
