"""Vision transformers: ViT, DINOv2, and the image encoders of CLIP and SigLIP."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from perfmodel.arrays import Num, floor, maximum
from perfmodel.config import Config, Depth, Items, Share, Word
from perfmodel.models import layers
from perfmodel.models.checks import Index, Size, Width, check_at_most, check_divides
from perfmodel.models.layers import NormKind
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
    pooler: Annotated[Literal["none", "dense", "mean", "attention"], Word] = "none"
    """The class token as it is, through one more matrix, or joined with the patches' mean; or a
    learned query's attention to the patches, and an MLP."""
    layer_scale: bool = False
    qkv_bias: bool = True
    attention_dropout: Share = 0.0
    hidden_dropout: Share = 0.0
    class_token: bool = True
    position_rows: Size | None = None
    """Of the learned position table. By default one for each token; 0 for rotary positions."""
    patch_frames: Width = 1
    """Frames that one patch spans. An image is repeated to fill them."""
    norm: Annotated[NormKind, Word] = "layer_norm"
    bias: bool = True
    """Of the matrices other than the queries', keys' and values'."""
    window: Width | None = None
    """Pixels a side of the windows that attention stays within."""
    full_layers: Annotated[frozenset[Index], Items] = frozenset()
    """With a window: the layers that attend to the whole image, by index."""


@register_model("ViT")
def vit(config: ViTConfig) -> Model:
    check_divides(config, "heads", "hidden")
    check_at_most(config, "patch", "image_size")
    patches = partial(image_tokens, config.patch, 0)
    tokens = partial(image_tokens, config.patch, config.class_token + config.register_tokens)
    window = config.window and max(config.window // config.patch, 1) ** 2
    windows = [None if index in config.full_layers else window for index in range(config.layers)]
    pooled = tokens if config.pooler == "attention" else None
    last_norm = Layer(
        "head", config.hidden, config.hidden, (), (layers.norm(config.hidden, config.norm),)
    )
    blocks = (
        Block("emb", (_patch_embedding(config),), group="emb", tokens=patches),
        *(
            Block("transformer", _encoder(config, run), count, depth=len(run), tokens=tokens)
            for run, count in layers.runs(windows)
        ),
        Block("head", (last_norm,), group="emb", tokens=tokens),
        Block("head", _head(config), group="emb", tokens=single, source_tokens=pooled),
    )
    seeing = tuple(replace(block, modality="vision") for block in blocks)
    return Model(seeing, {"image_size": config.image_size}, generates=False)


def image_tokens(patch: int, extra: int, sample: Sample) -> Num:
    return maximum(floor(sample.image_size / patch), 1) ** 2 + extra


def _patch_embedding(config: ViTConfig) -> Layer:
    pixels = config.channels * config.patch_frames * config.patch**2
    rows = config.position_rows
    rows = (config.image_size // config.patch) ** 2 + config.class_token if rows is None else rows
    rows += config.class_token + config.register_tokens  # they are learned rows too
    table = (Embedding(rows, config.hidden, split=False),) if rows else ()
    core = (Linear("patch", pixels, config.hidden, bias=True), *table)
    return Layer("embedding", pixels, config.hidden, core)


def _encoder(config: ViTConfig, windows: Sequence[int | None]) -> tuple[Layer, ...]:
    hidden = config.hidden
    attention = partial(
        layers.attention,
        hidden,
        config.heads,
        causal=False,
        rotary=1.0 if config.position_rows == 0 else 0.0,
        bias=config.qkv_bias,
        output_bias=config.bias,
        dropout=config.attention_dropout > 0,
    )
    scale = (Pointwise("activation", hidden, params=hidden),) if config.layer_scale else ()
    norm = layers.norm(hidden, config.norm)
    return tuple(
        layers.residual(replace(layer, after=scale), norm, dropout=config.hidden_dropout > 0)
        for window in windows
        for layer in (attention(window=window), _mlp(config))
    )


def _mlp(config: ViTConfig) -> Layer:
    return layers.mlp(config.hidden, config.ffn, gated=config.mlp == "swiglu", bias=config.bias)


def _head(config: ViTConfig) -> tuple[Layer, ...]:
    hidden, classes = config.hidden, config.num_classes
    pooled = 2 * hidden if config.pooler == "mean" else hidden
    core: list[Part] = [Pointwise("copy", pooled)]
    if config.pooler == "dense":
        core += [Linear("pooler", hidden, hidden, bias=True), Pointwise("activation", hidden)]
    if classes:
        core += [
            Linear("head", pooled, classes, bias=True, quantised=False),
            layers.label_loss(classes),
        ]
    head = Layer("head", hidden, classes or pooled, tuple(core))
    if config.pooler != "attention":
        return (head,)
    return layers.cross_attention(hidden, config.heads, bias=True), _mlp(config), head
