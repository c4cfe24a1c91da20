"""How objects show themselves in a notebook. `report/notebook.py` says what each one shows."""

from html import escape
from typing import Any

# These classes keep MathJax from reading what lies between two prices as a formula.
FRAME = '<div class="tex2jax_ignore mathjax_ignore">{}</div>'


class Displayed:
    """It prints as text, and a notebook shows it as tables. Its `repr` stays exact, since a
    sweep's fingerprint reads that."""

    def __str__(self) -> str:
        from perfmodel.report.notebook import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from perfmodel.report.notebook import as_html

        return as_html(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self)}


class Lines(str):
    """Text that a notebook shows with its line breaks, and without quotes."""

    def _repr_html_(self) -> str:
        return FRAME.format(f"<pre>{escape(self)}</pre>")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython's own printer of a `str` comes before a bundle, and only this before that."""
        printer.text(str(self))
