"""Read a CSV file, as programs write it and as spreadsheets save it.

The reader finds the header below any titles, the separator and the decimal mark. Tables of runs and
traces of requests both go through it.
"""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from perfmodel.errors import ConfigError

MAX_COLUMNS = 1024
MAX_TITLE_LINES = 100

_DECIMAL_POINT = re.compile(r"[+-]?\d+(\.\d+)+")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_SPACED = re.compile(r"[1-9]\d{0,2}([\u00a0\u202f']\d{3})+([.,]\d+)?")
_TOTAL = re.compile(r"(total|sum|mean|average):?", re.IGNORECASE)


def column_name(header: object) -> str:
    """Return a header in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def column_names(table: pd.DataFrame, origin: str) -> list[str]:
    """Return each column's name, or "" for an empty one."""
    names = [column_name(header) for header in table.columns]
    if repeated := {name for name, count in Counter(names).items() if name and count > 1}:
        raise ConfigError(f"{origin}: two columns named '{min(repeated)}'; keep one")
    for at, (_, cells) in enumerate(table.items()):
        if names[at] or not (filled := cells.notna().to_numpy()).any():
            continue
        if at:  # a stray separator may have pushed the row's cells out of their columns
            raise ConfigError(
                f"{origin}: row {filled.argmax() + 1}: {cells[filled].iloc[0]!r}, in column "
                f"{at + 1}, is under no header; name the column, clear the cell, or quote a cell "
                "that holds the separator"
            )
        names[at] = "(the first, with no header)"  # pandas and R number their rows there
    return names


def read_cells(
    text: str, path: Path, usual_columns: Collection[str], text_columns: Collection[str] = ()
) -> tuple[pd.DataFrame, str]:
    """Return a file's cells as text, and their decimal mark.

    The header is the line with the most `usual_columns`. No cell of `text_columns` is a number.
    """
    lines = io.StringIO(text, newline=None).readlines()
    try:
        start, separator = _header(lines[:MAX_TITLE_LINES], usual_columns)
        width = max(line.count(separator) for line in lines[start:]) + 1
        if width > MAX_COLUMNS:
            raise ValueError(f"more than the limit of {MAX_COLUMNS} columns")
        cells = pd.read_csv(
            io.StringIO("".join(lines[start:])),
            sep=separator,
            names=range(width),
            dtype=str,
            na_filter=False,
            skipinitialspace=True,
        ).map(str.strip)
    except (ValueError, csv.Error) as error:
        raise ConfigError(
            f"{path}: not a table: {str(error).strip()}; save it as CSV, with a header that names "
            "every column"
        ) from None
    header = cells.iloc[0]
    # Files joined end to end repeat their header.
    cells = cells[(cells != header).any(axis=1) & (cells != "").any(axis=1)]
    if len(cells) and _is_total(cells.iloc[-1]):
        cells = cells.iloc[:-1]
    if cells.empty:
        raise ConfigError(f"{path}: the table has no rows")
    _check_titles(lines[:start], separator, (header != "").sum(), path)
    table = cells.where(cells != "").set_axis(header, axis=1)
    numeric = [column_name(name) not in text_columns for name in header]
    return table, _decimal_mark(table.loc[:, numeric], separator, path)


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _header(lines: list[str], usual_columns: Collection[str]) -> tuple[int, str]:
    """Return the header's place below any titles, and its separator."""

    def likeness(choice: tuple[int, str]) -> tuple[int, int, int]:
        names = [column_name(cell) for cell in _split(lines[choice[0]], choice[1])]
        return len(set(names).intersection(usual_columns)), -choice[0], len(names)

    if not (filled := [at for at, line in enumerate(lines) if line.strip()]):
        raise ValueError("it is empty")
    return max(product(filled, ",;\t|"), key=likeness)


def _check_titles(lines: Iterable[str], separator: str, columns: int, path: Path) -> None:
    """Sorting a sheet can move rows above their header."""
    for number, line in enumerate(lines, 1):
        cells = [cell_value(cell, ",") for cell in _split(line, separator) if cell.strip()]
        if len(cells) > 0.75 * columns and sum(not isinstance(cell, str) for cell in cells) > 2:
            raise ConfigError(f"{path}: line {number} is a row above the header; move it below")


def _is_total(row: Iterable[str]) -> bool:
    words = [cell for cell in row if cell and isinstance(cell_value(cell, ","), str)]
    return len(words) == 1 and bool(_TOTAL.fullmatch(words[0]))


def _decimal_mark(table: pd.DataFrame, separator: str, path: Path) -> str:
    """Return the mark, or "" if no cell shows it. Among semicolons 2.000 may be two thousand."""
    cells = [(name, cell) for name, column in table.items() for cell in column.dropna().unique()]
    if separator != ";":
        return "." if any(_DECIMAL_POINT.fullmatch(cell) for _, cell in cells) else ""
    points, commas, thousands = (
        [f"{name} = {cell}" for name, cell in cells if mark.fullmatch(cell)]
        for mark in (_DECIMAL_POINT, _DECIMAL_COMMA, _THOUSANDS)
    )
    if points and commas:
        raise ConfigError(
            f"{path}: {points[0]} and {commas[0]} differ in their decimal mark; use one mark, and "
            "no thousands separators"
        )
    if points and points == thousands:
        raise ConfigError(
            f"{path}: in {points[0]} the point may mark decimals or thousands; write decimals "
            "with a comma or one more digit, and no thousands separators"
        )
    return ","


def _plain(number: str, mark: str) -> str:
    """Drop thousands separators and use a decimal point, where that takes no guess."""
    if _SPACED.fullmatch(number):
        number = re.sub(r"[^\d.,]", "", number)
    elif _GROUPED.fullmatch(number) and "." in mark + number:
        return number.replace(",", "")
    return number.replace(",", ".") if mark == "," and _DECIMAL_COMMA.fullmatch(number) else number


def cell_value(text: str, mark: str) -> Any:
    """Return the number or boolean that a cell's text spells, or else the text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = float(_plain(text, mark))
    except ValueError:
        return text
    if not math.isfinite(number):
        return text
    return int(number) if number.is_integer() else number
