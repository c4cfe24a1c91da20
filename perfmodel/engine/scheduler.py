"""The scheduler: one clock per stream, so that exposed time falls out of the dependencies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from perfmodel.arrays import Num, add, clip, collapsed, maximum, minimum, scale, some, total, where
from perfmodel.operations import Collective, Host, Offload, Operation
from perfmodel.program import COMPUTE, Clock, Launch, Mark, Program, Release, Run, Step, Wait, Work

_WARM_UP = 3  # repeats walked before the clocks advance by their own increments
K = TypeVar("K")


class Clocks(NamedTuple):
    at: dict[Clock, Num]  # where each stream and event stands
    held: dict[Clock, Num]  # work that waits for its stream's next Release
    exposed: dict[str, Num]  # how long compute has stood still, by the domain it waited for

    @classmethod
    def zero(cls) -> "Clocks":
        return cls({COMPUTE: 0.0}, {}, {})

    @property
    def compute_s(self) -> Num:
        return self.at[COMPUTE]


class Prices(Protocol):
    def time_s(self, op: Operation) -> Num: ...

    def stall(self, domain: str) -> Num:
        """The share of an overlapped operation's time that compute loses all the same."""


class Event(NamedTuple):
    """An operation on a stream, or a Work whose own events start there."""

    what: Operation | Work
    stream: str
    start_s: float
    end_s: float
    held: bool = False  # its times count from its stream's next Release


@dataclass(eq=False)
class Scheduler:
    prices: Prices
    _folded: dict[Work, Clocks] = field(default_factory=dict)
    _times: dict[Run | Launch, Num] = field(default_factory=dict)

    def run(self, program: Program) -> Clocks:
        """The clocks at the end of a program. Its cost does not grow with the repeat counts."""
        clocks = Clocks.zero()
        for steps, count in program:
            if not steps or not some(count := collapsed(count)):
                continue
            if all(isinstance(step, Run | Work) for step in steps):
                once = self.walk(steps)
                _advance(clocks.at, COMPUTE, scale(once.compute_s, count))
                for domain, time in once.exposed.items():
                    _advance(clocks.exposed, domain, scale(time, count))
            else:
                clocks = self._repeat(steps, count, clocks)
        return clocks

    def _repeat(self, steps: Sequence[Step], count: Num, start: Clocks) -> Clocks:
        """Walk a few repeats, advance each clock by its own increment, and walk the last."""
        if not isinstance(count, np.ndarray) and count == 1:
            return self.walk(steps, start)
        states = [start]
        # Held work, its own or the last block's, reaches its stream a repeat late. So the clocks
        # settle a repeat later.
        holds = (isinstance(x, Release) or (isinstance(x, Launch) and x.held) for x in steps)
        warm_up = _WARM_UP + any(holds)
        while len(states) <= warm_up and some(count > len(states)):
            states.append(self.walk(steps, states[-1]))
        end = self.walk(steps, _interpolate(states, count - 1))
        return _interpolate([start, end], minimum(count, 1))

    def walk(
        self, steps: Iterable[Step], start: Clocks | None = None, events: list[Event] | None = None
    ) -> Clocks:
        """The clocks after some steps. A batch of one may also collect their `events`."""
        clocks = Clocks(*map(dict.copy, start)) if start else Clocks.zero()  # type: ignore[arg-type]
        at, busy = clocks.at, []  # kernels are added up only when a step needs the compute clock
        for step in steps:
            if isinstance(step, Run):
                busy.append(time := self._time_s(step))
                if isinstance(step.op, Collective | Host | Offload):
                    _advance(clocks.exposed, step.op.domain, time)
            elif isinstance(step, Work):
                busy.append(self._fold(step, clocks))
            else:
                if busy:
                    at[COMPUTE], busy = total([at[COMPUTE], *busy]), []
                self._synchronise(step, clocks, events)
            if events is not None and isinstance(step, Run | Work):
                what, begin = step if isinstance(step, Work) else step.op, float(at[COMPUTE])
                at[COMPUTE] = end = begin + float(busy.pop())
                events.append(Event(what, getattr(what, "domain", COMPUTE.name), begin, end))
        if busy:
            at[COMPUTE] = total([at[COMPUTE], *busy])
        return clocks

    def _time_s(self, step: Run | Launch) -> Num:
        if (time := self._times.get(step)) is None:
            time = self._times[step] = scale(self.prices.time_s(step.op), step.times)
        return time

    def _fold(self, work: Work, clocks: Clocks) -> Num:
        if work not in self._folded:
            self._folded[work] = self.walk(work.steps)
        for domain, time in self._folded[work].exposed.items():
            _advance(clocks.exposed, domain, time)
        return self._folded[work].compute_s

    def _synchronise(self, step: Step, clocks: Clocks, events: list[Event] | None) -> None:
        at, now = clocks.at, clocks.at[COMPUTE]
        if isinstance(step, Launch):
            self._launch(step, clocks, events)
        elif isinstance(step, Wait) and step.clock in at:
            if late := some(at[step.clock] > now):
                at[COMPUTE] = maximum(now, at[step.clock])
            _advance(clocks.exposed, step.domain, at[COMPUTE] - now if late else 0.0)
        elif isinstance(step, Mark):
            at[step.clock] = now
        elif isinstance(step, Release) and step.stream in clocks.held:
            begin = maximum(at.get(step.stream, 0.0), now)
            at[step.stream], clocks.held[step.stream] = begin + clocks.held[step.stream], 0.0
            if events is not None:
                _place_held(events, float(begin))

    def _launch(self, step: Launch, clocks: Clocks, events: list[Event] | None) -> None:
        time, at = self._time_s(step), clocks.at
        queues = clocks.held if step.held else at
        begin = queues.get(step.stream, 0.0)
        if not step.held and step.after in at:
            begin = _later(begin, at[step.after])
        queues[step.stream] = end = add(begin, time)
        if step.signal and isinstance(step.times, np.ndarray):
            # In the rows of a batch that do not launch it, nothing may come to wait for the queue.
            at[step.signal] = where(step.times > 0, end, at.get(step.signal, 0.0))
        elif step.signal:
            at[step.signal] = end
        if events is not None:
            events.append(Event(step.op, step.stream.name, float(begin), float(end), step.held))
        if not step.in_bubble and some(stall := self.prices.stall(step.op.domain)):
            _advance(at, COMPUTE, lost := stall * time)
            _advance(clocks.exposed, step.op.domain, lost)


