"""The errors of measured collectives under given constants."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from perfmodel.arrays import Array, scalar
from perfmodel.config import parse, with_arrays
from perfmodel.constants import Constants
from perfmodel.costs.algorithms import reached
from perfmodel.costs.collectives import Collectives
from perfmodel.errors import ConfigError
from perfmodel.operations import DTYPE_BYTES, Axis, Collective, Group
from perfmodel.systems.cluster import System
from perfmodel.validation import columns, nccl_tests
from perfmodel.validation.fitting import Residuals

# The sizes of one sweep are not independent, nor are the sweeps of one source.
_WORTH_OF_SWEEP = 4.0
_SWEEP_KEYS = ("source", "gpu", "op", "library", "kernel", "num_gpus", "num_nodes")


class _Timings(NamedTuple):
    rows: Array
    op: Collective
    system: System


def collective_residuals(table: pd.DataFrame) -> Residuals:
    """log(predicted / measured) for each row of a table of collectives."""
    table = columns.timings(table, columns.CollectiveRow)
    batches = _batches(
        table,
        kinds=table["op"].tolist(),
        libraries=table["library"].map(columns.LIBRARIES).tolist(),
        copies=np.ones(len(table)),
        size_bytes=_numbers(table, "size_bytes"),
        per_node=_numbers(table, "gpus_per_domain"),
    )
    return _residuals(batches, _numbers(table, "time_us") * 1e-6)


def dispatch_residuals(table: pd.DataFrame) -> Residuals:
    """The same for expert dispatch and combine."""
    table = columns.timings(table, columns.DispatchRow)
    ranks, nodes, copies = (_numbers(table, key) for key in ("num_gpus", "num_nodes", "topk"))
    values = _numbers(table, "tokens_per_gpu") * copies * _numbers(table, "hidden")
    size_bytes = values * table["dtype"].map(DTYPE_BYTES).to_numpy(float)
    # DeepEP's rates count a token once for each node it reaches, or each rank within one node.
    counted_bytes = size_bytes * reached(np.where(nodes > 1, nodes, ranks), copies)
    from_rate_s = counted_bytes / _numbers(table, "reported_gbytes_per_s") / 1e9
    time_s = _numbers(table, "time_us") * 1e-6
    batches = _batches(
        table,
        kinds=["all_to_all"] * len(table),
        libraries=table["kernel"].map(columns.DISPATCH_KERNELS).tolist(),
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
    ranks, nic = _numbers(table, "num_gpus"), _numbers(table, "nic_gbps_per_gpu")
    per_host = np.ceil(ranks / _numbers(table, "num_nodes"))
    gpus = table["gpu"].tolist()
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


def _numbers(table: pd.DataFrame, key: str) -> Array:
    return np.asarray(table[key], float)


def read_nccl_tests(path: Path, system: System) -> tuple[pd.DataFrame, list[str]]:
    """What nccl-tests printed on `system`, as a table for `collective_residuals`, and what in it
    was left out."""
    tests, warnings = nccl_tests.read(path, int(system.num_devices))
    for test in tests:
        racks = system.gpu.gpus_per_host and test.groups * test.ranks > system.node_size
        if racks and test.groups > 1:
            raise ConfigError(
                f"{path}: NCCL_TESTS_SPLIT made {test.groups} groups, and the output does not say "
                "which racks each spans; run it without the split"
            )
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
            "source": path.name,
            "gpus_per_domain": _domain_size(test, system),
        }
        for test in tests
        for line in test.lines
    ]
    numbers = [line.number for test in tests for line in test.lines]
    return pd.DataFrame(rows, pd.Index(numbers, name="line")), warnings


def _domain_size(test: nccl_tests.Test, system: System) -> int:
    """A test may use only some GPUs of each host."""
    size = int(scalar(system.node_size))
    if test.hosts and system.gpu.gpus_per_host is None:
        return min(size, math.ceil(test.ranks / test.hosts))
    return size
