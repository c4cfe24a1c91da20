"""Turn one part of a layer into its operations and the tensors it keeps for backward."""

from dataclasses import dataclass, field
from typing import Literal

from perfmodel.arrays import Num, maximum, some
from perfmodel.models.parts import Embedding, Linear, Pairwise, Part, Pointwise, Scores
from perfmodel.operations import (
    DTYPE_BYTES,
    Attention,
    Collective,
    CollectiveKind,
    Gemm,
    Group,
    Lookup,
    MemoryPass,
)
from perfmodel.tasks.recipe import Batch, Format, Recipe, Tuning
from perfmodel.tasks.schedule import Launch, Run, Step, Wait, scaled
from perfmodel.tasks.traffic import BIAS, EXPERT_BIAS, LOSS, POINTWISE, Traffic


@dataclass(frozen=True, eq=False)
class Site:
    """Where a part runs: on which tokens, and on what share of its width."""

    recipe: Recipe
    tuning: Tuning
    batch: Batch
    format: Format
    tokens: Num
    cp: Group
    role: Literal["dense", "expert", "head"] = "dense"
    share: Num = 1.0
    kv_share: Num = 1.0  # of the key and value weights
    kv_heads: Num = 1.0  # that attention runs with
    experts: Num | None = None  # that share the tokens, in a grouped GEMM


@dataclass(eq=False)
class Lowered:
    """A part on one device. Elementwise traffic stays apart, to be priced once for a layer."""

    forward: list[Step] = field(default_factory=list)
    backward: list[Step] = field(default_factory=list)
    traffic: Traffic | None = None
    unit_bytes: Num = 0.0  # of the tensor that `traffic` counts in
    kept: dict[str, Num] = field(default_factory=dict)  # bytes, by what recomputing drops them
    params: Num = 0.0
    stored_bytes: Num = 0.0
    adapter_params: Num = 0.0
    output_bytes: Num = 0.0
    scratch_bytes: Num = 0.0


def lower(part: Part, site: Site) -> Lowered:
    if isinstance(part, Linear):
        return _linear(part, site)
    if isinstance(part, Pointwise):
        return _pointwise(part, site)
    if isinstance(part, Scores):
        return _scores(part, site)
    if isinstance(part, Embedding):
        return _embedding(part, site)
    assert isinstance(part, Pairwise), "sparse tables are placed by their own plan"
    return _pairwise(part, site)


def _with_gradients(gemm: Gemm, of_weights: bool) -> list[Step]:
    """The input's gradient, and the weights' if they are trained."""
    name, m, n, k, dtype = gemm.name, gemm.m, gemm.n, gemm.k, gemm.dtype
    dgrad = Gemm(f"{name} dgrad", m, k, n, dtype, gemm.weight_dtype, gemm.count, gemm.role)
    wgrad = Gemm(f"{name} wgrad", k, n, m, dtype, None, gemm.count, gemm.role)
    return [Run(dgrad), Run(wgrad)] if of_weights else [Run(dgrad)]


def _linear(part: Linear, site: Site) -> Lowered:
    recipe, tuning = site.recipe, site.tuning
    width = recipe.activation_bytes
    plain = "tf32" if site.format.compute == "tf32" else recipe.activation_dtype
    compute, stored = site.format if part.quantised else Format(plain, recipe.activation_dtype)
    rows = (site.batch.source_tokens if part.on_source else site.tokens) * part.rows_per_token
    n: Num = part.outputs
    k: Num = part.depth
    if part.split == "column":
        n = (part.outputs - part.kv_outputs) * site.share
        n = n + part.kv_outputs * site.kv_share if part.kv_outputs else n
    elif part.split == "row":
        k = k * site.share

    weight_only = stored if DTYPE_BYTES[stored] < DTYPE_BYTES[compute] else None
    count = 1.0 if site.experts is None else site.experts
    m = rows if site.experts is None else rows / maximum(count, 1e-9)
    role = "convolution" if part.taps > 1 else site.role
    gemm = Gemm(part.name, m, n, k, compute, weight_only, count, role)

    weights = n * k
    times = 1 / site.batch.source_reuse if part.on_source else 1.0
    lowered = Lowered([Run(gemm, times)], output_bytes=rows * n * width)
    lowered.params = (0.0 if part.tied else weights) + (n if part.bias else 0.0)
    lowered.stored_bytes = lowered.params * DTYPE_BYTES[stored]
    if not tuning.backward:
        return lowered
    computes_wgrad = tuning.weights or recipe.conventions.frozen_backward
    lowered.backward = _with_gradients(gemm, computes_wgrad)
    inputs = rows * (k * part.groups / part.taps)
    if part.bias and site.experts is not None:
        lowered.traffic, lowered.unit_bytes = EXPERT_BIAS, lowered.output_bytes
    elif part.bias and tuning.weights:
        lowered.traffic, lowered.unit_bytes = BIAS, lowered.output_bytes
    adapted = tuning.adapters and _add_adapters(part, site, gemm, lowered)
    if tuning.weights or adapted:
        in_fp8 = compute == "fp8" and recipe.conventions.keeps_fp8_inputs
        lowered.kept["input"] = inputs * (1.0 if in_fp8 else width)
    return lowered


