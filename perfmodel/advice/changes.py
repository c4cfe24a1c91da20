"""Rank the changes that help a job most.

Each change is made to the task's keys and predicted afresh, and its row gives exactly those keys.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from perfmodel.advice.causes import explanations
from perfmodel.advice.flags import Launcher
from perfmodel.arrays import scalar
from perfmodel.config import Config, Count, Positive, parse
from perfmodel.constants import Calibration
from perfmodel.errors import ConfigError
from perfmodel.files import Source
from perfmodel.models.structure import Model
from perfmodel.results.builder import result_of
from perfmodel.results.changes import Variant, as_given, neighbours, ways_to_fit
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import AnyTask, Costs, load_case
from perfmodel.tasks.effects import without_effect
from perfmodel.tasks.provenance import of_case
from perfmodel.tasks.rl.config import RLTask

if TYPE_CHECKING:
    import pandas as pd

    from perfmodel.profiles.profile import Profile, TracePath

_LEAST_GAIN = 0.002  # of the time; less is noise
_LEAST_SAVING = 0.02  # of the memory, for a change that costs no time
_COLUMNS = (
    "change",
    "step_time_s",
    "time_gain",
    "peak_memory_bytes",
    "memory_gain_bytes",
    "fits",
    "verdict",
    "changes_numerics",
    "flag",
    "keys",
)


class _Asked(Config):
    top: Count
    experiment: Positive | None = None


def advise(
    model: Source | Model,
    system: Source | System,
    task: Source | AnyTask,
    *,
    measured: float | Mapping[str, float] | None = None,
    experiment: float | None = None,
    profile: "Profile | TracePath | None" = None,
    top: int = 10,
    cost_model: Costs = None,
    calibration: Calibration = None,
) -> "pd.DataFrame":
    """Return the single changes that gain most time and still fit. For a job that does not fit,
    return the cheapest changes that make it.

    `measured` is its real step time, or a figure by name such as {"tpot_ms": 31}. The table's
    `attrs` then say whether the gap is `within_range` of the prediction's own error, rank the
    faults that would be `explanations` of it, and give the `experiment` that would tell those
    apart; pass what that measures as `experiment` to rank them again.

    A `profile` of the job takes the place of both. Its `parts` then give the `explanations`, and
    the changes are predicted with a calibration on it.
    """
    import pandas as pd

    asked = parse(_Asked, {"top": top, "experiment": experiment}, "advise")
    case = load_case(model, system, task, cost_model, calibration)
    if isinstance(case.task, RLTask):
        raise ConfigError(
            "advise does not take an RL task; search finds its best plan, and validate sets its "
            "measured phases beside the predicted ones"
        )
    seen: dict[str, Any] = {"warnings": []}
    if profile is not None:
        if measured is not None or experiment is not None:
            raise ConfigError("advise: a profile takes the place of measured and experiment")
        from perfmodel.advice.profiled import profiled

        case, seen = profiled(case, profile)
    start = as_given(case.checked())
    launcher = Launcher(start)
    if start.fits:
        helpful = (x for x in neighbours(start) if _helps(x, start) and launcher.can_launch(x))
        ranked = sorted(helpful, key=lambda x: x.cost_s)
    else:
        ranked = ways_to_fit(start.evaluation, launcher.can_launch)
    chosen = islice(_one_for_each_key(ranked), asked.top)
    rows = [_row(variant, start, launcher.flags(variant)) for variant in chosen]
    table = pd.DataFrame(rows, columns=_COLUMNS)
    figures = ("step_time_s", "peak_memory_bytes")
    table.attrs = {name: scalar(start.columns[name]) for name in figures} | {"fits": start.fits}
    table.attrs |= {"cost_model": case.cost_model.name, "provenance": of_case(case)}
    table.attrs |= seen | {"warnings": seen["warnings"] + without_effect([case], {})}
    if measured is not None:
        table.attrs.update(explanations(case, measured, asked.experiment))
    elif experiment is not None:
        raise ConfigError("advise: experiment needs measured too")
    return table


def _helps(changed: Variant, start: Variant) -> bool:
    gain = 1 - changed.cost_s / start.cost_s
    saving = 1 - changed.evaluation.peak_memory_bytes / start.evaluation.peak_memory_bytes
    return changed.fits and bool(
        gain > _LEAST_GAIN or (gain > -_LEAST_GAIN and saving > _LEAST_SAVING)
    )


def _one_for_each_key(variants: list[Variant]) -> Iterator[Variant]:
    keys = [frozenset(variant.keys) for variant in variants]
    return (variant for at, variant in enumerate(variants) if keys.index(keys[at]) == at)


def _row(changed: Variant, start: Variant, flags: str) -> tuple[Any, ...]:
    before, after = (scalar(job.evaluation.peak_memory_bytes) for job in (start, changed))
    time = scalar(changed.columns["step_time_s"]), 1 - changed.cost_s / start.cost_s
    verdicts = changed.fits, result_of(changed.evaluation).verdict, not changed.exact
    return str(changed), *time, after, before - after, *verdicts, flags, dict(changed.keys)
