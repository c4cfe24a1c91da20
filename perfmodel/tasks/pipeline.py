"""Pipelines: which layers each stage holds, and how long the schedule takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise

from perfmodel.arrays import (
    Mask,
    Num,
    ceil,
    clip,
    floor,
    masked,
    maximum,
    minimum,
    scalar,
    some,
    total,
    where,
)
from perfmodel.models.counts import block_flops
from perfmodel.models.structure import Block
from perfmodel.tasks.job import Job


@dataclass(frozen=True, eq=False)
class Stage:
    """A pipeline stage, or one of its chunks."""

    index: Num
    repeats: tuple[Num, ...]  # of each block
    layers: Num
    first: Mask  # holds the model's input
    last: Mask  # and its output
    weight: Num = 1  # how many stages of its size it stands for; 0 in rows that have no such stage


def total_layers(blocks: Sequence[Block]) -> int:
    return sum(block.repeat * block.depth for block in blocks)


def holding(
    blocks: Sequence[Block], index: Num, start: Num, stop: Num, ends: tuple[Mask, Mask]
) -> Stage:
    """The stage with layers `start` to `stop`. A block without layers goes with the one before."""
    first, last = ends
    end = total_layers(blocks)
    repeats: list[Num] = []
    position = 0
    for block in blocks:
        if block.depth:
            after = position + block.repeat * block.depth
            held = minimum(stop, after) - maximum(start, position)
            repeats.append(maximum(held, 0) / block.depth)
            position = after
        else:
            within = (start < position) & (position <= stop)
            here = first if position == 0 else last if position == end else within
            repeats.append(masked(block.repeat, here))
    return Stage(index, tuple(repeats), stop - start, first, last)


def layers_before(job: Job, blocks: Sequence[Block], stage: Num) -> Num:
    """How many layers the stages before `stage` hold, in an automatic split."""
    layers, pp = total_layers(blocks), job.layout.pp.size
    if job.task.pp_balance == "flops":
        flops = [block.repeat * block_flops(block, job.sample) for block in blocks]
        body = sum(size for size, block in zip(flops, blocks, strict=True) if block.depth)
        return minimum(ceil(stage * (layers * sum(flops) / body) / pp - 1e-9), layers)
    # Spare layers go to the middle stages, then the first: the ends have the embedding and head.
    each = floor(layers / pp)
    spare, middle = layers - each * pp, maximum(pp - 2, 0)
    return (
        each * stage + clip(stage - 1, 0, minimum(spare, middle)) + ((stage > 0) & (spare > middle))
    )


def deciding_stages(job: Job, blocks: Sequence[Block]) -> list[Stage]:
    """The stages that can set the time or the peak memory: the ends, and for each block that lies
    between them, the first of the fullest stages that hold it."""
    layers, pp = total_layers(blocks), job.layout.pp.size
    if not some(pp > 1):
        return [holding(blocks, 0, 0, layers, (True, True))]
    if job.task.pp_layers is not None:
        return [merged(chunks) for chunks in all_chunks(job, blocks)]
    head = where(pp > 1, layers_before(job, blocks, 1), layers)
    tail = layers_before(job, blocks, pp - 1)
    stages = [holding(blocks, 0, 0, head, (True, pp == 1))]
    most = ceil(maximum(tail - head, 0) / maximum(pp - 2, 1))
    edges = accumulate((block.repeat * block.depth for block in blocks), initial=0)
    for begin, end in pairwise(edges):
        if some(between := maximum(minimum(end, tail) - maximum(begin, head), 0)):
            start = clip(begin, head, tail - most)
            index = 1 + floor((start - head) / maximum(most, 1))
            middle = holding(blocks, index, start, start + most, (False, False))
            stages.append(_weighted(middle, between / maximum(most, 1)))
    return [*stages, _weighted(holding(blocks, pp - 1, tail, layers, (pp == 1, True)), pp > 1)]


def _weighted(stage: Stage, weight: Num) -> Stage:
    return Stage(stage.index, stage.repeats, stage.layers, stage.first, stage.last, weight)


def chunk_layers(job: Job, blocks: Sequence[Block]) -> list[int]:
    """Layers in each chunk, in the order the model runs, for a batch of one."""
    pp, vpp = int(scalar(job.layout.pp.size)), int(scalar(job.layout.vpp))
    given = job.task.pp_layers
    if given is not None and len(given) == pp * vpp:
        return list(given)
    edges = [int(scalar(layers_before(job, blocks, stage))) for stage in range(pp)]
    edges.append(total_layers(blocks))
    held = given or [stop - start for start, stop in pairwise(edges)]
    # A stage's thin chunks are its last; but a short first stage's is beside the embedding.
    short = held[0] < max(held)
    return [
        (held[stage] + (chunk if stage == 0 and short else vpp - 1 - chunk)) // vpp
        for chunk in range(vpp)
        for stage in range(pp)
    ]


def all_chunks(job: Job, blocks: Sequence[Block]) -> list[list[Stage]]:
    """Every stage's chunks, for a batch of one."""
    sizes = chunk_layers(job, blocks)
    pp = int(scalar(job.layout.pp.size))
    chunks = [
        holding(blocks, i % pp, stop - size, stop, (i == 0, i == len(sizes) - 1))
        for i, (size, stop) in enumerate(zip(sizes, accumulate(sizes), strict=True))
    ]
    return [chunks[stage::pp] for stage in range(pp)]


