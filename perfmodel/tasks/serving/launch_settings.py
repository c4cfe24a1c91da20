"""A deployment in the terms that engines' refusals are written in: see data/frameworks/."""

from typing import Any

import numpy as np

from perfmodel.arrays import Num, ceil, divides
from perfmodel.tasks.serving.deployment import Deployment


def launch_settings(deployment: Deployment) -> dict[str, Any]:
    """The task's keys, and what follows from them. What is said of the degrees of a layer that the
    model lacks is true."""
    task, model, degrees = deployment.task, deployment.model, deployment.degrees
    no_mlp, no_experts = not has_dense_mlp(deployment), not model.experts
    slots = model.experts + task.redundant_experts * task.enable_eplb
    requests, budget = _requests_asked(deployment), task.max_num_tokens
    decoded = requests * (1 + task.speculative_tokens) * (task.mode != "prefill")
    return {
        **dict(task),
        **degrees._asdict(),
        "mlp_like_attention": no_mlp | (degrees.mlp_tp == degrees.attn_tp),
        "mlp_spans_stage": no_mlp | (degrees.mlp_tp == degrees.world_size),
        "whole_mlp_beside_experts": (not no_experts) & (degrees.mlp_tp == 1),
        "experts_span_stage": no_experts | (degrees.moe_tp * task.ep == degrees.world_size),
        "even_experts": no_experts | divides(task.ep, slots),
        "recurrent_layers": any(layer.scan for layer in model.layers),
        "towers": any(block.is_tower for block in model.deployed),
        "dp_with_ep": (task.dp > 1) & (task.ep > 1),
        "budget_holds_requests": budget is None or budget >= requests,
        "dispatched_tokens": np.where(deployment.dispatches, decoded / degrees.attn_tp, 0),
    }


def has_dense_mlp(deployment: Deployment) -> bool:
    return any(layer.kind == "mlp" for layer in deployment.model.layers)


def _requests_asked(deployment: Deployment) -> Num:
    """Those that the task itself wants at once on an attention rank."""
    task = deployment.task
    if task.max_num_seqs is not None:
        return task.max_num_seqs
    if task.batch is None or task.mode == "offline":
        return 1
    return ceil(task.batch / (deployment.replicas * task.dp))
