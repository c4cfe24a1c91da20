"""The keys of a task that runs in steps: pre-training, fine-tuning or a forward pass."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from perfmodel.config import (
    MAX_LAYERS,
    Amount,
    Batched,
    Count,
    Degree,
    Fraction,
    Items,
    Number,
    Positive,
    Whole,
    Word,
    parse,
)
from perfmodel.engine.pipeline_schedules import SCHEDULES
from perfmodel.errors import ConfigError, UnknownKeyError, suggest
from perfmodel.frameworks.conventions import conventions
from perfmodel.models.loading import load_model
from perfmodel.models.structure import Model
from perfmodel.parallel.ranks import parse_order
from perfmodel.tasks.config import Framework, Name, Priorities, TaskKeys, Year
from perfmodel.tasks.training import spellings
from perfmodel.tasks.training.spellings import FREEZE_SWITCHES, Few, Names

Strategies = Annotated[tuple[Annotated[Literal["ddp", "fsdp", "tp"], Word], ...], Few, Items]
LevelDegrees = Annotated[tuple[Degree, ...], Few, Items]
Split = Annotated[tuple[Whole, ...], Field(max_length=2 * MAX_LAYERS, fail_fast=True), Items]
TableOptimizer = Literal["adam", "adagrad", "rowwise_adagrad", "sgd"]
Precision = Literal["fp64", "fp32", "tf32", "bf16", "fp16", "fp8", "int8", "fp4"]
Fp8Recipe = Literal["delayed", "tensorwise", "rowwise", "blockwise", "mxfp8"]
SyncDtype = Literal["fp32", "bf16", "fp16", "fp8", "int8", "fp4", "int4"]
RecomputePolicy = Literal["none", "attention", "modules", "moe", "per_op", "half", "full"]
ExchangeDtype = Literal["fp32", "bf16", "fp16", "fp8", "int8", "mx4"]
Sharding = Literal["auto", "table_wise", "column_wise", "row_wise", "table_row_wise", "replicated"]

LAYER_GROUPS = ("emb", "mlp", "transformer")
# Keys of a layout written in degrees, and the value at which each does nothing.
DEGREE_KEYS = {
    **dict.fromkeys(("tp", "pp", "vpp", "cp", "ep"), 1),
    **dict.fromkeys(("etp", "dp", "shard_degree", "pp_layers"), None),
}
# The task key behind each field of a Sample.
SAMPLE_KEYS = {
    **{key: key for key in ("seq_len", "image_size", "source", "target")},
    **{key: key for key in ("input_seconds", "output_seconds", "images_per_sample")},
    **{key: key for key in ("frames", "denoising_steps", "guidance_passes")},
    "input_len": "input_tokens",
    "output_len": "output_tokens",
}
LENGTH_KEYS = (
    *("mean_seq_len", "length_spread", "lengths", "padding", "sample_packing", "max_num_tokens"),
    "balance_lengths",
)
_TUNING_KEYS = ("freeze", "min_frozen_layer", "lora_", "quantize", "objective")
_TRAINING_KEYS = (
    *("grad_dtype", "master_weights", "optimizer", "emb_optimizer", "train_tokens", "fp8_recipe"),
    *("recompute", "recompute_layers", "fused_loss", "offload_optimizer", "offload_activations"),
    *("restart_s", "checkpoint_interval_s", "table_sync_steps", "optimizer_dtype"),
)


def _as_source(model: Any) -> Any:
    if isinstance(model, Model):
        if not (config := load_model(model).config):
            raise ValueError("must be a model as it was loaded, and not one made or edited by hand")
        return dict(config)
    return os.fspath(model) if isinstance(model, os.PathLike) else model


OtherModel = Annotated[str | dict[str, Any], BeforeValidator(_as_source)]


class Task(TaskKeys):
    """A job that runs in steps. Keys left out take the framework's defaults."""

    untried = (*TaskKeys.untried, "sample_packing")  # it has a warning of its own

    name: str = ""
    note: str = ""
    type: Annotated[Literal["pretrain", "finetune", "inference"], Word] = "pretrain"
    framework: Framework | None = None
    """The software. Default: megatron for LLMs (torchtitan at ZeRO 2 and 3), else
    pytorch; `other` forbids no layout. {"base": name, ...} changes one's conventions."""
    year: Year | None = None
    """The software's year. Default: the newest."""
    precision: Annotated[Precision, Word] = "bf16"
    """Of the matmuls."""
    compiled: bool = False
    """CUDA graphs, torch.compile, XLA or a compiled engine."""
    attention: Annotated[Literal["unfused", "flash1", "flash2", "flash3"], Word] = "flash3"
    """flash3 stands for the GPU's best fused kernel, such as cuDNN's."""

    global_batch: Batched[Count] | None = None
    """Samples per step."""
    micro_batch: Batched[Count] | None = None
    """Samples per pass on one replica. Default: 1 for LLMs, else its whole share."""
    seq_len: Batched[Count] | None = None
    """Tokens per sample. Default: the model's. An encoder-decoder's on each side; a diffusion
    model's in place of image_size and frames, with the prompt's where attention is joint."""
    image_size: Batched[Count] | None = None
    """Pixels per side."""
    images_per_sample: Whole | None = None
    """Vision-language models: images in each sample, whose tokens seq_len includes. Default: 0."""
    frames: Batched[Count] | None = None
    """Video diffusion: frames in each sample."""
    denoising_steps: Batched[Count] | None = None
    """Diffusion inference: steps for each sample. Default: 1, as in training."""
    guidance_passes: Batched[Count] | None = None
    """Diffusion inference: passes in each step; 2 for classifier-free guidance. Default: 1."""
    source: Annotated[Literal["speech", "text"], Word] | None = None
    """Speech models: what goes in."""
    target: Annotated[Literal["speech", "text"], Word] | None = None
    """Speech models: what comes out."""
    input_seconds: Batched[Positive] | None = None
    input_tokens: Batched[Count] | None = None
    """Of the text that goes in: a source, a caption or a diffusion model's prompt."""
    output_seconds: Batched[Positive] | None = None
    output_tokens: Batched[Count] | None = None
    """Of the text that a decoder makes. An encoder-decoder's default: seq_len."""
    num_beams: Batched[Count] = 1
    """Speech and encoder-decoder inference: hypotheses decoded per sample."""

    tp: Batched[Degree] = 1
    pp: Batched[Degree] = 1
    vpp: Batched[Degree] = 1
    """Chunks per pipeline stage; above 1 the schedule is interleaved."""
    cp: Batched[Degree] = 1
    cp_kind: Annotated[Literal["ring", "all_to_all", "all_gather"], Word] = "ring"
    ep: Batched[Degree] = 1
    etp: Batched[Degree] | None = None
    """Tensor parallelism of experts. Default: tp."""
    dp: Batched[Degree] | None = None
    """Inferred from the other degrees; if given, it must agree."""
    world_size: Batched[Degree] | None = None
    """GPUs that get a rank. The system's others stay idle, and are still paid for. Default: all."""
    order: Name = "tp-cp-ep-dp-pp"
    """The axes of the rank grid, fastest first. With several sites dp is last by default, so that
    they hold whole replicas."""
    zero: Annotated[int, Field(ge=0, le=3), Number] = 0
    """1 shards the optimizer's state, 2 gradients too, 3 weights too."""
    shard_degree: Batched[Degree] | None = None
    """HSDP: the ranks that ZeRO shards over. Default: all dp x cp replicas."""
    sequence_parallel: bool = False
    """Default: the framework's, and on for a model with experts."""
    pp_layers: Split | None = None
    """Layers per stage, or per chunk in the order the model runs."""
    pp_schedule: Name = "1f1b"
    """The order of a stage's passes: 1f1b, gpipe, zb1p, zb2p, zbv, dualpipe, dualpipev, or a
    schedule that has been registered."""
    pp_balance: Annotated[Literal["layers", "flops"], Word] = "layers"
    """What an automatic split evens out; flops counts the head."""
    recompute: Annotated[RecomputePolicy, Word] = "none"
    tp_overlap: bool = False
    dp_overlap: bool = True
    ep_overlap: bool = False
    dispatcher: Annotated[Literal["nccl", "deepep"], Word] = "nccl"
    """What carries tokens to their experts; deepep also stands for HybridEP."""
    routing: Annotated[Literal["balanced", "real"], Word] = "real"
    """Real routing makes all ranks wait for the busiest; benchmarks may force balance."""
    sharding: Annotated[Sharding, Word] = "auto"
    """DLRM: how the tables are spread. table_row_wise assigns them to nodes, and shards them by
    row inside each."""
    qos: Priorities | None = None
    """Traffic priorities: auto, best, or a list such as {tp:low,pp:high}."""

    emb_parallel: Annotated[tuple[Annotated[Literal["ddp", "mp"], Word], ...], Few, Items] = ()
    """A strategy per level, innermost first: another way to write a layout."""
    emb_parallel_degree: LevelDegrees = ()
    local_emb_bs: Batched[Count] | None = None
    mlp_parallel: Strategies = ()
    mlp_parallel_degree: LevelDegrees = ()
    local_mlp_bs: Batched[Count] | None = None
    transformer_parallel: Strategies = ()
    transformer_parallel_degree: LevelDegrees = ()
    local_transformer_bs: Batched[Count] | None = None

    optimizer: Annotated[Literal[TableOptimizer, "adam8bit", "muon"], Word] = "adam"
    optimizer_dtype: Annotated[Literal["fp32", "bf16", "fp16"], Word] | None = None
    """Of the optimizer's moments. Default: that of the weights that it updates."""
    emb_optimizer: Annotated[TableOptimizer, Word] | None = None
    """DLRM tables. Default: `optimizer` if that is given, else rowwise_adagrad."""
    grad_dtype: Annotated[Literal["fp32", "bf16", "fp16"], Word] = "fp32"
    """In which gradients are accumulated and reduced."""
    master_weights: bool = True
    """False keeps weights and optimizer state in 16 bits alone."""

    freeze: Names = ()
    """Fine-tuning: modules that are not trained, such as vision, speech_encoder or head."""
    freeze_layers: Whole = 0
    """Freeze this many transformer layers from the input up, and the embedding under them."""
    min_frozen_layer: Whole | None = None
    """Freeze the transformer layers from this index up."""
    lora_rank: Batched[Count] | None = None
    """Train adapters of this rank, and nothing else."""
    lora_targets: Names = ()
    """Matrices that get adapters, such as q and v. Default: all but routers and the head."""
    quantize: Annotated[Literal["nf4", "int8", "fp8"], Word] | None = None
    """QLoRA: how the frozen matrices are stored."""

    objective: Annotated[Literal["sft", "dpo", "distillation"], Word] = "sft"
    """Fine-tuning's loss. Under dpo a sample is a pair of sequences, of up to seq_len tokens each,
    so global_batch and micro_batch count pairs."""
    reference: bool | OtherModel = True
    """DPO: whether a frozen copy scores the pairs in each step; or another model that does. Under
    LoRA the copy is the model itself, with its adapters off."""
    teacher: OtherModel | None = None
    """Distillation: the frozen model whose logits are learnt, as a name, a path or a config."""
    shard_teacher: bool | None = None
    """Whether the teacher's weights are sharded as by ZeRO 3. Default: if the model's are."""

    loader_workers: Batched[Count] | None = None
    """Input workers per GPU."""
    loader_samples_per_s: Batched[Positive] | None = None
    """What one worker supplies."""
    train_tokens: Batched[Positive] | None = None
    """The run's budget, for its days, dollars and energy; samples where a model has no tokens."""
    restart_s: Batched[Amount] | None = None
    """From a failure until training runs again."""
    checkpoint_interval_s: Batched[Positive] | None = None
    """Training time between checkpoints. Default: that with the best goodput."""

    sync_every_steps: Batched[Count] | None = None
    """DiLoCo: each of `network.sites` trains alone, and they exchange their progress once in so
    many steps. Default: they add up their gradients in every step."""
    sync_dtype: Annotated[SyncDtype, Word] | None = None
    """Of that exchange. Default: `grad_dtype`."""
    sync_overlap_steps: Batched[Whole] = 0
    """Steps that may run while it is in flight, as in Streaming DiLoCo."""

    recompute_layers: Batched[Whole] | None = None
    """The layers of each stage, or of each chunk, that `recompute` applies to. Default: all."""
    fused_loss: bool = False
    """The head and the loss run in chunks, so the logits never exist whole."""
    fp8_recipe: Annotated[Fp8Recipe, Word] = "delayed"
    """How fp8 tensors get their scales."""
    offload_optimizer: bool = False
    """The optimizer's state is in host memory, and the CPU updates it."""
    offload_params: bool = False
    """The weights are in host memory, and fetched for each pass."""
    offload_activations: bool = False
    """What forward saves for backward waits in host memory."""

    exchange_dtype: Annotated[ExchangeDtype, Word] | None = None
    """Recommenders: of the vectors and gradients that ranks exchange. Default: the framework's."""
    table_tier: Annotated[Literal["auto", "hbm", "cached", "host"], Word] = "auto"
    """Where tables are. cached: in host memory, behind a cache in HBM. auto caches what HBM
    cannot hold."""
    cache_ratio: Batched[Fraction] | None = None
    """The share of the tables that is cached; it implies table_tier cached. Default: what HBM has
    room for."""
    sharding_group_size: Batched[Degree] | None = None
    """2D sharding: the GPUs that share one copy of the tables. Default: all."""
    table_sync_steps: Batched[Count] = 1
    """Those copies are averaged once in so many steps."""

    mean_seq_len: Batched[Annotated[float, Field(ge=1), Number]] | None = None
    """The mean of samples of unequal length. seq_len is then their cap."""
    length_spread: Batched[Annotated[float, Field(ge=0, le=100), Number]] | None = None
    """Their standard deviation over their mean. Default: 0, and for a recommender a power law's."""
    lengths: str | None = None
    """A file with each sample's length, in place of mean_seq_len and length_spread."""
    padding: Annotated[Literal["longest", "max_length", "none"], Word] | None = None
    """What a sample is padded to: the longest of its micro-batch, seq_len, or nothing. Default:
    longest, but none under max_num_tokens and for a recommender."""
    sample_packing: bool = False
    """Samples are joined into packs of seq_len tokens, and each attends only to itself.
    global_batch and micro_batch then count packs."""
    max_num_tokens: Batched[Count] | None = None
    """A micro-batch's budget of tokens, in place of micro_batch."""
    balance_lengths: bool = False
    """Samples are grouped by length and dealt out, so that the ranks have equal work."""

    @classmethod
    def fixed_keys(cls, data: Mapping[str, Any]) -> Collection[str]:
        fixed = ["pp", "vpp"] if data.get("pp_layers") is not None else []
        with suppress(ConfigError):  # the loader will name the fault
            framework = parse(cls, {"framework": data.get("framework")}, "task").framework
            if framework and conventions(framework, None, "framework").kernels.longest_fused:
                fixed += SAMPLE_KEYS.values()  # the length picks the attention kernel
        return fixed

    @field_validator("reference", mode="before")
    @classmethod
    def _switch_or_model(cls, given: Any) -> Any:
        word = given.strip().lower() if isinstance(given, str) else None
        return word == "true" if word in ("true", "false") else given

    @field_validator("framework")
    @classmethod
    def _defaults_are_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given.get("runs", {}).keys() - cls.model_fields.keys():
            raise UnknownKeyError(f"runs: unknown key '{key}'; {suggest(key, cls.model_fields)}")
        defaults = parse(cls, given.get("defaults", {}), "defaults").given()
        return given | {"defaults": defaults} if defaults else given

    _checkpointing = model_validator(mode="before")(spellings.with_recompute)
    _freeze_switches = model_validator(mode="before")(spellings.with_freeze)
    _peft_names = field_validator("lora_targets")(spellings.matrix_names)
    _module_names = field_validator("freeze")(spellings.module_names)

    @field_validator("pp_schedule")
    @classmethod
    def _known_schedule(cls, name: str) -> str:
        _ = SCHEDULES[name]
        return name

    @field_validator("order")
    @classmethod
    def _known_axes(cls, order: str) -> str:
        parse_order(order)
        return order

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        for key in changed:
            if self.type != "finetune" and key.startswith(_TUNING_KEYS):
                raise ValueError(f"{key} needs type finetune, not {self.type}")
            if self.type == "inference" and key in _TRAINING_KEYS:
                raise ValueError(f"{key} is for training; remove it from an inference task")
            if self.has_strategies and key in (*DEGREE_KEYS, "order"):
                raise ValueError(f"{key} and the *_parallel lists both give a layout; keep one")
        if self.cache_ratio is not None and self.table_tier in ("hbm", "host"):
            raise ValueError(f"table_tier {self.table_tier} has no cache; remove cache_ratio")
        if self.sharding_group_size is not None and self.emb_parallel:
            raise ValueError("sharding_group_size and emb_parallel both place the tables; keep one")
        if self.optimizer_dtype and self.optimizer == "adam8bit":
            raise ValueError("adam8bit keeps its moments in 8 bits; remove optimizer_dtype")
        if self.recompute_layers is not None and self.recompute == "half":
            raise ValueError("recompute_layers and recompute half both say how many; use full")
        for key, needed in (
            ("loader_workers", "loader_samples_per_s"),
            ("loader_samples_per_s", "loader_workers"),
            ("table_sync_steps", "sharding_group_size"),
            ("length_spread", "mean_seq_len"),
            ("lora_targets", "lora_rank"),
            ("quantize", "lora_rank"),
            ("shard_teacher", "teacher"),
            *((f"local_{group}_bs", f"{group}_parallel") for group in LAYER_GROUPS),
        ):
            if key in changed and needed not in changed:
                raise ValueError(f"{key} needs {needed} too")
        for group in LAYER_GROUPS:
            strategies, degrees, _ = self.strategy(group)
            if len(strategies) != len(degrees):
                raise ValueError(
                    f"{group}_parallel {list(strategies)} and {group}_parallel_degree "
                    f"{list(degrees)} must be equally long: one degree for each strategy"
                )
        return self

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.lengths is not None and {self.mean_seq_len, self.length_spread} != {None}:
            raise ValueError("lengths gives mean_seq_len and length_spread; keep it, or them")
        if self.sample_packing and self.padding:
            raise ValueError("sample_packing fills each pack to seq_len; remove padding")
        if self.max_num_tokens is None:
            return self
        if self.micro_batch is not None:
            raise ValueError("max_num_tokens and micro_batch both size a micro-batch; keep one")
        if self.padding == "longest":
            raise ValueError("max_num_tokens joins samples unpadded; remove padding, or it")
        return self

    @model_validator(mode="after")
    def _objective_agrees(self) -> Self:
        if (self.objective == "distillation") != (self.teacher is not None):
            raise ValueError(
                "objective distillation and teacher go together; give both, or neither"
            )
        if self.reference is not True and self.objective != "dpo":
            raise ValueError("reference needs objective dpo")
        if self.objective != "sft" and self.has_strategies:
            raise ValueError(f"objective {self.objective} needs degrees, not *_parallel lists")
        return self

    @property
    def has_frozen_model(self) -> bool:
        return self.trains and self.objective != "sft" and self.reference is not False

    @property
    def scores(self) -> bool:
        """Whether it takes a loss on whole samples: it trains, or is a trainer's frozen model."""
        return self.trains or self.objective != "sft"

    @property
    def states_lengths(self) -> bool:
        return self.mean_seq_len is not None or self.lengths is not None

    def strategy(self, group: str) -> tuple[tuple[str, ...], tuple[int, ...], int | None]:
        """A layer group's strategies, their degrees and its local batch."""
        keys = f"{group}_parallel", f"{group}_parallel_degree", f"local_{group}_bs"
        return getattr(self, keys[0]), getattr(self, keys[1]), getattr(self, keys[2])

    @property
    def has_strategies(self) -> bool:
        return bool(self.emb_parallel or self.mlp_parallel or self.transformer_parallel)

    @property
    def madmax_format(self) -> bool:
        """Whether it uses MAD-Max's keys alone."""
        keys = self.model_fields_set - {"name", "note", "type", "min_frozen_layer"}
        if set(self.freeze) <= set(FREEZE_SWITCHES):
            keys -= {"freeze"}
        theirs = (key.startswith(("local_", "freeze_")) or "_parallel" in key for key in keys)
        return self.has_strategies and all(theirs)

    @property
    def trains(self) -> bool:
        return self.type != "inference"
