"""Quantised checkpoints: the formats that `quantization_config` gives a model's matrices.

Each matrix takes the format of the scheme that names it most closely. The engine holds one format
for each kind of layer, so a kind whose matrices differ gets the type of most of its weights, and
their mean size.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from perfmodel.config import parse
from perfmodel.errors import ConfigError
from perfmodel.models.parts import Linear, Part
from perfmodel.models.quantization.methods import UNQUANTISED, Quantization, Scheme
from perfmodel.models.quantization.modules import Matrix, Modules, matrices
from perfmodel.models.structure import Block, Checkpoint, Layer, Model, Stored

# transformers' key, compressed-tensors' older one, and MLX's and ModelOpt's.
_KEYS = ("quantization_config", "compression_config", "quantization")
_KINDS = ("attention", "mlp", "experts")  # a head or an embedding stays in 16 bits
_ALWAYS_WIDE = re.compile(r"embed|lm_?head|norm|router|\bgate\b|visual|vision|audio|mtp", re.I)


def as_stored(model: Model, config: Mapping[str, Any], origin: str) -> Model:
    """Return the model with its checkpoint's formats, and a mark on each matrix that is spared."""
    if not (keys := _section(config, origin)):
        return model
    origin = f"{origin}: quantization_config"
    method = parse(Quantization, {"expert_dtype": config.get("expert_dtype")} | keys, origin)
    if not (schemes := method.schemes()):
        return replace(model, checkpoint=Checkpoint(method.name, {}))
    marker = _Marker(schemes, Modules(method.skipped()), method.quantises_towers)
    blocks = tuple(marker.blocks(model.blocks))
    for targets in marker.unmatched() if method.lists_targets else ():
        raise ConfigError(
            f"{origin}: the targets {', '.join(targets[:3])} name no matrix of this model; write "
            "Linear, a module's name or a re: pattern, or remove the group"
        )
    if not (formats := marker.formats()):
        return model
    checkpoint = Checkpoint(
        method.name, formats, method.kv_dtype, method.scale_block, method.inference_only
    )
    return replace(model, blocks=blocks, checkpoint=checkpoint)


def _section(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return the keys that describe the quantisation, wherever the file keeps them."""
    text = config.get("text_config")
    for holder in (config, text if isinstance(text, Mapping) else {}):
        for key in (key for key in _KEYS if holder.get(key)):
            if not isinstance(holder[key], Mapping):
                raise ConfigError(f"{origin}: {key} must be an object")
            keys = {name: value for name, value in holder[key].items() if value is not None}
            return keys | _section(keys, origin)  # older files nest one of these in another
    return {}


class _Marker:
    """It walks a model's matrices, and counts the weights that each format holds."""

    def __init__(self, schemes: list[Scheme], skipped: Modules, towers: bool) -> None:
        self.schemes, self.skipped, self.towers = schemes, skipped, towers
        self.targets = [Modules(scheme.targets) for scheme in schemes]
        self.matched: set[int] = set()  # places among the schemes
        self.weights: dict[tuple[bool, str], Counter[Stored]] = {}  # by is_tower and layer kind

    def formats(self) -> dict[str, Stored]:
        """Return each kind of layer's format. A tower's counts only where the rest has none."""
        towers_first = sorted(self.weights, key=lambda key: not key[0])
        return {kind: _mean(self.weights[tower, kind]) for tower, kind in towers_first}

    def unmatched(self) -> Iterator[tuple[str, ...]]:
        """Yield the targets of each scheme that names no matrix, though it seems meant to."""
        for place, (targets, _) in enumerate(self.schemes):
            if place not in self.matched and not all(map(_ALWAYS_WIDE.search, targets)):
                yield targets

    def blocks(self, blocks: tuple[Block, ...]) -> Iterator[Block]:
        """Yield the marked blocks, each cut where its repeats differ."""
        start, by_index = 0, any(x.reads_index for x in (self.skipped, *self.targets))
        for block in blocks:
            if block.depth and by_index:
                firsts = range(start, start + block.repeat * block.depth, block.depth)
                for layers, alike in groupby([self._layers(block, first) for first in firsts]):
                    yield replace(block, layers=layers, repeat=len([*alike]))
            else:
                layers = self._layers(block, start, block.repeat if block.depth else 1)
                yield replace(block, layers=layers)
            start += block.repeat * block.depth

    def _layers(self, block: Block, first: int, repeats: int = 1) -> tuple[Layer, ...]:
        return tuple(
            self._layer(block, layer, first + place, repeats)
            for place, unit in enumerate(block.units)
            for layer in block.layers[unit]
        )

    def _layer(self, block: Block, layer: Layer, index: int, repeats: int) -> Layer:
        reached = layer.kind in _KINDS and (self.towers or not block.is_tower)

        def marked(part: Part, copies: float = 1) -> Part:
            if not isinstance(part, Linear) or not part.quantised:
                return part
            pieces = matrices(block, layer, part, index) if reached else []
            formats = [self._format(piece) for piece in pieces]
            if not any(formats):
                return replace(part, spared=True)
            counted = self.weights.setdefault((block.is_tower, layer.kind), Counter())
            for piece, stored in zip(pieces, formats, strict=True):
                weights = round(copies * part.params * piece.share)
                counted[stored or UNQUANTISED] += repeats * weights
            return part

        copies = layer.experts if layer.kind == "experts" else 1
        core = tuple(marked(part, copies) for part in layer.core)
        before, after = (tuple(map(marked, parts)) for parts in (layer.before, layer.after))
        return replace(layer, before=before, core=core, after=after)

    def _format(self, matrix: Matrix) -> Stored | None:
        closeness = [targets.match(matrix) for targets in self.targets]
        self.matched.update(place for place, close in enumerate(closeness) if close)
        if not any(closeness) or self.skipped.match(matrix):
            return None
        return self.schemes[closeness.index(max(closeness))].stored


def _mean(weights: Counter[Stored]) -> Stored:
    commonest = max(weights, key=lambda stored: weights[stored])
    if len(weights) == 1:
        return commonest
    size_bytes = sum(stored.weight_bytes * count for stored, count in weights.items())
    return commonest._replace(weight_bytes=size_bytes / weights.total())
