"""`import`, `run --from` and `advise --from`, from files to a prediction."""

import json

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
