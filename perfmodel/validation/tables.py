"""Read tables of measurements, as programs write them and as spreadsheets save them."""

import csv
import io
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from perfmodel.config import Config, parse
from perfmodel.errors import ConfigError
from perfmodel.files import as_path, read_text

Table: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"

MAX_COLUMNS = 1024
MAX_TITLE_LINES = 100
LABELS = ("id", "family", "sweep", "source", "assumed", "note")

_LISTS = ("pp_layers", "bottom_mlp", "top_mlp", "table_rows", "table_lookups")
_TEXT_COLUMNS = (*LABELS, *_LISTS, "model", "name", "system")
# The line with the most of these is the header.
_USUAL_COLUMNS = {
    *("gpu", "model", "num_gpus", "num_devices", "global_batch", "input_len", "step_time_s"),
    *("dtype", "op", "time_us", "source", "use"),
}
_DECIMAL_POINT = re.compile(r"[+-]?\d+(\.\d+)+")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_SPACED = re.compile(r"[1-9]\d{0,2}([\u00a0\u202f']\d{3})+([.,]\d+)?")
_TOTAL = re.compile(r"(total|sum|mean|average):?", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"#?n/?a|<na>|nan|null|none|-", re.IGNORECASE)


def read_table(table: Table) -> pd.DataFrame:
    """A table with lower-case headers, and cells that are numbers, booleans, text or None."""
    origin, mark = name_of(table), ""
    if not isinstance(table, pd.DataFrame):
        table, mark = _read_csv(Path(origin))
    names = _names(table, origin)
    columns = {
        name: [_cell(value, name, mark) for value in values]
        for name, (_, values) in zip(names, table.items(), strict=True)
        if name
    }
    return pd.DataFrame(columns, dtype=object).dropna(how="all").reset_index(drop=True)


def name_of(table: Table) -> str:
    if isinstance(table, pd.DataFrame):
        return "table"
    return str(as_path(table, "a table is a path or a DataFrame"))


@contextmanager
def naming(origin: str) -> Iterator[None]:
    """Put a file's name before any error in its rows."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None


def is_placeholder(cell: Any) -> bool:
    """Whether a cell is some program's word for no value."""
    return isinstance(cell, str) and bool(_PLACEHOLDER.fullmatch(cell))


def checked(table: pd.DataFrame, schema: type[Config]) -> pd.DataFrame:
    """The columns that `schema` declares, with each row checked as a config is."""
    cells = table[[name for name in schema.model_fields if name in table]]
    filled = cells.astype(object).where(cells.notna(), None).to_numpy()
    rows = [
        parse(schema, {k: v for k, v in zip(cells, row, strict=True) if v is not None}, place)
        for row, place in zip(filled, places(table), strict=True)
    ]
    return pd.DataFrame(map(vars, rows), table.index, list(schema.model_fields))


def places(table: pd.DataFrame) -> list[str]:
    """What messages call each row. A table made from a log is indexed by `line`."""
    if table.index.name == "line":
        return [f"line {number}" for number in table.index]
    return [f"row {index + 1}" for index in table.index]


def unread(table: pd.DataFrame, known: Collection[str]) -> list[str]:
    return [
        f"column '{each}' is not a key, so it is not read" for each in table if each not in known
    ]


def _name(header: object) -> str:
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def _names(table: pd.DataFrame, origin: str) -> list[str]:
    """Each column's name, or "" for an empty one."""
    names = [_name(header) for header in table.columns]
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


def _read_csv(path: Path) -> tuple[pd.DataFrame, str]:
    """The cells as text, and their decimal mark."""
    lines = io.StringIO(read_text(path), newline=None).readlines()
    try:
        start, separator = _header(lines[:MAX_TITLE_LINES])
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
    return table, _decimal_mark(table, separator, path)


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _header(lines: list[str]) -> tuple[int, str]:
    """The header's place below any titles, and its separator."""

    def likeness(choice: tuple[int, str]) -> tuple[int, int, int]:
        names = [_name(cell) for cell in _split(lines[choice[0]], choice[1])]
        return len(_USUAL_COLUMNS.intersection(names)), -choice[0], len(names)

    if not (filled := [at for at, line in enumerate(lines) if line.strip()]):
        raise ValueError("it is empty")
    return max(product(filled, ",;\t|"), key=likeness)


def _check_titles(lines: Iterable[str], separator: str, columns: int, path: Path) -> None:
    """Sorting a sheet can move rows above their header."""
    for number, line in enumerate(lines, 1):
        cells = [_cell(cell, "", ",") for cell in _split(line, separator) if cell.strip()]
        if len(cells) > 0.75 * columns and sum(not isinstance(cell, str) for cell in cells) > 2:
            raise ConfigError(f"{path}: line {number} is a row above the header; move it below")


def _is_total(row: Iterable[str]) -> bool:
    words = [cell for cell in row if isinstance(_cell(cell, "", ","), str)]
    return len(words) == 1 and bool(_TOTAL.fullmatch(words[0]))


def _decimal_mark(table: pd.DataFrame, separator: str, path: Path) -> str:
    """Empty if no cell shows it. Among semicolons 2.000 may be two thousand, and so may 2,000."""
    cells = [
        (name, cell)
        for name, column in table.items()
        if _name(name) not in _TEXT_COLUMNS
        for cell in column.dropna()
    ]
    points, commas, thousands = (
        [f"{name} = {cell}" for name, cell in cells if mark.fullmatch(cell)]
        for mark in (_DECIMAL_POINT, _DECIMAL_COMMA, _THOUSANDS)
    )
    if separator != ";":
        return "." if points else ""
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
    """Without thousands separators, and with a decimal point, where that takes no guess."""
    if _SPACED.fullmatch(number):
        number = re.sub(r"[^\d.,]", "", number)
    elif _GROUPED.fullmatch(number) and "." in mark + number:
        return number.replace(",", "")
    return number.replace(",", ".") if mark == "," and _DECIMAL_COMMA.fullmatch(number) else number


def _cell(value: Any, column: str, mark: str) -> Any:
    if not isinstance(value, str):
        if pd.api.types.is_list_like(value):
            return value if isinstance(value, dict) else tuple(value)
        return None if pd.isna(value) else getattr(value, "item", lambda: value)()
    text = value.strip()
    if not text or (column in LABELS and is_placeholder(text)):
        return None
    if column in _TEXT_COLUMNS:
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = float(_plain(text, mark))
    except ValueError:
        return text
    if not math.isfinite(number):
        return text
    return int(number) if number.is_integer() else number
