"""The encoders that turn images and sounds into a language model's tokens."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field

from perfmodel.arrays import Num
from perfmodel.config import Config, Depth, Items, Number, Word
from perfmodel.models import layers
from perfmodel.models.checks import Size, Width
from perfmodel.models.parts import Linear, Part, Pointwise, ShortConv
from perfmodel.models.structure import Block, Layer, Length, Sample
from perfmodel.models.types.vit import ViTConfig, image_tokens, vit

ProjectorWidth = Annotated[Literal["text", "vision", "merged"], Word] | Width


class TowerConfig(ViTConfig):
    """A ViT, and the projector from its patches to the language model's width."""

    num_classes: Size = 0
    merge: Annotated[int, Field(ge=1, le=1024), Number] = 1
    """Patches a side that become one token."""
    merge_by_mean: bool = False
    """Otherwise they are laid side by side, and so widen the projector's input."""
    projector: Annotated[tuple[ProjectorWidth, ...], Field(max_length=16), Items] = ("text",)
    """Its inner widths: numbers, or that of the text, the vision tower or the merged patches."""
    projectors: Depth = 1
    """More than one where inner layers' features are fed in too (DeepStack)."""


class AudioConfig(Config):
    """A conformer."""

    layers: Depth
    hidden: Width
    conv_kernel: Width = 5
    outputs: Width
    """The width that it hands to the projector."""


def vision_tower(config: TowerConfig, text_width: int) -> tuple[Block, ...]:
    merged = config.hidden * (1 if config.merge_by_mean else config.merge**2)
    named = {"text": text_width, "vision": config.hidden, "merged": merged}
    widths = merged, *(named[x] if isinstance(x, str) else x for x in config.projector), text_width
    projector = tuple(layers.dense(*pair, bias=True) for pair in pairwise(widths))
    tokens = partial(image_tokens, config.patch * config.merge, 0)
    return (
        *(_in_tower(block, "vision") for block in vit(config).blocks),
        _in_tower(Block("", projector, config.projectors, tokens=tokens), "projector"),
    )


def _in_tower(block: Block, name: str) -> Block:
    return replace(
        block,
        name=name,
        group="transformer",
        depth=0,
        tokens=partial(_if_images, block.tokens),
        sequences=_images,
        layers=tuple(replace(x, kind="mlp") if x.kind == "head" else x for x in block.layers),
        modality="vision",
    )


def _images(sample: Sample) -> Num:
    return max(sample.images_per_sample, 1)


def _if_images(length: Length, sample: Sample) -> Num:
    return length(sample) * (sample.images_per_sample > 0)


def _unused(sample: Sample) -> Num:
    return 0


def audio_tower(config: AudioConfig, text_width: int) -> tuple[Block, ...]:
    hidden, outputs = config.hidden, config.outputs
    convolved: tuple[Part, ...] = (
        Linear("up", hidden, 2 * hidden),
        Pointwise("gate", hidden),
        ShortConv(hidden, config.conv_kernel),
        Linear("down", hidden, hidden),
    )
    attention = layers.attention(hidden, 1, causal=False)
    attention = replace(attention, before=(Linear("positions", hidden, hidden),))
    half = layers.mlp(hidden, 4 * hidden)
    conformer = half, attention, Layer("convolution", hidden, hidden, convolved), half
    ends = tuple(layers.dense(*x) for x in pairwise((hidden, hidden, outputs, text_width)))
    return tuple(
        Block("audio", each, repeat, tokens=_unused, modality="audio")
        for each, repeat in ((conformer, config.layers), (ends, 1))
    )
