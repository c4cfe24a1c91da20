"""`perfmodel sweep`: one row for each point in the product of some keys."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Argument, Exit, Option

from perfmodel.arrays import GIB
from perfmodel.cli import options
from perfmodel.cli.output import note, print_frame, warn, writing
from perfmodel.cli.search import BreakdownOption, WhereOption
from perfmodel.errors import ConfigError
from perfmodel.explore.limits import parse_limits
from perfmodel.explore.search.training_candidates import LAYOUT_KEYS
from perfmodel.explore.sweep.over import key_names
from perfmodel.explore.sweep.parquet import stream, write_parquet
from perfmodel.explore.sweep.run import Progress, SweepPlan, collect, plan_sweep
from perfmodel.explore.sweep.spec import Spec, expanded, read_spec
from perfmodel.files import Kind
from perfmodel.report.tables import spreadsheet_safe
from perfmodel.results.diagnosis import MARGIN

if TYPE_CHECKING:
    import pandas as pd

_ROWS_SHOWN = 40
_FIGURES_SHOWN = ("step_time_s", "samples_per_s", "mfu", "peak_gib", "fits", "reason")
_SERVING_FIGURES_SHOWN = ("ttft_ms", "tpot_ms", "tokens_per_s_per_gpu", "fits", "reason")
_OVER_HELP = (
    'Vary a key: task.tp=1,2,4, or a JSON list, or {"start":1,"stop":8,"factor":2}. '
    "Keys that move together: task.tp,task.pp=2:4,4:2."
)


def sweep(
    spec_file: Annotated[
        Path | None, Argument(metavar="[SPEC]", help="A file with model, system, task and over.")
    ] = None,
    model: options.ModelOption = "",
    system: options.SystemOption = "",
    task: options.TaskOption = "",
    over: Annotated[list[str] | None, Option(metavar="KEY=VALUES", help=_OVER_HELP)] = None,
    settings: options.SetOption = None,
    best: Annotated[
        Literal["time", "cost", "energy"] | None,
        Option(case_sensitive=False, help="Search each point for its best layout."),
    ] = None,
    where: WhereOption = None,
    breakdown: BreakdownOption = False,
    out: options.OutOption = None,
    workers: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Processes. Default: one per core.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    cost_model: options.CostModelOption = None,
    calibration: options.CalibrationOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Predict every combination of some keys' values. With --out, a stopped sweep resumes."""
    if out and as_json:
        raise ConfigError("--out and --json each take the whole table; give one")
    if scheduler and workers:
        raise ConfigError("--workers and --scheduler each say where to run; give one")
    spec = read_spec(spec_file) if spec_file else Spec()
    varied = expanded(spec.over | _parse_overs(over or []))
    keys = [name for key in varied for name in key_names(key)]
    plan = plan_sweep(
        _configs(spec, (model, system, task), settings, keys),
        varied,
        best=best or spec.best,
        margin=MARGIN if spec.margin is None else spec.margin,
        cost_model=cost_model,
        calibration=calibration,
        streamed=out is not None,
        where=parse_limits(spec.where) + parse_limits(where),
        breakdown=breakdown or spec.breakdown,
    )
    warn(plan.warnings)
    with _executor(plan, workers, scheduler) as (executor, count), _progress(plan) as progress:
        if out:
            _write(plan, out, executor, progress, 2 * count)
            return
        table = collect(plan, executor, progress, 2 * count)
    print_frame(table if as_json else _brief(table, plan), as_json=as_json, rows=_ROWS_SHOWN)
    note(_summary(_counts(table)) + "; --out writes every row and column")


def _parse_overs(texts: list[str]) -> dict[str, Any]:
    varied = {}
    for key, values in map(_parse_over, texts):
        if key in varied:
            raise ConfigError(f"--over {key} is given twice; list all its values in one")
        varied[key] = values
    return varied


def _parse_over(text: str) -> tuple[str, Any]:
    key, equals, values = text.partition("=")
    if not equals or not values.strip():
        raise ConfigError(f"--over {text}: write KEY=VALUES, as in task.tp=1,2,4")
    if isinstance(parsed := options.parse_value(values), list | dict):
        return key.strip(), parsed
    if "," in key:
        return key.strip(), [_parse_values(each, ":") for each in values.split(",")]
    return key.strip(), _parse_values(values, ",")


def _parse_values(text: str, separator: str) -> list[Any]:
    return [options.parse_value(each.strip()) for each in text.split(separator)]


def _configs(
    spec: Spec, flags: tuple[str, ...], settings: list[str] | None, varied: list[str]
) -> list[Any]:
    """Each config from its flag or else the spec, with `--set` applied."""
    if not varied:
        raise ConfigError("nothing to vary; give a spec with 'over', or --over task.tp=1,2,4")
    changes, configs = options.parse_settings(settings), []
    for kind, flag in zip(get_args(Kind), flags, strict=True):
        source = flag or getattr(spec, kind)
        if source is None and kind not in varied:
            if not changes[kind] and not any(key.startswith(f"{kind}.") for key in varied):
                raise ConfigError(f"no {kind} is given; name one with -{kind[0]}, or in the spec")
            source = {}
        elif flag and kind in varied:
            warn([f"-{kind[0]} has no effect, since the sweep varies the whole {kind}"])
        for key in changes[kind]:
            if kind in varied or f"{kind}.{key}" in varied:
                raise ConfigError(f"--set {kind}.{key}: the sweep varies it; use --over instead")
        configs.append(options.load_changed(lambda keys: keys, kind, source, changes[kind]))
    return configs


