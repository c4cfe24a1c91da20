"""A task that runs in steps, evaluated."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from math import nan
from typing import Any

from perfmodel.arrays import Mask, Num, integer, masked, scalar, scale, some, total, where
from perfmodel.config import array_dimensions
from perfmodel.constants import Constants, shipped
from perfmodel.costs.calibrated import Calibrated, Software
from perfmodel.costs.power import ChipPower
from perfmodel.engine.estimate import Estimate
from perfmodel.engine.op_times import OpTimes
from perfmodel.engine.programs import Programs
from perfmodel.engine.workload import Workload
from perfmodel.frameworks.conventions import Conventions
from perfmodel.lazy import cached_property
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.constraints import Rule
from perfmodel.lowering.options import Gradients
from perfmodel.models.counts import block_flops
from perfmodel.models.structure import Block
from perfmodel.parallel.stages import Placement, Stage
from perfmodel.results.breakdown import WeightedStep, mean
from perfmodel.results.builder import ResultBuilder
from perfmodel.results.changes import ways_to_fit
from perfmodel.results.evaluation import Switch, step_time_s
from perfmodel.results.ranges import memory_ends
from perfmodel.results.result import Result
from perfmodel.results.table_plan import Shard, shards
from perfmodel.systems.cluster import System
from perfmodel.systems.racks import placed
from perfmodel.tasks.training import tables
from perfmodel.tasks.training.batching import Row
from perfmodel.tasks.training.changes import changes
from perfmodel.tasks.training.config import LAYER_GROUPS, Task
from perfmodel.tasks.training.constraints import rules
from perfmodel.tasks.training.job import Job, make_job
from perfmodel.tasks.training.launch_settings import launch_settings
from perfmodel.tasks.training.memory import Memory
from perfmodel.tasks.training.memory_history import MemoryHistory, memory_history
from perfmodel.tasks.training.sites import site_rules
from perfmodel.tasks.training.stage_gpus import balanced_layers, by_stage, stage_gpu_rules
from perfmodel.tasks.training.step import workload
from perfmodel.tasks.training.warnings import warnings
from perfmodel.tasks.training.whole_run import failures, whole_run

# Those that a layout shows if they are set, each with any degree that it needs above 1.
_SWITCHES = {"pp_schedule": "pp", "tp_overlap": "tp", "ep_overlap": "ep", "recompute_layers": ""}
_SWITCHES |= dict.fromkeys(("offload_optimizer", "offload_params", "offload_activations"), "")
_SWITCHES |= dict.fromkeys(("sharding_group_size", "exchange_dtype", "world_size"), "")
_SWITCHES |= {"max_num_tokens": "", "sync_every_steps": ""}


class Training(ResultBuilder[Task]):
    time_figure, keeps_margin = "step_time_s", False
    waits_for = ("dp", "tp", "pp", "cp", "ep")

    @cached_property
    def asked(self) -> Job:
        return make_job(self.model, self.system, self.given, self.cost_model.framework)

    @cached_property
    def job(self) -> Job:
        """Unlike GPUs get their layers by time, in a legal batch of one that does not say."""
        job = self.asked
        if not job.system.stage_gpus or job.task.pp_layers is not None:
            return job
        if job.schedule.placement is Placement.TWO_WAY:  # mirrored stages hold the same layers
            return job
        if array_dimensions(job.task) or array_dimensions(job.system):
            return job
        if not all(rule.holds for rule in self.rules()):
            return job
        step = workload(job)
        constants = shipped() if self.constants.is_batch else self.constants
        layers = balanced_layers(step, self._estimate(step, constants).alone)
        return replace(job, task=job.task.model_copy(update={"pp_layers": layers}))

    @property
    def task(self) -> Task:
        return self.job.task

    def rules(self) -> Iterator[Rule]:
        job = self.asked
        yield from rules(job)
        yield from stage_gpu_rules(job)
        yield from site_rules(job)
        yield from self.machine_rules(job.system, job.layout)

    @property
    def conventions(self) -> Conventions:
        return self.job.conventions

    def settings(self) -> Mapping[str, Any]:
        return launch_settings(self.job)

    @cached_property
    def placed_system(self) -> System:
        return placed(self.asked.system, self.asked.layout.spans())

    @cached_property
    def plain_steps(self) -> list[WeightedStep]:
        return [WeightedStep(self._estimate(self._planned[0], self.constants), 1.0)]

    def _estimate(self, step: Workload, constants: Constants) -> Estimate:
        key = step.blocks[0].options.kernels.fusion, constants
        costs = self._costs(*key)

        def priced(system: System, speed: Num | None = None) -> OpTimes:
            return OpTimes(self.cost_model.bound(replace(costs, system=system, speed=speed)))

        own = by_stage(costs.system, step.layout, priced)
        if key not in self._op_times:
            self._op_times[key] = priced(costs.system, 1.0 if own else None)
        return Estimate(Programs(step), self._op_times[key], by_stage=own)

    @cached_property
    def _op_times(self) -> dict[tuple[str, Constants], OpTimes]:
        """Plans of the tables differ in few operations, so they share the others' times."""
        return {}

    def power_share(self, step_s: Num) -> Num:
        if not (systems := self.system.stage_systems):
            return super().power_share(step_s)
        chips = [ChipPower(each, self.constants) for each in systems]

        def joules(step: Estimate) -> Num:
            pairs = zip(chips, step.workload.partition.stages, strict=True)
            return total(chip.joules(step.step_time_s, *step.kernels_of(x)) for chip, x in pairs)

        used = self.job.layout.world / self.system.num_devices
        drawn_w = used * mean(self.steps, joules) / step_s + (1 - used) * total(
            chip.idle_w for chip in chips
        )
        return drawn_w / total(chip.full_w for chip in chips)

    @property
    def fullest(self) -> tuple[Stage, dict[str, Num]]:
        room_bytes = self.memory_use.room_bytes
        return max(self.memories, key=lambda x: scalar(total(x[1].values()) / room_bytes(x[0])))

    @property
    def capacity_bytes(self) -> Num:
        """That of the GPU whose peak is `peak_memory_bytes`."""
        return self.memory_use.capacity_bytes

    def joules_per_flop(self, dtype: str) -> Num:
        return self._costs("fused", self.constants).joules_per_flop(dtype) * self.chip.mixed_energy

    def _costs(self, fusion: str, constants: Constants) -> Calibrated:
        task, system, rules = self.asked.task, self.placed_system, self.asked.conventions
        software = Software(
            "training" if self.model.is_llm and task.scores else "general",
            rules.runtime,
            fusion,
            task.compiled,
            task.ep if task.routing == "real" else 1,
            (task.pp > 1) & (system.num_devices > system.node_ranks),
            rules.data_parallel.negotiates_collectives,
            self.model.experts,
            rules.data_parallel.bare_kernels,
            task.precision,
            rules.name,
            task.trains,
        )
        return Calibrated(system, constants, software)

    @cached_property
    def _planned(self) -> tuple[Workload, list[tables.Choice]]:
        """Return the step with its tables planned. A batch of constants shares one plan."""
        system, choices = self.placed_system, []
        job = self.job if system is self.job.system else replace(self.job, system=system)
        step = workload(job)
        if not job.recommender or job.conventions.sharding.shards == "fractional":
            return step, []
        constants = shipped() if self.constants.is_batch else self.constants

        def time_s(candidate: Workload) -> Num:
            return self._estimate(candidate, constants).step_time_s

        def memory_bytes(candidate: Workload) -> tuple[Num, Num]:
            memory = Memory(job, candidate, constants)
            return memory.peak_bytes, memory.host_bytes

        for index, work in enumerate(step.blocks):
            if work.table_set:
                planner = tables.Planner(job, step, index, work.table_set, time_s, memory_bytes)
                choices.append(planner.best())
                step = planner.having(choices[-1].shards)
        return step, choices

    def table_plan(self) -> list[Shard]:
        blocks = [x for x in self.workload.blocks if x.table_set and self.job.recommender]
        plans = (choice.plan for choice in self._planned[1])
        return [x for pair in zip_longest(blocks, plans) for x in shards(*pair)]

    @cached_property
    def memory_use(self) -> Memory:
        return Memory(self.job, self._planned[0], self.constants)

    def memory(self, stage: Stage) -> dict[str, Num]:
        return self.memory_use.parts(stage)

    @cached_property
    def peak_memory_bytes(self) -> Num:
        return self.memory_use.peak_bytes

    @property
    def saved_bytes(self) -> Num:
        """Return the activations that the first stage keeps for backward, wherever its peak is."""
        return self.memory_use.tensors.saved_bytes(self.workload.partition.representatives[0])

    def memory_history(self) -> MemoryHistory:
        """Return the fullest stage's live bytes over a step, for a batch of one."""
        stages = self.workload.partition.stages
        fullest = max(
            range(len(stages)), key=lambda i: scalar(total(self.memory(stages[i]).values()))
        )
        history = memory_history(self.memory_use.tensors, self.timeline(), fullest)
        others = {k: 0 * history.times_s + x for k, x in self.memory_use.others.items()}
        return history._replace(live_bytes=history.live_bytes | others)

    @property
    def fits_host(self) -> Mask:
        return self.memory_use.fits_host

    def params(self, stage: Stage) -> Num:
        def held(work: BlockWork) -> Num:
            if work.tables:
                return sum(x.count_params(1) for x in work.block.layers) / work.plan.mp.size
            return total(layer.dense.params + layer.experts.params for layer in work.layers)

        return total(map(scale, map(held, self.workload.blocks), stage.repeats))

    @property
    def sample_flops(self) -> Num:
        return _flops(self.job)

    def columns(self) -> dict[str, Num]:
        job, steps, sample = self.job, self.steps, self.job.sample
        step_s, peak_flops = step_time_s(steps), job.system.peak_flops(job.task.precision)
        samples_per_s = job.global_batch / step_s
        columns = {
            "global_batch": job.global_batch,
            "step_time_s": step_s,
            "samples_per_s": samples_per_s,
            "mfu": self.sample_flops / (job.given_gpus * peak_flops) * samples_per_s,
            "exposed_comm_s": mean(steps, lambda step: step.exposed_comm_s),
            "bubble_s": mean(steps, lambda step: step.bubble_s),
            "fits": (self.peak_memory_bytes <= self.capacity_bytes) & self.memory_use.fits_host,
            "peak_memory_bytes": self.peak_memory_bytes,
            **self.memory_use.columns(),
            "capacity_bytes": self.capacity_bytes,
            "idle_gpus": self.idle_gpus,
            **_length_columns(job),
        }
        if job.model.is_language_model:
            columns["tokens_per_s"] = samples_per_s * job.row_tokens
        if "input_seconds" in job.model.sample and "speech" in (sample.source, sample.target):
            audio_s = sample.input_seconds if sample.source == "speech" else sample.output_seconds
            columns["real_time_factor"] = step_s / audio_s
        for held in (work.tables for work in self.workload.blocks if work.tables):
            if some(held.host_weight_bytes):
                columns["cache_hit_rate"] = where(held.host_weight_bytes > 0, 1 - held.missed, nan)
        columns |= self.running_costs(step_s)
        columns |= failures(job, self.workload, self.constants, step_s)
        columns |= whole_run(job, columns) | self.machine_costs()
        if self.cost_model.has_range:
            columns |= memory_ends(columns, self.constants)
        return columns | self.ranged(job_kind(job), columns)

    def warnings(self, figures: Mapping[str, Any]) -> Iterable[str]:
        messages = list(warnings(self.job, self.cost_model, figures, self.workload))
        if (
            not figures["fits"]
            and self.cost_model.framework is None
            and (ways := ways_to_fit(self))
        ):
            messages[0] += f"; the cheapest change that fits is {ways[0]}"
        return messages

    def changes(self) -> Iterator[tuple[str, Any]]:
        return changes(self.job)

    def switches(self) -> Iterator[Switch]:
        task, dense = self.task, self.job.recommender is None
        replicated = self.job.layout.world > task.tp * task.pp
        acts = {
            "compiled": True,
            "attention": dense,
            "recompute": task.trains and dense,
            "grad_dtype": task.trains,
            "dp_overlap": replicated & (task.trains or task.zero == 3),
            "fp8_recipe": task.trains and task.precision == "fp8",
            **dict.fromkeys(("sequence_parallel", "tp_overlap"), task.tp > 1),
            **dict.fromkeys(("routing", "dispatcher", "ep_overlap"), task.ep > 1),
        }
        return (Switch(key, getattr(task, key), rows) for key, rows in acts.items())

    def finish(self, shared: dict[str, Any]) -> Result:
        return Result(
            **shared,
            task=self.task.type,
            precision=self.task.precision,
            layout=_layout(self.job),
            verdict=self.memory_use.verdict(shared["peak_memory_bytes"]),
        )


