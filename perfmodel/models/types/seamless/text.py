"""Plain transformer encoders and decoders: the text modules and the text-to-unit model."""

from dataclasses import replace
from functools import partial

from perfmodel.models import layers
from perfmodel.models.parts import Linear, Pointwise
from perfmodel.models.structure import Block, Layer, Length
from perfmodel.models.types.seamless import config as lengths
from perfmodel.models.types.seamless.config import SeamlessConfig

_UNIT_DECODER_TAPS = 7  # fixed in SeamlessM4T v2's decoder layer


def layer_norm(width: int) -> Pointwise:
    return layers.norm(width, "layer_norm")


def then_norm(layer: Layer) -> Layer:
    return replace(layer, after=(*layer.after, layer_norm(layer.outputs)))


def _residual(config: SeamlessConfig, layer: Layer) -> Layer:
    return layers.residual(layer, layer_norm(config.hidden_size), dropout=config.dropout > 0)


def _attention(
    config: SeamlessConfig, heads: int, *, causal: bool, window: int | None = None
) -> Layer:
    hidden, dropout = config.hidden_size, config.attention_dropout > 0
    layer = layers.attention(
        hidden, heads, causal=causal, window=window, bias=True, dropout=dropout
    )
    return _residual(config, layer)


def _mlp(config: SeamlessConfig, width: int) -> Layer:
    return _residual(config, layers.mlp(config.hidden_size, width, bias=True))


def encoder_layer(
    config: SeamlessConfig, heads: int, width: int, window: int | None = None
) -> tuple[Layer, ...]:
    return (_attention(config, heads, causal=False, window=window), _mlp(config, width))


def _decoder_layer(
    config: SeamlessConfig, heads: int, width: int, window: int | None = None
) -> tuple[Layer, ...]:
    dropout = config.attention_dropout > 0
    cross = layers.cross_attention(
        config.hidden_size, heads, window=window, bias=True, dropout=dropout
    )
    return (_attention(config, heads, causal=True), _residual(config, cross), _mlp(config, width))


def _decoder(config: SeamlessConfig, stack: Block, vocab: int, positions: int = 0) -> list[Block]:
    """An autoregressive stack, between its embedding and its head."""
    hidden = config.hidden_size
    words = layers.embedding(vocab, hidden, positions=positions)
    head = layers.head(hidden, vocab, layer_norm(hidden), tied=config.tie_word_embeddings)
    end = partial(Block, stack.name, group="emb", tokens=stack.tokens, phase="decode")
    return [end((words,)), replace(stack, depth=1, phase="decode"), end((head,))]


def text_encoder(config: SeamlessConfig) -> list[Block]:
    words = layers.embedding(config.vocab_size, config.hidden_size, tied=config.tie_word_embeddings)
    stack = encoder_layer(config, config.encoder_attention_heads, config.encoder_ffn_dim)
    block = partial(Block, "text_encoder", tokens=lengths.text_in)
    return [block((words,), group="emb"), block(stack, config.encoder_layers, depth=1)]


def text_decoder(
    config: SeamlessConfig, source: Length, *, positions: int = 0, window: int | None = None
) -> list[Block]:
    stack = Block(
        "text_decoder",
        _decoder_layer(config, config.decoder_attention_heads, config.decoder_ffn_dim, window),
        config.decoder_layers,
        tokens=lengths.text_out,
        source_tokens=source,
    )
    return _decoder(config, stack, config.vocab_size, positions)


def text_to_unit(config: SeamlessConfig) -> list[Block]:
    stack = encoder_layer(config, config.t2u_encoder_attention_heads, config.t2u_encoder_ffn_dim)
    encoder = Block("t2u", stack, config.t2u_encoder_layers, depth=1, tokens=lengths.text_spoken)
    if config.architecture == "m4t_v2":
        return [encoder, *_parallel_unit_decoder(config)]
    decoder = Block(
        "t2u",
        _decoder_layer(config, config.t2u_decoder_attention_heads, config.t2u_decoder_ffn_dim),
        config.t2u_decoder_layers,
        tokens=partial(lengths.units, config),
        source_tokens=lengths.text_spoken,
    )
    return [encoder, *_decoder(config, decoder, config.t2u_vocab_size)]


def _parallel_unit_decoder(config: SeamlessConfig) -> list[Block]:
    """v2 predicts how long each character lasts, and then all units at once."""
    hidden, taps = config.hidden_size, _UNIT_DECODER_TAPS
    durations = duration_predictor(
        hidden, config.t2u_variance_predictor_hidden_dim, config.t2u_variance_predictor_kernel_size
    )
    convolutions = (
        Linear("conv_in", hidden, hidden, "column", bias=True, taps=taps),
        Pointwise("activation", hidden),
        Linear("conv_out", hidden, hidden, "row", bias=True, taps=taps),
    )
    stack = (
        _attention(config, config.t2u_decoder_attention_heads, causal=False),
        _residual(config, Layer("convolution", hidden, hidden, convolutions)),
    )
    on_characters = partial(Block, "t2u", tokens=lengths.characters)
    on_units = partial(Block, "t2u", tokens=partial(lengths.units, config))
    return [
        on_characters((layers.embedding(config.char_vocab_size, hidden),), group="emb"),
        on_characters(durations),
        on_units(stack, config.t2u_decoder_layers, depth=1),
        on_units((layers.head(hidden, config.t2u_vocab_size, layer_norm(hidden)),), group="emb"),
    ]


def duration_predictor(inputs: int, width: int, taps: int) -> tuple[Layer, ...]:
    return (
        then_norm(layers.convolution(inputs, width, taps)),
        then_norm(layers.convolution(width, width, taps)),
        layers.dense(width, 1, bias=True),
    )
