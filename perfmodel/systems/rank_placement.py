"""A system seen from outside: its graph, and where each rank sits."""

import os
from typing import Any, NamedTuple

from perfmodel.arrays import scalar
from perfmodel.systems.cluster import System
from perfmodel.systems.fabric import SCALE_UP_LINKS, devices_of_ranks, levels


class Seat(NamedTuple):
    """Where a rank sits."""

    rank: int
    device: int
    node: int
    rail: int  # its place in the node
    leaf: str  # the switch that its NIC joins, by its name in the graph; empty if there is none


def seats(system: System) -> list[Seat]:
    """The seat of every rank of the job."""
    fabric = system.plain_fabric
    device, size = devices_of_ranks(fabric), int(fabric.node_size)
    if fabric.edited or fabric.sites > 1:
        from perfmodel.systems.graphs import working_graph
        from perfmodel.systems.paths import wiring

        wires, working = wiring(fabric), working_graph(fabric)
        node, rail = wires.node_of[device], wires.rail_of[device]
        leaves = [_leaf_of(working, wires.names[gpu]) for gpu in wires.gpus[device]]
    else:
        node, rail = divmod(device, size)
        numbers = levels(fabric)["leaf"].switch_of(device, size)
        leaves = [f"leaf{leaf}" if fabric.nodes > 1 else "" for leaf in numbers]
    rows = zip(device.tolist(), node.tolist(), rail.tolist(), leaves, strict=True)
    return [Seat(rank, *row) for rank, row in enumerate(rows)]


def graph(system: System) -> Any:
    """The interconnect as a networkx graph, faults included. A vertex has a `kind`, a GPU its
    `device`, and a link its one-way `gbytes_per_s`."""
    from perfmodel.systems.graphs import link_class, working_graph

    result = working_graph(system.plain_fabric).copy()
    kinds = dict(result.nodes(data="kind"))
    for a, b, data in result.edges(data=True):
        if "gbytes_per_s" not in data:
            inside = link_class(kinds[a], kinds[b]) in SCALE_UP_LINKS
            rate = system.scaleup_bytes_per_s if inside else system.nic_bytes_per_s
            data["gbytes_per_s"] = scalar(rate) / 1e9 * data.pop("share", 1.0)
        data["gbytes_per_s"] *= data.pop("speed", 1.0)
    return result


def export_graph(system: System, path: str | os.PathLike[str]) -> None:
    """Save the interconnect as GraphML (.graphml) or node-link JSON (.json)."""
    from perfmodel.systems.graphs import write_graph

    write_graph(graph(system), path)


def _leaf_of(working: Any, gpu: str) -> str:
    nics = [other for other in working[gpu] if working.nodes[other]["kind"] == "nic"]
    near = (other for port in (gpu, *nics) for other in working[port])
    return next((other for other in near if working.nodes[other]["kind"] == "leaf"), "")
