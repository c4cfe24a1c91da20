"""The closed form and the replay are two views of one job, and neither beats the hardware."""

import random
from dataclasses import replace

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.tasks.case import load_case
from perfmodel.tasks.serving.replay.play import Clients, Pool, play
from perfmodel.tasks.serving.replay.requests import Requests

MODES = ("concurrency", "offline", "static", "concurrency", "prefill", "decode")
ENGINES = ("vllm", "sglang", "trtllm", "vllm", "lmdeploy")
# Llama 3 8B on an H100, from the model card and the datasheet: the layers' weights, and the rates.
LAYER_PARAMS, FLOPS, BYTES_PER_S = 6.98e9, 989.4e12, 3.35e12


def system(gpus):
    return {"gpu": "h100-sxm", "num_devices": gpus, "price_per_gpu_hour": 2}


def run(gpus=1, model="llama3-8b", **task):
    return pm.simulate(model, system(gpus), task)


def random_job(seed):
    rng = random.Random(seed)
    task = {"mode": MODES[seed % 6], "engine": ENGINES[seed % 5], "pp": rng.choice([1, 2, 4])}
    task |= {"input_len": rng.choice([512, 2048]), "output_len": rng.choice([128, 512])}
    task["batch"] = rng.choice([1, 16, 96])
    if task["mode"] == "offline" and rng.random() < 0.5:
        del task["batch"]
    return task


@pytest.mark.parametrize("seed", range(24))
def test_at_equal_lengths_the_replay_is_the_closed_form(seed):
    task = random_job(seed)
    closed = load_case("llama3-8b", system(task["pp"]), task).checked()
    formula, replayed = closed.traffic(), closed.replay.traffic()
    near = 0.05 if task["pp"] == 1 else 0.12
    for name in ("samples_per_s", "e2e_s", "running_batch", "global_batch"):
        assert replayed[name] == pytest.approx(formula[name], rel=near), name
    assert replayed["tpot_ms"] == pytest.approx(formula["tpot_ms"], rel=0.15)
    for name in ("ttft_ms", "ttft_p99_ms"):
        assert 0.5 < replayed[name] / formula[name] < 2, name


def test_a_slight_spread_moves_a_pipeline_and_an_endless_queue_only_slightly():
    job = {"input_len": 2048, "output_len": 256}
    for keys in ({"batch": 64, "tp": 2, "pp": 4}, {"mode": "offline", "tp": 8}):
        equal, spread = (run(8, "llama3-70b", **job, **keys, length_spread=x) for x in (0, 0.01))
        assert spread.output_tokens_per_s == pytest.approx(equal.output_tokens_per_s, rel=0.1)
        assert 0.5 < spread.ttft_ms / equal.ttft_ms < 2


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_one_large_wave_of_equal_requests_stands_for_a_long_run(engine, monkeypatch):
    job = {"input_len": 256, "output_len": 128, "batch": 600, "engine": engine}
    short = load_case("llama3-8b", system(1), job).checked().replay
    measured = short.measured
    monkeypatch.setattr(type(short), "_repeats", False)
    long = load_case("llama3-8b", system(1), job).checked().replay
    assert len(short.played.inputs) < len(long.played.inputs)
    for name in ("ttft_ms", "tpot_ms", "samples_per_s"):
        assert measured[name] == pytest.approx(long.measured[name], rel=0.05), name


@pytest.mark.parametrize(("batch", "output_len"), [(492, 16), (3456, 64)])
def test_short_answers_bring_prompts_for_every_attention_rank(batch, output_len):
    """So many return in each step that the 32 ranks share their prompts, and none queues."""
    task = {"tp": 2, "dp": 32, "ep": 64, "batch": batch, "output_len": output_len}
    closed = load_case("deepseek-v3", "h200-64", task).checked()
    formula, replayed = closed.traffic(), closed.replay.measured
    for name in ("samples_per_s", "tpot_ms"):
        assert formula[name] == pytest.approx(replayed[name], rel=0.1), name
    assert 0.5 < replayed["ttft_ms"] / formula["ttft_ms"] < 2


