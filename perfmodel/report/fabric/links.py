"""What a step does to each link, as every drawing of a fabric shows it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.lines import Line2D

from perfmodel.arrays import Array, Num, scalar
from perfmodel.errors import ConfigError
from perfmodel.operations import Group
from perfmodel.report.style import SMALL_PT
from perfmodel.systems.cluster import System
from perfmodel.systems.fabric import Fabric, devices_of_ranks
from perfmodel.systems.graphs import working_graph
from perfmodel.systems.paths import link_loads, wiring
from perfmodel.systems.patterns import Pattern, Shape
from perfmodel.systems.routing import Routes

# A domain's groups, their pattern, and the bytes that one rank sends in a step.
Domains: TypeAlias = Mapping[str, tuple[Group, Pattern, Num]]

IDLE, FAULT, HELD, INK = "#d9d9d9", "#d62728", "#ffd966", "#333333"
BUSY_LABEL = "busy time per step, at full rate (ms)"
_FAULTS_NAMED = 3


class Line(NamedTuple):
    """A link, or several that are drawn as one."""

    busy_ms: float = 0.0  # of the busiest
    highlighted: bool = False
    faulty: bool = False

    def colour(self, scale: ScalarMappable) -> Any:
        return scale.to_rgba(np.array(self.busy_ms)) if self.busy_ms else IDLE


def healthy_fabric(system: System) -> Fabric:
    return system.plain_fabric._replace(degraded=(), failed=())


def first_group(system: System, groups: Domains, name: str | None) -> list[int]:
    """The devices of a domain's first group."""
    ranks = [] if name is None else _shape(system, groups, name).members()[0]
    return [int(device) for device in devices_of_ranks(healthy_fabric(system))[ranks]]


def links(system: System, groups: Domains, highlight: str | None) -> dict[tuple[str, str], Line]:
    """Every link, failed ones too, by the names of its ends."""
    wires, working = wiring(system.plain_fabric), working_graph(system.plain_fabric)
    busy, idle = _busy_ms(system, groups), np.zeros((2, len(wires.ends)))
    total = sum(busy.values(), idle).max(axis=0).tolist()
    used = busy.get(highlight or "", idle).max(axis=0).astype(bool).tolist()
    built = working_graph(healthy_fabric(system)).edges
    found = {ends: Line(faulty=True) for ends in built if not working.has_edge(*ends)}
    for (i, j), busy_ms, highlighted in zip(wires.ends.tolist(), total, used, strict=True):
        a, b = wires.names[i], wires.names[j]
        found[a, b] = Line(busy_ms, highlighted, "speed" in working[a][b])
    return found


def merged(
    each: Mapping[tuple[str, str], Line], drawn_at: Callable[[str, str], Iterable[tuple[Any, Any]]]
) -> dict[tuple[Any, Any], Line]:
    """The links that are drawn between the same two places, as one line."""
    lines: dict[tuple[Any, Any], Line] = {}
    for ends, link in each.items():
        for places in drawn_at(*ends):
            key = min(places), max(places)
            lines[key] = Line._make(map(max, lines.get(key, link), link))
    return lines


def colour_scale(lines: Iterable[Line]) -> ScalarMappable:
    colours = ListedColormap(colormaps["viridis_r"](np.linspace(0.1, 1, 128)))
    most_ms = max((line.busy_ms for line in lines), default=0.0)
    return ScalarMappable(Normalize(0, most_ms or 1.0), colours)


def colour_bar(ax: Axes, scale: ScalarMappable) -> None:
    bar = ax.figure.colorbar(scale, ax=ax, location="bottom", shrink=0.8, aspect=35, pad=0.02)
    bar.set_label(BUSY_LABEL, fontsize=SMALL_PT)
    bar.ax.tick_params(labelsize=SMALL_PT, length=2)
    bar.ax.locator_params(axis="x", nbins=5)


def fault_key(system: System, width_pt: float) -> list[Line2D]:
    network = system.network
    faults = [f"{name} failed" for name in network.failed]
    faults += [f"{name} at {speed:.0%}" for name, speed in network.degraded.items()]
    faults += [f"GPU {device} at {speed:.0%}" for device, speed in network.slow_gpus.items()]
    more = len(faults) - _FAULTS_NAMED
    label = "\n".join(faults[:_FAULTS_NAMED] + [f"and {more} more"] * (more > 0))
    return [Line2D([], [], color=FAULT, linewidth=width_pt, linestyle=":", label=label)] * bool(
        faults
    )


def _shape(system: System, groups: Domains, name: str) -> Shape:
    shape = Routes(groups[name][0], system).shape()
    if shape is None or shape.world > system.num_devices:
        raise ConfigError(f"the groups of {name} do not tile the system's ranks")
    return shape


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
