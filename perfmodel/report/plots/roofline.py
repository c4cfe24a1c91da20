"""Kernels under a GPU's roof."""

from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.report import style
from perfmodel.report.columns import part_label, words
from perfmodel.report.plots.names import Name, name_points
from perfmodel.report.stamps import stamped
from perfmodel.report.summary import title
from perfmodel.results.result import Result, ServingResult

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_MOST_NAMES = 14
_MOST_TOGETHER = 4  # names in one label
_TOGETHER = 0.05  # of the axes: kernels as near as this share a label
_OF_A_PASS = r"[ _](?:dgrad|wgrad|decode|prefill)$"


@stamped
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
    names = _names(ax, kernels, by_pass=isinstance(result, ServingResult))
    name_points(ax, names, kernels[["intensity", "tflops"]].to_numpy(float))
    return ax


def _names(ax: "Axes", kernels: "pd.DataFrame", by_pass: bool) -> list[Name]:
    """The longest kernels, with one label for those that lie together. A matrix is named once for
    all its passes, unless these are as far apart as prefill and decode are."""
    named = kernels.assign(text=kernels["name"].str.replace(_OF_A_PASS, "", regex=True).map(words))
    left = named.sort_values("time_s", ascending=False)
    left = left.drop_duplicates(["text", "pass"] if by_pass else "text").head(_MOST_NAMES)
    repeated, names = set(left["text"][left["text"].duplicated()]), []
    while len(left):
        points = left[["intensity", "tflops"]].to_numpy(float)
        places = (ax.transScale + ax.transLimits).transform(points)
        is_near = np.hypot(*(places - places[0]).T) < _TOGETHER
        is_near &= (left["category"] == left["category"].iloc[0]).to_numpy()
        near, left = left[is_near], left[~is_near]
        text = ", ".join(near["text"].unique()[:_MOST_TOGETHER])
        if near["pass"].nunique() == 1 and repeated.intersection(near["text"]):
            text += f" ({words(near['pass'].iloc[0])})"
        names.append(Name(text, tuple(points[0]), weight=near["time_s"].iloc[0]))
    return names
