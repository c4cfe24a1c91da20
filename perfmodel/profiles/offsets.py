"""Fit the offsets of `costs/traced.py` to measured times, by least squares on their logarithms.

In each regime, a kind's offset is its family's times one of its own, and both have a normal prior.
So kinds that were not measured follow their family. Half of a family's variance is common to its
regimes, since a library that is slow in one is often slow in the others.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from perfmodel.arrays import Array
from perfmodel.constants import OFFSET_BOUNDS, Offsets

# Widths, as logarithms. They are estimates: the curves miss their benchmarks by 10 to 20%.
_FAMILY_SIGMA, _KIND_SIGMA = 0.3, 0.1
_ACROSS_REGIMES = np.linalg.cholesky((np.eye(3) + 1) / 2).T  # correlates them by a half
_NEUTRAL = (1.0, 1.0, 1.0)


class Observation(NamedTuple):
    """The measured time of some operations together."""

    usual_s: Mapping[str, Array]  # their predicted time, by kind and then by regime
    measured_s: float
    sigma: float  # how far it may be missed, as a logarithm


def fit_offsets(seen: Sequence[Observation], before: Mapping[str, Offsets]) -> dict[str, Offsets]:
    """Return the offsets of each kind and each family, staying near those from `before`."""
    if not seen:
        return dict(before)
    kinds = sorted({kind for each in seen for kind in each.usual_s})
    families = sorted({_family(kind) for kind in kinds})
    parents = [families.index(_family(kind)) for kind in kinds]
    usual_s = np.array([[x.usual_s.get(kind, np.zeros(3)) for kind in kinds] for x in seen])
    measured_s, sigmas = np.array([(x.measured_s, x.sigma) for x in seen]).T
    start = np.array([before.get(x, before.get(_family(x), _NEUTRAL)) for x in families + kinds])
    widths = np.repeat([_FAMILY_SIGMA, _KIND_SIGMA], [len(families), len(kinds)])[:, None]

    def offsets(unknowns: Array) -> Array:
        logs = unknowns.reshape(-1, 3) * widths
        logs[: len(families)] = logs[: len(families)] @ _ACROSS_REGIMES
        logs[len(families) :] += logs[parents]
        return np.asarray(np.clip(start * np.exp(logs), *OFFSET_BOUNDS))

    def residuals(unknowns: Array) -> Array:
        predicted_s = (usual_s * offsets(unknowns)[len(families) :]).sum(axis=(1, 2))
        return np.append(np.log(predicted_s / measured_s) / sigmas, unknowns)

    found = offsets(least_squares(residuals, np.zeros(start.size)).x).round(4).tolist()
    return {**before, **dict(zip(families + kinds, map(tuple, found), strict=True))}


def _family(kind: str) -> str:
    return kind.partition(".")[0]
