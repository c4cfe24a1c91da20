"""Read a table of measurements into typed cells, and check its rows."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from perfmodel.config import Config, parse
from perfmodel.errors import ConfigError
from perfmodel.files import as_path, read_text
from perfmodel.spreadsheets import cell_value, column_names, read_cells

Table: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"

LABELS = ("id", "family", "sweep", "source", "assumed", "note", "uncapped")

_LISTS = ("pp_layers", "bottom_mlp", "top_mlp", "table_rows", "table_lookups")
_TEXT_COLUMNS = (*LABELS, *_LISTS, "model", "name", "system")
# The line with the most of these is the header.
_USUAL_COLUMNS = {
    *("gpu", "model", "num_gpus", "num_devices", "global_batch", "input_len", "step_time_s"),
    *("dtype", "op", "time_us", "source", "use"),
}
_PLACEHOLDER = re.compile(r"#?n/?a|<na>|nan|null|none|-", re.IGNORECASE)


def read_table(table: Table) -> pd.DataFrame:
    """A table with lower-case headers, and cells that are numbers, booleans, text or None."""
    origin, mark = name_of(table), ""
    if not isinstance(table, pd.DataFrame):
        path = Path(origin)
        table, mark = read_cells(read_text(path), path, _USUAL_COLUMNS, _TEXT_COLUMNS)
    names = column_names(table, origin)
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


def _cell(value: Any, column: str, mark: str) -> Any:
    if not isinstance(value, str):
        if pd.api.types.is_list_like(value):
            return value if isinstance(value, dict) else tuple(value)
        return None if pd.isna(value) else getattr(value, "item", lambda: value)()
    text = value.strip()
    if not text or (column in LABELS and is_placeholder(text)):
        return None
    return text if column in _TEXT_COLUMNS else cell_value(text, mark)
