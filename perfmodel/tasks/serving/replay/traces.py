"""Read a recorded trace: each request's time, input tokens, output tokens and hashes.

The unit of its times comes from the file where the file settles it: by dates, by the size of a Unix
time, by the column's name, or by the columns of a public trace. Otherwise the task must give it.
"""

import json
import re
import warnings
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from perfmodel.arrays import Array
from perfmodel.config import MAX_COUNT
from perfmodel.errors import ConfigError, either
from perfmodel.files import as_path, input_stamp, read_text
from perfmodel.spreadsheets import cell_value, column_name, column_names, read_cells
from perfmodel.tasks.serving.config import MAX_REQUESTS
from perfmodel.tasks.serving.replay.hashes import HASHES, columns_read, packed, read_prefixes
from perfmodel.tasks.serving.replay.prefixes import Prefixes

MAX_TRACE_BYTES = 2**28
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400.0}  # in each unit
_WORDS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_SPELLINGS = {x: unit for unit, word in _WORDS.items() for x in (unit, word, f"{unit}ec")}

# Ours, then Azure's, Mooncake's, BurstGPT's, Vidur's and the OpenAI API's.
_INPUTS = (
    *("input_tokens", "input_len", "contexttokens", "input_length", "request_tokens"),
    *("num_prefill_tokens", "prompt_tokens"),
)
_OUTPUTS = (
    *("output_tokens", "output_len", "generatedtokens", "output_length", "response_tokens"),
    *("num_decode_tokens", "completion_tokens"),
)
_TIME = re.compile(
    rf"(?:arrival|arrival_time|arrived_at|time|timestamp)(?:_?[(\[]?({'|'.join(_SPELLINGS)})[)\]]?)?"
)
_UNIX_TIMES_S = (1e9, 4e9)  # the years 2001 to 2096
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_UNREAD_HINTS = {
    HASHES: "a hit rate that is given, or mode decode, takes the hashes' place",
    "numimages": "for images give images_per_sample",
}


class Trace(NamedTuple):
    """Its requests are in order of arrival."""

    inputs: Array
    outputs: Array
    times: Array | None  # since the first request, in the file's own unit
    time_column: str
    unit: str | None  # a key of SECONDS, where the file settles it
    unit_note: str  # how it was settled, if a reader might doubt it
    dated: bool  # its times were dates, so no other unit is possible
    unread: tuple[str, ...]  # columns
    prefixes: Prefixes | None = None
    block_note: str = ""  # how the size of a hash's block was settled, if a reader might doubt it


def read_trace(source: str, hashed: bool = True, block_tokens: int | None = None) -> Trace:
    """Its hash_ids are read if it is to be `hashed`."""
    path = as_path(source, "requests is the path of a trace")
    stamp = input_stamp(path, f"requests = {source!r}")
    return _read(path.absolute(), path, stamp, hashed, block_tokens)


def unread_warnings(trace: Trace, source: str) -> Iterator[str]:
    if trace.unread:
        hints = "".join(f"; {_UNREAD_HINTS[x]}" for x in trace.unread if x in _UNREAD_HINTS)
        yield f"{source}: these columns are not read: {', '.join(trace.unread)}{hints}"
    if trace.block_note:
        yield f"{source}: {trace.block_note}"


@lru_cache(maxsize=1)
def _read(
    absolute: Path, path: Path, stamp: tuple[int, int], hashed: bool, block_tokens: int | None
) -> Trace:
    """`absolute` and `stamp` make another file, or a changed one, a new entry."""
    table, mark = _table(path)
    trace, order = _requests(path, table, mark)
    if not (hashed and HASHES in table):
        return trace
    prefixes, note = read_prefixes(path, table.iloc[order], trace.inputs, block_tokens)
    unread = tuple(name for name in trace.unread if name not in columns_read(table))
    return trace._replace(unread=unread, prefixes=prefixes, block_note=note)


def _requests(path: Path, table: pd.DataFrame, mark: str) -> tuple[Trace, Array]:
    """Return a trace's lengths and times, and the table's rows in order of arrival."""
    lengths = [_only_column(path, table, names) for names in (_INPUTS, _OUTPUTS)]
    inputs, outputs = (_tokens(path, table[name], mark) for name in lengths)
    clocks = [name for name in table.columns if _TIME.fullmatch(name)]
    if len(clocks) > 1:
        raise ConfigError(f"{path}: {' and '.join(clocks)} both give the times; keep one")
    unread = tuple(name for name in table.columns if name not in (*lengths, *clocks))
    if not clocks:
        return Trace(inputs, outputs, None, "", None, "", False, unread), np.arange(len(table))
    cells = table[clocks[0]]
    unit: str | None
    if dated := bool(np.isnan(_numbers(cells.dropna()[:1], mark)).any()):
        times, unit, note = _dates_s(path, cells), "s", ""
    else:
        times = _numbers(cells, mark)
        _check(path, cells, np.isfinite(times), "a number, as the first is")
        unit, note = _unit(clocks[0], times, table.columns)
    order = np.argsort(times, kind="stable")
    times = times[order] - times.min()
    return Trace(inputs[order], outputs[order], times, clocks[0], unit, note, dated, unread), order


def _table(path: Path) -> tuple[pd.DataFrame, str]:
    """Return the cells under their columns' names, and the decimal mark."""
    text = read_text(path, MAX_TRACE_BYTES)
    is_json = bool(re.match(r"\s*(\[\s*)?\{", text))
    if text.rstrip().count("\n") + is_json > MAX_REQUESTS:
        raise ConfigError(f"{path}: has more than the limit of {MAX_REQUESTS:,} requests; cut it")
    table, mark = (
        (_json_cells(text, path), ".") if is_json else read_cells(text, path, _INPUTS + _OUTPUTS)
    )
    names = column_names(table, str(path))
    # The first column may have no header: pandas and R number their rows there.
    named = [bool(name) and not name.startswith("(") for name in names]
    return table.set_axis(names, axis=1).loc[:, named].reset_index(drop=True), mark