@contextmanager
def _executor(
    plan: SweepPlan, workers: int | None, scheduler: str | None
) -> Iterator[tuple[Executor | None, int]]:
    """Where chunks run, and how many at once."""
    count = min(workers or os.cpu_count() or 1, len(plan.chunks))
    if scheduler:
        try:
            from distributed import Client
        except ImportError:
            raise ConfigError("--scheduler needs Dask: pip install 'perfmodel[dask]'") from None
        try:
            client = Client(scheduler, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ConfigError(f"--scheduler {scheduler}: cannot connect: {error}") from None
        with client:
            try:
                yield _OnDask(client), max(sum(client.nthreads().values()), 1)
            except Exception as error:
                if client.status == "running" and not isinstance(error, CancelledError):
                    raise
                raise ConfigError(
                    f"--scheduler {scheduler}: the cluster went away; with --out the finished "
                    "parts are kept, and the same command resumes"
                ) from None
    elif count > 1:
        from concurrent.futures import ProcessPoolExecutor

        context = multiprocessing.get_context("spawn")  # the progress bar has a thread running
        try:
            with ProcessPoolExecutor(count, context, _follow_parent) as pool:
                yield pool, count
        except BrokenExecutor:
            raise ConfigError("a worker was killed, perhaps for memory; lower --workers") from None
    else:
        yield None, 1


class _OnDask(Executor):
    """Dask's own executor waits for ever on a scheduler that has gone; its futures do not."""

    def __init__(self, client: Any) -> None:
        self.client = client

    def submit(self, work: Callable[..., Any], /, *args: Any, **keys: Any) -> Any:
        return self.client.submit(work, *args, pure=False, **keys)


def _follow_parent() -> None:
    """A worker leaves Ctrl-C to its parent, and ends if that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


@contextmanager
def _progress(plan: SweepPlan) -> Iterator[Progress | None]:
    """A bar on a terminal; elsewhere, a line at every tenth."""
    from rich import console, progress

    terminal, tenths = console.Console(stderr=True), set[int]()
    quiet = len(plan.chunks) == 1

    def report(done: int, points: int) -> None:
        bar.update(job, completed=done)
        if done and not terminal.is_terminal and (tenth := 10 * done // points) not in tenths:
            tenths.add(tenth)
            note(f"{done:,} of {points:,} points")

    hidden = quiet or not terminal.is_terminal
    with progress.Progress(console=terminal, transient=True, disable=hidden) as bar:
        job = bar.add_task(f"{len(plan.space):,} points", total=len(plan.space))
        yield None if quiet else report


def _write(
    plan: SweepPlan, out: Path, executor: Executor | None, progress: Progress | None, in_flight: int
) -> None:
    counts: Counter[str] = Counter()

    def write(frames: Iterator["pd.DataFrame"], path: Path) -> None:
        def counted() -> Iterator["pd.DataFrame"]:
            for frame in frames:
                counts.update(_counts(frame))
                yield frame

        (write_parquet if out.suffix.lower() == ".parquet" else _write_csv)(counted(), path)

    try:
        with writing(out):
            stream(plan, out, write, executor, progress, in_flight)
    except KeyboardInterrupt:
        note("stopped; run the same command again to resume")
        raise Exit(130) from None
    note(_summary(counts))


def _write_csv(frames: Iterator["pd.DataFrame"], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        for index, frame in enumerate(frames):
            spreadsheet_safe(frame).to_csv(file, index=False, header=index == 0)


def _counts(table: "pd.DataFrame") -> Counter[str]:
    fit = int((table.valid & table.fits).sum())
    return Counter(points=len(table), valid=int(table.valid.sum()), fit=fit)


def _summary(counts: Counter[str]) -> str:
    return f"{counts['points']:,} points: {counts['valid']:,} valid, of which {counts['fit']:,} fit"


def _brief(table: "pd.DataFrame", plan: SweepPlan) -> "pd.DataFrame":
    """The columns that fit a terminal."""
    switches = table.columns.intersection(["fits", "sequence_parallel"])
    blanked = {
        name: table[name].astype(object).where(table.step_time_s.notna()) for name in switches
    }
    table = table.assign(peak_gib=table.peak_memory_bytes / GIB, **blanked)
    figures = _SERVING_FIGURES_SHOWN if "tpot_ms" in table else _FIGURES_SHOWN
    asked = (*(limit.column for limit in plan.limits), "bottleneck")
    names = dict.fromkeys((*plan.labels, *LAYOUT_KEYS, *figures[:-1], *asked, "reason"))
    return table[[name for name in names if name in table]]
