"""Where one step's time and memory go: by category, by stage and by kernel."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import GIB
from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.formatting import number, part_name, time_unit
from perfmodel.report.summary import title
from perfmodel.results.result import Result, ServingResult

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_VISIBLE_SHARE = 0.002  # of the tallest bar; a smaller part gets no entry in the legend
_PAIR_SPACING = 2.5


def plot_breakdown(results: Result | Mapping[str, Result], ax: "Axes | None" = None) -> "Axes":
    """Each operation's time added up, beside the step that overlap makes of it.

    Give a mapping from labels to results to set several side by side.
    """
    named = {"": results} if isinstance(results, Result) else dict(results)
    if not named:
        raise ConfigError("plot_breakdown needs at least one result")
    ax = style.axes(ax, min(style.COLUMN_IN + 1.1 * (len(named) - 1), 2 * style.PAGE_IN))
    bars = [parts for each in named.values() for parts in (each.serialized_s, each.breakdown_s)]
    totals = np.array([sum(parts.values()) for parts in bars])
    size, unit = time_unit(totals.max())
    places = np.add.outer(_PAIR_SPACING * np.arange(len(named)), [0, 1]).ravel()
    domains = {name for each in named.values() for name in each.domains}

    entries: dict[str, Artist] = {}
    tops = np.zeros(len(bars))
    for name in style.in_order(name for parts in bars for name in parts):
        heights = np.array([parts.get(name, 0.0) for parts in bars]) / size
        drawn = ax.bar(places, heights, 0.8, tops, **style.fill(name, hatched=name in domains))
        tops += heights
        if heights.max() * size >= _VISIBLE_SHARE * totals.max():
            entries[part_name(name, domains)] = drawn[0]
    for place, top in zip(places, tops, strict=True):
        style.annotate(ax, number(top), (place, top), (0, 2), ha="center", va="bottom")
    ax.set_ylim(0, tops.max() * 1.08)
    style.legend(ax, dict(reversed(entries.items())))
    if isinstance(results, Result):
        ax.set_xticks(places, ["serialized", "overlapped"])
        return style.finish(ax, "", f"time per step ({unit})", title(results), "y")
    _label_pairs(ax, places.tolist(), list(named))
    return style.finish(ax, "", f"time per step ({unit})", grid="y")


def _label_pairs(ax: "Axes", places: list[float], labels: list[str]) -> None:
    ax.set_xticks(places, ["serial-\nized", "over-\nlapped"] * len(labels), minor=True)
    names = [textwrap.fill(style.plain(label), 18) for label in labels]
    ax.set_xticks([place + 0.5 for place in places[::2]], names)
    ax.tick_params(axis="x", which="major", length=0, pad=24, labelsize=style.FONT_PT)


def plot_memory(result: Result, ax: "Axes | None" = None) -> "Axes":
    """One GPU's peak memory in each pipeline stage, against its capacity."""
    stages = [stage.memory_bytes for stage in result.stages]
    ax = style.axes(ax, style.COLUMN_IN if len(stages) <= 24 else style.PAGE_IN)
    capacity = result.capacity_bytes / GIB
    highest = max(capacity, result.peak_memory_bytes / GIB)
    entries: dict[str, Artist] = {}
    tops = np.zeros(len(stages))
    for name in stages[0]:
        heights = np.array([stage[name] for stage in stages]) / GIB
        drawn = ax.bar(range(len(stages)), heights, 0.8, tops, **style.fill(name))
        tops += heights
        if heights.max() >= _VISIBLE_SHARE * highest:
            entries[name.replace("_", " ").replace("kv", "KV")] = drawn[0]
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
    style.legend(ax, dict(reversed(entries.items())))
    heading = f"{title(result)}: {used:,.1f} GiB, {result.verdict}"
    return style.finish(ax, "pipeline stage", "memory per GPU (GiB)", heading, "y")


def plot_roofline(result: Result, ax: "Axes | None" = None) -> "Axes":
    """Each kernel under the GPU's roof. A marker's area grows with its share of the step."""
    ax = style.axes(ax)
    gpu, table = result.details.system.gpu, result.operations
    kernels = table[(table["flops"] > 0) & (table["bytes"] > 0)]
    kernels = kernels.assign(
        intensity=kernels["flops"] / kernels["bytes"],
        tflops=kernels["flops"] / kernels["each_s"] / 1e12,
        area=6 + 250 * kernels["time_s"] / kernels["time_s"].sum(),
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
        entries[name] = ax.scatter([], [], 25, **paint)
    ax.set(xscale="log", yscale="log", xlim=corners[[0, -1]])
    rates = [*roof, *kernels["tflops"]]
    ax.set_ylim(min(*rates, roof[-1] / 10) / 1.5, max(rates) * 1.5)
    style.plain_log_ticks(ax)
    style.legend(ax, entries, beside=False)
    return style.finish(ax, "intensity (FLOP/byte)", "rate (TFLOP/s)", title(result), "both")
