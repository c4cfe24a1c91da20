import itertools
import json
import math
import random

import networkx as nx
import numpy as np
import pytest

import perfmodel as pm
from perfmodel import systems
from perfmodel.constants import shipped
from perfmodel.costs.collectives import Collectives
from perfmodel.errors import ConfigError
from perfmodel.operations import Axis, Collective, Group
from perfmodel.systems import paths
from perfmodel.systems.fabric import LINKS
from perfmodel.systems.inventory import inventory
from perfmodel.systems.routing import Routes
from perfmodel.systems.torus import torus_of

PATTERNS = ("ring", "all_to_all", "chain", "cycle")
TORUS = {"topology": "torus", "shape": [4, 4, 4]}
DRAGONFLY = {"topology": "dragonfly", "switches_per_group": 4, "endpoints_per_switch": 4}
TASK = {"global_batch": 256, "seq_len": 2048, "tp": 4, "zero": 3}
# The book's formulas have no losses, and no latency but the hops.
IDEAL = shipped().updated(
    {"link_efficiency.tpu": 1.0, "link_ramp.tpu": 0.0, "collective_base_us.tpu": 0.0}
)


def cluster(devices=64, gpu="h100-sxm", node=None, **network):
    keys = {"gpu": gpu, "num_devices": devices, "gpus_per_node": node, "network": network}
    return pm.load_system(keys)


def time_us(system, kind, size, ranks, stride=1, constants=None):
    op = Collective("", kind, "dp", Group((Axis(ranks, stride),), system.num_devices), size)
    return Collectives(system, constants or shipped()).transfer(op).time_s * 1e6


def random_group(rng, factors):
    """One or two runs of the digits of a rank, whose radices are `factors`."""
    cuts = sorted(rng.choices(range(len(factors) + 1), k=4))
    cuts = rng.choice([cuts, [cuts[0], cuts[3]], [0, cuts[3]]])
    runs = zip(cuts[::2], cuts[1::2], strict=True)
    axes = (Axis(math.prod(factors[a:b]), math.prod(factors[:a])) for a, b in runs)
    return Group(tuple(axes), math.prod(factors))


def assert_equal_to_the_graph(system, group):
    route = Routes(group, system)
    rates = [system.scaleup_bytes_per_s] * 2 + [system.nic_bytes_per_s] * 3
    for pattern in PATTERNS:
        loads = paths.class_loads(route.shape(), system.fabric, pattern)
        routed = {link: loads[i] / rates[i] for i, link in enumerate(LINKS)}
        for link, seconds in route.link_times(pattern).items():
            assert seconds == pytest.approx(routed[link], rel=1e-9, abs=1e-20), (pattern, link)
        busiest = max(routed[k] for k in LINKS[:2]), max(routed[k] for k in LINKS[2:])
        assert route.busy(pattern) == pytest.approx(busiest, rel=1e-9, abs=1e-20)


@pytest.mark.parametrize("seed", range(120))
def test_closed_form_on_a_torus_equals_routing_on_its_graph(seed):
    rng = random.Random(seed)
    axes = rng.choices([[], [2], [3], [2, 2], [5], [2, 3], [2, 2, 2]], k=rng.randint(1, 3))
    factors = [*itertools.chain(*axes), rng.choice([1, 2, 3])]
    if seed % 4 == 0:
        rng.shuffle(factors)
    wraps = [rng.random() < 0.6 for _ in axes]
    system = cluster(math.prod(factors), shape=[math.prod(a) for a in axes], wraparound=wraps)
    assert_equal_to_the_graph(system, random_group(rng, factors))


@pytest.mark.parametrize("seed", range(80))
def test_closed_form_on_a_dragonfly_equals_routing_on_its_graph(seed):
    rng = random.Random(seed)
    factors = rng.choices([2, 2, 2, 3], k=rng.randint(3, 6))
    system = cluster(
        math.prod(factors),
        node=rng.choice([1, 2, 4, 8]),
        topology="dragonfly",
        switches_per_group=rng.choice([1, 2, 3, 4]),
        endpoints_per_switch=rng.choice([1, 2, 4]),
        global_taper=rng.choice([0.25, 0.57, 1]),
    )
    assert_equal_to_the_graph(system, random_group(rng, factors))


def test_a_torus_is_the_grid_that_networkx_builds():
    for wraps in (True, False):
        graph = systems.graph(cluster(60, shape="3x4x5", wraparound=wraps))
        assert nx.is_isomorphic(graph, nx.grid_graph([3, 4, 5], periodic=wraps))
        assert {rate for *_, rate in graph.edges(data="gbytes_per_s")} == {450 / 6}


@pytest.mark.parametrize(
    ("chip", "chips", "shape", "wrapped"),
    [
        ("tpu-v4", 4096, "16x16x16", 3),
        ("tpu-v5p", 8960, "16x20x28", 3),
        ("tpu-v5p", 32, "2x4x4", 0),
        ("tpu-v5e", 128, "8x16", 1),
        ("tpu-v6e", 512, "16x16", 2),
    ],
)
def test_a_tpu_defaults_to_its_published_slice(chip, chips, shape, wrapped):
    torus = torus_of(cluster(chips, chip).fabric)
    assert (torus.label, sum(torus.wrapped)) == (shape, wrapped)


