"""Models of one structure as one model, with arrays at the sizes in which they differ."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from perfmodel.arrays import Num
from perfmodel.lowering.part import lower
from perfmodel.models.parts import (
    STACKED,
    Embedding,
    Indexer,
    Linear,
    Pairwise,
    Part,
    Pointwise,
    Scan,
    Scores,
    ShortConv,
    Tables,
)
from perfmodel.models.structure import Block, Layer, Model

# A user's part may need plain numbers, so it is not among these.
_PARTS = (Linear, Scores, Pointwise, Embedding, Scan, ShortConv, Indexer, Pairwise)
_LENGTHS = ("tokens", "source_tokens", "sequences", "inference_passes")
_WALKED = (
    "blocks",
    "layers",
    "before",
    "core",
    "after",
    "fuses",
    "sample",
    "checkpoint",
    *_LENGTHS,
)
_LABELS = ("name", "config", "as_loaded", "max_positions")  # see `shared_by_models` for the last


@dataclass(frozen=True, eq=False)
class _StackedLayer(Layer):
    """A layer whose sizes are arrays. Those have no hash, so it equals only itself."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class _Fields(NamedTuple):
    """How to read the sizes, and the rest, of one kind of node in a model's tree."""

    stacked: list[str]
    sizes: Callable[[Any], tuple[float, ...]]
    rest: Callable[[Any], Hashable]


def _stacked(kind: type) -> list[str]:
    return [x.name for x in fields(kind) if STACKED in getattr(x.type, "__metadata__", ())]


def _rest(kind: type, *traits: str) -> Callable[[Any], Hashable]:
    """Return a reader of what a stack shares. `traits` follow from sizes, but change operations."""
    apart = *_stacked(kind), *_WALKED, *(_LABELS if kind is Model else ())
    return attrgetter("__class__", *(x.name for x in fields(kind) if x.name not in apart), *traits)


def _fields(kind: type, *traits: str) -> _Fields:
    return _Fields(_stacked(kind), attrgetter(*_stacked(kind)), _rest(kind, *traits))


_FIELDS: dict[type, _Fields] = {kind: _fields(kind) for kind in (Layer, *_PARTS)}
_FIELDS[Scores] = _fields(Scores, "shares_latent", "expands_latent")
# Tables are planned for one size at a time, so the members of a stack have the same ones.
_FIELDS[Tables] = _Fields([], lambda _: (), _rest(Tables))
_OF_BLOCK, _OF_MODEL = _rest(Block, "repeats"), _rest(Model)
_LENGTHS_OF = attrgetter(*_LENGTHS)


def outline(model: Model) -> tuple[Hashable, list[float]] | None:
    """Return a model's structure and its sizes; None if it cannot be stacked."""
    shape: list[Any] = []
    sizes: list[float] = []
    seen: dict[int, int] = {}
    for block in model.blocks:
        if type(block) is not Block or not isinstance(block.waits_for, tuple):
            return None
        sizes.append(block.repeat)
        shape += (len(block.layers), _OF_BLOCK(block), *map(_function, _LENGTHS_OF(block)))
        for layer in block.layers:
            new = id(layer) not in seen
            shape.append(seen.setdefault(id(layer), len(seen)))
            if new and not _add_layer(layer, shape, sizes):
                return None
    stored = repr(model.checkpoint)
    shape += (stored, *model.sample.items(), _OF_MODEL(model))
    return ((*shape, *map(bool, sizes)), sizes) if type(model) is Model else None


def _add_layer(layer: Layer, shape: list[Any], sizes: list[float]) -> bool:
    shape += map(len, (layer.before, layer.core, layer.after))
    for node in (layer, *layer.parts):
        if (known := _FIELDS.get(type(node))) is None:
            return False
        shape.append(known.rest(node))
        sizes += known.sizes(node)
        for name, outputs in node.fuses if isinstance(node, Linear) else ():
            shape.append(name)
            sizes.append(outputs)
    return True


def _function(value: object) -> Hashable:
    """Return a key that two of a block's lengths share only if they are the same function."""
    if isinstance(value, partial) and not value.keywords:
        return tuple(map(_function, (value.func, *value.args)))
    return (value,) if type(value) is int else id(value)


def has_own_lowerings() -> bool:
    """Return whether a user has replaced the lowering of a built-in part."""
    return any(not lower.dispatch(x).__module__.startswith("perfmodel.") for x in _PARTS)


def resized(model: Model, numbers: Sequence[Num]) -> Model:
    """Return the model with other sizes, in the order that `outline` gives them."""
    layers: dict[int, Layer] = {}
    blocks, sizes = [], iter(numbers)
    for block in model.blocks:
        repeat: Any = next(sizes)
        for layer in block.layers:
            if id(layer) not in layers:
                layers[id(layer)] = _resized_layer(layer, sizes)
        sized = tuple(layers[id(layer)] for layer in block.layers)
        blocks.append(replace(block, layers=sized, repeat=repeat))
    return replace(model, blocks=tuple(blocks), batch_axes=max(map(np.ndim, numbers)))


def _resized_layer(layer: Layer, sizes: Iterator[Num]) -> Layer:
    keys = {x.name: getattr(layer, x.name) for x in fields(layer)} | _taken(layer, sizes)
    for place in ("before", "core", "after"):
        keys[place] = tuple(replace(part, **_taken(part, sizes)) for part in keys[place])
    return _StackedLayer(**keys)


def _taken(node: Layer | Part, sizes: Iterator[Num]) -> dict[str, Any]:
    keys: dict[str, Any] = {name: next(sizes) for name in _FIELDS[type(node)].stacked}
    if isinstance(node, Linear):
        keys["fuses"] = tuple((name, next(sizes)) for name, _ in node.fuses)
    return keys
