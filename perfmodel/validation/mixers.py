"""Timings of scans and of whole sparse attention modules, in the columns that AIConfigurator
publishes. Each row is priced through the lowering of what it times."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from perfmodel.arrays import Array, Num
from perfmodel.config import Config
from perfmodel.constants import Constants
from perfmodel.costs import kernels
from perfmodel.costs.mixers import mixer_s
from perfmodel.frameworks.conventions import conventions
from perfmodel.lowering.data_parallel import CommPolicy
from perfmodel.lowering.layer import lower_layer
from perfmodel.lowering.options import Batch, Format, Gradients, Sequences, serving_options
from perfmodel.models import mixers
from perfmodel.models.layers import latent_attention
from perfmodel.models.parts import Indexer, Part, Scan, ShortConv
from perfmodel.models.structure import Layer, Model
from perfmodel.operations import Gemm, MemoryPass, Recurrence, Selection, SparseAttention
from perfmodel.parallel.layout import Layout, Plan
from perfmodel.program import Step, operations
from perfmodel.systems.accelerators import Accelerator
from perfmodel.systems.cluster import load_system
from perfmodel.validation import columns
from perfmodel.validation.columns import DTYPES, SCAN_KERNELS, accelerator, attention_modules
from perfmodel.validation.fitting import Residuals

_LOADS = ("batch_size", "seq_len", "isl", "step", "time_us")  # rows of one layer differ in these
_GROUP_WORTH = 30  # rows from one GPU in one phase err together: they count as this many at most
_ON_FLOOR = 1.25  # a time within this ratio of the host's is mostly the host's
_THREE_CALLS = "causal_conv1d_fn_qkv3"  # its time is the host's, and that of copies between them


def mixer_residuals(table: pd.DataFrame) -> Residuals:
    """log(predicted / measured) for each row."""
    schema, table = _read(table)
    groups = []
    for index in table.groupby(list(table.columns.difference(_LOADS))).indices.values():
        rows = table.iloc[index[:1]].to_dict("records")[0]
        rows |= {name: table[name].to_numpy(float)[index] for name in _LOADS if name in table}
        groups.append((index, _lowered(_LAYERS[schema](rows), rows), accelerator(rows["gpu"])))
    measured_s = table["time_us"].to_numpy(float) * 1e-6

    def residuals(constants: Constants) -> Array:
        shape = np.broadcast_shapes(*map(np.shape, constants.values.values()), measured_s.shape)
        predicted_s = np.empty(shape)
        for index, steps, gpu in groups:
            predicted_s[..., index] = _device_s(steps, gpu, constants)
        return np.asarray(np.log(predicted_s / measured_s))

    return residuals


def weights(table: pd.DataFrame) -> Array:
    """How many independent measurements each row counts as: none, if it times the host."""
    table = _read(table)[1]
    kept = ~times_the_host(table)
    rows = kept.groupby([table["gpu"], table["phase"]]).transform("sum")
    return np.asarray(kept * _GROUP_WORTH / np.maximum(rows, _GROUP_WORTH), float)


def times_the_host(table: pd.DataFrame) -> pd.Series:
    """A module's prefill was launched eagerly if several times the tokens took no longer."""
    if "kernel_source" in table:
        return table["kernel_source"] == _THREE_CALLS
    series = [table[name] for name in ("gpu", "model", "phase")]
    near = table["time_us"] < _ON_FLOOR * table["time_us"].groupby(series).transform("min")
    tokens = (table["batch_size"] * table["isl"]).where(near).groupby(series)
    flat = tokens.transform("max") >= 4 * tokens.transform("min")
    return near & flat & (table["phase"] == "context")


def _read(table: pd.DataFrame) -> tuple[type[Config], pd.DataFrame]:
    table = columns.with_time_us(table).reset_index(drop=True)
    schema = columns.nearest(table, _LAYERS)
    return schema, columns.timings(table, schema)


def _kernels(rows: dict[str, Any], heads: int, groups: int, keys: int, values: int) -> Layer:
    """Those of a recurrent layer that the rows time."""
    convolves, rule = SCAN_KERNELS[rows["kernel_source"]]
    parts: list[Part] = []
    if convolves:
        parts.append(ShortConv(heads * values + 2 * groups * keys, rows["d_conv"]))
    if rule:
        parts.append(Scan(rule, heads, groups, keys, values, rows["chunk_size"], "fp32"))
    return Layer("attention", 1, 1, tuple(parts))


def _mamba(rows: dict[str, Any]) -> Layer:
    return _kernels(rows, rows["nheads"], rows["n_groups"], rows["d_state"], rows["head_dim"])


def _delta(rows: dict[str, Any]) -> Layer:
    sizes = "num_v_heads", "num_k_heads", "head_k_dim", "head_v_dim"
    return _kernels(rows, *(rows[name] for name in sizes))


def _module(rows: dict[str, Any]) -> Layer:
    """One GPU's heads, with all that tensor parallelism replicates."""
    sizes, heads, pooling = (
        attention_modules()[rows["model"]],
        rows["num_heads"],
        rows["compress_ratio"],
    )
    hidden, indexer = sizes["hidden"], Indexer(**sizes["indexer"])
    if own := sizes.get("latent"):
        layer = latent_attention(hidden, heads, **own)
    else:
        own, groups = sizes["compressed"], max(sizes["o_groups"] * heads // sizes["heads"], 1)
        layer = mixers.compressed_attention(hidden, heads, o_groups=groups, pooling=pooling, **own)
        if pooling != indexer.pooling:
            return layer
    indexing = mixers.indexing(hidden, own["q_rank"], indexer, weighs=True)
    return mixers.sparse(layer, indexer.top_k, indexing)


_LAYERS: dict[type[Config], Callable[[dict[str, Any]], Layer]] = {
    columns.MambaRow: _mamba,
    columns.DeltaRow: _delta,
    columns.ModuleRow: _module,
}


def _lowered(layer: Layer, rows: dict[str, Any]) -> list[Step]:
    """The layer's forward pass on one GPU."""
    plan, system = Plan(1), load_system({"gpu": rows["gpu"], "num_devices": 1})
    engine = conventions("other", None, "engine")
    policy = CommPolicy(Model(()), system, engine, Layout({}, plan, 1, 1), 2.0)
    matrices, cache = (DTYPES[rows.get(name, "bf16")] for name in ("gemm_type", "kv_cache_dtype"))
    options = serving_options(policy, "bf16", {layer.kind: Format(matrices, matrices)}, cache)
    queries = rows["isl" if "isl" in rows else "seq_len"]
    sequences = Sequences(rows["batch_size"], queries, queries + rows.get("step", 0))
    if rows["phase"] == "generation":
        sequences = sequences._replace(phase="decode")
    batch = Batch(sequences.batch * queries, (sequences,))
    return lower_layer(layer, plan, options, Gradients(), batch).forward


def _device_s(steps: Sequence[Step], gpu: Accelerator, constants: Constants) -> Num:
    time_s: Num = 0.0
    for step in operations(steps):
        if isinstance(op := step.op, Gemm):
            each_s = kernels.gemm_s(op, gpu, constants)
        elif isinstance(op, MemoryPass):
            each_s = kernels.memory_pass_s(op, gpu, constants)
        else:
            assert isinstance(op, Recurrence | Selection | SparseAttention)
            each_s = mixer_s(op, gpu, constants)
        time_s = time_s + step.times * each_s
    return time_s
