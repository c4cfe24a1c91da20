"""The fitted constants: their meaning, bounds and priors, and the files that hold their values.

`data/priors/<set>.toml` declares each constant. `data/fitted.json` holds what the fit found, in the
same format as a user's calibration file.
"""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from perfmodel.arrays import Num, clip, scalar, scale
from perfmodel.config import Amount, Config, Count, Number, Positive, parse
from perfmodel.errors import ConfigError, suggest
from perfmodel.files import DATA, as_path, read_data, read_keys, replacing


@dataclass(frozen=True)
class Prior:
    """What is known of a constant before any fit."""

    value: float
    sigma: float  # of the logarithm; 0 fixes the constant at `value`
    low: float
    high: float
    unit: str
    meaning: str
    source: str
    set: str  # the fit that owns it
    least_fitted: float = 0.0  # a fit stays above this too, though a stored file may hold less
    any_key: str = ""  # a pattern of the keys, not declared, for which a file may hold a value


OFFSET_BOUNDS = 0.05, 100.0
_Offset = Annotated[float, Field(ge=OFFSET_BOUNDS[0], le=OFFSET_BOUNDS[1])]
Offsets: TypeAlias = tuple[_Offset, _Offset, _Offset]  # bound by arithmetic, bytes, fixed cost


class TracedGemm(Config):
    """`count` products C[m, n] = A[m, k] B[k, n], or their transposes, and their time in a run."""

    dtype: Literal["fp64", "fp32", "tf32", "bf16", "fp16"]
    count: Count
    m: Count
    n: Count
    k: Count
    time_us: Positive


class Traced(Config):
    """What profiles say of one GPU. `costs/traced.py` applies it."""

    gpu: str | dict[str, Any]
    gemms: tuple[TracedGemm, ...] = ()
    site_compute: dict[str, Positive] = Field(default_factory=dict)  # then, by workload
    offsets: dict[str, dict[str, Offsets]] = Field(default_factory=dict)  # by workload and kind


@dataclass(frozen=True, eq=False)
class Constants:
    """Values by name. A value may be an array, so that one batch tries many settings."""

    values: Mapping[str, Num]
    traced: tuple[Traced, ...] = field(default=(), kw_only=True)
    _found: dict[object, Num] = field(default_factory=dict, init=False, repr=False)

    def __call__(self, name: str, *keys: str) -> Num:
        """`name.key` for the first key that has its own value, else plain `name`."""
        if (value := self._found.get((name, keys))) is None:
            value = self._found[name, keys] = self._look_up(name, *keys)
        return value

    def _look_up(self, name: str, *keys: str) -> Num:
        for key in keys:
            if (value := self.values.get(f"{name}.{key}")) is not None:
                return value
        return self.values[name]

    @property
    def is_batch(self) -> bool:
        return any(isinstance(value, np.ndarray) for value in self.values.values())

    def updated(self, values: Mapping[str, Num]) -> "Constants":
        return replace(self, values={**self.values, **values})


@dataclass(frozen=True, eq=False)
class Scaled(Constants):
    """Other constants, with factors on some of them, whatever their keys."""

    inner: Constants
    factors: Mapping[str, Num]

    def _look_up(self, name: str, *keys: str) -> Num:
        return scale(self.inner(name, *keys), self.factors.get(name, 1.0))


def scaled(constants: Constants, factors: Mapping[str, Num]) -> Constants:
    return Scaled(constants.values, constants, factors) if factors else constants


class CalibrationFile(Config):
    format: Annotated[Literal[1, 2], Number]  # 2 if it has profiles
    constants: dict[str, Amount]  # each has bounds of its own
    profiles: tuple[Traced, ...] = ()
    sources: dict[str, int] | None = None  # that bear on each constant, in a fit from the priors


