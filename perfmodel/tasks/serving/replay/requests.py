"""The requests of a replay: drawn from a seed, or read from a trace."""

import io
import json
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from perfmodel.arrays import Array, scalar
from perfmodel.config import MAX_COUNT
from perfmodel.errors import ConfigError, either
from perfmodel.files import mark_input, read_text
from perfmodel.tasks.serving.config import MAX_REQUESTS, ServingTask
from perfmodel.tasks.serving.lengths import draw_lengths

if TYPE_CHECKING:
    import pandas as pd

MAX_TRACE_BYTES = 2**28
# Ours, then Azure's, Mooncake's and BurstGPT's, in lower case.
_COLUMNS = {
    "time": ("arrival_s", "time_s", "time", "timestamp"),
    "input": ("input_tokens", "input_len", "contexttokens", "input_length", "request tokens"),
    "output": (
        "output_tokens",
        "output_len",
        "generatedtokens",
        "output_length",
        "response tokens",
    ),
}


class Requests(NamedTuple):
    arrival_s: Array | None  # None where the server's pace decides
    inputs: Array
    outputs: Array


def drawn(task: ServingTask, count: int, share: float) -> Requests:
    """`share` is the part of all arrivals that a round-robin router sends to these replicas."""
    gaps, *draws = np.random.default_rng(task.seed).spawn(3)
    means = scalar(task.input_len), scalar(task.output_len)
    lengths = (
        draw_lengths(x, task.length_spread, count, y) for x, y in zip(means, draws, strict=True)
    )
    if task.request_rate is None:
        return Requests(None, *lengths)
    if task.arrivals == "constant":
        gaps_s = np.ones(count)
    else:
        shape = 1.0 if isinstance(task.arrivals, str) else task.arrivals
        gaps_s = gaps.gamma(shape / share, size=count) + 1e-300
    times_s = np.cumsum(gaps_s) / gaps_s.mean() / (task.request_rate * share)  # the exact rate
    return Requests(times_s - times_s[0], *lengths)


def recorded(task: ServingTask) -> Requests:
    path = Path(str(task.requests))
    try:
        stat = path.stat()
    except (OSError, ValueError) as error:
        raise ConfigError(f"requests = {task.requests!r}: cannot be read: {error}") from None
    mark_input(path)
    times_s, inputs, outputs = _read(path, stat.st_mtime_ns, stat.st_size)
    if (count := task.num_requests or len(inputs)) > len(inputs):
        raise ConfigError(f"num_requests = {count}: {path} has {len(inputs):,} requests")
    if task.mode != "rate":
        return Requests(None, inputs[:count], outputs[:count])
    if times_s is None:
        if task.request_rate is None:
            raise ConfigError(
                f"{path}: has no column {either(_COLUMNS['time'])}; give request_rate, or a mode"
            )
        return Requests(drawn(task, count, 1.0).arrival_s, inputs[:count], outputs[:count])
    times_s = times_s[:count]
    if task.request_rate is not None and times_s[-1] > 0:
        times_s = times_s * (mean_rate(times_s) / task.request_rate)
    return Requests(times_s, inputs[:count], outputs[:count])


def mean_rate(arrival_s: Array) -> float:
    return float((len(arrival_s) - 1) / arrival_s[-1]) if arrival_s[-1] else 0.0


@lru_cache(maxsize=1)
def _read(path: Path, changed_ns: int, size_bytes: int) -> Requests:
    """The other arguments make a changed file a new one."""
    table = _table(path)
    names = {kind: [x for x in table if x in known] for kind, known in _COLUMNS.items()}
    for kind, found in names.items():
        if len(found) > 1 or (kind != "time" and not found):
            raise ConfigError(
                f"{path}: needs one column {either(_COLUMNS[kind])}, and has {len(found)}"
            )
    inputs, outputs = (_tokens(path, table[names[kind][0]]) for kind in ("input", "output"))
    if not names["time"]:
        return Requests(None, inputs, outputs)
    in_ms = names["time"] == ["timestamp"] and "input_length" in table  # Mooncake's
    times_s = _seconds(path, table[names["time"][0]]) / (1e3 if in_ms else 1)
    order = np.argsort(times_s, kind="stable")
    return Requests(times_s[order] - times_s.min(), inputs[order], outputs[order])


def _table(path: Path) -> "pd.DataFrame":
    text = read_text(path, MAX_TRACE_BYTES).strip()
    if text.count("\n") + text.startswith("{") > MAX_REQUESTS:
        raise ConfigError(f"{path}: has more than the limit of {MAX_REQUESTS:,} requests; cut it")
    import pandas as pd

    try:
        if text.startswith("{"):
            known = {name for names in _COLUMNS.values() for name in names}
            lines = (json.loads(line).items() for line in io.StringIO(text) if line.strip())
            table = pd.DataFrame({k: x for k, x in y if k.strip().lower() in known} for y in lines)
        else:
            mark = max(",;\t", key=text.partition("\n")[0].count)
            table = pd.read_csv(io.StringIO(text), sep=mark, decimal="," if mark == ";" else ".")
    except (ValueError, AttributeError, RecursionError) as error:
        raise ConfigError(f"{path}: not a trace in CSV or JSON Lines: {error}".strip()) from None
    if table.empty or not isinstance(table.index[0], int | np.integer) or table.index[0]:
        raise ConfigError(f"{path}: needs a header, and under it a row for each request")
    return table.dropna(how="all").rename(columns=lambda name: str(name).strip().lower())


def _tokens(path: Path, cells: "pd.Series") -> Array:
    """A failed request is recorded with none, and still takes a step."""
    import pandas as pd

    values = pd.to_numeric(cells, errors="coerce").to_numpy(float)
    _check(path, cells, (values >= 0) & (values <= MAX_COUNT) & (values % 1 == 0), "a whole number")
    return np.asarray(np.maximum(values, 1), np.int64)


def _seconds(path: Path, cells: "pd.Series") -> Array:
    import pandas as pd

    values = pd.to_numeric(cells, errors="coerce")
    if values.isna().all():
        dates = pd.to_datetime(cells, errors="coerce", format="ISO8601", utc=True)
        values = (dates - dates.min()).dt.total_seconds()
    times_s = values.to_numpy(float)
    _check(path, cells, np.isfinite(times_s), "seconds, or a date such as 2024-05-10 18:00:01.25")
    return np.asarray(times_s)


def _check(path: Path, cells: "pd.Series", good: Array, rule: str) -> None:
    if not good.all():
        row = int(good.argmin())
        cell = str(cells.iloc[row])[:40]
        raise ConfigError(f"{path}: request {row + 1}: {cells.name} = {cell}: must be {rule}")
