"""Which layers each pipeline stage holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

from perfmodel.arrays import (
    Mask,
    Num,
    ceil,
    clip,
    floor,
    integer,
    largest,
    masked,
    maximum,
    minimum,
    some,
    total,
    where,
)
from perfmodel.models.structure import Block


@dataclass(frozen=True, eq=False)
class Stage:
    """A pipeline stage, or one of its chunks."""

    index: Num
    repeats: tuple[Num, ...]  # of each block
    spans: tuple[tuple[Num, Num], ...]  # each chunk's first layer, and the one after its last
    first: Mask  # holds the model's input
    last: Mask  # and its output
    weight: Num = 1  # how many stages of its size it stands for; 0 in rows that have no such stage

    @cached_property
    def layers(self) -> Num:
        return total(stop - start for start, stop in self.spans)


def total_layers(blocks: Sequence[Block]) -> int:
    return sum(block.repeat * block.depth for block in blocks)


@dataclass(frozen=True, eq=False)
class Partition:
    """A model's blocks over `pp` stages of `vpp` chunks each."""

    blocks: Sequence[Block]
    pp: Num
    vpp: Num = 1
    given: tuple[int, ...] | None = None  # layers per stage, or per chunk in the model's order
    # To even out work rather than layers: that of the whole model, over that of its layers.
    work_ratio: Num | None = None

    @cached_property
    def layers(self) -> int:
        return total_layers(self.blocks)

    @cached_property
    def whole(self) -> Stage:
        return self._stage(0, 0, self.layers, (True, True))

    def _stage(self, index: Num, start: Num, stop: Num, ends: tuple[Mask, Mask]) -> Stage:
        """That with layers `start` to `stop`. A block without layers goes with the one before."""
        first, last = ends
        repeats: list[Num] = []
        position = 0
        for block in self.blocks:
            if block.depth:
                after = position + block.repeat * block.depth
                held = minimum(stop, after) - maximum(start, position)
                repeats.append(maximum(held, 0) / block.depth)
                position = after
            else:
                within = (start < position) & (position <= stop)
                here = first if position == 0 else last if position == self.layers else within
                repeats.append(masked(block.repeat, here))
        return Stage(index, tuple(repeats), ((start, stop),), first, last)

    def _layers_before(self, stage: Num) -> Num:
        """How many layers the stages before `stage` hold, in an automatic split."""
        layers, pp = self.layers, self.pp
        if self.work_ratio is not None:
            return minimum(ceil(stage * (layers * self.work_ratio) / pp - 1e-9), layers)
        # Spare layers go to the middle stages, then the first: the ends have embedding and head.
        each = floor(layers / pp)
        spare, middle = layers - each * pp, maximum(pp - 2, 0)
        extra = clip(stage - 1, 0, minimum(spare, middle)) + ((stage > 0) & (spare > middle))
        return each * stage + extra

    @cached_property
    def representatives(self) -> list[Stage]:
        """The stages that can set the time or the peak memory: the ends, and for each block that
        lies between them, the first of the fullest stages that hold it."""
        layers, pp = self.layers, self.pp
        if not some(pp > 1):
            return [self.whole]
        if self.given is not None:
            return self.stages
        head, tail = where(pp > 1, self._layers_before(1), layers), self._layers_before(pp - 1)
        stages = [self._stage(0, 0, head, (True, pp == 1))]
        most = ceil(maximum(tail - head, 0) / maximum(pp - 2, 1))
        edges = accumulate((block.repeat * block.depth for block in self.blocks), initial=0)
        for begin, end in pairwise(edges):
            if some(between := maximum(minimum(end, tail) - maximum(begin, head), 0)):
                start = clip(begin, head, tail - most)
                index = 1 + floor((start - head) / maximum(most, 1))
                middle = self._stage(index, start, start + most, (False, False))
                stages.append(replace(middle, weight=between / maximum(most, 1)))
        return [*stages, replace(self._stage(pp - 1, tail, layers, (pp == 1, True)), weight=pp > 1)]

    @cached_property
    def chunk_layers(self) -> list[int]:
        """Layers in each chunk, in the order the model runs, for a batch of one."""
        pp, vpp = integer(self.pp), integer(self.vpp)
        if self.given is not None and len(self.given) == pp * vpp:
            return list(self.given)
        edges = [*(integer(self._layers_before(stage)) for stage in range(pp)), self.layers]
        held = self.given or [stop - start for start, stop in pairwise(edges)]
        # A stage's thin chunks are its last; but a short first stage's is beside the embedding.
        short = held[0] < max(held)
        return [
            (held[stage] + (chunk if stage == 0 and short else vpp - 1 - chunk)) // vpp
            for chunk in range(vpp)
            for stage in range(pp)
        ]

    @cached_property
    def chunks(self) -> list[list[Stage]]:
        """Every stage's chunks, for a batch of one."""
        sizes, pp = self.chunk_layers, integer(self.pp)
        chunks = [
            self._stage(i % pp, stop - size, stop, (i == 0, i == len(sizes) - 1))
            for i, (size, stop) in enumerate(zip(sizes, accumulate(sizes), strict=True))
        ]
        return [chunks[stage::pp] for stage in range(pp)]

    @cached_property
    def stages(self) -> list[Stage]:
        """Every stage, for a batch of one."""
        return [
            Stage(
                index,
                tuple(map(total, zip(*(chunk.repeats for chunk in chunks), strict=True))),
                tuple(chunk.spans[0] for chunk in chunks),
                chunks[0].first,
                chunks[-1].last,
            )
            for index, chunks in enumerate(self.chunks)
        ]

    @cached_property
    def most_layers(self) -> Num:
        return maximum(largest(stage.layers for stage in self.representatives), 1)

    @property
    def _given_chunks(self) -> tuple[int, ...]:
        return self.given if self.given is not None and some(len(self.given) > self.pp) else ()

    @property
    def interleaving(self) -> Num:
        """How much quicker chunks fill a pipeline than whole stages: the largest sets the pace."""
        layers, given = self.most_layers, self._given_chunks
        return layers / max(*given, 1) if given else even_interleaving(layers, self.vpp)

    def share_of_stage(self, stage: Stage, passes: Num) -> Num:
        """The stage's layers that its first chunk `passes` go through, over the layers it has."""
        if not (given := self._given_chunks):
            return passes / self.vpp
        pp, sizes = self.pp, given[integer(stage.index) :: integer(self.pp)]
        # Each chunk takes `pp` micro-batches in turn, and then the first begins again.
        rounds, rest = passes // (pp * len(sizes)), passes % (pp * len(sizes))
        layers = total(clip(rest - turn * pp, 0, pp) * size for turn, size in enumerate(sizes))
        return (rounds * pp * sum(sizes) + layers) / max(sum(sizes), 1)


def even_interleaving(layers: Num, vpp: Num) -> Num:
    return layers / ceil(layers / vpp)
