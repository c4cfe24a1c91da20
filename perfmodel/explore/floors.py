"""A floor under a layout's step, which lets a search skip layouts without losing the best.

It is the pipeline of the layers' own kernels and blocking collectives, each with the links to
itself. What it leaves out only adds time: data-parallel traffic, sends, contention, the update.
"""

from collections.abc import Mapping
from functools import reduce
from typing import cast

import numpy as np

from perfmodel.arrays import Num, maximum, minimum, scalar, total, where
from perfmodel.explore.batch import Case
from perfmodel.tasks.estimate import Estimate
from perfmodel.tasks.job import has_tables
from perfmodel.tasks.pipeline import Stage, even_interleaving, most_layers, pipeline_time_s
from perfmodel.tasks.schedule import COMPUTE, Run, Scheduler, Step, Work, exposed
from perfmodel.tasks.stepped import IDLE_POWER, Stepped
from perfmodel.tasks.units import PlacedBlock


def floor_parts(estimate: Estimate, *, experts: bool = True) -> dict[str, Num]:
    """What the floors need. None of it depends on vpp or shard_degree; nor, if the `experts` are
    left out, on ep or etp."""
    scheduler = Scheduler(estimate.uncontended)
    block_s, kernels_s = [], []
    for placed in estimate.programs.blocks:
        steps = _blocking(placed) if experts else _without_experts(placed)
        clocks = scheduler.walk(steps, {COMPUTE: 0.0})
        block_s.append(clocks[COMPUTE] * placed.passes)
        kernels_s.append((clocks[COMPUTE] - total(exposed(clocks).values())) * placed.passes)

    def by_stage(times_s: list[Num]) -> list[tuple[Num, Num]]:
        return [
            (total(t * n for t, n in zip(times_s, stage.repeats, strict=True)), stage.weight)
            for stage in estimate.stages
        ]

    stages = by_stage(block_s)
    lightest_s = reduce(minimum, (where(n > 0, t, np.inf) for t, n in by_stage(kernels_s)))
    return {
        "slowest_s": reduce(maximum, (time_s * (count > 0) for time_s, count in stages)),
        "all_stages_s": total(time_s * count for time_s, count in stages),
        "kernels_s": lightest_s * estimate.job.layout.microbatches,
        "microbatches": estimate.job.layout.microbatches,
        "layers": most_layers(estimate.stages),
    }


def _blocking(placed: PlacedBlock) -> list[Step]:
    steps = (step for unit in placed.units for step in (*unit.forward, *unit.backward))
    return [step for step in steps if isinstance(step, Run | Work)]


def _without_experts(placed: PlacedBlock) -> list[Step]:
    layers = zip(placed.block.layers, placed.layers, strict=False)  # tables are placed as one
    dense = [each for layer, each in layers if layer.kind != "experts"]
    return [step for each in dense for step in (*each.forward, *each.backward)]


def table_bytes(case: Case) -> float:
    """A floor under memory: that of the embedding tables, whatever the other layers do."""
    evaluation = cast(Stepped, case.evaluate())
    if not has_tables(case.model) or evaluation.job.task.micro_batch is not None:
        return 0.0  # a given micro-batch ties the tables' plan to the dense layers' replicas
    estimate = evaluation.plain
    repeats = tuple(each.block.repeat if each.tables else 0 for each in estimate.programs.blocks)
    return scalar(estimate.memory(Stage(0, repeats, 0, True, True)).peak_bytes)


def floor_s(parts: Mapping[str, Num], vpp: Num) -> Num:
    chunks = even_interleaving(parts["layers"], vpp)
    return pipeline_time_s(parts["slowest_s"], parts["all_stages_s"], parts["microbatches"], chunks)


def energy_floor_s(parts: Mapping[str, Num], vpp: Num) -> Num:
    """In seconds at full power."""
    return IDLE_POWER * floor_s(parts, vpp) + (1 - IDLE_POWER) * parts["kernels_s"]
