"""Lookups in a dense word table."""

from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.models.parts import Embedding
from perfmodel.operations import DTYPE_BYTES, Lookup
from perfmodel.program import Run


@lower.register
def _embedding(part: Embedding, context: Context) -> LoweredPart:
    width = DTYPE_BYTES[context.format.stored]
    row_bytes = part.width * width
    size, module = context.tokens * row_bytes, context.module
    params = part.params * (context.share if part.split else 1.0)
    whole = context.options.conventions.sharding.whole_embedding_gradient
    return LoweredPart(
        [Run(Lookup("lookup", size, size, row_bytes, module=module))],
        [Run(Lookup("lookup gradient", size, size, row_bytes, update=True, module=module))],
        params=params,
        stored_bytes=params * width,
        borrowed_params=part.params - params if whole else 0.0,
    )
