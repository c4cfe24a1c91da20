"""What lowering a layer needs to know of a job, whichever kind of task it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from perfmodel.arrays import Num, ceil
from perfmodel.frameworks.conventions import Conventions
from perfmodel.lazy import cached_property
from perfmodel.lowering.data_parallel import CommPolicy
from perfmodel.lowering.exchanges import Dispatcher as Dispatcher
from perfmodel.lowering.exchanges import Exchanges
from perfmodel.models.structure import Layer
from perfmodel.operations import DTYPE_BYTES
from perfmodel.parallel.layout import Plan


class Format(NamedTuple):
    """The number formats of a matrix."""

    compute: str
    stored: str
    weight_bytes: float | None = None  # in a checkpoint, which also spares some matrices


class Precision(NamedTuple):
    """The number formats of a job."""

    matrices: Format
    activations: str
    by_kind: Mapping[str, Format] = {}  # the layer kinds whose matrices differ
    kv_cache: str | None = None
    fp8_recipe: str = "delayed"
    autocast: bool = False  # trained weights and the residual stream are fp32; matmuls cast them
    fp32_frozen: bool = False  # under autocast, frozen weights are fp32 too
    widened: bool = False  # all that is not quantised is fp32


class Kernels(NamedTuple):
    """Which kernels a job runs."""

    attention: str
    fusion: str
    loss: str | None = None  # how it is computed; None where the job only predicts
    launched_share: Num = 1.0  # of the kernels; graphs replay the rest


class Offloaded(NamedTuple):
    """What is kept in the second memory tier."""

    optimizer: bool = False
    gradients: bool = False
    params: bool = False
    activations: bool = False


class Recomputation(NamedTuple):
    """What backward computes again."""

    policy: str = "none"
    share: Num = 1.0  # of the layers that the policy would cover


class Adapters(NamedTuple):
    """LoRA's rank, and the matrices that get adapters: by default all that may."""

    rank: Num = 0
    targets: tuple[str, ...] = ()
    autocast: bool = False  # they are fp32, and each casts and keeps its own copy of its input


class Accumulation(NamedTuple):
    """How a micro-batch's gradients are added to the step's sum."""

    moved_bytes: float = 0.0  # for each trained parameter
    share: Num = 1.0  # of the micro-batches; the first may simply become the sum


class TableOptions(NamedTuple):
    """How a recommender's tables are spread and trained."""

    sharding: str = "auto"
    optimizer: str = "rowwise_adagrad"
    exchange_dtype: str | None = None
    sync_steps: Num = 1


@dataclass(frozen=True, eq=False)
class Options:
    """A job's choices, by concern."""

    policy: CommPolicy
    precision: Precision
    kernels: Kernels
    exchanges: Exchanges
    recomputation: Recomputation = field(default_factory=Recomputation)
    accumulation: Accumulation = field(default_factory=Accumulation)
    adapters: Adapters = field(default_factory=Adapters)
    offloaded: Offloaded = field(default_factory=Offloaded)
    tables: TableOptions = field(default_factory=TableOptions)

    @property
    def conventions(self) -> Conventions:
        return self.policy.conventions

    @cached_property
    def activation_bytes(self) -> float:
        return DTYPE_BYTES[self.precision.activations]

    @property
    def stream_bytes(self) -> float:
        """Return the bytes of one element of the residual stream."""
        return 4.0 if self.precision.autocast or self.precision.widened else self.activation_bytes

    def format_of(self, kind: str) -> Format:
        return self.precision.by_kind.get(kind, self.precision.matrices)

    def local_experts(self, layer: Layer, plan: Plan) -> Num:
        return ceil((layer.experts + self.exchanges.redundant_experts) / plan.ep.size)

    def in_step(self, dispatcher: Dispatcher, ep_overlap: Num, launched_share: Num) -> "Options":
        """Return the options with what a serving engine chooses anew for each step."""
        return replace(
            self,
            kernels=self.kernels._replace(launched_share=launched_share),
            exchanges=self.exchanges._replace(dispatcher=dispatcher, ep_overlap=ep_overlap),
        )


def serving_options(
    policy: CommPolicy,
    dtype: str,
    formats: Mapping[str, Format],
    kv_dtype: str,
    redundant_experts: Num = 0,
) -> Options:
    """Return a serving engine's options. `dtype` is that of all that `formats` does not name."""
    exchanges = Exchanges(
        DTYPE_BYTES[dtype],
        policy.conventions.sharding,
        dispatcher="deepep",
        dispatch_dtype=formats["experts"].compute if "experts" in formats else None,
        all_reduce="custom",
        redundant_experts=redundant_experts,
        routes_first=True,
    )
    precision = Precision(Format(dtype, dtype), dtype, formats, kv_dtype)
    kernels = Kernels("flash3", policy.conventions.kernels.fusion)
    return Options(policy, precision, kernels, exchanges)


class Gradients(NamedTuple):
    """What backward does in a block."""

    backward: bool = False  # gradients flow through it
    weights: bool = False  # its own weights are trained
    adapters: bool = False


class Sequences(NamedTuple):
    """Sequences of one length in a batch: each has `queries` new positions, of `keys` in all."""

    batch: Num
    queries: Num
    keys: Num
    phase: Literal["prefill", "decode"] = "prefill"


@dataclass(frozen=True, eq=False)
class Batch:
    """What one TP group works on in one pass."""

    tokens: Num
    sequences: tuple[Sequences, ...]
    source_len: Num = 0  # the positions that cross-attention reads, per sequence
    source_tokens: Num = 0  # and in all
    source_reuse: Num = 1.0  # passes that share the keys and values made from them
    # From a rank's experts, top-k and routed tokens: how many get one. Default: if routed evenly.
    active_experts: Callable[[Num, int, Num], Num] | None = None
    # Under attention data parallelism `tokens` are the busiest rank's, and these the mean one's.
    mean_tokens: Num | None = None
    sampled: Num = 0.0  # there, the positions whose logits are needed
