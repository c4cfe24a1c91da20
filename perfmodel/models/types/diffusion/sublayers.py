"""A diffusion transformer's layers. The timestep shifts and scales what enters each of them, and
gates what leaves it."""

from collections.abc import Iterator
from dataclasses import replace

from perfmodel.models import layers
from perfmodel.models.parts import Linear, Part, Pointwise, Scores
from perfmodel.models.structure import Layer
from perfmodel.models.types.diffusion.config import DiffusionConfig


def per_sample(name: str, inputs: int, outputs: int) -> Linear:
    return Linear(name, inputs, outputs, bias=True, per_sample=True)


def embedders(config: DiffusionConfig) -> Iterator[Part]:
    """What makes the one vector that modulates a sample: two matrices for each of its sources."""
    hidden, sinusoids = config.hidden, config.freq_dim
    for width in (sinusoids, sinusoids * config.guidance_embeds, config.pooled_projection_dim):
        if width:
            yield from (per_sample("embedder", inputs, hidden) for inputs in (width, hidden))
    if config.conditioning == "class":  # with a row for no class
        yield layers.vectors((config.num_classes + 1) * hidden)


def modulation(config: DiffusionConfig, vectors: int) -> Part:
    """A matrix makes them, or a layer adds its own to those that all share."""
    if config.conditioning == "cross":
        return layers.vectors(vectors * config.hidden)
    return per_sample("modulation", config.hidden, vectors * config.hidden)


def modulated_norm(hidden: int) -> tuple[Part, ...]:
    return Pointwise("layer_norm", hidden), Pointwise("activation", hidden)


def class_layer(config: DiffusionConfig) -> tuple[Layer, ...]:
    own = embedders(config) if config.embedder_per_layer else ()
    return _gated(_attention(config), *own, modulation(config, 6)), _gated(_mlp(config))


def cross_layer(config: DiffusionConfig) -> tuple[Layer, ...]:
    hidden, own = config.hidden, _attention(config)
    cross = layers.cross_attention(hidden, config.num_attention_heads, bias=True)
    # The prompt's keys are few, so the work of the norms is that on the queries.
    norms = (replace(each, width=hidden) for each in _qk_norms(own))
    cross = replace(cross, core=(*cross.core[:2], *norms, *cross.core[2:]), opens=False)
    return (
        _gated(own, modulation(config, 6)),
        layers.residual(cross, layers.norm(hidden, "layer_norm")),
        _gated(_mlp(config)),
    )


def joint_layer(config: DiffusionConfig, dual: bool, updates_text: bool) -> tuple[Layer, ...]:
    attention, mlp = _attention(config), _mlp(config)
    joint = _two_streams(attention, "qkv", *["o"] * updates_text)
    image = modulation(config, 9 if dual else 6)
    text = modulation(config, 6 if updates_text else 2)
    scales = (layers.vectors(each.params) for each in _qk_norms(attention))  # the prompt's own
    second = (_off_source(x) for x in attention.core)
    return (
        _gated(joint, image, text, *scales),
        *[_gated(replace(attention, core=tuple(second), opens=False))] * dual,
        _gated(_two_streams(mlp, *["up", "down"] * updates_text)),
    )


def single_layer(config: DiffusionConfig) -> tuple[Layer, ...]:
    """Attention and the MLP share their first matrix and their last, and so one all-reduce."""
    hidden, ffn, attention = config.hidden, config.ffn, _attention(config)
    qkv, *middle, _ = attention.core
    up, activation, _ = _mlp(config).core
    assert isinstance(qkv, Linear) and isinstance(up, Linear)
    fused = (*qkv.fuses, *(up.fuses or (("up", ffn),)))
    core = (
        replace(qkv, outputs=qkv.outputs + up.outputs, fuses=fused),
        *middle,
        activation,
        Pointwise("copy", hidden + ffn),
        Linear("o", hidden + ffn, hidden, "row", bias=True),
    )
    return (_gated(replace(attention, core=core), modulation(config, 3)),)


def _attention(config: DiffusionConfig) -> Layer:
    return layers.attention(
        config.hidden,
        config.num_attention_heads,
        causal=False,
        rotary=1.0 if config.rope else 0.0,
        qk_norm=config.qk_norm,
        bias=config.attention_bias,
        output_bias=True,
    )


def _qk_norms(attention: Layer) -> list[Pointwise]:
    return [x for x in attention.core if isinstance(x, Pointwise) and x.kind == "rms_norm"]


def _mlp(config: DiffusionConfig) -> Layer:
    return layers.mlp(config.hidden, config.ffn, gated=config.gated_mlp, bias=True)


def _gated(layer: Layer, *modulating: Part) -> Layer:
    before, gate = (
        (*modulating, *modulated_norm(layer.inputs)),
        Pointwise("activation", layer.width),
    )
    return layers.residual(replace(layer, before=before), None, then=gate)


def _off_source(part: Part) -> Part:
    return replace(part, off_source=True) if isinstance(part, Linear | Scores) else part


def _two_streams(layer: Layer, *doubled: str) -> Layer:
    """Its matrices run on the image's tokens, and copies of those named on the prompt's."""
    core: list[Part] = []
    for part in layer.core:
        core.append(_off_source(part) if isinstance(part, Linear) else part)
        if isinstance(part, Linear) and part.name in doubled:
            fused = tuple((f"add_{name}", size) for name, size in part.fuses)
            core.append(replace(part, name=f"add_{part.name}", fuses=fused, on_source=True))
    return replace(layer, core=tuple(core))
