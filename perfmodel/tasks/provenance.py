"""What made an output: the version and the configs, in a form that may be published."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

import perfmodel
from perfmodel.config import Config
from perfmodel.constants import Constants, shipped
from perfmodel.models.loading import without_unread_text
from perfmodel.models.structure import Model
from perfmodel.redaction import HIDDEN, file_name, is_secret, publishable
from perfmodel.results.result import Result
from perfmodel.tasks.case import Case

# Predicts a table's row in full, from its label in the index and its cells.
Rerun: TypeAlias = Callable[[Any, Mapping[str, Any]], Result | None]

KEY = "provenance"  # in a table's `attrs`
_FILE_KEYS = ("requests", "lengths", "graph", "teacher", "reference", "critic", "model", "system")


class Provenance(dict[str, Any]):
    """Plain data for JSON. In the process that made its table, it can also `rerun` a row."""

    rerun: Rerun | None = None

    def __deepcopy__(self, memo: object) -> "Provenance":
        return self  # pandas copies a table's `attrs` in every operation

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def provenance(rerun: Rerun | None = None, /, **inputs: Any) -> Provenance:
    """Return the version and those of `inputs` that say something."""
    plain = {name: published(value, name) for name, value in inputs.items()}
    said = {name: x for name, x in plain.items() if x not in (None, [], {}) or name == "task"}
    made = Provenance(version=perfmodel.__version__, **said)
    made.rerun = rerun
    return made


def of_case(case: Case, rerun: Rerun | None = None, /, **options: Any) -> Provenance:
    configs = {"model": case.model, "system": case.system, "task": case.task}
    engine = {"cost_model": case.cost_model.name, "calibration": case.constants}
    return provenance(rerun, **configs, **engine, **options)


def of_result(result: Result) -> Provenance:
    own = result.details
    return of_case(Case(own.model, own.system, own.given, own.cost_model, own.constants))


def published(value: Any, key: str = "") -> Any:
    """Return a value as JSON holds it, without notes, secrets and the folders of files."""
    if isinstance(value, Model):
        value = value.config or {"name": value.name}
    elif isinstance(value, Config):
        value = value.given()
    elif isinstance(value, Constants):
        value = _calibration(value)
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if is_secret(key):
        return HIDDEN
    if isinstance(value, int | float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        return publishable(file_name(text) if key.rpartition(".")[2] in _FILE_KEYS else text)
    if isinstance(value, Mapping):
        items = ((str(name), x) for name, x in without_unread_text(value).items())
        return {publishable(name): published(x, name) for name, x in items if name != "note"}
    if isinstance(value, Iterable):
        return [published(x, key) for x in value]
    return type(value).__name__


def _calibration(constants: Constants) -> dict[str, Any]:
    """Return what differs from the shipped constants, as a calibration file holds it."""
    usual = shipped().values
    values = {} if constants.values is usual else constants.values
    own = {name: x for name, x in values.items() if np.any(x != usual.get(name))}
    if constants.traced:
        profiles = [each.model_dump(mode="json") for each in constants.traced]
        return {"format": 2, "constants": own, "profiles": profiles}
    return {"format": 1, "constants": own} if own else {}
