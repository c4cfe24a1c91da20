"""Flags for one replica: `vllm serve`, `sglang.launch_server` and `lmdeploy serve api_server`."""

import json
from typing import NamedTuple, cast

from perfmodel.arrays import integer
from perfmodel.launch.flags import LaunchFlags
from perfmodel.results.result import Result, ServingResult
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.metrics import Serving

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


class _LayerDegrees(NamedTuple):
    """Tensor parallelism by kind of layer. None: the model has no such layer."""

    stage: int  # GPUs
    attention: int
    mlp: int | None
    experts: int | None


def _start(result: Result) -> tuple[ServingTask, _LayerDegrees, LaunchFlags]:
    task, model, launch = result.details.task, result.details.model, LaunchFlags()
    attention, mlp, moe = (result.layout.get(f"{x}_tp", task.tp) for x in ("attn", "mlp", "moe"))
    dense = any(layer.kind == "mlp" for layer in model.layers)
    degrees = _LayerDegrees(
        attention * task.dp, attention, mlp if dense else None, moe if model.experts else None
    )
    if (replicas := result.layout["replicas"]) > 1:
        launch.notes.append(f"start {replicas} replicas, each on {degrees.stage * task.pp} GPUs")
    if task.prefill_gpus:
        launch.notes.append("these are the decode pool's; emit the prefill pool's in mode prefill")
    formats = {task.attention_weights, task.mlp_weights, task.expert_weights} - {None}
    if result.precision not in (*_DTYPES, "fp8") or formats - {task.weights}:
        launch.notes.append("the weights' formats come from the checkpoint: load a quantized one")
    launch.refuse(f"qos {task.qos}", task.qos)
    if task.speculative_tokens:
        launch.notes.append(f"add a draft model, with {task.speculative_tokens} tokens a step")
    launch.add("--dtype", _DTYPES.get(task.weights), when=result.precision in _DTYPES)
    return task, degrees, launch


def _refuse_cut_experts(launch: LaunchFlags, task: ServingTask, degrees: _LayerDegrees) -> None:
    needed = degrees.stage // task.ep
    launch.refuse(f"moe_tp {degrees.experts} (use {needed})", degrees.experts not in (None, needed))


def _cache_format(
    launch: LaunchFlags, task: ServingTask, flag: str, caches: dict[str, str]
) -> None:
    """The cache's format, where it is narrower than 16 bits."""
    if task.kv_cache not in _DTYPES:
        launch.add(flag, caches.get(str(task.kv_cache)))
        launch.refuse(f"kv_cache {task.kv_cache}", task.kv_cache not in caches)


def vllm(result: Result) -> LaunchFlags:
    task, degrees, launch = _start(result)
    launch.add("--tensor-parallel-size", degrees.attention)
    launch.add("--data-parallel-size", task.dp, when=task.dp > 1)
    launch.add("--pipeline-parallel-size", task.pp, when=task.pp > 1)
    launch.add("--enable-expert-parallel", when=task.ep > 1)
    apart = degrees.mlp not in (None, degrees.attention)
    launch.refuse(f"mlp_tp {degrees.mlp} beside attn_tp {degrees.attention} (use one)", apart)
    _refuse_cut_experts(launch, task, degrees)
    backend = "deepep_low_latency" if task.mode == "decode" else "deepep_high_throughput"
    launch.add("--all2all-backend", backend, when=task.ep > 1 and task.dp > 1)
    launch.add("--enable-dbo", when=task.enable_microbatch)
    launch.refuse("enable_microbatch with dp 1", task.enable_microbatch and task.dp == 1)
    if task.enable_eplb:
        launch.add("--enable-eplb")
        launch.add("--eplb-config", json.dumps({"num_redundant_experts": task.redundant_experts}))
    launch.add("--quantization", "fp8", when=task.weights == "fp8")
    caches = {"fp8": "fp8", "fp4": "nvfp4"} | {x: f"{x}_per_token_head" for x in ("int8", "int4")}
    _cache_format(launch, task, "--kv-cache-dtype", caches)
    launch.add("--max-model-len", _longest(result))
    launch.add("--max-num-seqs", _running(result, task))
    launch.add("--max-num-batched-tokens", task.max_num_tokens, when=task.max_num_tokens)
    launch.add("--no-enable-chunked-prefill", when=task.chunked_prefill is False)
    launch.add("--gpu-memory-utilization", task.memory_fraction, when=task.memory_fraction)
    launch.refuse("kv_fraction (use memory_fraction)", task.kv_fraction)
    return launch