def adapter_targets(part: Linear, targets: tuple[str, ...]) -> list[int]:
    """The outputs of each matrix stored in `part` that gets a LoRA adapter."""
    matrices = part.fuses or ((part.name, part.outputs),)
    return [size for name, size in matrices if (name in targets if targets else part.quantised)]


def _add_adapters(part: Linear, site: Site, base: Gemm, lowered: Lowered) -> bool:
    rank, dtype = site.recipe.lora_rank, site.recipe.activation_dtype
    outputs = adapter_targets(part, site.recipe.lora_targets)
    for size in outputs:
        n = base.n * (size / part.outputs)
        down = Gemm(f"{part.name} lora down", base.m, rank, base.k, dtype, count=base.count)
        up = Gemm(f"{part.name} lora up", base.m, n, rank, dtype, count=base.count)
        # Scale the adapter's output and add it; in backward, add up the two input gradients.
        moved = base.m * base.count * site.recipe.activation_bytes
        lowered.forward += [
            Run(down),
            Run(up),
            Run(MemoryPass("lora add", moved * 5 * n, kernels=2)),
        ]
        lowered.backward += [
            *_with_gradients(up, True),
            *_with_gradients(down, True),
            Run(MemoryPass("lora add", moved * (2 * n + 3 * base.k), kernels=2)),
        ]
        lowered.adapter_params = lowered.adapter_params + rank * (base.k + n)
    return bool(outputs)


def _pointwise(part: Pointwise, site: Site) -> Lowered:
    recipe = site.recipe
    if part.kind == "dropout" and not (recipe.loss and recipe.conventions.dropout):
        return Lowered()
    traffic = LOSS[recipe.loss] if part.kind == "loss" else POINTWISE[recipe.fusion][part.kind]
    size = site.tokens * site.share * (part.width * recipe.activation_bytes)
    lowered = Lowered(traffic=traffic, unit_bytes=size, params=part.params)
    lowered.stored_bytes = part.params * recipe.activation_bytes
    if traffic.kept and (site.tuning.backward or part.kind == "loss"):
        tag = "logits" if part.kind == "loss" else "pointwise"
        lowered.kept[tag] = size * traffic.kept
    return lowered


def _scores(part: Scores, site: Site) -> Lowered:
    recipe, cp = site.recipe, site.cp.size
    heads, kv_heads = part.heads * site.share, site.kv_heads
    query_bytes = site.tokens * heads * (part.qk_dim * recipe.activation_bytes)
    output_bytes = query_bytes * (part.v_dim / part.qk_dim)
    kv_tokens = site.batch.source_tokens if part.cross else site.tokens
    kv_bytes = kv_tokens * kv_heads * ((part.qk_dim + part.v_dim) * recipe.activation_bytes)

    lowered = Lowered(output_bytes=output_bytes)
    by_heads = recipe.cp_kind == "all_to_all"  # else a rank takes a share of the queries
    if by_heads:
        heads, kv_heads = heads / cp, maximum(kv_heads / cp, 1)
    # A ring runs a kernel for each rank's keys. Otherwise this is a share of one large kernel.
    pieces = cp if recipe.cp_kind == "ring" and part.window is None else 1
    for sequences in site.batch.sequences:
        absorbed = bool(part.latent_dim) and sequences.phase == "decode"
        op = Attention(
            f"attention {sequences.phase}" if len(site.batch.sequences) > 1 else "attention",
            sequences.phase,
            recipe.attention,
            sequences.batch,
            sequences.queries / pieces,
            (site.batch.source_len if part.cross else sequences.keys) / pieces,
            heads,
            1 if absorbed else kv_heads,
            part.latent_dim if absorbed else part.qk_dim,
            part.latent_dim - part.rope_dim if absorbed else part.v_dim,
            part.causal,
            part.window,
            recipe.activation_dtype,
            recipe.kv_dtype or recipe.activation_dtype,
            absorbed,
        )
        # A bias from relative positions is added to the scores, so they must exist in memory.
        if recipe.attention == "unfused" or part.position_products:
            _add_unfused(op, part, site, lowered)
        else:
            lowered.forward.append(Run(op))
            gradient = {**vars(op), "name": "attention backward", "phase": "backward"}
            lowered.backward.append(Run(Attention(**gradient)))
    lowered.kept["latent qkv" if part.latent_dim else "qkv"] = query_bytes + kv_bytes
    if some(cp > 1):
        if not by_heads:
            times = pieces * pieces / cp
            lowered.forward = scaled(lowered.forward, times)
            lowered.backward = scaled(lowered.backward, times)
            lowered.kept["scores"] = lowered.kept.get("scores", 0.0) * times
        _add_context_exchange(site, lowered, query_bytes, kv_bytes)
    return lowered


