import json
import random
import shlex
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.launch import hf
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import ACCUMULATION, PER_REPLICA

READERS = {
    "deepspeed_json": hf.read_deepspeed,
    "accelerate_yaml": hf.read_accelerate,
    "axolotl_yaml": hf.read_axolotl,
    "llamafactory_yaml": hf.read_llamafactory,
    "hf_trainer": hf.read_trainer,
}


def read(text, name="job.yaml"):
    (found,) = filter(None, (each(JobFile(Path(name), text)) for each in READERS.values()))
    return found


def test_reference_files_are_read_right_and_by_one_reader(shared):
    folder = shared / "reference/jobs"
    for row in map(json.loads, (folder / "key.jsonl").read_text().splitlines()):
        file = JobFile.read(folder / row["file"])
        found = {name: x for name, each in READERS.items() if (x := each(file))}
        assert list(found) == [row["format"]] * (row["format"] in READERS)
        for reading in found.values():
            values = reading.defaults | reading.stated
            if "task.global_batch" in row["expect"] and "task.global_batch" not in values:
                dp = values["system.num_devices"] // values["task.tp"] // values["task.cp"]
                values["task.global_batch"] = values[PER_REPLICA] * values[ACCUMULATION] * dp
            assert {key: values.get(key) for key in row["expect"]} == row["expect"], row["file"]


AXOLOTL, FACTORY = "base_model: m\n", "model_name_or_path: m\nstage: sft\n"
FSDP = "distributed_type: FSDP\nnum_processes: 16\nnum_machines: 2\nfsdp_config:\n  "


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("zero_optimization: {stage: 3}", {"dp_overlap": True, "precision": "fp32"}),
        (
            "zero_optimization: {stage: 2, cpu_offload: true}",
            {"dp_overlap": False, "offload_optimizer": True},
        ),
        ("zero_optimization: {stage: 2, offload_param: {device: cpu}}", {"offload_params": False}),
        (FSDP + "fsdp_sharding_strategy: 4", {"zero": 3, "shard_degree": 8}),
        (FSDP + "{fsdp_version: 2, fsdp_reshard_after_forward: false}", {"zero": 2}),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {offload_param_device: none}",
            {"zero": 2},
        ),
        (
            AXOLOTL + "adapter:\nlora_r: 8\nbf16: false\nfp16: true",
            {"lora_rank": None, "precision": "fp16"},
        ),
        (AXOLOTL + "deepspeed: {zero_optimization: {stage: 1}}", {"zero": 1, "precision": "bf16"}),
        (
            FACTORY + "lora_target: q_proj,v_proj\nquantization_bit: 4",
            {"lora_rank": 8, "quantize": "nf4"},
        ),
        (FACTORY + "disable_gradient_checkpointing: true", {"recompute": "none"}),
    ],
)
def test_settings_and_real_defaults(text, wanted):
    reading = read(text)
    assert {key: reading.get(f"task.{key}") for key in wanted} == wanted


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("bf16: {enabled: auto}", "precision"),
        ("zero_optimization: {stage: many}", "zero"),
        ("distributed_type: NO\nmixed_precision: no", "precision"),
        (AXOLOTL + "deepspeed: absent/zero2.json", "zero"),
        (AXOLOTL + "optimizer: adafactor", "optimizer"),
        (FACTORY + "finetuning_type: freeze", "freeze_layers"),
    ],
)
def test_what_a_file_does_not_settle_is_missing(text, key):
    reading = read(text)
    assert f"task.{key}" in reading.missing.keys() - reading.stated.keys() - reading.defaults.keys()


@pytest.mark.parametrize("seed", range(25))
def test_emitted_config_gives_the_same_prediction(seed):
    pick = random.Random(seed).choice
    zero = pick([0, 1, 2, 3])
    task = {
        "framework": "hf",
        "type": "finetune",
        "zero": zero,
        "global_batch": pick([32, 64]),
        "micro_batch": pick([1, 2]),
        "seq_len": pick([512, 2048]),
        "precision": pick(["bf16", "fp16", "tf32"]),
        "recompute": pick(["none", "full"]),
        "optimizer": pick(["adam", "adam8bit", "sgd"]),
        "offload_optimizer": zero > 0 and pick([True, False]),
        "offload_params": zero == 3 and pick([True, False]),
        **{key: pick([True, False]) for key in ("dp_overlap", "compiled", "fused_loss")},
        **pick([{}, {"lora_rank": 8, "quantize": "nf4"}, {"lora_rank": 32, "lora_targets": ["q"]}]),
    }
    result = pm.simulate("llama3-8b", "h100-8", task)
    launch = hf.deepspeed(result)
    assert not launch.refusals
    config, line = read(launch.document, "ds.json"), read(shlex.join(launch.args), "line.sh")
    values = config.defaults | line.defaults | config.stated | line.stated
    keys = {key[5:]: value for key, value in values.items() if key.startswith("task.")}
    again = pm.simulate("llama3-8b", "h100-8", keys)
    assert again.step_time_s == result.step_time_s
    assert again.peak_memory_bytes == result.peak_memory_bytes


def test_the_emitter_refuses_what_search_would_not_propose():
    task = {"framework": "hf", "global_batch": 8, "seq_len": 512, "tp": 2}
    assert hf.deepspeed(pm.simulate("llama3-8b", "h100-8", task)).refusals == ["tp 2"]
