"""Matrices and convolutions, and their LoRA adapters."""

from perfmodel.arrays import Num, maximum, some, total
from perfmodel.lowering.options import Format
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.lowering.parts.elementwise import hbm_traffic
from perfmodel.models.parts import Linear
from perfmodel.operations import DTYPE_BYTES, Gemm, MemoryPass
from perfmodel.program import Run

# Bytes moved for each element of an fp8 operand, beyond delayed scaling's one cast. Finding the
# maximum reads it first; scales along one axis need a second cast for the transposed product.
_RECIPE_BYTES = {"delayed": 0, "tensorwise": 2, "rowwise": 5, "blockwise": 3, "mxfp8": 3}


def gradient_gemms(gemm: Gemm) -> tuple[Run, Run]:
    """The input's gradient, and the weights'."""
    name, m, n, k, dtype = gemm.name, gemm.m, gemm.n, gemm.k, gemm.dtype
    dgrad = Gemm(f"{name} dgrad", m, k, n, dtype, gemm.weight_dtype, gemm.count, gemm.role)
    return Run(dgrad), Run(Gemm(f"{name} wgrad", k, n, m, dtype, None, gemm.count, gemm.role))


@lower.register
def _linear(part: Linear, context: Context) -> LoweredPart:
    options, gradients = context.options, context.gradients
    width = options.activation_bytes
    plain = "tf32" if context.format.compute == "tf32" else options.activation_dtype
    whole = not part.quantised or (part.spared and context.format.weight_bytes)
    compute, stored, each = Format(plain, options.activation_dtype) if whole else context.format
    samples = total(each.batch for each in context.batch.sequences) if part.per_sample else 0
    rows = part.rows(context.tokens, context.batch.source_tokens, samples) * part.rows_per_token
    n: Num = part.outputs
    k: Num = part.depth
    if part.split == "column":
        n = (part.outputs - part.kv_outputs) * context.share
        n = n + part.kv_outputs * context.kv_share if some(part.kv_outputs) else n
    elif part.split == "row":
        k = k * context.share

    weight_only = stored if DTYPE_BYTES[stored] < DTYPE_BYTES[compute] else None
    count = 1.0 if context.experts is None else context.experts
    m = rows if context.experts is None else rows / maximum(count, 1e-9)
    role = "convolution" if part.taps > 1 else context.role
    gemm = Gemm(part.name, m, n, k, compute, weight_only, count, role)

    weights = n * k
    times = 1 / context.batch.source_reuse if part.on_source else 1.0
    lowered = LoweredPart([Run(gemm, times)], output_bytes=rows * n * width)
    lowered.params = (0.0 if part.tied else weights) + (n if part.bias else 0.0)
    lowered.stored_bytes = lowered.params * (each or DTYPE_BYTES[stored])
    if whole and options.widened:  # and autocast keeps a 16-bit copy
        lowered.stored_bytes = 4.0 * lowered.params + width * weights
    if not gradients.backward:
        return lowered
    dgrad, wgrad = gradient_gemms(gemm)
    lowered.input_gradient, lowered.weight_gradient = [dgrad], [wgrad]
    if DTYPE_BYTES[compute] < 2:
        _add_scaling(gemm, lowered, "mxfp8" if compute == "fp4" else options.fp8_recipe)
    inputs = rows * (k * part.groups / part.taps)
    if part.bias and (gradients.weights or context.experts is not None):
        kind = "dense" if context.experts is None else "expert"
        lowered.traffic, lowered.unit_bytes = hbm_traffic("bias", kind), lowered.output_bytes
    adapted = gradients.adapters and _add_adapters(part, context, gemm, lowered)
    if adapted and options.conventions.update.fp32_adapters:
        lowered.saved["pointwise"] = inputs * (adapted * width)
    elif gradients.weights or adapted:
        narrow = compute in ("fp8", "fp4") and options.conventions.kernels.keeps_fp8_inputs
        lowered.saved["input"] = inputs * (DTYPE_BYTES[compute] if narrow else width)
    return lowered


def _add_scaling(gemm: Gemm, lowered: LoweredPart, recipe: str) -> None:
    """Forward scales the input and the weights, and backward the output's gradient."""
    if not (each := _RECIPE_BYTES[recipe]):
        return
    ahead, back = gemm.k * (gemm.m + gemm.n), gemm.m * gemm.n
    lowered.forward.append(Run(MemoryPass("scale", each * gemm.count * ahead, "cast", 2)))
    lowered.input_gradient.append(Run(MemoryPass("scale", each * gemm.count * back, "cast")))


def adapter_targets(part: Linear, targets: tuple[str, ...]) -> list[int]:
    """The outputs of each matrix stored in `part` that gets a LoRA adapter."""
    matrices = part.fuses or ((part.name, part.outputs),)
    return [size for name, size in matrices if (name in targets if targets else part.quantised)]


def _add_adapters(part: Linear, context: Context, base: Gemm, lowered: LoweredPart) -> int:
    """Returns how many it adds."""
    rank, dtype = context.options.lora_rank, context.options.activation_dtype
    outputs = adapter_targets(part, context.options.lora_targets)
    for size in outputs:
        n, k = base.n * (size / part.outputs), base.k
        down = Gemm(f"{part.name} lora down", base.m, rank, k, dtype, count=base.count)
        up = Gemm(f"{part.name} lora up", base.m, n, rank, dtype, count=base.count)
        # Scale the adapter's output and add it; in backward, add up the two input gradients.
        moved = base.m * base.count * context.options.activation_bytes
        ahead, back = (MemoryPass("lora add", moved * x, kernels=2) for x in (5 * n, 2 * n + 3 * k))
        lowered.forward += [Run(down), Run(up), Run(ahead)]
        lowered.input_gradient += [*gradient_gemms(up), *gradient_gemms(down), Run(back)]
        lowered.adapter_params = lowered.adapter_params + rank * (k + n)
        if context.options.conventions.update.fp32_adapters:
            # The input is widened for the adapter, and autocast narrows it again. A quantised
            # matrix's output is cloned before the adapter's is added to it.
            cast = MemoryPass("lora cast", moved * (6 * k), "cast", 4)
            clone = MemoryPass("lora clone", moved * (2 * n * bool(base.weight_dtype)), "cast")
            lowered.forward += [Run(cast), Run(clone)]
            lowered.input_gradient.append(Run(cast))
    return len(outputs)
