"""Each rank's share of a recommender's tables."""

from typing import TYPE_CHECKING

import numpy as np

from perfmodel.arrays import GIB
from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.stamps import stamped
from perfmodel.report.summary import title
from perfmodel.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIERS = {
    "hbm": ("in HBM", "weights"),
    "cached": ("in host, cached", "kv_cache"),
    "host": ("in host", "offload"),
}


@stamped
def plot_tables(result: Result, ax: "Axes | None" = None) -> "Axes":
    """The tables' memory on each rank, by tier, and on a second axis the rank's load."""
    if (plan := result.table_plan).empty:
        raise ConfigError(f"{result.model} has no sparse tables to draw")
    copies = plan.explode("ranks").astype({"ranks": int})
    ax, ranks = style.axes(ax, height_in=2.3), result.num_devices
    edges, tops = np.arange(ranks + 1) - 0.5, np.zeros(ranks)
    for tier, (label, colour) in _TIERS.items():
        if len(own := copies[copies["tier"] == tier]):
            below, tops = tops, tops + np.bincount(own["ranks"], own["bytes"], ranks) / GIB
            ax.stairs(
                tops, edges, baseline=below, fill=True, color=style.colour(colour), label=label
            )
    ax.set(xlim=edges[[0, -1]], ylim=(0, 1.6 * tops.max()), xticks=style.some_of(ranks, 8))
    loads, right = np.bincount(copies["ranks"], copies["load"], ranks), ax.twinx()
    right.stairs(loads, edges, baseline=None, color=style.ALERT, linewidth=0.8)
    ax.plot([], [], color=style.ALERT, linewidth=0.8, label="load")
    style.axes(right).spines["right"].set_visible(True)
    right.set_ylim(0, 1.1 * loads.max())
    style.finish(right, "", "load over the mean rank's")
    style.legend_below(ax, 3)
    return style.finish(ax, "rank", "tables and their state (GiB)", title(result))
