"""What one device is asked to do. Operations hold sizes only: no times and no fitted constants.

Every size may be an array. An operation of size zero is absent, and costs nothing.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from perfmodel.arrays import Num, minimum, where

# Block-scaled formats include their scales: a byte for 16 fp4 values, two bytes for 64 nf4 or int4.
DTYPE_BYTES = {
    "fp64": 8.0,
    "fp32": 4.0,
    "tf32": 4.0,
    "bf16": 2.0,
    "fp16": 2.0,
    "fp8": 1.0,
    "int8": 1.0,
    "fp4": 0.5625,
    "int4": 0.53125,
    "nf4": 0.53125,
}


class Axis(NamedTuple):
    """One dimension of the rank grid: `size` ranks, `stride` apart."""

    size: Num
    stride: Num


@dataclass(frozen=True, eq=False)
class Group:
    """The shape of a domain's rank groups. Groups of this shape tile ranks 0 to `world` - 1."""

    axes: tuple[Axis, ...]  # by rising stride
    world: Num

    @cached_property
    def size(self) -> Num:
        return math.prod(axis.size for axis in self.axes)


@dataclass(frozen=True, eq=False)
class Gemm:
    """`count` products C[m, n] = A[m, k] B[k, n] in one launch. B holds the weights, if any."""

    name: str
    m: Num
    n: Num
    k: Num
    dtype: str  # of the arithmetic
    weight_dtype: str | None = None  # how B is stored, where that differs (weight-only formats)
    count: Num = 1.0
    role: Literal["dense", "expert", "head", "scores", "convolution"] = "dense"

    @cached_property
    def flops(self) -> Num:
        return 2.0 * self.k * self.n * self.m * self.count

    @property
    def moved_bytes(self) -> Num:
        width, stored = DTYPE_BYTES[self.dtype], DTYPE_BYTES[self.weight_dtype or self.dtype]
        rows = self.m * (self.k * width + self.n * max(width, 2))
        return self.count * (rows + self.k * self.n * stored)


@dataclass(frozen=True, eq=False)
class Attention:
    """A fused attention kernel over `batch` sequences, with this device's heads."""

    name: str
    phase: Literal["prefill", "backward", "decode"]
    kernel: str  # flash1, flash2 or flash3 (also cuDNN and the serving engines' best)
    batch: Num
    queries: Num  # per sequence
    keys: Num  # per sequence; the queries are its last positions
    heads: Num
    kv_heads: Num
    qk_dim: int
    v_dim: int
    causal: bool
    window: int | None = None
    dtype: str = "bf16"
    kv_dtype: str = "bf16"
    latent: bool = False  # absorbed MLA: one cached vector of qk_dim is both key and value

    @cached_property
    def context(self) -> Num:
        """The keys that a query attends to, on average."""
        return mean_context(self.queries, self.keys, self.causal, self.window)

    @cached_property
    def flops(self) -> Num:
        """Useful FLOPs: backward is twice forward, whatever the kernel recomputes."""
        per_score = (4.0 if self.phase == "backward" else 2.0) * (self.qk_dim + self.v_dim)
        return per_score * self.heads * self.batch * self.queries * self.context

    @property
    def key_bytes(self) -> Num:
        """The cached bytes of one position, over all sequences."""
        dims = self.qk_dim if self.latent else self.qk_dim + self.v_dim
        return dims * DTYPE_BYTES[self.kv_dtype] * self.kv_heads * self.batch

    @property
    def moved_bytes(self) -> Num:
        keys = self.keys if self.window is None else minimum(self.keys, self.window + self.queries)
        each = (self.qk_dim + self.v_dim) * DTYPE_BYTES[self.dtype]
        return each * self.batch * self.heads * self.queries + self.key_bytes * keys


def mean_context(queries: Num, keys: Num, causal: bool, window: int | None) -> Num:
    """The mean number of keys seen by the last `queries` positions of a sequence of `keys`."""
    if not causal:
        return keys if window is None else minimum(keys, window)
    if window is None:
        return keys - queries / 2
    first, last = minimum(keys - queries, window), minimum(keys, window)
    # Positions short of the window see less than all of it.
    return last - (last - first) ** 2 / (2 * where(queries > 0, queries, 1))


@dataclass(frozen=True, eq=False)
class MemoryPass:
    """Kernels bound by memory traffic."""

    name: str
    size_bytes: Num  # read plus written
    kind: Literal["elementwise", "softmax", "cast", "permute", "optimizer"] = "elementwise"
    kernels: float = 1.0
    flops: ClassVar[float] = 0.0

    @property
    def moved_bytes(self) -> Num:
        return self.size_bytes


@dataclass(frozen=True, eq=False)
class Lookup:
    """Rows gathered from embedding tables, or updated in them."""

    name: str
    size_bytes: Num  # table rows that are looked up
    other_bytes: Num  # pooled outputs or their gradients, indices, optimizer state
    row_bytes: float
    update: bool = False
    distinct: Num = 1.0  # the share of the rows that are not repeats within the batch
    flops: ClassVar[float] = 0.0

    @property
    def moved_bytes(self) -> Num:
        return self.size_bytes + self.other_bytes


CollectiveKind: TypeAlias = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"
]


@dataclass(frozen=True, eq=False)
class Collective:
    """One collective, run at once by every group of its domain."""

    name: str
    kind: CollectiveKind
    domain: str
    group: Group
    size_bytes: Num  # the whole buffer on one rank, as nccl-tests counts it
    library: Literal["nccl", "custom", "deepep", "deepep_low_latency"] = "nccl"
    copies: int = 1  # expert dispatch: the buffer holds each token this many times (top-k)
    ring: bool = False  # send_recv: the last rank also sends to the first

    @cached_property
    def wire_bytes(self) -> Num:
        """What one rank sends: the buffer times nccl-tests' bus factor."""
        ranks = self.group.size
        if self.kind == "send_recv":
            return self.size_bytes * (ranks > 1)
        return self.size_bytes * ((2 if self.kind == "all_reduce" else 1) * (ranks - 1) / ranks)


@dataclass(frozen=True, eq=False)
class Host:
    """What the CPU does to keep a device busy."""

    name: str
    kernels: Num
    collectives: Num = 0.0
    peers: Num = 0.0  # ranks in the groups of those collectives
    routers: Num = 0.0  # expert layers, each of which waits to learn its token counts
    experts: Num = 0.0  # matrices of grouped GEMMs
    sequences: Num | None = None  # between two steps of a serving engine: those that it schedules
    domain: ClassVar[str] = "host"

    @property
    def counts(self) -> tuple[Num, ...]:
        return self.kernels, self.collectives, self.peers, self.routers, self.experts


Kernel: TypeAlias = Gemm | Attention | MemoryPass | Lookup
Operation: TypeAlias = Kernel | Collective | Host


def category(op: Operation) -> str:
    if isinstance(op, Collective):
        return op.kind
    if isinstance(op, Gemm):
        return "attention" if op.role == "scores" else "gemm"
    if isinstance(op, Attention):
        return "attention"
    if isinstance(op, Lookup):
        return "embedding"
    if isinstance(op, Host):
        return "host"
    return {"softmax": "attention", "optimizer": "optimizer"}.get(op.kind, "elementwise")
