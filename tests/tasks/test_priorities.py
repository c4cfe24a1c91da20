"""Contention between domains, and QoS."""

import random

import pytest

import perfmodel as pm

SLOW_NETWORK = {"gpu": "h100-sxm", "num_devices": 128, "nic_gbps_per_gpu": 100}
TASK = {"global_batch": 128, "seq_len": 4096, "pp": 2, "ep": 32, "zero": 1}


def step(qos=None, system=SLOW_NETWORK, **keys):
    return pm.simulate("qwen3-235b-a22b", system, {**TASK, **keys, "qos": qos})


def test_the_higher_priority_waits_less():
    low, equal, high = (step(qos).domains["ep"].time_s for qos in ("{ep:low}", None, "{ep:high}"))
    assert low > equal > high


def test_equal_priorities_are_no_qos():
    assert step("{tp:high,dp:high,pp:high,ep:high,cp:high}").step_time_s == step().step_time_s


def test_domains_that_do_not_overlap_do_not_contend():
    keys = {"pp": 1, "dp_overlap": False}
    assert step("{ep:low}", **keys).step_time_s == step(**keys).step_time_s


def test_the_result_gives_each_domains_values_and_the_gain():
    result = step("{EP: High, dp:low}")
    report = result.qos["domains"]["ep"]
    assert (report["sdma"], report["roce"], report["hccl_config"]["qos_traffic_class"]) == (
        6,
        5,
        160,
    )
    assert result.qos["step_time_change_s"] == pytest.approx(
        result.step_time_s - step().step_time_s
    )


def test_best_can_beat_both_auto_and_no_qos():
    assert step("best").step_time_s < 0.98 * min(step("auto").step_time_s, step().step_time_s)


def random_case(seed):
    rng = random.Random(seed)
    keys = {key: rng.choice((1, 2)) for key in ("tp", "cp", "pp", "vpp")}
    keys |= {
        "ep": rng.choice((4, 16)),
        "zero": rng.choice((0, 1, 3)),
        "dp_overlap": rng.random() < 0.7,
    }
    return {**SLOW_NETWORK, "nic_gbps_per_gpu": rng.choice((25, 100, 400))}, keys


@pytest.mark.parametrize("seed", range(8))
def test_best_is_never_slower(seed):
    system, keys = random_case(seed)
    best, *others = (step(qos, system, **keys).step_time_s for qos in ("best", "auto", None))
    assert best <= min(others)


@pytest.mark.parametrize("seed", range(12))
def test_a_faster_link_never_slows_a_step(seed):
    system, keys = random_case(seed)
    rates = {"system.nic_gbps_per_gpu": [10, 25, 50, 100, 200, 400, 1600]}
    rates["system.gpu.scaleup_gbytes_per_s"] = [30, 100, 450, 900]
    table = pm.sweep("qwen3-235b-a22b", system, {**TASK, **keys}, over=rates)
    times = table.pivot(index=table.columns[0], columns=table.columns[1], values="step_time_s")
    assert (times.diff(axis=0).iloc[1:] <= 1e-9).all(axis=None)
    assert (times.diff(axis=1).iloc[:, 1:] <= 1e-9).all(axis=None)


def test_a_fault_on_a_link_that_no_group_uses_changes_nothing():
    def step_s(**network):
        system = {"gpu": "h100-sxm", "num_devices": 16, "network": network}
        return pm.simulate("llama3-8b", system, {"global_batch": 16, "zero": 3}).step_time_s

    # Two nodes meet at their rails' leaves, so nothing reaches a spine.
    assert step_s(degraded={"spine0": 0.1}) == pytest.approx(step_s())
    assert step_s(degraded={"nic3": 0.1}) > step_s()


def test_comm_domains_list_their_ranks():
    domains = {each.parallel_type: each for each in step().comm_domains}
    assert set(domains) == {"tp", "dp", "pp", "ep", "cp"}
    assert domains["pp"].rank_list[1] == [1, 65]
    assert 0 < domains["dp"].comm_amount_no_overlap < domains["dp"].comm_amount
