import json

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.cli import main
from perfmodel.tasks.serving.disaggregated import split_gpus

LENGTHS = {"input_len": 2048, "output_len": 256}
CASES = {"llama3-70b": "h100-8", "deepseek-v3": "h200-64"}


@pytest.fixture(scope="module")
def plans():
    targets = {"ttft_ms": 500, "tpot_ms": 30, "weights": "fp8", "top": 3}
    return {model: pm.serve(model, system, **LENGTHS, **targets) for model, system in CASES.items()}


@pytest.mark.parametrize("model", CASES)
def test_the_best_meet_the_targets_and_simulate_reproduces_them(plans, model):
    plan, system = plans[model], pm.load_system(CASES[model])
    assert (plan.limit, len(plan.nearest_miss)) == ("", 0)
    assert plan.best["output_tokens_per_s"].is_monotonic_decreasing
    assert plan.best.eval(
        f"ttft_ms <= 500 and tpot_ms <= 30 and gpus <= {system.num_devices}"
    ).all()
    for _, row in plan.best.groupby("pools").head(1).iterrows():
        result = pm.simulate(model, plan.system(row), plan.task(row))
        assert (result.ttft_ms, result.tpot_ms) == pytest.approx((row.ttft_ms, row.tpot_ms))
        assert result.requests.ttft_ms.mean() <= 500
    assert set(plan.front["pools"]) == {"together", "separate"}
    for row in plan.front[::8].to_dict("records"):
        if row["pools"] == "together":
            result = pm.simulate(model, system, plan.task(row))
            assert result.fits
            for name in ("ttft_ms", "tpot_ms", "tokens_per_s_per_gpu", "tokens_per_s_per_user"):
                assert getattr(result, name) == pytest.approx(row[name])
            continue
        first, then = (pm.simulate(model, system, plan.task(row, x)) for x in ("prefill", "decode"))
        assert then.tpot_ms == pytest.approx(row["tpot_ms"])
        assert row["ttft_ms"] > first.ttft_ms + row["kv_transfer_ms"]
        rates = [
            first.samples_per_s / first.replicas * row["prefill_replicas"],
            then.samples_per_s / then.replicas * row["replicas"],
        ]
        assert row["output_tokens_per_s"] <= 256 * min(rates) * (1 + 1e-9)


def test_nothing_tried_by_hand_beats_the_best(plans):
    over = {"task.tp": [2, 4, 8], "task.pp": [1, 2], "task.batch": list(range(1, 200))}
    table = pm.sweep("llama3-70b", "h100-8", {**LENGTHS, "weights": "fp8"}, over=over)
    best = (
        table[table["valid"]].query("ttft_ms <= 500 and tpot_ms <= 30")["output_tokens_per_s"].max()
    )
    found = plans["llama3-70b"].best.query("pools == 'together'")["output_tokens_per_s"].max()
    assert 0.93 * best <= found <= best * (1 + 1e-9)


def test_the_front_trades_throughput_for_speed(plans):
    for _, front in plans["deepseek-v3"].front.groupby("pools"):
        assert (np.diff(front["tokens_per_s_per_gpu"]) < 0).all()
        assert (np.diff(front["tokens_per_s_per_user"]) > 0).all()


def test_the_split_is_the_best_of_all():
    rng = np.random.default_rng(0)
    sizes, rates = rng.choice([1.0, 2, 4, 8], (2, 200)), rng.uniform(1, 20, (2, 200))
    counts = split_gpus(sizes, rates, 40)
    second = np.arange(1, 40)[:, None]
    best = np.minimum((40 - second * sizes[1]) // sizes[0] * rates[0], second * rates[1]).max(
        axis=0
    )
    assert (counts * rates).min(axis=0) == pytest.approx(best)
    assert ((counts * sizes).sum(axis=0) <= 40).all()


def test_the_cache_crosses_the_network_at_its_rate():
    system = {"gpu": "h100-sxm", "num_devices": 16, "nic_gbps_per_gpu": 10}
    plan = pm.serve("llama3-8b", system, **LENGTHS, tp=1, pp=1, tpot_ms=1000)
    wire_ms = 2048 * 131_072 / 1.25e9 * 1e3
    assert plan.front["kv_transfer_ms"].dropna().between(wire_ms, 2 * wire_ms).all()
    assert plan.best["pools"].tolist() == ["together", "separate"]


