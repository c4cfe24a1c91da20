"""Find the layouts that the best does not surely beat, and the one of them that stays fast at a
worse site."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from perfmodel.arrays import Array
from perfmodel.constants import Constants, priors
from perfmodel.explore.batch import batch_rows, batching
from perfmodel.explore.search.candidates import Keys
from perfmodel.explore.search.ranking import SPACES
from perfmodel.results import chances
from perfmodel.tasks.case import Case

CLOSE = 0.03  # of the best: one layout varies by as much from run to run
_FAR = 0.25  # of the best: no layout that is further behind is close
MOST_CLOSE = 64
_MOST_BATCHES = 4  # each is two calls of the engine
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
    """For a search's first rows: each one's chance to beat the very first, and its stressed time
    if it is close. And the row that is preferred."""

    chance_better: Array
    stressed_step_time_s: Array
    preferred: int

    def columns(self, rows: int) -> dict[str, Any]:
        gap = np.full(rows - len(self.chance_better), np.nan)
        times_s = np.append(self.stressed_step_time_s, gap)
        return {
            "chance_better": np.append(self.chance_better, gap),
            "stressed_step_time_s": times_s,
            "too_close_to_call": np.isfinite(times_s),
            "preferred": np.arange(rows) == self.preferred,
        }


def stressed(constants: Constants) -> Constants:
    """Return constants with the network and the host each worse by twice their prior's sigma:
    about as far as the measured sites spread."""
    worse = {name: x for name, x in priors().items() if name.endswith(_STRESSED)}
    return constants.updated({k: constants(k) * math.exp(2 * x.sigma) for k, x in worse.items()})


def close_calls(case: Case, best_first: Sequence[RankedLayout], by: str) -> CloseCalls:
    if not best_first:
        return CloseCalls(np.empty(0), np.empty(0), 0)
    harder, score = replace(case, constants=stressed(case.constants)), SPACES[type(case.task)].score
    batches = _batches(best_first, batch_rows(case.having(best_first[0].variant)))
    step_s, cost_s = np.full((2, sum(map(len, batches))), np.nan)
    with batching():
        near = best_first[: len(step_s)]
        chance = _chances(case, near, batches, _figure(by, near[0].figures))
        scores = np.array([layout.score for layout in near])
        close = (chance > 1 - chances.SURE) | (scores <= (1 + CLOSE) * scores[0])
        for rows in filter(None, ([row for row in batch if close[row]] for batch in batches)):
            keys = dict(_stacked([best_first[row] for row in rows]))
            columns = harder.having(keys).evaluation.columns()
            # Serving layouts differ in the requests that a step holds, so steps do not rank them.
            step_s[rows], cost_s[rows] = columns["step_time_s"], score(columns, "time", 1.0)
    tied = np.flatnonzero(cost_s <= np.nanmin(cost_s) * (1 + _TIE)).tolist()
    quickest = min(tied, key=lambda row: score(best_first[row].figures, "time", 1.0))
    return CloseCalls(chance, step_s, quickest)


def _figure(by: str, figures: Mapping[str, Any]) -> str:
    """Return the column that ranks a search's layouts. On one system, cost goes with time."""
    if by == "energy":
        return "energy_per_token_j" if "energy_per_token_j" in figures else "energy_per_step_j"
    if by in ("time", "cost"):
        return "e2e_s" if "request_rate" in figures else "samples_per_s"
    return by.removeprefix("max:" if by.partition(":")[2] in chances.HIGHER else "min:")


def _chances(
    case: Case, layouts: Sequence[RankedLayout], batches: list[list[int]], by: str
) -> Array:
    """Return each layout's chance to beat the first; NaN by a figure that has no range."""
    if not all(chances.can_compare(layout.figures, by) for layout in layouts):
        return np.full(len(layouts), np.nan)
    moves = np.zeros((chances.DRAWS, len(layouts)))
    for rows in batches if len(layouts) > 1 else ():
        keys = dict(_stacked([layouts[row] for row in rows]))
        moves[:, rows] = chances.responses(case.having(keys).evaluation, by)
    doubted = [
        chances.with_draws(x.figures, by, move, x.keys)
        for x, move in zip(layouts, moves.T, strict=True)
    ]
    return np.array([chances.chance(chances.log_ratios(x, doubted[0]), by) for x in doubted])


def _batches(best_first: Sequence[RankedLayout], most_rows: int) -> list[list[int]]:
    """Group the rows that may be close, from the first on, as far as a few batches hold them."""
    batches: list[list[int]] = []
    filling: dict[Any, list[int]] = {}
    for row, layout in enumerate(best_first):
        if layout.score > (1 + _FAR) * best_first[0].score:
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
