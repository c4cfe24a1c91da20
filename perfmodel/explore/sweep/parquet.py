"""Long sweeps: each chunk goes to disk as it ends, so that a stopped sweep can resume."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from perfmodel.arrays import Array
from perfmodel.constants import Calibration
from perfmodel.errors import ConfigError
from perfmodel.explore.limits import Where
from perfmodel.explore.search.progress import Progress
from perfmodel.explore.sweep.fingerprint import digest, fingerprint
from perfmodel.explore.sweep.over import Over, Points
from perfmodel.explore.sweep.run import (
    IN_FLIGHT,
    Chunk,
    SweepPlan,
    blank_row,
    completed,
    in_order,
    plan_sweep,
)
from perfmodel.files import Source, replacing
from perfmodel.models.structure import Model
from perfmodel.results.diagnosis import MARGIN
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import AnyTask, Costs

if TYPE_CHECKING:
    import pandas as pd

Writer: TypeAlias = Callable[[Iterator["pd.DataFrame"], Path], None]

_FEWEST_ROWS = 2**12  # in a row group of a part


def sweep_to_file(
    model: Source | Model,
    system: Source | System,
    task: Source | AnyTask,
    over: "Over | Points",
    out: str | os.PathLike[str],
    *,
    best: str | bool | None = None,
    margin: float = MARGIN,
    where: Where = None,
    breakdown: bool = False,
    cost_model: Costs = None,
    calibration: Calibration = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Write `sweep`'s table to a Parquet file, in little memory however long it is.

    Finished chunks wait in the folder `out`.parts. The same call picks up from there.
    It returns the warnings of `sweep`.
    """
    if Path(out).suffix.lower() != ".parquet":
        raise ConfigError(f"out = '{out}': must end in .parquet")
    configs = model, system, task
    plan = plan_sweep(configs, over, best, margin, cost_model, calibration, True, where, breakdown)
    stream(plan, Path(out), write_parquet, executor, progress)
    return plan.warnings()


def stream(
    plan: SweepPlan,
    out: Path,
    write: Writer,
    executor: Executor | None,
    progress: Progress | None,
    in_flight: int = IN_FLIGHT,
) -> None:
    """Work out the chunks that are not on disk yet, then join them all into `out`."""
    from filelock import FileLock, Timeout

    if out.is_dir():
        raise ConfigError(f"{out}: is a folder; name a file")
    real = out.resolve() if out.is_symlink() and out.is_file() else out
    folder = real.with_name(real.name + ".parts")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ConfigError(
            f"{out}: another sweep is writing it; wait, or name another file"
        ) from None
    with lock:
        parts = _compute(plan, folder, executor, progress, in_flight)
        with replacing(out) as draft:
            write(_merged(plan, parts), draft)
        with suppress(OSError):  # Windows deletes no open file
            for path in (*parts, *(x.with_suffix(".sha256") for x in parts), folder / ".lock"):
                path.unlink()
            folder.rmdir()


def _compute(
    plan: SweepPlan, folder: Path, executor: Executor | None, progress: Progress | None, most: int
) -> list[Path]:
    """A file for each chunk. Its checksum lies beside it, so that damage shows."""
    mark = fingerprint(plan)
    parts = [folder / f"{mark}-{index}.parquet" for index in range(len(plan.chunks))]
    todo = {part: x for part, x in zip(parts, plan.chunks, strict=True) if not _is_whole(part)}
    ours = all(path.name.startswith(mark) for path in folder.glob("[!.]*"))
    kept = {part: x for part, x in zip(parts, plan.chunks, strict=True) if part not in todo}
    if not (ours and _comes_out_again(plan, kept)):
        raise ConfigError(
            f"{folder} holds part of another sweep, or of this one before a file, a constant or "
            "perfmodel changed; delete the folder, or write to another file"
        )
    done = len(plan.space) - sum(len(plan.space.part(chunk)) for chunk in todo.values())
    if progress:
        progress(done, len(plan.space))
    piece_rows = _piece_rows(plan)
    for part, frame in zip(todo, plan.frames(todo.values(), executor, most), strict=True):
        write_parquet(iter([frame]), part, piece_rows)
        part.with_suffix(".sha256").write_text(digest(part))
        done += len(frame)
        del frame  # or it would stay in memory beside the next
        if progress:
            progress(done, len(plan.space))
    return parts


