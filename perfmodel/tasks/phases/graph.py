"""The graph of a job's phases: when each runs, what memory it needs, and which rules it must keep.

Phases are listed in an order that they may run in. One starts when those that it names have ended
and its pools are free: list scheduling, with a clock for each pool. Sizes may be arrays.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from perfmodel.arrays import Mask, Num, largest, total
from perfmodel.lazy import cached_property
from perfmodel.lowering.constraints import Rule
from perfmodel.results.bill import Bill
from perfmodel.results.evaluation import Evaluation, step_time_s
from perfmodel.tasks.phases.pools import DevicePool, joint_bill


@dataclass(frozen=True, eq=False)
class JobPhase:
    """One thing that a job does. Without a case it only takes time, and without a pool, only the
    host's."""

    name: str
    pools: tuple[DevicePool, ...]  # that it keeps busy; its case runs on the first
    case: Evaluation[Any] | None = None
    steps: Num = 1.0  # of its case
    extra_s: Num = 0.0  # beside them, such as sending its output on with `DevicePool.send_s`
    after: tuple[str, ...] = ()  # phases of other pools, or of the host, that it waits for
    # Of its own memory, what stays on each GPU while the pool's other phases run. Phases that
    # name the same thing share one copy of it.
    resident_bytes: Mapping[str, Num] = field(default_factory=dict)
    own_bytes: Num | None = None  # its peak on one GPU, if not its case's
    own_s: Num | None = None  # the time of its steps, if not its case's
    evicts: Collection[str] = ()  # what others keep, but which waits on the host while it runs

    @cached_property
    def time_s(self) -> Num:
        if self.case is None or self.own_s is not None:
            return self.extra_s + (0.0 if self.own_s is None else self.own_s)
        return self.steps * step_time_s(self.case.steps) + self.extra_s


class Interval(NamedTuple):
    start_s: Num
    end_s: Num


@dataclass(frozen=True, eq=False)
class PhaseGraph:
    phases: tuple[JobPhase, ...]

    def __getitem__(self, name: str) -> JobPhase:
        return next(phase for phase in self.phases if phase.name == name)

    @cached_property
    def pools(self) -> list[DevicePool]:
        return list(dict.fromkeys(pool for phase in self.phases for pool in phase.pools))

    # Time

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """When each phase runs, in one pass through the graph."""
        found: dict[str, Interval] = {}
        free_s: dict[DevicePool, Num] = dict.fromkeys(self.pools, 0.0)
        for phase in self.phases:
            waits_s = [*(free_s[x] for x in phase.pools), *(found[x].end_s for x in phase.after)]
            start_s = largest([0.0, *waits_s])
            found[phase.name] = Interval(start_s, start_s + phase.time_s)
            free_s |= dict.fromkeys(phase.pools, found[phase.name].end_s)
        return found

    @property
    def time_s(self) -> Num:
        return largest(each.end_s for each in self.intervals.values())

    def busy_s(self, pool: DevicePool) -> Num:
        return total(phase.time_s for phase in self.phases if pool in phase.pools)

    # Memory

    def beside(self, phase: JobPhase) -> dict[str, Num]:
        """Return what other phases keep on a phase's GPUs."""
        others = (x for x in self.phases if x.pools and x.pools[:1] == phase.pools[:1])
        kept = {name: size for x in others for name, size in x.resident_bytes.items()}
        absent = {*phase.resident_bytes, *phase.evicts}
        return {name: size for name, size in kept.items() if name not in absent}

    def peak_bytes(self, phase: JobPhase) -> Num:
        own = phase.own_bytes
        if own is None:
            own = 0.0 if phase.case is None else phase.case.peak_memory_bytes
        return own + total(self.beside(phase).values())

    @property
    def fits(self) -> Mask:
        placed = (phase for phase in self.phases if phase.pools)
        return reduce(
            and_, (self.peak_bytes(x) <= x.pools[0].system.gpu.memory_bytes for x in placed)
        )

    # Rules and costs

    def rules(self) -> Iterator[Rule]:
        return self._of_cases(lambda case: case.rules())

    def launch_rules(self, given: Collection[str] = ()) -> Iterator[Rule]:
        return self._of_cases(lambda case: case.launch_rules(given))

    def _of_cases(self, read: Callable[[Evaluation[Any]], Iterable[Rule]]) -> Iterator[Rule]:
        """Yield the last phase's first, since a job's plain keys are those of its last case."""
        for phase in reversed(self.phases):
            if phase.case is not None:
                pool = phase.pools[0]
                where = f"in the {phase.name} {'pool' if phase.name == pool.name else 'phase'}"
                yield from named(where, read(phase.case))

    @property
    def bill(self) -> Bill:
        return joint_bill(self.pools)

    @property
    def idle_gpus(self) -> Num:
        """Those that no phase gives a rank."""

        def used(pool: DevicePool) -> Num:
            cases = (x.case for x in self.phases if x.case and x.pools[0] is pool)
            return largest(case.workload.layout.world for case in cases)

        return total(pool.system.num_devices - used(pool) for pool in self.pools)


def named(where: str, rules: Iterable[Rule]) -> Iterator[Rule]:
    """Yield rules whose reasons say which part of a job they are about."""
    return (rule._replace(reason=f"{where}, {rule.reason}") for rule in rules)