def _add_unfused(op: Attention, part: Scores, site: Site, lowered: Lowered) -> None:
    """Two batched matmuls round a softmax, over the whole square whatever the mask."""
    recipe = site.recipe
    dtype = site.format.compute if site.format.compute == "tf32" else recipe.activation_dtype
    count = op.batch * op.heads
    products = [
        Gemm("scores", op.queries, op.keys, op.qk_dim, dtype, count=count, role="scores"),
        Gemm("values", op.queries, op.v_dim, op.keys, dtype, count=count, role="scores"),
    ]
    table = POINTWISE[recipe.fusion]
    passes = [table["softmax"]]
    if part.dropout and recipe.loss and recipe.conventions.dropout:
        passes.append(POINTWISE["eager"]["dropout"]._replace(kept=1.5))  # its mask and its output
    if part.position_products:
        passes.append(table["residual"])
    forward, backward, kept, kernels = map(sum, zip(*passes, strict=True))
    size = count * op.queries * op.keys * recipe.activation_bytes
    # Heads are moved to the front and back again: Q, K, V and the output are each copied once.
    copies = 8 * count * op.queries * op.qk_dim * recipe.activation_bytes
    for gemm, times in zip(products, (1 + part.position_products, 1.0), strict=True):
        lowered.forward.append(Run(gemm, times))
        lowered.backward += scaled(_with_gradients(gemm, True), times)
    for steps, moved in ((lowered.forward, forward), (lowered.backward, backward)):
        steps.append(Run(MemoryPass("softmax", size * moved + copies, "softmax", kernels + 4)))
    lowered.kept["scores"] = lowered.scratch_bytes = size * kept


def _add_context_exchange(site: Site, lowered: Lowered, query_bytes: Num, kv_bytes: Num) -> None:
    cp, kind = site.cp.size, site.recipe.cp_kind

    def over_cp(name: str, how: CollectiveKind, size_bytes: Num) -> Collective:
        return Collective(name, how, "cp", site.cp, size_bytes, ring=how == "send_recv")

    if kind == "ring":
        # Keys and values go round under the kernels; backward sends their gradients too.
        send = over_cp("kv ring", "send_recv", kv_bytes)
        merge = Run(MemoryPass("merge ring steps", 4 * lowered.output_bytes, kernels=4), cp - 1)
        done = Wait("cp", "cp")
        lowered.forward = [Launch(send, "cp", cp - 1), *lowered.forward, merge, done]
        lowered.backward = [Launch(send, "cp", 2 * (cp - 1)), *lowered.backward, merge, done]
    elif kind == "all_to_all":
        inward = Run(over_cp("qkv by heads", "all_to_all", query_bytes + kv_bytes))
        outward = Run(over_cp("output by tokens", "all_to_all", lowered.output_bytes))
        moved = 4 * (query_bytes + kv_bytes + lowered.output_bytes) * (cp > 1)
        reorder = Run(MemoryPass("reorder heads", moved, kernels=8))
        lowered.forward = [inward, *lowered.forward, outward, reorder]
        lowered.backward = [outward, *lowered.backward, inward, reorder]
        lowered.kept["exchanged"] = lowered.output_bytes * (cp > 1)
    else:
        gather = Run(over_cp("kv gather", "all_gather", kv_bytes * cp))
        scatter = Run(over_cp("kv gradient", "reduce_scatter", kv_bytes * cp))
        gathered = 2 * kv_bytes * cp * (cp > 1)  # with their gradients
        lowered.scratch_bytes = lowered.scratch_bytes + gathered
        lowered.forward = [gather, *lowered.forward]
        lowered.backward = [gather, *lowered.backward, scatter]


def _embedding(part: Embedding, site: Site) -> Lowered:
    width = DTYPE_BYTES[site.format.stored]
    row_bytes = part.width * width
    size = site.tokens * row_bytes
    params = part.params * (site.share if part.split else 1.0)
    return Lowered(
        [Run(Lookup("lookup", size, size, row_bytes))],
        [Run(Lookup("lookup gradient", size, size, row_bytes, update=True))],
        params=params,
        stored_bytes=params * width,
    )


def _pairwise(part: Pairwise, site: Site) -> Lowered:
    """Products this small are bound by reading the vectors, so they count as a memory pass."""
    vectors, products = part.features * part.width, part.features**2
    traffic = Traffic(vectors + products, 2 * vectors + products, vectors, 2)
    size = site.tokens * site.recipe.activation_bytes
    return Lowered(traffic=traffic, unit_bytes=size, kept={"pointwise": size * traffic.kept})
