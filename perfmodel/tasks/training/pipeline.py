"""A job's pipeline: its rules, and the activations that it keeps alive."""

from collections.abc import Iterator

from perfmodel.arrays import Num, checked, divides, masked, maximum, minimum, where
from perfmodel.engine.workload import Workload
from perfmodel.errors import either
from perfmodel.lowering.constraints import Rule, multiples, shown
from perfmodel.parallel.stages import Stage, total_layers
from perfmodel.tasks.training.job import Job


def pipeline_rules(job: Job) -> Iterator[Rule]:
    task, layers = job.task, total_layers(job.blocks)
    yield from _schedule_rules(job)
    if (given := task.pp_layers) is not None:
        yield Rule(
            "pp_layers must deal every layer to the stages or their chunks",
            ((len(given) == task.pp) | (len(given) == task.pp * task.vpp)) & (sum(given) == layers),
            lambda: (
                f"it has {len(given)} entries that sum to {sum(given)}; give "
                f"{either(sorted({task.pp, task.pp * task.vpp}))} that sum to {layers}"
                + (", multi-token prediction included" if job.blocks != job.model.deployed else "")
            ),
        )
    # The embedding and the head may each have a chunk to themselves; a short stage, an empty one.
    thinnest = task.pp * (task.vpp - 1) < layers
    yield Rule(
        "pp x vpp must not exceed the layers",
        (task.pp == 1) | (task.pp * task.vpp <= layers + 2) | (task.pp <= layers) & thinnest,
        lambda: (
            f"{task.pp} x {task.vpp} chunks for {layers} layers; use "
            + (f"vpp {(layers + 2) // task.pp}" if task.pp <= layers else f"pp {max(layers, 1)}")
            + " or less"
        ),
    )
    if job.conventions.sharding.whole_groups and task.trains and not job.schedule.fixed_vpp:
        per_group = task.pp * job.global_batch / job.microbatches
        yield Rule(
            "interleaving needs micro-batches in multiples of pp",
            (job.layout.vpp == 1) | divides(task.pp, job.microbatches),
            lambda: (
                f"there are {shown(job.microbatches)} for pp {task.pp}; use vpp 1, or "
                f"global_batch {multiples(job.global_batch, per_group)}"
            ),
        )


def _schedule_rules(job: Job) -> Iterator[Rule]:
    task, schedule = job.task, job.schedule
    name, alone = f"pp_schedule {task.pp_schedule}", task.pp == 1
    if schedule.defers_weights and not task.trains:
        yield Rule(f"{name} needs a backward pass", alone, lambda: "leave pp_schedule out")
    for text, holds, advice in schedule.rules(task.pp, task.vpp, job.microbatches):
        yield Rule(f"{name} {text}", alone | holds, advice)


def in_flight(workload: Workload, stage: Stage) -> Num:
    """Return how many micro-batches' worth of a stage's activations are alive at the peak."""
    layout = workload.layout
    passes = workload.schedule.in_flight(
        stage.index, layout.pp.size, layout.vpp, layout.microbatches
    )
    # Overlapping expert traffic runs each forward beside an earlier backward. A pipeline starts
    # one more pass for that; without one, backward frees a layer as forward fills the next.
    beside = where(layout.pp.size > 1, 1, 1 / maximum(workload.partition.layers, 1))
    beside = masked(beside, workload.blocks[0].options.exchanges.ep_overlap > 0)
    if workload.schedule.pairs_passes:  # it has counted that pass
        beside = masked(beside, layout.pp.size == 1)
    passes = checked(passes, "the pipeline schedule's in_flight") + beside
    return minimum(workload.partition.share_of_stage(stage, passes), layout.microbatches)
