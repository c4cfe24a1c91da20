"""Draw the interconnect, with links coloured by how long a step keeps them busy."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch

from perfmodel.arrays import Array, Num, scalar
from perfmodel.errors import ConfigError, suggest
from perfmodel.operations import Group
from perfmodel.report.fabric_layout import Box, fold
from perfmodel.systems.cluster import System
from perfmodel.systems.fabric import devices_of_ranks
from perfmodel.systems.graphs import LINK_MARK, Graph, working_graph
from perfmodel.systems.paths import link_loads, wiring
from perfmodel.systems.patterns import Pattern, Shape
from perfmodel.systems.routing import Routes

# A domain's groups, their pattern, and the bytes that one rank sends in a step.
Domains: TypeAlias = Mapping[str, tuple[Group, Pattern, Num]]

_TIERS = {
    "switch": "scale-up\nswitches",
    "board": "boards",
    "gpu": "GPUs",
    "nic": "NICs",
    "leaf": "leaves",
    "spine": "spines",
    "core": "cores",
}
_IDLE, _FAULT, _HELD, _INK = "#d9d9d9", "#d62728", "#ffd966", "#333333"
_FAULTS_NAMED = 3


@dataclass
class _Line:
    """The links between two boxes."""

    busy_ms: float = 0.0  # of the busiest
    highlighted: bool = False
    faulty: bool = False


def plot_fabric(
    system: System, groups: Domains, highlight: str | None = None, ax: Axes | None = None
) -> Axes:
    """The fabric under a step's traffic. Equal parts are folded into one box, and the links
    between two boxes into one line with the colour of the busiest."""
    if highlight is not None and highlight not in groups:
        raise ConfigError(
            f"highlight = '{highlight}': no such domain; {suggest(highlight, groups)}"
        )
    if ax is None:
        ax = Figure(figsize=(13, 6.5), layout="constrained").add_subplot()
    healthy = system.plain_fabric._replace(degraded=(), failed=())
    graph = working_graph(healthy)
    held: list[int] = []
    if highlight is not None:
        ranks = _shape(system, groups, highlight).members()[0]
        held = devices_of_ranks(healthy)[ranks].tolist()
    faulty = _faulty_vertices(system, graph)
    boxes = fold(graph, wiring(healthy), faulty, held)
    places = _places(graph, boxes)

    lines = _lines(system, graph, boxes, groups, highlight)
    scale = _draw_lines(ax, lines, places)
    wires = wiring(healthy)
    _draw_boxes(ax, boxes, places, {wires.names[i] for i in wires.gpus[held]}, set(faulty))
    _label_tiers(ax, boxes, places)
    ax.figure.colorbar(scale, ax=ax, label="busy time per step, at full rate (ms)", shrink=0.8)
    _draw_key(ax, system, highlight)
    fabric = "own graph" if healthy.graph_file else healthy.topology.replace("_", " ")
    network = f", {fabric}" if wires.node_of.any() else ""
    title = f"{system.name or system.gpu.name}: {system.num_devices:,} GPUs{network}"
    if system.node_ranks < min(system.node_size, system.num_devices):
        title += f", {system.node_ranks:.0f} of each node's {system.node_size}"
    ax.set_title(title, loc="left", parse_math=False)
    return ax


def _shape(system: System, groups: Domains, name: str) -> Shape:
    shape = Routes(groups[name][0], system).shape()
    if shape is None or shape.world > system.num_devices:
        raise ConfigError(f"the groups of {name} do not tile the system's ranks")
    return shape


def _faulty_vertices(system: System, graph: Graph) -> list[str]:
    network = system.network
    parts = [*network.failed, *network.degraded]
    ends = [
        end for part in parts for end in ([part] if part in graph else part.split(LINK_MARK, 1))
    ]
    slow = [name for name, device in graph.nodes(data="device") if device in network.slow_gpus]
    return list(dict.fromkeys(ends + slow))


def _busy_ms(system: System, groups: Domains) -> dict[str, Array]:
    """For each domain, each working link's time in each direction."""
    fabric, busy = system.plain_fabric, {}
    rates = wiring(fabric).bytes_per_s(system)
    for name, (group, pattern, sent_bytes) in groups.items():
        if (ranks := scalar(group.size)) > 1:
            buffer = scalar(sent_bytes) * (ranks / (ranks - 1) if pattern == "all_to_all" else 1)
            loads = link_loads(_shape(system, groups, name), fabric, pattern)
            busy[name] = loads * buffer / rates * 1e3
    return busy


