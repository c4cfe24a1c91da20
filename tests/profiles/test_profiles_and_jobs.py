"""Faults are planted in a trace of a job, and must be found again."""

import json
import re
import shutil
from pathlib import Path

import pytest
from matplotlib import pyplot
from pytest import approx

import perfmodel as pm

SLOW = {"gemm": 1.3, "attention": 1.6, "elementwise": 1.2, "optimizer": 1.2, "embedding": 1.2}


def kernels_s(result, slow=None):
    return sum(result.serialized_s[name] * (slow or {}).get(name, 1) for name in SLOW)


def calibrated(path, job, **more):
    return pm.calibrate(path, model=job[0], system=job[1], task=job[2], **more)


@pytest.fixture(scope="module")
def slow(new_trace, job, tmp_path_factory):
    trace = new_trace().play(pm.simulate(*job), slow=SLOW)
    return trace.save(tmp_path_factory.mktemp("traces") / "slow.json")


@pytest.fixture(scope="module")
def saved(slow, job):
    calibrated(slow, job).save(path := slow.with_name("ours.json"))
    return path


@pytest.fixture
def flags(job, tmp_path):
    for name, config in (("m", job[0]), ("t", job[2])):
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    return "-m", "m.json", "-t", "t.json"


def test_each_part_stands_beside_its_prediction(slow, job, cli, flags, tmp_path):
    outcome = cli("profile", slow, *flags, "--json")
    rows = {row["part"]: row for row in outcome.json["comparison"]}
    assert {x: rows[x]["measured_s"] / rows[x]["predicted_s"] for x in SLOW} == approx(SLOW)
    assert rows["step"]["predicted_s"] == approx(pm.simulate(*job).step_time_s)
    assert outcome.json["largest_gap"] == "gemm" and outcome.json["warnings"] == []
    assert (tmp_path / "figures" / "profile.png").is_file()


def test_measured_gemms_replace_the_curve(job, saved):
    usual, ours = (pm.simulate(*job, calibration=x).operations for x in (None, saved))
    gemms = ours["category"] == "gemm"
    assert set(ours["source"][gemms]) == {"measured"}
    assert ours["each_s"][gemms].tolist() == approx(1.3 * usual["each_s"][gemms], rel=0.03)
    assert "a measured time" in pm.simulate(*job, calibration=saved).explain()


@pytest.mark.parametrize("shapes", [True, False])
def test_other_sizes_follow_from_one_profile(new_trace, job, tmp_path, shapes):
    trace = new_trace().play(pm.simulate(*job), slow=SLOW, shapes=shapes)
    fit = calibrated(trace.save(tmp_path / "t.json"), job)
    assert fit.errors["error_after"][0] < 0.02 < 0.2 < fit.errors["error_before"][0]
    other = "llama3-8b", job[1], job[2] | {"seq_len": 16384, "micro_batch": 1}
    wanted_s = kernels_s(pm.simulate(*other), SLOW)
    assert kernels_s(pm.simulate(*other, calibration=fit)) == approx(wanted_s, rel=0.03)


def test_without_a_job_only_gemms_move(slow, job):
    fit, other = pm.calibrate(slow), (*job[:2], job[2] | {"seq_len": 2048})
    usual, ours = (pm.simulate(*other, calibration=x).serialized_s for x in (None, fit))
    assert ours["gemm"] == approx(1.3 * usual["gemm"], rel=0.02)
    assert ours["attention"] == usual["attention"] and "give its job" in fit.warnings[0]


def test_a_saved_profile_acts_in_sweeps_and_searches_on_its_own_gpu(job, saved):
    model, system, task = job
    over = {"system.gpu": ["h100-sxm", "h200-sxm"], "task.micro_batch": [1, 2]}
    usual, ours = (pm.sweep(*job, over=over, calibration=x) for x in (None, saved))
    assert (ours["step_time_s"] / usual["step_time_s"]).tolist() == approx([1.3, 1.3, 1, 1], 0.04)
    assert ours["step_time_s"][1] == approx(pm.simulate(*job, calibration=saved).step_time_s)
    best = [pm.search(*job, calibration=x)["step_time_s"].iloc[0] for x in (None, saved)]
    assert best[1] / best[0] == approx(1.3, rel=0.04)
    other = pm.simulate(model, system | {"gpu": "h200-sxm"}, task, calibration=saved)
    assert any("not used on h200-sxm" in line for line in other.warnings)


def test_an_rl_step_says_which_of_its_pools_a_profile_is_not_of(job, saved):
    task = {"type": "rl", "samples_per_step": 16, "input_len": 32, "output_len": 32}
    task["rollout"] = {"num_devices": 4, "gpu": "h200-sxm"}
    result = pm.simulate(job[0], {"gpu": "h100-sxm", "num_devices": 8}, task, calibration=saved)
    assert [x.split()[-1] for x in result.warnings if "not used on" in x] == ["h200-sxm"]


def test_a_measured_time_follows_the_gpus_rates(job, saved):
    over = {"system.gpu.bf16_tflops": [500, 989, 1200]}
    usual, ours = (pm.sweep(*job, over=over, calibration=x) for x in (None, saved))
    assert (ours["step_time_s"] / usual["step_time_s"]).tolist() == approx([1.3] * 3, rel=0.03)


