"""One transformer layer: what mixes its positions, and its MLP or experts."""

from dataclasses import replace
from typing import Literal

from perfmodel.errors import ConfigError
from perfmodel.models import layers, mixers
from perfmodel.models.checks import check_at_most, check_divides
from perfmodel.models.parts import Indexer, Linear, Part, Pointwise, Scan
from perfmodel.models.structure import Layer
from perfmodel.models.types.llm.config import LLMConfig, MoEConfig
from perfmodel.models.types.llm.pattern import LayerSpec

_RULES: dict[str, Literal["decay", "delta", "channel_delta", "selective"]] = {
    "mamba2": "decay",
    "lightning": "decay",
    "gated_delta": "delta",
    "kda": "channel_delta",
    "mamba": "selective",
}


def norm(config: LLMConfig) -> Pointwise:
    variant = _norm_variant(config)
    return layers.norm(config.hidden_size, config.norm, bias=config.norm_bias, variant=variant)


def _norm_variant(config: LLMConfig) -> str:
    return "" if config.norm_variant == "plain" else config.norm_variant


def transformer_layer(config: LLMConfig, spec: LayerSpec) -> tuple[Layer, ...]:
    mixing = [_recurrent(config)] if spec.mixer in ("linear_attention", "hybrid") else []
    mixing += [_attention(config, spec)] if spec.mixer not in ("linear_attention", "none") else []
    feeding = _feed_forward(config, spec)
    # Sublayers side by side read one norm's output, and join the residual stream together.
    sublayers = [
        *mixing[:-1],
        *(_residual(config, x, normed=True) for x in mixing[-1:]),
        *feeding[:-1],
        *(_residual(config, x, config.norms_per_layer > 1 or not mixing) for x in feeding[-1:]),
        *_per_layer_input(config),
    ]
    opens = [
        x if x.is_first == (i == 0) else replace(x, opens=i == 0) for i, x in enumerate(sublayers)
    ]
    return tuple(opens)


def _residual(config: LLMConfig, layer: Layer, normed: bool) -> Layer:
    streams, hidden = config.hc_mult, config.hidden_size
    if (width := hidden * streams * config.altup_num_inputs) != layer.outputs:
        layer = replace(layer, stream=width)
    if streams > 1:  # weights for reading the streams, for writing them, and between each two
        mix = Linear("streams", streams * hidden, streams * (streams + 2), quantised=False)
        layer = replace(layer, before=(mix, Pointwise("activation", width), *layer.before))
    sandwiched, first = config.norms_per_layer == 4, norm(config)
    if config.use_parallel_residual and layer.kind != "attention":
        first = replace(first, variant="shares_input")
    return layers.residual(
        layer if normed else replace(layer, shares_input=True),
        first if normed and (sandwiched or not config.norm_after) else None,
        dropout=config.hidden_dropout > 0,
        then=norm(config) if sandwiched or (normed and config.norm_after) else None,
    )


def _per_layer_input(config: LLMConfig) -> list[Layer]:
    hidden, width = config.hidden_size, config.hidden_size_per_layer_input
    if not width:
        return []
    gate, out = Linear("per_layer_gate", hidden, width), Linear("per_layer_out", width, hidden)
    layer = Layer("mlp", hidden, hidden, (gate, Pointwise("gate", width), out))
    return [layers.residual(replace(layer, stream=hidden * config.altup_num_inputs), norm(config))]


