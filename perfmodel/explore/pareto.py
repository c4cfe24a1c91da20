"""Pareto fronts: the rows that no other row beats on every count."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError, suggest

if TYPE_CHECKING:
    import pandas as pd


def pareto(
    table: "pd.DataFrame", minimize: str | Sequence[str] = (), maximize: str | Sequence[str] = ()
) -> "pd.DataFrame":
    """Return the Pareto front of some columns, from the best in the first column down.

    Rows that are not `valid`, do not fit or lack a value take no part. Of equal rows, the first is
    kept.
    """
    lower, higher = ([x] if isinstance(x, str) else [*x] for x in (minimize, maximize))
    if not lower + higher:
        raise ConfigError("pareto: name some columns to minimize or maximize")
    for name in lower + higher:
        if name not in table:
            raise ConfigError(f"pareto: no column '{name}'; {suggest(name, map(str, table))}")
        if table[name].dtype.kind not in "biuf":
            raise ConfigError(f"pareto: column '{name}' does not hold numbers; name another")
    signs = [1] * len(lower) + [-1] * len(higher)
    costs = table[lower + higher].to_numpy(float, na_value=np.nan) * signs
    usable = ~np.isnan(costs).any(axis=1)
    for flag in table.columns.intersection(["valid", "fits"]):
        usable &= table[flag].to_numpy(bool, na_value=False)
    rows = np.flatnonzero(usable)
    return table.iloc[rows[unbeaten(costs[rows])]]


def unbeaten(costs: Array) -> Array:
    """Return the rows on the Pareto front of some costs, in order of the first cost."""
    order = np.lexsort(costs.T[::-1])
    return np.asarray(order[_unbeaten(costs[order])])


def _unbeaten(costs: Array) -> Array:
    """Return the front's positions. The rows are sorted, so only an earlier one can beat a row."""
    left = np.arange(len(costs))
    if costs.shape[1] <= 2:
        last = costs[:, -1]
        return np.flatnonzero((left == 0) | (last < np.roll(np.minimum.accumulate(last), 1)))
    front = []
    while len(left):
        front.append(left[0])
        left = left[(costs[left] < costs[left[0]]).any(axis=1)]
    return np.array(front, int)
