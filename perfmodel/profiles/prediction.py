"""What a job predicts for the very steps that a trace holds, in a profiler's terms."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import integer, scalar
from perfmodel.costs.base import CostModel
from perfmodel.costs.traced import kind_of
from perfmodel.engine.estimate import Estimate
from perfmodel.errors import ConfigError
from perfmodel.operations import Collective, Gemm, Kernel
from perfmodel.parallel.stages import Stage
from perfmodel.profiles.names import StepLoad
from perfmodel.profiles.recording import Recording
from perfmodel.profiles.sized import Timed, timed_gemms
from perfmodel.program import operations
from perfmodel.results.breakdown import WeightedStep, entries, mean, waits_s
from perfmodel.results.evaluation import step_time_s
from perfmodel.tasks.case import Case
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.step import Load
from perfmodel.tasks.training.metrics import Training

_SHAPED = 0.9  # of the matmuls' time: with shapes for this much, their FLOPs are known
_FLOPS_RATIO = 1.2  # padding and uneven routing stay within this; another batch or layout does not
_COMMUNICATES = 0.02  # of the compute time
_TIME_RATIO = 2.5  # kernels further than this from their prediction are of another job


class Priced(NamedTuple):
    op: Kernel
    runs: float  # in a step
    each_s: float  # on a GPU that waits for no slower one


@dataclass(frozen=True, eq=False)
class Prediction:
    case: Case
    trace: Recording

    @cached_property
    def steps(self) -> Sequence[WeightedStep]:
        """The loads that a serving engine recorded; without any, the job's own mean step."""
        case, loads = self.case, self.trace.loads
        evaluation, pooled = case.evaluation, getattr(case.task, "prefill_gpus", None)
        if pooled or not isinstance(evaluation, Serving | Training):
            raise ConfigError(
                f"{self.trace.path}: a trace is of one phase, and the task has several; give that "
                "phase alone, as a training task, or as a serving task with mode prefill or decode"
            )
        if not loads:
            return case.checked().steps
        if not isinstance(evaluation, Serving):
            raise ConfigError(
                f"{self.trace.path}: is of a serving engine, and the task is not; give a serving "
                "task, as by --set task.engine=vllm"
            )
        case.checked()
        if case.replayed:  # the trace says what its steps held, so no requests are replayed
            configs = case.model, case.system, evaluation.stand_in
            evaluation = Serving(*configs, case.cost_model, case.constants)
        return [WeightedStep(_estimate(evaluation, x), share) for x, share in _pooled(loads)]

    @property
    def cost(self) -> CostModel:
        return self.steps[0].estimate.uncontended.cost

    @property
    def pipelined(self) -> bool:
        return integer(self.steps[0].estimate.stages) > 1

    def _stage(self, step: Estimate) -> Stage:
        """Return the pipeline stage of the rank that was profiled."""
        if not self.pipelined:
            return step.representatives[0]
        axis = step.workload.layout.pp.axes[0]
        index = (self.trace.rank or 0) // integer(axis.stride) % integer(axis.size)
        return step.workload.partition.stages[index]

    @cached_property
    def kernels(self) -> list[Priced]:
        found, jitter = [], scalar(self.cost.calibrated.jitter)
        for step, share in self.steps:
            runs: dict[Kernel, float] = defaultdict(float)
            for _, (program, repeats) in step.repeats(self._stage(step)):
                for run in operations(program):
                    if isinstance(run.op, Kernel):
                        runs[run.op] += scalar(run.times * repeats * share)
            timed = ((op, count, scalar(step.op_times.time_s(op))) for op, count in runs.items())
            found += [Priced(op, n, each_s / jitter) for op, n, each_s in timed if n * each_s > 0]
        return found

    def placed(self, seen: Collective) -> Collective:
        """Return a profiled collective as the job runs it: the job knows its library, and where
        its ranks lie. Of several of its kind and ranks, the nearest in size is taken."""
        alike = [
            op
            for _, op, _, _ in entries(self.steps)
            if isinstance(op, Collective)
            and (op.kind, integer(op.group.size)) == (seen.kind, seen.group.size)
        ]

        def distance(op: Collective) -> tuple[bool, float]:
            elsewhere = integer(op.group.axes[0].stride) != seen.group.axes[0].stride
            return elsewhere, abs(math.log(scalar(op.size_bytes / seen.size_bytes)))

        return replace(min(alike, key=distance, default=seen), size_bytes=seen.size_bytes)

    @property
    def step_time_s(self) -> float:
        return scalar(step_time_s(self.steps))

    @cached_property
    def idle_s(self) -> float:
        waits = waits_s(self.steps)
        return sum(max(scalar(waits[name]), 0.0) for name in ("host", "input"))

    @cached_property
    def breakdown_s(self) -> dict[str, float]:
        """A rank waits for slower ranks and for other stages inside its collectives."""
        parts_s: dict[str, float] = defaultdict(float)
        for op, runs, each_s in self.kernels:
            parts_s[part_of(kind_of(op))] += runs * each_s
        copies_s = scalar(mean(self.steps, lambda step: step.exposed_s("offload")))
        waited_s = self.step_time_s - sum(parts_s.values()) - copies_s - self.idle_s
        waited_s *= waited_s > 1e-9 * self.step_time_s
        return parts_s | {
            "exposed communication": waited_s,
            "copies": copies_s,
            "idle": self.idle_s,
        }

    def mismatches(self) -> Iterator[str]:
        """Yield each sign that the trace is not of this job."""
        trace, first = self.trace, self.steps[0].estimate
        yield from trace.other_gpu(self.case.system.gpu)
        world = integer(first.workload.layout.world)
        if trace.world_size not in (None, world, self.case.system.num_devices):
            yield f"it ran on {trace.world_size:,} ranks, and the job has {world:,}"
        if not first.domains and trace.launched.comm_s > _COMMUNICATES * trace.launched.compute_s:
            yield "it runs collectives, and the job has none; check its degrees"
        hint = "check the model, the batch, the lengths, the degrees, recomputation and --steps"
        gemms, own = timed_gemms(trace), trace.launched
        if sum(x.time_s for x in gemms) >= _SHAPED * own.compute_by_kind_s.get("gemm", math.inf):
            flops = sum(x.runs * scalar(x.op.flops) for x in gemms if isinstance(x.op, Gemm))
            counted = sum(n * scalar(op.flops) for op, n, _ in self.kernels if isinstance(op, Gemm))
            if not 1 / _FLOPS_RATIO < (ratio := flops / max(counted, 1)) < _FLOPS_RATIO:
                yield f"its matmuls do {ratio:.3g} times the FLOPs of the job's; {hint}"
            return
        ratio = own.compute_s / sum(runs * each_s for _, runs, each_s in self.kernels)
        if not 1 / _TIME_RATIO < ratio < _TIME_RATIO:
            yield f"its kernels take {ratio:.3g} times as long as the job's; {hint}"

    def doubts(self) -> Iterator[str]:
        """Yield what makes the comparison less sure."""
        if len(self.steps) > 1 and not self.trace.loads:
            yield (
                "it does not say what its steps held, so it is compared with the job's mean step; "
                "if it holds one phase, set task.mode to prefill or decode"
            )
        if any(load.requests and load.context is None for load in self.trace.loads):
            yield "it does not give its requests' lengths, so input_len and output_len do"
        if (gemms := timed_gemms(self.trace)) and (unlike := self._unlike(gemms)):
            yield (
                f"the job has no GEMM of shape {unlike[0].op.shape[1:]}, nor most of its others; "
                "check the model, micro_batch, the lengths and tp"
            )
        if self.pipelined:
            stage = integer(self._stage(self.steps[0].estimate).index)
            yield f"rank {self.trace.rank or 0} is taken to be on pipeline stage {stage}"

    def _unlike(self, gemms: list[Timed]) -> list[Timed]:
        """Return the GEMMs that the job lacks, if they are most of them by time. In serving the
        rows vary from step to step, so only the weights' sizes count."""
        serves = isinstance(self.case.evaluation, Serving)

        def sizes(op: Gemm | Collective) -> tuple[int, ...]:
            return tuple(sorted(map(integer, op.shape[2 if serves else 1 :])))

        own = {sizes(op) for op, _, _ in self.kernels if isinstance(op, Gemm)}
        unlike = [x for x in gemms if sizes(x.op) not in own]
        return unlike * (2 * sum(x.time_s for x in unlike) > sum(x.time_s for x in gemms))


