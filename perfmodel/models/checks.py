"""Rules between keys that several model types share."""

from typing import Annotated

from pydantic import Field

from perfmodel.arrays import divisors
from perfmodel.config import Number
from perfmodel.errors import ConfigError, either

MAX_WIDTH = 2**24

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH), Number]
Size = Annotated[int, Field(ge=0, le=MAX_WIDTH), Number]  # a width that may be zero


def check_divides(config: object, part: str, whole: str, way_out: str = "") -> None:
    """Refuse a config whose key `part` does not divide its key `whole`."""
    divisor, value = getattr(config, part), getattr(config, whole)
    if value % divisor:
        nearest = sorted(sorted(divisors(value), key=lambda legal: abs(legal - divisor))[:2])
        raise ConfigError(
            f"{part} = {divisor} must divide {whole} = {value}; try {either(nearest)}{way_out}"
        )


def check_at_most(config: object, small: str, large: str) -> None:
    """Refuse a config whose key `small` exceeds its key `large`."""
    value, limit = getattr(config, small), getattr(config, large)
    if value > limit:
        raise ConfigError(f"{small} = {value} must be at most {large} = {limit}")
