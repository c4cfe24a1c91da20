"""Arithmetic that serves one layout or a million.

Every quantity in the engine is a `Num`: a plain number where all rows agree, else an array that
broadcasts against the others. These helpers keep plain numbers plain, which is what makes a batch
of one quick.
"""

import math
import reprlib
from collections.abc import Iterable
from functools import reduce
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray  # np.ndarray is slow to look up, and these run thousands of times
from numpy.typing import NDArray

from perfmodel.errors import ConfigError

Array: TypeAlias = NDArray[Any]
Num: TypeAlias = float | Array
Mask: TypeAlias = bool | Array

GIB = 2.0**30
_SIZE = attrgetter("size")


def where(condition: Mask, yes: Num, no: Num) -> Num:
    if isinstance(condition, ndarray):
        return np.where(condition, yes, no)
    return yes if condition else no


def maximum(a: Num, b: Num) -> Num:
    if isinstance(a, ndarray) or isinstance(b, ndarray):
        return np.asarray(np.maximum(a, b))
    return a if a > b else b


def minimum(a: Num, b: Num) -> Num:
    if isinstance(a, ndarray) or isinstance(b, ndarray):
        return np.asarray(np.minimum(a, b))
    return a if a < b else b


def clip(value: Num, low: Num, high: Num) -> Num:
    return minimum(maximum(value, low), high)


def ceil(value: Num) -> Num:
    return np.ceil(value) if isinstance(value, ndarray) else math.ceil(value)


def floor(value: Num) -> Num:
    return np.floor(value) if isinstance(value, ndarray) else math.floor(value)


def log2(value: Num) -> Num:
    return np.log2(value) if isinstance(value, ndarray) else math.log2(value)


def exp(value: Num) -> Num:
    return np.exp(value) if isinstance(value, ndarray) else math.exp(value)


def divides(divisor: Num, value: Num) -> Mask:
    return floor(value / divisor) * divisor == value


def some(value: Num) -> bool:
    """Whether any row is true, or not zero."""
    if not isinstance(value, ndarray):
        return bool(value)
    return bool(value.size and (value.item(0) or value.item(-1) or value.any()))


def total(values: Iterable[Num]) -> Num:
    """The sum, with plain numbers added first so that each costs no pass over an array."""
    plain: float = 0.0
    arrays: list[Array] = []
    for value in values:
        if isinstance(value, ndarray):
            arrays.append(value)
        else:
            plain += value
    if not arrays:
        return plain
    if len(arrays) == 1:
        return arrays[0] + plain if plain else arrays[0]
    arrays.sort(key=_SIZE)
    result = arrays[0] + plain if plain else arrays[0]
    for array in arrays[1:]:
        own = result is not arrays[0] and result.shape == array.shape and result.dtype == float
        result = np.add(result, array, out=result if own and result.ndim else None)
    return result


def add(a: Num, b: Num) -> Num:
    """The sum, with no pass over an array to add a plain zero."""
    if not isinstance(a, ndarray) and a == 0:
        return b
    return a if not isinstance(b, ndarray) and b == 0 else a + b


def scale(value: Num, factor: Num) -> Num:
    """The product, with no pass over an array to multiply by a plain zero or one."""
    if not isinstance(value, ndarray) and value in (0, 1):
        return factor if value else 0.0
    if not isinstance(factor, ndarray) and factor in (0, 1):
        return value if factor else 0.0
    return value * factor


def masked(value: Num, mask: Mask) -> Num:
    """Zero in the rows that `mask` leaves out, with no pass over `value` if that is all or none."""
    if not isinstance(mask, ndarray):
        return value if mask else 0.0
    kept = np.count_nonzero(mask)
    return value if kept == mask.size else value * mask if kept else 0.0


def collapsed(value: Num) -> Num:
    """A plain number in place of an array whose rows all agree."""
    if isinstance(value, ndarray) and value.size and not some(value != value.item(0)):
        return float(value.item(0))
    return value


def scalar(value: Num) -> float:
    """The number in a batch of one."""
    return float(value.item() if isinstance(value, ndarray) else value)


def integer(value: Num) -> int:
    """The whole number in a batch of one."""
    return round(scalar(value))


def largest(values: Iterable[Num]) -> Num:
    return reduce(maximum, values)


def checked(value: object, what: str) -> Num:
    """What a user's extension returned, which must be an amount. `what` names the method."""
    if isinstance(value, ndarray) and value.ndim:
        return value
    if isinstance(value, float | int | np.number | ndarray) and 0 <= float(value) < math.inf:
        return float(value)
    raise ConfigError(f"{what} returned {reprlib.repr(value)}; it must be a number, zero or more")


def divisors(value: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(value) + 1) if value % d == 0]
    return sorted({*small, *(value // d for d in small)})
