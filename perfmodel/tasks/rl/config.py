"""The keys of an RL task: a step's samples, the models that see them, and two layouts."""

import os
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from perfmodel.config import Amount, Config, Count, Degree, Number, Word, parse
from perfmodel.errors import ConfigError, UnknownKeyError, suggest
from perfmodel.systems.accelerators import Accelerator
from perfmodel.tasks.config import TaskKeys
from perfmodel.tasks.serving.config import ALIASES, ServingTask
from perfmodel.tasks.training.config import Task

MAX_SAMPLES = 2**18  # being generated at once: a replay of them all takes some ten seconds
PHASES = (
    *("offload", "weight_sync", "rollout", "reload", "reward", "logprob", "reference", "values"),
    *("critic_update", "update"),
)
# The serving keys that describe an engine, and not its load.
ENGINE_KEYS = (
    *("engine", "year", "weights", "attention_weights", "mlp_weights", "expert_weights"),
    *("kv_cache", "tp", "dp", "ep", "pp", "attn_tp", "mlp_tp", "moe_tp", "enable_microbatch"),
    *("enable_eplb", "redundant_experts", "routing", "expert_load", "compiled", "chunked_prefill"),
    *("max_num_tokens", "max_num_seqs", "max_model_len", "memory_fraction", "kv_fraction"),
    *("prefix_hit_rate", "speculative_tokens", "acceptance_rate", "draft_layers"),
)
# The training keys that describe a trainer, and not its data or its run.
TRAINER_KEYS = (
    *("framework", "year", "precision", "compiled", "attention", "global_batch", "micro_batch"),
    *("max_num_tokens", "seq_len", "padding", "balance_lengths", "tp", "pp", "vpp", "cp"),
    *("cp_kind", "ep", "etp", "dp", "order", "zero", "shard_degree", "sequence_parallel"),
    *("pp_layers", "pp_schedule", "pp_balance", "recompute", "recompute_layers", "tp_overlap"),
    *("dp_overlap", "ep_overlap", "dispatcher", "routing", "optimizer", "optimizer_dtype"),
    *("grad_dtype", "master_weights", "freeze", "freeze_layers", "lora_rank", "lora_targets"),
    *("quantize", "fused_loss", "fp8_recipe", "offload_optimizer", "offload_params"),
    *("offload_activations", "gradient_checkpointing"),
)
_SWITCH_WORDS = {"true": True, "yes": True, "false": False, "no": False}


