"""The page of one prediction, and of several side by side."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from perfmodel.errors import ConfigError
from perfmodel.launch import TARGETS, launch_flags
from perfmodel.redaction import publishable
from perfmodel.report import contents, summary
from perfmodel.report.compare import against_first, comparison
from perfmodel.report.formatting import odds, shorten
from perfmodel.report.latency import has_rate, plot_latency
from perfmodel.report.plots.breakdown import plot_breakdown
from perfmodel.report.plots.memory import plot_memory
from perfmodel.report.plots.ratio import plot_ratio
from perfmodel.report.stamps import provenance_of
from perfmodel.report.table_plan import plot_tables
from perfmodel.report.timeline import plot_step
from perfmodel.report.traffic import plot_traffic
from perfmodel.report.web.parts import Block, Page, Picture, Tile, picture, tiles
from perfmodel.results.result import Result, ServingResult

RANGES = "These are predictions. Each range is meant to hold 80% of such runs."
_NO_RANGES = "These are predictions, by the {} cost model, which has no ranges."


def result_page(result: Result, framework: str | None) -> Page:
    facts = contents.facts(result)
    return Page(
        kind="Prediction",
        title=summary.title(result),
        provenance=provenance_of(result),
        answer=[f"{facts['Job']}: {facts['Task']}.", layout_line(result), result.bottleneck],
        tiles=tiles(cells_of(result)),
        assumptions=[doubt(result), *assumed(result)],
        warnings=result.warnings,
        pictures=list(pictures(result)),
        launch=[launch(result, framework)],
        facts=facts,
        details=[grid for grid in contents.grids(result) if grid.rows],
    )


def cells_of(result: Result) -> dict[str, Any]:
    return {x.name: getattr(result, x.name) for x in fields(result) if x.name != "warnings"}


def layout_line(result: Result) -> str:
    return f"Layout: {contents.facts(result)['Layout']}."


def doubt(result: Result) -> str:
    return RANGES if result.step_time_range_s else _NO_RANGES.format(result.cost_model)


def assumed(result: Result) -> Iterator[str]:
    """Yield what the prediction rests on, and the task does not state."""
    facts = contents.facts(result)
    yield from (f"{name}: {facts[name]}." for name in ("Load", "Samples") if name in facts)
    if result.framework != result.cost_model:
        yield f"What the task leaves out has the default of {result.framework}."
    for key, value, other, change in result.assumptions:
        choices = f"{key} is taken to be {value}; {other}".lower()
        yield f"{choices} would change the time by {change:+.0%}."


def pictures(result: Result) -> Iterator[Picture]:
    yield picture("Where a step's time goes", plot_breakdown(result))
    yield picture("The fullest GPU's memory", plot_memory(result))
    if result.domains:
        yield picture("Traffic, by kind of parallelism", plot_traffic(result))
    if has_rate(result):
        yield picture("Latency as the load grows", plot_latency(result))
    if result.details.model.has_tables and result.cost_model != "madmax":
        yield picture("Each rank's tables", plot_tables(result))
    yield picture("One step", plot_step(result))


def launch(result: Result, framework: str | None, title: str = "") -> Block:
    """Return a result's flags, or why there are none. A `framework` that was asked for must do."""
    if not framework and result.framework == result.cost_model:
        return Block(title, [f"There are none: {result.cost_model} predicts no real framework."])
    faults = []
    for name in [framework] if framework else _frameworks(result):
        try:
            flags = launch_flags(result, name)
        except ConfigError as error:
            if framework:
                raise
            faults.append(str(error))
        else:
            return Block(title, [sentence(note) for note in (*faults, *flags.notes)], str(flags))
    return Block(title, [f"There are none: {'; '.join(faults) or 'it is a forward pass'}."])


def sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:]}."


def _frameworks(result: Result) -> list[str]:
    """Return the job's framework if it has flags, or else the usual ones for its kind."""
    if result.task == "rl":
        return ["verl"]
    if result.details.model.has_tables:
        return ["torchrec"]
    own = [result.framework] * (result.framework in (*TARGETS, "hf"))
    if result.task == "inference":
        return (own or ["vllm"]) * isinstance(result, ServingResult)
    return list(dict.fromkeys([*(own or ["megatron"]), "hf"]))


def comparison_page(results: Mapping[Any, Result], framework: str | None) -> Page:
    names = [shorten(publishable(str(name)), 80) for name in results]
    if len(set(names)) < len(names):
        names = [f"{place}. {name}" for place, name in enumerate(names, 1)]
    runs = dict(zip(names, results.values(), strict=True))
    ratios = dict(zip(names, against_first(list(runs.values())), strict=True))
    first = runs[names[0]]
    drawn = [picture("Where a step's time goes", plot_breakdown(runs))]
    if len(ranged := {x: runs[x] for x in names if ratios[x] or x == names[0]}) > 1:
        drawn.append(picture("Rates against the first", plot_ratio(ranged, "samples_per_s")))
    answer = "None of them fits in memory."
    if fitting := [name for name in names if runs[name].fits]:
        best = max(fitting, key=lambda name: runs[name].samples_per_s)
        answer = f"Of those that fit, {best} has the highest rate of samples."
        if against := ratios[best].get("samples_per_s"):
            answer += f" Its chance to beat {names[0]} is {odds(against.chance_better)}."
    titles = dict.fromkeys(summary.title(run) for run in runs.values())
    return Page(
        kind="Comparison",
        title=summary.title(first) if len(titles) == 1 else f"{len(runs)} runs side by side",
        provenance=provenance_of(runs),
        answer=[answer],
        tiles=[_rate(name, run, first, ratios[name]) for name, run in runs.items()],
        tables={"Side by side": comparison(runs)},
        assumptions=_by_run({name: [doubt(x), *assumed(x)] for name, x in runs.items()}),
        warnings=_by_run({name: run.warnings for name, run in runs.items()}),
        pictures=drawn,
        launch=[launch(run, framework, name) for name, run in runs.items()],
    )


def _rate(name: str, run: Result, first: Result, ratios: Mapping[str, Any]) -> Tile:
    ratio = ratios.get("samples_per_s")
    note = f"{ratio.low:.2f} to {ratio.high:.2f}x\n" if ratio else ""
    times = f"{run.samples_per_s / first.samples_per_s:.2f}x"
    return Tile(name, times, note + run.verdict, "" if run.fits else "bad")


def _by_run(lines: Mapping[str, list[str]]) -> list[str]:
    """Return each line once, after the runs that it is true of unless that is all of them."""
    runs = {x: [name for name in lines if x in lines[name]] for own in lines.values() for x in own}
    return [x if len(of) == len(lines) else f"{', '.join(of)}: {x}" for x, of in runs.items()]
