"""Link loads on a regular fabric, with no graph: in closed form, or counted tier by tier.

A load is the bytes on the busiest link of a class, per byte of the pattern, scaled to one GPU's
own link: a load of 2 takes as long as two bytes through that link.
"""

import math
from collections.abc import Sequence

import numpy as np

from perfmodel.arrays import Mask, Num, clip, divides, maximum, minimum, some, where
from perfmodel.operations import Axis
from perfmodel.systems.dragonfly import detour, groups_spanned
from perfmodel.systems.fabric import Fabric, Tier, devices_of_ranks, levels, thin_levels
from perfmodel.systems.flows import Flows, crossing, relay, together, without_local
from perfmodel.systems.patterns import Pattern, Shape, Spread, spread_of, traffic


def ranks_within(axes: Sequence[Axis], block: Num) -> Num:
    """A group's ranks among `block` consecutive ones. Exact where they are aligned."""
    return math.prod(clip(block / axis.stride, 1, axis.size) for axis in axes)


def misaligned(axes: Sequence[Axis], world: Num, block: Num) -> Mask:
    """Whether blocks of this many ranks cut the groups unevenly."""
    if not some(several := world > block):
        return False
    even: Mask = True
    for size, stride in axes:
        even = even & ((size == 1) | (_nested(stride, block) & _nested(stride * size, block)))
    return several & (even ^ True)


def _nested(a: Num, b: Num) -> Mask:
    return divides(minimum(a, b), maximum(a, b))


def aligned_spread(axes: Sequence[Axis], node_size: Num) -> Spread:
    ranks, local = math.prod(axis.size for axis in axes), ranks_within(axes, node_size)
    return Spread(ranks, ranks / local, local, local, maximum(local, 2))


def aligned_loads(
    axes: Sequence[Axis], spread: Spread, fabric: Fabric, pattern: Pattern
) -> dict[str, Num]:
    """Exact for any groups on a non-blocking fabric, and else for aligned ones."""
    shares, crosses = spread.most > 1, spread.nodes > 1
    inside: Num
    between: Num
    if pattern == "ring":
        inside, between = shares * 1.0, where(crosses, 1 / spread.fewest, 0.0)
    elif pattern == "all_to_all":
        inside, between = 1 - 1 / spread.most, 1 - spread.fewest / spread.ranks
    else:
        inside, between = shares * 1.0, crosses * 1.0
    if some(fabric.mesh_peers):
        links = {"ring": spread.fewest_sharing - 1, "all_to_all": spread.fewest_sharing}
        direct = where(shares, fabric.mesh_peers / links.get(pattern, 1), 0.0)
        inside = where(fabric.mesh_peers > 0, direct, inside)
    uplinks = {level.link: _uplink(axes, spread, level, pattern) for level in thin_levels(fabric)}
    if fabric.topology == "dragonfly":
        spanned = spread.ranks / ranks_within(axes, levels(fabric)["spine"].devices)
        uplinks["spine"] = uplinks["spine"] * detour(fabric.dragonfly.groups, spanned, pattern)
    return {"scale_up": inside, "nic": between, **uplinks}


def _uplink(axes: Sequence[Axis], spread: Spread, level: Tier, pattern: Pattern) -> Num:
    below = ranks_within(axes, level.devices)
    ranks = spread.most if level.link == "board" else spread.ranks
    if pattern == "all_to_all":
        return maximum(1 - below / ranks, 0) * level.oversubscription
    # A ring leaves by all of its rails, and a single send by one.
    crowding = spread.most if level.by_rail and pattern != "ring" else 1
    return (below < ranks) * crowding / below * level.oversubscription


def counted_spread(shape: Shape, fabric: Fabric) -> Spread:
    size = int(fabric.node_size)
    if fabric.mapped:
        return spread_of(devices_of_ranks(fabric)[shape.members()] // size)
    return spread_of(_one_period(shape, [size]).members() // size)


def counted(shape: Shape, fabric: Fabric, pattern: Pattern) -> dict[str, float]:
    """The loads of any groups on any devices, from their flows."""
    size, thin = int(fabric.node_size), thin_levels(fabric)
    if fabric.mapped:
        members = devices_of_ranks(fabric)[shape.members()]
    else:
        members = _one_period(shape, [size, *(int(level.devices) for level in thin)]).members()
    device = np.arange((members.max() // size + 1) * size)
    node_of, rail_of = np.divmod(device, size)
    inside, between = traffic(members, pattern, node_of, rail_of, bool(fabric.mesh_peers))
    if fabric.topology == "rail_only":
        relayed, between = relay(between, node_of, rail_of)
        inside = together(inside, relayed)
    between = without_local(between, node_of)

    def busiest(flows: Flows, level: Tier) -> float:
        switch = level.switch_of(device, size)
        most = float(np.max(crossing(flows, switch, int(switch.max()) + 1)))
        return most / level.uplink_share(size)

    own = [Tier("scale_up", 1, False, 1), Tier("nic", 1, False, 1)]
    loads = {
        level.link: busiest(inside if level.link in ("scale_up", "board") else between, level)
        for level in own + thin
    }
    if fabric.topology == "dragonfly":
        spanned = groups_spanned(thin[-1].switch_of(members, size))
        loads["spine"] *= float(detour(fabric.dragonfly.groups, spanned, pattern))
    if fabric.mesh_peers:
        loads["scale_up"] = float(_busiest_pair(inside, size) * fabric.mesh_peers)
    return loads


def _one_period(shape: Shape, blocks: Sequence[int]) -> Shape:
    """The first ranks: past them, groups meet these blocks in the same ways again."""
    return shape._replace(world=min(shape.world, math.lcm(shape.span, *blocks)))


def _busiest_pair(flows: Flows, node_size: int) -> float:
    """The most bytes from one device to another of its node."""
    senders, receivers = flows
    most = 0.0
    for rail in range(node_size):
        there = receivers.take(receivers.device % node_size == rail)
        wanted = np.bincount(there.bundle, there.weight, flows.bundles)[senders.bundle]
        sent = np.bincount(senders.device, senders.weight * wanted)
        sent[rail::node_size] = 0
        most = max(most, sent.max(initial=0))
    return most
