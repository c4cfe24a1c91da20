"""The core of attention: fused, or as two matmuls round a softmax."""

from dataclasses import replace

from perfmodel.arrays import masked, maximum, minimum, some, total, where
from perfmodel.lowering.context_parallel import add_context_exchange
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.lowering.parts.elementwise import (
    KernelCounts,
    kernel_counts,
    memory_passes,
    tables_for,
)
from perfmodel.lowering.parts.gemms import gradient_gemms
from perfmodel.lowering.parts.sparse import lower_sparse
from perfmodel.models.parts import Scores
from perfmodel.operations import Attention, Gemm
from perfmodel.program import Run, scaled

# Heads are moved to the front and back again: Q, K, V and the output are each copied once.
_TRANSPOSES = KernelCounts(kernels=(4, 4), moved=(8, 8))


@lower.register
def _scores(part: Scores, context: Context) -> LoweredPart:
    context = _off_source(context) if part.off_source else context
    options, cp = context.options, context.cp.size
    # A bias from relative positions is added to the scores, so they must exist in memory.
    unfused = options.kernels.attention == "unfused" or part.position_products
    if part.is_sparse and part.is_latent and not unfused:
        return lower_sparse(part, context)
    heads, kv_heads = part.heads * context.share, context.kv_heads
    query_bytes = context.tokens * heads * (part.qk_dim * options.activation_bytes)
    output_bytes = query_bytes * (part.v_dim / part.qk_dim)
    kv_tokens = context.batch.source_tokens if part.cross else context.tokens
    kv_bytes = kv_tokens * kv_heads * ((part.qk_dim + part.v_dim) * options.activation_bytes)

    lowered = LoweredPart(output_bytes=output_bytes)
    kind = "all_gather" if part.is_sparse else options.exchanges.cp_kind  # any key may be picked
    by_heads = kind == "all_to_all"  # else a rank takes a share of the queries
    if by_heads:
        heads, kv_heads = heads / cp, maximum(kv_heads / cp, 1)
    # A ring runs a kernel for each rank's keys. Otherwise this is a share of one large kernel.
    pieces = cp if kind == "ring" and part.window is None else 1
    for sequences in context.batch.sequences:
        absorbed = part.is_latent and sequences.phase == "decode"
        op = Attention(
            context.name("attention", sequences),
            sequences.phase,
            options.kernels.attention,
            sequences.batch,
            sequences.queries / pieces,
            (context.batch.source_len if part.cross else sequences.keys) / pieces,
            heads,
            1 if absorbed else kv_heads,
            part.latent_dim if absorbed else part.qk_dim,
            part.latent_dim - part.rope_dim if absorbed else part.v_dim,
            part.causal,
            part.window or part.top_k,  # picked blocks of keys cost what a window of them does
            options.precision.activations,
            options.precision.kv_cache or options.precision.activations,
            absorbed,
            module=context.module,
        )
        if unfused:
            op = replace(op, keys=op.keys * (1 + 1 / part.pooling)) if part.pooling else op
            _add_unfused(op, part, context, lowered)
        else:
            op = _in_chunks(op, part) if part.chunked and part.causal else op
            # In rows that have no such sequences, the host launches nothing for them.
            lowered.forward.append(Run(op, masked(1.0, op.batch > 0)))
            gradient = {**vars(op), "name": "attention backward", "phase": "backward"}
            lowered.input_gradient.append(Run(Attention(**gradient)))
    copies = (
        part.heads * context.share / context.kv_heads
        if options.conventions.kernels.repeats_kv
        else 1
    )
    own_bytes = query_bytes if part.shares_cache else query_bytes + kv_bytes * copies
    lowered.saved["latent qkv" if part.is_latent else "qkv"] = own_bytes
    if some(cp > 1):
        if not by_heads:
            times = pieces * pieces / cp
            lowered.forward = scaled(lowered.forward, times)
            lowered.input_gradient = scaled(lowered.input_gradient, times)
            lowered.saved["scores"] = lowered.saved.get("scores", 0.0) * times
        add_context_exchange(context, lowered, kind, query_bytes, kv_bytes)
    if context.gradients.backward:  # it holds the gradients of the output, Q, K and V
        lowered.working_bytes = total([lowered.scratch_bytes, output_bytes, query_bytes, kv_bytes])
    return lowered


def _off_source(context: Context) -> Context:
    batch = context.batch
    tokens, less = maximum(context.tokens - batch.source_tokens, 0), batch.source_len
    sequences = tuple(
        x._replace(queries=maximum(x.queries - less, 1), keys=maximum(x.keys - less, 1))
        for x in batch.sequences
    )
    return context._replace(tokens=tokens, batch=replace(batch, sequences=sequences))


def _in_chunks(op: Attention, part: Scores) -> Attention:
    """Engines run each chunk as a sequence of its own: these have the same scores in all."""
    if op.phase == "decode":  # past the first chunk, requests are anywhere in theirs
        chunk = part.window or op.keys
        return replace(op, keys=where(op.keys > chunk, chunk / 2 + op.queries, op.keys))
    seen = part.seen(op.queries, op.keys)
    queries = minimum(op.queries, 2 * seen)
    batch = op.batch * op.queries / maximum(queries, 1e-9)
    return replace(op, batch=batch, queries=queries, keys=seen + queries / 2, window=None)


def _add_unfused(op: Attention, part: Scores, context: Context, lowered: LoweredPart) -> None:
    """Add two batched matmuls round a softmax, over the whole square whatever the mask."""
    options = context.options
    dtype = (
        context.format.compute
        if context.format.compute == "tf32"
        else options.precision.activations
    )
    count = op.batch * op.heads
    products = [
        Gemm(name, op.queries, n, k, dtype, count=count, role="scores", module=context.module)
        for name, n, k in (("scores", op.keys, op.qk_dim), ("values", op.v_dim, op.keys))
    ]
    for gemm, times in zip(products, (1 + part.position_products, 1.0), strict=True):
        lowered.forward.append(Run(gemm, times))
        lowered.input_gradient += scaled(gradient_gemms(gemm), times)

    tables = tables_for(options, options.activation_bytes)
    passes = {"softmax": kernel_counts(tables, "softmax")}
    if part.dropout and options.kernels.loss and options.conventions.kernels.dropout:
        # The next matmul saves its output, beside its own mask.
        passes["scores dropout"] = kernel_counts(("eager",), "dropout")._replace(saved=1.5)
    if part.position_products:
        passes["position bias"] = kernel_counts(tables[-2:], "residual")
    row_bytes = count * op.queries * options.activation_bytes
    work = [(name, counts, op.keys) for name, counts in passes.items()]
    for name, counts, width in (*work, ("transpose heads", _TRANSPOSES, op.qk_dim)):
        shape = count, op.queries, width
        steps = memory_passes(name, counts, row_bytes * width, shape, context, "softmax")
        lowered.forward += steps[0]
        lowered.input_gradient += steps[1]
    saved = sum(counts.saved for counts in passes.values())
    lowered.saved["scores"] = lowered.scratch_bytes = row_bytes * op.keys * saved
