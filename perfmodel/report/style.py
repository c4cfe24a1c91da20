"""The one style of every figure. It is set on each axes, so matplotlib's settings stay the user's.

A figure is `ax = axes(ax)`, some drawing, `finish(ax, ...)` and `legend(ax)`. Most colours are
from Paul Tol's colour-blind-safe schemes: cool for kernels, warm for traffic, grey for waiting.
"""

import math
import os
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from perfmodel.errors import ConfigError, either
from perfmodel.files import replacing
from perfmodel.report.formatting import amount, shorten

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

COLUMN_IN, PAGE_IN = 3.33, 7.0  # the widths of a two-column paper
FONT_PT, SMALL_PT, TINY_PT = 8, 7, 6
INK, GRID, MUTED, ALERT = "#222222", "#e6e6e6", "#bbbbbb", "#cc3311"
COLOUR_MAP, RATIO_MAP = "viridis", "BrBG"  # neither holds the grey of what does not fit
FORMATS = ("png", "pdf", "svg")
FIGURE_CREATOR = "perfmodel, with Matplotlib"  # in each file, so that we know our own

# For series that are no category or domain, such as runs or families. The two lengths share no
# factor, so no pair of a colour and a marker repeats within their product.
SERIES = (
    "#4477aa",
    "#ee6677",
    "#228833",
    "#ccbb44",
    "#66ccee",
    "#aa3377",
    "#ee7733",
    "#332288",
    "#009988",
    "#777777",
)
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "*", "p")
MOST_SERIES = len(SERIES) * len(MARKERS)
RING: dict[str, Any] = {"s": 45, "facecolor": "none", "edgecolor": INK, "lw": 0.9, "zorder": 4}

COLOURS = {
    # kernels
    "gemm": "#332288",
    "attention": "#88ccee",
    "embedding": "#117733",
    "elementwise": "#44aa99",
    "optimizer": "#0077bb",
    # collectives
    "all_reduce": "#cc6677",
    "all_gather": "#ddcc77",
    "reduce_scatter": "#882255",
    "all_to_all": "#ee7733",
    "send_recv": "#553300",
    # domains
    "tp": "#cc3311",
    "dp": "#ffaabb",
    "pp": "#666633",
    "cp": "#ddaa33",
    "ep": "#aa4499",
    "etp": "#663333",
    "emb": "#ee8866",
    # waits
    "bubble": "#dddddd",
    "host": "#333333",
    "offload": "#999933",
    "input": "#aaaaaa",
    "other": "#777777",
    # passes
    "forward": "#4477aa",
    "backward": "#ddaa33",
    "input_gradient": "#ee7733",
    "weight_gradient": "#228833",
    "update": "#aa3377",
    # an RL step's phases; `offload` and `update` are above
    "weight_sync": "#ee7733",
    "rollout": "#66ccee",
    "reload": "#ddcc77",
    "reward": "#555555",
    "logprob": "#4477aa",
    "values": "#44aa99",
    "critic_update": "#ee99aa",
    # memory; `optimizer` is above
    "weights": "#332288",
    "gradients": "#88ccee",
    "activations": "#ddcc77",
    "kv_cache": "#44aa99",
    "logits": "#cc6677",
    **dict.fromkeys(("reference", "teacher"), "#66aa55"),
    "gathered": "#117733",
    "buffers": "#882255",
}

_OWN = "perfmodel"  # marks a figure that was made here, and so may be resized
_KEY: dict[str, Any] = {
    "fontsize": SMALL_PT,
    "frameon": False,
    "handlelength": 1.3,
    "handletextpad": 0.5,
    "labelspacing": 0.3,
}


def colour(name: str) -> str:
    """The colour of a category, a domain, a pass or a kind of memory."""
    return COLOURS.get(name, MUTED)


def in_order(names: Iterable[str]) -> list[str]:
    """Distinct names, in the order in which every figure stacks them."""
    rank = {name: index for index, name in enumerate(COLOURS)}
    return sorted(dict.fromkeys(names), key=lambda name: rank.get(name, len(rank)))


def fill(name: str, hatched: bool = False) -> dict[str, Any]:
    """The keywords of a bar. Hatching marks a domain's exposed time."""
    hatch = "////" if hatched else None
    return {"facecolor": colour(name), "edgecolor": "white", "linewidth": 0, "hatch": hatch}


def series(index: int, **changes: Any) -> dict[str, Any]:
    """The colour and marker of the n-th series, as keywords of `Axes.plot`."""
    own = {"color": SERIES[index % len(SERIES)], "marker": MARKERS[index % len(MARKERS)]}
    return {**own, "markersize": 3.5, "linewidth": 1.2, **changes}


def thinned(count: int) -> dict[str, Any]:
    """Changes to `series` that keep this many from hiding each other."""
    return {"linewidth": 0.6, "markersize": 3, "markeredgewidth": 0.5} if count > 8 else {}


def wrapped(text: object, width: int) -> str:
    """Users' text on as many lines as it needs: cut short, two names could read alike."""
    return textwrap.fill(shorten(str(text), 120), width).replace("$", r"\$")


def plain(text: object, width: int = 60) -> str:
    """Users' text for a figure: one short line that is not read as mathtext."""
    return shorten(str(text), width).replace("$", r"\$")