def test_the_worked_values_of_how_to_scale_your_model():
    cube = cluster(64, "tpu-v4")
    # The book counts the whole buffer, though a rank already has its own shard, and takes the
    # larger of hops and bytes where we add them.
    for size, ranks, hops, book_us in ((2.1e6, 4, 2, 23), (8.4e6, 16, 4, 46)):
        wire_us = time_us(cube, "all_gather", size, ranks, constants=IDEAL) - hops
        assert wire_us * ranks / (ranks - 1) == pytest.approx(book_us, rel=0.02)
        assert time_us(cube, "all_gather", size, ranks) == pytest.approx(book_us, rel=0.3)
    assert time_us(cube, "all_gather", 256, 4, constants=IDEAL) == pytest.approx(2, rel=0.01)
    line = cluster(32, {"base": "tpu-v5e", "scaleup_gbytes_per_s": 180}, shape="8x4")
    assert time_us(line, "all_gather", 2**25, 4, 8, IDEAL) == pytest.approx(560, rel=0.01)
    pod = cluster(256, {"base": "tpu-v6e", "scaleup_gbytes_per_s": 360})
    assert time_us(pod, "all_reduce", 606e6, 256, 1, IDEAL) == pytest.approx(3370, rel=0.01)


def test_all_reduce_doubles_an_all_gather_and_all_to_all_quarters_it():
    ring = cluster(64, "tpu-v4", shape=[64])
    gather = time_us(ring, "all_gather", 64e9, 64, constants=IDEAL)
    assert time_us(ring, "all_reduce", 64e9, 64, constants=IDEAL) == pytest.approx(2 * gather)
    assert time_us(ring, "all_to_all", 1e9, 64, 1, IDEAL) == pytest.approx(gather / 4, rel=0.03)


def own_graph(tmp_path, graph, devices):
    path = tmp_path / "fabric.json"
    path.write_text(json.dumps(nx.node_link_data(graph, edges="edges")))
    return cluster(devices, graph=str(path))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("graph", [nx.cycle_graph(64), nx.hypercube_graph(6)])
def test_a_ring_follows_neighbours_on_an_imported_graph(tmp_path, graph, shuffled):
    graph = nx.convert_node_labels_to_integers(graph)
    devices = random.Random(0).sample(range(64), 64) if shuffled else range(64)
    for vertex, device in zip(graph, devices, strict=True):
        graph.nodes[vertex].update(kind="gpu", device=device)
    nx.set_edge_attributes(graph, 50, "gbytes_per_s")
    ideal_us = 1e9 * 63 / 64 / 50e9 * 1e6
    assert 1 < time_us(own_graph(tmp_path, graph, 64), "all_gather", 1e9, 64) / ideal_us < 1.35


def test_a_ring_follows_a_ring_of_switches(tmp_path):
    graph = nx.cycle_graph([f"leaf{i}" for i in random.Random(0).sample(range(16), 16)])
    nx.set_node_attributes(graph, "leaf", "kind")
    for i in range(16):
        graph.add_node(f"gpu{i}", kind="gpu")
        graph.add_edge(f"gpu{i}", f"leaf{i}")
    route = Routes(Group((Axis(16, 1),), 16), own_graph(tmp_path, graph, 16))
    assert route.busy("ring").scale_out == pytest.approx(1 / 50e9)


def test_a_dragonfly_like_frontier():
    """Nodes of four 200 Gb/s NICs. At most 57 GB/s each crosses; about 30 was measured."""
    network = {"topology": "dragonfly", "groups": 74, "global_taper": 0.57}
    system = pm.load_system(
        {"gpu": "h100-sxm", "num_devices": 74 * 512, "gpus_per_node": 4}
        | {"nic_gbps_per_gpu": 200, "network": network}
    )
    assert system.fabric.dragonfly == (74, 32, 16)
    busy = Routes(Group((Axis(74 * 512, 1),), 74 * 512), system).busy("all_to_all")
    assert 4 / busy.scale_out == pytest.approx(57e9 * 74 / 73)


def test_uniform_traffic_takes_a_dragonflys_direct_global_links():
    system = cluster(64, node=1, **DRAGONFLY, global_taper=0.5)
    graph = systems.graph(system)
    group_of = nx.get_node_attributes(graph, "dragonfly_group")
    assert nx.diameter(graph.subgraph(group_of)) <= 3
    between = graph.subgraph(group_of).edges(data="gbytes_per_s")
    rate = sum(rate for a, b, rate in between if {group_of[a], group_of[b]} == {0, 1}) * 1e9
    busy = Routes(Group((Axis(64, 1),), 64), system).busy("all_to_all")
    assert busy.scale_out == pytest.approx(16 * 16 / 64 / rate)


