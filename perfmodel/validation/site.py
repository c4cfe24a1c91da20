"""The fit to one site's runs, which moves a prediction only as far as they bear on it.

What the runs show goes first to the site's offsets (`costs/site.py`). The constants that all sites
share stay where they are for two runs, and come free as there are more. Runs that disagree with
each other count for less than runs that agree.
"""

from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from perfmodel.arrays import Array, Num, scalar
from perfmodel.constants import Constants, priors
from perfmodel.costs.site import FACTOR, cause_of, factor_sigma, offset_of
from perfmodel.validation.fitting import NOISE, Unknowns, fit, fittable
from perfmodel.validation.objective import Objective

SCATTER = 0.09  # of one site's log errors about their mean; this usual value counts as one run
_FEW = 5  # runs: past so many, their scatter averages out
_TRUSTING = 2  # rounds that take every run at its word, to find a cause that reconciles them
_TOO_FEW, _HALF_FREE = 2, 10  # runs at which shared constants have none and half of their variance


@dataclass(frozen=True, eq=False)
class _SiteUnknowns(Unknowns):
    """The factors of one offset share a heavy tail, so that a large gap is spread over them all."""

    def pull(self, drift: Array) -> Array:
        offsets = np.unique([offset_of(name) for name in self.names], return_inverse=True)[1]
        squares = np.bincount(offsets, self.of_site * (drift / self.sigma) ** 2)
        return np.asarray(self.sigma**-2 / np.sqrt(1 + squares[offsets]))


@dataclass(frozen=True, eq=False)
class _Asked(Constants):
    """Constants that note which factors some jobs look for."""

    factors: set[str] = field(default_factory=set)

    def __call__(self, name: str, *keys: str) -> Num:
        if name == FACTOR:
            self.factors.add(f"{name}.{keys[0]}")
        return super().__call__(name, *keys)


def fit_site(objective: Objective, centre: Constants) -> dict[str, float]:
    """Return the constants that one site's runs move from `centre`."""
    asked = _Asked(centre.values, traced=centre.traced)
    errors = objective.residuals(asked)[0]
    weights, of_time = objective.weights(), objective.of_time()
    timed = objective.of_metric() & (weights > 0) & np.isfinite(errors)
    workloads = {name.partition(".")[0] for name in objective.site_names()}
    offsets = [x for x in fittable("site", "own_site") if x.partition(".")[0] in workloads]
    factors = sorted(name for name in asked.factors if offset_of(name) in offsets)
    centre = centre.updated({x: scalar(centre(FACTOR, x.partition(".")[2])) for x in factors})
    freedom = _freedom(int(timed.sum())) if offsets else 1.0

    rounds = count()

    def residuals(constants: Constants) -> Array:
        found = objective.residuals(constants)
        scatter = NOISE if next(rounds) < _TRUSTING else _scatter(found[0, timed])
        return found * np.where(of_time, NOISE / scatter, 1)

    unknowns = _unknowns(centre, objective.names(), [*offsets, *factors], freedom)
    return fit(residuals, weights, unknowns, centre)


def _freedom(runs: int) -> float:
    """Return the share of their priors' sigma by which so many runs may move shared constants."""
    more = max(runs - _TOO_FEW, 0)
    return float(np.sqrt(more / (more + _HALF_FREE - _TOO_FEW)))


def _scatter(errors: Array) -> float:
    """Return how far a run is taken to lie from its site's others, for reasons of its own."""
    errors = errors[np.isfinite(errors)]
    runs = max(len(errors), 1)
    variance = (SCATTER**2 + np.sum((errors - errors.sum() / runs) ** 2)) / runs
    return max(NOISE, float(np.sqrt(variance * min(1, _FEW / runs))))


def _unknowns(centre: Constants, shared: list[str], own: list[str], freedom: float) -> Unknowns:
    """Memory has no offsets, so its constants are always free."""
    shares = {name: 1.0 if priors()[name].set == "memory" else freedom for name in shared}
    sigmas = {name: priors()[name].sigma * share for name, share in shares.items() if share}
    sigmas |= {name: factor_sigma(name) for name in own}
    names = list(sigmas)
    return replace(
        _SiteUnknowns.around(centre, names),
        sigma=np.array(list(sigmas.values())),
        of_site=np.array([cause_of(name) is not None for name in names]),
    )
