"""Jobs for Megatron-LM: what `--emit megatron` writes, beside the flags of a model."""

import random
from typing import Any

from harness import Job, Requires
from training_draws import CAPABILITIES, draw_result

from perfmodel.report import launch_flags
from perfmodel.results.result import Result
from perfmodel.tasks.training.job import make_job

REQUIRES = Requires(bare=["megatron-core==0.21.0"], whole=["pyyaml==6.0.5", "omegaconf==2.3.0"])

_LLAMA = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights"
)
_GROUPED = f"{_LLAMA} --group-query-attention --num-query-groups 8"
MODELS = {
    "gpt2": "--num-layers 12 --hidden-size 768 --num-attention-heads 12",
    "llama3-8b": f"{_GROUPED} --num-layers 32 --hidden-size 4096 --num-attention-heads 32",
    "llama3-405b": f"{_GROUPED} --num-layers 126 --hidden-size 16384 --num-attention-heads 128",
    "mixtral-8x7b": f"{_GROUPED} --num-layers 32 --hidden-size 4096 --num-attention-heads 32 "
    "--num-experts 8 --moe-ffn-hidden-size 14336",
    "deepseek-v3": f"{_LLAMA} --num-layers 61 --hidden-size 7168 --num-attention-heads 128 "
    "--multi-latent-attention --kv-lora-rank 512 --q-lora-rank 1536 --num-experts 256 "
    "--moe-router-topk 8 --moe-ffn-hidden-size 2048 --moe-layer-freq [0]*3+[1]*58 "
    "--moe-shared-expert-intermediate-size 2048 --mtp-num-layers 1",
}
_DATA = (
    "--max-position-embeddings 8192 --mock-data --tokenizer-type NullTokenizer "
    "--vocab-size 128000 --train-iters 10 --lr 1e-4 --eval-interval 10"
)
CHOICES = {
    "precision": ["fp8", "fp8", "fp16", "fp32"],
    "fp8_recipe": ["tensorwise", "blockwise", "mxfp8"],
    "grad_dtype": ["fp32", "bf16", "fp16"],
    "optimizer": ["adam8bit", "muon", "sgd"],
    "optimizer_dtype": ["bf16", "fp16"],
    "recompute": ["attention", "modules", "moe", "half", "full"],
    "attention": ["unfused", "flash2", "flash3"],
    "cp_kind": ["all_to_all", "all_gather"],
    "order": ["tp-cp-ep-pp-dp"],
    "shard_degree": [4, 8],
    "etp": [1],
    **{key: [False, True] for key in ("sequence_parallel", "tp_overlap", "dp_overlap", "compiled")},
    **{key: [False, True] for key in ("offload_optimizer", "offload_activations")},
}
_RECOMPUTE = {"attention": ["core_attn"], "moe": ["moe"], "none": None, "half": "full"}


def draw(rng: random.Random) -> Job:
    name = rng.choice(list(MODELS))
    result, label = draw_result(rng, [name], rng.choice(["megatron", "nemo"]), CHOICES)
    launch, system = launch_flags(result, "megatron"), result.details.system
    given = {
        "args": [*MODELS[name].split(), *_DATA.split(), *launch.args],
        "env": launch.env | {"WORLD_SIZE": str(system.num_devices)},
        "capability": CAPABILITIES[system.gpu.name],
    }
    return Job(label, given, _priced(result, name))


def _priced(result: Result, name: str) -> dict[str, Any]:
    job = make_job(result.details.model, result.details.system, result.details.task)
    task, layout = job.task, result.layout
    keys = {key: layout[key] for key in ("tp", "pp", "vpp", "cp", "ep", "dp", "micro_batch")}
    keys |= {key: getattr(task, key) for key in ("seq_len", "global_batch", "zero", "optimizer")}
    keys |= {key: getattr(task, key) for key in ("dp_overlap", "compiled", "offload_optimizer")}
    keys |= {
        "chunk_layers": list(job.partition.chunk_layers),
        "offload_activations": task.offload_activations,
        "sequence_parallel": task.sequence_parallel and task.tp > 1,
        "tp_overlap": task.tp_overlap and task.tp > 1,
        "ep_overlap": task.ep_overlap and task.ep > 1,
        "weight_bytes": 4 if task.precision == "fp32" else 2,
        "gradient_bytes": 4 if "fp32" in (task.grad_dtype, task.precision) else 2,
        "fp8_recipe": task.fp8_recipe if task.precision == "fp8" else None,
        "dropout": name == "gpt2" and task.framework == "megatron",
    }
    if task.recompute in _RECOMPUTE and (task.recompute != "moe" or job.model.has_experts):
        keys["recompute"] = _RECOMPUTE[task.recompute]
    if task.optimizer_dtype:
        keys["optimizer_dtype"] = task.optimizer_dtype
    if task.zero:
        keys["shard_degree"] = job.degrees.shard
    if job.model.has_experts:
        keys |= {"etp": layout["etp"], "routing": task.routing}
    return keys
