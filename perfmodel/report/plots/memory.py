"""Where a GPU's memory goes, by stage."""

from typing import TYPE_CHECKING

import numpy as np

from perfmodel.arrays import GIB
from perfmodel.report import style
from perfmodel.report.columns import words
from perfmodel.report.summary import title
from perfmodel.results.result import Result, ServingResult

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes


def plot_memory(result: Result, ax: "Axes | None" = None) -> "Axes":
    """One GPU's peak memory in each pipeline stage, against its capacity."""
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
