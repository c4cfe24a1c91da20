"""Arithmetic that serves one layout or a million.

Every quantity in the engine is a `Num`: a plain number where all rows agree, else an array that
broadcasts against the others. These helpers keep plain numbers plain, which is what makes a batch
of one quick.
"""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Num: TypeAlias = float | Array
Mask: TypeAlias = bool | Array


def where(condition: Mask, yes: Num, no: Num) -> Num:
    if isinstance(condition, np.ndarray):
        return np.where(condition, yes, no)
    return yes if condition else no


def maximum(a: Num, b: Num) -> Num:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.asarray(np.maximum(a, b))
    return a if a > b else b


def minimum(a: Num, b: Num) -> Num:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.asarray(np.minimum(a, b))
    return a if a < b else b


def clip(value: Num, low: Num, high: Num) -> Num:
    return minimum(maximum(value, low), high)


def ceil(value: Num) -> Num:
    return np.ceil(value) if isinstance(value, np.ndarray) else math.ceil(value)


def floor(value: Num) -> Num:
    return np.floor(value) if isinstance(value, np.ndarray) else math.floor(value)


def log2(value: Num) -> Num:
    return np.log2(value) if isinstance(value, np.ndarray) else math.log2(value)


def exp(value: Num) -> Num:
    return np.exp(value) if isinstance(value, np.ndarray) else math.exp(value)


def divides(divisor: Num, value: Num) -> Mask:
    return floor(value / divisor) * divisor == value


def some(value: Num) -> bool:
    """Whether any row is true, or not zero."""
    return bool(value.any() if isinstance(value, np.ndarray) else value)


def total(values: Iterable[Num]) -> Num:
    """The sum, with plain numbers added first so that each costs no pass over an array."""
    plain: float = 0.0
    arrays: list[Array] = []
    for value in values:
        if isinstance(value, np.ndarray):
            arrays.append(value)
        else:
            plain += value
    if not arrays:
        return plain
    arrays.sort(key=lambda array: array.size)
    return sum(arrays[1:], arrays[0] + plain if plain else arrays[0])


def scalar(value: Num) -> float:
    """The number in a batch of one."""
    return float(value.item() if isinstance(value, np.ndarray) else value)


def divisors(value: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(value) + 1) if value % d == 0]
    return sorted({*small, *(value // d for d in small)})
