"""Random jobs for `trl sft`, on Hugging Face's Trainer and DeepSpeed."""

import json
import random

from harness import Job, Requires

import perfmodel as pm
from perfmodel.launch import launch_flags

REQUIRES = Requires(
    whole=[
        "transformers==5.27.1",
        "trl==1.21.0",
        "accelerate==1.16.0",
        "peft==0.22.0",
        "deepspeed==0.20.4",
    ]
)
MODELS = ("llama3-8b", "llama2-7b", "llama3-70b", "mixtral-8x7b")
CAPABILITIES = {"t4": 7, "a100-sxm-80gb": 8, "rtx-4090": 8, "h100-sxm": 9, "b200": 10}  # major
TUNINGS = (
    {},
    {},
    {"master_weights": False},
    {"lora_rank": 8},
    {"lora_rank": 32, "lora_targets": ["q"]},
    {"lora_rank": 64, "lora_targets": ["k", "v", "down"], "quantize": "int8"},
    {"lora_rank": 16, "quantize": "nf4"},
)
SWITCHES = ("dp_overlap", "compiled", "fused_loss", "offload_activations")


def draw(rng: random.Random) -> Job | None:
    pick = rng.choice
    model, gpu, gpus = pick(MODELS), pick(list(CAPABILITIES)), pick([1, 2, 8, 16, 64])
    task = {
        "type": "finetune",
        "framework": "hf",
        "global_batch": pick([8, 64, 384]),
        "micro_batch": pick([1, 2, 4]),
        "seq_len": pick([512, 4096, 32768]),
        "precision": pick(["bf16", "bf16", "bf16", "fp16", "tf32", "fp32"]),
        "zero": pick([0, 1, 2, 3]),
        "cp": pick([1, 1, 2, 4, 16]),
        "recompute": pick(["none", "full"]),
        "optimizer": pick(["adam", "adam", "adam8bit", "adagrad", "sgd"]),
        **{key: rng.random() < 0.3 for key in (*SWITCHES, "offload_optimizer", "offload_params")},
        **pick([{}, {}, {"attention": pick(["unfused", "flash3"])}, {"grad_dtype": "fp32"}]),
        **pick(TUNINGS),
    }
    result = pm.simulate(model, {"gpu": gpu, "num_devices": gpus}, task)
    launch, config = launch_flags(result, "hf"), pm.load_model(model).config
    given = {
        "flags": launch.args,
        "env": launch.env,
        "deepspeed": json.loads(launch.document),
        "gpus": gpus,
        "capability": CAPABILITIES[gpu],
        "config": {key: config[key] for key in ("hidden_size", "num_attention_heads")},
    }
    return Job(f"{model} on {gpus} x {gpu}: {task}", given, _priced(task, CAPABILITIES[gpu]))


def _priced(task: dict, capability: int) -> dict:
    """Return what the task means, worked out apart from the emitter."""
    before_ampere = {"bf16": "fp16", "tf32": "fp32"} if capability < 8 else {}
    precision = before_ampere.get(task["precision"], task["precision"])
    is_wide, has_adapters = precision in ("fp32", "tf32"), "lora_rank" in task
    keeps_master = is_wide or task.get("master_weights", True)
    same = ("global_batch", "micro_batch", "seq_len", "zero", "cp", "recompute", "optimizer")
    same += ("compiled", "fused_loss", "offload_activations", "offload_optimizer", "offload_params")
    expected = {key: task[key] for key in same} | {
        "precision": precision,
        "fused_attention": not is_wide and task.get("attention") != "unfused",
        "lora_rank": task.get("lora_rank"),
        "lora_targets": sorted(task.get("lora_targets", [])),
        "quantize": task.get("quantize"),
    }
    if has_adapters:
        expected["frozen_bytes"] = 4 if is_wide else 2
    else:
        expected["master_bytes"] = 4 if keeps_master else 2
    return expected | ({"dp_overlap": task["dp_overlap"]} if task["zero"] else {})
