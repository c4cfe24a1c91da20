"""LoRA: a pair of narrow trained matrices beside a frozen one."""

from perfmodel.arrays import Num, add
from perfmodel.lowering.part import Context, LoweredPart
from perfmodel.lowering.parts.gemms import gradient_gemms
from perfmodel.models.parts import Linear
from perfmodel.operations import Gemm, MemoryPass, PassKind
from perfmodel.program import Run


def adapter_targets(part: Linear, targets: tuple[str, ...]) -> list[tuple[str, int]]:
    """Return the name and outputs of each matrix stored in `part` that gets an adapter."""
    matrices = part.fuses or ((part.name, part.outputs),)
    if not targets:
        chosen = list(matrices) if part.quantised else []
    else:
        chosen = [matrix for matrix in matrices if matrix[0] in targets or part.name in targets]
    return [(part.name, part.outputs)] if part.packed and chosen else chosen


def add_adapter(name: str, n: Num, base: Gemm, context: Context, lowered: LoweredPart) -> None:
    """Add the adapter of the matrix `name`, which makes `n` of the outputs of `base`."""
    options, module = context.options, f"{context.module}.{name}"
    rank, dtype, k = options.adapters.rank, options.precision.activations, base.k
    column_bytes = base.m * base.count * options.activation_bytes

    def moving(what: str, columns: Num, kind: PassKind, kernels: int) -> Run:
        size_bytes = column_bytes * columns
        return Run(MemoryPass(what, size_bytes, kind, kernels, (base.m, n, k), module=module))

    def matrix(what: str, outputs: Num, depth: Num) -> Gemm:
        sizes = base.m, outputs, depth
        return Gemm(f"{name} {what}", *sizes, dtype, None, base.count, "adapter", module=module)

    down, up = matrix("lora down", rank, k), matrix("lora up", n, rank)
    # Forward scales the adapter's output and adds it; backward adds up the two input gradients.
    lowered.forward += [Run(down), Run(up), moving("lora add", 5 * n, "elementwise", 2)]
    lowered.input_gradient += [*gradient_gemms(up), *gradient_gemms(down)]
    lowered.input_gradient.append(moving("lora add", 2 * n + 3 * k, "elementwise", 2))
    lowered.adapter_params = add(lowered.adapter_params, rank * (k + n))
    lowered.adapter_tensors += 2
    saved_bytes = column_bytes * rank
    if options.adapters.autocast:
        # The input is widened for the adapter, and autocast narrows it and both matrices again.
        cast = moving("lora cast", 6 * k, "cast", 4)
        lowered.forward.append(cast)
        lowered.input_gradient.append(cast)
        saved_bytes = saved_bytes + column_bytes * k
        if base.weight_dtype:  # a quantised matrix's output is cloned before the sum
            lowered.forward.append(moving("lora clone", 2 * n, "cast", 1))
    lowered.saved["pointwise"] = add(lowered.saved.get("pointwise", 0.0), saved_bytes)
