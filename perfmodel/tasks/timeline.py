"""A step written out in full: the scheduler's walk, for every stage and micro-batch."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from perfmodel.arrays import ceil, scalar
from perfmodel.operations import Operation
from perfmodel.tasks.breakdown import category
from perfmodel.tasks.estimate import Estimate
from perfmodel.tasks.pipeline import Stage, all_chunks, merged, warm_up
from perfmodel.tasks.schedule import (
    COMPUTE,
    Clocks,
    Event,
    Program,
    Release,
    Repeat,
    Scheduler,
    Step,
    Work,
    scaled,
)

MAX_BLOCK_PASSES = 60_000  # a longer step is written out with fewer micro-batches
_MOST_REPEATS = 2048  # of one block in one pass; more, as in a long decode, are drawn merged


class Slot(NamedTuple):
    """One pass of one micro-batch through one chunk, or a stage's update."""

    stage: int
    chunk: int
    microbatch: int
    phase: str  # forward, backward or update
    start_s: float
    end_s: float
    events: list[Event]


class Span(NamedTuple):
    """An operation on a stream."""

    stage: int
    stream: str
    name: str
    category: str
    start_s: float
    end_s: float


@dataclass(frozen=True, eq=False)
class Timeline:
    slots: list[Slot]
    microbatches: int  # written out, of `all_microbatches`
    all_microbatches: int
    scheduler: Scheduler
    _inner: dict[Work, list[Event]] = field(default_factory=dict)

    @property
    def end_s(self) -> float:
        return max(slot.end_s for slot in self.slots)

    def spans(self, slots: list[Slot] | None = None) -> Iterator[Span]:
        """Every operation of some slots, or of all."""
        for slot in self.slots if slots is None else slots:
            for op, stream, start_s, end_s in self._flattened(slot.events, 0.0):
                if end_s > start_s:
                    yield Span(slot.stage, stream, op.name, category(op), start_s, end_s)

    def _flattened(
        self, events: list[Event], offset_s: float
    ) -> Iterator[tuple[Operation, str, float, float]]:
        for what, stream, start_s, end_s in events:
            if not isinstance(what, Work):
                yield what, stream, offset_s + start_s, offset_s + end_s
                continue
            if what not in self._inner:
                self._inner[what] = []
                self.scheduler.walk(what.steps, {COMPUTE: 0.0}, self._inner[what])
            yield from self._flattened(self._inner[what], offset_s + start_s)


def write_out(program: Program, scheduler: Scheduler, clocks: Clocks) -> tuple[Clocks, list[Event]]:
    """Walk every repeat of a program."""
    events: list[Event] = []
    for steps, count in program:
        if not steps or not (count := scalar(count)):
            continue
        walks = min(int(ceil(count)), _MOST_REPEATS)
        each = steps if walks == count else _stretched(list(steps), count / walks)
        for _ in range(walks):
            clocks = scheduler.walk(each, clocks, events)
    return clocks, events


def _stretched(steps: list[Step], factor: float) -> list[Step]:
    return [
        Work(tuple(_stretched(list(step.steps), factor))) if isinstance(step, Work) else step
        for step in scaled(steps, factor)
    ]