def _json_cells(text: str, path: Path) -> pd.DataFrame:
    def plain(record: dict[str, Any]) -> dict[str, Any]:
        """Lists would fill the memory: hashes are packed, and no other is read."""
        cells = {column_name(key): value for key, value in record.items()}
        for name, value in cells.items():
            if isinstance(value, list | dict):
                cells[name] = packed(value) if name == HASHES else "[...]"
        return cells

    try:
        if text.lstrip().startswith("["):
            return pd.DataFrame(map(plain, json.loads(text)))
        return pd.DataFrame(plain(json.loads(line)) for line in text.split("\n") if line.strip())
    except (ValueError, AttributeError, RecursionError) as error:
        raise ConfigError(f"{path}: not a trace in JSON Lines: {error}") from None


def _only_column(path: Path, table: pd.DataFrame, names: tuple[str, ...]) -> str:
    present = [name for name in names if name in table]
    if len(present) != 1:
        raise ConfigError(f"{path}: needs one column {either(names)}, and has {len(present)}")
    return present[0]


def _numbers(cells: pd.Series, mark: str) -> Array:
    """Return the cells as floats, with NaN for those that are not numbers."""
    values = pd.to_numeric(cells, errors="coerce").astype(float)
    if len(spelled := cells[values.isna()].dropna()):
        read = {text: cell_value(str(text), mark) for text in spelled.unique()}
        values = values.fillna(pd.to_numeric(spelled.map(read), errors="coerce").astype(float))
    return np.asarray(values.to_numpy(float))


def _tokens(path: Path, cells: pd.Series, mark: str) -> Array:
    """Return counts of tokens. A failed request is recorded with none, and still takes a step.

    A count has no decimals, so 1,200 and 1.200 are both 1200, unless all end in three zeros.
    """
    grouped = [x for x in cells.unique() if isinstance(x, str) and _IN_THOUSANDS.fullmatch(x)]
    if grouped and cells.str.fullmatch(rf"\d+[{mark or '.'}]000").all():
        raise ConfigError(
            f"{path}: in {cells.name} = {grouped[0]} the mark may be for decimals or thousands; "
            "write whole numbers, with no separator"
        )
    plain = {text: re.sub("[.,]", "", text) for text in grouped}
    values = _numbers(cells.map(lambda cell: plain.get(cell, cell)) if plain else cells, mark)
    _check(path, cells, (values >= 0) & (values <= MAX_COUNT) & (values % 1 == 0), "a whole number")
    return np.asarray(np.maximum(values, 1), np.int64)


def _unit(column: str, times: Array, columns: Collection[str]) -> tuple[str | None, str]:
    """Return the unit of a column of numbers, or None; and a note, if it rests on an inference."""
    named = _SPELLINGS.get(_TIME.fullmatch(column)[1])  # type: ignore[index]
    for unit, word in _WORDS.items():
        if _UNIX_TIMES_S[0] <= times.min() * SECONDS[unit] < _UNIX_TIMES_S[1]:
            if named:
                return named if named == unit else None, ""
            return unit, f"{word} since 1970"
    if named:
        return named, ""
    if any(x in columns for x in ("request_tokens", "num_prefill_tokens", "chat_id")):
        return "s", ""  # BurstGPT, Vidur and Qwen-Bailian
    if column == "timestamp" and "input_length" in columns and (times % 1 == 0).all():
        return "ms", "" if "hash_ids" in columns else "milliseconds, as Mooncake's is"
    return None, ""


def _dates_s(path: Path, cells: pd.Series) -> Array:
    """Return dates as seconds. The order of day and month must be plain, or make no difference."""
    texts = cells.astype("string")
    readings = [pd.to_datetime(texts, errors="coerce", format="ISO8601", utc=True)]
    if readings[0].isna().all():
        with warnings.catch_warnings(action="ignore"):  # that 16/11 cannot have its month first
            layouts = {guess_datetime_format(texts.dropna().iloc[0], x) for x in (False, True)}
        for layout in filter(None, layouts):
            readings.append(pd.to_datetime(texts, errors="coerce", format=layout, utc=True))
    fullest = max(readings, key=lambda dates: dates.count())
    rule = "a number, or a date such as 2024-05-10 18:00:01.25"
    _check(path, cells, fullest.notna().to_numpy(), rule)
    times_s, *others = (
        (dates - dates.min()).dt.total_seconds().to_numpy(float)
        for dates in readings
        if dates.notna().all()
    )
    if any((other != times_s).any() for other in others):
        raise ConfigError(
            f"{path}: {cells.name} = {texts.iloc[0]} may have the day or the month first; write "
            "dates as 2024-05-10 18:00:01.25"
        )
    if (fullest == fullest.dt.floor("min")).all() and fullest.duplicated().any():
        raise ConfigError(
            f"{path}: {cells.name} has no seconds, which spreadsheets drop, so each minute's "
            "requests would arrive at once; save the seconds, or delete it and give request_rate"
        )
    return np.asarray(times_s)


def _check(path: Path, cells: pd.Series, good: Array, rule: str) -> None:
    if not good.all():
        row = int(good.argmin())
        cell = "(empty)" if pd.isna(cells.iloc[row]) else str(cells.iloc[row])[:40]
        raise ConfigError(f"{path}: request {row + 1}: {cells.name} = {cell}: must be {rule}")
