"""How a job's ranks exchange activations: the choices that shape a layer's collectives."""

from typing import Literal, NamedTuple, TypeAlias

from perfmodel.arrays import Num
from perfmodel.frameworks.training import ShardingConventions

Dispatcher: TypeAlias = Literal["nccl", "deepep", "deepep_low_latency"]


class Exchanges(NamedTuple):
    """What tensor, context and expert parallelism send, and by which library."""

    activation_bytes: float
    sharding: ShardingConventions
    cp_kind: str = "ring"
    tp_overlap: bool = False
    ep_overlap: Num = 0.0  # the share of expert traffic that has another micro-batch to run under
    dispatcher: Dispatcher = "nccl"
    dispatch_dtype: str | None = None  # by default the activations'
    all_reduce: Literal["nccl", "custom"] = "nccl"
    redundant_experts: Num = 0  # copies of the busiest experts, in each layer
    routes_first: bool = False  # tokens are routed before they are gathered, as in inference
    separate_matrices: bool = False  # Q, K and V each reduce their own input's gradient
