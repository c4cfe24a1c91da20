"""One HTML file that holds an answer, its figures and its rows, and needs no network."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perfmodel.errors import ConfigError
from perfmodel.explore.serve.batches import BatchPlan
from perfmodel.explore.serve.plan import ServingPlan
from perfmodel.files import as_path, replacing
from perfmodel.report.web.parts import Page
from perfmodel.report.web.render import rendered
from perfmodel.report.web.results import comparison_page, result_page
from perfmodel.report.web.tables import plan_page, table_page
from perfmodel.results.result import Result

if TYPE_CHECKING:
    import pandas as pd


def write_page(
    subject: "Result | Mapping[str, Result] | pd.DataFrame | ServingPlan | BatchPlan",
    path: str | os.PathLike[str],
    *,
    framework: str | None = None,
) -> None:
    """Write the page of a result, of results by name, of a search's or a sweep's table, or of a
    serving plan. Its launch flags are for `framework`, and by default for the job's own."""
    target = as_path(path, "a page is written to a path")
    if target.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"{path}: a page's name must end in .html")
    text = rendered(subject if isinstance(subject, Page) else _page(subject, framework))
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def _page(subject: Any, framework: str | None) -> Page:
    import pandas as pd

    if isinstance(subject, Result):
        return result_page(subject, framework)
    if isinstance(subject, ServingPlan | BatchPlan):
        return plan_page(subject, framework)
    if isinstance(subject, pd.DataFrame):
        return table_page(subject, framework)
    runs = subject.values() if isinstance(subject, Mapping) else ()
    if runs and all(isinstance(run, Result) for run in runs):
        return comparison_page(subject, framework)
    raise ConfigError(
        "write_page takes a result, a dict of results, a table, or a plan from serve; "
        f"not {type(subject).__name__}"
    )
