"""The figures of a replay, as a benchmark's client would work them out."""

import numpy as np

from perfmodel.arrays import Array
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.replay.play import Played

# Of a steady state's requests, the shares that come after the warm-up and before the drain.
_SETTLED = (0.2, 0.9)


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


def settled(count: int, steady: bool) -> slice:
    return slice(*(round(share * count) for share in _SETTLED)) if steady else slice(count)


def requests_per_s(played: Played, steady: bool) -> float:
    done_s = np.sort(played.done_s)
    if not steady:
        return float(len(done_s) / done_s[-1])
    rows = settled(len(done_s), steady)
    return float((rows.stop - rows.start) / (done_s[rows.stop - 1] - done_s[rows.start - 1]))


def latencies(played: Played, task: ServingTask, steady: bool, lone_ms: float) -> dict[str, float]:
    """`lone_ms` stands for TPOT where no request has a second token."""
    rows = settled(len(played.inputs), steady)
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
