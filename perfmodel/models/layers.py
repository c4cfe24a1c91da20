"""Constructors of the layer kinds. Every model type is put together from these."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias, TypeVar

from perfmodel.models.parts import Embedding, Linear, Part, Pointwise, Scores, Table, Tables
from perfmodel.models.structure import Layer

NormKind: TypeAlias = Literal["rms_norm", "layer_norm"]
Split: TypeAlias = Literal["column", "row", "none"]
ActivationVariant: TypeAlias = Literal["fused", "gelu_formula", "quick_gelu", "relu", "clamped"]
NormVariant: TypeAlias = Literal["plain", "weighs_in_fp32", "widens", "formula"]
T = TypeVar("T")

_MAX_PERIOD = 32  # the longest pattern of layers that is looked for


def norm(
    width: int, kind: NormKind = "rms_norm", *, bias: bool = True, variant: str = ""
) -> Pointwise:
    """A norm with a scale; a layer norm also has a shift, unless `bias` is false."""
    params = width * (2 if kind == "layer_norm" and bias else 1)
    return Pointwise(kind, width, params, "norm", variant)


def vectors(params: int) -> Pointwise:
    """Weights that are read once for a whole sequence, such as a table of position biases."""
    return Pointwise("copy", 0, params)


def residual(
    layer: Layer, norm: Pointwise | None, *, dropout: bool = False, then: Pointwise | None = None
) -> Layer:
    """x + dropout(then(layer(norm(x))))."""
    dropped = Pointwise("dropout", layer.width) if dropout else None
    if then and then.name == "norm":
        then = replace(then, name="post_norm")
    return replace(
        layer,
        before=_present(norm, *layer.before),
        after=_present(*layer.after, then, dropped, Pointwise("residual", layer.width)),
    )


def attention(
    hidden: int,
    heads: int,
    *,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    causal: bool = True,
    window: int | None = None,
    rotary: float = 0.0,
    qk_norm: Literal["none", "head", "full"] = "none",
    bias: bool = False,
    output_bias: bool | None = None,
    position_products: float = 0.0,
    dropout: bool = False,
    value_dim: int | None = None,
    gate: Literal["none", "head", "full"] = "none",
    makes: Literal["keys and values", "keys", "neither"] = "keys and values",
    chunked: bool = False,
    packed: bool = False,
    norm_variant: str = "",
    rope_in_fp32: bool = False,
    rejoins: bool = False,
) -> Layer:
    """Self-attention, MHA or GQA. `rotary` is the share of each head that RoPE turns. A `gate`
    scales each head's output, or each element of it. A layer that `makes` only keys uses them as
    its values too, and one that makes neither reads an earlier layer's. Where Q, K and V are
    `packed`, the model's own module has one matrix for them. One that `rejoins` cuts each head
    in two for RoPE."""
    kv_heads = kv_heads or heads
    q = heads * head_dim if head_dim else hidden
    dim = -(-q // heads)
    out = heads * value_dim if value_dim else q
    k = q * kv_heads // heads * (makes != "neither")
    v = out * kv_heads // heads * (makes == "keys and values")
    gates = {"none": 0, "head": heads, "full": out}[gate]
    norms = [
        Pointwise("rms_norm", width, dim if qk_norm == "head" else width, name, norm_variant)
        for name, width in (("q_norm", q), ("k_norm", k))
        if qk_norm != "none" and (width or qk_norm == "head")
    ]
    fused = tuple(pair for pair in (("q", q + gates), ("k", k), ("v", v)) if pair[1])
    slices = (
        Pointwise("slice", q + k, variant="rotary") if rotary else Pointwise("slice", q + k + out)
    )
    rope = Pointwise("rope", rotary * (q + k), variant="in_fp32" if rope_in_fp32 else "")
    scores = Scores(
        heads, kv_heads, dim, value_dim or dim, causal, window, chunked=chunked,
        position_products=position_products, dropout=dropout, shares_cache=makes == "neither",
    )  # fmt: skip
    core = _present(
        Linear(
            "qkv",
            hidden,
            q + gates + k + v,
            "column",
            bias,
            kv_outputs=k + v,
            fuses=fused,
            packed=packed,
        ),
        slices if packed else None,
        *norms,
        rope if rotary else None,
        Pointwise("slice", out, name="rejoin", variant="rejoined") if rotary and rejoins else None,
        scores,
        Pointwise("gate", out) if gates else None,
        Linear("o", out, hidden, "row", bias if output_bias is None else output_bias),
    )
    return Layer("attention", hidden, hidden, core)


def latent_attention(
    hidden: int,
    heads: int,
    *,
    q_rank: int | None,
    kv_rank: int,
    nope_dim: int,
    rope_dim: int,
    v_dim: int,
    window: int | None = None,
    bias: bool = False,
    dropout: bool = False,
) -> Layer:
    """MLA: keys and values, and with `q_rank` queries too, pass through a narrow latent."""
    qk_dim, latent, kv = nope_dim + rope_dim, kv_rank + rope_dim, heads * (nope_dim + v_dim)
    q_down = (Linear("q_down", hidden, q_rank, bias=bias), norm(q_rank)) if q_rank else ()
    scores = Scores(
        heads, heads, qk_dim, v_dim,
        window=window, latent_dim=latent, rope_dim=rope_dim, dropout=dropout,
    )  # fmt: skip
    core = (
        Linear("q_up" if q_rank else "q", q_rank or hidden, heads * qk_dim, "column"),
        Linear("kv_up", kv_rank, kv, "column", kv_outputs=kv),
        Pointwise("rope", (heads + 1) * rope_dim),  # the heads share one rotary key
        Pointwise("slice", heads * nope_dim, variant="rotary"),
        Pointwise("slice", heads * v_dim, name="rejoin", variant="rejoined"),
        scores,
        Linear("o", heads * v_dim, hidden, "row", bias),
    )
    before = (*q_down, Linear("kv_down", hidden, latent, bias=bias), norm(kv_rank))
    return Layer("attention", (q_rank or hidden) + latent, hidden, core, before)


def cross_attention(
    hidden: int,
    heads: int,
    *,
    head_dim: int | None = None,
    window: int | None = None,
    bias: bool = False,
    dropout: bool = False,
) -> Layer:
    """Attention to the block's `source_tokens`."""
    q = heads * head_dim if head_dim else hidden
    dim, kv, fused = q // heads, 2 * q, (("k", q), ("v", q))
    core = (
        Linear("q", hidden, q, "column", bias),
        Linear("kv", hidden, kv, "column", bias, kv_outputs=kv, fuses=fused, on_source=True),
        Scores(heads, heads, dim, dim, causal=False, window=window, cross=True, dropout=dropout),
        Linear("o", q, hidden, "row", bias),
    )
    return Layer("attention", hidden, hidden, core)


