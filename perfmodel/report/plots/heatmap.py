"""One column over a grid of two others."""

import re
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.columns import Better, direction, label, value_text
from perfmodel.report.plots import marks
from perfmodel.report.plots.rows import best, bounds, fitting, levels, numbers, usable
from perfmodel.report.stamps import stamped

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

_GREY = "#cccccc"
_MOST_WRITTEN = 8, 20  # columns, and rows of numbers, that have room for their values
_MOST_NAMES_ACROSS = 20  # in a column's width
_RATIO = re.compile(r"(?<![a-z])(speedup|slowdown|relative)(?![a-z])", re.IGNORECASE)


@stamped
def plot_heatmap(
    table: "pd.DataFrame",
    x: str,
    y: str,
    value: str = "step_time_s",
    ax: "Axes | None" = None,
    *,
    better: Better | None = None,
    ratio: bool | None = None,
    best_of: Literal["map", "row", "column"] = "map",
) -> "Axes":
    """The best `value` at each `x` and `y`. Blank cells are illegal, and grey ones do not fit.

    The best cell that fits is boxed: that of the map, or of each row or column. A `ratio` has its
    colours centred on 1; by default, a column named as a speedup, a slowdown or relative is one.
    """
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Rectangle

    if len({x, y, value}) < 3:
        raise ConfigError(f"x, y and value must be three columns, not {x}, {y} and {value}")
    if best_of not in (groups := {"map": [], "row": [y], "column": [x]}):
        raise ConfigError(f"best_of = {best_of!r}: must be 'map', 'row' or 'column'")
    if (way := direction(value, better)) is None and best_of != "map":
        raise ConfigError(f"best_of needs better='higher' or better='lower' for '{value}'")
    rows = best(usable(table, x, y, value), [x, y], value, way)
    values, fits = numbers(rows, value).to_numpy(), fitting(rows).to_numpy()
    if ratio and values.min() <= 0:
        raise ConfigError(f"ratio = True, but '{value}' has values that are not above zero")
    ratio = bool(_RATIO.search(value) and values.min() > 0) if ratio is None else ratio
    xs, ys = levels(table[x]), levels(table[y])
    ax = style.axes(ax, *_size_in(xs, ys))
    at = ys.get_indexer(rows[y]), xs.get_indexer(rows[x])
    cells, too_big = np.full((2, len(ys), len(xs)), np.nan)
    cells[at], too_big[at] = np.where(fits, values, np.nan), np.where(fits, np.nan, 1)

    grid: dict[str, Any] = {"aspect": "auto", "origin": "lower", "interpolation": "nearest"}
    coloured = values[fits] if fits.any() else values
    image = ax.imshow(cells, **_colours(coloured, way, ratio), **grid)
    ax.imshow(too_big, ListedColormap([_GREY]), **grid)
    if len(xs) <= _MOST_WRITTEN[0] and (_named(ys) or len(ys) <= _MOST_WRITTEN[1]):
        _write_values(ax, image, at, values, fits)
    winners = rows[fits].iloc[:0]
    if way and fits.any():  # rows are in order, best first
        winners = rows[fits].drop_duplicates(groups[best_of]) if groups[best_of] else rows[:1]
    for corner in zip(xs.get_indexer(winners[x]), ys.get_indexer(winners[y]), strict=True):
        box = Rectangle((corner[0] - 0.5, corner[1] - 0.5), 1, 1, fill=False, clip_on=False)
        ax.add_patch(box).set(edgecolor=style.ALERT, linewidth=1.3, zorder=4)
    _ticks(ax, x, xs, y, ys)
    ax.yaxis.set_inverted(_named(ys))  # names read downwards
    _colour_bar(ax, image, label(value), coloured if ratio else None, below=_named(ys))
    notes = [_best_note(winners, value, best_of), "grey: does not fit" * (not fits.all())]
    return style.finish(ax, label(x), label(y), "; ".join(filter(None, notes)))


def _named(values: "pd.Index") -> bool:
    return values.dtype.kind not in "iuf"


