"""Fill the template. The page's own policy lets nothing load, and only our scripts run."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from perfmodel.redaction import publishable
from perfmodel.report import style
from perfmodel.report.formatting import printable
from perfmodel.report.web.parts import Page

_HERE = Path(__file__).parent


def rendered(page: Page) -> str:
    scripts = []
    if page.rows:
        from plotly.offline import get_plotlyjs

        scripts = [get_plotlyjs().replace("\r\n", "\n"), _own("explorer.js")]
    templates = Environment(
        loader=FileSystemLoader(_HERE),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_published,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates.get_template("page.html.jinja").render(
        page=page,
        configs=escape(json.dumps(page.provenance, indent=1)),
        palette=style.SERIES,
        styles=Markup(_own("page.css")),
        scripts=list(map(Markup, scripts)),
        allowed=Markup(" ".join(map(_hash, scripts)) or "'none'"),
    )


def _own(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def _as_published(value: Any) -> Any:
    """Every text that the template writes comes through here."""
    return printable(publishable(value)) if type(value) is str else value


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
