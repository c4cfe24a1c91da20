"""Jobs of several phases: the graph itself, and separate pools for prefill and decode."""

import pytest

import perfmodel as pm
from perfmodel.tasks.phases.graph import JobPhase, PhaseGraph
from perfmodel.tasks.phases.pools import split

SYSTEM = {"gpu": "h100-sxm", "num_devices": 8, "price_per_gpu_hour": 2}
POOLS = {"type": "inference", "input_len": 4096, "output_len": 64, "batch": 8}
POOLS |= {"num_requests": 32, "prefill_gpus": 2}


def test_a_phase_waits_for_its_pools_and_for_those_that_it_names():
    a, b = split(pm.load_system(SYSTEM), ("a", "b"), 2)
    graph = PhaseGraph(
        (
            JobPhase("first", (a,), extra_s=5),
            JobPhase("beside", (b,), extra_s=2),
            JobPhase("host", (), extra_s=1, after=("beside",)),
            JobPhase("both", (a, b), extra_s=3, after=("host",)),
        )
    )
    assert list(graph.intervals.values()) == [(0, 5), (0, 2), (2, 3), (5, 8)]
    assert (graph.time_s, graph.busy_s(a), graph.busy_s(b)) == (8, 8, 5)


def test_a_phase_has_what_others_keep_on_its_pool_and_shared_things_once():
    a, b = split(pm.load_system(SYSTEM), ("a", "b"), 2)
    graph = PhaseGraph(
        (
            JobPhase("x", (a,), own_bytes=10, resident_bytes={"weights": 4}),
            JobPhase("y", (a,), own_bytes=20, resident_bytes={"weights": 4, "state": 8}),
            JobPhase("z", (b,), own_bytes=30, resident_bytes={"cache": 16}),
        )
    )
    assert [graph.peak_bytes(phase) for phase in graph.phases] == [18, 20, 30]


def run(**keys):
    return pm.simulate("llama3-8b", SYSTEM, POOLS | keys)


def test_a_slower_prefill_gpu_delays_the_first_token_and_sends_over_the_network():
    same, other = run(), run(prefill_gpu="a100-sxm-80gb")
    alone = pm.simulate(
        "llama3-8b",
        {"gpu": "a100-sxm-80gb", "num_devices": 1},
        {"type": "inference", "mode": "prefill", "input_len": 4096, "batch": 1},
    )
    tokens = other.phases["prefill"].prompt_tokens
    each_s = other.phases["prefill"].step_time_s / tokens
    assert each_s == pytest.approx(alone.step_time_s / 4096, rel=0.1)
    assert other.ttft_ms > 2 * same.ttft_ms
    cache_bytes = 4096 * 32 * 2 * 8 * 128 * 2
    assert other.kv_transfer_ms > 1e3 * cache_bytes / 50e9 > same.kv_transfer_ms


def test_each_pool_is_paid_for_at_its_own_price():
    priced = run(prefill_gpu="a100-sxm-80gb", prefill_price_per_gpu_hour=1)
    assert priced.dollars_per_step / priced.step_time_s * 3600 == pytest.approx(2 * 1 + 6 * 2)
    unpriced = run(prefill_gpu="a100-sxm-80gb")
    assert unpriced.dollars_per_step is None
    assert any("prefill_price_per_gpu_hour" in line for line in unpriced.warnings)


def test_naming_the_systems_own_gpu_for_prefill_changes_nothing():
    assert run(prefill_gpu="h100-sxm").dollars_per_step == run().dollars_per_step


def test_a_prefill_pool_is_judged_by_its_own_memory():
    result = pm.simulate("qwen3-32b", SYSTEM, POOLS | {"prefill_gpu": "l40s"})
    assert not result.fits
    assert "the prefill pool does not fit" in result.warnings[0]


def decode(model="llama3.2-1b", **keys):
    return pm.simulate(model, SYSTEM, {"type": "inference", "mode": "decode"} | keys)


def test_without_graphs_the_host_paces_small_steps_but_not_large_ones():
    assert decode(compiled=False).tpot_ms > 2 * decode().tpot_ms
    large = {"model": "qwen3-32b", "batch": 256}
    assert decode(**large, compiled=False).tpot_ms == pytest.approx(decode(**large).tpot_ms, 0.05)


def test_served_adapters_add_their_weights_and_their_kernels():
    plain, adapted = decode(), decode(lora_rank=64, lora_targets=["q_proj"])
    added_bytes = adapted.memory_bytes["weights"] - plain.memory_bytes["weights"]
    assert added_bytes == 16 * 64 * (2048 + 2048) * 2
    assert plain.tpot_ms < adapted.tpot_ms < decode(lora_rank=64).tpot_ms
    with pytest.raises(pm.ConfigError, match="no matrix 'qq'"):
        decode(lora_rank=8, lora_targets=["qq"])
