"""Measured RL steps: their phases, and their times under many settings of the constants.

RL's own constants act on the times of a step's cases and not inside them. So a fit replays each
rollout once, and again only where another constant that it reads has moved.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from perfmodel.arrays import Num, total
from perfmodel.config import parse
from perfmodel.constants import Constants
from perfmodel.errors import ConfigError, suggest
from perfmodel.tasks.case import Case
from perfmodel.tasks.rl.config import PHASES
from perfmodel.tasks.rl.metrics import Reinforcement
from perfmodel.validation.columns import PhaseTimes

PHASE = "phase_s."  # begins the column of a phase, or of several joined by +
_ADAPTERS = "serving.adapter_launch_s"


def measured_phases(measured: Mapping[str, Any], origin: str) -> dict[str, float]:
    """Return a run's phases by their columns."""
    given = {"phase_s": measured.get("phase_s") or {}}
    times_s = parse(PhaseTimes, given, origin).phase_s
    for name in (part for names in times_s for part in names.split("+")):
        if name not in PHASES:
            raise ConfigError(f"{origin}: phase_s: unknown phase '{name}'; {suggest(name, PHASES)}")
    return {PHASE + names: time_s for names, time_s in times_s.items()}


def with_phases(runs: Iterable[Mapping[str, float]]) -> tuple[str, ...]:
    """Return the measured columns of a table of RL runs: every phase, and the sums that it has."""
    sums = (name for run in runs for name in run)
    return tuple(dict.fromkeys(("step_time_s", *(PHASE + name for name in PHASES), *sums)))


@dataclass(eq=False)
class RLSteps:
    case: Case
    _priced: dict[tuple[Num, ...], Reinforcement] = field(default_factory=dict)

    def columns(self, constants: Constants, names: Sequence[str]) -> dict[str, Num]:
        """Return the columns in `names`, and the step's range. An absent phase is NaN."""
        has_adapters = "lora_rank" in cast(Any, self.case.task).train
        inner = [
            name
            for name in constants.values
            if not name.startswith(("rl.", "usual_low", "usual_high"))
            and (has_adapters or name != _ADAPTERS)
        ]
        plain = {name: constants.values[name] for name in inner}
        varied = {name: x.ravel() for name, x in plain.items() if isinstance(x, np.ndarray)}
        settings = list(zip(*np.broadcast_arrays(*varied.values()), strict=True)) or [()]
        found: dict[str, Num] = {}
        for setting in dict.fromkeys(settings):
            step = self._step(plain | dict(zip(varied, map(float, setting), strict=True))).under(
                constants
            )
            times = step.times()
            own = {name: _summed(name, times) for name in names} | step.ranged("rl", times)
            rows = np.array([[each == setting] for each in settings])
            found = {name: np.where(rows, x, found.get(name, x)) for name, x in own.items()}
        return found

    def _step(self, inner: Mapping[str, Num]) -> Reinforcement:
        if (key := tuple(inner.values())) not in self._priced:
            case = replace(self.case, constants=self.case.constants.updated(inner))
            self._priced[key] = cast(Reinforcement, case.evaluation)
        return self._priced[key]


def _summed(column: str, times: Mapping[str, Num]) -> Num:
    if not column.startswith(PHASE):
        return times[column]
    parts = [PHASE + name for name in column.removeprefix(PHASE).split("+")]
    present = [times[part] for part in parts if part in times]
    return total(present) if present else np.nan
