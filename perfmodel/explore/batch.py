"""Run the engine on many rows at once, and collect what it says of each."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import Array, Mask
from perfmodel.lowering.constraints import Rule
from perfmodel.tasks.case import Case

if TYPE_CHECKING:
    import pandas as pd

BATCH_ROWS = 2**13  # enough to hide the interpreter's time, and few enough to stay in the cache


@contextmanager
def batching() -> Iterator[None]:
    """Rules and costs see illegal rows too, so NumPy must not warn of them."""
    # Once glibc has freed a block this large, it keeps twice as much for reuse. Otherwise it gives
    # each batch's arrays back, and faulting them in again takes longer than the arithmetic.
    np.empty(31 * 2**20, np.uint8)
    with np.errstate(all="ignore"):
        yield


def batch_rows(case: Case) -> int:
    return BATCH_ROWS if case.batchable else 1


def broken(rules: Iterable[Rule]) -> tuple[Array, list[tuple[str, Mask]]]:
    """The rows that keep every rule, and for each reason the rows that break it first."""
    legal, faults = np.array(True), []
    for reason, holds, _ in rules:
        if not np.all(holds):
            faults.append((reason, legal & np.logical_not(holds)))
            legal = legal & holds
        if not legal.any():  # later rules may take this one to hold
            break
    return legal, faults


def blocks(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `most` cells that tile a grid. Cubes share the most work between rows."""
    sides = list(shape)
    pieces = [1] * len(sides)
    while math.prod(sides) > most:
        axis = sides.index(max(sides))
        pieces[axis] += pieces[axis] // 4 + 1
        sides[axis] = -(-shape[axis] // pieces[axis])
    return product(*map(_cuts, shape, sides))


def _cuts(length: int, side: int) -> list[slice]:
    return [slice(start, start + side) for start in range(0, length, max(side, 1))]


class Rows:
    """Columns that are filled in any order. Text is held as codes, since little of it differs."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._columns: dict[str, Array] = {}
        self._codes: dict[str, dict[str, int]] = {}
        self.put(np.arange(0), {"valid": False, "reason": ""})

    def put(self, rows: Array | int, values: Mapping[str, Any]) -> None:
        """Set each column, at some rows, to a value that broadcasts against them."""
        for name, value in values.items():
            if name not in self._columns:
                self._columns[name] = self._blank(value)
            if isinstance(value, str):
                codes = self._codes.setdefault(name, {"": 0})
                value = codes.setdefault(value, len(codes))
            self._columns[name][rows] = value

    def _blank(self, value: Any) -> Array:
        if isinstance(value, str):
            return np.zeros(self.count, np.int32)
        if np.result_type(value) == np.bool_:
            return np.zeros(self.count, bool)
        return np.full(self.count, np.nan)

    def frame(self, keys: Mapping[str, Any]) -> "pd.DataFrame":
        """The table, after some columns of `keys`."""
        import pandas as pd

        texts = {
            name: pd.Index(list(codes)).array.take(self._columns[name])
            for name, codes in self._codes.items()
        }
        return pd.DataFrame({**keys, **self._columns, **texts}, copy=False)
