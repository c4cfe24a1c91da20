"""What a job's fabric is made of: the NICs, switch ports and links that cost money and power."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Num, ceil, log2, maximum, some, where
from perfmodel.systems.cluster import System
from perfmodel.systems.dragonfly import LOCAL_HOPS
from perfmodel.systems.fabric import Fabric
from perfmodel.systems.racks import SERVER_GPUS
from perfmodel.systems.torus import torus_of


class Inventory(NamedTuple):
    """Sums of one-way rates, in Gbit/s. A link counts once, and a port at each switch it joins."""

    nics: Num
    nic_gbps: Num
    switch_port_gbps: Num  # between nodes
    link_gbps: Num  # cables between nodes: from a NIC, or between two switches
    scaleup_port_gbps: Num  # 0 on a mesh or a torus
    scaleup_link_gbps: Num


class LongLinks(NamedTuple):
    """The links that cost more for their length, in Gbit/s."""

    scaleup_cable_gbps: Num  # of the scale-up links, the copper ones that leave a server
    scaleup_optics_gbps: Num  # and the optical ones
    wan_gbps: Num


class _ScaleUp(NamedTuple):
    """For each GPU, as multiples of its scale-up rate."""

    ports: Num
    links: Num
    cables: Num
    optics: Num


def inventory(system: System) -> Inventory:
    """The fabric as built, so faults take nothing from it. A job on several nodes has them whole,
    and its share of the switches above them; a job on one node has no network."""
    if (sites := system.network.sites) > 1:
        return Inventory(*(sites * amount for amount in _of_a_site(system.one_site, joined=True)))
    return _of_a_site(system, joined=False)


def _of_a_site(system: System, joined: bool) -> Inventory:
    """A lone node that is `joined` to other sites has its NICs, cabled to the gateway."""
    fabric = system.fabric
    nic_gbps = system.nic_bytes_per_s * 8e-9
    scaleup_gbps = 8 * (0.0 if (rate := system.gpu.scaleup_gbytes_per_s) is None else rate)
    if fabric.graph_file:
        counts = _on_graph(system.plain_fabric._replace(degraded=(), failed=()))
        units = (1.0, nic_gbps, nic_gbps, nic_gbps, scaleup_gbps, scaleup_gbps)
        return Inventory(*(n * unit + own for (n, own), unit in zip(counts, units, strict=True)))
    nodes = ceil(fabric.num_devices / fabric.node_ranks)
    devices = where(nodes > 1, nodes * fabric.node_size, fabric.num_devices)
    nics = devices * ((nodes > 1) | joined)
    injected, trunks = nics * nic_gbps, _trunks(fabric) * (nodes > 1)
    inside = devices * scaleup_gbps * (fabric.node_size > 1)
    between = injected * (1 + 2 * trunks), injected * (1 + trunks)
    return Inventory(nics, injected, *between, *(inside * x for x in _scale_up(system)[:2]))


def long_links(system: System, scaleup_link_gbps: Num) -> LongLinks:
    """Return them, from all of its scale-up links. A graph's are taken to be as long as those of a
    regular fabric with its largest node."""
    network, site = system.network, system.one_site
    if network.graph:
        from perfmodel.systems.paths import wiring

        size = int(np.bincount(wiring(system.plain_fabric).node_of).max())
        site = site.model_copy(update={"gpus_per_node": size})
    _, links, cables, optics = _scale_up(site)
    each = scaleup_link_gbps / maximum(links, 1e-30)
    wan_gbps = 0.0 if network.sites == 1 or network.wan_gbps is None else network.wan_gbps
    return LongLinks(each * cables, each * optics, network.sites * wan_gbps)


def _trunks(fabric: Fabric) -> Num:
    """The rate of the cables between switches, over that of the NICs."""
    if fabric.topology == "dragonfly":  # each cable serves the switches at both of its ends
        groups, switches, _ = fabric.dragonfly
        return (LOCAL_HOPS * (switches > 1) + fabric.global_taper * (groups > 1)) / 2
    nodes = fabric.cluster_devices / fabric.node_size
    spines = (nodes > fabric.leaf_nodes) | ((fabric.topology == "rail") & (fabric.node_size > 1))
    cores = fabric.has_cores & (nodes > fabric.pod_nodes)
    return spines / fabric.oversubscription * (1 + cores / fabric.spine_oversubscription)


def _scale_up(system: System) -> _ScaleUp:
    """A domain past one switch's radix needs more tiers, each of which adds two ports and a link.
    Copper joins what one rack holds, and the links above that are optical."""
    fabric, network = system.fabric, system.network
    size, reach = fabric.node_size, network.copper_reach_gpus
    if torus := torus_of(fabric):
        links = torus.links_per_chip / torus.ports
        # A rack is a block of the torus, and the links through its faces leave it.
        optics = links * (size > reach) * reach ** (-1 / len(torus.lengths))
        return _ScaleUp(0.0, links, (links - optics) * (size > SERVER_GPUS), optics)
    radix, boards = network.scaleup_radix, some(fabric.board_size)
    if boards:  # its uplinks serve a board, and the switches above join boards
        above = _tiers(size / fabric.board_oversubscription, radix) / fabric.board_oversubscription
    else:
        above = _tiers(size, radix) - 1
    # The first tier is in the rack, or on the board, unless one switch spans several racks.
    far, spanning = size > reach, (above == 0) & (size > reach)
    optics = above * far + spanning
    cables = (above + (not boards) - optics) * (size > SERVER_GPUS)
    mesh, paired = fabric.mesh_peers > 0, (size - 1) / maximum(fabric.mesh_peers, 1) / 2
    links = where(mesh, paired, 1 + above)
    share = links / (1 + above)
    return _ScaleUp(where(mesh, 0.0, 1 + 2 * above), links, cables * share, optics * share)


def _tiers(endpoints: Num, radix: Num) -> Num:
    """Return the tiers of a tree that never blocks: each joins radix / 2 times as many."""
    return 1 + maximum(ceil(log2(endpoints / radix) / log2(radix / 2) - 1e-9), 0)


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
