"""The modules that touch sound: the speech encoders and the vocoder."""

from dataclasses import replace
from functools import partial

from perfmodel.models import layers
from perfmodel.models.parts import Embedding, Linear, Pointwise
from perfmodel.models.structure import Block, Layer
from perfmodel.models.types.seamless import config as lengths
from perfmodel.models.types.seamless.config import SeamlessConfig
from perfmodel.models.types.seamless.text import (
    duration_predictor,
    encoder_layer,
    layer_norm,
    then_norm,
)

_WHISPER_TAPS = 3  # of both convolutions before Whisper's encoder
_VOCODER_TAPS = 7  # of HiFi-GAN's first and last convolutions


def conformer(config: SeamlessConfig) -> list[Block]:
    """SeamlessM4T's speech encoder, and the adapter that shortens its output."""
    hidden, features = config.hidden_size, config.feature_projection_input_dim
    linear = Linear("features", features, hidden, bias=True)
    projection = Layer("mlp", features, hidden, (linear,), before=(layer_norm(features),))
    ffn = _residual(layers.mlp(hidden, config.speech_encoder_intermediate_size, bias=True))
    stack = (ffn, _relative_attention(config), _convolution_module(config), then_norm(ffn))
    block = partial(Block, "speech_encoder", tokens=partial(lengths.frames, config, 0))
    attention = layers.attention(
        hidden, config.speech_encoder_attention_heads, causal=False, bias=True
    )
    pool = _pool(config)  # once for the attention's input and once for its residual
    adapter = (pool, pool, layers.residual(attention, None), ffn)
    return [
        block((projection,)),
        block(stack, config.speech_encoder_layers, depth=1),
        block((ffn,)),
        *(
            block(adapter, tokens=partial(lengths.frames, config, index + 1))
            for index in range(config.num_adapter_layers)
        ),
    ]


def _residual(layer: Layer) -> Layer:
    return layers.residual(layer, layer_norm(layer.inputs))


def _relative_attention(config: SeamlessConfig) -> Layer:
    hidden = config.hidden_size
    usual = "relative" if config.architecture == "m4t_v1" else "relative_key"
    kind = config.position_embeddings_type or usual
    layer = layers.attention(
        hidden,
        config.speech_encoder_attention_heads,
        causal=False,
        rotary=float(kind == "rotary"),
        bias=True,
        position_products={"relative": 2.0, "relative_key": 1.0, "rotary": 0.0}[kind],
    )
    if kind == "relative":  # projects all 2T - 1 offsets, and scores each query against them
        offsets = Linear("positions", hidden, hidden, "column", rows_per_token=2)
        layer = replace(layer, core=(layer.core[0], offsets, *layer.core[1:]))
    return _residual(layer)


def _convolution_module(config: SeamlessConfig) -> Layer:
    hidden, taps = config.hidden_size, config.conv_depthwise_kernel_size
    core = (
        Linear("pointwise_in", hidden, 2 * hidden, "column"),
        Pointwise("gate", hidden),
        Linear("depthwise", hidden, hidden, "column", taps=taps, groups=hidden),
        layer_norm(hidden),
        Pointwise("activation", hidden),
        Linear("pointwise_out", hidden, hidden, "row"),
    )
    return _residual(Layer("convolution", hidden, hidden, core))


def _pool(config: SeamlessConfig) -> Layer:
    hidden, stride = config.hidden_size, config.adaptor_stride
    strided = Linear("pool", hidden, 2 * hidden, bias=True, taps=config.adaptor_kernel_size)
    norm = replace(layer_norm(hidden), width=stride * hidden)
    return Layer(
        "convolution", stride * hidden, hidden, (strided, Pointwise("gate", hidden)), (norm,)
    )


def whisper_encoder(config: SeamlessConfig) -> list[Block]:
    hidden, window = config.hidden_size, config.max_source_positions
    stem = (
        layers.convolution(config.num_mel_bins, hidden, _WHISPER_TAPS, rows_per_token=2),
        layers.convolution(hidden, hidden, _WHISPER_TAPS),
    )
    positions = Layer("embedding", 1, hidden, (Embedding(window, hidden, split=False),))
    heads, width = config.speech_encoder_attention_heads, config.speech_encoder_intermediate_size
    block = partial(Block, "speech_encoder", tokens=partial(lengths.padded_frames, config))
    return [
        block(stem),
        block((positions,), group="emb"),
        block(encoder_layer(config, heads, width, window), config.speech_encoder_layers, depth=1),
    ]


def vocoder(config: SeamlessConfig) -> list[Block]:
    """HiFi-GAN: each stage multiplies the samples per unit and halves the channels."""
    unit, channels = config.unit_embed_dim, config.upsample_initial_channel
    lookups = (
        Embedding(config.unit_hifi_gan_vocab_size, unit, split=False),
        Embedding(config.vocoder_num_spkrs, config.spkr_embed_dim, split=False),
        Embedding(config.vocoder_num_langs, config.lang_embed_dim, split=False),
    )
    width = sum(lookup.width for lookup in lookups)
    durations = duration_predictor(unit, unit, config.variance_predictor_kernel_size)
    block = partial(Block, "vocoder", tokens=partial(lengths.units, config))
    blocks = [
        block((Layer("embedding", len(lookups), width, lookups),), group="emb"),
        block((*durations, layers.convolution(width, channels, _VOCODER_TAPS))),
    ]
    samples = 1
    for rate, kernel in zip(config.upsample_rates, config.upsample_kernel_sizes, strict=True):
        blocks.append(block((_upsampler(channels, kernel, samples, rate),)))
        channels, samples = channels // 2, samples * rate
        pairs = tuple(_dilated(channels, taps, samples) for taps in config.resblock_kernel_sizes)
        blocks.append(block(pairs, len(config.resblock_dilation_sizes[0])))
    return [
        *blocks,
        block((layers.convolution(channels, 1, _VOCODER_TAPS, rows_per_token=samples),)),
    ]


def _upsampler(channels: int, taps: int, samples: int, rate: int) -> Layer:
    """A transposed convolution, which applies all its taps once to each input."""
    outputs = channels // 2 * samples * rate
    spread = Linear(
        "upsample", channels, channels // 2, bias=True, taps=taps, rows_per_token=samples
    )
    return Layer(
        "convolution", channels * samples, outputs, (spread, Pointwise("activation", outputs))
    )


def _dilated(channels: int, taps: int, samples: int) -> Layer:
    """Two convolutions and a residual; the dilation itself costs nothing."""
    one = layers.convolution(channels, channels, taps, rows_per_token=samples)
    return layers.residual(replace(one, core=one.core * 2), None)
