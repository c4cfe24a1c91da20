"""`perfmodel serve`: plan a deployment."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from perfmodel.cli import options
from perfmodel.cli.output import print_frame, print_json, show, warn, write_figure, write_table
from perfmodel.cli.progress import search_progress
from perfmodel.errors import ConfigError

if TYPE_CHECKING:
    from perfmodel.explore.search.batches import BatchPlan
    from perfmodel.explore.search.serving import ServingPlan


def _milliseconds(name: str, what: str) -> Any:
    return Option(f"--{name}-ms", f"--{name}", metavar="MS", help=f"The longest {what}.")


def _tokens(help: str) -> Any:
    return Option(metavar="N", parser=options.count, help=help)


def serve(
    model: options.ModelOption,
    systems: options.SystemsOption,
    input_len: Annotated[int | None, _tokens("Tokens in a prompt, on average.")] = None,
    output_len: Annotated[int | None, _tokens("Tokens generated for a request.")] = None,
    request_rate: Annotated[
        float | None, Option(metavar="N", help="Requests a second: find the GPUs that they need.")
    ] = None,
    length_spread: Annotated[
        float | None, Option(metavar="X", help="Standard deviation over mean, of the lengths.")
    ] = None,
    requests: Annotated[
        Path | None, Option(metavar="FILE", help="A recorded trace, as CSV or JSON Lines.")
    ] = None,
    ttft_ms: Annotated[float | None, _milliseconds("ttft", "mean time to the first token")] = None,
    tpot_ms: Annotated[float | None, _milliseconds("tpot", "mean time per output token")] = None,
    ttft_p99_ms: Annotated[float | None, _milliseconds("ttft-p99", "p99 of TTFT")] = None,
    tpot_p99_ms: Annotated[float | None, _milliseconds("tpot-p99", "p99 of TPOT")] = None,
    latency_ms: Annotated[
        float | None, _milliseconds("latency", "time for a batch of a recommender")
    ] = None,
    by: Annotated[
        str | None,
        Option(metavar="gpus|cost", help="Default: cost, among several systems with prices."),
    ] = None,
    engine: Annotated[str | None, Option(metavar="NAME", help="Default: vllm.")] = None,
    weights: Annotated[
        str | None, Option(metavar="FORMAT", help="Default: the checkpoint's.")
    ] = None,
    settings: options.SetOption = None,
    top: Annotated[int, Option(metavar="N", help="How many deployments to give.")] = 10,
    calibration: options.CalibrationOption = None,
    as_json: options.JsonOption = False,
    out: options.OutOption = None,
    figures_dir: options.FiguresDirOption = options.DEFAULT_FIGURES_DIR,
    no_figures: options.NoFiguresOption = False,
    figure_format: options.FormatOption = "png",
) -> None:
    """Find the GPUs, layout and batch that meet latency targets."""
    from perfmodel.cli.configs import load_changed, parse_settings
    from perfmodel.explore.search import serving as planning
    from perfmodel.models.loading import load_model
    from perfmodel.report.deployments import plot_front
    from perfmodel.systems.cluster import load_system
    from perfmodel.tasks.serving.config import ALIASES

    options.check_figures(no_figures, figures_dir, figure_format)
    changes = parse_settings(settings)
    own = {"input_len": input_len, "output_len": output_len, "ttft_ms": ttft_ms, "tpot_ms": tpot_ms}
    tails = {"ttft_p99_ms": ttft_p99_ms, "tpot_p99_ms": tpot_p99_ms, "latency_ms": latency_ms}
    arguments: dict[str, Any] = {**own, **tails, "by": by, "top": top, "calibration": calibration}
    if "progress" in changes["task"]:
        raise ConfigError("--set task.progress: a serving task has no such key")
    for key in changes["task"].keys() & {*arguments, "model", "system"}:
        raise ConfigError(f"--set task.{key}: it has an option of its own; see serve --help")
    load = {"request_rate": request_rate, "length_spread": length_spread, "requests": requests}
    named = {"engine": engine or None, "weights": weights or None, **load}
    flags: dict[str, Any] = {key: flag for key, flag in named.items() if flag is not None}
    for key, value in changes["task"].items():
        if flags.get(name := ALIASES.get(key, key), value) != value:
            flag = f"--{name.replace('_', '-')} {flags[name]}"
            raise ConfigError(f"{flag} and --set task.{key}={value} differ; give one")
    served = load_changed(load_model, "model", model, changes["model"])
    offered = [load_changed(load_system, "system", each, changes["system"]) for each in systems]
    with search_progress() as progress:
        keys = flags | changes["task"]
        plan = planning.serve(served, offered, progress=progress, **arguments, **keys)
    if as_json:
        names = ("best", "front", "nearest_miss")
        tables = {name: json.loads(getattr(plan, name).to_json(orient="records")) for name in names}
        print_json({**tables, "limit": plan.limit, "warnings": plan.warnings})
    else:
        _show(plan)
    if out is not None:
        write_table(plan.best, out)
    if not no_figures and len(plan.front):
        write_figure(plot_front(plan), figures_dir / f"front.{figure_format}")


def _show(plan: "ServingPlan | BatchPlan") -> None:
    from perfmodel.explore.search.batches import BatchPlan
    from perfmodel.report.deployments import short_table

    if plan.limit:
        show(f"{plan.limit[0].upper()}{plan.limit[1:]}.")
    if len(table := plan.best if len(plan.best) else plan.nearest_miss):
        batches = isinstance(plan, BatchPlan)
        print_frame(table if batches else short_table(table, sized=bool(plan.request_rate)))
        warn(plan.warnings)
