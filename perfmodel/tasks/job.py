"""A job: a model, a system and a task with every default filled in, and the layout they make."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from perfmodel.arrays import Num, maximum, minimum, some, where
from perfmodel.models.parts import Tables
from perfmodel.models.structure import Block, Model, Sample
from perfmodel.operations import DTYPE_BYTES, Axis, Group
from perfmodel.parallel.layout import (
    Degrees,
    Layout,
    Plan,
    from_degrees,
    from_strategies,
)
from perfmodel.parallel.ranks import parse_order
from perfmodel.systems.cluster import System
from perfmodel.tasks.config import LAYER_GROUPS, Task
from perfmodel.tasks.conventions import Conventions, conventions
from perfmodel.tasks.recipe import Format, Recipe

# The task key behind each field of a Sample.
SAMPLE_KEYS = {
    **{key: key for key in ("seq_len", "image_size", "source", "target")},
    **{key: key for key in ("input_seconds", "output_seconds")},
    "input_len": "input_tokens",
    "output_len": "output_tokens",
}


@dataclass(frozen=True, eq=False)
class Job:
    model: Model
    system: System
    task: Task
    conventions: Conventions
    given_keys: set[str]  # of the task, before its defaults were filled in

    @cached_property
    def sample(self) -> Sample:
        given = {name: getattr(self.task, key) for name, key in SAMPLE_KEYS.items()}
        return Sample(**{**self.model.sample, **{k: v for k, v in given.items() if v is not None}})

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return self.model.blocks if self.task.trains else self.model.deployed

    @cached_property
    def degrees(self) -> Degrees:
        task = self.task
        dp = self.system.num_devices / (task.tp * task.cp * task.pp)
        etp = task.tp if task.etp is None else task.etp
        shard = dp * task.cp if task.shard_degree is None else task.shard_degree
        return Degrees(task.tp, task.cp, dp, task.pp, task.ep, etp, shard)

    def strategy(self, group: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
        """A layer group's strategies and their degrees. Dense layers that are given none follow
        the model's main group."""
        given = self.task.strategy(group)[:2]
        if given[0] or (group == "emb" and has_tables(self.model)):
            return given
        return self.task.strategy(self.main_group)[:2]

    def replicas(self, group: str) -> Num:
        """How many parts the global batch is cut into for a layer group."""
        strategies, sizes = self.strategy(group)
        if not strategies:
            return self.degrees.dp
        return from_strategies(strategies, sizes, Plan(1), True).dp.size

    @cached_property
    def main_group(self) -> str:
        used = {block.group for block in self.blocks}
        return "mlp" if "mlp" in used else "transformer"

    @cached_property
    def global_batch(self) -> Num:
        if self.task.global_batch is not None:
            return self.task.global_batch
        for group in LAYER_GROUPS[::-1]:
            if (local := self.task.strategy(group)[2]) is not None:
                return local * self.replicas(group)
        one_each = 1 if self.task.micro_batch is None else self.task.micro_batch
        return one_each * self.replicas(self.main_group)

    @cached_property
    def microbatches(self) -> Num:
        task = self.task
        local = self.global_batch / self.replicas(self.main_group)
        if task.micro_batch is not None:
            return local / task.micro_batch
        one_at_a_time = is_language_model(self.model) and task.trains and not task.has_strategies
        return local if one_at_a_time else minimum(local, task.pp)

    @cached_property
    def layout(self) -> Layout:
        task, world = self.task, self.system.num_devices
        # An illegal row of a batch is still priced, so keep its degrees positive.
        microbatches = maximum(self.microbatches, 1)
        batch = self.global_batch / microbatches
        dp = self.replicas(self.main_group)
        base = Plan(batch / dp, zero=task.zero, sequence_parallel=task.sequence_parallel)
        plan, pipeline = from_degrees(self.degrees, parse_order(task.order), world, base)
        plans = dict.fromkeys(LAYER_GROUPS, plan)
        if has_tables(self.model):
            plans["emb"] = Plan(batch, mp=Group((Axis(world, 1),), world))
        for group in LAYER_GROUPS:
            strategies, sizes = self.strategy(group)
            if strategies:
                own = replace(
                    base, micro_batch=batch / self.replicas(group), zero=self._zero(group)
                )
                plans[group] = from_strategies(strategies, sizes, own, self.conventions.by_level)
        vpp = where(task.pp > 1, task.vpp, 1)
        return Layout(plans, plans[self.main_group], world, dp, microbatches, pipeline, vpp)

    def _zero(self, group: str) -> int:
        return (self.task.zero or 3) if "fsdp" in self.strategy(group)[0] else 0

    @cached_property
    def gradient_bytes(self) -> float:
        if self.conventions.uniform_precision:
            return self.recipe.activation_bytes
        return max(DTYPE_BYTES[self.task.grad_dtype], self.recipe.activation_bytes)

    @cached_property
    def recipe(self) -> Recipe:
        task, rules = self.task, self.conventions
        precision = task.precision
        narrow = DTYPE_BYTES[precision] < 2 and not rules.uniform_precision
        activations = "bf16" if narrow else precision
        # Training keeps 16-bit weights, and casts them for each fp8 matmul.
        stored = task.quantize or (activations if task.trains else precision)
        compiles = task.compiled and rules.fusion == "eager"
        loss = (
            "compiled" if compiles and rules.compiles_loss and rules.loss == "eager" else rules.loss
        )
        return Recipe(
            rules,
            Format(precision, stored),
            activations,
            task.attention,
            fusion="fused" if compiles else rules.fusion,
            loss=loss if task.trains else None,
            formats={"embedding": Format(activations, self.model.embedding_dtype or activations)},
            recompute=task.recompute,
            cp_kind=task.cp_kind,
            tp_overlap=task.tp_overlap,
            ep_overlap=(1 - 1 / self.layout.microbatches) * (task.ep > 1)
            if task.ep_overlap
            else 0.0,
            dispatcher=task.dispatcher,
            lora_rank=0 if task.lora_rank is None else task.lora_rank,
            lora_targets=task.lora_targets,
        )


