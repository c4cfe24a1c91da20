"""The rules that tie a network's keys to the size of its cluster."""

import math
from collections import Counter

from perfmodel.arrays import Num, divisors
from perfmodel.config import MAX_DEVICES
from perfmodel.errors import ConfigError, either
from perfmodel.systems.fabric import Fabric
from perfmodel.systems.network import Network

_GENERATED_ONLY = (
    "radix",
    "tiers",
    "nodes_per_leaf",
    "nodes_per_pod",
    "oversubscription",
    "spine_oversubscription",
    "gpus_per_board",
    "scatter_seed",
    "cluster_nodes",
)
_TORUS_KEYS = ("shape", "wraparound")
_DRAGONFLY_KEYS = ("groups", "switches_per_group", "endpoints_per_switch", "global_taper")
_TREE_KEYS = (
    "tiers",
    "nodes_per_leaf",
    "nodes_per_pod",
    "oversubscription",
    "spine_oversubscription",
)


def check_topology(
    topology: str, network: Network, node_size: Num | None, node_ranks: int | None
) -> None:
    """Refuse the keys of another topology."""

    def refuse(keys: tuple[str, ...], why: str) -> None:
        for key in keys:
            if (value := getattr(network, key)) != Network.model_fields[key].default:
                raise ConfigError(f"network.{key} = {value}: {why}")

    if network.graph is not None:
        why = "has no effect on the fabric of network.graph; leave one of them out"
        refuse(
            _TORUS_KEYS + _DRAGONFLY_KEYS + ("topology",) * (topology in ("torus", "dragonfly")),
            why,
        )
    for name, keys in (("torus", _TORUS_KEYS), ("dragonfly", _DRAGONFLY_KEYS)):
        if topology != name:
            refuse(keys, f"describes a {name}, not {topology}; set network.topology to {name}")
    if topology == "dragonfly":
        refuse(_TREE_KEYS, f"a dragonfly has no tiers; its keys are {', '.join(_DRAGONFLY_KEYS)}")
    if topology != "torus":
        return
    refuse(("gpus_per_board",), "a torus has no switches; leave it out")
    if node_ranks is not None:
        raise ConfigError(f"ranks_per_node = {node_ranks}: ranks fill a torus; leave it out")
    if network.shape and node_size not in (None, chips := math.prod(network.shape)):
        raise ConfigError(
            f"gpus_per_node = {node_size}: on a torus a node is the slice, and network.shape has "
            f"{chips} chips; make them equal, or leave gpus_per_node out"
        )


def check_fabric(fabric: Fabric, network: Network) -> None:
    """Raise a ConfigError unless the fabric can be built and every fault names a part of it."""
    _check_ranks(fabric, network)
    if network.graph is None:
        _check_switches(fabric.one_site)
    for key in _GENERATED_ONLY if network.graph is not None else ():
        if (value := getattr(network, key)) != Network.model_fields[key].default:
            raise ConfigError(
                f"network.{key} = {value}: has no effect on the fabric of network.graph; "
                "leave one of them out"
            )
    devices = fabric.nodes * int(fabric.node_size)
    if fabric.edited:
        from perfmodel.systems.graphs import devices_in, working_graph

        devices = len(devices_in(working_graph(fabric)))
        highest = max(fabric.rank_to_device, default=fabric.num_devices - 1)
        if highest >= devices:
            raise ConfigError(
                f"network.graph has {devices} GPUs, but the job needs device {highest}; "
                "lower num_devices or change network.rank_to_device"
            )
    for device in network.slow_gpus:
        if device >= devices:
            raise ConfigError(f"network.slow_gpus: no device {device}; they are 0 to {devices - 1}")


def check_ranks_per_node(ranks: int | None, node_size: int, network: Network) -> None:
    if ranks is None:
        return
    if ranks > node_size:
        raise ConfigError(f"ranks_per_node = {ranks}: a node has {node_size} GPUs (gpus_per_node)")
    if network.graph is not None or network.rank_to_device is not None:
        raise ConfigError(
            f"ranks_per_node = {ranks}: with network.graph or network.rank_to_device, only "
            "rank_to_device places the ranks; leave ranks_per_node out"
        )
    if ranks % (network.gpus_per_board or 1):
        raise ConfigError(
            f"ranks_per_node = {ranks}: must be a multiple of network.gpus_per_board "
            f"({network.gpus_per_board})"
        )


def _check_ranks(fabric: Fabric, network: Network) -> None:
    if (devices := network.rank_to_device) is not None:
        if len(devices) != fabric.num_devices:
            raise ConfigError(
                f"network.rank_to_device lists {len(devices)} devices: it needs one for each of "
                f"the {fabric.num_devices} ranks (num_devices)"
            )
        device, ranks = Counter(devices).most_common(1)[0]
        if ranks > 1:
            raise ConfigError(
                f"network.rank_to_device puts {ranks} ranks on device {device}; give each its own"
            )
    most = int(MAX_DEVICES // fabric.node_size)
    if fabric.cluster_nodes and not fabric.nodes <= fabric.cluster_nodes <= most:
        least = fabric._replace(cluster_nodes=0).nodes
        raise ConfigError(
            f"network.cluster_nodes = {fabric.cluster_nodes}: must be from {least}, which the job "
            f"needs, to {most}"
        )


def _check_switches(fabric: Fabric) -> None:
    size = int(fabric.node_size)
    if fabric.board_size and fabric.mesh_peers:
        raise ConfigError(
            f"network.gpus_per_board = {fabric.board_size}: a mesh of {size} GPUs has no switches; "
            "leave it out, or set gpus_per_node to the size of the supernode"
        )
    if fabric.board_size and size % fabric.board_size:
        raise ConfigError(
            f"network.gpus_per_board = {fabric.board_size}: must divide gpus_per_node ({size}); "
            f"use {either(divisors(size))}"
        )
    if fabric.topology == "dragonfly" and math.prod(fabric.dragonfly) < fabric.cluster_devices:
        groups, switches, endpoints = fabric.dragonfly
        raise ConfigError(
            f"network.groups = {groups}: with {switches} switches_per_group and {endpoints} "
            f"endpoints_per_switch they hold {groups * switches * endpoints:,} NICs, but the "
            f"cluster has {fabric.cluster_devices:,.0f}; raise one of the three"
        )
    if fabric.pod_nodes % fabric.leaf_nodes:
        nearest = max(int(fabric.pod_nodes / fabric.leaf_nodes + 0.5), 1) * fabric.leaf_nodes
        raise ConfigError(
            f"network.nodes_per_pod = {fabric.pod_nodes}: must be a multiple of the "
            f"{fabric.leaf_nodes:.0f} nodes under a leaf, such as {nearest:.0f}"
        )
    if fabric.tiers == 2 and (leaves := fabric.leaves_to_join) > fabric.radix:
        raise ConfigError(
            f"network.tiers = 2: a spine of radix {fabric.radix} cannot join {leaves} leaves; "
            "set tiers to 3, or raise network.radix"
        )
