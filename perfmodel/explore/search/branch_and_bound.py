"""Find the best of some candidates by branch and bound, and count why the others lost."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from perfmodel.arrays import Array, Num, scalar
from perfmodel.config import MAX_COUNT
from perfmodel.engine.estimate import full_power_s
from perfmodel.engine.lower_bound import bound_parts, lower_bound_s
from perfmodel.engine.pipeline_schedules import SCHEDULES
from perfmodel.errors import ConfigError, suggest
from perfmodel.explore.batch import BATCH_ROWS, batch_rows, blocks, broken
from perfmodel.explore.figures import bottleneck, figures
from perfmodel.explore.limits import OF_MACHINE, Limit, check_columns
from perfmodel.explore.search import serving_candidates, training_candidates
from perfmodel.explore.search.candidates import CandidateGroup, Keys, Table, length, taken
from perfmodel.lowering.constraints import Rule
from perfmodel.results.bill import bill
from perfmodel.results.diagnosis import MARGIN
from perfmodel.results.evaluation import Evaluation
from perfmodel.tasks.case import Case
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.training.config import Task

# For each kind of task: its `groups` of candidates, their `score`, and a winner's `layout`.
SPACES = {Task: training_candidates, ServingTask: serving_candidates}
CRITERIA = ("time", "cost", "energy")
TOO_LARGE = "does not fit in memory"
HOST_TOO_SMALL = "does not fit in host memory"
TOO_CLOSE = "fits, but not with the margin"
PRUNED = "cannot be among the best"
_FIRST_BATCH = 64  # bases; a few good ones set an incumbent that spares most of the rest
# Switches are tried on the best layouts without them: at most this many, and this much slower.
# Recomputing every layer adds a third to a step.
_SEEDS, _SEED_SLACK = 1000, 1.4
_Question: TypeAlias = Callable[[Table], dict[str, Num]]


@dataclass(frozen=True)
class Goal:
    by: str = "time"
    margin: float = MARGIN  # the share of memory to leave free
    top: int | None = None
    limits: tuple[Limit, ...] = ()
    breakdown: bool = False  # rows carry the parts of their step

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


def table_row(case: Case, keys: Keys, columns: Keys) -> dict[str, Any]:
    """Some candidates, as a table shows them."""
    shared = {"params": case.model.params, "cost_model": case.cost_model.name}
    layout = SPACES[type(case.task)].layout(case.having(keys), keys)
    return {**layout, "valid": True, **columns, **shared}


@dataclass(eq=False)
class Ranking:
    """One search's progress. Each candidate ends in `kept` or is counted in `rejected`."""

    case: Case
    goal: Goal
    keeps_seeds: bool = False
    kept: list[Priced] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)
    least_memory: dict[str, Any] = field(default_factory=dict)  # the keys of the least memory seen
    least_bytes: float = math.inf
    incumbent: float = math.inf  # the score that a candidate must reach to be among the best
    pruned: str = PRUNED  # why those that cannot reach it lose
    _best: Array = field(default_factory=lambda: np.empty(0))

    @cached_property
    def outside(self) -> "Ranking":
        """The best that fit but break a limit, which a switch may yet bring within it."""
        return Ranking(self.case, Goal(self.goal.by, self.goal.margin))

    @property
    def some_fit(self) -> bool:
        return bool(self.kept or self.outside.kept)

    def set_aside(self, variant: Keys, keys: Table, scores: Array) -> None:
        outside = self.outside
        outside.update_incumbent(scores)
        if (near := scores <= outside._worst_seed).any():
            outside.kept.append(Priced(variant, taken(keys, near), {}, scores[near]))

    def add(self, group: CandidateGroup) -> None:
        if group.least_bytes > max(self.least_bytes, self._capacity_bytes):
            self.rejected[TOO_LARGE] += len(group.variants)
            return
        # The bound found so far for each base, by recompute policy. The first's holds for all.
        bounds: dict[str, Array] = {}
        for variant in group.variants:
            trial = _Trial(self, group, variant, self.case.having(variant))
            first = next(iter(bounds.values())) if bounds else trial.first_bounds()
            trial.run(bounds.setdefault(variant.get("recompute", ""), first.copy()))

    def fits_any(self, group: CandidateGroup) -> bool:
        """Whether some candidate fits. The last policy recomputes most, so needs least."""
        if group.least_bytes > self._capacity_bytes:
            return False
        policy = group.variants[-1].get("recompute")
        variant = next(each for each in group.variants if each.get("recompute") == policy)
        apart = Ranking(self.case, self.goal)  # so that nothing is counted twice
        trial = _Trial(apart, group, variant, self.case.having(variant))
        batches = trial.batches(trial.legal(group.bases), trial.memory, BATCH_ROWS)
        return any(length(trial.fitting(rows)) for rows in batches)

    @property
    def _capacity_bytes(self) -> float:
        return scalar(self.case.system.gpu.memory_bytes)

    @property
    def room_bytes(self) -> float:
        return (1 - self.goal.margin) * self._capacity_bytes

    def update_incumbent(self, scores: Array) -> None:
        top = self.goal.top
        self._best = np.sort(np.concatenate([self._best, scores]))[: max(top or 0, _SEEDS)]
        if top is not None and len(self._best) >= top:
            self.incumbent = max(self._best[top - 1], self._worst_seed * self.keeps_seeds)

    @property
    def _worst_seed(self) -> float:
        if not len(self._best):
            return math.inf
        last = self._best[_SEEDS - 1] if len(self._best) >= _SEEDS else math.inf
        return float(min(last, self._best[0] * _SEED_SLACK))

    def seed_sets(self) -> list[list[tuple[Keys, Table]]]:
        """Those within the limits and those outside, apart: neither crowds the other out."""
        worst, outside = self._worst_seed, self.outside
        return [self._seeds(worst), outside._seeds(min(worst, outside._worst_seed))]

    def _seeds(self, worst: float) -> list[tuple[Keys, Table]]:
        """The variants with their rows, both best first. They do not depend on the goal's `top`."""
        found: dict[tuple[Any, ...], list[Table]] = {}
        for each in self.kept:
            rows = taken(each.keys | {"score": each.scores}, each.scores <= worst)
            if length(rows):
                found.setdefault(tuple(each.variant.items()), []).append(rows)
        seeds = []
        for variant, parts in found.items():
            rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            seeds.append((dict(variant), taken(rows, np.lexsort(list(rows.values())))))
        return sorted(seeds, key=lambda each: each[1]["score"][0])


