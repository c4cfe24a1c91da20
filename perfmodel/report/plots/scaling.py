"""One column against another, a line for each design."""

from typing import TYPE_CHECKING

import numpy as np

from perfmodel.arrays import Array
from perfmodel.report import style
from perfmodel.report.columns import Better, direction, distinct_texts, label
from perfmodel.report.plots import marks
from perfmodel.report.plots.rows import best, extent, fitting, key_title, numbers, split, usable
from perfmodel.report.stamps import stamped

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_CHARACTERS_ACROSS = 42  # of a tick's size, under a column's axes


@stamped
def plot_scaling(
    table: "pd.DataFrame",
    x: str = "system.num_devices",
    y: str = "samples_per_s",
    ax: "Axes | None" = None,
    *,
    by: str | None = None,
    better: Better | None = None,
) -> "Axes":
    """The best `y` at each `x`, a line for each value of `by`. Hollow markers do not fit.

    `better` says which `y` is best, for a column of your own. A throughput against devices also
    gets the line of perfect scaling.
    """
    rows = best(usable(table, x, y, by), [x, *([by] if by else [])], y, direction(y, better))
    ticks, lines = np.unique(numbers(rows, x)), split(rows.sort_index(), by)
    ax = style.axes(ax, height_in=2.3)
    slopes, ranged = [], False
    for index, (name, own) in enumerate(lines):
        own = own.sort_values(x)
        xs, ys, fits = numbers(own, x), numbers(own, y), fitting(own)
        paint = style.series(index, **style.thinned(len(lines)))
        ax.plot(xs, ys, label=name, **paint)
        ax.plot(xs[~fits], ys[~fits], **style.series(index, linewidth=0, mfc="white", zorder=3))
        ranged |= marks.band(ax, own, x, y, paint["color"], min(0.18, 1.5 / len(lines)))
        slopes.append(ys.iloc[0] / (xs.iloc[0] or 1))
    if not fitting(rows).all():
        ax.plot([], [], "o", color=style.INK, mfc="white", markersize=3.5, label="does not fit")
    if x.endswith("num_devices") and y.endswith("_per_s"):
        ax.plot(ticks, max(slopes) * ticks, ":", color=style.INK, lw=0.8, label="linear", zorder=1)
    marks.scale(ax, ticks, extent(rows, y))
    _mark_values(ax, ticks)
    style.legend_below(ax, title=key_title(rows, by))
    return style.finish(ax, label(x), label(y), f"shaded: {marks.RANGE}" * ranged, "both")


def _mark_values(ax: "Axes", values: Array) -> None:
    """Put the ticks at the values, or at every second or fourth, if their labels have room."""
    if not 0 < len(values) <= 16:
        return
    places, texts = ax.xaxis.get_transform().transform(values), distinct_texts("", values.tolist())
    room = np.ptp(places) * (max(map(len, texts)) + 1) / _CHARACTERS_ACROSS
    for step in (1, 2, 4):
        if (step == 1 or len(values) > 2 * step) and (np.diff(places[::step]) > room).all():
            ax.set_xticks(values[::step], texts[::step])
            ax.set_xticks([], minor=True)
            return
