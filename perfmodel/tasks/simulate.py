"""One prediction: a batch of one."""

from functools import partial

from perfmodel.constants import Calibration
from perfmodel.files import Source
from perfmodel.models.structure import Model
from perfmodel.results.result import Result
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import AnyTask, Costs, load_case
from perfmodel.tasks.effects import without_effect


def simulate(
    model: Source | Model,
    system: Source | System,
    task: Source | AnyTask,
    *,
    cost_model: Costs = None,
    calibration: Calibration = None,
) -> Result:
    """Predict one job. Each config may also be a preset name, a path or a dict."""
    case = load_case(model, system, task, cost_model, calibration)
    return case.checked().result(partial(without_effect, [case], {}))
