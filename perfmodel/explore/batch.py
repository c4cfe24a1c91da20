"""Run the engine on many rows at once, and collect what it says of each."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from perfmodel.arrays import Array, Mask, every, some
from perfmodel.lowering.constraints import Rule
from perfmodel.tasks.case import Case

if TYPE_CHECKING:
    import pandas as pd

BATCH_ROWS = 2**13  # enough to hide the interpreter's time, and few enough to stay in the cache
_FEWEST_IN_BOX = 2**12  # rows, from which it pays to look for even spacing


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
    """Return the rows that keep every rule, and for each reason the rows that break it first."""
    legal, faults = np.array(True), []
    for reason, holds, _ in rules:
        if not every(holds):
            faults.append((reason, legal & np.logical_not(holds)))
            if not some(legal := legal & holds):  # later rules may take this one to hold
                break
    return legal, faults


def blocks(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Tile a grid with boxes of at most `most` cells. Cubes share the most work between rows."""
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
        self._add_columns({name: x for name, x in values.items() if name not in self._columns})
        box = _as_box(np.asarray(rows))
        for name, value in values.items():
            if isinstance(value, str):
                codes = self._codes.setdefault(name, {"": 0})
                value = codes.setdefault(value, len(codes))
            column = self._columns[name]
            if box is None:
                column[rows] = value
            else:
                strides = [step * column.itemsize for step in box[1]]
                as_strided(column[box[0] :], np.shape(rows), strides)[...] = value

    def _add_columns(self, values: Mapping[str, Any]) -> None:
        """The numbers share one block, which the system maps in large pages."""
        kinds = {name: np.asarray(value).dtype.kind for name, value in values.items()}
        numbers = iter(np.full((sum(x not in "Ub" for x in kinds.values()), self.count), np.nan))
        for name, kind in kinds.items():
            others = np.int32 if kind == "U" else bool
            self._columns[name] = np.zeros(self.count, others) if kind in "Ub" else next(numbers)

    def frame(self, keys: Mapping[str, Any]) -> "pd.DataFrame":
        """Return the table, after some columns of `keys`."""
        import pandas as pd

        texts = {
            name: pd.Index(list(codes)).array.take(self._columns[name])
            for name, codes in self._codes.items()
        }
        return pd.DataFrame({**keys, **self._columns, **texts}, copy=False)


def _as_box(rows: Array) -> tuple[int, list[int]] | None:
    """Return the first row and each dimension's step, if rows are many and evenly spaced. Those
    are copied several times as fast as they are scattered."""
    if rows.size < _FEWEST_IN_BOX:
        return None
    first = rows.item(0)
    steps = [rows.take(min(1, n - 1), axis).item(0) - first for axis, n in enumerate(rows.shape)]
    even = sum(np.ix_(*(np.arange(n) * x for n, x in zip(rows.shape, steps, strict=True))), first)
    return (first, steps) if min(steps) >= 0 and np.array_equal(rows, even) else None
