"""A recipe for `torchtitan.train`, which takes its settings as a Python function."""

import shlex
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from perfmodel.frameworks.conventions import conventions
from perfmodel.launch.flags import LaunchFlags
from perfmodel.launch.table import flag_table
from perfmodel.launch.training.emitting import obey, ranks_as, spans_hosts_by_nvlink, start
from perfmodel.launch.training.titan_catalog import flavor_of
from perfmodel.launch.training.titan_source import Call, Name, recipe_source
from perfmodel.parallel.ranks import DEFAULT_ORDER
from perfmodel.results.result import Result
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.launch_settings import launch_settings

_MODULE, _FUNCTION = "perfmodel_recipe", "train"
_REMAT = "torchtitan.distributed.activation_remat"
_TRANSFORM = "torchtitan.config.transform"
_COMMON = "torchtitan.models.common"
_DATA = "torchtitan.components.data"
_POLICIES = {
    "none": None,
    "modules": Call(f"{_REMAT}.ActivationRematConfig", save_regions=["*"]),
    "full": Call(f"{_REMAT}.FullActivationRematConfig"),
}
_FP8_MATRICES = ["attention", "shared_experts", "feed_forward.w"]  # not routers, nor the head
_TOKENS_PER_DOCUMENT = 512  # torchtitan's estimate for C4, which sizes its CUDA graphs
_LEAST_DOCUMENTS = 16


@dataclass
class RecipeFlags(LaunchFlags):
    """As text, the flags are followed by shell code that writes the recipe and adds no word."""

    def __str__(self) -> str:
        return f"{shlex.join(self.args)} $(cat > {_MODULE}.py <<'RECIPE'\n{self.document}RECIPE\n)"


def torchtitan(result: Result) -> LaunchFlags:
    job, launch = start(result)
    if not launch.refusals:
        obey("torchtitan", job, launch)
        _refuse_what_has_no_setting(result, job, launch)
    if launch.refusals:
        return launch
    steps: list[tuple[str, Any]] = [
        ("parallelism", _parallelism(result, job)),
        ("model", _model(job, launch)),
    ]
    if transforms := _transforms(result, job):
        steps.append(
            ("model", Call(f"{_TRANSFORM}.transform_model_config_", Name("model"), transforms))
        )
    if not job.task.compiled:
        steps.append(("model.local_compile_regions", []))
    source = recipe_source(_FUNCTION, steps, _trainer(result, job))
    notes = [*launch.notes, f"set hf_assets_path and the dataset in {_MODULE}.py to yours"]
    return RecipeFlags(["--module", _MODULE, "--config", _FUNCTION], notes, document=source)


def _refuse_what_has_no_setting(result: Result, job: Job, launch: LaunchFlags) -> None:
    task, etp, shard = job.task, result.layout["etp"], _shard(result, job)
    schedules = conventions("torchtitan", None, "framework").runs["pp_schedule"]
    launch.refuse(f"etp {etp} (use 1)", job.model.has_experts and etp != 1)
    launch.refuse(f"order {task.order}", not ranks_as(result, task, DEFAULT_ORDER))
    launch.refuse(
        f"pp_schedule {task.pp_schedule}", task.pp > 1 and task.pp_schedule not in schedules
    )
    launch.refuse(
        f"recompute {task.recompute} (use modules or full)", task.recompute not in _POLICIES
    )
    launch.refuse("recompute_layers", task.recompute_layers is not None)
    launch.refuse("offload_activations", task.offload_activations)
    is_unfused = task.attention == "unfused" and not _is_single(job)
    launch.refuse("attention unfused (use flash2)", is_unfused)
    is_known = _is_single(job) or task.precision in ("bf16", "fp8")
    launch.refuse(f"precision {task.precision}", not is_known)
    launch.refuse("grad_dtype fp16", task.grad_dtype == "fp16")
    launch.refuse(f"optimizer {task.optimizer}", task.optimizer != "adam")
    usual = "fp32" if task.master_weights else "bf16"
    is_kept = task.optimizer_dtype in (None, usual, "bf16")
    launch.refuse(f"optimizer_dtype {task.optimizer_dtype}", not is_kept)
    launch.refuse("zero 1 (use 2 or 3)", task.zero == 1)
    needs_shards = task.cp > 1 or task.ep > task.tp
    launch.refuse(
        "zero 0 with cp, or with ep above tp (use 2 or 3)", not task.zero and needs_shards
    )
    launch.refuse(f"shard_degree {shard} (use a multiple of cp)", shard % task.cp)
    if flavor := flavor_of(job.model):
        is_too_long = job.sample.seq_len > flavor.longest
        launch.refuse(f"a seq_len above {flavor.longest} for this model", is_too_long)


