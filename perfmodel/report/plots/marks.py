"""Ranges and scales, as the figures of tables draw them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.report import style
from perfmodel.report.plots.rows import bounds, numbers

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

RANGE = "80% range"
_MOST_BARS = 15  # on one line; more run together, and are drawn as a band


def band(
    ax: "Axes", rows: "pd.DataFrame", x: str, y: str, colour: str, alpha: float = 0.18
) -> bool:
    """Shade the range of `y` along a line, and bar that of `x`. Says whether there was any."""
    if len(rows) == 1:
        return bars(ax, rows, x, y, colour)
    if (ends := bounds(rows, y)) is not None:
        ax.fill_between(numbers(rows, x), ends[0], ends[1], color=colour, alpha=alpha, linewidth=0)
    if (across := bounds(rows, x)) is not None:
        if len(rows) > _MOST_BARS and ends is None:
            ax.fill_betweenx(numbers(rows, y), *across, color=colour, alpha=alpha, linewidth=0)
        else:
            ax.hlines(numbers(rows, y), across[0], across[1], color=colour, alpha=0.5, lw=0.6)
    return ends is not None or across is not None


def bars(ax: "Axes", rows: "pd.DataFrame", x: str, y: str, colour: str) -> bool:
    """A bar through each point for each of its ranges. Says whether there was any."""
    paint: dict[str, Any] = {"color": colour, "alpha": 0.5, "linewidth": 0.6}
    if (ends := bounds(rows, y)) is not None:
        ax.vlines(numbers(rows, x), ends[0], ends[1], **paint)
    if (across := bounds(rows, x)) is not None:
        ax.hlines(numbers(rows, y), across[0], across[1], **paint)
    return ends is not None or across is not None


def ranges(ax: "Axes", rows: "pd.DataFrame", x: str, y: str, colour: str) -> bool:
    """Bars where the points are few, and a band where they are many."""
    return (bars if len(rows) <= _MOST_BARS else band)(ax, rows, x, y, colour)


def is_wide(values: Any) -> bool:
    return bool(0 < 16 * np.min(values) <= np.max(values))


def scale(ax: "Axes", xs: Any, ys: Any) -> None:
    """Make each axis logarithmic if its values span a wide range."""
    for axis, set_scale, values in ((ax.xaxis, ax.set_xscale, xs), (ax.yaxis, ax.set_yscale, ys)):
        if is_wide(values):
            set_scale("log")
        elif np.max(values) >= 1e4:
            style.short_ticks(axis)
            if np.ptp(values) < 0.05 * np.max(values):  # its ticks may be long
                ax.locator_params("x" if axis is ax.xaxis else "y", nbins=3)
    style.plain_log_ticks(ax)