def _later(a: Num, b: Num) -> Num:
    """No clock is before zero, where each starts."""
    if not isinstance(a, np.ndarray) and a == 0:
        return b
    return a if not isinstance(b, np.ndarray) and b == 0 else maximum(a, b)


def _advance(times: dict[K, Num], key: K, time: Num) -> None:
    times[key] = add(times.get(key, 0.0), time)


def _interpolate(states: list[Clocks], position: Num) -> Clocks:
    """The clocks at a position along `states`; past the last, each keeps its own last increment."""
    last = len(states) - 1
    if last == 0 or not some(position != last):
        return states[-1]
    first = last - 1 if not some(position < last - 1) else 0
    weights = [clip(position - i, 0, 1) for i in range(first, last - 1)]
    weights.append(maximum(position - (last - 1), 0))
    clocks = Clocks({}, {}, {})
    for found, *tables in zip(clocks, *states[first:], strict=True):
        for key in tables[-1]:
            times = [table.get(key, 0.0) for table in tables]
            found[key] = times[0]
            for before, after, weight in zip(times, times[1:], weights, strict=False):
                if after is not before:
                    found[key] = found[key] + weight * (after - before)
    return clocks


def _place_held(events: list[Event], begin: float) -> None:
    for index in range(len(events) - 1, -1, -1):
        what, stream, start_s, end_s, held = events[index]
        if held:
            events[index] = Event(what, stream, begin + start_s, begin + end_s)
            if start_s == 0:
                return
