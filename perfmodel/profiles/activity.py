"""A GPU's activity as a table, and the time that it fills.

A kernel is joined to its launch by its correlation, and the launch to the operator that was running
on that thread. Streams overlap, so every time is the length of a union of intervals.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from perfmodel.arrays import Array
from perfmodel.profiles.events import GPU_COLUMNS, LAUNCH_COLUMNS, OPERATOR_COLUMNS, Events
from perfmodel.profiles.names import Sizes, meaning
from perfmodel.results.breakdown import KERNELS

COMMUNICATION, COPY = "communication", "copy"
LONG_GAP_S = 5e-3  # no launch takes this long: the host was waiting, or doing something else
_STRAY_SHARE = 1e-3  # of the GPU's busy time
_STRAY_GAP = 0.25  # of the window that remains


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Step:
    """Where one GPU's time goes in the mean step. The four parts after the first add up to it."""

    step_time_s: float
    compute_s: float
    exposed_comm_s: float
    exposed_copy_s: float
    idle_s: float
    comm_s: float  # hidden or not
    long_gaps_s: float  # of the idle time, that in gaps of over 5 ms
    compute_by_kind_s: dict[str, float]
    kernels: pd.DataFrame = field(repr=False)  # a row for each run of one, in all steps

    @property
    def breakdown_s(self) -> dict[str, float]:
        """The parts of the step, which add up to it."""
        waits = {"exposed communication": self.exposed_comm_s, "copies": self.exposed_copy_s}
        return self.compute_by_kind_s | waits | {"idle": self.idle_s}


