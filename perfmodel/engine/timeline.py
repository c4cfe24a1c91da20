"""A step written out in full: the scheduler's walk, for every stage and micro-batch."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

from perfmodel.arrays import ceil, integer, scalar
from perfmodel.engine.estimate import Estimate
from perfmodel.engine.pass_orders import PairedPass, Pass
from perfmodel.engine.programs import Programs
from perfmodel.engine.scheduler import Clocks, Event, Scheduler
from perfmodel.engine.workload import Workload
from perfmodel.errors import ConfigError
from perfmodel.lowering.data_parallel import PREFETCH
from perfmodel.operations import Operation, category
from perfmodel.parallel.stages import Stage
from perfmodel.program import (
    COMPUTE,
    HOST,
    Program,
    Release,
    Repeat,
    Work,
    operations,
    scaled,
    without,
)

MAX_BLOCK_PASSES = 60_000  # a longer step is written out with fewer micro-batches
_MOST_REPEATS = 2048  # of one block in one pass; more, as in a long decode, are drawn merged


class Slot(NamedTuple):
    """One pass of one micro-batch through one chunk, or a stage's update."""

    stage: int
    chunk: int
    microbatch: int
    phase: str  # the name of a forward pass, a phase of backward, or update
    start_s: float
    end_s: float
    events: list[Event]
    scheduler: Scheduler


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
    slots: list[Slot] = field(repr=False)  # they hold the whole engine
    microbatches: int  # written out, of `all_microbatches`
    all_microbatches: int
    _inner: dict[Work, list[Event]] = field(default_factory=dict, repr=False)

    @property
    def end_s(self) -> float:
        return max(slot.end_s for slot in self.slots)

    def spans(self, slots: list[Slot] | None = None) -> Iterator[Span]:
        """Every operation of some slots, or of all."""
        for slot in self.slots if slots is None else slots:
            for op, stream, start_s, end_s in self._flattened(slot.events, 0.0, slot.scheduler):
                if end_s > start_s:
                    yield Span(slot.stage, stream, op.name, category(op), start_s, end_s)

    def _flattened(
        self, events: list[Event], offset_s: float, scheduler: Scheduler
    ) -> Iterator[tuple[Operation, str, float, float]]:
        for what, stream, start_s, end_s, _ in events:
            if not isinstance(what, Work):
                yield what, stream, offset_s + start_s, offset_s + end_s
                continue
            if what not in self._inner:
                self._inner[what] = []
                scheduler.walk(what.steps, None, self._inner[what])
            yield from self._flattened(self._inner[what], offset_s + start_s, scheduler)


def _write_out(
    program: Program, scheduler: Scheduler, clocks: Clocks
) -> tuple[Clocks, list[Event]]:
    """Walk every repeat of a program."""
    events: list[Event] = []
    for steps, count in program:
        if not steps or not (count := scalar(count)):
            continue
        walks = min(int(ceil(count)), _MOST_REPEATS)
        each = steps if walks == count else scaled(steps, count / walks)
        for _ in range(walks):
            clocks = scheduler.walk(each, clocks, events)
    return clocks, events


