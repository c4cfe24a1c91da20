"""What each Hugging Face `model_type` means: its spellings, and what its modules take as given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import ConfigDict, Field

from perfmodel.config import Config, Count, Depth, Number, Whole
from perfmodel.errors import ConfigError

Keys: TypeAlias = dict[str, Any]
Ratio = Annotated[float, Field(gt=0, le=1024), Number]

_SLIDING, _FULL = "sliding_attention", "full_attention"


class Switches(Config):
    """The Hugging Face keys that decide other keys, checked before they are used."""

    model_config = ConfigDict(extra="ignore")

    hidden_size: Any = None
    architectures: tuple[str, ...] = ()
    expansion_ratio: Ratio = 4
    mlp_ratio: Ratio = 4
    use_sliding_window: bool = False
    sliding_window_pattern: Depth = 6
    use_qk_norm: bool = False
    qk_ln: bool = False
    attn_type: Literal["multihead_attention", "multiquery_attention", "grouped_query_attention"] = (
        "multihead_attention"
    )
    attn_type_list: tuple[Literal[1], ...] = ()  # MiniMax: 0 is linear attention
    alibi: bool | None = None
    rope: bool = False
    no_bias: bool = True
    bias: bool = False
    enable_bias: bool = True
    multi_query: bool = True
    new_decoder_architecture: bool = False
    parallel_attn: bool = True
    num_kv_heads: Count | None = None
    num_ln_in_parallel_attn: Literal[1, 2] | None = None
    word_embed_proj_dim: Count | None = None
    use_swiglu_ffn: bool = False
    num_labels: Whole | None = None
    id2label: dict[Any, Any] | None = None
    add_adapter: bool = True


@dataclass(frozen=True)
class Family:
    type: str
    defaults: Keys = field(default_factory=dict)  # in perfmodel's keys
    renames: dict[str, str] = field(default_factory=dict)  # their key: ours
    adjust: Callable[[Keys, Switches], Keys] = lambda keys, switches: keys


def _times_hidden(switches: Switches, ratio: float) -> int:
    """An MLP's width. A bad hidden size is left for the type's own check to name."""
    hidden = switches.hidden_size
    return int(ratio * hidden) if isinstance(hidden, int | float) and 1 <= hidden < 2**32 else 1


def _gpt(keys: Keys, switches: Switches) -> Keys:
    return {"intermediate_size": _times_hidden(switches, switches.expansion_ratio)} | keys


def _biases(present: bool) -> Keys:
    return {"attention_bias": present, "mlp_bias": present}


def _opt(keys: Keys, switches: Switches) -> Keys:
    if switches.word_embed_proj_dim not in (None, switches.hidden_size):
        raise ConfigError(
            f"word_embed_proj_dim = {switches.word_embed_proj_dim}: perfmodel does not model a "
            f"projected embedding; set it to hidden_size, {switches.hidden_size}"
        )
    return _biases(switches.enable_bias) | keys


def _mpt(keys: Keys, switches: Switches) -> Keys:
    learned = "learned" if switches.alibi is False else "none"
    implied = _biases(not switches.no_bias) | {
        "norm_bias": not switches.no_bias,
        "positions": "rope" if switches.rope else learned,
        "qk_norm": "full" if switches.qk_ln else "none",
        "num_key_value_heads": 1 if switches.attn_type == "multiquery_attention" else None,
    }
    return implied | _gpt(keys, switches)


def _falcon(keys: Keys, switches: Switches) -> Keys:
    new = switches.new_decoder_architecture
    norms = (switches.num_ln_in_parallel_attn or 1 + new) if switches.parallel_attn else 2
    implied = _biases(switches.bias) | {
        "norms_per_layer": norms,
        "positions": "none" if switches.alibi else "rope",
        "num_key_value_heads": 1 if switches.multi_query and not new else switches.num_kv_heads,
    }
    return implied | _gpt(keys, switches)


def _qwen(keys: Keys, switches: Switches) -> Keys:
    return keys if switches.use_sliding_window else keys | {"sliding_window": None}


def _qwen3_moe(keys: Keys, switches: Switches) -> Keys:
    return _qwen(keys, switches) | {"max_window_layers": None}


def _gemma3(keys: Keys, switches: Switches) -> Keys:
    return {"layer_types": [_SLIDING] * (switches.sliding_window_pattern - 1) + [_FULL]} | keys


def _deepseek(keys: Keys, switches: Switches) -> Keys:
    return keys | {"head_dim": None, "num_key_value_heads": None}  # MLA's own sizes replace them


def _glm(keys: Keys, switches: Switches) -> Keys:
    return {"qk_norm": "head" if switches.use_qk_norm else "none"} | keys


def _minimax(keys: Keys, switches: Switches) -> Keys:
    return {"qk_norm": "full" if switches.use_qk_norm else "none"} | keys


def _classes(switches: Switches) -> int:
    if not any("Classification" in name for name in switches.architectures):
        return 0
    return switches.num_labels or len(switches.id2label or ()) or 2


def _vit(keys: Keys, switches: Switches) -> Keys:
    classes = _classes(switches)
    return {"num_classes": classes, "pooler": "none" if classes else "dense"} | keys


def _dinov2(keys: Keys, switches: Switches) -> Keys:
    classes, width = _classes(switches), _times_hidden(switches, switches.mlp_ratio)
    if switches.use_swiglu_ffn:  # two thirds, for the same size with three matrices
        width = (width * 2 // 3 + 7) // 8 * 8
    return {
        "ffn": width,
        "mlp": "swiglu" if switches.use_swiglu_ffn else "gelu",
        "num_classes": classes,
        "pooler": "mean" if classes else "none",
    } | keys


def _seamless(keys: Keys, switches: Switches) -> Keys:
    return keys if switches.add_adapter else keys | {"num_adapter_layers": 0}


def _whisper(keys: Keys, switches: Switches) -> Keys:
    return keys | dict.fromkeys(_WHISPER_ENCODER)  # they are the speech encoder's, and renamed


_PLAIN: Keys = {"gated_mlp": False, "norm": "layer_norm", "tie_word_embeddings": True}
_GPT2 = _PLAIN | _biases(True) | {"positions": "learned"}
_QKV_BIAS: Keys = {"attention_bias": True, "attention_output_bias": False}
_QWEN3: Keys = {"qk_norm": "head", "head_dim": 128}
_GEMMA: Keys = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {"norms_per_layer": 4, "sliding_window": 4096}
_ALTERNATING: Keys = {"layer_types": (_SLIDING, _FULL)}
_GEMMA3 = _GEMMA2 | {
    "qk_norm": "head",
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
}
_MLA: Keys = {"q_lora_rank": 1536, "kv_lora_rank": 512}
_GPT_OSS = _ALTERNATING | _biases(True) | {"router_bias": True, "sliding_window": 128}

_GPT_NAMES = {
    "n_embd": "hidden_size",
    "n_embed": "hidden_size",
    "d_model": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_layers": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_heads": "num_attention_heads",
    "kv_n_heads": "num_key_value_heads",
    "n_inner": "intermediate_size",
    "ffn_dim": "intermediate_size",
    "ffn_hidden_size": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "max_seq_len": "max_position_embeddings",
    "rotary_pct": "partial_rotary_factor",
    "attn_pdrop": "attention_dropout",
    "resid_pdrop": "hidden_dropout",
    "dropout": "hidden_dropout",
}
_MOE_NAMES = {
    "num_experts": "n_routed_experts",
    "num_local_experts": "n_routed_experts",
    "experts_per_token": "num_experts_per_tok",
    "shared_intermediate_size": "shared_expert_intermediate_size",
}
_VIT_NAMES = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "intermediate_size": "ffn",
    "patch_size": "patch",
    "num_channels": "channels",
    "num_register_tokens": "register_tokens",
    "attention_probs_dropout_prob": "attention_dropout",
    "hidden_dropout_prob": "hidden_dropout",
}
_WHISPER_ENCODER = {
    "encoder_layers": "speech_encoder_layers",
    "encoder_attention_heads": "speech_encoder_attention_heads",
    "encoder_ffn_dim": "speech_encoder_intermediate_size",
}

_DROPOUT: Keys = {"attention_dropout": 0.1, "hidden_dropout": 0.1}
_NEOX = _PLAIN | _biases(True) | {"tie_word_embeddings": False, "partial_rotary_factor": 0.25}
_NEMOTRON = _PLAIN | {"tie_word_embeddings": False, "partial_rotary_factor": 0.5}
_GLM: Keys = {"attention_output_bias": False, "partial_rotary_factor": 0.5}
_DEEPSEEK_V3 = _MLA | {"n_shared_experts": 1, "first_k_dense_replace": 3}

FAMILIES = {
    "deepseek_v2": Family("LLM_MoE", _MLA, _MOE_NAMES, _deepseek),
    "deepseek_v3": Family("LLM_MoE", _DEEPSEEK_V3, _MOE_NAMES, _deepseek),
    "dinov2": Family("ViT", {"layer_scale": True}, _VIT_NAMES, _dinov2),
    "dinov2_with_registers": Family(
        "ViT", {"layer_scale": True, "register_tokens": 4}, _VIT_NAMES, _dinov2
    ),
    "falcon": Family("LLM", _PLAIN, _GPT_NAMES, _falcon),
    "gemma": Family("LLM", _GEMMA),
    "gemma2": Family("LLM", _GEMMA2 | _ALTERNATING),
    "gemma3": Family("LLM", _GEMMA3, adjust=_gemma3),
    "gemma3_text": Family("LLM", _GEMMA3, adjust=_gemma3),
    "glm4_moe": Family("LLM_MoE", _GLM, _MOE_NAMES, _glm),
    "gpt2": Family("LLM", _GPT2 | _DROPOUT | {"max_position_embeddings": 1024}, _GPT_NAMES, _gpt),
    "gpt_neox": Family("LLM", _NEOX, _GPT_NAMES),
    "gpt_oss": Family("LLM_MoE", _GPT_OSS | {"head_dim": 64}, _MOE_NAMES),
    "kimi_k2": Family("LLM_MoE", _DEEPSEEK_V3, _MOE_NAMES, _deepseek),
    "llama": Family("LLM"),
    "minimax_m2": Family("LLM_MoE", {}, _MOE_NAMES, _minimax),
    "mistral": Family("LLM", {"sliding_window": 4096}),
    "mixtral": Family("LLM_MoE", {}, _MOE_NAMES),
    "mpt": Family("LLM", _PLAIN, _GPT_NAMES, _mpt),
    "nemotron": Family("LLM", _NEMOTRON),
    "olmoe": Family("LLM_MoE", {"qk_norm": "full"}, _MOE_NAMES),
    "opt": Family(
        "LLM", _PLAIN | {"positions": "learned", "hidden_dropout": 0.1}, _GPT_NAMES, _opt
    ),
    "phi3": Family("LLM", {}, _GPT_NAMES),
    "qwen2": Family("LLM", _QKV_BIAS, adjust=_qwen),
    "qwen2_moe": Family("LLM_MoE", _QKV_BIAS, _MOE_NAMES | {"qkv_bias": "attention_bias"}, _qwen),
    "qwen3": Family("LLM", _QWEN3, adjust=_qwen),
    "qwen3_moe": Family("LLM_MoE", {"qk_norm": "head"}, _MOE_NAMES, _qwen3_moe),
    "seamless_m4t": Family("Seamless", {"architecture": "m4t_v1"}, adjust=_seamless),
    "seamless_m4t_v2": Family("Seamless", {"architecture": "m4t_v2"}, adjust=_seamless),
    "vit": Family("ViT", {}, _VIT_NAMES, _vit),
    "whisper": Family(
        "Seamless",
        {"architecture": "whisper"},
        _WHISPER_ENCODER | {"d_model": "hidden_size"},
        _whisper,
    ),
}
