"""Diffusion transformers of images and video: DiT, SD3, FLUX, Qwen-Image and Wan."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

from perfmodel.arrays import Num
from perfmodel.errors import ConfigError
from perfmodel.models.parts import Linear, Pointwise
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Block, Layer, Model, Sample, single
from perfmodel.models.types.diffusion import sublayers
from perfmodel.models.types.diffusion.config import DiffusionConfig

_prompt = attrgetter("input_len")
_NEEDS = {
    **dict.fromkeys(("num_single_layers", "dual_attention_layers", "context_pre_only"), "joint"),
    "embedder_per_layer": "class",
}


@register_model("Diffusion")
def diffusion(config: DiffusionConfig) -> Model:
    for key, needed in _NEEDS.items():
        if getattr(config, key) and config.conditioning != needed:
            raise ConfigError(f"{key} needs conditioning = '{needed}'; set that, or remove the key")
    sample = {"image_size": config.image_size, "seq_len": 0}
    sample |= {"frames": config.frames} if config.vae_frames else {}
    sample |= {"input_len": config.text_tokens} if config.conditioning != "class" else {}
    blocks = tuple(
        replace(block, inference_passes=_passes, phase="prefill", modality="vision")
        for block in _blocks(config)
    )
    return Model(blocks, sample | {"denoising_steps": 1, "guidance_passes": 1}, generates=False)


def _passes(sample: Sample) -> Num:
    return sample.denoising_steps * sample.guidance_passes


def _blocks(config: DiffusionConfig) -> Iterator[Block]:
    hidden, crosses = config.hidden, config.conditioning == "cross"
    patch = config.patch_size**2 * config.patch_frames
    inputs = config.in_channels * (1 if config.packed else patch)
    outputs = config.out_channels * patch if config.out_channels else inputs
    patches = Layer("embedding", inputs, hidden, (Linear("patch", inputs, hidden, bias=True),))
    yield Block("emb", (patches,), group="emb", tokens=config.latent_tokens)
    if not config.embedder_per_layer:
        shared = [sublayers.per_sample("modulation", hidden, 6 * hidden)] * crosses
        timestep = Layer("embedding", 1, hidden, (*sublayers.embedders(config), *shared))
        yield Block("emb", (timestep,), group="emb", tokens=single)
    if config.conditioning != "class":
        more = Pointwise("activation", hidden), Linear("text", hidden, hidden, bias=True)
        core = (Linear("text", config.text_dim, hidden, bias=True), *more * crosses)
        text = Layer("embedding", config.text_dim, hidden, core)
        yield Block("emb", (text,), group="emb", tokens=_prompt)
    for layer, count, reads_prompt in _stacks(config):
        source = _prompt if reads_prompt else None
        yield Block(
            "transformer", layer, count, depth=1, tokens=config.tokens, source_tokens=source
        )
    before = sublayers.modulation(config, 2), *sublayers.modulated_norm(hidden)
    last = Linear("head", hidden, outputs, bias=True, quantised=False)
    head = Layer("head", hidden, outputs, (last,), before)
    yield Block("head", (head,), group="emb", tokens=config.latent_tokens)


def _stacks(config: DiffusionConfig) -> Iterator[tuple[tuple[Layer, ...], int, bool]]:
    """Each run of like layers, its length, and whether it tells the prompt's tokens apart."""
    count = config.num_layers
    if config.conditioning == "class":
        yield sublayers.class_layer(config), count, False
    elif config.conditioning == "cross":
        yield sublayers.cross_layer(config), count, True
    else:
        updating = count - config.context_pre_only
        kinds = ((i in config.dual_attention_layers, i < updating) for i in range(count))
        for kind, run in groupby(kinds):
            yield sublayers.joint_layer(config, *kind), len(list(run)), True
    if config.num_single_layers:
        yield sublayers.single_layer(config), config.num_single_layers, False
