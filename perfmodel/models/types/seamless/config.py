"""A speech model's keys, and the length of the sequence in each of its modules."""

import math
from typing import Annotated, Literal

from pydantic import Field

from perfmodel.arrays import Num, ceil, floor
from perfmodel.config import Config, Depth, Items, Number, Share, Word
from perfmodel.models.checks import Width
from perfmodel.models.structure import Sample

# 10 ms hops, stacked in pairs (SeamlessM4T) or halved by a strided convolution (Whisper).
FRAMES_PER_S = 50
CHARACTERS_PER_TOKEN = 4  # the usual figure for English; it sizes only the duration predictor

Few = Annotated[int, Field(ge=0, le=8), Number]
Small = Annotated[int, Field(ge=1, le=256), Number]
Smalls = Annotated[tuple[Small, ...], Field(min_length=1, max_length=8), Items]


class SeamlessConfig(Config):
    """Speech or text, in and out. Names are Hugging Face's, and defaults SeamlessM4T Large's."""

    architecture: Annotated[Literal["m4t_v2", "m4t_v1", "whisper"], Word] = "m4t_v2"
    hidden_size: Width = 1024
    vocab_size: Width = 256102
    tie_word_embeddings: bool = True
    dropout: Share = 0.0
    attention_dropout: Share = 0.0

    speech_encoder_layers: Depth = 24
    speech_encoder_attention_heads: Width = 16
    speech_encoder_intermediate_size: Width = 4096
    feature_projection_input_dim: Width = 160
    conv_depthwise_kernel_size: Small = 31
    position_embeddings_type: (
        Annotated[Literal["relative", "relative_key", "rotary"], Word] | None
    ) = None
    """By default relative for m4t_v1 and relative_key for m4t_v2."""
    num_adapter_layers: Few = 1
    adaptor_kernel_size: Small = 8
    adaptor_stride: Small = 8

    encoder_layers: Depth = 24
    encoder_attention_heads: Width = 16
    encoder_ffn_dim: Width = 8192
    decoder_layers: Depth = 24
    decoder_attention_heads: Width = 16
    decoder_ffn_dim: Width = 8192

    t2u_encoder_layers: Depth = 6
    t2u_encoder_attention_heads: Width = 16
    t2u_encoder_ffn_dim: Width = 8192
    t2u_decoder_layers: Depth = 6
    t2u_decoder_attention_heads: Width = 16
    t2u_decoder_ffn_dim: Width = 8192
    """For m4t_v1: v2's unit decoder has convolutions instead."""
    t2u_vocab_size: Width = 10082
    char_vocab_size: Width = 10943
    t2u_variance_predictor_hidden_dim: Width = 256
    t2u_variance_predictor_kernel_size: Small = 3

    sampling_rate: Width = 16000
    unit_hifi_gan_vocab_size: Width = 10000
    unit_embed_dim: Width = 1280
    lang_embed_dim: Width = 256
    spkr_embed_dim: Width = 256
    vocoder_num_langs: Width = 36
    vocoder_num_spkrs: Width = 200
    variance_predictor_kernel_size: Small = 3
    upsample_initial_channel: Width = 512
    upsample_rates: Smalls = (5, 4, 4, 2, 2)
    upsample_kernel_sizes: Smalls = (11, 8, 8, 4, 4)
    resblock_kernel_sizes: Smalls = (3, 7, 11)
    resblock_dilation_sizes: tuple[Smalls, ...] = ((1, 3, 5),) * 3

    num_mel_bins: Width = 128
    """For whisper."""
    max_source_positions: Width = 1500
    """For whisper: the frames in one window of audio."""
    max_target_positions: Width = 448
    """For whisper: the rows of the decoder's position table."""


def frames(config: SeamlessConfig, adapters: int, sample: Sample) -> Num:
    """The speech encoder's positions, after this many layers of its adapter."""
    if sample.source != "speech":
        return 0
    length = ceil(sample.input_seconds * FRAMES_PER_S)
    padding = config.adaptor_stride // 2 * 2
    for _ in range(adapters):
        steps = floor((length + padding - config.adaptor_kernel_size) / config.adaptor_stride)
        length = steps * (steps > 0) + 1
    return length


def padded_frames(config: SeamlessConfig, sample: Sample) -> Num:
    """Whisper pads its audio to whole windows."""
    window = config.max_source_positions
    return ceil(sample.input_seconds * FRAMES_PER_S / window) * window


def text_in(sample: Sample) -> Num:
    return sample.input_len if sample.source == "text" else 0


def encoded(config: SeamlessConfig, sample: Sample) -> Num:
    """The positions that the text decoder attends to, from whichever encoder ran."""
    return frames(config, config.num_adapter_layers, sample) + text_in(sample)


def text_out(sample: Sample) -> Num:
    return sample.output_len


def text_spoken(sample: Sample) -> Num:
    return sample.output_len if sample.target == "speech" else 0


def characters(sample: Sample) -> Num:
    return CHARACTERS_PER_TOKEN * text_spoken(sample)


def units(config: SeamlessConfig, sample: Sample) -> Num:
    """Discrete speech units, each of which the vocoder turns into a run of samples."""
    units_per_s = config.sampling_rate / math.prod(config.upsample_rates)
    return ceil(sample.output_seconds * units_per_s) if sample.target == "speech" else 0
