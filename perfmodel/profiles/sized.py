"""The GEMMs and collectives whose sizes a trace records, with their times.

A collective's kernel also waits for the last rank to arrive. That rank waits least, so each run
takes the least time of any rank. From one rank alone, the lower quartile of the runs stands in.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast, get_args

import numpy as np
import pandas as pd

from perfmodel.arrays import integer, scalar
from perfmodel.constants import Constants
from perfmodel.costs.collectives import Collectives
from perfmodel.costs.datasheet import roofline_s
from perfmodel.costs.kernels import matmul_s
from perfmodel.operations import Axis, Collective, CollectiveKind, Gemm, Group
from perfmodel.profiles.activity import COMMUNICATION
from perfmodel.profiles.recording import Recording
from perfmodel.systems.cluster import System

_PRICED = get_args(CollectiveKind)[:4]  # a send has no size that both ends agree on
_COLUMNS = ("operation", "dtype", "shape", "count", "time_s", "each_s", "curve_s", "datasheet_s")


class Timed(NamedTuple):
    op: Gemm | Collective
    dtype: str
    runs: float  # in a step
    time_s: float  # of all of them, as recorded
    each_s: float  # a GEMM's away from collectives, if it ever is; a collective's less its waits
    all_ranks: bool = True  # of its group were profiled


def timed_gemms(trace: Recording) -> list[Timed]:
    """Return each distinct product, the longest in all first."""
    kernels = trace.launched.kernels
    rows = kernels[(kernels["shape"].map(len) == 4) & (kernels["dtype"] != "")]
    # One operator may launch several kernels; if any is tf32, which sorts last, the product is.
    how = {"time_s": "sum", "overlapped": "any", "dtype": "max", "shape": "first"}
    found = []
    for (dtype, (count, m, n, k)), calls in (
        rows.groupby("call").agg(how).groupby(["dtype", "shape"])
    ):
        clear = calls if calls["overlapped"].all() else calls[~calls["overlapped"]]
        time_s, each_s = float(calls["time_s"].sum()) / trace.steps, float(clear["time_s"].mean())
        if min(count, m, n, k, each_s) > 0:
            op = Gemm("gemm", m, n, k, dtype, count=count)
            found.append(Timed(op, dtype, len(calls) / trace.steps, time_s, each_s))
    return sorted(found, key=lambda each: -each.time_s)


def timed_collectives(traces: Sequence[Recording], system: System) -> list[Timed]:
    """Return each distinct collective of the first trace that `system` has the ranks for."""
    (own, *others), steps = map(_collectives_s, traces), traces[0].steps
    found, world = [], min(traces[0].world_size or system.num_devices, system.num_devices)
    for key, times_s in own.items():
        kind, dtype, (stated, size_bytes), stride = key
        ranks = stated or min(world, integer(system.node_ranks))  # symmetric memory spans one node
        if kind not in _PRICED or ranks < 2 or not size_bytes or world % (ranks * stride):
            continue
        peers = [x[key] for x in others if len(x.get(key, ())) == len(times_s)]
        least_s = np.min([times_s, *peers], axis=0)
        all_ranks = bool(len(peers) + 1 >= ranks)
        each_s = float(np.quantile(least_s, 0.5 if all_ranks else 0.25))
        group = Group((Axis(ranks, stride),), world)
        op = Collective(kind, cast(CollectiveKind, kind), "", group, size_bytes)
        op = op if stated else replace(op, library="custom")
        if each_s > 0:
            sums = len(times_s) / steps, sum(times_s) / steps
            found.append(Timed(op, dtype, *sums, each_s, all_ranks))
    return sorted(found, key=lambda each: -each.time_s)


def _collectives_s(trace: Recording) -> dict[tuple[str, str, tuple[int, int], int], list[float]]:
    kernels = trace.launched.kernels
    rows = kernels[(kernels["kind"] == COMMUNICATION) & (kernels["shape"].map(len) == 2)]
    groups = rows.groupby(["collective", "dtype", "shape", "stride"])["time_s"]
    return {key: times_s.tolist() for key, times_s in groups}


def beside_curves(timed: Sequence[Timed], system: System, constants: Constants) -> pd.DataFrame:
    """Return each one's time beside that of its curve and of the datasheet."""
    collectives, gpu, rows = Collectives(system, constants), system.gpu, []
    for op, dtype, runs, time_s, each_s, _ in timed:
        if isinstance(op, Collective):
            priced_s = collectives.transfer(op).time_s, collectives.wire_s(op)
        elif gpu.supports(dtype):
            priced_s = matmul_s(op, gpu, constants), roofline_s(op, gpu)
        else:
            priced_s = np.nan, np.nan
        shape = tuple(map(int, op.shape))
        rows.append((op.name, dtype, shape, runs, time_s, each_s, *map(scalar, priced_s)))
    table = pd.DataFrame(rows, columns=_COLUMNS).sort_values("time_s", ascending=False)
    return table.reset_index(drop=True).assign(
        over_curve=lambda found: found["each_s"] / found["curve_s"],
        of_datasheet=lambda found: found["datasheet_s"] / found["each_s"],
    )
