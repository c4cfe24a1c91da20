"""The errors of measured collectives under given constants."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd

from perfmodel.arrays import Array, scalar
from perfmodel.config import parse, with_arrays
from perfmodel.constants import Constants
from perfmodel.costs.algorithms import reached
from perfmodel.costs.collectives import Collectives
from perfmodel.errors import ConfigError, suggest
from perfmodel.operations import DTYPE_BYTES, Axis, Collective, CollectiveKind, Group
from perfmodel.systems.cluster import System
from perfmodel.validation import nccl_tests
from perfmodel.validation.fitting import Residuals

_KINDS = {kind: kind for kind in get_args(CollectiveKind)}
_KERNELS = {
    "deepep-normal": "deepep",
    "deepep-low-latency": "deepep_low_latency",
    "trtllm-nvlink": "deepep",  # it too sends a token once to each rank that the token reaches
}
# The sizes of one sweep are not independent, nor are the sweeps of one source.
_WORTH_OF_SWEEP = 4.0
_SWEEP_KEYS = ("source", "gpu", "op", "library", "kernel", "num_gpus", "num_nodes")


class _Timings(NamedTuple):
    rows: Array
    op: Collective
    system: System


def collective_residuals(table: pd.DataFrame) -> Residuals:
    """Log errors of rows with `gpu`, `op`, `num_gpus`, `size_bytes` and `time_us`, and optionally
    `library`, `gpus_per_domain` and `nic_gbps_per_gpu`. `gpu` is a name or a datasheet."""
    custom = table.get("library", pd.Series("", table.index)).astype(str).str.endswith("custom")
    batches = _batches(
        table,
        kinds=_translated(table, "op", _KINDS),
        libraries=np.where(custom, "custom", "nccl").tolist(),
        copies=np.ones(len(table)),
        size_bytes=_numbers(table, "size_bytes"),
        per_node=_numbers(table, "gpus_per_domain", optional=True),
    )
    return _residuals(batches, _numbers(table, "time_us") * 1e-6)


def dispatch_residuals(table: pd.DataFrame) -> Residuals:
    """Log errors of expert dispatch and combine: rows with `gpu`, `kernel`, `dtype`, `num_gpus`,
    `num_nodes`, `tokens_per_gpu`, `hidden`, `topk`, and `time_us` or `reported_gbytes_per_s`."""
    ranks, nodes, copies = (_numbers(table, key) for key in ("num_gpus", "num_nodes", "topk"))
    values = _numbers(table, "tokens_per_gpu") * copies * _numbers(table, "hidden")
    size_bytes = values * _translated(table, "dtype", DTYPE_BYTES)
    # DeepEP's rates count a token once for each node it reaches, or each rank within one node.
    counted_bytes = size_bytes * reached(np.where(nodes > 1, nodes, ranks), copies)
    from_rate_s = counted_bytes / _numbers(table, "reported_gbytes_per_s", optional=True) / 1e9
    time_s = _numbers(table, "time_us", optional=True) * 1e-6
    batches = _batches(
        table,
        kinds=["all_to_all"] * len(table),
        libraries=_translated(table, "kernel", _KERNELS),
        copies=copies,
        size_bytes=size_bytes,
        per_node=np.full(len(table), np.nan),
    )
    return _residuals(batches, np.where(np.isnan(time_s), from_rate_s, time_s))


def weights(table: pd.DataFrame) -> Array:
    """How many independent measurements each row counts as. A sweep of sizes counts as a few, and
    a source as the square root of its sweeps, so that no one machine decides the fit."""
    keys = table.reindex(columns=list(_SWEEP_KEYS)).map(str)
    sweep = keys.groupby(list(_SWEEP_KEYS)).ngroup()
    rows = sweep.map(sweep.value_counts())
    sweeps = sweep.groupby(keys["source"]).transform("nunique")
    return np.asarray(np.minimum(_WORTH_OF_SWEEP / rows, 1) / np.sqrt(sweeps), dtype=float)


def _residuals(batches: Sequence[_Timings], measured_s: Array) -> Residuals:
    def residuals(constants: Constants) -> Array:
        times = [Collectives(system, constants).transfer(op).time_s for _, op, system in batches]
        settings = np.broadcast_shapes(*(np.shape(time)[:-1] for time in times))
        predicted = np.empty((*settings, len(measured_s)))
        for batch, time_s in zip(batches, times, strict=True):
            predicted[..., batch.rows] = time_s
        # A collective of one rank is priced at nothing, and so says nothing.
        return np.asarray(np.log(np.where(predicted > 0, predicted, measured_s) / measured_s))

    return residuals


def _batches(
    table: pd.DataFrame,
    kinds: Sequence[Any],
    libraries: Sequence[Any],
    copies: Array,
    size_bytes: Array,
    per_node: Array,
) -> list[_Timings]:
    """A batch for each GPU and kind of collective. Unknown rates and sizes are the GPU's usual."""
    ranks, nic = _numbers(table, "num_gpus"), _numbers(table, "nic_gbps_per_gpu", optional=True)
    per_host = np.ceil(ranks / _numbers(table, "num_nodes", optional=True))
    gpus = _column(table, "gpu").tolist()
    cases: dict[tuple[Any, ...], list[int]] = {}
    for row, case in enumerate(zip(map(repr, gpus), kinds, libraries, copies, strict=True)):
        cases.setdefault(case, []).append(row)
    batches = []
    for (_, kind, library, copy_count), members in cases.items():
        rows = np.array(members)
        system = parse(System, {"gpu": gpus[members[0]], "num_devices": 1}, "table")
        gpu, sizes = system.gpu, per_node[rows]
        if gpu.gpus_per_host is None:  # a host is a scale-up domain
            sizes = np.where(np.isnan(sizes), per_host[rows], sizes)
        sizes = np.nan_to_num(sizes, nan=gpu.scaleup_domain)
        rates = np.nan_to_num(nic[rows], nan=scalar(gpu.default_nic_gbps))
        keys = {"num_devices": ranks[rows], "gpus_per_node": sizes, "nic_gbps_per_gpu": rates}
        group = Group((Axis(ranks[rows], 1),), ranks[rows])
        op = Collective(kind, kind, "", group, size_bytes[rows], library, int(copy_count), True)
        batches.append(_Timings(rows, op, with_arrays(system, keys)))
    return batches


