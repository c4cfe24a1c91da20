"""What a search is asked for, and the best candidates that it has found so far."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from perfmodel.arrays import Array
from perfmodel.config import MAX_COUNT
from perfmodel.errors import ConfigError
from perfmodel.explore.figures import case_columns
from perfmodel.explore.limits import Limit
from perfmodel.explore.search import serving_candidates, training_candidates
from perfmodel.explore.search.candidates import Keys, Table, joined, taken
from perfmodel.explore.search.criteria import Column, column_of
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.progress import Meter
from perfmodel.explore.search.training_candidates import SWITCH_KEYS
from perfmodel.results.diagnosis import MARGIN
from perfmodel.tasks.case import Case
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.training.config import Task

# For each kind of task: its `groups` of candidates, their `score`, and a winner's `layout`.
SPACES = {Task: training_candidates, ServingTask: serving_candidates}
PRUNED = "cannot be among the best"
# Switches are tried on the best layouts without them: at most this many, and this much slower.
# Recomputing every layer adds a third to a step.
_SEEDS, _SEED_SLACK = 1000, 1.4
_LEAST_GAIN = 0.005  # over the best, for which a layout may offload or leave GPUs idle
_SCORE_BITS = 36  # rounding, which depends on what else is in a batch, must not settle a tie


@dataclass(frozen=True)
class Goal:
    by: str = "time"
    margin: float = MARGIN  # the share of memory to leave free
    top: int | None = None
    limits: tuple[Limit, ...] = ()
    breakdown: bool = False  # rows carry the parts of their step

    def __post_init__(self) -> None:
        column_of(self.by)
        if not (isinstance(self.margin, int | float) and 0 <= self.margin < 1):
            raise ConfigError(f"margin = {self.margin!r}: must be a share below 1, such as 0.1")
        whole = isinstance(self.top, int | np.integer) and 1 <= self.top <= MAX_COUNT
        if self.top is not None and not whole:
            raise ConfigError(f"top = {self.top!r}: must be a whole number from 1, or None for all")

    @property
    def column(self) -> Column | None:
        """What it ranks by, if that is a column. No bound is known for one, so none prunes."""
        return column_of(self.by)


@dataclass(frozen=True, eq=False)
class Priced:
    """A batch of candidates that fit, with their figures."""

    variant: Keys
    keys: Table
    columns: Table
    scores: Array  # at each point; NaN where one does not fit, or has lost

    def by_choice(self, choices: Sequence[Keys]) -> Iterator["Priced"]:
        """Yield it whole; or, if its rows have keys that are not numbers, each as a variant."""
        if not choices:
            yield self
            return
        for row, index in enumerate(self.keys["choice"]):
            cut = slice(row, row + 1)
            columns = taken(self.columns, cut)
            if np.isnan(columns.get("cache_hit_rate", 0.0)).all():  # only other rows have a cache
                columns.pop("cache_hit_rate")
            yield Priced({**self.variant, **choices[index]}, {}, columns, self.scores[:, cut])


class Seeds(NamedTuple):
    """A variant's layouts on which switches may be tried."""

    variant: Keys
    keys: Table
    scores: Array  # as in `Priced`; first those within the limits, then any that are outside


def table_row(case: Case, keys: Keys, columns: Keys) -> dict[str, Any]:
    """Return some candidates as a table shows them."""
    layout = SPACES[type(case.task)].layout(case.having(keys), keys)
    return {**layout, "valid": True, **columns, **case_columns(case)}


def rounded(values: Array) -> Array:
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 2.0**_SCORE_BITS), exponents - _SCORE_BITS))


