"""Walk allocations and frees to find the most that is alive at once.

Any run of memory steps comes down to two numbers: what it leaves allocated, and how far above its
start it rises on the way. Those of a sequence follow from those of its items. Repeats each start
where the last ended, so the highest is the last if they grow and the first if they shrink. The cost
therefore does not depend on how often anything repeats, and every size may be an array.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perfmodel.arrays import Num, add, masked, maximum, scalar, scale, some, total
from perfmodel.program import Allocate, Allocations, Free, MemoryStep, Temporary


class Change(NamedTuple):
    """What some steps do to the bytes in use, from where they start."""

    net_bytes: Num
    peak_bytes: Num


class ItemisedChange(NamedTuple):
    """The same for a batch of one, by what the tensors are for."""

    net: dict[str, float]
    at_peak: dict[str, float]


@dataclass(eq=False)
class MemoryWalk:
    """It walks each distinct list of steps once, however many stages share it."""

    # Each list is stored beside its result, so that its id stays its own.
    _changes: dict[int, tuple[object, Change]] = field(default_factory=dict)
    _itemised: dict[int, tuple[object, ItemisedChange]] = field(default_factory=dict)

    def change(self, steps: Sequence[MemoryStep]) -> Change:
        if known := self._changes.get(id(steps)):
            return known[1]
        live: Num = 0.0
        peak: Num = 0.0
        rising = False  # `live` may be above `peak`, which is settled only before it falls
        for step in steps:
            if isinstance(step, Allocations):
                if some(step.times):
                    net, rise = self._repeated(step)
                    peak, live, rising = maximum(peak, add(live, rise)), add(live, net), False
            elif not (step.tensors and some(size := total(step.tensors.values()))):
                continue
            elif isinstance(step, Allocate):
                live, rising = add(live, size), True
            elif isinstance(step, Free):
                peak, live, rising = maximum(peak, live) if rising else peak, live - size, False
            else:
                peak, rising = maximum(peak, add(live, size)), False
        change = Change(live, maximum(peak, live) if rising else peak)
        self._changes[id(steps)] = steps, change
        return change

    def _repeated(self, step: Allocations) -> Change:
        (net, peak), times = self.change(step.steps), step.times
        if some(net > 0) and some(later := times - 1):
            peak = peak + later * maximum(net, 0.0)
        return Change(scale(net, times), masked(peak, times > 0))

    def itemised(self, steps: Sequence[MemoryStep]) -> ItemisedChange:
        if id(steps) in self._itemised:
            return self._itemised[id(steps)][1]
        live: dict[str, float] = {}
        at_peak, peak_bytes = live, 0.0
        for step in steps:
            net, rise = self._itemised_step(step)
            if rise and (reached := sum(live.values()) + sum(rise.values())) > peak_bytes:
                at_peak, peak_bytes = plus(live, rise), reached
            live = plus(live, net) if net else live
        self._itemised[id(steps)] = steps, ItemisedChange(live, at_peak)
        return ItemisedChange(live, at_peak)

    def _itemised_step(self, step: MemoryStep) -> tuple[dict[str, float], dict[str, float]]:
        if isinstance(step, Allocations):
            if not (times := scalar(step.times)):
                return {}, {}
            net, at_peak = self.itemised(step.steps)
            if times != 1 and sum(net.values()) > 0:
                at_peak = plus(at_peak, net, times - 1)
            return plus({}, net, times), at_peak
        if isinstance(step, Free):
            return {name: -scalar(size) for name, size in step.tensors.items()}, {}
        sizes = {name: scalar(size) for name, size in step.tensors.items()}
        return {} if isinstance(step, Temporary) else sizes, sizes


def plus(live: dict[str, float], more: dict[str, float], times: float = 1.0) -> dict[str, float]:
    """Return the bytes of each purpose once `more` has been allocated so many times."""
    summed = live.copy()
    for name, size_bytes in more.items():
        summed[name] = summed.get(name, 0.0) + times * size_bytes
    return summed
