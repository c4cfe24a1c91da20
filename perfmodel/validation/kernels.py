"""Tables of kernel timings as log errors and weights, for fitting and scoring the kernel costs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from perfmodel.arrays import Array, Num
from perfmodel.config import Config
from perfmodel.constants import Constants
from perfmodel.costs.kernels import attention_s, gemm_s, lookup_s, matmul_s, memory_pass_s
from perfmodel.operations import DTYPE_BYTES, Attention, Gemm, Lookup, MemoryPass
from perfmodel.systems.accelerators import Accelerator
from perfmodel.validation import columns
from perfmodel.validation.columns import ATTENTION_KERNELS, DTYPES, accelerator
from perfmodel.validation.fitting import Residuals

# Rows that share a GPU and their words: a word for each text column, an array for each size.
Rows: TypeAlias = Mapping[str, Any]

# What a benchmark's time covers, by the start of its `source`.
_PREQUANTISED = ("infersim", "aiter", "azure", "mleng")  # leaves out the input's cast
_PAGED = ("aic-",)  # takes in the write to the KV cache
_LATENT_DIM = 576  # what DeepSeek's MLA caches for a token
_ROUTING_KERNELS = 4  # top-k, sort, scatter and combine
_GROUP_WORTH = 30  # rows from one GPU in one regime err together: they count as this many at most
_GROUP_ROWS = 250  # a fit sees at most this many of them


def kernel_residuals(table: pd.DataFrame) -> Residuals:
    """log(predicted / measured) for each row of a GEMM, attention, MLA, expert or lookup table."""
    kind, table = _read(table)
    sizes = table.select_dtypes("number").columns
    words = list(table.columns.difference(sizes))
    groups = []
    for index in table.groupby(words).indices.values():
        rows = {name: table[name].iloc[index[0]] for name in words}
        rows |= {name: table[name].to_numpy(float)[index] for name in sizes}
        groups.append((index, rows, accelerator(rows["gpu"])))
    measured_s = table["time_us"].to_numpy(float) * 1e-6

    def residuals(constants: Constants) -> Array:
        shape = np.broadcast_shapes(*map(np.shape, constants.values.values()), measured_s.shape)
        predicted_s = np.empty(shape)
        for index, rows, gpu in groups:
            predicted_s[..., index] = kind.price(rows, gpu, constants)
        return np.asarray(np.log(predicted_s / measured_s))

    return residuals


def weights(table: pd.DataFrame) -> Array:
    """How many independent measurements each row counts as. GPUs, types and regimes count alike;
    within each, the shapes and kernels that real models run count most."""
    kind, table = _read(table)
    regime, relevance = kind.weigh(table)
    groups = [table["gpu"], table["dtype"].map(DTYPES), regime]
    rows = table["gpu"].groupby(groups)
    kept = rows.cumcount() % np.ceil(rows.transform("size") / _GROUP_ROWS) == 0
    worth = np.minimum(1.0, _GROUP_WORTH / kept.groupby(groups).transform("sum"))
    return np.asarray(relevance * kept * worth, float)


def _gemm_s(rows: Rows, gpu: Accelerator, constants: Constants) -> Num:
    price = matmul_s if rows["source"].startswith(_PREQUANTISED) else gemm_s
    op = Gemm("gemm", rows["m"], rows["n"], rows["k"], DTYPES[rows["dtype"]])
    return price(op, gpu, constants)


def _attention_s(rows: Rows, gpu: Accelerator, constants: Constants) -> Num:
    decode, mla = rows["phase"] == "decode", "qk_head_dim" in rows
    heads, length = rows["heads"], rows["seq_len"]
    op = Attention(
        "attention",
        rows["phase"],
        ATTENTION_KERNELS[rows["kernel"]],
        batch=rows["batch"],
        queries=1.0 if decode else length,
        keys=length,
        heads=heads,
        kv_heads=(1.0 if decode else heads) if mla else rows["kv_heads"],
        qk_dim=rows["qk_head_dim" if mla else "head_dim"],
        v_dim=rows["v_head_dim" if mla else "head_dim"],
        causal=bool(rows["causal"]),
        dtype=DTYPES[rows["dtype"]],
        kv_dtype=DTYPES[rows["kv_dtype"]],
        latent=mla and decode,
    )
    time_s = attention_s(op, gpu, constants)
    if not rows["source"].startswith(_PAGED):
        return time_s
    cached = _LATENT_DIM if mla else op.kv_heads * (op.qk_dim + op.v_dim)
    write = MemoryPass("cache", op.batch * op.queries * cached * (2 + DTYPE_BYTES[op.kv_dtype]))
    return time_s + memory_pass_s(write, gpu, constants)


def _busiest_rank(rows: Rows, constants: Constants) -> tuple[Num, Num]:
    """The experts that the busiest rank touches, and the tokens routed to them."""
    tokens, topk, experts, ep = (rows[name] for name in ("tokens", "topk", "experts", "ep"))
    local = experts / ep
    load = tokens * topk / ep
    if rows["routing"] == "balanced":
        return np.clip(load, 1, local), np.maximum(load, 1)
    skew = constants("expert_benchmark_skew")  # popularity is gamma-distributed, of this shape
    excess = constants("expert_benchmark_imbalance") * np.sqrt(np.log(ep))
    share = np.minimum(topk / experts, 1 - 1e-9)
    idle = (1 - share) * (1 - (tokens - 1) * np.log1p(-share) / skew) ** -skew
    touched = local * (1 - idle)
    touched = np.clip(touched + excess * np.sqrt(touched * idle), 1, local)
    load = load + excess * np.sqrt(load + load**2 / (skew * local))
    return touched, np.clip(load, touched, tokens * np.minimum(topk, local))


def _experts_s(rows: Rows, gpu: Accelerator, constants: Constants) -> Num:
    """One rank's gated expert layer. Every rank sees all tokens and picks out its own."""
    count, load = _busiest_rank(rows, constants)
    hidden, width, dtype = rows["hidden"], rows["intermediate"] / rows["tp"], DTYPES[rows["dtype"]]
    up = Gemm("up", load / count, 2 * width, hidden, dtype, count=count, role="expert")
    down = Gemm("down", load / count, hidden, width, dtype, count=count, role="expert")
    activation = MemoryPass("activation", 2 * 3 * width * load)
    moved = 2 * hidden * (3 * load + rows["tokens"])
    permute = MemoryPass("permute", moved, "permute", _ROUTING_KERNELS)
    gemms_s = gemm_s(up, gpu, constants) + gemm_s(down, gpu, constants)
    return gemms_s + sum(memory_pass_s(op, gpu, constants) for op in (activation, permute))


