"""What each Hugging Face `model_type` means: its spellings, and what its modules take as given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import ConfigDict, Field

from perfmodel.config import Config, Count, Depth, Number, Whole
from perfmodel.errors import ConfigError
from perfmodel.files import read_data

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
class HfFamily:
    type: str
    defaults: Keys  # in perfmodel's keys
    renames: dict[str, str]  # their key: ours
    adjust: Callable[[Keys, Switches], Keys]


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
    return {k: v for k, v in keys.items() if not k.startswith("encoder_")}  # they are renamed


@cache
def families() -> dict[str, HfFamily]:
    table = read_data("architectures.toml")
    return {
        name: HfFamily(
            row["type"],
            row.get("defaults", {}),
            table["spellings"].get(row.get("spellings"), {}) | row.get("renames", {}),
            globals()[f"_{row['adjust']}"] if "adjust" in row else lambda keys, switches: keys,
        )
        for name, row in table["types"].items()
    }
