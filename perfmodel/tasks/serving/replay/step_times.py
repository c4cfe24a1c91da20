"""The time of any engine step, interpolated from a grid of them that the engine prices at once."""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from perfmodel.arrays import Array, Num, integer, scalar
from perfmodel.engine.estimate import Estimate
from perfmodel.tasks.serving.step import Load

Surface: TypeAlias = Callable[[float, float], float]


def bilinear(xs: Array, ys: Array, values: Array) -> Surface:
    """Return a function on plain lists: a replay reads it at millions of points, one by one."""
    inner_xs, inner_ys, rises = xs[1:-1].tolist(), ys[1:-1].tolist(), np.diff(values)
    edges = xs[:-1, None], np.diff(xs)[:, None], ys[:-1], np.diff(ys)
    corners = values[:-1, :-1], rises[:-1], values[1:, :-1], rises[1:]
    cells: list[list[list[float]]] = np.stack(np.broadcast_arrays(*edges, *corners), -1).tolist()

    def value(x: float, y: float) -> float:
        cell = cells[bisect(inner_xs, x)][bisect(inner_ys, y)]
        left, width, bottom, height, low, low_rise, high, high_rise = cell
        across = (y - bottom) / height
        start = low + across * low_rise
        return start + (x - left) / width * (high + across * high_rise - start)

    return value


@dataclass(frozen=True, slots=True)
class StepTimes:
    """The times of one micro-batch. A step with prompts is that at the load's mean context and
    position, corrected for each."""

    decode: Surface  # by requests and their mean context
    one_rank: Surface  # by requests and prompt tokens, where one attention rank has prompts
    all_ranks: Surface
    by_context: Surface  # by requests and context
    by_position: Surface  # by prompt tokens and their mean position
    ranks: int

    def prompts_s(
        self, requests: float, context: float, tokens: float, position: float, ranks: float
    ) -> float:
        """`tokens` are the busiest rank's, and all ranks together have `ranks` times as many."""
        time_s = self.one_rank(requests, tokens)
        if ranks > 1:
            time_s += (self.all_ranks(requests, tokens) - time_s) * (ranks - 1) / (self.ranks - 1)
        if requests:
            time_s += self.by_context(requests, context)
        return time_s + self.by_position(tokens, position)


def _ladder(most: Num, ratio: float, *also: Num) -> Array:
    """From 1 to `most`, each about `ratio` times the last."""
    top = max(scalar(most), 2)
    rungs = np.rint(np.geomspace(1, top, math.ceil(math.log(top, ratio)) + 1))
    return np.unique([*rungs, *map(scalar, also)])


def step_times(
    empty: Load, most_requests: int, price: Callable[[Load], Estimate]
) -> tuple[StepTimes, StepTimes]:
    """Return the times through all stages, and through the slowest. `empty` is a load of the
    deployment."""
    deployment = empty.deployment
    task, new, ranks = deployment.task, deployment.new_tokens, integer(deployment.task.dp)
    context, position = task.input_len + deployment.mean_generated, task.input_len - new / 2
    counts = _ladder(most_requests, 1.3, min(ranks, most_requests))
    tokens = _ladder(
        deployment.chunk_tokens, 1.4, min(scalar(new), scalar(deployment.chunk_tokens))
    )
    contexts, positions = (_ladder(deployment.longest, 3, x) for x in (context, position))

    decoding = price(replace(empty, requests=counts[:, None], context=contexts))

    beside = np.array([0, *counts]) if deployment.engine.serving.mixes else np.array([0.0, 1.0])
    cells = np.meshgrid(np.unique([1, ranks]), beside, tokens, position, indexing="ij")
    others = np.meshgrid(1, 0, tokens, positions, indexing="ij")
    busy, requests, sizes, places = (np.append(*x) * 1.0 for x in zip(cells, others, strict=True))
    mixed = Load(deployment, empty.constants, requests, empty.queries, sizes, busy, None, places)
    prefilling = price(mixed)

    def interpolated(decode_s: Num, prompts_s: Num) -> StepTimes:
        decode_s = np.broadcast_to(decode_s, (len(counts), len(contexts)))
        mixed_s, placed_s = np.split(np.broadcast_to(prompts_s, len(sizes)), [cells[0].size])
        mixed_s = mixed_s.reshape(-1, len(beside), len(tokens))
        return StepTimes(
            bilinear(counts, contexts, decode_s),
            bilinear(beside, tokens, mixed_s[0]),
            bilinear(beside, tokens, mixed_s[-1]),
            bilinear(counts, contexts, decode_s - decode_s[:, contexts == context]),
            bilinear(tokens, positions, placed_s.reshape(len(tokens), -1) - mixed_s[0, 0][:, None]),
            ranks,
        )

    return (
        interpolated(decoding.step_time_s, prefilling.step_time_s),
        interpolated(decoding.slowest_s, prefilling.slowest_s),
    )
