"""The time of interleaved 1F1B over chunks of unequal size, for one layout or a batch.

The closed form takes one stage to set the pace. With uneven chunks that role moves: each turn of
`pp` micro-batches waits for whichever stage has the thickest chunks just then. So this replays the
order of Narayanan et al. (2021), "Efficient large-scale language model training on GPU clusters".

The stages form a ring that advances in ticks. In one tick a stage runs a forward pass, whose input
its predecessor made in the tick before, then a backward pass, whose input its successor made then.
A tick is therefore a few array operations, whatever the number of stages and rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array, Mask, Num
from perfmodel.parallel.stages import Partition

_ROUNDS = 3  # of `pp` micro-batches are replayed; each further one takes as long as the last did
_LANES = 2**12  # stages times rows, replayed at once


class PassTimes(NamedTuple):
    """What the forward or the backward pass of a chunk takes."""

    blocks_s: Sequence[Num]  # for one repeat of each block
    chunk_s: Num  # and for each chunk, whatever it holds: its sends
    slowness: Sequence[Num] = ()  # of each stage's blocks, where the stages' GPUs differ


def uneven_pipeline_s(
    partition: Partition, microbatches: Num, passes: Sequence[PassTimes], rows: Mask
) -> Num:
    """Return the pipeline's time in some `rows` of a batch, and zero in the others. `passes` are
    forward's times and backward's."""
    repeats = [block.repeat for block in partition.blocks]
    ratio = partition.work_ratio
    sizes = [partition.pp, partition.vpp, microbatches, rows, 1 if ratio is None else ratio]
    times = [time_s for x in passes for time_s in (*x.blocks_s, x.chunk_s, *x.slowness)]
    shape = np.broadcast_shapes(*map(np.shape, (*sizes, *repeats, *times)))
    stages = np.where(rows, np.broadcast_to(partition.pp, shape), 0).ravel()
    times_s = np.zeros(stages.size)
    # Rows that are replayed at once take as many ticks as the longest, so like ones go together.
    turns = partition.vpp * (_replayed(microbatches / partition.pp) + 1)
    turns = np.broadcast_to(turns, shape).ravel()
    for pp in map(int, np.unique(stages[stages > 0])):
        alike = np.flatnonzero(stages == pp)
        alike = alike[turns[alike].argsort(kind="stable")]
        for chosen in np.array_split(alike, min(-(-alike.size * pp // _LANES), alike.size)):
            times_s[chosen] = _Rows(shape, chosen).pipeline_s(partition, pp, microbatches, passes)
    return times_s.reshape(shape) if shape else times_s.item()


class _Rows(NamedTuple):
    """Some rows of a batch, which have the same number of stages."""

    shape: tuple[int, ...]
    chosen: Array

    def of(self, value: Num) -> Num:
        if not isinstance(value, np.ndarray):
            return value
        return np.asarray(np.broadcast_to(value, self.shape).flat[self.chosen])

    def _by_stage(self, values: Sequence[Num]) -> Num:
        rows = [np.broadcast_to(self.of(each), self.chosen.shape) for each in values]
        return np.array(rows) if rows else 1.0

    def pipeline_s(
        self, whole: Partition, pp: int, microbatches: Num, passes: Sequence[PassTimes]
    ) -> Array:
        ratio = None if whole.work_ratio is None else self.of(whole.work_ratio)
        blocks = [
            replace(block, repeat=self.of(block.repeat))
            if isinstance(block.repeat, np.ndarray)
            else block
            for block in whole.blocks
        ]
        vpp = np.broadcast_to(self.of(whole.vpp), self.chosen.shape).astype(int)
        held = replace(whole, blocks=blocks, pp=pp, vpp=vpp, work_ratio=ratio).chunk_repeats()
        forward_s, backward_s = (
            np.asarray(
                sum(n * self.of(block_s) for n, block_s in zip(held, times.blocks_s, strict=True))
                * self._by_stage(times.slowness)
                + self.of(times.chunk_s)
            )
            for times in passes
        )
        return _replay(forward_s, backward_s, vpp, self.of(microbatches) / pp)


def _replayed(rounds: Num) -> Array:
    return np.asarray(np.clip(np.floor(rounds), 1, _ROUNDS), int)


def _replay(forward_s: Array, backward_s: Array, vpp: Array, rounds: Num) -> Array:
    """Return when the last pass ends. The chunks' times are indexed by chunk, stage and row."""
    _, pp, count = forward_s.shape
    replayed = _replayed(rounds)
    # A turn is `pp` passes through one chunk. Backward starts vpp - 1 turns after forward.
    turns = np.arange(-1, ((replayed + 1) * vpp).max() + 1)[:, None]
    forward_s = _by_turn(forward_s, turns % vpp, (turns >= 0) & (turns < replayed * vpp))
    turns = turns - (vpp - 1)
    backward_s = _by_turn(backward_s, ~turns % vpp, (turns >= 0) & (turns < replayed * vpp))

    # A stage runs forward a tick sooner than its successor, and backward a tick later.
    stage = np.arange(pp)
    lead, before, after = pp - 1 - stage, stage - 1, (stage + 1) % pp
    ticks = np.arange(1 - pp, len(turns) * pp - 2 * pp + 1)[:, None]
    now = [((ticks + shift) // pp + 1).clip(0) * pp + stage for shift in (lead, -lead)]
    sent, free, turn_ends = np.zeros((pp, count)), np.zeros((pp, count)), []
    for tick, forward, backward in zip(ticks.ravel().tolist(), *now, strict=True):
        if tick % pp == 0:
            turn_ends.append(free)
        sent = np.maximum(free, sent.take(before, 0)) + forward_s.take(forward, 0)
        free = np.maximum(sent, free.take(after, 0)) + backward_s.take(backward, 0)

    ends, row = np.array(turn_ends), np.arange(count)
    last = replayed * vpp - 1  # the last turn in which every stage still runs forward
    round_s = (ends[last, :, row] - ends[np.maximum(last - vpp, 0), :, row]).max(axis=1)
    return np.asarray(free.max(axis=0) + np.maximum(rounds - replayed, 0) * round_s)


def _by_turn(chunks_s: Array, chunk: Array, runs: Array) -> Array:
    """Return the time of the chunk that each turn takes, with a line for each turn and stage."""
    chunks, pp, count = chunks_s.shape
    times_s = np.append(chunks_s, np.zeros(pp * count))  # one more chunk, for a turn that has none
    starts = np.where(runs, chunk, chunks) * (pp * count)
    cells = starts[:, None, :] + np.arange(pp * count).reshape(pp, count)
    return np.asarray(times_s.take(cells).reshape(-1, count))