def _is_single(job: Job) -> bool:
    return job.task.precision in ("fp32", "tf32")


def _shard(result: Result, job: Job) -> int:
    """Return the ranks that share one copy of the weights. Those of cp always do."""
    task = job.task
    return int((task.shard_degree or result.layout["dp"] * task.cp) if task.zero else task.cp)


def _parallelism(result: Result, job: Job) -> Call:
    task, shard = job.task, _shard(result, job)
    settings: dict[str, Any] = {
        "data_parallel_replicate_degree": result.layout["dp"] * task.cp // shard,
        "data_parallel_shard_degree": shard // task.cp,
        "fsdp_reshard_after_forward": {2: "never", 3: "always"}.get(task.zero, "default"),
        "tensor_parallel_degree": task.tp,
        "enable_sequence_parallel": task.sequence_parallel,
        "context_parallel_degree": task.cp,
        "expert_parallel_degree": task.ep,
        "pipeline_parallel_degree": task.pp,
    }
    if task.cp > 1 and task.cp_kind == "all_gather":
        balancer = "torchtitan.distributed.context_parallel.HeadTailCPLoadBalancer.Config"
        settings["context_parallel_load_balancer"] = Call(balancer)
    if task.pp > 1:
        name = f"looped_{task.pp_schedule}" if result.layout["vpp"] > 1 else task.pp_schedule
        settings |= {
            "pipeline_parallel_schedule": schedule_names()[name],
            "num_pp_microbatches": result.layout["microbatches"],
            "pipeline_parallel_module_fqns_per_model_part": _chunks(job),
        }
    return Call("torchtitan.config.parallelism.ParallelismConfig", **settings)


def schedule_names() -> dict[str, str]:
    """Return its name for each of our schedules; `looped_` is in front of an interleaved one."""
    return dict(next(x for x in flag_table("torchtitan").flags if x.key == "own.schedule").words)


def _chunks(job: Job) -> list[list[str]]:
    ends = pairwise(accumulate(job.partition.chunk_layers, initial=0))
    chunks = [[f"layers.{index}" for index in range(first, end)] for first, end in ends]
    chunks[0].insert(0, "tok_embeddings")
    chunks[-1] += ["norm", "lm_head"]
    return chunks


def _prediction_layers(job: Job) -> int:
    return sum(block.repeat * block.depth for block in job.blocks if block.training_only)


def _model(job: Job, launch: LaunchFlags) -> Call:
    settings: dict[str, Any] = {
        "parallelism": Name("parallelism"),
        "seq_len": job.sample.seq_len,
        "attn_backend": _backend(job),
    }
    if layers := _prediction_layers(job):
        settings["num_mtp_layers"] = layers
    if job.task.precision == "fp8":
        converters = [Call(f"{_TRANSFORM}.MXFP8LinearConverter.Config", fqns=_FP8_MATRICES)]
        if job.model.has_experts:  # Blackwell's kernel takes each expert's tokens by 128
            grouped = f"{_TRANSFORM}.MXFP8GroupedLinearConverter.Config"
            converters.append(Call(grouped, pad_multiple=128))
        settings["converters"] = converters
    if flavor := flavor_of(job.model):
        return Call(
            f"torchtitan.models.{flavor.family}.build_model_config", flavor.name, **settings
        )
    launch.notes.append("torchtitan lacks this model; give its build_model_config in my_model.py")
    return Call("my_model.build_model_config", "default", **settings)


