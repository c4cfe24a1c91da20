"""How often ids repeat: within a batch, and in a cache."""

import numpy as np

from perfmodel.arrays import Array

_BINS = np.linspace(0, 1, 65)  # of a table's rows by popularity, on a logarithmic scale
_HISTORIES = np.array([0, *2.0 ** np.arange(-2, 31)])  # batches whose rows a cache holds


def distinct_rows(rows: Array, skew: Array, draws: Array) -> Array:
    """The rows that some draws reach, if the one of rank i has a chance that goes as i^-skew.
    Tables are on the last axis."""
    edges = (rows[:, None] + 1) ** _BINS
    widths = np.diff(edges)
    chance = (edges[:, 1:] * edges[:, :-1]) ** (-skew[:, None] / 2)
    chance /= (chance * widths).sum(axis=1, keepdims=True)
    return np.asarray(-(widths * np.expm1(-draws[..., None] * chance)).sum(axis=-1))


def cache_curve(rows: Array, skew: Array, draws: Array) -> tuple[Array, Array]:
    """Each table's rows in an LRU cache of rising size, and those of a batch that miss it. By Che's
    approximation, such a cache holds whatever the last so many batches drew."""
    held, after = (distinct_rows(rows, skew, (_HISTORIES[:, None] + x) * draws) for x in (0, 1))
    return held, np.maximum(after - held, 0)
