"""How a domain's rank groups load the links, for one layout or a batch.

Aligned groups on a regular fabric take a closed form. Any other row is worked out once for each
distinct shape: by counting flows, or on the graph if the fabric has been edited.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from perfmodel.arrays import Mask, Num, largest, maximum, scalar, some
from perfmodel.config import MAX_DEVICES
from perfmodel.operations import Axis, Group
from perfmodel.systems import closed_form, torus
from perfmodel.systems.cluster import System
from perfmodel.systems.fabric import (
    LINKS,
    SCALE_OUT_LINKS,
    SCALE_UP_LINKS,
    Fabric,
    levels,
    thin_levels,
)
from perfmodel.systems.patterns import Pattern, Shape, Spread

_LARGEST_ROUTED = 2**10  # chips; past it, ragged groups on a torus take the closed form too


class Busy(NamedTuple):
    """Seconds of the busiest link at its full rate, for each byte of a pattern."""

    scale_up: Num
    scale_out: Num


class Routes:
    """The groups of one domain on one system."""

    def __init__(self, group: Group, system: System, fabric: Fabric | None = None) -> None:
        """A caller with many groups to route gives the system's `fabric`."""
        self.system, self.fabric = system, (fabric or system.fabric).without_idle
        # Illegal rows of a batch may hold zeros.
        self.axes = [Axis(maximum(size, 1), maximum(stride, 1)) for size, stride in group.axes]
        self.world = group.world
        self._busy: dict[Pattern, Busy] = {}
        self._uneven = self.fabric.edited or self.fabric.mapped | closed_form.misaligned(
            self.axes, self.world, self.fabric.node_size
        )
        aligned = closed_form.aligned_spread(self.axes, self.fabric.node_size)
        self.spread = Spread(*self._amended(aligned, self._uneven, _spread))
        self.crosses_nodes: Mask = self.spread.nodes > 1
        self.torus = torus.torus_of(self.fabric)
        if self.fabric.graph_file:
            from perfmodel.systems.paths import wiring

            self.torus = wiring(system.plain_fabric).torus
        self.lines = torus.lines(self.axes, self.torus) if self.torus else []

    @property
    def links_between_nodes(self) -> Num:
        """On the longest path: up a tree and down, or NIC, local, global, local and NIC."""
        fabric = self.fabric
        if fabric.topology == "dragonfly":
            return 5
        span = largest(axis.size * axis.stride for axis in (Axis(1, 1), *self.axes))
        _, leaf, pod = levels(fabric).values()
        return 2 + 2 * (span > leaf.devices) + 2 * ((span > pod.devices) & fabric.has_cores)

    @property
    def on_mesh(self) -> Mask:
        """Whether the GPUs of a node are joined directly, with no switch."""
        if self.fabric.graph_file:
            from perfmodel.systems.paths import wiring

            return wiring(self.system.plain_fabric).mesh
        return self.fabric.mesh_peers > 0

    def path_latency_s(self, pattern: Pattern) -> Num:
        """Return what a graph's links state for the longest way that a pattern takes."""
        if not self.fabric.graph_file:
            return 0.0
        from perfmodel.systems.paths import path_latency_us

        return 1e-6 * self._amended([0.0], True, path_latency_us, pattern == "chain")[0]

    def crosses_rails(self, pattern: Pattern) -> Mask:
        """Return whether bytes for another rail must cross their node before they leave it. Rings
        stay on their rails."""
        apart = self.fabric.topology == "rail_only"
        if self.fabric.edited:
            from perfmodel.systems.paths import wiring

            apart = bool((wiring(self.system.plain_fabric).island_of > 0).any())
        return apart and pattern != "ring" and self.crosses_nodes

    def busy(self, pattern: Pattern) -> Busy:
        if pattern not in self._busy:
            times = self.link_times(pattern)
            planes = (SCALE_UP_LINKS, SCALE_OUT_LINKS)
            self._busy[pattern] = Busy(
                *(reduce(maximum, [times[k] for k in links if k in times]) for links in planes)
            )
        return self._busy[pattern]

    def link_times(self, pattern: Pattern) -> dict[str, Num]:
        """Seconds per byte for each class of link that could be the busiest."""
        fabric = self.fabric
        if fabric.edited:
            found = self._amended([0.0] * 2 * len(LINKS), True, _routed, pattern)
            loads, own_rates = found[: len(LINKS)], found[len(LINKS) :]
            return {
                link: maximum(self._seconds(link, load), seconds)
                for link, load, seconds in zip(LINKS, loads, own_rates, strict=True)
            }
        exact = closed_form.aligned_loads(self.axes, self.spread, fabric, pattern)
        thin = thin_levels(fabric)
        rows = self._uneven if thin or fabric.topology == "rail_only" else fabric.mapped
        for level in thin:
            rows = rows | closed_form.misaligned(self.axes, self.world, level.devices)
        if fabric.topology == "dragonfly":  # whose groups need not hold whole nodes
            rows = rows | (thin[-1].devices % fabric.node_size > 0)
        loads = self._amended(list(exact.values()), rows, _counted, pattern, tuple(exact))
        by_link = dict(zip(exact, loads, strict=True))
        if self.torus:
            by_link["scale_up"] = self._torus_load(self.torus, pattern)
        return {link: self._seconds(link, load) for link, load in by_link.items()}

    def _torus_load(self, shape: torus.Torus, pattern: Pattern) -> Num:
        ragged = self._uneven
        for line in self.lines:
            ragged = ragged | (line.even ^ True)
        routed = ragged & (self.fabric.cluster_devices <= _LARGEST_ROUTED)
        rows = bool(self.fabric.rank_to_device) or routed & (self.world <= self.fabric.num_devices)
        even = torus.load(self.lines, shape, pattern)
        return self._amended([even], rows, _routed_inside, pattern)[0]

    def shape(self) -> Shape | None:
        """The groups of a batch of one; None if they do not tile the ranks."""
        return _shape([scalar(value) for value in self._numbers()], self.system.plain_fabric)

    def _numbers(self) -> list[Num]:
        return [self.world, *(value for axis in self.axes for value in axis)]

    def _seconds(self, link: str, load: Num) -> Num:
        if link in SCALE_OUT_LINKS:
            return load / self.system.nic_bytes_per_s
        return load / self.system.scaleup_bytes_per_s if some(load) else 0.0

    def _amended(
        self, values: Sequence[Num], rows: Mask, find: Callable[..., Sequence[Num]], *more: Any
    ) -> Sequence[Num]:
        """`values`, with what `find` gives for each distinct legal shape among `rows`."""
        if not some(rows):
            return values
        inputs: list[Any] = [*self.fabric, *self._numbers()]

        def solve(row: list[Any]) -> Sequence[Num] | None:
            fabric = Fabric(*row[: len(self.fabric)])
            shape = _shape(row[len(self.fabric) :], fabric)
            return shape and find(shape, fabric, *more)

        varied = [i for i, value in enumerate(inputs) if isinstance(value, np.ndarray)]
        if not varied:
            return solve(inputs) or values
        chosen, *columns = np.broadcast_arrays(rows, *(inputs[i] for i in varied))
        distinct, index = _distinct(np.stack([column[chosen] for column in columns]))
        found = np.full((len(distinct), len(values)), np.nan)
        for result, numbers in zip(found, distinct, strict=True):
            for i, number in zip(varied, numbers, strict=True):
                inputs[i] = number
            result[:] = solve(inputs) or np.nan
        table = np.full((len(values), *chosen.shape), np.nan)
        table[:, chosen] = found[index].T
        return [np.where(np.isnan(new), old, new) for new, old in zip(table, values, strict=True)]


