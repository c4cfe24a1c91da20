"""Contention: traffic that shares a link with another domain's takes longer.

A transfer meets another domain's traffic for the share of the time that this keeps the link busy.
At equal priority the two take turns; otherwise the lower one does all the waiting.

Overlapped data parallelism is a case apart, since it may run in only one or two passes of a step.
It meets only the traffic of those passes, and what it costs the others is charged there, as a
stall. So a link never carries more than its rate, and overlapping never costs more than waiting.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from perfmodel.arrays import Num, add, largest, maximum, minimum, scale, some, total
from perfmodel.costs.collectives import Transfer
from perfmodel.costs.datasheet import arithmetic
from perfmodel.engine.op_times import OpTimes, PerLink
from perfmodel.operations import Collective, Host, Lookup, MemoryPass, Offload
from perfmodel.parallel.qos import overlap_in_time
from perfmodel.program import Launch, Program, Run, Step, Work, operations

_EQUAL = PerLink(4, 4)  # the priority of traffic that QoS does not name
_TINY_S = 1e-30  # keeps an absent domain from dividing by zero


class _Traffic(NamedTuple):
    """What one domain sends in a step."""

    time_s: Num
    busy_s: PerLink  # how long it keeps each kind of link busy


class _Load(NamedTuple):
    """What the kernels of one step compute and move."""

    flops: dict[str, Num]  # by the type of their arithmetic
    moved_bytes: Num


@dataclass(eq=False)
class Tally:
    """The times of a step's operations, each with the device and the fabric to itself."""

    alone: OpTimes
    step: Program
    _traffic: dict[str, _Traffic] = field(default_factory=dict)
    _serial_s: dict[Step, Num] = field(default_factory=dict)

    def __post_init__(self) -> None:
        counts: dict[Step, list[Num]] = defaultdict(list)
        for steps, times in self.step:
            for step in steps:
                if isinstance(step, (Run, Launch, Work)):
                    counts[step].append(times)
        self.counts = {step: total(times) for step, times in counts.items()}
        self.sent: dict[str, list[tuple[Collective, Num]]] = defaultdict(list)
        for step, count in self.counts.items():
            for run in operations([step]):
                if isinstance(run.op, Collective):
                    self.sent[run.op.domain].append((run.op, scale(run.times, count)))

    def traffic(self, domain: str) -> _Traffic:
        if domain not in self._traffic:
            self._traffic[domain] = self._summed(domain)
        return self._traffic[domain]

    def nic_s(self, domain: str) -> Num:
        """Return how long a domain keeps a NIC busy, at a site that may beat the curves."""
        time_s, busy_s = self.traffic(domain)
        return minimum(busy_s.scale_out, time_s) if some(busy_s.scale_out) else 0.0

    def _summed(self, domain: str) -> _Traffic:
        counts: dict[Transfer, list[Num]] = defaultdict(list)
        for op, times in self.sent.get(domain, ()):
            counts[self.alone.transfer(op)].append(times)
        transfers = [(transfer, total(times)) for transfer, times in counts.items()]
        time_s, up_s, out_s = (
            total(scale(getattr(transfer, key), times) for transfer, times in transfers)
            for key in ("time_s", "scale_up_s", "scale_out_s")
        )
        return _Traffic(time_s, PerLink(up_s, out_s))

    def serial_s(self, step: Step) -> Num:
        """Return the time of its kernels and collectives, but for overlapped data parallelism."""
        if (serial_s := self._serial_s.get(step)) is None:
            time_s = self.alone.time_s
            times_s = [
                scale(time_s(run.op), run.times)
                for run in operations([step])
                if not isinstance(run.op, (Host, Offload)) and not _is_overlapped_dp(run)
            ]
            serial_s = self._serial_s[step] = total(times_s)
        return serial_s

    def work_j(self) -> Num:
        """Return the energy of the kernels' FLOPs and bytes. Sizes are summed before any count or
        rate is applied, since they vary in fewer dimensions."""
        costs, flops, moved = self.alone.cost.calibrated, defaultdict(list), []
        for step, count in self.counts.items():
            load = self._load(step)
            for dtype, each in load.flops.items():
                flops[dtype].append(scale(each, count))
            moved.append(scale(load.moved_bytes, count))
        arithmetic_j = (total(x) * costs.joules_per_flop(dtype) for dtype, x in flops.items())
        chip = costs.chip
        return total(arithmetic_j) * chip.mixed_energy + total(moved) * chip.joules_per_byte

    def _load(self, step: Step) -> _Load:
        gpu, flops, moved = self.alone.cost.system.gpu, defaultdict(list), []
        for run in operations([step]):
            if isinstance(op := run.op, (MemoryPass, Lookup)):
                moved.append(scale(op.moved_bytes, run.times))
            elif not isinstance(op, (Collective, Host, Offload)):
                op = self.alone.first(op)
                flops[arithmetic(op, gpu)].append(scale(op.flops, run.times))
                moved.append(scale(op.touched_bytes, run.times))
        return _Load({dtype: total(each) for dtype, each in flops.items()}, total(moved))

    def step_s(self) -> Num:
        return total(scale(self.serial_s(step), count) for step, count in self.counts.items())

    def beside_s(self, steps: Sequence[Step]) -> Num:
        """Return how much of the data parallelism in some steps has other work beside it."""
        launches = [step for step in steps if isinstance(step, Launch) and _is_overlapped_dp(step)]
        if not launches:
            return 0.0
        sending_s = total(scale(self.alone.time_s(x.op), x.times) for x in launches)
        return minimum(sending_s, total(map(self.serial_s, steps)))


