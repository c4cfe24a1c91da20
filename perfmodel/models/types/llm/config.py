"""The keys of a decoder-only language model."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, model_validator

from perfmodel.config import (
    MAX_LAYERS,
    Amount,
    Config,
    Count,
    Depth,
    Fraction,
    Items,
    Number,
    Share,
    Word,
)
from perfmodel.errors import ConfigError
from perfmodel.models import layers
from perfmodel.models.checks import Index, Size, Width
from perfmodel.models.types.llm.towers import AudioConfig, TowerConfig

Pattern = Field(max_length=MAX_LAYERS, fail_fast=True)
Mixer: TypeAlias = Literal[
    "sliding_attention", "full_attention", "chunked_attention", "linear_attention", "hybrid", "none"
]
FeedForward: TypeAlias = Literal["dense", "sparse", "none"]
Indexing: TypeAlias = Literal["full", "shared", "none"]
ScanKind: TypeAlias = Literal["mamba2", "mamba", "gated_delta", "kda", "lightning", "convolution"]


class ScanConfig(Config):
    """A recurrent layer, whose state is key_dim x value_dim for each head."""

    kind: Annotated[ScanKind, Word]
    heads: Width | None = None
    """By default enough to fill expand x hidden_size for Mamba, else num_attention_heads."""
    groups: Width | None = None
    """Of heads that share queries and keys. By default 1 for Mamba, else one for each head."""
    key_dim: Width | None = None
    """Mamba's state size. By default head_dim."""
    value_dim: Width | None = None
    """By default 1 for mamba, what fills the width for mamba2, else key_dim."""
    expand: Width = 2
    conv_kernel: Annotated[int, Field(ge=2, le=1024), Number] = 4
    chunk_size: Width = 64
    step_rank: Width | None = None
    """mamba: the bottleneck that makes step sizes. By default hidden_size / 16."""
    state_dtype: Annotated[Literal["bf16", "fp16", "fp32"], Word] = "bf16"


class LayerSizes(Config):
    """What one layer may have of its keys."""

    num_attention_heads: Width | None = None
    num_key_value_heads: Width | None = None
    head_dim: Width | None = None
    value_head_dim: Width | None = None
    keys_are_values: bool | None = None
    sliding_window: Count | None = None
    intermediate_size: Width | None = None
    moe_intermediate_size: Width | None = None
    n_routed_experts: Width | None = None
    n_shared_experts: Size | None = None
    num_experts_per_tok: Width | None = None


SHORT_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
}


