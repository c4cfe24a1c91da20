"""Conversations, routers and the host tier, against arithmetic and against measured runs."""

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.tasks.case import load_case
from perfmodel.tasks.serving.replay import conversations

CHAT = {"input_len": 1000, "turns": 5, "turn_input_len": 300, "output_len": 100, "engine": "sglang"}
PROMPTS = 1000 + 400 * np.arange(5)
POSSIBLE = (PROMPTS[:-1] + 99).sum() / PROMPTS.sum()  # an answer's last token is never run


def replay(gpus=1, model="llama3-8b", **keys):
    return load_case(model, {"gpu": "h100-sxm", "num_devices": gpus}, CHAT | keys).checked()


def run(gpus=1, **keys):
    return pm.simulate("llama3-8b", {"gpu": "h100-sxm", "num_devices": gpus}, CHAT | keys)


def hits(*args, **keys):
    return replay(*args, **keys).measured["cache_hit_rate"]


@pytest.mark.parametrize(
    "load", [{"batch": 6}, {"request_rate": 4}, {"batch": 6, "prefill_gpus": 1}]
)
def test_a_turn_sends_its_history_a_pause_after_the_last_answer(load):
    result = run(
        1 + ("prefill_gpus" in load), think_time_s=2, think_time_spread=0, num_requests=60, **load
    )
    assert len(result.requests) == 60
    for _, turns in result.requests.groupby("conversation"):
        assert turns["input_tokens"].tolist() == PROMPTS.tolist()
        answered_s = (turns["arrival_s"] + turns["e2e_s"]).to_numpy()
        assert turns["arrival_s"][1:].to_numpy() == pytest.approx(answered_s[:-1] + 2)
    # A prefill pool never has the answers.
    wanted = PROMPTS[:-1].sum() / PROMPTS.sum() if "prefill_gpus" in load else POSSIBLE
    assert result.cache_hit_rate == result.gpu_hit_rate == pytest.approx(wanted)


def test_a_closed_loop_keeps_littles_law_and_an_open_one_its_rate():
    closed = replay(batch=40, think_time_s=3, think_time_spread=1)
    times_s = closed.requests()["arrival_s"]
    rate = closed.measured["samples_per_s"]
    assert rate == pytest.approx(len(times_s) / np.ptp(times_s), rel=0.04)
    opened = replay(request_rate=rate, think_time_s=3, think_time_spread=1)
    times_s = opened.requests()["arrival_s"]
    assert rate == pytest.approx(len(times_s) / np.ptp(times_s), rel=0.08)
    for name in "tpot_ms", "cache_hit_rate":
        assert opened.measured[name] == pytest.approx(closed.measured[name], rel=0.05)


def test_each_conversation_holds_its_own_history():
    """So a history lets no more requests run, while a shared prefix does."""
    plain = {"turns": 1, "input_len": 20_000, "batch": 64}
    none, own, shared = (
        run(**plain, **keys) for keys in ({}, {"history_hit_rate": 0.9}, {"prefix_hit_rate": 0.9})
    )
    assert none.max_batch == own.max_batch < shared.max_batch / 5
    assert none.samples_per_s < own.samples_per_s < shared.samples_per_s
    assert own.cache_hit_rate == pytest.approx(0.9)
    replayed = run(**plain, history_hit_rate=0.9, num_requests=1000)
    assert replayed.samples_per_s == pytest.approx(own.samples_per_s, rel=0.1)


def test_without_prefix_caching_nothing_hits():
    off, on = (run(batch=8, prefix_caching=x, num_requests=40) for x in (False, True))
    assert (off.cache_hit_rate, off.mfu > on.mfu, off.ttft_ms > on.ttft_ms) == (0, True, True)
    plain = {"turns": 1, "batch": 8, "prefix_caching": False}
    assert run(**plain, prefix_hit_rate=0.5).ttft_ms == run(**plain).ttft_ms


@pytest.mark.parametrize("layout", [{}, {"model": "mixtral-8x7b", "tp": 4, "dp": 4}])
def test_routers_find_histories_on_replicas_and_on_attention_ranks(layout):
    load = {"batch": 32, "think_time_s": 2, "think_time_spread": 1, **layout}
    found = {x: hits(4, router=x, **load) for x in conversations.ROUTERS}
    # A scattered turn finds the latest earlier one that went to the same of the four caches.
    chances = [[0.25 * 0.75 ** (turn - n - 1) for n in range(turn)] for turn in range(5)]
    scattered = sum(np.dot(x, PROMPTS[: len(x)] + 99) for x in chances) / PROMPTS.sum()
    assert found["sticky"] == pytest.approx(POSSIBLE, abs=0.01)
    assert found["round_robin"] == pytest.approx(scattered, abs=0.03)
    assert found["least_loaded"] + 0.2 < found["cache_aware"] <= found["sticky"] + 0.01


@pytest.mark.parametrize("router", ["round_robin", "sticky"])
def test_a_few_replicas_stand_for_the_whole_fleet(monkeypatch, router):
    load = {"gpus": 13, "request_rate": 60, "think_time_s": 2, "router": router}
    monkeypatch.setattr(conversations, "_FEW_REQUESTS", 0)
    few = replay(**load)
    assert few.copies > 3
    monkeypatch.setattr(conversations, "_FEW_REQUESTS", 10**9)
    whole = replay(**load)
    assert whole.copies == 1
    assert few.measured["cache_hit_rate"] == pytest.approx(
        whole.measured["cache_hit_rate"], abs=0.04
    )
    assert few.measured["tpot_ms"] == pytest.approx(whole.measured["tpot_ms"], rel=0.1)


