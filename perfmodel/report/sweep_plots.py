"""Figures of many results: the tables of `sweep`, `search`, `serve` and `validate`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.errors import ConfigError
from perfmodel.explore.pareto import pareto
from perfmodel.report import style
from perfmodel.report.columns import fitting, label, more_is_better, numbers, usable
from perfmodel.report.formatting import shorten

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOST_SERIES = 12  # in a legend
_MOST_INSIDE = 5  # a longer legend stands beside the axes
_LEGEND_IN = 1.3  # the width that it adds
_MOST_HATCHED = 2500  # cells; in a finer map, those that do not fit are paled
_MOST_LABELS = 8  # beside points
_MOST_CELLS = 120  # with their values written in
_MOST_POINTS = 5000  # behind a front; more only darken the cloud
_REACH = 2.5  # how many times worse than a front's worst a row may be, and still be drawn


def plot_scaling(
    table: "pd.DataFrame",
    x: str = "system.num_devices",
    y: str = "samples_per_s",
    ax: "Axes | None" = None,
    *,
    by: str | None = None,
) -> "Axes":
    """The best `y` at each `x`, a line for each value of `by`. Hollow markers do not fit.

    A throughput against devices also gets the line of perfect scaling.
    """
    rows = usable(table, x, y, by)
    crowded = by is not None and rows[by].nunique() > _MOST_INSIDE
    ax = style.axes(ax, style.COLUMN_IN + _LEGEND_IN * crowded)
    firsts = []
    for index, (name, series) in enumerate(_series(rows, by)):
        best = _best(series, [x], y).sort_values(x)
        xs, ys, fits = numbers(best, x), numbers(best, y), fitting(best)
        ax.plot(xs, ys, label=name, **style.series(index))
        ax.plot(xs[~fits], ys[~fits], **style.series(index, linewidth=0, markerfacecolor="white"))
        firsts.append((xs.iloc[0], ys.iloc[0]))
    if not fitting(_best(rows, [x, *([by] if by else [])], y)).all():
        ax.plot([], [], "o", color=style.INK, mfc="white", markersize=3.5, label="does not fit")
    ticks = np.unique(numbers(rows, x))
    if x.endswith("num_devices") and y.endswith("_per_s"):
        slope = max(first_y / first_x for first_x, first_y in firsts)
        ax.plot(ticks, slope * ticks, ":", color=style.INK, linewidth=0.8, label="linear", zorder=1)
    _scale(ax, ticks, numbers(rows, y))
    if len(ticks) <= 16:
        shown = ticks[style.some_of(len(ticks), 7)]
        ax.set_xticks(shown, [_value(each) for each in shown])
        ax.set_xticks([], minor=True)
    style.legend(ax, beside=crowded)
    return style.finish(ax, label(x), label(y), grid="both")


def plot_pareto(
    table: "pd.DataFrame",
    x: str,
    y: str,
    ax: "Axes | None" = None,
    *,
    by: str | None = None,
    labels: str | Sequence[str] = (),
) -> "Axes":
    """The rows that fit, and those that none beats in both `x` and `y`: a front for each `by`.

    Rates and MFU are better high, all else low. `labels` names columns to write along the front.
    """
    named = [labels] if isinstance(labels, str) else list(labels)
    rows = usable(table, x, y, by, *named)
    if (rows := rows[fitting(rows)]).empty:
        raise ConfigError("no row of the table fits in memory, so there is no front")
    crowded = by is not None and rows[by].nunique() > _MOST_INSIDE
    ax = style.axes(ax, style.COLUMN_IN + _LEGEND_IN * crowded)
    fronts = {name: _front(series, x, y) for name, series in _series(rows, by)}
    for key in (x, y):  # rows far behind every front would squeeze the fronts into a corner
        reach = np.concatenate([front[key] for front in fronts.values()])
        rows = rows[rows[key].between(reach.min() / _REACH, reach.max() * _REACH)]
    cloud = rows.iloc[:: 1 + len(rows) // _MOST_POINTS]
    points = numbers(cloud, x), numbers(cloud, y)
    ax.scatter(*points, 7, color=style.MUTED, linewidth=0, rasterized=len(cloud) > 1000)
    for index, (name, front) in enumerate(fronts.items()):
        ax.plot(numbers(front, x), numbers(front, y), label=name, **style.series(index))
    _scale(ax, numbers(rows, x), numbers(rows, y))
    ax.margins(0.12 if named else 0.05)
    for front in fronts.values() if named else ():
        _label_points(ax, front, x, y, named)
    style.legend(ax, beside=crowded)
    return style.finish(ax, label(x), label(y), grid="both")


def _front(rows: "pd.DataFrame", x: str, y: str) -> "pd.DataFrame":
    higher = [key for key in (x, y) if more_is_better(key)]
    return pareto(rows, [key for key in (x, y) if key not in higher], higher)


def _label_points(ax: "Axes", front: "pd.DataFrame", x: str, y: str, columns: list[str]) -> None:
    """Label the points that stand clear of the last one labelled."""
    ax.autoscale_view()
    points = np.column_stack([numbers(front, x), numbers(front, y)])
    places = (ax.transScale + ax.transLimits).transform(points)
    last = np.full(2, np.inf)
    for point, place, row in zip(points, places, front[columns].to_dict("records"), strict=True):
        if abs(place - last)[1] < 0.5 / _MOST_LABELS and abs(place - last)[0] < 0.4:
            continue
        words = (_named(key, value) for key, value in row.items())
        side = -1 if place[0] > 0.7 else 1
        how = {"ha": "left" if side > 0 else "right", "fontsize": style.SMALL_PT - 1}
        paper = {"fc": "white", "alpha": 0.8, "lw": 0, "pad": 0.6}
        offset = 5 * side, 3 if more_is_better(y) else -7
        style.annotate(ax, ", ".join(words), tuple(point), offset, bbox=paper, **how)
        last = place


def plot_heatmap(
    table: "pd.DataFrame", x: str, y: str, value: str = "step_time_s", ax: "Axes | None" = None
) -> "Axes":
    """The best `value` at each `x` and `y`. Blank cells are illegal; hatched ones do not fit."""
    from matplotlib.patches import Rectangle

    if len({x, y, value}) < 3:
        raise ConfigError(f"x, y and value must be three columns, not {x}, {y} and {value}")
    best = _best(usable(table, x, y, value), [x, y], value)
    xs, ys = (_levels(table[key]) for key in (x, y))
    named_x, named_y = (levels.dtype.kind == "O" for levels in (xs, ys))  # names need room
    ax = style.axes(ax, style.COLUMN_IN + _LEGEND_IN * named_y, 2.6 + 0.4 * named_x)
    at = ys.get_indexer(best[y]), xs.get_indexer(best[x])
    cells, too_big = np.full((len(ys), len(xs)), np.nan), np.zeros((len(ys), len(xs)), bool)
    cells[at], too_big[at] = numbers(best, value), ~fitting(best)
    colours = style.COLOUR_MAP + ("" if more_is_better(value) else "_r")  # bright is good
    norm = "log" if _is_wide(cells[at]) else "linear"
    image = ax.imshow(cells, colours, norm, aspect="auto", origin="lower", interpolation="nearest")
    for row, column in np.argwhere(too_big) if cells.size <= _MOST_HATCHED else ():
        corner, ink = (column - 0.5, row - 0.5), _ink_on(image.cmap(image.norm(cells[row, column])))
        ax.add_patch(Rectangle(corner, 1, 1, fill=False, hatch="///", ec=(ink, 0.5), lw=0))
    if cells.size > _MOST_HATCHED:
        image.set_alpha(np.where(too_big, 0.3, 1.0))
    if cells.size <= _MOST_CELLS and len(xs) <= 8:
        for row, column in zip(*at, strict=True):
            paint = image.cmap(image.norm(cells[row, column]))
            how: dict[str, Any] = {"color": _ink_on(paint)}
            how |= {"ha": "center", "va": "center", "fontsize": style.SMALL_PT - 1}
            how |= {"bbox": {"fc": paint, "lw": 0, "pad": 0.8}}
            style.annotate(ax, style.tick(cells[row, column]), (column, row), (0, 0), **how)
    for axis, levels in ((ax.xaxis, xs), (ax.yaxis, ys)):
        shown = style.some_of(len(levels), 8 if levels.dtype.kind in "iuf" else 16)
        axis.set_ticks(shown, [style.plain(_value(levels[i]), 24) for i in shown])
    if sum(len(text.get_text()) for text in ax.get_xticklabels()) > 30:
        for text in ax.get_xticklabels():
            text.set(rotation=40, ha="right", rotation_mode="anchor")
    _colour_bar(ax, image, label(value))
    marked = "hatched" if cells.size <= _MOST_HATCHED else "pale"
    return style.finish(ax, label(x), label(y), f"{marked}: does not fit" * bool(too_big.any()))


def _ink_on(paint: Any) -> str:
    return "white" if sum(paint[:3]) < 1.5 else style.INK


def _levels(column: "pd.Series") -> "pd.Index":
    """A column's distinct values: numbers in order, and names as they come."""
    import pandas as pd

    levels = pd.Index(column.dropna().unique())
    return levels.sort_values() if levels.dtype.kind in "iuf" else levels


