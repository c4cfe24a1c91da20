"""The kernels that a device runs, with their FLOPs and their bytes."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from perfmodel.arrays import Mask, Num, every, masked, minimum, scale, where
from perfmodel.lazy import cached_property
from perfmodel.operations.base import DTYPE_BYTES, Identified, Shape


class Arithmetic(Identified):
    """A kernel that multiplies matrices."""

    @cached_property
    @abstractmethod
    def flops(self) -> Num: ...

    @property
    @abstractmethod
    def moved_bytes(self) -> Num: ...

    @cached_property
    def runs(self) -> Mask:
        """One with no rows is absent, and reads no weights."""
        return every(rows := self.flops > 0) or rows

    @cached_property
    def touched_bytes(self) -> Num:
        return masked(self.moved_bytes, self.runs)


@dataclass(frozen=True, eq=False)
class Gemm(Arithmetic):
    """`count` products C[m, n] = A[m, k] B[k, n] in one launch. B holds the weights, if any."""

    m: Num
    n: Num
    k: Num
    dtype: str  # of the arithmetic
    weight_dtype: str | None = None  # how B is stored, where that differs (weight-only formats)
    count: Num = 1.0
    role: Literal["dense", "expert", "head", "scores", "convolution", "adapter"] = "dense"

    @property
    def shape(self) -> Shape:
        return self.count, self.m, self.n, self.k

    @property
    def kernels(self) -> int:
        """A kernel of its own quantises the input of narrow arithmetic, or expands nf4 weights."""
        return 2 if DTYPE_BYTES[self.dtype] < 2 or self.weight_dtype == "nf4" else 1

    @cached_property
    def flops(self) -> Num:
        return scale(2.0 * self.k * self.n * self.m, self.count)

    @property
    def moved_bytes(self) -> Num:
        width, stored = DTYPE_BYTES[self.dtype], DTYPE_BYTES[self.weight_dtype or self.dtype]
        rows = self.m * (self.k * width + self.n * max(width, 2))
        return scale(rows + self.k * self.n * stored, self.count)


@dataclass(frozen=True, eq=False)
class Attention(Arithmetic):
    """A fused attention kernel over `batch` sequences, with this device's heads."""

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
    kernels: ClassVar[int] = 1

    @property
    def shape(self) -> Shape:
        return self.batch, self.heads, self.queries, self.keys, self.qk_dim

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
        query_bytes = (self.qk_dim + self.v_dim) * DTYPE_BYTES[self.dtype]
        return query_bytes * self.batch * self.heads * self.queries + self.key_bytes * keys


@dataclass(frozen=True, eq=False, kw_only=True)
class SparseAttention(Attention):
    """Each query gathers its own entries of a latent cache, which all its heads share."""

    seen: Num  # entries that a query attends to, on average
    slots: Num  # the length of its list of them, which the kernel walks even where it is empty

    @cached_property
    def context(self) -> Num:
        return self.seen

    @property
    def moved_bytes(self) -> Num:
        query_bytes = (self.qk_dim + self.v_dim) * DTYPE_BYTES[self.dtype] * self.batch * self.heads
        return query_bytes * self.queries + self.key_bytes * minimum(
            self.keys, self.seen * self.queries
        )


def mean_context(queries: Num, keys: Num, causal: bool, window: int | None) -> Num:
    """The mean number of keys seen by the last `queries` positions of a sequence of `keys`."""
    if not causal:
        return keys if window is None else minimum(keys, window)
    if window is None:
        return keys - queries / 2
    first, last = minimum(keys - queries, window), minimum(keys, window)
    # Positions short of the window see less than all of it.
    return last - (last - first) ** 2 / (2 * where(queries > 0, queries, 1))


ScanRule: TypeAlias = Literal["decay", "delta", "channel_delta", "selective"]


def scan_flops(rule: ScanRule, heads: Num, groups: Num, keys: Num, values: Num, chunk: Num) -> Num:
    """A chunked scan's matmuls for one token, with heads `keys` and `values` wide."""
    if rule == "selective":
        return 0.0
    if rule == "decay":
        return 2.0 * chunk * keys * groups + heads * values * (2 * chunk + 4 * keys)
    return heads * (6.0 * keys * values + chunk * (6 * keys + 4 * values))


