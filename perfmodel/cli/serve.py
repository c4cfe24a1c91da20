"""`perfmodel serve`: plan a deployment."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from perfmodel.cli import options
from perfmodel.cli.output import (
    note,
    print_frame,
    print_json,
    print_launch,
    remove_figure,
    show,
    warn,
    write_figure,
    write_html,
    write_table,
    writing,
)
from perfmodel.cli.progress import search_progress
from perfmodel.errors import ConfigError, either

if TYPE_CHECKING:
    from perfmodel.explore.serve.batches import BatchPlan
    from perfmodel.explore.serve.plan import ServingPlan
    from perfmodel.launch.flags import LaunchFlags
    from perfmodel.models.structure import Model

_ENGINES = ("vllm", "sglang", "lmdeploy")
_MOST_HOURS = 48  # that are printed
_HOURLY = {
    **{"gpus": "GPUs", "prefill_gpus": "to prefill", "fixed_gpus": "fixed GPUs"},
    **{"dollars": "$", "fixed_dollars": "fixed $"},
}


def _milliseconds(name: str, what: str) -> Any:
    return Option(f"--{name}-ms", f"--{name}", metavar="MS", help=f"The longest {what}.")


def _tokens(help: str) -> Any:
    return Option(metavar="N", parser=options.count, help=help)


def _number(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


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
    turns: Annotated[int | None, _tokens("Requests in a conversation.")] = None,
    turn_input_len: Annotated[int | None, _tokens("Tokens that each later turn adds.")] = None,
    think_time_s: Annotated[float | None, _number("S", "The mean pause after an answer.")] = None,
    prefix_hit_rate: Annotated[
        float | None, _number("X", "The share of a first prompt that all have in common.")
    ] = None,
    router: Annotated[
        str | None, Option(metavar="NAME", help="Default: the best, where requests share prefixes.")
    ] = None,
    kv_offload_gib: Annotated[
        float | None, _number("GIB", "A replica's host tier. Default: half the host's, or none.")
    ] = None,
    prefill_gpu: Annotated[
        str | None, Option(metavar="GPU", help="The GPU of a separate prefill pool.")
    ] = None,
    whole_nodes: Annotated[bool, Option("--whole-nodes", help="Size in whole nodes.")] = False,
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
    html: options.HtmlOption = None,
    out: options.OutOption = None,
    save: Annotated[
        Path | None, Option(metavar="FILE", help="Write the best deployment's task, as JSON.")
    ] = None,
    emit: Annotated[
        str | None, Option(metavar="ENGINE", help="Print its flags for vllm, sglang or lmdeploy.")
    ] = None,
    front_by: Annotated[
        str, Option(metavar="gpus|cost", help="Draw the front against throughput, or dollars.")
    ] = "gpus",
    figures_dir: options.FiguresDirOption = options.DEFAULT_FIGURES_DIR,
    no_figures: options.NoFiguresOption = False,
    figure_format: options.FormatOption = "png",
) -> None:
    """Find the GPUs, layout and batch that meet latency targets."""
    from perfmodel.cli.configs import load_changed, parse_settings
    from perfmodel.explore.serve import run as planning
    from perfmodel.models.loading import load_model
    from perfmodel.systems.cluster import load_system

    options.check_figures(no_figures, figures_dir, figure_format)
    _check_outputs(save, out, emit := emit and emit.strip().lower())
    if front_by not in ("gpus", "cost"):
        raise ConfigError(f"--front-by {front_by}: must be gpus or cost")
    changes = parse_settings(settings)
    own = {"input_len": input_len, "output_len": output_len, "ttft_ms": ttft_ms, "tpot_ms": tpot_ms}
    tails = {"ttft_p99_ms": ttft_p99_ms, "tpot_p99_ms": tpot_p99_ms, "latency_ms": latency_ms}
    arguments: dict[str, Any] = {**own, **tails, "by": by, "top": top, "calibration": calibration}
    arguments["whole_nodes"] = whole_nodes
    flags = {"request_rate": request_rate, "length_spread": length_spread, "requests": requests}
    talk = {"turns": turns, "turn_input_len": turn_input_len, "think_time_s": think_time_s}
    cache = {"prefix_hit_rate": prefix_hit_rate, "router": router, "kv_offload_gib": kv_offload_gib}
    named = {"engine": engine or None, "weights": weights or None, "prefill_gpu": prefill_gpu}
    keys = _task_keys({**named, **flags, **talk, **cache}, changes["task"], arguments)
    if emit in _ENGINES and not keys.keys() & {"engine", "framework"} and latency_ms is None:
        keys["engine"] = emit
    served = load_changed(load_model, "model", model, changes["model"])
    offered = [load_changed(load_system, "system", each, changes["system"]) for each in systems]
    with search_progress() as progress:
        plan = planning.serve(served, offered, progress=progress, **arguments, **keys)
    if out is not None:
        write_table(plan.best, out)
    if save is not None:
        _save(plan, save)
    launch = _launch(plan, served, emit, calibration) if emit else None
    write_html(plan, html, emit)
    if as_json:
        print_json(
            _as_json(plan)
            | ({"launch_flags": launch.args, "launch_env": launch.env} if launch else {})
        )
    elif launch:
        print_launch(launch)
    else:
        _show(plan)
    for line in (*launch.notes, *plan.warnings) if launch else ():
        note(f"note: {line}")
    if not no_figures and len(plan.front):
        _draw(plan, front_by, figures_dir, figure_format)


def _task_keys(
    named: dict[str, Any], settings: dict[str, Any], arguments: dict[str, Any]
) -> dict[str, Any]:
    """Return the task's keys, from their own options and from --set."""
    from perfmodel.tasks.serving.config import ALIASES

    if "progress" in settings:
        raise ConfigError("--set task.progress: a serving task has no such key")
    for key in settings.keys() & {*arguments, "model", "system"}:
        raise ConfigError(f"--set task.{key}: it has an option of its own; see serve --help")
    flags = {key: flag for key, flag in named.items() if flag is not None}
    for key, value in settings.items():
        if flags.get(name := ALIASES.get(key, key), value) != value:
            flag = f"--{name.replace('_', '-')} {flags[name]}"
            raise ConfigError(f"{flag} and --set task.{key}={value} differ; give one")
    return flags | settings


