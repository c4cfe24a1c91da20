"""A model and some GPUs as a whole question; short names for systems and for keys."""

import shlex
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.files import gpu_named, presets, read_data

LLM_JOBS = ["serving", "full_finetuning", "lora", "qlora"]


def ask(cli, model, system, *more):
    return cli("run", "-m", model, "-s", system, *more, "--json").json


@pytest.mark.parametrize(
    ("name", "gpu", "count"),
    [
        *((name, "h100-sxm", 4) for name in ("4xh100", "h100-4", "4 x H100", "h100-sxm-4")),
        ("h100", "h100-sxm", 1),
        ("2x4090", "rtx-4090", 2),
        ("rtx-4090", "rtx-4090", 1),
        ("8xA100-40GB", "a100-sxm-40gb", 8),
        ("mi300xx2", "mi300x", 2),
    ],
)
def test_a_system_is_a_gpu_and_a_count(name, gpu, count):
    system = pm.load_system(name)
    assert (system.gpu.name, system.num_devices) == (gpu, count)


def test_a_preset_or_a_file_comes_before_a_count(tmp_path, monkeypatch):
    assert pm.load_system("h100-8").price_per_gpu_hour
    monkeypatch.chdir(tmp_path)
    Path("4xh100").write_text('{"gpu": "l4", "num_devices": 2}')
    assert pm.load_system("4xh100").gpu.name == "l4"


@pytest.mark.parametrize(
    ("name", "message"), [("a100-80", "80xa100 or a100-80gb"), ("0xh100", "num_devices = 0")]
)
def test_a_doubtful_count_is_refused(name, message):
    with pytest.raises(pm.ConfigError, match=message):
        pm.load_system(name)


def test_each_short_name_is_of_a_part_and_hides_none():
    for short, part in read_data("usual_gpus.toml").items():
        assert (gpu_named(short), gpu_named(part)) == (None, part)


def test_llama_70b_on_two_h100s_is_as_people_find_it(cli):
    """141 GB of weights need both GPUs, 16 bytes a weight need 14, and 4-bit ones need one."""
    done = cli("run", "-m", "llama3-70b", "-s", "2xh100")
    assert "h100 means h100-sxm" in done.err
    assert len(done.out.splitlines()) <= 24
    assert not Path("figures").exists()
    found = ask(cli, "llama3-70b", "2xh100")
    serving, full, lora, qlora = (found[job] for job in LLM_JOBS)
    assert (serving["fewest_gpus"], serving["runs"][0]["task"]["tp"]) == (2, 2)
    # One user cannot get tokens faster than the two GPUs read the weights.
    assert 20 < serving["runs"][0]["tokens_per_s_per_user"] < 2 * 3.35e12 / 141e9
    assert not full["fits"] and 14 <= full["fewest_gpus"] <= 32
    assert lora["verdict"] != "fits"
    assert qlora["verdict"] == "fits"


def test_the_counts_that_a_job_needs_do_fit_and_do_not_depend_on_the_start(cli):
    few, more = (ask(cli, "llama3-70b", f"{n}xh100")["full_finetuning"] for n in (3, 5))
    assert few["fewest_gpus"] == more["fewest_gpus"]
    assert (few["fewest_gpus_with_offload"], more["verdict"]) == (5, "fits with offload")


def test_a_layout_that_only_just_fits_is_shown_beside_a_quicker_one_with_offload(cli):
    full = ask(cli, "llama3-8b", "8x4090")["full_finetuning"]
    plain, offloaded = full["runs"]
    assert full["verdict"] == "fits" and not plain["host_memory_bytes"]
    assert offloaded["host_memory_bytes"] and offloaded["tokens_per_s"] > 2 * plain["tokens_per_s"]


def test_a_recommender_infers_on_the_fewest_gpus_that_hold_it(cli):
    alone, many = (ask(cli, "hstu-ranking", x)["inference"] for x in ("h100", "2xh100"))
    assert alone["fewest_gpus"] == many["fewest_gpus"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("-m", "vit-l16", "-s", "h100", "--seq-len", 4096), "a model that reads sequences"),
        (("-m", "flux.1-dev", "-s", "h100", "--seq-len", 77), "exceed the prompt's tokens"),
        (("-m", "llama3-8b", "-s", "4xh1000"), "did you mean '4xh100'"),
    ],
)
def test_a_question_that_cannot_be_answered_names_its_cause(cli, words, message):
    done = cli("run", *words)
    assert done.code == 2 and message in done.err


def test_deepseek_v3_can_be_trained_where_it_was(cli):
    full = ask(cli, "deepseek-v3", "h800-2048")["full_finetuning"]
    assert full["fits"] and full["runs"][0]["task"]["ep"] > 1
    assert "framework=megatron" in full["command"]


