"""Read a file of samples' lengths: bare numbers, a CSV column, or JSON records."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from perfmodel.arrays import Array
from perfmodel.config import MAX_COUNT
from perfmodel.errors import ConfigError, either
from perfmodel.files import as_path, input_stamp, read_text

MAX_BYTES = 2**26
_COLUMNS = ("length", "lengths", "len", "tokens", "num_tokens", "n_tokens", "seq_len")
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\u00a0\u202f']\d{3})+")


def read_lengths(source: str) -> Array:
    """Return the lengths in rising order."""
    path = as_path(source, "lengths is the path of a file")
    return _read(path, path.absolute(), input_stamp(path, f"lengths = {source!r}"))


@lru_cache(maxsize=4)
def _read(path: Path, absolute: Path, stamp: tuple[int, int]) -> Array:
    """The arguments beside `path` make another file, or a changed one, a new entry."""
    cells = _cells(read_text(path, MAX_BYTES).strip(), path)
    if not cells:
        raise ConfigError(f"{path}: has no lengths; give one for each sample, in tokens")
    values = {cell: _tokens(cell) for cell in set(cells)}
    if None in values.values():
        row = next(row for row, cell in enumerate(cells) if values[cell] is None)
        raise ConfigError(
            f"{path}: sample {row + 1}: {cells[row][:40]!r} must be a whole number of tokens, 1 or "
            "more, with no separator; give one sample a line"
        )
    return np.sort(np.array([values[cell] for cell in cells], float))


def _cells(text: str, path: Path) -> list[str]:
    if text.startswith(("[", "{")):
        return _json_cells(text, path)
    if re.fullmatch(r"([\d.,eE+-]*\s*)", text.partition("\n")[0]) and not text.startswith(","):
        return text.split()
    from perfmodel.spreadsheets import column_names, read_cells

    table, _ = read_cells(text, path, _COLUMNS)
    names = column_names(table, str(path))
    return list(table.iloc[:, names.index(_only_column(names, path))].fillna(""))


def _json_cells(text: str, path: Path) -> list[str]:
    def cell(item: Any) -> str:
        return str(item[_only_column(list(item), path)] if isinstance(item, dict) else item)

    try:
        lines = (json.loads(line) for line in text.splitlines() if line.strip())
        items = json.loads(text) if text.startswith("[") else list(lines)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not a JSON list, or JSON Lines: {error}") from None
    return [cell(item) for item in items]


def _only_column(names: list[str], path: Path) -> str:
    present = [name for name in _COLUMNS if name in names]
    if len(present) != 1:
        raise ConfigError(f"{path}: needs one column {either(_COLUMNS)}, and has {len(present)}")
    return present[0]


def _tokens(cell: str) -> float | None:
    """A count has no decimals, so 1,200 and 1.200 are both 1200; but 12.000 could be either."""
    if _IN_THOUSANDS.fullmatch(cell):
        return None if re.fullmatch(r"\d+\.000", cell) else float(re.sub(r"\D", "", cell))
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if 1 <= value <= MAX_COUNT and value.is_integer() else None