def _flops(job: Job) -> Num:
    """Return a sample's useful FLOPs: causal attention counts half, recomputation not at all."""
    row = job.batching.useful if job.batching else None
    return total(
        _row_flops(job, block, row) * (block.repeat * (1 + _backward_ratio(block, gradients)))
        for block, gradients in job.gradients
    )


def _backward_ratio(block: Block, gradients: Gradients) -> float:
    if gradients.backward and block.backward_ratio is not None:
        return block.backward_ratio
    return gradients.backward + gradients.weights


def _row_flops(job: Job, block: Block, row: Row | None) -> Num:
    sample, count = row.fed(block, job.sample) if row else (job.sample, 1)
    return scale(block_flops(block, sample), scale(job.passes(block), count * job.row_sequences))


def _length_columns(job: Job) -> dict[str, Num]:
    """Return the shares of the positions that are padding, and of the slowest rank's FLOPs that
    the mean rank lacks."""
    if not (batching := job.batching) or not job.task.states_lengths:
        return {}
    ranks = job.ranks(job.layout.main)
    rows = batching.mean(ranks.rows), batching.slowest(ranks)
    usual, slowest = (total(x.repeat * _row_flops(job, x, row) for x in job.blocks) for row in rows)
    shares = 1 - batching.useful.tokens / rows[0].tokens, 1 - usual / slowest
    padding, straggler = (masked(share, share > 1e-9) for share in shares)
    return {"padding_share": padding, "straggler_share": straggler}


