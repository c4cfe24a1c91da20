"""The one model of power, by hand and against published watts and caps."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import perfmodel as pm

COMMUNITY = Path(__file__).parents[3] / "shared" / "community"
TRAIN = {"seq_len": 4096, "global_batch": 8, "tp": 2, "zero": 1}
DECODE = {"type": "inference", "mode": "decode", "batch": 1}
needs_runs = pytest.mark.skipif(not COMMUNITY.is_dir(), reason="needs the community's runs")


def run(task=TRAIN, gpu=(), gpus=8, **keys):
    system = {"gpu": {"base": "h100-sxm", **dict(gpu)}, "num_devices": gpus, **keys}
    return pm.simulate("llama3-8b", system, task)


def test_watts_are_idle_plus_flops_plus_bytes():
    chip = {"idle_w": 50, "pj_per_flop": 0.1, "pj_per_byte": 20, "tdp_w": 1e4}
    system = {"gpu": {"base": "h100-sxm", **chip}, "num_devices": 1}
    shares = {"awake_power_share": 0.1, "waiting_power_share": 1}
    result = pm.simulate("gpt2", system, {"global_batch": 8}, calibration=shares)
    ops = result.operations
    joules = ops["count"] @ (0.1e-12 * ops["flops"] + 20e-12 * ops["bytes"])
    assert result.gpu_power_w == pytest.approx(50 + 70 + joules / result.step_time_s)
    assert result.energy_per_step_j == pytest.approx(result.gpu_power_w * result.step_time_s)


def test_a_cap_slows_compute_more_than_memory_and_is_drawn():
    slowed = {}
    for name, task, gpus in (("train", TRAIN, 8), ("decode", DECODE, 1)):
        free, capped = run(task, gpus=gpus), run(task, gpus=gpus, power_limit_w=400)
        assert 0.85 * 400 < capped.gpu_power_w <= 400 < free.gpu_power_w <= 700
        slowed[name] = capped.step_time_s / free.step_time_s
    assert slowed["train"] > 1.1 * slowed["decode"] > 1.1


@pytest.mark.parametrize("gpu", ["h100-sxm", "a100-sxm-80gb", "b200", "l40s", "h20", "mi300x"])
@pytest.mark.parametrize("task", [TRAIN, {"input_len": 2000, "batch": 64}])
def test_restating_the_tdp_changes_nothing(gpu, task):
    stock = run(task, {"base": gpu})
    tdp_w = stock.details.system.gpu.tdp_w
    for same in (
        run(task, {"base": gpu, "tdp_w": tdp_w}),
        run(task, {"base": gpu}, power_limit_w=tdp_w),
    ):
        assert same.step_time_s == pytest.approx(stock.step_time_s, rel=0.005)


def test_a_cap_takes_back_what_a_raised_tdp_gave():
    raised, capped = (run(gpu={"tdp_w": 1400}, **x) for x in ({}, {"power_limit_w": 700}))
    assert raised.step_time_s < capped.step_time_s == pytest.approx(run().step_time_s, rel=0.005)


def test_a_limit_under_idle_is_refused_alone_and_in_a_sweep():
    with pytest.raises(pm.ConfigError, match="power_limit_w is 100, and h100-sxm idles at 119 W"):
        run(power_limit_w=100)
    table = pm.sweep("llama3-8b", "h100-8", TRAIN, {"system.power_limit_w": [100, 300]})
    assert table["valid"].tolist() == [False, True]
    assert table["step_time_s"][1] == pytest.approx(run(power_limit_w=300).step_time_s)


def test_prices_count_the_capped_chips_watts():
    free, capped = (run(prices="illustrative", **x) for x in ({}, {"power_limit_w": 500}))
    assert free.power_w - capped.power_w == pytest.approx(8 * 200 * 1.2)
    assert free.gpu_power_w == pytest.approx(run().gpu_power_w)


def test_carbon_is_energy_times_the_intensity():
    trained = run(TRAIN | {"train_tokens": 1e9}, carbon_g_per_kwh=400)
    assert trained.carbon_kg == pytest.approx(0.4 * trained.energy_kwh)
    served = run(DECODE, carbon_g_per_kwh=360)
    assert served.carbon_per_token_g == pytest.approx(served.energy_per_token_j * 1e-4)
    assert run().carbon_per_step_g is None


def test_calibrate_recovers_watts_that_other_constants_made():
    job = {"model": "llama3-8b", "gpu": "h100-sxm", "num_gpus": 1, "mode": "decode"}
    table = pd.DataFrame([job | {"input_len": 1000, "batch": n} for n in (1, 8, 32, 128)])
    hot = pm.validate(table, calibration={"awake_power_share": 0.45})
    table["gpu_power_w"] = hot.rows["predicted_gpu_power_w"]
    fit = pm.calibrate(table)
    before, after = (pm.validate(table, calibration=x).scores["power_error"] for x in (None, fit))
    assert before > 0.05 > 3 * after


@needs_runs
def test_published_watts_with_each_source_left_out(tmp_path):
    lines = [json.loads(x) for x in (COMMUNITY / "energy.jsonl").read_text().splitlines()]
    for line in lines:  # the closed form stands in for the replay, which takes longer
        line["task"].pop("length_spread", None)
        line["measured"] = {"gpu_power_w": line["measured"]["gpu_power_w"]}
    (path := tmp_path / "watts.jsonl").write_text("\n".join(map(json.dumps, lines[::3])))
    found = pm.validate(path, models=COMMUNITY / "models", leave_one_source_out=True)
    assert found.scores["power_error"] < 0.16


def stand_in(row):
    """The table names its work only in words. These jobs are of the same kinds."""
    if row.work == "training":
        batch, length = (128, 128) if "128" in row.sweep else (32, 384)
        sizes = {"global_batch": batch, "micro_batch": batch, "seq_len": length}
        return "bert-base", {"type": "finetune", "precision": "tf32", **sizes}
    if row.work == "gemm":
        sizes = {"global_batch": 16, "seq_len": 512}
        return "llama3-70b", {"type": "inference", "compiled": True, **sizes}
    model = COMMUNITY / "models" / "qwen3-30b-a3b.json" if "MoE" in row.sweep else "qwen3-32b"
    return model, {"mode": row.work, "batch": 1, "input_len": 2048, "weights": "int4"}


@needs_runs
def test_published_speeds_under_caps_of_60_percent_or_more():
    errors = []
    for _, rows in pd.read_csv(COMMUNITY / "power_caps.csv").groupby("sweep"):
        rows = rows[rows["limit_w"] >= 0.6 * rows["limit_w"].max()]
        gpu, (model, task) = rows["gpu"].iloc[0], stand_in(rows.iloc[0])
        gpu = {"base": "v100-sxm-32gb", "tdp_w": 250} if gpu == "v100-250w" else gpu
        over = {"system.power_limit_w": rows["limit_w"].tolist()}
        steps_s = pm.sweep(model, {"gpu": gpu, "num_devices": 1}, task, over)["step_time_s"]
        errors += np.abs(steps_s.iloc[-1] / steps_s / rows["speed"].to_numpy() - 1)[:-1].tolist()
    assert len(errors) > 60
    assert np.mean(errors) < 0.07


def test_a_search_at_a_point_under_idle_says_so():
    over = {"system.power_limit_w": [100, 400]}
    table = pm.sweep("gpt2", "h100-sxm", {"global_batch": 4}, over, best="time")
    assert table["reason"].tolist() == ["a chip needs more power than it draws when idle", ""]


POOLS = {"input_len": 2000, "output_len": 50, "batch": 8, "num_requests": 32, "prefill_gpus": 4}
RL = {"type": "rl", "samples_per_step": 64, "input_len": 500, "output_len": 200}


@pytest.mark.parametrize(
    "task", [POOLS | {"prefill_gpu": "b200"}, RL | {"rollout": {"num_devices": 4, "gpu": "b200"}}]
)
def test_a_cap_holds_for_a_pool_of_another_gpu(task):
    free, capped = (run(task, prices="illustrative", power_limit_w=x) for x in (None, 300))
    tdp_w = pm.load_system({"gpu": "b200", "num_devices": 1}).gpu.tdp_w
    assert free.power_w - capped.power_w == pytest.approx(4 * (tdp_w + 700 - 600) * 1.2)
    assert capped.gpu_power_w <= 300
    with pytest.raises(pm.ConfigError, match="b200 idles at"):
        run(task, power_limit_w=150)


def test_a_cap_that_slows_any_stage_is_not_said_to_gain_nothing():
    def said(cap_w):
        system = {"stage_gpus": ["a100-sxm-80gb", "h100-sxm"], "num_devices": 8}
        found = pm.simulate("llama3-8b", system | {"power_limit_w": cap_w}, TRAIN).warnings
        return [x for x in found if "gains nothing" in x]

    assert not said(500)
    assert "700 W" in said(800)[0]


def test_a_deep_cap_widens_the_range_and_warns():
    def width(result):
        return result.step_time_s_high / result.step_time_s_low

    mild, deep, built = run(power_limit_w=421), run(power_limit_w=210), run(gpu={"tdp_w": 210})
    assert width(mild) == pytest.approx(width(run(power_limit_w=419)), rel=0.002)
    assert not any("under 60%" in x for x in mild.warnings)
    for each in deep, built:
        assert 4 < width(each) < 4 * width(mild)
        assert any("210 W is under 60%" in x for x in each.warnings)


def test_carbon_can_be_compared():
    task = TRAIN | {"train_tokens": 1e9}
    clean, dirty = (run(task, carbon_g_per_kwh=x) for x in (100, 400))
    assert pm.chance_better(clean, dirty, by="carbon_kg") == 1


def test_a_run_that_names_its_uncapped_one_is_scored_by_their_ratio_alone(tmp_path):
    def line(name, cap_w, slower, hotter, **keys):
        system = {"gpu": "h100-sxm", "num_devices": 8, "power_limit_w": cap_w}
        own = pm.simulate("llama3-8b", system, TRAIN)
        found = {"step_time_s": own.step_time_s * slower, "gpu_power_w": own.gpu_power_w * hotter}
        job = {"model": "llama3-8b", "system": system, "task": TRAIN}
        return json.dumps({"id": name, **job, "measured": found, **keys})

    lines = [line("free", None, 3, 0.5), line("capped", 400, 3 / 1.1, 0.5 / 1.2, uncapped="free")]
    lines += [line("plain", None, 1, 1), line("stray", 400, 9, 9, uncapped="gone")]
    (path := tmp_path / "runs.jsonl").write_text("\n".join(lines))
    found = pm.validate(path)
    wanted = {"error": 0, "power_error": 0, "cap_error": 0.1, "cap_power_error": 0.2}
    assert {name: found.scores[name] for name in wanted} == pytest.approx(wanted, abs=1e-9)
    assert len(found.warnings) == 1 and "'gone'" in found.warnings[0]
