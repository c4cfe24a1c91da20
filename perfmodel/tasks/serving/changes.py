"""The single changes that a user might make to a served model."""

from collections.abc import Iterator
from typing import Any

from perfmodel.arrays import integer
from perfmodel.tasks.serving.deployment import Deployment


def changes(deployment: Deployment) -> Iterator[tuple[str, Any]]:
    """Yield each task key and value that is worth trying. None of them changes the load."""
    task = deployment.task
    # The default batch is one request for each replica, so it would move with the degrees.
    if task.batch is not None or task.mode in ("offline", "rate"):
        for key in ("tp", "pp", "dp", "ep"):
            degree = getattr(task, key)
            yield from ((key, size) for size in (2 * degree, degree // 2) if size)
        if deployment.model.has_experts and task.ep == 1 < task.tp:
            yield "ep", task.tp
    if task.ep > 1:
        for key in ("enable_microbatch", "enable_eplb"):
            yield key, not getattr(task, key)
    if task.max_num_tokens is not None:
        yield from (("max_num_tokens", integer(task.max_num_tokens * x)) for x in (0.5, 4))
    if task.max_num_seqs is not None:
        yield "max_num_seqs", 2 * task.max_num_seqs
    if task.chunked_prefill is not None:
        yield "chunked_prefill", not task.chunked_prefill
    if deployment.headline.stored in ("bf16", "fp16"):
        yield "weights", "fp8"
    if deployment.kv_dtype in ("bf16", "fp16"):
        yield "kv_cache", "fp8"
