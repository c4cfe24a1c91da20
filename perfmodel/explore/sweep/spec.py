"""A sweep written as JSON."""

import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from perfmodel.config import Amount, Config, Number, Positive, Share, Word, parse
from perfmodel.explore.sweep.over import key_names
from perfmodel.files import MAX_VALUES, read_keys


class ValueRange(Config):
    """Numbers from `start` to `stop`, both included."""

    start: Amount
    stop: Amount
    step: Positive | None = None
    factor: Annotated[float, Field(gt=1, le=1e6), Number] | None = None
    """Each is this many times the one before."""
    count: Annotated[int, Field(ge=2, le=MAX_VALUES), Number] | None = None
    """This many, evenly spaced."""

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if [self.step, self.factor, self.count].count(None) != 2:
            raise ValueError("give one of step, factor and count")
        if self.stop < self.start or (self.factor and self.start < 1e-9):
            raise ValueError("start must not exceed stop, and must be above 0 with a factor")
        if self.length > MAX_VALUES:
            raise ValueError(f"has {self.length:,} values, past {MAX_VALUES:,}; give fewer")
        return self

    @property
    def length(self) -> int:
        if self.factor:
            return int(math.log(self.stop / self.start, self.factor) + 1e-9) + 1
        return self.count or int((self.stop - self.start) / (self.step or 1) + 1e-9) + 1

    def values(self) -> Collection[float]:
        steps = np.arange(self.length)
        if self.factor:
            values = self.start * self.factor**steps
        elif self.step:
            values = self.start + self.step * steps
        else:
            values = np.linspace(self.start, self.stop, self.length)
        whole = self.stop < 2**53 and (values == values.round()).all()
        return values.astype(int) if whole else values


class Spec(Config):
    """What `perfmodel sweep` reads. Each config is a preset, a path or its keys."""

    note: str = ""
    model: Any = None
    system: Any = None
    task: Any = None
    over: dict[str, Any] = Field(default_factory=dict)
    """For each key, such as task.tp: a list, or {start, stop} with a step, factor or count.
    Keys with commas between them move together, and each of their values is a list."""
    where: Any = None
    """Constraints: texts such as "days <= 30", or each column's most or [least, most]."""
    breakdown: bool = False
    """Add a column for each part of the step, and bottleneck."""
    best: Annotated[str, Word] | None = None
    """Search each point for its best layout: by time, cost, energy or a column."""
    margin: Share | None = None
    """The share of memory that those searches leave free."""


def read_spec(path: Path) -> Spec:
    """Read a spec. The files that it names are looked for beside it first."""
    spec = parse(Spec, read_keys(path), str(path))

    def located(source: Any) -> Any:
        beside = isinstance(source, str) and os.path.exists(path.parent / source)  # noqa: PTH110
        return str(path.parent / source) if beside else source

    update = {kind: located(getattr(spec, kind)) for kind in ("model", "system", "task")}

    def point(names: list[str], value: Any) -> Any:
        if len(names) == 1:
            return located(value) if names[0] in update else value
        if type(value) is not list or len(value) != len(names):
            return value  # the sweep will name the fault
        return [point([name], item) for name, item in zip(names, value, strict=True)]

    over = {
        key: [point(key_names(key), value) for value in values]
        if type(values) is list and update.keys() & key_names(key)
        else values
        for key, values in spec.over.items()
    }
    return spec.model_copy(update={**update, "over": over})


def expanded(over: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of each key, with spans written out."""
    return {
        key: parse(ValueRange, values, f"over: {key}").values()
        if isinstance(values, dict)
        else values
        for key, values in over.items()
    }
