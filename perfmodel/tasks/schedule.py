"""The scheduler: one clock per stream, so that exposed time falls out of the dependencies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from perfmodel.arrays import (
    Num,
    add,
    clip,
    collapsed,
    maximum,
    minimum,
    scale,
    some,
    total,
    where,
)
from perfmodel.operations import Collective, Host, Operation

COMPUTE = "compute"
_WARM_UP = 3  # repeats walked before the clocks advance by their own increments


class Run(NamedTuple):
    """An operation that holds up the compute stream: a kernel, or a blocking collective."""

    op: Operation
    times: Num = 1.0


class Launch(NamedTuple):
    """An operation on another stream, which starts once that stream is free."""

    op: Collective | Host
    stream: str
    times: Num = 1.0
    after: str = COMPUTE  # and once this clock has been reached
    signal: str | None = None  # a clock set to its end, for a later Wait
    held: bool = False  # it joins the queue only at the stream's next Release
    in_bubble: bool = False  # it runs while the stage is idle, so takes nothing from compute


class Wait(NamedTuple):
    """The compute stream waits for a clock. The wait is exposed time of `domain`."""

    clock: str
    domain: str


class Mark(NamedTuple):
    """Set a clock to where the compute stream is."""

    clock: str


class Release(NamedTuple):
    stream: str


@dataclass(frozen=True, eq=False)
class Work:
    """Steps that wait for all they launch, on streams of their own. They always take the same time,
    so they are walked once however often they recur."""

    steps: tuple["Step", ...]

    @cached_property
    def operations(self) -> list[Run]:
        return list(operations(self.steps))


Step: TypeAlias = Run | Launch | Wait | Mark | Release | Work


class Repeat(NamedTuple):
    steps: Sequence[Step]
    times: Num = 1


Program: TypeAlias = list[Repeat]
# Times by name: streams, marks, and running totals such as "exposed tp".
Clocks: TypeAlias = dict[str, Num]


class Prices(Protocol):
    def time_s(self, op: Operation) -> Num: ...

    def stall(self, op: Collective | Host) -> Num:
        """The share of an overlapped operation's time that compute loses all the same."""


class Event(NamedTuple):
    """An operation on a stream, or a Work whose own events start there."""

    what: Operation | Work
    stream: str
    start_s: float
    end_s: float


def operations(steps: Iterable[Step]) -> Iterable[Run]:
    """Every operation in some steps, and how often it runs."""
    for step in steps:
        if isinstance(step, Work):
            yield from step.operations
        elif isinstance(step, Run | Launch):
            yield Run(step.op, step.times)


def gathered(program: Program) -> Program:
    """The same work in no order, with each step that recurs listed once."""
    counts: dict[int, tuple[Step, list[Num]]] = {}
    for steps, times in program:
        for step in steps:
            if isinstance(step, Run | Launch | Work):
                counts.setdefault(id(step), (step, []))[1].append(times)
    return [Repeat([step], total(times)) for step, times in counts.values()]


def scaled(steps: Iterable[Step], factor: Num) -> list[Step]:
    return [
        step._replace(times=scale(step.times, factor)) if isinstance(step, Run | Launch) else step
        for step in steps
    ]


def domain_of(op: Collective | Host) -> str:
    return op.domain if isinstance(op, Collective) else "host"


def exposed(clocks: Clocks) -> dict[str, Num]:
    """The time that compute stood still, by the domain it waited for."""
    prefix = "exposed "
    return {key.removeprefix(prefix): time for key, time in clocks.items() if prefix in key}


