"""Layers that mix positions otherwise than by plain attention: recurrences, short convolutions,
and sparse and compressed attention. All are of kind `attention`, whose place they take."""

from dataclasses import replace

from perfmodel.models.layers import norm
from perfmodel.models.parts import Indexer, Linear, Part, Pointwise, Scan, Scores, ShortConv
from perfmodel.models.structure import Layer

_OVERLAPPED = 4  # compressed attention: at this ratio each entry also pools the block before it


def recurrent(hidden: int, scan: Scan, taps: int, *, step_rank: int = 0) -> Layer:
    """Project in, convolve over `taps` positions (0: not at all), scan, gate and project out.
    `step_rank` is the bottleneck through which Mamba makes its step sizes."""
    inner, heads = scan.heads * scan.value_dim, scan.heads
    keys = 2 * scan.groups * scan.key_dim  # with the queries: Mamba2's B and C
    late: tuple[Part, ...] = ()
    if scan.rule == "selective":  # they, and the steps, come from the convolved values
        late = (
            Linear("x", inner, step_rank + keys, "row"),
            Linear("dt", step_rank, inner, "column", bias=True),
        )
        keys, gates = 0, inner
    elif scan.rule == "channel_delta":  # both its gates are of low rank
        late = (
            Linear("gates_down", hidden, 2 * scan.key_dim),
            Linear("gates_up", scan.key_dim, heads * scan.key_dim + inner, "column"),
        )
        gates = heads
    else:  # lightning attention, with no convolution, has fixed decays
        gates = inner + heads * (2 if scan.rule == "delta" else bool(taps))
    conv = ShortConv(inner + keys, taps, scan.rule in ("decay", "selective"), keys, scan.groups)
    core = (
        Linear("in", hidden, inner + keys + gates, "column", kv_outputs=keys),
        *((conv,) if taps else ()),
        *late,
        scan,
        Pointwise("gate", inner, params=scan.value_dim),
        Linear("o", inner, hidden, "row"),
    )
    return Layer("attention", hidden, hidden, core)


def gated_convolution(hidden: int, taps: int) -> Layer:
    """LFM2's: a short convolution between two gates."""
    gate = Pointwise("gate", hidden)
    into, out = Linear("in", hidden, 3 * hidden, "column"), Linear("o", hidden, hidden, "row")
    return Layer("attention", hidden, hidden, (into, gate, ShortConv(hidden, taps), gate, out))


def sparse(layer: Layer, top_k: int, indexing: tuple[Part, ...]) -> Layer:
    """Attention to `top_k` keys: those that `indexing` picks, or else an earlier layer did."""
    core: list[Part] = []
    for part in layer.core:
        core += [*indexing, replace(part, top_k=top_k)] if isinstance(part, Scores) else [part]
    return replace(layer, core=tuple(core))


def indexing(hidden: int, queries_from: int, indexer: Indexer, weighs: bool) -> tuple[Part, ...]:
    """An indexer and its matrices. One that `weighs` its heads learns those weights too."""
    copies = 4 if indexer.pooling == _OVERLAPPED else 1  # of a pooled key: two halves, two gates
    return (
        Linear("index_q", queries_from, indexer.heads * indexer.dim),
        Linear("index_k", hidden, copies * indexer.dim),
        *([Linear("index_weights", hidden, indexer.heads, quantised=False)] * weighs),
        indexer,
    )


def compressed_attention(
    hidden: int, heads: int, *, dim: int, rope_dim: int, q_rank: int, o_groups: int, o_rank: int,
    window: int | None, pooling: int,
) -> Layer:  # fmt: skip
    """DeepSeek-V4's: one vector is the key and the value of every head. Past the window, queries
    see an entry for every `pooling` positions."""
    pooled = 2 * dim * (2 if pooling == _OVERLAPPED else 1)  # values, and their gates
    pooler = Linear("compress", hidden, pooled, quantised=False), Pointwise("gate", pooled / 2)
    scores = Scores(
        heads, 1, dim, dim, window=window, latent_dim=dim, pooling=pooling
    )  # fmt: skip
    core = (
        Linear("q_up", q_rank, heads * dim, "column"),
        Pointwise("rms_norm", heads * dim),
        Pointwise("rope", 2 * heads * rope_dim),  # the queries', and back again on the output
        scores,
        Linear("o_down", heads * dim, o_groups * o_rank, "column", groups=o_groups),
        Linear("o", o_groups * o_rank, hidden, "row"),
    )
    before = (
        *(Linear("q_down", hidden, q_rank), norm(q_rank)),
        *(Linear("kv_down", hidden, dim), norm(dim)),
        *(pooler if pooling else ()),
    )
    return Layer("attention", q_rank + dim, hidden, core, before)
