"""What a prediction assumed of one replica, where its task left that to the engine."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from perfmodel.arrays import ceil, integer, scalar
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.kv_cache import KVCache
from perfmodel.tasks.serving.metrics import Serving

_PLAIN = ("bf16", "fp16")


@dataclass(eq=False)
class Replica:
    pool: Serving
    engine: str  # that is to run it, which the prediction need not be for
    open_ended: bool = False  # its longest request is only that of a mean conversation

    @property
    def deployment(self) -> Deployment:
        return self.pool.deployment

    @cached_property
    def on_engine(self) -> Serving:
        pool, task = self.pool, self.deployment.task.model_copy(update={"engine": self.engine})
        return Serving(pool.model, pool.system, task, pool.cost_model, pool.constants)

    @property
    def _cache(self) -> KVCache:
        """The prediction's, unless its engine sizes the cache by the other kind of fraction."""
        own, target = self.pool.state.cache, self.on_engine.deployment
        alike = (self.deployment.engine.serving.kv_fraction < 1) == (
            target.engine.serving.kv_fraction < 1
        )
        return own if alike else replace(own, deployment=target)

    @property
    def memory_fraction(self) -> float:
        return round(scalar(self._cache.memory_fraction), 6)

    @property
    def kv_fraction(self) -> float:
        return scalar(self._cache.kv_fraction)

    @property
    def requests(self) -> int:
        """Those that may run at once on an attention rank."""
        task, state = self.deployment.task, self.pool.state
        if (most := self.deployment.max_seqs) is not None:
            return integer(most)
        if task.mode == "prefill" and task.prefill_gpus:  # a pool that only its budget limits
            queued = replace(self.deployment, task=task.model_copy(update={"mode": "offline"}))
            return integer(queued.max_seqs or 1)
        offered = integer(ceil(state.offered / task.dp))
        if task.mode == "concurrency" and offered > self.deployment.token_budget:
            return min(offered, integer(state.cache.max_requests) or offered)  # the rest queue
        return offered

    @property
    def max_model_len(self) -> int | None:
        """None where the task has only a mean length: that limit would refuse longer requests."""
        task = self.deployment.task
        stated = (task.max_model_len or task.length_spread) and not self.open_ended
        limited = stated or self.outruns_positions
        return integer(self.deployment.longest) if limited else None

    @property
    def outruns_positions(self) -> bool:
        """Whether a request is longer than the model's config allows."""
        positions = self.deployment.model.max_positions
        return bool(positions and self.deployment.longest > positions)

    @property
    def drafts_itself(self) -> bool:
        """Whether the checkpoint has layers that predict further tokens."""
        return any(block.training_only for block in self.deployment.model.blocks)

    @property
    def holds_whole_context(self) -> bool:
        """Whether the cache has room for the longest request that the model takes."""
        positions = self.deployment.model.max_positions
        return bool(positions and self.pool.state.cache.requests(positions) >= 1)

    @property
    def reuses(self) -> bool:
        """Whether the prediction counts on its prefix cache."""
        task = self.deployment.task
        return task.prefix_caching and bool(task.prefix_hit_rate + task.history_hit_rate)

    @property
    def host_bytes(self) -> float:
        """Each GPU's share of the host tier, which a pool that only decodes does without."""
        caches = self.deployment.task.prefix_caching and not self.deployment.decodes_only
        return scalar(self.pool.state.cache.host_bytes) * caches

    def settings(self) -> dict[str, Any]:
        """By the dotted keys of the flag tables."""
        deployment, task = self.deployment, self.deployment.task
        quantized = deployment.checkpoint and deployment.headline.stored not in _PLAIN
        half = task.weights == "bf16" and deployment.system.gpu.lacks_bf16
        keys = dict(task) | {
            "weights": None if quantized else "fp16" if half else task.weights,
            "kv_cache": None if deployment.kv_dtype in _PLAIN else deployment.kv_dtype,
            "speculative_tokens": task.speculative_tokens or None,
            "chunked_prefill": deployment.chunked,
            "max_model_len": self.max_model_len,
            "max_num_seqs": self.requests,
            "max_num_tokens": integer(deployment.token_budget),
            "memory_fraction": self.memory_fraction,
            "kv_fraction": self.kv_fraction,
        }
        return {f"task.{key}": value for key, value in keys.items()}
