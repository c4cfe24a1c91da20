"""Two encoders trained to agree, of an image and of its caption: CLIP and SigLIP."""

from dataclasses import replace
from operator import attrgetter

from perfmodel.config import Config, Depth
from perfmodel.models import layers
from perfmodel.models.checks import Size, Width, check_divides
from perfmodel.models.parts import Linear
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Block, Layer, Model, single
from perfmodel.models.types.vit import ViTConfig, vit


class CLIPConfig(Config):
    """The keys other than `vision` are the text encoder's."""

    vision: ViTConfig
    """The image encoder. Its num_classes is the width that it projects to, or 0."""
    hidden_size: Width
    num_hidden_layers: Depth
    num_attention_heads: Width
    intermediate_size: Width
    vocab_size: Width
    max_position_embeddings: Width = 77
    """Also the default of a task's input_tokens."""
    causal: bool = True
    projection_dim: Size | None = None
    """By default hidden_size."""


@register_model("CLIP")
def clip(config: CLIPConfig) -> Model:
    check_divides(config, "num_attention_heads", "hidden_size")
    hidden, positions = config.hidden_size, config.max_position_embeddings
    norm, caption = layers.norm(hidden, "layer_norm"), attrgetter("input_len")
    attention = layers.attention(
        hidden, config.num_attention_heads, causal=config.causal, bias=True
    )
    mlp = layers.mlp(hidden, config.intermediate_size, bias=True)
    encoder = tuple(layers.residual(layer, norm) for layer in (attention, mlp))
    words = layers.embedding(config.vocab_size, hidden, positions=positions)
    joint = config.projection_dim or hidden
    head = Layer("head", hidden, joint, (Linear("head", hidden, joint, quantised=False),), (norm,))
    blocks = (
        *(replace(block, name="vision") for block in vit(config.vision).blocks),
        Block("text", (words,), group="emb", tokens=caption),
        Block("text", encoder, config.num_hidden_layers, depth=1, tokens=caption),
        Block("text", (head,), group="emb", tokens=single),
    )
    sample = {"image_size": config.vision.image_size, "input_len": positions}
    return Model(blocks, sample, generates=False)
