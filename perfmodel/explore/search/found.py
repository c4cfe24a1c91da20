"""A search from start to finish, at one point or several, and what it found at each.

It first searches the layouts that use every GPU and no host memory. Then layouts that leave GPUs
idle, and layouts that offload, challenge the best wherever a quick estimate gives them a chance.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from perfmodel.arrays import Array, Mask
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Rows, batching
from perfmodel.explore.search import fewer_gpus, offload, switches
from perfmodel.explore.search.branch_and_bound import add, fits_any
from perfmodel.explore.search.candidates import CandidateGroup, Keys, TooManyCandidatesError, taken
from perfmodel.explore.search.close_calls import RankedLayout
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.progress import Meter, Progress
from perfmodel.explore.search.ranking import PRUNED, SPACES, Goal, Ranking, rounded, table_row
from perfmodel.explore.search.training_candidates import LAYOUT_KEYS
from perfmodel.results.bill import bill, power_rules
from perfmodel.results.diagnosis import MARGIN
from perfmodel.tasks.case import Case

MAX_RANKED = 5_000_000  # rows of one table: about 3 GB while it is made
_GroupAt: TypeAlias = tuple[CandidateGroup, Mask]  # with the points at which to try it


@dataclass(frozen=True, eq=False)
class Found:
    """A finished search, at one of its points."""

    ranking: Ranking
    point: int
    fits_plainly: bool  # some layout fits without offload

    @property
    def case(self) -> Case:
        return self.ranking.points.first

    @property
    def some_fit(self) -> bool:
        return bool(self.ranking.some_fit[self.point])

    @property
    def some_legal(self) -> bool:
        return bool(np.isfinite(self.ranking.least_bytes))

    @cached_property
    def order(self) -> Array:
        """The best layouts in order, each as its batch among those kept and its row there. Of
        equals, the one that needs less memory comes first."""
        ranking, point = self.ranking, self.point
        worst, parts = ranking.placed(ranking.goal.top or MAX_RANKED)[point], []
        for index, priced in enumerate(ranking.kept):
            if len(rows := np.flatnonzero(priced.scores[point] <= worst)):
                parts.append((ranking.precedence(priced.variant), index, rows))
        if not parts:
            return np.empty((0, 2), int)
        variants = sorted({variant for variant, *_ in parts})
        names = sorted({name for _, index, _ in parts for name in ranking.kept[index].keys})
        cells = []
        for variant, index, rows in parts:
            priced, same = ranking.kept[index], np.ones(len(rows))
            peak_bytes = _at(priced.columns["peak_memory_bytes"], point)[rows]
            keys = [priced.keys[name][rows] if name in priced.keys else 0 * same for name in names]
            ranks = variants.index(variant) * same, rounded(peak_bytes), priced.scores[point, rows]
            cells.append([index * same, rows, *keys, *ranks])
        table = np.hstack(cells)
        return table[:2, np.lexsort(table[2:])[: ranking.goal.top]].T.astype(int)

    @cached_property
    def rejected(self) -> dict[str, int]:
        """The count of candidates that lost for each reason, in a search of one point."""
        counts = self.ranking.rejected.copy()
        counts[PRUNED] += sum(x.scores.shape[1] for x in self.ranking.kept) - len(self.order)
        return dict((+counts).most_common())

    def rows(self) -> Rows:
        """Return the table of layouts, the best first."""
        table, (batches, rows) = Rows(len(self.order)), self.order.T
        for index in np.unique(batches):
            priced, places = self.ranking.kept[index], np.flatnonzero(batches == index)
            keys = {**priced.variant, **taken(priced.keys, rows[places])}
            columns = {name: _at(x, self.point)[rows[places]] for name, x in priced.columns.items()}
            table.put(places, table_row(self.case, keys, columns))
        if not len(self.order):
            blank = {"step_time_s": 0.0, "fits": False, "peak_memory_bytes": 0.0}
            table.put(np.arange(0), dict.fromkeys(("tp", "pp", "dp", "ep"), 1) | blank)
        return table

    def layout(self, place: int) -> RankedLayout:
        """Return the layout at a place in the order."""
        batch, row = self.order[place]
        priced = self.ranking.kept[batch]
        degrees = {key: int(column[row]) for key, column in priced.keys.items()}
        figures = {name: _at(column, self.point)[row] for name, column in priced.columns.items()}
        return RankedLayout(priced.variant, degrees, figures, priced.scores[self.point, row])

    def task(self, place: int = 0) -> dict[str, Any]:
        return _as_task(self.case, self.layout(place).keys)

    def best_row(self) -> dict[str, Any]:
        """Return the winner as a row of a sweep, or the reason that there is none."""
        if len(self.order):
            first = self.layout(0)
            return table_row(self.case, first.keys, first.figures)
        if self.some_fit:
            return {"reason": self.unmet()}
        points = self.ranking.points
        for rule in power_rules(points.case.system, points.case.constants):
            if not points.by_point(rule.holds, 1)[self.point, 0]:
                return {"reason": rule.reason}
        plain = "no layout fits" if self.some_legal else "no layout is legal"
        return {"reason": self.ranking.failure or plain}

    def unmet(self) -> str:
        """Say why there is no winner, though some layouts fit."""
        broken = (str(limit) for limit, at in self.ranking.broken.items() if at[self.point])
        return f"no layout that fits meets {' and '.join(broken)}"

    def nearest_miss(self) -> dict[str, Any] | None:
        """Return the legal layout that needs the least memory, in a search of one point."""
        ranking = self.ranking
        if not self.some_legal:
            return None
        figures = self.case.having(ranking.least_memory).evaluation.columns()
        return {
            "task": _as_task(self.case, ranking.least_memory),
            "peak_memory_bytes": float(figures["peak_memory_bytes"]),
            "capacity_bytes": self.case.system.gpu.memory_bytes,
        }


def _at(column: Array, point: int) -> Array:
    return column if column.ndim == 1 else np.asarray(column[point])


def _as_task(case: Case, keys: Keys) -> dict[str, Any]:
    """Return the task as a file would hold it."""
    ordered = {key: keys[key] for key in LAYOUT_KEYS if key in keys}
    plain = {key: list(v) if isinstance(v, tuple) else v for key, v in ordered.items()}
    return {**case.task.given(), **plain}


def candidates(case: Case, goal: Goal) -> list[CandidateGroup]:
    """Return a search's candidates. A search that cannot run, or is too large, is refused."""
    by = goal.by
    if goal.margin not in (0, MARGIN) and case.evaluation.keeps_margin:
        raise ConfigError("a serving engine keeps its own margin; set the task's memory_fraction")
    if by == "cost" and bill(case.system).dollars_per_hour is None:
        raise ConfigError("to rank by cost, give the system's price_per_gpu_hour or prices")
    if by == "energy" and bill(case.system).chips_w is None:
        raise ConfigError("to rank by energy, give the system's gpu.tdp_w or prices")
    with batching():
        groups = list(SPACES[type(case.task)].groups(case))
    if (goal.top or np.inf) > MAX_RANKED < (count := sum(x.count(x.dense) for x in groups)):
        raise TooManyCandidatesError(
            f"the search would rank all of {count:,} candidates, past {MAX_RANKED:,}; ask for the "
            "top few, or give some of the layout's keys in the task"
        )
    return groups


