"""Read tables of measurements, as programs write them and as spreadsheets save them."""

import csv
import io
import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from perfmodel.errors import ConfigError
from perfmodel.files import as_path, read_text

Table: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"

MAX_COLUMNS = 1024

_DECIMAL_POINT = re.compile(r"[+-]?\d+(\.\d+)+")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_TEXT_COLUMNS = ("id", "family", "sweep", "model", "source", "assumed", "note")


def read_table(table: Table) -> pd.DataFrame:
    """A table with lower-case headers, and cells that are numbers, booleans, text or None."""
    commas = False
    if not isinstance(table, pd.DataFrame):
        table, commas = _read_csv(as_path(table, "a table is a path or a DataFrame"))
    names = [str(name).strip().lower() for name in table.columns]
    if repeated := {name for name, count in Counter(names).items() if name and count > 1}:
        raise ConfigError(f"the table has two columns named '{min(repeated)}'; keep one")
    columns = {
        name: [_cell(value, name in _TEXT_COLUMNS, commas) for value in values]
        for name, (_, values) in zip(names, table.items(), strict=True)
        if name
    }
    return pd.DataFrame(columns, dtype=object).dropna(how="all").reset_index(drop=True)


def _read_csv(path: Path) -> tuple[pd.DataFrame, bool]:
    """The cells as text, and whether a comma in a number is its decimal mark."""
    text = re.sub(r"^sep=.\s+", "", read_text(path).lstrip())  # a line for Excel alone
    header = re.split("[\r\n]", text, maxsplit=1)[0]
    separator = max(",;\t", key=header.count)
    if header.count(separator) >= MAX_COLUMNS:
        raise ConfigError(f"{path}: more than the limit of {MAX_COLUMNS} columns; is it a table?")
    try:
        cells = pd.read_csv(
            io.StringIO(text), sep=separator, dtype=str, header=None, skipinitialspace=True
        ).dropna(how="all")
    except (ValueError, csv.Error) as error:
        raise ConfigError(
            f"{path}: not a table with one header row: {str(error).strip()}; the first line must "
            "name every column"
        ) from None
    if len(cells) < 2:
        raise ConfigError(f"{path}: the table has no rows")
    table = cells.iloc[1:].set_axis(cells.iloc[0].fillna(""), axis=1)
    if separator == ";":
        _check_one_mark(table, path)
    return table, separator == ";"


def _check_one_mark(table: pd.DataFrame, path: Path) -> None:
    """Beside 1,5 the cell 2.000 may be two thousand; beside 1.5, so may 2,000."""
    cells = [
        (str(name).strip(), cell.strip())
        for name, column in table.items()
        if str(name).strip().lower() not in _TEXT_COLUMNS
        for cell in column.dropna()
    ]
    point, comma = (
        next((f"{name} = {cell}" for name, cell in cells if mark.fullmatch(cell)), None)
        for mark in (_DECIMAL_POINT, _DECIMAL_COMMA)
    )
    if point and comma:
        raise ConfigError(
            f"{path}: {point} and {comma} differ in their decimal mark; use one mark, and no "
            "thousands separators"
        )


def _cell(value: Any, is_text: bool, commas: bool) -> Any:
    if not isinstance(value, str):
        return None if pd.isna(value) else getattr(value, "item", lambda: value)()
    text = value.strip()
    if is_text or not text:
        return text or None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = float(
            text.replace(",", ".") if commas and _DECIMAL_COMMA.fullmatch(text) else text
        )
    except ValueError:
        return text
    if not math.isfinite(number):
        return text
    return int(number) if number.is_integer() else number
