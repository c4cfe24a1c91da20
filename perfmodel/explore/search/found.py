"""A search from start to finish, at one point or several, and what it found at each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Rows, batching
from perfmodel.explore.search import switches
from perfmodel.explore.search.branch_and_bound import add, fits_any
from perfmodel.explore.search.candidates import CandidateGroup, Keys, TooManyCandidatesError, taken
from perfmodel.explore.search.close_calls import Layout
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.progress import Meter, Progress
from perfmodel.explore.search.ranking import PRUNED, SPACES, Goal, Ranking, rounded, table_row
from perfmodel.explore.search.training_candidates import LAYOUT_KEYS
from perfmodel.results.bill import bill
from perfmodel.results.diagnosis import MARGIN
from perfmodel.systems.cluster import USUAL_HOST_GIB
from perfmodel.tasks.case import Case

MAX_RANKED = 5_000_000  # rows of one table: about 3 GB while it is made


@dataclass(frozen=True, eq=False)
class Found:
    """A finished search, at one of its points."""

    ranking: Ranking
    point: int

    @property
    def case(self) -> Case:
        return self.ranking.points.first

    @property
    def some_fit(self) -> bool:
        return bool(self.ranking.some_fit[self.point])

    @cached_property
    def order(self) -> Array:
        """The best, each as its batch of those kept and its row there. Of equals, the one that
        needs less memory comes first."""
        ranking, point = self.ranking, self.point
        worst, parts = ranking.placed(ranking.goal.top or MAX_RANKED)[point], []
        for index, each in enumerate(ranking.kept):
            if len(rows := np.flatnonzero(each.scores[point] <= worst)):
                parts.append((ranking.precedence(each.variant), index, rows))
        if not parts:
            return np.empty((0, 2), int)
        variants = sorted({variant for variant, *_ in parts})
        names = sorted({name for _, index, _ in parts for name in ranking.kept[index].keys})
        cells = []
        for variant, index, rows in parts:
            each, same = ranking.kept[index], np.ones(len(rows))
            peak_bytes = _at(each.columns["peak_memory_bytes"], point)[rows]
            keys = [each.keys[name][rows] if name in each.keys else 0 * same for name in names]
            ranks = variants.index(variant) * same, rounded(peak_bytes), each.scores[point, rows]
            cells.append([index * same, rows, *keys, *ranks])
        table = np.hstack(cells)
        return table[:2, np.lexsort(table[2:])[: ranking.goal.top]].T.astype(int)

    @cached_property
    def rejected(self) -> dict[str, int]:
        """Where the search had one point."""
        counts = self.ranking.rejected.copy()
        counts[PRUNED] += sum(x.scores.shape[1] for x in self.ranking.kept) - len(self.order)
        return dict((+counts).most_common())

    def rows(self) -> Rows:
        """The best first."""
        table, (batches, rows) = Rows(len(self.order)), self.order.T
        for index in np.unique(batches):
            each, places = self.ranking.kept[index], np.flatnonzero(batches == index)
            keys = {**each.variant, **taken(each.keys, rows[places])}
            columns = {name: _at(x, self.point)[rows[places]] for name, x in each.columns.items()}
            table.put(places, table_row(self.case, keys, columns))
        if not len(self.order):
            blank = {"step_time_s": 0.0, "fits": False, "peak_memory_bytes": 0.0}
            table.put(np.arange(0), dict.fromkeys(("tp", "pp", "dp", "ep"), 1) | blank)
        return table

    def layout(self, place: int) -> Layout:
        """The one at a place in the order."""
        batch, row = self.order[place]
        each = self.ranking.kept[batch]
        degrees = {key: int(column[row]) for key, column in each.keys.items()}
        figures = {name: _at(column, self.point)[row] for name, column in each.columns.items()}
        return Layout(each.variant, degrees, figures, each.scores[self.point, row])

    def task(self, place: int = 0) -> dict[str, Any]:
        return _as_task(self.case, self.layout(place).keys)

    def best_row(self) -> dict[str, Any]:
        """The winner as a row of a sweep, or the reason that there is none."""
        if len(self.order):
            first = self.layout(0)
            return table_row(self.case, first.keys, first.figures)
        if self.some_fit:
            return {"reason": self.unmet()}
        legal = np.isfinite(self.ranking.least_bytes)
        plain = "no layout fits" if legal else "no layout is legal"
        return {"reason": self.ranking.failure or plain}

    def unmet(self) -> str:
        """Why there is no winner, though some layouts fit."""
        broken = (str(limit) for limit, at in self.ranking.broken.items() if at[self.point])
        return f"no layout that fits meets {' and '.join(broken)}"

    def nearest_miss(self) -> dict[str, Any] | None:
        """The legal layout that needs the least memory, where the search had one point."""
        ranking = self.ranking
        if not np.isfinite(ranking.least_bytes):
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
    """The task as a file would hold it."""
    ordered = {key: keys[key] for key in LAYOUT_KEYS if key in keys}
    plain = {key: list(v) if isinstance(v, tuple) else v for key, v in ordered.items()}
    return {**case.task.given(), **plain}


def candidates(case: Case, goal: Goal) -> list[CandidateGroup]:
    """Those of a search. One that cannot run, or is too large, is refused."""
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
    points: Points, goal: Goal, groups: Sequence[CandidateGroup], progress: Progress | None = None
) -> list[Found]:
    """What each point finds does not depend on the others."""
    free = switches.free_switches(points.first)
    meter = Meter(progress, sum(group.count(group.dense) for group in groups))
    plain = Ranking(points, goal, bool(free), meter)
    with batching():
        for group in groups:
            add(plain, group)
        rankings = [plain, *_offloaded(plain, groups)]
        miss = plain.least_memory
        for ranking in rankings:
            for key in free:
                for group, at in switches.switched(ranking, key):
                    add(ranking, group, at)
            ranking.least_memory = miss
    meter.finish()
    chosen = np.argmax([ranking.some_fit for ranking in rankings], axis=0)
    return [Found(rankings[index], point) for point, index in enumerate(chosen)]


def _offloaded(plain: Ranking, groups: Sequence[CandidateGroup]) -> list[Ranking]:
    """For the points where nothing fits, searches with as little in host memory as will do."""
    points, left, found = plain.points, ~plain.some_fit[:, None], []
    if points.first.system.host_memory_gib is None:
        points = points.having({}, {"host_memory_gib": USUAL_HOST_GIB})
    for keys in switches.offloads(points.first) if np.isfinite(plain.least_bytes) else ():
        if not left.any():
            break
        ranking = Ranking(points, plain.goal, plain.keeps_seeds, plain.meter)
        ranking.rejected = plain.rejected.copy()
        for group in groups:
            able = [x for x in group.variants if switches.can_offload(points.first, x, keys)]
            moved = replace(group, variants=[{**x, **keys} for x in able])
            if able and (at := fits_any(ranking, moved, left)).any():
                plain.meter.total += moved.count(moved.dense)
                add(ranking, moved, at)
        found.append(ranking)
        left = left & ~ranking.some_fit[:, None]
    return found
