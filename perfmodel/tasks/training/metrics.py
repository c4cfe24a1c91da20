"""A task that runs in steps, evaluated."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from typing import Any

from perfmodel.arrays import GIB, Num, integer, largest, masked, maximum, minimum, scale, total
from perfmodel.costs.calibrated import Calibrated, Software
from perfmodel.engine.estimate import Estimate
from perfmodel.engine.op_times import OpTimes
from perfmodel.engine.programs import Programs
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.constraints import Rule
from perfmodel.models.counts import block_flops
from perfmodel.parallel.stages import Stage
from perfmodel.results import diagnosis
from perfmodel.results.breakdown import WeightedStep
from perfmodel.results.evaluation import Evaluation
from perfmodel.results.result import Result
from perfmodel.tasks.training.config import LAYER_GROUPS, Task
from perfmodel.tasks.training.constraints import rules
from perfmodel.tasks.training.job import Job, make_job
from perfmodel.tasks.training.memory import footprint, stage_tensors
from perfmodel.tasks.training.step import workload
from perfmodel.tasks.training.warnings import warnings


class Training(Evaluation[Task]):
    time_figure, keeps_margin = "step_time_s", False
    waits_for = ("dp", "tp", "pp", "cp", "ep")

    @cached_property
    def job(self) -> Job:
        return make_job(self.model, self.system, self.given, self.cost_model.framework)

    @property
    def task(self) -> Task:
        return self.job.task

    def rules(self) -> Iterator[Rule]:
        return rules(self.job)

    @cached_property
    def plain_steps(self) -> list[WeightedStep]:
        task, system, step = self.task, self.system, workload(self.job)
        software = Software(
            "training" if self.model.is_llm and task.trains else "general",
            self.job.conventions.runtime,
            step.blocks[0].options.fusion,
            task.compiled,
            task.ep if task.routing == "real" else 1,
            (task.pp > 1) & (system.num_devices > system.node_size),
        )
        cost = self.cost_model.bound(Calibrated(system, self.constants, software))
        return [WeightedStep(Estimate(Programs(step), OpTimes(cost)), 1.0)]

    @cached_property
    def _tensors(self) -> Callable[[Stage], tuple[dict[str, Num], Num]]:
        footprints = [footprint(work, self.job) for work in self.workload.blocks]
        return cache(partial(stage_tensors, self.job, self.workload, footprints))

    def _cached_bytes(self, stage: Stage) -> Num:
        """What the allocator holds beyond the tensors, when it has room."""
        share = self.constants("allocator_cache", *self.job.conventions.runtime)
        return share * self._tensors(stage)[1]

    def memory(self, stage: Stage) -> dict[str, Num]:
        """`runtime` is the CUDA context, NCCL's buffers, and fragments that cannot be freed."""
        stuck = self.constants("fragmentation") * self._cached_bytes(stage)
        return self._tensors(stage)[0] | {"runtime": stuck + self.constants("runtime_gib") * GIB}

    def _torch_memory(self) -> dict[str, Num]:
        """The allocator gives its cache back rather than fail, so that stops at the capacity."""
        base = self.constants("allocator_base_gib", *self.job.conventions.runtime) * GIB
        allocated, reserved = [], []
        for stage in self.workload.partition.representatives:
            used, cached = total(self._tensors(stage)[0].values()), self._cached_bytes(stage) + base
            allocated.append(masked(used, stage.weight > 0))
            reserved.append(masked(used + cached, stage.weight > 0))
        most, wanted = largest(allocated), minimum(largest(reserved), self.system.gpu.memory_bytes)
        return {"allocated_bytes": most, "reserved_bytes": maximum(wanted, most)}

    def params(self, stage: Stage) -> Num:
        def held(work: BlockWork) -> Num:
            if work.tables:
                return sum(x.count_params(1) for x in work.block.layers) / work.plan.mp.size
            return total(layer.dense.params + layer.experts.params for layer in work.layers)

        return total(map(scale, map(held, self.workload.blocks), stage.repeats))

    def columns(self) -> dict[str, Num]:
        job, estimate, sample = self.job, self.steps[0].estimate, self.job.sample
        step_s, gpu, devices = estimate.step_time_s, job.system.gpu, job.system.num_devices
        samples_per_s = job.global_batch / step_s
        columns = {
            "global_batch": job.global_batch,
            "step_time_s": step_s,
            "samples_per_s": samples_per_s,
            "mfu": _flops(job) / (devices * gpu.peak_flops(job.task.precision)) * samples_per_s,
            "exposed_comm_s": estimate.exposed_comm_s,
            "bubble_s": estimate.bubble_s,
            "fits": self.peak_memory_bytes <= gpu.memory_bytes,
            "peak_memory_bytes": self.peak_memory_bytes,
            **self._torch_memory(),
            "capacity_bytes": gpu.memory_bytes,
        }
        length = sample.seq_len if job.model.is_language_model else 1
        if job.model.is_language_model:
            columns["tokens_per_s"] = samples_per_s * length
        if "input_seconds" in job.model.sample and "speech" in (sample.source, sample.target):
            audio_s = sample.input_seconds if sample.source == "speech" else sample.output_seconds
            columns["real_time_factor"] = step_s / audio_s
        columns |= self.running_costs(step_s)
        if (tokens := job.task.train_tokens) is not None:
            columns |= _whole_run(columns, tokens / (job.global_batch * length), devices)
        return columns

    def warnings(self, figures: Mapping[str, Any]) -> Iterable[str]:
        return warnings(self.job, self.cost_model, figures)

    def finish(self, shared: dict[str, Any]) -> Result:
        return Result(
            **shared,
            task=self.task.type,
            precision=self.task.precision,
            layout=_layout(self.job),
            step_time_range_s=self.likely_range(job_kind(self.job), shared["step_time_s"]),
            verdict=diagnosis.verdict(shared["peak_memory_bytes"], shared["capacity_bytes"]),
        )


