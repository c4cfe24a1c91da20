"""Recurrences, and the short convolutions before them."""

from dataclasses import replace

from perfmodel.arrays import Num, masked, maximum, some, total
from perfmodel.lowering.context_parallel import add_context_exchange
from perfmodel.lowering.options import Sequences
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.lowering.parts.elementwise import kernel_counts
from perfmodel.models.parts import Scan, ShortConv
from perfmodel.operations import DTYPE_BYTES, Collective, MemoryPass, Recurrence
from perfmodel.program import Run


@lower.register
def _scan(part: Scan, context: Context) -> LoweredPart:
    options, cp = context.options, context.cp.size
    width, heads = options.activation_bytes, part.heads * context.share
    # Each rank of a CP group takes some heads over the whole sequence, whatever `cp_kind` is.
    groups = maximum(context.kv_heads / cp, 1)
    value_bytes = context.tokens * heads * (part.value_dim * width)
    key_bytes = context.tokens * cp * groups * (2 * part.key_dim * width)
    # Mamba has a step size for each value, and KDA a gate for each channel of a key.
    gates = {"selective": part.value_dim, "channel_delta": part.key_dim}.get(part.rule, 1)
    input_bytes = value_bytes + context.tokens * heads * (gates * width)

    lowered = LoweredPart(output_bytes=value_bytes, params=part.params * context.share)
    lowered.stored_bytes = lowered.params * width
    lowered.saved["qkv"] = input_bytes + key_bytes
    for sequences in context.batch.sequences:
        op = Recurrence(
            context.name("scan", sequences),
            sequences.phase,
            part.rule,
            sequences.batch,
            sequences.queries,
            heads / cp,
            groups,
            part.key_dim,
            part.value_dim,
            part.chunk,
            options.precision.activations,
            part.state_dtype,
            module=context.module,
        )
        lowered.forward.append(Run(op, masked(1.0, op.batch > 0)))
        lowered.input_gradient.append(Run(replace(op, name="scan backward", phase="backward")))
    if context.gradients.backward and part.rule != "selective":
        # Backward rebuilds the state at every chunk, and makes its gradient.
        state_bytes = part.key_dim * part.value_dim * DTYPE_BYTES[part.state_dtype]
        lowered.scratch_bytes = context.tokens * heads * (2 * state_bytes / part.chunk)
    if some(cp > 1):
        add_context_exchange(context, lowered, "all_to_all", input_bytes, key_bytes)
    return lowered


def carried_positions(sequences: Sequences, taps: Num) -> Num:
    """Return what a convolution moves besides its tokens: the last inputs, in decode."""
    return 2 * (taps - 1) * sequences.batch if sequences.phase == "decode" else 0.0


@lower.register
def _short_conv(part: ShortConv, context: Context) -> LoweredPart:
    width, batch = context.options.activation_bytes, context.batch
    channels = (part.channels - part.grouped) * context.share + part.grouped * context.kv_share
    row_bytes, counts = channels * width, kernel_counts(("fused",), "short_conv")
    size = context.tokens * row_bytes
    carried = total(carried_positions(each, part.taps) for each in batch.sequences) * row_bytes
    shape, module = (context.tokens, channels), f"{context.module}.conv"
    forward, backward = (
        MemoryPass(name, moved_bytes, "convolution", shape=shape, module=module)
        for name, moved_bytes in (
            ("short conv", counts.moved[0] * size + carried),
            ("short conv backward", counts.moved[1] * size),
        )
    )

    lowered = LoweredPart([Run(forward)], [Run(backward)], output_bytes=size)
    lowered.params = channels * (part.taps + part.bias)
    lowered.stored_bytes = lowered.params * width
    lowered.saved["pointwise"] = counts.saved * size
    if some(context.cp.size > 1):  # a rank needs only the last positions of the rank before it
        halo_bytes = total(each.batch for each in batch.sequences) * (part.taps - 1) * row_bytes
        halo = Run(Collective("conv halo", "send_recv", "cp", context.cp, halo_bytes))
        lowered.forward.insert(0, halo)
        lowered.input_gradient.append(halo)
    return lowered
