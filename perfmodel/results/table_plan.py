"""A plan of tables, shard by shard."""

from collections.abc import Iterator, Sequence
from itertools import count, product
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import integer
from perfmodel.errors import ConfigError
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.tables.planner import SENT_COST, assignments
from perfmodel.lowering.tables.shards import TablePlan, Traffic
from perfmodel.operations import Group

MAX_SHARDS = 2_000_000


class Shard(NamedTuple):
    table: str
    sharding: str
    ranks: tuple[int, ...]  # that each hold a copy of it
    tier: str  # hbm, cached or host
    bytes: float  # of one copy, with its optimizer state
    load: float  # lookups and traffic on each of its ranks; the mean rank's add up to 1
    rows: float
    columns: float
    pooling: float


def shards(work: BlockWork, plan: TablePlan | None) -> list[Shard]:
    """Without a plan, each rank has an exact share of every table."""
    assert work.table_set and work.tables
    tables, ranks = work.table_set, _ranks(work.plan.mp)
    if plan is None:
        even = assignments(tables, "row_wise", len(ranks), 1, 1)[0]
        plan = TablePlan(even, Traffic(tables, 1), np.zeros(len(tables.tables), bool))
    placed, cut = plan.assignment, plan.assignment.cut
    if (total := int(cut.count.sum()) * placed.node_ranks) > MAX_SHARDS:
        raise ConfigError(f"the plan has {total:,} shards; up to {MAX_SHARDS:,} are listed")
    loads = np.where(placed.replicated, (cut.load - SENT_COST * cut.sent) / len(ranks), cut.load)
    loads = loads / placed.by_slot(loads).mean()
    away, numbers, found = "cached" if work.tables.cache_bytes else "host", count(), []
    for kind, table in enumerate(tables.tables):
        split = 1 if placed.replicated[kind] else placed.node_ranks
        sizes = [each.item(kind) / split for each in (cut.size_bytes, loads, cut.height)]
        how, tier = _sharding(plan, kind), away if plan.on_host[kind] else "hbm"
        places = _places(plan, kind, ranks)
        for copy, number in zip(range(table.count), numbers, strict=False):
            name = f"{table.name}_{copy}" if table.name and table.count > 1 else table.name
            for _ in range(cut.count.item(kind) // table.count * split):
                own = name or f"table_{number}", how, next(places), tier
                found.append(Shard(*own, *sizes, cut.width.item(kind), table.pooling))  # type: ignore[call-arg]
    return found


def _ranks(group: Group) -> list[tuple[int, ...]]:
    """For each place in a group, the ranks that have it in theirs."""
    steps = (range(0, integer(x.size * x.stride), integer(x.stride)) for x in group.axes)
    offsets = np.sort([sum(each) for each in product(*steps)])
    every = np.arange(integer(group.world))
    first = every[np.all([every // x.stride % x.size == 0 for x in group.axes], axis=0)]
    return [tuple((first + offset).tolist()) for offset in offsets]


def _places(
    plan: TablePlan, kind: int, ranks: Sequence[tuple[int, ...]]
) -> Iterator[tuple[int, ...]]:
    placed = plan.assignment
    if placed.replicated[kind]:
        yield from [tuple(sorted(x for each in ranks for x in each))] * placed.cut.count.item(kind)
        return
    rounds = [*range(placed.slots)] * (placed.cut.count.item(kind) // placed.slots)
    for slot in (*rounds, *placed.places[placed.kinds == kind].tolist()):
        yield from ranks[slot * placed.node_ranks : (slot + 1) * placed.node_ranks]


def _sharding(plan: TablePlan, kind: int) -> str:
    placed, cut = plan.assignment, plan.assignment.cut
    if placed.replicated[kind] and placed.ranks > 1:
        return "replicated"
    if cut.rows[kind] > 1:
        return "row_wise"
    names = ("table_wise", "column_wise") if placed.node_ranks == 1 else ("table_row_wise", "grid")
    return names[int(cut.columns[kind] > 1)]
