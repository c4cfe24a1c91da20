"""What a step is made of, for a whole batch: `Result.breakdown_s` on arrays."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from perfmodel.arrays import Num, add, masked, maximum, scale, some, total
from perfmodel.engine.estimate import LOCAL_WAITS, Estimate
from perfmodel.operations import Collective, Host, Offload, Operation, category
from perfmodel.parallel.stages import Stage
from perfmodel.program import operations
from perfmodel.results.breakdown import KERNELS, WeightedStep, mean, shared_waits_s, waits_s

_TRAFFIC = ("tp", "cp", "ep", "etp", "pp", "dp", "emb")
PARTS = (*KERNELS, *_TRAFFIC, *LOCAL_WAITS, "bubble", "input")


def parts_s(steps: Sequence[WeightedStep]) -> dict[str, Num]:
    """Each of `PARTS`, and any domain that an extension adds. They add up to the mean step."""
    alone_s: dict[str, Num] = {}
    for estimate, share in steps:
        for name, time_s in _on_slowest_s(estimate).items():
            alone_s[name] = add(alone_s.get(name, 0.0), scale(time_s, share))
    kernels_s = {name: x for name, x in alone_s.items() if name in KERNELS}
    sent_s = {name: x for name, x in alone_s.items() if name not in KERNELS}
    waited_s = {
        name: masked(mean(steps, partial(Estimate.exposed_s, domain=name)), time_s > 0)
        for name, time_s in sent_s.items()
    }
    idle_s = {name: maximum(time_s, 0.0) for name, time_s in waits_s(steps).items()}
    return {**dict.fromkeys(PARTS, 0.0), **kernels_s, **shared_waits_s(sent_s, waited_s), **idle_s}


def _on_slowest_s(estimate: Estimate) -> dict[str, Num]:
    """`_serial_s` of the stage that sets each row's pace."""
    stages: dict[int, dict[str, Num]] = {}

    def visit(index: int) -> Num:
        stages[index] = _serial_s(estimate, estimate.representatives[index])
        return 0.0

    def read(name: str, index: int) -> Num:
        return stages[index].get(name, 0.0)

    estimate.on_slowest(visit)
    names = dict.fromkeys(name for each in stages.values() for name in each)
    return {name: estimate.on_slowest(partial(read, name)) for name in names}


def _serial_s(estimate: Estimate, stage: Stage) -> dict[str, Num]:
    """A stage's kernels by category and its collectives by domain, as if nothing overlapped."""
    counts: dict[Operation, list[Num]] = defaultdict(list)
    for _, (program, repeats) in estimate.all_repeats(stage):
        for run in operations(program):
            if not isinstance(run.op, (Host, Offload)):
                counts[run.op].append(scale(run.times, repeats))
    times_s: dict[str, list[Num]] = defaultdict(list)
    for op, each in counts.items():
        if some(times := total(each)):
            name = op.domain if isinstance(op, Collective) else category(op)
            times_s[name].append(scale(estimate.times_of(stage).time_s(op), times))
    return {name: total(each) for name, each in times_s.items()}
