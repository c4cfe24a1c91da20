"""An RL task, evaluated. A step is one round of generating and updating; a sample is a response."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from perfmodel.arrays import GIB, Mask, Num, integer, largest, maximum, scalar, total
from perfmodel.constants import Constants
from perfmodel.costs.power import ChipPower
from perfmodel.costs.traced import other_gpus
from perfmodel.lazy import cached_property
from perfmodel.lowering.constraints import Rule
from perfmodel.parallel.stages import Stage
from perfmodel.results import diagnosis, ranges
from perfmodel.results.bill import Bill, power_warnings
from perfmodel.results.breakdown import Domain, WeightedStep
from perfmodel.results.builder import ResultBuilder, likely_range
from perfmodel.results.evaluation import OF_A_RUN, RANGED, step_time_s
from perfmodel.systems.cluster import System
from perfmodel.tasks.phases.graph import JobPhase, PhaseGraph, named
from perfmodel.tasks.phases.pools import DevicePool, joint_bill, kinds_of, peak_flops
from perfmodel.tasks.rl.config import RLTask
from perfmodel.tasks.rl.job import RLJob
from perfmodel.tasks.rl.result import PhaseReport, RLResult
from perfmodel.tasks.rl.rollout import Rollout
from perfmodel.tasks.rl.step import TrainerPhases, step_graph
from perfmodel.tasks.rl.trainer import Trainer, TrainerCase
from perfmodel.tasks.rl.transfers import WeightSync
from perfmodel.tasks.rl.words import bottleneck, layout, warnings

_SUMMED = ("bytes", "time_s", "exposed_s")
_VERDICTS = ("fits", "marginal", "does not fit")


class Reinforcement(ResultBuilder[RLTask]):
    """Its one workload, and so its stages and its timeline, are an optimizer step's."""

    time_figure, keeps_margin = "step_time_s", False

    @cached_property
    def job(self) -> RLJob:
        return RLJob(self.model, self.system, self.given)

    @property
    def task(self) -> RLTask:
        return self.given

    @property
    def device_pools(self) -> Sequence[DevicePool]:
        return list(dict.fromkeys(self.job.pools))

    @cached_property
    def trainer(self) -> Trainer:
        return Trainer(self.job, self.job.update_task, self.cost_model, self.constants)

    @cached_property
    def training(self) -> TrainerPhases:
        return TrainerPhases(WeightSync(self.trainer), self.constants)

    @cached_property
    def rollout(self) -> Rollout:
        beside_bytes = self.training.beside_engine_bytes if self.given.colocated else 0.0
        return Rollout(self.job, self.cost_model, self.constants, beside_bytes)

    @cached_property
    def graph(self) -> PhaseGraph:
        return step_graph(self.training, self.rollout)

    def under(self, constants: Constants) -> Self:
        """Return the same cases at the same prices, with other values of RL's own constants."""
        other = replace(self, constants=constants)
        other.job, other.trainer, other.rollout = self.job, self.trainer, self.rollout
        other.training = replace(self.training, constants=constants)
        return other

    def columns_under(self, batch: Constants) -> dict[str, Num]:
        """Only RL's own constants, which scale its phases, can be batched."""
        own = {name: x for name, x in batch.values.items() if name.startswith("rl.")}
        step_s = self.under(self.constants.updated(own)).times()["step_time_s"]
        return {"step_time_s": step_s, "samples_per_s": 1 / step_s, "tokens_per_s": 1 / step_s}

    def rules(self) -> Iterator[Rule]:
        yield from self.job.rules()
        engines = Rollout(self.job, self.cost_model, self.constants).engines
        yield from named("in rollout", engines.rules())
        yield from named("in train", self.trainer.update.rules())
        for name, case in (
            ("reference", self.trainer.reference),
            ("critic", self.trainer.critic_update),
        ):
            if case and case.model is not self.model:
                yield from named(f"in train, for the {name}", case.rules())

    def launch_rules(self, given: Collection[str] = ()) -> Iterator[Rule]:
        return named("in rollout", self.rollout.engines.launch_rules())

    @property
    def plain_steps(self) -> Sequence[WeightedStep]:
        return self.trainer.update.plain_steps

    @property
    def placed_system(self) -> System:
        return self.trainer.update.placed_system

    def memory(self, stage: Stage) -> dict[str, Num]:
        return self.trainer.update.memory(stage)

    def params(self, stage: Stage) -> Num:
        return self.trainer.update.params(stage)

    # Figures

    @property
    def machines(self) -> Sequence[System]:
        return kinds_of(self.device_pools)

    @cached_property
    def bill(self) -> Bill:
        return joint_bill(self.device_pools)

    @property
    def _placed(self) -> list[JobPhase]:
        return [phase for phase in self.graph.phases if phase.pools]

    def _fullness(self, phase: JobPhase) -> Num:
        return self.graph.peak_bytes(phase) / phase.pools[0].system.gpu.memory_bytes

    @cached_property
    def _fullest_phase(self) -> JobPhase:
        """An engine takes all that it is offered, so it is the tightest only if it fails."""
        ranks = {
            x.name: (self.verdict(x) == _VERDICTS[-1], x.name != "rollout") for x in self._placed
        }
        return max(self._placed, key=lambda x: (*ranks[x.name], self._fullness(x)))

    @property
    def peak_memory_bytes(self) -> Num:
        return self.graph.peak_bytes(self._fullest_phase)

    @property
    def fullness(self) -> float:
        """The share of its GPU that the tightest phase needs."""
        return scalar(self._fullness(self._fullest_phase))

    def verdict(self, phase: JobPhase) -> str:
        verdict = diagnosis.verdict(scalar(self._fullness(phase)), 1.0)
        if phase.name != "rollout":
            return verdict
        return "fits" if self.rollout.starts and verdict != _VERDICTS[-1] else _VERDICTS[-1]

    @property
    def host_bytes(self) -> Num:
        """What each of the trainer's GPUs keeps on its host."""
        trainer, job = self.trainer, self.job
        cases = (case for case in (trainer.update, trainer.critic_update) if case)
        held = [case.host_bytes for case in cases]
        held += self.training.trained_state.values() if job.offloads else ()
        held += self.training.state.get("reference", {}).values()
        sleeps_there = trainer.has_adapters and job.task.colocated
        return total(held) + self.rollout.weights_bytes * sleeps_there

    @property
    def fits_host(self) -> Mask:
        room_gib = self.system.host_memory_gib
        return room_gib is None or self.host_bytes <= room_gib * GIB

    @property
    def idle_gpus(self) -> Num:
        """Those of a separate pool that are too few for another replica."""
        return 0 if self.given.colocated else self.rollout.engines.idle_gpus

    @property
    def rollout_asleep_bytes(self) -> Num:
        """What a colocated engine keeps while the trainer works."""
        engines = Rollout(self.job, self.cost_model, self.constants)
        return engines.asleep_bytes if self.given.colocated else 0.0

    @property
    def overlapped_s(self) -> Num:
        """The step of two pools that took turns, if they overlapped instead."""
        graph = self.graph
        synced_s, rollout_s = graph["weight_sync"].time_s, graph["rollout"].time_s
        return largest([synced_s + rollout_s, graph.time_s - rollout_s])

    def waiting_share(self) -> Num:
        """Return the share of the GPUs' time that they wait for another pool, or for rewards."""
        graph = self.graph
        busy_s = total(graph.busy_s(pool) * pool.system.num_devices for pool in graph.pools)
        return 1 - busy_s / (graph.time_s * self.system.num_devices)

    def times(self) -> dict[str, Num]:
        """Return the columns that are a step's time and its phases'."""
        phases = {f"phase_s.{phase.name}": phase.time_s for phase in self.graph.phases}
        return {"step_time_s": self.graph.time_s, **phases}

    def columns(self) -> dict[str, Num]:
        task, times, fullest = self.given, self.times(), self._fullest_phase
        step_s = times["step_time_s"]
        samples_per_s = task.samples_per_step / step_s
        found = {
            "global_batch": task.samples_per_step,
            "step_time_s": step_s,
            "samples_per_s": samples_per_s,
            "tokens_per_s": samples_per_s * (task.input_len + task.output_len),
            "mfu": self._flops() / (step_s * peak_flops(self.device_pools, self.mfu_precision)),
            "waiting_share": self.waiting_share(),
            "fits": bool(self.graph.fits and self.rollout.starts and self.fits_host),
            "peak_memory_bytes": self.peak_memory_bytes,
            "capacity_bytes": fullest.pools[0].system.gpu.memory_bytes,
            "host_memory_bytes": self.host_bytes,
            "idle_gpus": self.idle_gpus,
            **self.running_costs(step_s),
        }
        found |= self._whole_run(found) | self.machine_costs()
        return found | times | self.ranged("rl", found)

    @property
    def mfu_precision(self) -> str:
        return self.trainer.update.mfu_precision

    def _flops(self) -> Num:
        """Return a step's useful FLOPs. Generating a sample counts as a forward pass over it."""
        passes = [
            (x.case, x.steps) for x in self.training.phases if isinstance(x.case, TrainerCase)
        ]
        return total(
            case.step_flops * steps for case, steps in [*passes, (self.trainer.logprob, 1)]
        )

    def power_share(self, step_s: Num) -> Num:
        """Return the share of their full load that the GPUs draw. They idle between cases."""
        chips = [ChipPower(pool.system, self.constants) for pool in self.device_pools]
        idle_w = total(chip.system.num_devices * chip.idle_w for chip in chips)
        full_w = total(chip.system.num_devices * chip.full_w for chip in chips)
        drawn_w = idle_w + total(map(self._working_j, self._placed)) / step_s
        return drawn_w / maximum(full_w, 1e-30)

    def _working_j(self, phase: JobPhase) -> Num:
        """Return what a phase's GPUs draw above idling."""
        if (case := phase.case) is None:
            return 0.0
        copies = self.rollout.engines.deployment.replicas if phase.name == "rollout" else 1
        above_w = case.power_share(step_time_s(case.steps)) * case.chip.full_w - case.chip.idle_w
        return above_w * copies * case.system.num_devices * (phase.time_s - phase.extra_s)

    def _whole_run(self, step: Mapping[str, Num]) -> dict[str, Num]:
        if (steps := self.given.steps) is None:
            return {}
        hours = step["step_time_s"] * steps / 3600
        run = {"days": hours / 24, "gpu_hours": hours * self.system.num_devices}
        if "dollars_per_step" in step:
            run["dollars"] = step["dollars_per_step"] * steps
        if "energy_per_step_j" in step:
            run["energy_kwh"] = step["energy_per_step_j"] * steps / 3.6e6
        if "carbon_per_step_g" in step:
            run["carbon_kg"] = step["carbon_per_step_g"] * steps / 1e3
        return run

    def ranged(self, kind: str, columns: Mapping[str, Num]) -> dict[str, Num]:
        """Too few runs are measured to tell one RL job's doubt from another's."""
        ratios = ranges.likely_ratios(kind, 1.0, self.machines, self.constants)
        return ranges.ends(columns, RANGED, *ratios) if self.cost_model.has_range else {}

    # The result

    def warnings(self, figures: Mapping[str, Any]) -> Iterable[str]:
        failing = [x for x in self._placed if self.verdict(x) == _VERDICTS[-1]]
        return warnings(self.graph, failing, self.rollout, figures)

    def critical_path(self) -> list[JobPhase]:
        """Return the phases that follow each other without a gap to the step's end."""
        graph, path, end_s = self.graph, list[JobPhase](), self.graph.time_s
        for phase in reversed(graph.phases):
            if graph.intervals[phase.name].end_s == end_s:
                path, end_s = [phase, *path], graph.intervals[phase.name].start_s
        return path

    def parts_s(self) -> dict[str, Num]:
        """Return the phases that the step waits for. They add up to it."""
        return {phase.name: phase.time_s for phase in self.critical_path()}

    def _memory_bytes(self, phase: JobPhase) -> dict[str, float]:
        beside = {name: scalar(size) for name, size in self.graph.beside(phase).items() if size}
        own_bytes = scalar(self.graph.peak_bytes(phase)) - sum(beside.values())
        own = {"weights": own_bytes} if own_bytes >= 1 else {}
        if phase.name == "rollout":
            own = self.rollout.memory_bytes
        elif phase.case is not None:
            own = {name: scalar(size) for name, size in phase.case.fullest[1].items()}
            own["weights"] += own_bytes - sum(own.values())
        return own | beside

    def _report(self, phase: JobPhase) -> PhaseReport:
        start_s, end_s = map(scalar, self.graph.intervals[phase.name])
        if not phase.pools:
            return PhaseReport((), start_s, end_s, {}, 0.0, "fits")
        pools, gpu = tuple(pool.name for pool in phase.pools), phase.pools[0].system.gpu
        sizes = self._memory_bytes(phase), scalar(gpu.memory_bytes)
        return PhaseReport(pools, start_s, end_s, *sizes, self.verdict(phase))

    @cached_property
    def _traffic(self) -> dict[str, Domain]:
        """The trainer's, over all its phases."""
        found = {k: replace(x, bytes=0, time_s=0, exposed_s=0) for k, x in self._domains.items()}
        for phase in self.training.phases:
            for name, each in phase.case._domains.items() if phase.case else ():
                if (so_far := found.get(name)) is not None:
                    sums = {x: getattr(so_far, x) + phase.steps * getattr(each, x) for x in _SUMMED}
                    found[name] = replace(so_far, **sums)
        return found

    def operations(self) -> list[dict[str, Any]]:
        """Return every case's operations, as often as one GPU runs them, with `pass` its phase."""
        rows = []
        for phase in self.graph.phases:
            steps = scalar(self.rollout.steps if phase.name == "rollout" else phase.steps)
            for row in phase.case.operations() if phase.case else ():
                totals = {key: row[key] * steps for key in ("count", "time_s")}
                rows.append(row | totals | {"pass": f"{phase.name} {row['pass']}"})
        return rows

    def result(self, later: Callable[[], list[str]] = list) -> RLResult:
        columns = {name: scalar(value) for name, value in self.columns().items()}
        fits = bool(columns["fits"])
        figures: dict[str, Any] = {
            name: value
            for name, value in columns.items()
            if "." not in name and (fits or name not in OF_A_RUN)
        }
        figures |= {"fits": fits, **{x: round(figures[x]) for x in ("global_batch", "idle_gpus")}}

        def all_warnings() -> list[str]:
            found = [*self.warnings(figures), *ranges.extrapolations(*self.machines)]
            found += power_warnings(self.machines, self.constants)
            for system in self.machines:
                found += other_gpus(self.constants, system.gpu)
            found += [*diagnosis.unread_graph(self.system), *later()]
            return list(dict.fromkeys(found))

        return self.finish(figures | {"warnings": all_warnings})

    def finish(self, shared: dict[str, Any]) -> RLResult:
        update, graph = self.trainer.update, self.graph
        phases = {phase.name: self._report(phase) for phase in graph.phases}
        phase_s = {phase.name: scalar(phase.time_s) for phase in graph.phases}
        path_s = {name: phase_s[name] for name in self.parts_s()}
        memory = phases[self._fullest_phase.name].memory_bytes
        verdict = max((each.verdict for each in phases.values()), key=_VERDICTS.index)
        allocated = sum(size for name, size in memory.items() if "runtime" not in name)
        return RLResult(
            **shared,
            model=self.model.name,
            system=self.system.name or self.system.gpu.name,
            task="rl",
            cost_model=self.cost_model.name,
            framework=self.given.framework,
            precision=update.task.precision,
            num_devices=integer(self.system.num_devices),
            layout=layout(self.trainer, self.rollout),
            params=self.model.params,
            active_params=self.model.active_params,
            params_per_device=scalar(
                largest(map(self.params, self.workload.partition.representatives))
            ),
            step_time_range_s=likely_range(shared, "step_time_s"),
            mfu_precision=self.mfu_precision,
            mfu_peak_flops=scalar(self.system.gpu.peak_flops(self.mfu_precision)),
            bottleneck=bottleneck(graph, path_s, self.rollout),
            serialized_s=phase_s,
            modules_s={},
            breakdown_s=path_s,
            domains=self._traffic,
            exposed_comm_s=sum(each.exposed_s for each in self._traffic.values()),
            verdict=verdict if shared["fits"] else _VERDICTS[-1],
            memory_bytes=memory,
            allocated_bytes=allocated,
            reserved_bytes=allocated,
            details=self,
            phase_s=phase_s,
            phases=phases,
        )
