"""The scheduler: one clock per stream, so that exposed time falls out of the dependencies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from perfmodel.arrays import Num, add, clip, collapsed, maximum, minimum, scale, some, total, where
from perfmodel.operations import Collective, Host, Offload, Operation
from perfmodel.program import COMPUTE, Clock, Launch, Mark, Program, Release, Run, Step, Wait, Work

_WARM_UP = 3  # repeats walked before the clocks advance by their own increments
_BLOCKING = Collective, Host, Offload
K = TypeVar("K")


@dataclass(eq=False, slots=True)
class Clocks:
    """Sums are put off: most are never read, and in the others small arrays then add first."""

    at: dict[Clock, Num]  # where each stream and event stands
    held: dict[Clock, Num]  # work that waits for its stream's next Release
    waited: dict[str, Num]  # how long compute has waited for other streams, by domain
    busy: list[Num]  # what compute has done since its own clock was last moved
    lost: list[tuple[str, Num, Num]]  # to blocking operations and stalls: domain, time and count

    @classmethod
    def zero(cls) -> "Clocks":
        return cls({COMPUTE: 0.0}, {}, {}, [], [])

    def resumed(self) -> "Clocks":
        """A copy to walk on from, which counts what is lost afresh."""
        at = self.at | {COMPUTE: self.compute_s}
        return Clocks(at, self.held.copy(), self.waited.copy(), [], [])

    def ended(self) -> "Clocks":
        """Return them without the other streams, which in a batch take much memory."""
        return Clocks({COMPUTE: self.compute_s}, {}, self.waited, [], self.lost)

    @property
    def compute_s(self) -> Num:
        if self.busy:
            self.at[COMPUTE], self.busy = total([self.at[COMPUTE], *self.busy]), []
        return self.at[COMPUTE]

    @property
    def domains(self) -> set[str]:
        return {*self.waited, *(each[0] for each in self.lost)}

    def exposures(self, domain: str) -> list[Num]:
        """The terms of how long compute has stood still for a domain."""
        lost = [scale(time, count) for name, time, count in self.lost if name == domain]
        return [*lost, self.waited[domain]] if domain in self.waited else lost

    @property
    def exposed(self) -> dict[str, Num]:
        return {domain: total(self.exposures(domain)) for domain in sorted(self.domains)}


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
    _folded: dict[Work, tuple[Num, dict[str, Num]]] = field(default_factory=dict)
    _times: dict[Run | Launch, Num] = field(default_factory=dict)
    _stalls: dict[Launch, Num] = field(default_factory=dict)

    def run(self, program: Program, after: Clocks | None = None) -> Clocks:
        """The clocks at the end of a program, which may come `after` another. Its cost does not
        grow with the repeat counts."""
        clocks = after.resumed() if after else Clocks.zero()
        clocks.lost += after.lost if after else ()
        for steps, count in program:
            if not steps or not some(count := collapsed(count)):
                continue
            if not isinstance(count, np.ndarray) and count == 1:
                self._walk(steps, clocks)
                continue
            if all(isinstance(step, (Run, Work)) for step in steps):
                once = self._walk(steps, Clocks.zero())
                clocks.busy.append(scale(total(once.busy), count))
            else:
                start = clocks.resumed()
                once = self._last_repeat(steps, count, start)
                end = _interpolate([start, once.resumed()], minimum(count, 1))
                clocks = Clocks(end.at, end.held, end.waited, [], clocks.lost)
            clocks.lost += [(domain, time, count) for domain, time, _ in once.lost]
        return clocks

    def _last_repeat(self, steps: Sequence[Step], count: Num, start: Clocks) -> Clocks:
        """Walk a few repeats, advance each clock by its own increment, and walk the last."""
        # Held work, its own or the last block's, reaches its stream a repeat late, so the clocks
        # settle a repeat later. Where compute waits for nothing, they settle a repeat sooner.
        holds = bool(start.held) or any(isinstance(x, Launch) and x.held for x in steps)
        warm_up = _WARM_UP + holds - (not any(isinstance(x, Wait) for x in steps))
        states = [start]
        while len(states) <= warm_up and some(count > len(states)):
            states.append(self.walk(steps, states[-1]).resumed())
        return self.walk(steps, _interpolate(states, count - 1))

    def walk(
        self, steps: Iterable[Step], start: Clocks | None = None, events: list[Event] | None = None
    ) -> Clocks:
        """The clocks after some steps. A batch of one may also collect their `events`."""
        clocks = start.resumed() if start else Clocks.zero()
        if events is None:
            return self._walk(steps, clocks)
        for step in steps:
            self._record(step, clocks, events)
        return clocks

    def _walk(self, steps: Iterable[Step], clocks: Clocks) -> Clocks:
        for step in steps:
            if isinstance(step, Run):
                clocks.busy.append(time := self._time_s(step))
                if isinstance(step.op, _BLOCKING):
                    clocks.lost.append((step.op.domain, time, 1))
            elif isinstance(step, Work):
                time, exposed = self._fold(step)
                clocks.busy.append(time)
                clocks.lost += [(domain, each, 1) for domain, each in exposed.items()]
            elif isinstance(step, Launch):
                self._launch(step, clocks)
            elif isinstance(step, Wait):
                _wait(step, clocks)
            elif isinstance(step, Mark):
                clocks.at[step.clock] = clocks.compute_s
            else:
                _release(step, clocks)
        return clocks

    def _record(self, step: Step, clocks: Clocks, events: list[Event]) -> None:
        """Walk one step, and note when it ran."""
        now_s = float(clocks.compute_s)
        if isinstance(step, Launch):
            begin, end = self._launch(step, clocks)
            events.append(Event(step.op, step.stream.name, float(begin), float(end), step.held))
        elif isinstance(step, Release) and step.stream in clocks.held:
            _place_held(events, float(_release(step, clocks)))
        else:
            end_s = float(self._walk([step], clocks).compute_s)
            if isinstance(step, (Run, Work)):
                what = step if isinstance(step, Work) else step.op
                events.append(Event(what, getattr(what, "domain", COMPUTE.name), now_s, end_s))

    def _time_s(self, step: Run | Launch) -> Num:
        if (time := self._times.get(step)) is None:
            time = self._times[step] = scale(self.prices.time_s(step.op), collapsed(step.times))
        return time

    def _fold(self, work: Work) -> tuple[Num, dict[str, Num]]:
        if (folded := self._folded.get(work)) is None:
            clocks = self._walk(work.steps, Clocks.zero())
            folded = self._folded[work] = clocks.compute_s, clocks.exposed
        return folded

    def _launch(self, step: Launch, clocks: Clocks) -> tuple[Num, Num]:
        """When it begins and ends."""
        time, at = self._time_s(step), clocks.at
        queues = clocks.held if step.held else at
        begin = queues.get(step.stream, 0.0)
        if not step.held and step.after in at:
            begin = _later(begin, clocks.compute_s if step.after is COMPUTE else at[step.after])
        queues[step.stream] = end = add(begin, time)
        if step.signal and isinstance(step.times, np.ndarray) and not step.times.all():
            # In the rows of a batch that do not launch it, nothing may come to wait for the queue.
            at[step.signal] = where(step.times > 0, end, at.get(step.signal, 0.0))
        elif step.signal:
            at[step.signal] = end
        if not step.in_bubble and some(stall := self.prices.stall(step.op.domain)):
            if (lost := self._stalls.get(step)) is None:
                lost = self._stalls[step] = stall * time
            clocks.busy.append(lost)
            clocks.lost.append((step.op.domain, lost, 1))
        return begin, end


def _wait(step: Wait, clocks: Clocks) -> None:
    if (ready := clocks.at.get(step.clock)) is None:
        return
    now = clocks.compute_s
    late: Num = 0.0
    if some(ready > now):
        clocks.at[COMPUTE] = maximum(now, ready)
        late = clocks.at[COMPUTE] - now
    _advance(clocks.waited, step.domain, late)


def _release(step: Release, clocks: Clocks) -> Num:
    """When the held work begins."""
    if step.stream not in clocks.held:
        return 0.0
    begin = maximum(clocks.at.get(step.stream, 0.0), clocks.compute_s)
    clocks.at[step.stream], clocks.held[step.stream] = begin + clocks.held[step.stream], 0.0
    return begin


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
    moved: dict[tuple[int, ...], Num] = {}  # an event often stands where its stream does

    def along(tables: Sequence[dict[K, Num]]) -> dict[K, Num]:
        found = {}
        for key in tables[-1]:
            times = [table.get(key, 0.0) for table in tables]
            if (same := tuple(map(id, times))) not in moved:
                pairs = zip(times, times[1:], weights, strict=False)
                moved[same] = total([times[0], *(w * (b - a) for a, b, w in pairs if b is not a)])
            found[key] = moved[same]
        return found

    at, held, waited = zip(*((x.at, x.held, x.waited) for x in states[first:]), strict=True)
    return Clocks(along(at), along(held), along(waited), [], [])


def _place_held(events: list[Event], begin: float) -> None:
    for index in range(len(events) - 1, -1, -1):
        what, stream, start_s, end_s, held = events[index]
        if held:
            events[index] = Event(what, stream, begin + start_s, begin + end_s)
            if start_s == 0:
                return
