"""Pipelines whose stages differ in their GPUs: in kind, or because some are slow."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

from perfmodel.arrays import Num, integer, scalar, scale, some, total
from perfmodel.engine.op_times import OpTimes
from perfmodel.engine.scheduler import Scheduler
from perfmodel.engine.workload import Workload
from perfmodel.lowering.constraints import Rule, shown
from perfmodel.parallel.layout import Layout
from perfmodel.parallel.stages import Stage
from perfmodel.systems.cluster import System
from perfmodel.tasks.training.job import Job

_CLOSE = 1e-4  # of the quickest pace, at which the search for it ends


def stage_gpu_rules(job: Job) -> Iterator[Rule]:
    if gpus := job.system.stage_gpus:
        for gpu in gpus:
            gpu.peak_flops(job.task.precision)
        yield Rule(
            "pp must be the number of stage_gpus",
            job.layout.pp.size == len(gpus),
            lambda: f"pp is {shown(job.layout.pp.size)}, and they are {len(gpus)}; leave pp out",
        )


def system_of(system: System, stage: Stage) -> System:
    """Return the system as if all its GPUs were a stage's."""
    if not system.stage_gpus:
        return system
    # An illegal row of a batch may have more stages than GPUs.
    return system.stage_systems[min(int(stage.index), len(system.stage_gpus) - 1)]


def by_stage(
    system: System, layout: Layout, priced: Callable[[System, Num], OpTimes]
) -> Callable[[Stage], OpTimes] | None:
    """Return each stage's own times; None if they are all alike. `priced` takes a system, and the
    speed of the slowest GPU."""
    if not (system.stage_gpus or (system.network.slow_gpus and some(layout.pp.size > 1))):
        return None
    alike: dict[object, OpTimes] = {}
    found: dict[Stage, OpTimes] = {}

    def times(stage: Stage) -> OpTimes:
        if stage not in found:
            own, (size, stride) = system_of(system, stage), layout.pp.axes[0]
            speed = system.slowest_speed(size, stride, *(stage.among or (stage.index,) * 2))
            key = id(own.gpu), speed if isinstance(speed, float) else stage
            found[stage] = alike[key] = alike.get(key) or priced(own, speed)
        return found[stage]

    return times


def balanced_layers(step: Workload, times: Callable[[Stage], OpTimes]) -> tuple[int, ...]:
    """Return the layers of each stage that make the slowest quickest, for a batch of one. Each
    takes as many as it can within a pace, and bisection finds the least pace that will do."""
    partition = step.partition
    schedulers = [Scheduler(times(stage)) for stage in partition.stages]
    passes = [[x for u in work.units for x in (*u.forward, *u.backward)] for work in step.blocks]
    blocks_s = [
        [scale(each.walk(x).compute_s, w.passes) for x, w in zip(passes, step.blocks, strict=True)]
        for each in schedulers
    ]
    stages, layers = len(schedulers), partition.layers
    least = min(integer(partition.vpp), layers // stages)

    def time_s(index: int, start: int, stop: int) -> float:
        held = partition.holding(index, start, stop).repeats
        return scalar(total(map(scale, blocks_s[index], held)))

    def cuts(pace_s: float) -> list[int]:
        ends = [0]
        for index in range(stages - 1):
            stops = range(ends[-1] + least, layers - least * (stages - 1 - index) + 1)
            place = bisect_right(stops, pace_s, key=partial(time_s, index, ends[-1]))
            ends.append(stops[max(place - 1, 0)])
        return [*ends, layers]

    def slowest_s(ends: Sequence[int]) -> float:
        return max(time_s(index, *span) for index, span in enumerate(pairwise(ends)))

    best = list(accumulate((integer(x.layers) for x in partition.stages), initial=0))
    low_s, high_s = 0.0, slowest_s(best)
    while high_s - low_s > _CLOSE * high_s:
        pace_s = (low_s + high_s) / 2
        if (reached_s := slowest_s(ends := cuts(pace_s))) <= pace_s:
            best, high_s = ends, reached_s
        else:
            low_s = pace_s
    return tuple(stop - start for start, stop in pairwise(best))
