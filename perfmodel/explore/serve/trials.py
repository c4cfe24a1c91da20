"""Decide by replay whether a deployment meets its targets, whichever seed it is run with next.

A random load is replayed with several seeds. Each targeted latency must then hold in all of them,
and also at the bound that their scatter predicts for one more. Fewer seeds do where a far stricter
bound holds already.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from perfmodel.arrays import scalar
from perfmodel.explore.serve.targets import LATENCIES, Targets
from perfmodel.tasks.serving.disaggregated import MOST_UTILISATION
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay.evaluation import ClosedFormServing, ReplayedServing
from perfmodel.tasks.serving.replay.requests import is_random

Row: TypeAlias = dict[str, Any]

SEEDS = 5
# Standard deviations above the mean of n draws, below which the next falls: Student's t at n - 1
# degrees of freedom, times the root of 1 + 1/n. It does so 39 times in 40 after five draws, and 199
# times in 200 after fewer, so that stopping early adds little to the risk.
_DEVIATIONS = {2: 78.0, 3: 11.5, 4: 6.53, SEEDS: 3.04}
# A mean TPOT over so many requests moves by a few percent with the seed, so this share of its
# target needs no second one.
_MANY_REQUESTS, _CLEAR_SHARE = 20_000, 0.8
_FIGURES = (*LATENCIES, "max_request_rate", "kv_transfer_ms", "cache_hit_rate")


class Trial(NamedTuple):
    row: Row  # its `excess` is its worst figure over that figure's limit
    passes: Sequence[bool]  # for each count that is searched


def confirmed(row: Row, evaluation: ClosedFormServing | ReplayedServing, targets: Targets) -> Trial:
    """Return a row with its figures, and a verdict for each of its pools.

    Of separate pools, prefill answers for TTFT and decode for TPOT. Under a rate each pool must
    also keep capacity to spare. A row that passes has the figures that `simulate` gives for it, and
    one that fails has those that it failed by.
    """
    replay = evaluation.replay if isinstance(evaluation, ClosedFormServing) else evaluation
    figures, rate = _figures(evaluation), replay.offered_rate
    kinds = ["ttft", "tpot"] if replay.prefill else [""]
    loads = [rate / (MOST_UTILISATION * most) for most in replay.pool_rates] if rate else [0.0]
    worst = {name: figures[name] for name in targets.limits()}
    if max(targets.excess(worst), *loads) <= 1:
        worst = {name: max(worst[name], ms) for name, ms in _bounds(replay, targets).items()}
    excesses = [max(targets.excess(worst, x), load) for x, load in zip(kinds, loads, strict=True)]
    figures |= worst if max(excesses) > 1 else {}
    row = row | {name: figures[name] for name in _FIGURES if name in figures}
    row["batch"] = round(figures["running_batch" if rate else "global_batch"])
    row["requests_per_s"] = rate if rate and replay.is_steady else figures["samples_per_s"]
    return Trial(row | {"excess": max(excesses)}, [excess <= 1 for excess in excesses])


def _figures(evaluation: Serving) -> dict[str, float]:
    return {name: scalar(value) for name, value in evaluation.traffic().items()}


def _bounds(replay: ReplayedServing, targets: Targets) -> dict[str, float]:
    """Return the most that each targeted latency is likely to be. A verdict ends the replays."""
    if not (names := list(targets.limits())):
        return {}
    averaged = names == ["tpot_ms"] and len(replay.played.inputs) >= _MANY_REQUESTS
    if averaged and targets.excess(replay.measured) <= _CLEAR_SHARE:
        return {"tpot_ms": replay.measured["tpot_ms"]}
    runs = []
    for run in _runs(replay):
        bounds = {name: run[name] for name in names}
        if targets.excess(bounds) > 1:
            break
        runs.append(bounds)
        if len(runs) > 1:
            bounds = {name: _likely_most([each[name] for each in runs]) for name in names}
            if targets.excess(bounds) <= 1:
                break
    return bounds


def _likely_most(times_ms: list[float]) -> float:
    logs = np.log(times_ms)
    return max(math.exp(logs.mean() + _DEVIATIONS[len(logs)] * logs.std(ddof=1)), *times_ms)


def _runs(replay: ReplayedServing) -> Iterator[Mapping[str, float]]:
    yield replay.measured
    if is_random(replay.given):
        yield from (replay.under(seed=replay.given.seed + n).measured for n in range(1, SEEDS))


def least(trial: Callable[[list[int]], Trial], starts: list[int], limits: list[int]) -> Trial:
    """Return the trial at the least counts that pass, or else the last that failed.

    Each count gallops from its start until its verdict turns, and is then bisected. Each has a
    verdict of its own, so all are searched in the same trials.
    """
    fails, passes = [0] * len(starts), [math.inf] * len(starts)
    counts, done = list(map(min, starts, limits)), {}
    starts = counts.copy()
    while True:
        if (tried := tuple(counts)) not in done:
            done[tried] = trial(counts)
        outcome = done[tried]
        for at, (count, passed) in enumerate(zip(tried, outcome.passes, strict=True)):
            if passed:
                passes[at] = count
            elif count >= limits[at]:
                return outcome
            else:
                fails[at], passes[at] = count, passes[at] if passes[at] > count else math.inf
            stride = max(abs(count - starts[at]), math.ceil(count / 16))
            if passes[at] == math.inf:
                counts[at] = min(count + stride, limits[at])
            elif fails[at]:
                counts[at] = math.ceil((fails[at] + passes[at]) / 2)
            else:
                counts[at] = max(count - stride, math.ceil(count / 3))
        if tuple(counts) == tried:
            return outcome
