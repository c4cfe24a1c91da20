"""The keys of a task that serves a language model."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from perfmodel.config import Batched, Count, Degree, Depth, Fraction, Number, Share, Whole, Word
from perfmodel.tasks.config import Engine, Priorities, TaskKeys, Year
from perfmodel.tasks.training.config import Task

Mode = Annotated[Literal["static", "concurrency", "offline", "prefill", "decode"], Word]
NumberFormat = Annotated[Literal["bf16", "fp16", "fp8", "int8", "fp4", "int4"], Word]


class ServingTask(TaskKeys):
    """A language model that answers requests. Keys left out take the engine's defaults."""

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
    flight. offline: all are queued at once. prefill, decode: one phase alone."""
    input_len: Batched[Count] = 1024
    """Tokens in a prompt."""
    output_len: Batched[Count] = 256
    """Tokens generated for a request."""
    images_per_sample: Whole | None = None
    """Vision-language models: images in a prompt, whose tokens input_len includes. Default: 0."""
    image_size: Batched[Count] | None = None
    """Their pixels per side."""
    batch: Batched[Count] | None = None
    """Requests, over all GPUs. Default: one for each replica; offline, an endless queue."""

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

    chunked_prefill: bool | None = None
    """Whether a prompt longer than max_num_tokens is cut into several steps."""
    max_num_tokens: Batched[Count] | None = None
    """Prompt tokens in one step, on one attention rank."""
    max_num_seqs: Batched[Count] | None = None
    """Requests that run at once on one attention rank. Default: no limit, but 2048 offline."""
    memory_fraction: Batched[Fraction] | None = None
    """The share of a GPU's memory that the engine may use."""
    kv_fraction: Batched[Fraction] | None = None
    """The KV cache's share of what weights, activations and the runtime leave of that."""
    prefix_hit_rate: Batched[Share] = 0.0
    """The share of each prompt that is cached already."""
    speculative_tokens: Batched[Annotated[int, Field(ge=0, le=64), Number]] = 0
    """Tokens drafted, then checked, in each decode step."""
    acceptance_rate: Batched[Share] | None = None
    """The chance that a drafted token is kept, if those before it were."""
    draft_layers: Batched[Depth] = 1
    """The draft model's size, in layers of the served one: 1 for EAGLE and MTP heads."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.speculative_tokens and self.acceptance_rate is None:
            raise ValueError("speculative_tokens needs acceptance_rate too, such as 0.7")
        return self


# Any of these tells a serving task from a plain forward pass.
SERVING_KEYS = frozenset(ServingTask.model_fields) - frozenset(Task.model_fields)
# What a task that runs in steps calls the same things.
ALIASES = {"precision": "weights", "global_batch": "batch", "framework": "engine"}
