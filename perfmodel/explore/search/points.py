"""The systems that one search serves: a single one, or the points of a sweep that share layouts."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perfmodel.arrays import Array, Num
from perfmodel.explore.batch import BATCH_ROWS
from perfmodel.explore.search.candidates import Keys
from perfmodel.tasks.case import Case


@dataclass(frozen=True, eq=False)
class Points:
    """The points differ only in numbers that no candidate depends on, such as rates, prices and
    sizes of memory. Those are arrays in `case`, on the axes before the last, which is the
    candidates'. So the engine works out a figure only for the points that it differs between."""

    case: Case
    first: Case  # with plain numbers, for what all the points share
    shape: tuple[int, ...] = ()

    @classmethod
    def alone(cls, case: Case) -> "Points":
        return cls(case, case)

    def __len__(self) -> int:
        return math.prod(self.shape)

    def having(self, task: Keys, system: Keys | None = None) -> "Points":
        case = self.case.having(task, system)
        return Points(case, self.first.having(task, system) if self.shape else case, self.shape)

    @cached_property
    def capacity_bytes(self) -> Array:
        return self.by_point(self.case.system.gpu.memory_bytes, 1)

    @property
    def batch_rows(self) -> int:
        """The number of candidates that one pass through the engine takes."""
        return min(2 * BATCH_ROWS, 12 * BATCH_ROWS // len(self))

    def by_point(self, value: Num, rows: int) -> Array:
        """Return a figure with a row for each point and a column for each of `rows` candidates."""
        return np.broadcast_to(value, (*self.shape, rows)).reshape(len(self), rows)

    def column(self, value: Num, chosen: Array) -> Array:
        """Return a figure of the `chosen` candidates, with rows only if the points differ in it."""
        array = np.atleast_1d(value)
        array = array[..., chosen] if array.shape[-1] > 1 else array
        if array.ndim > 1:
            return self.by_point(array, len(chosen))
        return np.broadcast_to(array, len(chosen))
