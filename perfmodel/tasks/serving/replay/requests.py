"""The requests of a replay: drawn from a seed, or taken from a trace."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from perfmodel.arrays import Array, scalar
from perfmodel.errors import ConfigError
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.lengths import draw_lengths
from perfmodel.tasks.serving.replay.prefixes import Prefixes

if TYPE_CHECKING:
    from perfmodel.tasks.serving.replay.traces import Trace


class Turns(NamedTuple):
    """How requests follow each other. A conversation's turns are next to each other."""

    opens: Array  # whether each is the first that is sent of its conversation
    pause_s: Array  # after each one's answer, before its client sends another
    start_s: Array  # in a closed loop, when each client begins
    most: int  # the load ends once so many have come
    until_s: float  # or at this time


class Requests(NamedTuple):
    arrival_s: Array | None  # None where the server's pace decides; a later turn's is not read
    inputs: Array
    outputs: Array
    prefixes: Prefixes | None = None
    turns: Turns | None = None


def drawn(task: ServingTask, count: int, share: float) -> Requests:
    """`share` is the part of all arrivals that a round-robin router sends to these replicas."""
    gap_rng, input_rng, output_rng = np.random.default_rng(task.seed).spawn(3)
    inputs = draw_lengths(scalar(task.input_len), task.length_spread, count, input_rng)
    outputs = draw_lengths(scalar(task.output_len), task.length_spread, count, output_rng)
    if task.request_rate is None:
        return Requests(None, inputs, outputs)
    times_s = arrivals_s(task, count, task.request_rate * share, 1 / share, gap_rng)
    return Requests(times_s, inputs, outputs)


def arrivals_s(
    task: ServingTask, count: int, rate: float, every: float, rng: np.random.Generator
) -> Array:
    """Return times at exactly `rate`. They are those of one in `every` of the task's arrivals."""
    if task.arrivals == "constant":
        gaps_s = np.ones(count)
    else:
        shape = 1.0 if isinstance(task.arrivals, str) else task.arrivals
        gaps_s = rng.gamma(shape * every, size=count) + 1e-300
    times_s = np.cumsum(gaps_s) / gaps_s.mean() / rate
    return np.asarray(times_s - times_s[0])


def cut_to(requests: Requests, longest: int, generates: bool) -> Requests:
    """Return the requests as an engine serves them: each stops at `longest` tokens in all."""
    inputs = np.minimum(requests.inputs, max(longest - generates, 1))
    outputs = np.clip(longest - inputs, 1, requests.outputs) if generates else requests.outputs
    return requests._replace(inputs=inputs, outputs=outputs)


def staggered(requests: Requests, clients: int, replicas: int, together: float) -> Requests:
    """Shorten the clients' first answers, so that `together` on a replica come back at once.

    Equal requests keep the spacing that they start with for ever, while real clients drift apart.
    """
    groups = np.arange(clients) // replicas // together + 1
    outputs = requests.outputs.copy()
    outputs[:clients] = np.ceil(outputs[:clients] * groups / groups[-1])
    return requests._replace(outputs=outputs)


def mean_rate(arrival_s: Array) -> float:
    return float((len(arrival_s) - 1) / arrival_s[-1]) if arrival_s[-1] else 0.0


def peak_rate(arrival_s: Array, slack_s: float) -> float:
    """Return the least rate of service at which no request waits much over `slack_s`."""
    counts = 2 ** np.arange(len(arrival_s).bit_length())
    spans_s = [np.min(arrival_s[n - 1 :] - arrival_s[: len(arrival_s) - n + 1]) for n in counts]
    return float(np.max(counts / (np.array(spans_s) + slack_s)))


