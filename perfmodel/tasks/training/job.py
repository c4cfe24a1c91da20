"""A job: a model, a system and a task with every default filled in, and the layout they make."""

import math
from dataclasses import dataclass, replace
from typing import Any

from perfmodel.arrays import Num, clip, divides, maximum, minimum, scale, some, where
from perfmodel.engine.pipeline_schedules import SCHEDULES, PipelineSchedule
from perfmodel.frameworks.conventions import Conventions, conventions
from perfmodel.lazy import cached_property
from perfmodel.lowering.data_parallel import POLICIES
from perfmodel.lowering.optimizer import OPTIMIZERS, Optimizer
from perfmodel.lowering.options import Gradients
from perfmodel.models.counts import block_flops
from perfmodel.models.structure import Block, Checkpoint, Model, Sample
from perfmodel.operations import DTYPE_BYTES
from perfmodel.parallel.layout import Layout, MegatronDegrees, Plan, from_degrees, reducing_within
from perfmodel.parallel.ranks import parse_order
from perfmodel.parallel.stages import Partition, total_layers
from perfmodel.systems.cluster import System
from perfmodel.tasks.training.batching import Batching, Ranks
from perfmodel.tasks.training.config import LAYER_GROUPS, SAMPLE_KEYS, Task
from perfmodel.tasks.training.finetune import with_gradients
from perfmodel.tasks.training.recommenders import Recommender

# A full pipeline of p stages runs like the longest of p ** this micro-batches: fitted to replays of
# 1F1B over drawn lengths, at 2 to 16 stages.
_PIPELINE_PACE = 0.9