def test_narrower_weights_are_offered_where_the_checkpoints_do_not_fit(cli):
    serving = ask(cli, "qwen3-32b", "4090")["serving"]
    assert not serving["fits"] and serving["fewest_gpus"] >= 3
    assert serving["runs"][0]["task"]["weights"] == "int4" and "int4" in serving["command"]
    assert ask(cli, "qwen3-32b", "4090", "--weights", "int4")["serving"]["fits"]


@pytest.mark.parametrize(
    ("model", "system", "more", "jobs"),
    [
        ("llama3-70b", "4xh100", (), LLM_JOBS),
        ("gpt2", "t4", ("--gpus", 3, "--set", "num_hidden_layers=2"), LLM_JOBS),
        ("llama3-70b", "l4", ("--input-len", 64, "--seq-len", 512), LLM_JOBS),
        ("flux.1-dev", "4090", (), ["inference", "training", "lora", "qlora"]),
        ("dlrm-criteo", "h100-2", (), ["inference", "training"]),
    ],
)
def test_each_answer_is_a_real_run_and_its_command_goes_further(cli, model, system, more, jobs):
    found = ask(cli, model, system, *more)
    assert [key for key, value in found.items() if isinstance(value, dict)] == jobs
    for job in jobs:
        program, *words = shlex.split(found[job]["command"])
        further = cli(*words, "--json", *["--no-figures"] * (job == "serving")).json
        assert program == "perfmodel" and further["best" if job == "serving" else "layouts"], job
        for run in found[job]["runs"] if not more and job != "inference" else ():
            again = pm.simulate(model, system, run["task"])
            assert again.fits and again.step_time_s == run["step_time_s"]


def test_a_wrapped_command_can_be_pasted(cli, monkeypatch):
    Path("my $model.json").write_bytes(presets("model")["gpt2"].read_bytes())
    found = ask(cli, "my $model.json", "t4")
    monkeypatch.setenv("COLUMNS", "50")
    lines = cli("run", "-m", "my $model.json", "-s", "t4").out.replace("\\\n", "").splitlines()
    printed = [shlex.split(line) for line in lines if line.startswith("  perfmodel ")]
    assert printed == [shlex.split(found[job]["command"]) for job in LLM_JOBS]
    assert "my $model.json" in printed[0]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("-m", "gpt2", "--seq-len", "0"), "seq_len = 0"),
        (("-m", "gpt2", "--weights", "fp3"), "fp3"),
        (("-m", "vit-b16", "--input-len", "8"), "answers prompts"),
        (("-m", "gpt2", "--emit", "vllm"), "--emit is for one job"),
    ],
)
def test_a_bad_question_is_refused(cli, args, message):
    done = cli("run", "-s", "h100", *args)
    assert (done.code, done.out, message in done.err) == (2, "", True), done.err


def test_a_task_key_by_set_or_a_recommender_on_its_system_is_one_job(cli):
    assert ask(cli, "gpt2", "h100", "--set", "task.input_len=64")["input_len"] == 64
    assert ask(cli, "dlrm_b", "zionex_128")["cost_model"] == "madmax"


def test_flags_and_bare_keys_are_the_whole_keys(cli):
    job = "run", "-m", "gpt2", "-s", "h100-8", "--no-figures", "--json"
    keys = ["system.num_devices=4", "task.global_batch=8", "task.tp=2", "model.vocab_size=512"]
    whole, bare = (
        cli(*job, *(x for key in keys for x in ("--set", key.split(".")[end] if end else key))).json
        for end in (0, 1)
    )
    flagged = cli(*job, "--gpus", 4, "--batch", 8, "--tp", 2, "--set", "vocab_size=512").json
    assert whole == bare == flagged and (whole["num_devices"], whole["layout"]["tp"]) == (4, 2)
    rows = cli("sweep", *job[1:5], "--batch", 8, "--over", "tp,gpu=1:l4,2:t4", "--json").json
    assert [(row["task.tp"], row["system.gpu"]) for row in rows] == [(1, "l4"), (2, "t4")]
    runs = cli("compare", *job[1:], "--batch", 8, "tp=2 pp=2").json
    assert (runs[1]["layout"]["tp"], runs[1]["layout"]["pp"]) == (2, 2)


def test_flags_change_a_serving_task_in_its_own_words(cli):
    flags = "-t", "llama3-70b-serve", "--no-figures", "--batch", 8, "--weights", "int4"
    result = ask(cli, "llama3-70b", "h100-8", *flags)
    assert (result["global_batch"], result["precision"]) == (8, "int4")


def test_a_job_too_long_for_the_model_is_warned_of_though_nothing_fits(cli):
    answer = ask(cli, "llama3-70b", "l4", "--seq-len", 16384, "--input-len", 9000)
    assert not any(answer[job]["runs"] for job in LLM_JOBS)
    assert answer["warnings"] == [
        "a request's 9256 tokens exceed the 8192 model positions",
        "seq_len 16384 exceeds the 8192 model positions",
    ]
