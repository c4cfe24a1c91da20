import random
from itertools import pairwise

import pytest

import perfmodel as pm
from perfmodel.errors import ConfigError
from perfmodel.operations import Axis, Group
from perfmodel.report import plot_fabric
from perfmodel.report.ranks import seats
from perfmodel.report.summary import facts
from perfmodel.systems.racks import placed
from perfmodel.systems.routing import Routes

RACKS = {"gpu": "gb200", "num_devices": 1024, "gpus_per_node": 72}
TASK = {"global_batch": 8192, "seq_len": 4096, "pp": 4, "ep": 64}
DECODE = {"mode": "decode", "input_len": 1024, "output_len": 64, "batch": 4096, "dp": 32, "ep": 32}


def train(**system):
    return pm.simulate("deepseek-v3", RACKS | system, TASK)


@pytest.mark.parametrize(
    ("spans", "size", "ranks"),
    [
        ((8, 64, 256), 72, 64),
        ((8, 64, 256), 36, 32),
        ((8, 144), 72, 72),
        ((8, 96), 72, 48),
        ((8, 88), 72, 72),  # 11 replicas cannot be cut evenly, but no group of 8 is cut
        ((32, 96), 72, 64),
        ((6,), 8, 8),  # a server is always full
    ],
)
def test_a_rack_holds_whole_blocks(spans, size, ranks):
    assert placed(pm.load_system(RACKS | {"gpus_per_node": size}), spans).node_ranks == ranks


def test_groups_of_64_get_a_rack_each():
    result, dense = train(), train(packing="dense")
    assert result.step_time_s == pytest.approx(train(gpus_per_node=64).step_time_s)
    assert (result.idle_gpus, dense.idle_gpus) == (16 * 8, 0)
    assert dense.step_time_s == train(ranks_per_node=72).step_time_s > 1.1 * result.step_time_s
    assert seats(result, [64]) == [{"rank": 64, "device": 72, "node": 1, "node_device": 0}]
    assert "16 nodes of 72 hold 64" in facts(result)["Idle"]
    assert "Idle" not in facts(dense)


def test_ranks_are_packed_where_the_cluster_has_no_rack_to_spare():
    assert [train(network={"cluster_nodes": n}).idle_gpus for n in (15, 16)] == [0, 128]


def test_an_idle_gpu_may_be_slow():
    idle, used = (train(network={"slow_gpus": {device: 0.5}}).step_time_s for device in (64, 72))
    assert idle == pytest.approx(train().step_time_s)
    assert used > 1.2 * idle


def test_replicas_stay_in_their_racks():
    system = RACKS | {"num_devices": 136}
    result = pm.simulate("deepseek-v3", system, DECODE)
    assert result.idle_gpus == 2 * 8 + 136 - 4 * 32
    same = pm.simulate("deepseek-v3", system | {"gpus_per_node": 64}, DECODE)
    dense = pm.simulate("deepseek-v3", system | {"packing": "dense"}, DECODE)
    assert result.tpot_ms == pytest.approx(same.tpot_ms)
    assert result.tpot_ms < dense.tpot_ms


def test_each_row_of_a_sweep_is_placed_for_itself():
    task = {"global_batch": 4608, "tp": 8}
    over = {"system.num_devices": [64, 192, 256, 576], "task.pp": [1, 2, 4]}
    table = pm.sweep("llama3-70b", RACKS, task, over=over)
    assert table["valid"].all() and table["idle_gpus"].nunique() > 2
    for row in table.to_dict("records"):
        system = RACKS | {"num_devices": row["system.num_devices"]}
        alone = pm.simulate("llama3-70b", system, task | {"pp": row["task.pp"]})
        assert row["step_time_s"] == pytest.approx(alone.step_time_s)
        assert row["idle_gpus"] == alone.idle_gpus


@pytest.mark.parametrize("seed", range(24))
def test_a_larger_domain_is_never_slower(seed):
    pick = random.Random(seed).choice
    gpus, model = pick([128, 256, 1024]), pick(["llama3-70b", "mixtral-8x7b", "deepseek-v3"])
    ep = {"mixtral-8x7b": 8, "deepseek-v3": pick([16, 32])}.get(model, 1)
    task = {"global_batch": 2048, "tp": pick([1, 2, 8]), "pp": pick([1, 2, 4]), "ep": ep}
    task |= {"zero": pick([0, 1])} | ({"etp": 1} if ep > 1 else {"cp": pick([1, 2])})
    if seed % 4 == 0:
        task = DECODE | ({"dp": ep, "ep": ep} if ep > 1 else {"dp": 1, "ep": 1, "tp": 16})
    sizes = 8, 12, 16, 24, 36, 64, 72, 96, 144, 576
    systems = (RACKS | {"num_devices": gpus, "gpus_per_node": size} for size in sizes)
    times = [pm.simulate(model, system, task).step_time_s for system in systems]
    # One flat group has a little more latency than two levels of smaller ones.
    assert all(larger <= smaller * 1.001 for smaller, larger in pairwise(times)), times


@pytest.mark.parametrize("topology", ["rail", "rail_only", "fat_tree"])
@pytest.mark.parametrize("pattern", ["ring", "all_to_all"])
def test_the_closed_form_agrees_with_the_graph_that_has_the_idle_gpus(topology, pattern):
    network = {"topology": topology, "nodes_per_leaf": 2, "nodes_per_pod": 4}
    network |= {"oversubscription": 4, "spine_oversubscription": 3}
    keys = RACKS | {"num_devices": 64, "gpus_per_node": 12, "ranks_per_node": 8}
    group = Group((Axis(32, 2),), 64)
    plain, on_graph = (
        Routes(group, pm.load_system(keys | {"network": network | edit})).busy(pattern)
        for edit in ({}, {"degraded": {"nic11": 0.5}})  # an idle GPU's
    )
    assert plain == pytest.approx(on_graph, rel=1e-6, abs=0)


def test_the_figure_shows_the_racks_as_filled():
    result = pm.simulate("llama3-8b", RACKS | {"num_devices": 128}, {"global_batch": 128})
    assert "64 of each node's 72" in plot_fabric(result).get_title(loc="left")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ranks_per_node": 80}, "a node has 72"),
        ({"ranks_per_node": 64, "packing": "dense"}, "give one"),
        ({"ranks_per_node": 62, "network": {"gpus_per_board": 4}}, "multiple of"),
        ({"ranks_per_node": 64, "network": {"cluster_nodes": 15}}, "from 16"),
        ({"ranks_per_node": 1, "num_devices": 2, "network": {"rank_to_device": [0, 1]}}, "leave"),
    ],
)
def test_a_placement_that_cannot_be_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        pm.load_system(RACKS | keys)