@dataclass(frozen=True, eq=False)
class Job:
    model: Model
    system: System
    task: Task
    conventions: Conventions
    given_keys: set[str]  # of the task, before its defaults were filled in
    given_gpus: Num  # all that the system has; `system` holds only those that get a rank
    asked_optimizer: str  # which a framework may replace by its own, on the host

    @cached_property
    def sample(self) -> Sample:
        given = {name: getattr(self.task, key) for name, key in SAMPLE_KEYS.items()}
        if self.model.is_encoder_decoder and given["seq_len"] is None:
            given["seq_len"] = given["input_len"]
        return Sample(**{**self.model.sample, **{k: v for k, v in given.items() if v is not None}})

    @cached_property
    def batching(self) -> Batching | None:
        """None where every sample has seq_len tokens, and micro_batch counts them."""
        if not self.task.states_lengths and self.task.max_num_tokens is None:
            return None
        return Batching(self.task, self.sample.seq_len, self.model.has_tables)

    @property
    def longest_sample(self) -> Sample:
        batching = self.batching
        return replace(self.sample, seq_len=batching.longest_row) if batching else self.sample

    @property
    def row_tokens(self) -> Num:
        """Return the tokens of a mean sample, pair or pack, without its padding."""
        each = self.batching.useful.tokens if self.batching else self.sample.seq_len
        return scale(each, self.row_sequences)

    @property
    def row_sequences(self) -> int:
        """A pair has two sequences, which run side by side unless they are packed."""
        return 2 if self.task.objective == "dpo" and not self.task.sample_packing else 1

    def ranks(self, plan: Plan) -> Ranks:
        """Replicas that share weights or experts meet in every layer, and the others once a step.
        A full pipeline goes at the pace of the longest of the micro-batches that are in it."""
        layout, degrees = self.layout, self.degrees
        with_experts = clip(degrees.ep * degrees.etp / (degrees.tp * degrees.cp), 1, layout.dp)
        in_step = layout.dp if plan.zero >= 2 else where(degrees.ep > 1, with_experts, 1)
        count, stages = layout.microbatches, layout.pp.size
        paced = stages ** (_PIPELINE_PACE * (count - 1) / (count + stages - 1))
        rows = scale(plan.micro_batch, self.row_sequences)
        return Ranks(rows, count, in_step * paced, layout.dp * paced)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return self.model.blocks if self.task.trains else self.model.deployed

    @property
    def checkpoint(self) -> Checkpoint | None:
        return _stored_formats(self.model, self.task, self.given_keys)

    @cached_property
    def recommender(self) -> Recommender | None:
        return Recommender(self.system, self.task) if self.model.has_tables else None

    @property
    def host_memory_gib(self) -> Num | None:
        return (self.recommender or self.system).host_memory_gib

    @property
    def master_bytes(self) -> float:
        """Return the width of the weights that the optimizer updates."""
        return 4.0 if self.task.master_weights else 2.0

    @cached_property
    def optimizer(self) -> Optimizer:
        usual, dtype = OPTIMIZERS[self.task.optimizer], self.task.optimizer_dtype
        return usual._replace(value_bytes=DTYPE_BYTES[dtype]) if dtype else usual

    def passes(self, block: Block) -> Num:
        """Return the passes over one sample. Training takes a diffusion model through one step."""
        return 1 if self.task.scores else block.inference_passes(self.sample)

    @cached_property
    def degrees(self) -> MegatronDegrees:
        task = self.task
        dp = self.system.num_devices / (task.tp * task.cp * task.pp)
        etp = task.tp if task.etp is None else task.etp
        shard: Num | None = task.shard_degree
        if shard is None:  # within a site, if the sites hold whole replicas
            sites = self.system.network.sites
            apart = sites > 1 and task.order.endswith("dp")
            shard = (where(divides(sites, dp), dp / sites, dp) if apart else dp) * task.cp
        return MegatronDegrees(task.tp, task.cp, dp, task.pp, task.ep, etp, shard)

    def strategy(self, group: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
        """Return a layer group's strategies and their degrees. Dense layers that are given none
        follow the model's main group."""
        given = self.task.strategy(group)[:2]
        if given[0] or (group == "emb" and self.recommender):
            return given
        return self.task.strategy(self.main_group)[:2]

    def replicas(self, group: str) -> Num:
        """Return how many parts the global batch is cut into for a layer group."""
        strategies, sizes = self.strategy(group)
        if not strategies:
            return self.degrees.dp
        return math.prod(n for x, n in zip(strategies, sizes, strict=True) if x in ("ddp", "fsdp"))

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

    @property
    def one_at_a_time(self) -> bool:
        """Whether a micro-batch is one sample, where the task does not say."""
        return self.model.is_llm and self.task.scores and not self.task.has_strategies

    @cached_property
    def _fixed_micro_batch(self) -> Num | None:
        """Where there is one, kernels are priced once for all global batches."""
        if self.task.max_num_tokens is not None:
            return None
        if self.task.micro_batch is not None:
            return self.task.micro_batch * 1.0
        return 1.0 if self.one_at_a_time else None

    @cached_property
    def microbatches(self) -> Num:
        task = self.task
        replicas = self.replicas(self.main_group)
        local = self.global_batch / replicas
        if self.batching and task.max_num_tokens is not None:
            budget = task.max_num_tokens / self.row_sequences
            return self.batching.microbatches(budget, local, replicas, task.pp)
        if self._fixed_micro_batch is not None:
            return local / self._fixed_micro_batch
        filling = where(task.pp > 1, 2 * task.pp, 1) if self.schedule.pairs_passes else task.pp
        return minimum(local, filling)

    @cached_property
    def layout(self) -> Layout:
        task, world = self.task, self.system.num_devices
        # An illegal row of a batch is still priced, so keep its degrees positive.
        microbatches = maximum(self.microbatches, 1)
        dp, micro_batch = self.replicas(self.main_group), self._fixed_micro_batch
        if micro_batch is None:
            micro_batch = self.global_batch / microbatches / dp
        batch = micro_batch * dp
        base = Plan(micro_batch, zero=task.zero, sequence_parallel=task.sequence_parallel)
        plan, pipeline = from_degrees(self.degrees, parse_order(task.order), world, base)
        plans = dict.fromkeys(LAYER_GROUPS, plan)
        if self.recommender:
            plans["emb"] = self.recommender.plan(batch)
        for group in LAYER_GROUPS:
            strategies, sizes = self.strategy(group)
            if strategies:
                local = replace(
                    base, micro_batch=batch / self.replicas(group), zero=self._zero(group)
                )
                policy = POLICIES[self.conventions.data_parallel.comm_policy]
                plans[group] = policy.plan(strategies, sizes, local)
        if self.syncs_rarely:
            alone = {x: reducing_within(x, self.system.site_devices) for x in plans.values()}
            plans = {group: alone[each] for group, each in plans.items()}
        return Layout(plans, plans[self.main_group], world, dp, microbatches, pipeline, self.vpp)

    @property
    def vpp(self) -> Num:
        return where(self.task.pp > 1, self.task.vpp, 1)

    @property
    def syncs_rarely(self) -> bool:
        """Whether each site trains alone between exchanges, as under DiLoCo."""
        task = self.task
        return task.sync_every_steps is not None and task.trains and self.system.network.sites > 1

    def _zero(self, group: str) -> int:
        return (self.task.zero or 3) if "fsdp" in self.strategy(group)[0] else 0

    @cached_property
    def gradients(self) -> list[tuple[Block, Gradients]]:
        return with_gradients(self.blocks, self.task, self.sample, self.conventions)

    @property
    def schedule(self) -> PipelineSchedule:
        return SCHEDULES[self.task.pp_schedule]

    @cached_property
    def partition(self) -> Partition:
        blocks, ratio = [block for block, _ in self.gradients], None
        if self.task.pp_balance == "flops" and some(total_layers(blocks)):
            flops = [block.repeat * block_flops(block, self.sample) for block in blocks]
            ratio = sum(flops) / sum(
                x for x, block in zip(flops, blocks, strict=True) if block.depth
            )
        sizes = self.layout.pp.size, self.layout.vpp
        return Partition(blocks, *sizes, self.task.pp_layers, ratio, self.schedule.placement)


def _stored_formats(model: Model, task: Task, given: set[str]) -> Checkpoint | None:
    """A checkpoint's formats hold where its weights are not trained, and the task states none."""
    if task.trains and model.checkpoint and model.checkpoint.inference_only:
        return None
    frozen = not task.trains or task.lora_rank is not None
    stated = "quantize" if task.trains else "precision"
    return model.checkpoint if frozen and stated not in given else None


def default_framework(model: Model, task: Task) -> str:
    if model.has_tables:
        return "torchrec"
    if model.capture or not model.is_llm:
        return "pytorch"
    if task.has_strategies or not task.trains:
        return "other"
    return "torchtitan" if task.zero >= 2 else "megatron"


def make_job(model: Model, system: System, task: Task, framework: str | None = None) -> Job:
    """Fill in what the task leaves out. A cost model may bring its own `framework`."""
    name = framework or task.framework or default_framework(model, task)
    rules = conventions(name, task.year, "framework", task.zero)
    given_gpus = system.num_devices
    if task.world_size is not None:
        system = system.model_copy(update={"num_devices": task.world_size})
    defaults = {"framework": name, **_defaults(model, system, task, rules)}
    filled = {key: value for key, value in defaults.items() if key not in task.model_fields_set}
    on_host, asked = rules.update.host_optimizers, filled.get("optimizer", task.optimizer)
    if task.offload_optimizer and on_host and task.optimizer not in on_host:
        filled["optimizer"] = "adam"
    complete = task.model_copy(update=filled)
    job = Job(model, system, complete, rules, task.model_fields_set, given_gpus, asked)
    if rules.kernels.longest_fused and "attention" not in task.model_fields_set:
        lengths = (block.tokens(job.sample) for block in model.blocks if block.depth)
        if any(some(length > rules.kernels.longest_fused) for length in lengths):
            return replace(job, task=job.task.model_copy(update={"attention": "unfused"}))
    return job


def _defaults(model: Model, system: System, task: Task, rules: Conventions) -> dict[str, Any]:
    """Return the framework's defaults, and those that follow from the job's other choices."""
    defaults = dict(rules.defaults)
    if model.precision:
        defaults["precision"] = model.precision
    if checkpoint := _stored_formats(model, task, task.model_fields_set):
        dtype, _, weight_only = checkpoint.headline
        if (
            dtype in ("fp8", "int8")
            and system.gpu.supports(dtype)
            and not (weight_only or task.trains)
        ):
            defaults["precision"] = dtype
    if model.has_experts and rules.sharding.experts_need_sequence_parallel:
        defaults["sequence_parallel"] = True
    precision = task.precision if "precision" in task.model_fields_set else model.precision
    if precision == "fp16" and not rules.data_parallel.shards_are_master:
        defaults["grad_dtype"] = "fp16"
    if precision in ("fp32", "tf32", "fp64"):  # the fused kernels are 16-bit
        defaults["attention"] = "unfused"
    if system.network.sites > 1:
        defaults["order"] = "tp-cp-pp-ep-dp"
    if system.stage_gpus and not task.has_strategies:
        defaults["pp"] = len(system.stage_gpus)
    if "optimizer" not in task.model_fields_set:
        defaults["emb_optimizer"] = "rowwise_adagrad"
    if task.recompute_layers is not None or (model.capture and model.capture.checkpoints):
        defaults["recompute"] = "full"
    if not task.master_weights:
        defaults["grad_dtype"] = "bf16"
    schedule = SCHEDULES[task.pp_schedule]
    if schedule.fixed_vpp:
        defaults["vpp"] = schedule.fixed_vpp
    if schedule.pairs_passes and model.has_experts:
        defaults["ep_overlap"] = True
        defaults.setdefault("dispatcher", "deepep")  # which was written for these schedules
    if "dispatcher" in defaults and not system.gpu.runs_deepep(model.has_experts):
        defaults["dispatcher"] = "nccl"
    return defaults
