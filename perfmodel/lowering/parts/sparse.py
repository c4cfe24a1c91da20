"""Attention to chosen entries of a latent cache, and the indexer that chooses them."""

from dataclasses import replace

from perfmodel.arrays import Num, masked, some
from perfmodel.lowering.context_parallel import add_context_exchange
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.lowering.parts.elementwise import kernel_counts, memory_passes
from perfmodel.models.parts import Indexer, Scores
from perfmodel.operations import Selection, SparseAttention, mean_context
from perfmodel.program import Run

_INDEX_BYTES = 4


def lower_sparse(part: Scores, context: Context) -> LoweredPart:
    """Queries share no keys, so expanding the latents never pays: every phase is absorbed."""
    options, cp = context.options, context.cp.size
    heads, v_dim = part.heads * context.share, part.latent_dim - part.rope_dim
    head_bytes = context.tokens * heads * options.activation_bytes
    entries = 1 + 1 / part.pooling if part.pooling else 1  # for each position
    kv_bytes = context.tokens * (entries * part.latent_dim * options.activation_bytes)

    lowered = LoweredPart(output_bytes=head_bytes * part.v_dim)
    lowered.saved["latent qkv"] = head_bytes * part.latent_dim + kv_bytes
    for sequences in context.batch.sequences:
        op = SparseAttention(
            context.name("sparse attention", sequences),
            sequences.phase,
            options.kernels.attention,
            sequences.batch,
            sequences.queries / cp,
            sequences.keys * entries,
            heads,
            1,
            part.latent_dim,
            v_dim,
            part.causal,
            dtype=options.precision.activations,
            kv_dtype=options.precision.kv_cache or options.precision.activations,
            latent=True,
            seen=part.seen(sequences.queries, sequences.keys),
            slots=_slots(part, sequences.keys),
            module=context.module,
        )
        lowered.forward.append(Run(op, masked(1.0, op.batch > 0)))
        gradient = replace(op, name="sparse attention backward", phase="backward")
        lowered.input_gradient.append(Run(gradient))
    if part.expands_latent:
        # MLA's `kv_up` has the FLOPs of absorbing, but not the traffic of latent-wide heads.
        counts, size = kernel_counts(("fused",), "absorb"), head_bytes * part.latent_dim
        shape = context.tokens, heads, part.latent_dim
        forward, backward = memory_passes("absorb", counts, size, shape, context)
        lowered.forward += forward
        lowered.input_gradient += backward
        lowered.saved["attention output"] = head_bytes * v_dim
        lowered.scratch_bytes = size + head_bytes * v_dim
    if some(cp > 1):  # a query may pick any key, whatever `cp_kind` is
        add_context_exchange(context, lowered, "all_gather", 0.0, kv_bytes)
    return lowered


def _slots(part: Scores, keys: Num) -> Num:
    """The length of a query's list of entries."""
    far = part.top_k or (keys / part.pooling if part.pooling else 0)
    return far + (part.window or (0 if part.top_k and not part.pooling else keys))


@lower.register
def _indexer(part: Indexer, context: Context) -> LoweredPart:
    options, cp = context.options, context.cp.size
    key_bytes = context.tokens * (part.dim * options.activation_bytes / part.pooling)
    query_bytes = context.tokens * (part.heads * part.dim * options.activation_bytes)
    lowered = LoweredPart(output_bytes=context.tokens * (part.top_k * _INDEX_BYTES))
    trained = query_bytes + key_bytes if context.gradients.weights else 0.0
    lowered.saved["qkv"] = lowered.output_bytes + trained
    for sequences in context.batch.sequences:
        queries, keys = sequences.queries / part.pooling, sequences.keys / part.pooling
        op = Selection(
            context.name("indexer", sequences),
            sequences.phase,
            sequences.batch,
            sequences.queries / cp,
            keys,
            mean_context(queries, keys, True, None),
            part.heads,
            part.dim,
            part.top_k,
            options.precision.activations,
            options.precision.kv_cache or options.precision.activations,
            module=f"{context.module}.indexer",
        )
        lowered.forward.append(Run(op, masked(1.0, op.batch > 0)))
        # It learns from a loss of its own, on the keys that it picked.
        picked = mean_context(queries, keys, True, part.top_k)
        gradient = replace(op, name="indexer backward", phase="backward", context=picked)
        lowered.weight_gradient.append(Run(gradient))
    if some(cp > 1):
        add_context_exchange(context, lowered, "all_gather", 0.0, key_bytes)
        if not context.gradients.weights:
            lowered.input_gradient = []
    return lowered
