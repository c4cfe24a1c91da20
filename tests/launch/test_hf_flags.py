import json
import random
import shlex

import pytest

import perfmodel as pm
from perfmodel.launch import hf

TASK = {"framework": "hf", "type": "finetune", "global_batch": 8, "seq_len": 512}


def emitted(system="h100-8", **keys):
    return hf.deepspeed(pm.simulate("llama3-8b", system, TASK | keys))


@pytest.mark.parametrize("seed", range(25))
def test_the_emitted_job_gives_the_same_prediction(tmp_path, seed):
    pick = random.Random(seed).choice
    zero, precision = pick([0, 1, 2, 3]), pick(["bf16", "bf16", "fp16", "tf32"])
    offloads = zero > 0 and pick([True, False])
    tunings = [{}, {"lora_rank": 8, "quantize": "nf4"}, {"lora_rank": 32, "lora_targets": ["q"]}]
    if precision == "bf16" and not offloads:
        tunings.append({"master_weights": False})
    task = TASK | {
        "zero": zero,
        "cp": pick([1, 4]) if zero and precision != "tf32" else 1,
        "global_batch": pick([32, 64]),
        "micro_batch": pick([1, 2]),
        "precision": precision,
        "recompute": pick(["none", "full"]),
        "optimizer": "adam" if offloads else pick(["adam", "adam8bit", "sgd"]),
        "offload_optimizer": offloads,
        "offload_params": zero == 3 and pick([True, False]),
        "dp_overlap": zero == 0 or pick([True, False]),
        **{key: pick([True, False]) for key in ("compiled", "fused_loss")},
        **pick(tunings),
    }
    result = pm.simulate("llama3-8b", "h100-8", task)
    launch = hf.deepspeed(result)
    assert not launch.refusals
    (tmp_path / "ds_config.json").write_text(launch.document)
    variables = " ".join(f"{name}={value}" for name, value in launch.env.items())
    line = f"{variables} torchrun --nproc_per_node 8 train.py {shlex.join(launch.args)}"
    (tmp_path / "job.sh").write_text(line)
    job = pm.import_job(tmp_path / "job.sh")
    again = pm.simulate(*job.configs("llama3-8b", "h100-8"))
    assert job.ignored == []
    assert again.step_time_s == result.step_time_s
    assert again.peak_memory_bytes == result.peak_memory_bytes


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ({"lora_rank": 8}, "bfloat16"),
        ({"lora_rank": 8, "precision": "fp16"}, "float16"),
        ({}, "float32"),  # the weights are their own master copy
        ({"master_weights": False}, "bfloat16"),
        ({"zero": 2}, "bfloat16"),
    ],
)
def test_weights_are_loaded_in_the_type_that_was_priced(keys, dtype):
    assert f"--dtype {dtype}" in " ".join(emitted(**keys).args)


def test_a_gpu_without_bf16_gets_fp16_and_no_flash_attention():
    launch = emitted({"gpu": "t4", "num_devices": 2}, zero=2, lora_rank=8)
    line = " ".join(launch.args)
    assert (
        "--dtype float16" in line and "--fp16 True" in line and "--attn_implementation sdpa" in line
    )
    assert "bf16" not in line + launch.document


def test_cp_leaves_the_global_batch_to_accelerate():
    launch = emitted(zero=3, cp=4)
    assert launch.env["PARALLELISM_CONFIG_SP_SIZE"] == "4"
    config = json.loads(launch.document)
    assert "train_batch_size" not in config and config["gradient_accumulation_steps"] == 4


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        ({"tp": 2}, "tp 2"),
        ({"cp": 2}, "zero 0"),
        ({"cp": 2, "zero": 3, "cp_kind": "ring"}, "cp_kind"),
        ({"lora_rank": 8, "lora_targets": ["head"]}, "head"),
    ],
)
def test_what_the_stack_cannot_launch_is_refused(keys, word):
    (refusal,) = emitted(**keys).refusals
    assert word in refusal


@pytest.mark.parametrize("optimizer", ["adam8bit", "sgd"])
def test_an_offloaded_optimizer_is_deepspeeds_own_adam(optimizer):
    task = TASK | {"zero": 2, "offload_optimizer": True}
    asked, adam = (
        pm.simulate("llama3-8b", "h100-8", task | {"optimizer": x}) for x in (optimizer, "adam")
    )
    assert asked.host_memory_bytes == adam.host_memory_bytes


def test_an_optimizer_that_offload_would_replace_is_neither_emitted_nor_proposed():
    (refusal,) = emitted(zero=2, offload_optimizer=True, optimizer="sgd").refusals
    assert "DeepSpeed runs its own Adam" in refusal
    task = TASK | {"zero": 2, "offload_optimizer": True, "optimizer": "sgd"}
    rules = pm.simulate("llama3-8b", "h100-8", task).details.launch_rules(["optimizer"])
    assert sum("its own Adam" in rule[0] and not rule[1] for rule in rules) == 1
