"""A table as the data of explorer.js: its columns in words, and its cells as JSON."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.errors import ConfigError
from perfmodel.redaction import file_name, publishable
from perfmodel.report.columns import label, unit_size
from perfmodel.report.formatting import shorten

if TYPE_CHECKING:
    import pandas as pd

MOST_ROWS = 5000
_LONGEST_CELL = 300


def explorer(
    table: "pd.DataFrame", shown: Sequence[str], axes: Sequence[str | None], caption: str
) -> dict[str, Any]:
    """Return a table with the columns that are `shown` at first, and the `axes` of its scatter:
    x, y and colour."""
    if not table.columns.is_unique:
        raise ConfigError("the table has two columns of one name; rename one")
    filled = (name for name in table if (table[name].notna() & table[name].ne("")).any())
    names = list(dict.fromkeys([*shown, *filled]))
    columns = [_column(name, table[name]) | {"shown": name in shown} for name in names]
    labels = [column["label"] for column in columns]
    for column in columns:
        if labels.count(column["label"]) > 1:
            column["label"] = column["key"]
    x, y, colour = (names.index(name) if name in names else -1 for name in axes)
    return {"columns": columns, "x": x, "y": y, "colour": colour, "caption": caption}


def _column(name: str, cells: "pd.Series") -> dict[str, Any]:
    if numeric := cells.dtype.kind in "iuf":
        numbers = cells.to_numpy(float, na_value=np.nan) / unit_size(name)
        values: list[Any] = list(map(_number, numbers.tolist()))
    else:
        values = [_text(name, x) for x in cells.astype(object).where(cells.notna(), "")]
    said = {"key": publishable(str(name)), "label": publishable(_label(name))}
    return {**said, "numeric": numeric, "values": values}


def _number(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() else float(f"{value:.6g}")


def _label(name: str) -> str:
    """Return a column's name in words. An RL task's two sides have the same keys."""
    side = next((x for x in str(name).split(".")[:-1] if x in ("rollout", "train")), "")
    return f"{side} {label(name)}".strip()


def _text(name: str, value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    is_file = name in ("model", "system", "task") and str(value).endswith((".json", ".yaml"))
    return shorten(publishable(file_name(value) if is_file else str(value)), _LONGEST_CELL)
