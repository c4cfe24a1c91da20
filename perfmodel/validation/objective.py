"""What a fit to whole runs minimises, and the fit that leaves each family out in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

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
_TTFT_WEIGHT = 0.1  # under load it is only a factor-of-two estimate
_OOM_WEIGHT, _COMPLETED_WEIGHT = 2.0, 0.5  # runs that fail are rarer, and dearer to miss
_VERDICT_MARGIN = 0.01  # by which a verdict should be right, as a share of the capacity


@dataclass(frozen=True, eq=False)
class Objective:
    """Tables of runs whose errors one fit minimises together."""

    tables: Sequence[Runs]

    def residuals(self, constants: Constants) -> Array:
        terms = [term for runs in self.tables for term in _terms(runs, runs.predict(constants))]
        return np.concatenate(terms, axis=-1)

    def weights(self) -> Array:
        return np.concatenate([weight for runs in self.tables for weight in _weights(runs)])

    def families(self) -> Array:
        each = [scoring.families(runs) for runs in self.tables for _ in _weights(runs)]
        return np.concatenate(each)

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
        batch = centre.updated({key: np.array([[each[key]] for each in fits]) for key in fits[0]})
        found = []
        for runs in self.tables:
            fold = [folds.index(name) if name in folds else -1 for name in scoring.families(runs)]
            predicted = runs.predict(batch).items()
            found.append({name: each[fold, np.arange(len(fold))] for name, each in predicted})
        return found


def _terms(runs: Runs, predicted: dict[str, Array]) -> list[Array]:
    measured = scoring.measurements(runs)
    terms = [np.log(scoring.metric(runs, predicted) / scoring.metric(runs, measured))]
    if "oom" in predicted:
        terms.append(np.log(predicted["peak_mem_gib"] / measured["peak_mem_gib"]))
        # Only a wrong verdict costs anything.
        wrong_side = np.log(predicted["oom"]) * np.where(measured["oom"] == 1, -1, 1)
        terms.append(np.maximum(wrong_side + _VERDICT_MARGIN, 0))
    if "ttft_ms" in predicted:
        terms.append(np.log(predicted["ttft_ms"] / measured["ttft_ms"]))
    return terms


def _weights(runs: Runs) -> list[Array]:
    """One array for each of `_terms`."""
    measured, family, scored = (
        scoring.measurements(runs),
        scoring.families(runs),
        scoring.scored(runs),
    )

    def by_family(values: Array) -> Array:
        counts = scored & np.isfinite(values)
        sizes = np.array([counts[family == name].sum() for name in family])
        return np.where(counts, np.minimum(FAMILY_WEIGHT / np.maximum(sizes, 1), _MOST_PER_ROW), 0)

    timed = scoring.metric(runs, measured)
    weights = [by_family(timed)]
    if "oom" in measured:
        known = scored & (np.isfinite(timed) | np.isfinite(measured["oom"]))
        verdicts = np.where(measured["oom"] == 1, _OOM_WEIGHT, _COMPLETED_WEIGHT)
        weights += [by_family(measured["peak_mem_gib"]), verdicts * known]
    if "ttft_ms" in measured:
        loaded = runs.column("mode") == "concurrency"
        weights.append(_TTFT_WEIGHT * by_family(np.where(loaded, measured["ttft_ms"], np.nan)))
    return weights
