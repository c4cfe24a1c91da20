"""`perfmodel run`: one simulation."""

from perfmodel.cli import options
from perfmodel.cli.output import print_json, show
from perfmodel.tasks.simulate import simulate


def run(
    model: options.ModelOption = options.DEFAULT_MODEL,
    system: options.SystemOption = options.DEFAULT_SYSTEM,
    task: options.TaskOption = options.DEFAULT_TASK,
    settings: options.SetOption = None,
    cost_model: options.CostModelOption = None,
    calibration: options.CalibrationOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Predict one job: its time, memory and cost."""
    configs = options.load_configs(model, system, task, settings)
    result = simulate(*configs, cost_model=cost_model, calibration=calibration)
    if as_json:
        print_json(result.to_dict())
    else:
        show(f"{result.step_time_s * 1e3:.2f} ms")
