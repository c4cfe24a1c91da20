"""Composer's World: where a rank and one of its data-loader workers sit in the job."""

from typing import Any, NamedTuple

from perfmodel.parallel.checks import check_divides, index, whole


class World(NamedTuple):
    """An index and a count for each scope: the job, the node and the device."""

    global_node: int
    global_num_nodes: int
    global_device: int
    global_num_devices: int
    node_device: int
    node_num_devices: int
    global_worker: int
    global_num_workers: int
    node_worker: int
    node_num_workers: int
    device_worker: int
    device_num_workers: int


def get_world(
    rank: int, world_size: int, devices_per_node: int, worker: int = 0, workers_per_device: int = 1
) -> World:
    """Ranks fill nodes in order, and workers fill devices in order."""
    devices = whole("world_size", world_size)
    per_node = whole("devices_per_node", devices_per_node)
    workers = whole("workers_per_device", workers_per_device)
    check_divides("devices_per_node", per_node, "world_size", devices)
    rank = index("rank", rank, "world_size", devices)
    worker = index("worker", worker, "workers_per_device", workers)
    return locate(rank, devices, per_node, worker, workers)


def locate(rank: Any, devices: Any, per_node: Any, worker: Any = 0, workers: Any = 1) -> World:
    """`get_world` unchecked: it takes arrays, and a last node that is part-filled."""
    node, device = divmod(rank, per_node)
    return World(
        global_node=node,
        global_num_nodes=-(-devices // per_node),
        global_device=rank,
        global_num_devices=devices,
        node_device=device,
        node_num_devices=per_node,
        global_worker=rank * workers + worker,
        global_num_workers=devices * workers,
        node_worker=device * workers + worker,
        node_num_workers=per_node * workers,
        device_worker=worker,
        device_num_workers=workers,
    )
