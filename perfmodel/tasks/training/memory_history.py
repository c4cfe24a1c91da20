"""A stage's live bytes over a step: its memory programs, played in the order of the timeline."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array, ceil, integer, scalar
from perfmodel.engine.memory_walk import MemoryWalk, plus
from perfmodel.engine.timeline import Slot, Timeline
from perfmodel.program import Allocate, Allocations, MemoryStep, Temporary
from perfmodel.tasks.training.live_bytes import PURPOSES, StepTensors

_POINTS = 400  # about so many pieces are drawn; a long step's layers are taken several at a time
Live = dict[str, float]


class MemoryHistory(NamedTuple):
    """The tensors on one GPU of a stage, from the start of a step to its end."""

    stage: int
    times_s: Array
    live_bytes: dict[str, Array]  # by what they are for


def memory_history(tensors: StepTensors, timeline: Timeline, stage: int) -> MemoryHistory:
    partition, walk = tensors.workload.partition, MemoryWalk()
    whole, slots = partition.stages[stage], [x for x in timeline.slots if x.stage == stage]
    state = dict(tensors.state(whole).device)
    first = later = tensors.accumulating
    if tensors.starts_without_gradients:
        first, state["gradients"] = tensors.adopting(), 0.0
    live = walk.itemised([Allocate(state)]).net
    points = [(0.0, live)]
    for slot in slots:
        programs, chunk = later if slot.microbatch else first, partition.chunks[stage][slot.chunk]
        steps: Sequence[MemoryStep] = []  # an input gradient alone frees nothing
        if slot.phase == tensors.workload.name:
            steps = programs.forward(chunk)
        elif slot.phase in ("backward", "weight_gradient"):
            steps = programs.backward(chunk)
        elif slot.phase == "update" and slot is slots[-1]:
            steps = [Temporary(tensors.update_temporaries(whole))]
        if not tensors.workload.has_backward:  # nothing outlives a forward pass
            live = points[0][1]
        points.append((slot.start_s, live))
        points += _played(steps, slot, live, tensors, walk, max(_POINTS // len(slots), 1))
        live = points[-1][1]
    sizes = {x: np.array([max(live.get(x, 0.0), 0.0) for _, live in points]) for x in PURPOSES}
    return MemoryHistory(stage, np.array([time_s for time_s, _ in points]), sizes)


def _played(
    steps: Sequence[MemoryStep],
    slot: Slot,
    live: Live,
    tensors: StepTensors,
    walk: MemoryWalk,
    most_pieces: int,
) -> Iterator[tuple[float, Live]]:
    """Yield the highest point and the end of each piece. Blocks share the slot by their times."""
    pieces: list[tuple[MemoryStep, float]] = []
    for step in steps:
        if not isinstance(step, Allocations) or step.block is None:
            pieces.append((step, 0.0))
        elif times := scalar(step.times):
            count = min(integer(ceil(times)), most_pieces)
            units = tensors.workload.blocks[step.block].units
            forward = slot.phase == tensors.workload.name
            passes = (x for unit in units for x in (unit.forward if forward else unit.backward))
            once_s = scalar(slot.scheduler.walk(passes).compute_s)
            pieces += [(step._replace(times=times / count), once_s * times / count)] * count
    if not any(time_s for _, time_s in pieces):
        pieces = [(step, 1.0) for step, _ in pieces]
    stretch = (slot.end_s - slot.start_s) / (sum(time_s for _, time_s in pieces) or 1.0)
    now_s = slot.start_s
    for step, time_s in pieces:
        net, at_peak = walk.itemised([step])
        yield now_s + time_s * stretch / 2, plus(live, at_peak)
        now_s, live = now_s + time_s * stretch, plus(live, net)
        yield now_s, live
