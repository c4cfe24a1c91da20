import itertools
import random
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest

from perfmodel import systems
from perfmodel.config import with_arrays
from perfmodel.operations import Axis, Group
from perfmodel.systems import paths
from perfmodel.systems.cluster import load_system
from perfmodel.systems.fabric import LINKS
from perfmodel.systems.patterns import Shape
from perfmodel.systems.routing import Routes

PATTERNS = ("ring", "all_to_all", "chain", "cycle")


def random_case(seed):
    """A small cluster and a group on it; even seeds use powers of two, which align."""
    pick = random.Random(seed).choice
    degrees = (1, 2, 2, 4) if seed % 2 == 0 else (1, 2, 3, 4, 5)
    grid = [pick(degrees) for _ in range(4)]
    strides = [int(np.prod(grid[:i])) for i in range(4)]
    chosen = pick([c for n in (1, 2, 3) for c in itertools.combinations(range(4), n)])
    world = int(np.prod(grid))
    size, gpu = pick((1, 2, 4, 8) if seed % 2 == 0 else (3, 4, 6, 8)), pick(("h100-sxm", "mi300x"))
    network = {
        "topology": pick(("rail", "rail_only", "fat_tree")),
        "radix": pick((4, 8, 16)),
        "oversubscription": pick((1, 1, 3)),
        "spine_oversubscription": pick((1, 1, 7)),
        "scatter_seed": pick((None, None, None, seed)),
    }
    if gpu == "h100-sxm" and size % 2 == 0 and pick((True, False)):
        network |= {"gpus_per_board": 2, "board_oversubscription": 4}
    devices = world + pick((0, 0, 5))
    system = load_system(
        {"gpu": gpu, "num_devices": devices, "gpus_per_node": size, "network": network}
    )
    return system, Group(tuple(Axis(grid[i], strides[i]) for i in chosen), world)


@pytest.mark.parametrize("seed", range(160))
def test_loads_without_a_graph_equal_routing_on_it(seed):
    system, group = random_case(seed)
    route, fabric = Routes(group, system), system.fabric
    assert route.spread == paths.routed_spread(route.shape(), fabric)
    for pattern in PATTERNS:
        loads = paths.class_loads(route.shape(), fabric, pattern)
        rates = [system.scaleup_bytes_per_s] * 2 + [system.nic_bytes_per_s] * 3
        routed = {link: loads[i] / rates[i] for i, link in enumerate(LINKS)}
        for link, seconds in route.link_times(pattern).items():
            assert seconds == pytest.approx(routed[link], rel=1e-9, abs=1e-20), (pattern, link)
        busiest = max(routed[k] for k in LINKS[:2]), max(routed[k] for k in LINKS[2:])
        assert route.busy(pattern) == pytest.approx(busiest, rel=1e-9, abs=1e-20)


def test_routing_equals_a_walk_down_networkx_shortest_paths():
    network = {"topology": "fat_tree", "radix": 4, "failed": ["leaf0--spine0", "core1"]}
    system = load_system(
        {"gpu": "h100-sxm", "num_devices": 16, "gpus_per_node": 1, "network": network}
    )
    graph, walked = systems.graph(system), {}

    def walk(here, size, distance):
        onward = [there for there in graph[here] if distance[there] < distance[here]]
        for there in onward:
            walked[here, there] = walked.get((here, there), 0) + size / len(onward)
            walk(there, size / len(onward), distance)

    for source, target in itertools.permutations(range(16), 2):
        walk(f"gpu{source}", 1 / 16, nx.shortest_path_length(graph, f"gpu{target}"))
    wires = paths.wiring(system.fabric)
    loads = paths.link_loads(Shape(((16, 1),), 16), system.fabric, "all_to_all")
    for (a, b), load in zip(wires.ends, loads.T, strict=True):
        a, b = wires.names[a], wires.names[b]
        assert load == pytest.approx([walked.get((a, b), 0), walked.get((b, a), 0)])


def test_members_are_slices_of_the_rank_grid():
    assert Shape(((2, 1), (2, 4)), 8).members().tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert Shape(((3, 2),), 6).members().tolist() == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    ("node_size", "size", "stride", "world", "crosses"),
    [
        (8, 16, 1, 16, True),
        (8, 8, 1, 16, False),
        (8, 2, 8, 16, True),
        (72, 16, 1, 16, False),
        (72, 2, 8, 16, False),
        (8, 3, 1, 6, False),
        (8, 3, 1, 9, True),  # ranks 6, 7 and 8
        (72, 16, 1, 144, True),
        (72, 8, 1, 144, False),
    ],
)
def test_groups_cross_nodes_by_where_their_ranks_are(node_size, size, stride, world, crosses):
    system = load_system({"gpu": "gb200", "num_devices": 144, "gpus_per_node": node_size})
    assert Routes(Group((Axis(size, stride),), world), system).crosses_nodes == crosses


@pytest.mark.parametrize("network", [{}, {"scatter_seed": 1}, {"degraded": {"nic1": 0.5}}])
def test_a_batch_equals_its_rows_and_survives_illegal_ones(network):
    base = {"gpu": "h100-sxm", "num_devices": 48, "network": {"radix": 4, **network}}
    sizes, thinning, node_sizes = [3, 4, 12, 0, 2.5, 7], [1.0, 4.0], [4, 6]
    system = with_arrays(
        load_system(base),
        {
            "network.oversubscription": np.array(thinning)[:, None],
            "gpus_per_node": np.array(node_sizes)[:, None, None],
        },
    )
    batch = Routes(Group((Axis(np.array(sizes), 2),), 48), system).busy("all_to_all").scale_out
    assert np.isfinite(batch).all()
    for i, j, k in np.ndindex(2, 2, 3):
        changed = {**base["network"], "oversubscription": thinning[j]}
        one = load_system({**base, "gpus_per_node": node_sizes[i], "network": changed})
        alone = Routes(Group((Axis(sizes[k], 2),), 48), one).busy("all_to_all").scale_out
        assert batch[i, j, k] == pytest.approx(alone, rel=1e-9, abs=0)


def test_a_regular_fabric_needs_no_graph_library():
    script = """
import sys
from perfmodel.operations import Axis, Group
from perfmodel.systems.cluster import load_system
from perfmodel.systems.routing import Routes
network = {"oversubscription": 2, "scatter_seed": 0}
system = load_system({"gpu": "gb200", "num_devices": 4096, "network": network})
assert Routes(Group((Axis(512, 8),), 4096), system).busy("all_to_all").scale_out > 0
assert not {"networkx", "scipy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
