"""The lengths of a data set's samples, as a distribution.

Its mean and spread give the sums of the lengths and of their squares exactly. The longest of
several samples comes from a table of quantiles: a file's own, or those of the beta distribution
between 0 and the cap. Far below the cap that is a gamma distribution, with a long right tail.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perfmodel.arrays import Array, Num, clip, log2, maximum, minimum, some, where

# The shares of the samples at which the table is cut. The cuts close up in the upper tail.
_CUTS = 1 - np.linspace(1, 0, 65) ** 3
_MIDDLES, _WEIGHTS = (_CUTS[1:] + _CUTS[:-1]) / 2, np.diff(_CUTS)
_TINY = 1e-9


@dataclass(frozen=True, eq=False)
class LengthDistribution:
    mean: Num
    spread: Num  # the standard deviation over the mean
    longest: Num
    recorded: Array | None = None  # every sample's length, in rising order, before the cap cuts it

    @property
    def varies(self) -> bool:
        return some(self.spread > 0)

    @property
    def mean_square(self) -> Num:
        return self.mean * self.mean * (1 + self.spread * self.spread)

    @cached_property
    def _beta_shapes(self) -> tuple[Num, Num]:
        share = clip(self.mean / self.longest, _TINY, 1 - _TINY)
        both = clip((1 / share - 1) / maximum(self.spread**2, _TINY) - 1, 1e-3, 1e6)
        return share * both, (1 - share) * both

    @cached_property
    def _quantiles(self) -> Array:
        """They lie along the last axis, and are stretched to have exactly the mean and spread."""
        if self.recorded is None:
            from scipy.special import betaincinv

            table = betaincinv(*map(_with_axis, self._beta_shapes), _MIDDLES)
        else:
            table = self.recorded[(_MIDDLES * len(self.recorded)).astype(int)]
            table = np.minimum(table, _with_axis(self.longest))
        apart = table - _with_axis(table @ _WEIGHTS)
        stretch = self.mean * self.spread / np.maximum(np.sqrt(apart**2 @ _WEIGHTS), 1e-30)
        return np.asarray(_with_axis(self.mean) + apart * _with_axis(stretch))

    def moment(self, power: int, longest_of: Num = 1) -> Num:
        """Return the mean of L ** power, where L is the longest of so many samples."""
        if not self.varies:
            return self.mean**power
        counts, places = np.unique(longest_of, return_inverse=True)
        weights = np.diff(_CUTS ** _with_axis(counts))[places.reshape(np.shape(longest_of))]
        found = np.einsum("...k,...k->...", self._quantiles**power, weights)
        return minimum(found if found.ndim else float(found), self.longest**power)

    def share_above(self, length: Num) -> Num:
        share: Num = 0.0
        if self.recorded is not None:
            share = 1 - np.searchsorted(self.recorded, length, "right") / len(self.recorded)
        elif self.varies:
            from scipy.special import betainc

            share = 1 - betainc(*self._beta_shapes, minimum(length / self.longest, 1.0))
        share = share if np.ndim(share) else float(share)
        return where(self.spread > 0, share, 1.0 * (self.mean > length))

    def lead(self, power: int, ranks: Num, terms: Num, longest_of: Num = 1) -> Num:
        """Return how far the highest of some ranks lies above `moment`, where each rank averages
        so many terms. A normal lead falls as their root, and the skew's part as their number."""
        if not self.varies or not some(ranks > 1):
            return 0.0
        usual = self.moment(power, longest_of)
        deviation = maximum(self.moment(2 * power, longest_of) - usual * usual, 0) ** 0.5
        normal = deviation * largest_normal(ranks)
        skew = self.moment(power, longest_of * ranks) - usual - normal
        terms = maximum(terms, 1)
        return clip(normal / terms**0.5 + skew / terms, 0.0, self.longest**power - usual)


def _with_axis(value: Num) -> Array:
    return np.asarray(value, float)[..., None]


def largest_normal(draws: Num) -> Num:
    """Return the mean of the largest of some standard normal draws: within 5% up to 512."""
    return 0.564 * log2(maximum(draws, 1)) ** 0.8


def recorded_lengths(lengths: Array, cap: Num) -> LengthDistribution:
    """Return the distribution of some lengths, in rising order, once `cap` has cut them."""
    below = np.searchsorted(lengths, cap)
    sums = (np.append(0, np.cumsum(lengths**power))[below] for power in (1, 2))
    mean, square = (
        (summed + (len(lengths) - below) * (1.0 * cap) ** power) / len(lengths)
        for power, summed in enumerate(sums, 1)
    )
    longest = minimum(1.0 * cap, float(lengths[-1]))
    spread = where(longest > lengths[0], maximum(square / mean**2 - 1, 0.0) ** 0.5, 0.0)
    plain = (x if np.ndim(x) else float(x) for x in (mean, spread))
    return LengthDistribution(next(plain), next(plain), longest, lengths)


def widest_spread(mean: Num, cap: Num) -> Num:
    """Return the spread of lengths that are all either nothing or the cap."""
    return maximum(cap / mean - 1, 0.0) ** 0.5


def power_law_spread(mean: Num, cap: Num) -> Num:
    """Return the spread of lengths with P(L > x) = x ** -tail from 1 up to the cap."""

    def moment(power: int, tail: Num) -> Num:
        gap = power - tail + _TINY
        grown: Num = (1.0 * cap) ** gap
        return 1 + power * (grown - 1) / gap

    tail: Num = 32.0
    for step in range(4, -24, -1):  # bisection: the mean falls as the exponent rises
        tail = tail + where(moment(1, tail) > mean, 2.0**step, -(2.0**step))
    spread = maximum(moment(2, tail) / moment(1, tail) ** 2 - 1, 0.0) ** 0.5
    return minimum(spread, widest_spread(mean, cap))