def _check_outputs(save: Path | None, out: Path | None, emit: str | None) -> None:
    """Refuse them before the search, which may take minutes."""
    if save and out and save.resolve() == out.resolve():
        raise ConfigError(f"--save and --out both name {out}; give each a file of its own")
    if save and save.suffix.lower() == ".toml":
        raise ConfigError(f"--save {save}: a task is written as JSON; end its name in .json")
    if emit is not None and emit not in (*_ENGINES, "torchrec"):
        raise ConfigError(f"--emit {emit}: must be {either([*_ENGINES, 'torchrec'])}")


def _save(plan: "ServingPlan | BatchPlan", path: Path) -> None:
    """A task has no key for its GPUs, so its note names them."""
    from perfmodel.files import replacing

    if plan.best.empty:
        note(f"{path} was not written, since no deployment meets the targets")
        return
    row = plan.best.iloc[0]
    task, gpus = plan.task(row), plan.system(row).num_devices
    task["note"] = f"For {row['system']} with --set system.num_devices={gpus}"
    if "requests" in task:
        task["requests"] = str(Path(task["requests"]).expanduser().absolute())
    with writing(path), replacing(path) as draft:
        draft.write_text(json.dumps(task, indent=2) + "\n", encoding="utf-8")
    note(f"run it on {row['system']} with --set system.num_devices={gpus}")


def _launch(
    plan: "ServingPlan | BatchPlan", model: "Model", engine: str, calibration: Any
) -> "LaunchFlags | None":
    from perfmodel.launch import launch_flags
    from perfmodel.tasks.simulate import simulate

    if plan.best.empty:
        note("there are no flags, since no deployment meets the targets")
        return None
    row = plan.best.iloc[0]
    result = simulate(model, plan.system(row), plan.task(row), calibration=calibration)
    launch = launch_flags(result, engine)
    launch.notes.append(f"this deployment takes {row['gpus']:,} GPUs of {row['system']}")
    return launch


def _as_json(plan: "ServingPlan | BatchPlan") -> dict[str, Any]:
    names = ("best", "front", "nearest_miss", "caching", "hourly")
    tables = {name: x for name in names if (x := getattr(plan, name, None)) is not None}
    cells = {name: json.loads(x.to_json(orient="records")) for name, x in tables.items()}
    return {**cells, "limit": plan.limit, "warnings": plan.warnings}


def _show(plan: "ServingPlan | BatchPlan") -> None:
    from perfmodel.explore.serve.batches import BatchPlan
    from perfmodel.report.deployments import batch_table, caching_table, hourly_summary, short_table

    if plan.limit:
        show(f"{plan.limit[0].upper()}{plan.limit[1:]}.")
    if not len(table := plan.best if len(plan.best) else plan.nearest_miss):
        return
    if isinstance(plan, BatchPlan):
        print_frame(batch_table(table), keys=0)
    else:
        print_frame(short_table(table, sized=bool(plan.request_rate)), keys=0, break_at="replicas")
        if plan.caching is not None and len(plan.caching) > 1:
            show("\nEach router and host tier, in one replay of the best layout:")
            print_frame(caching_table(plan.caching), keys=0)
        if plan.hourly is not None:
            show(f"\n{hourly_summary(plan.hourly)}")
            hours = plan.hourly.drop(columns=["duration_s", "holds"])
            print_frame(hours.rename(columns=_HOURLY), rows=_MOST_HOURS)
    warn(plan.warnings)


def _draw(plan: "ServingPlan | BatchPlan", by: str, folder: Path, ending: str) -> None:
    from perfmodel.explore.serve.plan import ServingPlan
    from perfmodel.report.deployments import plot_front, plot_hourly

    if isinstance(plan, ServingPlan) and plan.hourly is not None:
        write_figure(plot_hourly(plan), folder / f"hourly.{ending}")
    else:
        remove_figure(folder / f"hourly.{ending}")
    write_figure(plot_front(plan, by=by), folder / f"front.{ending}")
