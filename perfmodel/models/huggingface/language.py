"""What language models' files imply by arithmetic, which a row of the table cannot say."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from perfmodel.config import Count, Depth, Number, Whole
from perfmodel.errors import ConfigError
from perfmodel.models.checks import Index, Width
from perfmodel.models.huggingface.table import Keys, rule

Ratio = Annotated[float, Field(gt=0, le=1024), Number]
_PER_LAYER = (
    *("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size"),
    *("n_routed_experts", "n_shared_experts", "num_experts_per_tok"),
)
_ACTIVATIONS = dict.fromkeys(("gelu_new", "gelu_fast"), "gelu_formula")
_ACTIVATIONS |= {"quick_gelu": "quick_gelu", "relu": "relu"}


def _with_sizes(keys: Keys, layers: Any, sizes: Keys) -> Keys:
    """Give some layers, by index or by type, sizes of their own, unless the file does."""
    given = keys.get("per_layer_config", {})
    if not isinstance(given, dict):
        return keys  # the type's own check names the fault
    own = {int(k) if str(k).isdecimal() else k: v for k, v in given.items()}
    sizes = {key: value for key, value in sizes.items() if value is not None}
    merged = {x: sizes | own.get(x, {}) for x in layers if isinstance(own.get(x, {}), dict)}
    return keys | {"per_layer_config": own | merged}


@rule
def head_of_class(
    keys: Keys, architectures: tuple[str, ...] = (), id2label: dict[Any, Any] | None = None
) -> Keys:
    name = architectures[0] if architectures else "ForCausalLM"
    if re.search("Classification|QuestionAnswering|MultipleChoice|Reward", name):
        labels = 1 if re.search("MultipleChoice|Reward", name) else len(id2label or ()) or 2
        return {"head": "labels", "num_labels": labels} | keys
    bare = name.endswith("Model") and not re.search("LMHead|DoubleHeads|For[A-Z]", name)
    return {"head": "none" if bare else "vocabulary"} | keys


@rule
def activation_by_name(keys: Keys, hidden_act: Any = None, activation_function: Any = None) -> Keys:
    """Some of transformers' activations are several operators, and ReLU saves only its output."""
    variant = _ACTIVATIONS.get(str(activation_function or hidden_act))
    return {"activation_variant": variant} | keys


@rule
def per_layer_lists(keys: Keys) -> Keys:
    """A size may be a list, with an item for each layer."""
    for key in _PER_LAYER:
        sizes = keys.get(key)
        if isinstance(sizes, list) and sizes and len(sizes) == keys.get("num_hidden_layers"):
            keys = keys | {key: sizes[0]}
            for index, size in enumerate(sizes):
                keys = _with_sizes(keys, [index], {key: size}) if size != sizes[0] else keys
    return keys