def _colour_bar(ax: "Axes", image: Any, name: str) -> None:
    bar = ax.figure.colorbar(image, ax=ax, pad=0.03)
    bar.set_label(style.plain(name), fontsize=style.FONT_PT)
    bar.ax.tick_params(labelsize=style.SMALL_PT, width=0.6)
    bar.ax.spines[:].set_visible(False)
    bar.ax.yaxis.set_major_formatter(lambda value, _: style.tick(value))
    style.plain_log_ticks(bar.ax)


def plot_accuracy(table: "pd.DataFrame", ax: "Axes | None" = None, *, unit: str = "s") -> "Axes":
    """The columns `predicted` against `measured`, by `family`, with a band of 20% either way."""
    rows = usable(table, "family", "measured", "predicted")
    rows = rows[(numbers(rows, "measured") > 0) & (numbers(rows, "predicted") > 0)]
    if rows.empty:
        raise ConfigError("no row has a measured and a predicted value above zero")
    families = list(rows.groupby("family", sort=False, observed=True))
    listed = len(families) <= 2 * _MOST_SERIES
    ax = style.axes(ax, style.COLUMN_IN + _LEGEND_IN * listed, 3.2)
    errors, entries = [], {}
    for index, (family, runs) in enumerate(families):
        measured, predicted = numbers(runs, "measured"), numbers(runs, "predicted")
        errors.append((predicted / measured - 1).abs().mean())
        paint = style.series(index, markeredgewidth=0, alpha=0.8)
        name = f"{shorten(str(family), 24)} {errors[-1]:.0%}"
        entries[name] = ax.plot(measured, predicted, linestyle="", **paint)[0]
    values = rows[["measured", "predicted"]].to_numpy(float)
    ends = np.array([values.min() / 1.6, values.max() * 1.6])
    ax.fill_between(ends, 0.8 * ends, 1.2 * ends, color=style.GRID, linewidth=0, zorder=0)
    ax.plot(ends, ends, color=style.INK, linewidth=0.5, zorder=1)
    ax.set(xscale="log", yscale="log", xlim=ends, ylim=ends, box_aspect=1)
    style.plain_log_ticks(ax)
    style.legend(ax, entries if listed else {})
    heading = f"{len(rows):,} runs; mean error over families {np.mean(errors):.1%}"
    return style.finish(ax, f"measured ({unit})", f"predicted ({unit})", heading)


