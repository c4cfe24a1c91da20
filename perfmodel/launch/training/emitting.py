"""What writing Megatron's flags and torchtitan's have in common."""

from typing import Any

from perfmodel.frameworks.conventions import conventions
from perfmodel.frameworks.refusals import refusals
from perfmodel.launch.flags import LaunchFlags
from perfmodel.parallel.ranks import AXES
from perfmodel.results.result import Result
from perfmodel.tasks.training.config import Task
from perfmodel.tasks.training.job import Job, make_job
from perfmodel.tasks.training.launch_settings import launch_settings

Settings = dict[str, Any]  # by the keys of a flag table

_GPUS_IN_A_HOST = 8  # at most


def start(result: Result) -> tuple[Job, LaunchFlags]:
    """The job, and what neither framework's flags can say."""
    details, launch = result.details, LaunchFlags()
    job = make_job(details.model, details.system, details.task)
    task = job.task
    is_described = job.model.is_llm and not job.model.capture
    launch.refuse(f"a model of type {job.model.type}", not is_described)
    launch.refuse("a layout in *_parallel lists (give tp, pp and zero)", task.has_strategies)
    tuned = [key for key in task.model_dump(exclude_defaults=True) if "freeze" in key]
    tuned += [key for key in ("min_frozen_layer", "lora_rank") if getattr(task, key) is not None]
    launch.refuse(f"{', '.join(tuned)} (it trains every weight)", tuned)
    launch.refuse(f"qos {task.qos}", task.qos)
    launch.refuse(f"objective {task.objective}", task.objective != "sft")
    launch.refuse("max_num_tokens (give micro_batch)", task.max_num_tokens)
    varies = task.states_lengths and not task.sample_packing and task.padding != "max_length"
    launch.refuse("sequences of unequal length (set sample_packing)", varies)
    return job, launch


def obey(framework: str, job: Job, launch: LaunchFlags) -> None:
    """Refuse what a search under this framework would not propose."""
    for what, found in refusals(conventions(framework, None, "framework"), launch_settings(job)):
        launch.refuse(what, found)


def spans_hosts_by_nvlink(job: Job) -> bool:
    """Say whether NVLink joins several hosts, as in an NVL72, where HybridEP replaces DeepEP."""
    return bool(job.system.gpu.scaleup_domain > _GPUS_IN_A_HOST)


def task_settings(result: Result, job: Job) -> Settings:
    keys = dict(job.task) | {key: result.layout[key] for key in ("vpp", "etp", "micro_batch")}
    keys |= {"seq_len": job.sample.seq_len, "global_batch": result.global_batch}
    return {f"task.{key}": value for key, value in keys.items()}


def ranks_as(result: Result, task: Task, order: str) -> bool:
    """Whether an order places ranks as the task's does. Axes of size 1 have no place."""
    ours, theirs = (
        [
            axis
            for axis in dict.fromkeys((*each.replace(" ", "").split("-"), *AXES))
            if result.layout[axis] > 1
        ]
        for each in (task.order, order)
    )
    return ours == theirs
