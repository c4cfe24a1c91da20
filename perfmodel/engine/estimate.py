"""The estimate of a step, for one layout or a batch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import takewhile
from operator import is_
from typing import Generic, NamedTuple, TypeVar

from perfmodel.arrays import (
    Mask,
    Num,
    add,
    checked,
    integer,
    largest,
    masked,
    maximum,
    minimum,
    scale,
    some,
    total,
    where,
)
from perfmodel.engine.contention import Tally, contended
from perfmodel.engine.interleaved import PassTimes, uneven_pipeline_s
from perfmodel.engine.op_times import OpTimes, PerLink
from perfmodel.engine.pipeline_schedules import PipelineTimes
from perfmodel.engine.programs import Programs
from perfmodel.engine.scheduler import Clocks, Scheduler
from perfmodel.lazy import cached_property
from perfmodel.parallel.stages import Stage
from perfmodel.program import Program, Repeat, Run

LOCAL_WAITS = ("host", "offload")  # what compute waits for besides other GPUs
T = TypeVar("T")


class Passes(NamedTuple, Generic[T]):
    """A stage's programs, or their clocks. Each but `update` runs one micro-batch."""

    first_forward: T
    forward: T
    backward: T
    last_backward: T
    update: T


@dataclass(eq=False)
class Estimate:
    """Each figure is worked out when first read, in as many dimensions as it depends on."""

    programs: Programs
    uncontended: OpTimes
    priorities: Mapping[str, PerLink] = field(default_factory=dict)
    by_stage: Callable[[Stage], OpTimes] | None = None  # the same, where the stages' GPUs differ

    def __post_init__(self) -> None:
        self.workload = workload = self.programs.workload
        self.stages, self.microbatches = workload.layout.pp.size, workload.layout.microbatches
        self.representatives = workload.partition.representatives
        self._exposed_s: dict[str, Num] = {}
        self._programs: dict[Stage, Passes[Program]] = {}
        self._schedulers: dict[OpTimes, tuple[OpTimes, Scheduler]] = {}

    def _passes(self, stage: Stage) -> Passes[Program]:
        if stage in self._programs:
            return self._programs[stage]
        programs = self.programs
        forward = programs.forward(stage, False)
        first = programs.forward(stage, True) if programs.gathers else forward
        steady = programs.backward(stage, False)
        if programs.reduces_late(stage):
            last = steady + programs.late_reductions(stage)
        else:
            last = programs.backward(stage, True)
        steady, last = steady + programs.finish(stage, False), last + programs.finish(stage, True)
        self._programs[stage] = Passes(first, forward, steady, last, programs.update(stage))
        return self._programs[stage]

    def repeats(self, stage: Stage) -> Iterator[tuple[str, Repeat]]:
        """A stage's steps, each with its pass and how often it runs in a step."""
        name, steady = self.workload.name, self.microbatches - 1
        phases = (
            (name, 1.0),
            (name, steady),
            ("backward", steady),
            ("backward", 1.0),
            ("update", 1.0),
        )
        for (phase, times), program in zip(phases, self._passes(stage), strict=True):
            for steps, count in program:
                if steps and some(repeats := scale(times, count)):
                    yield phase, Repeat(steps, repeats)

    def all_repeats(self, stage: Stage) -> Iterator[tuple[str, Repeat]]:
        """Those, and the mean step's share of what comes once in many."""
        yield from self.repeats(stage)
        if sync := self.workload.sync:
            yield "update", Repeat([Run(op) for op in sync.ops], 1 / sync.every_steps)

    @cached_property
    def _tally(self) -> Tally:
        """Count the operations of the mean stage."""
        partition = self.workload.partition
        repeats = tuple(n / self.stages for n in partition.whole.repeats)
        mean = replace(partition.whole, repeats=repeats, last=False, copies=partition.copies)
        return Tally(self.uncontended, [repeat for _, repeat in self.repeats(mean)])

    @cached_property
    def op_times(self) -> OpTimes:
        policy = self.workload.policy
        if not policy.concurrent or not (policy.overlap or some(self.stages > 1)):
            return self.uncontended
        return contended(self._tally, policy.overlap, self.priorities)

    @cached_property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.op_times)

    def alone(self, stage: Stage) -> OpTimes:
        """Return a stage's times without contention."""
        return self.by_stage(stage) if self.by_stage else self.uncontended

    def times_of(self, stage: Stage) -> OpTimes:
        return self._of_stage(stage)[0]

    def scheduler_of(self, stage: Stage) -> Scheduler:
        return self._of_stage(stage)[1]

    def _of_stage(self, stage: Stage) -> tuple[OpTimes, Scheduler]:
        """Every stage meets the contention of the mean one."""
        if (own := self.alone(stage)) is self.uncontended:
            return self.op_times, self.scheduler
        if own not in self._schedulers:
            times = replace(own, waits=self.op_times.waits, stalls=dict(self.op_times.stalls))
            self._schedulers[own] = times, Scheduler(times)
        return self._schedulers[own]

    def _run(self, index: int, program: Callable[[Stage], Program]) -> Num:
        stage = self.representatives[index]
        return self.scheduler_of(stage).run(program(stage)).compute_s

    def clocks(self, stage: Stage) -> Passes[Clocks]:
        programs, run = self._passes(stage), self.scheduler_of(stage).run
        forward = run(programs.forward).ended()
        first = programs.first_forward
        start = forward if first is programs.forward else run(first).ended()
        # A step's last backward may differ from the others only in how it ends.
        backwards = programs.backward, programs.last_backward
        alike = sum(takewhile(bool, map(is_, *backwards)))
        shared = run(programs.backward[:alike])
        steady, last = (run(program[alike:], shared).ended() for program in backwards)
        return Passes(start, forward, steady, last, run(programs.update).ended())

    @cached_property
    def _clocks(self) -> list[Passes[Clocks]]:
        return [self.clocks(stage) for stage in self.representatives]

    @cached_property
    def _microbatch_s(self) -> list[Num]:
        pairs = zip(self._clocks, self.representatives, strict=True)
        return [masked(microbatch_s(clocks), stage.weight > 0) for clocks, stage in pairs]

    @cached_property
    def slowest_s(self) -> Num:
        return largest(self._microbatch_s)

    def _latency_s(self) -> Num:
        if len(self.representatives) == 1:
            return self._clocks[0].forward.compute_s
        if self.by_stage:
            pairs = zip(self._clocks, self.representatives, strict=True)
            return total(scale(each.forward.compute_s, stage.weight) for each, stage in pairs)
        whole, programs = self.workload.partition.whole, self.programs
        sends = Repeat(programs.sends.steps(whole, True), self.stages - 1)
        return self.scheduler.run([*programs.layers_forward(whole, False), sends]).compute_s

    def _uneven_s(self) -> Num:
        partition = self.workload.partition
        if not (self.workload.has_backward and some(rows := partition.has_uneven_chunks)):
            return 0.0
        passes = self._pass_times("forward"), self._pass_times("backward")
        return uneven_pipeline_s(partition, self.microbatches, passes, rows)

    def _pass_times(self, phase: str) -> PassTimes:
        """Split the slowest stage's forward or backward pass between its blocks and its chunks."""
        stages, blocks = self.representatives, self.workload.blocks
        passes = [[step for unit in x.units for step in getattr(unit, phase)] for x in blocks]

        @cache
        def blocks_s(scheduler: Scheduler) -> list[Num]:
            pairs = zip(passes, blocks, strict=True)
            return [scale(scheduler.walk(steps).compute_s, work.passes) for steps, work in pairs]

        def held_s(stage: Stage, scheduler: Scheduler) -> Num:
            return total(map(scale, blocks_s(scheduler), stage.repeats))

        def besides_s(index: int) -> Num:
            own_s = held_s(stages[index], self.scheduler_of(stages[index]))
            return getattr(self._clocks[index], phase).compute_s - own_s  # type: ignore[no-any-return]

        slowness: list[Num] = []
        if self.by_stage and self.workload.partition.given is not None:  # so they are all there
            usual_s = (maximum(held_s(stage, self.scheduler), 1e-30) for stage in stages)
            slowness = [
                held_s(x, self.scheduler_of(x)) / s for x, s in zip(stages, usual_s, strict=True)
            ]
        chunk_s = self.on_slowest(besides_s) / self.workload.partition.vpp
        return PassTimes(blocks_s(self.scheduler), chunk_s, slowness)

    def _part_s(self, phase: str) -> Num:
        if phase == "forward":
            return self.on_slowest(lambda i: self._clocks[i].forward.compute_s)
        inputs_s = self.slowest_s - self._part_s("forward") - self._weights_s
        return {"weight_gradient": self._weights_s, "input_gradient": inputs_s}[phase]

    @cached_property
    def _weights_s(self) -> Num:
        return self.on_slowest(partial(self._run, program=self.programs.weight_gradients))

    @cached_property
    def pipeline_s(self) -> Num:
        all_s = total(map(scale, self._microbatch_s, (x.weight for x in self.representatives)))
        sizes = self.stages, self.microbatches, self.workload.partition.interleaving
        lazily = self._part_s, self._latency_s, self._uneven_s
        times = PipelineTimes(*sizes, self.slowest_s, all_s, *lazily)
        return checked(self.workload.schedule.time_s(times), "the pipeline schedule's time_s")

    @cached_property
    def device_s(self) -> Num:
        """The step, if the input pipeline keeps up."""
        return add(self._scheduled_s, total(self._late_s.values()))

    @cached_property
    def _late_s(self) -> dict[str, Num]:
        """By domain, what the mean step waits for after its schedule has ended."""
        if not ((sync := self.workload.sync) and sync.ops):
            return self._backlog_s
        sync_s = total(map(self.uncontended.time_s, sync.ops))
        waited_s = maximum(sync_s - scale(sync.overlap_steps, self._scheduled_s), 0.0)
        return self._backlog_s | {sync.ops[0].domain: waited_s / sync.every_steps}

    @cached_property
    def _backlog_s(self) -> dict[str, Num]:
        """By domain, what the NICs would still have to send when the schedule ends. Streams that
        overlap each other can ask more of them than they carry."""
        if not self.workload.policy.concurrent or len(self._waited) < 2:
            return {}
        sending_s = {name: self._tally.nic_s(name) for name in self._waited}
        all_s = total(sending_s.values())
        if not some(all_s > self._scheduled_s):
            return {}
        late = maximum(1 - self._scheduled_s / maximum(all_s, 1e-30), 0.0)
        return {name: late * time_s for name, time_s in sending_s.items()}

    @cached_property
    def _scheduled_s(self) -> Num:
        if not (self.workload.has_backward or self.programs.gathers):
            return self.pipeline_s
        first, vpp = self._clocks[0], self.workload.layout.vpp
        gathering, reducing, updating = [], [], []
        for each, stage in zip(self._clocks, self.representatives, strict=True):
            # A later stage starts late and ends early, and has its other chunks to hide traffic.
            index, here = stage.index, stage.weight > 0
            idle = (index + (vpp - 1) * self.workload.policy.overlap) / vpp if some(index) else 0.0
            before_s = each.first_forward.compute_s - each.forward.compute_s
            after_s = each.last_backward.compute_s - each.backward.compute_s
            gathering.append(masked(before_s - scale(idle, first.forward.compute_s), here))
            hidden_s = scale(idle, first.backward.compute_s)
            if self.programs.defers_weights:
                last_s = self.scheduler_of(stage).run(self.programs.finish(stage, True)).compute_s
                hidden_s = minimum(hidden_s, self._beside_weights_s(maximum(after_s - last_s, 0)))
            reducing.append(masked(after_s - hidden_s, here))
            updating.append(masked(each.update.compute_s, here))
        return total([self.pipeline_s, *map(largest, (gathering, reducing, updating))])

    def _beside_weights_s(self, reducing_s: Num) -> Num:
        """What is hidden of a stage's reductions where all stages end together, on weight
        gradients: at most those of the chunks that end before its last."""
        partition, vpp = self.workload.partition, self.workload.layout.vpp
        if not self.workload.policy.overlap:
            return 0.0
        if not partition.folded:
            return reducing_s * (1 - 1 / vpp)
        # A fold's two chunks end one weight gradient apart; a whole backward, if it is all turn.
        backward_s = self.slowest_s - self._part_s("forward")
        apart_s = where(self.stages > partition.copies, self._weights_s, backward_s) / vpp
        return minimum(reducing_s / 2, apart_s)

    @cached_property
    def step_time_s(self) -> Num:
        input_s = self.workload.input_s
        return maximum(self.device_s, input_s) if some(input_s) else self.device_s

    @cached_property
    def _bottlenecks(self) -> list[tuple[int, Mask]]:
        """The stages that are slowest in some row, with those rows. Of equals, the last counts."""
        rows = (time_s >= self.slowest_s for time_s in self._microbatch_s)
        return [(index, mask) for index, mask in enumerate(rows) if some(mask)]

    def on_slowest(self, value: Callable[[int], Num]) -> Num:
        """Of a value for each representative stage, that of the bottleneck."""
        (first, _), *others = self._bottlenecks or [(0, True)]  # none, if all rows are illegal
        chosen = value(first)
        for index, rows in others:
            chosen = where(rows, value(index), chosen)
        return chosen

    def _over_a_step(self, terms: Callable[[Clocks], list[Num]]) -> Num:
        def summed(index: int) -> Num:
            first, forward, backward, last, update = map(terms, self._clocks[index])
            steady = scale(total(forward + backward), self.microbatches - 1)
            return total([steady, *first, *last, *update])

        return self.on_slowest(summed)

    def exposed_s(self, domain: str) -> Num:
        if domain not in self._exposed_s:
            self._exposed_s[domain] = add(self._waited_s(domain), self._late_s.get(domain, 0.0))
        return self._exposed_s[domain]

    def _waited_s(self, domain: str) -> Num:
        waited_s = self._over_a_step(lambda clocks: clocks.exposures(domain))
        if domain != "dp" or len(self.representatives) == 1:
            return waited_s
        # What a stage waits for while the pipeline fills or drains costs the step nothing.
        return maximum(waited_s - maximum(self.bubble_s - self._idle_s, 0), 0)

    @cached_property
    def _idle_s(self) -> Num:
        return self._scheduled_s - self._over_a_step(lambda clocks: [clocks.compute_s])

    @cached_property
    def domains(self) -> list[str]:
        """Those that some row of the batch waits for."""
        sync = self.workload.sync
        return [*self._waited, *{op.domain for op in (sync.ops if sync else ())}]

    @cached_property
    def _waited(self) -> list[str]:
        waited = {name for each in self._clocks for clocks in each for name in clocks.domains}
        return sorted(waited.difference(LOCAL_WAITS))

    @cached_property
    def exposed_comm_s(self) -> Num:
        return total(self.exposed_s(domain) for domain in self.domains)

    @cached_property
    def exposed_host_s(self) -> Num:
        return total(map(self.exposed_s, LOCAL_WAITS))

    @cached_property
    def bubble_s(self) -> Num:
        """How long the slowest stage stands idle for want of the other stages."""
        if len(self.representatives) == 1:
            return 0.0
        filling_s = self.pipeline_s - self.microbatches * self.slowest_s
        return masked(maximum(filling_s, self._idle_s), self.stages > 1)

    @property
    def busy_s(self) -> Num:
        """The time in which the slowest stage runs kernels."""
        waits = self.exposed_comm_s, self.bubble_s, self.exposed_host_s
        return maximum(self.device_s - total(waits), 0)

    @cached_property
    def work_j(self) -> Num:
        """The energy of the FLOPs and bytes of the mean stage's kernels."""
        return self._tally.work_j()

    def kernels_of(self, stage: Stage) -> tuple[Num, Num]:
        """Return the time and the energy of one stage's kernels."""
        tally = Tally(self.alone(stage), [repeat for _, repeat in self.repeats(stage)])
        share = microbatch_s(self.clocks(stage)) / self.slowest_s
        return self.busy_s * share, tally.work_j()

    @property
    def slowest_stage(self) -> Stage:
        """For a batch of one."""
        return self.representatives[integer(self.on_slowest(float))]


def microbatch_s(clocks: Passes[Clocks]) -> Num:
    return add(clocks.forward.compute_s, clocks.backward.compute_s)
