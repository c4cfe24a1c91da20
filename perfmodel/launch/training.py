"""Flags for Megatron-LM's `pretrain_gpt.py` and for `torchtitan.train`."""

from itertools import groupby

from perfmodel.launch.flags import LaunchFlags
from perfmodel.parallel.ranks import AXES, DEFAULT_ORDER
from perfmodel.results.result import Result
from perfmodel.tasks.training.config import Task
from perfmodel.tasks.training.job import Job, make_job

_PP_BEFORE_DP = "tp-cp-ep-pp-dp"
_MEGATRON_CP = {"ring": "p2p", "all_to_all": "a2a", "all_gather": "all_gather"}
_MEGATRON_FSDP = {2: "optim_grads", 3: "optim_grads_params"}
_TITAN_CP = {"ring": "alltoall", "all_gather": "allgather"}
_TITAN_RECOMPUTE = {
    "none": ("none", None),
    "full": ("full", None),
    "half": ("selective", 2),
    "per_op": ("selective", "op"),
}


def _start(result: Result) -> tuple[Job, LaunchFlags]:
    """The job, and what neither framework's flags can say."""
    details, launch = result.details, LaunchFlags()
    job = make_job(details.model, details.system, details.task)
    task = job.task
    launch.refuse(f"a model of type {job.model.type}", not job.model.is_llm)
    launch.refuse("a layout in *_parallel lists (give tp, pp and zero)", task.has_strategies)
    tuned = [key for key in task.model_dump(exclude_defaults=True) if "freeze" in key]
    tuned += [key for key in ("min_frozen_layer", "lora_rank") if getattr(task, key) is not None]
    launch.refuse(f"{', '.join(tuned)} (it trains every weight)", tuned)
    launch.refuse(f"qos {task.qos}", task.qos)
    launch.refuse(f"pp_schedule {task.pp_schedule}", task.pp > 1 and task.pp_schedule != "1f1b")
    return job, launch


def _ranks_as(result: Result, task: Task, order: str) -> bool:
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


def megatron(result: Result) -> LaunchFlags:
    job, launch = _start(result)
    if launch.refusals:
        return launch
    task, layout = job.task, result.layout
    launch.add("--tensor-model-parallel-size", task.tp)
    launch.add("--sequence-parallel", when=task.sequence_parallel and task.tp > 1)
    launch.add("--tp-comm-overlap", when=task.tp_overlap and task.tp > 1)
    alone = task.tp_overlap and task.tp > 1 and not task.sequence_parallel
    launch.refuse("tp_overlap without sequence_parallel", alone)
    launch.add("--context-parallel-size", task.cp, when=task.cp > 1)
    launch.add("--cp-comm-type", _MEGATRON_CP[task.cp_kind], when=task.cp > 1)
    _megatron_pipeline(launch, job, layout["vpp"])
    if job.model.experts:
        _megatron_experts(launch, task, layout["etp"], layout["vpp"])
    if not _ranks_as(result, task, DEFAULT_ORDER):
        launch.add("--use-tp-pp-dp-mapping")
        orders = f"order {task.order} (it has {DEFAULT_ORDER} and {_PP_BEFORE_DP})"
        launch.refuse(orders, not _ranks_as(result, task, _PP_BEFORE_DP))
    _megatron_data_parallel(launch, task, layout["dp"] * task.cp)
    launch.add("--seq-length", job.sample.seq_len)
    launch.add("--micro-batch-size", layout["micro_batch"])
    launch.add("--global-batch-size", result.global_batch)
    _megatron_recompute(launch, job)
    launch.add("--bf16", when=task.precision in ("bf16", "fp8"))
    launch.add("--fp16", when=task.precision == "fp16")
    launch.add("--fp8-format", "hybrid", when=task.precision == "fp8")
    launch.add("--grad-reduce-in-bf16", when=task.grad_dtype == "bf16")
    launch.add("--attention-backend", "unfused", when=task.attention == "unfused")
    launch.add("--cuda-graph-impl", "transformer_engine", when=task.compiled)
    launch.add("--optimizer", "sgd", when=task.optimizer == "sgd")
    launch.refuse(f"precision {task.precision}", task.precision in ("fp64", "int8", "fp4"))
    launch.refuse(f"optimizer {task.optimizer}", task.optimizer not in ("adam", "sgd"))
    launch.refuse("master_weights false", not task.master_weights)
    return launch


