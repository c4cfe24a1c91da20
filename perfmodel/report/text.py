"""A result, or any other page, on one screen of a terminal."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from perfmodel.report import contents, summary
from perfmodel.report.formatting import printable
from perfmodel.report.page import Page
from perfmodel.report.tables import Column, FittedTable
from perfmodel.results.result import Result

_APART = 5  # columns between two tables
_VERDICT_STYLES = {
    **{"fits with offload": "yellow", "fits": "green", "marginal": "yellow"},
    **{"does not fit": "red", "cannot run": "red"},
}


def text_report(result: Result) -> RenderableType:
    return page_text(result_page(result))


def result_page(result: Result) -> Page:
    tables = [grid_table(grid).columns for grid in contents.grids(result) if grid.rows]
    facts = contents.facts(result)
    return Page(summary.title(result), facts, tables, result.bottleneck, result.warnings)


def page_text(page: Page) -> RenderableType:
    facts = {printable(label): line for label, line in page.facts.items() if line}
    tables = [FittedTable(columns) for columns in page.tables]
    return Group(
        Text(printable(page.title), style="bold"),
        *([Facts(facts)] if facts else []),
        *([Text(printable(page.summary))] if page.summary else []),
        _SideBySide(tables),
        *(Text(f"warning: {printable(line)}", style="yellow") for line in page.warnings),
    )


@dataclass(frozen=True)
class _SideBySide:
    """Tables, with as many in a row as there is room for."""

    tables: list[FittedTable]

    def __rich_console__(
        self, console: Console, options: ConsoleOptions
    ) -> Iterator[RenderableType]:
        rows: list[list[FittedTable]] = []
        for table in self.tables:
            if (
                not rows
                or sum(x.width + _APART for x in rows[-1]) + table.width > options.max_width
            ):
                rows.append([])
            rows[-1].append(table)
        for row in rows:
            grid = Table.grid(padding=(0, _APART))
            grid.add_row(*row)
            yield from (Text(), grid)


@dataclass(frozen=True)
class Facts:
    """Lines of text, each beside its label."""

    lines: dict[str, str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        room = options.max_width - max(map(cell_len, self.lines), default=0) - 2
        table = Table.grid(padding=(0, 2))
        table.add_column(style="cyan", no_wrap=True)
        table.add_column(overflow="fold")
        for label, line in self.lines.items():
            table.add_row(Text(label), verdict_text(_wrapped(line, room)))
        yield table


@dataclass(frozen=True)
class Indented:
    """A line under a heading. What it has no room for hangs below it."""

    line: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        room = options.max_width - 2
        for index, line in enumerate(_wrapped(self.line, room, hang=2).splitlines()):
            for part in Text(printable(line)).wrap(console, room - 2 * bool(index)):
                yield Text("    " if index else "  ") + part


def verdict_text(line: str) -> Text:
    """A line, with the verdict that opens it in colour."""
    text = Text(printable(line))
    if found := re.match(rf"({'|'.join(_VERDICT_STYLES)})\b", line):
        text.stylize(_VERDICT_STYLES[found[1]], 0, found.end())
    return text


def _wrapped(line: str, width: int, hang: int = 0) -> str:
    """Break between the items of a list, so that no number parts from its unit."""
    lines = [""]
    items = re.split(r"(?<=[,;]) ", line)
    for item in (x for each in items for x in (each.split(" ") if len(each) > width else [each])):
        if lines[-1] and len(lines[-1]) + len(item) >= width - hang * (len(lines) > 1):
            lines.append("")
        lines[-1] = f"{lines[-1]} {item}".lstrip()
    return "\n".join(lines)


def grid_table(grid: summary.Grid) -> FittedTable:
    """Names stand left, and numbers right."""
    columns = []
    for index, name in enumerate(grid.header):
        cells = [printable(row[index]) for row in grid.rows]
        numbers = bool(index) and any(cell.lstrip("$+-")[:1].isdigit() for cell in cells)
        columns.append(Column(printable(name), cells, numbers))
    return FittedTable(columns)
