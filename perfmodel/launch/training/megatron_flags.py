"""Flags for Megatron-LM's `pretrain_gpt.py`."""

from itertools import groupby

from perfmodel.launch.flags import LaunchFlags
from perfmodel.launch.table import flag_table
from perfmodel.launch.training.emitting import Settings, obey, ranks_as, start, task_settings
from perfmodel.parallel.ranks import DEFAULT_ORDER
from perfmodel.results.result import Result
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.launch_settings import launch_settings

SHARDING = ("no_shard", "optim", "optim_grads", "optim_grads_params")  # by ZeRO's stage
BACKENDS = {"unfused": "unfused", "flash1": "flash", "flash2": "flash", "flash3": "auto"}
_PP_BEFORE_DP = "tp-cp-ep-pp-dp"


def megatron(result: Result) -> LaunchFlags:
    job, launch = start(result)
    if launch.refusals:
        return launch
    obey("megatron", job, launch)
    _refuse_what_has_no_flag(result, job, launch)
    task = job.task
    settings = task_settings(result, job) | _pipeline(job) | _kernels(job) | _numbers(job)
    settings |= _data_parallel(job, result.layout["dp"] * task.cp) | _recompute(job)
    settings["task.order"] = None if ranks_as(result, task, DEFAULT_ORDER) else _PP_BEFORE_DP
    flag_table("megatron").write(settings, launch)
    modules = _recomputed_modules(job)
    launch.add("--recompute-modules", *modules, when=modules)
    if task.zero >= 2:  # its FSDP needs several queues, and asserts against one
        launch.env["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"
    elif task.tp * task.cp > 1 and job.system.gpu.architecture != "blackwell":
        launch.env["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if job.model.experts and task.routing == "balanced":
        launch.notes.append("the prediction takes routing as balanced; see task.routing")
    return launch


def _refuse_what_has_no_flag(result: Result, job: Job, launch: LaunchFlags) -> None:
    task = job.task
    launch.refuse(f"pp_schedule {task.pp_schedule}", task.pp > 1 and task.pp_schedule != "1f1b")
    known = any(ranks_as(result, task, order) for order in (DEFAULT_ORDER, _PP_BEFORE_DP))
    launch.refuse(f"order {task.order} (it has {DEFAULT_ORDER} and {_PP_BEFORE_DP})", not known)
    launch.refuse(f"precision {task.precision}", task.precision in ("fp64", "int8", "fp4"))
    launch.refuse(f"optimizer {task.optimizer}", "adagrad" in task.optimizer)
    launch.refuse("master_weights false", not task.master_weights)
    launch.refuse("offload_params", task.offload_params)
    launch.refuse("recompute per_op (use modules or full)", task.recompute == "per_op")
    some = task.recompute_layers is not None and task.recompute not in ("none", "full")
    launch.refuse(f"recompute_layers with recompute {task.recompute} (use full)", some)


def _pipeline(job: Job) -> Settings:
    sizes = job.partition.chunk_layers
    layers = "".join(("m" if x.training_only else "t") * x.repeat * x.depth for x in job.blocks)
    if job.task.pp == 1 or (len(set(sizes)) == 1 and "m" not in layers):
        return {}
    chunks = []
    for size in sizes:
        held, layers = layers[:size], layers[size:]
        chunks.append(",".join(f"{kind}*{len(list(run))}" for kind, run in groupby(held)))
    return {"task.vpp": None, "own.layout": f"E{'|'.join(chunks)},L"}


def _kernels(job: Job) -> Settings:
    task, rules = job.task, job.conventions
    spread = task.ep * job.degrees.etp > 1
    fusions = ("fused_permute", "loss", "fused_accumulation", "overlaps_gather")
    dropouts = () if rules.kernels.dropout else ("model.attention_dropout", "model.hidden_dropout")
    return {
        **{f"conventions.{key}": rules.flat()[key] for key in fusions},
        **dict.fromkeys(dropouts, 0.0),
        "own.experts": bool(job.model.experts),
        "own.dispatcher": "flex" if task.dispatcher == "deepep" and spread else "alltoall",
        "own.flex_backend": "deepep",
        "own.attention": BACKENDS[task.attention],
        "own.graphs": "transformer_engine" if task.compiled else None,
    }


def _numbers(job: Job) -> Settings:
    task, narrow = job.task, job.task.optimizer == "adam8bit"
    return {
        "own.bf16": task.precision in ("bf16", "fp8"),
        "own.fp16": task.precision == "fp16",
        "own.fp8": "hybrid" if task.precision == "fp8" else None,
        "own.optimizer": "adam" if narrow else task.optimizer,
        "own.precision_aware": narrow or task.offload_optimizer,
        **dict.fromkeys(("own.moments", "own.second_moments"), "fp8" if narrow else None),
        "own.offloaded_share": 1.0,
        # It keeps the last layer's, which backward needs at once.
        "own.offloaded_layers": (job.partition.layers - 1) * task.offload_activations,
    }


def _data_parallel(job: Job, replicas: int) -> Settings:
    task = job.task
    return {
        "own.distributed_optimizer": task.zero > 0,
        "own.fsdp": task.zero >= 2,
        "own.sharding": SHARDING[task.zero],
        "own.checkpoint_format": "fsdp_dtensor",
        "own.copies": replicas // (task.shard_degree or replicas) if task.zero else 1,
    }


def _recompute(job: Job) -> Settings:
    policy, longest = job.task.recompute, max(job.partition.chunk_layers)
    if policy not in ("half", "full"):
        return {"own.granularity": "selective" if _recomputed_modules(job) else None}
    count = max(longest // 2, 1) if policy == "half" else job.task.recompute_layers
    if count == 0:
        return {}
    return {
        "own.granularity": "full",
        "own.method": "uniform" if count is None else "block",
        "own.recomputed_layers": min(count or 1, longest),
    }


def _recomputed_modules(job: Job) -> list[str]:
    latent = launch_settings(job)["latent_attention"]
    cheap = ["layernorm", *["moe_act"] * bool(job.model.experts), *["mla_up_proj"] * latent]
    modules = {"attention": ["core_attn"], "moe": ["moe"], "modules": cheap}
    return modules.get(job.task.recompute, [])
