"""Contention: traffic that shares a link with another domain's takes longer."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from perfmodel.arrays import Num, maximum, scale, some, total
from perfmodel.costs.collectives import Transfer
from perfmodel.engine.op_times import OpTimes, PerLink
from perfmodel.operations import Collective, Kernel
from perfmodel.parallel.qos import overlap_in_time
from perfmodel.program import Launch, Program, Run, Step, Work, operations

_EQUAL = PerLink(4, 4)  # the priority of traffic that QoS does not name


def contended(
    alone: OpTimes, step: Program, dp_overlap: bool, priorities: Mapping[str, PerLink]
) -> OpTimes:
    """The times once the domains of a whole `step` share their links."""
    counts: dict[Step, list[Num]] = defaultdict(list)
    for steps, times in step:
        for each in steps:
            counts[each].append(times)
    runs = {
        each: list(operations([each])) for each in counts if isinstance(each, Run | Launch | Work)
    }
    domains = {x.op.domain for each in runs.values() for x in each if isinstance(x.op, Collective)}
    if not any(overlap_in_time(one, other, dp_overlap) for one in domains for other in domains):
        return alone
    wire: dict[str, list[tuple[Transfer, Num]]] = defaultdict(list)
    computing = []
    for each, own in runs.items():
        count, kernels_s = total(counts[each]), []
        for run in own:
            if isinstance(run.op, Collective):
                wire[run.op.domain].append((alone.transfer(run.op), scale(run.times, count)))
            elif isinstance(run.op, Kernel):
                kernels_s.append(scale(alone.time_s(run.op), run.times))
        computing += [scale(total(kernels_s), count)] if kernels_s else []
    compute_s = maximum(total(computing), 1e-12)
    up, out = (
        _waits(
            {name: _busy_s(sent, key) for name, sent in wire.items()},
            {name: priorities.get(name, _EQUAL)[link] for name in wire},
            compute_s,
            dp_overlap,
        )
        for link, key in enumerate(("scale_up_s", "scale_out_s"))
    )
    return replace(alone, waits={domain: PerLink(up[domain], out[domain]) for domain in wire})


def _busy_s(sent: list[tuple[Transfer, Num]], link: str) -> Num:
    counts: dict[Transfer, list[Num]] = {}
    for transfer, times in sent:
        counts.setdefault(transfer, []).append(times)
    busy = ((getattr(transfer, link), times) for transfer, times in counts.items())
    return total(scale(each_s, total(times)) for each_s, times in busy if some(each_s))


def _waits(
    busy_s: Mapping[str, Num], priority: Mapping[str, Num], compute_s: Num, dp_overlap: bool
) -> dict[str, Num]:
    """How long each domain waits on one kind of link, per second that it sends.

    A transfer meets another domain's traffic for the share of the step that this keeps the link
    busy. At equal priority the two take turns; otherwise the lower one does all the waiting.
    """
    step_s = total([compute_s, *busy_s.values()])
    return {
        name: total(
            scale(busy_s[other], 1 * (priority[other] >= own) + 1 * (priority[other] > own))
            for other in busy_s
            if overlap_in_time(name, other, dp_overlap) and some(busy_s[other])
        )
        / step_s
        for name, own in priority.items()
    }
