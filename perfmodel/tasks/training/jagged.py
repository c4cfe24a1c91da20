"""Unpadded sequences of unequal length. Matrices follow the sum of the lengths, and attention the
sum of their squares."""

import numpy as np

from perfmodel.arrays import Num, log2, maximum, minimum, where
from perfmodel.tasks.training.job import Job


def moment(power: int, longest: Num, tail: Num) -> Num:
    """The mean of L^power, where P(L > x) = x^-tail from 1 up to `longest`."""
    gap = power - tail + 1e-9
    return 1 + power * (longest**gap - 1) / gap


def tail_for(mean: Num, longest: Num) -> Num:
    """By bisection: the mean falls as the exponent rises."""
    tail: Num = 32.0
    for step in 2.0 ** np.arange(4, -24, -1):
        tail = tail + where(moment(1, longest, tail) > mean, step, -step)
    return tail


def sums(job: Job, count: Num, busiest: bool) -> tuple[Num, Num]:
    """Of the lengths and of their squares, over a rank's `count` sequences."""
    longest = job.sample.seq_len * 1.0
    tail = tail_for(
        job.task.mean_seq_len if job.task.mean_seq_len is not None else longest, longest
    )
    first, second, fourth = (moment(power, longest, tail) for power in (1, 2, 4))
    # The largest of n normal draws, in standard deviations: within 5% from 2 to 512 of them.
    ahead = 0.564 * log2(job.layout.dp) ** 0.8 * busiest
    if job.task.balance_lengths:  # what is left is the last sequence, which cannot be split
        ahead = ahead / count**0.5 / 2

    def largest(mean: Num, square: Num, most: Num) -> Num:
        deviation = (count * maximum(square - mean * mean, 0)) ** 0.5
        return minimum(count * mean + ahead * deviation, count * most)

    return largest(first, second, longest), largest(second, fourth, longest * longest)
