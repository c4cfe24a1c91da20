"""What a serving GPU holds, and how many requests its KV cache has room for."""

from dataclasses import dataclass
from functools import cached_property, reduce

from perfmodel.arrays import Num, clip, floor, maximum, minimum, some, total, where
from perfmodel.constants import Constants
from perfmodel.models.parts import Linear
from perfmodel.models.structure import Block
from perfmodel.operations import DTYPE_BYTES
from perfmodel.parallel.sharding import largest_shard
from perfmodel.tasks.memory import GIB
from perfmodel.tasks.pipeline import Stage
from perfmodel.tasks.placement import Placed
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.placing import Load, Placer

_LIVE_STREAMS = 3  # tensors of the hidden width beside a layer's own: input, residual and output
_MOST_UNUSED = 0.5  # of the free memory: past this, whoever launches the job raises the fraction


@dataclass(eq=False)
class Budget:
    """Bytes on one GPU. The cache gets what weights, activations and the engine's reserve leave."""

    deployment: Deployment
    constants: Constants

    @cached_property
    def placed(self) -> list[list[Placed]]:
        """The largest step, which is what engines measure before they size the cache."""
        deployment = self.deployment
        load = Load(prompt_tokens=deployment.chunk_tokens, prompt_ranks=deployment.task.dp)
        placer = Placer(deployment, load, self.constants)
        return [placer.layers(block) for block in deployment.blocks]

    def _held(self, sizes: list[Num], stage: Stage) -> Num:
        """The sum over a stage's blocks. The last stage has the draft model's layers too."""
        task, blocks = self.deployment.task, self.deployment.blocks
        held = total(size * repeats for size, repeats in zip(sizes, stage.repeats, strict=True))
        if not some(drafts := task.speculative_tokens > 0):
            return held
        return held + sizes[-2] * (task.draft_layers / blocks[-2].depth) * (drafts & stage.last)

    def _tied_params(self, stage: Stage) -> Num:
        """A head that shares the embedding's weights needs a copy if it is on another stage."""
        parts = self.deployment.blocks[-1].layers[-1].core
        tied = sum(x.depth * x.outputs for x in parts if isinstance(x, Linear) and x.tied)
        return tied / self.deployment.degrees.attn_tp * (stage.last & (stage.first ^ True))

    def params(self, stage: Stage) -> Num:
        sizes = [total(x.dense.params + x.experts.params for x in each) for each in self.placed]
        return self._held(sizes, stage) + self._tied_params(stage)

    def weight_bytes(self, stage: Stage) -> Num:
        sizes = [
            total(x.dense.stored_bytes + x.experts.stored_bytes for x in each)
            for each in self.placed
        ]
        copy = self._tied_params(stage) * self.deployment.recipe.activation_bytes
        return self._held(sizes, stage) + copy

    @cached_property
    def activation_bytes(self) -> Num:
        deployment = self.deployment
        layers = [layer for each in self.placed for layer in each]
        widest = reduce(maximum, (layer.widest_bytes + layer.logits_bytes for layer in layers))
        width = deployment.blocks[0].layers[-1].outputs * deployment.recipe.activation_bytes
        return widest + deployment.chunk_tokens * (_LIVE_STREAMS * width)

    @property
    def context_bytes(self) -> Num:
        return self.constants("serving.runtime_gib") * GIB

    def sequence_bytes(self, stage: Stage, length: Num) -> Num:
        """One request's cache on one GPU, once it is `length` tokens long."""
        deployment = self.deployment
        ranks, width = deployment.degrees.attn_tp, DTYPE_BYTES[deployment.kv_dtype]
        return self._held([cached(x, length, ranks) for x in deployment.blocks], stage) * width

    def cache_bytes(self, stage: Stage) -> tuple[Num, Num]:
        """The room for the cache, and what the engine leaves unused."""
        task, engine = self.deployment.task, self.deployment.engine
        capacity = self.deployment.system.gpu.memory_bytes
        used = self.weight_bytes(stage) + self.activation_bytes + self.context_bytes
        free = maximum(capacity - used, 0)
        if task.memory_fraction is None:
            unused = minimum((1 - engine.memory_fraction) * capacity, _MOST_UNUSED * free)
        else:
            unused = (1 - task.memory_fraction) * capacity
        share = engine.kv_fraction if task.kv_fraction is None else task.kv_fraction
        room = maximum(free - unused, 0) * share
        return room, maximum(free - room, unused)

    @cached_property
    def held_len(self) -> Num:
        """The tokens set aside for a running request. Paged caches hold staggered requests at
        their mean length."""
        task = self.deployment.task
        staggered = task.mode not in ("static", "prefill")
        if staggered and not self.deployment.engine.reserves_output:
            return task.input_len + task.output_len / 2
        return self.deployment.longest

    @cached_property
    def _rooms(self) -> list[Num]:
        return [self.cache_bytes(stage)[0] for stage in self.deployment.stages]

    def requests(self, length: Num) -> Num:
        """How many requests of one length fit on an attention rank: not a whole number."""
        pairs = zip(self._rooms, self.deployment.stages, strict=True)
        each = (room / maximum(self.sequence_bytes(stage, length), 1e-9) for room, stage in pairs)
        return reduce(minimum, each)

    @cached_property
    def max_requests(self) -> Num:
        """On one attention rank; none if a single one could not finish."""
        return where(
            self.requests(self.deployment.longest) >= 1, floor(self.requests(self.held_len)), 0
        )

    def itemised(self, stage: Stage, requests: Num) -> dict[str, Num]:
        """A stage's peak, with `requests` on each attention rank."""
        one, each = (
            self.sequence_bytes(stage, n) for n in (self.deployment.longest, self.held_len)
        )
        return {
            "weights": self.weight_bytes(stage),
            "kv_cache": maximum(requests * each, one),
            "activations": self.activation_bytes,
            "runtime": self.context_bytes + self.cache_bytes(stage)[1],
        }


def cached(block: Block, length: Num, ranks: Num) -> Num:
    """Elements that one repeat of a block caches for a request, on one of `ranks` GPUs.

    Ranks past the KV heads hold copies, and every rank holds the whole latent vector of MLA.
    """
    sizes = []
    for scores in (layer.scores for layer in block.layers if layer.scores):
        heads = largest_shard(scores.kv_heads, ranks)
        each = scores.latent_dim or heads * (scores.qk_dim + scores.v_dim)
        sizes.append(each * (clip(length, 0, scores.window) if scores.window else length))
    return total(sizes)
