"""Among layouts that are too close to call, prefer the one that stays fast at a worse site."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from perfmodel.arrays import Array
from perfmodel.constants import Constants, priors
from perfmodel.explore.batch import batch_rows, batching
from perfmodel.explore.search.candidates import Keys
from perfmodel.explore.search.ranking import SPACES
from perfmodel.tasks.case import Case

CLOSE = 0.03  # of the best: one layout varies by as much from run to run
MOST_CLOSE = 64
_MOST_BATCHES = 4  # each is a call of the engine
_STRESSED = ("site_network", "site_host")
_TIE = 1e-9


class RankedLayout(NamedTuple):
    """A layout that a search kept, with its figures and its score."""

    variant: Keys  # what all the layouts of a batch must share
    degrees: dict[str, int]
    figures: dict[str, Any]
    score: float

    @property
    def keys(self) -> Keys:
        return self.degrees | dict(self.variant)


class CloseCalls(NamedTuple):
    """The stressed times of a search's first rows, and the row that is preferred."""

    stressed_step_time_s: Array
    preferred: int

    def columns(self, rows: int) -> dict[str, Any]:
        row, times_s = np.arange(rows), self.stressed_step_time_s
        return {
            "stressed_step_time_s": np.append(times_s, np.full(rows - len(times_s), np.nan)),
            "too_close_to_call": row < len(times_s),
            "preferred": row == self.preferred,
        }


def stressed(constants: Constants) -> Constants:
    """Return constants with the network and the host each worse by twice their prior's sigma:
    about as far as the measured sites spread."""
    worse = {name: x for name, x in priors().items() if name.endswith(_STRESSED)}
    return constants.updated({k: constants(k) * math.exp(2 * x.sigma) for k, x in worse.items()})


def close_calls(case: Case, best_first: Sequence[RankedLayout]) -> CloseCalls:
    if not best_first:
        return CloseCalls(np.empty(0), 0)
    harder, score = replace(case, constants=stressed(case.constants)), SPACES[type(case.task)].score
    batches = _batches(best_first, batch_rows(case.having(best_first[0].variant)))
    step_s, cost_s = np.empty((2, sum(map(len, batches))))
    with batching():
        for rows in batches:
            keys = dict(_stacked([best_first[row] for row in rows]))
            columns = harder.having(keys).evaluation.columns()
            # Serving layouts differ in the requests that a step holds, so steps do not rank them.
            step_s[rows], cost_s[rows] = columns["step_time_s"], score(columns, "time", 1.0)
    tied = np.flatnonzero(cost_s <= cost_s.min() * (1 + _TIE)).tolist()
    quickest = min(tied, key=lambda row: score(best_first[row].figures, "time", 1.0))
    return CloseCalls(step_s, quickest)


def _batches(best_first: Sequence[RankedLayout], most_rows: int) -> list[list[int]]:
    """Group the close rows into batches, from the first on, as far as a few batches hold them."""
    batches: list[list[int]] = []
    filling: dict[Any, list[int]] = {}
    for row, layout in enumerate(best_first):
        if layout.score > (1 + CLOSE) * best_first[0].score:
            break
        shared = frozenset(layout.variant.items()), frozenset(layout.degrees)
        if shared not in filling or len(filling[shared]) == most_rows:
            if len(batches) == _MOST_BATCHES:
                break
            filling[shared] = []
            batches.append(filling[shared])
        filling[shared].append(row)
    return batches


def _stacked(layouts: Sequence[RankedLayout]) -> Iterator[tuple[str, Any]]:
    """Yield some layouts' keys as arrays. A shared value stays a number, which is quicker."""
    yield from layouts[0].variant.items()
    for key in layouts[0].degrees:
        values = [layout.degrees[key] for layout in layouts]
        yield key, np.array(values, float) if len(set(values)) > 1 else values[0]
