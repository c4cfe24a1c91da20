"""A task that runs in steps, evaluated: as columns for a batch, or as a Result for one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from perfmodel.arrays import Num, maximum, scalar, total
from perfmodel.parallel.qos import Qos
from perfmodel.tasks import verdicts
from perfmodel.tasks.breakdown import (
    KERNELS,
    Tally,
    domain_groups,
    operation_rows,
    tally,
    with_idle,
)
from perfmodel.tasks.config import LAYER_GROUPS
from perfmodel.tasks.estimate import Estimate
from perfmodel.tasks.job import Job, has_experts, has_tables, is_language_model
from perfmodel.tasks.notes import warnings
from perfmodel.tasks.pipeline import Stage, all_chunks, merged
from perfmodel.tasks.priorities import DOMAINS, choose_qos, comm_domains, with_qos
from perfmodel.tasks.result import Details, Result, StageReport
from perfmodel.tasks.rules import Rule, rules
from perfmodel.tasks.schedule import COMPUTE
from perfmodel.tasks.timeline import timeline

IDLE_POWER = 0.2  # of TDP, drawn by a GPU that waits with its clocks up (H100: 120-150 W of 700)


@dataclass(eq=False)
class Stepped:
    plain: Estimate  # without QoS

    @property
    def job(self) -> Job:
        return self.plain.job

    def rules(self) -> Iterator[Rule]:
        return rules(self.job)

    @cached_property
    def qos(self) -> Qos | None:
        return choose_qos(self.plain, self.job.task.qos) if self.job.task.qos else None

    @cached_property
    def estimate(self) -> Estimate:
        return with_qos(self.plain, self.qos) if self.qos else self.plain

    def columns(self) -> dict[str, Num]:
        """The result's scalar fields. Those that the inputs do not determine are left out."""
        job, estimate = self.job, self.estimate
        step_s, gpu, devices = estimate.step_time_s, job.system.gpu, job.system.num_devices
        steps_per_s = 1 / step_s
        columns = {
            "global_batch": job.global_batch,
            "step_time_s": step_s,
            "samples_per_s": job.global_batch * steps_per_s,
            "mfu": estimate.model_flops
            / (devices * gpu.peak_flops(job.task.precision))
            * steps_per_s,
            "exposed_comm_s": estimate.exposed_comm_s,
            "bubble_s": estimate.bubble_s,
            "fits": estimate.peak_memory_bytes <= gpu.memory_bytes,
            "peak_memory_bytes": estimate.peak_memory_bytes,
            "allocated_bytes": estimate.allocated_bytes,
            "reserved_bytes": estimate.reserved_bytes,
            "capacity_bytes": gpu.memory_bytes,
        }
        tokens = job.global_batch * (job.sample.seq_len if is_language_model(job.model) else 1)
        if is_language_model(job.model):
            columns["tokens_per_s"] = tokens * steps_per_s
        if "input_seconds" in job.model.sample and "speech" in (
            job.sample.source,
            job.sample.target,
        ):
            heard = job.sample.source == "speech"
            audio_s = job.sample.input_seconds if heard else job.sample.output_seconds
            columns["real_time_factor"] = step_s / audio_s
        if (price := job.system.price_per_gpu_hour) is not None:
            columns["dollars_per_step"] = step_s * (devices * price / 3600)
        if gpu.tdp_w is not None:
            waits = (estimate.exposed_comm_s, estimate.bubble_s, estimate.exposed_s("host"))
            busy_s = maximum(estimate.device_s - total(waits), 0)
            drawn_s = IDLE_POWER * step_s + (1 - IDLE_POWER) * busy_s
            columns["energy_per_step_j"] = drawn_s * (devices * gpu.tdp_w)
        if job.task.train_tokens is not None:
            columns |= _whole_run(columns, job.task.train_tokens / tokens, devices)
        return columns

    def result(self) -> Result:
        job, estimate = self.job, self.estimate
        figures: dict[str, Any] = {name: scalar(value) for name, value in self.columns().items()}
        figures |= {"fits": bool(figures["fits"]), "global_batch": round(figures["global_batch"])}
        counted = tally(estimate)
        breakdown_s = self._breakdown_s(counted)
        stages = list(zip(estimate.stages, estimate.memories, strict=True))
        fullest, memory = max(stages, key=lambda pair: scalar(pair[1].peak_bytes))
        low_s, high_s = verdicts.likely_range(
            job_kind(job), figures["step_time_s"], estimate.constants
        )
        calibrated = estimate.cost_model == "calibrated"
        return Result(
            **figures,
            model=job.model.name,
            system=job.system.name or job.system.gpu.name,
            task=job.task.type,
            cost_model=estimate.cost_model,
            framework=job.conventions.name,
            precision=job.task.precision,
            num_devices=job.system.num_devices,
            layout=_layout(job),
            params=job.model.params,
            active_params=job.model.active_params,
            params_per_device=self._params(fullest),
            step_time_range_s=(scalar(low_s), scalar(high_s)) if calibrated else None,
            bottleneck=verdicts.bottleneck(breakdown_s, counted.domains),
            serialized_s=with_idle(counted.serialized_s, breakdown_s),
            breakdown_s=breakdown_s,
            modules_s=self._modules_s(),
            domains=counted.domains,
            input_stall_s=breakdown_s.get("input", 0.0),
            shard_imbalance=self._imbalance(),
            qos=self._qos_report(),
            verdict=verdicts.verdict(figures["peak_memory_bytes"], figures["capacity_bytes"]),
            memory_bytes=memory.itemised(),
            warnings=list(warnings(estimate, figures)),
            details=self._details(counted),
        )

    def _details(self, counted: Tally) -> Details:
        job, estimate = self.job, self.estimate
        return Details(
            job.model,
            job.system,
            job.task,
            domain_groups(job),
            operations=lambda: operation_rows(counted, estimate.pricing),
            timeline=lambda: timeline(estimate),
            stages=self._stages,
            comm_domains=lambda: comm_domains(estimate, counted.domains),
            qos=self.qos,
        )

    def _breakdown_s(self, counted: Tally) -> dict[str, float]:
        estimate = self.estimate
        parts = {
            **{name: counted.serialized_s[name] for name in KERNELS},
            **{name: domain.exposed_s for name, domain in counted.domains.items()},
            "host": scalar(estimate.exposed_s("host")),
            "bubble": scalar(estimate.bubble_s),
            "input": scalar(estimate.step_time_s - estimate.device_s),
        }
        return {name: time_s for name, time_s in parts.items() if time_s > 0}

    def _modules_s(self) -> dict[str, float]:
        """Each module's passes over a step, walked alone and summed over the stages."""
        programs, scheduler = self.estimate.programs, self.estimate.scheduler
        times: dict[str, float] = {}
        for placed in programs.blocks:
            steps = [step for unit in placed.units for step in (*unit.forward, *unit.backward)]
            each_s = scheduler.walk(steps, {COMPUTE: 0.0})[COMPUTE]
            time_s = each_s * placed.block.repeat * placed.passes * self.job.layout.microbatches
            times[placed.block.name] = times.get(placed.block.name, 0.0) + scalar(time_s)
        return {name: time_s for name, time_s in times.items() if time_s}

    def _params(self, stage: Stage) -> float:
        held = 0.0
        for placed, repeats in zip(self.estimate.programs.blocks, stage.repeats, strict=True):
            dense = total(layer.dense.params + layer.experts.params for layer in placed.layers)
            whole = sum(layer.count_params(1) for layer in placed.block.layers)
            held += scalar(repeats * (whole / placed.plan.mp.size if placed.tables else dense))
        return held

    def _imbalance(self) -> float:
        blocks = [placed for placed in self.estimate.programs.blocks if placed.block.depth]
        worst = max(
            (scalar(each.imbalance) for placed in blocks for each in placed.layers), default=0
        )
        return round(max(worst, 0.0), 9)

    def _stages(self) -> list[StageReport]:
        estimate = self.estimate
        chunks = all_chunks(self.job, [placed.block for placed in estimate.programs.blocks])
        return [
            StageReport(
                scalar(stage.layers),
                self._params(stage),
                scalar(estimate.time_stage(stage).microbatch_s),
                estimate.memory(stage).itemised(),
            )
            for stage in map(merged, chunks)
        ]

    def _qos_report(self) -> dict[str, Any] | None:
        if not (qos := self.qos):
            return None
        return {
            "domains": {
                name: {
                    "sdma": qos.sdma_qos(name),
                    "roce": qos.roce_qos(name),
                    "hccl_config": qos.hccl_config(name),
                }
                for name in DOMAINS
            },
            "step_time_change_s": scalar(self.estimate.step_time_s - self.plain.step_time_s),
        }


def job_kind(job: Job) -> str:
    """The kind of measured run whose errors apply to a job."""
    if has_tables(job.model):
        return "dlrm"
    if not is_language_model(job.model):
        return "vit"
    return "moe" if has_experts(job.model) else "dense"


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
    return {key: round(scalar(value)) for key, value in values.items()}
