"""What a simulation returns."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from perfmodel.display import Displayed, Lines
from perfmodel.engine.timeline import Timeline
from perfmodel.lazy import cached_property
from perfmodel.parallel.qos import ParallelCommDomain
from perfmodel.results.assumptions import Assumption, assumptions
from perfmodel.results.breakdown import Domain
from perfmodel.results.evaluation import Evaluation, StageReport
from perfmodel.results.table_plan import Shard

if TYPE_CHECKING:
    import pandas as pd

FLOP_CONVENTION = "matmuls only; causal attention counts half; recomputation is not counted"
_OPERATION_COLUMNS = (
    *("name", "pass", "category", "count", "each_s", "time_s", "flops", "bytes"),
    *("domain", "ranks", "algorithm", "link", "module", "shape", "kernels", "source"),
)

T = TypeVar("T")


class _Deferred(Generic[T]):
    """A field that may be given as a function, which is called when the field is first read. A loop
    over many jobs then pays only for what it reads."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, result: object, owner: type) -> T:
        if result is None:
            raise AttributeError  # so the field has no default
        if callable(value := vars(result)[self.name]):
            value = vars(result)[self.name] = value()
        return cast(T, value)

    def __set__(self, result: object, value: T | Callable[[], T]) -> None:
        vars(result)[self.name] = value


@dataclass(frozen=True, kw_only=True, eq=False)
class Result(Displayed):
    """One prediction. Times and bytes are one GPU's, on the slowest or the fullest stage."""

    model: str
    system: str
    task: str
    cost_model: str
    framework: str
    precision: str
    num_devices: int
    layout: dict[str, Any]
    params: int
    active_params: int
    params_per_device: _Deferred[float] = _Deferred()
    global_batch: int

    step_time_s: float
    step_time_range_s: tuple[float, float] | None  # holds 80% of runs like it
    samples_per_s: float
    tokens_per_s: float | None = None
    mfu: float  # over all of `num_devices`, as a share of this peak:
    mfu_precision: str
    mfu_peak_flops: float  # one GPU's, dense
    flop_convention: str = FLOP_CONVENTION
    bottleneck: _Deferred[str] = _Deferred()

    serialized_s: _Deferred[dict[str, float]] = _Deferred()  # by category, as if none overlapped
    breakdown_s: _Deferred[dict[str, float]] = _Deferred()  # the parts that add up to the step
    modules_s: _Deferred[dict[str, float]] = _Deferred()  # by part of the model, over all stages
    domains: _Deferred[dict[str, Domain]] = _Deferred()
    exposed_comm_s: float
    bubble_s: float = 0.0
    input_stall_s: float = 0.0
    shard_imbalance: float = 0.0  # how far the largest tensor shard exceeds an even one
    padding_share: float | None = None  # of the positions that are computed, with unequal samples
    straggler_share: float | None = None  # of the slowest rank's FLOPs, which the mean rank lacks
    phase_s: dict[str, float] = field(default_factory=dict)  # of a job that has several
    frozen_model_s: float | None = None  # of the step: DPO's reference, or a teacher
    real_time_factor: float | None = None  # speech: seconds taken per second of audio
    qos: dict[str, Any] | None = None

    fits: bool
    verdict: str  # fits, marginal or does not fit
    peak_memory_bytes: float  # what must fit: the sum of `memory_bytes`
    memory_bytes: _Deferred[dict[str, float]] = _Deferred()
    allocated_bytes: float
    reserved_bytes: float
    capacity_bytes: float
    host_memory_bytes: float = 0.0  # what each GPU keeps in the second tier

    # A job that does not fit has no dollars, days or GPU-hours.
    dollars_per_step: float | None = None
    energy_per_step_j: float | None = None
    days: float | None = None
    gpu_hours: float | None = None
    dollars: float | None = None
    energy_kwh: float | None = None

    warnings: _Deferred[list[str]] = _Deferred()
    details: Evaluation[Any] = field(repr=False)  # the inputs, and what is found only on request

    idle_gpus: int = 0  # left out of its racks to keep groups whole, or of `num_devices`
    goodput: float | None = None  # the share of the run's time that makes lasting progress
    checkpoint_save_s: float | None = None
    checkpoint_every_s: float | None = None  # of training
    # Of a batch's distinct rows, in tables in host memory; in serving, of prompt tokens.
    cache_hit_rate: float | None = None
    capital_dollars: float | None = None  # from the system's `prices`
    power_w: float | None = None  # the same, at full load
    gpu_power_w: float | None = None  # one GPU's mean, over all of `num_devices`
    carbon_per_step_g: float | None = None  # of CO2, from the system's `carbon_g_per_kwh`
    carbon_kg: float | None = None  # of the whole run
    # The ends of 80% ranges.
    step_time_s_low: float | None = None
    step_time_s_high: float | None = None
    samples_per_s_low: float | None = None
    samples_per_s_high: float | None = None
    tokens_per_s_low: float | None = None
    tokens_per_s_high: float | None = None
    days_low: float | None = None
    days_high: float | None = None
    dollars_low: float | None = None
    dollars_high: float | None = None
    dollars_per_step_low: float | None = None
    dollars_per_step_high: float | None = None
    peak_memory_bytes_low: float | None = None
    peak_memory_bytes_high: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def to_dict(self) -> dict[str, Any]:
        """Everything but the tables, in plain types that `json.dumps` takes."""
        names = [each.name for each in fields(self) if each.name != "details"]
        return {name: _plain(getattr(self, name)) for name in names}

    @cached_property
    def operations(self) -> "pd.DataFrame":
        """Each operation of a step: its count, time, FLOPs and bytes; its algorithm and link."""
        import pandas as pd

        return pd.DataFrame(self.details.operations(), columns=_OPERATION_COLUMNS)

    @cached_property
    def table_plan(self) -> "pd.DataFrame":
        """Each shard of a recommender's tables: its ranks, memory tier, bytes and load."""
        import pandas as pd

        return pd.DataFrame(self.details.table_plan(), columns=Shard._fields)

    @cached_property
    def timeline(self) -> Timeline:
        return self.details.timeline()

    @cached_property
    def stages(self) -> list[StageReport]:
        return self.details.stages()

    @cached_property
    def comm_domains(self) -> list[ParallelCommDomain]:
        """tp, dp, pp, ep and cp, each with its rank groups."""
        return self.details.comm_domains()

    @cached_property
    def assumptions(self) -> list[Assumption]:
        """The unstated switches whose other value moves the time by over 5%."""
        return assumptions(self.details)

    def explain(self) -> str:
        """Each large part of the step, followed back to the datasheet and the constants."""
        from perfmodel.report.explain import explain

        return Lines(explain(self))


