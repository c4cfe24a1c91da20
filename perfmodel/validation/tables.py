"""Read tables of measurements, as programs write them and as spreadsheets save them."""

import csv
import io
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from perfmodel.errors import ConfigError
from perfmodel.files import read_text

Table: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"

_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_TEXT_COLUMNS = ("id", "family", "sweep", "model", "source", "assumed", "note")


def read_table(table: Table) -> pd.DataFrame:
    """A table with lower-case headers, and cells that are numbers, booleans, text or None."""
    commas = False
    if not isinstance(table, pd.DataFrame):
        table, commas = _read_csv(Path(table))
    names = [str(name).strip().lower() for name in table.columns]
    if repeated := {name for name in names if name and names.count(name) > 1}:
        raise ConfigError(f"the table has two columns named '{min(repeated)}'; keep one")
    columns = {
        name: [_cell(value, name in _TEXT_COLUMNS, commas) for value in values]
        for name, (_, values) in zip(names, table.items(), strict=True)
        if name
    }
    return pd.DataFrame(columns, dtype=object).dropna(how="all").reset_index(drop=True)


def _read_csv(path: Path) -> tuple[pd.DataFrame, bool]:
    """The cells as text, and whether a comma in a number is its decimal mark."""
    text = read_text(path).lstrip()
    separator = max(",;\t", key=text.partition("\n")[0].count)
    try:
        cells = pd.read_csv(
            io.StringIO(text), sep=separator, dtype=str, header=None, skipinitialspace=True
        ).dropna(how="all")
    except (ValueError, csv.Error) as error:
        raise ConfigError(f"{path}: not a table with one header row: {error}".strip()) from None
    if len(cells) < 2:
        raise ConfigError(f"{path}: the table has no rows")
    return cells.iloc[1:].set_axis(cells.iloc[0].fillna(""), axis=1), separator == ";"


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
    return int(number) if number.is_integer() else number
