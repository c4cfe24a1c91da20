"""Runs as JSON Lines: each line has a model, a system, a task, and what was measured."""

import json
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from perfmodel.arrays import scalar
from perfmodel.config import Config, parse
from perfmodel.errors import ConfigError
from perfmodel.files import read_text
from perfmodel.tasks.case import Case, load_case
from perfmodel.tasks.rl.config import RLTask
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.training.metrics import Training
from perfmodel.validation.columns import RunMeasurements
from perfmodel.validation.rl_steps import measured_phases, with_phases
from perfmodel.validation.runs import (
    CAPACITY,
    KINDS,
    RL,
    WATTS,
    Runs,
    TableKind,
    assembled,
    in_folder,
)
from perfmodel.validation.tables import LABELS

SUFFIXES = (".jsonl", ".ndjson")
_KINDS = {kind.name: kind for kind in KINDS}


class _Line(Config):
    model_config = ConfigDict(extra="allow")

    model: Any = None
    system: Any = None
    task: Any = None
    measured: dict[str, Any] = Field(default_factory=dict)
    scored: bool = True


def read_lines(path: Path, models: Path | None) -> list[Runs]:
    """A table for each kind of job that the file has."""
    lines = [_parsed(text, f"{path}: line {n}") | {"line": n} for n, text in _numbered(path)]
    if not lines:
        raise ConfigError(f"{path}: has no runs")
    cases = [_case(line, path.parent, models) for line in lines]
    kinds = list(map(_kind, lines, cases))
    usual = next(filter(None, kinds), _KINDS["training"])
    found = []
    for kind in dict.fromkeys(each or usual for each in kinds):
        own = [at for at, each in enumerate(kinds) if (each or usual) is kind]
        found.append(
            _runs([lines[at] for at in own], [cases[at] for at in own], kind, path, models)
        )
    return found


def _numbered(path: Path) -> list[tuple[int, str]]:
    return [(n, text) for n, text in enumerate(read_text(path).split("\n"), 1) if text.strip()]


def _parsed(text: str, origin: str) -> dict[str, Any]:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{origin}: not valid JSON: {error}; write one run on each line"
        ) from None
    if not isinstance(line, dict):
        raise ConfigError(f"{origin}: must be an object with model, system, task and measured")
    return dict(parse(_Line, {k: v for k, v in line.items() if v is not None}, origin))


def _case(line: dict[str, Any], folder: Path, models: Path | None) -> Case | ConfigError:
    """A config is written out, or names a preset or a file beside the runs."""
    sources = []
    for key in ("model", "system", "task"):
        if (source := line[key]) is None:
            return ConfigError(f"'{key}' is required")
        if isinstance(source, str):
            source = (
                in_folder(source, models if key == "model" else None)
                or in_folder(source, folder)
                or source
            )
        sources.append(source)
    try:
        return load_case(sources[0], sources[1], sources[2], "calibrated")
    except ConfigError as error:
        return error


def _kind(line: dict[str, Any], case: Case | ConfigError) -> TableKind | None:
    """Return None for a line whose job cannot be loaded, unless its measurements tell."""
    named = {str(line.get("metric")), *line["measured"]}
    if named.isdisjoint(_KINDS["serving"].measured) and not named.isdisjoint(CAPACITY.measured):
        return CAPACITY
    if isinstance(case, ConfigError):
        return RL if "phase_s" in named else None
    if isinstance(case.task, RLTask):
        return RL
    if isinstance(case.task, ServingTask):
        return _KINDS["serving"]
    if case.model.has_tables:
        return _KINDS["dlrm"]
    return _KINDS["training" if case.model.is_llm and case.task.trains else "vit"]


def _runs(
    lines: list[dict[str, Any]],
    cases: list[Case | ConfigError],
    kind: TableKind,
    path: Path,
    models: Path | None,
) -> Runs:
    described = {*LABELS, "engine_version", "line", "scored", *kind.run.model_fields} - {"system"}
    taken = {*kind.measured, *(() if kind.name in ("serving", "capacity") else ("samples_per_s",))}
    rows = []
    phases = [
        measured_phases(line["measured"], f"{path}: line {line['line']}: measured")
        if kind is RL
        else {}
        for line in lines
    ]
    if kind is RL:
        kind, taken = kind._replace(measured=with_phases(phases)), {"step_time_s"}
    taken |= set() if kind is CAPACITY or kind.name == "rl" else {WATTS}
    for line, case, phase_s in zip(lines, cases, phases, strict=True):
        values = {key: x for key, x in line["measured"].items() if key in taken and x is not None}
        measured = dict(parse(RunMeasurements, values, f"{path}: line {line['line']}: measured"))
        row = {"id": line["line"], "family": line.get("source")} | measured | phase_s
        row |= {key: x for key, x in (line["measured"] | line).items() if key in described}
        if isinstance(case, Case) and isinstance(job := case.evaluation, Training):
            if row["samples_per_s"] and not row["step_time_s"]:
                row["step_time_s"] = scalar(job.job.global_batch) / row["samples_per_s"]
        elif isinstance(case, Case):
            row["output_len"] = getattr(case.task, "output_len", None)
        rows.append(
            {key: row.get(key) for key in (*described, *kind.measured, WATTS, "output_len")}
        )
    unread = {key for line in lines for key in line} - described - set(_Line.model_fields)
    unscored = {key for line in lines for key in line["measured"]} - taken - described
    unscored -= {"phase_s"} if kind.name == "rl" else set()
    warnings = [f"not read: {', '.join(sorted(unread))}"] * bool(unread)
    warnings += [f"measured, but not scored: {', '.join(sorted(unscored))}"] * bool(unscored)

    def case_of(index: int) -> Case:
        if isinstance(case := cases[index], ConfigError):
            raise case
        return case

    uses_folder = any(isinstance(x["model"], str) and in_folder(x["model"], models) for x in lines)
    return assembled(rows, kind, case_of, warnings, uses_folder)