def is_language_model(model: Model) -> bool:
    return "seq_len" in model.sample and not has_tables(model)


def has_tables(model: Model) -> bool:
    return any(isinstance(part, Tables) for layer in model.layers for part in layer.core)


def has_experts(model: Model) -> bool:
    return any(layer.kind == "experts" for layer in model.layers)


def default_framework(model: Model, task: Task) -> str:
    if has_tables(model):
        return "torchrec"
    if not is_language_model(model):
        return "pytorch"
    if task.has_strategies or not task.trains:
        return "other"
    return "torchtitan" if task.zero >= 2 else "megatron"


def make_job(model: Model, system: System, task: Task, framework: str | None = None) -> Job:
    """Fill in what the task leaves out. A cost model may bring its own `framework`."""
    name = framework or task.framework or default_framework(model, task)
    rules = conventions(name, task.year)
    defaults: dict[str, Any] = {"framework": name, **rules.defaults}
    if system.gpu.architecture not in ("hopper", "blackwell"):  # which DeepEP needs
        defaults["dispatcher"] = "nccl"
    if model.precision:
        defaults["precision"] = model.precision
    if has_experts(model) and rules.experts_need_sequence_parallel:
        defaults["sequence_parallel"] = True
    precision = task.precision if "precision" in task.model_fields_set else model.precision
    if precision == "fp16" and not rules.shards_are_master:
        defaults["grad_dtype"] = "fp16"
    if precision in ("fp32", "tf32", "fp64"):  # the fused kernels are 16-bit
        defaults["attention"] = "unfused"
    if "optimizer" not in task.model_fields_set:
        defaults["emb_optimizer"] = "rowwise_adagrad"
    if not task.master_weights:
        defaults["grad_dtype"] = "bf16"
    unset = {key: value for key, value in defaults.items() if key not in task.model_fields_set}
    job = Job(model, system, task.model_copy(update=unset), rules, task.model_fields_set)
    if rules.longest_fused and "attention" not in task.model_fields_set:
        lengths = (block.tokens(job.sample) for block in model.blocks if block.depth)
        if any(some(length > rules.longest_fused) for length in lengths):
            return replace(job, task=job.task.model_copy(update={"attention": "unfused"}))
    return job
