"""DataFrames for a terminal and for a spreadsheet."""

from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table
from rich.text import Text

from perfmodel.report.formatting import number, shorten

if TYPE_CHECKING:
    import pandas as pd

_LONGEST_CELL = 160
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def frame_table(frame: "pd.DataFrame") -> Table:
    """Every row and column, without the index. Numbers stand right, and text left."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, dtype in frame.dtypes.items():
        table.add_column(Text(_cell(name)), justify="right" if dtype.kind in "iuf" else "left")
    columns = [
        _cells(column.astype(object).where(column.notna(), "")) for _, column in frame.items()
    ]
    for row in zip(*columns, strict=True):
        table.add_row(*map(Text, row))
    return table


def _cells(column: "pd.Series") -> list[str]:
    """Floats lose their decimals only where the whole column has none."""
    whole = all(value.is_integer() for value in column if isinstance(value, float))
    return [_cell(value, whole) for value in column]


def _cell(value: Any, whole: bool = True) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return (
            f"{value:,.0f}" if whole and value.is_integer() and abs(value) < 1e15 else number(value)
        )
    return shorten(str(value), _LONGEST_CELL)


def spreadsheet_safe(frame: "pd.DataFrame") -> "pd.DataFrame":
    """A copy where text that a spreadsheet would run as a formula starts with an apostrophe."""
    texts = {name: frame[name].map(_as_text) for name in frame if frame[name].dtype.kind == "O"}
    safe = frame.copy()
    for name, column in texts.items():
        safe[name] = column
    return safe.rename(columns=_as_text)


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