def _order(
    stage: int, pp: int, vpp: int, microbatches: int, trains: bool
) -> deque[tuple[str, int, int]]:
    """A stage's passes under 1F1B, as (phase, chunk, micro-batch). Chunks take turns on groups of
    `pp` micro-batches; those left over join the last group."""
    groups = max(microbatches // pp, 1)
    turns = [
        (chunk, microbatch)
        for group in range(groups)
        for chunk in range(vpp)
        for microbatch in range(
            group * pp, microbatches if group == groups - 1 else (group + 1) * pp
        )
    ]
    forwards = deque(("forward", chunk, microbatch) for chunk, microbatch in turns)
    if not trains:
        return forwards
    backwards = deque(("backward", vpp - 1 - chunk, microbatch) for chunk, microbatch in turns)
    ahead = int(scalar(warm_up(stage, pp, vpp, microbatches))) + (vpp - 1) * (microbatches % pp)
    order = deque(forwards.popleft() for _ in range(min(ahead, len(forwards))))
    while forwards:
        order += forwards.popleft(), backwards.popleft()
    return order + backwards


def timeline(estimate: Estimate) -> Timeline:
    """The timeline of a batch of one."""
    job, programs = estimate.job, estimate.programs
    chunks = all_chunks(job, [placed.block for placed in programs.blocks])
    pp, vpp = len(chunks), len(chunks[0])
    wanted = int(scalar(job.layout.microbatches))
    per_microbatch = 2 * (sum(placed.block.repeat for placed in programs.blocks) + 4 * pp * vpp)
    microbatches = min(wanted, max(MAX_BLOCK_PASSES // per_microbatch // pp, 1) * pp)

    queues = [_order(stage, pp, vpp, microbatches, job.task.trains) for stage in range(pp)]
    clocks: list[Clocks] = [{COMPUTE: 0.0} for _ in range(pp)]
    ends: dict[tuple[str, int, int], float] = {}  # by phase, place in the model and micro-batch
    slots: list[Slot] = []
    while any(queues):
        done = len(slots)
        for stage, queue in enumerate(queues):
            while queue:
                phase, chunk, microbatch = queue[0]
                place = chunk * pp + stage
                needs = _input_of(phase, place, pp * vpp)
                if needs and (*needs, microbatch) not in ends:
                    break
                queue.popleft()
                ready_s = ends[*needs, microbatch] if needs else 0.0
                start_s = max(scalar(clocks[stage][COMPUTE]), ready_s)
                edge = microbatch == (0 if phase == "forward" else microbatches - 1)
                program = _pass(estimate, chunks[stage][chunk], phase, edge)
                start = {**clocks[stage], **dict.fromkeys((COMPUTE, "ahead", "host"), start_s)}
                clocks[stage], events = write_out(program, estimate.scheduler, start)
                ends[phase, place, microbatch] = end_s = scalar(clocks[stage][COMPUTE])
                slots.append(Slot(stage, chunk, microbatch, phase, start_s, end_s, events))
        assert len(slots) > done, "the pipeline schedule is stuck"
    slots += _updates(estimate, [merged(each) for each in chunks], clocks, microbatches)
    return Timeline(slots, microbatches, wanted, estimate.scheduler)


def _input_of(phase: str, place: int, places: int) -> tuple[str, int] | None:
    if phase == "forward":
        return ("forward", place - 1) if place else None
    return ("forward", place) if place == places - 1 else ("backward", place + 1)


def _pass(estimate: Estimate, chunk: Stage, phase: str, edge: bool) -> Program:
    programs = estimate.programs
    if phase == "forward":
        return programs.forward(chunk, edge, 1.0)
    ending = [Repeat([Release(programs.sync.stream)])] if edge else programs.finish(chunk, False)
    return programs.backward(chunk, edge, 1.0) + ending


def _updates(
    estimate: Estimate, stages: list[Stage], clocks: list[Clocks], microbatches: int
) -> list[Slot]:
    """Each stage finishes reducing; all agree on the gradient norm; then each updates."""
    programs, slots = estimate.programs, []
    together_s = 0.0
    for program_of in (lambda stage: programs.finish(stage, True), programs.update):
        for index, stage in enumerate(stages):
            start_s = max(scalar(clocks[index][COMPUTE]), together_s)
            start = {**clocks[index], COMPUTE: start_s}
            clocks[index], events = write_out(program_of(stage), estimate.scheduler, start)
            if (end_s := scalar(clocks[index][COMPUTE])) > start_s or events:
                slots.append(Slot(index, 0, microbatches - 1, "update", start_s, end_s, events))
        together_s = max(scalar(each[COMPUTE]) for each in clocks)
    return slots