def _is_whole(part: Path) -> bool:
    checksum = part.with_suffix(".sha256")
    return part.is_file() and checksum.is_file() and checksum.read_bytes() == digest(part).encode()


def _comes_out_again(plan: SweepPlan, kept: dict[Path, Chunk]) -> bool:
    """A user's own model type or cost model may have changed, which no fingerprint shows: so the
    first part with a legal point is worked out once more."""
    for part, chunk in kept.items():
        if np.isfinite(stored := _figures(_read(part))).any():
            again = _figures(next(plan.frames([chunk], None, 1)))
            return np.allclose(again, stored, rtol=1e-9, atol=0, equal_nan=True)
    return True


def _figures(frame: "pd.DataFrame") -> Array:
    return np.asarray(frame.reindex(columns=["step_time_s", "peak_memory_bytes"]), float)


def write_parquet(
    frames: Iterator["pd.DataFrame"], path: Path, group_rows: int | None = None
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    attrs = json.dumps((first := next(frames)).attrs)  # where pandas.read_parquet looks for them
    frames = chain(iter([first]), frames)
    del first
    tables = (pa.Table.from_pandas(frame, preserve_index=False, nthreads=1) for frame in frames)
    table = next(tables)
    schema = table.schema.with_metadata({**table.schema.metadata, b"PANDAS_ATTRS": attrs})
    # Figures seldom repeat, so a dictionary of them would only cost time.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with path.open("wb") as file, pq.ParquetWriter(file, schema, use_dictionary=repeating) as out:
        out.write_table(table, group_rows)
        for table in tables:
            out.write_table(table.cast(schema), group_rows)


def _types(part: Path) -> dict[str, Any]:
    import pyarrow.parquet as pq

    with part.open("rb") as file:
        return dict(pq.read_schema(file).empty_table().to_pandas().dtypes)


def _read(part: Path, start: int = 0, count: int | None = None) -> "pd.DataFrame":
    """Return a part, or `count` of its rows."""
    import pyarrow.parquet as pq

    with part.open("rb") as file:
        stored = pq.ParquetFile(file)
        size, count = stored.metadata.row_group(0).num_rows, count or stored.metadata.num_rows
        groups = range(start // size, math.ceil((start + count) / size))
        table = stored.read_row_groups(groups, use_threads=False).slice(start % size, count)
    frame: pd.DataFrame = table.to_pandas(use_threads=False)
    return frame


def _runs(plan: SweepPlan) -> Iterator[Chunk]:
    """Cut the sweep into runs of consecutive points, each at least as long as a chunk."""
    return plan.space.chunks(max(len(plan.space.only(plan.chunks[0])), _FEWEST_ROWS))


def _piece_rows(plan: SweepPlan) -> int:
    """Return how many rows a run reads from one part."""
    piece = _shared(next(_runs(plan)), plan.chunks[0])
    return max(len(plan.space.only(piece)), _FEWEST_ROWS)


def _shared(one: Chunk, other: Chunk) -> Chunk:
    pairs = zip(one, other, strict=True)
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def _merged(plan: SweepPlan, parts: Sequence[Path]) -> Iterator["pd.DataFrame"]:
    """Yield the table in order, with every column that some part has. The points that a run
    shares with a part are consecutive there too."""
    blanks, chunks, made = blank_row(map(_types, parts)), plan.chunks, plan.provenance()
    starts = np.array([[cut.start for cut in chunk] for chunk in chunks])
    stops = np.array([[cut.stop for cut in chunk] for chunk in chunks])
    for run in _runs(plan):
        meets = (starts < [cut.stop for cut in run]) & (stops > [cut.start for cut in run])
        frames, rows = [], []
        for index in np.flatnonzero(meets.all(axis=1)).tolist():
            piece, start = _shared(run, chunks[index]), 0
            for cut, side in zip(piece, chunks[index], strict=True):
                start = start * (side.stop - side.start) + cut.start - side.start
            rows.append(plan.space.only(piece).rows)
            frames.append(completed(_read(parts[index], start, len(rows[-1])), blanks))
        table = in_order(frames, rows)
        table.attrs = {"provenance": made}
        yield table
