"""Matrices and convolutions, with the casts and scales that their number formats need."""

from perfmodel.arrays import Num, add, maximum, scale, some, total
from perfmodel.lowering.options import Format
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.lowering.parts.adapters import adapter_targets, add_adapter
from perfmodel.lowering.parts.elementwise import kernel_counts, memory_passes
from perfmodel.lowering.parts.gemms import gradient_gemms
from perfmodel.models.parts import Linear
from perfmodel.operations import DTYPE_BYTES, Gemm, MemoryPass
from perfmodel.program import Run

# Bytes moved for each element of an fp8 operand, beyond delayed scaling's one cast. Finding the
# maximum reads it first; scales along one axis need a second cast for the transposed product.
_RECIPE_BYTES = {"delayed": 0, "tensorwise": 2, "rowwise": 5, "blockwise": 3, "mxfp8": 3}


@lower.register
def _linear(part: Linear, context: Context) -> LoweredPart:
    options, gradients = context.options, context.gradients
    width, activations = options.activation_bytes, options.precision.activations
    unquantised = not part.quantised or bool(part.spared and context.format.weight_bytes)
    plain = Format("tf32" if context.format.compute == "tf32" else activations, activations)
    compute, stored, weight_bytes = plain if unquantised else context.format
    samples = total(x.batch for x in context.batch.sequences) if part.per_sample else 0
    rows = part.rows(context.tokens, context.batch.source_tokens, samples)
    rows = scale(rows, part.rows_per_token)
    k = part.depth * context.share if part.split == "row" else part.depth
    count = 1.0 if context.experts is None else context.experts
    m = rows if context.experts is None else rows / maximum(count, 1e-9)
    weight_only = stored if DTYPE_BYTES[stored] < DTYPE_BYTES[compute] else None
    role = "convolution" if part.taps > 1 else context.role
    gemms = [
        Gemm(name, m, n, k, compute, weight_only, count, role, module=f"{context.module}.{name}")
        for name, n in _matrices(part, compute, context)
    ]

    n = total([gemm.n for gemm in gemms])
    weights, times = n * k, 1 / context.batch.source_reuse if part.on_source else 1.0
    lowered = LoweredPart([Run(gemm, times) for gemm in gemms], output_bytes=rows * n * width)
    lowered.params = add(0.0 if part.tied else weights, n if part.bias else 0.0)
    lowered.borrowed_params = weights if part.tied else 0.0
    lowered.weight_tensors = len(gemms) * (2 if part.bias else 1)
    widened = unquantised and options.precision.widened
    lowered.stored_bytes = lowered.params * (
        4.0 if widened else weight_bytes or DTYPE_BYTES[stored]
    )
    targets = adapter_targets(part, options.adapters.targets) if gradients.adapters else []
    adapters = [(name, n * (outputs / part.outputs)) for name, outputs in targets]
    if not gradients.backward:
        for name, outputs in adapters:
            add_adapter(name, outputs, gemms[0], context, lowered)
        return lowered

    inputs = rows * (k * part.groups / part.taps)
    _add_gradients(part, gemms, inputs, context, lowered)
    precision = options.precision
    if widened or (precision.autocast and (gradients.weights or precision.fp32_frozen)):
        _add_weight_cast(part, weights, context, lowered)
    # Autocast narrows the fp32 stream once for each matrix that reads it.
    casts_input = precision.autocast and part.split != "row" and context.experts is None
    copies = len(gemms) if casts_input and options.kernels.fusion == "eager" else 1
    if casts_input and options.kernels.fusion == "eager":
        _add_cast("input", part, copies * inputs, copies, context, lowered, backward=True)
    for name, outputs in adapters:
        add_adapter(name, outputs, gemms[0], context, lowered)
    if gradients.weights or (targets and not options.adapters.autocast):
        narrow = compute in ("fp8", "fp4") and options.conventions.kernels.keeps_fp8_inputs
        lowered.saved["input"] = inputs * (copies * (DTYPE_BYTES[compute] if narrow else width))
    # A gradient that is widened exists for a moment in both formats.
    input_widths = 3 if casts_input or (targets and options.adapters.autocast) else 1
    in_chunks = context.role == "head" and options.kernels.loss == "chunked"
    output_gradient = 0.0 if in_chunks else lowered.output_bytes
    lowered.working_bytes = output_gradient + inputs * (input_widths * width)
    return lowered