@dataclass(frozen=True, eq=False)
class _Trial:
    """One variant of a group."""

    ranking: Ranking
    group: CandidateGroup
    variant: Keys
    case: Case

    def first_bounds(self) -> Array:
        """Bases that differ only in their expert degrees share a bound, found once for all."""
        group = self.group
        if group.dense is None:
            return np.zeros(length(group.bases))
        dense = group.dense | {"dense": np.arange(length(group.dense))}
        bounds = np.zeros(length(dense))
        for rows in self.batches(dense, self._dense_bounds, BATCH_ROWS):
            bounds[rows["dense"]] = np.nan_to_num(rows["bound"])  # some rows are illegal
        return bounds[group.bases["dense"]]

    def run(self, bounds: Array) -> None:
        """Try the bases from the lowest bound up, and raise the `bounds` of those tried."""
        bases = self.group.bases | {"base": np.arange(len(bounds)), "bound": bounds.copy()}
        bases = self.legal(self._not_pruned(bases))
        if not self.group.bounded:  # too few to screen
            self._price(self._launchable(bases))
            return
        for batch in self._best_first(bases, BATCH_ROWS // 8, BATCH_ROWS):
            for rows in self.batches(batch, self._bounds, BATCH_ROWS):
                bounds[rows["base"]] = rows["bound"]
                few = min(_FIRST_BATCH, batch_rows(self.case))
                for best in self._best_first(self.fitting(rows), few, few * _FIRST_BATCH):
                    self._price(self._launchable(self.legal(self._completed(best))))

    def _best_first(self, bases: Table, count: int, most: int) -> Iterator[Table]:
        """Growing batches, until the incumbent that they set rules out the rest."""
        order = np.argsort(bases["bound"])
        while len(order) and bases["bound"][order[0]] <= self.ranking.incumbent:
            yield self._not_pruned(taken(bases, order[:count]))
            order, count = order[count:], min(count * 8, most)
        self._reject(bases, order, self.ranking.pruned)

    def _completed(self, bases: Table) -> Table:
        rows = self.group.with_vpp(bases)
        if "vpp" in rows:
            rows = self._not_pruned(rows | {"bound": self._bound(rows, rows["vpp"])})
        rows = {key: column for key, column in rows.items() if key != "peak_memory_bytes"}
        return self.group.with_shards(rows, self.variant)

    def _price(self, candidates: Table) -> None:
        score, system = SPACES[type(self.case.task)].score, self.case.system
        full_power_w = bill(system).chips_w or 1.0
        for rows in self.batches(candidates, self._columns, batch_rows(self.case)):
            names = [name for name in rows if name not in candidates]
            rows = self.fitting(rows)
            rows["bound"] = score(rows, self.ranking.goal.by, full_power_w)  # now exact
            rows = self._within_limits(rows, names)  # only these may set the incumbent
            self.ranking.update_incumbent(rows["bound"])
            if length(rows := self._not_pruned(rows)):
                keys, columns = self.group.keys(rows), {name: rows[name] for name in names}
                self.ranking.kept.append(Priced(self.variant, keys, columns, rows["bound"]))

    # Ways to narrow a table. Each counts the candidates that it drops.

    def legal(self, rows: Table) -> Table:
        return self._obeying(rows, lambda evaluation: evaluation.rules())

    def _launchable(self, rows: Table) -> Table:
        given = self.ranking.case.task.model_fields_set
        return self._obeying(rows, lambda evaluation: evaluation.launch_rules(given))

    def _obeying(self, rows: Table, rules: Callable[[Evaluation[Any]], Iterable[Rule]]) -> Table:
        if not length(rows):
            return rows
        legal, faults = broken(rules(self._evaluation(rows)))
        for reason, where in faults:
            self._reject(rows, np.broadcast_to(where, length(rows)), reason)
        return taken(rows, np.broadcast_to(legal, length(rows))) if faults else rows

    def fitting(self, rows: Table) -> Table:
        ranking, peak_bytes = self.ranking, rows["peak_memory_bytes"]
        if peak_bytes[least := peak_bytes.argmin()] < ranking.least_bytes:
            keys = {key: int(column[least]) for key, column in self.group.keys(rows).items()}
            ranking.least_memory, ranking.least_bytes = {**keys, **self.variant}, peak_bytes[least]
        if self.case.evaluation.keeps_margin:
            return self._keep(rows, rows["fits"], TOO_LARGE)
        rows = self._keep(rows, peak_bytes <= self.case.system.gpu.memory_bytes, TOO_LARGE)
        if "fits" in rows:
            rows = self._keep(rows, rows["fits"], HOST_TOO_SMALL)
        return self._keep(rows, rows["peak_memory_bytes"] <= ranking.room_bytes, TOO_CLOSE)

    def _within_limits(self, rows: Table, names: Iterable[str]) -> Table:
        ranking, count = self.ranking, length(rows)
        if not (ranking.goal.limits and count):
            return rows
        keys, columns = self.group.keys(rows), {name: rows[name] for name in names}
        shown = table_row(ranking.case, {**self.variant, **keys}, columns | bottleneck(columns))
        check_columns(ranking.goal.limits, shown)
        within = np.ones(count, bool)
        for limit in ranking.goal.limits:
            holds = limit.holds(shown)
            self._reject(rows, within & ~holds, limit.reason)
            within &= holds
            if limit.column in OF_MACHINE and not holds.any():  # so no other layout meets it either
                ranking.incumbent, ranking.pruned = -math.inf, limit.reason
        if not within.all():
            ranking.set_aside(self.variant, taken(keys, ~within), rows["bound"][~within])
        return taken(rows, within)

    def _not_pruned(self, rows: Table) -> Table:
        return self._keep(rows, rows["bound"] <= self.ranking.incumbent, self.ranking.pruned)

    def _keep(self, rows: Table, chosen: Array, reason: str) -> Table:
        if chosen.all():
            return rows
        self._reject(rows, ~chosen, reason)
        return taken(rows, np.flatnonzero(chosen))

    def _reject(self, rows: Table, chosen: Array | slice, reason: str) -> None:
        self.ranking.rejected[reason] += int(self.group.counts(rows, self.variant)[chosen].sum())

    # Ways to ask the engine for more columns.

    def batches(self, rows: Table, ask: _Question, most: int) -> Iterator[Table]:
        for (cut,) in blocks([length(rows)], most):
            part = taken(rows, cut)
            try:
                found = ask(part)
            except ConfigError as error:  # such as a failed link that cuts some layouts in two
                if length(part) > 1:
                    yield from self.batches(part, ask, length(part) // 2)
                elif ask != self._dense_bounds:  # whose rows are tried again in full
                    self._reject(part, slice(None), str(error))
            else:
                yield part | {k: np.broadcast_to(v, length(part)) for k, v in found.items()}

    def _evaluation(self, rows: Table) -> Evaluation[Any]:
        keys, alone = self.group.keys(rows), length(rows) == 1
        return self.case.having({k: int(v[0]) if alone else v for k, v in keys.items()}).evaluation

    def _columns(self, rows: Table) -> dict[str, Num]:
        return figures(self._evaluation(rows), self.ranking.goal.breakdown)

    def memory(self, rows: Table) -> dict[str, Num]:
        evaluation = self._evaluation(rows)
        if evaluation.keeps_margin:
            return evaluation.columns()
        return {"peak_memory_bytes": evaluation.peak_memory_bytes}

    def _bounds(self, rows: Table) -> dict[str, Num]:
        """Memory too has a bound: that with no interleaving, and ZeRO over all replicas."""
        evaluation = self._evaluation(rows)
        parts = bound_parts(evaluation.plain_steps[0].estimate)
        if evaluation.task.ep_overlap and self.group.vpps:  # its extra chunk shrinks with vpp
            evaluation = replace(self, case=self.case.having({"ep_overlap": False}))._evaluation(
                rows
            )
        bound = self._bound(parts, rows["most_vpp"])
        return parts | {"bound": bound, "peak_memory_bytes": evaluation.peak_memory_bytes}

    def _dense_bounds(self, rows: Table) -> dict[str, Num]:
        parts = bound_parts(self._evaluation(rows).plain_steps[0].estimate, experts=False)
        return {"bound": self._bound(parts, rows["most_vpp"])}

    def _bound(self, parts: Mapping[str, Num], vpp: Num) -> Array:
        bound = lower_bound_s(SCHEDULES[self.case.evaluation.task.pp_schedule], parts, vpp)
        bound = (
            full_power_s(bound, parts["kernels_s"]) if self.ranking.goal.by == "energy" else bound
        )
        return np.asarray(bound * (1 - 1e-9))  # rounding must not cost a tie
