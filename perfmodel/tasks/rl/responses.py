"""The lengths of a step's responses: a log-normal distribution, cut off at the cap.

The task gives the mean after the cut, so the median is found by bisection. A set of responses is
evenly spaced quantiles, not a random draw, so a prediction moves smoothly with the keys.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from perfmodel.arrays import GOLDEN, Array
from perfmodel.lazy import cached_property

_NORMAL = NormalDist()
_SAMPLED = 512  # quantiles that stand for the distribution
_LONGEST_OF_A_RUN = 10**6  # responses


@dataclass(frozen=True)
class Responses:
    mean: float
    spread: float  # before the cut
    cap: int

    @cached_property
    def _sigma(self) -> float:
        return math.sqrt(math.log1p(self.spread**2)) if self.mean < self.cap else 0.0

    @cached_property
    def _log_median(self) -> float:
        sigma, top = self._sigma, math.log(self.cap)
        if not sigma:
            return math.log(self.mean)
        low, high = math.log(self.mean) - sigma**2, top + 10 * sigma
        for _ in range(50):
            middle = (low + high) / 2
            below = math.exp(middle + sigma**2 / 2) * _NORMAL.cdf((top - middle) / sigma - sigma)
            cut = self.cap * _NORMAL.cdf((middle - top) / sigma)
            low, high = (middle, high) if below + cut < self.mean else (low, middle)
        return low

    def _at(self, shares: Array) -> Array:
        scores = np.array([_NORMAL.inv_cdf(share) for share in shares.tolist()])
        return np.asarray(np.clip(np.exp(self._log_median + self._sigma * scores), 1, self.cap))

    def longest(self, count: int = _LONGEST_OF_A_RUN) -> int:
        """Return the median of the longest of so many."""
        return round(float(self._at(np.array([0.5 ** (1 / count)]))[0]))

    @property
    def capped_share(self) -> float:
        if not self._sigma:
            return float(self.mean >= self.cap)
        return _NORMAL.cdf((self._log_median - math.log(self.cap)) / self._sigma)

    @cached_property
    def deviation(self) -> float:
        """The standard deviation, after the cut."""
        return float(self._at((np.arange(_SAMPLED) + 0.5) / _SAMPLED).std()) if self._sigma else 0.0

    def queue(self, count: int, among: int) -> Array:
        """Return `count` responses in the order of a queue. They are a fair share of `among` in
        all, but that the longest of those is here, in the middle."""
        lengths = np.rint(self._at((np.arange(count) + 0.5) / count))
        lengths[-1] = self.longest(among)
        places = (np.arange(1 - count, 1) * GOLDEN + 0.5) % 1  # any part has all lengths
        return np.asarray(lengths[np.argsort(places)], np.int64)
