"""What a fit to whole runs minimises, and the fit that leaves each family out in turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array
from perfmodel.constants import Constants, priors, shipped
from perfmodel.errors import ConfigError
from perfmodel.validation import scoring
from perfmodel.validation.fitting import fit, fittable
from perfmodel.validation.runs import Runs

# Runs of one family share a cluster and its software, so however many there are, they count as
# about this many independent measurements.
FAMILY_WEIGHT = 10.0
_MOST_PER_ROW = 2.0
_TTFT_WEIGHT = 0.2  # under load it is only a factor-of-two estimate
_OOM_WEIGHT, _COMPLETED_WEIGHT = 2.0, 0.5  # runs that fail are rarer, and dearer to miss
_VERDICT_MARGIN = 0.01  # by which a verdict should be right, as a share of the capacity


@dataclass(frozen=True, eq=False)
class Objective:
    """Tables of runs whose errors one fit minimises together."""

    tables: Sequence[Runs]

    @cached_property
    def _terms(self) -> list[list["_Term"]]:
        return [list(_terms(runs)) for runs in self.tables]

    def residuals(self, constants: Constants) -> Array:
        predicted = [runs.predict(constants, scoring.scored(runs)) for runs in self.tables]
        pairs = zip(predicted, self._terms, strict=True)
        return np.concatenate([t.residuals(each) for each, terms in pairs for t in terms], axis=-1)

    def weights(self) -> Array:
        return np.concatenate([term.weights for terms in self._terms for term in terms])

    def families(self) -> Array:
        pairs = zip(self.tables, self._terms, strict=True)
        return np.concatenate([scoring.families(runs) for runs, terms in pairs for _ in terms])

    def names(self) -> list[str]:
        return fittable(*(name for runs in self.tables for name in runs.kind.constants))

    def from_priors(self, base: Constants | None = None) -> Constants:
        """`base`, with the constants of this fit back at their priors."""
        return (base or shipped()).updated({name: priors()[name].value for name in self.names()})

    def fit(self, centre: Constants) -> dict[str, float]:
        return fit(self.residuals, self.weights()[None], self.names(), centre)[0]

    def left_out(self, base: Constants | None = None) -> list[dict[str, Array]]:
        """Each table's predictions, by a fit from the priors without the row's family."""
        weights, family, centre = self.weights(), self.families(), self.from_priors(base)
        folds = sorted(set(family[weights > 0]))
        if len(folds) < 2:
            raise ConfigError("leaving one family out needs measured runs of two or more families")
        kept = np.array([weights * (family != name) for name in folds] + [weights])
        fits = fit(self.residuals, kept, self.names(), centre)
        found = []
        for runs in self.tables:
            names = scoring.families(runs)
            fold = np.array([folds.index(name) if name in folds else -1 for name in names])
            columns = {name: np.full(len(fold), np.nan) for name in runs.kind.measured}
            for index in set(fold):
                for name, each in runs.predict(centre.updated(fits[index]), fold == index).items():
                    columns[name] = np.where(fold == index, each[0], columns[name])
            found.append(columns)
        return found


class _Term(NamedTuple):
    """One error for each row of a table."""

    residuals: Callable[[dict[str, Array]], Array]  # of the predicted columns
    weights: Array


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
    if "ttft_ms" in measured:
        served = np.isin(runs.column("mode"), ("concurrency", "rate"))
        loaded = np.where(served, measured["ttft_ms"], np.nan)
        yield against(loaded, itemgetter("ttft_ms"), _TTFT_WEIGHT)
    if "oom" in measured:
        yield against(measured["peak_mem_gib"], itemgetter("peak_mem_gib"), 1)
        # A step time is no verdict: the run may have saved memory in ways that its row omits.
        failed, known = measured["oom"] == 1, scored & np.isfinite(measured["oom"])
        side = np.where(failed, -1, 1)  # only a wrong verdict costs anything
        yield _Term(
            lambda columns: np.maximum(side * np.log(columns["oom"]) + _VERDICT_MARGIN, 0),
            known * np.where(failed, _OOM_WEIGHT, _COMPLETED_WEIGHT),
        )
