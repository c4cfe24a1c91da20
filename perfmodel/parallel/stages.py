"""Which layers each pipeline stage holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate, pairwise

import numpy as np

from perfmodel.arrays import (
    Array,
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
    scale,
    some,
    total,
    where,
)
from perfmodel.lazy import cached_property
from perfmodel.models.structure import Block


class Placement(Enum):
    """How a micro-batch travels over the stages."""

    LOOP = "loop"  # from the first to the last, once for each chunk
    V = "v"  # down through their first chunks, and back up through their second
    TWO_WAY = "two-way"  # even ones down through one copy of the model, odd ones up through another

    def place(self, stage: int, chunk: int, pp: int) -> int:
        """How many chunks a micro-batch goes through before this one."""
        if self is Placement.LOOP or chunk == 0:
            return chunk * pp + stage
        return (2 * pp if self is Placement.V else pp) - 1 - stage

    def microbatches(self, chunk: int, chunks: int, count: int) -> range:
        """Those that go through a chunk."""
        return range(chunk, count, chunks) if self is Placement.TWO_WAY else range(count)


@dataclass(frozen=True, eq=False)
class Stage:
    """A pipeline stage, or one of its chunks."""

    index: Num
    repeats: tuple[Num, ...]  # of each block
    spans: tuple[tuple[Num, Num], ...]  # each chunk's first layer, and the one after its last
    first: Mask  # holds the model's input
    last: Mask  # and its output
    weight: Num = 1  # how many stages of its size it stands for; 0 in rows that have no such stage
    copies: Num = 1  # of the model that it has a part of; `repeats` is then the mean of the parts
    among: tuple[Num, Num] | None = None  # the first and last stage that it may stand for

    @cached_property
    def held(self) -> tuple[Num, ...]:
        """The repeats of each block whose weights are here."""
        return tuple(scale(each, self.copies) for each in self.repeats)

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
    placement: Placement = Placement.LOOP

    @property
    def folded(self) -> bool:
        """Whether the model turns back on itself, so that one stage holds both of its ends."""
        return self.placement is not Placement.LOOP

    @cached_property
    def copies(self) -> Num:
        return where(self.pp > 1, 2, 1) if self.placement is Placement.TWO_WAY else 1

    @cached_property
    def layers(self) -> int:
        return total_layers(self.blocks)

    @cached_property
    def whole(self) -> Stage:
        return self._stage(0, 0, self.layers, (True, True))

    @cached_property
    def _outside_layers(self) -> list[tuple[bool, bool]]:
        """For each block, whether no layer comes before it, and whether none comes after."""
        deep = [bool(block.depth) and some(block.repeat) for block in self.blocks]
        return [(not any(deep[:index]), not any(deep[index:])) for index in range(len(deep))]

    def _stage(self, index: Num, start: Num, stop: Num, ends: tuple[Mask, Mask]) -> Stage:
        """That with layers `start` to `stop`. A block without layers goes with the one before."""
        first, last = ends
        repeats: list[Num] = []
        position: Num = 0
        for block, (leads, trails) in zip(self.blocks, self._outside_layers, strict=True):
            if block.depth:
                after = position + block.repeat * block.depth
                held = minimum(stop, after) - maximum(start, position)
                repeats.append(maximum(held, 0) / block.depth)
                position = after
            else:
                here = (
                    first if leads else last if trails else (start < position) & (position <= stop)
                )
                repeats.append(masked(block.repeat, here))
        return Stage(index, tuple(repeats), ((start, stop),), first, last)

    def holding(self, index: int, start: int, stop: int) -> Stage:
        """Return a stage as it would be with other layers, for a batch of one."""
        return self._stage(index, start, stop, (index == 0, index == self.pp - 1))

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

    def _layers_before_place(self, place: Num) -> Num:
        """The same for a folded model's chunks. A V's spare layers go round its turn, far from the
        stage with the embedding and the head."""
        if self.placement is Placement.TWO_WAY:
            return self._layers_before(place)
        pp, ratio = self.pp, 1 if self.work_ratio is None else self.work_ratio
        work = floor(self.layers * ratio + 0.5)
        each = floor(work / (2 * pp))
        spare = work - 2 * pp * each
        return minimum(each * place + clip(place - maximum(pp - spare, 0), 0, spare), self.layers)

    def _folded_stage(self, index: Num) -> Stage:
        two_way, before = self.placement is Placement.TWO_WAY, self._layers_before_place
        last = self.pp * (1 if two_way else 2) - 1
        back = last - index
        down = self._stage(index, before(index), before(index + 1), (index == 0, index == last))
        twice = back != index  # but for a batch's rows that have no pipeline
        start, stop = (masked(before(place), twice) for place in (back, back + 1))
        up = self._stage(index, start, stop, (False, twice & (back == last)))
        return self._joined(index, [down, up])

    def _joined(self, index: Num, chunks: Sequence[Stage]) -> Stage:
        repeats = tuple(map(total, zip(*(chunk.repeats for chunk in chunks), strict=True)))
        if some(self.copies > 1):
            repeats = tuple(each / self.copies for each in repeats)
        spans, head, tail = tuple(chunk.spans[0] for chunk in chunks), chunks[0], chunks[-1]
        ends = head.first | tail.first, head.last | tail.last
        return Stage(index, repeats, spans, *ends, copies=self.copies)

    def _folded_representatives(self) -> list[Stage]:
        """The stage with the model's ends, the next, and that at the turn. The last two stand for
        all the others, in the shares that account for every layer."""
        count = ceil(self.pp / self.copies)  # a two-way pipeline's second half mirrors its first
        outer, inner, turn = map(self._folded_stage, (0, minimum(1, count - 1), count - 1))
        others, gap = count - 1, turn.layers - inner.layers
        beyond = self.layers - outer.layers - others * inner.layers
        turns = where(gap == 0, others / 2, beyond / where(gap == 0, 1, gap))
        least = minimum(others / 2, 1)
        turns = clip(turns, least, others - least)
        weights = [(inner, (others - turns) * self.copies), (turn, turns * self.copies)]
        weights.append((replace(outer, index=self.pp - 1), self.copies - 1))
        among = 1, self.pp - 1
        return [outer, *(replace(stage, weight=n, among=among) for stage, n in weights if some(n))]

    @cached_property
    def representatives(self) -> list[Stage]:
        """The stages that can set the time or the peak memory: the ends, and for each block that
        lies between them, the first of the fullest stages that hold it."""
        layers, pp = self.layers, self.pp
        if not some(pp > 1):
            return [self.whole]
        if self.given is not None:
            return self.stages
        if self.folded:
            return self._folded_representatives()
        head, tail = where(pp > 1, self._layers_before(1), layers), self._layers_before(pp - 1)
        stages = [self._stage(0, 0, head, (True, pp == 1))]
        most = ceil(maximum(tail - head, 0) / maximum(pp - 2, 1))
        edges = accumulate((block.repeat * block.depth for block in self.blocks), initial=0)
        for begin, end in pairwise(edges):
            if some(between := maximum(minimum(end, tail) - maximum(begin, head), 0)):
                start = clip(begin, head, tail - most)
                index = 1 + floor((start - head) / maximum(most, 1))
                middle = self._stage(index, start, start + most, (False, False))
                stages.append(replace(middle, weight=between / maximum(most, 1), among=(1, pp - 2)))
        return [*stages, replace(self._stage(pp - 1, tail, layers, (pp == 1, True)), weight=pp > 1)]

    @cached_property
    def chunk_layers(self) -> list[int]:
        """Layers in each chunk, in the order the model runs, for a batch of one."""
        pp, vpp = integer(self.pp), integer(self.vpp)
        if self.given is not None and len(self.given) == pp * vpp:
            return list(self.given)
        if self.placement is Placement.V and pp > 1:
            if self.given is not None:
                return [n // 2 for n in self.given] + [n - n // 2 for n in self.given[::-1]]
            cuts = (integer(self._layers_before_place(place)) for place in range(2 * pp + 1))
            return [stop - start for start, stop in pairwise(cuts)]
        return [integer(size) for size in self._looped_layers().ravel()]

    def _looped_layers(self) -> Array:
        """Return the layers by chunk, stage and row of a batch, whose rows all have one `pp`."""
        pp, vpp = integer(self.pp), np.atleast_1d(self.vpp)
        stage, chunk = np.arange(pp)[:, None], np.arange(integer(vpp.max()))[:, None, None]
        if self.given is None:
            stop = where(stage < pp - 1, self._layers_before(stage + 1), self.layers)
            held = np.asarray(stop - self._layers_before(stage))
        elif len(self.given) == pp:
            held = np.array(self.given)[:, None]
        else:
            return np.asarray(np.reshape(self.given, (-1, pp, 1)) * np.ones_like(vpp))
        # A stage's thin chunks are its last; but a short first stage's is beside the embedding.
        thickens = (stage == 0) & (held[0] < held.max(axis=0))
        sizes = np.floor((held + where(thickens, chunk, vpp - 1 - chunk)) / vpp)
        return np.asarray(sizes * (chunk < vpp))

    def chunk_repeats(self) -> tuple[Num, ...]:
        """Return each block's repeats by chunk, stage and row, as `_looped_layers` does layers."""
        layers = self._looped_layers()
        chunks, pp, rows = layers.shape
        stop = layers.reshape(-1, rows).cumsum(axis=0).reshape(layers.shape)
        place = np.arange(chunks * pp).reshape(chunks, pp, 1) + np.zeros(rows)
        return self._stage(0, stop - layers, stop, (place == 0, place == pp * self.vpp - 1)).repeats

    @cached_property
    def has_uneven_chunks(self) -> Mask:
        """Whether interleaved chunks differ by more than the embedding and the head."""
        places = self.pp * self.vpp
        if self.given is not None:
            legal = (len(self.given) == self.pp) | (len(self.given) == places)
            return (self.pp > 1) & (self.vpp > 1) & legal
        kinds = sum(1 for block in self.blocks if block.depth)
        uneven = (self.layers % maximum(places, 1) > 0) | (kinds > 1 or self.work_ratio is not None)
        return (self.pp > 1) & (self.vpp > 1) & (places <= self.layers + self.pp + 2) & uneven

    @cached_property
    def chunks(self) -> list[list[Stage]]:
        """Every stage's chunks, for a batch of one."""
        sizes, pp = self.chunk_layers, integer(self.pp)
        chunks = [
            self._stage(0, stop - size, stop, (i == 0, i == len(sizes) - 1))
            for i, (size, stop) in enumerate(zip(sizes, accumulate(sizes), strict=True))
        ]
        each = range(len(sizes) // pp * integer(self.copies))
        return [
            [replace(chunks[self.placement.place(stage, chunk, pp)], index=stage) for chunk in each]
            for stage in range(pp)
        ]

    @cached_property
    def stages(self) -> list[Stage]:
        """Every stage, for a batch of one."""
        return [self._joined(index, chunks) for index, chunks in enumerate(self.chunks)]

    @cached_property
    def most_layers(self) -> Num:
        return maximum(largest(stage.layers for stage in self.representatives) / self.copies, 1)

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
        if self.placement is Placement.V:
            return passes / where(self.pp > 1, 2, 1)
        if not (given := self._given_chunks):
            return passes / self.vpp
        pp, sizes = self.pp, given[integer(stage.index) :: integer(self.pp)]
        # Each chunk takes `pp` micro-batches in turn, and then the first begins again.
        rounds, rest = passes // (pp * len(sizes)), passes % (pp * len(sizes))
        layers = total(clip(rest - turn * pp, 0, pp) * size for turn, size in enumerate(sizes))
        return (rounds * pp * sum(sizes) + layers) / max(sum(sizes), 1)


def even_interleaving(layers: Num, vpp: Num) -> Num:
    return layers / ceil(layers / vpp)
