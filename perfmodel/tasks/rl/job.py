"""An RL job: a model, a system and a task, and the pools and cases' tasks that they make."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from perfmodel.arrays import Num, ceil, where
from perfmodel.config import parse
from perfmodel.errors import ConfigError
from perfmodel.files import read_data
from perfmodel.lazy import cached_property
from perfmodel.lowering.constraints import Rule
from perfmodel.models.loading import load_model
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import System
from perfmodel.tasks.phases.pools import DevicePool, one_pool, split
from perfmodel.tasks.rl.config import ENGINE_KEYS, RLTask
from perfmodel.tasks.rl.responses import Responses
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.training.config import Task

_UNLIMITED = 2**24  # positions of a model that states none


@dataclass(frozen=True, eq=False)
class RLJob:
    model: Model
    system: System
    task: RLTask

    @property
    def habits(self) -> Mapping[str, Any]:
        """Its framework's row of data/rl_frameworks.toml."""
        row: Mapping[str, Any] = read_data("rl_frameworks.toml")["frameworks"][self.task.framework]
        return row

    @property
    def offloads(self) -> bool:
        given = self.task.offload_between_phases
        return bool(self.habits["offloads"] if given is None else given) and self.task.colocated

    @cached_property
    def pools(self) -> tuple[DevicePool, DevicePool]:
        """Those that generate and that train. Colocated, they are one."""
        own = self.task.pool
        if own.num_devices is None:
            shared = one_pool(self.system)
            return shared, shared
        names = "rollout", "train"
        return split(self.system, names, own.num_devices, own.gpu, own.price_per_gpu_hour)

    @cached_property
    def responses(self) -> Responses:
        task = self.task
        room = (self.model.max_positions or _UNLIMITED) - task.input_len
        cap = task.max_output_len or max(room, math.ceil(task.output_len))
        return Responses(task.output_len, task.length_spread, cap)

    @property
    def longest_sample(self) -> int:
        """The tokens of the longest prompt and response in a run, or of the cap that pads all."""
        task = self.task
        if task.train.get("padding") == "max_length" and "seq_len" not in task.train:
            return task.input_len + self.responses.cap
        return task.input_len + max(self.responses.longest(), math.ceil(task.output_len))

    def longest_row(self, tp: Num, cp: Num) -> Num:
        """Return those tokens, padded so that tensor and context parallelism can cut them."""
        multiple = tp * where(cp > 1, 2 * cp, 1)
        return ceil(self.longest_sample / multiple) * multiple

    def _model(self, key: str) -> Model | None:
        given = getattr(self.task, key)
        if isinstance(given, bool):
            return self.model if given else None
        try:
            return load_model(given)
        except ConfigError as error:
            raise ConfigError(f"{key}: {error}") from None

    @cached_property
    def reference(self) -> Model | None:
        return self._model("reference")

    @cached_property
    def critic(self) -> Model | None:
        return self._model("critic")

    @cached_property
    def trainer_keys(self) -> dict[str, Any]:
        """The task's `train`, over its framework's defaults."""
        given = self.task.train
        splits = any(given.get(key, 1) > 1 for key in ("tp", "pp", "ep"))
        name = given.get("framework", "megatron" if splits else self.habits["trainer"])
        base = name.get("base") if isinstance(name, dict) else name
        defaults = read_data("rl_frameworks.toml")["trainers"].get(base, {})
        return {"framework": name, "global_batch": self.task.samples_per_step, **defaults, **given}

    @cached_property
    def update_task(self) -> Task:
        """One optimizer step. A sample longer than the budget of tokens runs alone."""
        keys, task = dict(self.trainer_keys), self.task
        longest = self.longest_row(keys.get("tp", 1), keys.get("cp", 1))
        mean = task.input_len + task.output_len
        # Balancing would also group the samples by length, and leave nothing to pad.
        balanced = keys.get("padding") != "longest"
        lengths = {"type": "finetune", "mean_seq_len": mean, "balance_lengths": balanced}
        if "seq_len" in keys and keys.setdefault("padding", "max_length") == "max_length":
            longest = keys["seq_len"]
        else:
            lengths |= {"length_spread": self.responses.deviation / mean, "padding": "none"}
        if "micro_batch" not in keys and keys.get("padding") != "longest":
            budget = keys.get("max_num_tokens", self.habits["max_num_tokens"])
            keys["max_num_tokens"] = max(budget, keys.get("seq_len", longest))
        return parse(Task, lengths | {"seq_len": longest} | keys, "train")

    @cached_property
    def engine_task(self) -> ServingTask:
        """A step's requests, queued at the engines. They run the trainer's weights and adapters."""
        task = self.task
        keys = {key: task.rollout[key] for key in ENGINE_KEYS if key in task.rollout}
        adapters = {key: x for key, x in task.train.items() if key.startswith("lora_")}
        load = {
            "mode": "offline",
            "input_len": task.input_len,
            "output_len": round(task.output_len),
            "max_model_len": max(self.longest_sample, task.input_len + (task.max_output_len or 0)),
        }
        return parse(ServingTask, load | (adapters or {"weights": "bf16"}) | keys, "rollout")

    def rules(self) -> Iterator[Rule]:
        task, devices, longest = self.task, self.system.num_devices, self.longest_sample
        for key, model in (
            ("the model", self.model),
            ("reference", self.reference),
            ("critic", self.critic),
        ):
            if model and not (model.is_llm and model.generates):
                raise ConfigError(f"an RL task needs language models, and {key} is a {model.type}")
        yield Rule(
            "RL needs one site, and no stage_gpus",
            self.system.network.sites == 1 and not self.system.stage_gpus,
            lambda: "leave network.sites and stage_gpus out; for two kinds of GPU give rollout.gpu",
        )
        yield Rule(
            "max_staleness and rollout.gpu need rollout.num_devices",
            not task.colocated or not (task.max_staleness or "gpu" in task.rollout),
            lambda: "generation needs GPUs of its own for them; give a count, or let search choose",
        )
        yield Rule(
            "rollout.num_devices must leave GPUs to train",
            task.rollout.get("num_devices", 0) < devices,
            lambda: f"it is {task.rollout['num_devices']} of {devices}; lower it, or add GPUs",
        )
        for section, key in (task.train, "train.seq_len"), (task.rollout, "rollout.max_model_len"):
            yield Rule(
                f"{key} must hold the longest sample",
                section.get(key.partition(".")[2], longest) >= longest,
                lambda: f"a prompt and its response reach {longest:,} tokens; raise it, or omit it",
            )
