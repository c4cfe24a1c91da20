"""Sorting tokens by expert, and putting the experts' outputs back in the tokens' order."""

from dataclasses import dataclass

from perfmodel.arrays import Mask, Num, collapsed, where
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.lowering.parts.elementwise import kernel_counts, memory_passes
from perfmodel.models.parts import Part


@dataclass(frozen=True, eq=False)
class Permutation(Part):
    """Lowering adds one to every layer of experts."""

    width: int
    exchanged: Mask  # tokens cross ranks, so they are sorted by rank and then by expert
    gathered: Num  # ranks whose tokens are gathered between those two sorts


@lower.register
def _permutation(part: Permutation, context: Context) -> LoweredPart:
    options = context.options
    first = collapsed(part.exchanged / part.gathered)  # its tokens, over the second sort's
    if options.conventions.kernels.fused_permute:
        row = "fused" if options.exchanges.dispatcher == "nccl" else "deepep"
        sorts = collapsed(where(part.exchanged, (1 + first) / 2, 1.0)) if row == "fused" else 1.0
    else:
        row, sorts = "unfused", 1.0 + first
    counts, shape = (
        kernel_counts(("permute",), row, options.kernels.fusion),
        (context.tokens, part.width),
    )
    size_bytes = context.tokens * (part.width * options.activation_bytes)
    forward, backward = memory_passes(
        "permute", counts, size_bytes, shape, context, "permute", sorts
    )
    saved = {"routing": size_bytes * counts.saved} if counts.saved else {}
    working_bytes = counts.working[1] * size_bytes
    return LoweredPart(forward, backward, saved=saved, working_bytes=working_bytes)
