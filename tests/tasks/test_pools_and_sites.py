"""Watts, dollars and ranges of jobs whose GPUs are in several pools, stages or sites."""

import pytest

import perfmodel as pm

POOLS = {"input_len": 8000, "output_len": 2, "batch": 16, "num_requests": 64, "tp": 8}
POOLS |= {"prefill_gpus": 8}
TRAIN = {"seq_len": 4096, "global_batch": 16, "tp": 2, "zero": 1}
FAST = {"base": "h100-sxm", "peak_scale": 100, "hbm_gbytes_per_s": 3e5}


def run(task, **keys):
    return pm.simulate("llama3-8b", {"gpu": "h100-sxm", "num_devices": 16, **keys}, task)


def test_a_busy_prefill_pool_draws_what_it_would_alone():
    alone = run({"mode": "prefill", "input_len": 8000, "batch": 1, "tp": 8}, num_devices=8)
    both_w = 2 * run(POOLS).gpu_power_w
    assert 0.9 * alone.gpu_power_w + 119 < both_w < 1.1 * alone.gpu_power_w + 200


@pytest.mark.parametrize("sites", [2, 4])
def test_only_the_cache_of_separate_pools_crosses_sites(sites):
    task = POOLS | {"output_len": 20, "batch": 1, "num_requests": 4}
    network = {"sites": sites, "wan_gbps": 10, "wan_latency_ms": 30}
    near, far = (run(task, num_devices=32, network=x) for x in ({}, network))
    assert far.tpot_ms == pytest.approx(near.tpot_ms, rel=0.01)
    wire_ms = 1e3 * 8000 * 131072 / (0.7 * 10e9 / 8)
    assert far.kv_transfer_ms == pytest.approx(wire_ms + 30, rel=0.02)


def test_separate_pools_refuse_a_replica_across_sites():
    with pytest.raises(pm.ConfigError, match="a site has 4 GPUs, and replicas 8 and 8"):
        run(POOLS, network={"sites": 4, "wan_gbps": 10})


@pytest.mark.parametrize(
    ("task", "network"),
    [(TRAIN, {"sites": 2, "wan_gbps": 1e4}), (POOLS | {"prefill_gpu": "h200-sxm"}, {})],
)
def test_the_nics_that_join_lone_nodes_are_paid_for(task, network):
    prices = {"dollars": {"nic_gbps": 1}}
    result = run(task, network=network, prices=prices, nic_gbps_per_gpu=200)
    assert result.capital_dollars == pytest.approx(16 * 200)


@pytest.mark.parametrize("other", ["gaudi3", FAST])
def test_the_range_takes_in_every_stages_gpu(other):
    def width(*gpus):
        system = {"stage_gpus": list(gpus), "num_devices": 16}
        result = pm.simulate("llama3-8b", system, TRAIN)
        return result.step_time_s_high / result.step_time_s_low

    usual, alone = width("h100-sxm", "h100-sxm"), width(other, other)
    for mixed in width("h100-sxm", other), width(other, "h100-sxm"):
        assert mixed > max(1.2 * usual, 0.6 * alone)


def test_an_invented_prefill_gpu_is_an_extrapolation():
    assert any("extrapolates" in x for x in run(POOLS | {"prefill_gpu": FAST}).warnings)
