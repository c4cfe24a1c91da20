"""Adaptive routing on a dragonfly: what leaves a group is spread over all of its global links."""

import numpy as np

from perfmodel.arrays import Array, Num, maximum
from perfmodel.systems.flows import Flows, crossing
from perfmodel.systems.patterns import Pattern, spread_of

# A balanced dragonfly gives a switch twice its NICs' rate in local links, since a packet may take
# one in the group that it leaves and one in the group that it reaches.
LOCAL_HOPS = 2


def detour(groups: Num, spanned: Num, pattern: Pattern) -> Num:
    """Global hops for each byte. A group's links to those that it sends to carry their share
    directly; the rest goes through a third group, so that all links are equally busy."""
    others = maximum(groups - 1, 1)
    targets = maximum(spanned - 1, 1) if pattern == "all_to_all" else 1
    return 2 * others / (others + targets)


def groups_spanned(group_of_members: Array) -> Num:
    return spread_of(group_of_members).nodes


def spread_over(flows: Flows, part_of: Array, ends: Array, capacity: Array) -> Array:
    """Bytes each way on links between parts, switches or groups. Each part's links share what it
    sends, and what it receives, in proportion to their rates; the busier end counts."""
    parts = 1 + int(max(part_of.max(), ends.max(initial=0)))
    pooled = np.bincount(ends.ravel(), np.repeat(capacity, 2), parts)
    sent, received = (x[ends.T] / pooled[ends.T] for x in crossing(flows, part_of, parts))
    return np.asarray(np.maximum(sent, received[::-1]) * capacity)