def _column(table: pd.DataFrame, key: str) -> pd.Series:
    if key not in table:
        raise ConfigError(f"the table needs a column '{key}'")
    return table[key]


def _numbers(table: pd.DataFrame, key: str, optional: bool = False) -> Array:
    cells = table.get(key, pd.Series(np.nan, table.index)) if optional else _column(table, key)
    values = np.asarray(pd.to_numeric(cells, errors="coerce"), dtype=float)
    wrong = ~((values > 0) & np.isfinite(values)) & ~(optional & cells.isna().to_numpy())
    if wrong.any():
        raise ConfigError(f"the table has {key} = {cells[wrong].iloc[0]}: must be a number above 0")
    return values


def _translated(table: pd.DataFrame, key: str, known: Mapping[str, Any]) -> list[Any]:
    cells = _column(table, key).tolist()
    for cell in dict.fromkeys(cells):
        if cell not in known:
            raise ConfigError(f"the table has {key} = {cell!r}: {suggest(cell, known)}")
    return [known[cell] for cell in cells]


def read_nccl_tests(path: str | os.PathLike[str], system: System) -> pd.DataFrame:
    """What nccl-tests printed on `system`, as a table for `collective_residuals`."""
    rows = [
        {
            "gpu": system.given()["gpu"],
            "op": test.kind,
            "library": "nccl",
            "num_gpus": test.ranks,
            "num_nodes": test.hosts or math.ceil(test.ranks / scalar(system.node_size)),
            "nic_gbps_per_gpu": scalar(system.nic_bytes_per_s) * 8 / 1e9,
            "size_bytes": line.size_bytes,
            "time_us": line.time_us,
            "source": Path(path).name,
            "gpus_per_domain": _domain_size(test, system),
        }
        for test in nccl_tests.read(Path(path), int(system.num_devices))
        for line in test.lines
    ]
    return pd.DataFrame(rows)


def _domain_size(test: nccl_tests.Test, system: System) -> int:
    """A test may use only some GPUs of each host."""
    size = int(scalar(system.node_size))
    if test.hosts and system.gpu.gpus_per_host is None:
        return min(size, math.ceil(test.ranks / test.hosts))
    return size
