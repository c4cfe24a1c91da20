"""Prices that follow structure, pipelines of unlike GPUs, and training across sites."""

import re

import pytest

import perfmodel as pm
from perfmodel.files import DATA
from perfmodel.systems.inventory import inventory, long_links

TASK = {"seq_len": 4096, "global_batch": 256, "tp": 8, "zero": 1, "recompute": "full"}
MIXED = {"stage_gpus": ["h100-sxm", "a100-sxm-80gb"], "num_devices": 64}


def h100(gpus, **network):
    return {"gpu": "h100-sxm", "num_devices": gpus, "network": network}


def test_each_shipped_price_says_where_it_is_from():
    lines = [x for x in (DATA / "prices.toml").read_text().splitlines() if re.match(r"\w+ = ", x)]
    assert len(lines) > 20
    assert all(re.search(r"# (estimate|source: )", line) for line in lines)


def test_scale_up_gains_cables_then_a_tier_and_optics():
    def each_gpu(size):
        system = pm.load_system(h100(1152) | {"gpus_per_node": size})
        ports, links = inventory(system)[4:]
        found = ports, links, *long_links(system, links)[:2]
        return [amount / (1152 * 3600) for amount in found]  # ports, links, cables, optics

    assert each_gpu(8) == [1, 1, 0, 0]
    assert each_gpu(72) == [1, 1, 1, 0]
    assert each_gpu(288) == [3, 2, 1, 1]


@pytest.mark.parametrize(("radix", "saving"), [(64, 0.38), (128, 0.77)])
def test_rail_only_saves_what_its_paper_claims_at_equal_speed(radix, saving):
    """Wang et al., arXiv 2307.12169: 38 to 77% less network cost."""
    machine = {"gpus_per_node": 256}
    machine["prices"] = {"dollars": {"switch_port_gbps": 694 / 400, "link_gbps": 398 / 400}}
    task = {"global_batch": 4096, "seq_len": 4096, "tp": 8, "pp": 4, "zero": 1}
    rail, only = (
        pm.simulate("llama3-70b", h100(32768, radix=radix, topology=x) | machine, task)
        for x in ("rail", "rail_only")
    )
    assert 1 - only.capital_dollars / rail.capital_dollars == pytest.approx(saving, abs=0.01)
    assert only.step_time_s == pytest.approx(rail.step_time_s, rel=0.005)


def test_rail_onlys_all_to_all_is_slower_by_its_extra_hop():
    """The paper has 8.2 to 11.2%."""
    task = {"global_batch": 512, "micro_batch": 2, "seq_len": 4096, "ep": 128, "dispatcher": "nccl"}
    rail, only = (
        pm.simulate("qwen3-235b-a22b", h100(256, topology=x), task).serialized_s["all_to_all"]
        for x in ("rail", "rail_only")
    )
    assert 1.05 < only / rail < 1.15


def test_unlike_stages_get_the_quickest_split():
    auto = pm.simulate("llama3-70b", MIXED, TASK)
    over = {"task.pp_layers": [[n, 80 - n] for n in range(40, 70)]}
    by_hand = pm.sweep("llama3-70b", MIXED, TASK, over)["step_time_s"]
    assert auto.step_time_s == pytest.approx(by_hand.min(), rel=0.005)
    assert auto.step_time_s == pytest.approx(auto.timeline.end_s, rel=0.02)
    quick, slow = (
        pm.simulate("llama3-70b", {"gpu": gpu, "num_devices": 64}, TASK | {"pp": 2})
        for gpu in MIXED["stage_gpus"]
    )
    ideal_s = 2 / (1 / quick.step_time_s + 1 / slow.step_time_s)
    assert auto.step_time_s == pytest.approx(ideal_s, rel=0.05)
    assert slow.gpu_power_w < auto.gpu_power_w < quick.gpu_power_w
    assert auto.mfu_peak_flops == (989e12 + 312e12) / 2


def test_like_stages_are_a_plain_pipeline_and_each_has_its_own_memory():
    task = TASK | {"pp": 2, "pp_layers": [40, 40]}
    same = pm.simulate("llama3-70b", MIXED | {"stage_gpus": ["h100-sxm"] * 2}, task)
    plain = pm.simulate("llama3-70b", h100(64), task)
    assert (same.step_time_s, same.peak_memory_bytes) == (
        plain.step_time_s,
        plain.peak_memory_bytes,
    )
    small = pm.simulate("llama3-70b", MIXED | {"stage_gpus": ["h100-sxm", "a100-sxm-40gb"]}, task)
    assert plain.fits
    assert (small.fits, small.capacity_bytes) == (False, 39.38 * 2**30)


def test_a_search_on_unlike_gpus_gives_a_task_that_repeats_it():
    table = pm.search(
        "llama3-8b", MIXED | {"num_devices": 16}, {"global_batch": 32, "cp": 1}, top=1
    )
    again = pm.simulate("llama3-8b", MIXED | {"num_devices": 16}, table.attrs["task"])
    assert again.step_time_s == pytest.approx(table["step_time_s"][0])
    assert again.stages[0].layers > 2 * again.stages[1].layers


