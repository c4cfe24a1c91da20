"""Predictions against measurements."""

from typing import TYPE_CHECKING

import numpy as np

from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.formatting import shorten
from perfmodel.report.plots import marks
from perfmodel.report.plots.rows import extent, numbers, usable
from perfmodel.report.stamps import stamped

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOST_WITH_BARS = 100
_SAMPLES = {None: "", True: "In-sample: ", False: "Held out: "}


@stamped
def plot_accuracy(
    table: "pd.DataFrame",
    ax: "Axes | None" = None,
    *,
    unit: str = "s",
    in_sample: bool | None = None,
) -> "Axes":
    """The columns `predicted` against `measured`, by `family`, with a band of 20% either way.

    `in_sample` says whether the constants were fitted to these runs, and the title repeats it.
    """
    if in_sample not in (None, True, False):
        raise ConfigError(f"in_sample = {in_sample!r}: must be True, False or None")
    rows = usable(table, "family", "measured", "predicted")
    rows = rows[(numbers(rows, "measured") > 0) & (numbers(rows, "predicted") > 0)]
    if rows.empty:
        raise ConfigError("no row has a measured and a predicted value above zero")
    families = list(rows.groupby("family", sort=False, observed=True))
    errors = [(runs["predicted"] / runs["measured"] - 1).abs().mean() for _, runs in families]
    series = [
        (f"{shorten(str(family), 40)} {error:.0%}", runs)
        for (family, runs), error in zip(families, errors, strict=True)
    ]
    if len(series) > style.MOST_SERIES:  # too many to tell apart
        series = [(f"all {len(series):,} families", rows)]
    ax = style.axes(ax, height_in=2.9)
    for index, (name, runs) in enumerate(series):
        paint = style.series(index, markeredgewidth=0, markersize=4, alpha=0.8, linestyle="")
        ax.plot(runs["measured"], runs["predicted"], label=style.shown(name), **paint)
        if len(rows) <= _MOST_WITH_BARS:
            marks.bars(ax, runs, "measured", "predicted", paint["color"])
    values = np.append(extent(rows, "measured"), extent(rows, "predicted"))
    ends = np.array([values.min() / 1.6, values.max() * 1.6])
    ax.fill_between(ends, 0.8 * ends, 1.2 * ends, color=style.GRID, linewidth=0, zorder=0)
    ax.plot(ends, ends, color=style.INK, linewidth=0.5, zorder=1)
    ax.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    style.annotate(ax, "shaded: within 20%", (ends[1], ends[0]), (-3, 4), ha="right")
    style.plain_log_ticks(ax)
    style.legend_below(ax, title="family, and its mean error")
    heading = f"{len(rows):,} runs; family mean error {np.mean(errors):.1%}"
    return style.finish(
        ax, f"measured ({unit})", f"predicted ({unit})", _SAMPLES[in_sample] + heading
    )
