"""What a fit to whole runs minimises."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array
from perfmodel.constants import Constants, priors
from perfmodel.validation import scoring
from perfmodel.validation.fitting import NOISE, fittable
from perfmodel.validation.rl_steps import PHASE
from perfmodel.validation.runs import Factors, Runs

# Runs of one family share a cluster and its software, so however many there are, they count as
# about this many independent measurements.
FAMILY_WEIGHT = 10.0
_MOST_PER_ROW = 2.0
_RL_SCATTER = 0.2  # of log errors between sources: an RL run's keys leave much unsaid
_PHASE_WEIGHT = 0.5  # an RL step's phases are parts of a time that counts already
# What a serving run's other figures count as, beside the one that it is scored on. They keep
# prefill and decode from cancelling. TTFT under load, and tails, are factor-of-two estimates.
_OTHER_FIGURES = {
    "tpot_ms": 0.5,
    "itl_p50_ms": 0.3,
    "output_tokens_per_s": 0.3,
    "ttft_ms": 0.2,
    "tpot_p50_ms": 0.1,
    "e2e_s": 0.1,
    "ttft_p50_ms": 0.05,
    "ttft_p99_ms": 0.05,
    "tpot_p99_ms": 0.05,
    "itl_p99_ms": 0.05,
}
_OOM_WEIGHT, _COMPLETED_WEIGHT = 2.0, 0.5  # runs that fail are rarer, and dearer to miss
_VERDICT_MARGIN = 0.01  # by which a verdict should be right, as a share of the capacity


@dataclass(frozen=True, eq=False)
class Objective:
    """Tables of runs whose errors one fit minimises together."""

    tables: Sequence[Runs]

    @cached_property
    def _terms(self) -> list[list["_Term"]]:
        return [list(_terms(runs)) for runs in self.tables]

    def residuals(self, constants: Constants, factors: Sequence[Factors] = ()) -> Array:
        """`factors` are for each table."""
        found = []
        for runs, terms, own in zip(self.tables, self._terms, factors or repeat({}), strict=False):
            counted = np.any([term.weights > 0 for term in terms], axis=0)
            predicted = runs.predict(constants, counted, own)
            found += [term.residuals(predicted) for term in terms]
        return np.concatenate(found, axis=-1)

    def weights(self) -> Array:
        return np.concatenate([term.weights for terms in self._terms for term in terms])

    def of_time(self) -> Array:
        """Return which of the residuals are of times, and not of memory."""
        return np.concatenate([np.full(len(x.weights), x.of_time) for t in self._terms for x in t])

    def of_metric(self) -> Array:
        """Return which of the residuals are of the one figure that each row is scored on."""
        return np.concatenate([np.full(len(x.weights), x is t[0]) for t in self._terms for x in t])

    def shared_weights(self) -> Array:
        """Return the weights in a fit to many sources' runs."""
        is_rl = self.labels(lambda runs: np.full(len(runs.table), runs.kind.name == "rl"))
        return self.weights() * np.where(is_rl, NOISE / _RL_SCATTER, 1)

    def labels(self, label: scoring.Label) -> Array:
        pairs = zip(self.tables, self._terms, strict=True)
        return np.concatenate([label(runs) for runs, terms in pairs for _ in terms])

    def names(self) -> list[str]:
        return fittable(*(name for runs in self.tables for name in runs.kind.constants))

    def site_names(self) -> list[str]:
        workloads = tuple(f"{runs.kind.constants[0]}." for runs in self.tables)
        return [name for name in fittable("site") if name.startswith(workloads)]

    def from_priors(self, base: Constants) -> Constants:
        """`base`, with the constants of this fit back at their priors."""
        return base.updated({x: priors()[x].value for x in (*self.names(), *self.site_names())})


class _Term(NamedTuple):
    """One error for each row of a table."""

    residuals: Callable[[dict[str, Array]], Array]  # of the predicted columns
    weights: Array
    of_time: bool = True


def _ranking(runs: Runs, timed: Array) -> _Term:
    """Each layout of a sweep against the others. An unscored row's time may be off, but by as much
    as theirs."""
    sweep, family = runs.column("sweep", "").astype(str), scoring.families(runs)
    counts = (sweep != "") & np.isfinite(timed) & (np.array(runs.reasons) == "")
    together = (sweep[:, None] == sweep) & counts
    means = together / np.maximum(together.sum(axis=1, keepdims=True), 1)
    sizes = np.array([counts[family == name].sum() for name in family])

    def residuals(columns: dict[str, Array]) -> Array:
        errors = np.nan_to_num(np.log(scoring.metric(runs, columns) / timed))
        return np.asarray(errors - errors @ means.T)

    return _Term(residuals, counts * np.minimum(FAMILY_WEIGHT / np.maximum(sizes, 1), 1))


def _given(name: str, columns: dict[str, Array]) -> Array:
    """Return a predicted column, with NaN where the run's mode has no such figure."""
    return np.where(columns[name] > 0, columns[name], np.nan)


def _terms(runs: Runs) -> Iterator[_Term]:
    measured, family, scored = (
        scoring.measurements(runs),
        scoring.families(runs),
        scoring.scored(runs),
    )

    def against(
        values: Array, predicted: Callable[[dict[str, Array]], Array], weight: float
    ) -> _Term:
        counts = scored & np.isfinite(values)
        sizes = np.array([counts[family == name].sum() for name in family])
        each = weight * np.minimum(FAMILY_WEIGHT / np.maximum(sizes, 1), _MOST_PER_ROW)
        return _Term(lambda columns: np.log(predicted(columns) / values), each * counts)

    timed = scoring.metric(runs, measured)
    yield against(timed, partial(scoring.metric, runs), 1)
    if runs.kind.name == "training":
        yield _ranking(runs, timed)
    for name in measured:
        if name.startswith(PHASE):
            yield against(measured[name], itemgetter(name), _PHASE_WEIGHT)
    if runs.kind.name == "serving":
        for name, weight in _OTHER_FIGURES.items():
            others = np.where(measured[name] == timed, np.nan, measured[name])
            yield against(others, partial(_given, name), weight)
    if "oom" in measured:
        yield against(measured["peak_mem_gib"], itemgetter("peak_mem_gib"), 1)._replace(
            of_time=False
        )
        # A step time is no verdict: the run may have saved memory in ways that its row omits.
        failed, known = measured["oom"] == 1, scored & np.isfinite(measured["oom"])
        side = np.where(failed, -1, 1)  # only a wrong verdict costs anything
        yield _Term(
            lambda columns: np.maximum(side * np.log(columns["oom"]) + _VERDICT_MARGIN, 0),
            known * np.where(failed, _OOM_WEIGHT, _COMPLETED_WEIGHT),
            of_time=False,
        )
