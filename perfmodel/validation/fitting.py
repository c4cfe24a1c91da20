"""Fit constants to measurements: robust least squares on log errors, within bounds, near priors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from perfmodel.arrays import Array, scalar
from perfmodel.constants import Constants, prior_of, priors

# Log errors, one per measurement. Given constants of shape (k, 1), it returns (k, measurements).
Residuals: TypeAlias = Callable[[Constants], Array]

NOISE = 0.04  # log error past which the loss turns linear: the spread between software releases
ROUNDS = 8
_NUDGE = 0.02  # wide enough for the finite differences to see past a kink
_FIRST_REACH = 0.6  # how far a round may move a log constant; it shrinks, so the rounds settle
_SITE_REACH = 3  # times that, for a site's: a slow network hides behind compute at first
_SKEW = 1.5  # a site's sigma is this much wider on the slow side, and narrower on the quick one
_SHRINK = 0.65
_ROUNDING = 1e-9  # a slope below this is no slope
_LEAST_SLOPE = 0.02  # of a log error in a log constant, for the measurement to tell of it
_AT_A_BOUND = 2e-3  # relative; stored values have four digits
_REWEIGHTINGS = 25
_STIFF = 1e8  # holds a constant at its bound


def fittable(*sets: str) -> list[str]:
    """The constants of the named sets that a fit may move."""
    return [name for name, prior in priors().items() if prior.set in sets and prior.sigma > 0]


@dataclass(frozen=True, eq=False)
class Unknowns:
    """What a fit moves, as logarithms. A name may recur, once for each source."""

    names: Sequence[str]
    start: Array  # the priors' centres
    sigma: Array
    low: Array
    high: Array
    of_site: Array  # these have heavy tails, so that one cause takes a large gap and not all
    skew: float = _SKEW

    @classmethod
    def around(cls, centre: Constants, names: Sequence[str]) -> "Unknowns":
        known = [prior_of(name, "fit") for name in names]
        start = np.log([scalar(centre(name)) for name in names])
        sigma = np.array([each.sigma for each in known])
        low, high = np.log([(max(x.low, x.least_fitted), x.high) for x in known]).T
        return cls(names, start, sigma, low, high, np.array([x.set == "site" for x in known]))

    def pull(self, drift: Array) -> Array:
        """Return the priors' penalty on the square of each logarithm's drift from its start."""
        sigma = self.sigma * self.skew ** (self.of_site * np.sign(drift))
        return np.asarray(sigma**-2 / np.hypot(1, self.of_site * drift / sigma))

    def best(self, logs: Array, error: Array, slopes: Array, weights: Array, reach: float) -> Array:
        """Minimise soft-L1 error plus the priors' penalty, with errors linear in the move. A weight
        is how many independent measurements a row counts as."""
        used = (weights > 0) & np.isfinite(error) & np.isfinite(slopes).all(axis=1)
        error, slopes, weights = error[used] / NOISE, slopes[used] / NOISE, weights[used]
        reaches = reach * np.where(self.of_site, _SITE_REACH, 1)
        low, high = np.maximum(self.low - logs, -reaches), np.minimum(self.high - logs, reaches)
        move, held, drift = np.zeros(len(logs)), np.zeros(len(logs), bool), logs - self.start
        for _ in range(_REWEIGHTINGS):
            weighed = slopes.T * (weights / np.hypot(1, error + slopes @ move))
            pull = self.pull(drift + move)
            normal, side = weighed @ slopes + np.diag(pull), -(weighed @ error) - pull * drift
            pushed = side - normal @ move
            held = ((move <= low) & (pushed < 0)) | ((move >= high) & (pushed > 0))
            free = np.linalg.solve(normal + np.diag(_STIFF * held), side + _STIFF * held * move)
            move = np.clip(free, low, high)
        return np.asarray(logs + move)


def linearised(residuals: Residuals, names: Sequence[str], at: Constants) -> tuple[Array, Array]:
    """The errors, and their slopes in each constant's logarithm, from one batch."""
    nudges = np.exp(np.vstack([np.zeros(len(names)), _NUDGE * np.eye(len(names))]))
    errors = residuals(at.updated({x: at(x) * nudges[:, [i]] for i, x in enumerate(names)}))
    errors = np.broadcast_to(errors, (len(nudges), errors.shape[-1]))
    return errors[0], (errors[1:] - errors[0]).T / _NUDGE


def bearing(slopes: Array, weights: Array, sources: Array) -> Array:
    """Return how many sources have a measurement that responds to each constant."""
    responds = (np.abs(np.nan_to_num(slopes)) >= _LEAST_SLOPE) & (weights > 0)[:, None]
    by_source = [responds[sources == name].any(axis=0) for name in set(sources)]
    return np.asarray(np.sum(by_source, axis=0))


def at_bounds(values: Mapping[str, float]) -> list[str]:
    """Return the constants that a fit drove from their priors to a bound, which means that their
    cause is modelled wrongly. A share whose prior is all of a rate may stay there."""

    def is_driven(name: str, value: float) -> bool:
        prior = priors()[name]
        ends = {max(prior.low, prior.least_fitted), prior.high} - {prior.value}
        return prior.sigma > 0 and bool(np.isclose(value, list(ends), _AT_A_BOUND, 0).any())

    return [name for name, value in values.items() if is_driven(name, value)]


def reach(turn: int) -> float:
    return _FIRST_REACH * _SHRINK**turn


def fit(
    residuals: Residuals, weights: Array, unknowns: Unknowns, centre: Constants
) -> dict[str, float]:
    """The values that fit best. A constant that no weighted measurement responds to is left out."""
    names, logs, felt = unknowns.names, unknowns.start, np.zeros(len(unknowns.names), bool)
    for turn in range(ROUNDS):
        at = centre.updated(dict(zip(names, np.exp(logs).tolist(), strict=True)))
        error, slopes = linearised(residuals, names, at)
        felt |= (np.abs(slopes[weights > 0]) > _ROUNDING).any(axis=0)
        logs = unknowns.best(logs, error, slopes, weights, reach(turn))
    return {name: float(np.exp(logs[at])) for at, name in enumerate(names) if felt[at]}
