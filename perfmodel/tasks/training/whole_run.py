"""From one step to the whole run: its failures, days, dollars and energy."""

from collections.abc import Mapping

import numpy as np

from perfmodel.arrays import Num, maximum, minimum, total, where
from perfmodel.constants import Constants
from perfmodel.engine.workload import Workload
from perfmodel.lowering.block import BlockWork
from perfmodel.parallel.layout import degree
from perfmodel.tasks.training.job import Job

_HOPELESS = 50.0  # failures in one attempt: the run never ends, and more would overflow


def failures(job: Job, workload: Workload, constants: Constants, step_s: Num) -> dict[str, Num]:
    """Goodput and the checkpoints behind it, for failures that come at random, during saves and
    restarts too (Daly, 2006)."""
    task, system = job.task, job.system
    interval_s = task.checkpoint_interval_s
    if not task.trains or (system.mtbf_gpu_hours is None and interval_s is None):
        return {}
    rate = system.checkpoint_gbytes_per_s
    if rate is None:
        writers = system.num_devices * constants("checkpoint_gbytes_per_s_per_gpu")
        rate = minimum(writers, constants("storage_gbytes_per_s"))
    save_s = total(_checkpoint_bytes(job, work) for work in workload.blocks) / (rate * 1e9)
    between_s = (system.mtbf_gpu_hours if system.mtbf_gpu_hours is not None else np.inf) * 3600
    between_s = between_s / system.num_devices
    if interval_s is None:
        interval_s = _best_interval_s(save_s, between_s)
    interval_s = maximum(interval_s, step_s)  # state is whole only between steps
    taken_s = interval_s + save_s
    if system.mtbf_gpu_hours is not None:
        restart_s = constants("restart_s") if task.restart_s is None else task.restart_s
        lost_attempts = np.expm1(minimum(taken_s / between_s, _HOPELESS))
        taken_s = lost_attempts * between_s * np.exp(minimum(restart_s / between_s, _HOPELESS))
    goodput = minimum(interval_s / taken_s, 1.0)
    return {"goodput": goodput, "checkpoint_save_s": save_s, "checkpoint_every_s": interval_s}


def _best_interval_s(save_s: Num, between_s: Num) -> Num:
    """Daly's series, whose first term is Young's sqrt(2 x save x time between failures)."""
    root = (save_s / (2 * between_s)) ** 0.5
    return where(root < 1, 2 * between_s * root * (1 - root / 3) ** 2, between_s)


def _checkpoint_bytes(job: Job, work: BlockWork) -> Num:
    """One copy of a block's trained weights, as the optimizer holds them, and of their state."""
    task, layout = job.task, job.layout
    width = 4.0 if task.master_weights else 2.0
    each = width + job.optimizer.state_bytes(width, work.block.depth > 0)
    groups = (group for unit in work.held_units for group in unit.params)
    own = total(x.weights.trained / degree(x.levels, "ddp", "fsdp") for x in groups)
    size = own * (each * layout.world / layout.pp.size)
    if work.tables and work.gradients.weights:
        size = size + work.tables.stored_bytes * work.plan.mp.size
    return size * work.block.repeat


def whole_run(job: Job, step: Mapping[str, Num]) -> dict[str, Num]:
    """Return the run's columns, which follow from a step's. Idle GPUs count as any other."""
    if job.task.train_tokens is None:
        return {}
    length = job.row_tokens if job.model.is_language_model else 1
    steps = job.task.train_tokens / (job.global_batch * length)
    steps = steps / step.get("goodput", 1.0)  # lost time is paid for like any other
    hours = step["step_time_s"] * (steps / 3600)
    run = {"days": hours / 24, "gpu_hours": hours * job.given_gpus}
    if "dollars_per_step" in step:
        run["dollars"] = step["dollars_per_step"] * steps
    if "energy_per_step_j" in step:
        run["energy_kwh"] = step["energy_per_step_j"] * (steps / 3.6e6)
    if "carbon_per_step_g" in step:
        run["carbon_kg"] = step["carbon_per_step_g"] * (steps / 1e3)
    return run