def find(
    points: Points,
    goal: Goal,
    groups: Sequence[CandidateGroup],
    progress: Progress | None = None,
    bar: float = np.inf,
) -> list[Found]:
    """Search each point, for layouts that score no worse than `bar` before their switches."""
    meter, case = Meter(progress, sum(group.count(group.dense) for group in groups)), points.first
    with batching():
        bars = np.full((len(points), 1), bar)
        best = _searched(Ranking(points, goal, meter=meter), [(x, True) for x in groups], bars)
        searches, floor = [(best, groups)], fewer_gpus.Floor(points, goal.by)
        for count in () if goal.column else fewer_gpus.smaller_counts(case):
            some_legal = any(np.isfinite(ranking.least_bytes) for ranking, _ in searches)
            if (at := fewer_gpus.promising(floor, count, best.bar, some_legal)).any():
                fewer = _on_fewer(case, count)
                searches.append((_challenge(best, points, [(x, at) for x in fewer]), fewer))
        fits_plainly = best.some_fit
        for plain, tried in searches:
            if (at := plain.some_fit | ~fits_plainly).any():
                _try_offloads(best, plain, tried, at[:, None])
    meter.finish()
    leanest = min((ranking for ranking, _ in searches), key=lambda ranking: ranking.least_bytes)
    best.least_memory, best.least_bytes = leanest.least_memory, leanest.least_bytes
    return [Found(best, point, bool(fits)) for point, fits in enumerate(fits_plainly)]


def _searched(ranking: Ranking, groups: Sequence[_GroupAt], bar: Array) -> Ranking:
    """Fill a new ranking: with the groups' candidates, and then with switches on the best."""
    free = switches.free_switches(ranking.points.first)
    ranking.keeps_seeds, ranking.incumbent, ranking.bar = bool(free), bar.copy(), bar
    for group, at in groups:
        add(ranking, group, at)
    ranking.lower_bar()
    leanest = ranking.least_memory, ranking.least_bytes
    for key in free:
        for group, at in switches.switched(ranking, key):
            add(ranking, group, at)
    ranking.least_memory, ranking.least_bytes = leanest
    return ranking


def _challenge(best: Ranking, points: Points, groups: Sequence[_GroupAt]) -> Ranking:
    """Search more groups apart, and let their layouts join the best only if they beat them."""
    ranking = _searched(Ranking(points, best.goal), groups, best.bar)
    best.absorb(ranking)
    return ranking


def _on_fewer(case: Case, count: int) -> list[CandidateGroup]:
    keys = {"world_size": count}
    with suppress(TooManyCandidatesError):
        groups = SPACES[type(case.task)].groups(case.having(keys))
        return [
            replace(x, variants=[{**variant, **keys} for variant in x.variants]) for x in groups
        ]
    return []


def _try_offloads(
    best: Ranking, plain: Ranking, groups: Sequence[CandidateGroup], wanted: Array
) -> None:
    """Challenge the best, at the `wanted` points, with the groups of a `plain` search under each
    set of offloads."""
    costs, tried = offload.OffloadCosts(plain), list[tuple[Keys, Ranking]]()
    for keys in offload.offloads(plain.points.first):
        points, hopeful = offload.with_host_memory(plain.points), list[_GroupAt]()
        bar = np.where(wanted, best.bar, -np.inf)
        for group, at in offload.promising(groups, keys, costs, tried, bar):
            if (unsettled := at & np.isposinf(best.bar)).any():  # memory alone is quick to check
                at = (at & ~unsettled) | fits_any(Ranking(points, best.goal), group, unsettled)
            if at.any():
                hopeful.append((group, at))
        if hopeful:
            tried.append((keys, _challenge(best, points, hopeful)))
