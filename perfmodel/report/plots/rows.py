"""The rows of a table that a figure draws, and their values."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError, suggest
from perfmodel.report import style
from perfmodel.report.columns import Better, direction, distinct_texts, label, unit_size

if TYPE_CHECKING:
    import pandas as pd


def numbers(table: "pd.DataFrame", column: str) -> "pd.Series":
    """A column of numbers, in the unit that its label names."""
    try:
        return table[column].astype(float) / unit_size(column)
    except (TypeError, ValueError):
        raise ConfigError(f"column '{column}' holds text, where numbers are needed") from None


def bounds(rows: "pd.DataFrame", column: str) -> Array | None:
    """The low ends of a column's ranges, then the high ends; None if it has no range."""
    ends = f"{column}_low", f"{column}_high"
    if not all(end in rows for end in ends):
        return None
    found = np.array([numbers(rows, end) for end in ends])
    return found if np.isfinite(found).all(axis=0).any() else None


def extent(rows: "pd.DataFrame", column: str) -> Array:
    """All the values that an axis must hold: a column's, and the ends of its ranges."""
    ends = bounds(rows, column)
    values = np.append(numbers(rows, column), [] if ends is None else ends)
    return np.asarray(values[np.isfinite(values)])


def require(table: "pd.DataFrame", columns: Iterable[str | None]) -> list[str]:
    """The columns that are named, all of which the table must have."""
    named = [column for column in columns if column is not None]
    for column in named:
        if column not in table:
            known = map(str, table.columns)
            raise ConfigError(f"the table has no column '{column}'; {suggest(column, known)}")
    return named


def usable(table: "pd.DataFrame", *columns: str | None) -> "pd.DataFrame":
    """The valid rows that have a value in each of some columns."""
    rows = table.dropna(subset=require(table, columns)).reset_index(drop=True)
    rows = rows[rows["valid"].astype(bool)] if "valid" in rows else rows
    if rows.empty:
        raise ConfigError("the table has no valid row to draw; see its 'reason' column")
    return rows


def fitting(rows: "pd.DataFrame") -> "pd.Series":
    """Which rows fit in memory: all, where the table does not say."""
    return rows.assign(fits=rows.get("fits", True))["fits"].astype(bool)


def best(rows: "pd.DataFrame", keys: list[str], column: str, way: Better | None) -> "pd.DataFrame":
    """For each value of some keys, the best row; one that fits, if any does."""
    lowest, highest = (
        rows.iloc[np.lexsort((sign * numbers(rows, column), ~fitting(rows)))].drop_duplicates(keys)
        for sign in (1, -1)
    )
    if way is None and sorted(lowest[column]) != sorted(highest[column]):
        raise ConfigError(
            f"several rows share a point, and '{column}' has no known direction; "
            "pass better='higher' or better='lower'"
        )
    return highest if way == "higher" else lowest


def levels(column: "pd.Series") -> "pd.Index":
    """A column's distinct values: numbers in order, and names as they come."""
    import pandas as pd

    found = pd.Index(column.dropna().unique())
    return found.sort_values() if found.dtype.kind in "iuf" else found


def split(rows: "pd.DataFrame", by: str | None) -> list[tuple[str | None, "pd.DataFrame"]]:
    """The rows of each value of `by`, with its entry in a legend."""
    if by is None:
        return [(None, rows)]
    if (count := rows[by].nunique()) > style.MOST_SERIES:
        raise ConfigError(f"by = '{by}' has {count} values; keep {style.MOST_SERIES} or fewer")
    values = levels(rows[by]).tolist()
    pairs = zip(distinct_texts(by, values), values, strict=True)
    return [(style.shown(text), rows[rows[by] == value]) for text, value in pairs]


def key_title(rows: "pd.DataFrame", by: str | None) -> str:
    """What a legend's entries are values of. Names need no title."""
    return label(by) if by and not isinstance(rows[by].iloc[0], str) else ""


def listed(columns: str | Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)


def telling(rows: "pd.DataFrame", besides: Iterable[str] = ()) -> list[str]:
    """The inputs that tell some rows apart. A sweep or a search puts its inputs before `valid`;
    of any other table, they are taken to be the columns of names."""
    names = list(rows.columns)
    if "valid" in names:
        before = names[: names.index("valid")]  # a search's deciding figures stand there too
        inputs = [name for name in before if "." in str(name) or direction(name) is None]
    else:
        inputs = [name for name in names if rows[name].dtype.kind == "O"]
    inputs = [name for name in inputs if name not in besides]
    chosen: list[str] = []
    distinct, texts = 1, rows[inputs].astype(str)
    for name in inputs:
        if (count := len(texts[[*chosen, name]].drop_duplicates())) > distinct:
            chosen, distinct = [*chosen, name], count
    return chosen or inputs[:1]
