import csv
import json

import numpy as np
import pytest

from perfmodel import systems
from perfmodel.config import with_arrays, with_key
from perfmodel.errors import ConfigError
from perfmodel.files import presets
from perfmodel.systems.accelerators import catalogue
from perfmodel.systems.cluster import load_system

H100 = {"gpu": "h100-sxm", "num_devices": 64}


def zionex():
    return json.loads(presets("system")["zionex_128"].read_text())


@pytest.mark.parametrize("name", presets("system"))
def test_presets_load_and_round_trip(name):
    system = load_system(name)
    assert load_system(json.loads(json.dumps(system.given()))) == system
    assert system.price_per_gpu_hour is None or "illustrative" in system.note


def test_what_ifs_round_trip():
    network = {"degraded": {"nic3": 0.5}, "failed": "spine0", "slow_gpus": {"5": 0.8}, "radix": 8}
    system = load_system({**H100, "network": {**network, "rank_to_device": list(range(1, 65))}})
    again = load_system(json.loads(json.dumps(system.given())))
    assert again == system
    assert hash(again) == hash(system)


def test_madmax_rates_are_one_way_and_per_gpu():
    system = load_system("zionex_128")
    assert system.madmax_format
    assert system.node_size == 8
    assert system.scaleup_bytes_per_s == pytest.approx(12 * 50e9 / 2)
    assert system.nic_gbps_per_gpu * system.utilisation.nic_share == pytest.approx(8 * 25 / 2)
    assert system.gpu.memory_bytes == pytest.approx(40e9)
    peaks = [system.gpu.peak_flops(dtype) for dtype in ("fp32", "tf32", "fp16", "fp8", "int8")]
    assert peaks == pytest.approx([156e12, 156e12, 312e12, 624e12, 624e12])
    assert system.gpu.architecture == "ampere"
    assert load_system({**zionex(), "f16_flops": 1e15}).gpu.architecture == "other"


def test_madmax_files_load_unchanged(shared):
    files = sorted((shared / "reference/madmax/system_cfgs").rglob("*.json"))
    assert files
    for path in files:
        system, keys = load_system(path), json.loads(path.read_text())
        assert system.utilisation.ar_perc_intra == keys["ar_perc_intra"]
        assert system.num_devices / system.node_size == keys["num_nodes"]
        assert load_system(system.given()) == system


@pytest.mark.parametrize("keys", [zionex(), load_system("zionex_128").given()])
def test_either_format_of_key_amends_a_madmax_system(keys):
    assert load_system(with_key(keys, "flops_util", 0.5)).utilisation.flops_util == 0.5
    assert load_system(with_key(keys, "gpu.hbm_gib", 80)).gpu.hbm_gib == 80
    assert load_system(with_key(keys, "nic_gbps_per_gpu", 400)).nic_bytes_per_s == 50e9


def test_a_row_of_a_gpu_table_is_a_datasheet(shared):
    with (shared / "measurements/kernels/gpus.csv").open() as file:
        for row in csv.DictReader(file):
            known = load_system({"gpu": row, "num_devices": 1}).gpu
            new = load_system({"gpu": {**row, "gpu": "new"}, "num_devices": 1})
            assert known.architecture == catalogue()[row["gpu"]]["architecture"]
            assert (new.gpu.name, new.gpu.base) == ("new", None)
            assert new.gpu.hbm_gib == float(row["hbm_gib"])
            assert load_system(new.given()) == new


def test_only_a_slow_gpu_of_the_job_counts():
    network = {"slow_gpus": {"5": 0.8, "9": 0.9, "70": 0.1}, "cluster_nodes": 16}
    assert load_system({**H100, "network": network}).slowest_gpu_speed == 0.8
    assert load_system(H100).slowest_gpu_speed == 1
    sizes = {"num_devices": np.array([4, 8, 128])}
    batch = with_arrays(load_system({**H100, "network": network}), sizes)
    assert batch.slowest_gpu_speed.tolist() == [1, 0.8, 0.1]


def test_seats_agree_with_the_graph():
    network = {"scatter_seed": 3, "cluster_nodes": 20, "radix": 8}
    plain = systems.seats(load_system({**H100, "network": network}))
    edited = systems.seats(load_system({**H100, "network": {**network, "failed": ["spine0"]}}))
    assert plain == edited
    assert len({seat.node for seat in plain}) == 8
    assert [seat.rail for seat in plain[:9]] == [*range(8), 0]
    assert systems.seats(load_system("h100-512"))[267] == (267, 267, 33, 3, "leaf11")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"network": {"topology": "fattree"}}, "did you mean 'fat_tree'"),
        ({"network": {"oversubscription": 0.5}}, "oversubscription = 0.5"),
        ({"network": {"failed": ["nic64"]}}, "no part 'nic64'.*nic63"),
        ({"network": {"failed": ["leaf0--spine9"]}}, "include leaf0--spine0"),
        ({"network": {"degraded": {"gpu1": 0.5}}}, "slow_gpus"),
        ({"network": {"degraded": {"nic1": 0}}}, "degraded.nic1 = 0"),
        ({"network": {"slow_gpus": {"64": 0.5}}}, "0 to 63"),
        ({"network": {"rank_to_device": [0, 1]}}, "each of the 64 ranks"),
        ({"network": {"rank_to_device": [0] * 64}}, "64 ranks on device 0"),
        ({"network": {"cluster_nodes": 7}}, "from 8"),
        ({"network": {"tiers": 2, "radix": 4}}, "cannot join 32 leaves"),
        ({"network": {"tiers": 2, "spine_oversubscription": 2}}, "no pods"),
        ({"network": {"nodes_per_pod": 40}}, "such as 32"),
        ({"network": {"gpus_per_board": 3}}, "1, 2, 4 or 8"),
        ({"network": {"graph": "absent.json"}}, "cannot be read"),
        ({"num_devices": 2**20, "network": {"failed": ["nic0"]}}, "limit is 32,768"),
        ({"gpu": "ascend-910b3"}, "scaleup_gbytes_per_s"),
        ({"gpu": {"base": "h100-sxm", "hbm_gb": "big"}}, "hbm_gb"),
        ({"ibroce_bw": 25e9}, "or set nic_gbps_per_gpu"),
        ({"num_nodes": 5}, "must divide"),
    ],
)
def test_bad_input_is_refused_at_load(keys, message):
    with pytest.raises(ConfigError, match=message):
        load_system({**H100, **keys})


def test_a_madmax_file_names_the_key_it_lacks():
    keys = zionex()
    del keys["mem_bw"]
    with pytest.raises(ConfigError, match="also needs mem_bw"):
        load_system(keys)
