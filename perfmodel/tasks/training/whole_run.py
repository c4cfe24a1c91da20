"""From one step to the whole run: its days, dollars and energy."""

from collections.abc import Mapping

from perfmodel.arrays import Num
from perfmodel.tasks.training.job import Job


def whole_run(job: Job, step: Mapping[str, Num]) -> dict[str, Num]:
    """The columns that follow from a step's."""
    if job.task.train_tokens is None:
        return {}
    length = job.sample.seq_len if job.model.is_language_model else 1
    steps = job.task.train_tokens / (job.global_batch * length)
    hours = step["step_time_s"] * (steps / 3600)
    run = {"days": hours / 24, "gpu_hours": hours * job.system.num_devices}
    if "dollars_per_step" in step:
        run["dollars"] = step["dollars_per_step"] * steps
    if "energy_per_step_j" in step:
        run["energy_kwh"] = step["energy_per_step_j"] * (steps / 3.6e6)
    return run
