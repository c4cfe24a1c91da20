"""The least energy of a step, as a search scores it: in seconds at the chips' full power."""

import numpy as np

from perfmodel.arrays import Array, Num, maximum, minimum
from perfmodel.explore.search.points import Points
from perfmodel.tasks.training.metrics import Training


def least_energy_s(points: Points, step_s: Num, busy_s: Num, used: Num) -> Array:
    """Return it for a step and kernels that take at least so long, on a `used` share of the GPUs.
    The times have a row for each point. The work is the model's useful FLOPs, and no bytes."""
    job = points.case.evaluation
    assert isinstance(job, Training)
    if job.system.stage_gpus:  # its chips differ
        return np.asarray(0 * step_s)
    chip, (_, chips_w, others_w, _) = job.chip, job.bill
    work_j: Num = 0.0
    if job.given.global_batch is not None:
        each_j = job.joules_per_flop(job.task.precision) / job.system.num_devices
        work_j = job.sample_flops * job.given.global_batch * each_j
    figures = chip.idle_w, chip.awake_w, chip.waiting_w, chip.full_w, work_j, others_w, chips_w
    idle_w, awake_w, waiting_w, full_w, work_j, others_w, chips_w = (
        points.by_point(each, 1) for each in figures if each is not None
    )
    busy_j = minimum((idle_w + awake_w) * busy_s + work_j / used, full_w * busy_s)
    gpu_j = used * (busy_j + waiting_w * (step_s - busy_s)) + (1 - used) * idle_w * step_s
    return np.asarray(
        gpu_j / maximum(full_w, 1e-30) + step_s * others_w / np.where(chips_w > 0, chips_w, 1.0)
    )