def _lines(
    system: System, graph: Graph, boxes: list[Box], groups: Domains, highlight: str | None
) -> dict[tuple[int, int], _Line]:
    box_of = {name: i for i, box in enumerate(boxes) for name in box.members}
    wires, working = wiring(system.plain_fabric), working_graph(system.plain_fabric)
    busy, idle = _busy_ms(system, groups), np.zeros((2, len(wires.ends)))
    total = sum(busy.values(), idle).max(axis=0).tolist()
    used = busy.get(highlight or "", idle).max(axis=0).astype(bool).tolist()
    lines: dict[tuple[int, int], _Line] = {}

    def line_of(a: str, b: str) -> _Line:
        first, second = sorted((box_of[a], box_of[b]))
        return lines.setdefault((first, second), _Line())

    for a, b in graph.edges:
        line_of(a, b).faulty |= not working.has_edge(a, b) or "speed" in working[a][b]
    for (i, j), busy_ms, highlighted in zip(wires.ends.tolist(), total, used, strict=True):
        line = line_of(wires.names[i], wires.names[j])
        line.busy_ms, line.highlighted = max(line.busy_ms, busy_ms), line.highlighted or highlighted
    return lines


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
        if crowded or kind in ("leaf", "spine", "core"):
            wanted = (np.argsort(np.argsort(wanted.round(9), kind="stable")) + 0.5) / len(tier)
        xs += list(wanted)
        x_of |= {name: x for box, x in zip(tier, wanted, strict=True) for name in box.members}
    return np.array([xs, [rows.index(box.kind) for box in boxes]]).T


def _draw_lines(ax: Axes, lines: dict[tuple[int, int], _Line], places: Array) -> ScalarMappable:
    colours = ListedColormap(colormaps["viridis_r"](np.linspace(0.1, 1, 128)))
    most_ms = max((line.busy_ms for line in lines.values()), default=0.0)
    scale = ScalarMappable(Normalize(0, most_ms or 1.0), colours)
    for (i, j), line in sorted(lines.items(), key=lambda item: item[1].busy_ms):
        left, right = sorted(tuple(places[k]) for k in (i, j))
        width = 2.6 if line.highlighted else 1.0
        strokes = [(colours(line.busy_ms / most_ms) if line.busy_ms else _IDLE, width, "-", 1)]
        if line.faulty:
            strokes = [(_FAULT, width + 5, ":", 2), (*strokes[0][:3], 3)]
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
            "facecolor": "white" if held.isdisjoint(box.members) else _HELD,
            "edgecolor": _FAULT if hurt else _INK,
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
    network = system.network
    folded = "\N{MULTIPLICATION SIGN}n: equal parts, folded"
    key = [Patch(fc="white", ec=_INK, label=folded), Line2D([], [], color=_IDLE, label="idle")]
    if highlight is not None:
        key.append(Line2D([], [], color=_INK, linewidth=2.6, label=f"carries {highlight}"))
        key.append(Patch(fc=_HELD, ec=_INK, label=f"first {highlight} group"))
    faults = [f"{name} failed" for name in network.failed]
    faults += [f"{name} at {speed:.0%}" for name, speed in network.degraded.items()]
    faults += [f"GPU {device} at {speed:.0%}" for device, speed in network.slow_gpus.items()]
    if faults:
        more = len(faults) - _FAULTS_NAMED
        label = "\n".join(faults[:_FAULTS_NAMED] + [f"and {more} more"] * (more > 0))
        key.append(Line2D([], [], color=_FAULT, linewidth=4, linestyle=":", label=label))
    legend = ax.legend(
        handles=key, loc="upper center", bbox_to_anchor=(0.5, -0.05), ncols=5, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