@rule
def rotary_share(keys: Keys, rotary_dim: Width | None = None) -> Keys:
    """Of each head."""
    heads, hidden = keys.get("num_attention_heads"), keys.get("hidden_size")
    dim = keys.get("head_dim") or (type(heads) is type(hidden) is int and hidden // (heads or 1))
    if not (rotary_dim and isinstance(dim, int) and dim > 0):
        return keys
    return {"partial_rotary_factor": min(rotary_dim / dim, 1)} | keys


@rule
def mlp_by_ratio(keys: Keys, hidden_size: Width, expansion_ratio: Ratio = 4) -> Keys:
    return {"intermediate_size": int(expansion_ratio * hidden_size)} | keys


@rule
def dense_without_experts(keys: Keys, n_routed_experts: Whole = 0) -> Keys:
    """One expert is a plain MLP; with none, the shared expert is."""
    pattern = keys.get("mlp_layer_types")
    if isinstance(pattern, list) and "none" in pattern:  # it says itself which layers are sparse
        return keys if "sparse" in pattern else keys | {"type": "LLM"}
    if n_routed_experts > 1:
        return keys
    width = keys.get("shared_expert_intermediate_size") or keys.get("intermediate_size")
    return keys | {"type": "LLM", "intermediate_size": width, "mlp_layer_types": None}


@rule
def groups_if_used(keys: Keys, topk_method: str = "") -> Keys:
    """A greedy router picks among all the experts, whatever groups the file states."""
    return keys | {"n_group": None, "topk_group": None} if topk_method == "greedy" else keys


@rule
def opt(keys: Keys, hidden_size: Width, word_embed_proj_dim: Count | None = None) -> Keys:
    if word_embed_proj_dim not in (None, hidden_size):
        raise ConfigError(
            f"word_embed_proj_dim = {word_embed_proj_dim}: perfmodel does not model a projected "
            f"embedding; set it to hidden_size, {hidden_size}"
        )
    return keys


@rule
def falcon(
    keys: Keys,
    multi_query: bool = True,
    new_decoder_architecture: bool = False,
    parallel_attn: bool = True,
    num_kv_heads: Count | None = None,
    num_ln_in_parallel_attn: Literal[1, 2] | None = None,
) -> Keys:
    new = new_decoder_architecture
    return {
        "norms_per_layer": (num_ln_in_parallel_attn or 1 + new) if parallel_attn else 2,
        "num_key_value_heads": 1 if multi_query and not new else num_kv_heads,
    } | keys


@rule
def ernie(
    keys: Keys,
    num_hidden_layers: Depth,
    moe_layer_end_index: Annotated[int, Field(ge=-1), Number] = -1,
) -> Keys:
    last = num_hidden_layers if moe_layer_end_index < 0 else moe_layer_end_index
    return {"mlp_only_layers": list(range(last + 1, num_hidden_layers))} | keys


@rule
def jamba(
    keys: Keys,
    attn_layer_period: Depth = 8,
    attn_layer_offset: Index = 4,
    expert_layer_period: Depth = 2,
    expert_layer_offset: Index = 1,
) -> Keys:
    attends = (index == attn_layer_offset for index in range(attn_layer_period))
    routes = (index == expert_layer_offset for index in range(expert_layer_period))
    return {
        "layer_types": ["full_attention" if each else "linear_attention" for each in attends],
        "mlp_layer_types": ["sparse" if each else "dense" for each in routes],
    } | keys


@rule
def automatic_scan_sizes(keys: Keys, mamba_d_ssm: Width | None = None) -> Keys:
    """Sizes that say "auto" follow from the others."""
    keys = {k: v for k, v in keys.items() if not (k.startswith("scan.") and v == "auto")}
    heads = keys.get("scan.heads")
    if mamba_d_ssm and isinstance(heads, int) and heads > 0:
        return {"scan.value_dim": mamba_d_ssm // heads} | keys
    return keys


@rule
def layers_by_pattern(keys: Keys) -> Keys:
    pattern = keys.get("layer_types")
    return {"num_hidden_layers": len(pattern)} | keys if isinstance(pattern, list) else keys


@rule
def lfm2(
    keys: Keys,
    intermediate_size: Width,
    block_ff_dim: Width | None = None,
    block_auto_adjust_ff_dim: bool = True,
    block_ffn_dim_multiplier: Ratio = 1.0,
    block_multiple_of: Width = 256,
) -> Keys:
    width = block_ff_dim or intermediate_size
    if block_auto_adjust_ff_dim:  # two thirds, for the same size with three matrices
        width = int(block_ffn_dim_multiplier * (2 * width // 3))
        width = -(-width // block_multiple_of) * block_multiple_of
    return keys | {"intermediate_size": width}


@rule
def dense_width(keys: Keys, intermediate_size: Width, intermediate_size_mlp: Width = 16384) -> Keys:
    """Where intermediate_size is an expert's."""
    experts = {"moe_intermediate_size": intermediate_size}
    return experts | keys | {"intermediate_size": intermediate_size_mlp}


@rule
def chunks_if_sized(keys: Keys) -> Keys:
    return keys if "attention_chunk_size" in keys else keys | {"layer_types": None}


@rule
def heads_per_layer(keys: Keys, num_attention_heads_per_layer: list[Width] | None = None) -> Keys:
    heads = num_attention_heads_per_layer
    return per_layer_lists(keys | {"num_attention_heads": heads}) if heads else keys


@rule
def shared_indexers(
    keys: Keys,
    num_hidden_layers: Depth,
    index_topk_freq: Depth = 1,
    index_skip_topk_offset: Index = 2,
) -> Keys:
    places = (max(index - index_skip_topk_offset + 1, 0) for index in range(num_hidden_layers))
    return {"indexer_types": ["shared" if x % index_topk_freq else "full" for x in places]} | keys


@rule
def index_by_blocks(
    keys: Keys, index_topk_blocks: Width = 16, index_block_size: Width = 128
) -> Keys:
    sparse = "full" in str(keys.get("indexer_types"))
    return {"index_topk": index_topk_blocks * index_block_size if sparse else None} | keys


@rule
def compression_by_type(keys: Keys, compress_rates: dict[str, Width] | None = None) -> Keys:
    """Every layer has the window; its type only says how far it pools."""
    rates = {"sliding_attention": 0, "compressed_sparse_attention": 4}
    rates |= {"heavily_compressed_attention": 128} | (compress_rates or {})
    if isinstance(types := keys.get("layer_types"), list):
        keys = {"compress_ratios": [rates.get(str(each), each) for each in types]} | keys
    if "compress_ratios" not in keys:
        raise ConfigError("'compress_ratios' is required")
    return keys | {"layer_types": None}


@rule
def sliding_heads(
    keys: Keys,
    num_key_value_heads: Width,
    swa_num_key_value_heads: Width | None = None,
    swa_num_attention_heads: Width | None = None,
    swa_head_dim: Width | None = None,
    swa_v_head_dim: Width | None = None,
) -> Keys:
    sizes = {
        "num_key_value_heads": swa_num_key_value_heads or 2 * num_key_value_heads,
        "num_attention_heads": swa_num_attention_heads,
        "head_dim": swa_head_dim,
        "value_head_dim": swa_v_head_dim,
    }
    return _with_sizes(keys, ["sliding_attention"], sizes)


@rule
def gemma4(
    keys: Keys,
    num_hidden_layers: Depth,
    intermediate_size: Width,
    global_head_dim: Width = 512,
    num_global_key_value_heads: Width | None = None,
    attention_k_eq_v: bool = False,
    enable_moe_block: bool = False,
    use_double_wide_mlp: bool = False,
    num_kv_shared_layers: Index = 0,
) -> Keys:
    full: Keys = {"head_dim": global_head_dim}
    if attention_k_eq_v:
        full |= {"keys_are_values": True, "num_key_value_heads": num_global_key_value_heads}
    keys = _with_sizes(keys, ["full_attention"], full)
    if isinstance(types := keys.get("layer_types"), list) and types:  # the last never slides
        types = [types[index % len(types)] for index in range(num_hidden_layers - 1)]
        keys = keys | {"layer_types": [*types, "full_attention"]}
    if use_double_wide_mlp:
        sharing = range(num_hidden_layers)[num_hidden_layers - num_kv_shared_layers :]
        keys = _with_sizes(keys, sharing, {"intermediate_size": 2 * intermediate_size})
    if not enable_moe_block:
        return keys | {"type": "LLM"}
    return {"shared_expert_intermediate_size": intermediate_size} | keys  # the MLP runs beside them
