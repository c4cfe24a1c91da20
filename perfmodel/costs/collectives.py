"""The time of a collective: that of the quickest algorithm its library may choose."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from perfmodel.arrays import Mask, Num, add, masked, minimum, scalar, scale, some
from perfmodel.constants import Constants
from perfmodel.costs.algorithms import Algorithms, Curve
from perfmodel.lazy import cached_property
from perfmodel.operations import Collective, Group
from perfmodel.systems.cluster import System
from perfmodel.systems.fabric import Fabric
from perfmodel.systems.routing import Routes, busiest_link


@dataclass(frozen=True, eq=False)
class Transfer:
    """A collective's time when it has the fabric to itself."""

    time_s: Num
    crosses_nodes: Mask = False
    scale_up_s: Num = 0.0  # how long it keeps its busiest scale-up link busy: for contention
    scale_out_s: Num = 0.0  # the same for NICs and the links above them


class Collectives:
    """Collectives on one system. Curves do not depend on size, so those of a group share them."""

    def __init__(self, system: System, constants: Constants) -> None:
        self.system, self.constants = system, constants
        self._algorithms: dict[Group, Algorithms] = {}
        self._curves: dict[tuple[object, ...], list[Curve]] = {}

    @cached_property
    def _fabric(self) -> Fabric:
        return self.system.fabric

    def routes(self, group: Group) -> Routes:
        if group not in self._algorithms:
            routes = Routes(group, self.system, self._fabric)
            self._algorithms[group] = Algorithms(routes, self.constants)
        return self._algorithms[group].route

    def transfer(self, op: Collective) -> Transfer:
        """What `op` takes with every group of its domain running at once, and nothing else."""
        route = self.routes(op.group)
        present = (op.size_bytes > 0) & (route.spread.ranks > 1)
        if not some(present):
            return Transfer(0.0, route.crosses_nodes)
        size = masked(op.size_bytes, present)
        root = size**0.5
        first, *others = self._curves_of(op)
        time_s, up, out = _time_s(first, root), first.scale_up, first.scale_out
        for curve in others:
            time_s = minimum(time_s, _time_s(curve, root))
            # The least of any algorithm, so that a change of algorithm never adds to contention.
            up, out = minimum(up, curve.scale_up), minimum(out, curve.scale_out)
        trips = 2 if op.kind == "all_reduce" else 1
        time_s = add(time_s, scale(route.path_latency_s(first.pattern), trips))
        busy_s = scale(up, size), scale(out, size)
        return Transfer(masked(time_s, present), route.crosses_nodes, *busy_s)

    def wire_s(self, op: Collective) -> Num:
        """Return the least time that the links' datasheet rates allow any of its algorithms."""
        route = self.routes(op.group)
        if not some(present := (op.size_bytes > 0) & (route.spread.ranks > 1)):
            return 0.0
        per_byte_s = reduce(minimum, (x.wire_s_per_byte(route) for x in self._curves_of(op)))
        return masked(op.size_bytes, present) * per_byte_s

    def describe(self, op: Collective) -> tuple[str, str]:
        """For a batch of one: the algorithm and the limiting link. Empty if nothing is sent."""
        route = self.routes(op.group)
        if scalar(op.size_bytes) <= 0 or scalar(route.spread.ranks) <= 1:
            return "", ""
        curve = min(self._curves_of(op), key=lambda each: scalar(_time_s(each, op.size_bytes**0.5)))
        link = busiest_link(route, curve.pattern, scalar(curve.scale_out) > scalar(curve.scale_up))
        two_level = curve.algorithm == "in_switch" and some(route.crosses_nodes)
        return "hierarchical" if two_level else curve.algorithm, link

    def _curves_of(self, op: Collective) -> list[Curve]:
        kind = "all_gather" if op.kind == "reduce_scatter" else op.kind
        copies = (x.shape, x.tobytes()) if isinstance(x := op.copies, np.ndarray) else x
        key = op.group, kind, op.library, copies, op.ring, op.expert_groups
        if key not in self._curves:
            self._curves[key] = self._algorithms[op.group].curves(op)
        return self._curves[key]


def _time_s(curve: Curve, root_bytes: Num) -> Num:
    return curve.latency_s + root_bytes * (curve.ramp + root_bytes * curve.slope)
