"""Flags for one replica: `vllm serve`, `sglang.launch_server` and `lmdeploy serve api_server`."""

import json
from collections.abc import Callable
from typing import Any, cast

from perfmodel.arrays import GIB, integer
from perfmodel.launch.flags import LaunchFlags
from perfmodel.launch.serving.replica import Replica
from perfmodel.launch.table import flag_table
from perfmodel.results.result import Result
from perfmodel.tasks.serving.launch_settings import has_dense_mlp
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay.pools import prefill_pool

Settings = dict[str, Any]
_Own = Callable[[Replica, LaunchFlags], Settings]  # what an engine counts its own way

_DRAFT = "DRAFT_MODEL"  # stands for a path that only the user knows
# Without these, an engine refuses a limit on length past the model's positions.
_LONGER_CONTEXT = {
    "vllm": "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "sglang": "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
}
_DEEPEP_TOKENS = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
_USUAL_DISPATCH, _LARGEST_DISPATCH = 128, 1024  # tokens from one GPU
_USUAL_PREFILL_TOKENS = 16384  # SGLang's second cap on a step


def vllm(result: Result) -> LaunchFlags:
    return _deployment_flags(result, "vllm", _vllm)


def sglang(result: Result) -> LaunchFlags:
    return _deployment_flags(result, "sglang", _sglang)


def lmdeploy(result: Result) -> LaunchFlags:
    return _deployment_flags(result, "lmdeploy", _lmdeploy)


def _deployment_flags(result: Result, engine: str, own: _Own) -> LaunchFlags:
    pool = cast(Serving, result.details)
    open_ended = pool.given.converses and pool.given.max_model_len is None
    launch = _pool_flags(Replica(pool, engine, open_ended), own)
    launch.notes += _notes(pool)
    if pool.given.prefill_gpus:
        senders = prefill_pool(pool)
        prefill = _pool_flags(Replica(senders, engine, open_ended), own)
        launch.refusals += [f"{what} in the prefill pool" for what in prefill.refusals]
        launch.notes.append(
            f"these are the decode pool's; for the prefill pool {_start(senders)}, with {prefill}"
        )
    return launch


def _pool_flags(replica: Replica, own: _Own) -> LaunchFlags:
    launch, task = LaunchFlags(), replica.deployment.task
    for rule in replica.on_engine.launch_rules():
        launch.refuse(_in_words(rule.reason, replica), not rule.holds)
    launch.refuse(f"qos {task.qos}", task.qos)
    flag_table(replica.engine).write(replica.settings() | own(replica, launch), launch)
    if replica.outruns_positions and replica.engine in _LONGER_CONTEXT:
        launch.env[_LONGER_CONTEXT[replica.engine]] = "1"
    if any(_DRAFT in word for word in launch.args):
        launch.notes.append(f"replace {_DRAFT} by the path of a draft model")
    return launch


def _in_words(reason: str, replica: Replica) -> str:
    """A refusal, with the degrees that it speaks of."""
    what, deployment = reason.partition(" refuses ")[2], replica.deployment
    attention, mlp = map(integer, deployment.degrees[1:3])
    if "mlp_tp" in what:
        return f"{what} (here mlp_tp {mlp} beside attn_tp {attention})"
    if "divide" in what:
        copies = deployment.task.redundant_experts * deployment.task.enable_eplb
        return f"{what} (here ep {deployment.task.ep} and {deployment.model.experts} + {copies})"
    return f"{what} (here pp {deployment.task.pp})" if what.startswith("pp") else what


def _start(pool: Serving) -> str:
    count, gpus = integer(pool.deployment.replicas), integer(pool.deployment.replica_gpus)
    return f"start {count} replica{'s, each' * (count > 1)} on {gpus} GPU{'s' * (gpus > 1)}"


def _notes(pool: Serving) -> list[str]:
    deployment, task, notes = pool.deployment, pool.deployment.task, []
    if task.mode in ("prefill", "decode"):  # priced as if the pool had the whole system
        gpus = integer(deployment.replica_gpus)
        notes.append(f"these are for one replica of the {task.mode} pool, of size {gpus}")
    elif deployment.replicas > 1:
        notes.append(_start(pool))
    if pool.given.router != "round_robin":
        notes.append(
            f"send requests to replicas and attention ranks by a {pool.given.router} router"
        )
    formats = {task.attention_weights, task.mlp_weights, task.expert_weights} - {None}
    if deployment.headline.stored not in ("bf16", "fp16", "fp8") or formats - {task.weights}:
        notes.append("the weights' formats come from the checkpoint: load a quantized one")
    return notes


def _vllm(replica: Replica, launch: LaunchFlags) -> Settings:
    deployment, task = replica.deployment, replica.deployment.task
    launch.refuse("kv_fraction (use memory_fraction)", task.kv_fraction not in (None, 1))
    backend = "deepep_low_latency" if deployment.decodes_only else "deepep_high_throughput"
    copies = json.dumps({"num_redundant_experts": task.redundant_experts})
    drafter = {"method": "eagle" if task.draft_layers == 1 else "draft_model", "model": _DRAFT}
    drafter = {"method": "mtp"} if replica.drafts_itself else drafter
    drafts = json.dumps(drafter | {"num_speculative_tokens": task.speculative_tokens})
    rank_gib = replica.host_bytes * integer(deployment.replica_gpus / task.dp) / GIB
    return _vllm_limits(replica, launch) | {
        "task.tp": integer(deployment.degrees.attn_tp),
        "task.memory_fraction": replica.memory_fraction if replica.memory_fraction < 1 else None,
        "engine.prefix_caching": replica.reuses,
        "engine.offload_gib": round(rank_gib, 3) or None,
        "engine.expert_parallel": task.ep > 1,
        "engine.all2all": backend if task.ep > 1 and task.dp > 1 else None,
        "engine.eplb_config": copies if task.enable_eplb else None,
        "engine.speculative_config": drafts if task.speculative_tokens else None,
    }


