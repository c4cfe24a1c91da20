"""Arithmetic that serves one layout or a million.

Every quantity in the engine is a `Num`: a plain number where all rows agree, else an array that
broadcasts against the others. These helpers keep plain numbers plain, which is what makes a batch
of one quick. They run thousands of times in a pass, so they ask for a value's `type`, which takes
half as long as `isinstance`.
"""

import math
import reprlib
from collections.abc import Iterable
from functools import reduce
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray  # np.ndarray is slow to look up
from numpy.typing import NDArray

from perfmodel.errors import ConfigError

Array: TypeAlias = NDArray[Any]
Num: TypeAlias = float | Array
Mask: TypeAlias = bool | Array

GIB = 2.0**30
GOLDEN = (math.sqrt(5) - 1) / 2  # any run of its multiples, modulo one, is evenly spread
_SIZE = attrgetter("size")
_SMALL = 2**10  # elements, below which a call's own cost counts for more than its pass over them


def where(condition: Mask, yes: Num, no: Num) -> Num:
    if type(condition) is ndarray:
        return np.where(condition, yes, no)
    return yes if condition else no


def maximum(a: Num, b: Num) -> Num:
    if type(a) is ndarray or type(b) is ndarray:
        return np.maximum(a, b)
    return a if a > b else b


def minimum(a: Num, b: Num) -> Num:
    if type(a) is ndarray or type(b) is ndarray:
        return np.minimum(a, b)
    return a if a < b else b


def clip(value: Num, low: Num, high: Num) -> Num:
    return minimum(maximum(value, low), high)


def ceil(value: Num) -> Num:
    return np.ceil(value) if type(value) is ndarray else math.ceil(value)


def floor(value: Num) -> Num:
    return np.floor(value) if type(value) is ndarray else math.floor(value)


def log2(value: Num) -> Num:
    return np.log2(value) if type(value) is ndarray else math.log2(value)


def exp(value: Num) -> Num:
    return np.exp(value) if type(value) is ndarray else math.exp(value)


def divides(divisor: Num, value: Num) -> Mask:
    return floor(value / divisor) * divisor == value


def some(value: Num) -> bool:
    """Whether any row is true, or not zero."""
    if type(value) is not ndarray:
        return bool(value)
    if not value.size or value.item(0) or value.item(-1):
        return bool(value.size)
    return bool(np.count_nonzero(value) if value.size < _SMALL else value.any())


def every(value: Num) -> bool:
    """Whether all rows are true, or not zero."""
    return bool(np.count_nonzero(value) == value.size if type(value) is ndarray else value)


def total(values: Iterable[Num]) -> Num:
    """The sum, with plain numbers added first so that each costs no pass over an array."""
    plain: Num = 0.0
    arrays: list[Array] = []
    for value in values:
        if type(value) is ndarray:
            arrays.append(value)
        else:
            plain += value
    if not arrays:
        return plain
    arrays.sort(key=_SIZE)
    first = arrays[0]
    result = first + plain if plain else first
    for array in arrays[1:]:
        large = array.size >= _SMALL and result is not first
        if large and result.shape == array.shape and result.dtype == float:
            result += array
        else:
            result = result + array
    return result


def product(values: Iterable[Num]) -> Num:
    """The product, with no pass over an array to multiply by a plain one."""
    result: Num = 1
    for value in values:
        result = scale(result, value)
    return result


def add(a: Num, b: Num) -> Num:
    """The sum, with no pass over an array to add a plain zero."""
    if type(a) is not ndarray and a == 0:
        return b
    return a if type(b) is not ndarray and b == 0 else a + b


def scale(value: Num, factor: Num) -> Num:
    """The product, with no pass over an array to multiply by a plain zero or one."""
    if type(value) is not ndarray and (value == 1.0 or not value):
        return factor if value else 0.0
    if type(factor) is not ndarray and (factor == 1.0 or not factor):
        return value if factor else 0.0
    return value * factor


def masked(value: Num, mask: Mask) -> Num:
    """Zero in the rows that `mask` leaves out, with no pass over `value` if that is all or none."""
    if type(mask) is not ndarray:
        return value if mask else 0.0
    kept = np.count_nonzero(mask)
    return value if kept == mask.size else value * mask if kept else 0.0


def collapsed(value: Num) -> Num:
    """A plain number in place of an array whose rows all agree."""
    if type(value) is not ndarray or not value.size or value.item(0) != value.item(-1):
        return value
    return value if some(value != value.item(0)) else float(value.item(0))


def scalar(value: Num) -> float:
    """The number in a batch of one."""
    return float(value.item() if type(value) is ndarray else value)


def integer(value: Num) -> int:
    """The whole number in a batch of one."""
    return round(scalar(value))


def largest(values: Iterable[Num]) -> Num:
    return reduce(maximum, values)


def checked(value: object, what: str) -> Num:
    """What a user's extension returned, which must be an amount. `what` names the method."""
    if type(value) is float and 0 <= value < math.inf:
        return value
    if isinstance(value, ndarray) and value.ndim:
        return np.asarray(value)
    if isinstance(value, (float, int, np.number, ndarray)) and 0 <= float(value) < math.inf:
        return float(value)
    raise ConfigError(f"{what} returned {reprlib.repr(value)}; it must be a number, zero or more")


def divisors(value: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(value) + 1) if value % d == 0]
    return sorted({*small, *(value // d for d in small)})
