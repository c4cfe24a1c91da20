"""Where the time goes, for a batch of one: by category, by domain and by operation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from perfmodel.arrays import Num, integer, maximum, minimum, scalar, scale, total, where
from perfmodel.costs.base import CostModel
from perfmodel.engine.estimate import LOCAL_WAITS, Estimate
from perfmodel.engine.programs import Programs
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.layer import module_of
from perfmodel.operations import Collective, Host, Offload, Operation, category
from perfmodel.parallel.layout import ALONE, Layout
from perfmodel.parallel.qos import DOMAINS, ParallelCommDomain
from perfmodel.parallel.ranks import rank_lists
from perfmodel.program import Step, operations

KERNELS = ("gemm", "attention", "embedding", "elementwise", "optimizer")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")


@dataclass(frozen=True)
class Domain:
    """One kind of parallelism's traffic in a step, from one GPU."""

    size: int
    bytes: float
    time_s: float
    exposed_s: float
    crosses_nodes: bool
    link: str  # that limits its longest collective


class WeightedStep(NamedTuple):
    estimate: Estimate
    share: Num  # of a task's steps


def mean(steps: Iterable[WeightedStep], read: Callable[[Estimate], Num]) -> Num:
    return total(scale(read(estimate), share) for estimate, share in steps)


class Entry(NamedTuple):
    """An operation, on the stage that sets the pace."""

    phase: str
    op: Operation
    times: float  # that it runs in the mean step
    each_s: float


def entries(steps: Iterable[WeightedStep]) -> Iterator[Entry]:
    for estimate, share in steps:
        slowest = estimate.slowest_stage
        time_s = estimate.times_of(slowest).time_s
        runs: dict[tuple[str, Step], Num] = defaultdict(float)
        for phase, (program, repeats) in estimate.all_repeats(slowest):
            for step in program:
                runs[phase, step] += repeats
        counts: dict[tuple[str, Operation], Num] = defaultdict(float)
        for (phase, step), repeats in runs.items():
            for run in operations([step]):
                counts[phase, run.op] += run.times * repeats
        for (phase, op), times in counts.items():
            if (times := scalar(times * share)) and (each_s := scalar(time_s(op))):
                yield Entry(phase, op, times, each_s)


def serialized_s(counted: Iterable[Entry]) -> dict[str, float]:
    """By category, as if nothing overlapped."""
    found = dict.fromkeys((*KERNELS, *COLLECTIVES), 0.0)
    for _, op, times, each_s in counted:
        if not isinstance(op, (Host, Offload)):
            found[category(op)] += each_s * times
    return found


def domains(steps: Sequence[WeightedStep], counted: Iterable[Entry]) -> dict[str, Domain]:
    sent: dict[str, list[tuple[float, float, Collective]]] = defaultdict(list)
    for _, op, times, each_s in counted:
        if isinstance(op, Collective):
            sent[op.domain].append((each_s * times, scalar(op.wire_bytes) * times, op))
    found, first = {}, steps[0].estimate
    for name, each in sent.items():
        longest = max(each, key=lambda entry: entry[0])[2]
        size = integer(first.workload.layout.groups.get(name, ALONE).size)
        found[name] = Domain(
            size if size > 1 else integer(longest.group.size),
            sum(entry[1] for entry in each),
            sum(entry[0] for entry in each),
            scalar(mean(steps, partial(Estimate.exposed_s, domain=name))),
            any(first.uncontended.transfer(entry[2]).crosses_nodes for entry in each),
            first.uncontended.cost.describe(longest)[1],
        )
    return _share_waits(found)


def waits_s(steps: Sequence[WeightedStep]) -> dict[str, Num]:
    """The waits that no overlap of operations removes."""
    return {
        **{name: mean(steps, partial(Estimate.exposed_s, domain=name)) for name in LOCAL_WAITS},
        "bubble": mean(steps, lambda step: step.bubble_s),
        "input": mean(steps, lambda step: step.step_time_s - step.device_s),
    }


def idle_s(steps: Sequence[WeightedStep]) -> dict[str, float]:
    """Those of `waits_s` that this step has."""
    return {name: scalar(time_s) for name, time_s in waits_s(steps).items() if time_s > 0}


def modules_s(steps: Iterable[WeightedStep]) -> dict[str, float]:
    """Each module's passes, walked alone and summed over the stages."""
    times: dict[str, float] = defaultdict(float)
    for estimate, share in steps:
        for work in (each for each in estimate.workload.blocks if each.passes):
            both = (step for unit in work.units for step in (*unit.forward, *unit.backward))
            repeats = work.block.repeat * work.passes * estimate.microbatches * share
            times[work.block.name] += scalar(estimate.scheduler.walk(both).compute_s * repeats)
    return {name: time_s for name, time_s in times.items() if time_s}


