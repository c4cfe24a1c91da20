"""Requests under load, against queueing theory and published figures."""

import numpy as np
import pytest

import perfmodel as pm

ONE = {"gpu": "h100-sxm", "num_devices": 1}
CHAT = {"input_len": 512, "output_len": 128}


def run(system=ONE, model="llama3-8b", **task):
    return pm.simulate(model, system, task)


@pytest.mark.parametrize("busy", [0.3, 0.6, 0.8])
def test_one_request_at_a_time_waits_as_in_m_d_1(busy):
    task = {"input_len": 256, "output_len": 64, "max_num_seqs": 1, "engine": "other"}
    calm = run(**task, request_rate=0.01, arrivals="constant", num_requests=5)
    service_s = 1 / run(**task, mode="offline", num_requests=50).samples_per_s
    loaded = run(**task, request_rate=busy / service_s, num_requests=40_000)
    wait_s = (loaded.ttft_ms - calm.ttft_ms) / 1e3
    assert wait_s == pytest.approx(busy * service_s / (2 * (1 - busy)), rel=0.06)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_littles_law_holds_in_a_closed_loop_and_under_a_rate(engine):
    closed = run(**CHAT, engine=engine, batch=24, length_spread=0.5)
    assert closed.samples_per_s * closed.e2e_s == pytest.approx(24, rel=0.03)
    rows = run(**CHAT, engine=engine, request_rate=20, length_spread=0.5).requests
    at_s = np.linspace(*rows.arrival_s.quantile([0.1, 0.9]), 500)[:, None]
    start_s, end_s = rows.arrival_s.to_numpy(), (rows.arrival_s + rows.e2e_s).to_numpy()
    in_flight = ((start_s <= at_s) & (at_s < end_s)).sum(axis=1).mean()
    assert in_flight == pytest.approx(20 * rows.e2e_s.mean(), rel=0.06)


def test_a_seed_decides_the_answer():
    first, again, other = (run(**CHAT, request_rate=30, seed=seed) for seed in (1, 1, 2))
    assert first.requests.equals(again.requests)
    assert first.ttft_p99_ms != other.ttft_p99_ms


def test_bursts_lengthen_the_tail():
    kinds = ("constant", "poisson", 0.1)
    tails = [run(**CHAT, request_rate=30, arrivals=each).ttft_p99_ms for each in kinds]
    assert tails == sorted(set(tails))


def test_a_load_past_capacity_is_named_and_is_not_served():
    most = run(**CHAT, request_rate=1).max_request_rate
    under, over = (run(**CHAT, request_rate=share * most) for share in (0.7, 1.5))
    assert not any("capacity" in line for line in under.warnings)
    assert any("past capacity" in line for line in over.warnings)
    assert over.samples_per_s == pytest.approx(most, rel=0.15)


def test_a_full_cache_preempts_under_vllm_and_never_under_trtllm():
    task = {"input_len": 500, "output_len": 2000, "mode": "offline", "num_requests": 200}
    task |= {"memory_fraction": 0.3, "length_spread": 0.3}
    evicting = run(**task)
    assert evicting.preemptions == evicting.requests.preemptions.sum() > 0
    assert run(**task, engine="trtllm").preemptions == 0


def test_the_share_within_targets_counts_the_requests():
    result = run(**CHAT, request_rate=40, ttft_target_ms=80, tpot_target_ms=15)
    rows = result.requests
    assert 0 < result.within_targets < 1
    assert result.within_targets == pytest.approx(rows.eval("ttft_ms <= 80 & tpot_ms <= 15").mean())


def test_an_rtx_3090_has_the_cache_that_vllm_reports():
    card = {"gpu": {"base": "rtx-3090", "hbm_gib": 23.58}, "num_devices": 1}
    task = {"year": 2024, "memory_fraction": 0.9, "input_len": 19_999, "output_len": 1}
    assert run(card, **task).kv_capacity_tokens == pytest.approx(31_232, rel=0.1)
    longer = run(card, **task, max_model_len=29_000)
    assert not longer.fits
    assert longer.kv_capacity_tokens == pytest.approx(23_648, rel=0.1)


def test_chunks_of_one_long_prompt_overlap_in_a_pipeline():
    """LMSYS measured 3.3 times at pp 4 and 128k tokens."""
    task = {"input_len": 128_000, "mode": "prefill", "batch": 1, "engine": "sglang"}
    one, four = (run({**ONE, "num_devices": pp}, **task, pp=pp).ttft_ms for pp in (1, 4))
    assert one / four == pytest.approx(3.3, rel=0.15)


def test_a_shared_prefix_is_held_once():
    task = {"input_len": 4000, "output_len": 2}
    assert run(**task, prefix_hit_rate=0.75).max_batch / run(**task).max_batch == pytest.approx(
        4, rel=0.03
    )


def test_separate_pools_keep_prompts_out_of_the_decodes_and_pay_for_the_transfer():
    task = {"input_len": 4096, "output_len": 128, "request_rate": 4}
    node = {**ONE, "num_devices": 2}
    nodes = {**node, "gpus_per_node": 1, "nic_gbps_per_gpu": 100}
    together, apart, far = (
        run(node, **task),
        *(run(x, **task, prefill_gpus=1) for x in (node, nodes)),
    )
    assert apart.itl_p99_ms < together.itl_p99_ms / 3
    cache_bits = 4096 * 131_072 * 8
    assert 1 < far.kv_transfer_ms / (cache_bits / 100e6) < 2
    assert far.ttft_ms - apart.ttft_ms > 0.9 * (far.kv_transfer_ms - apart.kv_transfer_ms)


def test_a_sweep_over_rates_equals_simulate():
    table = pm.sweep("llama3-8b", ONE, CHAT, {"task.request_rate": [5, 30]})
    assert table.ttft_p99_ms.tolist() == [run(**CHAT, request_rate=x).ttft_p99_ms for x in (5, 30)]
