"""Draw a switched fabric, a row for each tier."""

import itertools
from collections import Counter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch

from perfmodel.arrays import Array
from perfmodel.report.fabric.folding import Box, fold
from perfmodel.report.fabric.links import (
    BUSY_LABEL,
    FAULT,
    HELD,
    IDLE,
    INK,
    Domains,
    Line,
    colour_scale,
    fault_key,
    first_group,
    healthy_fabric,
    links,
    merged,
)
from perfmodel.systems.cluster import System
from perfmodel.systems.graphs import LINK_MARK, Graph, working_graph
from perfmodel.systems.paths import wiring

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
    ax.figure.colorbar(scale, ax=ax, label=BUSY_LABEL, shrink=0.8)
    _draw_key(ax, system, highlight)
    fabric = "own graph" if healthy.graph_file else healthy.topology.replace("_", " ")
    network = f", {fabric}" if wires.node_of.any() else ""
    network += f", {healthy.sites} sites" * (healthy.sites > 1)
    title = f"{system.name or system.gpu.name}: {system.num_devices:,} GPUs{network}"
    if system.node_ranks < min(system.node_size, system.num_devices):
        title += f", {system.node_ranks:.0f} of each node's {system.node_size}"
    ax.set_title(title, loc="left", parse_math=False)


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
    gaps = [1 + 0.8 * (a.nodes != b.nodes) for a, b in itertools.pairwise(gpus)]
    xs = list((np.cumsum([0, *gaps]) + 0.5) / (sum(gaps) + 1))
    x_of = {name: x for box, x in zip(gpus, xs, strict=True) for name in box.members}
    for kind, members in itertools.groupby(boxes[len(gpus) :], key=lambda box: box.kind):
        tier = list(members)
        near = [{x_of[v] for name in box.members for v in graph[name] if v in x_of} for box in tier]
        wanted = np.array([np.mean(list(joined or [0.5])) for joined in near])
        crowded = np.diff(np.sort(wanted)).min(initial=1) < 0.9 / (sum(gaps) + 1)
        if crowded or kind in ("leaf", "spine", "core", "wan"):
            wanted = (np.argsort(np.argsort(wanted.round(9), kind="stable")) + 0.5) / len(tier)
        xs += list(wanted)
        x_of |= {name: x for box, x in zip(tier, wanted, strict=True) for name in box.members}
    return np.array([xs, [rows.index(box.kind) for box in boxes]]).T


def _draw_lines(ax: Axes, lines: dict[tuple[int, int], Line], places: Array) -> ScalarMappable:
    scale = colour_scale(lines.values())
    for (i, j), line in sorted(lines.items(), key=lambda item: item[1].busy_ms):
        left, right = sorted(tuple(places[k]) for k in (i, j))
        width = 2.6 if line.highlighted else 1.0
        strokes = [(line.colour(scale), width, "-", 1)]
        if line.faulty:
            strokes = [(FAULT, width + 5, ":", 2), (*strokes[0][:3], 3)]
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
    in_row = Counter(box.kind for box in boxes)
    for box, (x, y) in zip(boxes, places, strict=True):
        hurt, folded = not faulty.isdisjoint(box.members), len(box.members) > 1
        frame = {
            "boxstyle": "round,pad=0.25" if folded else "square,pad=0.3",
            "facecolor": "white" if held.isdisjoint(box.members) else HELD,
            "edgecolor": FAULT if hurt else INK,
            "linewidth": 1.8 if hurt else 0.7,
        }
        name = box.members[0]
        number = name.removeprefix(box.kind)
        text = f"\N{MULTIPLICATION SIGN}{len(box.members)}" if folded else number or name
        ax.text(
            x,
            y,
            text if len(text) <= 12 else f"{text[:11]}\N{HORIZONTAL ELLIPSIS}",
            ha="center",
            va="center",
            rotation=90 if in_row[box.kind] > 16 and len(text) > 3 else 0,
            fontsize=8 if in_row[box.kind] > 16 else 9,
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
    names = [f"node {these[0]}" if len(these) == 1 else f"{len(these):,} nodes" for these in nodes]
    ax.set_xticks([float(np.mean(xs)) for xs in nodes.values()], names)
    # A mesh needs room below its GPUs.
    ax.set(xlim=(0, 1), ylim=(-0.3 if rows["gpu"] else -0.9, len(rows) - 0.7))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def _draw_key(ax: Axes, system: System, highlight: str | None) -> None:
    folded = "\N{MULTIPLICATION SIGN}n: equal parts, folded"
    key = [Patch(fc="white", ec=INK, label=folded), Line2D([], [], color=IDLE, label="idle")]
    if highlight is not None:
        key.append(Line2D([], [], color=INK, linewidth=2.6, label=f"carries {highlight}"))
        key.append(Patch(fc=HELD, ec=INK, label=f"first {highlight} group"))
    key += fault_key(system, 4)
    legend = ax.legend(
        handles=key, loc="upper center", bbox_to_anchor=(0.5, -0.05), ncols=5, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
