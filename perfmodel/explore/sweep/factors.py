"""Swept keys that no config holds: the constants, and one factor on all of a GPU's peaks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, TypeAlias

from perfmodel.arrays import Array, Num
from perfmodel.constants import out_of_bounds, prior_of
from perfmodel.errors import ConfigError
from perfmodel.tasks.case import Case

Factor: TypeAlias = Literal["calibration", "peaks"]

FACTORS: tuple[Factor, ...] = ("calibration", "peaks")
PEAK_SCALE = "system.gpu.peak_scale"
_SCALES = 1e-6, 1e6


def factor_named(key: str) -> tuple[Factor, str] | None:
    """Return the kind and the name of a key, if it is one of these."""
    if key == PEAK_SCALE:
        return "peaks", "scale"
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
    prior = prior_of(name, "over") if kind == "calibration" else None
    low, high = (prior.low, prior.high) if prior else _SCALES
    refused = (~((low <= values) & (values <= high))).nonzero()[0].tolist()
    return {
        place: out_of_bounds(name, values.item(place), kind)
        if prior
        else f"system: gpu.peak_scale = {values.item(place)}: must be {low:g} to {high:g}"
        for place in refused
    }


def with_factors(case: Case, constants: Mapping[str, Num], peak_scale: Num | None) -> Case:
    if constants:
        case = replace(case, constants=case.constants.updated(constants))
    if peak_scale is None:
        return case
    peaks = {
        f"gpu.{key}": peak * peak_scale
        for key, peak in case.system.gpu
        if key.endswith(("_tflops", "_tops")) and peak is not None
    }
    return case.having({}, peaks)