def _size_in(xs: "pd.Index", ys: "pd.Index") -> tuple[float, float]:
    """Every name gets a tick, and so needs room; numbers can be skipped."""
    wide = _named(xs) and len(xs) > _MOST_NAMES_ACROSS
    height_in = max(2.9, 1.4 + 0.11 * len(ys)) if _named(ys) else 2.5
    return style.PAGE_IN if wide else style.COLUMN_IN, height_in + 0.4 * _named(xs)


def _colours(values: Array, way: Better | None, ratio: bool) -> dict[str, Any]:
    """Bright is good; of ratios, green is good and white is 1."""
    from matplotlib.colors import LogNorm, Normalize

    turn = "_r" * (way == "lower")
    if ratio:
        reach = max(values.max(), 1 / values.min(), 1.01)
        return {"cmap": style.RATIO_MAP + turn, "norm": LogNorm(1 / reach, reach)}
    norm = LogNorm if marks.is_wide(values) else Normalize
    return {"cmap": style.COLOUR_MAP + turn, "norm": norm(values.min(), values.max())}


def _write_values(ax: "Axes", image: "AxesImage", at: Any, values: Array, fits: Array) -> None:
    for row, column, value, fit in zip(*at, values, fits, strict=True):
        dark = fit and np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.59, 0.11)) < 0.5
        ink = "white" if dark else style.INK if fit else "#555555"
        how = {"ha": "center", "va": "center", "fontsize": style.TINY_PT, "color": ink}
        style.annotate(ax, style.tick(value), (column, row), (0, 0), **how)


def _best_note(winners: "pd.DataFrame", value: str, best_of: str) -> str:
    if winners.empty:
        return ""
    if best_of != "map":
        return f"box: {best_of}'s best"
    ends = bounds(winners, value)
    found = [numbers(winners, value).iloc[0], *([] if ends is None else ends[:, 0])]
    middle, *span = (style.tick(each).replace(" ", "") for each in found)
    return f"box: best, {middle}" + f" ({marks.RANGE} {' to '.join(span)})" * bool(span)


def _ticks(ax: "Axes", x: str, xs: "pd.Index", y: str, ys: "pd.Index") -> None:
    for axis, column, values in ((ax.xaxis, x, xs), (ax.yaxis, y, ys)):
        shown = range(len(values)) if _named(values) else style.some_of(len(values), 8)
        texts = [value_text(column, each) for each in values.tolist()]
        axis.set_ticks(shown, [style.plain(texts[i], 24) for i in shown])
    if sum(len(text.get_text()) for text in ax.get_xticklabels()) > 30:
        angle = 90 if _named(xs) and len(xs) > 10 else 40
        for text in ax.get_xticklabels():
            text.set(rotation=angle, ha="right", va="center", rotation_mode="anchor")


def _colour_bar(
    ax: "Axes", image: "AxesImage", name: str, ratios: Array | None, below: bool
) -> None:
    """Beside the map, or below it where names take the width."""
    side = "bottom" if below else "right"
    bar = ax.figure.colorbar(
        image, ax=ax, location=side, pad=0.01 if below else 0.03, aspect=25, fraction=0.06
    )
    bar.set_label(style.plain(name), fontsize=style.FONT_PT)
    bar.ax.tick_params(labelsize=style.SMALL_PT, width=0.6)
    bar.ax.spines[:].set_visible(False)
    axis = bar.ax.xaxis if below else bar.ax.yaxis
    style.plain_log_ticks(bar.ax)
    if ratios is not None:  # show only the part of the scale that is used
        low, high = min(ratios.min(), 1 / 1.01), max(ratios.max(), 1.01)
        (bar.ax.set_xlim if below else bar.ax.set_ylim)(low, high)
        clear = [end for end in (low, high) if abs(np.log(end)) > 0.12 * np.log(high / low)]
        axis.set_ticks(sorted([1.0, *clear]))
        bar.minorticks_off()
    axis.set_major_formatter(lambda value, _: style.tick(value))