@pytest.mark.parametrize("start", [{"training.site_compute": 1.5}, "saved"])
def test_what_a_calibration_has_already_is_not_counted_twice(slow, job, saved, start):
    fit = calibrated(slow, job, calibration=saved if start == "saved" else start)
    wanted_s = kernels_s(pm.simulate(*job), SLOW)
    assert kernels_s(pm.simulate(*job, calibration=fit)) == approx(wanted_s, rel=0.01)


def test_a_power_limit_acts_on_measured_times_and_counts_once(new_trace, job, saved, tmp_path):
    capped = job[0], job[1] | {"power_limit_w": 450}, job[2]
    usual, ours = pm.simulate(*capped), pm.simulate(*capped, calibration=saved)
    assert ours.step_time_s > 1.02 * pm.simulate(*job, calibration=saved).step_time_s
    fit = calibrated(new_trace().play(usual).save(tmp_path / "t.json"), capped)
    for each in (capped, job):
        wanted_s = pm.simulate(*each).step_time_s
        assert pm.simulate(*each, calibration=fit).step_time_s == approx(wanted_s, rel=0.02)


def test_a_later_fit_to_runs_keeps_the_profile(job, saved, tmp_path):
    step_s = pm.simulate(*job, calibration=saved).step_time_s
    run = dict(zip(("model", "system", "task"), job, strict=True))
    (tmp_path / "r.jsonl").write_text(json.dumps(run | {"measured": {"step_time_s": step_s}}))
    pm.calibrate(tmp_path / "r.jsonl", calibration=saved).save(tmp_path / "again.json")
    again = pm.simulate(*job, calibration=tmp_path / "again.json")
    assert again.step_time_s == approx(step_s, rel=0.01)
    assert "measured" in set(again.operations["source"])


@pytest.mark.parametrize(
    ("change", "sign"),
    [
        ("task.global_batch=4", "0.5 times the FLOPs"),
        ("system.gpu=a100-sxm-80gb", "ran on h100-sxm"),
        ("system.num_devices=2", "ran on 1 ranks"),
    ],
)
def test_another_job_is_warned_of_and_never_fitted(slow, cli, flags, change, sign):
    more = "--set", "task.micro_batch=1", "--set", change
    assert sign in cli("profile", slow, *flags, *more, "--no-figures").err
    refused = cli("calibrate", slow, *flags, *more)
    assert refused.code == 2 and sign in refused.err


def test_another_layout_with_the_same_flops_is_noticed(slow, job):
    other = *job[:2], job[2] | {"micro_batch": 1}
    assert "no GEMM of shape" in pm.read_profile(slow).compare(*other).attrs["warnings"][0]


def test_replicas_are_not_taken_for_tensor_parallelism(new_trace, tmp_path):
    trace, job = new_trace(0, 2), ("llama3-8b", "h100-sxm", {"mode": "decode"})
    trace.kernel("nvjet", 4000)
    trace.kernel("cross_device_reduce_1stage", 500)
    with pytest.raises(pm.ConfigError, match="check its degrees"):
        calibrated(trace.save(tmp_path / "t.json"), job)
    assert calibrated(tmp_path / "t.json", (*job[:2], job[2] | {"tp": 2})).traced


def test_collectives_are_fitted_as_the_job_runs_them(new_trace, job, tmp_path):
    """The trace shows NCCL's all-reduce, where the engine is taken to use its own."""
    served = job[0], job[1] | {"num_devices": 2}, {"mode": "decode", "batch": 16, "tp": 2}
    usual = pm.simulate(*served)
    trace = new_trace(0, 2).play(usual, slow={"all_reduce": 2.0})
    ours = pm.simulate(*served, calibration=calibrated(trace.save(tmp_path / "t.json"), served))
    assert ours.serialized_s["all_reduce"] == approx(2 * usual.serialized_s["all_reduce"], 0.05)
    assert ours.breakdown_s["host"] < usual.breakdown_s["host"] / 2  # the trace has no gaps


def test_a_slow_network_is_told_from_waiting(new_trace, job, tmp_path):
    spread = job[0], {"gpu": "h100-sxm", "num_devices": 2, "gpus_per_node": 1}, job[2] | {"tp": 2}
    usual = pm.simulate(*spread)
    kinds = dict.fromkeys(("all_reduce", "all_gather", "reduce_scatter"), 2.0)
    for rank, wait in enumerate((20_000, 0)):
        trace = new_trace(rank, 2).play(usual, slow=kinds, wait=wait)
        trace.save(tmp_path / "run" / f"{rank}.json")

    def slowdown(fit):
        return (
            pm.simulate(*spread, calibration=fit).domains["tp"].time_s / usual.domains["tp"].time_s
        )

    assert slowdown(calibrated(tmp_path / "run", spread)) == approx(2, rel=0.05)
    alone = calibrated(tmp_path / "run" / "0.json", spread)
    assert slowdown(alone) == approx(1) and any("all ranks" in x for x in alone.warnings)


