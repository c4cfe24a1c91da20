"""Carry out `perfmodel sweep`: its workers, its progress, and its table."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

from perfmodel.arrays import GIB
from perfmodel.cli.output import note, print_frame, warn, write_html, writing
from perfmodel.cli.progress import progress_bar
from perfmodel.errors import ConfigError
from perfmodel.explore.search.progress import Progress
from perfmodel.explore.search.training_candidates import LAYOUT_KEYS
from perfmodel.explore.sweep.parquet import stream, write_parquet
from perfmodel.explore.sweep.run import SweepPlan, collect
from perfmodel.report.tables import spreadsheet_safe

if TYPE_CHECKING:
    import pandas as pd

_ROWS_SHOWN = 40
_FIGURES_SHOWN = ("step_time_s", "samples_per_s", "mfu", "peak_gib", "fits", "reason")
_SERVING_FIGURES_SHOWN = ("ttft_ms", "tpot_ms", "tokens_per_s_per_gpu", "fits", "reason")


def carry_out(
    plan: SweepPlan,
    out: Path | None,
    workers: int | None,
    scheduler: str | None,
    as_json: bool,
    html: Path | None,
) -> None:
    warn(warnings := plan.warnings())
    bar = progress_bar(f"{len(plan.space):,} points", "points" if len(plan.chunks) > 1 else "")
    with _executor(plan, workers, scheduler) as (executor, count), bar as progress:
        if out:
            table = _write(plan, out, executor, progress, 2 * count, paged=html is not None)
        else:
            table = collect(plan, executor, progress, 2 * count)
    if html is not None:
        from perfmodel.report.web.tables import table_page

        table.attrs = {"warnings": warnings, "provenance": plan.provenance()}
        write_html(table_page(table, None, len(plan.space)), html)
    if out:
        return
    shown = table if as_json else _brief(table, plan)
    print_frame(shown, as_json=as_json, rows=_ROWS_SHOWN, keys=len(plan.labels))
    note(_summary(_counts(table)) + "; --out writes every row and column")


@contextmanager
def _executor(
    plan: SweepPlan, workers: int | None, scheduler: str | None
) -> Iterator[tuple[Executor | None, int]]:
    """Yield where chunks run, and how many at once."""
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


def _write(
    plan: SweepPlan,
    out: Path,
    executor: Executor | None,
    progress: Progress | None,
    in_flight: int,
    paged: bool,
) -> "pd.DataFrame":
    """Write the table. Return the rows that a page holds, if there is to be one."""
    import pandas as pd

    counts: Counter[str] = Counter()
    best = [pd.DataFrame()]

    def write(frames: Iterator["pd.DataFrame"], path: Path) -> None:
        def counted() -> Iterator["pd.DataFrame"]:
            for frame in frames:
                if paged:
                    best[0] = _with_leading(best[0], frame, counts["points"])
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
    return best[0]


def _with_leading(best: "pd.DataFrame", frame: "pd.DataFrame", start: int) -> "pd.DataFrame":
    import pandas as pd

    from perfmodel.report.web.tables import leading

    numbered = frame.set_axis(range(start, start + len(frame)))
    return leading(pd.concat([best, numbered]) if len(best) else numbered)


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
    """Return the columns that are printed: the keys, the deciding figures, and then the layout."""
    switches = table.columns.intersection(["fits", "sequence_parallel"])
    blanked = {
        name: table[name].astype(object).where(table.step_time_s.notna()) for name in switches
    }
    table = table.assign(peak_gib=table.peak_memory_bytes / GIB, **blanked)
    figures = _SERVING_FIGURES_SHOWN if "tpot_ms" in table else _FIGURES_SHOWN
    asked = (*(limit.column for limit in plan.limits), "bottleneck")
    names = dict.fromkeys((*plan.labels, *figures[:-1], *asked, *LAYOUT_KEYS, "reason"))
    table = table[[name for name in names if name in table]]
    return table.loc[:, table.columns.isin(plan.labels) | (table.notna() & table.ne("")).any()]
