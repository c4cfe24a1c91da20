"""The model that Megatron's arguments describe."""

import re

from perfmodel.config import MAX_LAYERS
from perfmodel.launch.reading import Reading, Unknown
from perfmodel.launch.training.drafts import derive, drop

_SIZES = ("model.num_hidden_layers", "model.hidden_size", "model.num_attention_heads")
_POSITIONS = {"learned_absolute": "learned", "rope": "rope", "yarn": "rope", "none": "none"}


def read_model(reading: Reading) -> None:
    get = reading.get
    if not any(key in reading.stated or key in reading.missing for key in _SIZES):
        reading.defaults = {k: x for k, x in reading.defaults.items() if "model." not in k}
        reading.missing = {k: x for k, x in reading.missing.items() if "model." not in k}
        return
    sparse = get("experts.n_routed_experts", 1) != 1
    derive(reading, "model.type", "LLM_MoE" if sparse else "LLM", "experts.n_routed_experts")
    if sparse:
        _adopt(reading, "experts.")
        _read_expert_layers(reading)
    if get("own.latent"):
        _adopt(reading, "latent.")
        drop(reading, "model.head_dim", "model.qk_norm")
    elif get("own.grouped"):
        derive(reading, "model.num_key_value_heads", get("own.groups"), "own.groups")
    elif "model.num_key_value_heads" not in reading.stated:
        derive(reading, "model.num_key_value_heads", get(_SIZES[2]), _SIZES[2])
    if hidden := get("model.hidden_size"):
        gated = int(4 * hidden * 2 / 3 / 64) * 64
        reading.defaults["model.intermediate_size"] = (
            gated if get("model.gated_mlp") else 4 * hidden
        )
    kind = "rope" if get("own.rotary") else get("own.positions")
    derive(
        reading,
        "model.positions",
        _POSITIONS.get(kind, Unknown(kind)),
        "own.positions",
        "own.rotary",
    )
    bias = get("model.mlp_bias")
    derive(
        reading,
        "model.attention_bias",
        get("own.qkv_bias") or bias,
        "model.mlp_bias",
        "own.qkv_bias",
    )
    derive(reading, "model.attention_output_bias", bias, "model.mlp_bias")


def _adopt(reading: Reading, prefix: str) -> None:
    """Sizes that count only beside their switch."""
    for keys in (reading.stated, reading.defaults, reading.missing):
        keys.update(
            {k.replace(prefix, "model."): x for k, x in keys.items() if k.startswith(prefix)}
        )


def _read_expert_layers(reading: Reading) -> None:
    """One layer in so many, or a list such as ([0]*3+[1]*58)."""
    text = re.sub(r"\s", "", reading.get("own.expert_layers") or "")
    if text.isdecimal():
        reading.set("model.moe_layer_freq", int(text) if int(text) > 1 else None)
        return
    kinds: list[str] = []
    for term in text.removeprefix("(").removesuffix(")").split("+"):
        if not (found := re.fullmatch(r"\[([01](?:,[01])*)\](?:\*(\d{1,4}))?", term)):
            reading.set("model.mlp_only_layers", Unknown(text or "computed"))
            return
        kinds += (found[1].split(",") * int(found[2] or 1))[:MAX_LAYERS]
    reading.set("model.mlp_only_layers", [i for i, kind in enumerate(kinds) if kind == "0"])
