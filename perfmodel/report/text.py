"""A result on one screen of a terminal."""

import re

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from perfmodel.report import contents, summary
from perfmodel.report.formatting import printable
from perfmodel.results.result import Result

_FACT_WIDTH = 71  # beside its label, on 80 columns
_VERDICT_STYLES = {"fits:": "green", "marginal:": "yellow", "does not fit:": "red"}


def text_report(result: Result) -> RenderableType:
    grids = contents.grids(result)
    time, domains, qos = (grid_table(grid) if grid.rows else None for grid in grids)
    return Group(
        Text(summary.title(result), style="bold"),
        facts_table(contents.facts(result)),
        Text(printable(result.bottleneck)),
        Text(),
        Columns([table for table in (time, domains) if table], padding=(0, 5)),
        *([qos] if qos else []),
        *(Text(f"warning: {printable(line)}", style="yellow") for line in result.warnings),
    )


def facts_table(facts: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for label, line in facts.items():
        text = Text(_wrapped(printable(line)))
        for verdict, style in _VERDICT_STYLES.items():
            if line.startswith(verdict):
                text.stylize(style, 0, len(verdict) - 1)
        table.add_row(Text(label), text)
    return table


def _wrapped(line: str) -> str:
    """Break between the items of a list, so that no number parts from its unit."""
    lines = [""]
    for item in re.split(r"(?<=[,;]) ", line):
        if lines[-1] and len(lines[-1]) + len(item) >= _FACT_WIDTH:
            lines.append("")
        lines[-1] = f"{lines[-1]} {item}".lstrip()
    return "\n".join(lines)


def grid_table(grid: summary.Grid) -> Table:
    """Names stand left, and numbers right."""
    table = Table(box=None, pad_edge=False, header_style="cyan")
    for index, name in enumerate(grid.header):
        numbers = index and any(row[index][:1].isdigit() for row in grid.rows)
        table.add_column(Text(name), justify="right" if numbers else "left", overflow="fold")
    for row in grid.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
