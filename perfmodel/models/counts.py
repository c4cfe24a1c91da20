"""Counts that follow from a model alone: FLOPs and the size of the KV cache."""

from dataclasses import replace
from typing import Any

import numpy as np

from perfmodel.arrays import Num, some, total
from perfmodel.config import Config, Count, parse
from perfmodel.errors import ConfigError, either
from perfmodel.models.parts import Linear, Pairwise, Scores
from perfmodel.models.structure import Block, Model, Sample
from perfmodel.operations import DTYPE_BYTES, mean_context

_LARGEST_IMAGE = 2**14  # pixels a side: how far an image of a given sequence length is looked for


def default_sample(model: Model) -> Sample:
    """The input that the model is run on where a task states none."""
    return Sample(**model.sample)


def block_flops(block: Block, sample: Sample, masked: bool = True) -> Num:
    """Matmul and convolution FLOPs of one repeat, for one sample.

    With `masked`, attention counts only the scores that its causal mask and window leave.
    """
    tokens = block.tokens(sample)
    source = block.source_tokens(sample) if block.source_tokens else tokens
    per_token: list[Num] = []
    per_source_token = 0.0
    for layer in block.layers:
        for parts, uses in ((layer.before + layer.after, 1), (layer.core, layer.top_k)):
            for part in parts:
                if isinstance(part, Linear):
                    flops = 2.0 * uses * part.depth * part.outputs * part.rows_per_token
                    if part.on_source:
                        per_source_token += flops
                    else:
                        per_token.append(flops)
                elif isinstance(part, Scores):
                    keys = source if part.cross else tokens
                    per_token.append(uses * _score_flops(part, tokens, keys, masked))
                elif isinstance(part, Pairwise):
                    per_token.append(2.0 * uses * part.features**2 * part.width)
    own = total(per_token) * tokens
    return own + per_source_token * source * (tokens > 0) if per_source_token else own


def _score_flops(scores: Scores, queries: Num, keys: Num, masked: bool) -> Num:
    """For one query."""
    seen = mean_context(queries, keys, scores.causal, scores.window) if masked else keys
    depth = scores.qk_dim * (1 + scores.position_products) + scores.v_dim
    return 2.0 * scores.heads * depth * seen


def forward_flops(model: Model, sample: Sample, masked: bool = True) -> Num:
    """FLOPs of the deployed model's forward pass on one sample."""
    return total(block.repeat * block_flops(block, sample, masked) for block in model.deployed)


def kv_bytes_per_token(model: Model) -> int:
    """What one more token adds to a bf16 KV cache, before any sliding window fills."""
    sample = default_sample(model)
    elements = sum(
        block.repeat * layer.scores.cached_elements
        for block in model.deployed
        if some(block.tokens(sample))
        for layer in block.layers
        if layer.scores and layer.scores.causal
    )
    return round(elements * DTYPE_BYTES["bf16"])


class _Length(Config):
    seq_len: Count


def inspect_model(model: Model, seq_len: int | None = None) -> dict[str, Any]:
    """A model's counts for one sample.

    `seq_len` is a language model's tokens, a ViT's tokens or a speech model's output tokens.
    """
    sample = default_sample(model)
    if seq_len is not None:
        sample = _of_length(model, parse(_Length, {"seq_len": seq_len}, model.name).seq_len)
    return {
        "name": model.name,
        "type": model.type,
        "sample": {key: getattr(sample, key) for key in model.sample},
        "params": model.params,
        "active_params": model.active_params,
        "kv_bytes_per_token": kv_bytes_per_token(model),
        "forward_flops": float(forward_flops(model, sample)),
        "forward_flops_unmasked": float(forward_flops(model, sample, masked=False)),
    }


def _of_length(model: Model, seq_len: int) -> Sample:
    sample = default_sample(model)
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
