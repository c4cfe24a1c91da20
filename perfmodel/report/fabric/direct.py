"""Draw a torus as a grid whose rows close into rings, and a dragonfly as a ring of groups."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from perfmodel.arrays import Array, scalar
from perfmodel.report.fabric.links import (
    FAULT,
    HELD,
    IDLE,
    INK,
    Domains,
    Line,
    colour_bar,
    colour_scale,
    fault_key,
    first_group,
    healthy_fabric,
    links,
    merged,
)
from perfmodel.report.style import FONT_PT, SMALL_PT
from perfmodel.systems.cluster import System
from perfmodel.systems.neighbours import coordinates
from perfmodel.systems.paths import wiring
from perfmodel.systems.routing import Routes
from perfmodel.systems.torus import Torus

Place: TypeAlias = tuple[int, ...]
Stroke: TypeAlias = tuple[Array, Line, float]  # its points, what it shows, and its relative width

_TIMES = "\N{MULTIPLICATION SIGN}"
_AXIS_NAMES = "xyzuvw"
_DIRECTIONS = np.array([[1, 0], [0, 1], [0.5, 0.36]])  # of three axes on the page
_LOOP = np.array([[0, -0.2], [-0.2, 0], [0.12, -0.16]])  # how far wraparound links stand aside
_GROUPS_DRAWN, _SWITCHES_DRAWN = 10, 6


def draw_torus(
    ax: Axes, system: System, torus: Torus, groups: Domains, highlight: str | None
) -> None:
    """One slice stands for all. Of three axes, the block's three near faces are drawn, and a link
    there stands for those behind it. Further axes are folded onto these."""
    wires = wiring(healthy_fabric(system))
    shown = [axis for axis, length in enumerate(torus.lengths) if length > 1][:3] or [0]
    lengths = [int(torus.lengths[axis]) for axis in shown]
    places = coordinates(np.arange(len(wires.gpus)), torus)[shown].T.tolist()
    place_of = {wires.names[gpu]: tuple(at) for gpu, at in zip(wires.gpus, places, strict=True)}

    def drawn_at(a: str, b: str) -> list[tuple[Place, Place]]:
        if a not in place_of or b not in place_of:
            return []
        faces = zip(*(_on_faces(place_of[end], lengths) for end in (a, b)), strict=True)
        return [(here, there) for here, there in faces if here != there]

    each = links(system, groups, highlight)
    wrapped = [bool(torus.wrapped[axis]) for axis in shown]

    def marked_at(a: str, b: str) -> list[tuple[Place, Place]]:
        """A fault is marked once: where it is, if that is in view."""
        return sorted(drawn_at(a, b), key=lambda at: at != (place_of[a], place_of[b]))[:1]

    loads = merged({ends: x._replace(faulty=False) for ends, x in each.items()}, drawn_at)
    faults = merged({ends: x for ends, x in each.items() if x.faulty}, marked_at)
    lines = [(at, line._replace(faulty=at in faults)) for at, line in loads.items()]
    strokes = [x for (a, b), line in lines for x in _torus_strokes(a, b, line, lengths, wrapped)]
    chips = sorted({face for place in place_of.values() for face in _on_faces(place, lengths)})
    held = {tuple(places[device]) for device in first_group(system, groups, highlight)}
    points = _on_page(np.array(chips), lengths)
    room = min(1.0, 6 / max(np.ptp(points, axis=0).max(), 1))
    _draw(ax, strokes, points, [chip in held for chip in chips], room)

    slices = len(wires.gpus) // torus.chips
    kind = "torus" if any(torus.wrapped) else "mesh"
    size = torus.label.replace("x", _TIMES) + "-chip" * (len(torus.lengths) == 1)
    title = f"{system.name or system.gpu.name}: {size} {kind}"
    notes = [_axes_note(system, torus, groups)]
    if len(shown) == 3:
        notes.append("each link shows the busiest of those behind it")
    if slices > 1:
        network = (x.busy_ms for ends, x in each.items() if not place_of.keys() >= set(ends))
        notes.append(
            f"{slices:,} slices; their network is busy for {max(network, default=0):,.0f} ms"
        )
    _finish(ax, system, title, notes, highlight)


def _on_faces(place: Place, lengths: Sequence[int]) -> list[Place]:
    """Where a chip is seen from the front, from above and from the right."""
    if len(place) < 3:
        return [place]
    x, y, z = place
    return [(x, y, 0), (x, lengths[1] - 1, z), (lengths[0] - 1, y, z)]


def _on_page(places: Array, lengths: Sequence[int]) -> Array:
    if len(lengths) == 1:
        return _circle(places[:, 0] / lengths[0]) * max(lengths[0] / (2 * math.pi), 1)
    return np.asarray(places @ _DIRECTIONS[: len(lengths)])


def _torus_strokes(
    a: Place, b: Place, line: Line, lengths: Sequence[int], wrapped: Sequence[bool]
) -> Iterator[Stroke]:
    ends, moved = _on_page(np.array([a, b]), lengths), np.subtract(b, a)
    axis = int(np.argmax(np.abs(moved)))
    if moved[axis] == 1 or len(lengths) == 1:
        yield ends, line, 1.0
    if len(lengths) > 1 and wrapped[axis] and moved[axis] == lengths[axis] - 1:
        # Out past each end, round a half turn, and back beside the row.
        turn = np.linspace(0, math.pi, 9)[:, None]
        out, aside = 0.35 * _DIRECTIONS[axis] * np.sin(turn), _LOOP[axis] * (1 - np.cos(turn)) / 2
        yield np.vstack([ends[0] - out + aside, (ends[1] + out + aside)[::-1]]), line, 0.45


def _axes_note(system: System, torus: Torus, groups: Domains) -> str:
    """The domains that run along each axis."""
    lines = {name: Routes(group, system).lines for name, (group, *_) in groups.items()}
    along = (
        (_AXIS_NAMES[axis], [name for name, each in lines.items() if scalar(each[axis].ranks) > 1])
        for axis, length in enumerate(torus.lengths)
        if length > 1
    )
    return "    ".join(f"{axis}: {', '.join(names) or 'idle'}" for axis, names in along)


def draw_dragonfly(ax: Axes, system: System, groups: Domains, highlight: str | None) -> None:
    """A few groups of a few switches stand for all, and a stub on each switch for its NICs."""
    wires = wiring(healthy_fabric(system))
    members: dict[int, list[str]] = {}
    for vertex in np.flatnonzero(wires.group_of >= 0):
        members.setdefault(wires.group_of[vertex], []).append(wires.names[vertex])
    size = max(map(len, members.values()))
    rings, switches = min(len(members), _GROUPS_DRAWN), min(size, _SWITCHES_DRAWN)
    place_of = {
        name: (group % rings, i % switches)
        for group, names in enumerate(members.values())
        for i, name in enumerate(names)
    }
    radius = min(0.55 * math.sin(math.pi / max(rings, 2)), 0.4)

    def point(place: Place, reach: float = 1.0) -> Array:
        turns = place[0] / rings + np.array([0, place[1] / switches])
        centre, spoke = _circle(turns)
        return np.asarray(centre + spoke * radius * reach)

    def drawn_at(a: str, b: str) -> list[tuple[Place, Place]]:
        ends = [place_of[end] for end in (a, b) if end in place_of]
        if len(ends) == 2 and ends[0][0] != ends[1][0]:
            return [(ends[0][:1], ends[1][:1])]
        return [(ends[0], ends[-1])] if len(ends) == len(set(ends)) > 0 else []

    strokes: list[Stroke] = []
    for (a, b), line in merged(links(system, groups, highlight), drawn_at).items():
        if len(a) == 1:  # from rim to rim
            strokes.append((_circle(np.array([*a, *b]) / rings) * (1 - radius), line, 0.8))
        else:
            strokes.append((np.array([point(a), point(b, 1.55 if a == b else 1)]), line, 0.6))
    switch_of = wires.switch_of_devices()[first_group(system, groups, highlight)]
    held = {place_of.get(wires.names[vertex]) for vertex in switch_of}
    places = sorted(set(place_of.values()))
    _draw(ax, strokes, np.array([point(p) for p in places]), [p in held for p in places], 0.7)
    note = f"{len(members):,} groups of {size} switches"
    note += f", drawn as {rings} of {switches}" * ((rings, switches) != (len(members), size))
    title = f"{system.name or system.gpu.name}: {system.num_devices:,} GPUs, dragonfly"
    _finish(ax, system, title, [note, "chords: global links; stubs: NICs"], highlight)


def _circle(turns: Array) -> Array:
    """Clockwise from the top."""
    return np.stack([np.sin(2 * math.pi * turns), np.cos(2 * math.pi * turns)], axis=-1)


def _draw(ax: Axes, strokes: list[Stroke], points: Array, held: list[bool], room: float) -> None:
    """`room` shrinks marks and lines where there are many."""
    scale = colour_scale(line for _, line, _ in strokes)
    strokes = sorted(strokes, key=lambda stroke: (stroke[2], stroke[1].busy_ms))
    widths = [width * room**0.7 * (2.0 if x.highlighted else 1.2) for _, x, width in strokes]
    colours = [line.colour(scale) for _, line, _ in strokes]
    ax.add_collection(LineCollection([s[0] for s in strokes], colors=colours, linewidths=widths))
    faults = [path for path, line, _ in strokes if line.faulty]
    ax.add_collection(LineCollection(faults, colors=FAULT, linewidths=3, linestyles=":", zorder=3))
    faces = [HELD if each else "white" for each in held]
    ax.scatter(
        points[:, 0],
        points[:, 1],
        s=30 * room**1.5,
        c=faces,
        edgecolors=INK,
        linewidths=0.6 * room**0.5,
        zorder=4,
    )
    ax.set_aspect("equal", adjustable="datalim")
    ax.margins(0.02)
    colour_bar(ax, scale)


def _finish(ax: Axes, system: System, title: str, notes: list[str], highlight: str | None) -> None:
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    ax.set_title(title, loc="left", fontsize=FONT_PT, parse_math=False)
    key = [Line2D([], [], color=IDLE, label="idle"), *fault_key(system, 3)]
    if highlight is not None:
        mark: dict[str, Any] = {"marker": "o", "mfc": HELD, "mec": INK, "mew": 0.6, "ms": 5}
        key.append(Line2D([], [], color=INK, linewidth=2, label=f"carries {highlight}"))
        key.append(Line2D([], [], linestyle="", label=f"first {highlight} group", **mark))
    legend = ax.legend(
        handles=key,
        title="\n".join(notes),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=3 if len(key) == 3 else 2,
        frameon=False,
        fontsize=SMALL_PT,
        title_fontsize=SMALL_PT,
        borderaxespad=0,
        columnspacing=1,
    )
    legend.get_title().set_multialignment("center")
    for text in legend.get_texts():
        text.set_parse_math(False)