def axes(ax: "Axes | None", width_in: float = COLUMN_IN, height_in: float = 2.6) -> "Axes":
    """The axes given, or those of a new figure of this size, in the common style."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(width_in, height_in), layout="constrained").add_subplot()
        ax.figure.set_gid(_OWN)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set(color=INK, linewidth=0.6)
    ax.tick_params(which="both", labelsize=SMALL_PT, colors=INK, width=0.6)
    ax.tick_params(length=2.5)
    ax.set_axisbelow(True)
    return ax


def finish(
    ax: "Axes",
    xlabel: str = "",
    ylabel: str = "",
    title: str = "",
    grid: Literal["x", "y", "both"] | None = None,
) -> "Axes":
    """Label the axes. The labels may hold users' text."""
    ax.set_xlabel(plain(xlabel, 100), fontsize=FONT_PT, color=INK, wrap=True)
    ax.set_ylabel(plain(ylabel), fontsize=FONT_PT, color=INK)
    ax.set_title(plain(title, 140), fontsize=FONT_PT, color=INK, loc="left", wrap=True)
    for axis in (ax.xaxis, ax.yaxis):
        axis.get_offset_text().set_fontsize(SMALL_PT)
    if grid:
        ax.grid(axis=grid, color=GRID, linewidth=0.6)
    return ax


def legend(ax: "Axes", entries: "Mapping[str, Artist] | None" = None, beside: bool = True) -> None:
    """A key to `entries`, or else to the labelled artists: beside the axes, or inside them."""
    if entries is None:
        handles, labels = ax.get_legend_handles_labels()
        entries = dict(zip(labels, handles, strict=True))
    if not entries:
        return
    ax.legend(
        list(entries.values()),
        [shown(plain(label, 32)) for label in entries],
        loc="upper left" if beside else "best",
        bbox_to_anchor=(1.01, 1) if beside else None,
        borderaxespad=0 if beside else 0.3,
        **_KEY,
    )


def legend_below(
    ax: "Axes", columns: int = 8, *, entries: "Mapping[str, Artist] | None" = None, title: str = ""
) -> None:
    """A key under the axes, where it hides nothing and takes no width. It has as many of `columns`
    as fit, and a figure that was made here grows to hold it."""
    from matplotlib.transforms import blended_transform_factory, offset_copy

    pairs = (entries.values(), entries) if entries else ax.get_legend_handles_labels()
    handles, labels = list(pairs[0]), [shown(wrapped(label, 52)) for label in pairs[1]]
    if not labels:
        return
    figure = ax.figure.figure
    own = figure.get_gid() == _OWN
    room = 0.96 * figure.bbox.width if own else 1.15 * ax.bbox.width
    under = blended_transform_factory(figure.transFigure if own else ax.transAxes, ax.transAxes)
    for count in range(min(columns, len(labels)), 0, -1):
        key = ax.legend(
            handles,
            labels,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=offset_copy(under, figure, y=-26, units="points"),
            ncols=math.ceil(len(labels) / math.ceil(len(labels) / count)),  # even columns
            columnspacing=1,
            borderaxespad=0.2,
            title=plain(title) or None,
            title_fontsize=SMALL_PT,
            **_KEY,
        )
        if (box := key.get_window_extent()).width <= room:
            break
    if own:
        figure.set_figheight(figure.get_figheight() + box.height / figure.dpi)


def shown(label: str) -> str:
    """matplotlib leaves a label that starts with an underscore out of a legend."""
    return f" {label}" if label.startswith("_") else label


def annotate(
    ax: "Axes", text: str, at: tuple[float, float], offset_pt: tuple[float, float], **how: Any
) -> None:
    """Small text beside a point. It may be the user's."""
    how = {"fontsize": SMALL_PT, "color": INK, "textcoords": "offset points", **how}
    ax.annotate(plain(text), at, offset_pt, **how)


def some_of(count: int, most: int) -> range:
    """At most `most` of the indices below `count`, a power of two apart, for ticks."""
    return range(0, count, 2 ** max(math.ceil(math.log2(count / most)), 0))


def plain_log_ticks(ax: "Axes") -> None:
    """Label logarithmic axes 0.1, 20 and 5 k; with 2 and 5 only where the range is short."""
    from matplotlib.ticker import LogLocator, NullFormatter

    for axis in (ax.xaxis, ax.yaxis):
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
            axis.set_major_formatter(lambda value, _: tick(value))
            axis.set_minor_formatter(NullFormatter())


def tick(value: float) -> str:
    """A number in few characters."""
    digits, _, prefix = amount(value).partition(" ")
    return f"{float(digits.replace(',', '')):g} {prefix}".strip()


def short_ticks(axis: "Axis") -> None:
    """Label an axis 20 k and 1.5 M, or in full where two such ticks would read alike."""

    def written(value: float, _: object) -> str:
        values = axis.get_majorticklocs()
        if all(math.isclose(x, float(f"{x:.3g}"), abs_tol=1e-9) for x in values):
            return tick(value)
        return f"{value:,.12g}"

    axis.set_major_formatter(written)


def save_figure(ax: "Axes", path: str | os.PathLike[str], dpi: int = 200) -> None:
    """Write the figure that holds `ax` as PNG, PDF or SVG, and close it. The file's metadata say
    which version and configs made it."""
    from matplotlib import pyplot, rc_context

    from perfmodel.report.stamps import stamp

    if (ending := Path(path).suffix.lower()[1:]) not in FORMATS:
        raise ConfigError(f"{path}: a figure's name must end in {either(FORMATS)}")
    figure = ax.figure.figure
    made = {"Subject" if ending == "pdf" else "Description": stamp(figure)}
    try:
        # Publishers refuse Type 3 fonts.
        with rc_context({"pdf.fonttype": 42}), replacing(path) as draft:
            figure.savefig(
                draft,
                dpi=dpi,
                bbox_inches="tight",
                pad_inches=0.04,
                metadata={"Creator": FIGURE_CREATOR, **made},
            )
    finally:
        pyplot.close(figure)
