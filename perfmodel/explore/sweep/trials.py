"""What a few points of a sweep tell of the whole: its columns, and the keys that have no effect."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import GOLDEN
from perfmodel.constants import Constants
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Rows
from perfmodel.explore.figures import case_columns, figures
from perfmodel.explore.search.ranking import Goal
from perfmodel.explore.search.run import best_case, best_row
from perfmodel.explore.sweep.factors import faults
from perfmodel.explore.sweep.space import Space, SweptKey
from perfmodel.explore.sweep.vectorize import grids
from perfmodel.results.result import Result
from perfmodel.systems.cluster import with_system_keys
from perfmodel.tasks.case import Case, Costs
from perfmodel.tasks.effects import without_effect

if TYPE_CHECKING:
    import pandas as pd

_SAMPLED = 30  # points among which some legal ones are looked for
_TRIED = 6  # of those, where each try is slow
_COMPARED = 256  # pairs of a table's rows, for each key
_ROUNDING = 1e-9
_PRICE = "price_per_gpu_hour"


@dataclass(frozen=True, eq=False)
class Trials:
    space: Space
    cost_model: Costs
    constants: Constants
    goal: Goal | None

    def loaded_cases(self) -> Iterator[Case]:
        """Yield the cases of the last point, the first and some between, if they load."""
        axes, draw = self.space.axes, np.random.default_rng(0)
        places = [np.ones(len(axes)), np.zeros(len(axes)), *draw.random((_SAMPLED, len(axes)))]
        sizes = np.array([len(axis) for axis in axes])
        for point in dict.fromkeys(tuple((x * (sizes - 1)).round().astype(int)) for x in places):
            yield from self._cases_at(point)

    def _cases_at(self, point: Iterable[int]) -> Iterator[Case]:
        one = self.space.part([slice(index, index + 1) for index in point])
        with suppress(ConfigError):
            for grid in grids(one, self.cost_model, self.constants, Rows(1), arrays=False):
                yield grid.spread()

    def result(self, row: int) -> Result | None:
        """Return one row's whole prediction, if its configs load."""
        point = np.unravel_index(row % len(self.space), [len(axis) for axis in self.space.axes])
        for case in self._cases_at(map(int, point)):
            return (best_case(case, self.goal) if self.goal else case).checked().result()
        return None

    def _legal_cases(self) -> Iterator[Case]:
        for case in self.loaded_cases():
            with suppress(ConfigError):
                case.checked()
                yield case

    def rows(self, breakdown: bool) -> Iterator[dict[str, Any]]:
        """Yield the columns of a few legal points."""
        if self.goal:
            free = replace(self.goal, limits=())
            rows = (best_row(case, free) for case in self.loaded_cases())
            yield from islice((row for row in rows if "valid" in row), _TRIED)
            return
        for case in self._legal_cases():
            with suppress(ConfigError):
                yield figures(case.evaluation, breakdown) | case_columns(case)

    def warnings(self, table: "pd.DataFrame | None") -> list[str]:
        """Name the keys without effect. One that moves the step in `table` needs no trial."""
        varied = [key for key in self.space.keys if key.path and len(key) > 1]
        acting = {_name(key) for key in varied if table is not None and self._moves(key, table)}
        if self.goal:  # a search may choose a layout on which these act, unlike the task as given
            prefixes = "system.host_", "calibration."
            acting |= {_name(key) for key in varied if _name(key).startswith(prefixes)}
        ends = {_name(key): _ends(key) for key in varied}
        ends = {name: values for name, values in ends.items() if values}
        return [*self._lapsed_price(), *without_effect(self._legal_cases(), ends, acting)]

    def _lapsed_price(self) -> list[str]:
        swept = {key.path: key for key in self.space.keys if key.kind == "system"}
        if _PRICE in swept or _PRICE not in (system := self.space.bases["system"]):
            return []
        gpus = ({x: gpu} for x in swept.keys() & {"gpu", "gpu.base"} for gpu in swept[x].values)
        if all(_PRICE in with_system_keys(system, gpu) for gpu in gpus):
            return []
        return [
            f"{_PRICE} is that of the system's own GPU, so the others have no dollars; sweep "
            f"system.gpu,system.{_PRICE} together"
        ]

    def _moves(self, key: SweptKey, table: "pd.DataFrame") -> bool:
        if len(self.space.axes[key.axis].keys) > 1:
            return False
        rows = (np.arange(_COMPARED) * GOLDEN % 1 * len(table)).astype(int)  # in step with no key
        stride, times_s = key.offsets[1], table["step_time_s"].to_numpy()
        place = rows // stride % len(key)
        others = rows + stride * ((place + 1) % len(key) - place)
        return bool((abs(times_s[rows] - times_s[others]) > _ROUNDING * times_s[rows]).any())


def _ends(key: SweptKey) -> list[Any]:
    """Return a key's first and last values; a constant's least and greatest legal ones."""
    if key.kind != "calibration":
        return [key.values.item(0), key.values.item(-1)]
    legal = np.delete(key.values, list(faults(key.kind, key.path, key.values)))
    return [float(legal.min()), float(legal.max())] if len(legal) > 1 else []


def _name(key: SweptKey) -> str:
    return f"{key.kind}.{key.path}"
