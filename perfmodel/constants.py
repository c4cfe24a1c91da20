"""The fitted constants: their meaning, bounds and priors, and the files that hold their values.

`data/priors/<set>.toml` declares each constant. `data/fitted.json` holds what the fit found, in the
same format as a user's calibration file.
"""

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from perfmodel.arrays import Num, clip, scalar
from perfmodel.config import Amount, Config, Number, parse
from perfmodel.errors import ConfigError, suggest
from perfmodel.files import DATA, as_path, read_keys, replacing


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


@dataclass(frozen=True, eq=False)
class Constants:
    """Values by name. A value may be an array, so that one batch tries many settings."""

    values: Mapping[str, Num]

    def __call__(self, name: str, *keys: str) -> Num:
        """`name.key` for the first key that has its own value, else plain `name`."""
        for key in keys:
            if (value := self.values.get(f"{name}.{key}")) is not None:
                return value
        return self.values[name]

    def updated(self, values: Mapping[str, Num]) -> "Constants":
        return Constants({**self.values, **values})


class CalibrationFile(Config):
    format: Annotated[Literal[1], Number]
    constants: dict[str, Amount]  # each has bounds of its own


@cache
def priors() -> dict[str, Prior]:
    """Every constant's prior. A table's `by` gives keyed variants: `name.key` and its value."""
    found = {}
    for path in sorted((DATA / "priors").glob("*.toml")):
        for name, table in tomllib.loads(path.read_text(encoding="utf-8")).items():
            variants = {f"{name}.{key}": value for key, value in table.pop("by", {}).items()}
            if "value" in table:
                variants[name] = table.pop("value")
            low, high = table.pop("bounds")
            for variant, value in variants.items():
                found[variant] = Prior(value, low=low, high=high, set=path.stem, **table)
    return found


def unfitted() -> Constants:
    return Constants({name: prior.value for name, prior in priors().items()})


@cache
def shipped() -> Constants:
    # Not through read_keys, which would guard it as an input that a rebuild may not replace.
    return unfitted().updated(json.loads((DATA / "fitted.json").read_bytes())["constants"])


Calibration = Constants | str | os.PathLike[str] | None


def load_calibration(source: Calibration = None) -> Constants:
    """The shipped constants, overlaid with those of a calibration file if one is given."""
    if source is None:
        return shipped()
    if isinstance(source, Constants):
        return source
    path = as_path(source, "a calibration is a path, or what calibrate returns")
    values = parse(CalibrationFile, read_keys(path), os.fspath(source)).constants
    for name, value in values.items():
        if (prior := priors().get(name)) is None:
            raise ConfigError(f"{source}: unknown constant '{name}'; {suggest(name, priors())}")
        if not prior.low <= value <= prior.high:
            raise ConfigError(f"{source}: {name} = {value}: must be {prior.low} to {prior.high}")
    return shipped().updated(values)


def save_calibration(values: Mapping[str, Num], path: Path) -> None:
    def short(value: Num, prior: Prior) -> Num:
        """Four digits, unless they would cross a bound."""
        return clip(float(f"{scalar(value):.4g}"), prior.low, prior.high)

    rounded = {name: short(value, priors()[name]) for name, value in sorted(values.items())}
    with replacing(path) as draft:
        draft.write_text(json.dumps({"format": 1, "constants": rounded}, indent=1) + "\n")
