"""Work that is bound by memory traffic. data/elementwise.toml counts its kernels and tensors."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from perfmodel.arrays import Num, scale
from perfmodel.files import read_data
from perfmodel.lowering.options import Options
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.models.parts import Pairwise, Pointwise
from perfmodel.operations import MemoryPass, PassKind
from perfmodel.program import Run, Step

_NORMS = ("layer_norm", "rms_norm")


class KernelCounts(NamedTuple):
    """A row of the table, whose head explains each field."""

    kernels: Sequence[float]
    moved: Sequence[float]
    saved: float = 0.0
    working: Sequence[float] = (1.0, 2.0)
    keeps_input: bool = False


@cache
def kernel_counts(
    tables: tuple[str, ...], kind: str, variant: str = "", frozen: bool = False
) -> KernelCounts:
    """Return the row of a kind of part, from the first of `tables` that has one."""
    data, names = read_data("elementwise.toml"), (f"{kind} {variant}", kind)
    row = dict(next(data[table][name] for table in tables for name in names if name in data[table]))
    if_frozen = row.pop("frozen", {})
    return KernelCounts(**(row | if_frozen if frozen else row))


def tables_for(options: Options, element_bytes: float) -> tuple[str, ...]:
    """Return the tables that describe a job's kernels on elements of this size."""
    if options.kernels.fusion != "eager":
        return options.kernels.fusion, "fused"
    if element_bytes >= 4:
        return "fp32", "eager", "fused"
    return ("autocast", "eager", "fused") if options.precision.autocast else ("eager", "fused")


def memory_passes(
    name: str,
    counts: KernelCounts,
    size_bytes: Num,
    shape: tuple[Num, ...],
    context: Context,
    kind: PassKind = "elementwise",
    times: Num = 1.0,
) -> tuple[list[Step], list[Step]]:
    """Return the forward and the backward steps of work whose output takes `size_bytes`."""
    module, (ahead, back) = f"{context.module}.{name}", counts.moved
    forward: list[Step] = []
    backward: list[Step] = []
    if ahead:
        op = MemoryPass(name, ahead * size_bytes, kind, counts.kernels[0], shape, module=module)
        forward.append(Run(op, times))
    if back and context.gradients.backward:
        name = f"{name} backward"
        op = MemoryPass(name, back * size_bytes, kind, counts.kernels[1], shape, module=module)
        backward.append(Run(op, times))
    return forward, backward


@lower.register
def _pointwise(part: Pointwise, context: Context) -> LoweredPart:
    options, precision = context.options, context.options.precision
    if part.kind == "dropout" and not (
        options.kernels.loss and options.conventions.kernels.dropout
    ):
        return LoweredPart()
    element_bytes = options.activation_bytes
    if part.kind == "loss":
        counts = _loss_counts(part, options)
    else:
        if precision.widened or (part.kind in _NORMS and not context.in_core):
            element_bytes = options.stream_bytes
        counts = _pointwise_counts(part, options, element_bytes, not context.gradients.weights)
    width = scale(part.width, context.share)
    size_bytes = context.tokens * (width * element_bytes)
    name, shape = part.name or part.kind, (context.tokens, width)
    lowered = LoweredPart(*memory_passes(name, counts, size_bytes, shape, context))
    lowered.params, lowered.stored_bytes = part.params, part.params * options.activation_bytes
    lowered.output_bytes = 0.0 if part.kind == "slice" else size_bytes  # a slice is a view
    if part.kind == "loss":
        lowered.logits_bytes = scale(size_bytes, counts.working[0])
    if context.gradients.backward:
        if counts.saved:
            tag = "logits" if part.kind == "loss" else "pointwise"
            lowered.saved[tag] = scale(size_bytes, counts.saved)
        lowered.working_bytes = scale(size_bytes, counts.working[1])
        lowered.keeps_input = counts.keeps_input
        lowered.weight_tensors = 2 if part.kind == "layer_norm" else 1
    return lowered


def _pointwise_counts(
    part: Pointwise, options: Options, element_bytes: float, frozen: bool
) -> KernelCounts:
    tables, variant = tables_for(options, element_bytes), part.variant
    if variant == "gelu_formula" and not options.conventions.kernels.formula_gelu:
        variant = ""
    if options.adapters.autocast and tables[0] == "eager":
        # Autocast widens `layer_norm` and `pow` though the model is stored in 16 bits.
        if part.kind == "layer_norm" and variant != "formula":
            variant = "widens"
        elif variant == "gelu_formula":
            tables = ("autocast", *tables)
    return kernel_counts(tables, part.kind, variant, frozen)


def _loss_counts(part: Pointwise, options: Options) -> KernelCounts:
    variant = part.variant
    if options.activation_bytes >= 4:  # there is nothing to widen
        variant = "as_given"
    elif variant == "as_given" and (options.precision.autocast or options.adapters.autocast):
        variant = ""  # autocast widens it
    return kernel_counts(("loss",), options.kernels.loss or "sampling", variant)


@lower.register
def _pairwise(part: Pairwise, context: Context) -> LoweredPart:
    """Products this small are bound by reading the vectors, so they count as a memory pass."""
    vectors, products = part.features * part.width, part.features**2
    counts = KernelCounts((2, 2), (vectors + products, 2 * vectors + products))
    size_bytes = context.tokens * context.options.activation_bytes
    shape = context.tokens, part.features, part.width
    passes = memory_passes("interaction", counts, size_bytes, shape, context)
    return LoweredPart(
        *passes, saved={"pointwise": size_bytes * vectors}, output_bytes=size_bytes * products
    )