def busiest_link(route: Routes, pattern: Pattern, scale_out: bool) -> str:
    """For a batch of one: the class of the busiest link, and on an edited fabric its name."""
    system, fabric = route.system, route.system.plain_fabric
    times = {link: scalar(time) for link, time in route.link_times(pattern).items()}
    links = [link for link in (SCALE_OUT_LINKS if scale_out else SCALE_UP_LINKS) if link in times]
    link = next(k for k in links if times[k] >= 0.999 * max(times[k] for k in links))
    inside = "pcie" if system.gpu.scaleup_kind == "pcie" else "scale-up"
    label = {"scale_up": "mesh" if some(route.on_mesh) else inside, "nic": "nic"}
    label |= {"scale_up": "torus"} if route.torus else {}
    if fabric.topology == "dragonfly":
        label |= {"leaf": "local link", "spine": "global link"}
    name = label.get(link, f"{link} uplink")
    if fabric.edited and (shape := route.shape()):
        from perfmodel.systems.paths import busiest_of_class

        return f"{name} {busiest_of_class(shape, system, pattern, link)}"
    return name


def _shape(numbers: Sequence[float], fabric: Fabric) -> Shape | None:
    """From the world, then each axis's size and stride."""
    limit = fabric.num_devices if fabric.edited or fabric.mapped else MAX_DEVICES
    if not all(1 <= number <= MAX_DEVICES for number in numbers) or numbers[0] > limit:
        return None
    world, *rest = numbers
    axes = sorted(
        (stride, size) for size, stride in zip(rest[::2], rest[1::2], strict=True) if size > 1
    )
    span = 1.0
    for stride, size in axes:
        if stride % span or size % 1:
            return None
        span = stride * size
    if world % span:
        return None
    return Shape(tuple((int(size), int(stride)) for stride, size in axes), int(world))


def _distinct(columns: Any) -> tuple[list[list[float]], Any]:
    """The distinct rows of a table given by columns, and the index of each row among them."""
    order = np.lexsort(columns)
    ordered = columns[:, order]
    first = np.concatenate([[True], (ordered[:, 1:] != ordered[:, :-1]).any(axis=0)])
    index = np.empty_like(order)
    index[order] = np.cumsum(first) - 1
    return ordered[:, first].T.tolist(), index


@lru_cache(maxsize=2**14)
def _spread(shape: Shape, fabric: Fabric) -> Spread:
    if fabric.edited:
        from perfmodel.systems.paths import routed_spread

        return routed_spread(shape, fabric)
    return closed_form.counted_spread(shape, fabric)


@lru_cache(maxsize=2**14)
def _counted(shape: Shape, fabric: Fabric, pattern: Pattern, links: tuple[str, ...]) -> list[float]:
    loads = closed_form.counted(shape, fabric, pattern)
    return [loads.get(link, 0.0) for link in links]


@lru_cache(maxsize=2**14)
def _routed(shape: Shape, fabric: Fabric, pattern: Pattern) -> list[float]:
    from perfmodel.systems.paths import class_loads

    return class_loads(shape, fabric, pattern)


def _routed_inside(shape: Shape, fabric: Fabric, pattern: Pattern) -> list[float]:
    return _routed(shape, fabric, pattern)[:1]
