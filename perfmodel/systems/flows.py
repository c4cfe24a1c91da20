"""Traffic between devices, in a form that keeps an all-to-all as small as a ring."""

from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError


class Ends(NamedTuple):
    """The senders, or the receivers, of some bundles."""

    bundle: Array
    device: Array
    weight: Array

    def take(self, index: Array) -> "Ends":
        return Ends(self.bundle[index], self.device[index], self.weight[index])


class Flows(NamedTuple):
    """Each sender sends each receiver of its bundle the product of their weights, in bytes."""

    senders: Ends
    receivers: Ends

    @property
    def bundles(self) -> int:
        return 1 + int(max(ends.bundle.max(initial=-1) for ends in self))


def pairs(source: Array, target: Array, size_bytes: Array | float) -> Flows:
    """From each source to its own target."""
    bundle, ones = np.arange(len(source)), np.ones(len(source))
    return Flows(Ends(bundle, source, ones * size_bytes), Ends(bundle, target, ones))


def cliques(bundle: Array, device: Array, size_bytes: Array | float) -> Flows:
    """From each device to every other of its bundle."""
    ones = np.ones(len(device))
    return Flows(Ends(bundle, device, ones * size_bytes), Ends(bundle, device, ones))


def together(first: Flows, second: Flows) -> Flows:
    shift = first.bundles
    sides = (
        Ends(*map(np.concatenate, zip(a, b._replace(bundle=b.bundle + shift), strict=True)))
        for a, b in zip(first, second, strict=True)
    )
    return Flows(*sides)


def split(flows: Flows, label: Array) -> Flows:
    """The part of the traffic that stays among devices of one label."""
    keys = [ends.bundle * (int(label.max()) + 1) + label[ends.device] for ends in flows]
    _, bundle = np.unique(np.concatenate(keys), return_inverse=True)
    sent, received = np.split(bundle, [len(keys[0])])
    return Flows(flows.senders._replace(bundle=sent), flows.receivers._replace(bundle=received))


def without_local(flows: Flows, node_of: Array) -> Flows:
    """The traffic between nodes: bundles of negative weight cancel the rest."""
    senders, receivers = split(flows, node_of)
    return together(flows, Flows(senders._replace(weight=-senders.weight), receivers))


def crossing(flows: Flows, label: Array, labels: int) -> tuple[Array, Array]:
    """Bytes that leave the devices of each label, and bytes that reach them from outside."""
    sent, received = _bytes_across(flows, label)
    return (
        np.bincount(label[flows.senders.device], sent, labels),
        np.bincount(label[flows.receivers.device], received, labels),
    )


def relay(flows: Flows, node_of: Array, island_of: Array) -> tuple[Flows, Flows]:
    """Send traffic that the network cannot carry through the NICs of neighbours in the node.

    Devices of one island reach each other over the network; -1 marks a device with no way out.
    Returns the extra traffic inside nodes, and the traffic between them.
    """
    islands = int(island_of.max()) + 2  # the last column is that of -1, and stays false
    serves = np.zeros((int(node_of.max()) + 1, islands), dtype=bool)
    serves[node_of, island_of] = island_of >= 0
    usable = np.ones((flows.bundles, islands), dtype=bool)
    np.logical_and.at(usable, flows.senders.bundle, serves[node_of[flows.senders.device]])

    receivers = flows.receivers
    stuck = np.flatnonzero(~usable[receivers.bundle, island_of[receivers.device]])
    entry, port = _matches(node_of[receivers.device[stuck]], node_of)
    works = usable[receivers.bundle[stuck[entry]], island_of[port]]
    if len(lost := np.setdiff1d(stuck, stuck[entry[works]])):
        raise _disconnected(flows, int(lost[0]), node_of)
    receivers, final = _moved(receivers, stuck[entry[works]], port[works])

    # A bundle becomes one for each island that its receivers are on.
    keys, bundle = np.unique(
        receivers.bundle * islands + island_of[receivers.device], return_inverse=True
    )
    entry, part = _matches(flows.senders.bundle, keys // islands)
    senders, wanted = flows.senders.take(entry)._replace(bundle=part), keys[part] % islands
    stuck = np.flatnonzero(island_of[senders.device] != wanted)
    ports = node_of * islands + island_of % islands
    entry, port = _matches(node_of[senders.device[stuck]] * islands + wanted[stuck], ports)
    senders, origin = _moved(senders, stuck[entry], port)

    between = Flows(senders, receivers._replace(bundle=bundle))
    sent, received = _bytes_across(between, node_of)
    inside = together(pairs(origin, senders.device, sent), pairs(receivers.device, final, received))
    return inside, between


def _bytes_across(flows: Flows, label: Array) -> tuple[Array, Array]:
    """For each sender and each receiver, its bytes to or from devices of another label."""

    def totals(part: Flows) -> tuple[Array, Array]:
        senders, receivers = part
        sent, received = (np.bincount(ends.bundle, ends.weight, part.bundles) for ends in part)
        return senders.weight * received[senders.bundle], receivers.weight * sent[receivers.bundle]

    whole, local = totals(flows), totals(split(flows, label))
    return whole[0] - local[0], whole[1] - local[1]


def _matches(left: Array, right: Array) -> tuple[Array, Array]:
    """Every pair of indices (i, j) with left[i] == right[j]."""
    order = np.argsort(right, kind="stable")
    first = np.searchsorted(right[order], left)
    count = np.searchsorted(right[order], left, side="right") - first
    i = np.repeat(np.arange(len(left)), count)
    return i, order[np.arange(len(i)) + (first - np.cumsum(count) + count)[i]]


def _moved(ends: Ends, entry: Array, port: Array) -> tuple[Ends, Array]:
    """`ends` with some entries shared evenly among ports, and the device that each stands for."""
    shares = np.bincount(entry, minlength=len(ends.device))
    kept = np.flatnonzero(shares == 0)
    index = np.concatenate([kept, entry])
    weight = (ends.weight / np.maximum(shares, 1))[index]
    device = np.concatenate([ends.device[kept], port])
    return Ends(ends.bundle[index], device, weight), ends.device[index]


def _disconnected(flows: Flows, entry: int, node_of: Array) -> ConfigError:
    target = flows.receivers.device[entry]
    peers = flows.senders.device[flows.senders.bundle == flows.receivers.bundle[entry]]
    peers = peers[node_of[peers] != node_of[target]]
    named = f"device {peers[0]}" if len(peers) == 1 else f"all {len(peers)} of its remote peers"
    return ConfigError(
        f"network: the fabric is disconnected: no path joins device {target} to {named} in a rank "
        "group; restore a link (network.failed, network.graph) or move the ranks "
        "(network.rank_to_device)"
    )
