"""Where a GPU's memory goes: over a step, or by stage."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from perfmodel.arrays import GIB
from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.columns import words
from perfmodel.report.plots.phases import plot_phase_memory
from perfmodel.report.stamps import stamped
from perfmodel.report.summary import title
from perfmodel.results.result import Result, ServingResult
from perfmodel.tasks.rl.result import RLResult
from perfmodel.tasks.training.memory_history import MemoryHistory
from perfmodel.tasks.training.metrics import Training

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_LASTING = ("runtime", "weights", "optimizer", "reference", "teacher")  # these lie at the bottom


@stamped
def plot_memory(
    result: Result, ax: "Axes | None" = None, by: Literal["time", "stage"] | None = None
) -> "Axes":
    """Draw one GPU's memory against its capacity: by `time`, the live bytes of the fullest stage
    over a step; by `stage`, each stage's peak. Serving, which has no such step, goes by stage.
    RL goes by phase, and `by` draws its update alone."""
    if isinstance(result, RLResult) and by is None:
        return plot_phase_memory(result, ax)
    if isinstance(result, RLResult):
        return plot_memory(result.cases["update"], ax, by)
    stepped = result.details if isinstance(result.details, Training) else None
    if by not in (None, "stage", *(["time"] if stepped else [])):
        raise ConfigError(f"plot_memory: by = {by!r}: must be stage, or outside serving time")
    if stepped and by != "stage":
        return _over_time(result, stepped.memory_history(), ax)
    return _by_stage(result, ax)


def _over_time(result: Result, history: MemoryHistory, ax: "Axes | None") -> "Axes":
    ax = style.axes(ax, height_in=2.6)
    at_peak = result.stages[history.stage].memory_bytes
    unit, scale = ("s", 1.0) if history.times_s[-1] >= 1 else ("ms", 1e3)
    times, entries = history.times_s * scale, dict[str, "Artist"]()
    live = {"runtime": np.full(len(times), at_peak["runtime"]), **history.live_bytes}
    tops = np.zeros(len(times))
    for name in sorted(live, key=lambda name: (name not in _LASTING, name != "runtime")):
        if (sizes := live[name] / GIB).any():
            area = ax.fill_between(times, tops, tops + sizes, color=style.colour(name), lw=0)
            entries[f"{words(name)} {at_peak[name] / GIB:,.1f}"] = area
            tops = tops + sizes
    capacity, peak = result.capacity_bytes / GIB, sum(at_peak.values()) / GIB
    entries["peak"] = ax.plot(times[tops.argmax()], peak, "v", color="black", markersize=4)[0]
    entries["capacity"] = ax.axhline(capacity, color=style.ALERT, linewidth=1, linestyle="--")
    ax.set(xlim=(0, times[-1]), ylim=(0, max(capacity, peak) * 1.05))
    style.legend_below(ax, entries=entries, title="GiB alive at the peak")
    stage = f", on stage {history.stage}" if len(result.stages) > 1 else ""
    heading = f"{title(result)}: {peak:,.1f} GiB, {result.verdict}"
    return style.finish(
        ax, f"time in the step ({unit}){stage}", "memory per GPU (GiB)", heading, "y"
    )


def _by_stage(result: Result, ax: "Axes | None") -> "Axes":
    stages = [stage.memory_bytes for stage in result.stages]
    ax = style.axes(ax, height_in=2.2)
    capacity = result.capacity_bytes / GIB
    highest = max(capacity, result.peak_memory_bytes / GIB)
    entries: dict[str, Artist] = {}
    tops = np.zeros(len(stages))
    for name in stages[0]:
        heights = np.array([stage[name] for stage in stages]) / GIB
        drawn = ax.bar(range(len(stages)), heights, 0.8, tops, **style.fill(name))
        tops += heights
        if heights.any():
            entries[words(name)] = drawn[0]
    used = tops.max()
    if isinstance(result, ServingResult) and result.fits:
        free = (result.reserved_bytes - result.allocated_bytes) / GIB
        paint = style.fill("kv_cache", hatched=True)
        entries["free KV pool"] = ax.bar(range(len(stages)), free, 0.8, tops, alpha=0.45, **paint)[
            0
        ]
    entries["capacity"] = ax.axhline(capacity, color=style.ALERT, linewidth=1, linestyle="--")
    margin = max(1.0 if len(stages) == 1 else 0.7, 0.03 * len(stages))
    ax.set(xlim=(-margin, len(stages) - 1 + margin), ylim=(0, highest * 1.05))
    ax.set_xticks(style.some_of(len(stages), 8))
    style.legend_below(ax, entries=entries)
    heading = f"{title(result)}: {used:,.1f} GiB, {result.verdict}"
    return style.finish(ax, "pipeline stage", "memory per GPU (GiB)", heading, "y")
