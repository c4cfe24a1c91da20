"""The page of a model and some GPUs: what they can do, and the commands that go further."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from perfmodel.advice.overview import FITS, NO_FIT, REFUSED, Answer
from perfmodel.models.structure import Model
from perfmodel.report import overview as words
from perfmodel.report.web.parts import Block, Page, Tile, tiles
from perfmodel.report.web.results import RANGES, cells_of
from perfmodel.systems.cluster import System
from perfmodel.tasks.provenance import provenance

_TONES = {FITS: "good", NO_FIT: "bad", REFUSED: "bad"}


def overview_page(
    model: Model,
    system: System,
    answers: Sequence[Answer],
    commands: Mapping[str, Sequence[str]],
    **asked: Any,
) -> Page:
    assumed = words.assumed(answers, model).removeprefix("Assumed: ")
    tasks = {x.job: [run.details.given for run in x.runs] for x in answers}
    return Page(
        kind="Overview",
        title=words.heading(model, system),
        provenance=provenance(model=model, system=system, **asked, jobs=tasks),
        tiles=[
            Tile(words.NAMES[x.job], x.verdict, "", _TONES.get(x.verdict, "warn")) for x in answers
        ],
        jobs=[_job(answer, commands.get(answer.job, ())) for answer in answers],
        assumptions=list(filter(None, (RANGES, assumed))),
        warnings=words.warnings(answers, model),
    )


def _job(answer: Answer, command: Sequence[str]) -> Block:
    lines = list(words.details(answer))
    for run in answer.runs[-1:] if answer.job in ("serving", "inference") else answer.runs[:1]:
        rates = (x for x in tiles(cells_of(run)) if x.label.endswith("/s") and x.note)
        lines += [f"Range on all its GPUs: {x.note} {x.label.lower()}" for x in rates]
    return Block(f"{words.NAMES[answer.job]}: {words.verdict(answer)}", lines, shlex.join(command))
