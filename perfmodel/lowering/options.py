"""What lowering a layer needs to know of a job, whichever kind of task it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from perfmodel.arrays import Num, ceil
from perfmodel.frameworks.conventions import Conventions
from perfmodel.models.structure import Layer
from perfmodel.operations import DTYPE_BYTES
from perfmodel.parallel.layout import Plan

if TYPE_CHECKING:
    from perfmodel.lowering.data_parallel import CommPolicy

Dispatcher = Literal["nccl", "deepep", "deepep_low_latency"]


class Format(NamedTuple):
    """The number formats of a matrix."""

    compute: str
    stored: str
    weight_bytes: float | None = (
        None  # as a checkpoint stores them, which also spares some matrices
    )


class Offloaded(NamedTuple):
    """What is kept in the second memory tier."""

    optimizer: bool = False
    gradients: bool = False
    params: bool = False
    activations: bool = False


class TableOptions(NamedTuple):
    sharding: str = "auto"
    optimizer: str = "rowwise_adagrad"
    exchange_dtype: str | None = None
    sync_steps: Num = 1


@dataclass(frozen=True, eq=False)
class Options:
    """Precision and kernels."""

    policy: "CommPolicy"
    matrices: Format
    activation_dtype: str
    attention: str  # the kernel
    fusion: str
    loss: str | None = None  # how it is computed; None where the job only predicts
    formats: Mapping[str, Format] = field(default_factory=dict)  # layer kinds that differ
    kv_dtype: str | None = None
    recompute: str = "none"
    cp_kind: str = "ring"
    tp_overlap: bool = False
    ep_overlap: Num = 0.0  # the share of expert traffic that has another micro-batch to run under
    dispatcher: Dispatcher = "nccl"
    dispatch_dtype: str | None = None
    all_reduce: Literal["nccl", "custom"] = "nccl"
    accumulation_bytes: Num = 0.0  # traffic per trained parameter to add up micro-batches
    lora_rank: Num = 0
    lora_targets: tuple[str, ...] = ()
    redundant_experts: Num = 0  # copies of the busiest experts, in each layer
    tables: TableOptions = field(default_factory=TableOptions)
    recomputed_share: Num = 1.0  # of the layers that `recompute` would cover
    widened: bool = False  # what is not quantised is fp32
    fp8_recipe: str = "delayed"
    offloaded: Offloaded = field(default_factory=Offloaded)
    launched_share: Num = 1.0  # of the kernels; graphs replay the rest

    @property
    def conventions(self) -> Conventions:
        return self.policy.conventions

    def local_experts(self, layer: Layer, plan: Plan) -> Num:
        return ceil((layer.experts + self.redundant_experts) / plan.ep.size)

    @property
    def activation_bytes(self) -> float:
        return DTYPE_BYTES[self.activation_dtype]

    def in_step(self, dispatcher: Dispatcher, ep_overlap: Num, launched_share: Num) -> "Options":
        """Return the options with what a serving engine chooses anew for each step."""
        return replace(
            self, dispatcher=dispatcher, ep_overlap=ep_overlap, launched_share=launched_share
        )


def serving_options(
    policy: "CommPolicy",
    dtype: str,
    formats: Mapping[str, Format],
    kv_dtype: str,
    redundant_experts: Num = 0,
) -> Options:
    """Return a serving engine's options. `dtype` is that of all that `formats` does not name."""
    return Options(
        policy,
        Format(dtype, dtype),
        dtype,
        "flash3",
        policy.conventions.kernels.fusion,
        formats=formats,
        kv_dtype=kv_dtype,
        dispatcher="deepep",
        dispatch_dtype=formats["experts"].compute,
        all_reduce="custom",
        redundant_experts=redundant_experts,
    )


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
