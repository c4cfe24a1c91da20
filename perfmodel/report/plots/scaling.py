"""One column against another, a line for each design."""

from typing import TYPE_CHECKING

import numpy as np

from perfmodel.report import style
from perfmodel.report.columns import Better, direction, label, value_text
from perfmodel.report.plots import marks
from perfmodel.report.plots.rows import best, extent, fitting, key_title, numbers, split, usable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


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
    places = ax.xaxis.get_transform().transform(ticks)
    if len(ticks) <= 16 and (np.diff(places) > np.ptp(places) / 20).all():  # else labels collide
        shown = ticks[style.some_of(len(ticks), 7)]
        ax.set_xticks(shown, [value_text("", v) if v < 1e5 else style.tick(v) for v in shown])
        ax.set_xticks([], minor=True)
    style.legend_below(ax, title=key_title(rows, by))
    return style.finish(ax, label(x), label(y), f"shaded: {marks.RANGE}" * ranged, "both")
