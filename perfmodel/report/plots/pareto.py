"""The rows that no other beats on two counts."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError
from perfmodel.explore.pareto import pareto
from perfmodel.report import style
from perfmodel.report.columns import Better, direction, label, setting
from perfmodel.report.plots import marks
from perfmodel.report.plots.names import Name, name_points
from perfmodel.report.plots.rows import (
    extent,
    fitting,
    key_title,
    listed,
    numbers,
    split,
    telling,
    usable,
)
from perfmodel.report.stamps import stamped

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOST_POINTS = 5000  # behind a front; more only darken the cloud
_MOST_NAMES = 8
_MOST_RINGS = 20  # on the joint front; more would hide the points that they ring
_MOST_KEYS = 3  # in a name that the caller did not choose
_MOST_RANGED = 6  # series; of more, only the joint front shows its ranges
_MARGIN = 0.14  # of the front's span, on each side


@stamped
def plot_pareto(
    table: "pd.DataFrame",
    x: str,
    y: str,
    ax: "Axes | None" = None,
    *,
    by: str | None = None,
    labels: str | Sequence[str] | None = (),
    better: Better | tuple[Better | None, Better | None] | None = None,
) -> "Axes":
    """The rows that fit and that none beats in both `x` and `y`, with the others in grey. With
    `by`, each value's own front is drawn too.

    `labels` are the columns that name the front's points: by default the inputs that differ, and
    with None, none. `better` is the direction of `y`, or a pair for `x` and `y`.
    """
    import pandas as pd

    named = listed(labels or ())
    rows = usable(table, x, y, by, *named)
    ways = _directions(x, y, better)
    if (rows := rows[fitting(rows)]).empty:
        raise ConfigError("no row of the table fits in memory, so there is no front")
    front = _front(rows, ways)
    fronts = [(name, _front(own, ways)) for name, own in split(rows, by)]
    ax = style.axes(ax, height_in=2.5)
    cloud = rows.iloc[:: 1 + len(rows) // _MOST_POINTS]
    points = numbers(cloud, x), numbers(cloud, y)
    ax.scatter(*points, 6, color=style.MUTED, alpha=0.5, linewidth=0, rasterized=len(cloud) > 1000)
    few = len(fronts) <= _MOST_RANGED
    ranged = not few and marks.ranges(ax, front, x, y, style.INK)
    for index, (name, own) in enumerate(fronts):
        paint = style.series(index, **style.thinned(len(fronts)))
        ax.plot(numbers(own, x), numbers(own, y), label=name, **paint)
        ranged |= few and marks.ranges(ax, own, x, y, paint["color"])
    if by:
        joint = numbers(front, x), numbers(front, y)
        line = "o-" if len(front) <= _MOST_RINGS else "-"
        ax.plot(*joint, line, color=style.INK, lw=1.1, mfc="none", ms=6.5, mew=0.7, label="front")
    drawn = pd.concat([own for _, own in fronts])
    _frame(ax, extent(drawn, x), extent(drawn, y))
    style.legend_below(ax, title=key_title(rows, by))
    style.finish(ax, label(x), label(y), f"with the {marks.RANGE}" * ranged, "both")
    if labels is not None:
        if not named and (named := telling(front, (x, y))[:_MOST_KEYS]) == [by]:
            named = []  # the legend says as much
        name_points(ax, _names(ax, front, x, y, named))
    return ax


def _directions(
    x: str, y: str, better: Better | tuple[Better | None, Better | None] | None
) -> dict[str, Better]:
    given = tuple(better) if isinstance(better, tuple | list) else (None, better)
    if len(given) != 2:
        raise ConfigError(f"better = {better!r}: give one direction for y, or a pair for x and y")
    ways = {}
    for column, asked in zip((x, y), given, strict=True):
        if (way := direction(column, asked)) is None:
            how = "pass a pair for x and y, such as better=('lower', 'higher')"
            warnings.warn(
                f"'{column}' has no known direction, so lower is taken; {how}", stacklevel=3
            )
        ways[column] = way or "lower"
    return ways


def _front(rows: "pd.DataFrame", ways: dict[str, Better]) -> "pd.DataFrame":
    lower, higher = ([key for key in ways if ways[key] == way] for way in ("lower", "higher"))
    return pareto(rows, lower, higher)


def _frame(ax: "Axes", xs: Array, ys: Array) -> None:
    """Fit the axes to the fronts: rows far behind them would squeeze them into a corner."""
    marks.scale(ax, xs, ys)
    for values, set_limits in ((xs, ax.set_xlim), (ys, ax.set_ylim)):
        low, high = values.min(), values.max()
        if marks.is_wide(values):
            room = (high / low) ** _MARGIN
            set_limits(low / room, high * room)
        else:
            room = _MARGIN * ((high - low) or abs(high) or 1)
            set_limits(max(low - room, 0) if low > 0 else low - room, high + room)
    style.plain_log_ticks(ax)


def _names(ax: "Axes", front: "pd.DataFrame", x: str, y: str, columns: list[str]) -> list[Name]:
    """Distinct names, for points spread along the front. Its two ends are placed first."""
    if not columns:
        return []
    records = front[columns].to_dict("records")
    texts = [", ".join(setting(str(key), value) for key, value in r.items()) for r in records]
    points, last = np.column_stack([numbers(front, x), numbers(front, y)]), len(front) - 1
    firsts = {texts[index]: index for index in (*range(last, -1, -1), last, 0)}
    chosen = np.sort(list(firsts.values()))
    if len(chosen) > _MOST_NAMES:
        places = (ax.transScale + ax.transLimits).transform(points[chosen])
        along = np.append(0, np.hypot(*np.diff(places, axis=0).T).cumsum())
        chosen = chosen[np.unique(along.searchsorted(np.linspace(0, along[-1], _MOST_NAMES)))]
    return [Name(texts[i], tuple(points[i]), weight=i in (0, last)) for i in chosen.tolist()]
