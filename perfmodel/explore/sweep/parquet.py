"""Long sweeps: each chunk goes to disk as it ends, so that a stopped sweep can resume."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from perfmodel.constants import Calibration
from perfmodel.errors import ConfigError
from perfmodel.explore.sweep.run import (
    IN_FLIGHT,
    Progress,
    SweepPlan,
    blank_row,
    completed,
    plan_sweep,
)
from perfmodel.explore.sweep.space import Over
from perfmodel.files import Source
from perfmodel.models.structure import Model
from perfmodel.results.diagnosis import MARGIN
from perfmodel.systems.cluster import System
from perfmodel.tasks.simulate import AnyTask, Costs

if TYPE_CHECKING:
    import pandas as pd

Writer: TypeAlias = Callable[[Iterator["pd.DataFrame"], Path], None]


def sweep_to_file(
    model: Source | Model,
    system: Source | System,
    task: Source | AnyTask,
    over: Over,
    out: str | os.PathLike[str],
    *,
    best: str | bool | None = None,
    margin: float = MARGIN,
    cost_model: Costs = None,
    calibration: Calibration = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> None:
    """Write `sweep`'s table to a Parquet file, in little memory however long it is.

    Finished chunks wait in the folder `out`.parts. The same call picks up from there.
    """
    if Path(out).suffix.lower() != ".parquet":
        raise ConfigError(f"out = '{out}': must end in .parquet")
    configs = model, system, task
    plan = plan_sweep(configs, over, best, margin, cost_model, calibration, streamed=True)
    stream(plan, Path(out), write_parquet, executor, progress)


def stream(
    plan: SweepPlan,
    out: Path,
    write: Writer,
    executor: Executor | None,
    progress: Progress | None,
    in_flight: int = IN_FLIGHT,
) -> None:
    """Work out the chunks that are not on disk yet, then join them all into `out`."""
    if out.is_dir():
        raise ConfigError(f"{out}: is a folder; name a file")
    folder, mark = out.with_name(out.name + ".parts"), _fingerprint(plan)
    folder.mkdir(parents=True, exist_ok=True)
    if any(not path.name.startswith(mark) for path in folder.glob("[!.]*")):
        raise ConfigError(
            f"{folder} holds part of another sweep; run that one again to finish it, delete the "
            "folder, or write to another file"
        )
    parts = [folder / f"{mark}-{index}.parquet" for index in range(len(plan.chunks))]
    todo = {
        part: chunk for part, chunk in zip(parts, plan.chunks, strict=True) if not part.exists()
    }
    done = len(plan.space) - sum(len(plan.space.part(chunk)) for chunk in todo.values())
    unfinished = folder / f"{mark}-unfinished"  # a file gets its name only once it is whole
    if progress:
        progress(done, len(plan.space))
    for part, frame in zip(todo, plan.frames(todo.values(), executor, in_flight), strict=True):
        write_parquet(iter([frame]), unfinished)
        unfinished.replace(part)
        done += len(frame)
        del frame  # or it would stay in memory beside the next
        if progress:
            progress(done, len(plan.space))
    write(_read(parts), unfinished)
    unfinished.replace(out)
    for path in folder.glob(f"{mark}-*"):
        path.unlink()
    if not any(folder.iterdir()):
        folder.rmdir()


def write_parquet(frames: Iterator["pd.DataFrame"], path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = (pa.Table.from_pandas(frame, preserve_index=False, nthreads=1) for frame in frames)
    table = next(tables)
    schema = table.schema
    # Figures seldom repeat, so a dictionary of them would only cost time.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with path.open("wb") as file, pq.ParquetWriter(file, schema, use_dictionary=repeating) as out:
        out.write_table(table)
        for table in tables:
            out.write_table(table.cast(schema))


def _types(part: Path) -> dict[str, Any]:
    import pyarrow.parquet as pq

    with part.open("rb") as file:
        return dict(pq.read_schema(file).empty_table().to_pandas().dtypes)


def _read(parts: list[Path]) -> Iterator["pd.DataFrame"]:
    """Each part, with the columns that only others have."""
    import pyarrow.parquet as pq

    blanks = blank_row(map(_types, parts))
    for part in parts:
        with part.open("rb") as file:
            frame = pq.ParquetFile(file).read(use_threads=False).to_pandas(use_threads=False)
        yield completed(frame, blanks)


def _fingerprint(plan: SweepPlan) -> str:
    """Of everything that decides the rows and how they fall into chunks."""
    from importlib.metadata import version

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype != object:
            return str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
        return value.tolist() if isinstance(value, np.ndarray) else repr(value)

    axes = [(axis.key, axis.values) for axis in plan.space.axes]
    sweep = plan.space.bases, axes, plan.chunks[0], plan.goal
    engine = version("perfmodel"), plan.cost_model, dict(plan.constants.values)
    text = json.dumps([sweep, engine], default=plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
