"""A page as tables in a notebook."""

from collections.abc import Sequence
from html import escape

from perfmodel.display import FRAME
from perfmodel.report.formatting import printable
from perfmodel.report.page import Page
from perfmodel.report.tables import Column
from perfmodel.report.text import result_page
from perfmodel.results.result import Result

_SIDE_BY_SIDE = '<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:start">{}</div>'


def html_report(result: Result) -> str:
    return page_html(result_page(result))


def page_html(page: Page) -> str:
    facts = "".join(
        f"<tr>{_cell('th', label.strip())}{_cell('td', line)}</tr>"
        for label, line in page.facts.items()
        if line
    )
    parts = [
        f"<p><b>{_text(page.title)}</b></p>",
        facts and f"<table>{facts}</table>",
        *(f"<p>{_text(line)}</p>" for line in page.summary.splitlines()),
        _SIDE_BY_SIDE.format("".join(map(_table, page.tables))),
        *(f"<p><b>Warning:</b> {_text(warning)}</p>" for warning in page.warnings),
    ]
    return FRAME.format("".join(parts))


def _table(columns: Sequence[Column]) -> str:
    header = "".join(_cell("th", x.heading, x.right) for x in columns)
    cells = ([_cell("td", text, x.right) for text in x.cells] for x in columns)
    rows = "".join(f"<tr>{''.join(row)}</tr>" for row in zip(*cells, strict=True))
    return f"<table><thead><tr>{header}</tr></thead>{rows}</table>"


def _cell(tag: str, text: str, right: bool = False) -> str:
    return f'<{tag} style="text-align:{"right" if right else "left"}">{_text(text)}</{tag}>'


def _text(text: str) -> str:
    return escape(printable(text))
