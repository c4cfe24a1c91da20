"""Where a step's time goes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.columns import label, part_label
from perfmodel.report.formatting import number, time_unit
from perfmodel.report.plots import marks
from perfmodel.report.plots.rows import listed, telling, usable
from perfmodel.report.plots.steps import Step, merged, of_result, of_rows
from perfmodel.report.stamps import stamped
from perfmodel.report.summary import title
from perfmodel.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

Form = Literal["both", "overlapped", "normalized"]

_MOST_STEPS = 100
_NAME_WIDTH = 22  # characters to a line


@stamped
def plot_breakdown(
    results: "Result | Mapping[str, Result] | pd.DataFrame",
    ax: "Axes | None" = None,
    *,
    form: Form | None = None,
    merge_below: float = 0.02,
    labels: str | Sequence[str] = (),
) -> "Axes":
    """The parts of a step: of a result, of results by name, or of a table's rows.

    The `form` "both", the default for results, also shows every operation's time added up.
    "overlapped" is the step alone, and "normalized" its shares. Parts under the share
    `merge_below` of every bar become one. `labels` are the columns that name a table's rows.
    """
    if form not in (None, *get_args(Form)):
        raise ConfigError(f"form = {form!r}: must be 'both', 'overlapped' or 'normalized'")
    if not (isinstance(merge_below, int | float) and 0 <= merge_below < 1):
        raise ConfigError(f"merge_below = {merge_below!r}: must be a share, from 0 to below 1")
    steps, heading = _steps(results, listed(labels))
    form = form or ("both" if steps[0].serialized_s else "overlapped")
    if form == "both" and not steps[0].serialized_s:
        raise ConfigError("form = 'both' needs results: a table holds only the overlapped step")
    if isinstance(results, Result) and form == "both":
        return _plot_pair(style.axes(ax), steps[0], merge_below, heading)
    lines = max(style.wrapped(step.name, _NAME_WIDTH).count("\n") + 1 for step in steps)
    row_in = max(0.12 * lines, 0.2 if form == "both" else 0, min(0.3, 1.5 / len(steps)))
    ax = style.axes(ax, height_in=0.8 + row_in * len(steps))
    return _plot_rows(ax, steps, form, merge_below, heading)


def _steps(results: Any, labels: list[str]) -> tuple[list[Step], str]:
    """The steps to draw, and what they are of."""
    import pandas as pd

    if isinstance(results, pd.DataFrame):
        rows = usable(results, *labels)
        labels = labels or telling(rows)
        steps = of_rows(rows, labels)
        heading = "by " + ", ".join(map(label, labels)) if labels else ""
    elif labels:
        raise ConfigError("labels names a table's columns; name results with a dict")
    elif isinstance(results, Result):
        steps, heading = [of_result("", results)], title(results)
    elif isinstance(results, Mapping):
        steps, heading = [of_result(str(name), each) for name, each in results.items()], ""
    else:
        raise ConfigError("plot_breakdown takes a result, a dict of results, or a sweep's table")
    if not steps:
        raise ConfigError("plot_breakdown needs at least one result")
    if len(steps) > _MOST_STEPS:
        raise ConfigError(f"{len(steps):,} steps are too many; choose {_MOST_STEPS} or fewer")
    if not all(sum(step.parts_s.values()) > 0 for step in steps):
        raise ConfigError("a row has no time in its breakdown.NAME columns; leave it out")
    return steps, heading


def _stack(
    draw: Any, places: Any, widths: Any, parts: Mapping[str, Array], steps: list[Step]
) -> dict[str, "Artist"]:
    """Stack the parts with `Axes.bar` or `Axes.barh`, and return their key."""
    domains = frozenset[str]().union(*(step.domains for step in steps))
    entries, ends = {}, np.zeros(len(places))
    for name, lengths in parts.items():
        drawn = draw(places, lengths, widths, ends, **style.fill(name, hatched=name in domains))
        entries[part_label(name, name in domains)], ends = drawn[0], ends + lengths
    return entries


def _whisker(ax: "Axes", xs: Any, ys: Any, cap: str) -> dict[str, "Artist"]:
    line = ax.plot(xs, ys, color=style.INK, linewidth=0.7, marker=cap, markersize=3.5, mew=0.7)
    return {marks.RANGE: line[0]}


def _plot_pair(ax: "Axes", step: Step, merge_below: float, heading: str) -> "Axes":
    """One result, upright: every operation added up, beside the step."""
    stacks = [step.serialized_s, step.parts_s]
    totals = np.array([sum(stack.values()) for stack in stacks])
    size, unit = time_unit(totals.max())
    parts = {name: np.array(times) / size for name, times in merged(stacks, merge_below).items()}
    entries, tops = _stack(ax.bar, [0, 1], 0.8, parts, [step]), totals / size
    if step.range_s:
        entries |= _whisker(ax, [1, 1], np.array(step.range_s) / size, "_")
        tops[1] = max(tops[1], step.range_s[1] / size)
    for place, total in enumerate(totals):
        text = number(total / size)
        beside = place == 1 and bool(step.range_s)  # above the whisker, it would seem its value
        shift, side = ((3, 2), "left") if beside else ((0, 2), "center")
        style.annotate(ax, text, (place, total / size), shift, ha=side, va="bottom")
    ax.set_ylim(0, tops.max() * 1.08)
    ax.set_xticks([0, 1], ["serialized", "overlapped"])
    style.legend(ax, dict(reversed(entries.items())))
    heading += "" if step.fits else ": does not fit"
    return style.finish(ax, "", f"time per step ({unit})", heading, "y")


def _plot_rows(
    ax: "Axes", steps: list[Step], form: Form, merge_below: float, heading: str
) -> "Axes":
    """A row for each step, so that fifty names stay level and a column stays a column wide."""
    stacks, rows = [step.parts_s for step in steps], np.arange(len(steps), dtype=float)
    places, widths = rows, np.full(len(steps), 0.75)
    if form == "both":
        stacks += [step.serialized_s for step in steps]
        places, widths = np.append(rows + 0.14, rows - 0.28), np.repeat([0.5, 0.22], len(steps))
        heading = "thin: serialized; thick: overlapped"
    totals = np.array([sum(stack.values()) for stack in stacks])
    size, unit = time_unit(totals.max())
    shares = form == "normalized"
    sizes = totals / 100 if shares else size
    parts = {name: np.array(times) / sizes for name, times in merged(stacks, merge_below).items()}
    entries, ends = _stack(ax.barh, places, widths, parts, steps), totals / sizes
    for index, step in enumerate(steps):
        if step.range_s and not shares:
            entries |= _whisker(ax, np.array(step.range_s) / size, [places[index]] * 2, "|")
            ends[index] = max(ends[index], step.range_s[1] / size)
        text = number(totals[index] / size, 3) + f" {unit}" * shares + "*" * (not step.fits)
        at = ends[index], places[index]
        style.annotate(ax, text, at, (3, 0), va="center", fontsize=style.TINY_PT)
    ax.set_yticks(rows, [style.wrapped(step.name, _NAME_WIDTH) for step in steps])
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(0, ends.max() * (1 if shares else 1.14)), ylim=(len(steps) - 0.45, -0.55))
    style.legend_below(ax, entries=entries)
    notes = [heading, "* does not fit" * (not all(step.fits for step in steps))]
    measure = "share of the step (%)" if shares else f"time per step ({unit})"
    return style.finish(ax, measure, "", "; ".join(filter(None, notes)), "x")
