"""The time of a collective: that of the quickest algorithm its library may choose."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from perfmodel.arrays import Num, masked, minimum, scalar, scale, some
from perfmodel.constants import Constants
from perfmodel.costs.algorithms import Algorithms, Curve
from perfmodel.costs.price import Transfer
from perfmodel.operations import Collective, Group
from perfmodel.systems.cluster import System
from perfmodel.systems.routing import busiest_link, routes


class _Known(NamedTuple):
    algorithms: Algorithms
    curves: dict[tuple[str, str, int, bool], list[Curve]]


_KNOWN: WeakKeyDictionary[Group, _Known] = WeakKeyDictionary()


def price_collective(op: Collective, system: System, constants: Constants) -> Transfer:
    """What `op` takes with every group of its domain running at once, and nothing else."""
    route = routes(op.group, system)
    present = (op.size_bytes > 0) & (route.spread.ranks > 1)
    if not some(present):
        return Transfer(0.0, 0.0, 0.0, route.crosses_nodes)
    size = masked(op.size_bytes, present)
    root = size**0.5
    first, *others = _curves(op, system, constants)
    time_s, scale_up, scale_out = _time_s(first, root), first.scale_up, first.scale_out
    for curve in others:
        time_s = minimum(time_s, _time_s(curve, root))
        # The least of any algorithm, so that a change of algorithm never adds to contention.
        scale_up, scale_out = minimum(scale_up, curve.scale_up), minimum(scale_out, curve.scale_out)
    busy_s = scale(scale_up, size), scale(scale_out, size)
    return Transfer(masked(time_s, present), *busy_s, route.crosses_nodes)


def describe_collective(op: Collective, system: System, constants: Constants) -> tuple[str, str]:
    """For a batch of one: the algorithm, and the link that limits it. Empty if nothing is sent."""
    route = routes(op.group, system)
    if scalar(op.size_bytes) <= 0 or scalar(route.spread.ranks) <= 1:
        return "", ""
    root = op.size_bytes**0.5
    curve = min(_curves(op, system, constants), key=lambda curve: scalar(_time_s(curve, root)))
    scale_out = scalar(curve.scale_out) > scalar(curve.scale_up)
    two_level = curve.algorithm == "in_switch" and some(route.crosses_nodes)
    link = busiest_link(op.group, system, curve.pattern, scale_out)
    return "hierarchical" if two_level else curve.algorithm, link


def _time_s(curve: Curve, root_bytes: Num) -> Num:
    return curve.latency_s + root_bytes * (curve.ramp + root_bytes * curve.slope)


def _curves(op: Collective, system: System, constants: Constants) -> list[Curve]:
    """Curves do not depend on the size, so a group's collectives share them."""
    route, known = routes(op.group, system), _KNOWN.get(op.group)
    if not (known and known.algorithms.route is route and known.algorithms.constants is constants):
        known = _KNOWN[op.group] = _Known(Algorithms(route, constants), {})
    kind = "all_gather" if op.kind == "reduce_scatter" else op.kind
    key = kind, op.library, op.copies, op.ring
    if key not in known.curves:
        known.curves[key] = known.algorithms.curves(op)
    return known.curves[key]
