"""Decoder-only language models, dense and with experts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from perfmodel.config import MAX_LAYERS, Config, Count, Depth, Fraction, Items, Number, Share, Word
from perfmodel.errors import ConfigError
from perfmodel.models import layers
from perfmodel.models.checks import Size, Width, check_at_most, check_divides
from perfmodel.models.parts import Linear, Pointwise
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Block, Layer, Model

DEFAULT_SEQ_LEN = 4096
MAX_PERIOD = 32  # the longest pattern of layers that is looked for

Index = Annotated[int, Field(ge=0, le=MAX_LAYERS), Number]
AttentionType = Annotated[Literal["sliding_attention", "full_attention"], Word]
T = TypeVar("T")


class LLMConfig(Config):
    """A decoder-only transformer. The defaults are Llama's."""

    hidden_size: Width
    num_hidden_layers: Depth
    num_attention_heads: Width
    intermediate_size: Width
    """The MLP's width."""
    vocab_size: Width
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
    layer_types: Annotated[tuple[AttentionType, ...], Field(max_length=MAX_LAYERS), Items] = ()
    """Which layers use the window, as a pattern that repeats. By default all do."""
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


class MoEConfig(LLMConfig):
    """A decoder-only transformer with routed experts."""

    n_routed_experts: Width
    num_experts_per_tok: Width
    moe_intermediate_size: Width | None = None
    """An expert's width. By default intermediate_size."""
    n_shared_experts: Size = 0
    shared_expert_intermediate_size: Size = 0
    """The shared experts' summed width. By default n_shared_experts routed experts' worth."""
    router_bias: bool = False
    first_k_dense_replace: Index = 0
    """Leading layers that are dense."""
    moe_layer_freq: Depth = 1
    """Only layers 0, n, 2n, ... have experts."""
    decoder_sparse_step: Depth = 1
    """Only layers n - 1, 2n - 1, ... have experts."""
    mlp_only_layers: Annotated[frozenset[Index], Items] = frozenset()
    """Further layers that are dense, by index."""


@register_model("LLM")
def llm(config: LLMConfig) -> Model:
    dense = _dense(config)
    return _decoder(config, lambda index: dense)


@register_model("LLM_MoE")
def llm_moe(config: MoEConfig) -> Model:
    check_at_most(config, "num_experts_per_tok", "n_routed_experts")
    dense, sparse = _dense(config), _sparse(config)
    return _decoder(config, lambda index: sparse if _has_experts(config, index) else dense)


def _decoder(config: LLMConfig, feed_forward: Callable[[int], tuple[Layer, ...]]) -> Model:
    _check(config)
    hidden, vocab, positions = config.hidden_size, config.vocab_size, config.max_position_embeddings
    windows = _windows(config)
    attention = {window: _attention(config, window) for window in set(windows)}
    stack = [(attention[window], *feed_forward(index)) for index, window in enumerate(windows)]
    learned = positions if positions and config.positions == "learned" else 0
    words = layers.embedding(vocab, hidden, positions=learned, dropout=config.hidden_dropout > 0)
    head = layers.head(hidden, vocab, _norm(config), tied=config.tie_word_embeddings)
    blocks = (
        Block("emb", (words,), group="emb"),
        *(Block("transformer", sum(run, ()), count, depth=len(run)) for run, count in _runs(stack)),
        *_predictors(config, stack[-1], Block("head", (head,), group="emb")),
    )
    seq_len = min(positions or DEFAULT_SEQ_LEN, DEFAULT_SEQ_LEN)
    return Model(blocks, {"seq_len": seq_len}, positions)


def _predictors(config: LLMConfig, last: tuple[Layer, ...], head: Block) -> tuple[Block, ...]:
    """The head, amid the layers and the further passes of it that predict later tokens."""
    hidden, extra = config.hidden_size, config.num_nextn_predict_layers
    if not extra:
        return (head,)
    norm = _norm(config)
    merge = Layer("mlp", 2 * hidden, hidden, (Linear("merge", 2 * hidden, hidden),), (norm, norm))
    again = layers.head(hidden, config.vocab_size, norm, tied=True)
    return (
        Block("mtp", (merge, *last), extra, depth=1, training_only=True),
        head,
        Block("head", (again,), extra, "emb", training_only=True),
    )


