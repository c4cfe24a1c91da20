"""Search: the best values of every layout key that a task leaves out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.config import MAX_DEVICES
from perfmodel.constants import Calibration, load_calibration
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Case, Rows
from perfmodel.explore.layouts import Keys, families, job_of
from perfmodel.explore.ranking import OUTRANKED, Goal, Priced, Ranking
from perfmodel.files import Source
from perfmodel.models.registry import load_model
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.config import LAYER_GROUPS, Task
from perfmodel.tasks.job import has_experts
from perfmodel.tasks.memory import MARGIN
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS as SERVING_KEYS
from perfmodel.tasks.simulate import AnyTask, choose_cost_model, load_task

if TYPE_CHECKING:
    import pandas as pd

TOP = 1000
WHOLE_KEYS = ("tp", "cp", "pp", "vpp", "dp", "ep", "etp", "zero", "shard_degree", "micro_batch")
_LIST_KEYS = tuple(f"{group}_parallel{end}" for group in LAYER_GROUPS for end in ("", "_degree"))
LAYOUT_KEYS = (*WHOLE_KEYS, "recompute", "sequence_parallel", "sharding", *_LIST_KEYS)
_MOST_DOUBLINGS = 10  # of the GPUs, in looking for a count that fits
_COUNTS_BETWEEN = 16


def search(
    model: Source | Model,
    system: Source | System,
    task: Source | AnyTask,
    *,
    by: str = "time",
    margin: float = MARGIN,
    top: int | None = TOP,
    cost_model: str | None = None,
    calibration: Calibration = None,
) -> "pd.DataFrame":
    """The `top` layouts by time, cost or energy that leave `margin` of memory free, best first.

    `top=None` prices and returns all that fit. The table's `attrs` hold `candidates`, the count
    `rejected` for each reason, and the winner as a `task`; or, with none that fits, the
    `nearest_miss` and the `fewest_gpus` that would do.
    """
    goal = Goal(by, margin, top)
    model, system, task = load_model(model), load_system(system), load_task(task)
    name = choose_cost_model(model, system, task, cost_model)
    case = Case(model, system, task, name, load_calibration(calibration))
    found = find(case, goal)
    table = found.rows().frame({}).iloc[found.order].reset_index(drop=True)
    layout = [key for key in LAYOUT_KEYS if key in table]
    table = table[[*layout, *table.columns.drop(layout)]]
    whole = [key for key in (*WHOLE_KEYS, "global_batch", "params") if key in table]
    table = table.astype(dict.fromkeys(whole, int))
    table.attrs = {"candidates": sum(found.rejected.values()) + len(table)}
    table.attrs["rejected"] = found.rejected
    if len(table):
        table.attrs["task"] = found.task()
    else:
        table.attrs |= {
            "nearest_miss": found.nearest_miss(),
            "fewest_gpus": fewest_gpus(case, goal),
        }
    return table


@dataclass(frozen=True, eq=False)
class Found:
    """A finished search."""

    ranking: Ranking
    order: Any  # of the best among the candidates kept
    rejected: dict[str, int]

    def rows(self) -> Rows:
        """Every candidate kept, in the order they were found."""
        case, kept = self.ranking.case, self.ranking.kept
        table, start = Rows(sum(len(each.scores) for each in kept)), 0
        for each in kept:
            rows = np.arange(start, start := start + len(each.scores))
            table.put(rows, _row(case, {**each.variant, **each.keys}, each.columns))
        if not kept:
            blank = {"step_time_s": 0.0, "fits": False, "peak_memory_bytes": 0.0}
            table.put(np.arange(0), dict.fromkeys(("tp", "pp", "dp", "ep"), 1) | blank)
        return table

    def winner(self) -> tuple[Keys, dict[str, Any]]:
        """The keys that the search chose, and their figures."""
        index = self.order[0]
        for each in self.ranking.kept:
            if index < len(each.scores):
                break
            index -= len(each.scores)
        keys = {key: int(column[index]) for key, column in each.keys.items()}
        return keys | dict(each.variant), {k: v[index] for k, v in each.columns.items()}

    def task(self) -> dict[str, Any]:
        return _as_task(self.ranking.case, self.winner()[0])

    def nearest_miss(self) -> dict[str, Any] | None:
        """The legal layout that needs the least memory."""
        ranking = self.ranking
        if not np.isfinite(ranking.leanest_bytes):
            return None
        figures = ranking.case.having(ranking.leanest).evaluate().columns()
        return {
            "task": _as_task(ranking.case, ranking.leanest),
            "peak_memory_bytes": float(figures["peak_memory_bytes"]),
            "capacity_bytes": ranking.case.system.gpu.memory_bytes,
        }


def find(case: Case, goal: Goal) -> Found:
    _check_goal(case, goal)
    ranking = Ranking(case, goal)
    with np.errstate(all="ignore"):  # the rules see illegal rows too
        for family in families(case):
            ranking.add(family)
    order = _best_first(ranking.kept)
    ranking.rejected[OUTRANKED] += len(order) - len(order := order[: goal.top])
    return Found(ranking, order, dict((+ranking.rejected).most_common()))


def best_row(case: Case, goal: Goal) -> dict[str, Any]:
    """The winner as a row of a sweep, or the reason that there is none."""
    try:
        found = find(case, goal)
    except ConfigError as error:
        return {"reason": str(error)}
    if len(found.order):
        return _row(case, *found.winner())
    return {"reason": "no layout fits" if found.nearest_miss() else "no layout is legal"}


def _check_goal(case: Case, goal: Goal) -> None:
    by = goal.by
    if goal.margin not in (0, MARGIN) and not isinstance(case.task, Task):
        raise ConfigError("a serving engine keeps its own margin; set the task's memory_fraction")
    if by == "cost" and case.system.price_per_gpu_hour is None:
        raise ConfigError("to rank by cost, give the system's price_per_gpu_hour")
    if by == "energy" and not isinstance(case.task, Task):
        raise ConfigError("a serving task has no estimate of energy; rank by time or cost")
    if by == "energy" and case.system.gpu.tdp_w is None:
        raise ConfigError("to rank by energy, give the system's gpu.tdp_w")


def _best_first(kept: list[Priced]) -> Any:
    """Of equals, the one that needs less memory comes first."""
    if not kept:
        return np.arange(0)
    peaks = np.concatenate([each.columns["peak_memory_bytes"] for each in kept])
    return np.lexsort((peaks, np.concatenate([each.scores for each in kept])))


def _row(case: Case, keys: Keys, figures: Keys) -> dict[str, Any]:
    shared = {"params": case.model.params, "cost_model": case.cost_model}
    return {**_layout(case.having(keys), keys), "valid": True, **figures, **shared}


def _layout(case: Case, chosen: Keys) -> dict[str, Any]:
    """Every layout key, given or chosen, written so that it can go back into a task."""
    task = case.task
    if not isinstance(task, Task):
        return {key: getattr(task, key) for key in SERVING_KEYS}
    job = job_of(case)
    layout = {key: getattr(task, key) for key in LAYOUT_KEYS if key in chosen}
    if task.has_strategies:
        lists = {key: getattr(task, key) for key in _LIST_KEYS}
        return layout | {key: ",".join(map(str, each)) for key, each in lists.items() if each}
    layout |= {key: getattr(task, key) for key in ("tp", "cp", "pp", "vpp", "ep", "micro_batch")}
    layout |= {"dp": job.degrees.dp, "shard_degree": job.degrees.shard}
    if has_experts(case.model):
        layout["etp"] = job.degrees.etp
    return {key: layout[key] for key in LAYOUT_KEYS if key in layout}


def _as_task(case: Case, keys: Keys) -> dict[str, Any]:
    """The task as a file would hold it."""
    ordered = {key: keys[key] for key in LAYOUT_KEYS if key in keys}
    plain = {key: list(v) if isinstance(v, tuple) else v for key, v in ordered.items()}
    return {**case.task.given(), **plain}


def fewest_gpus(case: Case, goal: Goal) -> int | None:
    """Double the GPUs until a layout fits, then try the whole nodes between the last two counts."""
    start, node = case.system.num_devices, int(case.system.node_size)
    for enough in _doublings(start):
        if _fits_on(case, goal, enough):
            short = max(enough // 2, start)
            step = 1 if enough <= node else node * max(enough // (2 * _COUNTS_BETWEEN * node), 1)
            between = range((short // step + 1) * step, enough, step)
            return next((count for count in between if _fits_on(case, goal, count)), enough)
    return None


def _doublings(start: int) -> Iterator[int]:
    """Powers of two, which most models and batches divide; and multiples of the count given."""
    powers = (1 << start.bit_length() + step for step in range(_MOST_DOUBLINGS))
    multiples = (start << step + 1 for step in range(_MOST_DOUBLINGS))
    return (count for count in sorted({*powers, *multiples}) if count <= MAX_DEVICES)


def _fits_on(case: Case, goal: Goal, count: int) -> bool:
    try:
        case = replace(case, system=load_system({**case.system.given(), "num_devices": count}))
    except ConfigError:  # the fabric cannot grow so far
        return False
    with np.errstate(all="ignore"):
        return any(map(Ranking(case, goal).fits_any, families(case)))
