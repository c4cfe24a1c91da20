"""The model type of a captured PyTorch module."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from perfmodel.config import MAX_LAYERS, Config, Count, Depth, Whole
from perfmodel.models.captured import CapturedPart, CapturedPartConfig
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Block, Capture, Layer, Model, single


class CapturedLayer(Config):
    """One call of a repeated submodule, or all that runs between two."""

    parts: Annotated[tuple[CapturedPartConfig, ...], Field(min_length=1)]
    inputs: Whole
    """A sample's elements that it or later layers read of earlier ones: what a pipeline sends."""


class CapturedBlock(Config):
    """Layers that repeat."""

    name: str
    role: Literal["input", "layers", "between", "head"]
    """Pipelines split `layers`, FSDP wraps them, and recomputation repeats them."""
    layers: Annotated[tuple[CapturedLayer, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    repeat: Depth = 1


class CapturedConfig(Config):
    """A PyTorch module's forward and backward pass, as `perfmodel.from_torch` writes it."""

    untried: ClassVar = ("inputs", "seq_len", "image_size", "causal", "checkpoints", "warnings")

    blocks: Annotated[tuple[CapturedBlock, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    inputs: str = ""
    """The types and shapes of the inputs that it was captured on."""
    seq_len: Count | None = None
    """Their tokens, if the first is a batch of token ids."""
    image_size: Count | None = None
    """Their pixels a side, if the first is a batch of square images."""
    causal: bool = False
    """It predicts each next token, so the constants that were fitted to LLMs apply."""
    checkpoints: bool = False
    """The module checkpoints its activations, so a task's `recompute` is full by default."""
    warnings: tuple[str, ...] = ()
    """Where the capture may mislead. Every result repeats them."""


@register_model("Captured")
def captured(config: CapturedConfig) -> Model:
    sample = config.model_dump(include={"seq_len", "image_size"}, exclude_none=True)
    capture = Capture(config.inputs, config.causal, config.checkpoints, config.warnings)
    return Model(tuple(map(_block, config.blocks)), sample, generates=False, capture=capture)


def _block(config: CapturedBlock) -> Block:
    parts = [tuple(map(CapturedPart, layer.parts)) for layer in config.layers]
    kind: Literal["head", "mlp"] = "head" if config.role == "head" else "mlp"
    layers = tuple(
        Layer(kind, layer.inputs, layer.inputs, core, opens=True)
        for layer, core in zip(config.layers, parts, strict=True)
    )
    forward, backward = (
        sum(part.matmul_flops(backward) for core in parts for part in core)
        for backward in (False, True)
    )
    return Block(
        config.name,
        layers,
        config.repeat,
        group="emb" if config.role in ("input", "head") else "transformer",
        depth=len(layers) if config.role == "layers" else 0,
        tokens=single,
        backward_ratio=float(backward / forward) if forward else 0.0,
    )
