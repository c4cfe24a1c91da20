"""Draw a switched fabric, a row for each tier."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch
from matplotlib.transforms import offset_copy

from perfmodel.arrays import Array
from perfmodel.report.fabric.folding import Box, fold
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
from perfmodel.report.style import FONT_PT, SMALL_PT, TINY_PT
from perfmodel.systems.cluster import System
from perfmodel.systems.graphs import LINK_MARK, Graph, working_graph
from perfmodel.systems.paths import wiring

_FRAME_CHARACTERS = 2  # what a box takes besides its text
_ROW_CHARACTERS = 50  # that a column's row holds; past them, text is turned
_TIERS = {
    "switch": "scale-up\nswitches",
    "board": "boards",
    "gpu": "GPUs",
    "nic": "NICs",
    "leaf": "leaves",
    "spine": "spines",
    "core": "cores",
    "wan": "WAN",
}


def draw_tiers(ax: Axes, system: System, groups: Domains, highlight: str | None) -> None:
    """Equal parts are folded into one box, and the links between two boxes into one line."""
    healthy = healthy_fabric(system)
    graph, wires = working_graph(healthy), wiring(healthy)
    held, faulty = first_group(system, groups, highlight), _faulty_vertices(system, graph)
    boxes = fold(graph, wires, faulty, held)
    places = _places(graph, boxes)
    box_of = {name: i for i, box in enumerate(boxes) for name in box.members}
    lines = merged(links(system, groups, highlight), lambda a, b: [(box_of[a], box_of[b])])
    scale = _draw_lines(ax, lines, places)
    _draw_boxes(ax, boxes, places, {wires.names[i] for i in wires.gpus[held]}, set(faulty))
    _label_tiers(ax, boxes, places)
    colour_bar(ax, scale)
    _draw_key(ax, system, highlight)
    fabric = "own graph" if healthy.graph_file else healthy.topology.replace("_", " ")
    network = f", {fabric}" if wires.node_of.any() else ""
    network += f", {healthy.sites} sites" * (healthy.sites > 1)
    title = f"{system.name or system.gpu.name}: {system.num_devices:,} GPUs{network}"
    if system.node_ranks < min(system.node_size, system.num_devices):
        title += f", {system.node_ranks:.0f} of each node's {system.node_size}"
    ax.set_title(title, loc="left", fontsize=FONT_PT, parse_math=False)


def _faulty_vertices(system: System, graph: Graph) -> list[str]:
    network = system.network
    parts = [*network.failed, *network.degraded]
    ends = [
        end for part in parts for end in ([part] if part in graph else part.split(LINK_MARK, 1))
    ]
    slow = [name for name, device in graph.nodes(data="device") if device in network.slow_gpus]
    return list(dict.fromkeys(ends + slow))


def _places(graph: Graph, boxes: list[Box]) -> Array:
    """Each box's x, from 0 to 1, and the row of its tier."""
    rows = [kind for kind in _TIERS if any(box.kind == kind for box in boxes)]
    gpus = [box for box in boxes if box.kind == "gpu"]
    xs = list(_spread(gpus, [1.5 * (a.nodes != b.nodes) for a, b in itertools.pairwise(gpus)]))
    least_gap = np.diff(xs).min(initial=1)
    x_of = {name: x for box, x in zip(gpus, xs, strict=True) for name in box.members}
    for kind, members in itertools.groupby(boxes[len(gpus) :], key=lambda box: box.kind):
        tier = list(members)
        near = [{x_of[v] for name in box.members for v in graph[name] if v in x_of} for box in tier]
        wanted = np.array([np.mean(list(joined or [0.5])) for joined in near])
        order = np.lexsort(np.array([wanted, [min(joined, default=0.5) for joined in near]]))
        crowded = np.diff(wanted[order]).min(initial=1) < 0.9 * least_gap
        if crowded or kind in ("leaf", "spine", "core", "wan"):
            wanted[order] = _spread([tier[i] for i in order], [0] * (len(tier) - 1))
        xs += list(wanted)
        x_of |= {name: x for box, x in zip(tier, wanted, strict=True) for name in box.members}
    return np.array([xs, [rows.index(box.kind) for box in boxes]]).T


def _spread(boxes: list[Box], gaps: Sequence[float]) -> Array:
    """The middles of a row's boxes, each with room for its text. Gaps are in characters."""
    widths = np.array([len(_text(box)) + _FRAME_CHARACTERS for box in boxes])
    ends = np.cumsum(widths + np.array([0, *gaps]))
    return np.asarray((ends - widths / 2) / ends[-1])


