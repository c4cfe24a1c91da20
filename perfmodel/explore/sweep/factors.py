"""Swept keys that no config holds: the constants."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, TypeAlias

from perfmodel.arrays import Array, Num
from perfmodel.constants import out_of_bounds, prior_of
from perfmodel.errors import ConfigError
from perfmodel.tasks.case import Case

Factor: TypeAlias = Literal["calibration"]

FACTORS: tuple[Factor, ...] = ("calibration",)


def factor_named(key: str) -> tuple[Factor, str] | None:
    """Return the kind and the name of a key, if it is one of these."""
    kind, _, name = key.partition(".")
    if kind not in ("calibration", "constants") or not name:
        return None
    prior_of(name, "over")
    return "calibration", name


def check_numbers(key: str, values: Array) -> None:
    if values.dtype == object:
        raise ConfigError(f"over: {key}: each of its values must be a finite number")


def faults(kind: str, name: str, values: Array) -> dict[int, str]:
    """Return why some values are refused, by their places."""
    prior = prior_of(name, "over")
    refused = (~((prior.low <= values) & (values <= prior.high))).nonzero()[0].tolist()
    return {place: out_of_bounds(name, values.item(place), kind) for place in refused}


def with_factors(case: Case, constants: Mapping[str, Num]) -> Case:
    return replace(case, constants=case.constants.updated(constants)) if constants else case
