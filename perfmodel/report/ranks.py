"""Who talks to whom, and where each rank sits."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from perfmodel.arrays import Array, scalar
from perfmodel.errors import ConfigError
from perfmodel.parallel import get_world
from perfmodel.parallel.ranks import rank_rows
from perfmodel.report.summary import Grid
from perfmodel.results.result import Result
from perfmodel.systems.fabric import devices_of_ranks

Groups: TypeAlias = dict[str, Array]  # a row of ranks for each group


def rank_groups(result: Result) -> Groups:
    """The groups of each domain that spans more than one rank."""
    groups = dict(result.details.groups)
    if "ep" not in result.domains and "etp" not in result.domains:
        groups.pop("etp", None)  # without experts it only repeats tp
    world = max(int(scalar(group.world)) for group in groups.values())
    spanning = {name: group for name, group in groups.items() if scalar(group.size) > 1}
    return {name: rank_rows(replace(group, world=world)) for name, group in spanning.items()}


def seats(result: Result, ranks: Iterable[int]) -> list[dict[str, int]]:
    """Each rank's device, the node that holds it, and its place in that node."""
    system = result.details.placed_system
    devices, size = devices_of_ranks(system.plain_fabric), int(system.node_size)
    whole_nodes = (int(devices.max()) // size + 1) * size
    found = []
    for rank in ranks:
        if not 0 <= rank < len(devices):
            raise ConfigError(f"rank {rank}: the job's ranks are 0 to {len(devices) - 1}")
        world = get_world(int(devices[rank]), whole_nodes, size)
        place = {"device": world.global_device, "node": world.global_node}
        found.append({"rank": rank, **place, "node_device": world.node_device})
    return found


def group_grid(result: Result, groups: Groups) -> Grid:
    system = result.details.placed_system
    nodes = devices_of_ranks(system.plain_fabric) // int(system.node_size)
    rows: list[tuple[str, ...]] = []
    for name, lists in groups.items():
        spanned = 1 + np.count_nonzero(np.diff(np.sort(nodes[lists])), axis=1).max()
        counts = (f"{count:,}" for count in (len(lists[0]), len(lists), spanned))
        link = result.domains[name].link if name in result.domains else "idle"
        rows.append((name, *counts, link, " ".join(map(_listed, lists[:2]))))
    return Grid(("domain", "size", "groups", "nodes", "link", "first groups"), rows)


def seat_grid(result: Result, groups: Groups, ranks: Sequence[int]) -> Grid:
    """Some ranks' seats, and their index within their group of each domain."""
    rows = []
    for seat in seats(result, ranks):
        indices = (np.nonzero(each == seat["rank"])[1] for each in groups.values())
        rows.append((*map(str, seat.values()), *(str(i[0]) if len(i) else "-" for i in indices)))
    return Grid(("rank", "device", "node", "in node", *groups), rows)


def _listed(ranks: Array) -> str:
    shown = list(ranks) if len(ranks) <= 4 else [*ranks[:2], "...", ranks[-1]]
    return f"[{','.join(map(str, shown))}]"
