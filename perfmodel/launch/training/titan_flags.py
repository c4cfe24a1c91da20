"""Overrides for `torchtitan.train`."""

from itertools import product

from perfmodel.frameworks.conventions import conventions
from perfmodel.launch.flags import LaunchFlags
from perfmodel.launch.table import flag_table
from perfmodel.launch.training.emitting import Settings, obey, ranks_as, start, task_settings
from perfmodel.launch.training.pending import titan_split
from perfmodel.parallel.ranks import DEFAULT_ORDER
from perfmodel.results.result import Result
from perfmodel.tasks.training.config import Task
from perfmodel.tasks.training.job import Job

RECOMPUTE = {
    "none": ("none", None),
    "full": ("full", None),
    "half": ("selective", "2"),
    "per_op": ("selective", "op"),
}


def torchtitan(result: Result) -> LaunchFlags:
    job, launch = start(result)
    if launch.refusals:
        return launch
    obey("torchtitan", job, launch)
    _refuse_what_has_no_flag(result, job.task, launch)
    task, layout = job.task, result.layout
    settings = task_settings(result, job) | _data_parallel(task, layout["dp"], launch)
    settings |= _numbers(job)
    settings["batch.per_replica"] = settings["own.micro_batch"] = layout["micro_batch"]
    if task.pp > 1:
        settings |= _pipeline(job, layout["vpp"], launch)
        settings["batch.per_replica"] *= layout["microbatches"]
    mode, option = RECOMPUTE.get(task.recompute, (None, None))
    settings |= {"own.checkpoints": mode, "own.selection": option}
    flag_table("torchtitan").write(settings, launch)
    return launch


def _refuse_what_has_no_flag(result: Result, task: Task, launch: LaunchFlags) -> None:
    etp, single = result.layout["etp"], task.precision in ("fp32", "tf32")
    launch.refuse(f"etp {etp} (use 1 or tp)", task.ep > 1 and etp not in (1, task.tp))
    launch.refuse(f"order {task.order}", not ranks_as(result, task, DEFAULT_ORDER))
    launch.refuse(
        f"recompute {task.recompute} (use per_op, half or full)", task.recompute not in RECOMPUTE
    )
    launch.refuse("recompute_layers", task.recompute_layers is not None)
    launch.refuse("offload_activations", task.offload_activations)
    launch.refuse("attention unfused (use flash2)", task.attention == "unfused" and not single)
    narrow = task.master_weights and task.grad_dtype != "fp32"
    launch.refuse(f"grad_dtype {task.grad_dtype} (it reduces in fp32)", narrow)
    launch.refuse(f"optimizer {task.optimizer}", task.optimizer != "adam")


def _data_parallel(task: Task, dp: int, launch: LaunchFlags) -> Settings:
    """Its shard degree leaves out the context-parallel ranks, which it always shards over."""
    shard = (task.shard_degree or dp * task.cp) if task.zero else task.cp
    launch.refuse("zero 1 (use 2 or 3)", task.zero == 1)
    mixed = task.cp > 1 or (dp > 1 and task.tp * task.pp * task.ep > 1)
    launch.refuse("zero 0 beside other parallelism (use 2 or 3)", task.zero == 0 and mixed)
    launch.refuse(f"shard_degree {shard} (use a multiple of cp)", shard % task.cp)
    return {
        "own.replicate": dp * task.cp // shard,
        "own.shard": shard // task.cp,
        "own.reshard": {2: "never", 3: "always"}.get(task.zero),
    }


def _pipeline(job: Job, vpp: int, launch: LaunchFlags) -> Settings:
    sizes, name = job.partition.chunk_layers, job.task.pp_schedule
    known = name in conventions("torchtitan", None, "framework").runs["pp_schedule"]
    launch.refuse(f"pp_schedule {name}", not known)
    settings: Settings = {
        "own.schedule": f"looped_{name}" if vpp > 1 else name,
        "own.overlaps_experts": job.task.ep_overlap,
    }
    if launch.refusals:
        return {}
    most, count = max(sizes), len(sizes)
    # The end stages count for as many layers as the fullest, or for one fewer.
    for top, fewer in product((most, most + 1), (0, 1)):
        first, last = top - sizes[0], top - fewer - sizes[-1]
        ends = {"first_less": first, "last_less": last, "chunk_layers": top}
        fills = -(-(sum(sizes) + first + last) // top) == count
        if last >= 0 and fills and titan_split(sum(sizes), count, first, last) == sizes:
            return settings | {f"own.{key}": value for key, value in ends.items()}
    launch.refuse("uneven middle stages (give pp_layers that differ only at the ends)", True)
    return settings


def _numbers(job: Job) -> Settings:
    task = job.task
    settings: Settings = {
        "task.precision": {"fp8": "bf16", "tf32": "fp32"}.get(task.precision, task.precision),
        "task.fp8_recipe": None,
        "own.dtype": None if task.master_weights else "bfloat16",
    }
    if task.precision != "fp8":
        return settings
    kind = "mx" if task.fp8_recipe == "mxfp8" else "float8"
    matmuls = ["linear", *["grouped_mm"] * bool(job.model.experts)]
    # Another framework's default is no wish of the user's.
    asked = kind == "float8" and "fp8_recipe" in job.given_keys
    return settings | {
        "own.converters": ",".join(f"quantize.{each}.{kind}" for each in matmuls),
        f"own.{kind}_experts": "experts" if job.model.experts else None,
        "task.fp8_recipe": task.fp8_recipe if asked else None,
    }