class LLMConfig(Config):
    """A decoder-only transformer. The defaults are Llama's."""

    # Files always have the first two. The others act only under frameworks that run eager modules.
    untried = (
        *(*Config.untried, "num_attention_heads", "intermediate_size", "activation_variant"),
        "use_parallel_residual",
        *(
            "packed_qkv",
            "packed_mlp",
            "norm_variant",
            "rope_in_fp32",
            "norm_after",
            "final_logit_softcapping",
        ),
    )

    @model_validator(mode="before")
    @classmethod
    def _short_keys(cls, data: Any) -> Any:
        """As the other types call them."""
        keys = dict(data) if isinstance(data, dict) else {}
        for short in keys.keys() & SHORT_KEYS.keys():
            if keys.setdefault(SHORT_KEYS[short], keys[short]) != keys.pop(short):
                raise ValueError(
                    f"{short} and {SHORT_KEYS[short]} are one key, and differ; keep one"
                )
        return keys or data

    hidden_size: Width
    num_hidden_layers: Depth
    vocab_size: Width
    num_attention_heads: Width | None = None
    """Required if any layer has attention."""
    intermediate_size: Width | None = None
    """The MLP's width; required if any layer has one."""
    num_key_value_heads: Width | None = None
    """By default as many as the query heads."""
    head_dim: Width | None = None
    """By default hidden_size / num_attention_heads."""
    max_position_embeddings: Count | None = None
    tie_word_embeddings: bool = False
    gated_mlp: bool = True
    """Three matrices (SwiGLU, GeGLU) instead of two."""
    norm: Annotated[layers.NormKind, Word] = "rms_norm"
    norm_bias: bool = True
    """Whether a layer norm has a shift."""
    norms_per_layer: Annotated[Literal[1, 2, 4], Number] = 2
    """1: attention and MLP share one. 4: each also has one after it."""
    qk_norm: Annotated[Literal["none", "head", "full"], Word] = "none"
    """A norm on queries and keys: over each head, or over all heads at once."""
    positions: Annotated[Literal["rope", "learned", "none"], Word] = "rope"
    partial_rotary_factor: Fraction = 1.0
    attention_bias: bool = False
    attention_output_bias: bool | None = None
    """By default as attention_bias."""
    mlp_bias: bool = False
    attention_dropout: Share = 0.0
    hidden_dropout: Share = 0.0
    sliding_window: Count | None = None
    layer_types: Annotated[tuple[Annotated[Mixer, Word], ...], Pattern, Items] = ()
    """What mixes positions in each layer, as a pattern that repeats. By default all slide."""
    mlp_layer_types: Annotated[tuple[Annotated[FeedForward, Word], ...], Pattern, Items] = ()
    """Each layer's MLP, as such a pattern: dense, sparse (experts) or none."""
    per_layer_config: dict[Annotated[Mixer, Word] | Index, LayerSizes] = Field(default_factory=dict)
    """Sizes that differ in some layers, by their type or by their index."""
    max_window_layers: Index = 0
    """Without layer_types: this many leading layers do not use the window."""
    kv_lora_rank: Width | None = None
    """Turns on latent attention (MLA), which the next four keys also size."""
    q_lora_rank: Width | None = None
    qk_nope_head_dim: Width = 128
    qk_rope_head_dim: Width = 64
    v_head_dim: Width = 128
    num_nextn_predict_layers: Index = 0
    """Multi-token-prediction layers, which only training runs."""

    causal: bool = True
    """False for an embedding model, whose attention sees the whole sequence."""
    value_head_dim: Width | None = None
    """Without MLA: the values' size, if it is not head_dim."""
    attention_gate: Annotated[Literal["none", "head", "full"], Word] = "none"
    """A learned gate on attention's output: one for each head, or for each element."""
    keys_are_values: bool = False
    num_kv_shared_layers: Index = 0
    """This many last layers read an earlier layer's keys and values."""
    attention_chunk_size: Count | None = None
    """Of the layers of type chunked_attention."""
    scan: ScanConfig | None = None
    """The layers of type linear_attention, and of type hybrid, which have attention beside it."""
    index_topk: Count | None = None
    """Turns on sparse attention: an indexer picks this many keys for each query."""
    index_n_heads: Width = 64
    index_head_dim: Width = 128
    indexer_types: Annotated[tuple[Annotated[Indexing, Word], ...], Pattern, Items] = ()
    """A pattern: full has an indexer, shared reuses the last one's choice, none is not sparse."""
    compress_ratios: Annotated[tuple[Size, ...], Pattern, Items] = ()
    """Turns on compressed attention. A pattern: the positions pooled into one entry, or 0."""
    o_groups: Width = 8
    o_lora_rank: Width = 1024
    """Compressed attention: the heads' output passes through o_groups bottlenecks this wide."""

    activation_variant: Annotated[layers.ActivationVariant, Word] = "fused"
    """How the model's own code spells an MLP's activation: gelu_new's formula, gpt-oss's clamps."""
    packed_qkv: bool = False
    """Its own code has one matrix for Q, K and V."""
    packed_mlp: bool = False
    """Its own code has one matrix for gate and up."""
    norm_variant: Annotated[layers.NormVariant, Word] = "plain"
    """How it spells a norm. An RMS norm weighs_in_fp32, as Gemma's does; a layer norm widens its
    input, as OLMo's does, or is a formula of many operators, as Cohere's is."""
    rope_in_fp32: bool = False
    """It rotates Q and K in fp32."""
    norm_after: bool = False
    """Each norm follows its sublayer, as OLMo 2's do."""
    use_parallel_residual: bool = False
    """Attention's norm and the MLP's read the same input, as GPT-NeoX's do."""
    final_logit_softcapping: Amount | None = None
    """A tanh bounds the logits to this."""

    hc_mult: Annotated[int, Field(ge=1, le=64), Number] = 1
    """Residual streams, mixed by hyper-connections."""
    altup_num_inputs: Annotated[int, Field(ge=1, le=64), Number] = 1
    """Residual streams, of which the layers update one (AltUp)."""
    laurel_rank: Size = 0
    """A low-rank branch beside attention."""
    hidden_size_per_layer_input: Size = 0
    """Every layer looks up an embedding of its own, this wide."""
    vocab_size_per_layer_input: Width | None = None
    """By default vocab_size."""

    head: Annotated[Literal["vocabulary", "labels", "none"], Word] = "vocabulary"
    num_labels: Width = 2
    vision: TowerConfig | None = None
    """A vision tower, whose images become tokens of the sequence."""
    audio: AudioConfig | None = None
    """An audio tower. Its weights count; no task runs it."""

    def needed(self, key: str) -> int:
        if (value := getattr(self, key, None)) is None:
            raise ConfigError(f"'{key}' is required")
        return int(value)


class MoEConfig(LLMConfig):
    """A decoder-only transformer with routed experts."""

    untried = (*LLMConfig.untried, "router_in_fp32")

    n_routed_experts: Width
    num_experts_per_tok: Width
    moe_intermediate_size: Width | None = None
    """An expert's width. By default intermediate_size."""
    n_shared_experts: Size = 0
    shared_expert_intermediate_size: Size = 0
    """The shared experts' summed width. By default n_shared_experts routed experts' worth."""
    moe_latent_size: Width | None = None
    """Tokens are narrowed to this width for the routed experts."""
    router_bias: bool = False
    router_in_fp32: bool = False
    """Its own code widens the router's input, as DeepSeek's does."""
    n_group: Width | None = None
    """Equal groups of routed experts."""
    topk_group: Width | None = None
    """A token's experts lie in this many of the groups, so it visits fewer nodes."""
    first_k_dense_replace: Index = 0
    """Leading layers that are dense."""
    moe_layer_freq: Depth = 1
    """Only layers 0, n, 2n, ... have experts."""
    decoder_sparse_step: Depth = 1
    """Only layers n - 1, 2n - 1, ... have experts."""
    mlp_only_layers: Annotated[frozenset[Index], Items] = frozenset()
    """Further layers that are dense, by index."""
