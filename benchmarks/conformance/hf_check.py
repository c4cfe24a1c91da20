"""Parse a job as `trl sft` does, then settle its DeepSpeed config as the Trainer and accelerate do.

The GPU and the process group are faked, and no model is loaded.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

os.environ |= {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}

import torch
from accelerate import ParallelismConfig
from deepspeed.runtime import config as deepspeed_config
from transformers import PretrainedConfig, TrainingArguments, training_args
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from trl import get_peft_config, get_quantization_config
from trl.scripts.sft import make_parser

OPTIMIZERS = {"adamw_torch_fused": "adam", "adamw_bnb_8bit": "adam8bit"}
# The compute capabilities that each kernel's package is built for.
CAPABILITIES = {
    "flash_attention_2": (8, 9, 10),
    "flash_attention_3": (9,),
    "flash_attention_4": (10,),
}
PARSER = make_parser()


def check(given):
    Path("ds_config.json").write_text(json.dumps(given["deepspeed"]))
    is_ampere_or_later, tf32 = given["capability"] >= 8, [False]
    with (
        patch.dict(os.environ, given["env"]),
        patch.object(TrainingArguments, "device", torch.device("cpu")),
        patch.object(TrainingArguments, "world_size", given["gpus"]),
        patch.object(training_args, "is_torch_bf16_gpu_available", lambda: is_ampere_or_later),
        patch.object(training_args, "is_torch_tf32_available", lambda: is_ampere_or_later),
        patch.object(training_args, "enable_tf32", tf32.append),
    ):
        unset_hf_deepspeed_config()
        _, args, model, _ = PARSER.parse_args_and_config(given["flags"])
        mesh = ParallelismConfig()
        assert mesh.sp_size == 1 or args.deepspeed, "Ulysses needs DeepSpeed"
        replicas = given["gpus"] // mesh.sp_size
        parsed = _arguments(args, model, tf32[-1]) | _adapters(model) | {"cp": mesh.sp_size}
        parsed["global_batch"] = parsed["micro_batch"] * args.gradient_accumulation_steps * replicas
        _check_attention(model.attn_implementation, given["capability"])
        return parsed | (_deepspeed(args, mesh, given) if args.deepspeed else {})


def _arguments(args, model, tf32):
    loaded_bytes = getattr(torch, model.dtype).itemsize
    wide = "tf32" if tf32 else "fp32"
    return {
        "micro_batch": args.per_device_train_batch_size,
        "seq_len": args.max_length,
        "precision": wide if args.mixed_precision == "no" else args.mixed_precision,
        "recompute": "full" if args.activation_checkpointing else "none",
        "optimizer": OPTIMIZERS.get(args.optim.value, args.optim.value),
        "compiled": args.torch_compile,
        "fused_loss": args.use_liger_kernel,
        "fused_attention": model.attn_implementation != "eager",
        "offload_activations": args.activation_offloading,
        "frozen_bytes": loaded_bytes,
        "master_bytes": loaded_bytes,
        "zero": 0,
        "offload_optimizer": False,
        "offload_params": False,
    }


def _adapters(model):
    peft, quantization = get_peft_config(model), get_quantization_config(model)
    targets = peft.target_modules if peft and peft.target_modules != "all-linear" else []
    return {
        "lora_rank": peft and peft.r,
        "lora_targets": sorted(name.removesuffix("_proj") for name in targets),
        "quantize": quantization and quantization.quantization_method().replace("llm_", ""),
    }


def _check_attention(kernel, capability):
    assert kernel == "eager" or kernel in ALL_ATTENTION_FUNCTIONS, f"{kernel} is unknown"
    assert capability in CAPABILITIES.get(kernel, [capability]), f"{kernel} is not for this GPU"


def _deepspeed(args, mesh, given):
    settled = args.hf_deepspeed_config
    model = SimpleNamespace(config=PretrainedConfig(**given["config"]))
    settled.trainer_config_finalize(args, model, num_training_steps=100)
    config, replicas = settled.config, given["gpus"] // mesh.sp_size
    if mesh.sp_size > 1:  # as Accelerator._prepare_deepspeed does
        per_replica = (
            config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"]
        )
        config["train_batch_size"] = per_replica * mesh.data_parallel_size
    ranks = SimpleNamespace(get_data_parallel_world_size=lambda: replicas)
    with patch.object(deepspeed_config.dist, "get_rank", lambda: 0):
        engine = deepspeed_config.DeepSpeedConfig(config, mpu=ranks)
    zero, bf16, fp16 = engine.zero_config, engine.bfloat16_config, engine.float16_config
    offloads = zero.offload_optimizer is not None
    # accelerate swaps any other optimizer for DeepSpeed's Adam, with fp32 moments.
    assert not (offloads and bf16.bf16_optimizer_states), "the CPU's Adam keeps fp32 moments"
    is_swapped = offloads and args.optim.value != "adagrad"
    return {
        "global_batch": engine.train_batch_size,
        "zero": int(zero.stage),
        "dp_overlap": zero.overlap_comm,
        "offload_optimizer": offloads,
        "offload_params": zero.offload_param is not None,
        "frozen_bytes": 2 if bf16.enabled or fp16.enabled else 4,
        "master_bytes": 2 if bf16.bf16_master_weights_and_grads else 4,
    } | ({"optimizer": "adam"} if is_swapped else {})
