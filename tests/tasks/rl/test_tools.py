"""RL in search, sweep, validate and calibrate, in the report, and in verl's overrides."""

import json
from itertools import product
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel import report
from perfmodel.report.plots.phases import plot_phases

NODE = {"gpu": "h100-sxm", "num_devices": 4, "price_per_gpu_hour": 2}
TASK = {"type": "rl", "samples_per_step": 96, "samples_per_prompt": 4, "input_len": 128}
TASK |= {"output_len": 600, "max_output_len": 2048, "reference": True}
MODEL = "llama3.2-3b"
RUNS = Path(__file__).parents[3].parent / "shared" / "community" / "rl.jsonl"


@pytest.fixture(scope="module")
def plans():
    return pm.search(MODEL, NODE, TASK | {"max_staleness": 1})


def test_the_winner_is_what_simulate_gives_and_no_plain_plan_beats_it(plans):
    best = pm.simulate(MODEL, NODE, plans.attrs["task"])
    assert best.step_time_s == pytest.approx(plans.step_time_s[0])
    assert set(plans.placement) == {"colocated", "separate"}
    assert plans.step_time_s.is_monotonic_increasing
    for count, tp, recompute in product((None, 2), (1, 2), ("none", "full")):
        keys = {"rollout": {"num_devices": count, "tp": tp}, "train": {"recompute": recompute}}
        other = pm.simulate(MODEL, NODE, TASK | keys | {"max_staleness": int(bool(count))})
        assert other.verdict != "fits" or other.step_time_s >= best.step_time_s * (1 - 1e-9)


def test_a_search_keeps_what_is_given_and_never_adds_staleness():
    keys = {"rollout": {"tp": 1}, "train": {"recompute": "full", "cp": 1, "micro_batch": 4}}
    table = pm.search(MODEL, NODE, TASK | keys, where=["peak_memory_bytes < 60e9"])
    assert set(table["rollout.tp"]) == set(table["train.cp"]) == {1}
    assert set(table.max_staleness) == {0}
    assert table.placement[0] == "colocated"


def test_a_search_says_why_nothing_fits():
    table = pm.search("llama3-70b", NODE | {"num_devices": 2}, TASK)
    assert table.empty
    assert table.attrs["warnings"][0] == "no layout fits"


def test_a_sweep_has_each_points_phases_or_its_reason():
    over = {"task.rollout.num_devices": [1, 2, 4], "system.gpu.hbm_gbytes_per_s": [2000, 3350]}
    table = pm.sweep(MODEL, NODE, TASK, over, breakdown=True)
    assert list(table.valid) == [True] * 4 + [False] * 2
    assert "must leave GPUs to train" in table.reason[5]
    system = NODE | {"gpu": {"base": "h100-sxm", "hbm_gbytes_per_s": 2000}}
    alone = pm.simulate(MODEL, system, TASK | {"rollout": {"num_devices": 2}})
    assert table["phase_s.rollout"][2] == pytest.approx(alone.phase_s["rollout"])
    assert table.filter(like="breakdown.").sum(axis=1)[2] == pytest.approx(alone.step_time_s)


def test_a_sweep_can_search_at_each_point():
    task = TASK | {"max_staleness": 1, "train": {"recompute": "full"}}
    plans = pm.search(MODEL, NODE | {"num_devices": 2}, task)
    table = pm.sweep(MODEL, NODE, task, {"system.num_devices": [1, 2]}, best="time")
    assert table.step_time_s[1] == pytest.approx(plans.step_time_s[0])
    assert table.placement[0] == "colocated"


