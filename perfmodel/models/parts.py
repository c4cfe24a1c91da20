"""The pieces that layers are made of. Sizes are per token, before any sharding."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, TypeAlias, TypeVar

from perfmodel.arrays import Num, ceil, floor, maximum, minimum, some
from perfmodel.operations import ScanRule, mean_context, scan_flops

T = TypeVar("T")
# A size that is an array where a sweep stacks models of one structure. It is then zero in all of
# them or in none.
STACKED = "in a stack of models, an array"
Stacked: TypeAlias = Annotated[T, STACKED]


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

    @property
    def tied_params(self) -> int:
        """Return the weights that it reads, and that another part stores."""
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
    inputs: Stacked[int]
    outputs: Stacked[int]
    split: Literal["column", "row", "none"] = "none"  # how tensor parallelism shards it
    bias: bool = False
    kv_outputs: Stacked[int] = 0  # how many of the outputs are keys and values, sharded by KV head
    fuses: tuple[tuple[str, int], ...] = ()  # names and outputs of the matrices stored as this one
    taps: int = 1
    groups: int = 1
    rows_per_token: float = 1.0
    on_source: bool = False  # runs on the encoder's positions: cross-attention's keys and values
    tied: bool = False  # its weights are stored by another part
    quantised: bool = True  # false keeps it in 16 bits whatever the task's precision
    spared: bool = False  # a quantised checkpoint leaves it in 16 bits
    off_source: bool = False  # joint attention: the tokens include the source's, and it skips them
    per_sample: bool = False  # runs on one vector for each sequence: a diffusion model's modulation
    packed: bool = False  # the model's own module stores what it `fuses` as one matrix

    @property
    def separable(self) -> bool:
        """Whether a framework that runs the model's own modules runs it as several matrices."""
        return len(self.fuses) > 1 and not self.packed

    @property
    def depth(self) -> int:
        """Multiply-adds per output."""
        return self.inputs * self.taps // self.groups

    @cached_property
    def params(self) -> int:
        return (0 if self.tied else self.depth * self.outputs) + self.bias * self.outputs

    @property
    def tied_params(self) -> int:
        return self.depth * self.outputs if self.tied else 0

    def rows(self, tokens: Num, source: Num, samples: Num) -> Num:
        """The positions that it runs on."""
        if self.on_source or self.per_sample:
            return source if self.on_source else samples
        return maximum(tokens - source, 0) if self.off_source else tokens

    def flops(self, lengths: Lengths) -> Num:
        each = 2.0 * self.depth * self.outputs * self.rows_per_token
        if not (self.on_source or self.off_source or self.per_sample):
            return each
        return each * self.rows(lengths.tokens, lengths.source, 1) / maximum(lengths.tokens, 1)


PointwiseKind: TypeAlias = Literal[
    "layer_norm", "rms_norm", "activation", "gate", "rope", "residual", "dropout", "copy", "loss",
    "slice", "route",
]  # fmt: skip


@dataclass(frozen=True)
class Pointwise(Part):
    """Work on each element of a tensor `width` wide. A `gate` reads twice its width."""

    kind: PointwiseKind
    width: Stacked[float]
    params: Stacked[int] = 0
    name: str = ""  # by default its kind
    variant: str = ""  # how the model's own module spells it: see data/elementwise.toml


