import random

import numpy as np
import pytest

from perfmodel import systems
from perfmodel.config import with_arrays, with_key
from perfmodel.constants import shipped
from perfmodel.costs.collectives import Collectives
from perfmodel.errors import ConfigError
from perfmodel.operations import Axis, Collective, Group
from perfmodel.systems.cluster import load_system

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
LIBRARIES = {
    "all_reduce": ("nccl", "custom"),
    "all_to_all": ("nccl", "deepep", "deepep_low_latency"),
}
IDEAL = shipped().updated({name: 1.0 for name in shipped().values if "efficiency" in name})


def cluster(devices, gpu="h100-sxm", node_size=8, **network):
    keys = {"gpu": gpu, "num_devices": devices, "gpus_per_node": node_size, "network": network}
    return load_system(keys)


def collective(kind, ranks, size_bytes=1e9, stride=1, world=None, **more):
    group = Group((Axis(ranks, stride),), ranks * stride if world is None else world)
    return Collective(kind, kind, "any", group, size_bytes, **more)


def time_s(op, system):
    return Collectives(system, shipped()).transfer(op).time_s


def described(op, system):
    return Collectives(system, shipped()).describe(op)


def random_case(seed):
    pick = random.Random(seed).choice
    ranks, stride, kind = pick((2, 3, 4, 8, 12)), pick((1, 1, 2, 3, 8)), pick(KINDS)
    world = ranks * stride * pick((1, 2))
    library = pick(LIBRARIES.get(kind, ("nccl",)))
    op = collective(kind, ranks, 10 ** pick(range(3, 11)), stride, world, library=library, copies=4)
    network = {
        "topology": pick(("rail", "rail_only", "fat_tree")),
        "radix": pick((4, 8)),
        "oversubscription": pick((1, 4)),
    }
    gpu = pick(("h100-sxm", "a100-sxm-80gb", "mi300x", "l40s", "gb200"))
    return op, cluster(world + 8, gpu, pick((4, 8)), **network)


def changed(system, key, value):
    return load_system(with_key(system.given(), key, value))


def test_all_reduce_of_100_mb_on_8_ranks_at_50_gb_per_s():
    op = collective("all_reduce", 8, 100e6)
    inside = cluster(8, {"base": "a100-sxm-80gb", "scaleup_gbytes_per_s": 50})
    assert Collectives(inside, IDEAL).transfer(op).scale_up_s == pytest.approx(3.5e-3)
    across = Collectives(cluster(8, node_size=1), IDEAL).transfer(op)
    assert (across.scale_up_s, across.scale_out_s) == pytest.approx((0, 3.5e-3))
    assert 3.5e-3 < across.time_s < 4e-3


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_to_send_takes_no_time(kind):
    assert time_s(collective(kind, 1), cluster(16)) == 0
    assert time_s(collective(kind, 16, 0), cluster(16)) == 0
    op = collective(
        kind, np.array([1, 16, 16, 0, 0.5]), np.array([1e6, 0, 1e6, 1e6, 1e6]), world=16
    )
    assert (time_s(op, cluster(16)) > 0).tolist() == [False, False, True, False, False]


def test_a_ring_uses_the_nics_of_all_its_local_ranks():
    def network_s(ranks, stride):
        op = collective("all_gather", ranks, 1e10, stride)
        return Collectives(cluster(32), IDEAL).transfer(op).scale_out_s

    assert network_s(32, 1) == pytest.approx(1e10 * 31 / 32 / (8 * 50e9))
    assert network_s(4, 8) == pytest.approx(1e10 * 3 / 4 / 50e9)


def test_algorithms_are_those_that_nccl_allows():
    assert described(collective("all_reduce", 8), cluster(8)) == ("in_switch", "scale-up")
    assert described(collective("all_reduce", 8), cluster(8, "a100-sxm-80gb"))[0] == "ring"
    assert described(collective("all_reduce", 8), cluster(8, "l40s")) == ("ring", "pcie")
    assert described(collective("all_reduce", 8), cluster(8, "mi300x")) == ("ring", "mesh")
    assert described(collective("all_reduce", 512, 1e3), cluster(512))[0] == "tree"
    assert described(collective("all_reduce", 512), cluster(512)) == ("hierarchical", "nic")
    assert described(collective("all_gather", 512, 1e3), cluster(512))[0] == "ring"
    halves = [time_s(collective(kind, 8), cluster(8)) for kind in ("all_gather", "reduce_scatter")]
    assert time_s(collective("all_reduce", 8), cluster(8)) < sum(halves)


def test_an_engines_all_reduce_is_quicker_only_inside_a_node():
    def ratio(ranks):
        own, nccl = (collective("all_reduce", ranks, 2**14, library=k) for k in ("custom", "nccl"))
        return time_s(own, cluster(16)) / time_s(nccl, cluster(16))

    assert ratio(8) < 0.5
    assert ratio(16) == 1


def test_a_pair_on_a_mesh_gets_one_link():
    transfer = Collectives(cluster(8, "mi300x"), IDEAL).transfer(collective("all_reduce", 2))
    assert transfer.scale_up_s == pytest.approx(1e9 / 64e9)


