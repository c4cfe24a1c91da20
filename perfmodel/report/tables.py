"""Tables that fit a terminal, and DataFrames for a spreadsheet.

In a table that is too wide, headings and long texts wrap. Columns that still have no room continue
below, beside the first columns again, so nothing is cut off.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len, chop_cells
from rich.console import Console, ConsoleOptions
from rich.measure import Measurement
from rich.text import Text

from perfmodel.report.formatting import number, shorten

if TYPE_CHECKING:
    import pandas as pd

_LONGEST_CELL = 160
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_GAP = 2
_NARROWEST_TEXT = 24  # columns; a longer cell may wrap down to this
_NARROWEST_HEADING = 8
_TEXT_BREAKS = re.compile(r"(?<= )(?=\S)")
_HEADING_BREAKS = re.compile(r"(?<=[ _./=,])(?=\S)")


@dataclass(frozen=True)
class Column:
    heading: str
    cells: Sequence[str]
    right: bool = False

    @property
    def cell_width(self) -> int:
        return max(map(cell_len, self.cells), default=0)

    @property
    def width(self) -> int:
        return max(self.cell_width, cell_len(self.heading))

    @property
    def least_width(self) -> int:
        word = max(cell_len(x.rstrip()) for x in _HEADING_BREAKS.split(self.heading))
        word = max(word, min(cell_len(self.heading), _NARROWEST_HEADING))
        return min(max(self.cell_width, word), _NARROWEST_TEXT)


@dataclass(frozen=True)
class FittedTable:
    """A table that rich prints within the width that it is given."""

    columns: Sequence[Column]
    keys: int = 1  # the first columns, which tell the rows apart; with none, rows get numbers
    break_at: str | None = None  # a heading that starts a part, if the table has to be split
    ruled: bool = False

    @property
    def width(self) -> int:
        """That at which nothing wraps."""
        return _span([x.width for x in self.columns])

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        width = min(self.width, options.max_width)
        return Measurement(width, width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        for index, panel in enumerate(self._panels(options.max_width)):
            widths = _widths(panel, options.max_width)
            headings = [
                _wrapped(x.heading, n, _HEADING_BREAKS) for x, n in zip(panel, widths, strict=True)
            ]
            depth = max(map(len, headings))
            lines = _lines(panel, widths, [[""] * (depth - len(x)) + x for x in headings])
            yield from [Text()] * bool(index)
            yield from (Text(line, style="bold" if self.ruled else "cyan") for line in lines)
            yield from [Text("\u2500-"[options.ascii_only] * _span(widths))] * self.ruled
            for row in zip(*(x.cells for x in panel), strict=True):
                yield from map(Text, _lines(panel, widths, list(map(_wrapped, row, widths))))

    def _panels(self, room: int) -> list[list[Column]]:
        def fit(columns: Sequence[Column]) -> bool:
            return _span([x.least_width for x in columns]) <= room

        if fit(self.columns):
            return [list(self.columns)] if self.columns else []
        keys, rest = self.columns[: self.keys], self.columns[self.keys :]
        if not keys or _span([x.least_width for x in keys]) > room // 2:
            numbers = [str(number) for number, _ in enumerate(self.columns[0].cells, 1)]
            keys, rest = [Column("#", numbers, right=True)], self.columns
        panels = [[*keys]]
        for column in rest:
            is_full = column.heading == self.break_at or not fit([*panels[-1], column])
            if is_full and len(panels[-1]) > len(keys):
                panels.append([*keys])
            panels[-1].append(column)
        return [panels[0], *(_without_blanks(panel, len(keys)) for panel in panels[1:])]


def _without_blanks(columns: list[Column], keys: int) -> list[Column]:
    """Leave out the rows that have only their keys."""
    said = [any(row) for row in zip(*(x.cells for x in columns[keys:]), strict=True)]
    return [replace(x, cells=list(compress(x.cells, said))) for x in columns]


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _widths(columns: Sequence[Column], room: int) -> list[int]:
    """Spare room goes to cells that wrap, a column at a time in turn; and then to headings."""
    widths = [x.least_width for x in columns]
    for wanted in ([x.cell_width for x in columns], [x.width for x in columns]):
        while short := [index for index, width in enumerate(widths) if width < wanted[index]]:
            if (spare := room - _span(widths)) <= 0:
                return widths
            for index in short[:spare]:
                widths[index] += 1
    return widths


def _wrapped(text: str, width: int, breaks: re.Pattern[str] = _TEXT_BREAKS) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    lines = [""]
    for word in breaks.split(text):
        if lines[-1] and cell_len((lines[-1] + word).rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return [part for line in lines for part in chop_cells(line.rstrip(), width)] or [""]


def _lines(columns: Sequence[Column], widths: list[int], cells: list[list[str]]) -> Iterator[str]:
    for depth in range(max(map(len, cells))):
        parts = []
        for column, width, cell in zip(columns, widths, cells, strict=True):
            text = cell[depth] if depth < len(cell) else ""
            pad = " " * (width - cell_len(text))
            parts.append(pad + text if column.right else text + pad)
        yield (" " * _GAP).join(parts).rstrip()


def frame_columns(frame: "pd.DataFrame") -> list[Column]:
    """Every column, without the index. Numbers stand right, and text left."""
    columns = []
    for name, column in frame.items():
        cells = _cells(column.astype(object).where(column.notna(), ""))
        written = any(cells) and all(re.fullmatch(r"([$+-]?[\d,.]+( ?[%kMB])?)?", x) for x in cells)
        columns.append(Column(_cell(name), cells, column.dtype.kind in "iuf" or written))
    return columns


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