@dataclass(frozen=True)
class Scores(Part):
    """The core of attention: softmax(Q K') V."""

    heads: Stacked[int]
    kv_heads: Stacked[int]
    qk_dim: Stacked[int]
    v_dim: Stacked[int]
    causal: bool = True
    window: int | None = None
    cross: bool = False  # keys and values come from the encoder's positions
    latent_dim: Stacked[int] = 0  # MLA: the cached vector, its rotary part included
    rope_dim: Stacked[int] = 0  # MLA: that rotary part
    position_products: float = 0.0  # relative positions: extra matmuls the size of Q K'
    dropout: bool = False
    chunked: bool = False  # the window does not slide: a query sees its own chunk alone
    shares_cache: bool = False  # it reads an earlier layer's keys and values
    top_k: int | None = None  # sparse: an indexer picks this many keys, or pooled entries
    pooling: int = 0  # compressed: past the window it sees an entry for this many positions
    off_source: bool = False  # as a matrix's: the source's tokens take no part

    @property
    def cached_elements(self) -> int:
        """What decoding caches for one position."""
        return self.latent_dim if self.is_latent else self.kv_heads * (self.qk_dim + self.v_dim)

    @property
    def is_latent(self) -> bool:
        return some(self.latent_dim)

    @property
    def shares_latent(self) -> bool:
        """One cached vector is the key and the value of every head."""
        return self.is_latent and some(self.kv_heads < self.heads)

    @property
    def expands_latent(self) -> bool:
        return some(self.latent_dim != self.qk_dim)

    @property
    def is_sparse(self) -> bool:
        """Each query has a list of its own entries: picked, pooled, or of one shared vector."""
        return bool(self.top_k or self.pooling or self.shares_latent)

    def seen(self, queries: Num, keys: Num) -> Num:
        """The mean number of entries that the last `queries` of `keys` positions attend to."""
        if self.chunked and self.window and self.causal:
            return (self._in_chunks(keys) - self._in_chunks(keys - queries)) / maximum(queries, 1)
        if not self.pooling:
            return mean_context(queries, keys, self.causal, self.window or self.top_k)
        pooled = mean_context(queries / self.pooling, keys / self.pooling, self.causal, self.top_k)
        return mean_context(queries, keys, self.causal, self.window) + pooled

    def _in_chunks(self, length: Num) -> Num:
        """The scores of a sequence's first positions: a triangle for each chunk."""
        chunk = self.window or 1
        whole = floor(length / chunk)
        return (whole * chunk**2 + (length - whole * chunk) ** 2) / 2

    def flops(self, lengths: Lengths) -> Num:
        keys = lengths.source if self.cross else lengths.tokens
        if self.off_source:
            keys = (keys - lengths.source) ** 2 / maximum(keys, 1)
        elif lengths.masked:
            keys = self.seen(lengths.tokens, keys)
        elif self.pooling:
            keys = keys + keys / self.pooling
        return 2.0 * self.heads * (self.qk_dim * (1 + self.position_products) + self.v_dim) * keys

    def state(self, lengths: Lengths, ranks: Num) -> State:
        """Ranks past the KV heads hold copies, and every rank holds MLA's whole latent vector."""
        held = lengths.source if self.cross else lengths.tokens if self.causal else 0
        by_head = ceil(self.kv_heads / ranks) * (self.qk_dim + self.v_dim)
        each = self.latent_dim if self.is_latent else by_head
        entries = minimum(held, self.window) if self.window else held
        entries = entries + held / self.pooling if self.pooling else entries
        return State(0.0 if self.shares_cache else each * entries)


@dataclass(frozen=True)
class Indexer(Part):
    """Scores every cached key with a few narrow heads, to pick those that attention will see.
    Every rank of a TP group runs all of it."""

    heads: Stacked[int]
    dim: Stacked[int]
    top_k: int
    pooling: int = 1  # positions that share one index key

    def flops(self, lengths: Lengths) -> Num:
        keys = lengths.tokens / self.pooling / (2 if lengths.masked else 1)
        return 2.0 * self.heads * self.dim * keys

    def state(self, lengths: Lengths, ranks: Num) -> State:
        return State(self.dim * lengths.tokens / self.pooling)


@dataclass(frozen=True)
class ShortConv(Part):
    """A causal convolution of each channel by itself, over the last few positions."""

    channels: Stacked[int]
    taps: int
    bias: bool = False
    grouped: Stacked[int] = 0  # of the channels, those that are sharded by group and not by head
    groups: Stacked[int] = 1

    @cached_property
    def params(self) -> int:
        return self.channels * (self.taps + self.bias)

    def flops(self, lengths: Lengths) -> Num:
        return 2.0 * self.channels * self.taps

    def state(self, lengths: Lengths, ranks: Num) -> State:
        shared = self.grouped * ceil(self.groups / ranks) / self.groups
        return State(((self.channels - self.grouped) / ranks + shared) * (self.taps - 1), "bf16")


@dataclass(frozen=True)
class Scan(Part):
    """A recurrence whose state is a `key_dim` x `value_dim` matrix for each head, whatever the
    sequence's length. Long inputs are taken `chunk` positions at a time, as matmuls.

    `decay` scales the state and adds to it (Mamba2, lightning attention); `delta` also erases
    what a key held (gated DeltaNet); `channel_delta` has a gate for each channel (KDA); and
    `selective` a decay for each element, which leaves no matmuls (Mamba).
    """

    rule: ScanRule
    heads: Stacked[int]
    groups: Stacked[int]  # of heads that share their queries and keys
    key_dim: Stacked[int]
    value_dim: Stacked[int]
    chunk: int = 64
    state_dtype: str = "bf16"
    params: Stacked[int] = 0  # decay rates and skip weights

    def flops(self, lengths: Lengths) -> Num:
        sizes = self.heads, self.groups, self.key_dim, self.value_dim, self.chunk
        return scan_flops(self.rule, *sizes)

    def state(self, lengths: Lengths, ranks: Num) -> State:
        return State(ceil(self.heads / ranks) * self.key_dim * self.value_dim, self.state_dtype)


@dataclass(frozen=True)
class Embedding(Part):
    """A dense table with one lookup per token."""

    rows: Stacked[int]
    width: Stacked[int]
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
    skew: float = 0.0  # the exponent of its ids' power law
    pooled: bool = True  # else each row that is looked up stays a vector of its own
    name: str = ""

    @property
    def vectors(self) -> float:
        return 1.0 if self.pooled else self.pooling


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

    features: Stacked[int]
    width: Stacked[int]

    def flops(self, lengths: Lengths) -> Num:
        return 2.0 * self.features**2 * self.width