def timeline(estimates: Sequence[Estimate]) -> Timeline:
    """For a batch of one: a step of each kind in turn. A micro-batch begins each after the last."""
    workload = estimates[0].workload
    pp, vpp = integer(workload.layout.pp.size), integer(workload.layout.vpp)
    wanted = integer(ceil(workload.layout.microbatches - 1e-9))
    per_microbatch = 2 * (sum(work.block.repeat for work in workload.blocks) + 4 * pp * vpp)
    most = max(MAX_BLOCK_PASSES // per_microbatch, 1)
    if workload.partition.folded:  # fewer would not fill the pipeline both ways
        most = max(most, 2 * pp)
    microbatches = min(wanted, most // pp * pp or most)
    clocks, slots = [Clocks.zero() for _ in range(pp)], list[Slot]()
    for estimate in estimates:
        done_s = {slot.microbatch: slot.end_s for slot in slots if slot.stage == pp - 1}
        slots += _passes(estimate, clocks, microbatches, done_s)
        slots += _updates(estimate, clocks, microbatches)
    if workload.schedule.staggered:
        slots = sorted(_wrapped(slots), key=lambda slot: slot.start_s)
    return Timeline(slots, microbatches, wanted)


def _passes(
    estimate: Estimate, clocks: list[Clocks], microbatches: int, done_s: Mapping[int, float]
) -> Iterator[Slot]:
    workload, chunks = estimate.workload, estimate.workload.partition.chunks
    pp, placement = len(chunks), workload.partition.placement
    places = len(workload.partition.chunk_layers)
    queues = [_order(workload, stage, microbatches) for stage in range(pp)]
    edges = [_edges(queue) for queue in queues]
    # By phase, place in the model and micro-batch.
    ends = {("forward", -1, each): done_s.get(each, 0.0) for each in range(microbatches)}
    stages = list(enumerate(queues))
    while left := sum(map(len, queues)):
        for stage, queue in stages + stages[::-1]:  # forward passes go down, and backward ones up
            while queue:
                together = list(islice(queue, 2 if isinstance(queue[0], PairedPass) else 1))
                keys = [(x, placement.place(stage, chunk, pp), n) for x, chunk, n in together]
                inputs = [(*_input_of(x, place, places), n) for x, place, n in keys]
                if not all(each in ends for each in inputs):
                    break
                end_s = max(scalar(clocks[stage].compute_s), *(ends[each] for each in inputs))
                for each in together:
                    (phase, chunk, microbatch), start_s = queue.popleft(), end_s
                    clocks[stage].at.update(dict.fromkeys((COMPUTE, PREFETCH, HOST), start_s))
                    edge = each in edges[stage]
                    program = _program(estimate.programs, chunks[stage][chunk], phase, edge)
                    scheduler = estimate.scheduler_of(workload.partition.stages[stage])
                    clocks[stage], events = _write_out(program, scheduler, clocks[stage])
                    end_s = scalar(clocks[stage].compute_s)
                    name = workload.name if phase == "forward" else phase
                    yield Slot(stage, chunk, microbatch, name, start_s, end_s, events, scheduler)
                for phase, place, microbatch in keys:
                    ends[phase.replace("input_gradient", "backward"), place, microbatch] = end_s
        if left == sum(map(len, queues)):
            stuck = next(f"stage {i} at {queue[0]}" for i, queue in enumerate(queues) if queue)
            raise ConfigError(f"the pipeline schedule's order waits for itself: {stuck}")


def stage_programs(estimate: Estimate, stage: int) -> Iterator[tuple[Pass | None, Program]]:
    """Yield all that a stage runs in a step, in order: each pass, and with None the update."""
    workload, programs = estimate.workload, estimate.programs
    order = _order(workload, stage, integer(ceil(workload.layout.microbatches - 1e-9)))
    chunks, edges = workload.partition.chunks[stage], _edges(order)
    for each in order:
        yield each, _program(programs, chunks[each.chunk], each.phase, each in edges)
    whole = workload.partition.stages[stage]
    yield None, programs.finish(whole, edge=True) + programs.update(whole)


def _order(workload: Workload, stage: int, microbatches: int) -> deque[Pass]:
    partition = workload.partition
    pp, vpp, chunks = integer(partition.pp), integer(partition.vpp), len(partition.chunks[0])
    given = workload.schedule.order(stage, pp, vpp, microbatches)
    order = [each if isinstance(each, Pass) else Pass(*each) for each in given]
    whole = {each[1:] for each in order if each.phase == "backward"}
    split = "input_gradient", "weight_gradient"
    wanted = [
        (phase, chunk, each)
        for chunk in range(chunks)
        for each in partition.placement.microbatches(chunk, chunks, microbatches)
        for phase in ("forward", *(("backward",) if (chunk, each) in whole else split))
    ]
    if sorted(order) != sorted(wanted):
        phases = ", ".join(("backward",) if whole else split)
        raise ConfigError(
            f"the pipeline schedule's order must list forward, {phases} once for each chunk and "
            f"micro-batch; that of stage {stage} does not"
        )
    return deque(each for each in order if workload.has_backward or each.phase == "forward")


def _edges(order: Sequence[Pass]) -> set[Pass]:
    """Each chunk's first forward, and its last pass of each phase of backward."""
    first = {each.chunk: each for each in reversed(order) if each.phase == "forward"}
    last = {(x.chunk, x.phase == "input_gradient"): x for x in order if x.phase != "forward"}
    return {*first.values(), *last.values()}


def _wrapped(slots: list[Slot]) -> Iterator[Slot]:
    """Steps that overlap, seen for one period: the end of a late stage's step is drawn at the
    start, where it belongs to the step before."""
    starts = {slot.stage: slot.start_s for slot in reversed(slots)}
    period_s = max(slot.end_s - starts[slot.stage] for slot in slots)
    for slot in slots:
        if slot.end_s <= period_s:
            yield slot
            continue
        if slot.start_s < period_s:
            now = [each for each in slot.events if each.start_s < period_s]
            yield slot._replace(end_s=period_s, events=now)
        events = [
            each._replace(start_s=each.start_s - period_s, end_s=each.end_s - period_s)
            for each in slot.events
            if each.start_s >= period_s or slot.start_s >= period_s
        ]
        start_s = max(slot.start_s - period_s, 0.0)
        yield slot._replace(start_s=start_s, end_s=slot.end_s - period_s, events=events)


def _input_of(phase: str, place: int, places: int) -> tuple[str, int]:
    if phase in ("forward", "weight_gradient"):
        return ("forward", place - 1) if phase == "forward" else ("backward", place)
    return ("forward", place) if place == places - 1 else ("backward", place + 1)


def _program(programs: Programs, chunk: Stage, phase: str, edge: bool) -> Program:
    if phase == "forward":
        return programs.forward(chunk, edge, whole=False)
    release = [Repeat([Release(programs.policy.stream("dp"))])]
    # Under a pipeline only an edge pass reduces, and the other chunks' passes need not wait for it.
    ending = release if edge or programs.defers_weights else programs.finish(chunk, False)
    if phase == "backward":
        return programs.backward(chunk, edge, whole=False) + ending
    deferred = programs.weight_gradients(chunk)
    if phase == "weight_gradient":
        return deferred + (programs.late_reductions(chunk) if edge else [])
    ops = {step.op for steps, _ in deferred for step in operations(steps)}
    backward = programs.backward(chunk, False, whole=False)
    return [Repeat(without(steps, ops), times) for steps, times in backward] + ending


def _updates(estimate: Estimate, clocks: list[Clocks], microbatches: int) -> Iterator[Slot]:
    """Each stage finishes reducing; all agree on the gradient norm; then each updates."""
    programs, together_s = estimate.programs, 0.0
    phases = (partial(programs.finish, edge=True), programs.update)
    for program_of in phases if estimate.workload.has_backward else ():
        for index, stage in enumerate(estimate.workload.partition.stages):
            start_s = clocks[index].at[COMPUTE] = max(scalar(clocks[index].compute_s), together_s)
            scheduler = estimate.scheduler_of(stage)
            clocks[index], events = _write_out(program_of(stage), scheduler, clocks[index])
            if (end_s := scalar(clocks[index].compute_s)) > start_s or events:
                yield Slot(index, 0, microbatches - 1, "update", start_s, end_s, events, scheduler)
        if not estimate.workload.schedule.staggered:
            together_s = max(scalar(each.compute_s) for each in clocks)
