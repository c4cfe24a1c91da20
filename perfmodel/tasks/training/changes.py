"""The single changes that a user might make to a job."""

from collections.abc import Iterator
from typing import Any, get_args

from perfmodel.arrays import ceil, divisors, integer
from perfmodel.engine.pipeline_schedules import SCHEDULES
from perfmodel.tasks.training.config import RecomputePolicy
from perfmodel.tasks.training.job import Job

_SWITCHES = (
    *("sequence_parallel", "tp_overlap", "dp_overlap", "ep_overlap", "compiled", "fused_loss"),
    *("offload_optimizer", "offload_params", "offload_activations"),
)


def changes(job: Job) -> Iterator[tuple[str, Any]]:
    task, runs = job.task, job.conventions.runs
    degrees = {key: getattr(task, key) for key in ("tp", "pp", "cp", "ep")}
    degrees["micro_batch"] = integer(job.layout.main.micro_batch)
    values: dict[str, Any] = {key: [False, True] for key in _SWITCHES}
    values |= {key: [2 * size, max(size // 2, 1)] for key, size in degrees.items()}
    values |= {"recompute": get_args(RecomputePolicy), "zero": range(4), "attention": ["flash3"]}
    values |= {"precision": ["bf16", "fp8"], "grad_dtype": ["bf16"], "optimizer": ["adam8bit"]}
    if task.pp > 1:
        values["vpp"] = divisors(integer(ceil(job.partition.most_layers)))[:5]
        values["pp_schedule"] = list(SCHEDULES.entries)
    if job.model.experts:
        values |= {"dispatcher": ["deepep"], "etp": [1]}
    if job.model.has_tables:
        values |= {"sharding": ["auto"], "exchange_dtype": ["bf16", "fp8"]}
    if task.states_lengths:
        values |= {"balance_lengths": [True], "padding": ["none"]}
    for key, options in values.items():
        now = degrees.get(key, getattr(task, key))
        yield from ((key, x) for x in options if x != now and x in runs.get(key, [x]))
