"""Text encoders: BERT, ModernBERT and their relatives."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import Annotated, Literal

from pydantic import Field

from perfmodel.config import MAX_LAYERS, Config, Depth, Items, Share, Word
from perfmodel.errors import ConfigError
from perfmodel.models import layers
from perfmodel.models.checks import Size, Width, check_divides
from perfmodel.models.parts import Embedding, Linear, Part, Pointwise
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Block, Layer, Model, single

DEFAULT_SEQ_LEN = 512
LayerType = Annotated[Literal["full_attention", "sliding_attention"], Word]


class EncoderConfig(Config):
    """A transformer whose tokens all see each other. The defaults are BERT's."""

    hidden_size: Width
    num_hidden_layers: Depth
    num_attention_heads: Width
    intermediate_size: Width
    vocab_size: Width
    max_position_embeddings: Width = 512
    positions: Annotated[Literal["learned", "rope"], Word] = "learned"
    type_vocab_size: Size = 2
    """Rows of the table of segments."""
    embedding_size: Width | None = None
    """The tables' width, if a matrix widens them to hidden_size."""
    gated_mlp: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    sliding_window: Width | None = None
    """The keys that a query sees, on both sides together."""
    layer_types: Annotated[tuple[LayerType, ...], Field(max_length=MAX_LAYERS), Items] = ()
    """Which layers use the window, as a pattern that repeats. By default all."""
    attention_dropout: Share = 0.0
    hidden_dropout: Share = 0.0
    head: Annotated[Literal["vocabulary", "labels", "token_labels", "none"], Word] = "vocabulary"
    """Masked language modelling; labels for the sequence, or for each token; or no head."""
    num_labels: Width = 2
    pooler: bool = False
    """One more matrix, on the first token."""
    head_transform: bool | None = None
    """One more matrix and a norm, on every token. By default only before the vocabulary."""
    head_bias: bool = True
    """Of the pooler and the transform."""
    tie_word_embeddings: bool = True
    norm_after: bool = True
    """Each norm follows its sublayer's sum, as BERT's do."""
    packed: bool = False
    """The model's own code has one matrix for Q, K and V, and one for gate and up."""
    rope_in_fp32: bool = False
    """Its own code rotates Q and K in fp32."""
    loss_in_fp32: bool = False
    """Its own code widens the vocabulary's logits for the loss, as a causal model's does."""
    # These act only on eager modules.
    untried = (*Config.untried, "norm_after", "packed", "rope_in_fp32", "loss_in_fp32")


@register_model("Encoder")
def encoder(config: EncoderConfig) -> Model:
    check_divides(config, "num_attention_heads", "hidden_size")
    if "sliding_attention" in config.layer_types and not config.sliding_window:
        raise ConfigError("layer_types has sliding_attention, which needs sliding_window")
    kinds = islice(cycle(config.layer_types or [""]), config.num_hidden_layers)
    windows = [None if kind == "full_attention" else config.sliding_window for kind in kinds]
    blocks = (
        Block("emb", (_embedding(config),), group="emb"),
        *(
            Block("transformer", (*chain(*(_layer(config, x) for x in run)),), n, depth=len(run))
            for run, n in layers.runs(windows)
        ),
        *_heads(config),
    )
    positions = config.max_position_embeddings
    return Model(blocks, {"seq_len": min(positions, DEFAULT_SEQ_LEN)}, positions, generates=False)


def _norm(config: EncoderConfig, width: int) -> Pointwise:
    return layers.norm(width, "layer_norm", bias=config.norm_bias)


def _embedding(config: EncoderConfig) -> Layer:
    """Its norm also stands for the last one of a model whose norms come before each layer."""
    hidden, width = config.hidden_size, config.embedding_size or config.hidden_size
    positions = config.max_position_embeddings * (config.positions == "learned")
    words = layers.embedding(
        config.vocab_size, width, positions=positions, dropout=config.hidden_dropout > 0
    )
    rows = config.type_vocab_size
    segments = (Embedding(rows, width, split=False),) if rows else ()
    widen = (Linear("widen", width, hidden, bias=True),) if width != hidden else ()
    after = (_norm(config, width), *words.after, *widen)
    return replace(words, core=(*words.core, *segments), after=after, stream=hidden)


def _layer(config: EncoderConfig, window: int | None) -> tuple[Layer, ...]:
    hidden, dropout = config.hidden_size, config.hidden_dropout > 0
    attention = layers.attention(
        hidden,
        config.num_attention_heads,
        causal=False,
        window=window,
        rotary=1.0 if config.positions == "rope" else 0.0,
        bias=config.attention_bias,
        dropout=config.attention_dropout > 0,
        packed=config.packed,
        rope_in_fp32=config.rope_in_fp32,
    )
    mlp = layers.mlp(
        hidden,
        config.intermediate_size,
        gated=config.gated_mlp,
        bias=config.mlp_bias,
        packed=config.packed,
    )
    norm = _norm(config, hidden)
    if not config.norm_after:
        return tuple(layers.residual(layer, norm, dropout=dropout) for layer in (attention, mlp))
    summed = (layers.residual(layer, None, dropout=dropout) for layer in (attention, mlp))
    return tuple(replace(layer, after=(*layer.after, norm)) for layer in summed)


def _heads(config: EncoderConfig) -> Iterator[Block]:
    """What runs on every token, and then what runs on the first alone."""
    hidden, count, words = config.hidden_size, config.num_labels, config.head == "vocabulary"
    width = (config.embedding_size or hidden) if words else hidden
    labels = Linear("head", hidden, count, bias=True, quantised=False), layers.label_loss(count)

    def dense(name: str, outputs: int) -> tuple[Part, ...]:
        matrix = Linear(name, hidden, outputs, bias=config.head_bias, quantised=False)
        return matrix, Pointwise("activation", outputs)

    transforms = words if config.head_transform is None else config.head_transform
    transform = (*dense("transform", width), _norm(config, width)) if transforms else ()
    if words:
        vocab, tied = config.vocab_size, config.tie_word_embeddings
        logits = Linear("head", width, vocab, "column", bias=True, tied=tied, quantised=False)
        loss = Pointwise("loss", vocab) if config.loss_in_fp32 else layers.label_loss(vocab)
        each = Layer("head", width, vocab, (logits, loss), transform)
        yield Block("head", (each,), group="emb")
    elif config.head == "token_labels":
        yield Block("head", (Layer("head", hidden, count, labels, transform),), group="emb")
    elif transform:
        yield Block("head", (Layer("head", hidden, hidden, transform),), group="emb")
    if config.pooler or config.head in ("labels", "none"):
        pooled = (Pointwise("copy", hidden), *(dense("pooler", hidden) if config.pooler else ()))
        first = Layer("head", hidden, hidden, pooled)
        if config.head == "labels":
            first = replace(first, outputs=count, core=(*pooled, *labels))
        yield Block("head", (first,), group="emb", tokens=single)