@dataclass(eq=False)
class Scheduler:
    prices: Prices
    _folded: dict[Work, Clocks] = field(default_factory=dict)
    _times: dict[int, tuple[Step, Num]] = field(default_factory=dict)

    def run(self, program: Program) -> Clocks:
        """The clocks at the end of a program. Its cost does not grow with the repeat counts."""
        clocks: Clocks = {COMPUTE: 0.0}
        for steps, count in program:
            if not steps or not some(count := collapsed(count)):
                continue
            if all(isinstance(step, Run | Work) for step in steps):
                for key, time in self.walk(steps, {COMPUTE: 0.0}).items():
                    clocks[key] = add(clocks.get(key, 0.0), scale(time, count))
            else:
                clocks = self._repeat(steps, count, clocks)
        return clocks

    def _repeat(self, steps: Sequence[Step], count: Num, start: Clocks) -> Clocks:
        """Walk a few repeats, advance each clock by its own increment, and walk the last."""
        if not isinstance(count, np.ndarray) and count == 1:
            return self.walk(steps, start)
        states = [start]
        while len(states) <= _WARM_UP and some(count > len(states)):
            states.append(self.walk(steps, states[-1]))
        end = self.walk(steps, _interpolate(states, count - 1))
        return _interpolate([start, end], minimum(count, 1))

    def walk(
        self, steps: Iterable[Step], start: Clocks, events: list[Event] | None = None
    ) -> Clocks:
        """The clocks after some steps. A batch of one may also collect their `events`."""
        clocks = dict(start)
        busy: list[Num] = []  # added up only when a step needs the compute clock
        for step in steps:
            if isinstance(step, Run):
                busy.append(time := self._time_s(step))
                if isinstance(step.op, Collective | Host):
                    _expose(clocks, domain_of(step.op), time)
            elif isinstance(step, Work):
                busy.append(self._fold(step, clocks))
            else:
                if busy:
                    clocks[COMPUTE], busy = total([clocks[COMPUTE], *busy]), []
                self._synchronise(step, clocks, events)
            if busy and events is not None:
                _record_busy(step, clocks, busy.pop(), events)
        if busy:
            clocks[COMPUTE] = total([clocks[COMPUTE], *busy])
        return clocks

    def _time_s(self, step: Run | Launch) -> Num:
        if not isinstance(step.times, np.ndarray):
            return scale(self.prices.time_s(step.op), step.times)
        if id(step) not in self._times:  # the step is kept too, so that its id stays its own
            self._times[id(step)] = step, self.prices.time_s(step.op) * step.times
        return self._times[id(step)][1]

    def _fold(self, work: Work, clocks: Clocks) -> Num:
        if work not in self._folded:
            self._folded[work] = self.walk(work.steps, {COMPUTE: 0.0})
        for domain, time in exposed(self._folded[work]).items():
            _expose(clocks, domain, time)
        return self._folded[work][COMPUTE]

    def _synchronise(self, step: Step, clocks: Clocks, events: list[Event] | None) -> None:
        now = clocks[COMPUTE]
        if isinstance(step, Launch):
            self._launch(step, clocks, events)
        elif isinstance(step, Wait) and step.clock in clocks:
            if late := some(clocks[step.clock] > now):
                clocks[COMPUTE] = maximum(now, clocks[step.clock])
            _expose(clocks, step.domain, clocks[COMPUTE] - now if late else 0.0)
        elif isinstance(step, Mark):
            clocks[step.clock] = now
        elif isinstance(step, Release) and f"held {step.stream}" in clocks:
            begin = maximum(clocks.get(step.stream, 0.0), now)
            clocks[step.stream] = begin + clocks[f"held {step.stream}"]
            clocks[f"held {step.stream}"] = 0.0
            if events is not None:
                _place_held(events, step.stream, float(begin))

    def _launch(self, step: Launch, clocks: Clocks, events: list[Event] | None) -> None:
        time = self._time_s(step)
        stream = f"held {step.stream}" if step.held else step.stream
        begin = clocks.get(stream, 0.0)
        if not step.held:
            begin = _later(begin, clocks.get(step.after, 0.0))
        clocks[stream] = add(begin, time)
        if step.signal and isinstance(step.times, np.ndarray):
            # In the rows of a batch that do not launch it, nothing may come to wait for the queue.
            earlier = clocks.get(step.signal, 0.0)
            clocks[step.signal] = where(step.times > 0, clocks[stream], earlier)
        elif step.signal:
            clocks[step.signal] = clocks[stream]
        if events is not None:
            events.append(Event(step.op, stream, float(begin), float(clocks[stream])))
        if not step.in_bubble and some(stall := self.prices.stall(step.op)):
            clocks[COMPUTE] = add(clocks[COMPUTE], lost := stall * time)
            _expose(clocks, domain_of(step.op), lost)


def _later(a: Num, b: Num) -> Num:
    """No clock is before zero, where each starts."""
    if not isinstance(a, np.ndarray) and a == 0:
        return b
    return a if not isinstance(b, np.ndarray) and b == 0 else maximum(a, b)


def _expose(clocks: Clocks, domain: str, time: Num) -> None:
    key = f"exposed {domain}"
    clocks[key] = add(clocks.get(key, 0.0), time)


def _interpolate(states: list[Clocks], position: Num) -> Clocks:
    """The clocks at a position along `states`; past the last, each keeps its own last increment."""
    last = len(states) - 1
    if last == 0 or not some(position != last):
        return states[-1]
    first = last - 1 if not some(position < last - 1) else 0
    weights = [clip(position - i, 0, 1) for i in range(first, last - 1)]
    weights.append(maximum(position - (last - 1), 0))
    clocks = {}
    for key in states[-1]:
        times = [state.get(key, 0.0) for state in states[first:]]
        clocks[key] = times[0]
        for before, after, weight in zip(times, times[1:], weights, strict=False):
            if after is not before:
                clocks[key] = clocks[key] + weight * (after - before)
    return clocks


def _record_busy(step: Step, clocks: Clocks, time: Num, events: list[Event]) -> None:
    begin = float(clocks[COMPUTE])
    clocks[COMPUTE] = end = begin + float(time)
    if isinstance(step, Work):
        events.append(Event(step, COMPUTE, begin, end))
    elif isinstance(step, Run):
        stream = domain_of(step.op) if isinstance(step.op, Collective | Host) else COMPUTE
        events.append(Event(step.op, stream, begin, end))


def _place_held(events: list[Event], stream: str, begin: float) -> None:
    for index in range(len(events) - 1, -1, -1):
        what, where, start_s, end_s = events[index]
        if where == f"held {stream}":
            events[index] = Event(what, stream, begin + start_s, begin + end_s)
            if start_s == 0:
                return
