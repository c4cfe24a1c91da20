"""`import`, `run --from` and `advise --from`, from files to a prediction."""

import json
from pathlib import Path

import pytest

import perfmodel as pm

COMMAND = """torchrun --nnodes 2 --nproc_per_node 8 pretrain_gpt.py --bf16 --seq-length 4096 \\
 --tensor-model-parallel-size {tp} --micro-batch-size 1 --global-batch-size 64 --num-layers 12 \\
 --hidden-size 2048 --num-attention-heads 16 --vocab-size 32000 --max-position-embeddings 4096
"""
TRAINER = """model_name_or_path: llama3-8b
stage: sft
do_train: true
finetuning_type: lora
cutoff_len: 1024
bf16: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
"""


def test_the_reference_files_are_read_right_or_named_as_missing(shared):
    folder, wrong, count = shared / "reference" / "jobs", [], 0
    for line in map(json.loads, (folder / "key.jsonl").read_text().splitlines()):
        job = pm.import_job(folder / line["file"]).to_dict()
        for key, wanted in line["expect"].items():
            kind, name = key.split(".")
            found, count = job[kind].get(name), count + 1
            near = pytest.approx(wanted, rel=1e-3) if isinstance(wanted, float) else wanted
            if found != near and key not in job["missing"]:
                wrong.append((line["file"], key, found))
    assert count > 300
    assert wrong == []


def test_saved_configs_and_run_from_give_one_prediction(cli, tmp_path):
    (tmp_path / "a.sh").write_text(COMMAND.format(tp=2))
    assert cli("import", "a.sh", "--save", "job", "--json").json["missing"] == ["system.gpu"]
    flags = "--json", "--no-figures"
    direct = cli("run", "--from", "a.sh", "-s", "h100-sxm", *flags).json
    files = [x for kind in ("model", "system", "task") for x in (f"-{kind[0]}", f"job/{kind}.json")]
    saved = cli("run", *files, "--set", "system.gpu=h100-sxm", *flags).json
    assert (direct["step_time_s"], direct["num_devices"]) == (saved["step_time_s"], 16)


def test_a_computed_value_must_be_given(cli, tmp_path):
    (tmp_path / "a.sh").write_text(COMMAND.format(tp="$(touch ran)"))
    flags = "run", "--from", "a.sh", "-s", "h100-sxm", "--no-figures"
    refused = cli(*flags)
    assert (refused.code, "task.tp" in refused.err) == (2, True)
    assert cli(*flags, "--set", "task.tp=4", "--json").json["layout"]["tp"] == 4
    assert not (tmp_path / "ran").exists()


def test_the_global_batch_follows_once_the_gpus_are_known(cli, tmp_path):
    (tmp_path / "a.yaml").write_text(TRAINER)
    assert "task.global_batch" in pm.import_job(tmp_path / "a.yaml").missing
    assert (
        cli("run", "--from", "a.yaml", "-s", "h100-8", "--no-figures", "--json").json[
            "global_batch"
        ]
        == 64
    )
    assert cli("advise", "--from", "a.yaml", "-s", "h100-8", "--json").json["changes"]


