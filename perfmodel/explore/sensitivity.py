"""Sensitivity: how much a job's time moves with each of the hardware's rates."""

import math
from typing import TYPE_CHECKING

from perfmodel.config import with_arrays
from perfmodel.constants import Calibration, load_calibration
from perfmodel.errors import ConfigError
from perfmodel.files import Source
from perfmodel.models.registry import load_model
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.config import Task
from perfmodel.tasks.simulate import AnyTask, load_task, simulate

if TYPE_CHECKING:
    import pandas as pd

_MOST_FACTOR = 1000


def sensitivity(
    model: Source | Model,
    system: Source | System,
    task: Source | AnyTask,
    *,
    factor: float = 1.1,
    cost_model: str | None = None,
    calibration: Calibration = None,
) -> "pd.DataFrame":
    """The step's time with each rate divided and multiplied by `factor`; in serving, a request's.

    `elasticity` is the percent of time saved by one percent more of the rate: 1 for a job that it
    alone limits, and 0 for a job that never waits for it.
    """
    import pandas as pd

    if not (isinstance(factor, int | float) and 1 < factor <= _MOST_FACTOR):
        raise ConfigError(f"factor = {factor!r}: must be above 1 and at most {_MOST_FACTOR}")
    model, system, task = load_model(model), load_system(system), load_task(task)
    constants = load_calibration(calibration)
    figure = "step_time_s" if isinstance(task, Task) else "e2e_s"

    def time_s(rates: dict[str, float], scale: float) -> float:
        changed = with_arrays(system, {key: rate * scale for key, rate in rates.items()})
        result = simulate(model, changed, task, cost_model=cost_model, calibration=constants)
        return float(getattr(result, figure))

    base_s, rows = time_s({}, 1), []
    for resource, rates in _rates(system).items():
        slower_s, faster_s = time_s(rates, 1 / factor), time_s(rates, factor)
        elasticity = math.log(slower_s / faster_s) / (2 * math.log(factor))
        rows.append((resource, elasticity, slower_s, base_s, faster_s))
    return pd.DataFrame(rows, columns=["resource", "elasticity", "slower_s", figure, "faster_s"])


def _rates(system: System) -> dict[str, dict[str, float]]:
    """The keys behind each resource, with their values."""
    sheet = {f"gpu.{key}": value for key, value in system.gpu if value is not None}

    def ending(*ends: str) -> dict[str, float]:
        return {key: value for key, value in sheet.items() if key.endswith(ends)}

    return {
        "flop_rate": ending("_tflops", "_tops"),
        "memory_bandwidth": ending("hbm_gbytes_per_s"),
        "scale_up": ending("scaleup_gbytes_per_s"),
        "scale_out": {"nic_gbps_per_gpu": float(system.nic_bytes_per_s) * 8 / 1e9},
    }
