"""What a job's fabric is made of: the NICs, switch ports and links that cost money and power."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Num, ceil, maximum, some, where
from perfmodel.systems.cluster import System
from perfmodel.systems.dragonfly import LOCAL_HOPS
from perfmodel.systems.fabric import Fabric
from perfmodel.systems.torus import torus_of


class Inventory(NamedTuple):
    """Sums of one-way rates, in Gbit/s. A link counts once, and a port at each switch it joins."""

    nics: Num
    nic_gbps: Num
    switch_port_gbps: Num  # between nodes
    link_gbps: Num  # cables between nodes: from a NIC, or between two switches
    scaleup_port_gbps: Num  # 0 on a mesh or a torus
    scaleup_link_gbps: Num


def inventory(system: System) -> Inventory:
    """The fabric as built, so faults take nothing from it. A job on several nodes has them whole,
    and its share of the switches above them; a job on one node has no network."""
    fabric = system.fabric
    nic_gbps = system.nic_bytes_per_s * 8e-9
    scaleup_gbps = 8 * (0.0 if (rate := system.gpu.scaleup_gbytes_per_s) is None else rate)
    if fabric.graph_file:
        counts = _on_graph(system.plain_fabric._replace(degraded=(), failed=()))
        units = (1.0, nic_gbps, nic_gbps, nic_gbps, scaleup_gbps, scaleup_gbps)
        return Inventory(*(n * unit + own for (n, own), unit in zip(counts, units, strict=True)))
    nodes = ceil(fabric.num_devices / fabric.node_ranks)
    devices = where(nodes > 1, nodes * fabric.node_size, fabric.num_devices)
    nics = devices * (nodes > 1)
    injected, trunks = nics * nic_gbps, _trunks(fabric)
    ports, links = _scale_up(fabric)
    inside = devices * scaleup_gbps * (fabric.node_size > 1)
    between = injected * (1 + 2 * trunks), injected * (1 + trunks)
    return Inventory(nics, injected, *between, inside * ports, inside * links)


def _trunks(fabric: Fabric) -> Num:
    """The rate of the cables between switches, over that of the NICs."""
    if fabric.topology == "dragonfly":  # each cable serves the switches at both of its ends
        groups, switches, _ = fabric.dragonfly
        return (LOCAL_HOPS * (switches > 1) + fabric.global_taper * (groups > 1)) / 2
    nodes = fabric.cluster_devices / fabric.node_size
    spines = (nodes > fabric.leaf_nodes) | ((fabric.topology == "rail") & (fabric.node_size > 1))
    cores = fabric.has_cores & (nodes > fabric.pod_nodes)
    return spines / fabric.oversubscription * (1 + cores / fabric.spine_oversubscription)


def _scale_up(fabric: Fabric) -> tuple[Num, Num]:
    """Switch ports and links for each GPU, as multiples of its scale-up rate."""
    if torus := torus_of(fabric):
        return 0.0, torus.links_per_chip / torus.ports
    uplinks = 1 / fabric.board_oversubscription if some(fabric.board_size) else 0.0
    mesh, paired = fabric.mesh_peers > 0, (fabric.node_size - 1) / maximum(fabric.mesh_peers, 1) / 2
    return where(mesh, 0.0, 1 + 2 * uplinks), where(mesh, paired, 1 + uplinks)


@lru_cache(maxsize=8)
def _on_graph(fabric: Fabric) -> list[tuple[float, float]]:
    """For each field: multiples of the system's rate, and Gbit/s of links with their own."""
    from perfmodel.systems.paths import wiring

    wires = wiring(fabric)
    kinds = np.array(wires.kinds)[wires.ends]
    gpus, nics = (kinds == "gpu").sum(axis=1), (kinds == "nic").sum(axis=1)
    inside = np.isin(kinds, ("gpu", "board", "switch")).sum(axis=1)
    cable = ~wires.scale_up & ~((nics == 1) & (inside == 1))  # a NIC's slot is no cable
    # A GPU that is cabled straight to the network has a NIC of its own.
    adapters = cable * (nics + gpus)
    weights = (
        adapters,
        cable * (2 - nics - gpus),
        cable,
        wires.scale_up * (2 - gpus),
        wires.scale_up,
    )
    rates = wires.capacity * ~wires.own_rate, wires.capacity * wires.own_rate * 8e-9
    count = wires.kinds.count("nic") + float((cable * gpus).sum())
    return [(count, 0.0), *((float(w @ rates[0]), float(w @ rates[1])) for w in weights)]