def test_a_target_only_scores_requests():
    job = {"input_len": 2048, "output_len": 64, "batch": 32, "pp": 2}
    plain = run(2, **job)
    scored = run(2, **job, ttft_target_ms=plain.requests.ttft_ms.mean())
    for name in ("ttft_ms", "ttft_p99_ms", "tpot_ms", "e2e_s", "output_tokens_per_s", "mfu"):
        assert getattr(scored, name) == getattr(plain, name)
    rows = plain.requests
    assert scored.within_targets == pytest.approx((rows.ttft_ms <= rows.ttft_ms.mean()).mean())


@pytest.mark.parametrize("limit", [{"max_model_len": 4096}, {"input_len": 6000}])
def test_requests_that_are_cut_short_count_the_tokens_that_they_make(limit):
    """Without max_model_len they stop at the model's 8,192 positions."""
    task = {"input_len": 3000, "output_len": 1000, "length_spread": 1, "batch": 64} | limit
    result = run(**task, num_requests=200)
    rows = result.requests
    made_per_s = rows.output_tokens.sum() / (rows.arrival_s + rows.e2e_s).max()
    assert rows.output_tokens.mean() < 900
    assert result.output_tokens_per_s == pytest.approx(made_per_s)
    assert any("are cut at" in line for line in result.warnings)
    assert not any("no effect" in line for line in result.warnings)


def test_static_batches_follow_each_other():
    one, three = (run(mode="static", batch=8, **keys) for keys in ({}, {"num_requests": 24}))
    for name in ("ttft_ms", "tpot_ms", "e2e_s", "output_tokens_per_s"):
        assert getattr(three, name) == pytest.approx(getattr(one, name), rel=0.03)


@pytest.mark.parametrize("seed", range(12))
def test_no_figure_beats_the_hardware(seed):
    rng, task = random.Random(-seed), random_job(seed)
    task |= rng.choice([{}, {"length_spread": 1, "num_requests": 100}])
    if seed % 6 == 3:  # far past capacity
        task = {"input_len": task["input_len"], "pp": task["pp"], "request_rate": 5000}
        task |= {"num_requests": 200, "prefill_gpus": task["pp"] if seed > 6 else None}
    gpus = task["pp"] + (task.get("prefill_gpus") or 0)
    result = run(gpus, **task)
    assert result.tokens_per_s * 2 * LAYER_PARAMS < gpus * FLOPS
    assert 0 < result.mfu < 1
    read_ms = 2 * LAYER_PARAMS / BYTES_PER_S * 1e3  # a token passes every stage in turn
    assert result.ttft_p50_ms > read_ms
    assert result.mode == "prefill" or min(result.tpot_p50_ms, result.itl_p50_ms) > read_ms


@pytest.mark.parametrize("load", [{"batch": 8}, {"request_rate": 1, "num_requests": 10}])
def test_a_model_that_does_not_fit_has_no_price_for_a_token(load):
    result = run(1, "llama3-70b", **load)
    assert (result.fits, result.dollars_per_million_tokens) == (False, None)


def scheduler(engine, model="llama3-8b", gpus=1, **keys):
    task = {"engine": engine, "request_rate": 1, **keys}
    return load_case(model, system(gpus), task).checked().schedulers[0]


def test_sglang_keeps_three_tenths_of_its_reserve_under_attention_dp():
    plain, ranks = (scheduler("sglang", "mixtral-8x7b", 4, tp=4, dp=dp) for dp in (1, 4))
    assert plain.reserve[0] == 0.7
    assert ranks.reserve[:2] == pytest.approx([0.3 * share for share in plain.reserve[:2]])


@pytest.mark.parametrize(("engine", "preempted"), [("vllm", 2), ("sglang", 1)])
def test_vllm_preempts_the_newest_and_sglang_the_longest_of_those_that_made_least(
    engine, preempted
):
    rules = replace(scheduler(engine), room=1400, state_tokens=0, reserve=(0, 0, 1))
    requests = Requests(None, np.array([100, 900, 100]), np.full(3, 110))
    played = play(requests, [Pool(rules, 1)], Clients(3), np.zeros(3), np.zeros(3))
    assert np.flatnonzero(played.preemptions).tolist() == [preempted]
