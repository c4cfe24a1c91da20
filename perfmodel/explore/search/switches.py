"""The switches that a search tries on its best layouts, such as overlap and pipeline schedules.

Trying every switch on every layout would multiply the work, so this is a greedy search. The best
layouts so far are its seeds. Each switch is turned in turn on the seeds that it acts on, and the
results join the seeds for the next switch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from perfmodel.arrays import Array
from perfmodel.engine.pipeline_schedules import SCHEDULES
from perfmodel.explore.search.candidates import (
    CandidateGroup,
    Table,
    extended,
    joined,
    left_out,
    length,
    taken,
)
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.ranking import Ranking, Seeds
from perfmodel.explore.search.training_candidates import job_of, options
from perfmodel.parallel.stages import total_layers
from perfmodel.tasks.case import Case
from perfmodel.tasks.training.config import Task

# In the order that they are tried, each with the degree that it needs above 1.
_ACTS_ON = {
    "ep_overlap": "ep",
    "tp_overlap": "tp",
    "pp_balance": "pp",
    "pp_schedule": "pp",
    "recompute_layers": None,
}
_MOST_VARIANTS = 6  # of those that a switch acts on; each costs a call of the engine for each value
_MOST_ROWS = 256  # of each variant


def free_switches(case: Case) -> list[str]:
    """Return the switches that the task leaves out, if its framework runs another value of them."""
    if not isinstance(case.task, Task) or case.cost_model.framework or case.model.has_tables:
        return []
    if case.task.has_strategies:
        return []
    return [key for key in _ACTS_ON if left_out(case, key) and _values(case, key)]


def _values(case: Case, key: str) -> Sequence[Any]:
    job = job_of(case)
    if key == "recompute_layers":
        free = job.task.trains and left_out(case, "recompute")
        return options(case, key, range(total_layers(job.blocks))) if free else []
    if key == "pp_schedule":
        every: Sequence[Any] = list(SCHEDULES.entries) if job.task.trains else []
    elif key == "pp_balance":
        every = ["layers", "flops"] if job.task.pp_layers is None else []
    else:
        every = [False, True]
    return [value for value in options(case, key, every) if value != getattr(job.task, key)]


def switched(ranking: Ranking, key: str) -> Iterator[tuple[CandidateGroup, Array]]:
    """Yield the best seeds that a switch acts on, with its other values. Each group comes with a
    mask of the points at which each of its rows is among those seeds."""
    case = ranking.points.first
    if not (seeds := ranking.seeds()):
        return
    acted = [_acted_on(case.having(layouts.variant), key, layouts) for layouts in seeds]
    best = [
        np.where(np.isnan(some.scores).all(axis=-1), np.nan, np.fmin.reduce(every.scores, axis=-1))
        for some, every in zip(acted, seeds, strict=True)
    ]
    leading = np.moveaxis(_among_best(np.stack(best, axis=-1), _MOST_VARIANTS), -1, 0)
    for (variant, keys, scores), leads in zip(acted, leading, strict=True):
        if not leads.any():
            continue
        values = _values(case.having({k: v for k, v in variant.items() if k == "zero"}), key)
        if not values:
            continue
        at = (_among_best(scores, _MOST_ROWS) & leads[..., None]).any(axis=0)
        rows = taken(keys | {"at": at}, at.any(axis=0))
        variants = [{**variant, key: value} for value in values]
        if key == "recompute_layers":
            points, room_bytes = ranking.points.having(variant), ranking.room_bytes
            variants, rows = [dict(variant)], _fewest_recomputed(points, rows, values, room_bytes)
        elif key == "pp_schedule" and "vpp" in rows:
            rows = _with_few_chunks(rows)
        if length(rows):
            yield CandidateGroup(variants, rows, tuple(x for x in rows if x != "at")), rows["at"]


def _among_best(scores: Array, count: int) -> Array:
    """Mark the `count` lowest scores along the last axis. Of equals, the first are taken."""
    chosen = ~np.isnan(scores)
    np.put_along_axis(chosen, np.argsort(scores, kind="stable")[..., count:], False, -1)
    return np.asarray(chosen)


def _acted_on(case: Case, key: str, seeds: Seeds) -> Seeds:
    task, degree = job_of(case).task, _ACTS_ON[key]
    acts = seeds.keys.get(degree, getattr(task, degree)) > 1 if degree else task.recompute == "full"
    rows = np.broadcast_to(acts, seeds.scores.shape[-1])
    return Seeds(seeds.variant, taken(seeds.keys, rows), seeds.scores[..., rows])


def _with_few_chunks(rows: Table) -> Table:
    """Add each row with a vpp of 1 and of 2, which are all that some schedules take."""
    every = joined([rows, *(rows | {"vpp": np.full(length(rows), vpp)} for vpp in (1.0, 2.0))])
    tried = every.pop("at")
    cells, index = np.unique(list(every.values()), axis=1, return_inverse=True)
    at = np.zeros((len(tried), cells.shape[1]), bool)
    points, columns = np.nonzero(tried)
    at[points, index.ravel()[columns]] = True
    return dict(zip(every, cells, strict=True)) | {"at": at}


def _fewest_recomputed(
    points: Points, rows: Table, counts: Sequence[int], room_bytes: Array
) -> Table:
    """Give each row the fewest recomputed layers at which it fits; drop it if none or all."""
    job = job_of(points.first)
    chunks = rows.get("pp", job.task.pp) * rows.get("vpp", job.task.vpp)
    most = np.broadcast_to(np.ceil(total_layers(job.blocks) / chunks), length(rows))
    rows = rows | {"seed": np.arange(length(rows))}
    rows = extended(rows, "recompute_layers", counts, np.array(counts) < most[:, None])
    seed, at = rows.pop("seed"), rows.pop("at")
    peak_bytes = points.by_point(points.case.having(rows).evaluation.peak_memory_bytes, len(seed))
    fits = at & (peak_bytes <= room_bytes)
    earlier: Array = np.cumsum(fits, axis=1) - fits
    at = fits & (earlier == earlier[:, np.searchsorted(seed, seed)])
    return taken(rows | {"at": at}, at.any(axis=0) & (rows["recompute_layers"] > 0))