def _megatron_pipeline(launch: LaunchFlags, job: Job, vpp: int) -> None:
    launch.add("--pipeline-model-parallel-size", job.task.pp)
    sizes = job.partition.chunk_layers
    layers = "".join(("m" if x.training_only else "t") * x.repeat * x.depth for x in job.blocks)
    if job.task.pp == 1 or (len(set(sizes)) == 1 and "m" not in layers):
        launch.add("--num-virtual-stages-per-pipeline-rank", vpp, when=vpp > 1)
        return
    chunks = []
    for size in sizes:
        held, layers = layers[:size], layers[size:]
        chunks.append(",".join(f"{kind}*{len(list(run))}" for kind, run in groupby(held)))
    launch.add("--pipeline-model-parallel-layout", f"E{'|'.join(chunks)},L")


def _megatron_experts(launch: LaunchFlags, task: Task, etp: int, vpp: int) -> None:
    launch.add("--expert-model-parallel-size", task.ep)
    launch.add("--expert-tensor-parallel-size", etp)
    launch.add("--moe-grouped-gemm")
    deepep = task.dispatcher == "deepep" and task.ep > 1
    launch.add("--moe-token-dispatcher-type", "flex" if deepep else "alltoall")
    launch.add("--moe-flex-dispatcher-backend", "deepep", when=deepep)
    if task.ep_overlap and task.ep > 1:
        launch.add("--overlap-moe-expert-parallel-comm")
        launch.refuse("ep_overlap in a pipeline with vpp 1 (set vpp to 2)", task.pp > 1 == vpp)
    if task.routing == "balanced":
        launch.notes.append("the prediction takes routing as balanced; see task.routing")


def _megatron_data_parallel(launch: LaunchFlags, task: Task, replicas: int) -> None:
    launch.add("--use-distributed-optimizer", when=task.zero)
    if task.zero in _MEGATRON_FSDP:
        launch.add("--use-megatron-fsdp")
        launch.add("--data-parallel-sharding-strategy", _MEGATRON_FSDP[task.zero])
        launch.add("--ckpt-format", "fsdp_dtensor")
    copies = replicas // (task.shard_degree or replicas)
    launch.add("--num-distributed-optimizer-instances", copies, when=task.zero and copies > 1)
    launch.add("--overlap-grad-reduce", when=task.dp_overlap)
    launch.add("--overlap-param-gather", when=task.dp_overlap and task.zero)


