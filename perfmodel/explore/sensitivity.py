"""Sensitivity: how much a job's time moves with each of the hardware's rates."""

import math
from typing import TYPE_CHECKING

from perfmodel.arrays import scalar
from perfmodel.constants import Calibration
from perfmodel.errors import ConfigError
from perfmodel.files import Source
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import AnyTask, Case, Costs, load_case

if TYPE_CHECKING:
    import pandas as pd

_MOST_FACTOR = 1000


def sensitivity(
    model: Source | Model,
    system: Source | System,
    task: Source | AnyTask,
    *,
    factor: float = 1.1,
    cost_model: Costs = None,
    calibration: Calibration = None,
) -> "pd.DataFrame":
    """Return the time of a step, or a request, with each rate divided and multiplied by `factor`.

    `elasticity` is the percent of time saved by one percent more of the rate: 1 for a job that it
    alone limits, and 0 for a job that never waits for it.
    """
    import pandas as pd

    if not (isinstance(factor, int | float) and 1 < factor <= _MOST_FACTOR):
        raise ConfigError(f"factor = {factor!r}: must be above 1 and at most {_MOST_FACTOR}")
    case = load_case(model, system, task, cost_model, calibration)
    figure = case.evaluation.time_figure

    def time_s(rates: dict[str, float], scale: float) -> float:
        changed = case.having({}, {key: rate * scale for key, rate in rates.items()})
        return scalar(changed.checked().columns()[figure])

    base_s, rows = time_s({}, 1), []
    for resource, rates in _rates(case).items():
        slower_s, faster_s = time_s(rates, 1 / factor), time_s(rates, factor)
        elasticity = math.log(slower_s / faster_s) / (2 * math.log(factor))
        rows.append((resource, elasticity, slower_s, base_s, faster_s))
    return pd.DataFrame(rows, columns=["resource", "elasticity", "slower_s", figure, "faster_s"])


def _rates(case: Case) -> dict[str, dict[str, float]]:
    """Return the keys behind each resource, with their values."""
    system = case.system
    sheet = {f"gpu.{key}": value for key, value in system.gpu if value is not None}

    def ending(*ends: str) -> dict[str, float]:
        return {key: value for key, value in sheet.items() if key.endswith(ends)}

    return {
        "flop_rate": ending("peak_scale"),
        "memory_bandwidth": ending("hbm_gbytes_per_s"),
        "scale_up": ending("scaleup_gbytes_per_s"),
        "scale_out": {"nic_gbps_per_gpu": float(system.nic_bytes_per_s) * 8 / 1e9},
    }
