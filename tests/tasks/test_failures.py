import random

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.constants import shipped
from perfmodel.report.summary import facts
from perfmodel.validation.runs import read_runs

SYSTEM = {"gpu": "h100-sxm", "num_devices": 64, "price_per_gpu_hour": 2}
FAILING = SYSTEM | {"mtbf_gpu_hours": 640, "checkpoint_gbytes_per_s": 1}
TASK = {"global_batch": 64, "train_tokens": 1e11}


def run(system=FAILING, model="llama3-8b", **task):
    return pm.simulate(model, system, TASK | task)


def test_llama_3_has_about_its_published_goodput():
    system = {"gpu": "h100-sxm", "num_devices": 16384, "mtbf_gpu_hours": 50700}
    for each in (system, "h100-16384"):
        result = run(each, "llama3-405b", global_batch=2048, seq_len=8192, tp=8, pp=16)
        assert 0.9 < result.goodput < 0.93


def test_goodput_agrees_with_a_run_played_out():
    result = run(restart_s=1800, checkpoint_interval_s=7200)
    draw, clock_s, kept_s, restart_s = random.Random(0).expovariate, 0.0, 0.0, 0.0
    for _ in range(100_000):
        needed_s, lasts_s = restart_s + 7200 + result.checkpoint_save_s, draw(1 / 36000)
        clock_s += min(needed_s, lasts_s)
        kept_s += 7200 * (lasts_s > needed_s)
        restart_s = 1800 * (lasts_s <= needed_s)
    assert result.goodput == pytest.approx(kept_s / clock_s, rel=0.005)


def test_the_whole_run_pays_for_lost_time():
    ideal, real = run(SYSTEM, tp=4, zero=1), run(tp=4, zero=1)
    assert (ideal.goodput, ideal.step_time_s) == (None, real.step_time_s)
    for name in ("days", "gpu_hours", "dollars", "energy_kwh"):
        assert getattr(real, name) == pytest.approx(getattr(ideal, name) / real.goodput)
    assert facts(ideal)["Cost"].endswith("assumes no failure")
    assert "no failure" not in facts(real)["Cost"]
    assert "a failure every 10" in facts(real)["Goodput"]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama3-8b", {}),
        ("llama3-8b", {"tp": 4, "pp": 2, "cp": 2}),
        ("llama3-8b", {"zero": 3, "shard_degree": 8}),
        ("mixtral-8x7b", {"ep": 8, "tp": 2, "etp": 1}),
    ],
)
def test_a_checkpoint_is_fp32_weights_and_two_moments_in_any_layout(model, layout):
    result = run(model=model, **layout)
    assert result.checkpoint_save_s == pytest.approx(12 * result.params / 1e9, rel=0.005)


def test_lora_saves_only_its_adapters():
    assert run(type="finetune", lora_rank=16).checkpoint_save_s < 0.01 * run().checkpoint_save_s


def test_no_interval_beats_the_default_and_a_sweep_agrees():
    best = run()
    over = {
        "task.checkpoint_interval_s": [best.checkpoint_every_s * x for x in (0.9, 1, 1.1)],
        "system.mtbf_gpu_hours": [640.0, 1e-6, 1e12],
        "system.checkpoint_gbytes_per_s": [1, 10],
        "task.restart_s": [600, 0],
    }
    table = pm.sweep("llama3-8b", SYSTEM, TASK, over=over)
    assert table["goodput"].between(0, 1, "right").all()
    others = [key for key in over if "interval" not in key]
    shorter, at, longer = table.groupby(others).get_group((640, 1, 600))["goodput"]
    assert max(shorter, longer) < at == pytest.approx(best.goodput)


def test_checkpoints_cost_time_where_nothing_fails():
    result = run(SYSTEM, checkpoint_interval_s=100)
    assert result.goodput == pytest.approx(100 / (100 + 12 * 8.03 / (64 * 0.15)), rel=1e-3)


def test_keys_that_cannot_act_are_named():
    assert "restart_s has no effect on this job" in run(SYSTEM, restart_s=60).warnings
    unused = run(SYSTEM | {"checkpoint_gbytes_per_s": 1}).warnings
    assert "system.checkpoint_gbytes_per_s has no effect on this job" in unused
    assert any("one step" in each for each in run(checkpoint_interval_s=1e-3).warnings)


def test_a_table_of_runs_takes_the_keys(tmp_path):
    table = tmp_path / "runs.csv"
    table.write_text(
        "model,gpu,num_gpus,global_batch,packing,mtbf_gpu_hours,checkpoint_gbytes_per_s,step_time_s\n"
        "llama3-8b,gb200,128,128,dense,5e4,10,1\nllama3-8b,gb200,128,128,aligned,6e4,20,1\n"
    )
    runs = read_runs(pd.read_csv(table), None)
    assert not runs.warnings
    assert [case.system.mtbf_gpu_hours for case in runs.cases] == [5e4, 6e4]
    assert [case.evaluation.idle_gpus for case in runs.cases] == [0, 16]
    alone = [case.evaluation.columns()["step_time_s"] for case in runs.cases]
    assert runs.predict(shipped())["step_time_s"][0] == pytest.approx(alone, rel=1e-9)