def part_of(kind: str) -> str:
    """Return the part of a step that a kind of kernel counts in."""
    family, _, own = kind.partition(".")
    return own if family == "memory" else family


def _pooled(loads: Sequence[StepLoad]) -> Iterator[tuple[StepLoad, float]]:
    """Yield the mean and the share of each set of steps whose sizes are within a factor of 1.4."""
    alike: dict[tuple[int, ...], list[StepLoad]] = defaultdict(list)
    for load in loads:
        sizes = load.requests, load.prompt_tokens
        alike[tuple(math.ceil(2 * math.log2(1 + x)) for x in sizes)].append(load)
    for members in alike.values():
        means = np.array(members, float).mean(axis=0).tolist()
        load = StepLoad._make(None if math.isnan(x) else x for x in means)
        yield load, len(members) / len(loads)


def _estimate(served: Serving, load: StepLoad) -> Estimate:
    """Each attention rank is taken to hold what the profiled one did."""
    ranks = served.deployment.task.dp
    held = Load(
        served.deployment,
        served.constants,
        requests=load.requests * ranks,
        queries=load.queries,
        prompt_tokens=load.prompt_tokens,
        prompt_ranks=ranks,
        context=load.context,
        position=load.position,
    )
    name = "decode" if not load.prompt_tokens else "mixed" if load.requests else "prefill"
    return served.prioritised(served.estimate(name, held))
