"""The keys of a task that serves a language model."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from perfmodel.config import (
    Amount,
    Batched,
    Count,
    Degree,
    Depth,
    Fraction,
    Number,
    Positive,
    Share,
    Whole,
    Word,
)
from perfmodel.systems.accelerators import Accelerator
from perfmodel.tasks.config import Engine, Priorities, TaskKeys, Year
from perfmodel.tasks.training.config import Task
from perfmodel.tasks.training.spellings import Names

MAX_REQUESTS = 2_000_000  # in one replay: about two minutes, and 0.5 GB
MAX_TURNS = 2_000
POOL_KEYS = ("tp", "dp", "ep", "pp", "enable_microbatch", "enable_eplb")
PREFILL_KEYS = tuple(f"prefill_{key}" for key in ("gpus", "gpu", "price_per_gpu_hour", *POOL_KEYS))
TARGET_KEYS = ("ttft_target_ms", "tpot_target_ms")
CONVERSATION_KEYS = ("turns", "turn_input_len", "think_time_s", "think_time_spread", "num_prefixes")
# Those that only a replay reads.
TRAFFIC_KEYS = (
    *("request_rate", "arrivals", "num_requests", "seed", "requests", "trace_time_unit"),
    *("trace_block_size", "router", *CONVERSATION_KEYS, *TARGET_KEYS),
)


def _arrivals(value: Any) -> Any:
    if (word := str(value).strip().lower()) in ("poisson", "constant"):
        return word
    try:
        if 0.01 <= float(word) <= 1e6:
            return float(word)
    except ValueError:
        pass
    raise ValueError("must be poisson, constant, or a burstiness from 0.01, such as 0.5")


def _matrices(names: tuple[str, ...]) -> tuple[str, ...]:
    """Spell them as a fine-tuning task does."""
    return Task(type="finetune", lora_rank=1, lora_targets=names).lora_targets


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Mode = Annotated[Literal["static", "concurrency", "offline", "prefill", "decode", "rate"], Word]
Router = Annotated[Literal["round_robin", "least_loaded", "sticky", "cache_aware"], Word]
NumberFormat = Annotated[Literal["bf16", "fp16", "fp8", "int8", "fp4", "int4"], Word]


class ServingTask(TaskKeys):
    """A language model that answers requests. Keys left out take the engine's defaults."""

    untried = (*TaskKeys.untried, "prefix_caching")

    name: str = ""
    note: str = ""
    type: Annotated[Literal["inference"], Word] = "inference"
    engine: Engine = "vllm"
    """vllm, sglang, trtllm or lmdeploy; `other` forbids no layout. {"base": name, ...} changes
    one's conventions."""
    year: Year | None = None
    """The engine's year. Default: the newest."""

    mode: Mode = "concurrency"
    """static: one batch starts and ends together. concurrency: `batch` requests are always in
    flight. offline: all are queued at once. prefill, decode: one phase alone. rate: requests arrive
    whatever the server does; the default with request_rate or requests."""
    input_len: Batched[Count] = 1024
    """Tokens in a prompt, on average; of a conversation, in its first."""
    output_len: Batched[Count] = 256
    """Tokens generated for a request, on average."""
    images_per_sample: Whole | None = None
    """Vision-language models: images in a prompt, whose tokens input_len includes. Default: 0."""
    image_size: Batched[Count] | None = None
    """Their pixels per side."""
    batch: Batched[Count] | None = None
    """Requests or conversations, over all GPUs. Default: one for each replica; offline, an
    endless queue."""

    weights: NumberFormat = "bf16"
    """The headline format. Default: the checkpoint's, by its quantization_config, else bf16. A
    format that the GPU cannot multiply in, and int4, is weight-only."""
    attention_weights: NumberFormat | None = None
    """Default: `weights`, but 16 bits in a 4-bit model with experts."""
    mlp_weights: NumberFormat | None = None
    """Dense MLPs and shared experts. Default: `weights`, but 16 bits beside int4 experts."""
    expert_weights: NumberFormat | None = None
    """Routed experts. Default: `weights`."""
    kv_cache: NumberFormat | None = None
    """Default: fp8 with fp8 weights, else 16 bits."""

    tp: Batched[Degree] = 1
    """Tensor parallelism: the GPUs of one stage, unless ep is above 1."""
    dp: Batched[Degree] = 1
    """Attention ranks within one replica. GPUs to spare run further replicas."""
    ep: Batched[Degree] = 1
    """Expert parallelism: above 1, the GPUs of one stage."""
    pp: Batched[Degree] = 1
    """Pipeline stages."""
    dp_rank: Batched[Whole] = 0
    """DistConfig's own rank, below dp. Every rank gives the same prediction."""
    attn_tp: Batched[Degree] | None = None
    """With dp above 1. Default: the GPUs of a stage over dp."""
    mlp_tp: Batched[Degree] | None = None
    """With dp above 1. Default: tp."""
    moe_tp: Batched[Degree] | None = None
    """With dp above 1. Default: 1 if ep is above 1, else mlp_tp."""
    enable_microbatch: bool = False
    """Two-batch overlap: one half computes while the other's tokens travel to their experts."""
    enable_eplb: bool = False
    """Redundant copies of the busiest experts."""
    redundant_experts: Batched[Whole] = 32
    """Copies that enable_eplb adds to each layer."""
    routing: Annotated[Literal["balanced", "real"], Word] = "real"
    """Real routing favours some experts; benchmarks may force balance."""
    expert_load: Batched[Annotated[float, Field(ge=1, le=1024), Number]] | None = None
    """Tokens on the busiest expert rank over the mean. Default: fitted, from routing and ep."""
    qos: Priorities | None = None
    """Traffic priorities: auto, best, or a list such as {tp:low,pp:high}."""

    compiled: bool = True
    """CUDA graphs. Without them the host launches every kernel of every step."""
    lora_rank: Batched[Count] | None = None
    """Every request runs through unmerged LoRA adapters of this rank."""
    lora_targets: Annotated[Names, AfterValidator(_matrices)] = ()
    """Matrices that have adapters, such as q and v. Default: all but routers and the head."""
    chunked_prefill: bool | None = None
    """Whether a prompt longer than max_num_tokens is cut into several steps."""
    max_num_tokens: Batched[Count] | None = None
    """Prompt tokens in one step, on one attention rank."""
    max_num_seqs: Batched[Count] | None = None
    """Requests that run at once on one attention rank. Default: the engine's under rate and
    offline; otherwise no limit."""
    memory_fraction: Batched[Fraction] | None = None
    """The share of a GPU's memory that the engine may use."""
    kv_fraction: Batched[Fraction] | None = None
    """The KV cache's share of what weights, activations and the runtime leave of that."""
    prefix_hit_rate: Batched[Share] = 0.0
    """The share of each prompt that is a shared prefix, held once for all; of a conversation, the
    share of its first prompt."""
    history_hit_rate: Batched[Share] = 0.0
    """A further share that is cached, but that each request holds for itself: a measured stand-in
    for `turns`."""
    prefix_caching: bool = True
    """Without it nothing hits, and nothing is shared."""
    kv_offload_gib: Annotated[float, Field(ge=0, le=2**24), Number] = 0.0
    """Host memory in which a replica keeps a copy of its prefix cache, over all its GPUs."""
    kv_offload_ratio: Annotated[float, Field(ge=0, le=1024), Number] = 0.0
    """The same, as a multiple of the GPUs' own cache: HiCache's way."""
    speculative_tokens: Batched[Annotated[int, Field(ge=0, le=64), Number]] = 0
    """Tokens drafted, then checked, in each decode step."""
    acceptance_rate: Batched[Share] | None = None
    """The chance that a drafted token is kept, if those before it were."""
    draft_layers: Batched[Depth] = 1
    """The draft model's size, in layers of the served one: 1 for EAGLE and MTP heads."""

    request_rate: Positive | None = None
    """Requests a second, over all GPUs. With `requests`, the trace is sped up or slowed to it."""
    arrivals: Annotated[str | float, BeforeValidator(_arrivals)] = "poisson"
    """poisson, constant, or vLLM's burstiness: the shape of gamma gaps, bursty below 1."""
    num_requests: Annotated[int, Field(ge=1, le=MAX_REQUESTS), Number] | None = None
    """A run of this many, from an empty server to an empty one. Default: a steady state."""
    seed: Whole = 0
    """Of the arrivals and the lengths."""
    length_spread: Annotated[float, Field(ge=0, le=3), Number] = 0.0
    """Standard deviation over mean, of both lengths. 0.58 is uniform from 0; 1 is ShareGPT."""
    requests: Annotated[str, BeforeValidator(_path_text)] | None = None
    """A recorded trace, as CSV or JSON Lines: each request's time, input and output tokens."""
    trace_time_unit: Annotated[Literal["s", "ms", "us", "ns", "days"], Word] | None = None
    """Of the trace's times; a spreadsheet counts days. Default: what the file settles."""
    trace_block_size: Count | None = None
    """The tokens that each of the trace's hash_ids stands for. Default: what its lengths show."""
    turns: Annotated[int, Field(ge=1, le=MAX_TURNS), Number] = 1
    """Requests in a conversation. Each sends all that has been said, after the last is answered."""
    turn_input_len: Count | None = None
    """Tokens that each later turn adds. Default: those of the first prompt that are not shared."""
    think_time_s: Annotated[float, Field(ge=0, le=86_400), Number] = 0.0
    """The mean pause between an answer and its client's next request."""
    think_time_spread: Annotated[float, Field(ge=0, le=5), Number] = 1.0
    """Standard deviation over mean, of the pauses, which are lognormal. At 0, equal turns that
    meet in a step stay together ever after, which no real ones do."""
    num_prefixes: Annotated[int, Field(ge=1, le=1_000_000), Number] = 1
    """Different shared prefixes, of which each conversation starts with one."""
    router: Router = "round_robin"
    """How requests are sent to replicas and attention ranks."""
    max_model_len: Batched[Count] | None = None
    """The longest request that the engine accepts; it starts only if its cache holds one.
    Default: the load's longest."""
    untuned: tuple[Literal["max_model_len", "max_num_seqs", "memory_fraction"], ...] = ()
    """Keys that, if left out, stay at the engine's default whatever the load needs, as in an
    imported command."""
    ttft_target_ms: Positive | None = None
    """For `within_targets`, the share of requests that meet it. It changes no other figure."""
    tpot_target_ms: Positive | None = None
    """The same."""
    prefill_gpus: Degree | None = None
    """Of num_devices, those that only prefill. The plain degrees are then the decode pool's."""
    prefill_gpu: Accelerator | None = None
    """Their GPU, as a catalogue name or a datasheet. Default: the system's."""
    prefill_price_per_gpu_hour: Amount | None = None
    """Dollars. Default: the system's, if they have its GPU."""
    prefill_tp: Degree | None = None
    """Default: tp, unless prefill_dp or prefill_ep is given; then 1."""
    prefill_dp: Degree | None = None
    prefill_ep: Degree | None = None
    prefill_pp: Degree | None = None
    prefill_enable_microbatch: bool | None = None
    """Default: enable_microbatch, if the prefill pool has ep above 1."""
    prefill_enable_eplb: bool | None = None
    """The same, for enable_eplb."""

    @property
    def replayed(self) -> bool:
        """Whether it needs its requests played one by one."""
        if self.length_spread and self.mode != "decode":
            return True
        if self.converses or self.router != "round_robin":
            return True
        asked = self.num_requests, self.requests, self.prefill_gpus
        return self.mode == "rate" or any(key is not None for key in asked)

    @property
    def converses(self) -> bool:
        """Whether its requests are drawn as conversations."""
        return self.turns > 1 or self.think_time_s > 0 or self.num_prefixes > 1

    @property
    def decodes_apart(self) -> bool:
        """Whether it is a whole job with separate pools, whose plain keys are the decode pool's."""
        return self.prefill_gpus is not None and self.mode != "prefill"

    @property
    def has_targets(self) -> bool:
        """Whether its requests are scored, which takes a replay beside the closed form."""
        return self.ttft_target_ms is not None or self.tpot_target_ms is not None

    @model_validator(mode="before")
    @classmethod
    def _rate_is_implied(cls, data: Any) -> Any:
        arrive = isinstance(data, dict) and (data.get("request_rate") or data.get("requests"))
        return {"mode": "rate", **data} if arrive else data

    @model_validator(mode="after")
    def _load_agrees(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        if self.mode != "rate":
            for key in changed.keys() & {"request_rate", "arrivals"}:
                raise ValueError(f"{key} needs mode rate, not {self.mode}")
        elif self.request_rate is None and self.requests is None:
            raise ValueError("mode rate needs request_rate, or a trace in requests")
        elif self.batch is not None:
            raise ValueError("under mode rate the batch follows; to cap it, give max_num_seqs")
        if self.requests is not None:
            for key in sorted(changed.keys() & {"input_len", "output_len", "length_spread"}):
                raise ValueError(f"{key} and requests both give lengths; keep one")
            if "arrivals" in changed:
                raise ValueError("arrivals and requests both give the times; keep one")
        elif self.trace_time_unit is not None:
            raise ValueError("trace_time_unit needs a trace in requests")
        if self.prefill_gpus is None:
            for key in changed.keys() & PREFILL_KEYS:
                raise ValueError(f"{key} needs prefill_gpus too")
        elif self.mode in ("prefill", "decode"):
            raise ValueError(f"mode {self.mode} is one pool alone; leave prefill_gpus out")
        return self

    @model_validator(mode="after")
    def _conversations_agree(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        for key in (key for key in CONVERSATION_KEYS if key in changed):
            if self.requests is not None:
                raise ValueError(f"{key} and requests both describe the load; keep one")
            if self.converses and self.mode not in ("concurrency", "rate"):
                raise ValueError(f"{key} needs mode concurrency or rate, not {self.mode}")
        if self.router != "round_robin" and self.mode in ("static", "decode", "offline"):
            raise ValueError(f"router has no choice to make under mode {self.mode}; leave it out")
        if self.kv_offload_gib and self.kv_offload_ratio:
            raise ValueError("kv_offload_gib and kv_offload_ratio both size the tier; keep one")
        if self.trace_block_size and self.requests is None:
            raise ValueError("trace_block_size needs a trace in requests")
        if self.num_prefixes > 1 and not self.prefix_hit_rate:
            raise ValueError("num_prefixes needs prefix_hit_rate, their share of the first prompt")
        if self.converses and self.history_hit_rate:
            raise ValueError("conversations find their own hits; leave history_hit_rate out")
        return self

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.speculative_tokens and self.acceptance_rate is None:
            raise ValueError("speculative_tokens needs acceptance_rate too, such as 0.7")
        if self.lora_targets and self.lora_rank is None:
            raise ValueError("lora_targets needs lora_rank too")
        return self


# Any of these tells a serving task from a plain forward pass.
SERVING_KEYS = frozenset(ServingTask.model_fields) - frozenset(Task.model_fields)
# What a task that runs in steps calls the same things.
ALIASES = {"precision": "weights", "global_batch": "batch", "framework": "engine"}
