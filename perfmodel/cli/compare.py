"""`perfmodel compare`: runs side by side."""

import re
from typing import Annotated

from typer import Argument

from perfmodel.cli import options
from perfmodel.cli.output import note, print_json, show, write_figure, write_html
from perfmodel.errors import ConfigError

MAX_RUNS = 12
_NEXT_CHANGE = re.compile(r"[\s,]+(?=[a-z_][\w.]*=)")

RunsArgument = Annotated[
    list[str],
    Argument(
        metavar="RUN...",
        help="What a run changes: 'tp=8 pp=2', or a whole config, as in system=b200-64. "
        "'base' changes nothing.",
    ),
]


def compare(
    runs: RunsArgument,
    model: options.ModelOption = options.DEFAULT_MODEL,
    system: options.SystemOption = options.DEFAULT_SYSTEM,
    task: options.TaskOption = options.DEFAULT_TASK,
    settings: options.SetOption = None,
    cost_model: options.CostModelOption = None,
    calibration: options.CalibrationOption = None,
    as_json: options.JsonOption = False,
    html: options.HtmlOption = None,
    figures_dir: options.FiguresDirOption = options.DEFAULT_FIGURES_DIR,
    no_figures: options.NoFiguresOption = False,
    figure_format: options.FormatOption = "png",
) -> None:
    """Set variants of a job side by side. One alone is set beside the base."""
    from perfmodel.cli.configs import load_configs, parse_settings
    from perfmodel.report.compare import against_first, comparison
    from perfmodel.report.plots.breakdown import plot_breakdown
    from perfmodel.report.plots.ratio import plot_ratio
    from perfmodel.report.text import grid_table
    from perfmodel.tasks.simulate import simulate

    if len(runs) > MAX_RUNS:
        raise ConfigError(f"{len(runs)} runs are past the limit of {MAX_RUNS}; use perfmodel sweep")
    parse_settings(settings)  # a run may replace these, but they may not replace each other
    options.check_figures(no_figures, figures_dir, figure_format)
    results = {}
    for run in ["base", *runs] if len(runs) == 1 else runs:
        sources, changes = _split(run, {"model": model, "system": system, "task": task})
        try:
            configs = load_configs(**sources, settings=[*(settings or ()), *changes], quiet=True)
            results[run] = simulate(*configs, cost_model=cost_model, calibration=calibration)
        except ConfigError as error:
            raise ConfigError(f"run '{run}': {error}") from None
    labels = [re.sub(r"\b(model|system|task)[.=]", "", run) for run in results]
    short = dict(zip(labels, results.values(), strict=True))
    named = short if len(short) == len(results) else results
    ratios = against_first(list(results.values()))
    write_html(named, html)
    if as_json:
        doubts = [{by: x._asdict() for by, x in each.items()} for each in ratios]
        rows = zip(results.items(), doubts, strict=True)
        print_json([{"run": run, **x.to_dict(), "against_first": each} for (run, x), each in rows])
    else:
        show(grid_table(comparison(named)))
        for label, result in named.items():
            for warning in result.warnings:
                note(f"warning: {label}: {warning}")
    if not no_figures:
        write_figure(plot_breakdown(named), figures_dir / f"compare.{figure_format}")
        if drawn := [label for label, each in zip(named, ratios, strict=True) if each]:
            shown = {label: named[label] for label in (next(iter(named)), *drawn)}
            write_figure(plot_ratio(shown, "samples_per_s"), figures_dir / f"ratio.{figure_format}")


def _split(run: str, base: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """A run's three configs, and its changes to their keys."""
    sources, changes = dict(base), []
    for change in [] if run == "base" else _NEXT_CHANGE.split(run.strip()):
        kind, equals, source = change.partition("=")
        if equals and kind in sources:
            sources[kind] = source
        else:
            changes.append(change)
    return sources, changes
