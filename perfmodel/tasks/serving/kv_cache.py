"""What a serving GPU holds, and how many requests its KV cache has room for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce

from perfmodel.arrays import (
    GIB,
    Num,
    floor,
    largest,
    masked,
    maximum,
    minimum,
    scale,
    some,
    total,
    where,
)
from perfmodel.constants import Constants
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.layer import Weights
from perfmodel.parallel.stages import Stage
from perfmodel.systems.runtime import runtime_bytes
from perfmodel.tasks.serving.deployment import DRAFT, Deployment
from perfmodel.tasks.serving.step import Load

_LIVE_STREAMS = 2  # tensors of the hidden width beside a layer's own: its input and the residual
_MOST_UNUSED = 0.5  # of the free memory: past this, whoever launches the job raises the fraction


@dataclass(eq=False)
class KVCache:
    """Bytes on one GPU. The cache gets what weights, activations and the engine's reserve leave."""

    deployment: Deployment
    constants: Constants

    @cached_property
    def _blocks(self) -> list[BlockWork]:
        """The largest step, which is what engines measure before they size the cache."""
        deployment = self.deployment
        load = Load(
            deployment, self.constants, 0.0, 1.0, deployment.chunk_tokens, deployment.task.dp
        )
        return [load.work(block, 1) for block in deployment.blocks]

    def _held(self, sizes: Iterable[Num], stage: Stage) -> Num:
        """The sum over a stage's blocks."""
        return total(map(scale, sizes, map(scale, stage.repeats, self.deployment.blocks.values())))

    @cached_property
    def _weights(self) -> list[tuple[Weights, Num]]:
        """Each block's own, and those it shares. The draft model's head is the served one's."""
        return [
            (Weights(), 0.0)
            if work.block.name == DRAFT and work.block.is_head
            else (sum((x.dense + x.experts for x in work.layers), Weights()), work.tied_params)
            for work in self._blocks
        ]

    def weights(self, stage: Stage) -> Weights:
        """A head that shares the embedding's weights needs a copy if it is on another stage."""
        own, tied = zip(*self._weights, strict=True)
        copied = masked(total(tied), stage.last & (stage.first ^ True))
        stored = self._held((x.stored_bytes for x in own), stage)
        width = self.deployment.options.activation_bytes
        return Weights(self._held((x.params for x in own), stage) + copied, stored + copied * width)

    @cached_property
    def activation_bytes(self) -> Num:
        deployment = self.deployment
        widest = largest(x.widest_bytes + x.logits_bytes for w in self._blocks for x in w.layers)
        width = deployment.head.layers[-1].inputs * deployment.options.activation_bytes
        return widest + deployment.chunk_tokens * (_LIVE_STREAMS * width)

    @property
    def context_bytes(self) -> Num:
        most_gib, shared = self.constants("serving.runtime_gib"), self.deployment.replica_gpus > 1
        return runtime_bytes(self.deployment.system.gpu, self.constants, most_gib, 1.0 * shared)

    def sequence_bytes(self, stage: Stage, length: Num) -> Num:
        """One request's cache on one GPU, once it is `length` tokens long."""
        deployment = self.deployment
        return self._held(deployment.state_bytes(length, deployment.degrees.attn_tp), stage)

    def _free_bytes(self, stage: Stage) -> Num:
        used = self.weights(stage).stored_bytes + self.activation_bytes + self.context_bytes
        return maximum(self.deployment.system.gpu.memory_bytes - used, 0)

    def _withheld_bytes(self, stage: Stage) -> Num:
        """What the memory fraction keeps from the engine."""
        task, engine = self.deployment.task, self.deployment.engine
        capacity = self.deployment.system.gpu.memory_bytes
        if task.memory_fraction is not None:
            return (1 - task.memory_fraction) * capacity
        usual = (1 - engine.serving.memory_fraction) * capacity
        return minimum(usual, _MOST_UNUSED * self._free_bytes(stage))

    @property
    def memory_fraction(self) -> Num:
        """The one to launch with: the task's, or the engine's as the fullest stage raises it."""
        withheld = map(self._withheld_bytes, self.deployment.partition.representatives)
        return 1 - reduce(minimum, withheld) / self.deployment.system.gpu.memory_bytes

    def cache_bytes(self, stage: Stage) -> tuple[Num, Num]:
        """The room for the cache, and what the engine leaves unused."""
        task, engine = self.deployment.task, self.deployment.engine
        free, unused = self._free_bytes(stage), self._withheld_bytes(stage)
        if (
            not engine.serving.counts_context
        ):  # it and the graphs come out of what the fraction leaves
            context_gib = self.constants("context_gib", self.deployment.system.gpu.family)
            uncounted_gib = context_gib + self.constants("serving.graphs_gib")
            unused = maximum(unused - uncounted_gib * GIB, 0)
        share = engine.serving.kv_fraction if task.kv_fraction is None else task.kv_fraction
        room = maximum(free - unused, 0) * share
        return room, maximum(free - room, unused)

    @cached_property
    def held_len(self) -> Num:
        """The tokens set aside for a running request. Paged caches hold staggered requests at
        their mean length."""
        task = self.deployment.task
        staggered = task.mode not in ("static", "prefill")
        if staggered and not self.deployment.engine.serving.reserves_output:
            return task.input_len + self.deployment.mean_generated
        return self.deployment.full_len

    def prefix_bytes(self, stage: Stage) -> Num:
        """Of the prefix that requests share. Only layers whose cache keeps growing can share it."""
        task, length = self.deployment.task, self.deployment.full_len
        if not some(tokens := task.input_len - self.deployment.new_tokens):
            return 0.0
        growth = self.sequence_bytes(stage, 2 * length) - self.sequence_bytes(stage, length)
        return growth / length * tokens

    @cached_property
    def _rooms(self) -> list[Num]:
        return [self.cache_bytes(stage)[0] for stage in self.deployment.partition.representatives]

    def requests(self, length: Num, sharing: bool = False) -> Num:
        """How many requests of one length fit on an attention rank: not a whole number."""

        def count(room: Num, stage: Stage) -> Num:
            shared = self.prefix_bytes(stage) if sharing else 0.0
            own = self.sequence_bytes(stage, length) - shared
            return maximum(room - shared, 0) / maximum(own, 1e-9)

        pairs = zip(self._rooms, self.deployment.partition.representatives, strict=True)
        each = (count(*pair) for pair in pairs)
        # With no state to hold, the limit is the sequences that a step's activations are sized for.
        stateless = total(self.deployment.state_bytes(length, 1)) == 0
        return minimum(
            reduce(minimum, each), where(stateless, self.deployment.chunk_tokens, math.inf)
        )

    @cached_property
    def max_requests(self) -> Num:
        """On one attention rank; none if a single one could not finish."""
        starts = self.requests(self.deployment.longest) >= 1
        return where(starts, maximum(floor(self.requests(self.held_len, sharing=True)), 1), 0)

    def itemised(self, stage: Stage, requests: Num) -> dict[str, Num]:
        """A stage's peak, with `requests` on each attention rank."""
        one, each = (
            self.sequence_bytes(stage, n) for n in (self.deployment.longest, self.held_len)
        )
        shared = self.prefix_bytes(stage)
        return {
            "weights": self.weights(stage).stored_bytes,
            "gradients": 0.0,
            "optimizer": 0.0,
            "kv_cache": maximum(requests * (each - shared) + shared, one),
            "activations": self.activation_bytes,
            "runtime": self.context_bytes + self.cache_bytes(stage)[1],
        }
