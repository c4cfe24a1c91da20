"""The time of interleaved 1F1B over chunks of unequal size, for one layout or a batch.

The closed form takes one stage to set the pace. With uneven chunks that role moves: each turn of
`pp` micro-batches waits for whichever stage has the thickest chunks just then. So this replays the
order of Narayanan et al. (2021), "Efficient large-scale language model training on GPU clusters".

The stages form a ring that advances in ticks. In one tick a stage runs a forward pass, whose input
its predecessor made in the tick before, then a backward pass, whose input its successor made then.
A tick is therefore a few array operations, whatever the number of stages and rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array, Mask, Num
from perfmodel.parallel.stages import Partition

_ROUNDS = 3  # of `pp` micro-batches are replayed; each further one takes as long as the last did
_LANES = 2**13  # stages times rows, replayed at once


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
    pp, vpp, ratio = partition.pp, partition.vpp, partition.work_ratio
    rounds = microbatches / pp
    replayed = np.minimum(np.maximum(np.floor(rounds), 1), _ROUNDS)
    sizes = [pp, vpp * (replayed + 1), vpp, replayed, 1 if ratio is None else ratio]
    sizes += [block.repeat for block in partition.blocks]
    sizes += [time_s for x in passes for time_s in (*x.blocks_s, x.chunk_s, *x.slowness)]
    shapes = {x.shape for x in (rounds, rows, *sizes) if isinstance(x, np.ndarray)}
    table = np.empty((len(sizes), *np.broadcast_shapes(*shapes)))
    for index, size in enumerate(sizes):
        table[index] = size
    chosen = np.broadcast_to(rows, table.shape[1:])
    distinct, places = _distinct(table[:, chosen])
    ends = [_replay(*_chunks(partition, passes, some)) for some in _alike(distinct)]
    end_s, round_s = np.zeros((2, *chosen.shape, 1))
    end_s[chosen, 0], round_s[chosen, 0] = np.hstack(ends)[:, places]
    times_s = end_s[..., 0] + np.maximum(rounds - replayed, 0) * round_s[..., 0]
    return times_s if chosen.ndim else float(times_s)


def _distinct(table: Array) -> tuple[Array, Array]:
    """Return a table's distinct columns, in order of its first two lines, and where each went."""
    table = table[:, order := np.lexsort([table[2:].sum(axis=0), table[1], table[0]])]
    new = np.append(True, (table[:, 1:] != table[:, :-1]).any(axis=0))
    places = np.empty_like(order)
    places[order] = new.cumsum() - 1
    return table[:, new], places


def _alike(table: Array) -> Iterator[Array]:
    """Cut a table into pipelines with as many stages. Those that are replayed at once take as many
    turns as the longest, which is why the table is in order of its turns."""
    start, stages = 0, table[0]
    while start < len(stages):
        count = stages.searchsorted(stages[start], "right") - start
        pieces = np.ceil(count * stages[start] / _LANES)
        yield table[:, start : (start := start + int(np.ceil(count / pieces)))]


def _chunks(
    whole: Partition, passes: Sequence[PassTimes], table: Array
) -> tuple[Array, Array, Array, Array]:
    """Return forward's and backward's times by chunk, stage and row; and each row's chunks in a
    stage, and the rounds to replay."""
    pp, _, vpp, replayed, ratio, *others = table
    lines = iter(others)
    blocks = [
        replace(block, repeat=line) if isinstance(block.repeat, np.ndarray) else block
        for block, line in zip(whole.blocks, lines, strict=False)
    ]
    ratio = None if whole.work_ratio is None else ratio
    held = replace(whole, blocks=blocks, pp=int(pp[0]), vpp=vpp, work_ratio=ratio).chunk_repeats()

    def chunks_s(times: PassTimes) -> Array:
        blocks_s, chunk_s = sum(repeats * next(lines) for repeats in held), next(lines)
        slowness = np.array([next(lines) for _ in times.slowness]) if times.slowness else 1.0
        return np.asarray(blocks_s * slowness + chunk_s)

    forward_s, backward_s = map(chunks_s, passes)
    return forward_s, backward_s, vpp.astype(int), replayed.astype(int)


def _replay(forward_s: Array, backward_s: Array, vpp: Array, replayed: Array) -> Array:
    """Return when the last pass ends, and how long the last round took."""
    _, pp, count = forward_s.shape
    # A turn is `pp` passes through one chunk. Backward starts vpp - 1 turns after forward.
    turns = np.arange(((replayed + 1) * vpp).max() + 1)[:, None]
    forwards = _by_turn(forward_s, turns % vpp, turns < replayed * vpp)
    turns = turns - vpp
    backwards = _by_turn(backward_s, ~turns % vpp, (turns >= 0) & (turns < replayed * vpp))

    # When each stage last sent a forward pass on, and when it is free. One more line closes a ring.
    sent_ring, free_ring = np.zeros((2, pp + 1, count))
    sent, from_before = sent_ring[1:], sent_ring[:-1]
    free, from_after = free_ring[:-1], free_ring[1:]
    last_sent, to_first, first_free, to_last = sent[-1], from_before[0], free[0], from_after[-1]
    # A stage runs forward a tick sooner than its successor, and backward a tick later. So in each
    # tick, one more stage moves on to the next turn's chunk.
    forward, backward, next_forward, next_backward, start = np.zeros((5, pp, count))
    moves = list(zip(forward, next_forward, backward[::-1], next_backward[::-1], strict=True))
    ends, add, later = [], np.add, np.maximum
    for next_forward[:], next_backward[:] in zip(forwards, backwards, strict=True):
        ends.append(free.copy())
        for own_forward, new_forward, own_backward, new_backward in moves:
            own_backward[...] = new_backward
            add(later(free, from_before, out=start), forward, sent)
            add(later(sent, from_after, out=start), backward, free)
            to_first[...], to_last[...] = last_sent, first_free
            own_forward[...] = new_forward

    turn_ends, row = np.array(ends[1:]), np.arange(count)
    last = replayed * vpp - 1  # the last turn in which every stage still runs forward
    round_s = turn_ends[last, :, row] - turn_ends[np.maximum(last - vpp, 0), :, row]
    return np.array([free.max(axis=0), round_s.max(axis=1)])


def _by_turn(chunks_s: Array, chunk: Array, runs: Array) -> Iterator[Array]:
    """Yield the time of the chunk that each turn takes, by stage and row."""
    chunks, pp, count = chunks_s.shape
    times_s = np.append(chunks_s, np.zeros(pp * count))  # one more chunk, for a turn that has none
    cells = np.arange(pp * count).reshape(pp, count)
    return (times_s.take(cells + start) for start in np.where(runs, chunk, chunks) * cells.size)