def _matrices(part: Linear, compute: str, context: Context) -> list[tuple[str, Num]]:
    """Return the name of each GEMM that a part runs as, and this rank's share of its outputs."""
    share, kv_share = (context.share, context.kv_share) if part.split == "column" else (1.0, 1.0)
    # A compiler quantises the input that several matrices share once, as one matrix would.
    casts_once = DTYPE_BYTES[compute] < 2 and context.options.kernels.fusion != "eager"
    separate = context.options.exchanges.separate_matrices and not casts_once
    if separate and part.separable and context.experts is None:
        return [
            (name, outputs * (kv_share if name in ("k", "v") else share))
            for name, outputs in part.fuses
        ]
    if not some(part.kv_outputs):
        return [(part.name, scale(part.outputs, share))]
    return [(part.name, (part.outputs - part.kv_outputs) * share + part.kv_outputs * kv_share)]


def _add_gradients(
    part: Linear, gemms: list[Gemm], inputs: Num, context: Context, lowered: LoweredPart
) -> None:
    options, first = context.options, gemms[0]
    for gemm in gemms:
        dgrad, wgrad = gradient_gemms(gemm)
        lowered.input_gradient.append(dgrad)
        lowered.weight_gradient.append(wgrad)
        if DTYPE_BYTES[gemm.dtype] < 2:
            recipe = "mxfp8" if gemm.dtype == "fp4" else options.precision.fp8_recipe
            _add_scaling(gemm, lowered, recipe)
    if (sums := len(gemms) - 1) and options.kernels.fusion == "eager":
        size_bytes, module = inputs * (3 * sums * options.stream_bytes), context.module
        name, shape = f"{part.name} input gradients", (first.m, first.k)
        op = MemoryPass(name, size_bytes, kernels=sums, shape=shape, module=module)
        lowered.input_gradient.append(Run(op))
    if part.bias and (context.gradients.weights or context.experts is not None):
        counts = kernel_counts(("bias",), "dense" if context.experts is None else "expert")
        for gemm in gemms:
            size_bytes = gemm.m * gemm.n * (gemm.count * options.activation_bytes)
            name, shape = f"{gemm.name} bias", (gemm.m, gemm.n)
            forward, backward = memory_passes(name, counts, size_bytes, shape, context)
            lowered.forward += forward
            lowered.input_gradient += backward


def _add_weight_cast(part: Linear, weights: Num, context: Context, lowered: LoweredPart) -> None:
    """Autocast narrows fp32 weights in every pass and keeps the copy, then widens its gradient."""
    local = scale(weights, 1.0 if context.experts is None else context.experts)
    trained = context.gradients.weights
    _add_cast("weights", part, local, lowered.weight_tensors, context, lowered, backward=trained)
    lowered.saved["cast weights"] = local * context.options.activation_bytes


def _add_cast(
    what: str,
    part: Linear,
    elements: Num,
    kernels: int,
    context: Context,
    lowered: LoweredPart,
    backward: bool,
) -> None:
    size_bytes = elements * (4 + context.options.activation_bytes)
    name, module = f"{part.name} {what} cast", f"{context.module}.{part.name}"
    cast = Run(MemoryPass(name, size_bytes, "cast", kernels, (elements,), module=module))
    lowered.forward.insert(0, cast)
    if backward:
        lowered.input_gradient.append(cast)


def _add_scaling(gemm: Gemm, lowered: LoweredPart, recipe: str) -> None:
    """Forward scales the input and the weights, and backward the output's gradient."""
    if not _RECIPE_BYTES[recipe]:
        return
    for steps, elements, kernels in (
        (lowered.forward, gemm.k * (gemm.m + gemm.n), 2),
        (lowered.input_gradient, gemm.m * gemm.n, 1),
    ):
        size_bytes = _RECIPE_BYTES[recipe] * gemm.count * elements
        op = MemoryPass("scale", size_bytes, "cast", kernels, gemm.shape, module=gemm.module)
        steps.append(Run(op))
