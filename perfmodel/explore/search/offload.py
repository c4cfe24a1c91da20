"""Where a search should try offloading to host memory.

Offload never speeds a layout up; it pays only by making room for a quicker one. So it is tried on
the variants that had a candidate too large for the GPU whose lower bound, with the time that the
offload adds, still beats the best so far.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError
from perfmodel.explore.search.candidates import CandidateGroup, Keys, left_out
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.ranking import Ranking
from perfmodel.explore.search.training_candidates import job_of
from perfmodel.results.evaluation import step_time_s
from perfmodel.systems.cluster import USUAL_HOST_GIB
from perfmodel.tasks.case import Case
from perfmodel.tasks.training.config import Task

_OPTIMIZER, _PARAMS, _ACTIVATIONS = "offload_optimizer", "offload_params", "offload_activations"
_LEAST_FREED = 0.08  # of a GPU's memory, for which it is worth moving the optimizer
_IN_TRAINING = (
    (_OPTIMIZER,),
    (_ACTIVATIONS,),
    (_OPTIMIZER, _PARAMS),
    (_OPTIMIZER, _ACTIVATIONS),
    (_OPTIMIZER, _PARAMS, _ACTIVATIONS),
)


def offloads(case: Case) -> list[Keys]:
    """Return the sets of offload switches that a task leaves free, each after its subsets."""
    if not isinstance(case.task, Task) or case.cost_model.framework or case.model.has_tables:
        return []
    sets = _IN_TRAINING if case.task.trains else ((_PARAMS,),)
    free = dict.fromkeys(tuple(key for key in keys if left_out(case, key)) for keys in sets)
    return [dict.fromkeys(keys, True) for keys in free if keys]


def with_host_memory(points: Points) -> Points:
    """Return the points with a usual host's memory, if their system states none."""
    stated = points.first.system.host_memory_gib is not None
    return points if stated else points.having({}, {"host_memory_gib": USUAL_HOST_GIB})


def promising(
    groups: Sequence[CandidateGroup], keys: Keys, tried: Sequence[tuple[Keys, Ranking]], bar: Array
) -> Iterator[tuple[CandidateGroup, Array]]:
    """Yield each group with the variants that offloading `keys` may bring under the `bar`, and the
    points where it may. `tried` has the searches of these groups so far, the plain one first."""
    plain = tried[0][1]

    by_policy = _ACTIVATIONS in keys  # what else is offloaded does not depend on recomputation
    if by_policy and plain.points.first.system.host_memory_gib is None:
        # Activations grow to fill the host, so only need, and not speed, may rest on a guess at it.
        bar = np.where(np.isposinf(bar), bar, -np.inf)

    @cache
    def added_s(policy: str | None) -> Array:
        return _added_s(plain, keys, {"recompute": policy} if policy else {})

    def hopeful(variant: Keys) -> Array:
        least_s = plain.too_large(variant)
        for fewer, ranking in tried[1:]:  # what fitted with less offload needs no more
            if fewer.keys() < keys.keys():
                still_s = ranking.too_large({**variant, **fewer})
                least_s = np.where(ranking.some_fit[:, None], np.maximum(least_s, still_s), least_s)
        if not (least_s < bar).any() or not _can_offload(plain.points.first, variant, keys):
            return np.zeros(bar.shape, bool)
        if np.isposinf(bar).all() or plain.goal.column:  # for a column, only need calls for it
            return np.asarray((least_s < bar) & np.isposinf(bar))
        more_s = added_s(variant.get("recompute") if by_policy else None)
        if plain.goal.by == "energy":  # a GPU that waits draws little
            more_s = np.where(np.isinf(more_s), np.inf, 0.0)
        return np.asarray(least_s + np.where(np.isposinf(bar), 0.0, more_s) < bar)

    for group in groups:
        able = [(variant, at) for variant in group.variants if (at := hopeful(variant)).any()]
        if able:
            variants = [{**variant, **keys} for variant, _ in able]
            yield replace(group, variants=variants), np.any([at for _, at in able], axis=0)


def _can_offload(case: Case, variant: Keys, keys: Keys) -> bool:
    runs = job_of(case.having(variant)).conventions.runs
    return all(True in runs.get(key, [True]) for key in keys)


def _added_s(plain: Ranking, keys: Keys, policy: Keys) -> Array:
    """Estimate the least time that an offload adds to a step, at each point; infinite where it
    frees too little to matter. It is priced on the layout that needs least memory, which has the
    least to move and the most time to hide it."""
    leanest = plain.points.having({**plain.least_memory, **policy})
    before, after = (leanest.case.having(switches).evaluation for switches in ({}, keys))
    try:
        if _OPTIMIZER in keys:
            state = leanest.case.having({_OPTIMIZER: True}).evaluation
            freed_bytes = leanest.by_point(before.peak_memory_bytes - state.peak_memory_bytes, 1)
            if not (worth := freed_bytes > _LEAST_FREED * leanest.capacity_bytes).any():
                return np.full(worth.shape, np.inf)
        else:
            worth = np.array(True)
        added_s = step_time_s(after.plain_steps) - step_time_s(before.plain_steps)
    except ConfigError:  # such as a failed link that cuts this layout in two
        return np.zeros((len(leanest), 1))
    return np.where(worth, leanest.by_point(added_s, 1), np.inf)