def frame(numbers: "array[float]", columns: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(np.asarray(numbers).reshape(-1, len(columns)), columns=list(columns))


def activity(events: Events) -> pd.DataFrame:
    """Return the kernels and copies by their starts. Those of one operator share a `call`."""
    gpu = frame(events.gpu, GPU_COLUMNS).sort_values("start_us", kind="stable", ignore_index=True)
    launches = frame(events.launches, LAUNCH_COLUMNS).drop_duplicates("correlation")
    operators = frame(events.operators, OPERATOR_COLUMNS)
    launch = pd.Index(launches["correlation"]).get_indexer(gpu["correlation"])
    call = np.append(_running(operators, launches), -1)[launch]
    inherited = np.append(operators["sizes"], 0)[call]
    place = np.where(gpu["sizes"] > 0, gpu["sizes"], inherited).astype(int)
    name, names, sizes = gpu["name"].to_numpy(int), list(events.names), list(events.sizes)
    pairs, pair = np.unique(name * len(sizes) + place, return_inverse=True)
    rows = [_described(names[x // len(sizes)], sizes[x % len(sizes)]) for x in pairs]
    table = pd.DataFrame(rows, columns=["name", "kind", *Sizes._fields], dtype=object).iloc[pair]
    return table.reset_index(drop=True).assign(
        kind=lambda found: found["kind"].where(gpu["copy"] == 0, COPY),
        start_s=(gpu["start_us"] - gpu["start_us"].iloc[0]) * 1e-6,
        time_s=gpu["time_us"] * 1e-6,
        stream=gpu["stream"].astype(int),
        device=gpu["device"].astype(int),
        call=call,
        launched=launch >= 0,
    )


def _running(operators: pd.DataFrame, launches: pd.DataFrame) -> Array:
    """Return the row of the operator that each launch lies in, or -1. Of nested ones, the inner."""
    found, at_us = np.full(len(launches), -1), launches["start_us"].to_numpy()
    for thread, own in operators.sort_values("start_us").groupby("thread"):
        starts_us, rows = own["start_us"].to_numpy(), own.index.to_numpy()
        ends_us = starts_us + own["time_us"].to_numpy()
        furthest_us = np.maximum.accumulate(ends_us)
        outer = np.maximum.accumulate(np.where(ends_us == furthest_us, np.arange(len(own)), 0))
        last = np.searchsorted(starts_us, at_us, side="right") - 1
        chosen = np.where(at_us <= ends_us[last], last, outer[last])
        inside = (launches["thread"].to_numpy() == thread) & (last >= 0)
        found = np.where(inside & (at_us <= ends_us[chosen]), rows[chosen], found)
    return found


def _described(name: str, sizes: Sizes) -> tuple[object, ...]:
    kind = meaning("kernels", name) or "elementwise"
    if kind == COMMUNICATION:
        known = sizes if sizes.collective else Sizes(collective=meaning("collectives", name))
        return name, kind, *known
    if sizes.collective:  # such as a copy into its buffer
        return name, kind, *Sizes(sizes.operator)
    if sizes.dtype == "fp32" and meaning("tensor_cores", name):
        sizes = sizes._replace(dtype="tf32")
    return name, meaning("operators", sizes.operator) or kind, *sizes


def _gaps_s(rows: pd.DataFrame) -> Array:
    """Return how long nothing ran before each row but the first."""
    starts_s = rows["start_s"].to_numpy()
    reached_s = np.maximum.accumulate(starts_s + rows["time_s"].to_numpy())
    return np.asarray(np.maximum(starts_s[1:] - reached_s[:-1], 0))


def _window_s(rows: pd.DataFrame) -> float:
    return float((rows["start_s"] + rows["time_s"]).max() - rows["start_s"].iloc[0])


def _union_s(rows: pd.DataFrame) -> float:
    return _window_s(rows) - float(_gaps_s(rows).sum()) if len(rows) else 0.0


def without_strays(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows less any that do next to nothing, far before or after all the others."""
    gaps_s, done = _gaps_s(rows), (rows["time_s"].cumsum() / rows["time_s"].sum()).to_numpy()[:-1]
    before, after = done < _STRAY_SHARE, done > 1 - _STRAY_SHARE
    core = rows.iloc[before.sum() : len(rows) - after.sum()]
    far = gaps_s > max(_STRAY_GAP * _window_s(core), LONG_GAP_S)
    first = max(np.flatnonzero(far & before) + 1, default=0)
    return rows.iloc[first : min(np.flatnonzero(far & after) + 1, default=len(rows))]


def step_of(rows: pd.DataFrame, steps: float) -> Step:
    """Return the mean of the `steps` that some rows make up."""
    kernels = rows[rows["kind"] != COPY]
    sends = kernels["kind"] == COMMUNICATION
    compute, sending = kernels[~sends], kernels[sends]
    compute_s, running_s, busy_s = (_union_s(x) / steps for x in (compute, kernels, rows))
    # Where compute streams overlap, the kinds share the union in proportion to their sums.
    sums_s = compute.groupby(compute["kind"].replace("expert", "gemm"))["time_s"].sum()
    shares, gaps_s = sums_s / max(sums_s.sum(), 1e-30), _gaps_s(rows)
    table = kernels.drop(columns=["device", "launched"]).assign(
        start_s=kernels["start_s"] - rows["start_s"].iloc[0],
        overlapped=np.where(sends, _meets(kernels, compute), _meets(kernels, sending)),
    )
    return Step(
        step_time_s=_window_s(rows) / steps,
        compute_s=compute_s,
        exposed_comm_s=max(running_s - compute_s, 0.0),
        exposed_copy_s=max(busy_s - running_s, 0.0),
        idle_s=float(gaps_s.sum()) / steps,
        comm_s=_union_s(sending) / steps,
        long_gaps_s=float(gaps_s[gaps_s > LONG_GAP_S].sum()) / steps,
        compute_by_kind_s={x: float(shares[x] * compute_s) for x in KERNELS if x in shares},
        kernels=table.reset_index(drop=True),
    )


def _meets(rows: pd.DataFrame, others: pd.DataFrame) -> Array:
    """Return whether one of `others` is running at the middle of each row."""
    middles_s = (rows["start_s"] + rows["time_s"] / 2).to_numpy()
    reached_s = np.maximum.accumulate((others["start_s"] + others["time_s"]).to_numpy())
    last = np.searchsorted(others["start_s"], middles_s) - 1
    return np.asarray(np.append(reached_s, -np.inf)[last] > middles_s)
