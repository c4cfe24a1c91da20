"""How many ranks each rack gets, so that no group straddles racks for want of alignment."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from perfmodel.arrays import Array, Num, ceil, collapsed, masked, maximum, some
from perfmodel.config import MAX_DEVICES
from perfmodel.systems.cluster import System

SERVER_GPUS = 8  # a domain no larger is one server, and launchers give all of its GPUs a rank


def placed(system: System, spans: Iterable[Num]) -> System:
    """The system with `ranks_per_node` filled in. A span is the length of the runs of consecutive
    ranks that a kind of group stays within."""
    size, network = system.node_size, system.network
    racks = (size > SERVER_GPUS) & (system.num_devices > size)
    by_hand = system.ranks_per_node or network.graph or network.rank_to_device
    if system.packing == "dense" or by_hand or system.topology == "torus" or not some(racks):
        return system
    room = _whole(size)
    inside, across = np.array(1), np.array(0)
    for span in map(_whole, (network.gpus_per_board or 1, *spans)):
        both = np.lcm(inside, np.where(span <= room, span, 1))
        inside = np.where(both <= room, both, np.maximum(inside, span))
        across = np.gcd(across, np.where(span > room, span, 0))
    ranks = np.vectorize(_ranks_in_rack, [float])(room, inside, across)
    allowed = racks & (ranks % (network.gpus_per_board or 1) == 0)
    if network.cluster_nodes:
        allowed = allowed & (ranks * network.cluster_nodes >= system.num_devices)
    ranks = collapsed(np.where(allowed, ranks, size))
    return system.model_copy(update={"ranks_per_node": ranks}) if some(ranks < size) else system


def _whole(value: Num) -> Array:
    """Illegal rows of a batch may hold anything."""
    return np.asarray(np.fmin(np.fmax(value, 1), MAX_DEVICES)).astype(np.int64)


@lru_cache(maxsize=2**12)
def _ranks_in_rack(size: int, inside: int, across: int) -> int:
    """A block holds whole runs of `inside` ranks, and cuts runs of `across` evenly. A rack takes
    as many of the largest block as it has room for, so it is always more than half full."""
    blocks = (n for n in range(size // inside * inside, 0, -inside) if across % n == 0)
    block = next(blocks, inside)
    return size // block * block


def idle_gpus(system: System, world: Num) -> Num:
    """GPUs that a job of `world` ranks passes over in its racks, and those of its own that get no
    rank. The rest of a last node is free for other jobs, and does not count."""
    unused = maximum(system.num_devices - world, 0)
    if system.ranks_per_node is None:
        return unused
    spare = (system.node_size - system.node_ranks) * ceil(world / system.node_ranks)
    return unused + masked(spare, world > system.node_ranks)
