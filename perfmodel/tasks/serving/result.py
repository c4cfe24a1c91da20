"""What a serving simulation returns."""

from dataclasses import dataclass

from perfmodel.tasks.result import Result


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
    e2e_s: float  # a request's latency under concurrency; otherwise the whole batch's
    output_tokens_per_s: float
    tokens_per_s_per_gpu: float  # generated ones; `tokens_per_s` counts prompts too
    tokens_per_s_per_user: float
    dollars_per_million_tokens: float | None = None  # generated ones
    ranges: dict[str, tuple[float, float]]  # by figure: each holds 80% of runs like it
    phases: dict[str, Phase]

    replicas: int
    running_batch: float  # requests that run at once; the others queue
    max_batch: int  # the most that the KV cache holds, at these lengths
    kv_capacity_tokens: float
    kv_bytes_per_request: float  # at its full length, each KV head counted once
