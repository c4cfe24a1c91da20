"""Where a search should try offloading to host memory.

Offload never speeds a layout up; it pays only by making room for a quicker one. So it is tried on
the variants that had a candidate too large for the GPU whose lower bound, with the time that the
offload adds, still beats the best so far.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError
from perfmodel.explore.search.candidates import CandidateGroup, Keys, left_out
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.ranking import Ranking
from perfmodel.explore.search.training_candidates import job_of
from perfmodel.results.evaluation import Evaluation, step_time_s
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
    groups: Sequence[CandidateGroup],
    keys: Keys,
    costs: "OffloadCosts",
    tried: Sequence[tuple[Keys, Ranking]],
    bar: Array,
) -> Iterator[tuple[CandidateGroup, Array]]:
    """Yield each group with the variants that offloading `keys` may bring under the `bar`, and the
    points where it may. `tried` has the searches of these groups under other offloads."""
    plain = costs.plain
    by_policy = _ACTIVATIONS in keys  # what else is offloaded does not depend on recomputation
    if by_policy and plain.points.first.system.host_memory_gib is None:
        # Activations grow to fill the host, so only need, and not speed, may rest on a guess at it.
        bar = np.where(np.isposinf(bar), bar, -np.inf)

    def hopeful(variant: Keys) -> Array:
        least_s = plain.too_large(variant)
        for fewer, ranking in tried:  # what fitted with less offload needs no more
            if fewer.keys() < keys.keys():
                still_s = ranking.too_large({**variant, **fewer})
                least_s = np.where(ranking.some_fit[:, None], np.maximum(least_s, still_s), least_s)
        if not (least_s < bar).any() or not _can_offload(plain.points.first, variant, keys):
            return np.zeros(bar.shape, bool)
        if np.isposinf(bar).all() or plain.goal.column:  # for a column, only need calls for it
            return np.asarray((least_s < bar) & np.isposinf(bar))
        policy = variant.get("recompute") if by_policy else None
        more_s = costs.added_s(keys, {"recompute": policy} if policy else {})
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


@dataclass(eq=False)
class OffloadCosts:
    """What offload adds to the steps of a `plain` search. It is priced on the layout that needs
    least memory, which has the least to move and the most time to hide it."""

    plain: Ranking
    _jobs: dict[frozenset[Any], Evaluation[Any]] = field(default_factory=dict)

    def added_s(self, keys: Keys, policy: Keys) -> Array:
        """Estimate the least time at each point; infinite where it frees too little to matter."""
        points, before, worth = self.plain.points, self._job(policy), np.array(True)
        try:
            if _OPTIMIZER in keys:
                state = self._job({**policy, _OPTIMIZER: True})
                freed_bytes = points.by_point(before.peak_memory_bytes - state.peak_memory_bytes, 1)
                if not (worth := freed_bytes > _LEAST_FREED * points.capacity_bytes).any():
                    return np.full(worth.shape, np.inf)
            after = self._job({**policy, **keys})
            added_s = step_time_s(after.plain_steps) - step_time_s(before.plain_steps)
        except ConfigError:  # such as a failed link that cuts this layout in two
            return np.zeros((len(points), 1))
        return np.where(worth, points.by_point(added_s, 1), np.inf)

    def _job(self, switches: Keys) -> Evaluation[Any]:
        keys = {**self.plain.least_memory, **switches}
        if (known := frozenset(keys.items())) not in self._jobs:
            self._jobs[known] = self.plain.points.case.having(keys).evaluation
        return self._jobs[known]
