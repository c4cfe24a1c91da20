"""A serving task, evaluated: as columns for a batch, or as a ServingResult for one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from perfmodel.arrays import Num, scalar
from perfmodel.constants import Constants
from perfmodel.operations import DTYPE_BYTES, Group
from perfmodel.parallel.layout import ALONE
from perfmodel.parallel.qos import ParallelCommDomain
from perfmodel.parallel.ranks import rank_lists
from perfmodel.tasks import verdicts
from perfmodel.tasks.breakdown import Tally, operation_rows, with_idle
from perfmodel.tasks.pipeline import Stage
from perfmodel.tasks.priorities import DOMAINS
from perfmodel.tasks.result import Details, StageReport
from perfmodel.tasks.rules import Rule
from perfmodel.tasks.schedule import COMPUTE
from perfmodel.tasks.serving import accounts
from perfmodel.tasks.serving.cycle import Cycle
from perfmodel.tasks.serving.figures import cached_requests, columns
from perfmodel.tasks.serving.memory import cached
from perfmodel.tasks.serving.notes import warnings
from perfmodel.tasks.serving.result import ServingResult
from perfmodel.tasks.serving.rules import rules

_WHOLE = ("global_batch", "replicas", "max_batch")
_RANGED = ("ttft_ms", "tpot_ms", "e2e_s", "output_tokens_per_s")


@dataclass(eq=False)
class Served:
    cycle: Cycle

    def rules(self) -> Iterator[Rule]:
        return rules(self.cycle.deployment)

    def columns(self) -> dict[str, Num]:
        return columns(self.cycle)

    def result(self) -> ServingResult:
        cycle, deployment = self.cycle, self.cycle.deployment
        model, system, task = deployment.model, deployment.system, deployment.task
        figures: dict[str, Any] = {name: scalar(value) for name, value in self.columns().items()}
        figures |= {name: round(figures[name]) for name in _WHOLE}
        figures["fits"] = bool(figures["fits"])
        counted = accounts.tally(cycle, self._groups)
        breakdown_s = accounts.breakdown_s(cycle, counted)
        fullest = max(deployment.stages, key=lambda stage: sum(self._memory(stage).values()))
        memory = self._memory(fullest)
        allocated = sum(memory.values()) - memory["runtime"]
        room = scalar(cycle.budget.cache_bytes(fullest)[0])
        elements = sum(x.repeat * cached(x, deployment.longest, 1) for x in deployment.blocks)
        uneven = (scalar(layer.imbalance) for each in cycle.budget.placed[1:-1] for layer in each)
        return ServingResult(
            **figures,
            model=model.name,
            system=system.name or system.gpu.name,
            task=task.type,
            cost_model="calibrated",
            framework=task.engine,
            precision=task.weights,
            num_devices=system.num_devices,
            layout=self._layout(),
            params=model.params,
            active_params=model.active_params,
            params_per_device=scalar(cycle.budget.params(fullest)),
            step_time_range_s=_range(figures["step_time_s"], cycle.constants),
            bottleneck=verdicts.bottleneck(breakdown_s, counted.domains),
            serialized_s=with_idle(counted.serialized_s, breakdown_s),
            breakdown_s=breakdown_s,
            modules_s=self._modules_s(),
            domains=counted.domains,
            bubble_s=breakdown_s.get("bubble", 0.0),
            shard_imbalance=round(max([0.0, *uneven]), 9),
            verdict=self._verdict(figures),
            memory_bytes=memory,
            allocated_bytes=allocated,
            reserved_bytes=allocated + max(room - memory["kv_cache"], 0),
            warnings=list(warnings(cycle, figures)),
            details=self._details(counted),
            mode=task.mode,
            input_len=task.input_len,
            output_len=task.output_len,
            kv_cache=deployment.kv_dtype,
            ranges=self._ranges(figures),
            phases=accounts.phases(cycle),
            kv_bytes_per_request=scalar(elements) * DTYPE_BYTES[deployment.kv_dtype],
        )

    def _details(self, counted: Tally) -> Details:
        cycle, deployment = self.cycle, self.cycle.deployment
        return Details(
            deployment.model,
            deployment.system,
            deployment.task.model_copy(update={"kv_cache": deployment.kv_dtype}),
            self._groups,
            operations=lambda: operation_rows(counted, cycle.pricing),
            timeline=lambda: accounts.timeline(cycle),
            stages=self._stages,
            comm_domains=lambda: self._comm_domains(counted),
        )

    @cached_property
    def _groups(self) -> dict[str, Group]:
        deployment = self.cycle.deployment
        plan, alone = deployment.plan, dict.fromkeys(("cp", "emb"), ALONE)
        groups = {"tp": plan.tp, "ep": plan.ep, "etp": plan.etp, "dp": plan.dp}
        return groups | {"pp": deployment.pipeline} | alone

    def _memory(self, stage: Stage) -> dict[str, float]:
        parts = self.cycle.budget.itemised(stage, cached_requests(self.cycle))
        sizes = {name: scalar(size) for name, size in parts.items()}
        return {"weights": sizes["weights"], "gradients": 0.0, "optimizer": 0.0} | sizes

    def _verdict(self, figures: dict[str, Any]) -> str:
        """A cache that a queue keeps full is no close call."""
        if not figures["fits"]:
            return "does not fit"
        needed = (
            scalar(cached_requests(self.cycle)) if self.cycle.mode in ("static", "decode") else 1
        )
        budget = self.cycle.budget
        return "marginal" if budget.requests(budget.held_len) < 1.1 * needed else "fits"

    def _ranges(self, figures: dict[str, Any]) -> dict[str, tuple[float, float]]:
        ranges = {name: _range(figures[name], self.cycle.constants) for name in _RANGED}
        if self.cycle.mode in ("concurrency", "offline"):
            ranges["ttft_ms"] = figures["ttft_ms"] / 2, figures["ttft_ms"] * 2
        return ranges

    def _layout(self) -> dict[str, Any]:
        deployment = self.cycle.deployment
        task, degrees = deployment.task, deployment.degrees
        layout = {"tp": task.tp, "dp": task.dp, "ep": task.ep, "pp": task.pp}
        if task.dp > 1 or task.ep > 1:
            layout |= {key: round(getattr(degrees, key)) for key in ("attn_tp", "mlp_tp", "moe_tp")}
        switches = {key: True for key in ("enable_microbatch", "enable_eplb") if getattr(task, key)}
        return layout | {"replicas": round(scalar(deployment.replicas))} | switches

    def _modules_s(self) -> dict[str, float]:
        times: dict[str, float] = defaultdict(float)
        for step, share in accounts.shares(self.cycle):
            for block, repeat in zip(self.cycle.deployment.blocks, step.blocks, strict=True):
                times[block.name] += (
                    scalar(step.scheduler.run([repeat])[COMPUTE]) * block.repeat * share
                )
            times["draft"] += scalar(step.scheduler.run(step.drafting)[COMPUTE]) * share
        return {name: time_s for name, time_s in times.items() if time_s}

    def _stages(self) -> list[StageReport]:
        cycle, deployment = self.cycle, self.cycle.deployment
        return [
            StageReport(
                scalar(stage.layers),
                scalar(cycle.budget.params(stage)),
                sum(
                    scalar(step.scheduler.run(step.program(stage))[COMPUTE] / step.microbatches)
                    * share
                    for step, share in accounts.shares(cycle)
                ),
                self._memory(stage),
            )
            for stage in map(deployment.stage, range(deployment.task.pp))
        ]

    def _comm_domains(self, counted: Tally) -> list[ParallelCommDomain]:
        found = []
        for name in DOMAINS:
            ranks = rank_lists(replace(self._groups[name], world=self._groups["tp"].world))
            each = counted.domains.get(name)
            sent = each.bytes if each else 0.0
            unhidden = sent * each.exposed_s / each.time_s if each else 0.0
            found.append(ParallelCommDomain(name, ranks, len(ranks[0]), sent, unhidden))
        return found


def _range(value: float, constants: Constants) -> tuple[float, float]:
    low, high = verdicts.likely_range("serving", value, constants)
    return scalar(low), scalar(high)