def _text(box: Box) -> str:
    if len(box.members) > 1:
        return f"\N{MULTIPLICATION SIGN}{len(box.members)}"
    text = box.members[0].removeprefix(box.kind) or box.members[0]
    return text if len(text) <= 12 else f"{text[:11]}\N{HORIZONTAL ELLIPSIS}"


def _draw_lines(ax: Axes, lines: dict[tuple[int, int], Line], places: Array) -> ScalarMappable:
    scale = colour_scale(lines.values())
    for (i, j), line in sorted(lines.items(), key=lambda item: item[1].busy_ms):
        left, right = sorted(tuple(places[k]) for k in (i, j))
        width = 1.6 if line.highlighted else 0.6
        strokes = [(line.colour(scale), width, "-", 1)]
        if line.faulty:
            strokes = [(FAULT, width + 2.5, ":", 2), (*strokes[0][:3], 3)]
        bend = 0.35 if left[1] == right[1] else 0  # a mesh's links hang below their row
        for colour, thickness, dashes, layer in strokes:
            stroke = FancyArrowPatch(
                left, right, arrowstyle="-", connectionstyle=f"arc3,rad={bend}", zorder=layer
            )
            stroke.set(color=colour, linewidth=thickness, linestyle=dashes, capstyle="butt")
            ax.add_patch(stroke)
    return scale


def _draw_boxes(
    ax: Axes, boxes: list[Box], places: Array, held: set[str], faulty: set[str]
) -> None:
    in_row = Counter[str]()
    for box in boxes:
        in_row[box.kind] += len(_text(box)) + _FRAME_CHARACTERS
    for box, (x, y) in zip(boxes, places, strict=True):
        hurt, folded = not faulty.isdisjoint(box.members), len(box.members) > 1
        frame = {
            "boxstyle": "round,pad=0.25" if folded else "square,pad=0.25",
            "facecolor": "white" if held.isdisjoint(box.members) else HELD,
            "edgecolor": FAULT if hurt else INK,
            "linewidth": 1.2 if hurt else 0.5,
        }
        ax.text(
            x,
            y,
            _text(box),
            ha="center",
            va="center",
            rotation=90 if in_row[box.kind] > _ROW_CHARACTERS else 0,
            fontsize=TINY_PT,
            bbox=frame,
            zorder=4,
            parse_math=False,
        )


def _label_tiers(ax: Axes, boxes: list[Box], places: Array) -> None:
    rows = {box.kind: row for box, row in zip(boxes, places[:, 1], strict=True)}
    ax.set_yticks(list(rows.values()), [_TIERS[kind] for kind in rows])
    nodes: dict[tuple[int, ...], list[float]] = {}
    for box, x in zip(boxes, places[:, 0], strict=True):
        if box.nodes:
            nodes.setdefault(box.nodes, []).append(x)
    names = [f"node\n{x[0]}" if len(x) == 1 else f"{len(x):,}\nnodes" for x in nodes]
    ax.set_xticks([float(np.mean(xs)) for xs in nodes.values()], names)
    # A mesh needs room below its GPUs.
    ax.set(xlim=(0, 1), ylim=(-0.3 if rows["gpu"] else -0.9, len(rows) - 0.7))
    ax.tick_params(length=0, labelsize=SMALL_PT)
    ax.spines[:].set_visible(False)


def _draw_key(ax: Axes, system: System, highlight: str | None) -> None:
    folded = "\N{MULTIPLICATION SIGN}n: equal parts, folded"
    key = [Patch(fc="white", ec=INK, label=folded), Line2D([], [], color=IDLE, label="idle")]
    if highlight is not None:
        key.append(Line2D([], [], color=INK, linewidth=1.6, label=f"carries {highlight}"))
        key.append(Patch(fc=HELD, ec=INK, label=f"first {highlight} group"))
    key += fault_key(system, 3)
    legend = ax.legend(
        handles=key,
        loc="upper center",
        bbox_to_anchor=(0.43, 0),
        bbox_transform=offset_copy(ax.transAxes, ax.figure.figure, y=-18, units="points"),
        ncols=2,
        frameon=False,
        fontsize=SMALL_PT,
        columnspacing=1,
        labelspacing=0.3,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
