"""An RL search's candidates: the placements, and for each the layouts of its two sides."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from perfmodel.arrays import Array, integer, largest, maximum, total
from perfmodel.config import with_arrays
from perfmodel.explore.batch import broken
from perfmodel.tasks.phases.graph import PhaseGraph
from perfmodel.tasks.rl.metrics import Reinforcement
from perfmodel.tasks.rl.rollout import Rollout
from perfmodel.tasks.rl.step import TrainerPhases
from perfmodel.tasks.rl.transfers import WeightSync
from perfmodel.tasks.serving.layouts import candidates
from perfmodel.tasks.serving.metrics import Serving

Changes: TypeAlias = dict[str, Any]  # to a task, by dotted key

NO_ROOM, SLOWER = "does not fit", "cannot be among the best"
_MOST_SPLITS = 16
_SERVER_GPUS = 8  # a larger scale-up domain is split by its servers
_KEPT = 3  # of the trainer's layouts, for each placement and policy of recomputation
_DEGREES = {"tp": (1, 2, 4, 8), "cp": (1, 2, 4, 8, 16), "pp": (1, 2, 4, 8, 16)}
_EXPERT_RANKS = (1, 2, 4, 8, 16, 32, 64)
_BUDGETS = 2 ** np.arange(12, 19)  # tokens in a micro-batch
_WIDEST = 8  # times the GPUs of the smallest replica that fits


def placements(base: Reinforcement) -> Iterator[Changes]:
    """Yield the ways to place the engines. Separate pools are whole nodes, past the first."""
    task, devices = base.given, integer(base.system.num_devices)
    if not task.colocated:
        yield {}
        return
    if "gpu" not in task.rollout:
        stated = task.offload_between_phases
        for offloads in (False, True) if stated is None else (stated,):
            yield {"offload_between_phases": offloads, "max_staleness": None}
    node = min(integer(base.system.node_size), _SERVER_GPUS)
    step = node if devices > node else 1
    while devices > step * _MOST_SPLITS:
        step *= 2
    for count in range(step, devices, step):
        yield {"rollout.num_devices": count, "offload_between_phases": None}


def _grid(base: Reinforcement) -> dict[str, Array]:
    """Return every combination of the trainer's free degrees that its framework may run."""
    given, runs = base.given.train, dict(base.trainer.update.conventions.runs)
    if base.job.trainer_keys.get("cp_kind") == "all_to_all":  # RL frameworks add it to FSDP
        runs.pop("cp", None)
    values: dict[str, Any] = dict(_DEGREES) | ({"ep": _EXPERT_RANKS} if base.model.experts else {})
    values = {key: runs.get(key, each) for key, each in values.items() if key not in given}
    if base.trainer.task.max_num_tokens is not None and "max_num_tokens" not in given:
        longest = base.job.longest_sample
        values["max_num_tokens"] = [longest, *_BUDGETS[longest < _BUDGETS]]
    rows = np.array(list(product(*values.values())), float).reshape(-1, len(values) or 1)
    return dict(zip(values, rows.T, strict=False))


def _trainers(base: Reinforcement, keys: dict[str, Array]) -> TrainerPhases:
    """Return the trainer's phases, for a batch of its layouts."""
    task = with_arrays(base.trainer.task, keys)
    if "seq_len" not in base.given.train:  # one that suits them all, so they share their lengths
        widest = (int(np.max(degree)) for degree in (task.tp, task.cp))
        task = with_arrays(task, {"seq_len": base.job.longest_row(*widest)})
    if task.max_num_tokens is not None and task.seq_len is not None:
        task = with_arrays(task, {"max_num_tokens": maximum(task.max_num_tokens, task.seq_len)})
    return TrainerPhases(WeightSync(replace(base.trainer, task=task)), base.constants)


def trainer_layouts(
    base: Reinforcement, room_bytes: float, rejected: Counter[str]
) -> list[tuple[float, Changes]]:
    """Return the quickest few layouts that fit in a placement, each with its phases' time. Where
    none fits, it is the leanest, with an infinite time."""
    keys = _grid(base)
    count = max([1, *map(len, keys.values())])
    trainer = _trainers(base, keys).trainer
    cases = (case for case in (trainer.update, trainer.critic_update, trainer.reference) if case)
    rules = [rule for case in dict.fromkeys(cases) for rule in case.rules()]
    legal, faults = broken([*rules, *trainer.update.launch_rules({*base.given.train, "cp"})])
    for reason, where in faults:
        rejected[f"in train, {reason}"] += int(np.broadcast_to(where, count).sum())
    if not (legal := np.broadcast_to(legal, count)).any():
        return []
    keys, count = {key: column[legal] for key, column in keys.items()}, int(legal.sum())
    training = _trainers(base, keys)
    graph = PhaseGraph(tuple(training.phases))
    time_s = total(phase.time_s for phase in graph.phases) + training.sync.wire_s
    peak_bytes = np.broadcast_to(largest(map(graph.peak_bytes, graph.phases)), count)
    scores = np.where(peak_bytes <= room_bytes, time_s, np.inf)
    fitting = int(np.isfinite(scores).sum())
    rows = np.lexsort((peak_bytes, scores))[: max(min(fitting, _KEPT), 1)]
    rejected[NO_ROOM] += count - max(fitting, 1)
    rejected[SLOWER] += max(fitting - _KEPT, 0)
    keys = {key: np.broadcast_to(getattr(training.trainer.task, key), count) for key in keys}
    return [(scores[row], {f"train.{k}": int(x[row]) for k, x in keys.items()}) for row in rows]


def engine_layouts(base: Reinforcement, rejected: Counter[str]) -> list[Changes]:
    """Return the engine's layouts that are worth a replay: those that hold the model, up to some
    times the smallest. Pipelines are tried only where nothing else holds it."""
    engines, given = Rollout(base.job, base.cost_model, base.constants).engines, base.given.rollout
    gpus, node = integer(engines.system.num_devices), integer(engines.system.node_size)
    tried = candidates(base.model, gpus, node)
    tried |= {key: np.full_like(tried[key], given[key]) for key in tried.keys() & given}
    tried = dict(zip(tried, np.unique(np.stack(list(tried.values())), axis=1), strict=True))
    task = with_arrays(engines.given, tried)
    batch = Serving(base.model, engines.system, task, base.cost_model, base.constants)
    legal, faults = broken([*batch.rules(), *batch.launch_rules()])
    sizes = np.asarray(batch.deployment.replica_gpus)
    for reason, where in faults:
        rejected[f"in rollout, {reason}"] += int(np.broadcast_to(where, sizes.shape).sum())
    # The frameworks give every colocated GPU a replica, and attention dp only beside ep.
    usable = (
        legal & (gpus % sizes == 0) & ((tried["dp"] == 1) | (tried["ep"] > 1) | ("dp" in given))
    )
    if not usable.any():
        usable = legal & np.ones(len(sizes), bool)
    if not usable.any():
        return []
    kept = usable & (batch.state.cache.max_requests >= 1)
    if not kept.any():  # the largest comes nearest
        kept = usable & (sizes == sizes[usable].max())
    kept &= tried["pp"] == tried["pp"][kept].min()
    kept &= sizes <= _WIDEST * sizes[kept].min()
    free = [key for key in tried if key not in given]
    return [
        {f"rollout.{key}": int(tried[key][row]) for key in free} for row in np.flatnonzero(kept)
    ]
