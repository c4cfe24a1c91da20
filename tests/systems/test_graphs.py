import json
from collections import Counter

import networkx as nx
import pytest

from perfmodel import simulate, systems
from perfmodel.errors import ConfigError
from perfmodel.operations import Axis, Group
from perfmodel.systems.cluster import load_system
from perfmodel.systems.graphs import graph_warnings
from perfmodel.systems.routing import Routes

GPUS = [{"id": "a", "kind": "gpu"}, {"id": "b", "kind": "gpu"}]
LINK = {"source": "a", "target": "b"}


def graph_of(devices, gpu="h100-sxm", node_size=8, **network):
    keys = {"gpu": gpu, "num_devices": devices, "gpus_per_node": node_size, "network": network}
    return systems.graph(load_system(keys))


def test_three_tiers_are_the_textbook_fat_tree():
    # Switches of k ports join k^3/4 hosts with k^2/2 leaves, as many spines, and k^2/4 cores.
    graph = graph_of(128, node_size=1, topology="fat_tree", radix=8)
    kinds = Counter(kind for _, kind in graph.nodes(data="kind"))
    assert (kinds["leaf"], kinds["spine"], kinds["core"]) == (32, 32, 16)
    assert {rate for *_, rate in graph.edges(data="gbytes_per_s")} == {50}


def test_oversubscription_thins_a_leafs_uplinks():
    graph = graph_of(512, oversubscription=4)
    rates = Counter()
    for other, link in graph["leaf0"].items():
        rates[graph.nodes[other]["kind"]] += link["gbytes_per_s"]
    assert rates == {"nic": 32 * 50, "spine": 8 * 50}


def test_nothing_joins_the_rails_of_a_rail_only_network():
    graph = graph_of(512, topology="rail_only", radix=8)
    network = graph.subgraph(name for name, kind in graph.nodes(data="kind") if kind != "switch")
    assert nx.number_connected_components(network) == 8


def test_eight_v100s_are_a_mesh_and_sixteen_are_switched():
    assert graph_of(8, "v100-sxm-32gb").has_edge("gpu0", "gpu7")
    assert list(graph_of(16, "v100-sxm-32gb", 16)["gpu0"]) == ["switch0"]
    assert graph_of(8, "mi300x")["gpu0"]["gpu1"]["gbytes_per_s"] == pytest.approx(64)


def own_system(folder, graph, **keys):
    (folder / "fabric.json").write_text(json.dumps(graph))
    system = {"gpu": "h100-sxm", "num_devices": 2, "network": {"graph": "fabric.json", **keys}}
    (folder / "system.json").write_text(json.dumps(system))
    return load_system(folder / "system.json")


@pytest.mark.parametrize(
    ("links", "gbytes_per_s"),
    [([LINK], 450), ([LINK, LINK], 900), ([{**LINK, "gbytes_per_s": 10}] * 3, 30)],
)
def test_links_have_their_own_rate_or_the_systems(tmp_path, links, gbytes_per_s):
    system = own_system(tmp_path, {"nodes": GPUS, "links": links})
    busy = Routes(Group((Axis(2, 1),), 2), system).busy("ring")
    assert 1 / busy.scale_up == pytest.approx(gbytes_per_s * 1e9)
    assert load_system(system.given()) == system


def test_a_gpu_with_two_nics_spreads_over_both(tmp_path):
    leaves = [{"id": name, "kind": "leaf"} for name in "xy"]
    links = [{"source": gpu, "target": leaf} for gpu in "ab" for leaf in "xy"]
    system = own_system(tmp_path, {"nodes": GPUS + leaves, "edges": links})
    assert 1 / Routes(Group((Axis(2, 1),), 2), system).busy("cycle").scale_out == pytest.approx(
        1e11
    )


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ({"vertices": []}, "not node-link JSON"),
        ({"nodes": [{"id": "a", "kind": "GPU"}], "edges": []}, "did you mean 'gpu'"),
        ({"nodes": GPUS[:1], "edges": []}, "has 1 GPUs"),
        ({"nodes": GPUS, "edges": [{**LINK, "gbytes_per_s": -1}]}, "a--b: gbytes_per_s = -1"),
        ({"nodes": GPUS, "edges": [LINK], "directed": True}, "undirected"),
        ({"nodes": [{**gpu, "device": 1} for gpu in GPUS], "edges": []}, "0 to 1"),
        ({"nodes": [{**GPUS[0], "devise": 1}, GPUS[1]], "edges": []}, "vertex a: .*'device'"),
        ({"nodes": [{**GPUS[0], "speed": 0.5}, GPUS[1]], "edges": []}, "unknown key 'speed'"),
        ({"nodes": GPUS, "edges": [{**LINK, "share": True}]}, "not true or false"),
        ({"nodes": GPUS, "edges": [LINK], "graph": {"gbytes_per_s": 9}}, "each link its rate"),
        ({"nodes": GPUS, "edges": [LINK, LINK], "multigraph": False}, "listed twice"),
        ({"nodes": [*GPUS, GPUS[0]], "edges": [LINK]}, "listed twice"),
    ],
)
def test_a_bad_graph_is_refused(tmp_path, graph, message):
    with pytest.raises(ConfigError, match=message):
        own_system(tmp_path, graph)


def test_keys_of_a_generated_fabric_are_refused_beside_a_graph(tmp_path):
    with pytest.raises(ConfigError, match="oversubscription = 2"):
        own_system(tmp_path, {"nodes": GPUS, "edges": [LINK]}, oversubscription=2)


@pytest.mark.parametrize(
    "name", ["gbyte_per_s", "GBytes_per_s", "gbps", "gb_per_s", "bandwidth", "bw", "shares", "sped"]
)
def test_an_attribute_that_looks_like_a_rate_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match=f"link a--b: unknown key '{name}'"):
        own_system(tmp_path, {"nodes": GPUS, "edges": [{**LINK, name: 1}]})


def test_a_drawing_tools_attributes_are_named_and_change_nothing(tmp_path):
    drawn = [{**gpu, "label": "GPU", "x": 1.5, "shape": "box", "size": 9} for gpu in GPUS]
    system = own_system(tmp_path, {"nodes": drawn, "edges": [{**LINK, "colour": "red"}]})
    assert systems.graph(system)["a"]["b"] == {"gbytes_per_s": 450}
    warnings = simulate("gpt2", system, {"global_batch": 2}).warnings
    assert any(text.endswith("no effect: colour, label, shape, size, x") for text in warnings)


def test_graphml_defaults_apply(tmp_path):
    graph = nx.Graph(edge_default={"gbytes_per_s": 7.0}, node_default={"kind": "gpu"})
    graph.add_node("a", kind="gpu")
    graph.add_edges_from([("a", "b"), ("b", "c", {"gbytes_per_s": 3.0})])
    nx.write_graphml_xml(graph, path := tmp_path / "fabric.graphml")
    system = load_system({"gpu": "h100-sxm", "num_devices": 3, "network": {"graph": path}})
    assert [rate for *_, rate in systems.graph(system).edges(data="gbytes_per_s")] == [7, 3]
    assert graph_warnings(system.fabric) == []
