"""Fit the constants of power to measured watts, given those of time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from perfmodel.arrays import Array, Num
from perfmodel.constants import Constants, priors
from perfmodel.tasks.case import Case
from perfmodel.validation import scoring
from perfmodel.validation.fitting import Unknowns, fit, fittable, linearised
from perfmodel.validation.objective import FAMILY_WEIGHT
from perfmodel.validation.runs import WATTS, Runs

_SCATTER_WEIGHT = 0.1  # against a time: two runs of one setting differ by 14% in their watts
_FOLD_REACH = 1.0  # in a logarithm


def has_watts(runs: Runs) -> bool:
    return bool(np.isfinite(runs.numbers(WATTS)).any())


def is_timed(runs: Runs) -> bool:
    """Return whether a table measures anything but watts."""
    return any(np.isfinite(runs.numbers(name)).any() for name in runs.kind.measured)


@dataclass(frozen=True, eq=False)
class WattsFit:
    tables: Sequence[Runs]
    centre: Constants

    @classmethod
    def from_priors(cls, tables: Sequence[Runs], base: Constants) -> "WattsFit":
        return cls(tables, base.updated({x: priors()[x].value for x in fittable("power")}))

    def _joined(self, label: scoring.Label) -> Array:
        return np.concatenate([label(runs) for runs in self.tables])

    @cached_property
    def _measured(self) -> Array:
        return self._joined(lambda runs: runs.numbers(WATTS))

    @cached_property
    def _weights(self) -> Array:
        counts = self._joined(scoring.scored) & np.isfinite(self._measured)
        family = self._joined(scoring.families)
        sizes = np.array([counts[family == name].sum() for name in family])
        own = _SCATTER_WEIGHT if len(set(family[counts])) > 1 else 1.0  # one site's runs agree
        return np.asarray(own * counts * np.minimum(FAMILY_WEIGHT / np.maximum(sizes, 1), 2))

    @cached_property
    def _batches(self) -> list[tuple[Array, Case, Num]]:
        """Each batch with its rows. A replay is played once, and then follows its closed form."""
        found, first = [], 0
        for runs in self.tables:
            for rows, case in runs.batches:
                own = replace(case, constants=self.centre)
                places = first + np.array(rows)
                if np.isfinite(self._measured[places]).any() and WATTS in own.evaluation.columns():
                    quick = replace(own, task=own.evaluation.stand_in) if own.replayed else own
                    found.append((places, quick, _watts(own) / _watts(quick)))
            first += len(runs.table)
        return found

    def _residuals(self, constants: Constants) -> Array:
        settings = max(np.size(value) for value in constants.values.values())
        watts = np.full((settings, len(self._measured)), np.nan)
        for places, case, ratio in self._batches:
            watts[:, places] = _watts(replace(case, constants=constants)) * ratio
        return np.asarray(np.log(watts / self._measured))

    @cached_property
    def _unknowns(self) -> Unknowns:
        return Unknowns.around(self.centre, fittable("power"))

    @cached_property
    def values(self) -> dict[str, float]:
        return fit(self._residuals, self._weights, self._unknowns, self.centre)

    def left_out(self, label: scoring.Label) -> list[Array]:
        """Return each table's watts by a fit without the row's source or family, to first order
        about the whole fit."""
        names, whole = self._unknowns.names, self.centre.updated(self.values)
        logs = np.log([float(whole(name)) for name in names])
        error, slopes = linearised(self._residuals, names, whole)
        labels, folded = self._joined(label), error.copy()
        for rows in (labels == name for name in set(labels)):
            other = self._unknowns.best(logs, error, slopes, self._weights * ~rows, _FOLD_REACH)
            folded[rows] += slopes[rows] @ (other - logs)
        ends = np.cumsum([len(runs.table) for runs in self.tables])
        return np.split(self._measured * np.exp(folded), ends[:-1])


def _watts(case: Case) -> Num:
    return case.evaluation.columns()[WATTS]