def mlp(
    hidden: int,
    width: int,
    *,
    gated: bool = False,
    bias: bool = False,
    packed: bool = False,
    activation: str = "",
    dropout: bool = False,
) -> Layer:
    """A transformer's feed-forward layer: two matrices, or three if gated. Where gate and up are
    `packed`, the model's own module has one matrix for them. `activation` names a variant,
    and `dropout` follows it."""
    fused = (("gate", width), ("up", width)) if gated else ()
    core = _present(
        Linear(
            "up", hidden, 2 * width if gated else width, "column", bias, fuses=fused, packed=packed
        ),
        Pointwise("gate" if gated else "activation", width, variant=activation),
        Pointwise("dropout", width) if dropout else None,
        Linear("down", width, hidden, "row", bias),
    )
    return Layer("mlp", hidden, hidden, core)


def dense(inputs: int, outputs: int, split: Split = "none", *, bias: bool = False) -> Layer:
    """One matrix and its activation."""
    core = (Linear("dense", inputs, outputs, split, bias), Pointwise("activation", outputs))
    return Layer("mlp", inputs, outputs, core)


def experts(
    expert: Layer, count: int, top_k: int, *, router: bool = True, router_bias: bool = False
) -> Layer:
    """`count` copies of a layer's core, of which a router picks `top_k` for each token."""
    gate = Linear("router", expert.inputs, count, bias=router_bias, quantised=False)
    before = _present(*expert.before, gate if router else None)
    return replace(expert, kind="experts", before=before, experts=count, top_k=top_k)


def embedding(
    vocab: int, hidden: int, *, positions: int = 0, tied: bool = False, dropout: bool = False
) -> Layer:
    """A word table, and a table of learned `positions` if there are any."""
    core = _present(
        Embedding(vocab, hidden, tied=tied),
        Embedding(positions, hidden, split=False) if positions else None,
    )
    after = (Pointwise("dropout", hidden),) if dropout else ()
    return Layer("embedding", 1, hidden, core, after=after)


def head(
    hidden: int, vocab: int, norm: Pointwise | None, *, tied: bool = False, loss: str = ""
) -> Layer:
    """The final norm, the logits and their loss, of which `loss` is the variant."""
    logits = Linear("head", hidden, vocab, "column", tied=tied, quantised=False)
    return Layer(
        "head", hidden, vocab, (logits, Pointwise("loss", vocab, variant=loss)), _present(norm)
    )


def label_loss(labels: int) -> Pointwise:
    """A loss that works in the logits' own number format, as all but a causal model's do."""
    return Pointwise("loss", labels, variant="as_given")


def tables(*sparse: Table) -> Layer:
    """A recommender's lookups: indices in, one pooled vector for each table out."""
    lookups = round(sum(table.count * table.pooling for table in sparse))
    pooled = round(sum(table.count * table.vectors * table.width for table in sparse))
    return Layer("tables", lookups, pooled, (Tables(sparse),))


def convolution(inputs: int, outputs: int, taps: int, *, rows_per_token: int = 1) -> Layer:
    """A 1-d convolution and its activation, applied at `rows_per_token` places for each token."""
    core = (
        Linear("conv", inputs, outputs, bias=True, taps=taps, rows_per_token=rows_per_token),
        Pointwise("activation", outputs * rows_per_token),
    )
    return Layer("convolution", inputs * rows_per_token, outputs * rows_per_token, core)


def _present(*parts: Part | None) -> tuple[Part, ...]:
    return tuple([part for part in parts if part is not None])


def runs(items: Sequence[T]) -> Iterator[tuple[Sequence[T], int]]:
    """Cut a sequence into repeats of short patterns, each reaching as far as it can."""
    start = 0
    while start < len(items):
        best = (1, 1)
        for period in range(1, _MAX_PERIOD + 1):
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
