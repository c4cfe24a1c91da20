"""`perfmodel run`: one simulation."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from perfmodel import report
from perfmodel.cli import options
from perfmodel.cli.output import (
    note,
    print_json,
    print_launch,
    remove_figure,
    show,
    terminal_width,
    warn,
    write_figure,
    write_html,
    writing,
)
from perfmodel.errors import ConfigError
from perfmodel.report.formatting import number

if TYPE_CHECKING:
    from perfmodel.launch.flags import LaunchFlags
    from perfmodel.results.result import Result

TraceOption = Annotated[
    Path | None, Option("--trace", metavar="FILE", help="Write a Chrome trace, for Perfetto.")
]
ChakraOption = Annotated[
    Path | None, Option("--chakra", metavar="DIR", help="Write Chakra traces, for ASTRA-sim.")
]
EmitOption = Annotated[
    str | None,
    Option(
        "--emit",
        metavar="FRAMEWORK",
        help="Print launch flags for megatron, torchtitan, deepspeed, torchrec, vllm, sglang, "
        "lmdeploy, verl.",
    ),
]


def run(
    model: options.ModelOption = options.DEFAULT_MODEL,
    system: options.SystemOption = options.DEFAULT_SYSTEM,
    task: options.TaskOption = options.DEFAULT_TASK,
    files: options.FromOption = None,
    settings: options.SetOption = None,
    cost_model: options.CostModelOption = None,
    calibration: options.CalibrationOption = None,
    as_json: options.JsonOption = False,
    html: options.HtmlOption = None,
    explain: Annotated[
        bool, Option("--explain", help="Follow the step back to the datasheet and the constants.")
    ] = False,
    trace: TraceOption = None,
    chakra: ChakraOption = None,
    emit: EmitOption = None,
    figures_dir: options.FiguresDirOption = options.DEFAULT_FIGURES_DIR,
    no_figures: options.NoFiguresOption = False,
    figure_format: options.FormatOption = "png",
) -> None:
    """Predict one job: its time, memory and cost.

    With a model and GPUs but no task, as in -m llama3-70b -s 4xh100, tell whether they can serve
    it and fine-tune it.
    """
    from perfmodel.cli.configs import load_job
    from perfmodel.report.explain import explain as explained
    from perfmodel.report.text import text_report
    from perfmodel.tasks.simulate import simulate

    options.check_figures(no_figures, figures_dir, figure_format)
    if task == options.DEFAULT_TASK and not files:
        of_a_job = {"explain": explain, "trace": trace, "chakra": chakra, "emit": emit}
        of_a_job |= {"cost-model": cost_model not in (None, "calibrated")}
        drawing = figures_dir != options.DEFAULT_FIGURES_DIR or figure_format != "png"
        if _answered((model, system), settings or [], of_a_job, calibration, as_json, html):
            warn(["no figure is drawn without a task"] * (drawing and not no_figures))
            return
    configs, measured = load_job(model, system, task, files, settings)
    result = simulate(*configs, cost_model=cost_model, calibration=calibration)
    launch = None if emit is None else report.launch_flags(result, emit)
    if chakra is not None:
        with writing(chakra):
            report.write_chakra(result, chakra)
    if trace is not None:
        with writing(trace):
            report.write_trace(result, trace)
    write_html(result, html, emit)
    if as_json:
        more: dict[str, object] = {"explanation": result.explain()} if explain else {}
        more |= {"measured": measured} if measured else {}
        print_json(result.to_dict() | more | (_emitted(launch) if launch else {}))
    elif launch:
        print_launch(launch)
    else:
        show(text_report(result))
        for name, value in measured.items():
            if predicted := getattr(result, name, None):
                show(f"{name}: {number(value)} measured, predicted {predicted / value - 1:+.0%}")
    if explain and not as_json:
        lines = explained(result, terminal_width())
        print(f"\n{lines}", file=sys.stderr if launch else sys.stdout)
    for line in (*launch.notes, *result.warnings) if launch else ():
        note(f"note: {line}")
    if not no_figures:
        _draw(result, figures_dir, figure_format)


def _answered(
    names: tuple[str, str],
    settings: list[str],
    of_a_job: dict[str, Any],
    calibration: Path | None,
    as_json: bool,
    html: Path | None,
) -> bool:
    """Give the overview, if that is what the options ask for."""
    from perfmodel.cli.overview import asks_overview, show_overview

    if (configs := asks_overview(*names, settings)) is None:
        return False
    for flag in (flag for flag, given in of_a_job.items() if given):
        raise ConfigError(f"--{flag} is for one job; give its task with -t, or --batch")
    show_overview(configs, names, settings, calibration, as_json, html)
    return True


def _draw(result: "Result", folder: Path, ending: str) -> None:
    from perfmodel.report.latency import has_rate
    from perfmodel.report.timeline import plot_step

    plots: dict[str, Callable[[Result], Any]]
    plots = {"overall": report.plot_breakdown, "timeline": plot_step, "memory": report.plot_memory}
    if has_rate(result):
        plots["latency"] = report.plot_latency
    if result.details.model.has_tables and result.cost_model != "madmax":
        plots["tables"] = report.plot_tables
    for name, plot in plots.items():
        write_figure(plot(result), folder / f"{name}.{ending}")
    for name in {"latency", "tables"} - plots.keys():
        remove_figure(folder / f"{name}.{ending}")


def _emitted(launch: "LaunchFlags") -> dict[str, object]:
    return {"launch_flags": launch.args, "launch_env": launch.env} | (
        {"launch_file": launch.document} if launch.document else {}
    )
