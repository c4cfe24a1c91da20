"""Flags for Megatron-LM's `pretrain_gpt.py`."""

from collections.abc import Iterator
from itertools import groupby

from perfmodel.launch.flags import LaunchFlags
from perfmodel.launch.table import flag_table
from perfmodel.launch.training.emitting import (
    Settings,
    obey,
    ranks_as,
    spans_hosts_by_nvlink,
    start,
    task_settings,
)
from perfmodel.parallel.ranks import DEFAULT_ORDER
from perfmodel.parallel.stages import total_layers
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
    graphed = _graphed_modules(job)
    launch.add("--cuda-graph-modules", *graphed, when=graphed)
    if queues := _hardware_queues(job):
        launch.env["CUDA_DEVICE_MAX_CONNECTIONS"] = str(queues)
    launch.notes += _notes(job)
    return launch


def _hardware_queues(job: Job) -> int | None:
    """Return how many queues a GPU must have; tp and cp overlap by sharing one with compute."""
    task = job.task
    if task.ep_overlap and task.ep > 1:
        return 32
    if task.zero >= 2:  # its FSDP asserts against one
        return 8
    return 1 if task.tp * task.cp > 1 and not launch_settings(job)["gpu_has_free_queues"] else None


def _notes(job: Job) -> Iterator[str]:
    if job.model.experts and job.task.routing == "balanced":
        yield "routing balanced forces a random choice of experts: it is for benchmarks alone"
    if _is_before_ampere(job) and job.task.precision == "bf16":
        yield f"{job.system.gpu.name} has no bf16, so the flags ask for fp16"
    if _is_before_ampere(job) and job.model.experts:
        yield f"{job.system.gpu.name} has no grouped GEMM, so the experts run slower than predicted"


def _is_before_ampere(job: Job) -> bool:
    return bool(launch_settings(job)["gpu_lacks_bf16"])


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
    derived, is_old = launch_settings(job), _is_before_ampere(job)
    # Its dropouts are 0.1 unless they are turned off.
    unused = [key for key in ("attention_dropout", "hidden_dropout") if not derived[key]]
    return {
        **{f"conventions.{key}": rules.flat()[key] for key in fusions},
        **{f"model.{key}": 0.0 for key in unused},
        "own.experts": bool(job.model.experts),
        "own.grouped_gemm": not is_old,
        "own.dispatcher": "flex" if task.dispatcher == "deepep" and spread else "alltoall",
        "own.flex_backend": "hybridep" if spans_hosts_by_nvlink(job) else "deepep",
        "own.attention": "auto"
        if is_old and "flash" in task.attention
        else BACKENDS[task.attention],
        "own.graphs": "transformer_engine" if task.compiled else None,
    }


def _numbers(job: Job) -> Settings:
    task, is_8bit = job.task, job.task.optimizer == "adam8bit"
    moments = "fp8" if is_8bit else None if task.optimizer_dtype == "fp32" else task.optimizer_dtype
    is_fp16 = task.precision == "fp16" or (task.precision == "bf16" and _is_before_ampere(job))
    narrow_gradients = "fp16" if is_fp16 else "bf16"  # it reduces them in the weights' type
    decoder_layers = total_layers(job.model.deployed)
    is_single = task.precision in ("fp32", "tf32")
    return {
        "own.bf16": not (is_fp16 or is_single),
        "own.fp16": is_fp16,
        "task.grad_dtype": "fp32" if is_single or task.grad_dtype == "fp32" else narrow_gradients,
        "own.fp8": "hybrid" if task.precision == "fp8" else None,
        "own.optimizer": "adam" if is_8bit else task.optimizer,
        "own.precision_aware": bool(moments) or task.offload_optimizer,
        **dict.fromkeys(("own.moments", "own.second_moments"), moments),
        "own.offloaded_share": 1.0,
        # It keeps the last layer's, which backward needs at once.
        "own.offloaded_layers": decoder_layers - 1 if task.offload_activations else 0,
    }


def _data_parallel(job: Job, replicas: int) -> Settings:
    task = job.task
    return {
        "own.distributed_optimizer": task.zero > 0,
        "own.fsdp": task.zero >= 2,
        "own.sharding": SHARDING[task.zero],
        "own.fsdp_gradients": "fp32" if task.grad_dtype == "fp32" else None,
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
    has = {"layernorm": True, "moe_act": job.model.has_experts, "mla_up_proj": latent}
    cheap = [name for name, is_present in has.items() if is_present]
    modules = {"attention": ["core_attn"], "moe": ["moe"], "modules": cheap}
    return modules.get(job.task.recompute, [])


def _graphed_modules(job: Job) -> list[str]:
    """Return none for whole layers. Experts get a varying number of tokens, so they stay out."""
    if not (job.task.compiled and job.model.experts):
        return []
    return ["attn"] if job.task.recompute == "moe" else ["attn", "moe_router", "moe_preprocess"]
