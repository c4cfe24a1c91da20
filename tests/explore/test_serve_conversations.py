"""`serve` on conversations and long traces, with whole nodes, two kinds of GPU, and its outputs."""

import json

import numpy as np
import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.report.deployments import plot_front, plot_hourly, short_table

ONE_GPU = {"tp": 1, "dp": 1, "pp": 1}
PRICED = {"gpu": "h100-sxm", "num_devices": 8, "price_per_gpu_hour": 3}
CHAT = {"input_len": 8000, "turns": 4, "turn_input_len": 200, "output_len": 50, "think_time_s": 30}


@pytest.fixture(scope="module")
def chat():
    load = {**CHAT, **ONE_GPU, "request_rate": 20, "num_requests": 2000}
    return pm.serve("llama3-8b", PRICED, ttft_ms=400, **load)


def test_a_plan_for_conversations_is_what_simulate_gives(chat):
    for _, row in chat.best.iterrows():
        result = pm.simulate("llama3-8b", chat.system(row), chat.task(row))
        assert (result.ttft_ms, result.cache_hit_rate) == (row["ttft_ms"], row["cache_hit_rate"])
        assert result.ttft_ms <= 400


def test_every_router_is_tried_and_a_tier_is_kept_where_pauses_overflow_the_cache(chat):
    assert len(chat.caching.drop_duplicates(["router", "kv_offload_gib"])) == 8
    best = chat.best.iloc[0]
    assert (best["router"], best["kv_offload_gib"]) == ("sticky", 128)
    assert not chat.caching.query("kv_offload_gib == 0")["holds"].any()


def test_a_tier_that_gains_nothing_is_left_out_and_a_given_router_is_kept():
    load = {**CHAT, **ONE_GPU, "think_time_s": 1, "request_rate": 2, "num_requests": 200}
    plan = pm.serve("llama3-8b", PRICED, ttft_ms=400, router="least_loaded", **load)
    assert plan.best.iloc[0][["router", "kv_offload_gib"]].tolist() == ["least_loaded", 0]
    assert set(plan.caching["router"]) == {"least_loaded"}


def test_without_a_rate_the_batch_counts_the_conversations_that_pause_too():
    load = {**CHAT, **ONE_GPU, "think_time_s": 5, "kv_offload_gib": 0}
    plan = pm.serve("llama3-8b", "h100-sxm", tpot_ms=20, **load)
    row = plan.best.iloc[0]
    result = pm.simulate("llama3-8b", plan.system(row), plan.task(row))
    assert result.samples_per_s == row["requests_per_s"]
    assert row["batch"] == pytest.approx(result.samples_per_s * (result.e2e_s + 5))


def test_whole_nodes_are_filled_with_replicas():
    load = {"input_len": 2048, "output_len": 128, "request_rate": 120, "tp": 2, "pp": 1, "dp": 1}
    loose, whole = (
        pm.serve("llama3-8b", PRICED, whole_nodes=x, **load).best for x in (False, True)
    )
    fewest, filled = (rows.query("pools == 'together'").iloc[0] for rows in (loose, whole))
    assert fewest["gpus"] % 8
    assert filled["gpus"] == np.ceil(fewest["gpus"] / 8) * 8 == 2 * filled["replicas"]
    assert (whole["gpus"] % 8 == 0).all() and (whole["prefill_gpus"].dropna() % 8 == 0).all()


def test_a_prefill_pool_of_another_gpu_is_sized_and_priced_on_it():
    load = {"input_len": 4096, "output_len": 128, "request_rate": 30, **ONE_GPU}
    other = {"prefill_gpu": "a100-sxm-80gb", "prefill_price_per_gpu_hour": 0.5}
    same, plan = (pm.serve("llama3-8b", PRICED, **load, **keys) for keys in ({}, other))
    usual, row = (x.best.query("pools == 'separate'").iloc[0] for x in (same, plan))
    assert row["prefill_gpus"] > 2 * usual["prefill_gpus"]
    assert row["dollars_per_hour"] == 3 * row["gpus"] - 2.5 * row["prefill_gpus"]
    assert plan.best.iloc[0]["pools"] == "separate"  # the cheapest, though it has more GPUs
    result = pm.simulate("llama3-8b", plan.system(row), json.loads(json.dumps(plan.task(row))))
    assert result.ttft_ms == row["ttft_ms"]
    assert result.dollars_per_million_tokens == pytest.approx(row["dollars_per_million_tokens"])


def test_a_long_trace_is_sized_hour_by_hour(tmp_path):
    rates = {0: 0.05, 1: 0.6, 3: 0.3}  # none come in hour 2
    times_s = np.concatenate([3600 * hour + np.arange(0, 3600, 1 / x) for hour, x in rates.items()])
    trace = pd.DataFrame({"arrival_s": times_s, "input_tokens": 60_000, "output_tokens": 10})
    trace.to_csv(path := tmp_path / "day.csv", index=False)
    plan = pm.serve("llama3.1-8b", PRICED, requests=path, ttft_ms=5000, **ONE_GPU)
    hours, fixed = plan.hourly, plan.best["gpus"][0]
    assert hours["requests"].tolist() == [180, 2160, 0, 1080]
    usable = 0.9 * plan.best["max_request_rate"][0] / fixed
    assert hours["gpus"].tolist() == [np.ceil(rates.get(n, 0.01) / usable) for n in range(4)]
    assert hours["gpus"].max() == fixed > hours["gpus"].min()
    assert hours["dollars"][:3].tolist() == (3 * hours["gpus"][:3]).tolist()
    assert hours["fixed_dollars"].sum() == pytest.approx(3 * fixed * times_s[-1] / 3600)
    assert len(plot_hourly(plan).patches) == 2


def test_a_replicas_gpus_are_stated():
    for keys, gpus in ({"tp": 2, "dp": 2, "ep": 1}, 2), ({"tp": 2, "dp": 4, "ep": 8}, 8):
        load = {"input_len": 512, "output_len": 64, "pp": 1, "engine": "other", **keys}
        best = pm.serve("mixtral-8x7b", "h200-8", **load).best
        assert best["replica_gpus"][0] == gpus
        assert short_table(best)["replicas"][0].startswith(f"{8 // gpus} x {gpus} GPUs (tp2 dp")


def test_the_front_is_drawn_against_dollars(chat):
    line = plot_front(chat, by="cost").lines[0]
    assert set(line.get_ydata()) <= set(chat.front["dollars_per_million_tokens"])
    with pytest.raises(pm.ConfigError, match="price_per_gpu_hour"):
        plot_front(pm.serve("llama3-8b", "h100-sxm", input_len=64, output_len=64), by="cost")


def test_the_command_saves_and_emits_the_best_deployment(cli, tmp_path):
    words = "serve -m llama3-8b -s h100-8 --input-len 2000 --output-len 50 --turns 3 --no-figures"
    words += " --request-rate 5 --kv-offload-gib 99 --set task.num_requests=90 --set task.tp=1"
    done = cli(*words.split(), "--save", tmp_path / "task.json", "--emit", "sglang")
    assert "--enable-hierarchical-cache --hicache-size 106" in done.out
    task = pm.load_task(tmp_path / "task.json")
    assert (task.engine, task.turns, task.kv_offload_gib) == ("sglang", 3, 99)
    assert task.note.endswith("system.num_devices=1")