def _series(rows: "pd.DataFrame", by: str | None) -> Iterator[tuple[str | None, "pd.DataFrame"]]:
    """The rows of each value of `by`, with its entry in a legend."""
    if by is None:
        yield None, rows
        return
    if (count := rows[by].nunique()) > _MOST_SERIES:
        raise ConfigError(f"by = '{by}' has {count} values; keep {_MOST_SERIES} or fewer")
    for value in _levels(rows[by]):
        yield style.shown(_named(by, value)), rows[rows[by] == value]


def _best(rows: "pd.DataFrame", keys: list[str], column: str) -> "pd.DataFrame":
    """For each value of some keys, the best row; one that fits, if any does."""
    costs = numbers(rows, column) * (-1 if more_is_better(column) else 1)
    return rows.iloc[np.lexsort((costs, ~fitting(rows)))].drop_duplicates(keys)


def _is_wide(values: Any) -> bool:
    return bool(0 < 16 * np.min(values) <= np.max(values))


def _scale(ax: "Axes", xs: Any, ys: Any) -> None:
    """Make each axis logarithmic if its values span a wide range."""
    for axis, set_scale, values in ((ax.xaxis, ax.set_xscale, xs), (ax.yaxis, ax.set_yscale, ys)):
        if _is_wide(values):
            set_scale("log")
        elif np.max(values) >= 1e4:
            axis.set_major_formatter(lambda value, _: style.tick(value))
    style.plain_log_ticks(ax)


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() or abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def _named(column: str, value: Any) -> str:
    """A name speaks for itself; a number needs its column's."""
    if isinstance(value, str):
        return value
    key = column.rpartition(".")[2]
    return f"{int(value):,} GPUs" if key == "num_devices" else f"{key} {_value(value)}"