def test_hits_that_a_router_loses_are_named_with_a_way_out():
    scattered, kept = (
        run(4, batch=8, num_requests=200, router=x) for x in ("round_robin", "sticky")
    )
    assert f"and {POSSIBLE:.0%} could; try router sticky" in "".join(scattered.warnings)
    assert "could" not in "".join(kept.warnings)


def test_the_least_loaded_router_shortens_the_tail_of_unequal_requests():
    """Long answers pile up on some replicas. Long prompts would not show it: they soon pass."""
    load = {"turns": 1, "input_len": 100, "output_len": 4000, "length_spread": 1.5}
    load |= {"request_rate": 1.5, "num_requests": 600}
    turn, least = (replay(4, router=x, **load).measured for x in ("round_robin", "least_loaded"))
    assert least["tpot_p99_ms"] < turn["tpot_p99_ms"]


def test_a_host_tier_saves_prefill_and_lets_no_more_run():
    load = {"batch": 100, "think_time_s": 20, "kv_fraction": 0.1}
    load["num_requests"] = 500
    plain, small, large = (run(kv_offload_gib=gib, **load) for gib in (0, 2, 100))
    assert plain.cache_hit_rate == small.cache_hit_rate < 0.2
    assert "must be over 5" in "".join(small.warnings)
    assert large.cache_hit_rate == pytest.approx(POSSIBLE, abs=0.01)
    assert large.cache_hit_rate == pytest.approx(large.gpu_hit_rate + large.host_hit_rate)
    assert (large.max_batch, large.ttft_ms < plain.ttft_ms) == (plain.max_batch, True)
    assert large.host_memory_bytes == 100 * 2**30


def test_the_tier_holds_and_loads_what_its_size_and_its_link_allow():
    rules = replay(2, tp=2, batch=1, kv_offload_gib=16).schedulers[0].cache
    assert rules.host_tokens == pytest.approx(16 * 2**30 / 131072)  # Llama 3 8B's bytes a token
    assert 131072 / 2 / rules.load_token_s == pytest.approx(50e9, rel=0.15)  # vLLM's, on an H100


def test_a_tier_past_the_hosts_memory_does_not_fit():
    result = pm.simulate("llama3-8b", "h100-8", CHAT | {"kv_offload_gib": 300, "num_requests": 5})
    assert not result.fits
    assert "44.0 GiB short" in result.warnings[0]


def test_capacity_is_where_conversations_push_each_other_out():
    load = {"think_time_s": 3, "think_time_spread": 0, "input_len": 12_000, "turns": 20}
    most = replay(request_rate=0.5, **load).max_request_rate
    below, above = (replay(request_rate=share * most, **load).measured for share in (0.7, 1.4))
    assert below["ttft_ms"] < 500 < 5000 < above["ttft_ms"]
    assert above["cache_hit_rate"] < below["cache_hit_rate"] / 2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"mode": "static"}, "needs mode concurrency or rate"),
        ({"max_model_len": 2000}, "2,700 tokens after its 5 turns"),
        ({"num_prefixes": 4}, "needs prefix_hit_rate"),
        ({"history_hit_rate": 0.5}, "find their own hits"),
        ({"router": "random"}, "round_robin"),
        ({"batch": 10**7}, "past the limit"),
        ({"request_rate": 1e3, "think_time_s": 86400}, "past the limit"),
        ({"num_requests": 10**5, "batch": 10**5, "turns": 2000}, "past the limit"),
    ],
)
def test_bad_loads_are_refused(keys, words):
    with pytest.raises(pm.ConfigError, match=words):
        run(**keys)


def with_cache(model, system, task, tokens):
    """Return the measured figures of a deployment whose caches hold what the run's did."""
    task = {"year": 2026, "memory_fraction": 1.0, **task}
    deployment = (whole := load_case(model, system, task).checked()).deployment
    room = whole.schedulers[0].room * deployment.replicas
    return load_case(model, system, task | {"kv_fraction": tokens / room}).checked().measured


# richajoy/moe-agentic-serving-benchmark at 0b133e8: Qwen3-235B in fp8 on eight H100s.
@pytest.mark.parametrize(
    ("keys", "tokens", "hit_rate", "rate"),
    [
        ({"tp": 8, "batch": 64}, 906_304, 0.882, 9.75),
        ({"tp": 8, "batch": 256}, 906_304, 0.570, 8.10),
        ({"dp": 8, "batch": 64, "router": "least_loaded"}, 747_008, 0.492, 6.05),
        ({"dp": 8, "batch": 64, "router": "cache_aware"}, 747_008, 0.700, 6.89),
    ],
)
def test_measured_conversations(keys, tokens, hit_rate, rate):
    task = {
        "weights": "fp8",
        "kv_cache": "bf16",
        "ep": 8,
        "num_requests": 8 * keys["batch"],
        **keys,
    }
    task |= {"input_len": 2600, "prefix_hit_rate": 2000 / 2600, "output_len": 200, "turns": 8}
    task |= {"think_time_s": 1, "think_time_spread": 0.15}
    found = with_cache("qwen3-235b-a22b", "h100-8", task, tokens)
    assert found["cache_hit_rate"] == pytest.approx(hit_rate, abs=0.1)
    assert found["samples_per_s"] == pytest.approx(rate, rel=0.25)
