"""The core of attention: fused, or as two matmuls round a softmax."""

from dataclasses import replace

from perfmodel.arrays import masked, maximum, minimum, some, where
from perfmodel.lowering.context_parallel import add_context_exchange
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.lowering.parts.elementwise import hbm_traffic
from perfmodel.lowering.parts.linear import gradient_gemms
from perfmodel.lowering.parts.sparse import lower_sparse
from perfmodel.models.parts import Scores
from perfmodel.operations import Attention, Gemm, MemoryPass
from perfmodel.program import Run, scaled


@lower.register
def _scores(part: Scores, context: Context) -> LoweredPart:
    context = _off_source(context) if part.off_source else context
    options, cp = context.options, context.cp.size
    # A bias from relative positions is added to the scores, so they must exist in memory.
    unfused = options.attention == "unfused" or part.position_products
    if part.is_sparse and part.is_latent and not unfused:
        return lower_sparse(part, context)
    heads, kv_heads = part.heads * context.share, context.kv_heads
    query_bytes = context.tokens * heads * (part.qk_dim * options.activation_bytes)
    output_bytes = query_bytes * (part.v_dim / part.qk_dim)
    kv_tokens = context.batch.source_tokens if part.cross else context.tokens
    kv_bytes = kv_tokens * kv_heads * ((part.qk_dim + part.v_dim) * options.activation_bytes)

    lowered = LoweredPart(output_bytes=output_bytes)
    kind = "all_gather" if part.is_sparse else options.cp_kind  # any key may be picked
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
            options.attention,
            sequences.batch,
            sequences.queries / pieces,
            (context.batch.source_len if part.cross else sequences.keys) / pieces,
            heads,
            1 if absorbed else kv_heads,
            part.latent_dim if absorbed else part.qk_dim,
            part.latent_dim - part.rope_dim if absorbed else part.v_dim,
            part.causal,
            part.window or part.top_k,  # picked blocks of keys cost what a window of them does
            options.activation_dtype,
            options.kv_dtype or options.activation_dtype,
            absorbed,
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
    return lowered


def _off_source(context: Context) -> Context:
    batch = context.batch
    tokens, less = maximum(context.tokens - batch.source_tokens, 0), batch.source_len
    sequences = tuple(
        x._replace(queries=maximum(x.queries - less, 1), keys=maximum(x.keys - less, 1))
        for x in batch.sequences
    )
    return replace(context, tokens=tokens, batch=replace(batch, sequences=sequences))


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
    """Two batched matmuls round a softmax, over the whole square whatever the mask."""
    options = context.options
    dtype = context.format.compute if context.format.compute == "tf32" else options.activation_dtype
    count = op.batch * op.heads
    products = [
        Gemm("scores", op.queries, op.keys, op.qk_dim, dtype, count=count, role="scores"),
        Gemm("values", op.queries, op.v_dim, op.keys, dtype, count=count, role="scores"),
    ]
    passes = [hbm_traffic(options.fusion, "softmax")]
    if part.dropout and options.loss and options.conventions.kernels.dropout:
        passes.append(hbm_traffic("eager", "dropout")._replace(saved=1.5))  # its mask and output
    if part.position_products:
        passes.append(hbm_traffic(options.fusion, "residual"))
    forward, backward, saved, kernels = map(sum, zip(*passes, strict=True))
    size = count * op.queries * op.keys * options.activation_bytes
    # Heads are moved to the front and back again: Q, K, V and the output are each copied once.
    copies = 8 * count * op.queries * op.qk_dim * options.activation_bytes
    for gemm, times in zip(products, (1 + part.position_products, 1.0), strict=True):
        lowered.forward.append(Run(gemm, times))
        lowered.input_gradient += scaled(gradient_gemms(gemm), times)
    for steps, moved in ((lowered.forward, forward), (lowered.input_gradient, backward)):
        steps.append(Run(MemoryPass("softmax", size * moved + copies, "softmax", kernels + 4)))
    lowered.saved["scores"] = lowered.scratch_bytes = size * saved
