"""A step against time: the streams of one stage, and the passes of all stages."""

from collections import defaultdict
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import Array
from perfmodel.engine.timeline import Slot, Timeline
from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.columns import part_label, words
from perfmodel.report.formatting import time_unit
from perfmodel.report.plots.phases import plot_phases
from perfmodel.report.stamps import stamped
from perfmodel.report.summary import title
from perfmodel.results.result import Result

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_MOST_SPANS = 1200  # more are too thin to see, and are drawn as shares of short intervals
_INTERVALS = 80, 300  # the fewest and the most
_SPANS_PER_INTERVAL = 30
_MOST_PASSES = 480  # of one stage; of a longer step only the start is drawn
_CLOSE_UP_KERNELS = 60
_LANE = 0.8  # of the distance between rows


@stamped
def plot_timeline(
    result: Result,
    ax: "Axes | None" = None,
    *,
    stage: int | None = None,
    window_s: tuple[float, float] | None = None,
) -> "Axes":
    """What each stream runs, over the step or between two times; by default in the slowest stage.

    Where operations are too many to see, each fills its lane by its share of the time.
    """
    timeline = result.timeline
    stage = _slowest_stage(result) if stage is None else stage
    start_s, end_s = window_s or (0.0, timeline.end_s)
    if not start_s < end_s:
        raise ConfigError(f"window_s = {window_s}: give (start, end) in seconds, start first")
    lanes: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    count = 0
    for span in timeline.spans([s for s in _slots(timeline, stage) if s.start_s < end_s]):
        if span.end_s > start_s and span.start_s < end_s:
            lanes[span.stream][span.category].append((span.start_s, span.end_s))
            count += 1
    streams = sorted(
        {"compute", *lanes}, key=lambda name: (name != "compute", name == "host", name)
    )
    ax = style.axes(ax, style.PAGE_IN, max(0.9 + 0.3 * len(streams), 1.8))
    size, unit = time_unit(end_s)
    intervals = np.clip(count // _SPANS_PER_INTERVAL, *_INTERVALS)
    edges = np.linspace(start_s, end_s, intervals + 1) / size

    entries: dict[str, Artist] = {}
    for row, stream in enumerate(streams):
        times = {name: np.array(lanes[stream][name]) / size for name in lanes[stream]}
        exact = count <= _MOST_SPANS
        entries |= _draw_spans(ax, row, times) if exact else _draw_shares(ax, row, times, edges)
    ax.set_yticks(range(len(streams)), [style.plain(words(name)) for name in streams])
    ax.set(xlim=edges[[0, -1]], ylim=(len(streams) - 0.45, -0.55))
    style.legend(ax, {part_label(name): entries[name] for name in style.in_order(entries)})
    heading = title(result) + f", stage {stage}" * (len(result.stages) > 1) + _shortened(timeline)
    return style.finish(ax, f"time ({unit})", "stream", heading, "x")


def _slowest_stage(result: Result) -> int:
    return int(np.argmax([stage.microbatch_s for stage in result.stages]))


def _close_up(timeline: Timeline, stage: int) -> tuple[float, float] | None:
    """A window on a few layers in mid-step, where the whole is too dense to show operations."""
    slots = _slots(timeline, stage)
    if next(islice(timeline.spans(slots), _MOST_SPANS, None), None) is None:
        return None
    passes = [slot for slot in slots if slot.phase != "update"]
    longest = max(passes[len(passes) // 2 :][:2], key=lambda slot: slot.end_s - slot.start_s)
    kernels = [span for span in timeline.spans([longest]) if span.stream == "compute"]
    middle = kernels[max(len(kernels) - _CLOSE_UP_KERNELS, 0) // 2 :][:_CLOSE_UP_KERNELS]
    return (middle[0].start_s, middle[-1].end_s) if middle else None


def _slots(timeline: Timeline, stage: int) -> list[Slot]:
    if not (slots := [slot for slot in timeline.slots if slot.stage == stage]):
        last = max(slot.stage for slot in timeline.slots)
        raise ConfigError(f"stage = {stage}: the stages are 0 to {last}")
    return slots


def _shortened(timeline: Timeline) -> str:
    drawn, whole = timeline.microbatches, timeline.all_microbatches
    return f" (with {drawn:,} of its {whole:,} micro-batches)" if drawn < whole else ""


def _draw_spans(ax: "Axes", row: int, times: dict[str, Array]) -> dict[str, "Artist"]:
    return {
        name: ax.broken_barh(
            [(start, end - start) for start, end in spans.tolist()],
            (row - _LANE / 2, _LANE),
            **style.fill(name),
        )
        for name, spans in times.items()
    }


def _draw_shares(
    ax: "Axes", row: int, times: dict[str, Array], edges: Array
) -> dict[str, "Artist"]:
    drawn: dict[str, Artist] = {}
    filled = np.zeros(len(edges) - 1)
    ax.axhspan(row - _LANE / 2, row + _LANE / 2, color=style.GRID, alpha=0.4, linewidth=0)
    for name in style.in_order(times):
        starts, ends = times[name].T
        busy = np.diff(_elapsed(starts, edges) - _elapsed(ends, edges)) / np.diff(edges)
        low, filled = filled, np.minimum(filled + busy, 1)
        top, bottom = (row + _LANE * (0.5 - share) for share in (filled, low))
        drawn[name] = ax.stairs(top, edges, baseline=bottom, fill=True, **style.fill(name))
    return drawn


def _elapsed(moments: Array, edges: Array) -> Array:
    """At each edge, the summed time since each of the moments that have passed."""
    moments = np.sort(moments)
    passed = np.searchsorted(moments, edges)
    return np.asarray(passed * edges - np.concatenate(([0], moments.cumsum()))[passed])


@stamped
def plot_pipeline(result: Result, ax: "Axes | None" = None) -> "Axes":
    """Every stage's passes, numbered by micro-batch where there is room. Later chunks are paler."""
    timeline = result.timeline
    stages = 1 + max(slot.stage for slot in timeline.slots)
    chunks = 1 + max(slot.chunk for slot in timeline.slots)
    ax = style.axes(ax, style.PAGE_IN, min(1.0 + 0.2 * stages, 4.2))
    first, legible = _slots(timeline, 0), max(_MOST_PASSES // 6, 3 * stages * chunks)
    cut = len(first) > max(_MOST_PASSES, 2 * legible)
    end_s = first[legible].end_s if cut else timeline.end_s
    slots = [slot for slot in timeline.slots if slot.start_s < end_s]
    size, unit = time_unit(end_s)
    rows: dict[tuple[str, int, int], list[tuple[float, float]]] = defaultdict(list)
    for slot in slots:
        bar = slot.start_s / size, (slot.end_s - slot.start_s) / size
        rows[slot.phase, slot.chunk, slot.stage].append(bar)

    per_stage = len(slots) / stages
    lane = _LANE if stages <= 24 else 1.0
    entries: dict[str, Artist] = {}
    for (phase, chunk, stage), bars in rows.items():
        drawn = ax.broken_barh(bars, (stage - lane / 2, lane), **style.fill(phase))
        drawn.set_linewidth(0.4 if per_stage <= 160 and stages <= 24 else 0)
        drawn.set(alpha=1 - 0.55 * chunk / max(chunks - 1, 1), rasterized=per_stage > 500)
        if chunk == 0 or phase not in entries:
            entries[phase] = drawn
    if stages <= 16 and not cut:
        _number_passes(ax, timeline, size)
    ax.set_yticks(style.some_of(stages, 16))
    ax.set(xlim=(0, end_s / size), ylim=(stages - 0.45, -0.55))
    style.legend(ax, {part_label(name): entries[name] for name in style.in_order(entries)})
    start = f" (the start of {timeline.all_microbatches:,} micro-batches)"
    heading = title(result) + (start if cut else _shortened(timeline))
    return style.finish(ax, f"time ({unit})", "stage", heading)


def _number_passes(ax: "Axes", timeline: Timeline, unit_s: float) -> None:
    """Number all passes of a phase or none, as its narrowest one allows."""
    width_pt = ax.bbox.width * 72 / ax.figure.dpi
    needed_pt = 3.4 * len(str(timeline.microbatches - 1)) + 1
    for phase in ("forward", "backward", "input_gradient", "weight_gradient"):
        slots = [slot for slot in timeline.slots if slot.phase == phase]
        narrowest_s = min((slot.end_s - slot.start_s for slot in slots), default=0.0)
        if narrowest_s / timeline.end_s * width_pt >= needed_pt:
            for slot in slots:
                at = (slot.start_s + slot.end_s) / 2 / unit_s, slot.stage
                ink = "white" if (phase, slot.chunk) == ("forward", 0) else style.INK
                how: dict[str, Any] = {"ha": "center", "va": "center_baseline", "fontsize": 5}
                ax.text(*at, str(slot.microbatch), color=ink, in_layout=False, **how)


@stamped
def plot_step(result: Result) -> "Axes":
    """A page: the pipeline if there is one, the slowest stage's streams, and a close-up of them.
    Of an RL step, its phases."""
    from matplotlib import pyplot

    if result.task == "rl":
        return plot_phases(result)
    stages, stage = len(result.stages), _slowest_stage(result)
    window_s = _close_up(result.timeline, stage)
    streams_in = max(1.0 + 0.25 * (len(result.domains) + 2), 1.9)
    heights = [min(0.9 + 0.2 * stages, 4)] * (stages > 1) + [streams_in] * (2 if window_s else 1)
    figure = pyplot.figure(figsize=(style.PAGE_IN, sum(heights)), layout="constrained")
    panels = list(figure.subplots(len(heights), squeeze=False, height_ratios=heights).flat)
    if stages > 1:
        plot_pipeline(result, panels.pop(0))
    whole = plot_timeline(result, panels[0])
    if stages > 1:
        style.finish(
            whole,
            whole.get_xlabel(),
            "stream",
            f"Stage {stage}, the slowest{_shortened(result.timeline)}",
        )
    if window_s:
        close = plot_timeline(result, panels[1], window_s=window_s)
        style.finish(close, close.get_xlabel(), "stream", "A close-up")
    return whole
