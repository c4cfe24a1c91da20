"""Find the best of some candidates by branch and bound (Land and Doig, 1960).

Pricing a layout in full is slow, and a lower bound on its step is quick. So bases (see
`candidates.py`) are taken from the lowest bound up, and one whose bound is worse than the
incumbent, the last of the best so far, is dropped unpriced. Those that are legal and fit are
branched on vpp and the ZeRO shard group, and priced. Every dropped candidate is counted by reason.

A table's `bound` has a row for each point, and is NaN at those where a candidate is out. The
candidate stays in the table for as long as it is in at any point.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from perfmodel.arrays import Array, Mask, Num, scalar
from perfmodel.engine.lower_bound import lower_bound_s
from perfmodel.engine.pipeline_schedules import SCHEDULES
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import BATCH_ROWS, blocks
from perfmodel.explore.figures import bottleneck
from perfmodel.explore.limits import OF_MACHINE, check_columns
from perfmodel.explore.search.candidates import (
    CandidateGroup,
    Keys,
    Rules,
    Table,
    joined,
    length,
    screened,
    taken,
)
from perfmodel.explore.search.energy import least_energy_s
from perfmodel.explore.search.questions import MEMORY, Questions
from perfmodel.explore.search.ranking import SPACES, Priced, Ranking, rounded, table_row
from perfmodel.explore.search.strategies import written
from perfmodel.explore.search.training_candidates import job_of
from perfmodel.lowering.constraints import Rule
from perfmodel.results.evaluation import Evaluation

TOO_LARGE = "does not fit in memory"
HOST_TOO_SMALL = "does not fit in host memory"
TOO_CLOSE = "fits, but not with the margin"
_PARTS = ("slowest_s", "all_stages_s", "kernels_s", "microbatches", "layers")
_Question: TypeAlias = Callable[[Table], dict[str, Num]]


def add(ranking: Ranking, group: CandidateGroup, at: Mask = True) -> None:
    """Try a group's candidates `at` some points: for all its rows of `dense`, or for each."""
    for reason, rows in group.illegal.items():
        ranking.rejected[reason] += group.count(rows)
    if group.least_bytes > max(ranking.least_bytes, ranking.points.capacity_bytes.max()):
        ranking.reject(TOO_LARGE, len(group.variants))
        return
    bases = _Bases(ranking, group, at)
    for variant in group.variants:
        ranking.precedence(variant)
        _Trial(bases, variant).run()


def fits_any(ranking: Ranking, group: CandidateGroup, at: Mask = True) -> Array:
    """Return the points where some candidate fits, trying the policy that recomputes most."""
    points, policy = ranking.points, group.variants[-1].get("recompute")
    fits = np.zeros((len(points), 1), bool)
    if group.least_bytes > points.capacity_bytes.max():
        return fits
    variant = next(keys for keys in group.variants if keys.get("recompute") == policy)
    apart = Ranking(points, ranking.goal)  # so that nothing is counted twice
    for rows in _Trial(_Bases(apart, group, at), variant).fitting_bases():
        fits |= ~np.isnan(rows["bound"]).all(axis=1, keepdims=True)
        if np.all(fits == at):
            break
    return fits


@dataclass(eq=False)
class _Bounds:
    """What is known of each base's time under one recompute policy, at any stage of ZeRO."""

    least_s: Array
    parts: Table = field(default_factory=dict)  # of the bases that are `known`

    def __post_init__(self) -> None:
        self.known = np.zeros(self.least_s.shape[-1], bool)

    def learn(self, bases: Array, least_s: Array, parts: Table) -> None:
        self.least_s[:, bases], self.known[bases] = least_s, True
        for name, values in parts.items():
            self.parts.setdefault(name, np.empty(self.least_s.shape))[:, bases] = values


@dataclass(eq=False)
class _Bases:
    """A group's bases, and what its variants find out about them."""

    ranking: Ranking
    group: CandidateGroup
    at: Mask
    _policies: dict[str, _Bounds] = field(default_factory=dict)
    _legal: dict[int | None, Array] = field(default_factory=dict)

    @cached_property
    def pairs(self) -> Table:
        return self.group.pairs()

    @cached_property
    def no_bound(self) -> Array:
        """A bound of 0 for each row of `dense`, and NaN at the points that are not tried."""
        shape = len(self.ranking.points), length(self.group.dense)
        return np.broadcast_to(np.where(self.at, 0.0, np.nan), shape)

    def rows(self, chosen: Array) -> Table:
        return self.group.bases(taken(self.pairs, chosen)) | {"base": chosen}

    def legal(self, variant: Keys) -> Array:
        """Return a mask of the bases known to be legal at a variant's stage of ZeRO."""
        return self._legal.setdefault(variant.get("zero"), np.zeros(self.group.size, bool))

    def bounds(self, variant: Keys) -> _Bounds:
        """Return the bounds under a variant's recompute policy. The first policy recomputes
        least, so its bounds hold for the others, which start from them."""
        if not self._policies:
            first = _Trial(self, self.group.variants[0])
            least_s = first.dense_bounds()[:, self.pairs["dense"]]
            self._policies[first.variant.get("recompute", "")] = _Bounds(least_s)
        if (policy := variant.get("recompute", "")) not in self._policies:
            name, bounds = next(iter(self._policies.items()))
            self._policies = {name: _Bounds(bounds.least_s), policy: _Bounds(bounds.least_s.copy())}
        return self._policies[policy]


