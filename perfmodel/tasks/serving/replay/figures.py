"""The figures of a replay, as a benchmark's client would work them out."""

from dataclasses import replace

import numpy as np

from perfmodel.arrays import Array
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.replay.play import Played


def request_columns(played: Played) -> dict[str, Array]:
    later = np.where(played.outputs > 1, played.outputs - 1, np.nan)
    return {
        "arrival_s": played.arrival_s,
        "input_tokens": played.inputs,
        "output_tokens": played.outputs,
        "ttft_ms": (played.first_s - played.arrival_s) * 1e3,
        "tpot_ms": (played.done_s - played.first_s) * 1e3 / later,
        "e2e_s": played.done_s - played.arrival_s,
        "preemptions": played.preemptions,
    }


def by_batch(played: Played, batch: int) -> Played:
    """Return a static run, whose requests all get their first tokens when their batch does."""
    starts = np.arange(0, len(played.inputs), batch)
    batches = np.arange(len(played.inputs)) // batch
    first_s = np.maximum.reduceat(played.first_s, starts)[batches]
    ended_s = np.minimum.reduceat(np.where(played.outputs > 1, played.done_s, np.inf), starts)
    first_s = np.where(first_s < ended_s[batches], first_s, played.first_s)  # else it ran in waves
    return replace(played, first_s=first_s, done_s=np.maximum(played.done_s, first_s))


def without_prefill(played: Played, tokens_per_step: float) -> Played:
    """Return a run of decodes alone, which was played with a token that stood for the prefill's.
    Its first token comes after one step."""
    outputs = played.outputs - 1
    first_s = played.first_s + (played.done_s - played.first_s) / np.ceil(outputs / tokens_per_step)
    return replace(played, outputs=outputs, first_s=first_s)


def latencies(played: Played, task: ServingTask, rows: slice, lone_ms: float) -> dict[str, float]:
    """Score some `rows`. `lone_ms` stands for TPOT where no request has a second token."""
    each = {name: column[rows] for name, column in request_columns(played).items()}
    tpot_ms = each["tpot_ms"][np.isfinite(each["tpot_ms"])]
    found = {"e2e_s": each["e2e_s"].mean(), "preemptions": each["preemptions"].sum()}
    for name, values in (
        ("ttft", each["ttft_ms"]),
        ("tpot", tpot_ms if len(tpot_ms) else [lone_ms]),
    ):
        found[f"{name}_ms"] = np.mean(values)
        found[f"{name}_p50_ms"], found[f"{name}_p99_ms"] = np.percentile(values, [50, 99])
    gaps_ms = [lone_ms] * 2
    if len(played.gaps_s):
        weighed = {"weights": played.gap_counts, "method": "inverted_cdf"}
        gaps_ms = np.percentile(played.gaps_s * 1e3, [50, 99], **weighed)  # type: ignore[call-overload]
    found["itl_p50_ms"], found["itl_p99_ms"] = gaps_ms
    if task.ttft_target_ms or task.tpot_target_ms:
        late = each["ttft_ms"] > (task.ttft_target_ms or np.inf)
        found["within_targets"] = 1 - np.mean(
            late | (each["tpot_ms"] > (task.tpot_target_ms or np.inf))
        )
    return {name: float(value) for name, value in found.items()}
