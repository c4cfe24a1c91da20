"""What a device waits for besides its kernels: collectives, its host, and copies to the host."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from perfmodel.arrays import Num, product
from perfmodel.lazy import cached_property
from perfmodel.operations.base import Identified, Shape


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
        return product(axis.size for axis in self.axes)


CollectiveKind: TypeAlias = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"
]


@dataclass(frozen=True, eq=False)
class Collective(Identified):
    """One collective, run at once by every group of its domain."""

    kind: CollectiveKind
    domain: str
    group: Group
    size_bytes: Num  # the whole buffer on one rank, as nccl-tests counts it
    library: Literal["nccl", "custom", "deepep", "deepep_low_latency"] = "nccl"
    copies: int = 1  # expert dispatch: the buffer holds each token this many times (top-k)
    ring: bool = False  # send_recv: the last rank also sends to the first
    alone: bool = False  # no other domain has traffic in flight beside it
    expert_groups: tuple[int, int] = (1, 1)  # a token's copies go to so many, of so many
    kernels: ClassVar[int] = 0  # the library's own are not compute kernels

    @property
    def shape(self) -> Shape:
        return self.group.size, self.size_bytes

    @cached_property
    def wire_bytes(self) -> Num:
        """What one rank sends: the buffer times nccl-tests' bus factor."""
        ranks = self.group.size
        if self.kind == "send_recv":
            return self.size_bytes * (ranks > 1)
        return self.size_bytes * ((2 if self.kind == "all_reduce" else 1) * (ranks - 1) / ranks)


@dataclass(frozen=True, eq=False)
class Host(Identified):
    """What the CPU does to keep a device busy."""

    kernels: Num
    collectives: Num = 0.0
    peers: Num = 0.0  # ranks in the groups of those collectives
    routers: Num = 0.0  # expert layers, each of which waits to learn its token counts
    experts: Num = 0.0  # matrices of grouped GEMMs
    sequences: Num | None = None  # between two steps of a serving engine: those that it schedules
    hooks: Num = 0.0  # Python calls that fetch or free one module's weights
    mixers: Num = 0.0  # of `kernels`, the scans, indexers and sparse attention
    adapters: Num = 0.0  # of `kernels`, the matrices of LoRA's adapters
    drafts: Num = 0.0  # passes of a draft model, in a serving step
    domain: ClassVar[str] = "host"
    shape: ClassVar[Shape] = ()

    @property
    def counts(self) -> tuple[Num, ...]:
        return self.kernels, self.collectives, self.peers, self.routers, self.experts, self.hooks


@dataclass(frozen=True, eq=False)
class Offload(Identified):
    """Work on the second memory tier: a copy over the host link, or the optimizer's step there."""

    size_bytes: Num = 0.0  # copied, one way
    updated_params: Num = 0.0
    scattered: Literal["read", "update"] | None = None  # single rows of a table, not one buffer
    domain: ClassVar[str] = "offload"
    kernels: ClassVar[int] = 0

    @property
    def shape(self) -> Shape:
        return (self.size_bytes,)
