"""The pieces that layers are made of. Sizes are per token, before any sharding."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from perfmodel.arrays import Num, ceil, maximum, minimum
from perfmodel.operations import mean_context


class Lengths(NamedTuple):
    """The positions of one sample in a block."""

    tokens: Num
    source: Num  # that cross-attention reads
    masked: bool = True  # count only the scores that a causal mask or a window leaves


class State(NamedTuple):
    """What decoding holds for one request on one GPU."""

    elements: Num = 0.0
    dtype: str | None = None  # by default the KV cache's


class Part:
    """A piece of a layer. `lower` turns it into operations; see docs/extending.md."""

    @cached_property
    def params(self) -> int:
        return 0

    def flops(self, lengths: Lengths) -> Num:
        """Of its matmuls in a forward pass, for each token."""
        return 0.0

    def state(self, lengths: Lengths, ranks: Num) -> State:
        """Its KV cache or recurrent state, on one of the `ranks` of a TP group."""
        return State()


@dataclass(frozen=True)
class Linear(Part):
    """A weight matrix; with `taps` a convolution."""

    name: str
    inputs: int
    outputs: int
    split: Literal["column", "row", "none"] = "none"  # how tensor parallelism shards it
    bias: bool = False
    kv_outputs: int = 0  # how many of the outputs are keys and values, sharded by KV head
    fuses: tuple[tuple[str, int], ...] = ()  # names and outputs of the matrices stored as this one
    taps: int = 1
    groups: int = 1
    rows_per_token: float = 1.0
    on_source: bool = False  # runs on the encoder's positions: cross-attention's keys and values
    tied: bool = False  # its weights are stored by another part
    quantised: bool = True  # false keeps it in 16 bits whatever the task's precision

    @property
    def depth(self) -> int:
        """Multiply-adds per output."""
        return self.inputs * self.taps // self.groups

    @cached_property
    def params(self) -> int:
        return (0 if self.tied else self.depth * self.outputs) + self.bias * self.outputs

    def flops(self, lengths: Lengths) -> Num:
        each = 2.0 * self.depth * self.outputs * self.rows_per_token
        return each * lengths.source / maximum(lengths.tokens, 1) if self.on_source else each


PointwiseKind: TypeAlias = Literal[
    "layer_norm", "rms_norm", "activation", "gate", "rope", "residual", "dropout", "copy", "loss"
]


@dataclass(frozen=True)
class Pointwise(Part):
    """Work on each element of a tensor `width` wide. A `gate` reads twice its width."""

    kind: PointwiseKind
    width: float
    params: int = 0


@dataclass(frozen=True)
class Scores(Part):
    """The core of attention: softmax(Q K') V."""

    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    causal: bool = True
    window: int | None = None
    cross: bool = False  # keys and values come from the encoder's positions
    latent_dim: int = 0  # MLA: the cached vector, its rotary part included
    rope_dim: int = 0  # MLA: that rotary part
    position_products: float = 0.0  # relative positions: extra matmuls the size of Q K'
    dropout: bool = False

    @property
    def cached_elements(self) -> int:
        """What decoding caches for one position."""
        return self.latent_dim or self.kv_heads * (self.qk_dim + self.v_dim)

    def flops(self, lengths: Lengths) -> Num:
        keys = lengths.source if self.cross else lengths.tokens
        if lengths.masked:
            keys = mean_context(lengths.tokens, keys, self.causal, self.window)
        return 2.0 * self.heads * (self.qk_dim * (1 + self.position_products) + self.v_dim) * keys

    def state(self, lengths: Lengths, ranks: Num) -> State:
        """Ranks past the KV heads hold copies, and every rank holds MLA's whole latent vector."""
        held = lengths.source if self.cross else lengths.tokens if self.causal else 0
        each = self.latent_dim or ceil(self.kv_heads / ranks) * (self.qk_dim + self.v_dim)
        return State(each * (minimum(held, self.window) if self.window else held))


@dataclass(frozen=True)
class Embedding(Part):
    """A dense table with one lookup per token."""

    rows: int
    width: int
    split: bool = True  # tensor parallelism shards the vocabulary, but not a position table
    tied: bool = False

    @cached_property
    def params(self) -> int:
        return 0 if self.tied else self.rows * self.width


@dataclass(frozen=True)
class Table:
    """`count` alike sparse tables, each pooling `pooling` rows into one vector per sample."""

    rows: int
    width: int
    pooling: float = 1.0
    dtype: str = "fp32"
    count: int = 1


@dataclass(frozen=True)
class Tables(Part):
    """A recommender's embedding tables."""

    tables: tuple[Table, ...]

    @cached_property
    def params(self) -> int:
        return sum(table.count * table.rows * table.width for table in self.tables)


@dataclass(frozen=True)
class Pairwise(Part):
    """The dot product of every pair of `features` vectors."""

    features: int
    width: int

    def flops(self, lengths: Lengths) -> Num:
        return 2.0 * self.features**2 * self.width
