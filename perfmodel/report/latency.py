"""A deployment's latency against the rate of requests."""

from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.formatting import number
from perfmodel.report.plots.marks import RANGE
from perfmodel.report.stamps import stamped
from perfmodel.report.summary import title
from perfmodel.results.result import Result, ServingResult
from perfmodel.tasks.serving.replay.evaluation import ReplayedServing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOADS = np.array([0.1, 0.25, 0.4, 0.55, 0.65, 0.75, 0.83, 0.9, 0.95, 1.0, 1.1])  # of capacity


def has_rate(result: Result) -> bool:
    return isinstance(result, ServingResult) and result.mode == "rate"


def knee(rates: Array, latencies: Array) -> int:
    """The point farthest below the chord, with latency on a logarithmic axis."""
    logs = np.log(latencies)
    return int(np.argmax(np.interp(rates, rates[[0, -1]], logs[[0, -1]]) - logs))


@stamped
def plot_latency(result: Result, ax: "Axes | None" = None) -> "Axes":
    """Percentiles of TTFT and TPOT, replayed from a tenth of `max_request_rate` to past it."""
    replay = result.details
    if not (has_rate(result) and isinstance(replay, ReplayedServing)):
        raise ConfigError("plot_latency needs a serving task with request_rate, or a trace")
    rates = _LOADS * replay.max_request_rate
    runs = [replay.under(request_rate=float(rate)).measured for rate in rates]
    ax = style.axes(ax, height_in=2.4)
    for index, kind in enumerate(("ttft", "tpot")):
        for share, line, marker in (("p50", ":", "v"), ("p99", "-", "o")):
            times_ms = [run[f"{kind}_{share}_ms"] for run in runs]
            paint = style.series(index, linestyle=line, marker=marker, markersize=2.5)
            ax.plot(rates, times_ms, label=f"{kind.upper()} {share}", **paint)
    tails_ms = np.array([run["ttft_p99_ms"] for run in runs])
    at = knee(rates, tails_ms)
    ax.scatter(rates[at], tails_ms[at], label=f"knee, {number(rates[at], 3)}/s", **style.RING)
    marks: dict[str, Any] = {"capacity": (replay.max_request_rate, style.ALERT)}
    marks |= {"this load": (replay.offered_rate, style.MUTED)} if replay.offered_rate else {}
    for name, (rate, colour) in marks.items():
        label = f"{name}, {number(rate, 3)}/s"
        ax.axvline(rate, color=colour, linestyle="--", linewidth=0.8, label=label)
    if isinstance(result, ServingResult) and replay.offered_rate:
        _draw_ranges(ax, result, replay.offered_rate)
    ax.set(yscale="log", xlim=(0, None))
    style.plain_log_ticks(ax)
    style.legend_below(ax, 3)
    return style.finish(ax, "requests/s", "latency (ms)", title(result), "both")


def _draw_ranges(ax: "Axes", result: ServingResult, rate: float) -> None:
    """Ranges are known for the result's own TTFT and TPOT, and not for each percentile."""
    spans = [result.ranges[key] for key in ("ttft_ms", "tpot_ms") if key in result.ranges]
    for index, span in enumerate(spans):
        name = None if index else RANGE
        ax.plot([rate, rate], span, "_-", color=style.INK, lw=0.7, ms=4, mew=0.7, label=name)