@pytest.mark.parametrize("device", [0, 20, 63])
def test_a_slow_gpu_slows_its_own_stage(device):
    healthy, hurt = (
        pm.simulate("llama3-70b", h100(64, slow_gpus=x), TASK | {"pp": 4})
        for x in ({}, {device: 0.5})
    )
    ratios = [
        a.microbatch_s / b.microbatch_s for a, b in zip(hurt.stages, healthy.stages, strict=True)
    ]
    assert [ratio > 1.5 for ratio in ratios] == [stage == device // 16 for stage in range(4)]
    assert hurt.step_time_s == pytest.approx(hurt.timeline.end_s, rel=0.02)


def test_a_site_sends_one_copy_of_the_gradients_however_many_replicas_it_has():
    task = {"global_batch": 64, "seq_len": 2048, "zero": 1, "dp_overlap": False}
    for gpus in (16, 64):
        one = pm.simulate("llama3-8b", h100(gpus), task)
        two = pm.simulate("llama3-8b", h100(gpus, sites=2, wan_gbps=10, wan_latency_ms=0), task)
        wire_s = 4 * one.params * 8 / 10e9
        assert two.step_time_s - one.step_time_s == pytest.approx(wire_s / 0.7, rel=0.02)
        assert two.domains["dp"].link == "wan"


def test_order_puts_the_pipeline_across_sites_and_latency_is_paid_by_each_send():
    task = TASK | {"pp": 2, "order": "tp-cp-ep-dp-pp"}
    near, far = (
        pm.simulate("llama3-70b", h100(64, sites=2, wan_gbps=800, wan_latency_ms=x), task)
        for x in (0, 10)
    )
    assert (far.domains["pp"].link, far.domains["dp"].link) == ("wan", "nic")
    assert far.domains["pp"].time_s - near.domains["pp"].time_s == pytest.approx(
        128 * 0.01, rel=0.02
    )
    with pytest.raises(pm.ConfigError, match="sites must hold whole replicas"):
        pm.simulate("llama3-70b", h100(64, sites=2, wan_gbps=800), TASK | {"pp": 8})


def test_intellect_1s_utilisation_lies_within_what_its_links_give():
    """10B parameters on 14 nodes, H = 100, int8: 83 to 96%, on 0.5 to 4 Gbit/s. The shape of the
    model and the batch of a node are estimates."""
    model = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
    model |= {"num_hidden_layers": 42, "num_attention_heads": 32, "num_key_value_heads": 8}
    model |= {"vocab_size": 128256, "max_position_embeddings": 8192}
    task = {"global_batch": 14 * 128, "seq_len": 8192, "zero": 3, "compiled": True}
    task |= {"sync_every_steps": 100, "sync_dtype": "int8"}

    def utilisation(gbps, **more):
        result = pm.simulate(
            model, h100(112, sites=14, wan_gbps=gbps, wan_latency_ms=50), task | more
        )
        assert any("quality" in line for line in result.warnings)
        assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s)
        return 1 - result.domains["wan"].exposed_s / result.step_time_s

    assert 0.75 < round(utilisation(0.5), 2) <= 0.83  # as the report rounds it
    assert 0.96 <= utilisation(4) < 0.99
    assert utilisation(4, sync_overlap_steps=5) == 1


def test_the_graph_has_the_wan_and_a_links_latency_counts(tmp_path):
    system = pm.load_system(h100(32, sites=2, wan_gbps=80, wan_latency_ms=6))
    wan = [x for *_, x in pm.systems.graph(system).edges(data=True) if "latency_us" in x]
    assert wan == [{"gbytes_per_s": 10, "latency_us": 3000}] * 2
    task = {"global_batch": 64, "tp": 4, "pp": 2, "order": "tp-cp-ep-dp-pp"}

    def send_s(latency_ms):
        sited = pm.load_system(h100(32, sites=2, wan_gbps=80, wan_latency_ms=latency_ms))
        pm.systems.export_graph(sited, path := tmp_path / f"{latency_ms}.json")
        ops = pm.simulate("llama3-8b", h100(32, graph=str(path)), task).operations
        return ops[ops["domain"] == "pp"]["each_s"].iloc[0]

    assert send_s(6) - send_s(0) == pytest.approx(6e-3, rel=0.3)


def test_sites_sweep_as_they_simulate():
    task = TASK | {"pp": 2}
    over = {
        "system.network.wan_gbps": [1, 100],
        "task.sync_every_steps": [1, 30],
        "task.tp": [4, 8],
    }
    table = pm.sweep("llama3-70b", h100(64, sites=2, wan_gbps=1), task, over, breakdown=True)
    for gbps, every, tp, step_s, wan_s in table[[*over, "step_time_s", "breakdown.wan"]].values:
        own = task | {"sync_every_steps": every, "tp": tp}
        alone = pm.simulate("llama3-70b", h100(64, sites=2, wan_gbps=gbps), own)
        assert (step_s, wan_s) == pytest.approx((alone.step_time_s, alone.breakdown_s["wan"]))


def test_swept_stage_gpus_replace_the_systems_gpu_and_its_price():
    over = {"system.stage_gpus": [["a100-sxm-80gb", "b200"]]}
    row = pm.sweep("llama3-70b", "h100-512", TASK, over).iloc[0]
    assert row["valid"]
    assert "dollars_per_step" not in row