def _megatron_recompute(launch: LaunchFlags, job: Job) -> None:
    policy = job.task.recompute
    latent = any(layer.scores and layer.scores.latent_dim for layer in job.model.layers)
    cheap = ["layernorm", *["moe_act"] * bool(job.model.experts), *["mla_up_proj"] * latent]
    if modules := {"attention": ["core_attn"], "moe": ["moe"], "modules": cheap}.get(policy):
        launch.add("--recompute-granularity", "selective")
        launch.add("--recompute-modules", *modules)
    elif policy in ("half", "full"):
        half = max(max(job.partition.chunk_layers) // 2, 1)
        launch.add("--recompute-granularity", "full")
        launch.add("--recompute-method", "uniform" if policy == "full" else "block")
        launch.add("--recompute-num-layers", 1 if policy == "full" else half)
    launch.refuse("recompute per_op (use modules or full)", policy == "per_op")


def torchtitan(result: Result) -> LaunchFlags:
    job, launch = _start(result)
    if launch.refusals:
        return launch
    task, layout = job.task, result.layout
    _titan_data_parallel(launch, task, layout["dp"])
    launch.add("--parallelism.tensor_parallel_degree", task.tp)
    launch.add("--parallelism.enable_async_tensor_parallel", when=task.tp_overlap and task.tp > 1)
    launch.refuse("tp without sequence_parallel", task.tp > 1 and not task.sequence_parallel)
    launch.refuse("tp_overlap without compiled", task.tp > 1 and task.tp_overlap > task.compiled)
    if task.cp > 1:
        launch.add("--parallelism.context_parallel_degree", task.cp)
        launch.add("--parallelism.context_parallel_rotate_method", _TITAN_CP.get(task.cp_kind))
        launch.refuse(f"cp_kind {task.cp_kind} (use ring)", task.cp_kind not in _TITAN_CP)
    if task.ep > 1:
        launch.add("--parallelism.expert_parallel_degree", task.ep)
        launch.add("--parallelism.expert_tensor_parallel_degree", layout["etp"])
        deepep = task.dispatcher == "deepep"
        launch.add("--parallelism.expert_parallel_comm_backend", "deepep", when=deepep)
        launch.refuse(f"etp {layout['etp']} (use 1 or tp)", layout["etp"] not in (1, task.tp))
        launch.refuse("ep_overlap under 1F1B", task.ep_overlap)
    if task.pp > 1:
        _titan_pipeline(launch, job, layout["vpp"], layout["micro_batch"])
    launch.refuse(f"order {task.order}", not _ranks_as(result, task, DEFAULT_ORDER))
    local = layout["micro_batch"] * (layout["microbatches"] if task.pp > 1 else 1)
    launch.add("--training.seq_len", job.sample.seq_len)
    launch.add("--training.local_batch_size", local)
    launch.add("--training.global_batch_size", result.global_batch)
    mode, option = _TITAN_RECOMPUTE.get(task.recompute, (None, None))
    launch.add("--activation_checkpoint.mode", mode)
    launch.add("--activation_checkpoint.selective_ac_option", option, when=option)
    launch.refuse(f"recompute {task.recompute} (use per_op, half or full)", mode is None)
    launch.add("--compile.enable", when=task.compiled)
    _titan_numbers(launch, task)
    return launch


def _titan_data_parallel(launch: LaunchFlags, task: Task, dp: int) -> None:
    """Its shard degree leaves out the context-parallel ranks, which it always shards over."""
    shard = (task.shard_degree or dp * task.cp) if task.zero else task.cp
    launch.add("--parallelism.data_parallel_replicate_degree", dp * task.cp // shard)
    launch.add("--parallelism.data_parallel_shard_degree", shard // task.cp)
    reshard = "always" if task.zero == 3 else "never"
    launch.add("--parallelism.fsdp_reshard_after_forward", reshard, when=task.zero >= 2)
    launch.refuse("zero 1 (use 2 or 3)", task.zero == 1)
    mixed = task.cp > 1 or (dp > 1 and task.tp * task.pp * task.ep > 1)
    launch.refuse("zero 0 beside other parallelism (use 2 or 3)", task.zero == 0 and mixed)
    launch.refuse(f"shard_degree {shard} (use a multiple of cp)", shard % task.cp)


def _titan_pipeline(launch: LaunchFlags, job: Job, vpp: int, micro_batch: int) -> None:
    sizes = job.partition.chunk_layers
    most = max(sizes)
    launch.add("--parallelism.pipeline_parallel_degree", job.task.pp)
    launch.add("--parallelism.pipeline_parallel_schedule", "Interleaved1F1B" if vpp > 1 else "1F1B")
    launch.add("--parallelism.pipeline_parallel_layers_per_stage", most)
    launch.add("--parallelism.pipeline_parallel_first_stage_less_layers", most - sizes[0])
    launch.add("--parallelism.pipeline_parallel_last_stage_less_layers", most - sizes[-1])
    launch.add("--parallelism.pipeline_parallel_microbatch_size", micro_batch)
    uneven = any(size != most for size in sizes[1:-1])
    launch.refuse("uneven middle stages (give pp_layers that differ only at the ends)", uneven)


def _titan_numbers(launch: LaunchFlags, task: Task) -> None:
    launch.add("--model.converters", "quantize.linear.float8", when=task.precision == "fp8")
    single = task.precision in ("fp32", "tf32")
    launch.add("--training.mixed_precision_param", "float32", when=single)
    launch.add("--training.dtype", "bfloat16", when=not task.master_weights)
    launch.refuse(f"precision {task.precision}", task.precision in ("fp64", "fp16", "int8", "fp4"))
    narrow = task.master_weights and task.grad_dtype != "fp32"
    launch.refuse(f"grad_dtype {task.grad_dtype} (it reduces in fp32)", narrow)
    launch.refuse(f"optimizer {task.optimizer}", task.optimizer != "adam")
