"""What a serving GPU holds beside its KV cache: weights, the runtime, and the largest step.

Engines measure these as they start, by running their largest step and sampling from it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from perfmodel.arrays import (
    GIB,
    Num,
    ceil,
    clip,
    largest,
    log2,
    masked,
    maximum,
    minimum,
    scale,
    some,
    total,
    where,
)
from perfmodel.constants import Constants
from perfmodel.lazy import cached_property
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.layer import Weights
from perfmodel.models.parts import Linear
from perfmodel.models.structure import Layer
from perfmodel.parallel.stages import Stage, total_layers
from perfmodel.systems.runtime import Runtime, gpu_share, runtime
from perfmodel.tasks.serving.deployment import DRAFT, Deployment
from perfmodel.tasks.serving.step import Load

_LIVE_STREAMS = 2  # tensors of the hidden width beside a layer's own: its input and the residual
_TOWER_STREAMS = 4  # a tower is not compiled, and also keeps its norm's output and its positions
_PIXEL_BYTES = 6  # an image arrives in fp32, and is copied to 16 bits
_ALL_GRAPHS_REQUESTS = 256  # with a lower limit on requests, fewer batch sizes are captured


@dataclass(eq=False)
class Footprint:
    """Bytes on one GPU."""

    deployment: Deployment
    constants: Constants

    def on_stage(self, sizes: Iterable[Num], stage: Stage) -> Num:
        """Return the sum over a stage's blocks, of a size for one repeat of each."""
        return total(map(scale, sizes, map(scale, stage.repeats, self.deployment.blocks.values())))

    def weights(self, stage: Stage) -> Weights:
        """A head that shares the embedding's weights needs a copy if it is on another stage."""
        held, tied = zip(*self._weights, strict=True)
        copied = where(stage.first, 0, masked(total(tied), stage.last))
        stored = self.on_stage((x.stored_bytes for x in held), stage) + copied * self._element_bytes
        return Weights(self.on_stage((x.params for x in held), stage) + copied, stored)

    @property
    def context_bytes(self) -> Num:
        return self._runtime.context_bytes

    @property
    def communicator_bytes(self) -> Num:
        return self._runtime.communicator_bytes

    @cached_property
    def _runtime(self) -> Runtime:
        """Collectives within a stage have buffers. Sends between stages need next to none."""
        gpus = self.deployment.degrees.world_size
        on_two, on_eight = self.deployment.engine.serving.communicators
        share = masked(on_two + (on_eight - on_two) * clip((log2(gpus) - 1) / 2, 0, 1), gpus > 1)
        gpu, most_gib = self.deployment.system.gpu, self.constants("serving.runtime_gib")
        return runtime(gpu, self.constants, most_gib, share)

    @cached_property
    def runtime_bytes(self) -> Num:
        """All that lies outside PyTorch's allocator, but for the graphs."""
        gpu = self.deployment.system.gpu
        libraries_gib = self.constants("serving.libraries_gib", gpu.family) * gpu_share(gpu)
        return self.context_bytes + self.communicator_bytes + libraries_gib * GIB

    def peak_bytes(self, stage: Stage) -> Num:
        """Return the most that steps hold: the sampler, or else the graphs and a forward pass."""
        running = self._graph_bytes + self._forward_bytes
        return self._workspace_bytes + maximum(running, self._sampler_bytes(stage))

    def measured_bytes(self, stage: Stage) -> Num:
        """Return the part of that peak which the engine measures before it sizes the cache."""
        if self.deployment.engine.serving.counts_graphs:
            return self.peak_bytes(stage)
        return maximum(self._workspace_bytes + self._forward_bytes, self._sampler_bytes(stage))

    def row_bytes(self, stage: Stage) -> Num:
        """Return what the sampler needs for one request. Every rank has the whole vocabulary."""
        head, engine = self.deployment.head.layers[-1], self.deployment.engine.serving
        words = total(part.outputs for part in head.core if isinstance(part, Linear))
        return masked(words * engine.sampler_bytes * self.deployment.model.generates, stage.last)

    def _sampler_bytes(self, stage: Stage) -> Num:
        hidden_states = self.deployment.profiled_tokens * self._hidden_bytes
        return self.deployment.profiled_seqs * self.row_bytes(stage) + hidden_states

    @property
    def _element_bytes(self) -> float:
        return self.deployment.options.activation_bytes

    @property
    def _hidden_bytes(self) -> Num:
        return self.deployment.head.layers[-1].inputs * self._element_bytes

    @cached_property
    def _blocks(self) -> list[BlockWork]:
        """The largest step."""
        deployment = self.deployment
        tokens, ranks = deployment.profiled_tokens, deployment.task.dp
        load = Load(deployment, self.constants, 0.0, 1.0, tokens, ranks)
        return [load.work(block, 1) for block in deployment.blocks]

    @cached_property
    def _weights(self) -> list[tuple[Weights, Num]]:
        """Each block's own, and those it shares. The draft model's head is the served one's."""

        def loaded(work: BlockWork) -> Weights:
            pairs = zip(work.block.layers, work.layers, strict=True)
            padding = total(scale(x.experts.stored_bytes, self._padding(of)) for of, x in pairs)
            return sum((x.dense + x.experts for x in work.layers), Weights(0, padding))

        return [
            (Weights(), 0.0)
            if work.block.name == DRAFT and work.block.is_head
            else (loaded(work), work.tied_params)
            for work in self._blocks
        ]

    def _padding(self, layer: Layer) -> Num:
        """Return the share by which 4-bit experts grow, as their shards are cut to whole tiles."""
        deployment = self.deployment
        if layer.kind != "experts" or deployment.formats["experts"].stored != "fp4":
            return 0.0
        tile, ranks = deployment.engine.serving.fp4_tile, deployment.plan.etp.size
        shards = [shard(part, ranks) for part in layer.core if isinstance(part, Linear)]
        padded = (ceil(m / tile[0]) * ceil(n / tile[1]) * tile[0] * tile[1] for m, n in shards)
        return total(padded) / total(m * n for m, n in shards) - 1

    @cached_property
    def _graph_bytes(self) -> Num:
        deployment = self.deployment
        if not deployment.task.compiled:
            return 0.0
        layers = total_layers(deployment.model.deployed) / deployment.task.pp
        layer_gib = self.constants("serving.layer_graphs_gib", deployment.system.gpu.family)
        captured = minimum(deployment.profiled_seqs / _ALL_GRAPHS_REQUESTS, 1)
        graphs_gib = self.constants("serving.graphs_gib") + layers * layer_gib * captured
        return scale(graphs_gib * GIB, gpu_share(deployment.system.gpu))

    @cached_property
    def _expert_tokens(self) -> Num:
        """Those that reach a GPU's experts in the largest step, from every attention rank."""
        deployment, task = self.deployment, self.deployment.task
        top_k = largest(layer.top_k for layer in deployment.model.layers)
        return deployment.profiled_tokens * where(task.ep > 1, minimum(task.dp, top_k), task.dp)

    @cached_property
    def _workspace_bytes(self) -> Num:
        """Two buffers, which take the outputs of the experts' matrices and activation in turn."""
        deployment = self.deployment
        most = deployment.engine.serving.expert_workspace_tokens
        if not (most and deployment.model.has_experts):
            return 0.0

        def elements(layer: Layer) -> Num:
            first, *_, last = (part for part in layer.core if isinstance(part, Linear))
            widths = (x / deployment.plan.etp.size for x in (first.outputs, last.inputs))
            return layer.top_k * total(maximum(width, layer.outputs) for width in widths)

        widest = largest(elements(x) for x in deployment.model.layers if x.kind == "experts")
        return minimum(self._expert_tokens, most) * widest * self._element_bytes

    @cached_property
    def _forward_bytes(self) -> Num:
        """The tensors of the widest layer, but for those in the experts' workspace."""
        deployment, in_workspace = self.deployment, some(self._workspace_bytes)
        streams = _LIVE_STREAMS * self._hidden_bytes
        widest = largest(
            self._expert_tokens * streams
            if in_workspace and layer.kind == "experts"
            else lowered.widest_bytes + lowered.logits_bytes
            for work in self._blocks
            for layer, lowered in zip(work.block.layers, work.layers, strict=True)
        )
        return maximum(widest + deployment.profiled_tokens * streams, self._tower_bytes)

    @cached_property
    def _tower_bytes(self) -> Num:
        """A vision tower's tensors on a step full of images, whether or not the load has any."""
        deployment, least = self.deployment, self.deployment.engine.serving.profiled_patches
        towers = [x for x in deployment.blocks if x.is_tower and x.modality == "vision"]
        if not (least and towers):
            return 0.0
        sample = replace(deployment.sample, images_per_sample=1)
        tokens = maximum(deployment.model.image_tokens(sample), 1)
        keys = {"images_per_sample": 1, "input_len": tokens, "prefix_caching": False}
        one_image = replace(deployment, task=deployment.task.model_copy(update=keys))
        load = Load(one_image, self.constants, 0.0, 1.0, tokens)
        widest = largest(x.widest_bytes for block in towers for x in load.work(block, 1).layers)
        stem, patches = towers[0].layers[0], towers[0].tokens(sample) * towers[0].sequences(sample)
        pixels = total(part.inputs for part in stem.core if isinstance(part, Linear))
        patch_bytes = pixels * _PIXEL_BYTES + _TOWER_STREAMS * stem.outputs * self._element_bytes
        images = maximum(deployment.profiled_tokens / tokens, least / maximum(patches, 1))
        return images * (widest + patches * patch_bytes)


def shard(matrix: Linear, ranks: Num) -> tuple[Num, Num]:
    """Return the inputs and outputs of one rank's part of a matrix."""
    return (
        matrix.inputs / (ranks if matrix.split == "row" else 1),
        matrix.outputs / (ranks if matrix.split == "column" else 1),
    )
