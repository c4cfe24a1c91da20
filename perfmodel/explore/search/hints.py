"""What a search says beside its table: why its winner offloads or leaves GPUs idle, and whether
fewer GPUs or a slightly different batch would do clearly better."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from perfmodel.arrays import divisors, integer, scalar
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import batching
from perfmodel.explore.search.fewer_gpus import Floor, divides_badly, smaller_counts
from perfmodel.explore.search.found import Found, candidates, find
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.training_candidates import OFFLOAD_KEYS, job_of
from perfmodel.systems.cluster import USUAL_HOST_GIB
from perfmodel.tasks.case import Case
from perfmodel.tasks.training.config import Task

NOTABLE = 0.05  # of the time, cost or energy of a sample
NEAR = 0.15  # of the batch
_MICRO_BATCHES = 16  # a GPU's share of a batch gains from factors up to this
_FIGURES = {"time": "step_time_s", "cost": "dollars_per_step", "energy": "energy_per_step_j"}


def hints(result: Found) -> list[str]:
    task = result.case.task
    if not isinstance(task, Task):
        return []
    lines = [*_offload(result), *_idle(result)] if len(result.order) else []
    if task.global_batch is not None and not (task.has_strategies or result.ranking.goal.column):
        lines += [*_smaller_system(result), *_other_batch(result)]
    return lines


def _offload(result: Found) -> Iterator[str]:
    variants = (result.ranking.kept[batch].variant for batch in np.unique(result.order[:, 0]))
    if all(variant.keys().isdisjoint(OFFLOAD_KEYS) for variant in variants):
        return
    line = "some layouts offload to the host, which makes room for a quicker step"
    if not result.fits_plainly:
        line = "no layout fits in the GPUs' memory alone, so these offload to the host"
    if result.case.system.host_memory_gib is None:
        line += f"; it is taken to have {USUAL_HOST_GIB:.0f} GiB a GPU (host_memory_gib)"
    yield line


def _idle(result: Found) -> Iterator[str]:
    gpus = integer(result.case.system.num_devices)
    if (used := result.layout(0).variant.get("world_size")) is not None:
        yield (
            f"the best layout runs on {used:,} of the {gpus:,} GPUs (world_size), and all are paid "
            f"for; a system of {used:,} would be as quick, and {1 - used / gpus:.0%} cheaper"
        )


def _smaller_system(result: Found) -> Iterator[str]:
    """Fewer GPUs that are quicker are in the table. Those that are only cheaper are named here."""
    by = result.ranking.goal.by
    if by == "time" or not len(result.order) or "world_size" in result.layout(0).variant:
        return
    for count in smaller_counts(result.case)[:1]:
        other = _searched(result, {"system.num_devices": count})
        if other and (gain := 1 - _per_sample(other) / _per_sample(result)) > NOTABLE:
            ratio = other.layout(0).figures["step_time_s"] / result.layout(0).figures["step_time_s"]
            yield (
                f"on {count:,} GPUs the {by} would be {gain:.0%} lower, and the run would take "
                f"{ratio:.2g} times as long; search again with that num_devices"
            )


def _other_batch(result: Found) -> Iterator[str]:
    batch, by = integer(job_of(result.case).global_batch), result.ranking.goal.by
    rounder = _rounder_batch(batch, integer(job_of(result.case).system.num_devices))
    if not len(result.order):
        if not result.some_legal and rounder and _searched(result, {"task.global_batch": rounder}):
            yield f"global_batch {rounder} has a layout that fits"
        return
    costs = dict(_larger_batch(result, batch))
    replicas = integer(job_of(result.case.having(result.layout(0).keys)).layout.dp)
    cramped = divides_badly(result.case) or batch // replicas % 2  # its dp cannot double
    if rounder and cramped and (other := _rival(result, rounder)):
        costs[rounder] = _per_sample(other)
    if costs and (gain := 1 - min(costs.values()) / _per_sample(result)) > NOTABLE:
        best = min(costs, key=lambda size: costs[size])
        yield f"with global_batch {best}, not {batch}, a sample's {by} would be {gain:.0%} lower"


def _rounder_batch(batch: int, gpus: int) -> int | None:
    """Return the batch near this one that most layouts divide, unless that is this one."""
    for step in reversed(divisors(_MICRO_BATCHES * gpus)):
        nearest = max(round(batch / step), 1) * step
        if abs(nearest - batch) <= NEAR * batch and (step % gpus == 0 or step < gpus):
            shares = (math.gcd(size, _MICRO_BATCHES * gpus) for size in (nearest, batch))
            return nearest if next(shares) > next(shares) else None
    return None


def _larger_batch(result: Found, batch: int) -> Iterator[tuple[int, float]]:
    """Yield the winner's cost with more micro-batches, which share its bubble and its update."""
    winner = result.case.having(result.layout(0).keys)
    layout = job_of(winner).layout
    step = integer(layout.dp * layout.main.micro_batch)
    step *= integer(layout.pp.size) if layout.vpp > 1 else 1
    if (size := int((1 + NEAR) * batch) // step * step) > batch:
        with suppress(ConfigError):
            figures = winner.having({"global_batch": size}).checked().columns()
            if figures["fits"]:
                yield size, scalar(figures[_FIGURES[result.ranking.goal.by]]) / size


def _rival(result: Found, batch: int) -> Found | None:
    """Search the job with another batch, but only for a layout that is notably better."""
    floor = Floor(Points.alone(result.case), result.ranking.goal.by)
    with batching():
        least = floor.at(integer(result.case.system.num_devices)).item()
    if least > (1 - NOTABLE) * result.layout(0).score:
        return None
    bar = result.ranking.bar.item() * batch / integer(job_of(result.case).global_batch)
    return _searched(result, {"task.global_batch": batch}, (1 - NOTABLE / 2) * bar)


def _searched(result: Found, changes: dict[str, int], bar: float = math.inf) -> Found | None:
    """Return the same search on a changed job, if it finds a layout."""
    goal = replace(result.ranking.goal, top=1)
    with suppress(ConfigError):
        case: Case = result.case.changed(changes)
        (other,) = find(Points.alone(case), goal, candidates(case, goal), bar=bar)
        return other if len(other.order) else None
    return None


def _per_sample(result: Found) -> float:
    figures = result.layout(0).figures
    return scalar(figures[_FIGURES[result.ranking.goal.by]] / figures["global_batch"])
