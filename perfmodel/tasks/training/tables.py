"""Choose the plan of a job's tables: the engine prices the candidates as one more array axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import GIB, Array, Num, clip, maximum, minimum
from perfmodel.config import array_dimensions
from perfmodel.engine.workload import Workload
from perfmodel.lazy import cached_property
from perfmodel.lowering.tables.planner import TableSet, assignments
from perfmodel.lowering.tables.shards import TablePlan, TableShards, Traffic, coldest, undominated
from perfmodel.systems.cluster import USUAL_HOST_GIB
from perfmodel.tasks.training.job import Job

_FILLED = 0.85  # of HBM, by a cache and all else; TorchRec's planner reserves 15% too
_KEPT_SHARES = (0, 1 / 64, 1 / 8, 1 / 2)  # of the tables' bytes, that stay in HBM whole


class Choice(NamedTuple):
    shards: TableShards
    plan: TablePlan  # of a batch's first row


@dataclass(eq=False)
class Planner:
    """For one block of a workload."""

    job: Job
    workload: Workload
    index: int
    tables: TableSet
    time_s: Callable[[Workload], Num]
    memory_bytes: Callable[[Workload], tuple[Num, Num]]  # in HBM, and in the host

    def best(self) -> Choice:
        """The quickest that fits. If none does, the one that is least short."""
        task = self.job.task
        tier = "cached" if task.cache_ratio is not None else task.table_tier
        shares = [None] if tier in ("auto", "hbm") else [0]
        menus = self._menus(shares)
        if tier == "hbm" and all(len(menu) == 1 for menu in menus):
            return self._chosen(menus, self._stacked(menus), np.zeros((), int))
        shards, short = self._sized(menus)
        if needs_host := tier == "auto" and short.all(axis=0).any():
            shards, short = self._sized(menus := self._menus([None, *_KEPT_SHARES]))
        short, time_s = self._timed(shards, short)
        # Host memory slows a plan, so it can help only where the quickest does not fit.
        if tier == "auto" and not needs_host and _pick(short, time_s.argmin(axis=0)).any():
            shards, short = self._sized(menus := self._menus([None, *_KEPT_SHARES]))
            short, time_s = self._timed(shards, short)
        return self._chosen(
            menus, shards, np.where(short > short.min(axis=0), np.inf, time_s).argmin(axis=0)
        )

    def having(self, shards: TableShards) -> Workload:
        blocks = list(self.workload.blocks)
        blocks[self.index] = replace(blocks[self.index], planned=shards)
        return replace(self.workload, blocks=blocks)

    @cached_property
    def _cases(self) -> tuple[list[list[float]], Array]:
        """The distinct rows of the batch, as the planner sees them, and which each row is."""
        work = self.workload.blocks[self.index]
        group = work.plan.mp
        node = maximum(self.job.system.node_ranks // group.axes[0].stride, 1)
        keys = np.stack(np.broadcast_arrays(group.size, node, work.batch.tokens), -1)
        cases, which = np.unique(keys.reshape(-1, 3), axis=0, return_inverse=True)
        job = self.job
        dimensions = max(*map(array_dimensions, (job.task, job.system)), job.model.batch_axes)
        return cases.tolist(), which.reshape((1,) * (dimensions + 1 - keys.ndim) + keys.shape[:-1])

    def _menus(self, kept_shares: Sequence[float | None]) -> list[list[TablePlan]]:
        """For each case. None keeps every table in HBM."""
        ways = self.job.task.sharding, self.job.conventions.tables.rows_on_some_ranks
        return [
            _menu(self.tables, *ways, tuple(kept_shares), max(int(ranks), 1), int(node), batch)
            for ranks, node, batch in self._cases[0]
        ]

    def _each(self, menus: list[list[TablePlan]], read: Callable[[TablePlan], object]) -> Array:
        """Candidates on the first axis, then the batch's. A short menu repeats its last."""
        most = max(map(len, menus))
        table = np.array(
            [[read(menu[min(at, len(menu) - 1)]) for menu in menus] for at in range(most)]
        )
        return table[:, self._cases[1]]

    def _stacked(self, menus: list[list[TablePlan]]) -> TableShards:
        return TableShards(*np.moveaxis(self._each(menus, lambda plan: plan.worst), -1, 0))

    def _sized(self, menus: list[list[TablePlan]]) -> tuple[TableShards, Array]:
        """Return the candidates' shards, and how far each is from fitting."""
        system, shards = self.job.system, self._stacked(menus)
        device, host = self.memory_bytes(self.having(shards))
        if np.any(shards.host_weight_bytes) and self.job.task.table_tier != "host":
            shards = self._cached(menus, shards, _FILLED * system.gpu.memory_bytes - device)
            device = device + shards.cache_bytes
        room_gib = USUAL_HOST_GIB if system.host_memory_gib is None else system.host_memory_gib
        over = maximum(device / system.gpu.memory_bytes, 1) - 1
        # Of plans that do not fit, prefer one that lacks only host memory.
        return shards, np.where(over > 0, 1 + over, 1.0 * (host > room_gib * GIB))

    def _timed(self, shards: TableShards, short: Array) -> tuple[Array, Array]:
        """Return how short each candidate is, and its step's time, in one shape."""
        time_s = self.time_s(self.having(shards)) if len(short) > 1 else 0.0
        time_s = time_s * (1 + 1e-9 * (shards.host_weight_bytes > 0))  # of equals, that in HBM
        return short + 0 * time_s, time_s + 0 * short

    def _cached(self, menus: list[list[TablePlan]], shards: TableShards, free: Num) -> TableShards:
        whole = shards.host_weight_bytes * self._each(menus, lambda plan: plan.cache_overhead)
        given = self.job.task.cache_ratio
        share = clip(free / maximum(whole, 1), 0, 1) if given is None else minimum(given, 1)
        shares, which, _ = np.broadcast_arrays(share, self._cases[1], whole)
        missed = np.ones(shares.shape)
        for case, menu in enumerate(menus):
            for at, rows in enumerate(which == case):
                missed[at, ...][rows] = menu[min(at, len(menu) - 1)].missed(shares[at, ...][rows])
        return shards._replace(cache_bytes=shares * whole, missed=missed)

    def _chosen(self, menus: list[list[TablePlan]], shards: TableShards, best: Array) -> Choice:
        menu = menus[self._cases[1].item(0)]
        picked = (_pick(np.asarray(each), best) for each in shards)
        own = TableShards(*(x if x.ndim else float(x) for x in picked))
        return Choice(own, menu[min(np.asarray(best).item(0), len(menu) - 1)])


@lru_cache(maxsize=256)
def _menu(
    tables: TableSet,
    sharding: str,
    any_rows: bool,
    kept_shares: tuple[float | None, ...],
    ranks: int,
    node: int,
    batch: float,
) -> list[TablePlan]:
    """Return the plans that are worth pricing. A search asks for the same ones in every pass."""
    masks = [coldest(tables, np.inf if x is None else x) for x in kept_shares]
    tiers, traffic = {mask.tobytes(): mask for mask in masks}, Traffic(tables, batch)
    plans = [
        TablePlan(each, traffic, on_host & (each.replicated.all() | ~each.replicated))
        for each in assignments(tables, sharding, ranks, node, batch, any_rows)
        for on_host in tiers.values()
    ]
    return undominated(plans)


def _pick(candidates: Array, best: Array) -> Array:
    if not np.ndim(best):
        return np.asarray(candidates[best] if candidates.ndim else candidates)
    every = np.broadcast_to(candidates, (len(candidates), *best.shape))
    return np.asarray(np.take_along_axis(every, best[None], axis=0)[0])
