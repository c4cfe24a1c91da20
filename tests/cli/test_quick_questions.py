"""Files in other formats, other tools' words, hints, and questions that need no file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.errors import suggest

TASK = {"global_batch": 16, "tp": 2, "train_tokens": 1e9, "sequence_parallel": True}
JOB = "-m", "gpt2", "-s", "h100-8", "--set", "task.global_batch=8"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.yaml", "# mine\nglobal_batch: 16\ntp: 2\ntrain_tokens: 1e9\nsequence_parallel: yes\n"),
        (
            "t.YML",
            "{global_batch: 16, tp: 2, train_tokens: 1_000_000_000, sequence_parallel: true}",
        ),
        ("t.toml", "global_batch = 16\ntp = 2\ntrain_tokens = 1e9\nsequence_parallel = true\n"),
    ],
)
def test_yaml_and_toml_are_told_by_their_ending(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert pm.load_task(tmp_path / name) == pm.load_task(TASK)


BOMB = "a: &a [1, 1]\n" + "".join(
    f"{chr(98 + i)}: &{chr(98 + i)} [{f'*{chr(97 + i)}, ' * 50}]\n" for i in range(9)
)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.yaml", "tp: 2\ntp: 4\n", "'tp' is given twice"),
        ("t.yaml", "tp: 2\n\tpp: 4\n", "not valid YAML.*line 2"),
        ("t.yaml", "- tp\n", "one YAML object"),
        ("t.yaml", "tp: !!python/name:os.getcwd\n", "not valid YAML"),
        ("t.yaml", BOMB, "more than the limit"),
        ("t.toml", "tp = 2\ntp = 4\n", "not valid TOML.*line 2"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_its_cause(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(pm.ConfigError, match=message):
        pm.load_task(tmp_path / name)


def test_a_sweep_spec_may_be_yaml(cli):
    Path("s.yaml").write_text(
        "model: gpt2\nsystem: h100-8\ntask: {global_batch: 8}\nover:\n  task.tp: [1, 2]\n"
    )
    assert [row["task.tp"] for row in cli("sweep", "s.yaml", "--json").json] == [1, 2]


def test_other_tools_words_are_understood():
    base = {"type": "finetune", "lora_rank": 8}
    theirs = {"optimizer": "AdamW", "lora_targets": ["q_proj", "v_proj"], "precision": "bfloat16"}
    ours = {"optimizer": "adam", "lora_targets": ["q", "v"], "precision": "bf16"}
    assert pm.load_task(base | theirs | {"gradient_checkpointing": True}) == pm.load_task(
        base | ours | {"recompute": "full"}
    )
    with pytest.raises(pm.ConfigError, match="keep one"):
        pm.load_task({"gradient_checkpointing": True, "recompute": "none"})


def test_a_hint_is_short_and_keeps_a_formats_digits():
    assert (
        suggest("nvfp4", ["fp64", "bf16"])
        == suggest("fp4", ["fp64", "bf16"])
        == "choose from bf16, fp64"
    )
    with pytest.raises(pm.ConfigError) as error:
        pm.load_task({"zzzz": 1})
    assert len(str(error.value)) < 120


def test_a_gpus_name_and_set_make_a_whole_job(cli):
    flags = "run", "-m", "gpt2", "-s", "H100-SXM", "--no-figures", "--json"
    by_keys = cli(*flags, "--set", "task.global_batch=4", "--set", "task.seq_len=64").json
    assert by_keys == cli(*flags, "--set", 'task={"global_batch": 4, "seq_len": 64}').json
    assert (by_keys["num_devices"], by_keys["global_batch"]) == (1, 4)
    assert cli("search", *JOB, "--top", "1").code == 0
    assert cli("sweep", *JOB, "--over", "task.tp=1,2").code == 0


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (("search", "--save", "x.csv", "--out", "x.csv"), 2, "both name x.csv"),
        (("run", "--trace", "figures/overall.png"), 2, "another output"),
        (("run", "--no-figures", "--format", "pdf"), 0, "--format has no effect"),
        (("run", "--no-figures", "--set", "task.global_batch=16"), 0, "replaces it"),
        (("sweep", "--over", "system=h100-8,a100-8"), 0, "-s has no effect"),
    ],
)
def test_flags_that_contradict_each_other(cli, args, code, message):
    outcome = cli(args[0], *JOB, *args[1:])
    assert (outcome.code, message in outcome.err) == (code, True)


def test_serve_refuses_two_formats(cli):
    flags = "serve", *JOB[:4], "--input-len", 64, "--output-len", 8, "--weights", "fp8"
    assert "differ" in cli(*flags, "--set", "task.precision=bf16").err


def test_output_survives_an_ascii_locale(tmp_path):
    (tmp_path / "s.json").write_text(
        '{"gpu": "h100-sxm", "num_devices": 8, "name": "Z\\u00fcrich"}'
    )
    command = [sys.executable, "-m", "perfmodel", "run", *JOB, "-s", "s.json", "--no-figures"]
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, check=True)
    assert b"gpt2 on Z" in done.stdout


def test_a_legend_keeps_a_name_that_starts_with_an_underscore():
    over = {"task.name": ["a", "_b"], "task.tp": [1, 2]}
    table = pm.sweep("gpt2", "h100-8", {"global_batch": 8}, over)
    legend = pm.report.plot_scaling(table, "task.tp", "mfu", by="task.name").get_legend()
    assert [text.get_text().strip() for text in legend.get_texts()] == ["a", "_b"]
