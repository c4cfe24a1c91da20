"""Find the best of some candidates by branch and bound, and count why the others lost."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, cast

import numpy as np

from perfmodel.arrays import Array, Num, scalar
from perfmodel.config import MAX_COUNT
from perfmodel.errors import ConfigError, suggest
from perfmodel.explore.batch import BATCH_ROWS, Case, blocks, broken
from perfmodel.explore.floors import energy_floor_s, floor_parts, floor_s
from perfmodel.explore.layouts import Family, Keys, Table, length, taken
from perfmodel.tasks.config import Task
from perfmodel.tasks.estimate import Estimate
from perfmodel.tasks.memory import MARGIN
from perfmodel.tasks.simulate import Evaluation
from perfmodel.tasks.stepped import Stepped

CRITERIA = ("time", "cost", "energy")
TOO_LARGE = "does not fit in memory"
TOO_CLOSE = "fits, but not with the margin"
OUTRANKED = "cannot be among the best"
_FIRST_BATCH = 64  # cores; a few good ones set a bar that spares most of the rest
_Question: TypeAlias = Callable[[Table], dict[str, Num]]


@dataclass(frozen=True)
class Goal:
    by: str = "time"
    margin: float = MARGIN  # the share of memory to leave free
    top: int | None = None

    def __post_init__(self) -> None:
        if self.by not in CRITERIA:
            raise ConfigError(f"cannot rank by '{self.by}'; {suggest(self.by, CRITERIA)}")
        if not (isinstance(self.margin, int | float) and 0 <= self.margin < 1):
            raise ConfigError(f"margin = {self.margin!r}: must be a share below 1, such as 0.1")
        whole = isinstance(self.top, int | np.integer) and 1 <= self.top <= MAX_COUNT
        if self.top is not None and not whole:
            raise ConfigError(f"top = {self.top!r}: must be a whole number from 1, or None for all")


@dataclass(frozen=True, eq=False)
class Priced:
    """Candidates that fit."""

    variant: Keys
    keys: Table
    columns: Table
    scores: Array


@dataclass(eq=False)
class Ranking:
    """One search's progress. Each candidate ends in `kept` or is counted in `rejected`."""

    case: Case
    goal: Goal
    kept: list[Priced] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)
    leanest: dict[str, Any] = field(default_factory=dict)  # the keys of the least memory seen
    leanest_bytes: float = math.inf
    bar: float = math.inf  # the score that a candidate must reach to be among the best
    _best: Array = field(default_factory=lambda: np.empty(0))

    def add(self, family: Family) -> None:
        if family.least_bytes > max(self.leanest_bytes, self._capacity_bytes):
            self.rejected[TOO_LARGE] += len(family.variants)
            return
        # The floor found so far for each core, by recompute policy. The first's holds for all.
        floors: dict[str, Array] = {}
        for variant in family.variants:
            trial = _Trial(self, family, variant, self.case.having(variant))
            first = next(iter(floors.values())) if floors else trial.first_floors()
            trial.run(floors.setdefault(variant.get("recompute", ""), first.copy()))

    def fits_any(self, family: Family) -> bool:
        """Whether some candidate fits. The last policy recomputes most, so needs least."""
        if family.least_bytes > self._capacity_bytes:
            return False
        policy = family.variants[-1].get("recompute")
        variant = next(each for each in family.variants if each.get("recompute") == policy)
        trial = _Trial(self, family, variant, self.case.having(variant))
        batches = trial.batches(trial.legal(family.cores), trial.memory, BATCH_ROWS)
        return any(length(trial.fitting(rows)) for rows in batches)

    @property
    def _capacity_bytes(self) -> float:
        return scalar(self.case.system.gpu.memory_bytes)

    def raise_bar(self, scores: Array) -> None:
        if self.goal.top is None:
            return
        self._best = np.sort(np.concatenate([self._best, scores]))[: self.goal.top]
        if len(self._best) == self.goal.top:
            self.bar = self._best[-1]


