"""Designs against a baseline, with the range of each ratio: the error that they share cancels."""

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.columns import label
from perfmodel.report.formatting import odds
from perfmodel.report.plots import marks
from perfmodel.report.stamps import stamped
from perfmodel.results.chances import against
from perfmodel.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAME_WIDTH = 24


@stamped
def plot_ratio(
    results: Mapping[Any, Result],
    by: str = "step_time_s",
    ax: "Axes | None" = None,
    *,
    x: str = "",
) -> "Axes":
    """Each result's `by` over the first's, with the 80% range of that ratio.

    Results with names get a row each. Those with numbers for keys, such as a NIC's rate, get a
    line in a band, and `x` says what the numbers are.
    """
    if not isinstance(results, Mapping) or len(results) < 2:
        raise ConfigError("plot_ratio takes a dict of two or more results, the baseline first")
    keys, (first, *others) = list(results), results.values()
    found = np.array([(1, 1, 1, np.nan), *(against(each, first, by) for each in others)])
    measure = f"{label(by).partition(' (')[0]}, over that"
    if all(isinstance(key, Real) for key in keys):
        ax = _line(style.axes(ax, height_in=2.3), np.array(keys, float), found)
        note = f"shaded: {marks.RANGE} of the ratio"
        return style.finish(ax, label(x), f"{measure} at {keys[0]:,g}", note, "both")
    ax = _rows(style.axes(ax, height_in=0.9 + 0.3 * len(others)), keys[1:], found[1:])
    note = f"bars: {marks.RANGE}; %: chance to win"
    return style.finish(ax, f"{measure} of {style.plain(keys[0], _NAME_WIDTH)}", "", note, "x")


def _line(ax: "Axes", xs: Array, found: Array) -> "Axes":
    order, paint = np.argsort(xs), style.series(0)
    ratios, lows, highs, _ = found[order].T
    ax.axhline(1, color=style.INK, linewidth=0.6, linestyle=":")
    ax.fill_between(xs[order], lows, highs, color=paint["color"], alpha=0.18, linewidth=0)
    ax.plot(xs[order], ratios, **paint)
    marks.scale(ax, xs, np.append(lows, highs))
    return ax


def _rows(ax: "Axes", names: list[Any], found: Array) -> "Axes":
    ratios, lows, highs, chances = found.T
    places, paint = np.arange(len(names)), style.series(0, linewidth=0)
    ax.axvline(1, color=style.INK, linewidth=0.6, linestyle=":")
    ax.hlines(places, lows, highs, color=paint["color"], linewidth=1.2)
    ax.plot(ratios, places, **paint)
    for place, high, chance in zip(places.tolist(), highs, chances, strict=True):
        style.annotate(ax, odds(chance), (high, place), (3, 0), va="center", fontsize=style.TINY_PT)
    ax.set_yticks(places, [style.wrapped(name, _NAME_WIDTH) for name in names])
    ax.tick_params(axis="y", length=0)
    least, most = min(lows.min(), 1), max(highs.max(), 1)
    room = most - least
    ax.set(xlim=(least - 0.05 * room, most + 0.2 * room), ylim=(len(names) - 0.5, -0.5))
    return ax