def _check(config: LLMConfig) -> None:
    if config.positions == "learned" and not config.max_position_embeddings:
        raise ConfigError("positions = 'learned' needs max_position_embeddings, the table's rows")
    if config.kv_lora_rank:
        if config.head_dim or config.num_key_value_heads not in (None, config.num_attention_heads):
            raise ConfigError(
                f"kv_lora_rank = {config.kv_lora_rank} turns on latent attention, which has its "
                "own head sizes; remove head_dim and num_key_value_heads"
            )
        return
    if config.q_lora_rank:
        raise ConfigError(f"q_lora_rank = {config.q_lora_rank} needs kv_lora_rank; set both")
    if config.num_key_value_heads:
        check_divides(config, "num_key_value_heads", "num_attention_heads")
    if not config.head_dim:
        check_divides(config, "num_attention_heads", "hidden_size", ", or give head_dim")


def _windows(config: LLMConfig) -> list[int | None]:
    pattern, indices = config.layer_types, range(config.num_hidden_layers)
    if pattern:
        slides = [pattern[index % len(pattern)] == "sliding_attention" for index in indices]
    else:
        slides = [index >= config.max_window_layers for index in indices]
    return [config.sliding_window if slide else None for slide in slides]


def _has_experts(config: MoEConfig, index: int) -> bool:
    return (
        index >= config.first_k_dense_replace
        and index % config.moe_layer_freq == 0
        and (index + 1) % config.decoder_sparse_step == 0
        and index not in config.mlp_only_layers
    )


def _runs(items: Sequence[T]) -> Iterator[tuple[Sequence[T], int]]:
    """Cut a sequence into repeats of short patterns, each reaching as far as it can."""
    start = 0
    while start < len(items):
        best = (1, 1)
        for period in range(1, MAX_PERIOD + 1):
            end = start + period
            while end < len(items) and items[end] == items[end - period]:
                end += 1
            count = (end - start) // period
            if count > 1 and period * count > best[0] * best[1]:
                best = (period, count)
            if end >= len(items):
                break
        yield items[start : start + best[0]], best[1]
        start += best[0] * best[1]


def _norm(config: LLMConfig) -> Pointwise:
    return layers.norm(config.hidden_size, config.norm, bias=config.norm_bias)


def _residual(config: LLMConfig, layer: Layer) -> Layer:
    norm = _norm(config)
    shares_norm = config.norms_per_layer == 1 and layer.kind != "attention"
    return layers.residual(
        layer,
        None if shares_norm else norm,
        dropout=config.hidden_dropout > 0,
        then=norm if config.norms_per_layer == 4 else None,
    )


def _attention(config: LLMConfig, window: int | None) -> Layer:
    if config.kv_lora_rank:
        layer = layers.latent_attention(
            config.hidden_size,
            config.num_attention_heads,
            q_rank=config.q_lora_rank,
            kv_rank=config.kv_lora_rank,
            nope_dim=config.qk_nope_head_dim,
            rope_dim=config.qk_rope_head_dim,
            v_dim=config.v_head_dim,
            window=window,
            bias=config.attention_bias,
            dropout=config.attention_dropout > 0,
        )
    else:
        layer = layers.attention(
            config.hidden_size,
            config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            window=window,
            rotary=config.partial_rotary_factor if config.positions == "rope" else 0.0,
            qk_norm=config.qk_norm,
            bias=config.attention_bias,
            output_bias=config.attention_output_bias,
            dropout=config.attention_dropout > 0,
        )
    return _residual(config, layer)


def _mlp(config: LLMConfig, width: int) -> Layer:
    return layers.mlp(config.hidden_size, width, gated=config.gated_mlp, bias=config.mlp_bias)


def _dense(config: LLMConfig) -> tuple[Layer, ...]:
    return (_residual(config, _mlp(config, config.intermediate_size)),)


def _sparse(config: MoEConfig) -> tuple[Layer, ...]:
    width = config.moe_intermediate_size or config.intermediate_size
    count, top_k = config.n_routed_experts, config.num_experts_per_tok
    routed = layers.experts(_mlp(config, width), count, top_k, router_bias=config.router_bias)
    shared_width = config.shared_expert_intermediate_size or config.n_shared_experts * width
    shared = (replace(_mlp(config, shared_width), joined=True),) if shared_width else ()
    return (*shared, _residual(config, routed))
