"""A layout: where each group of layers sits on one grid of ranks.

Megatron's degrees, MAD-Max's strategy lists and DistConfig are three ways to write one. All resolve
to `Layout`, and nothing after this module knows which was used.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from perfmodel.arrays import Num, clip, maximum, product, some, where
from perfmodel.operations import Axis, Group
from perfmodel.parallel.ranks import grid_axes

ALONE = Group((Axis(1, 1),), 1)


class Level(NamedTuple):
    """One level of a hierarchical strategy."""

    strategy: (
        str  # tp; fsdp, over which ZeRO shards; ddp, which replicates; for tables, mp and average
    )
    group: Group


@dataclass(frozen=True, eq=False)
class Plan:
    """How one group of layers is spread over the ranks."""

    micro_batch: Num  # samples that one `tp` x `cp` group works on at a time
    levels: tuple[Level, ...] = ()  # innermost first
    expert_levels: tuple[Level, ...] = ()
    zero: int = 0
    sequence_parallel: bool = False
    tp: Group = ALONE  # shards attention, and shares its tokens
    mlp_tp: Group = ALONE
    etp: Group = ALONE
    ep: Group = ALONE
    cp: Group = ALONE
    dp: Group = ALONE  # works on different samples
    mp: Group = ALONE  # holds one copy of the embedding tables


@dataclass(frozen=True, eq=False)
class Layout:
    plans: Mapping[str, Plan]  # by layer group
    main: Plan  # of the layers that do most of the work
    world: Num
    dp: Num
    microbatches: Num = 1
    pp: Group = ALONE
    vpp: Num = 1

    @property
    def groups(self) -> dict[str, Group]:
        """The rank groups of each domain. Data parallelism's are those of the dense layers."""
        own = {domain: getattr(self.main, domain) for domain in ("tp", "cp", "ep", "etp", "dp")}
        return own | {"pp": self.pp, "emb": self.plans.get("emb", self.main).mp}

    def spans(self) -> Iterator[Num]:
        """For each axis of each group, the runs of consecutive ranks that it steps over and stays
        within."""
        groups = [self.pp]
        for plan in dict.fromkeys((self.main, *self.plans.values())):
            groups += [plan.tp, plan.mlp_tp, plan.etp, plan.ep, plan.cp, plan.dp, plan.mp]
            groups += [level.group for level in (*plan.levels, *plan.expert_levels)]
        for size, stride in (axis for group in dict.fromkeys(groups) for axis in group.axes):
            yield where(size > 1, stride, 1)
            yield where(size > 1, stride * size, 1)


def degree(levels: Sequence[Level], *strategies: str) -> Num:
    return product(level.group.size for level in levels if level.strategy in strategies)


def split(group: Group, size: Num) -> tuple[Group, Group]:
    """Runs of `size` neighbours within a group, and the groups that join one rank of each run."""
    if not some(size > 1):
        return Group(tuple(Axis(1, axis.stride) for axis in group.axes), group.world), group
    inner, outer = [], []
    for axis in group.axes:
        taken = clip(size, 1, axis.size)
        inner.append(Axis(taken, axis.stride))
        outer.append(Axis(axis.size / taken, axis.stride * taken))
        size = size / taken
    return Group(tuple(inner), group.world), Group(tuple(outer), group.world)


def within(group: Group, ranks: Num) -> Group:
    """Return the part of each group that lies in one run of so many consecutive ranks."""
    axes = (Axis(clip(ranks / stride, 1, size), stride) for size, stride in group.axes)
    return Group(tuple(axes), group.world)


def reducing_within(plan: Plan, ranks: Num) -> Plan:
    """Return a plan whose replicas add up their gradients only within runs of so many ranks."""

    def local(levels: tuple[Level, ...]) -> tuple[Level, ...]:
        return tuple(
            Level("ddp", within(x.group, ranks)) if x.strategy == "ddp" else x for x in levels
        )

    levels = local(plan.levels)
    shared = plan.expert_levels is plan.levels
    return replace(
        plan, levels=levels, expert_levels=levels if shared else local(plan.expert_levels)
    )


def span(axes: Mapping[str, Axis], names: Sequence[str], world: Num) -> Group:
    """The group in which the named axes vary. Axes that are neighbours become one."""
    joined: list[Axis] = []
    follows = False
    for name, axis in axes.items():
        if name in names and follows:
            joined[-1] = Axis(joined[-1].size * axis.size, joined[-1].stride)
        elif name in names:
            joined.append(axis)
        follows = name in names
    return Group(tuple(joined), world) if joined else ALONE


class MegatronDegrees(NamedTuple):
    """A layout in Megatron's terms."""

    tp: Num
    cp: Num
    dp: Num
    pp: Num
    ep: Num
    etp: Num
    shard: Num  # how many of the dp x cp replicas ZeRO shards over


def from_degrees(
    degrees: MegatronDegrees, order: Sequence[str], world: Num, base: Plan
) -> tuple[Plan, Group]:
    """`base` with its groups filled in, and the pipeline's group."""
    order = [*order, *(name for name in ("tp", "cp", "ep", "dp", "pp") if name not in order)]
    sizes = {"tp": degrees.tp, "cp": degrees.cp, "dp": degrees.dp, "pp": degrees.pp}
    axes = grid_axes(sizes, [name for name in order if name != "ep"])
    tp, replicas = span(axes, ["tp"], world), span(axes, ["cp", "dp"], world)

    # Experts fold a second grid over each pipeline stage's ranks.
    rest = span(axes, ["tp", "cp", "dp"], world)
    edp = maximum(rest.size / (degrees.etp * degrees.ep), 1)
    folded, expert_sizes = {}, {"tp": degrees.etp, "ep": degrees.ep, "dp": edp}
    for name in order:
        if name in expert_sizes:
            folded[name], rest = split(rest, expert_sizes[name])

    def levels(tensor: Group, copies: Group, shard: Num) -> tuple[Level, ...]:
        if base.zero == 0:
            return Level("tp", tensor), Level("ddp", copies)
        shards, copies = split(copies, shard)
        return Level("tp", tensor), Level("fsdp", shards), Level("ddp", copies)

    plan = replace(
        base,
        levels=levels(tp, replicas, degrees.shard),
        expert_levels=levels(folded["tp"], folded["dp"], edp * degrees.shard / replicas.size),
        tp=tp,
        mlp_tp=tp,
        etp=folded["tp"],
        ep=folded["ep"],
        cp=span(axes, ["cp"], world),
        dp=span(axes, ["dp"], world),
    )
    return plan, span(axes, ["pp"], world)


def from_strategies(strategies: Sequence[str], sizes: Sequence[int], base: Plan) -> Plan:
    """`base` under a hierarchical strategy, given from the innermost level outwards. Like levels
    are one group."""
    names = [str(index) for index in range(len(sizes))]
    axes = grid_axes(dict(zip(names, sizes, strict=True)), names)

    def group(*wanted: str) -> Group:
        return span(axes, [x for x in names if strategies[int(x)] in wanted], math.prod(sizes))

    merged = {strategy: group(strategy) for strategy in ("tp", "fsdp", "ddp", "mp")}
    levels = tuple(Level(*pair) for pair in merged.items() if pair[0] in strategies)
    tp, dp = merged["tp"], group("ddp", "fsdp")
    return replace(
        base, levels=levels, expert_levels=levels, tp=tp, mlp_tp=tp, etp=tp, dp=dp, mp=merged["mp"]
    )