@dataclass(frozen=True, eq=False)
class _Trial:
    """One variant of a family."""

    ranking: Ranking
    family: Family
    variant: Keys
    case: Case

    def first_floors(self) -> Array:
        """Cores that differ only in their expert degrees share a floor, found once for all."""
        family = self.family
        if family.dense is None:
            return np.zeros(length(family.cores))
        dense = family.dense | {"dense": np.arange(length(family.dense))}
        floors = np.zeros(length(dense))
        for rows in self.batches(dense, self._dense_floors, BATCH_ROWS):
            floors[rows["dense"]] = np.nan_to_num(rows["floor"])  # some rows are illegal
        return floors[family.cores["dense"]]

    def run(self, floors: Array) -> None:
        """Try the cores from the lowest floor up, and raise the `floors` of those tried."""
        cores = self.family.cores | {"core": np.arange(len(floors)), "floor": floors.copy()}
        cores = self.legal(self._hopeful(cores))
        if not (isinstance(self.case.task, Task) and "replicas" in cores):  # too few to screen
            self._price(cores)
            return
        for batch in self._best_first(cores, BATCH_ROWS // 8, BATCH_ROWS):
            for rows in self.batches(batch, self._floors, BATCH_ROWS):
                floors[rows["core"]] = rows["floor"]
                few = min(_FIRST_BATCH, self.case.batch_rows)
                for best in self._best_first(self.fitting(rows), few, few * _FIRST_BATCH):
                    self._price(self.legal(self._completed(best)))

    def _best_first(self, cores: Table, count: int, most: int) -> Iterator[Table]:
        """Growing batches, until the bar that they set rules out the rest."""
        order = np.argsort(cores["floor"])
        while len(order) and cores["floor"][order[0]] <= self.ranking.bar:
            yield self._hopeful(taken(cores, order[:count]))
            order, count = order[count:], min(count * 8, most)
        self._reject(cores, order, OUTRANKED)

    def _completed(self, cores: Table) -> Table:
        rows = self.family.with_vpp(cores)
        if "vpp" in rows:
            rows = self._hopeful(rows | {"floor": self._floor(rows, rows["vpp"])})
        rows = {key: column for key, column in rows.items() if key != "peak_memory_bytes"}
        return self.family.with_shards(rows, self.variant)

    def _price(self, candidates: Table) -> None:
        for rows in self.batches(candidates, self._columns, self.case.batch_rows):
            names = [name for name in rows if name not in candidates]
            rows = self.fitting(rows)
            rows["floor"] = self._scores(rows)  # it can rise no further
            self.ranking.raise_bar(rows["floor"])
            if length(rows := self._hopeful(rows)):
                keys, figures = self.family.keys(rows), {name: rows[name] for name in names}
                self.ranking.kept.append(Priced(self.variant, keys, figures, rows["floor"]))

    def _scores(self, rows: Table) -> Array:
        """Less is better. On one system, cost goes with time."""
        system = self.case.system
        if self.ranking.goal.by == "energy":
            full_power_w = system.num_devices * (system.gpu.tdp_w or 1.0)
            return np.asarray(rows["energy_per_step_j"] / full_power_w)
        serves = not isinstance(self.case.task, Task)
        return 1 / rows["samples_per_s"] if serves else rows["step_time_s"]

    # Ways to narrow a table. Each counts the candidates that it drops.

    def legal(self, rows: Table) -> Table:
        if not length(rows):
            return rows
        legal, faults = broken(self._evaluation(rows).rules())
        for reason, where in faults:
            self._reject(rows, np.broadcast_to(where, length(rows)), reason)
        return taken(rows, np.broadcast_to(legal, length(rows))) if faults else rows

    def fitting(self, rows: Table) -> Table:
        ranking, peak_bytes = self.ranking, rows["peak_memory_bytes"]
        if peak_bytes[least := peak_bytes.argmin()] < ranking.leanest_bytes:
            keys = {key: int(column[least]) for key, column in self.family.keys(rows).items()}
            ranking.leanest, ranking.leanest_bytes = {**keys, **self.variant}, peak_bytes[least]
        if not isinstance(self.case.task, Task):  # a serving engine keeps a margin of its own
            return self._keep(rows, rows["fits"], TOO_LARGE)
        capacity = self.case.system.gpu.memory_bytes
        rows = self._keep(rows, peak_bytes <= capacity, TOO_LARGE)
        roomy = rows["peak_memory_bytes"] <= (1 - ranking.goal.margin) * capacity
        return self._keep(rows, roomy, TOO_CLOSE)

    def _hopeful(self, rows: Table) -> Table:
        return self._keep(rows, rows["floor"] <= self.ranking.bar, OUTRANKED)

    def _keep(self, rows: Table, chosen: Array, reason: str) -> Table:
        if chosen.all():
            return rows
        self._reject(rows, ~chosen, reason)
        return taken(rows, np.flatnonzero(chosen))

    def _reject(self, rows: Table, chosen: Array | slice, reason: str) -> None:
        self.ranking.rejected[reason] += int(self.family.counts(rows, self.variant)[chosen].sum())

    # Ways to ask the engine for more columns.

    def batches(self, rows: Table, ask: _Question, most: int) -> Iterator[Table]:
        for (cut,) in blocks([length(rows)], most):
            part = taken(rows, cut)
            try:
                found = ask(part)
            except ConfigError as error:  # such as a failed link that cuts some layouts in two
                if length(part) > 1:
                    yield from self.batches(part, ask, length(part) // 2)
                elif ask != self._dense_floors:  # whose rows are tried again in full
                    self._reject(part, slice(None), str(error))
            else:
                yield part | {k: np.broadcast_to(v, length(part)) for k, v in found.items()}

    def _evaluation(self, rows: Table) -> Evaluation:
        keys, alone = self.family.keys(rows), length(rows) == 1
        return self.case.having({k: int(v[0]) if alone else v for k, v in keys.items()}).evaluate()

    def _estimate(self, rows: Table) -> Estimate:
        return cast(Stepped, self._evaluation(rows)).plain

    def _columns(self, rows: Table) -> dict[str, Num]:
        return self._evaluation(rows).columns()

    def memory(self, rows: Table) -> dict[str, Num]:
        if not isinstance(self.case.task, Task):
            return self._columns(rows)
        return {"peak_memory_bytes": self._estimate(rows).peak_memory_bytes}

    def _floors(self, rows: Table) -> dict[str, Num]:
        """Memory too has a floor: that with no interleaving, and ZeRO over all replicas."""
        estimate = self._estimate(rows)
        parts = floor_parts(estimate)
        floor = self._floor(parts, rows["most_vpp"])
        if estimate.job.task.ep_overlap and self.family.vpps:  # its extra chunk shrinks with vpp
            estimate = replace(self, case=self.case.having({"ep_overlap": False}))._estimate(rows)
        return parts | {"floor": floor, "peak_memory_bytes": estimate.peak_memory_bytes}

    def _dense_floors(self, rows: Table) -> dict[str, Num]:
        parts = floor_parts(self._estimate(rows), experts=False)
        return {"floor": self._floor(parts, rows["most_vpp"])}

    def _floor(self, parts: Mapping[str, Num], vpp: Num) -> Array:
        floor = energy_floor_s if self.ranking.goal.by == "energy" else floor_s
        return np.asarray(floor(parts, vpp) * (1 - 1e-9))  # rounding must not cost a tie