def test_deepep_sends_a_token_once_to_each_remote_node():
    def network_bytes(library):
        op = collective("all_to_all", 16, 8e9, library=library, copies=8)
        return Collectives(cluster(16), IDEAL).transfer(op).scale_out_s * 50e9

    assert network_bytes("nccl") == network_bytes("deepep_low_latency") == pytest.approx(4e9)
    assert network_bytes("deepep") == pytest.approx(1e9 * (1 - 0.5**8))


def test_oversubscription_slows_only_what_leaves_a_leaf():
    plain, thin = (cluster(1024, oversubscription=ratio) for ratio in (1, 4))
    for kind in KINDS:
        under_a_leaf = collective(kind, 256, world=1024)
        assert time_s(under_a_leaf, thin) == time_s(under_a_leaf, plain)
    wide = collective("all_to_all", 1024)
    assert Collectives(thin, IDEAL).transfer(wide).scale_out_s == pytest.approx(0.75e9 / 12.5e9)
    assert described(wide, thin) == ("pairwise", "leaf uplink")


def test_scattered_nodes_make_a_ring_cross_thin_uplinks():
    op, network = collective("all_gather", 64, stride=8), {"oversubscription": 8, "radix": 16}
    assert time_s(op, cluster(512, scatter_seed=0, **network)) > 3 * time_s(
        op, cluster(512, **network)
    )


def test_a_rank_map_moves_a_group_onto_the_network():
    op, system = collective("all_reduce", 2), cluster(2, rank_to_device=[0, 8])
    assert time_s(op, system) == pytest.approx(time_s(op, cluster(2, node_size=1)))


def test_faults_slow_the_groups_that_meet_them():
    op = collective("all_gather", 4, 1e10, stride=8)
    healthy_s, slow = Collectives(cluster(32), IDEAL).transfer(op).scale_out_s, {"nic3": 0.5}
    for faults, factor in (({"degraded": slow}, 2), ({"failed": ["nic3"]}, 8 / 7)):
        transfer = Collectives(cluster(32, **faults), IDEAL).transfer(op)
        assert transfer.scale_out_s == pytest.approx(healthy_s * factor)
    assert described(op, cluster(32, degraded=slow)) == ("ring", "nic gpu3--nic3")


def test_a_group_that_the_fabric_no_longer_joins_is_an_error():
    system = cluster(32, topology="fat_tree", nodes_per_leaf=2, failed=["spine0"])
    assert time_s(collective("all_reduce", 16, world=32), system) > 0
    for kind in KINDS:
        with pytest.raises(ConfigError, match="no path joins device"):
            time_s(collective(kind, 32), system)
    with pytest.raises(ConfigError, match="disconnected"):
        time_s(collective("all_reduce", 8), cluster(8, failed=["switch0"]))


@pytest.mark.parametrize("seed", range(40))
def test_a_faster_link_or_smaller_buffer_is_never_slower(seed):
    op, system = random_case(seed)
    rising = np.geomspace(1, 1e4, 60)
    sized = Collective("", op.kind, "", op.group, rising**3, op.library, op.copies)
    assert (np.diff(time_s(sized, system)) > 0).all()
    for key, values in (
        ("nic_gbps_per_gpu", rising),
        ("gpu.scaleup_gbytes_per_s", rising),
        ("network.oversubscription", np.array([16, 4, 1.5, 1])),
    ):
        times = np.atleast_1d(time_s(op, with_arrays(system, {key: values})))
        assert (np.diff(times) <= 1e-12 * times[1:]).all()
    worse = [changed(system, "network.degraded", {"leaf0": speed}) for speed in (0.1, 0.5)]
    assert time_s(op, worse[0]) >= time_s(op, worse[1]) >= time_s(op, system) * (1 - 1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_degrading_a_link_that_no_group_uses_changes_nothing(seed):
    op, system = random_case(seed)
    spare = changed(system, "network.degraded", {f"nic{system.num_devices - 1}": 0.01})
    assert time_s(op, spare) == pytest.approx(time_s(op, system), rel=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_an_exported_graph_gives_the_same_times(seed, tmp_path):
    op, system = random_case(seed)
    if seed % 3 == 0:
        system = changed(system, "network.degraded", {"nic0": 0.3})
    path = tmp_path / ("fabric.json" if seed % 2 else "fabric.graphml")
    systems.export_graph(system, path)
    imported = changed(system, "network", {"graph": str(path)})
    assert time_s(op, imported) == pytest.approx(time_s(op, system), rel=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_equals_its_rows(kind):
    ranks, sizes, system = [2, 3, 8, 12, 48], [1e3, 1e6, 1e9], cluster(96)
    batch = time_s(collective(kind, np.array(ranks), np.array(sizes)[:, None], 2, 96), system)
    rows = [[time_s(collective(kind, n, size, 2, 96), system) for n in ranks] for size in sizes]
    assert batch == pytest.approx(np.array(rows), rel=1e-9)