@cache
def priors() -> dict[str, Prior]:
    """Return every constant's prior. A table's `by` gives keyed variants, `name.key` and its value,
    and its `like` names the table from which it takes the fields that it does not state."""
    tables = {
        name: table | {"set": path.stem}
        for path in sorted((DATA / "priors").glob("*.toml"))
        for name, table in tomllib.loads(path.read_text(encoding="utf-8")).items()
    }
    found: dict[str, Prior] = {}
    for name, stated in tables.items():
        table = tables.get(stated.get("like", ""), {}) | {"by": {}} | stated
        table.pop("like", None)
        variants = {f"{name}.{key}": value for key, value in table.pop("by").items()}
        if "value" in table:
            variants[name] = table.pop("value")
        low, high = table.pop("bounds")
        found |= {key: Prior(x, low=low, high=high, **table) for key, x in variants.items()}
    return found


def unfitted() -> Constants:
    return Constants({name: prior.value for name, prior in priors().items()})


@cache
def shipped() -> Constants:
    # Not through read_keys, which would guard it as an input that a rebuild may not replace.
    return unfitted().updated(json.loads((DATA / "fitted.json").read_bytes())["constants"])


@cache
def source_counts() -> dict[str, int]:
    """Return how many sources of measurements bear on each constant that was fitted."""
    return dict(json.loads((DATA / "fitted.json").read_bytes()).get("sources", {}))


Calibration = Constants | Mapping[str, Any] | str | os.PathLike[str] | None
_FORMS = "a calibration is a path, a dict of constants' values, or what calibrate returns"


def load_calibration(source: Calibration = None) -> Constants:
    """The shipped constants, overlaid with those of a calibration file, of a shipped one by name,
    or of a dict: either {name: value}, or what such a file holds."""
    if source is None:
        return shipped()
    if isinstance(source, Constants):
        return source
    if isinstance(source, Mapping):
        origin, data = "calibration", _as_file(source)
    else:
        path, origin = as_path(source, _FORMS), os.fspath(source)
        named = {each.stem: each for each in (DATA / "calibrations").iterdir()}
        data = read_keys(path if origin not in named or path.is_file() else named[origin])
    stored = parse(CalibrationFile, data, origin)
    for name, value in stored.constants.items():
        if name not in read_data("retired.toml") and (fault := out_of_bounds(name, value, origin)):
            raise ConfigError(fault)
    values = {name: x * _migration(name) for name, x in stored.constants.items()}
    return replace(shipped().updated(values), traced=stored.profiles)


def _as_file(given: Mapping[str, Any]) -> Mapping[str, Any]:
    if "constants" in given:
        return {"format": 1, **given}
    if "format" in given:
        raise ConfigError(f"calibration: has 'format' but no 'constants'; {_FORMS}")
    return {"format": 1, "constants": dict(given)}


def prior_of(name: str, origin: str) -> Prior:
    stem, _, key = name.partition(".")
    if key and stem in priors() and re.fullmatch(priors()[stem].any_key, key):
        return priors()[stem]
    if name not in priors():
        raise ConfigError(f"{origin}: unknown constant '{name}'; {suggest(name, priors())}")
    return priors()[name]


def out_of_bounds(name: str, value: float, origin: str) -> str:
    """Why a constant cannot take a value; empty if it can."""
    prior = prior_of(name, origin)
    if prior.low <= value <= prior.high:
        return ""
    return f"{origin}: {name} = {value}: must be {prior.low} to {prior.high}"


def _migration(name: str) -> float:
    """From a constant's value in a file to that in use: 1 unless it is retired."""
    retired = read_data("retired.toml").get(name)
    return scalar(shipped()(retired["like"])) / retired["was"] if retired else 1.0


def save_calibration(
    values: Mapping[str, Num],
    path: Path,
    traced: Sequence[Traced] = (),
    sources: Mapping[str, int] | None = None,
) -> None:
    def short(name: str) -> Num:
        """Four digits, unless they would cross a bound."""
        value, prior = float(f"{scalar(values[name]) / _migration(name):.4g}"), priors().get(name)
        return clip(value, prior.low, prior.high) if prior else value

    rounded = {name: short(name) for name in sorted(values)}
    data: dict[str, Any] = {"format": 1, "constants": rounded}
    if traced:
        data |= {"format": 2, "profiles": [each.model_dump(mode="json") for each in traced]}
    if sources:
        data["sources"] = dict(sorted(sources.items()))
    with replacing(path) as draft:
        draft.write_text(json.dumps(data, indent=1) + "\n")
