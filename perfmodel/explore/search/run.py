"""Search: the best values of every layout key that a task leaves out."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from perfmodel.arrays import integer
from perfmodel.config import MAX_DEVICES
from perfmodel.constants import Calibration
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import batching
from perfmodel.explore.figures import checked_switch, figures_first, with_bottleneck
from perfmodel.explore.limits import Where, parse_limits, spelled
from perfmodel.explore.search.branch_and_bound import fits_any
from perfmodel.explore.search.candidates import TooManyCandidatesError, left_out
from perfmodel.explore.search.close_calls import MOST_CLOSE, close_calls
from perfmodel.explore.search.found import Found, candidates, find
from perfmodel.explore.search.hints import hints
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.progress import Progress
from perfmodel.explore.search.ranking import SPACES, Goal, Ranking
from perfmodel.explore.search.rl.plans import Planner
from perfmodel.explore.search.training_candidates import (
    LAYOUT_KEYS,
    WHOLE_KEYS,
    job_of,
)
from perfmodel.files import Source
from perfmodel.models.structure import Model
from perfmodel.results.diagnosis import MARGIN
from perfmodel.results.result import Result
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import AnyTask, Case, Costs, load_case, load_task
from perfmodel.tasks.effects import without_effect
from perfmodel.tasks.provenance import of_case
from perfmodel.tasks.rl.config import RLTask
from perfmodel.tasks.training.config import Task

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
    progress: Progress | None = None,
) -> "pd.DataFrame":
    """Return the `top` layouts by time, cost or energy that leave `margin` of memory free.

    `top=None` prices and returns all that fit. The table's `attrs` hold `candidates`, the count
    `rejected` for each reason, `warnings`, its `provenance`, and the winner as a `task`. Where none
    fits without offload, they hold the `nearest_miss` and the `fewest_gpus` that would do.

    Layouts that offload, or that leave GPUs idle (`world_size`), are listed where they beat the
    others. `warnings` say so, and name fewer GPUs or a nearby batch that would be 5% better.

    The first rows have a `chance_better` than the very first. Those with over 20%, or within 3% of
    it, are `too_close_to_call`, and have a `stressed_step_time_s` on a worse network and host. The
    quickest of them there is `preferred`, and `attrs` hold its task under that name.

    Only layouts that meet `where`, such as ["tp <= 8", "days < 30"], are ranked. `breakdown` adds
    a column for each part of the step, and `bottleneck`. `progress` is called with the candidates
    that are settled, and the candidates in all.

    For an RL task it also chooses between colocated and separate pools, and the split.
    """
    case = load_case(model, system, task, cost_model, calibration)
    limits = tuple(spelled(parse_limits(where), {}, case.cost_model.name))
    goal = Goal(by, margin, top, limits, checked_switch(breakdown))
    is_rl = isinstance(case.task, RLTask)
    table = Planner(case, goal).run(progress).table() if is_rl else _searched(case, goal, progress)
    winner = table.attrs.get("task")

    def rerun(place: object, _: object) -> Result | None:
        return _with_task(case, winner).checked().result() if winner and place == 0 else None

    asked = {"by": by, "margin": margin, "top": top, "where": [str(x) for x in limits]}
    table.attrs["provenance"] = of_case(case, rerun, search=asked)
    return table


def _with_task(case: Case, keys: dict[str, Any]) -> Case:
    return replace(case, task=load_task(keys))


def _searched(case: Case, goal: Goal, progress: Progress | None) -> "pd.DataFrame":
    (result,) = find(Points.alone(case), goal, candidates(case, goal), progress)
    table = _table(result)
    leaders = [result.layout(place) for place in range(min(len(table), MOST_CLOSE))]
    close = close_calls(result.case, leaders, goal.by)
    table = figures_first(table.assign(**close.columns(len(table))), goal.by)
    warnings = hints(result)
    table.attrs = {"candidates": sum(result.rejected.values()) + len(table)}
    table.attrs |= {"rejected": result.rejected, "warnings": warnings}
    if len(table):
        table.attrs |= {"task": result.task(), "preferred": result.task(close.preferred)}
        best = _with_task(case, result.task())
        warnings += without_effect([best], {}, result.task().keys() - case.task.given())
    elif result.some_fit:
        warnings.append(result.unmet())
    if not result.fits_plainly:
        table.attrs["nearest_miss"] = result.nearest_miss()
        table.attrs["fewest_gpus"] = fewest_gpus(case, goal)
    return table


def _table(result: Found) -> "pd.DataFrame":
    """Return a search's rows with the layout's keys before the figures, as whole numbers."""
    table = with_bottleneck(result.rows().frame({}))
    layout = [key for key in LAYOUT_KEYS if key in table]
    table = table[[*layout, *table.columns.drop(layout)]]
    table = table.fillna({"world_size": integer(result.case.system.num_devices)})
    whole = [key for key in (*WHOLE_KEYS, "global_batch", "params") if key in table]
    table = table.astype(dict.fromkeys(whole, int))
    return table.astype({"recompute_layers": "Int64"}) if "recompute_layers" in table else table


def best_row(case: Case, goal: Goal) -> dict[str, Any]:
    """Return the winner as a row of a sweep, or the reason that there is none."""
    try:
        if isinstance(case.task, RLTask):
            return Planner(case, goal).run().best_row()
        return find(Points.alone(case), goal, candidates(case, goal))[0].best_row()
    except ConfigError as error:
        return {"reason": str(error)}


def best_case(case: Case, goal: Goal) -> Case:
    """Return the case with the winner's layout. There must be a winner."""
    if isinstance(case.task, RLTask):
        return Planner(case, goal).run().ranked()[0].case
    return _with_task(case, find(Points.alone(case), goal, candidates(case, goal))[0].task())


def fewest_gpus(case: Case, goal: Goal, samples_per_gpu: int | None = None) -> int | None:
    """Double the GPUs until a layout fits, then try the whole nodes between the last two counts.

    With `samples_per_gpu` the batch grows with them.
    """
    if isinstance(case.task, Task) and job_of(case).one_at_a_time:
        case = case.having({"micro_batch": 1} if left_out(case, "micro_batch") else {})
    start, node = integer(case.system.num_devices), integer(case.system.node_size)
    fits_on = partial(_fits_on, case, goal, samples_per_gpu)
    for enough in _doublings(start, node if samples_per_gpu else 1):
        if fits_on(enough):
            short = max(enough // 2, start)
            step = 1 if enough <= node else node * max(enough // (2 * _COUNTS_BETWEEN * node), 1)
            between = range((short // step + 1) * step, enough, step)
            return next((count for count in between if fits_on(count)), enough)
    return None


def _doublings(start: int, unit: int) -> Iterator[int]:
    """Yield powers of two, which most models and batches divide, and the multiples of `start` that
    `unit` divides."""
    powers = (1 << start.bit_length() + step for step in range(_MOST_DOUBLINGS))
    multiples = (x for step in range(_MOST_DOUBLINGS) if (x := start << step + 1) % unit == 0)
    return (count for count in sorted({*powers, *multiples}) if count <= MAX_DEVICES)


def _fits_on(case: Case, goal: Goal, samples_per_gpu: int | None, count: int) -> bool:
    batch = {"task.global_batch": samples_per_gpu * count} if samples_per_gpu else {}
    try:
        case = case.changed({"system.num_devices": count, **batch})
    except ConfigError:  # the fabric cannot grow so far
        return False
    ranking = Ranking(Points.alone(case), goal)
    with batching(), suppress(TooManyCandidatesError):
        return any(fits_any(ranking, x).item() for x in SPACES[type(case.task)].groups(case))
    return False
