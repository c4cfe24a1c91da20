"""Speech models: SeamlessM4T v1 and v2, and Whisper."""

import re
from functools import partial

from perfmodel.errors import ConfigError
from perfmodel.models.checks import check_divides
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Model, Sample
from perfmodel.models.types.seamless import audio, text
from perfmodel.models.types.seamless.config import (
    FRAMES_PER_S,
    SeamlessConfig,
    encoded,
    padded_frames,
)

_SAMPLE_KEYS = ("source", "target", "input_seconds", "input_len", "output_seconds", "output_len")
_M4T_ONLY = re.compile(
    "^encoder_|t2u_|adapt|^upsample_|^resblock_|^unit_|^vocoder_|_embed_dim|variance_|^char_"
    "|^feature_|^conv_|^position_|^sampling_"
)


@register_model("Seamless")
def seamless(config: SeamlessConfig) -> Model:
    check_divides(config, "speech_encoder_attention_heads", "hidden_size")
    check_divides(config, "decoder_attention_heads", "hidden_size")
    return _whisper(config) if config.architecture == "whisper" else _m4t(config)


def _m4t(config: SeamlessConfig) -> Model:
    for module in ("encoder", "t2u_encoder", "t2u_decoder"):
        check_divides(config, f"{module}_attention_heads", "hidden_size")
    _check_vocoder(config)
    blocks = (
        *audio.conformer(config),
        *text.text_encoder(config),
        *text.text_decoder(config, partial(encoded, config)),
        *text.text_to_unit(config),
        *audio.vocoder(config),
    )
    return Model(blocks, {key: getattr(Sample, key) for key in _SAMPLE_KEYS})


def _whisper(config: SeamlessConfig) -> Model:
    if foreign := sorted(filter(_M4T_ONLY.search, config.model_fields_set)):
        raise ConfigError(
            f"architecture = 'whisper' has no use for '{foreign[0]}'; remove it (Whisper is sized "
            "by the speech_encoder_ and decoder_ keys)"
        )
    window, positions = config.max_source_positions, config.max_target_positions
    source = partial(padded_frames, config)
    blocks = (
        *audio.whisper_encoder(config),
        *text.text_decoder(config, source, positions=positions, window=window),
    )
    return Model(blocks, {"input_seconds": window / FRAMES_PER_S, "output_len": Sample.output_len})


def _check_vocoder(config: SeamlessConfig) -> None:
    for first, second in (
        ("upsample_rates", "upsample_kernel_sizes"),
        ("resblock_kernel_sizes", "resblock_dilation_sizes"),
    ):
        one, other = len(getattr(config, first)), len(getattr(config, second))
        if one != other:
            raise ConfigError(f"{first} lists {one} values and {second} {other}; they must pair up")
    if len({len(dilations) for dilations in config.resblock_dilation_sizes}) > 1:
        raise ConfigError(
            f"resblock_dilation_sizes = {config.resblock_dilation_sizes}: "
            "give every kernel the same number of dilations"
        )
    stages = len(config.upsample_rates)
    if config.upsample_initial_channel < 2**stages:
        raise ConfigError(
            f"upsample_initial_channel = {config.upsample_initial_channel} is halved {stages} "
            f"times; make it at least {2**stages}"
        )
