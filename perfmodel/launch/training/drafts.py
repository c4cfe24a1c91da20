"""A reading in the making: beside our keys it holds a framework's own, from which ours follow."""

import re
from collections.abc import Sequence
from statistics import median
from typing import Any

from perfmodel.launch.reading import Reading, Unknown
from perfmodel.launch.table import Options, flag_table
from perfmodel.launch.training.pending import PENDING, settle

_KEPT = ("task.", "model.", "system.", "measured.", "batch.", PENDING)
_MAY_BE_ZERO = (
    "less",
    "stage",
    "first_layers",
    "last_layers",
    "offloaded_layers",
    "predict_layers",
    "recomputed_layers",
)
_MAY_BE_AUTO = ("own.shard", "task.global_batch")


def draft(framework: str, options: Options, form: str) -> Reading:
    reading, table = Reading(form), flag_table(framework)
    strays = table.take_strays(options)
    table.read(options, reading)
    for key, value in list(reading.stated.items()):
        least = -1 if key in _MAY_BE_AUTO else 0 if key.endswith(_MAY_BE_ZERO) else 1
        if type(value) is int and value < least:
            del reading.stated[key]
            reading.missing[key] = f"it is {value}, which is no size"
    reading.doubt(strays)
    reading.defaults["task.type"] = "pretrain"
    reading.ignored += table.unread(options, dumped=form.endswith("_log"))
    return reading


def derive(reading: Reading, key: str, value: Any, *sources: str) -> None:
    """Set a key that follows from others: as a default, if the file states none of those."""
    if not reading.rests_on(key, *sources) or value is None:
        return
    if isinstance(value, Unknown) or any(each in reading.stated for each in sources):
        reading.stated.pop(key, None)
        reading.set(key, value)
    else:
        reading.defaults[key] = value


def drop(reading: Reading, *prefixes: str) -> None:
    for keys in (reading.stated, reading.defaults, reading.missing):
        for key in [key for key in keys if key.startswith(prefixes)]:
            del keys[key]


def finished(reading: Reading) -> Reading:
    settle(reading)
    missing = {
        k: why.replace("own.", "") for k, why in reading.missing.items() if k.startswith(_KEPT)
    }
    stated, defaults = (
        {k: value for k, value in keys.items() if k.startswith(_KEPT) and k not in missing}
        for keys in (reading.stated, reading.defaults)
    )
    return Reading(reading.format, stated, defaults, missing, reading.ignored)


def uncoloured(text: str) -> str:
    return re.sub(r"\x1b?\[[0-9;]{1,12}m", "", text)


def steady(steps: Sequence[tuple[str, str]]) -> float | None:
    """The median of a log's (step, value) pairs. The first step warms up, and ranks repeat."""
    values = {step: float(value.replace(",", "")) for step, value in steps}
    return median(later) if (later := list(values.values())[1:]) else None