def _lookup_s(rows: Rows, gpu: Accelerator, constants: Constants) -> Num:
    """Uniform rows of a table far larger than the cache, with 8-byte indices and offsets."""
    batch, row_bytes = rows["batch"], rows["row_bytes"]
    lookups = batch * rows["pooling"]
    distinct = -np.expm1(-lookups / rows["rows"]) * rows["rows"] / lookups
    other_bytes = batch * row_bytes + 8 * (lookups + batch)
    op = Lookup(
        "rows", lookups * row_bytes, other_bytes, row_bytes, rows["op"] == "update", distinct
    )
    return lookup_s(op, gpu, constants)


def _weigh_gemm(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    usual = table["n"].between(512, 32768) & table["k"].between(512, 32768)
    # Where both are measured: Blackwell's engines run block-scaled fp8, older ones tensor-scaled.
    rival = table["dtype"] == np.where(_architecture(table) == "blackwell", "fp8", "fp8_block")
    both = (table["dtype"] == "fp8").groupby(table["gpu"]).transform("any")
    return table["m"] > 512, _favour(usual, 0.2) * _favour(~(rival & both), 0.2)


def _weigh_attention(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    decode, paged = table["phase"] == "decode", table["source"].str.startswith(_PAGED)
    if "kv_heads" in table:  # TensorRT-LLM leaves the tensor cores for larger groups
        usual = table["heads"] <= 16 * table["kv_heads"]
    else:  # Ampere's rows time a fallback; engines use a kernel that the table lacks
        usual = _architecture(table) != "ampere"
    # Training kernels are timed alone. Engines' prefill times take in rotations and casts.
    tiled = _favour(~paged, 0.5) * _favour(table["kernel"] != "trtllm", 0.25)
    tiled *= _favour(~table["kv_dtype"].str.contains("fp8"), 0.1)
    return table["phase"] + table["kernel"], tiled.where(~decode, 1.0 * usual)


def _weigh_experts(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    usual = (table["intermediate"] >= 256 * table["tp"]) & (table["tp"] * table["ep"] <= 64)
    known_load = table["routing"] == "balanced"
    # A row times seven kernels, so it says less about any one of them.
    return table["tokens"] > 512, 0.5 * _favour(usual, 0.2) * _favour(known_load, 0.3)


def _weigh_lookups(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    case = ["gpu", "op", "dtype", "row_bytes", "batch", "pooling"]
    best = table["time_us"] == table.groupby(case)["time_us"].transform("min")
    return table["op"], _favour(best, 0.1)  # recommenders run tuned kernels


def _favour(chosen: pd.Series, others: float) -> pd.Series:
    return others + (1 - others) * chosen


def _architecture(table: pd.DataFrame) -> pd.Series:
    return table["gpu"].map(lambda name: accelerator(name).architecture)


class _Kind(NamedTuple):
    price: Callable[[Rows, Accelerator, Constants], Num]
    weigh: Callable[[pd.DataFrame], tuple[pd.Series, pd.Series]]  # each row's regime and relevance


_KINDS: dict[type[Config], _Kind] = {
    columns.GemmRow: _Kind(_gemm_s, _weigh_gemm),
    columns.AttentionRow: _Kind(_attention_s, _weigh_attention),
    columns.MlaRow: _Kind(_attention_s, _weigh_attention),
    columns.ExpertRow: _Kind(_experts_s, _weigh_experts),
    columns.LookupRow: _Kind(_lookup_s, _weigh_lookups),
}


def _read(table: pd.DataFrame) -> tuple[_Kind, pd.DataFrame]:
    schema = columns.nearest(table, _KINDS)
    return _KINDS[schema], columns.timings(table.reset_index(drop=True), schema)