def sglang(result: Result) -> LaunchFlags:
    """Its limits on requests and tokens are for all attention ranks together."""
    task, degrees, launch = _start(result)
    launch.add("--tp-size", degrees.stage)
    launch.add("--attn-dp-size", task.dp, when=task.dp > 1)
    launch.add("--ep-size", task.ep, when=task.ep > 1)
    launch.add("--pp-size", task.pp, when=task.pp > 1)
    if degrees.mlp not in (None, degrees.stage):
        launch.add("--moe-dense-tp-size", degrees.mlp)
        choices = f"1 or {degrees.stage}" if degrees.experts else degrees.stage
        launch.refuse(
            f"mlp_tp {degrees.mlp} (use {choices})", degrees.mlp != 1 or not degrees.experts
        )
    _refuse_cut_experts(launch, task, degrees)
    dispatches = task.ep > 1 and (task.dp > 1 or task.enable_microbatch)
    launch.add("--moe-a2a-backend", "deepep", when=dispatches)
    launch.add("--enable-two-batch-overlap", when=task.enable_microbatch)
    launch.add("--enable-eplb", when=task.enable_eplb)
    launch.add("--ep-num-redundant-experts", task.redundant_experts, when=task.enable_eplb)
    launch.add("--quantization", "fp8", when=task.weights == "fp8")
    _cache_format(launch, task, "--kv-cache-dtype", {"fp8": "fp8_e4m3", "fp4": "nvfp4"})
    launch.add("--context-length", _longest(result))
    launch.add("--max-running-requests", _running(result, task) * task.dp)
    chunk = -1 if task.chunked_prefill is False else (task.max_num_tokens or 0) * task.dp
    launch.add("--chunked-prefill-size", chunk, when=chunk)
    launch.add("--mem-fraction-static", task.memory_fraction, when=task.memory_fraction)
    launch.refuse("kv_fraction (use memory_fraction)", task.kv_fraction)
    return launch


def lmdeploy(result: Result) -> LaunchFlags:
    task, _, launch = _start(result)
    launch.add("--backend", "pytorch", when=task.dp > 1 or task.ep > 1)
    launch.add("--tp", task.tp)
    launch.add("--dp", task.dp, when=task.dp > 1)
    launch.add("--ep", task.ep, when=task.ep > 1)
    launch.refuse(f"pp {task.pp}", task.pp > 1)
    own = [key for key in ("attn_tp", "mlp_tp", "moe_tp") if getattr(task, key) and task.dp > 1]
    launch.refuse(f"{', '.join(own)} on its command line (use PytorchEngineConfig)", own)
    launch.add("--enable-microbatch", when=task.enable_microbatch)
    launch.add("--enable-eplb", when=task.enable_eplb)
    launch.add("--model-format", "fp8", when=task.weights == "fp8")
    _cache_format(launch, task, "--quant-policy", {"fp8": "fp8", "int8": "8", "int4": "4"})
    launch.add("--session-len", _longest(result))
    launch.add("--max-batch-size", _running(result, task))
    launch.add("--max-prefill-token-num", task.max_num_tokens, when=task.max_num_tokens)
    launch.add("--enable-prefix-caching", when=task.prefix_hit_rate)
    launch.add("--cache-max-entry-count", task.kv_fraction, when=task.kv_fraction)
    launch.refuse("memory_fraction (use kv_fraction)", task.memory_fraction)
    launch.refuse("chunked_prefill false", task.chunked_prefill is False)
    return launch


def _longest(result: Result) -> int:
    return integer(cast(Serving, result.details).deployment.longest)


def _running(result: Result, task: ServingTask) -> int:
    """Requests that may run at once on one attention rank."""
    if (most := cast(Serving, result.details).deployment.max_seqs) and task.mode == "rate":
        return integer(most)
    ranks = int(result.layout["replicas"]) * task.dp
    running = cast(ServingResult, result).running_batch
    return integer(task.max_num_seqs or max(-(-round(running) // ranks), 1))
