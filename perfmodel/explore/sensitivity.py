"""Sensitivity: how much a job's time moves with each of the hardware's resources."""

import math
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING

from perfmodel.arrays import scalar
from perfmodel.config import with_arrays
from perfmodel.constants import Calibration
from perfmodel.errors import ConfigError
from perfmodel.files import Source
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import AnyTask, Costs, load_case
from perfmodel.tasks.provenance import of_case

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
    """Return a step's time, or a request's, with each resource divided and multiplied by `factor`.

    `elasticity` is the percent of time saved by one percent more of it: 1 for a job that it alone
    limits, and 0 for a job that never waits for it. The layout stays as it is, so a job that less
    memory no longer holds, or less power no longer runs, has an infinite `slower_s`.
    """
    import pandas as pd

    if not (isinstance(factor, int | float) and 1 < factor <= _MOST_FACTOR):
        raise ConfigError(f"factor = {factor!r}: must be above 1 and at most {_MOST_FACTOR}")
    case = load_case(model, system, task, cost_model, calibration)
    figure, base = case.evaluation.time_figure, case.checked().columns()

    def time_s(key: str, scale: float) -> float:
        changed = replace(case, system=_scaled(case.system, key, scale)).evaluation
        if not all(rule.holds for rule in changed.rules()):
            return math.inf
        columns = changed.columns()
        return math.inf if base["fits"] and not columns["fits"] else scalar(columns[figure])

    rows = []
    for resource, key in _resources(case.system).items():
        slower_s, faster_s = time_s(key, 1 / factor), time_s(key, factor)
        elasticity = math.log(slower_s / faster_s) / (2 * math.log(factor))
        rows.append((resource, elasticity, slower_s, scalar(base[figure]), faster_s))
    table = pd.DataFrame(rows, columns=["resource", "elasticity", "slower_s", figure, "faster_s"])
    table.attrs["provenance"] = of_case(case, factor=factor)
    return table


def _resources(system: System) -> dict[str, str]:
    """Return the key behind each resource that a system has."""
    keys = {
        "flop_rate": "gpu.peak_scale",
        "memory_bandwidth": "gpu.hbm_gbytes_per_s",
        "scale_up": "gpu.scaleup_gbytes_per_s",
        "scale_out": "nic_gbps_per_gpu",
        "memory_capacity": "gpu.hbm_gib",
    }
    if system.power_limit_w is not None or system.gpu.stated_tdp_w is not None:
        keys["power"] = "gpu.tdp_w" if system.power_limit_w is None else "power_limit_w"
    return keys | ({"wan": "network.wan_gbps"} if system.network.sites > 1 else {})


def _scaled(system: System, key: str, scale: float) -> System:
    if key == "nic_gbps_per_gpu" and system.nic_gbps_per_gpu is None:
        key = "gpu.default_nic_gbps"
    if system.stage_gpus and key.startswith("gpu."):
        gpus = tuple(_scaled(each, key, scale).gpu for each in system.stage_systems)
        return system.model_copy(update={"stage_gpus": gpus, "gpu": gpus[0]})
    value = attrgetter(key)(system)
    return system if value is None else with_arrays(system, {key: value * scale})