def _flops(job: Job) -> Num:
    """Useful FLOPs of a sample: causal attention counts half, recomputation not at all."""
    return total(
        scale(block_flops(block, job.sample), job.passes(block))
        * (block.repeat * (1 + gradients.backward + gradients.weights))
        for block, gradients in job.gradients
    )


def job_kind(job: Job) -> str:
    """The kind of measured run whose errors apply to a job."""
    if job.model.has_tables:
        return "dlrm"
    if not job.model.is_llm:
        return "vit"
    return "moe" if job.model.experts else "dense"


def _whole_run(step: dict[str, Num], steps: Num, devices: Num) -> dict[str, Num]:
    hours = step["step_time_s"] * (steps / 3600)
    run = {"days": hours / 24, "gpu_hours": hours * devices}
    if "dollars_per_step" in step:
        run["dollars"] = step["dollars_per_step"] * steps
    if "energy_per_step_j" in step:
        run["energy_kwh"] = step["energy_per_step_j"] * (steps / 3.6e6)
    return run


def _layout(job: Job) -> dict[str, Any]:
    task, layout = job.task, job.layout
    batch = {"micro_batch": layout.main.micro_batch, "microbatches": layout.microbatches}
    if task.has_strategies:
        levels = {group: zip(*task.strategy(group)[:2], strict=True) for group in LAYER_GROUPS}
        written = {name: " x ".join(f"{s} {n}" for s, n in each) for name, each in levels.items()}
        return {name: text for name, text in written.items() if text} | _whole(batch)
    degrees = {key: getattr(job.degrees, key) for key in ("tp", "cp", "pp", "dp", "ep", "etp")}
    chosen = {"zero": task.zero, "recompute": task.recompute}
    return _whole({**degrees, "vpp": layout.vpp, **batch}) | chosen


def _whole(values: dict[str, Num]) -> dict[str, Any]:
    return {key: integer(value) for key, value in values.items()}