@pytest.mark.parametrize(("stacks", "cause"), [(False, "host"), (True, "profiler")])
def test_a_slow_host_is_fitted_unless_stacks_may_cause_it(new_trace, job, tmp_path, stacks, cause):
    trace = new_trace().play(pm.simulate(*job), gap=300)
    if stacks:
        trace.event("python_function", "forward", 0, 1)
    profile = pm.read_profile(trace.save(tmp_path / "t.json"))
    fit = calibrated(profile, job)
    wanted_s = pm.simulate(*job).step_time_s if stacks else profile.step_time_s
    assert pm.simulate(*job, calibration=fit).step_time_s == approx(wanted_s, rel=0.02)
    assert pm.advise(*job, profile=profile, top=1).attrs["explanations"][0]["cause"] == cause


def test_a_stall_for_input_is_not_taken_for_a_slow_host(new_trace, job, tmp_path):
    trace = new_trace().play(pm.simulate(*job))
    trace.kernel("norm", 1, trace.now + 100_000)
    path = trace.save(tmp_path / "t.json")
    assert calibrated(path, job)("training.site_host") == 1
    found = pm.advise(*job, profile=path, top=1).attrs["explanations"]
    excess_s = 0.05 - pm.simulate(*job).breakdown_s.get("host", 0)
    assert [(x["cause"], x["lost_s"]) for x in found] == [("input_pipeline", approx(excess_s))]


def test_advise_names_the_slow_kernels(slow, cli, flags):
    outcome = cli("advise", *flags, "--profile", slow, "--top", 1)
    assert "gemm kernels take 1.30 times as long" in outcome.out


def test_a_pipelines_rank_is_compared_with_its_own_stage(new_trace, job, tmp_path):
    piped = job[0], job[1] | {"num_devices": 2}, job[2] | {"pp": 2, "micro_batch": 1}
    gemms_s = []
    for rank in (0, 1):
        trace = new_trace(rank, 2)
        trace.kernel("nvjet", 1000)
        table = pm.read_profile(trace.save(tmp_path / "t.json")).compare(*piped).set_index("part")
        assert table.loc["step", "predicted_s"] == approx(pm.simulate(*piped).step_time_s)
        gemms_s.append(table.loc["gemm", "predicted_s"])
    layer, head = 4096 * (6144 + 4096 + 3 * 14336), 4096 * 32000
    assert gemms_s[1] / gemms_s[0] == approx(1 + head / layer, rel=0.03)


def test_an_engines_annotations_give_the_load(new_trace, tmp_path):
    trace = new_trace()
    trace.mark("execute_64_context_0(sq0sk0sqsq0sqsk0)_generation_64(sq64sk262208sqsq64sqsk262208)")
    trace.kernel("nvjet", 15_000)
    profile = pm.read_profile(trace.save(tmp_path / "t.json"))
    task = {"mode": "decode", "batch": 64, "input_len": 4096, "output_len": 1}
    wanted_s = pm.simulate("llama3-8b", "h100-sxm", task).step_time_s
    for given in ({"engine": "vllm"}, {"request_rate": 1, "num_requests": 10}):
        assert profile.compare("llama3-8b", None, given)["predicted_s"].iloc[-1] == approx(
            wanted_s, 0.01
        )


def test_a_job_of_two_pools_is_refused(slow):
    task = {"request_rate": 1, "prefill_gpus": 1}
    with pytest.raises(pm.ConfigError, match="of one phase"):
        pm.read_profile(slow).compare("llama3-8b", "h100-8", task)


def test_a_real_prefill_predicts_its_decode(shared):
    oss = {**pm.load_model("gpt-oss-120b").config, "num_hidden_layers": 24, "n_routed_experts": 32}
    pairs = ("qwen3-8b", "qwen3-8b-sglang", "prefill"), (oss, "gpt-oss-20b-vllm", "mixed")
    for model, stem, phase in pairs:
        first, second = (
            shared / "reference/profiles" / f"{stem}-{x}-mi300x.json.gz" for x in (phase, "decode")
        )
        task = {"engine": stem.rpartition("-")[2]}
        fit = pm.calibrate(first, model=model, task=task)
        step = pm.read_profile(second).compare(model, None, task, calibration=fit).iloc[-1]
        assert step["predicted_s"] == approx(step["measured_s"], rel=0.15)


def test_the_manuals_examples_run(slow, job, cli, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "profiles.md").read_text()
    commands, _, program = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    (tmp_path / "traces").mkdir()
    shutil.copy(slow, tmp_path / "traces")
    (tmp_path / "model.json").write_text(json.dumps(job[0]))
    (tmp_path / "task.json").write_text(json.dumps(job[2]))
    for line in commands.splitlines():
        outcome = cli(*line.split()[1:])
        assert outcome.code == 0, outcome.err
    exec(program, names := dict(zip(("pm", "model", "system", "task"), (pm, *job), strict=True)))
    assert names["table"].attrs["largest_gap"] == names["advice"].attrs["largest_gap"] == "gemm"
    pyplot.close("all")
