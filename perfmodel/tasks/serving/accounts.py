"""Where a deployment's time goes, for a batch of one. Times are the pace-setting stage's."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from perfmodel.arrays import ceil, scalar
from perfmodel.operations import Collective, Group, Host
from perfmodel.tasks.breakdown import KERNELS, Tally, count
from perfmodel.tasks.schedule import COMPUTE, Run, exposed, operations
from perfmodel.tasks.serving.costs import compute_share
from perfmodel.tasks.serving.cycle import Cycle
from perfmodel.tasks.serving.result import Phase
from perfmodel.tasks.serving.step import EngineStep
from perfmodel.tasks.timeline import MAX_BLOCK_PASSES, Slot, Timeline, write_out


def shares(cycle: Cycle) -> list[tuple[EngineStep, float]]:
    """Each kind of step, and how many of its micro-batches the mean step has."""
    steps = sum(scalar(times) for _, times in cycle.steps)
    return [(step, scalar(times * step.microbatches) / steps) for step, times in cycle.steps]


def _slowest(step: EngineStep) -> int:
    return max(range(len(step.stage_clocks)), key=lambda i: (step.stage_clocks[i][COMPUTE], i))


def _runs(step: EngineStep) -> Iterator[Run]:
    for steps, repeats in step.program(step.deployment.stages[_slowest(step)]):
        for op, times in operations(steps):
            yield Run(op, times * repeats)


def _waits_s(step: EngineStep) -> dict[str, float]:
    waits = exposed(step.stage_clocks[_slowest(step)])
    return {domain: scalar(time_s) for domain, time_s in waits.items()}


def _mean_waits_s(cycle: Cycle) -> dict[str, float]:
    waits_s: dict[str, float] = defaultdict(float)
    for step, share in shares(cycle):
        for domain, time_s in _waits_s(step).items():
            waits_s[domain] += time_s * share
    return waits_s


def tally(cycle: Cycle, groups: Mapping[str, Group]) -> Tally:
    runs = (
        (step.name, Run(op, times * share))
        for step, share in shares(cycle)
        for op, times in _runs(step)
    )
    return count(runs, cycle.pricing, _mean_waits_s(cycle), groups)


def breakdown_s(cycle: Cycle, counted: Tally) -> dict[str, float]:
    """The parts of the mean step."""
    idle_s = (
        scalar(step.time_s - step.microbatches * step.slowest_s) * share / scalar(step.microbatches)
        for step, share in shares(cycle)
    )
    parts = {
        **{name: counted.serialized_s[name] for name in KERNELS},
        **{name: domain.exposed_s for name, domain in counted.domains.items()},
        "host": _mean_waits_s(cycle)["host"],
        "bubble": sum(idle_s),
    }
    return {name: time_s for name, time_s in parts.items() if time_s > 0}


def phases(cycle: Cycle) -> dict[str, Phase]:
    found = {}
    for step, times in cycle.steps:
        parts_s = _parts_s(step, cycle)
        found[step.name] = Phase(
            scalar(step.time_s),
            scalar(step.time_s * times / cycle.time_s),
            scalar(step.placer.decodes),
            scalar(step.placer.load.prompt_tokens),
            max(parts_s, key=lambda part: parts_s[part]),
            parts_s,
        )
    return found


def _parts_s(step: EngineStep, cycle: Cycle) -> dict[str, float]:
    """A step by what it waits for. The other stages are taken to be like the slowest."""
    waits_s = _waits_s(step)
    host_s = waits_s.pop("host", 0.0)
    parts = {"compute": 0.0, "memory": 0.0, "communication": sum(waits_s.values()), "host": host_s}
    for op, times in _runs(step):
        if not isinstance(op, Collective | Host):
            time_s = scalar(cycle.pricing.time_s(op) * times)
            computing = scalar(compute_share(op, cycle.deployment.system.gpu))
            parts["compute"] += time_s * computing
            parts["memory"] += time_s * (1 - computing)
    scale = scalar(step.time_s / step.slowest_s)
    return {name: time_s * scale for name, time_s in parts.items()}


def timeline(cycle: Cycle) -> Timeline:
    """One step of each kind, in turn: every micro-batch through every stage."""
    deployment = cycle.deployment
    stages = [deployment.stage(index) for index in range(deployment.task.pp)]
    wanted = int(ceil(scalar(cycle.microbatches) - 1e-9))
    passes = 2 * (sum(block.repeat for block in deployment.blocks) + len(stages))
    microbatches = min(wanted, max(MAX_BLOCK_PASSES // passes, 1))
    free_s, done_s = [0.0] * len(stages), [0.0] * microbatches
    slots = []
    for step, _ in cycle.steps:
        for microbatch in range(microbatches):
            for index, stage in enumerate(stages):
                start_s = max(free_s[index], done_s[microbatch])
                clocks, events = write_out(step.program(stage), step.scheduler, {COMPUTE: start_s})
                free_s[index] = done_s[microbatch] = end_s = scalar(clocks[COMPUTE])
                slots.append(Slot(index, 0, microbatch, step.name, start_s, end_s, events))
    return Timeline(slots, microbatches, wanted, cycle.steps[0][0].scheduler)
