"""What each kind of object shows in a notebook, and when it is printed."""

from functools import singledispatch
from io import StringIO

from rich.console import Console

from perfmodel.explore.serve.batches import BatchPlan
from perfmodel.explore.serve.plan import ServingPlan
from perfmodel.launch.importing import ImportedJob
from perfmodel.models.structure import Model
from perfmodel.report import configs, html, scores, text
from perfmodel.report.deployments import batch_table, hourly_summary, short_table
from perfmodel.report.page import Page
from perfmodel.report.tables import frame_columns
from perfmodel.results.result import Result
from perfmodel.systems.cluster import System
from perfmodel.tasks.config import TaskKeys
from perfmodel.validation.calibration import Fit
from perfmodel.validation.scoring import Validation

_WIDTH = 80


@singledispatch
def page(shown: object) -> Page:
    raise TypeError(f"{type(shown).__name__} has no page")


page.register(Model, configs.model_page)
page.register(System, configs.system_page)
page.register(TaskKeys, configs.task_page)
page.register(Result, text.result_page)
page.register(Validation, scores.validation_page)
page.register(Fit, scores.fit_page)


@page.register
def _plan_page(plan: ServingPlan | BatchPlan) -> Page:
    table = plan.best if len(plan.best) else plan.nearest_miss
    said = f"{plan.limit[0].upper()}{plan.limit[1:]}." if plan.limit else ""
    if isinstance(plan, BatchPlan):
        table = batch_table(table)
    elif len(table):
        table = short_table(table, sized=bool(plan.request_rate))
        said = said if plan.hourly is None else hourly_summary(plan.hourly)
    title = "Deployments, the best first" if len(plan.best) else "No deployment"
    return Page(title, {}, [frame_columns(table)] * bool(len(table)), said, plan.warnings)


@page.register
def _job_page(job: ImportedJob) -> Page:
    kinds = {"model": job.model, "system": job.system, "task": job.task, "measured": job.measured}
    facts = {
        kind.capitalize(): ", ".join(map(" ".join, configs.key_lines(keys).items()))
        for kind, keys in kinds.items()
    }
    facts |= {"Missing": ", ".join(job.missing), "Ignored": "; ".join(job.ignored)}
    return Page("An imported job", facts, warnings=job.notes)


def as_html(shown: object) -> str:
    return html.page_html(page(shown))


def as_text(shown: object) -> str:
    printed = StringIO()
    console = Console(file=printed, width=_WIDTH, color_system=None, force_jupyter=False)
    console.print(text.page_text(page(shown)))
    return "\n".join(line.rstrip() for line in printed.getvalue().splitlines())
