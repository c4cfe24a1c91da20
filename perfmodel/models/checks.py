"""Rules between keys that several model types share, and rules for the blocks they make."""

from collections.abc import Sequence
from numbers import Real
from typing import Annotated

from pydantic import Field

from perfmodel.arrays import checked, divisors
from perfmodel.config import MAX_LAYERS, Number
from perfmodel.errors import ConfigError, either, suggest
from perfmodel.models.parts import Lengths, Part, State
from perfmodel.models.structure import Block, Layer
from perfmodel.operations import DTYPE_BYTES

MAX_WIDTH = 2**24

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH), Number]
Index = Annotated[int, Field(ge=0, le=MAX_LAYERS), Number]  # of a layer
Size = Annotated[int, Field(ge=0, le=MAX_WIDTH), Number]  # a width that may be zero


def check_divides(config: object, part: str, whole: str, way_out: str = "") -> None:
    """Refuse a config whose key `part` does not divide its key `whole`."""
    divisor, value = getattr(config, part), getattr(config, whole)
    if value % divisor:
        nearest = sorted(sorted(divisors(value), key=lambda legal: abs(legal - divisor))[:2])
        raise ConfigError(
            f"{part} = {divisor} must divide {whole} = {value}; try {either(nearest)}{way_out}"
        )


def check_at_most(config: object, small: str, large: str) -> None:
    """Refuse a config whose key `small` exceeds its key `large`."""
    value, limit = getattr(config, small), getattr(config, large)
    if value > limit:
        raise ConfigError(f"{small} = {value} must be at most {large} = {limit}")


def check_blocks(blocks: Sequence[Block]) -> None:
    """Refuse what a model type's function may get wrong, before the engine trips over it."""
    for index, block in enumerate(blocks):
        if not isinstance(block, Block) or not _all_of(Layer, block.layers) or not block.layers:
            raise ConfigError(f"block {index} must be a Block with a tuple of Layers")
        at, earlier = f"block '{block.name}'", {each.name for each in blocks[:index]}
        if not _all_of(Real, (block.repeat, block.depth)) or min(block.repeat, block.depth) < 0:
            raise ConfigError(f"{at}: repeat and depth must be numbers, zero or more")
        if block.depth > len(block.layers):
            raise ConfigError(f"{at}: depth = {block.depth} is more than the layers of one repeat")
        if block.phase not in (None, "prefill", "decode", "both"):
            raise ConfigError(f"{at}: phase = {block.phase!r}: must be prefill, decode or both")
        if not callable(block.tokens):
            raise ConfigError(f"{at}: tokens must be a function, such as lambda sample: 576")
        for name in set(block.waits_for) - earlier:
            raise ConfigError(f"{at} waits for '{name}', but no block before it has that name")
        for layer in block.layers:
            if not all(_all_of(Part, parts) for parts in (layer.before, layer.core, layer.after)):
                raise ConfigError(
                    f"{at}: a layer's before, core and after must be tuples of parts; derive your "
                    "own from perfmodel.extend.Part, and register its lowering"
                )
            try:
                hash(layer)
            except TypeError:
                raise ConfigError(f"{at}: parts must be frozen, and be listed in tuples") from None
            for part in layer.parts:
                own, one = f"{type(part).__name__}.", Lengths(1, 1)
                checked(part.params, own + "params"), checked(part.flops(one), own + "flops")
                if not isinstance(state := part.state(one, 1), State):
                    raise ConfigError(f"{own}state must return a State(elements, dtype)")
                if state.dtype not in (None, *DTYPE_BYTES):
                    raise ConfigError(f"{own}state: {suggest(state.dtype, DTYPE_BYTES)}")


def _all_of(kind: type, items: object) -> bool:
    return isinstance(items, tuple | list) and all(isinstance(item, kind) for item in items)
