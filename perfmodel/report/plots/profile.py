"""A profiled step, alone or beside its prediction."""

from typing import TYPE_CHECKING

import numpy as np

from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.formatting import number, time_unit
from perfmodel.report.stamps import stamped

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from perfmodel.profiles.profile import Profile


@stamped
def plot_profile(profile: "Profile | pd.DataFrame", ax: "Axes | None" = None) -> "Axes":
    """A bar for each part of a profile's step, or a pair for each row of its `compare`."""
    from perfmodel.profiles.profile import Profile

    if isinstance(profile, Profile):
        table, heading = profile.parts.rename(columns={"time_s": "measured_s"}), profile.title
    elif {"part", "measured_s", "predicted_s"} <= set(getattr(profile, "columns", ())):
        table = profile[profile["part"] != "step"]
        largest = (table["measured_s"] - table["predicted_s"]).abs().idxmax()
        heading = f"largest gap: {table['part'][largest]}"
    else:
        raise ConfigError("plot_profile takes a profile, or the table of its compare")
    columns = [name for name in ("measured_s", "predicted_s") if name in table]
    size, unit = time_unit(table[columns].to_numpy().max())
    ax = style.axes(ax, height_in=0.8 + (0.12 + 0.11 * len(columns)) * len(table))
    rows, height = np.arange(len(table)), 0.8 / len(columns)
    for index, name in enumerate(columns):
        places, times = rows - 0.4 + (index + 0.5) * height, table[name].to_numpy() / size
        label = f"{name[:-2]}: {number(times.sum())} {unit}"
        ax.barh(places, times, height, color=(style.SERIES[0], style.MUTED)[index], label=label)
        for time, place in zip(times, places, strict=True):
            text = number(time, 3)
            style.annotate(ax, text, (time, place), (2, 0), va="center", fontsize=style.TINY_PT)
    ax.set_yticks(rows, [style.wrapped(name, 14) for name in table["part"]])
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(0, ax.get_xlim()[1] * 1.1), ylim=(len(table) - 0.5, -0.5))
    style.legend_below(ax)
    return style.finish(ax, f"time per step ({unit})", "", heading, "x")
