"""Quantised checkpoints: the formats that `quantization_config` gives a model's matrices."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from perfmodel.config import parse
from perfmodel.errors import ConfigError
from perfmodel.models.parts import Linear, Part
from perfmodel.models.quantization.methods import Quantization, Scheme
from perfmodel.models.quantization.modules import Modules, module_names
from perfmodel.models.structure import Block, Checkpoint, Layer, Model, Stored

_KEY = "quantization_config"
_KINDS = ("attention", "mlp", "experts")  # a head or an embedding stays in 16 bits


def as_stored(model: Model, config: Mapping[str, Any], origin: str) -> Model:
    """The model with its checkpoint's formats, and a mark on each matrix that is spared."""
    inner = config.get("text_config")
    given = config.get(_KEY) or (inner.get(_KEY) if isinstance(inner, Mapping) else None)
    if not given:
        return model
    if not isinstance(given, Mapping):
        raise ConfigError(f"{origin}: {_KEY} must be an object")
    keys = {key: value for key, value in given.items() if value is not None}
    keys = {"expert_dtype": config.get("expert_dtype")} | keys
    method = parse(Quantization, keys, f"{origin}: {_KEY}")
    if not (schemes := method.schemes()):
        return replace(model, checkpoint=Checkpoint(method.name, {}))
    marker = _Marker(schemes, Modules(method.skipped()), method.quantises_towers)
    blocks = tuple(marker.blocks(model.blocks))
    checkpoint = Checkpoint(method.name, marker.formats, method.kv_dtype)
    return replace(model, blocks=blocks, checkpoint=checkpoint) if marker.formats else model


class _Marker:
    def __init__(self, schemes: list[Scheme], skipped: Modules, towers: bool) -> None:
        self.schemes = [(Modules(targets) if targets else None, x) for targets, x in schemes]
        self.skipped, self.towers = skipped, towers
        self.formats: dict[str, Stored] = {}

    def blocks(self, blocks: tuple[Block, ...]) -> Iterator[Block]:
        """Each is cut where its repeats differ."""
        start = 0
        for block in blocks:
            firsts = (
                start + turn * block.depth for turn in range(block.repeat if block.depth else 1)
            )
            repeats = [self._layers(block, first) for first in firsts]
            for layers, alike in groupby(repeats):
                count = len([*alike]) if block.depth else block.repeat
                yield replace(block, layers=layers, repeat=count)
            start += block.repeat * block.depth

    def _layers(self, block: Block, first: int) -> tuple[Layer, ...]:
        return tuple(
            self._layer(block, layer, first + place)
            for place, unit in enumerate(block.units)
            for layer in block.layers[unit]
        )

    def _layer(self, block: Block, layer: Layer, index: int) -> Layer:
        def marked(part: Part) -> Part:
            if not isinstance(part, Linear) or not part.quantised:
                return part
            names = module_names(block, layer, part, index)
            fitting = (x for targets, x in self.schemes if targets is None or targets.has(names))
            stored = next(fitting, None)
            reached = layer.kind in _KINDS and (self.towers or not block.is_tower)
            if stored is None or not reached or self.skipped.has(names):
                return replace(part, spared=True)
            if not block.is_tower or layer.kind not in self.formats:
                self.formats[layer.kind] = stored
            return part

        before, core, after = (
            tuple(map(marked, x)) for x in (layer.before, layer.core, layer.after)
        )
        return replace(layer, before=before, core=core, after=after)
