"""Unequal lengths, from their mean and their spread: the standard deviation over the mean.

Up to 0.58 they are uniform, as benchmark clients draw them. Past that they follow the beta
distribution whose shapes sum to 2, which at a spread of 1 has ShareGPT's median, p90 and p99.
"""

import math

import numpy as np

from perfmodel.arrays import Array

_UNIFORM_FROM_ZERO = 1 / math.sqrt(3)


def longest_over_mean(spread: float) -> float:
    return 1 + (spread / _UNIFORM_FROM_ZERO if spread <= _UNIFORM_FROM_ZERO else 3 * spread**2)


def draw_lengths(mean: float, spread: float, count: int, rng: np.random.Generator) -> Array:
    """Scaled to the mean, which a short run would otherwise miss."""
    top = longest_over_mean(spread)
    if spread <= _UNIFORM_FROM_ZERO:
        drawn = rng.uniform(2 - top, top, count)
    else:
        drawn = top * rng.beta(2 / top, 2 - 2 / top, count) + 1e-9
    return np.asarray(np.clip(np.rint(drawn * (mean / drawn.mean())), 1, top * mean), np.int64)
