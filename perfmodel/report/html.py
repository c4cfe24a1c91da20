"""A result as tables in a notebook."""

from collections.abc import Iterable
from html import escape

from perfmodel.report import contents, summary
from perfmodel.report.formatting import printable
from perfmodel.results.result import Result

# These classes keep MathJax from reading what lies between two prices as a formula.
_FRAME = '<div class="tex2jax_ignore mathjax_ignore">{}</div>'
_SIDE_BY_SIDE = '<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:start">{}</div>'


def html_report(result: Result) -> str:
    facts = (
        f"<tr>{_cells('th', [label], 'left')}{_cells('td', [line], 'left')}</tr>"
        for label, line in contents.facts(result).items()
    )
    grids = contents.grids(result)
    parts = [
        f"<p><b>{_text(summary.title(result))}</b></p>",
        f"<table>{''.join(facts)}</table>",
        f"<p>{_text(result.bottleneck)}</p>",
        _SIDE_BY_SIDE.format("".join(_table(grid) for grid in grids if grid.rows)),
        *(f"<p><b>Warning:</b> {_text(warning)}</p>" for warning in result.warnings),
    ]
    return _FRAME.format("".join(parts))


def _table(grid: summary.Grid) -> str:
    rows = "".join(f"<tr>{_cells('td', row)}</tr>" for row in grid.rows)
    return f"<table><thead><tr>{_cells('th', grid.header)}</tr></thead>{rows}</table>"


def _cells(tag: str, texts: Iterable[str], align: str = "right") -> str:
    return "".join(f'<{tag} style="text-align:{align}">{_text(text)}</{tag}>' for text in texts)


def _text(text: str) -> str:
    return escape(printable(text))