def comm_domains(layout: Layout, found: Mapping[str, Domain]) -> Iterator[ParallelCommDomain]:
    for name in DOMAINS:
        ranks = rank_lists(replace(layout.groups[name], world=layout.world))
        each = found.get(name)
        sent = (each.bytes, each.bytes * each.exposed_s / each.time_s) if each else (0.0, 0.0)
        yield ParallelCommDomain(name, ranks, len(ranks[0]), *sent)


def operation_rows(steps: Iterable[WeightedStep]) -> list[dict[str, Any]]:
    """Return the rows of a result's table of operations."""
    steps = [WeightedStep(_by_module(estimate), share) for estimate, share in steps]
    works = (work for estimate, _ in steps for work in estimate.workload.blocks)
    paths, cost = dict(chain(*map(_paths, works))), steps[0].estimate.uncontended.cost
    return [
        {**operation_row(entry, cost), "module": paths.get(entry.op, entry.op.module)}
        for entry in entries(steps)
    ]


def _by_module(estimate: Estimate) -> Estimate:
    """Return the same step, in which blocks of different names share no operation."""
    lowered: dict[tuple[str, int], Any] = defaultdict(dict)
    blocks = [
        replace(work, lowered=lowered[work.block.name, id(work.lowered)])
        for work in estimate.workload.blocks
    ]
    return replace(estimate, programs=Programs(replace(estimate.workload, blocks=blocks)))


def _paths(work: BlockWork) -> Iterator[tuple[Operation, str]]:
    """Yield a block's operations with their module paths. Of two for one, the later is longer."""
    for unit in work.units:
        steps = *unit.forward, *unit.backward, *unit.gathers, *unit.reductions, *unit.after_update
        yield from ((run.op, work.block.name) for run in operations(steps))
    for layer, lowered in zip(work.block.layers, work.layers, strict=False):  # tables are one layer
        for run in operations((*lowered.forward, *lowered.backward)):
            yield run.op, f"{work.block.name}.{run.op.module or module_of(layer)}"


def operation_row(entry: Entry, cost: CostModel) -> dict[str, Any]:
    phase, op, times, each_s = entry
    row = {"name": op.name, "pass": phase, "category": category(op), "count": times}
    row |= {"each_s": each_s, "time_s": each_s * times, "flops": 0.0, "bytes": 0.0}
    row["shape"] = tuple(integer(size) for size in op.shape)
    row["kernels"] = (
        0.0 if isinstance(op, Host) else scalar(op.kernels)
    )  # the host runs none itself
    if isinstance(op, Collective):
        row |= {
            "bytes": scalar(op.size_bytes),
            "domain": op.domain,
            "ranks": integer(op.group.size),
        }
        return row | dict(zip(("algorithm", "link"), cost.describe(op), strict=True))
    if isinstance(op, Host):
        return row
    if isinstance(op, Offload):
        return row | {"bytes": scalar(op.size_bytes), "link": "host"}
    row["source"] = cost.kernel_source(op)
    return row | {"flops": scalar(op.flops), "bytes": scalar(op.moved_bytes)}


def shared_waits_s(sent_s: Mapping[str, Num], waited_s: Mapping[str, Num]) -> dict[str, Num]:
    """On a shared stream a collective also waits for those ahead of it: charge that to them, as
    far as they were hidden."""
    hidden_s = {name: maximum(sent_s[name] - waited_s[name], 0.0) for name in sent_s}
    excess_s = {name: maximum(waited_s[name] - sent_s[name], 0.0) for name in sent_s}
    sums_s = total(hidden_s.values()), total(excess_s.values())
    gain, loss = (minimum(*sums_s) / where(each > 0, each, 1.0) for each in sums_s)
    return {
        name: minimum(waited_s[name] + gain * hidden_s[name], sent_s[name])
        + (1 - loss) * excess_s[name]
        for name in sent_s
    }


def _share_waits(domains: dict[str, Domain]) -> dict[str, Domain]:
    exposed_s = shared_waits_s(
        {name: each.time_s for name, each in domains.items()},
        {name: each.exposed_s for name, each in domains.items()},
    )
    return {
        name: replace(x, exposed_s=(own := scalar(exposed_s[name])), time_s=max(x.time_s, own))
        for name, x in domains.items()
    }