@pytest.mark.parametrize("network", [{}, {"topology": "fat_tree"}, TORUS, DRAGONFLY])
@pytest.mark.parametrize("kind", ["all_gather", "all_reduce", "all_to_all", "send_recv"])
def test_a_links_latency_counts_on_every_topology(network, kind):
    for ranks in (4, 64):
        quick, slow = (cluster(**network, link_latency_us=us) for us in (1, 11))
        assert time_us(slow, kind, 8, ranks) >= time_us(quick, kind, 8, ranks) + 10


@pytest.mark.parametrize("suffix", ["json", "graphml"])
@pytest.mark.parametrize("network", [TORUS, {"shape": "2x4x4"}, DRAGONFLY | {"global_taper": 0.1}])
def test_an_exported_fabric_is_priced_and_counted_as_before(tmp_path, network, suffix):
    system = cluster(**network)
    systems.export_graph(system, path := tmp_path / f"fabric.{suffix}")
    again = cluster(graph=str(path))
    assert inventory(again) == pytest.approx(inventory(system))
    for kind in ("all_gather", "all_to_all"):
        assert time_us(again, kind, 1e8, 64) == pytest.approx(time_us(system, kind, 1e8, 64))


@pytest.mark.parametrize(
    ("network", "fault"),
    [
        (TORUS, {"failed": ["gpu0--gpu1"]}),
        (TORUS, {"degraded": {"gpu0--gpu4": 0.5}}),
        (DRAGONFLY | {"global_taper": 0.1}, {"failed": ["leaf0--leaf4"]}),
        (DRAGONFLY | {"global_taper": 0.1}, {"failed": ["leaf0"]}),
    ],
)
def test_a_fault_slows_a_direct_fabric(network, fault):
    healthy, hurt = (time_us(cluster(**network, **x), "all_to_all", 1e9, 64) for x in ({}, fault))
    assert healthy < hurt < 3 * healthy


@pytest.mark.parametrize(
    ("network", "key", "values"),
    [
        ({"topology": "torus"}, "num_devices", [16, 32, 64, 128]),
        ({"topology": "torus"}, "network.shape", ["4x4x4", "8x8", [2, 4, 4]]),
        (TORUS, "network.link_latency_us", [0.1, 5]),
        (DRAGONFLY, "num_devices", [16, 64, 256]),
        (DRAGONFLY, "network.global_taper", [0.05, 1]),
    ],
)
def test_a_sweep_equals_its_single_runs(network, key, values):
    base = {"gpu": "h100-sxm", "num_devices": 64, "network": network}
    table = pm.sweep("llama3-8b", base, TASK, over={f"system.{key}": values})
    for value, swept in zip(values, table["step_time_s"], strict=True):
        _, _, inner = key.partition(".")
        system = base | ({"network": network | {inner: value}} if inner else {key: value})
        assert swept == pytest.approx(pm.simulate("llama3-8b", system, TASK).step_time_s)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"shape": "4x0"}, "shape"),
        ({"shape": []}, "1 to 6"),
        ({"shape": "4xbig"}, "shape"),
        (TORUS | {"wraparound": [True]}, "one for each axis"),
        (TORUS | {"node": 8}, "leave gpus_per_node out"),
        (TORUS | {"topology": "rail"}, "describes a torus"),
        ({"global_taper": 0.5}, "describes a dragonfly"),
        (DRAGONFLY | {"oversubscription": 2}, "global_taper"),
        (DRAGONFLY | {"groups": 2}, "hold 32 NICs"),
        ({"link_latency_us": -1}, "link_latency_us"),
    ],
)
def test_bad_keys_are_explained(keys, words):
    with pytest.raises(ConfigError, match=words):
        cluster(**keys)


def test_a_torus_cut_in_two_is_an_error():
    system = cluster(4, shape=[4], wraparound=False, failed=["gpu1--gpu2"])
    with pytest.raises(ConfigError, match="disconnected"):
        time_us(system, "all_gather", 1e6, 4)


def test_the_inventory_of_textbook_fabrics():
    # A three-tier fat tree of radix k has k^3/4 hosts, 5k^2/4 switches and 3k^3/4 cables.
    tree = inventory(cluster(128, node=1, topology="fat_tree", radix=8))
    assert tree[:4] == pytest.approx((128, 128 * 400, 80 * 8 * 400, 384 * 400))
    # A 3D torus has three links for each chip, and no switch.
    assert inventory(cluster(64, "tpu-v5p")) == pytest.approx((0, 0, 0, 0, 0, 192 * 800))


@pytest.mark.parametrize("gpu", ["h100-sxm", "mi300x"])
@pytest.mark.parametrize("topology", ["rail", "rail_only", "fat_tree"])
@pytest.mark.parametrize("keys", [{}, {"oversubscription": 2, "spine_oversubscription": 4}])
def test_the_inventory_equals_a_count_on_the_graph(tmp_path, gpu, topology, keys):
    system = cluster(256, gpu, topology=topology, radix=8, **keys)
    systems.export_graph(system, path := tmp_path / "fabric.json")
    assert np.allclose(inventory(cluster(256, gpu, graph=str(path))), inventory(system))
