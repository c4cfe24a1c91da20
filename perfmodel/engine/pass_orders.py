"""The orders in which a stage can run its passes."""

from collections import Counter, deque
from itertools import pairwise
from typing import NamedTuple

FORWARD, BACKWARD, INPUT, WEIGHT = "forward", "backward", "input_gradient", "weight_gradient"


class Pass(NamedTuple):
    phase: str  # forward and backward; or forward, input_gradient and weight_gradient
    chunk: int
    microbatch: int


class PairedPass(Pass):
    """One that runs with the next: they wait for both inputs, and send when both have ended."""


class _Order:
    """Passes, numbered as they are added: each chunk takes its micro-batches in turn."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self._counts = Counter[tuple[bool, int]]()
        self.owed = deque[Pass]()  # weight gradients, oldest first

    def add(self, phase: str, chunk: int, kind: type[Pass] = Pass) -> None:
        microbatch = self._counts[phase == FORWARD, chunk]
        self._counts[phase == FORWARD, chunk] += 1
        self.passes.append(kind(phase, chunk, microbatch))
        if phase == INPUT:
            self.owed.append(Pass(WEIGHT, chunk, microbatch))

    def pair(self, chunk: int) -> None:
        self.add(FORWARD, chunk, PairedPass)
        self.add(BACKWARD, 1 - chunk)

    def weights(self, chunk: int | None = None) -> None:
        oldest = next(each for each in self.owed if chunk in (None, each.chunk))
        self.owed.remove(oldest)
        self.passes.append(oldest)

    def both_gradients(self, chunk: int) -> None:
        self.add(INPUT, chunk)
        self.weights(chunk)


def alternating(
    pp: int, vpp: int, microbatches: int, ahead: int, delay: int | None = None
) -> list[Pass]:
    """Forwards `ahead` of backwards, and any weight gradients a `delay` behind those. Chunks take
    turns on even groups of at least `pp` micro-batches."""
    rounds = max(microbatches // pp, 1)
    edges = pairwise(each * microbatches // rounds for each in range(rounds + 1))
    turns = [chunk for start, stop in edges for chunk in range(vpp) for _ in range(start, stop)]
    order, forwards = _Order(), deque(turns)
    for _ in turns[:ahead]:
        order.add(FORWARD, forwards.popleft())
    for chunk in turns:
        if forwards:
            order.add(FORWARD, forwards.popleft())
        order.add(BACKWARD if delay is None else INPUT, vpp - 1 - chunk)
        if len(order.owed) > (delay or 0):
            order.weights()
    return [*order.passes, *order.owed]


def v_shaped(stage: int, pp: int, microbatches: int) -> list[Pass]:
    """ZB-V. With too few micro-batches to fill it, the missing ones' passes are left out."""
    order, rest, full = _Order(), pp - stage, max(microbatches, 2 * pp - 1)
    for chunk in [0] * (2 * rest - 1) + [1, 0] * stage:
        order.add(FORWARD, chunk)
    for _ in range(rest):
        order.add(FORWARD, 1)
        order.both_gradients(1)
    for turn in range(full - pp):
        if 2 * pp - 1 - stage + turn < full:
            order.add(FORWARD, 0)
        order.both_gradients(0)
        order.add(FORWARD, 1)
        order.both_gradients(1)
    for chunk in [0, 1] * stage:
        order.add(INPUT, chunk)
    for _ in range(rest):
        order.both_gradients(0)
    last = sorted(order.owed, key=lambda each: -each.chunk)
    return [each for each in (*order.passes, *last) if each.microbatch < microbatches]


def paired(stage: int, pp: int, microbatches: int) -> list[Pass]:
    """DualPipeV. Backward is whole in the steady state, and split while the V fills and drains."""
    order, later = _Order(), pp - 1 - stage
    for chunk in [0] * (2 * later) + [0, 1] * (stage + 1):
        order.add(FORWARD, chunk)
    for _ in range(later):
        order.both_gradients(1)
        order.add(FORWARD, 1)
    for turn in range(microbatches - 2 * pp + stage + 1):
        # The stage at the turn has its first forward to do while its first gradient is on the way.
        order.add(FORWARD, 0, PairedPass if turn or later else Pass)
        order.add(BACKWARD, 1)
        order.pair(1)
    for _ in range(later):
        order.add(BACKWARD, 1)
        order.pair(1)
    for turn, chunk in enumerate([1, 0] * (stage + 1)):
        order.add(BACKWARD if turn <= stage else INPUT, chunk)
    for _ in range(later):
        order.weights()
        order.add(INPUT, 0)
    return [*order.passes, *order.owed]
