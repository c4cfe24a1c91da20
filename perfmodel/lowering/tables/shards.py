"""A plan of tables in two memory tiers, and what its busiest rank holds and does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array, Num
from perfmodel.lazy import cached_property
from perfmodel.lowering.optimizer import OPTIMIZERS
from perfmodel.lowering.tables.ids import cache_curve, distinct_rows
from perfmodel.lowering.tables.planner import Assignment, Cut, TableSet

_CACHE_ROW_BYTES, _INDEX_ROW_BYTES = 16, 4  # FBGEMM's, for each cached row and each row in host
_L2_BYTES = 40 * 2**20  # an A100's; an H100 has 50


class TableShards(NamedTuple):
    """The most that any rank has of each thing. Traffic is per sample of the whole batch."""

    looked_up_bytes: Num = 0.0
    distinct_bytes: Num = 0.0  # of those, the rows that are not repeats within the batch
    touched_state_bytes: Num = 0.0  # their optimizer state
    gathered_bytes: Num = 0.0  # the rows that are not repeats of one still in the L2 cache
    lookups: Num = 0.0
    received_ids: Num = 0.0
    sent: Num = 0.0  # values, to the samples' owners
    weight_bytes: Num = 0.0  # in HBM, with any cache's index
    state_bytes: Num = 0.0
    replicated_params: Num = 0.0  # that a step touches, in tables that every rank holds
    host_weight_bytes: Num = 0.0
    host_state_bytes: Num = 0.0
    host_distinct_bytes: Num = 0.0
    host_touched_state_bytes: Num = 0.0
    node_ranks: Num = 1.0  # that shard a node's tables by row, and add up their partial sums
    cache_bytes: Num = 0.0
    missed: Num = 1.0  # of `host_distinct_bytes`, the share that is not in the cache

    @property
    def stored_bytes(self) -> Num:
        return self.weight_bytes + self.state_bytes + self.host_weight_bytes + self.host_state_bytes


@dataclass(frozen=True, eq=False)
class Traffic:
    """The ids of one batch."""

    tables: TableSet
    batch: float

    @cached_property
    def draws(self) -> Array:
        return self.tables["pooling"] * self.batch

    @cached_property
    def distinct(self) -> Array:
        return distinct_rows(self.tables["rows"], self.tables["skew"], self.draws)

    @cached_property
    def past_l2(self) -> Array:
        """The share of lookups that reach HBM. A kernel takes the tables one after another."""
        tables = self.tables
        draws = np.minimum(self.draws, _L2_BYTES / (tables["width"] * tables["value_bytes"]))
        return np.asarray(distinct_rows(tables["rows"], tables["skew"], draws) / draws)

    @cached_property
    def cache_curve(self) -> tuple[Array, Array]:
        return cache_curve(self.tables["rows"], self.tables["skew"], self.draws)


@dataclass(frozen=True, eq=False)
class TablePlan:
    assignment: Assignment
    traffic: Traffic
    on_host: Array  # the kinds of table that are

    @cached_property
    def worst(self) -> TableShards:
        plan, cut, host = self.assignment, self.assignment.cut, self.on_host
        lookups = cut.lookups / np.where(plan.replicated, plan.ranks, 1)
        distinct = np.minimum(self.traffic.distinct / cut.rows / self.traffic.batch, lookups)
        # State for each value stays in host memory, uncached; that for each row is in HBM.
        away = host * (OPTIMIZERS[cut.tables.optimizer].states > 0)
        weights = cut.height * np.where(host, _INDEX_ROW_BYTES, cut.row_bytes)
        state = cut.height * cut.row_state_bytes
        fullest = plan.by_slot(weights + state * (1 - away)).argmax()

        def most(each: Array) -> float:
            return float(plan.by_slot(each).max()) if each.any() else 0.0

        return TableShards(
            looked_up_bytes=most(lookups * cut.row_bytes),
            distinct_bytes=most(distinct * cut.row_bytes),
            touched_state_bytes=most(distinct * cut.row_state_bytes),
            gathered_bytes=most(lookups * cut.row_bytes * self.traffic.past_l2),
            lookups=most(lookups),
            received_ids=most(lookups * ~plan.replicated),
            sent=most(cut.sent * ~plan.replicated),
            weight_bytes=plan.by_slot(weights).item(fullest),
            state_bytes=plan.by_slot(state * (1 - away)).item(fullest),
            replicated_params=most(self.traffic.distinct * cut.width * plan.replicated),
            host_weight_bytes=most(cut.height * cut.row_bytes * host),
            host_state_bytes=most(state * away),
            host_distinct_bytes=most(distinct * cut.row_bytes * host),
            host_touched_state_bytes=most(distinct * cut.row_state_bytes * away),
            node_ranks=float(plan.node_ranks),
        )

    @cached_property
    def cache_overhead(self) -> float:
        """HBM that a cache takes for each byte of rows."""
        cut, host = self.assignment.cut, self.on_host
        rows = cut.count * cut.height * host
        return (
            float(1 + _CACHE_ROW_BYTES * rows.sum() / (rows @ cut.row_bytes)) if host.any() else 1.0
        )

    def missed(self, cached_share: Array) -> Array:
        """Of a batch's distinct bytes in host memory, if HBM caches a share of those tables."""
        tables = self.traffic.tables
        row_bytes = tables["count"] * tables["width"] * tables["value_bytes"] * self.on_host
        if not row_bytes.any():
            return np.ones_like(cached_share)
        held, missed = (each @ row_bytes for each in self.traffic.cache_curve)
        shares = held / (tables["rows"] @ row_bytes)
        return np.asarray(np.interp(cached_share, [*shares, 1 + 1e-9], [*missed / missed[0], 0]))


def coldest(tables: TableSet, kept_share: float) -> Array:
    """The tables that are left when the most read for their size take a share of all bytes."""
    sizes = tables["count"] * tables["rows"] * tables["width"] * tables["value_bytes"]
    order = np.argsort(tables["rows"] / tables["pooling"], kind="stable")
    left = np.zeros(len(sizes), bool)
    left[order] = np.cumsum(sizes[order]) > kept_share * sizes.sum()
    return left


def undominated(plans: Sequence[TablePlan]) -> list[TablePlan]:
    """Without those that are no better than another in anything."""
    totals = np.array([plan.worst for plan in plans])
    alike = [(x.worst.node_ranks, x.on_host.tobytes()) for x in plans]
    covers = (totals[:, None] <= totals * (1 + 1e-9)).all(axis=-1)
    covers &= np.array([[a == b for b in alike] for a in alike])
    beaten = covers & (~covers.T | ~np.tri(len(plans), dtype=bool))
    return [plan for plan, out in zip(plans, beaten.any(axis=0), strict=True) if not out]


def even_shards(tables: TableSet, ranks: Num) -> TableShards:
    """Each rank has an exact share of every table, whatever its size."""
    whole = Cut(tables, *np.ones((2, len(tables.tables))))
    read, state = whole.lookups * whole.row_bytes, whole.lookups * whole.row_state_bytes
    sizes = [read, read, state, read, whole.lookups, 0 * read, whole.sent]
    sizes += [whole.height * whole.row_bytes, whole.height * whole.row_state_bytes]
    return TableShards(*(float(whole.count @ each) / ranks for each in sizes))
