import json
import subprocess
import sys

import pytest

import perfmodel as pm

LLAMA = ("-m", "llama3-70b", "-s", "h100-512", "-t", "llama3-70b-pretrain")


@pytest.fixture
def run(cli):
    return lambda *args: cli("run", "--no-figures", *args)


@pytest.mark.parametrize(
    ("change", "published"),
    [
        ((), "72.96 ms"),
        (("--set", 'task.mlp_parallel=["ddp"]'), "54.00 ms"),
        (("--set", "task.mlp_parallel=ddp"), "1.21 M samples/s"),
    ],
)
def test_the_defaults_give_madmaxs_numbers_from_any_folder(run, change, published):
    assert published in run(*change).out


def test_json_stands_alone_beside_figures_and_a_trace(cli, tmp_path):
    done = cli("run", "--json", "--trace", "out/step.json", "--figures-dir", "a/b")
    assert done.json["step_time_s"] == pytest.approx(0.07296, abs=5e-6)
    assert {path.name for path in (tmp_path / "a/b").iterdir()} == {
        "overall.png",
        "timeline.png",
        "memory.png",
    }
    assert json.loads((tmp_path / "out/step.json").read_text())["traceEvents"]


def test_figures_come_in_the_format_asked_for(cli, tmp_path):
    assert cli("compare", "task.mlp_parallel=ddp", "--format", "PDF").code == 0
    assert (tmp_path / "figures/compare.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("args", "words", "rows"),
    [
        (LLAMA, ["80% of such runs", "GPU-hours", "exposed tp", "fits: "], 24),
        ((*LLAMA, "--set", "task.qos={tp:high}"), ["hccl_sdma_qos", "with no QoS"], 35),
        (
            ("-m", "seamless-m4t-v2-large", "-s", "a100-8", "-t", "speech-to-speech-inference"),
            ["speech_encoder", "vocoder", "real-time factor"],
            24,
        ),
        (
            ("-m", "llama3-70b", "-s", "h100-8", "-t", "llama3-70b-serve"),
            ["TTFT", "TPOT", "output tokens/s", "a million"],
            26,
        ),
    ],
)
def test_the_report_fits_one_screen(run, args, words, rows):
    report = run(*args).out
    assert [word for word in words if word not in report] == []
    assert len(report.splitlines()) <= rows
    assert max(map(len, report.splitlines())) <= 80


def test_a_job_that_does_not_fit_still_answers(run):
    result = run(*LLAMA, "--set", "system.gpu.hbm_gib=16", "--json").json
    assert not result["fits"]
    assert "GiB short" in result["warnings"][0]


def test_names_are_not_markup_and_cannot_drive_the_terminal(run):
    report = run("--set", "model.name=[/bold] :smile: \x1b[2J").out
    assert report.startswith("[/bold] :smile: ?[2J on ")


def test_set_is_the_same_as_editing_the_file(run, tmp_path):
    config = {**pm.load_model("llama3-8b").config, "num_hidden_layers": 8}
    del config["name"]
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.json").write_text(json.dumps(config))
    changes = ("--set", "model.num_hidden_layers=16", "--set", "system.num_gpus=256")
    result = run(*LLAMA, "-m", "mine", *changes, "--json").json
    system = {**pm.load_system("h100-512").given(), "num_devices": 256}
    wanted = pm.simulate({**config, "num_hidden_layers": 16}, system, "llama3-70b-pretrain")
    assert (result["model"], result["step_time_s"]) == ("mine", wanted.step_time_s)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("-m", "lama3-70b"), "did you mean 'llama3-70b'"),
        (("-m", "llama3-70b", "--explain"), "give its task with -t"),
        (("-m", "llama3-70b", "--tp", "8"), "give --batch"),
        (("-m", "llama3-70b", "--set", "tp=8"), "--input-len N to serve"),
        (("--set", "tp"), "as in tp=8"),
        (("--set", "tpp=8"), "did you mean 'tp'"),
        (("--set", "name=mine"), "model.name, system.name or task.name"),
        ((*LLAMA, "--set", "task.tpp=8"), "llama3-70b-pretrain with --set: unknown key 'tpp'"),
        (("--cost-model", "madmix"), "did you mean 'madmax'"),
        (("--calibration", "none.json"), "none.json"),
        (("--format", "gif"), "gif"),
        ((*LLAMA, "--emit", "torchtitan"), "zero 1 (use 2 or 3)"),
    ],
)
def test_bad_input_exits_2_with_a_message(run, args, message):
    done = run("--json", *args)
    assert (done.code, done.out) == (2, "")
    assert message in done.err


def test_an_unwritable_output_exits_2(run, tmp_path):
    (tmp_path / "taken").touch()
    done = run("--trace", "taken/trace.json")
    assert done.code == 2
    assert "taken/trace.json: cannot be written" in done.err


def test_emit_prints_the_flags_alone(run):
    done = run(*LLAMA, "--emit", "Megatron-LM")
    assert done.out.startswith("--tensor-model-parallel-size 4 ")
    assert done.out.count("\n") == 1
    assert run(*LLAMA, "--emit", "megatron", "--json").json["launch_flags"] == done.out.split()


def test_a_run_without_figures_imports_no_heavy_library(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "perfmodel", "run", "--no-figures", *LLAMA]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert imported.isdisjoint({"matplotlib", "pandas", "scipy", "networkx"})
