"""Fit constants to measurements: robust least squares on log errors, within bounds, near priors."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy.optimize import least_squares

from perfmodel.arrays import Array, scalar
from perfmodel.constants import Constants, priors

# Log errors, one per measurement. Given constants of shape (k, 1), it returns (k, measurements).
Residuals: TypeAlias = Callable[[Constants], Array]

NOISE = 0.04  # log error past which the loss turns linear: the spread between software releases
_NUDGE = 0.02  # wide enough for the finite differences to see past a kink
_FIRST_REACH = 0.6  # how far a round may move a log constant; it shrinks, so the rounds settle
_SHRINK = 0.65
_ROUNDING = 1e-9  # a slope below this is no slope


def fittable(*sets: str) -> list[str]:
    """The constants of the named sets that a fit may move."""
    return [name for name, prior in priors().items() if prior.set in sets and prior.sigma > 0]


def fit(
    residuals: Residuals, weights: Array, names: Sequence[str], centre: Constants, rounds: int = 8
) -> list[dict[str, float]]:
    """The values of `names` that fit best, once for each row of `weights` (fits, measurements).

    A weight is how many independent measurements a row counts as, against log-normal priors around
    `centre`. Each round prices every fit and every nudged constant in one batch, then solves the
    linearised problems; so leaving out each family in turn costs little more than one fit.
    A constant that no weighted measurement responds to is left out of the result.
    """
    start = np.log([scalar(centre(name)) for name in names])
    sigma = np.array([priors()[name].sigma for name in names])
    low, high = np.log([(priors()[name].low, priors()[name].high) for name in names]).T
    logs = np.tile(start, (len(weights), 1))
    nudges = np.vstack([np.zeros(len(names)), _NUDGE * np.eye(len(names))])
    felt = np.zeros(logs.shape, bool)
    for turn in range(rounds):
        tried = np.exp(logs[:, None, :] + nudges).reshape(-1, len(names))
        batch = centre.updated({name: tried[:, [i]] for i, name in enumerate(names)})
        errors = np.broadcast_to(residuals(batch), (len(tried), weights.shape[1]))
        reach = _FIRST_REACH * _SHRINK**turn
        for i, error in enumerate(errors.reshape(len(weights), len(nudges), -1)):
            bounds = np.maximum(low - logs[i], -reach), np.minimum(high - logs[i], reach)
            slopes = (error[1:] - error[0]).T / _NUDGE
            felt[i] |= (np.abs(slopes[weights[i] > 0]) > _ROUNDING).any(axis=0)
            logs[i] += _best_move(error[0], slopes, weights[i], logs[i] - start, sigma, bounds)
    return [
        {name: float(np.exp(row[at])) for at, name in enumerate(names) if moves[at]}
        for row, moves in zip(logs, felt, strict=True)
    ]


def _best_move(
    error: Array,
    slopes: Array,
    weight: Array,
    drift: Array,
    sigma: Array,
    bounds: tuple[Array, Array],
) -> Array:
    """Minimise soft-L1 error plus the priors' penalty, with errors linear in the move."""
    used = (weight > 0) & np.isfinite(error)
    error, slopes, weight = error[used] / NOISE, slopes[used] / NOISE, weight[used]
    jacobian = np.vstack([slopes, np.diag(1 / sigma)])

    def loss(squares: Array) -> Array:
        root = np.sqrt(1 + squares[: len(error)])
        rho = np.stack([squares, np.ones_like(squares), np.zeros_like(squares)])
        rho[:, : len(error)] = weight * np.stack([2 * (root - 1), 1 / root, -0.5 / root**3])
        return rho

    solution = least_squares(
        lambda move: np.concatenate([error + slopes @ move, (drift + move) / sigma]),
        np.clip(0.0, *bounds),
        jac=lambda move: jacobian.copy(),
        bounds=bounds,
        loss=loss,
        ftol=1e-6,
    )
    return np.asarray(solution.x)