def _recurrent(config: LLMConfig) -> Layer:
    if not (given := config.scan):
        raise ConfigError("layer_types has a linear_attention or hybrid layer, which needs 'scan'")
    hidden, mamba = config.hidden_size, given.kind.startswith("mamba")
    if given.kind == "convolution":
        return mixers.gated_convolution(hidden, given.conv_kernel)
    if not mamba:
        heads = given.heads or config.needed("num_attention_heads")
        keys = given.key_dim or config.head_dim or max(hidden // heads, 1)
        values = given.value_dim or keys
    elif keys := given.key_dim or 0:
        inner = given.expand * hidden
        heads = given.heads or max(inner // (given.value_dim or 1), 1)
        values = given.value_dim or max(inner // heads, 1)
    else:
        raise ConfigError("'scan.key_dim' is required: Mamba's state size")
    if heads % (groups := given.groups or (1 if mamba else heads)):
        raise ConfigError(f"scan.groups = {groups} must divide scan.heads = {heads}")
    # Decay rates, biases of the steps and skip weights; Mamba2's gated norm has a scale too.
    params = heads * (keys + 1 if given.kind == "mamba" else 3 + values * mamba)
    rule, chunk = _RULES[given.kind], given.chunk_size
    scan = Scan(rule, heads, groups, keys, values, chunk, given.state_dtype, params)
    taps = 0 if given.kind == "lightning" else given.conv_kernel
    return mixers.recurrent(hidden, scan, taps, step_rank=given.step_rank or -(-hidden // 16))


def _attention(config: LLMConfig, spec: LayerSpec) -> Layer:
    hidden, window = config.hidden_size, None
    if spec.mixer == "chunked_attention":
        window = config.needed("attention_chunk_size")
    elif spec.mixer == "sliding_attention":
        window = config.sliding_window
    if config.compress_ratios:
        layer = _compressed(config, window, spec.pooling)
    else:
        layer = (_latent if config.kv_lora_rank else _grouped)(config, window, spec)
    if config.index_topk and spec.indexing != "none":
        heads, dim, top_k = config.index_n_heads, config.index_head_dim, config.index_topk
        indexer, rank = Indexer(heads, dim, top_k, spec.pooling or 1), config.q_lora_rank
        indexing = mixers.indexing(hidden, rank or hidden, indexer, weighs=bool(rank))
        layer = mixers.sparse(layer, top_k, indexing if spec.indexing == "full" else ())
    if rank := config.laurel_rank:
        branch = Linear("laurel_down", hidden, rank), Linear("laurel_up", rank, hidden)
        layer = replace(layer, before=(*layer.before, *branch))
    return layer


def _grouped(config: LLMConfig, window: int | None, spec: LayerSpec) -> Layer:
    heads = config.needed("num_attention_heads")
    if config.q_lora_rank:
        raise ConfigError(f"q_lora_rank = {config.q_lora_rank} needs kv_lora_rank; set both")
    if config.num_key_value_heads:
        check_divides(config, "num_key_value_heads", "num_attention_heads")
    if not config.head_dim:
        check_divides(config, "num_attention_heads", "hidden_size", ", or give head_dim")
    makes: Literal["keys", "keys and values"] = (
        "keys" if config.keys_are_values else "keys and values"
    )
    return layers.attention(
        config.hidden_size,
        heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        causal=config.causal,
        window=window,
        rotary=config.partial_rotary_factor if config.positions == "rope" else 0.0,
        qk_norm=config.qk_norm,
        bias=config.attention_bias,
        output_bias=config.attention_output_bias,
        dropout=config.attention_dropout > 0,
        value_dim=config.value_head_dim,
        gate=config.attention_gate,
        makes="neither" if spec.shares_cache else makes,
        chunked=spec.mixer == "chunked_attention",
        packed=config.packed_qkv,
        norm_variant=_norm_variant(config),
        rope_in_fp32=config.rope_in_fp32,
        rejoins=config.partial_rotary_factor < 1 or config.packed_qkv,
    )


def _latent(config: LLMConfig, window: int | None, spec: LayerSpec) -> Layer:
    heads, rank = config.needed("num_attention_heads"), config.needed("kv_lora_rank")
    if config.head_dim or config.num_key_value_heads not in (None, heads):
        raise ConfigError(
            f"kv_lora_rank = {rank} turns on latent attention, which has its own head sizes; "
            "remove head_dim and num_key_value_heads"
        )
    if spec.shares_cache or spec.mixer == "chunked_attention" or not config.causal:
        raise ConfigError(
            f"kv_lora_rank = {rank} turns on latent attention, which is modelled only as causal, "
            "in no chunks, and with a cache for each layer"
        )
    return layers.latent_attention(
        config.hidden_size,
        heads,
        q_rank=config.q_lora_rank,
        kv_rank=rank,
        nope_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        v_dim=config.v_head_dim,
        window=window,
        bias=config.attention_bias,
        dropout=config.attention_dropout > 0,
    )


def _compressed(config: LLMConfig, window: int | None, pooling: int) -> Layer:
    heads = config.needed("num_attention_heads")
    check_divides(config, "o_groups", "num_attention_heads")
    return mixers.compressed_attention(
        config.hidden_size,
        heads,
        dim=config.needed("head_dim"),
        rope_dim=config.qk_rope_head_dim,
        q_rank=config.needed("q_lora_rank"),
        o_groups=config.o_groups,
        o_rank=config.o_lora_rank,
        window=window or config.needed("sliding_window"),
        pooling=pooling,
    )


def _feed_forward(config: LLMConfig, spec: LayerSpec) -> list[Layer]:
    if spec.feed_forward != "sparse":
        dense = spec.feed_forward == "dense"
        return [_mlp(config, config.needed("intermediate_size"))] if dense else []
    if not isinstance(config, MoEConfig):
        raise ConfigError("mlp_layer_types has a sparse layer, which needs type LLM_MoE")
    check_at_most(config, "num_experts_per_tok", "n_routed_experts")
    hidden, latent = config.hidden_size, config.moe_latent_size
    width = config.moe_intermediate_size or config.needed("intermediate_size")
    count, top_k = config.n_routed_experts, config.num_experts_per_tok
    routed = layers.experts(_mlp(config, width), count, top_k, router_bias=config.router_bias)
    if config.router_in_fp32:
        routed = replace(routed, before=(Pointwise("route", hidden), *routed.before))
    if latent:  # the router, like the shared expert, still sees the whole width
        down: Part = Linear("latent_down", hidden, latent)
        routed = replace(
            layers.experts(_mlp(config, width, latent), count, top_k),
            before=(*routed.before, down),
            after=(Linear("latent_up", latent, hidden),),
        )
    if config.n_group and config.topk_group and config.topk_group < config.n_group:
        routed = replace(routed, expert_groups=(config.topk_group, config.n_group))
    shared_width = config.shared_expert_intermediate_size or config.n_shared_experts * width
    return [replace(_mlp(config, shared_width), joined=True), routed] if shared_width else [routed]


def _mlp(config: LLMConfig, width: int, hidden: int | None = None) -> Layer:
    hidden = hidden or config.hidden_size
    return layers.mlp(
        hidden,
        width,
        gated=config.gated_mlp,
        bias=config.mlp_bias,
        packed=config.packed_mlp,
        activation=config.activation_variant,
    )
