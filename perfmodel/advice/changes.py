"""Rank the changes that help a job most."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perfmodel.advice.causes import explanations
from perfmodel.arrays import scalar
from perfmodel.config import Config, Count, Positive, parse
from perfmodel.constants import Calibration
from perfmodel.errors import ConfigError
from perfmodel.files import Source
from perfmodel.launch import TARGETS
from perfmodel.models.structure import Model
from perfmodel.results.changes import Variant, as_given, neighbours, ways_to_fit
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import AnyTask, Costs, load_case

if TYPE_CHECKING:
    import pandas as pd

_LEAST_GAIN = 0.002  # of the time; less is noise
_LEAST_SAVING = 0.02  # of the memory, for a change that costs no time
_COLUMNS = (
    "change",
    "step_time_s",
    "time_gain",
    "peak_memory_bytes",
    "memory_gain_bytes",
    "fits",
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
    top: int = 10,
    cost_model: Costs = None,
    calibration: Calibration = None,
) -> "pd.DataFrame":
    """The single changes that gain most time and still fit. For a job that does not fit, the
    cheapest changes that make it.

    `measured` is its real step time, or a figure by name such as {"tpot_ms": 31}. The table's
    `attrs` then rank the `explanations` of the gap, and give the `experiment` that would tell them
    apart; pass what that measures as `experiment` to rank them again.
    """
    import pandas as pd

    asked = parse(_Asked, {"top": top, "experiment": experiment}, "advise")
    case = load_case(model, system, task, cost_model, calibration)
    start = as_given(case.checked())
    if start.fits:
        found = sorted((x for x in neighbours(start) if _helps(x, start)), key=lambda x: x.cost_s)
    else:
        found = ways_to_fit(start.evaluation)
    rows = [_row(each, start) for each in _one_for_each_key(found)][: asked.top]
    table = pd.DataFrame(rows, columns=_COLUMNS)
    figures = ("step_time_s", "peak_memory_bytes")
    table.attrs = {name: scalar(start.columns[name]) for name in figures} | {"fits": start.fits}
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
    keys = [frozenset(each.keys) for each in variants]
    return (each for at, each in enumerate(variants) if keys.index(keys[at]) == at)


def _row(changed: Variant, start: Variant) -> tuple[Any, ...]:
    before, after = (scalar(each.evaluation.peak_memory_bytes) for each in (start, changed))
    time = scalar(changed.columns["step_time_s"]), 1 - changed.cost_s / start.cost_s
    verdicts = changed.fits, not changed.exact
    return (
        str(changed),
        *time,
        after,
        before - after,
        *verdicts,
        _flag(changed, start),
        dict(changed.keys),
    )


def _flag(changed: Variant, start: Variant) -> str:
    """In the job's framework if it has flags for both, and else as perfmodel's own."""
    name = changed.evaluation.conventions.name
    if (name := {"hf": "deepspeed", "deepspeed": ""}.get(name, name)) in TARGETS:
        with suppress(ConfigError):
            old, new = (
                _spelled(TARGETS[name].write(x.evaluation.result()).args) for x in (start, changed)
            )
            added = [text for flag, text in new.items() if old.get(flag) != text]
            if words := [*added, *(f"without {flag}" for flag in old if flag not in new)]:
                return " ".join(words)
    return " ".join(f"--set task.{each}" for each in str(changed).split(", "))


def _spelled(args: list[str]) -> dict[str, str]:
    """Each flag, with the words that follow it."""
    starts = [at for at, word in enumerate(args) if word.startswith("--")]
    return {
        args[at]: " ".join(args[at:end])
        for at, end in zip(starts, [*starts[1:], None], strict=False)
    }
