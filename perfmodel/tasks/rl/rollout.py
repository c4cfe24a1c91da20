"""Generation: the slowest replica of the engine, replayed on its share of a step's responses."""

import math
from dataclasses import dataclass

import numpy as np

from perfmodel.arrays import Array, Num, integer, largest, scalar
from perfmodel.constants import Constants
from perfmodel.costs.base import CostModel
from perfmodel.lazy import cached_property
from perfmodel.parallel.stages import Stage
from perfmodel.tasks.rl.job import RLJob
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay.evaluation import ReplayedServing
from perfmodel.tasks.serving.replay.requests import Requests

_FEW_PREEMPTED = 0.02  # of the responses
# Of a GPU, for an engine and what the trainer keeps beside it. The rest is for the weight sync.
_LEAST_FRACTION, _MOST_FRACTION = 0.05, 0.9


@dataclass(eq=False)
class QueuedReplica(ReplayedServing):
    """One replica, whose queue is given and not drawn."""

    outputs: Array

    @cached_property
    def trace(self) -> Requests:
        return Requests(None, np.full_like(self.outputs, self.given.input_len), self.outputs)


@dataclass(frozen=True, eq=False)
class Rollout:
    job: RLJob
    cost_model: CostModel
    constants: Constants
    beside_bytes: Num = 0.0  # that the trainer keeps on each of its GPUs

    @cached_property
    def engines(self) -> Serving:
        """All the replicas, for their rules and their number."""
        job = self.job
        system, task = job.pools[0].system, job.engine_task
        return Serving(job.model, system, task, self.cost_model, self.constants)

    @property
    def batches(self) -> int:
        """The steps whose responses are being generated at once."""
        return max(self.job.task.max_staleness, 1)

    @cached_property
    def replica(self) -> QueuedReplica:
        """The one with the longest response. Responses to one prompt go to one replica, as far as
        the replicas have equal counts, and it computes and keeps that prompt once."""
        job, deployment = self.job, self.engines.deployment
        task, samples = deployment.task, job.task.samples_per_step * self.batches
        count = math.ceil(samples / scalar(deployment.replicas))
        sharing = min(job.task.samples_per_prompt, math.ceil(count / scalar(task.dp)))
        keys = {"num_requests": count, "prefix_hit_rate": 1 - (1 - task.prefix_hit_rate) / sharing}
        if task.memory_fraction is None:
            most = min(scalar(deployment.usual_fraction), _MOST_FRACTION)
            left = most - self.beside_bytes / deployment.system.gpu.memory_bytes
            keys["memory_fraction"] = max(math.floor(100 * scalar(left)) / 100, _LEAST_FRACTION)
        gpus = {"num_devices": integer(deployment.replica_gpus)}
        case = job.model, deployment.system.model_copy(update=gpus), task.model_copy(update=keys)
        outputs = job.responses.queue(count, samples)
        return QueuedReplica(*case, self.cost_model, self.constants, outputs)

    @cached_property
    def time_s(self) -> float:
        """For each step's responses."""
        return float(self.replica.played.done_s.max()) / self.batches

    @property
    def tokens(self) -> float:
        """Those that it generates in that time."""
        return float(self.replica.outputs.sum()) / self.batches

    @property
    def steps(self) -> float:
        """The engine's steps in that time."""
        return sum(each.steps for each in self.replica.played.tallies[0]) / self.batches

    @property
    def tail_share(self) -> float:
        """The share of its time that passes after nine tenths of the responses have ended."""
        done_s = self.replica.played.done_s
        return float(1 - np.quantile(done_s, 0.9) / done_s.max())

    @property
    def thrashes(self) -> bool:
        """Whether more requests run than the cache can finish, so that many are preempted."""
        return bool(self.replica.played.preemptions.mean() > _FEW_PREEMPTED)

    @property
    def starts(self) -> bool:
        return bool(self.replica.state.cache.max_requests)

    @cached_property
    def weights_bytes(self) -> Num:
        cache, stages = self.replica.state.cache, self.replica.deployment.partition.representatives
        return largest(cache.weights(stage).stored_bytes for stage in stages)

    @cached_property
    def memory_bytes(self) -> dict[str, float]:
        """What the engine takes of its fullest GPU: all its cache's room, used or not."""
        cache = self.replica.state.cache

        def parts(stage: Stage) -> dict[str, float]:
            needed = cache.itemised(stage, 1)
            room = max(cache.cache_bytes(stage)[0], needed["kv_cache"])
            taken = needed | {"kv_cache": room, "runtime": cache.footprint.runtime_bytes}
            return {name: scalar(size) for name, size in taken.items() if size}

        stages = self.replica.deployment.partition.representatives
        return max(map(parts, stages), key=lambda each: sum(each.values()))

    @property
    def asleep_bytes(self) -> Num:
        """Its process keeps its context and its buffers."""
        return self.engines.state.cache.footprint.runtime_bytes
