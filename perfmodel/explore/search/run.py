"""Search: the best values of every layout key that a task leaves out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import integer
from perfmodel.config import MAX_DEVICES
from perfmodel.constants import Calibration
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Rows, batching
from perfmodel.explore.figures import checked_switch, with_bottleneck
from perfmodel.explore.limits import Where, parse_limits
from perfmodel.explore.search import switches
from perfmodel.explore.search.branch_and_bound import (
    PRUNED,
    SPACES,
    Goal,
    Priced,
    Ranking,
    table_row,
)
from perfmodel.explore.search.candidates import CandidateGroup, Keys
from perfmodel.explore.search.close_calls import MOST_CLOSE, Layout, close_calls
from perfmodel.explore.search.training_candidates import LAYOUT_KEYS, OFFLOAD_KEYS, WHOLE_KEYS
from perfmodel.files import Source
from perfmodel.models.structure import Model
from perfmodel.results.bill import bill
from perfmodel.results.diagnosis import MARGIN
from perfmodel.systems.cluster import USUAL_HOST_GIB, System, load_system
from perfmodel.tasks.case import AnyTask, Case, Costs, load_case, load_task
from perfmodel.tasks.effects import without_effect

if TYPE_CHECKING:
    import pandas as pd

TOP = 1000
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
    where: Where = None,
    breakdown: bool = False,
    cost_model: Costs = None,
    calibration: Calibration = None,
) -> "pd.DataFrame":
    """The `top` layouts by time, cost or energy that leave `margin` of memory free, best first.

    `top=None` prices and returns all that fit. The table's `attrs` hold `candidates`, the count
    `rejected` for each reason, `warnings`, and the winner as a `task`. Where none fits without
    offload, they hold the `nearest_miss` and the `fewest_gpus` that would do.

    The first rows, within 3% of the best, are `too_close_to_call`, and have a
    `stressed_step_time_s` on a worse network and host. The quickest of them there is `preferred`,
    and `attrs` hold its task under that name.

    Only layouts that meet `where`, such as ["tp <= 8", "days < 30"], are ranked. `breakdown` adds
    a column for each part of the step, and `bottleneck`.
    """
    goal = Goal(by, margin, top, parse_limits(where), checked_switch(breakdown))
    case = load_case(model, system, task, cost_model, calibration)
    found = find(case, goal)
    table = with_bottleneck(found.rows().frame({}).iloc[found.order].reset_index(drop=True))
    layout = [key for key in LAYOUT_KEYS if key in table]
    table = table[[*layout, *table.columns.drop(layout)]]
    whole = [key for key in (*WHOLE_KEYS, "global_batch", "params") if key in table]
    table = table.astype(dict.fromkeys(whole, int))
    if "recompute_layers" in table:
        table = table.astype({"recompute_layers": "Int64"})
    leaders = [found.layout(place) for place in range(min(len(table), MOST_CLOSE))]
    close = close_calls(found.ranking.case, leaders)
    table = table.assign(**close.columns(len(table)))
    table.attrs = {"candidates": sum(found.rejected.values()) + len(table)}
    offloads = _offload_warnings(case, table)
    table.attrs |= {"rejected": found.rejected, "warnings": offloads}
    if len(table):
        table.attrs |= {"task": found.task(), "preferred": found.task(close.preferred)}
        best = replace(case, task=load_task(found.task()))
        chosen = found.task().keys() - case.task.given()
        table.attrs["warnings"] = [*offloads, *without_effect([best], {}, chosen)]
    if table.empty and found.ranking.some_fit:
        table.attrs["warnings"] = [found.unmet()]
    elif offloads or table.empty:
        table.attrs["nearest_miss"] = found.nearest_miss()
        table.attrs["fewest_gpus"] = fewest_gpus(case, goal)
    return table


def _offload_warnings(case: Case, table: "pd.DataFrame") -> list[str]:
    if table.columns.intersection(list(OFFLOAD_KEYS)).empty:
        return []
    warning = "no layout fits in the GPUs' memory alone, so these offload to the host"
    if case.system.host_memory_gib is None:
        warning += f"; it is taken to have {USUAL_HOST_GIB:.0f} GiB a GPU (host_memory_gib)"
    return [warning]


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
            table.put(rows, table_row(case, {**each.variant, **each.keys}, each.columns))
        if not kept:
            blank = {"step_time_s": 0.0, "fits": False, "peak_memory_bytes": 0.0}
            table.put(np.arange(0), dict.fromkeys(("tp", "pp", "dp", "ep"), 1) | blank)
        return table

    def layout(self, place: int) -> Layout:
        """The one at a place in the order."""
        index = self.order[place]
        for each in self.ranking.kept:
            if index < len(each.scores):
                break
            index -= len(each.scores)
        degrees = {key: int(column[index]) for key, column in each.keys.items()}
        figures = {name: column[index] for name, column in each.columns.items()}
        return Layout(each.variant, degrees, figures, each.scores[index])

    def winner(self) -> tuple[Keys, dict[str, Any]]:
        """The keys that the search chose, and their figures."""
        first = self.layout(0)
        return first.keys, first.figures

    def task(self, place: int = 0) -> dict[str, Any]:
        return _as_task(self.ranking.case, self.layout(place).keys)

    def unmet(self) -> str:
        """Why there is no winner, though some layouts fit."""
        broken = (str(each) for each in self.ranking.goal.limits if each.reason in self.rejected)
        return f"no layout that fits meets {' and '.join(broken)}"

    def nearest_miss(self) -> dict[str, Any] | None:
        """The legal layout that needs the least memory."""
        ranking = self.ranking
        if not np.isfinite(ranking.least_bytes):
            return None
        figures = ranking.case.having(ranking.least_memory).evaluation.columns()
        return {
            "task": _as_task(ranking.case, ranking.least_memory),
            "peak_memory_bytes": float(figures["peak_memory_bytes"]),
            "capacity_bytes": ranking.case.system.gpu.memory_bytes,
        }


def find(case: Case, goal: Goal) -> Found:
    _check_goal(case, goal)
    free = switches.free_switches(case)
    ranking = Ranking(case, goal, bool(free))
    with batching():
        groups = list(SPACES[type(case.task)].groups(case))
        for group in groups:
            ranking.add(group)
        if not ranking.some_fit and np.isfinite(ranking.least_bytes):
            ranking = _offloaded(ranking, groups)
        miss = ranking.least_memory
        for key in free:
            for seeds in ranking.seed_sets():
                for group in switches.switched(case, key, seeds, ranking.room_bytes):
                    ranking.add(group)
    ranking.least_memory = miss
    ranked = _best_first(ranking.kept)
    order = (_distinct(ranking.kept, ranked) if ranking.outside.kept else ranked)[: goal.top]
    ranking.rejected[PRUNED] += len(ranked) - len(order)
    return Found(ranking, order, dict((+ranking.rejected).most_common()))


def _offloaded(failed: Ranking, groups: list[CandidateGroup]) -> Ranking:
    """The search with the least in host memory at which something fits."""
    case = failed.case
    if case.system.host_memory_gib is None:
        case = case.having({}, {"host_memory_gib": USUAL_HOST_GIB})
    for keys in switches.offloads(case):
        ranking = Ranking(case, failed.goal, failed.keeps_seeds, rejected=failed.rejected.copy())
        for group in groups:
            able = [{**x, **keys} for x in group.variants if switches.can_offload(case, x, keys)]
            if able and ranking.fits_any(group := replace(group, variants=able)):
                ranking.add(group)
        if ranking.some_fit:
            ranking.least_memory = failed.least_memory
            return ranking
    return failed


def best_row(case: Case, goal: Goal) -> dict[str, Any]:
    """The winner as a row of a sweep, or the reason that there is none."""
    try:
        found = find(case, goal)
    except ConfigError as error:
        return {"reason": str(error)}
    if len(found.order):
        return table_row(case, *found.winner())
    if found.ranking.some_fit:
        return {"reason": found.unmet()}
    return {"reason": "no layout fits" if found.nearest_miss() else "no layout is legal"}


def _check_goal(case: Case, goal: Goal) -> None:
    by = goal.by
    if goal.margin not in (0, MARGIN) and case.evaluation.keeps_margin:
        raise ConfigError("a serving engine keeps its own margin; set the task's memory_fraction")
    if by == "cost" and bill(case.system).dollars_per_hour is None:
        raise ConfigError("to rank by cost, give the system's price_per_gpu_hour or prices")
    if by == "energy" and bill(case.system).chips_w is None:
        raise ConfigError("to rank by energy, give the system's gpu.tdp_w or prices")


def _best_first(kept: list[Priced]) -> Any:
    """Of equals, the one that needs less memory comes first."""
    if not kept:
        return np.arange(0)
    peaks = np.concatenate([each.columns["peak_memory_bytes"] for each in kept])
    return np.lexsort((peaks, np.concatenate([each.scores for each in kept])))


def _distinct(kept: list[Priced], order: Any) -> Any:
    """A switch can reach one layout from a seed within the limits and from one outside them."""
    layouts = [
        frozenset({**{k: v[row] for k, v in each.keys.items()}, **each.variant}.items())
        for each in kept
        for row in range(len(each.scores))
    ]
    first = {layouts[index]: index for index in order[::-1]}
    return order[np.isin(order, list(first.values()))]


def _as_task(case: Case, keys: Keys) -> dict[str, Any]:
    """The task as a file would hold it."""
    ordered = {key: keys[key] for key in LAYOUT_KEYS if key in keys}
    plain = {key: list(v) if isinstance(v, tuple) else v for key, v in ordered.items()}
    return {**case.task.given(), **plain}


def fewest_gpus(case: Case, goal: Goal) -> int | None:
    """Double the GPUs until a layout fits, then try the whole nodes between the last two counts."""
    start, node = integer(case.system.num_devices), integer(case.system.node_size)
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
    with batching():
        return any(map(Ranking(case, goal).fits_any, SPACES[type(case.task)].groups(case)))
