"""Find the best of some candidates by branch and bound, and count why the others lost."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from perfmodel.arrays import Array, Num
from perfmodel.config import MAX_COUNT
from perfmodel.errors import ConfigError, suggest
from perfmodel.explore.batch import BATCH_ROWS, Case, blocks, broken
from perfmodel.explore.floors import energy_floor_s, floor_parts, floor_s
from perfmodel.explore.layouts import Family, Keys, Table, length, taken
from perfmodel.tasks.config import Task
from perfmodel.tasks.memory import MARGIN
from perfmodel.tasks.stepped import Stepped

CRITERIA = ("time", "cost", "energy")
TOO_LARGE = "does not fit in memory"
TOO_CLOSE = "fits, but not with the margin"
OUTRANKED = "cannot be among the best"
_FIRST_BATCH = 64  # cores; a few good ones set a bar that spares most of the rest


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
        # The floors found so far for each core, by recompute policy. The first holds for all.
        floors: dict[str, Array] = {}
        cores = {**family.cores, "core": np.arange(length(family.cores))}
        for variant in family.variants:
            known = next(iter(floors.values()), np.zeros(length(cores)))
            known = floors.setdefault(variant.get("recompute", ""), known.copy())
            trial = _Trial(self, family, variant, self.case.having(variant))
            rows = trial.legal(trial.keep(cores, known <= self.bar, OUTRANKED))
            if isinstance(self.case.task, Task):
                rows = trial.in_batches(rows, trial.with_floors)
                if length(rows):
                    known[rows["core"]] = rows["floor"]
                    trial.price_best_first(trial.fitting(rows))
            else:
                trial.in_batches(rows, trial.price)

    def fits_any(self, family: Family) -> bool:
        """Whether some candidate fits. The last policy recomputes most, so needs least."""
        policy = family.variants[-1].get("recompute")
        variant = next(each for each in family.variants if each.get("recompute") == policy)
        trial = _Trial(self, family, variant, self.case.having(variant))
        rows = trial.in_batches(trial.legal(family.cores), trial.with_memory)
        return bool(length(rows) and length(trial.fitting(rows)))

    def raise_bar(self, scores: Array) -> None:
        if self.goal.top is None:
            return
        self._best = np.sort(np.concatenate([self._best, scores]))[: self.goal.top]
        if len(self._best) == self.goal.top:
            self.bar = self._best[-1]


@dataclass(frozen=True, eq=False)
class _Trial:
    """One variant of a family. Its methods narrow a table of rows, or add columns to it."""

    ranking: Ranking
    family: Family
    variant: Keys
    case: Case

    def keep(self, rows: Table, chosen: Array, reason: str) -> Table:
        if chosen.all():
            return rows
        self._reject(rows, ~chosen, reason)
        return taken(rows, chosen)

    def _reject(self, rows: Table, chosen: Any, reason: str) -> None:
        self.ranking.rejected[reason] += int(
            (self.family.counts(rows, self.variant) * chosen).sum()
        )

    def _at(self, rows: Table) -> Case:
        keys = self.family.keys(rows)
        plain = length(rows) == 1
        return self.case.having({k: int(v[0]) if plain else v for k, v in keys.items()})

    def legal(self, rows: Table) -> Table:
        if not length(rows):
            return rows
        legal, faults = broken(self._at(rows).evaluate().rules())
        for reason, where in faults:
            self._reject(rows, where, reason)
        return taken(rows, np.broadcast_to(legal, length(rows))) if faults else rows

    def in_batches(self, rows: Table, step: Callable[[Table], Table]) -> Table:
        """The rows with the columns that `step` gives, less those that it refuses."""
        most = self.case.batch_rows if step == self.price else None
        parts = [self._tried(part, step) for part in _split(rows, most)]
        return _joined(parts) or taken(rows, slice(0))

    def _tried(self, rows: Table, step: Callable[[Table], Table]) -> Table:
        try:
            return {**rows, **step(rows)}
        except ConfigError as error:  # such as a failed link that cuts some layouts in two
            if (count := length(rows)) > 1:
                return _joined([self._tried(half, step) for half in _split(rows, -(-count // 2))])
            self._reject(rows, True, str(error))
            return {}

    def with_memory(self, rows: Table) -> Table:
        evaluation = self._at(rows).evaluate()
        if isinstance(evaluation, Stepped):
            return _spread({"peak_memory_bytes": evaluation.plain.peak_memory_bytes}, rows)
        return _spread(evaluation.columns(), rows)

    def with_floors(self, rows: Table) -> Table:
        """Memory too has a floor: that with no interleaving, and ZeRO over all replicas."""
        evaluation = self._at(rows).evaluate()
        assert isinstance(evaluation, Stepped)
        estimate = evaluation.plain
        found = _spread(floor_parts(estimate), rows)
        vpp = rows["most_vpp"] if self.family.vpps else estimate.job.layout.vpp
        extra = {"peak_memory_bytes": estimate.peak_memory_bytes, "floor": self._floor(found, vpp)}
        return found | _spread(extra, rows)

    def _floor(self, rows: Table, vpp: Num) -> Array:
        floor = energy_floor_s if self.ranking.goal.by == "energy" else floor_s
        return np.asarray(floor(rows, vpp)) * (1 - 1e-9)  # rounding must not cost a tie

    def fitting(self, rows: Table) -> Table:
        ranking, peak_bytes = self.ranking, rows["peak_memory_bytes"]
        if peak_bytes[least := peak_bytes.argmin()] < ranking.leanest_bytes:
            keys = {key: int(column[least]) for key, column in self.family.keys(rows).items()}
            ranking.leanest, ranking.leanest_bytes = {**keys, **self.variant}, peak_bytes[least]
        if not isinstance(self.case.task, Task):  # a serving engine keeps a margin of its own
            return self.keep(rows, rows["fits"], TOO_LARGE)
        capacity = self.case.system.gpu.memory_bytes
        rows = self.keep(rows, peak_bytes <= capacity, TOO_LARGE)
        roomy = rows["peak_memory_bytes"] <= (1 - ranking.goal.margin) * capacity
        return self.keep(rows, roomy, TOO_CLOSE)

    def price_best_first(self, cores: Table) -> None:
        cores = taken(cores, np.argsort(cores["floor"]))
        count = _FIRST_BATCH if self.case.batch_rows > 1 else 1
        while length(cores := self.keep(cores, cores["floor"] <= self.ranking.bar, OUTRANKED)):
            rows = self.family.with_vpp(taken(cores, slice(count)))
            if "vpp" in rows:
                hopeful = self._floor(rows, rows["vpp"]) <= self.ranking.bar
                rows = self.keep(rows, hopeful, OUTRANKED)
            self.in_batches(self.legal(self.family.with_shards(rows, self.variant)), self.price)
            cores, count = taken(cores, slice(count, None)), min(count * 8, 4096)

    def price(self, rows: Table) -> Table:
        columns = _spread(self._at(rows).evaluate().columns(), rows)
        rows = self.fitting({**rows, **columns})
        scores = self._scores(rows)
        self.ranking.raise_bar(scores)
        chosen = scores <= self.ranking.bar
        rows = self.keep(rows, chosen, OUTRANKED)
        if length(rows):
            keys, figures = self.family.keys(rows), {name: rows[name] for name in columns}
            self.ranking.kept.append(Priced(self.variant, keys, figures, scores[chosen]))
        return {}

    def _scores(self, rows: Table) -> Array:
        """Less is better. On one system, cost goes with time."""
        system = self.case.system
        if self.ranking.goal.by == "energy":
            return rows["energy_per_step_j"] / (system.num_devices * (system.gpu.tdp_w or 1))
        serves = not isinstance(self.case.task, Task)
        return 1 / rows["samples_per_s"] if serves else rows["step_time_s"]


def _spread(values: dict[str, Num], rows: Table) -> Table:
    return {name: np.broadcast_to(value, length(rows)) for name, value in values.items()}


def _split(rows: Table, most: int | None) -> list[Table]:
    return [taken(rows, cut) for (cut,) in blocks([length(rows)], most or BATCH_ROWS)]


def _joined(parts: list[Table]) -> Table:
    parts = [part for part in parts if part]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]} if parts else {}