def _document_tokens(job: Job) -> int:
    """Return a length below that of a pack's documents: half the mean, if the task gives one."""
    if job.batching is None:
        return _TOKENS_PER_DOCUMENT
    return max(min(int(job.batching.lengths.mean) // 2, _TOKENS_PER_DOCUMENT), 1)


def _backend(job: Job) -> str:
    """Return `varlen`, which is the GPU's best FlashAttention, or one of FlexAttention's two."""
    task = job.task
    if task.attention != "flash3" or _is_single(job):
        return "flex"
    if task.cp == 1 or task.cp_kind == "all_to_all":
        return "varlen"
    return "flex_flash" if job.system.gpu.is_of(("hopper", "blackwell")) else "flex"


def _transforms(result: Result, job: Job) -> list[Call]:
    task, transforms = job.task, []
    if task.cp > 1:
        kernels = _context_kernels(job)
        transforms.append(
            Call(f"{_TRANSFORM}.ContextParallelTransform", inner_attention_map=kernels)
        )
    if task.tp > 1 and task.tp_overlap:
        switches = {"enable_sequence_parallel": True, "disable_inplace_wgrad_accum": True}
        transforms.append(Call(f"{_TRANSFORM}.AsyncTensorParallelTransform", **switches))
    if task.ep > 1 and task.dispatcher == "deepep":
        kind = "HybridEP" if spans_hosts_by_nvlink(job) else "DeepEP"
        settings: dict[str, Any] = {
            "dispatcher": Name(f"{_COMMON}.moe.token_dispatcher.{kind}TokenDispatcher"),
            "num_max_tokens_per_rank": _tokens(result, job)
            // (task.cp * (task.tp if task.sequence_parallel else 1)),
        }
        if task.precision == "fp8":
            settings["kwargs"] = {"pad_multiple": 128}
        transforms.append(Call(f"{_TRANSFORM}.TokenDispatcherTransform", **settings))
    return transforms


def _context_kernels(job: Job) -> dict[Name, Name]:
    """Return each attention class of the model, and the one that replaces it under cp."""
    package, gathers = f"{_COMMON}.attention", job.task.cp_kind == "all_gather"
    if launch_settings(job)["latent_attention"]:
        name = "AllGatherKVMLAFlexAttention" if gathers else "UlyssesMLAAttention"
        return {Name(f"{package}.MLAAttention"): Name(f"{package}.cp_mla.{name}")}
    kinds = ["Varlen" if _backend(job) == "varlen" else "Flex"]
    if kinds == ["Flex"] and any(x.scores and x.scores.window for x in job.model.main_layers):
        kinds.append("SlidingWindowFlex")
    prefix = f"{package}.cp_attention.{'AllGatherKV' if gathers else 'Ulysses'}"
    return {
        Name(f"{package}.{kind}InnerAttention"): Name(f"{prefix}{kind}InnerAttention")
        for kind in kinds
    }


def _tokens(result: Result, job: Job) -> int:
    return int(result.layout["micro_batch"] * job.sample.seq_len)


def _trainer(result: Result, job: Job) -> Call:
    task, tokens, ahead = job.task, _tokens(result, job), _prediction_layers(job)
    training = Call(
        "torchtitan.config.TrainingConfig",
        max_context_length=job.sample.seq_len,
        num_tokens_per_microbatch_per_dp_rank=tokens,
        num_tokens_per_train_step=result.global_batch * job.sample.seq_len,
        dtype="float32" if task.master_weights else "bfloat16",
        mixed_precision_param="float32" if _is_single(job) else "bfloat16",
        mixed_precision_reduce="float32" if task.grad_dtype == "fp32" else "bfloat16",
        enable_cpu_offload=task.offload_params,
        # The host waits for the counts of routed tokens, and for offloaded weights.
        disable_cuda_graphs=not task.compiled or task.ep > 1 or task.offload_params,
    )
    kind = "models.deepseek_v3.mtp.MTPLoss" if ahead else "components.loss.CrossEntropyLoss"
    vocab = Call(f"{_COMMON}.config_utils.decoder_vocab_size", Name("model"))
    loss = Call(f"torchtitan.{kind}.Config", global_vocab_size=vocab)
    if task.fused_loss:
        loss = Call("torchtitan.components.loss.ChunkedLossWrapper.Config", loss_fn=loss)
    c4 = Name(f"{_DATA}.text_datasets.DATASETS", '["c4"]')
    loader = Call(
        f"{_DATA}.GrainDataLoader.Config",
        dataset=Call(f"{_DATA}.ConcatThenSplitPackingConfig", dataset=c4),
        max_num_documents=max(tokens // _document_tokens(job), _LEAST_DOCUMENTS),
        **{"num_mtp_layers": ahead} if ahead else {},
    )
    package = "torchtitan.components.optim"
    adam = Call(f"{package}.AdamW.Config", pattern=".*")
    if task.optimizer_dtype == "bf16":
        adam.keywords["moment_dtype"] = "bfloat16"
    optimizer = Call(f"{package}.OptimizersContainer.Config", optimizers=[adam])
    seeds = Call("torchtitan.config.DebugConfig", distinct_seed_mesh_axes=["pp", "dp_shard"])
    return Call(
        "torchtitan.trainer.Trainer.Config",
        model=Name("model"),
        parallelism=Name("parallelism"),
        training=training,
        activation_remat=_POLICIES[task.recompute],
        loss=loss,
        optim=Call(f"{package}.Optim.Config", optimizer=optimizer),
        hf_assets_path="./assets/hf/tokenizer",
        dataloader=loader,
        **{"debug": seeds} if task.offload_params else {},
    )
