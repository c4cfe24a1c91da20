"""`perfmodel profile`: where a profiled step goes, alone or beside its prediction."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from perfmodel import report
from perfmodel.cli import options
from perfmodel.cli.output import print_frame, print_json, show, warn, write_figure
from perfmodel.errors import ConfigError
from perfmodel.report.formatting import duration

if TYPE_CHECKING:
    import pandas as pd

    from perfmodel.profiles.profile import Profile

StepsOption = Annotated[
    int | None, Option(metavar="N", help="The steps in a trace. Default: those that it marks.")
]
TracedSystemOption = Annotated[
    str,
    Option(
        "--system-cfg-file", "-s", metavar="SYSTEM", help="Where it ran. Default: a trace's own."
    ),
]
_MOST_RANKS = 16


def profile(
    traces: Annotated[
        list[Path], Argument(help="PyTorch profiler traces, plain or gzipped, or folders of them.")
    ],
    model: options.ModelOption = "",
    system: TracedSystemOption = "",
    task: options.TaskOption = "",
    files: options.FromOption = None,
    settings: options.SetOption = None,
    steps: StepsOption = None,
    top: Annotated[int, Option(metavar="N", min=0, help="How many operations to list.")] = 10,
    cost_model: options.CostModelOption = None,
    calibration: options.CalibrationOption = None,
    as_json: options.JsonOption = False,
    figures_dir: options.FiguresDirOption = options.DEFAULT_FIGURES_DIR,
    no_figures: options.NoFiguresOption = False,
    figure_format: options.FormatOption = "png",
) -> None:
    """Read a profiler's trace, alone or beside a job's prediction."""
    from perfmodel.profiles.profile import read_profiles

    options.check_figures(no_figures, figures_dir, figure_format)
    runs, found = read_profiles(traces, steps), []
    for number, run in enumerate(runs, 1):
        job = traced_job(run, model, system, task, files, settings)
        warnings, compared, operations = list(run.warnings), None, None
        if "model" in job:
            compared = run.compare(**job, cost_model=cost_model, calibration=calibration)
            warnings += compared.attrs["warnings"]
        elif cost_model:
            warnings.append("--cost-model has no effect without a job")
        if compared is None and job["system"]:
            warnings += run.other_gpu(job["system"].gpu)
        if run.gpu or job["system"]:
            operations = run.operations(job["system"], calibration=calibration)
        else:
            warnings.append("its GPU is not in the catalogue; give -s to see its kernels' curves")
        found.append(_plain(run, compared, operations) | {"warnings": warnings})
        if not as_json:
            show("\n" * (number > 1) + run.title)
            _show(run, compared, operations, top)
            warn(warnings)
        if not no_figures:
            name = f"profile{f'-{number}' * (len(runs) > 1)}.{figure_format}"
            drawn = report.plot_profile(run if compared is None else compared)
            write_figure(drawn, figures_dir / name)
    if as_json:
        print_json(found if len(found) > 1 else found[0])


def traced_job(
    run: "Profile | None",
    model: str,
    system: str,
    task: str,
    files: list[Path] | None,
    settings: list[str] | None,
) -> dict[str, Any]:
    """Return the `system` that the options give, if any, and the `model` and `task` of a job."""
    from perfmodel.cli.configs import load_changed, load_configs, load_job, parse_settings
    from perfmodel.systems.cluster import load_system

    changes = parse_settings(settings, quiet=True)
    has_job = model or task or files or changes["model"] or changes["task"]
    if run is None and (has_job or (changes["system"] and not system)):
        raise ConfigError("-m, -t, --from and --set give a trace's job, and no trace is given")
    if not (has_job or system or changes["system"]):
        return {"system": None}
    if files:
        names = model or options.DEFAULT_MODEL, system or options.DEFAULT_SYSTEM
        own = [] if system or not (run and run.gpu) else [f"system.gpu={run.gpu}"]
        own = [] if "gpu" in changes["system"] else own
        configs, _ = load_job(*names, task or options.DEFAULT_TASK, files, own + (settings or []))
    else:
        place = run.placed(system or None, changes["system"]) if run else system
        if not has_job:
            return {"system": load_changed(load_system, "system", place, changes["system"])}
        configs = load_configs(model, place, task, settings)
    return dict(zip(("model", "system", "task"), configs, strict=True))


def _plain(
    run: "Profile", compared: "pd.DataFrame | None", operations: "pd.DataFrame | None"
) -> dict[str, Any]:
    tables = {"ranks": run.ranks, "operations": operations, "comparison": compared}
    rows = {
        name: table.astype(object).where(table.notna(), None).to_dict("records")
        for name, table in tables.items()
        if table is not None
    }
    largest = {} if compared is None else {"largest_gap": compared.attrs["largest_gap"]}
    return run.to_dict() | rows | largest


def _show(
    run: "Profile", compared: "pd.DataFrame | None", operations: "pd.DataFrame | None", top: int
) -> None:
    if compared is None:
        _print_times(run.table())
    else:
        show_comparison(compared, compared.attrs["largest_gap"])
    if run.comm_s:
        show(f"Communication runs for {duration(run.comm_s)} a step, hidden or not.")
    if len(ranks := run.ranks) > 1:
        show(f"\nThat is the rank that computes longest, of {len(ranks):,}:")
        slowest = ranks.nlargest(_MOST_RANKS, "compute_s").sort_index()
        columns = {"step_time_s": "step_s", "exposed_comm_s": "exposed comm_s"}
        times = slowest.rename(columns=columns)[["step_s", "compute_s", "exposed comm_s", "idle_s"]]
        _print_times(slowest[["rank"]].astype(str).join(_in_ms(times)))
    if operations is not None and operations.empty:
        show("It gives no operation's sizes: profile with record_shapes=True, without CUDA graphs.")
    elif operations is not None and top:
        show("\nGEMMs and collectives of known sizes, in us each:")
        print_frame(_operations(operations), rows=top)


def show_comparison(compared: "pd.DataFrame", part: str) -> None:
    """Print each part as measured and as predicted, and name the largest gap."""
    _print_times(compared[["part"]].join(_in_ms(compared)))
    rows = compared.set_index("part")
    measured_s, predicted_s, _ = rows.loc["step"]
    gap_s = rows.loc[part, "gap_s"]
    show(
        f"The step is predicted {predicted_s / measured_s - 1:+z.1%}. The largest gap is {part}, "
        f"{duration(abs(gap_s))} {'longer' if gap_s > 0 else 'shorter'} than predicted."
    )


def _in_ms(table: "pd.DataFrame") -> "pd.DataFrame":
    return table.filter(regex="_s$").mul(1e3).rename(columns=lambda name: f"{name[:-2]} ms")


def _print_times(table: "pd.DataFrame") -> None:
    """Print a column of names and then numbers, with their points in line."""
    from perfmodel.report.summary import Grid
    from perfmodel.report.text import grid_table

    forms = ["{}", *("{:.1f}" if name == "%" else "{:z,.3f}" for name in table.columns[1:])]
    rows = [tuple(map(str.format, forms, row)) for row in table.itertuples(index=False)]
    show(grid_table(Grid(tuple(table.columns), rows)))


def _operations(table: "pd.DataFrame") -> "pd.DataFrame":
    from perfmodel.report.formatting import amount

    def sizes(shape: tuple[int, ...]) -> str:
        if len(shape) == 2:
            return f"{amount(shape[1], 'B')}, {shape[0]} ranks"
        return "x".join(map(str, shape[shape[0] == 1 :]))

    names = table["operation"].where(table["operation"] != "gemm", table["dtype"] + " gemm")
    times = table[["each_s", "curve_s", "datasheet_s"]].mul(1e6)
    named = {"operation": names, "sizes": table["shape"].map(sizes), "a step": table["count"]}
    return (
        table[[]].assign(**named).join(times.set_axis(["measured", "curve", "datasheet"], axis=1))
    )
