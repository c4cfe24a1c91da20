"""Vision transformers: ViT and DINOv2."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from perfmodel.arrays import Num, floor, maximum
from perfmodel.config import Config, Depth, Share, Word
from perfmodel.models import layers
from perfmodel.models.checks import Size, Width, check_at_most, check_divides
from perfmodel.models.parts import Embedding, Linear, Part, Pointwise
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Block, Layer, Model, Sample, single


class ViTConfig(Config):
    """A transformer encoder over an image's patches and a class token."""

    layers: Depth
    hidden: Width
    heads: Width
    ffn: Width
    """The MLP's width."""
    mlp: Annotated[Literal["gelu", "swiglu"], Word] = "gelu"
    patch: Width = 16
    """Pixels a side."""
    image_size: Width = 224
    """Pixels a side: sizes the position table, and is the task's default."""
    channels: Width = 3
    num_classes: Size = 1000
    """Zero for a backbone with no classifier."""
    register_tokens: Size = 0
    pooler: Annotated[Literal["none", "dense", "mean"], Word] = "none"
    """The class token as it is, through one more matrix, or joined with the patches' mean."""
    layer_scale: bool = False
    qkv_bias: bool = True
    attention_dropout: Share = 0.0
    hidden_dropout: Share = 0.0


@register_model("ViT")
def vit(config: ViTConfig) -> Model:
    check_divides(config, "heads", "hidden")
    check_at_most(config, "patch", "image_size")
    patches = partial(_tokens, config.patch, 0)
    tokens = partial(_tokens, config.patch, 1 + config.register_tokens)
    blocks = (
        Block("emb", (_patch_embedding(config),), group="emb", tokens=patches),
        Block("transformer", _encoder(config), config.layers, depth=1, tokens=tokens),
        Block("head", (_head(config),), group="emb", tokens=single),
    )
    return Model(blocks, {"image_size": config.image_size})


def _tokens(patch: int, extra: int, sample: Sample) -> Num:
    return maximum(floor(sample.image_size / patch), 1) ** 2 + extra


def _patch_embedding(config: ViTConfig) -> Layer:
    pixels = config.channels * config.patch**2
    positions = (config.image_size // config.patch) ** 2 + 1
    core = (
        Linear("patch", pixels, config.hidden, bias=True),
        # The class and register tokens are learned rows too.
        Embedding(positions + 1 + config.register_tokens, config.hidden, split=False),
    )
    return Layer("embedding", pixels, config.hidden, core)


def _encoder(config: ViTConfig) -> tuple[Layer, ...]:
    hidden = config.hidden
    attention = layers.attention(
        hidden,
        config.heads,
        causal=False,
        bias=config.qkv_bias,
        output_bias=True,
        dropout=config.attention_dropout > 0,
    )
    mlp = layers.mlp(hidden, config.ffn, gated=config.mlp == "swiglu", bias=True)
    scale = (Pointwise("activation", hidden, params=hidden),) if config.layer_scale else ()
    norm = layers.norm(hidden, "layer_norm")
    return tuple(
        layers.residual(replace(layer, after=scale), norm, dropout=config.hidden_dropout > 0)
        for layer in (attention, mlp)
    )


def _head(config: ViTConfig) -> Layer:
    hidden, classes = config.hidden, config.num_classes
    pooled = 2 * hidden if config.pooler == "mean" else hidden
    core: list[Part] = [Pointwise("copy", pooled)]
    if config.pooler == "dense":
        core += [Linear("pooler", hidden, hidden, bias=True), Pointwise("activation", hidden)]
    if classes:
        core += [
            Linear("head", pooled, classes, bias=True, quantised=False),
            Pointwise("loss", classes),
        ]
    return Layer(
        "head", hidden, classes or pooled, tuple(core), (layers.norm(hidden, "layer_norm"),)
    )
