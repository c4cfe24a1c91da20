"""A job in the terms that frameworks' refusals are written in: see data/frameworks/."""

from typing import Any

from perfmodel.models.parts import Pointwise
from perfmodel.tasks.training.job import Job

_WITHOUT_BF16 = ("volta", "turing")
# From Blackwell on, Megatron's tp and cp overlap without limiting a GPU to one hardware queue.
_WITH_FREE_QUEUES = ("blackwell", "blackwell-rtx")


def launch_settings(job: Job) -> dict[str, Any]:
    """Return what a framework's `refuses` may name: the task's keys, and what follows from them."""
    task, gpu = job.task, job.system.gpu
    length = job.sample.seq_len if job.model.is_llm else 0
    is_split = task.tp * task.cp > 1
    return {
        **vars(task),
        **job.degrees._asdict(),
        **_model_settings(job),
        "optimizer": job.asked_optimizer,
        "vpp": job.vpp,
        "gpu_lacks_bf16": gpu.is_of(_WITHOUT_BF16),
        "gpu_has_free_queues": gpu.is_of(_WITH_FREE_QUEUES),
        "ragged_sequence": is_split & (length % (2 * task.tp * task.cp) > 0),
        "unsharded_split": (task.tp * task.pp > 1) & (job.degrees.shard == 1),
        "ep_below_tp": task.ep < task.tp,
        "microbatches_below_pp": job.microbatches < task.pp,
    }


def _model_settings(job: Job) -> dict[str, Any]:
    model, task = job.model, job.task
    scores = [layer.scores for layer in model.main_layers if layer.scores]
    is_latent = any(part.is_latent for part in scores)
    kv_heads = scores[0].kv_heads if scores else 1
    after = [x.kind for layer in model.main_layers for x in layer.after if isinstance(x, Pointwise)]
    return {
        "experts": model.has_experts,
        "latent_attention": is_latent,
        "attention_dropout": any(part.dropout for part in scores)
        and job.conventions.kernels.dropout,
        "hidden_dropout": "dropout" in after and job.conventions.kernels.dropout,
        "recurrent_layers": any(layer.scan for layer in model.main_layers),
        "prediction_layers": any(block.training_only for block in job.blocks),
        "tied_embeddings": sum(block.tied_params for block in job.blocks) > 0,
        "deepseek_or_llama4": is_latent or "llama4" in model.name.lower().replace("-", ""),
        "ragged_heads": (kv_heads % task.cp > 0) & (task.cp % kv_heads > 0),
        "shared_kv_heads": kv_heads % (task.tp * task.cp) > 0,
    }