def test_calibrating_to_a_slow_rollout_moves_that_phase_alone(tmp_path):
    tasks = [TASK | {"output_len": mean} for mean in (300, 600, 900)]
    before = [pm.simulate(MODEL, NODE, task).phase_s for task in tasks]
    lines = []
    for task, times in zip(tasks, before, strict=True):
        times = times | {"rollout": 1.5 * times["rollout"]}
        measured = {"step_time_s": sum(times.values()), "phase_s": dict(times)}
        measured["phase_s"]["logprob+reference"] = times["logprob"] + times["reference"]
        lines.append({"model": MODEL, "system": NODE, "task": task, "measured": measured})
    (runs := tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    scores = pm.validate(runs).scores
    assert scores["rollout_median_error"] == pytest.approx(1 / 3)
    assert scores["logprob+reference_median_error"] == pytest.approx(0)
    after = pm.simulate(MODEL, NODE, tasks[1], calibration=pm.calibrate(runs)).phase_s
    assert after["rollout"] == pytest.approx(1.5 * before[1]["rollout"], rel=0.05)
    assert after["update"] == pytest.approx(before[1]["update"], rel=0.03)


@pytest.mark.skipif(not RUNS.exists(), reason="needs the community's runs")
def test_published_steps_are_within_a_quarter():
    assert pm.validate(RUNS).scores["error"] < 0.25


def test_the_timeline_draws_each_phase_on_its_pool_and_names_the_idle_time():
    keys = {"rollout": {"num_devices": 1}, "max_staleness": 1, "reward_s": 1}
    result = pm.simulate(MODEL, NODE, TASK | keys)
    ax = plot_phases(result)
    lanes = [label.get_text() for label in ax.get_yticklabels()]
    assert lanes == ["host", "train\n3 GPUs", "rollout\n1 GPU"]
    named = {text.get_text().split()[0] for text in ax.get_legend().get_texts()}
    assert named == {*result.phases, "idle,", "responses"}
    assert len(report.plot_memory(result).get_xticks()) == len(result.phases) - 1
    assert "1 GPU to generate and 3 to train" in report.html_report(result)


SCRIPT = """#!/bin/bash
N=8
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_batch_size=128 \\
  data.train_files=$HOME/train.parquet data.max_response_length=4096 \\
  actor_rollout_ref.model.path=Qwen/Qwen3-8B actor_rollout_ref.rollout.name=vllm \\
  actor_rollout_ref.actor.ppo_mini_batch_size=32 actor_rollout_ref.rollout.n=$N \\
  actor_rollout_ref.actor.use_dynamic_bsz=True actor_rollout_ref.actor.use_kl_loss=True \\
  actor_rollout_ref.ref.log_prob_use_dynamic_bsz=True \\
  actor_rollout_ref.actor.ulysses_sequence_parallel_size=2 \\
  actor_rollout_ref.actor.ppo_max_token_len_per_gpu=6000 \\
  actor_rollout_ref.rollout.multi_turn.enable=True trainer.nnodes=2 $@
"""


def test_verls_overrides_count_prompts_and_tokens_per_gpu(tmp_path):
    (script := tmp_path / "run.sh").write_text(SCRIPT)
    job = pm.import_job(script)
    task = job.task
    assert (task["samples_per_step"], task["train"]["global_batch"]) == (1024, 256)
    assert (task["train"]["cp"], task["train"]["max_num_tokens"]) == (2, 12000)
    assert (task["reference"], task["critic"], task["rollout"]["tp"]) == (True, False, 2)
    assert job.system["num_devices"] == 16
    assert set(job.missing) == {"system.gpu", "task.input_len", "task.output_len"}
    assert [x for x in job.ignored if "$@" not in x] == ["rollout.multi-turn.enable True"]


@pytest.mark.parametrize(
    "keys",
    [
        {"critic": True, "offload_between_phases": True, "train": {"micro_batch": 2}},
        {"rollout": {"num_devices": 2, "tp": 2, "compiled": False}, "max_staleness": 1},
        {"train": {"tp": 2, "pp": 2, "recompute": "full", "global_batch": 48}, "ppo_epochs": 2},
        {"rollout": {"num_devices": 2}, "max_staleness": 1, "train": {"tp": 2}},
        {"train": {"lora_rank": 8, "lora_targets": ["q", "v"], "cp": 2}, "logprob": False},
        {"train": {"seq_len": 2560, "micro_batch": 1}, "rollout": {"engine": "sglang"}},
    ],
)
def test_emitted_overrides_import_as_the_same_job(keys, tmp_path):
    result = pm.simulate(MODEL, NODE, TASK | keys)
    launch = report.launch_flags(result, "verl")
    program = next(word for note in launch.notes for word in note.split() if "main_ppo" in word)
    (script := tmp_path / "run.sh").write_text(f"python -m {program.rstrip(',')} {launch}")
    job = pm.import_job(script)
    means = {f"task.{key}": TASK[key] for key in ("input_len", "output_len")}
    again = pm.simulate(*job.configs(MODEL, NODE, means))
    assert job.ignored == []
    assert again.phase_s == pytest.approx(result.phase_s, rel=1e-3)