def test_a_file_of_no_known_format_is_refused(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("buy milk")
    assert "no job was found" in cli("import", "notes.txt").err


@pytest.mark.parametrize(
    "command",
    [
        "othertrain fit --tensor-model-parallel-size 2 --micro-batch-size 1 --seq-length 64",
        "othertrain fit --model_name_or_path m --per_device_train_batch_size 2 --bf16",
        "othertrain serve m --tensor-parallel-size 2 --max-model-len 64",
    ],
)
def test_an_unknown_program_is_refused_by_name(cli, tmp_path, command):
    (tmp_path / "a.sh").write_text(command)
    refused = cli("import", "a.sh")
    assert (refused.code, "othertrain" in refused.err) == (2, True)


@pytest.mark.parametrize("command", [COMMAND.format(tp=2), "vllm serve m"])
def test_a_flag_that_no_table_lists_is_named(tmp_path, command):
    (tmp_path / "a.sh").write_text(f"{command.strip()} --brand-new-flag 7 --seed 1")
    ignored = " ".join(pm.import_job(tmp_path / "a.sh").ignored)
    assert ("brand-new-flag 7" in ignored, "seed" in ignored) == (True, False)


def megatron_log(tp):
    keys = {"bf16": True, "global_batch_size": 64, "tensor_model_parallel_size": tp}
    keys |= {"micro_batch_size": 1, "seq_length": 4096}
    dump = "".join(f"  {key} ........ {value}\n" for key, value in keys.items())
    step = " iteration {}/ 9 | elapsed time per iteration (ms): 900.0 | global batch size: 64 |\n"
    steps = "".join(map(step.format, range(1, 5)))
    return f"using world size: 16\n--- arguments ---\n{dump}--- end of arguments ---\n{steps}"


def test_a_log_is_not_blended_with_another_runs_script(cli, tmp_path):
    (tmp_path / "a.sh").write_text(COMMAND.format(tp=2))
    (tmp_path / "same.log").write_text(megatron_log(2))
    (tmp_path / "other.log").write_text(megatron_log(4))
    same = pm.import_job("a.sh", "same.log")
    assert (same.measured, same.model["hidden_size"]) == ({"step_time_s": 0.9}, 2048)
    script, log = pm.import_job("other.log", "a.sh"), pm.import_job("a.sh", "other.log")
    assert (script.task["tp"], script.measured) == (2, {})
    assert (log.task["tp"], log.model.get("hidden_size")) == (4, None)
    assert "other.log is set aside" in script.notes[0]
    flags = (
        "run",
        "--from",
        "a.sh",
        "--from",
        "same.log",
        "-s",
        "h100-sxm",
        "--no-figures",
        "--json",
    )
    assert "measured" in cli(*flags).json
    assert "measured" not in cli(*flags, "--set", "task.tp=4").json


def test_two_kinds_of_job_are_not_blended(cli, tmp_path):
    (tmp_path / "a.sh").write_text(COMMAND.format(tp=2))
    (tmp_path / "b.sh").write_text("vllm serve m")
    (tmp_path / "c.sh").write_text("vllm serve m\npython -m sglang.launch_server --model-path m")
    assert "files of one job" in cli("import", "a.sh", "b.sh").err
    assert "vllm or of sglang" in cli("import", "c.sh").err


def test_a_linked_file_is_never_another_of_its_name(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    for link, zero in ("ds.json", 1), ("/no/such/ds.json", None), ("other/ds.json", None):
        (tmp_path / "a.yaml").write_text(f"{TRAINER}deepspeed: {link}")
        assert pm.import_job(tmp_path / "a.yaml").task.get("zero") == zero


def test_a_checkpoint_that_could_be_local_is_not_asked_of_the_hub(cli, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("perfmodel.files.hub_config", asked.append)
    folder = tmp_path / "project" / "mine" / "run"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(pm.load_model("llama3-8b").config))
    for name, code in ("mine/run", 0), ("mine/next", 2), ("outputs/run", 2):
        (tmp_path / "project" / "a.yaml").write_text(TRAINER.replace("llama3-8b", name))
        assert cli("run", "--from", "project/a.yaml", "-s", "h100-8", "--no-figures").code == code
    assert asked == []


def test_save_replaces_and_removes_only_what_it_wrote(cli, tmp_path):
    (tmp_path / "a.sh").write_text(COMMAND.format(tp=2))
    (tmp_path / "b.yaml").write_text(TRAINER)
    saved = tmp_path / "job"
    assert [cli("import", name, "--save", "job").code for name in ("a.sh", "b.yaml")] == [0, 0]
    assert [path.name for path in saved.glob("*.json")] == ["task.json"]
    (saved / "model.json").write_text('{"note": "by hand"}')
    assert "model.json" in cli("import", "b.yaml", "--save", "job").err
    before = {path: path.read_text() for path in saved.iterdir()}
    assert cli("import", "a.sh", "--save", "job").code == 2
    assert {path: path.read_text() for path in saved.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "gpus", "wanted"),
    [
        ("megatron.sbatch", 32, {"tp": 2, "global_batch": 128, "zero": 1, "recompute": "none"}),
        ("trainer.sh", 4, {"global_batch": 64, "zero": 2, "lora_rank": 16, "recompute": "full"}),
        ("engine.yaml", 2, {"engine": "vllm", "tp": 2, "max_model_len": 8192}),
        ("compose.yml", 2, {"engine": "sglang", "tp": 2, "memory_fraction": 0.85}),
    ],
)
def test_files_as_people_write_them(name, gpus, wanted):
    job = pm.import_job(Path(__file__).parent / "samples" / name)
    assert job.system["num_devices"] == gpus
    assert {key: job.task.get(key) for key in wanted} == wanted