def _vllm_limits(replica: Replica, launch: LaunchFlags) -> Settings:
    """Its budget must hold a token of each request, and without chunks the longest request."""
    deployment, requests = replica.deployment, replica.requests
    budget = predicted = integer(deployment.chunk_tokens)
    longest: int | str | None = replica.max_model_len
    if not deployment.chunked:
        longest = integer(deployment.longest)
        budget = max(budget, longest)
        launch.notes.append(f"requests past {longest} tokens are refused; see task.max_model_len")
    elif longest is None and not replica.holds_whole_context:
        longest = "auto"  # else it would not start
    if deployment.task.max_num_tokens is not None:
        requests = min(requests, budget)  # as it does with its own default
    queries = 1 + integer(deployment.task.speculative_tokens)
    if (budget := max(budget, requests * queries)) > predicted:
        launch.notes.append(
            f"vLLM needs a budget of {budget} tokens, and {predicted} were predicted; "
            f"set task.max_num_tokens to {budget}"
        )
    return {
        "task.max_num_tokens": budget,
        "task.max_num_seqs": requests,
        "task.max_model_len": longest,
    }


def _sglang(replica: Replica, launch: LaunchFlags) -> Settings:
    deployment, task = replica.deployment, replica.deployment.task
    launch.refuse("kv_fraction (use memory_fraction)", task.kv_fraction not in (None, 1))
    stage, mlp = integer(deployment.degrees.world_size), integer(deployment.degrees.mlp_tp)
    budget, deepep = integer(deployment.token_budget), deployment.dispatches
    requests = _within_deepep(replica, launch) if deepep else replica.requests
    second_cap = not deployment.chunked or budget > _USUAL_PREFILL_TOKENS
    settings: Settings = {
        "task.tp": stage,
        "engine.attn_dp": task.dp,
        "engine.hicache": bool(tier := replica.host_bytes),
        "engine.hicache_ratio": task.kv_offload_ratio if tier and task.kv_offload_ratio else None,
        "engine.hicache_gb": max(round(tier / 1e9), 1) if tier and task.kv_offload_gib else None,
        "engine.dense_tp": mlp if mlp != stage and has_dense_mlp(deployment) else None,
        "engine.all2all": "deepep" if deepep else None,
        "engine.requests": requests * task.dp,
        "engine.chunk": budget * task.dp if deployment.chunked else -1,
        "engine.prefill_tokens": budget if second_cap else None,
    }
    if drafted := task.speculative_tokens:
        draft: Settings = {
            "speculation": "EAGLE" if task.draft_layers == 1 else "STANDALONE",
            "draft_model": None if replica.drafts_itself else _DRAFT,
            "draft_branches": 1,
            "verified_tokens": drafted + 1,
        }
        settings |= {f"engine.{key}": value for key, value in draft.items()}
    return settings


def _within_deepep(replica: Replica, launch: LaunchFlags) -> int:
    """The limit on a rank's requests, with a dispatch buffer that holds their tokens."""
    task, ranks = replica.deployment.task, integer(replica.deployment.degrees.attn_tp)
    if task.mode == "prefill":
        return replica.requests
    queries = 1 + integer(task.speculative_tokens)
    requests = min(replica.requests, _LARGEST_DISPATCH * ranks // queries)
    if requests < replica.requests:
        launch.notes.append(f"DeepEP holds {requests} requests a rank; see task.max_num_seqs")
    if (tokens := requests * queries) > _USUAL_DISPATCH:
        rounded = -(-tokens // _USUAL_DISPATCH) * _USUAL_DISPATCH
        launch.env[_DEEPEP_TOKENS] = str(min(rounded, _LARGEST_DISPATCH))
    return requests


def _lmdeploy(replica: Replica, launch: LaunchFlags) -> Settings:
    deployment, task = replica.deployment, replica.deployment.task
    own = [key for key in ("attn_tp", "mlp_tp", "moe_tp") if getattr(task, key) and task.dp > 1]
    launch.refuse(f"{', '.join(own)} on its command line (use PytorchEngineConfig)", own)
    launch.refuse("memory_fraction (use kv_fraction)", task.memory_fraction not in (None, 1))
    launch.refuse("chunked_prefill false", task.chunked_prefill is False)
    launch.refuse("a host tier for the prefix cache", replica.host_bytes)
    features = task.enable_microbatch, task.enable_eplb, task.speculative_tokens
    beyond_turbomind = max(task.dp, task.ep) > 1 or deployment.kv_dtype == "fp8" or any(features)
    return _lmdeploy_drafts(replica) | {
        "engine.backend": "pytorch" if beyond_turbomind else None,
        "engine.prefix_caching": replica.reuses,
    }


def _lmdeploy_drafts(replica: Replica) -> Settings:
    """Return its algorithm, without which it would start and not speculate."""
    if not replica.deployment.task.speculative_tokens:
        return {}
    if not replica.drafts_itself:
        return {"engine.speculation": "eagle", "engine.draft_model": _DRAFT}
    recurs = any(layer.scan for layer in replica.deployment.model.layers)
    return {"engine.speculation": "qwen3_5_mtp" if recurs else "deepseek_mtp"}