@pytest.mark.parametrize("load", [{}, {"request_rate": 100}])
def test_no_row_counts_on_more_requests_than_the_engine_runs_under_a_rate(load):
    """vLLM runs at most 256 at once on a 40 GB card, though the cache would hold thousands."""
    system = {"gpu": "a100-sxm-40gb", "num_devices": 2}
    plan = pm.serve("llama3.2-3b", system, input_len=16, output_len=64, tp=1, pp=1, **load)
    rows = plan.front if load else plan.front.query("pools == 'separate'")
    assert 128 < (rows["batch"] / rows["replicas"]).max() <= 256


def test_without_a_target_only_what_could_win_is_replayed(monkeypatch):
    monkeypatch.setattr("perfmodel.tasks.serving.replay.run.play", None)
    plan = pm.serve("llama3-70b", "h100-8", **LENGTHS)
    assert set(plan.front["pools"]) == {"together", "separate"}
    for _, row in plan.best.iterrows():
        result = pm.simulate("llama3-70b", "h100-8", plan.task(row))
        for name in ("ttft_ms", "tpot_ms", "tokens_per_s_per_gpu", "dollars_per_million_tokens"):
            assert getattr(result, name) == pytest.approx(row[name])


def test_a_short_table_has_the_rows_that_a_long_one_ranks_first():
    job = {"input_len": 512, "output_len": 32, "tpot_ms": 15, "pp": 1}
    short, long = (pm.serve("llama3-8b", "h100-8", **job, top=n).best for n in (2, 8))
    assert short.equals(long.groupby("pools").head(1).reset_index(drop=True))


def test_an_impossible_target_gets_the_nearest_miss_and_its_limit():
    plan = pm.serve("llama3-70b", "h100-8", **LENGTHS, tpot_ms=1)
    assert plan.best.empty
    assert plan.nearest_miss[["tp", "batch"]].to_numpy().tolist() == [[8, 1]]
    assert plan.nearest_miss["tpot_ms"][0] > 139e9 / 8 / 3.35e12 * 1e3
    assert "TPOT is" in plan.limit
    assert "bound by memory" in plan.limit


def test_a_model_that_does_not_fit_and_a_lone_gpu():
    plan = pm.serve("llama3-405b", "h100-8", **LENGTHS)
    assert (len(plan.best), len(plan.front), len(plan.nearest_miss)) == (0, 0, 0)
    assert "on 12 GPUs" in plan.limit
    alone = pm.serve("llama3-8b", {"gpu": "h100-sxm", "num_devices": 1}, **LENGTHS)
    assert alone.best["pools"].tolist() == ["together"]


def test_what_the_engine_refuses_is_not_proposed_even_if_it_was_given():
    plan = pm.serve("llama3-8b", "h100-8", **LENGTHS, engine="lmdeploy", pp=2)
    assert plan.best.empty
    assert "lmdeploy refuses pp above 1" in plan.limit


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tpot_ms": -1}, "tpot_ms = -1"),
        ({"batch": 8}, "serve chooses it"),
        ({"tp": 3}, "attention heads"),
        ({"weight": "fp8"}, "did you mean 'weights'"),
    ],
)
def test_bad_input(keys, message):
    with pytest.raises(pm.ConfigError, match=message):
        pm.serve("llama3-8b", "h100-8", **LENGTHS, **keys)


def test_the_command(tmp_path, capsys):
    words = "serve -m llama3-8b -s h100-8 --input-len 512 --output-len 64 --tpot-ms 20 --json"
    files = ["--figures-dir", str(tmp_path), "--out", str(tmp_path / "best.csv")]
    with pytest.raises(SystemExit) as end:
        main([*words.split(), "--set", "task.tp=2", *files])
    assert end.value.code == 0
    assert {row["tp"] for row in json.loads(capsys.readouterr().out)["best"]} == {2}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.csv", "front.png"]
