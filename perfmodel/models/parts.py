"""The pieces that layers are made of. Sizes are per token, before any sharding.

Parameters, FLOPs, operations and kept tensors all follow from these, so a new layer needs no cost
formula of its own.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Linear:
    """A weight matrix; with `taps` a convolution."""

    name: str
    inputs: int
    outputs: int
    split: Literal["column", "row", "none"] = "none"  # how tensor parallelism cuts it
    bias: bool = False
    kv_outputs: int = 0  # how many of the outputs are keys and values, cut by KV head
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

    @property
    def params(self) -> int:
        return (0 if self.tied else self.depth * self.outputs) + self.bias * self.outputs


PointwiseKind: TypeAlias = Literal[
    "layer_norm", "rms_norm", "activation", "gate", "rope", "residual", "dropout", "copy", "loss"
]


@dataclass(frozen=True)
class Pointwise:
    """Work on each element of a tensor `width` wide. A `gate` reads twice its width."""

    kind: PointwiseKind
    width: float
    params: int = 0


@dataclass(frozen=True)
class Scores:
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


@dataclass(frozen=True)
class Embedding:
    """A dense table with one lookup per token."""

    rows: int
    width: int
    split: bool = True  # tensor parallelism cuts the vocabulary, but not a position table
    tied: bool = False

    @property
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
class Tables:
    """A recommender's embedding tables."""

    tables: tuple[Table, ...]

    @property
    def params(self) -> int:
        return sum(table.count * table.rows * table.width for table in self.tables)


@dataclass(frozen=True)
class Pairwise:
    """The dot product of every pair of `features` vectors."""

    features: int
    width: int


Part: TypeAlias = Linear | Pointwise | Scores | Embedding | Tables | Pairwise


def part_params(part: Part) -> int:
    return 0 if isinstance(part, Scores | Pairwise) else part.params