@dataclass(frozen=True)
class Phase:
    """One kind of engine step: prefill, decode, or a mix of the two."""

    step_time_s: float
    share: float  # of the replica's time
    decodes: float  # sequences in the step, on the busiest attention rank
    prompt_tokens: float  # the same
    bound: str  # compute, memory, communication or host: the largest of `parts_s`
    parts_s: dict[str, float]


@dataclass(frozen=True, kw_only=True, eq=False)
class ServingResult(Result):
    """A step is the engine's mean one, and a sample is a request. Rates are over all GPUs."""

    mode: str
    input_len: int
    output_len: int
    kv_cache: str

    ttft_ms: float  # under concurrency, good to a factor of two
    tpot_ms: float  # zero in prefill mode
    e2e_s: float  # a request's latency under concurrency and rate; otherwise the whole batch's
    output_tokens_per_s: float
    tokens_per_s_per_gpu: float  # generated ones; `tokens_per_s` counts prompts too
    tokens_per_s_per_user: float
    dollars_per_million_tokens: float | None = None  # generated ones
    energy_per_token_j: float | None = None  # the same
    carbon_per_token_g: float | None = None  # the same
    ranges: dict[str, tuple[float, float]]  # by figure: each holds 80% of runs like it
    phases: dict[str, Phase]

    replicas: int
    running_batch: float  # requests that run at once; the others queue
    max_batch: int  # the most that the KV cache holds, at these lengths
    kv_capacity_tokens: float
    kv_bytes_per_request: float  # at its full length, each KV head counted once

    # Over requests; for the time between tokens (ITL), over tokens.
    ttft_p50_ms: float | None = None
    ttft_p99_ms: float | None = None
    tpot_p50_ms: float | None = None
    tpot_p99_ms: float | None = None
    itl_p50_ms: float | None = None
    itl_p99_ms: float | None = None
    # Of a replay.
    request_rate: float | None = None  # that is offered, a second
    max_request_rate: float | None = None  # past this, the queue grows without end
    preemptions: float | None = None  # among the requests that were replayed
    within_targets: float | None = None  # their share that meets ttft_target_ms and tpot_target_ms
    kv_transfer_ms: float | None = None  # between separate pools, for a mean prompt
    gpu_hit_rate: float | None = None  # the parts of `cache_hit_rate`, where a cache is replayed
    host_hit_rate: float | None = None
    # The ends of `ranges`.
    ttft_ms_low: float | None = None
    ttft_ms_high: float | None = None
    tpot_ms_low: float | None = None
    tpot_ms_high: float | None = None
    e2e_s_low: float | None = None
    e2e_s_high: float | None = None
    output_tokens_per_s_low: float | None = None
    output_tokens_per_s_high: float | None = None
    dollars_per_million_tokens_low: float | None = None
    dollars_per_million_tokens_high: float | None = None

    @cached_property
    def requests(self) -> "pd.DataFrame":
        """Each request of a replay: its arrival, lengths, latencies and preemptions."""
        import pandas as pd

        return pd.DataFrame(cast(Any, self.details).requests())


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value
