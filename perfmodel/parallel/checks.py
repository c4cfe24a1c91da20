"""Checks on the arguments of the placement rules."""

import operator
from typing import Any

from perfmodel.arrays import divisors
from perfmodel.config import MAX_DEVICES
from perfmodel.errors import ConfigError, either


def whole(name: str, value: Any, least: int = 1, most: int = MAX_DEVICES) -> int:
    """`value` as an int, if it is a whole number in the range. 8.0 is, as in a row of a table."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, bool) and hasattr(value, "__index__") and least <= value <= most:
        return operator.index(value)
    raise ConfigError(f"{name} = {value!r}: must be a whole number from {least} to {most}")


def index(name: str, value: Any, count_name: str, count: int) -> int:
    """`value` as an int, if it picks one of `count` things."""
    try:
        return whole(name, value, 0, count - 1)
    except ConfigError as error:
        raise ConfigError(f"{error}, as {count_name} = {count}") from None


def check_divides(part_name: str, part: int, whole_name: str, value: int) -> None:
    if value % part:
        nearest = sorted(sorted(divisors(value), key=lambda legal: abs(legal - part))[:3])
        raise ConfigError(
            f"{part_name} = {part} must divide {whole_name} = {value}; "
            f"try {part_name} {either(nearest)}"
        )
