"""Jobs for torchtitan: the recipes that `--emit torchtitan` writes."""

import random
from typing import Any

from harness import Job, Requires
from training_draws import CAPABILITIES, draw_result

from perfmodel.report import launch_flags
from perfmodel.results.result import Result
from perfmodel.tasks.training.job import make_job

REQUIRES = Requires(
    bare=[
        "torchtitan==0.4.0",
        "spmd_types==0.3.1",
        "torch_remat==0.2.2",
        "attn-gym==0.0.17",
        "torch_checkpointing==0.1.1",
        "einops==0.8.2",
    ]
)

MODELS = ["llama3.2-1b", "llama3-8b", "qwen3-8b", "qwen3-235b-a22b", "gpt-oss-120b", "deepseek-v3"]
CHOICES = {
    "precision": ["fp8", "fp8", "fp32"],
    "fp8_recipe": ["mxfp8"],
    "optimizer_dtype": ["bf16"],
    "grad_dtype": ["bf16"],
    "recompute": ["modules", "full"],
    "attention": ["flash2", "flash3"],
    "cp_kind": ["all_to_all", "all_gather"],
    "pp_schedule": ["gpipe", "zb1p", "zbv", "dualpipev"],
    "shard_degree": [4, 8],
    **{key: [False, True] for key in ("sequence_parallel", "tp_overlap", "master_weights")},
    **{key: [False, True] for key in ("compiled", "fused_loss")},
    **{key: [False, True] for key in ("offload_params", "offload_optimizer")},
}


def draw(rng: random.Random) -> Job:
    result, label = draw_result(rng, MODELS, "torchtitan", CHOICES)
    launch, system = launch_flags(result, "torchtitan"), result.details.system
    given = {
        "tail": str(launch),
        "world_size": system.num_devices,
        "capability": CAPABILITIES[system.gpu.name],
    }
    return Job(label, given, _priced(result))


def _priced(result: Result) -> dict[str, Any]:
    job = make_job(result.details.model, result.details.system, result.details.task)
    task, layout = job.task, result.layout
    keys = {key: layout[key] for key in ("tp", "pp", "vpp", "cp", "ep", "dp", "micro_batch")}
    same = ("seq_len", "global_batch", "precision", "master_weights", "recompute", "compiled")
    keys |= {key: getattr(task, key) for key in (*same, "fused_loss", "offload_params", "zero")}
    keys |= {
        "chunk_layers": list(job.partition.chunk_layers),
        "shard_degree": job.degrees.shard if task.zero else 1,
        "sequence_parallel": task.sequence_parallel,
        "tp_overlap": task.tp_overlap and task.tp > 1,
        "narrow_moments": task.optimizer_dtype == "bf16",
        "deepep": task.dispatcher == "deepep" and task.ep > 1,
    }
    if task.cp > 1:
        keys["cp_kind"] = task.cp_kind
    if task.pp > 1:
        keys["microbatches"] = layout["microbatches"]
    return keys