def _is_overlapped_dp(run: Run | Launch) -> bool:
    return isinstance(run, Launch) and run.op.domain == "dp"


def contended(tally: Tally, dp_overlap: bool, priorities: Mapping[str, PerLink]) -> OpTimes:
    """Return the times once the domains of a whole step share their links."""
    alone = tally.alone
    rivals = {
        domain: [other for other in tally.sent if overlap_in_time(domain, other, dp_overlap)]
        for domain in tally.sent
    }
    if not any(rivals.values()):
        return alone
    traffic = {domain: tally.traffic(domain) for domain in rivals}
    step_s = maximum(tally.step_s(), _TINY_S)

    def met(domain: str, others: Sequence[str], link: int, delays: bool = False) -> Num:
        """Return how long a domain waits on a link, or `delays` the others, per second it sends."""
        terms = []
        for other in others:
            mine, theirs = (priorities.get(name, _EQUAL)[link] for name in (domain, other))
            turns = _turns(theirs, mine) if delays else _turns(mine, theirs)
            terms.append(scale(traffic[other].busy_s[link], turns))
        busy_s = total(terms)
        return busy_s / step_s if some(busy_s) and some(traffic[domain].busy_s[link]) else 0.0

    links = range(len(PerLink._fields))
    apart = dp_overlap and "dp" in rivals
    waits = {}
    for domain, others in rivals.items():
        others = [name for name in others if not (apart and name == "dp")]
        waits[domain] = PerLink(*(met(domain, others, link) for link in links))
    if not apart:
        return replace(alone, waits=waits)

    dp = traffic["dp"]
    beside_s = total(scale(tally.beside_s(steps), times) for steps, times in tally.step)
    beside = beside_s / maximum(dp.time_s, _TINY_S)
    waits["dp"] = PerLink(*(scale(share, beside) for share in waits["dp"]))
    waited_s = largest(map(scale, dp.busy_s, waits["dp"]))
    delayed_s = waited_s
    if priorities:
        shares = (scale(met("dp", rivals["dp"], link, delays=True), beside) for link in links)
        delayed_s = largest(map(scale, dp.busy_s, shares))
    # While it meets other traffic there is no kernel for it to slow.
    slowed_s = alone.stall("dp") * maximum(dp.time_s - (waited_s + delayed_s) / 2, 0.0)
    stall = minimum((delayed_s + slowed_s) / maximum(add(dp.time_s, waited_s), _TINY_S), 1.0)
    return replace(alone, waits=waits, stalls={"dp": stall})


def _turns(priority: Num, other: Num) -> Num:
    """Return 1 at equal priority, 2 for the lower of the two, and 0 for the higher."""
    return 1 * (other >= priority) + 1 * (other > priority)