def _switch_or_model(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return _SWITCH_WORDS.get(str(value).strip().lower(), os.fspath(value))
    if not isinstance(value, bool | dict):
        raise ValueError("must be true, false, or a model: a preset, a path or its keys")
    return value


SwitchOrModel = Annotated[bool | str | dict[str, Any], BeforeValidator(_switch_or_model)]


class RolloutPool(Config):
    """The keys of `rollout` that give it GPUs of its own."""

    num_devices: Degree | None = None
    """Of the system's GPUs, those that only generate. Default: generation and training take turns
    on all of them."""
    gpu: Accelerator | None = None
    """Their GPU, as a catalogue name or a datasheet. Default: the system's."""
    price_per_gpu_hour: Amount | None = None
    """Dollars. Default: the system's, if they have its GPU."""


class RLTask(TaskKeys):
    """A step of GRPO or PPO: generate samples, score them, and update the policy on them."""

    untried = (*TaskKeys.untried, "samples_per_step", "output_len", "rollout", "train")

    name: str = ""
    note: str = ""
    type: Annotated[Literal["rl"], Word]
    framework: Annotated[Literal["verl", "nemo-rl", "other"], Word] = "verl"
    """It sets the trainer's defaults, and how weights are moved."""

    samples_per_step: Annotated[int, Field(ge=1, le=MAX_SAMPLES), Number]
    """Responses in a step: prompts times samples_per_prompt."""
    samples_per_prompt: Count = 1
    """Responses that share a prompt, which is computed and cached once."""
    input_len: Annotated[int, Field(ge=1, le=2**24), Number]
    """Tokens in a prompt, on average."""
    output_len: Annotated[float, Field(ge=1, le=2**24), Number]
    """Tokens in a response, on average, as they are cut at max_output_len."""
    max_output_len: Annotated[int, Field(ge=1, le=2**24), Number] | None = None
    """The cap on a response. Default: what the model's positions leave."""
    length_spread: Annotated[float, Field(ge=0, le=3), Number] = 0.55
    """The responses' standard deviation over their mean, before the cap cuts them."""

    logprob: bool = True
    """The trainer computes the samples' old log-probs, in place of taking the engine's."""
    reference: SwitchOrModel = False
    """A frozen model scores the samples, for a KL term: true for the policy's own, or a model."""
    critic: SwitchOrModel = False
    """A critic trains too, as in PPO: true for one of the policy's size, or a model."""
    ppo_epochs: Annotated[int, Field(ge=1, le=1024), Number] = 1
    """Passes of the update over a step's samples."""
    reward_s: Amount = 0.0
    """Host time for the rewards of a step."""
    offload_between_phases: bool | None = None
    """The trainer's state goes to the host while the engine generates on its GPUs. Default: off
    for verl, else on."""
    max_staleness: Annotated[int, Field(ge=0, le=64), Number] = 0
    """Steps by which generation may run ahead of training. It needs rollout.num_devices."""
    steps: Count | None = None
    """The run's length, for its days, dollars and energy."""

    rollout: dict[str, Any] = Field(default_factory=dict)
    """The engine, in a serving task's keys, with num_devices, gpu and price_per_gpu_hour."""
    train: dict[str, Any] = Field(default_factory=dict)
    """The trainer, in a training task's keys. global_batch is the samples of one optimizer step
    (default: all), and seq_len, if given, pads every sample."""

    @field_validator("rollout")
    @classmethod
    def _engine_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        respelled = ALIASES | {"num_gpus": "num_devices"}
        keys = _stated(given, "rollout", {*ENGINE_KEYS, *RolloutPool.model_fields}, respelled)
        pool = {key: keys.pop(key) for key in RolloutPool.model_fields if key in keys}
        if pool and "num_devices" not in pool and "gpu" not in pool:
            raise ValueError("price_per_gpu_hour is for a pool of its own; give num_devices too")
        checked = parse(RolloutPool, pool, "rollout").model_dump(
            exclude_unset=True, exclude={"gpu"}
        )
        return pool | checked | parse(ServingTask, keys, "rollout").given()

    @field_validator("train")
    @classmethod
    def _trainer_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        # The step's samples give their lengths later; the task's own checks ask for some.
        filled = {"type": "finetune", "mean_seq_len": 1}
        keys = parse(Task, _stated(given, "train", TRAINER_KEYS, {}) | filled, "train").given()
        return {key: value for key, value in keys.items() if key not in filled}

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        samples, cap = self.samples_per_step, self.max_output_len
        if cap is not None and self.output_len > cap:
            raise ValueError(f"output_len {self.output_len:g} is a mean, so at most max_output_len")
        for key, size in (
            ("samples_per_prompt", self.samples_per_prompt),
            ("train.global_batch", self.train.get("global_batch", 1)),
        ):
            if samples % size:
                raise ValueError(
                    f"{key} {size} must divide samples_per_step {samples}; both count responses"
                )
        if samples * self.max_staleness > MAX_SAMPLES:
            raise ValueError(
                f"max_staleness x samples_per_step are generated at once, past the limit of "
                f"{MAX_SAMPLES:,}; lower one"
            )
        return self

    @property
    def pool(self) -> RolloutPool:
        own = {key: x for key, x in self.rollout.items() if key in RolloutPool.model_fields}
        return parse(RolloutPool, own, "rollout")

    @property
    def colocated(self) -> bool:
        return "num_devices" not in self.rollout


def _stated(
    given: Mapping[str, Any], name: str, known: Collection[str], respelled: Mapping[str, str]
) -> dict[str, Any]:
    """Return a section's keys without its nulls, or refuse one that it cannot have."""
    keys: dict[str, Any] = {}
    for spelling, value in given.items():
        if (key := respelled.get(spelling, spelling)) not in known:
            if key in (ServingTask if name == "rollout" else Task).model_fields:
                raise UnknownKeyError(f"{name}: an RL step has no use for '{spelling}'; remove it")
            raise UnknownKeyError(f"{name}: unknown key '{spelling}'; {suggest(spelling, known)}")
        if value is not None and keys.setdefault(key, value) != value:
            raise ConfigError(f"{name}: {key} is given twice, in two spellings; keep one")
    return keys
