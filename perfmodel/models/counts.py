"""Counts that follow from a model alone: FLOPs and the size of the KV cache."""

from dataclasses import replace
from typing import Any

import numpy as np

from perfmodel.arrays import Num, integer, scale, some, total
from perfmodel.config import Config, Count, parse
from perfmodel.errors import ConfigError, either
from perfmodel.files import Source
from perfmodel.models.loading import load_model
from perfmodel.models.parts import Lengths
from perfmodel.models.structure import Block, Model, Sample
from perfmodel.operations import DTYPE_BYTES

_LARGEST_IMAGE = 2**14  # pixels a side: how far an image of a given sequence length is looked for


def default_sample(model: Model) -> Sample:
    """The input that the model is run on where a task states none."""
    return Sample(**model.sample)


def block_flops(block: Block, sample: Sample, masked: bool = True) -> Num:
    """Matmul and convolution FLOPs of one repeat, for one sample.

    With `masked`, attention counts only the scores that its causal mask and window leave.
    """
    lengths = block.lengths(sample, masked)
    per_token = total(
        scale(part.flops(lengths), uses)
        for layer in block.layers
        for parts, uses in ((layer.before + layer.after, 1), (layer.core, layer.top_k))
        for part in parts
    )
    return scale(per_token * lengths.tokens, block.sequences(sample))


def state_bytes(block: Block, lengths: Lengths, ranks: Num = 1, kv_dtype: str = "bf16") -> Num:
    """What one repeat holds for a request, on one of the `ranks` of a TP group."""
    parts = (part for layer in block.layers for part in layer.parts)
    states = (part.state(lengths, ranks) for part in parts) if block.runs_in("decode") else ()
    return total(scale(size, DTYPE_BYTES[dtype or kv_dtype]) for size, dtype in states)


def forward_flops(model: Model, sample: Sample, masked: bool = True) -> Num:
    """FLOPs of the deployed model's forward pass on one sample."""
    return total(block.repeat * block_flops(block, sample, masked) for block in model.deployed)


def kv_bytes_per_token(model: Model) -> int:
    """What one more token adds to a bf16 KV cache, before any sliding window fills."""
    sample = default_sample(model)
    used = [block for block in model.deployed if some(block.tokens(sample))]
    empty, one = (total(x.repeat * state_bytes(x, Lengths(n, 0)) for x in used) for n in (0, 1))
    return integer(one - empty)


def state_elements(model: Model) -> int:
    """What a sequence holds whatever its length: recurrent state, and convolutions' inputs."""
    held = (
        block.repeat * part.state(Lengths(0, 0), 1).elements
        for block in model.deployed
        if block.runs_in("decode")
        for layer in block.layers
        for part in layer.parts
    )
    return integer(total(held))


class _Length(Config):
    seq_len: Count


def inspect_model(model: Source | Model, seq_len: int | None = None) -> dict[str, Any]:
    """A model's counts for one sample.

    `seq_len` is a language model's tokens (an encoder-decoder's on each side), a ViT's or a
    diffusion model's tokens, or a speech model's output tokens.
    """
    model = load_model(model)
    sample = default_sample(model)
    if seq_len is not None:
        sample = _of_length(model, parse(_Length, {"seq_len": seq_len}, model.name).seq_len)
    implied = {key for key in ("seq_len", "output_len") if not getattr(sample, key)}
    if model.denoises and seq_len:
        implied |= {"image_size", "frames"}
    return {
        "name": model.name,
        "type": model.type,
        "sample": {key: getattr(sample, key) for key in model.sample if key not in implied},
        "params": model.params,
        "active_params": model.active_params,
        "lm_params": model.params_of("text") * (not model.has_tables),
        "vision_params": model.params_of("vision"),
        "kv_bytes_per_token": kv_bytes_per_token(model),
        "state_elements": state_elements(model),
        "forward_flops": float(forward_flops(model, sample)),
        "forward_flops_unmasked": float(forward_flops(model, sample, masked=False)),
    }


def _of_length(model: Model, seq_len: int) -> Sample:
    sample = default_sample(model)
    if seq_len <= (prompt := model.joined_tokens(sample)):
        raise ConfigError(
            f"seq_len = {seq_len}: it includes the {prompt} tokens of {model.name}'s prompt, and "
            "leaves none for the image; raise it"
        )
    if "seq_len" in model.sample:
        return replace(sample, seq_len=seq_len)
    if "output_len" in model.sample:
        return replace(sample, output_len=seq_len)
    if "image_size" not in model.sample:
        raise ConfigError(f"seq_len = {seq_len}: {model.name} has no sequence; leave it out")
    encoder = max(model.blocks, key=lambda block: block.depth)
    if encoder.tokens(sample) == seq_len:
        return sample
    sizes = np.arange(_LARGEST_IMAGE, 0, -1)
    lengths = np.broadcast_to(encoder.tokens(replace(sample, image_size=sizes)), sizes.shape)
    size_of = dict(zip(lengths.astype(int).tolist(), sizes.tolist(), strict=True))
    if seq_len not in size_of:
        nearest = sorted(sorted(size_of, key=lambda length: abs(length - seq_len))[:2])
        raise ConfigError(
            f"seq_len = {seq_len}: no image gives {model.name} that many tokens; "
            f"try {either(nearest)}"
        )
    return replace(sample, image_size=size_of[seq_len])