@dataclass(frozen=True, eq=False)
class Recurrence(Arithmetic):
    """A scan over `batch` sequences, with this device's heads."""

    phase: Literal["prefill", "backward", "decode"]
    rule: ScanRule
    batch: Num
    queries: Num  # per sequence
    heads: Num
    groups: Num  # of heads that share their queries and keys
    key_dim: Num
    value_dim: Num
    chunk: Num = 64
    dtype: str = "bf16"
    state_dtype: str = "fp32"
    kernels: ClassVar[int] = 1

    @property
    def shape(self) -> Shape:
        return self.batch, self.heads, self.queries, self.key_dim, self.value_dim

    @cached_property
    def flops(self) -> Num:
        """Decode takes one position at a time."""
        chunk = 1 if self.phase == "decode" else self.chunk
        per_token = scan_flops(
            self.rule, self.heads, self.groups, self.key_dim, self.value_dim, chunk
        )
        return (2 if self.phase == "backward" else 1) * per_token * self.batch * self.queries

    @property
    def state_elements(self) -> Num:
        return self.batch * self.heads * self.key_dim * self.value_dim

    @cached_property
    def size_bytes(self) -> Num:
        """Decode reads the state, and writes one for each query, since a draft may be rejected."""
        width = 2 * (self.groups * self.key_dim + self.heads * self.value_dim)
        tokens = self.batch * self.queries * (2 if self.phase == "backward" else 1)
        states = self.state_elements * (1 + self.queries if self.phase == "decode" else 1)
        return tokens * width * DTYPE_BYTES[self.dtype] + states * DTYPE_BYTES[self.state_dtype]

    @property
    def moved_bytes(self) -> Num:
        return self.size_bytes


@dataclass(frozen=True, eq=False)
class Selection(Arithmetic):
    """An indexer's kernels: they score each query's keys, and pick its `top_k`."""

    phase: Literal["prefill", "backward", "decode"]
    batch: Num
    queries: Num  # per sequence
    keys: Num  # per sequence
    context: Num  # the keys that a query scores, on average
    heads: int
    dim: int
    top_k: int
    dtype: str = "bf16"
    kv_dtype: str = "bf16"
    kernels: ClassVar[int] = 1

    @property
    def shape(self) -> Shape:
        return self.batch, self.heads, self.queries, self.keys, self.dim

    @cached_property
    def scores(self) -> Num:
        return self.batch * self.queries * self.context

    @cached_property
    def flops(self) -> Num:
        return (4.0 if self.phase == "backward" else 2.0) * self.heads * self.dim * self.scores

    @property
    def query_bytes(self) -> Num:
        return self.batch * self.queries * (self.heads * self.dim * DTYPE_BYTES[self.dtype])

    @cached_property
    def size_bytes(self) -> Num:
        """The scores are written out in fp32."""
        key_bytes = self.batch * self.keys * (self.dim * DTYPE_BYTES[self.kv_dtype])
        return self.query_bytes + key_bytes + 4 * self.scores

    @property
    def moved_bytes(self) -> Num:
        return self.size_bytes


PassKind: TypeAlias = Literal[
    "elementwise", "softmax", "cast", "permute", "optimizer", "convolution"
]


@dataclass(frozen=True, eq=False)
class MemoryPass(Identified):
    """Kernels bound by memory traffic."""

    size_bytes: Num  # read plus written
    kind: PassKind = "elementwise"
    kernels: Num = 1.0
    shape: Shape = ()  # of its output
    flops: ClassVar[float] = 0.0

    @property
    def moved_bytes(self) -> Num:
        return self.size_bytes


@dataclass(frozen=True, eq=False)
class Lookup(Identified):
    """Rows gathered from embedding tables, or updated in them."""

    size_bytes: Num  # table rows that are looked up
    other_bytes: Num  # pooled outputs or their gradients, indices, optimizer state
    row_bytes: float
    update: bool = False
    distinct: Num = 1.0  # the share of the rows that are not repeats within the batch
    merged_ids: Num = 0.0  # that kernels of their own sort, to add up the gradients of repeats
    flops: ClassVar[float] = 0.0
    kernels: ClassVar[int] = 1

    @property
    def shape(self) -> Shape:
        return self.size_bytes / self.row_bytes, self.row_bytes

    @property
    def moved_bytes(self) -> Num:
        """Repeats hit the cache, and an update writes each row back."""
        return self.size_bytes * self.distinct * (2 if self.update else 1) + self.other_bytes
