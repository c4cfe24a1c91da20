"""Kernels under a GPU's roof."""

from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.report import style
from perfmodel.report.columns import part_label, words
from perfmodel.report.summary import title
from perfmodel.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_MOST_NAMES = 14


def plot_roofline(result: Result, ax: "Axes | None" = None) -> "Axes":
    """Each kernel under the roof, by name. A marker's area grows with its share of the step."""
    ax = style.axes(ax)
    gpu, table = result.details.system.gpu, result.operations
    kernels = table[(table["flops"] > 0) & (table["bytes"] > 0)]
    kernels = kernels.assign(
        intensity=kernels["flops"] / kernels["bytes"],
        tflops=kernels["flops"] / kernels["each_s"] / 1e12,
        area=6 + 150 * kernels["time_s"] / kernels["time_s"].sum(),
    )
    peak, rate = gpu.peak_flops(result.precision), gpu.memory_bytes_per_s
    span = [peak / rate, *kernels["intensity"]]
    corners = np.array([min(span) / 4, peak / rate, max(span) * 4])
    roof = np.minimum(corners * rate, peak) / 1e12
    label = f"{result.precision} roof"
    entries: dict[str, Artist] = {label: ax.plot(corners, roof, color=style.INK, linewidth=1)[0]}
    for name, rows in kernels.groupby("category"):
        paint: dict[str, Any] = {
            "color": style.colour(name),
            "edgecolor": "white",
            "linewidth": 0.4,
        }
        ax.scatter(rows["intensity"], rows["tflops"], rows["area"], alpha=0.85, zorder=3, **paint)
        entries[part_label(str(name))] = ax.scatter([], [], 25, **paint)
    ax.set(xscale="log", yscale="log", xlim=corners[[0, -1]])
    rates = [*roof, *kernels["tflops"]]
    ax.set_ylim(min(*rates, roof[-1] / 10) / 1.5, max(rates) * 2)
    style.plain_log_ticks(ax)
    style.legend_below(ax, entries=entries)
    style.finish(ax, "intensity (FLOP/byte)", "rate (TFLOP/s)", title(result), "both")
    style.name_points(ax, _names(kernels), kernels[["intensity", "tflops"]].to_numpy(float))
    return ax


def _names(kernels: "pd.DataFrame") -> list[style.Name]:
    """The longest kernels by name, with the pass where a name has several."""
    several = kernels.groupby("name")["pass"].transform("nunique") > 1
    texts = kernels["name"].map(words)
    texts = texts.mask(several, texts + " (" + kernels["pass"].map(words) + ")")
    longest = kernels.assign(text=texts).sort_values("time_s", ascending=False)
    return [
        style.Name(row["text"], (row["intensity"], row["tflops"]), weight=row["time_s"])
        for row in longest.drop_duplicates("text").head(_MOST_NAMES).to_dict("records")
    ]
