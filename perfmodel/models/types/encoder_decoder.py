"""Text to text, through an encoder and a decoder that attends to it: T5 and BART."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from perfmodel.arrays import Num, where
from perfmodel.config import Config, Depth, Share, Word
from perfmodel.models import layers
from perfmodel.models.checks import Index, Size, Width, check_divides
from perfmodel.models.layers import NormKind
from perfmodel.models.parts import Pointwise
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Block, Layer, Model, Sample, sequence

DEFAULT_SEQ_LEN = 512


class EncoderDecoderConfig(Config):
    """Two stacks that share a word table. The defaults are T5's."""

    hidden_size: Width
    encoder_layers: Depth
    num_attention_heads: Width
    intermediate_size: Width
    vocab_size: Width
    decoder_layers: Index | None = None
    """By default encoder_layers; 0 for the encoder alone."""
    decoder_attention_heads: Width | None = None
    """By default num_attention_heads."""
    decoder_ffn_dim: Width | None = None
    """By default intermediate_size."""
    head_dim: Width | None = None
    """By default hidden_size over the heads."""
    gated_mlp: bool = False
    norm: Annotated[NormKind, Word] = "rms_norm"
    bias: bool = False
    max_position_embeddings: Width | None = None
    """Rows of each side's table of learned positions. Without it, positions are relative."""
    relative_attention_num_buckets: Size = 32
    """Of each side's table of biases, where positions are relative."""
    head: Annotated[Literal["vocabulary", "none"], Word] = "vocabulary"
    tie_word_embeddings: bool = True
    """Whether the head is the word table too."""
    attention_dropout: Share = 0.0
    hidden_dropout: Share = 0.0
    activation_dropout: Share = 0.0
    """Inside the MLP."""
    activation_variant: Annotated[layers.ActivationVariant, Word] = "fused"
    """How the model's own code spells the MLP's activation; gelu_formula is gelu_new."""
    untried = (*Config.untried, "activation_variant")  # it acts only on eager modules


@register_model("EncoderDecoder")
def encoder_decoder(config: EncoderDecoderConfig) -> Model:
    for key in ("num_attention_heads", "decoder_attention_heads"):
        if getattr(config, key) and not config.head_dim:
            check_divides(config, key, "hidden_size", ", or give head_dim")
    hidden, heads = config.hidden_size, config.num_attention_heads
    positions, norm = config.max_position_embeddings, _norm(config)
    depth = config.encoder_layers if config.decoder_layers is None else config.decoder_layers
    sample = {"seq_len": min(positions or DEFAULT_SEQ_LEN, DEFAULT_SEQ_LEN)}
    words = _embedding(config, heads, tied=False)
    stack = _layer(config, heads, config.intermediate_size, decoder=False)
    reading = partial(Block, phase="prefill")
    encoder = reading("encoder", stack, config.encoder_layers, depth=1)
    states = Layer("head", hidden, hidden, (Pointwise("copy", hidden),), (norm,))
    if not depth:
        ends = reading("emb", (words,), group="emb"), reading("head", (states,), group="emb")
        return Model((ends[0], encoder, ends[1]), sample, positions, generates=False)

    heads, generates = config.decoder_attention_heads or heads, config.head == "vocabulary"
    stack = _layer(config, heads, config.decoder_ffn_dim or config.intermediate_size, decoder=True)
    head = layers.head(
        hidden, config.vocab_size, norm, tied=config.tie_word_embeddings, loss="as_given"
    )
    writing = partial(Block, tokens=_output_tokens, phase="decode" if generates else None)
    blocks = (
        # The encoder's own norm costs the same at either end of it.
        reading("emb", (replace(words, after=(*words.after, norm)),), group="emb"),
        encoder,
        writing("emb", (_embedding(config, heads, tied=True),), group="emb"),
        writing("decoder", stack, depth, depth=1, source_tokens=sequence),
        writing("head", (head if generates else states,), group="emb"),
    )
    return Model(blocks, sample | {"output_len": 0}, positions, generates=generates)


def _norm(config: EncoderDecoderConfig) -> Pointwise:
    variant = "scales_input" if config.norm == "rms_norm" else ""
    return layers.norm(config.hidden_size, config.norm, variant=variant)


def _output_tokens(sample: Sample) -> Num:
    return where(sample.output_len > 0, sample.output_len, sample.seq_len)


def _embedding(config: EncoderDecoderConfig, heads: int, tied: bool) -> Layer:
    positions, dropout = config.max_position_embeddings or 0, config.hidden_dropout > 0
    words = layers.embedding(
        config.vocab_size, config.hidden_size, positions=positions, tied=tied, dropout=dropout
    )
    biases = layers.vectors(config.relative_attention_num_buckets * heads)
    return words if positions else replace(words, after=(*words.after, biases))


def _layer(config: EncoderDecoderConfig, heads: int, ffn: int, decoder: bool) -> tuple[Layer, ...]:
    hidden, dim, bias = config.hidden_size, config.head_dim, config.bias
    dropout = config.attention_dropout > 0
    own = layers.attention(hidden, heads, head_dim=dim, causal=decoder, bias=bias, dropout=dropout)
    cross = layers.cross_attention(hidden, heads, head_dim=dim, bias=bias, dropout=dropout)
    mlp = layers.mlp(
        hidden,
        ffn,
        gated=config.gated_mlp,
        bias=bias,
        activation=config.activation_variant,
        dropout=config.activation_dropout > 0,
    )
    return tuple(
        layers.residual(layer, _norm(config), dropout=config.hidden_dropout > 0)
        for layer in ((own, replace(cross, opens=False), mlp) if decoder else (own, mlp))
    )