def merged(chunks: Sequence[Stage]) -> Stage:
    repeats = tuple(
        sum(counts) for counts in zip(*(chunk.repeats for chunk in chunks), strict=True)
    )
    layers = sum(chunk.layers for chunk in chunks)
    return Stage(chunks[0].index, repeats, layers, chunks[0].first, chunks[-1].last)


def pipeline_time_s(slowest_s: Num, all_stages_s: Num, microbatches: Num, vpp: Num) -> Num:
    """The slowest stage runs every micro-batch; the others only fill and drain the pipeline."""
    return microbatches * slowest_s + (all_stages_s - slowest_s) / vpp


def _given_chunks(job: Job) -> tuple[int, ...] | None:
    given = job.task.pp_layers
    return given if given is not None and some(len(given) > job.layout.pp.size) else None


def most_layers(stages: Sequence[Stage]) -> Num:
    return maximum(reduce(maximum, (stage.layers for stage in stages)), 1)


def even_interleaving(layers: Num, vpp: Num) -> Num:
    return layers / ceil(layers / vpp)


def interleaving(job: Job, stages: Sequence[Stage]) -> Num:
    """How much quicker chunks fill a pipeline than whole stages: the largest sets the pace."""
    layers, given = most_layers(stages), _given_chunks(job)
    return layers / max(*given, 1) if given else even_interleaving(layers, job.layout.vpp)


def warm_up(stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
    """Chunk forwards that a stage runs before it alternates them with backwards."""
    later = pp - stage - 1
    return minimum(where(vpp > 1, 2 * later + (vpp - 1) * pp, later), microbatches * vpp)


def live_microbatches(job: Job, stage: Stage) -> Num:
    """How many micro-batches' worth of a stage's activations are alive at the peak."""
    pp, vpp, microbatches = job.layout.pp.size, job.layout.vpp, job.layout.microbatches
    # Overlapping expert traffic runs each forward beside an earlier backward.
    chunks = warm_up(stage.index, pp, vpp, microbatches) + 1 + (job.recipe.ep_overlap > 0)
    if not (given := _given_chunks(job)):
        return minimum(chunks / vpp, microbatches)
    sizes = given[int(scalar(stage.index)) :: int(scalar(pp))]
    # Each chunk takes `pp` micro-batches in turn, and then the first begins again.
    turns = [clip(chunks - turn * pp, 0, pp) for turn in range(len(sizes) + 2)]
    layers = total(count * sizes[turn % len(sizes)] for turn, count in enumerate(turns))
    return minimum(layers / max(sum(sizes), 1), microbatches)