class _Trial:
    """The search of one variant of a group."""

    def __init__(self, bases: _Bases, variant: Keys) -> None:
        self.bases, self.ranking, self.group = bases, bases.ranking, bases.group
        self.variant, self.points = variant, bases.ranking.points.having(variant)
        self.ask = Questions(self.points, self.group, self.ranking.goal.breakdown)

    def run(self) -> None:
        if not self.group.bounded:  # too few to screen
            rows = self.group.dense | {"bound": self.bases.no_bound}
            self._price(self._launchable(self._not_pruned(rows)))
            return
        # A pass costs as much for few candidates as for thousands, so they wait for each other.
        waiting: list[Table] = []
        for rows in self._promising_bases():
            waiting.append(self._with_vpp(self.fitting(rows)))
            if sum(self._counts(part).sum() for part in waiting) >= self.points.batch_rows / 4:
                self._price_best(joined(waiting))
                waiting = []
        if waiting:
            self._price_best(joined(waiting))

    def fitting_bases(self) -> Iterator[Table]:
        bases, dense = self.bases, self.bases.pairs["dense"]
        every = np.arange(len(dense))
        for (cut,) in blocks([len(dense)], self.points.batch_rows):
            rows = bases.rows(every[cut]) | {"bound": bases.no_bound[:, dense[cut]]}
            yield from self._that_fit(self._legal(rows))

    def _that_fit(self, bases: Table) -> Iterator[Table]:
        for part, answers in self._asked(bases, self.ask.memory):
            yield self.fitting(part | self._by_point(part, answers))

    def dense_bounds(self) -> Array:
        """Bases that differ only in their expert degrees share a bound, found once for all."""
        bounds, dense = self.bases.no_bound.copy(), self.group.dense
        if self.group.experts is not None:
            rows = dense | {"dense": np.arange(length(dense))}
            for part, answers in self._asked(rows, self.ask.dense_parts):
                bound = self._bound(self._by_point(part, answers), part["most_vpp"])
                bounds[:, part["dense"]] += np.nan_to_num(bound)  # some rows are illegal
        return bounds

    def _may_launch(self) -> Array:
        """Mark the rows of `dense` that the framework may launch with some other degrees."""
        group, keys, count = self.group, self.group.keys(self.group.dense), length(self.group.dense)
        unchosen = [key for key in group.free if key not in keys]
        branches = {"vpp": group.vpps, "shard_degree": group.shard_degrees}
        unchosen += [key for key, values in branches.items() if values]
        legal, faults = screened(self.points.first, keys, count, unchosen, self._launch_rules)
        for reason, where in faults.items():
            self.ranking.reject(reason, (self._counts(group.dense) * where).sum())
        return legal

    def _promising_bases(self) -> Iterator[Table]:
        """Yield bases from the lowest bound up, with their memory and their bound's parts."""
        if not (launches := self._may_launch()).any():
            return
        bounds, dense = self.bases.bounds(self.variant), self.bases.pairs["dense"]
        chosen = np.flatnonzero(launches[dense])
        counts = self._counts(self.group.dense) / self.group.dense.get("expert_options", 1)
        least_s, most = bounds.least_s[:, chosen], self.points.batch_rows
        for batch in self._best_first(least_s, counts[dense[chosen]], np.ones(len(chosen)), most):
            rows = self.bases.rows(chosen[batch]) | {"bound": least_s[:, batch]}
            rows = self._legal(rows)
            if self.ranking.rejected[TOO_LARGE] and not self.ranking.some_fit.any():
                # Perhaps nothing will, and memory is quicker to find than time.
                rows = joined([*self._that_fit(rows)] or [taken(rows, slice(0))])
            known = bounds.known[rows["base"]].all()
            for part, answers in self._asked(rows, self.ask.memory if known else self.ask.parts):
                part |= taken(bounds.parts, part["base"]) if known else {}
                part |= self._by_point(part, answers)
                if not known:
                    part["bound"] = self._raised(part, part["most_vpp"])
                    bounds.learn(part["base"], part["bound"], {x: part[x] for x in _PARTS})
                yield self._not_pruned(part)

    def _best_first(self, bound: Array, counts: Array, work: Array, most: int) -> Iterator[Array]:
        """Yield batches of rows that take `most` work, until the incumbent rules out the rest."""
        left = np.arange(len(counts))
        if work.sum() > most:
            lowest = np.fmin.reduce(bound, axis=1, keepdims=True)
            left = np.argsort(np.fmin.reduce(bound / np.maximum(lowest, 1e-30)), kind="stable")
        while len(left):
            hopeful = (bound[:, left] <= self.ranking.incumbent).any(axis=0)
            self.ranking.reject(self.ranking.pruned, counts[left[~hopeful]].sum())
            left = left[hopeful]
            size = max(int(np.searchsorted(np.cumsum(work[left[:most]]), most, "right")), 1)
            if len(left):
                yield left[:size]
            left = left[size:]

    def _with_vpp(self, bases: Table) -> Table:
        rows = self.group.with_vpp(bases)
        if "vpp" in rows:
            rows = self._not_pruned(rows | {"bound": self._raised(rows, rows["vpp"])})
        return {key: column for key, column in rows.items() if key not in (*_PARTS, *MEMORY)}

    def _price_best(self, rows: Table) -> None:
        counts = self._counts(rows)
        most = min(self.points.batch_rows, BATCH_ROWS) if self.points.first.batchable else 1
        for batch in self._best_first(rows["bound"], counts, counts, most):
            self._price(self._launchable(self.group.with_shards(taken(rows, batch), self.variant)))

    def _price(self, candidates: Table) -> None:
        points, ranking = self.points, self.ranking
        score, chips_w = SPACES[type(points.case.task)].score, points.case.evaluation.bill.chips_w
        for rows, answers in self._asked(candidates, self.ask.columns, points.first.batchable):
            scores = score(answers, ranking.goal.by, 1.0 if chips_w is None else _or_one(chips_w))
            if column := ranking.goal.column:
                scores = column.score(answers, scores)
            rows |= self._by_point(rows, self.ask.against_capacity(answers))
            rows["bound"] = 0 * rows["bound"] + points.by_point(
                rounded(scores), length(rows)
            )  # exact
            rows = self.fitting(rows | {"row": np.arange(length(rows))})
            rows = self._within_limits(rows, answers)  # only these may set the incumbent
            ranking.update_incumbent(rows["bound"])
            if length(rows := self._not_pruned(rows)):
                columns = {name: points.column(x, rows["row"]) for name, x in answers.items()}
                priced = Priced(self.variant, self.group.keys(rows), columns, rows["bound"])
                for part in priced.by_choice(self.group.choices):
                    ranking.keep(part)

    # Ways to narrow a table. Each counts the candidates that it drops.

    def _legal(self, rows: Table) -> Table:
        """Return the legal bases. Those that passed under another policy are not checked again."""
        passed = self.bases.legal(self.variant)
        if not passed[rows["base"]].all():
            rows = self._obeying(rows, lambda evaluation: evaluation.rules())
            passed[rows["base"]] = True
        return rows

    def _launchable(self, rows: Table) -> Table:
        """Return the candidates that are legal and that the framework can launch."""
        return self._obeying(rows, self._all_rules)

    def _all_rules(self, evaluation: Evaluation[Any]) -> Iterator[Rule]:
        yield from evaluation.rules()
        yield from self._launch_rules(evaluation)

    def _launch_rules(self, evaluation: Evaluation[Any]) -> Iterable[Rule]:
        return evaluation.launch_rules(self.ranking.points.first.task.model_fields_set)

    def _obeying(self, rows: Table, rules: Rules) -> Table:
        if not (count := length(rows)):
            return rows
        legal, faults = self.ask.broken(rows, rules)
        if not faults:
            return rows
        counts = self._counts(rows)
        for reason, where in faults:
            self.ranking.reject(reason, counts[self.points.by_point(where, count)[0]].sum())
        return self._narrowed(rows, self.points.by_point(legal, count))[0]

    def fitting(self, rows: Table) -> Table:
        if not length(rows):
            return rows
        ranking, peak_bytes = self.ranking, rows["peak_memory_bytes"][0]
        too_large = rows["peak_memory_bytes"] > ranking.room_bytes
        ranking.note_too_large(self.variant, np.where(too_large, rows["bound"], np.nan))
        if peak_bytes[least := peak_bytes.argmin()] < ranking.least_bytes:
            keys = self.group.row_keys(rows, least)
            ranking.least_memory, ranking.least_bytes = {**keys, **self.variant}, peak_bytes[least]
        if self.points.case.evaluation.keeps_margin:
            return self._keep(rows, rows["fits"], TOO_LARGE)
        capacity_bytes = ranking.points.capacity_bytes
        rows = self._keep(rows, rows["peak_memory_bytes"] <= capacity_bytes, TOO_LARGE)
        rows = self._keep(rows, rows["fits"], HOST_TOO_SMALL)
        return self._keep(rows, rows["peak_memory_bytes"] <= ranking.room_bytes, TOO_CLOSE)

    def _within_limits(self, rows: Table, answers: Mapping[str, Num]) -> Table:
        ranking = self.ranking
        if not (ranking.goal.limits and length(rows)):
            return rows
        keys, scores = self.group.keys(rows), rows["bound"]
        columns = {name: self.points.column(x, rows["row"]) for name, x in answers.items()}
        layout = self.group.row_keys(rows, 0) if self.group.choices else keys
        figures = columns | bottleneck(columns)
        shown = table_row(ranking.points.first, {**self.variant, **layout}, figures)
        shown |= written([self.group.choices[index] for index in keys.get("choice", ())])
        check_columns(ranking.goal.limits, shown)
        within = ~np.isnan(scores)
        for limit in ranking.goal.limits:
            holds = limit.holds(shown)
            breaks, within = within & ~holds, within & holds
            ranking.reject(limit.reason, (breaks.any(axis=0) & ~within.any(axis=0)).sum())
            ranking.broken[limit] = breaks.any(axis=1) | ranking.broken.get(limit, np.array(False))
            if limit.column in OF_MACHINE and not holds.any():  # so no other layout meets it either
                ranking.incumbent[:], ranking.pruned = -np.inf, limit.reason
        ranking.set_aside(self.variant, keys, np.where(within, np.nan, scores))
        return self._narrowed(rows, within)[0]

    def _not_pruned(self, rows: Table) -> Table:
        return self._keep(rows, rows["bound"] <= self.ranking.incumbent, self.ranking.pruned)

    def _keep(self, rows: Table, chosen: Array, reason: str) -> Table:
        if chosen.all():
            return rows
        left, stays = self._narrowed(rows, chosen)
        self.ranking.reject(reason, self._counts(rows)[~stays].sum())
        return left

    def _narrowed(self, rows: Table, chosen: Array) -> tuple[Table, Array]:
        """Return the rows that are still in at some point, and a mask of them."""
        bound = np.where(chosen, rows["bound"], np.nan)
        stays = np.asarray(~np.isnan(bound).all(axis=0))
        return taken(rows | {"bound": bound}, np.flatnonzero(stays)), stays

    def _counts(self, rows: Table) -> Array:
        return self.group.counts(rows, self.variant)

    # Ways to ask the engine for more columns.

    def _asked(
        self, rows: Table, ask: _Question, together: bool = True
    ) -> Iterator[tuple[Table, dict[str, Num]]]:
        cuts = list(blocks([length(rows)], self.points.batch_rows if together else 1))
        for (cut,) in cuts:
            yield from self._answered(taken(rows, cut) if cuts[1:] else rows, ask)

    def _answered(self, rows: Table, ask: _Question) -> Iterator[tuple[Table, dict[str, Num]]]:
        try:
            answers = ask(rows)
        except ConfigError as error:  # such as a failed link that cuts some layouts in two
            if len(self.points) > 1:  # it may be true of only some of them
                raise
            if half := length(rows) // 2:
                for cut in (slice(half), slice(half, None)):
                    yield from self._answered(taken(rows, cut), ask)
            elif ask != self.ask.dense_parts:  # whose rows are tried again in full
                self.ranking.reject(str(error), self._counts(rows).sum())
                self.ranking.failure = str(error)
        else:
            yield rows, answers

    def _by_point(self, rows: Table, answers: Mapping[str, Num]) -> Table:
        return {name: self.points.by_point(value, length(rows)) for name, value in answers.items()}

    @property
    def _used_share(self) -> float:
        """The share of the system's GPUs that get a rank."""
        first = self.points.first
        return scalar(job_of(first).system.num_devices / first.system.num_devices)

    def _raised(self, rows: Table, vpp: Array) -> Array:
        """Return the rows' bounds from their parts, at the points where they are in."""
        return np.asarray(0 * rows["bound"] + self._bound(rows, vpp))

    def _bound(self, parts: Mapping[str, Num], vpp: Num) -> Array:
        bound = lower_bound_s(SCHEDULES[self.points.first.evaluation.task.pp_schedule], parts, vpp)
        if self.ranking.goal.column:
            return np.asarray(0 * bound)
        if self.ranking.goal.by == "energy":
            bound = least_energy_s(self.points, bound, parts["kernels_s"], self._used_share)
        return np.asarray(bound * (1 - 1e-9))  # rounding must not cost a tie


def _or_one(value: Num) -> Num:
    return np.where(value > 0, value, 1.0)