@dataclass(eq=False)
class Ranking:
    """One search's progress, with a row for each point in its arrays. Each candidate ends in
    `kept` or is counted in `rejected`: under its last reason, if the points have several."""

    points: Points
    goal: Goal
    keeps_seeds: bool = False
    meter: Meter = field(default_factory=Meter)  # of the candidates that are kept or rejected
    kept: list[Priced] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)
    broken: dict[Limit, Array] = field(default_factory=dict)  # the points where some layout did
    least_memory: dict[str, Any] = field(default_factory=dict)  # the keys of the least memory seen
    least_bytes: float = math.inf
    failure: str = ""  # why a legal candidate could not be priced
    pruned: str = PRUNED  # why those that cannot reach the incumbent lose
    places: dict[frozenset[Any], int] = field(default_factory=dict)  # of the variants, as tried
    # For each variant, the least bound at each point among its candidates that did not fit.
    _too_large: dict[frozenset[Any], Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._best = np.empty((len(self.points), 0))
        # The score that a candidate must reach to be among the best.
        self.incumbent = np.full((len(self.points), 1), np.inf)
        # The best score before switches, which layouts with offload or idle GPUs must reach.
        self.bar = self.incumbent.copy()

    @cached_property
    def outside(self) -> "Ranking":
        """The best layouts that fit but break a limit, which a switch may yet bring within it."""
        return Ranking(self.points, Goal(self.goal.by, self.goal.margin))

    @property
    def some_fit(self) -> Array:
        both = np.hstack([self._best[:, :1], self.outside._best[:, :1]])
        return np.asarray((~np.isnan(both)).any(axis=1))

    @cached_property
    def room_bytes(self) -> Array:
        return (1 - self.goal.margin) * self.points.capacity_bytes

    def keep(self, priced: Priced) -> None:
        self.kept.append(priced)
        self.meter.add(priced.scores.shape[1])

    def reject(self, reason: str, count: float) -> None:
        self.rejected[reason] += int(count)
        self.meter.add(int(count))

    def note_too_large(self, variant: Keys, bounds: Array) -> None:
        least = np.fmin.reduce(bounds, axis=1, keepdims=True, initial=np.inf)
        self._too_large[frozenset(variant.items())] = np.minimum(self.too_large(variant), least)

    def too_large(self, variant: Keys) -> Array:
        """Return, at each point, the least bound of a variant's candidates that did not fit."""
        return self._too_large.get(frozenset(variant.items()), np.full(self.bar.shape, np.inf))

    def lower_bar(self) -> None:
        """Lower the bar to the best score; where no layout is within the limits, to any's."""
        best = np.where(np.isinf(self.placed(1)), self.outside.placed(1), self.placed(1))
        self.bar = np.where(np.isneginf(self.incumbent), -np.inf, np.minimum(self.bar, best))

    def absorb(self, other: "Ranking") -> None:
        """Take in the layouts of another search that clearly beat all of this one's."""
        if not self.some_fit.any() and other.some_fit.any():
            self.rejected += other.rejected
        needed = (1 - _LEAST_GAIN) * self.placed(1)
        for priced in other.kept:
            if (rows := (better := priced.scores < needed).any(axis=0)).any():
                scores = np.where(better, priced.scores, np.nan)[:, rows]
                keys, columns = taken(priced.keys, rows), taken(priced.columns, rows)
                self.precedence(priced.variant)
                self.kept.append(Priced(priced.variant, keys, columns, scores))
                self.update_incumbent(scores)
        self.outside.update_incumbent(other.outside._best)
        for limit, at in other.broken.items():
            self.broken[limit] = at | self.broken.get(limit, np.array(False))
        self.bar = np.where(other.some_fit[:, None], np.minimum(self.bar, other.bar), self.bar)

    def set_aside(self, variant: Keys, keys: Table, scores: Array) -> None:
        """Note candidates that fit but break a limit."""
        outside = self.outside
        outside.update_incumbent(scores)
        if (near := (scores <= outside._worst_seed).any(axis=0)).any():
            outside.keep(Priced(variant, taken(keys, near), {}, scores[:, near]))

    def update_incumbent(self, scores: Array) -> None:
        top = self.goal.top
        self._best = np.sort(np.hstack([self._best, scores]))[:, : max(top or 0, _SEEDS)]
        if top is not None:
            seed = self._worst_seed if self.keeps_seeds else 0.0
            self.incumbent = np.minimum(self.incumbent, np.maximum(self.placed(top), seed))

    def placed(self, place: int) -> Array:
        """Return the score in a place, counted from 1, at each point; infinite if it is empty."""
        if self._best.shape[1] < place:
            return np.full((len(self.points), 1), np.inf)
        return np.asarray(np.fmin(self._best[:, place - 1 : place], np.inf))

    @property
    def _worst_seed(self) -> Array:
        return np.asarray(np.minimum(self.placed(_SEEDS), self.placed(1) * _SEED_SLACK))

    def precedence(self, variant: Keys) -> tuple[int, int, str]:
        """Among equals, the variant with the fewest switches goes first, then the first tried."""
        plain = frozenset(pair for pair in variant.items() if pair[0] not in SWITCH_KEYS)
        return len(variant), self.places.setdefault(plain, len(self.places)), str(variant)

    def seeds(self) -> list[Seeds]:
        """Return the layouts to try switches on. Those within the limits and those outside are
        chosen apart, so that neither crowds the other out, and whatever the goal's `top`."""
        sets = [(self.kept, self._worst_seed)]
        if self.outside.kept:
            sets.append((self.outside.kept, np.minimum(sets[0][1], self.outside._worst_seed)))
        tables: dict[tuple[Any, ...], list[Table]] = {}
        for index, (kept, worst) in enumerate(sets):
            for priced in kept:
                if (rows := (near := priced.scores <= worst).any(axis=0)).any():
                    scores = np.full((len(sets), len(self.points), rows.sum()), np.nan)
                    scores[index] = np.where(near, priced.scores, np.nan)[:, rows]
                    table = taken(priced.keys, rows) | {"scores": scores}
                    tables.setdefault(tuple(priced.variant.items()), []).append(table)
        seeds = [_as_seeds(dict(variant), joined(parts)) for variant, parts in tables.items()]
        return sorted(seeds, key=lambda layouts: self.precedence(layouts.variant))


def _as_seeds(variant: Keys, table: Table) -> Seeds:
    """Return a table's layouts in order of their keys."""
    scores = table.pop("scores")
    order = np.lexsort(list(table.values())) if table else np.arange(1)
    return Seeds(variant, taken(table, order), scores[..., order])
