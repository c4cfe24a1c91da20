"""A lower bound on a step, which lets a search skip layouts without losing the best.

It is the pipeline of the layers' own kernels and blocking collectives, each with the links to
itself. What it leaves out only adds time: data-parallel traffic, sends, contention, the update.
"""

from collections.abc import Mapping
from functools import cache, reduce

import numpy as np

from perfmodel.arrays import Num, checked, largest, masked, minimum, scale, total, where
from perfmodel.engine.estimate import Estimate
from perfmodel.engine.op_times import OpTimes
from perfmodel.engine.pipeline_schedules import PipelineSchedule
from perfmodel.engine.scheduler import Scheduler
from perfmodel.lowering.block import BlockWork
from perfmodel.parallel.stages import even_interleaving
from perfmodel.program import Run, Step, Work


def bound_parts(estimate: Estimate, *, experts: bool = True) -> dict[str, Num]:
    """What the bound needs. None of it depends on vpp or shard_degree; nor, if the `experts` are
    left out, on ep or etp."""
    blocks = estimate.workload.blocks
    passes = [_blocking(work) if experts else _without_experts(work) for work in blocks]

    @cache
    def blocks_s(times: OpTimes) -> tuple[list[Num], list[Num]]:
        """Return each block's time, and that of its kernels alone."""
        pairs = list(zip(map(Scheduler(times).walk, passes), blocks, strict=True))
        kernels_s = [scale(x.compute_s - total(x.exposed.values()), y.passes) for x, y in pairs]
        return [scale(x.compute_s, work.passes) for x, work in pairs], kernels_s

    def by_stage(part: int) -> list[tuple[Num, Num]]:
        return [
            (total(map(scale, blocks_s(estimate.alone(stage))[part], stage.repeats)), stage.weight)
            for stage in estimate.representatives
        ]

    stages = by_stage(0)
    lightest_s = reduce(minimum, (where(n > 0, t, np.inf) for t, n in by_stage(1)))
    return {
        "slowest_s": largest(masked(time_s, count > 0) for time_s, count in stages),
        "all_stages_s": total(scale(time_s, count) for time_s, count in stages),
        "kernels_s": lightest_s * estimate.microbatches,
        "microbatches": estimate.microbatches,
        "layers": estimate.workload.partition.most_layers,
    }


def _blocking(work: BlockWork) -> list[Step]:
    steps = (step for forward, backward in work.unit_passes for step in (*forward, *backward))
    return [step for step in steps if isinstance(step, (Run, Work))]


def _without_experts(work: BlockWork) -> list[Step]:
    layers = zip(work.block.layers, work.layers, strict=False)  # tables are lowered as one
    dense = [each for layer, each in layers if layer.kind != "experts"]
    return [step for each in dense for step in (*each.forward, *each.backward)]


def lower_bound_s(schedule: PipelineSchedule, parts: Mapping[str, Num], vpp: Num) -> Num:
    times = parts["slowest_s"], parts["all_stages_s"], parts["microbatches"]
    bound_s = schedule.lower_bound_s(*times, even_interleaving(parts["layers"], vpp))
    return checked(bound_s, "the pipeline schedule's lower_bound_s")
