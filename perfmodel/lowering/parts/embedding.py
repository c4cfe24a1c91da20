"""Lookups in a dense word table."""

from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.models.parts import Embedding
from perfmodel.operations import DTYPE_BYTES, Lookup
from perfmodel.program import Run


@lower.register
def _embedding(part: Embedding, context: Context) -> LoweredPart:
    width = DTYPE_BYTES[context.format.stored]
    row_bytes = part.width * width
    size = context.tokens * row_bytes
    params = part.params * (context.share if part.split else 1.0)
    return LoweredPart(
        [Run(Lookup("lookup", size, size, row_bytes))],
        [Run(Lookup("lookup gradient", size, size, row_bytes, update=True))],
        params=params,
        stored_bytes=params * width,
    )