def recorded(task: ServingTask) -> Requests:
    """Return the requests of the task's trace, with times if its mode uses them."""
    trace = _trace(task)
    if (count := task.num_requests or len(trace.inputs)) > len(trace.inputs):
        raise ConfigError(
            f"num_requests = {count}: {task.requests} has {len(trace.inputs):,} requests"
        )
    times_s = _recorded_s(task, trace, count) if task.mode == "rate" else None
    prefixes = trace.prefixes and trace.prefixes.of(slice(count))
    return Requests(times_s, trace.inputs[:count], trace.outputs[:count], prefixes)


def has_prefixes(task: ServingTask) -> bool:
    """Return whether its requests say what they share: as conversations, or by their hashes."""
    return task.converses if task.requests is None else _trace(task).prefixes is not None


def _trace(task: ServingTask) -> "Trace":
    from perfmodel.tasks.serving.replay.traces import read_trace  # it loads pandas

    by_share = task.prefix_hit_rate or task.history_hit_rate or task.mode == "decode"
    return read_trace(str(task.requests), not by_share, task.trace_block_size)


def _recorded_s(task: ServingTask, trace: "Trace", count: int) -> Array | None:
    from perfmodel.tasks.serving.replay.traces import SECONDS

    if trace.times is None:
        if task.request_rate is None:
            raise ConfigError(
                f"{task.requests}: has no column arrival_s or timestamp; give request_rate, or "
                "mode offline or concurrency"
            )
        return drawn(task, count, 1.0).arrival_s
    times = trace.times[:count]
    if task.request_rate is not None:
        if count > 1 and not times[-1]:
            raise ConfigError(
                f"{task.requests}: all its requests have one {trace.time_column}, which "
                "request_rate cannot stretch; delete that column, or leave request_rate out"
            )
        return np.asarray(times * (mean_rate(times) / task.request_rate))
    if (unit := trace.unit if trace.dated else task.trace_time_unit or trace.unit) is None:
        raise ConfigError(
            f"{task.requests}: {trace.time_column} spans {times[-1]:g}, which may be seconds, "
            "milliseconds or a spreadsheet's days; set trace_time_unit to s, ms, us, ns or days"
        )
    return np.asarray(times * SECONDS[unit])


def trace_warnings(task: ServingTask) -> Iterator[str]:
    """Yield what was not read of the task's trace, and what was inferred about its times."""
    from perfmodel.tasks.serving.replay.traces import unread_warnings

    trace = _trace(task)
    yield from unread_warnings(trace, str(task.requests))
    if trace.times is None or task.mode != "rate":
        return
    if trace.unit_note and not (task.request_rate or task.trace_time_unit):
        yield f"{trace.time_column} is read as {trace.unit_note}; if not, set trace_time_unit"
    if 2 * (instants := len(np.unique(trace.times))) < len(trace.times):
        yield (
            f"{len(trace.times):,} requests arrive at only {instants:,} different times; if the "
            "trace's clock is coarse, bursts and TTFT are overstated"
        )


def is_random(task: ServingTask) -> bool:
    """Return whether the seed changes the task's requests."""
    timed = task.requests is not None and _trace(task).times is not None
    return bool(task.length_spread or task.converses) or (
        task.mode == "rate" and not timed and task.arrivals != "constant"
    )


def idle_traffic_keys(task: ServingTask) -> Iterator[str]:
    """Yield the keys about a replay's requests that the task gives, and that change nothing."""
    if task.seed and not (is_random(task) or task.router != "round_robin" or has_prefixes(task)):
        yield "seed"
    trace = None if task.requests is None else _trace(task)
    counted = trace is not None and trace.times is not None and not trace.dated
    if task.trace_time_unit and not (counted and task.mode == "rate" and not task.request_rate):
        yield "trace_time_unit"
    if task.turn_input_len and task.turns == 1:
        yield "turn_input_len"
    if "think_time_spread" in task.model_fields_set and not task.think_time_s:
        yield "think_time_spread"
    if task.trace_block_size and not has_prefixes(task):
        yield "trace_block_size"
    if task.tpot_target_ms and task.mode == "prefill":
        yield "tpot_target_ms"