def job_kind(job: Job) -> str:
    """Return the kind of measured run whose errors apply to a job."""
    if job.recommender:
        return "dlrm"
    if not job.model.is_llm:
        return "vit"
    return "moe" if job.model.has_experts else "dense"


def _layout(job: Job) -> dict[str, Any]:
    task, layout = job.task, job.layout
    batch = {"micro_batch": layout.main.micro_batch, "microbatches": layout.microbatches}
    if task.has_strategies:
        levels = {group: zip(*task.strategy(group)[:2], strict=True) for group in LAYER_GROUPS}
        written = {name: " x ".join(f"{s} {n}" for s, n in pairs) for name, pairs in levels.items()}
        return {name: text for name, text in written.items() if text} | _whole(batch)
    degrees = {key: getattr(job.degrees, key) for key in ("tp", "cp", "pp", "dp", "ep", "etp")}
    chosen: dict[str, Any] = {"zero": task.zero, "recompute": task.recompute}
    changed = task.model_dump(include=set(_SWITCHES), exclude_defaults=True)
    chosen |= {k: v for k, v in changed.items() if degrees.get(_SWITCHES[k], 2) > 1}
    if job.system.stage_gpus and task.pp_layers:
        chosen["pp_layers"] = ",".join(map(str, task.pp_layers))
    return _whole({**degrees, "vpp": layout.vpp, **batch}) | chosen


def _whole(values: dict[str, Num]) -> dict[str, Any]:
    return {key: integer(value) for key, value in values.items()}
