"""A replay under many settings of the constants at once, as a fit needs.

Playing each would take hours. So a replay is played at their centre, and again with longer steps,
which tells how each figure follows the steps' times. Each setting then prices only the mean steps.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from perfmodel.arrays import Num, total
from perfmodel.constants import Constants
from perfmodel.tasks.case import Case
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay.evaluation import ReplayedServing
from perfmodel.tasks.serving.steady_state import front_s

_STRETCH = 1.08
_TRUSTED = 0.05  # log of the steps' time: further from the centre, it is played again
_STEEPEST = 4.0  # near capacity a figure follows any power of the steps' time


@dataclass(eq=False)
class NearbyReplays:
    case: Case
    _anchor: "_Anchor | None" = None

    def columns(self, constants: Constants) -> dict[str, Num]:
        if self._anchor is not None:
            columns, moved = self._anchor.columns(constants)
            if abs(moved) < _TRUSTED:
                return columns
        centre = constants.updated(
            {name: float(np.median(x)) for name, x in constants.values.items()}
        )
        self._anchor = _Anchor(replace(self.case, constants=centre).evaluation)  # type: ignore[arg-type]
        return self._anchor.columns(constants)[0]


@dataclass(eq=False)
class _Anchor:
    replay: ReplayedServing

    @cached_property
    def _longer(self) -> dict[str, float]:
        return self.replay.measure(self.replay.play(_STRETCH))

    def _times_s(self, constants: Constants) -> tuple[Num, Num, Num]:
        """Of all steps, of those with prompts, and of a request in the server."""
        replay, every, prompts = self.replay, [], []
        for pool, tallies in zip(replay.pools, replay.played.tallies, strict=True):
            task = pool.deployment.task
            priced = Serving(pool.model, pool.system, task, pool.cost_model, constants)
            for name, (load, count) in replay.mean_loads(priced, tallies).items():
                every.append(priced.estimate(name, load).step_time_s * count)
                prompts += every[-1:] * (name != "decode")
        served = replay.given.mode in ("concurrency", "rate")
        waits_s = front_s(replay.deployment, constants, replay.deployment.task.input_len) * served
        return total(every), total(prompts or every), waits_s

    @cached_property
    def _own_s(self) -> tuple[Num, Num, Num]:
        return self._times_s(self.replay.constants)

    def columns(self, constants: Constants) -> tuple[dict[str, Num], float]:
        """With how far the settings' steps are from those that were played."""
        every_s, prompts_s, waits_s = self._times_s(constants)
        every, prompts = every_s / self._own_s[0], prompts_s / self._own_s[1]
        found: dict[str, Num] = {}
        for name, value in self.replay.measured.items():
            first = name.startswith("ttft")
            fixed = min(1e3 * float(self._own_s[2]), 0.9 * value) if first else 0.0
            if min(value, self._longer[name]) > fixed:
                power = math.log((self._longer[name] - fixed) / (value - fixed), _STRETCH)
                power = float(np.clip(power, 0.5 if first else -1.5, _STEEPEST))
                found[name] = (value - fixed) * (prompts if first else every) ** power
                found[name] += fixed * waits_s / self._own_s[2] if fixed else 0.0
        found["output_tokens_per_s"] = found["samples_per_s"] * self.replay.played.outputs.mean()
        return found, math.log(np.median(every))
