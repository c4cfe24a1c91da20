"""What a few points of a sweep tell of the whole: its columns, and the keys that have no effect."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.constants import Constants
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Rows
from perfmodel.explore.figures import case_columns, figures
from perfmodel.explore.search.ranking import Goal
from perfmodel.explore.search.run import best_row
from perfmodel.explore.sweep.factors import FACTORS, constant_acts, faults
from perfmodel.explore.sweep.space import Space, SweptKey
from perfmodel.explore.sweep.vectorize import grids
from perfmodel.results.diagnosis import no_effect
from perfmodel.tasks.case import Case, Costs
from perfmodel.tasks.effects import without_effect

if TYPE_CHECKING:
    import pandas as pd

_SAMPLED = 30  # points among which some legal ones are looked for
_TRIED = 6  # of those, where each try is slow
_COMPARED = 256  # pairs of a table's rows, for each key
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Trials:
    space: Space
    cost_model: Costs
    constants: Constants
    goal: Goal | None

    def loaded_cases(self) -> Iterator[Case]:
        """Those that load of its last and first points, and of some between."""
        axes, draw = self.space.axes, np.random.default_rng(0)
        places = [np.ones(len(axes)), np.zeros(len(axes)), *draw.random((_SAMPLED, len(axes)))]
        sizes = np.array([len(axis) for axis in axes])
        for point in dict.fromkeys(tuple((x * (sizes - 1)).round().astype(int)) for x in places):
            one = self.space.part([slice(index, index + 1) for index in point])
            with suppress(ConfigError):
                for grid in grids(one, self.cost_model, self.constants, Rows(1), arrays=False):
                    yield grid.spread()

    def _legal_cases(self) -> Iterator[Case]:
        for case in self.loaded_cases():
            with suppress(ConfigError):
                case.checked()
                yield case

    def rows(self, breakdown: bool) -> Iterator[dict[str, Any]]:
        """The columns of a few legal points."""
        if self.goal:
            free = replace(self.goal, limits=())
            rows = (best_row(case, free) for case in self.loaded_cases())
            yield from islice((row for row in rows if "valid" in row), _TRIED)
            return
        for case in self._legal_cases():
            with suppress(ConfigError):
                yield figures(case.evaluation, breakdown) | case_columns(case)

    def warnings(self, table: "pd.DataFrame | None") -> list[str]:
        """A key that moves the step in the finished `table` needs no trial."""
        varied = [key for key in self.space.keys if key.path and len(key) > 1]
        acting = {_name(key) for key in varied if table is not None and self._moves(key, table)}
        if self.goal:  # a search may offload, where the task as given does not
            acting |= {_name(key) for key in varied if _name(key).startswith("system.host_")}
        keys = [key for key in varied if _name(key) not in acting]
        ends = {
            _name(x): [x.values.item(0), x.values.item(-1)] for x in keys if x.kind not in FACTORS
        }
        idle = [no_effect(x.key) for x in keys if x.kind == "calibration" and self._is_idle(x)]
        return idle + without_effect(self._legal_cases(), ends, acting)

    def _moves(self, key: SweptKey, table: "pd.DataFrame") -> bool:
        if len(self.space.axes[key.axis].keys) > 1:
            return False
        rows = np.random.default_rng(0).integers(len(table), size=_COMPARED)
        stride, times_s = key.offsets[1], table["step_time_s"].to_numpy()
        place = rows // stride % len(key)
        others = rows + stride * ((place + 1) % len(key) - place)
        return bool((abs(times_s[rows] - times_s[others]) > _ROUNDING * times_s[rows]).any())

    def _is_idle(self, constant: SweptKey) -> bool:
        """A search may choose a layout on which it acts, so only a plain sweep can tell."""
        refused = faults(constant.kind, constant.path, constant.values)
        values = np.delete(constant.values, list(refused))
        cases = [] if self.goal or len(values) < 2 else list(islice(self._legal_cases(), _TRIED))
        ends = [float(end(values)) for end in (np.min, np.max) if cases]
        return bool(cases) and not any(constant_acts(x, constant.path, ends) for x in cases)


def _name(key: SweptKey) -> str:
    return f"{key.kind}.{key.path}"
