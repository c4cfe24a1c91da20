"""Run SGLang's parser, its resolution of defaults and its checks, with a faked GPU."""

# ruff: noqa: E402 (the fakes must stand before the engine is imported)

import os
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers  # noqa: F401 (it must not take the stand-ins for real packages)
from serving_fakes import checkpoint, stand_in_for, with_draft

stand_in_for("gguf", "sgl_kernel", "torchvision")
GPU: dict[str, Any] = {"name": "NVIDIA H200", "gib": 139.8, "capability": [9, 0]}


def properties(*_: Any) -> SimpleNamespace:
    major, minor = GPU["capability"]
    return SimpleNamespace(
        name=GPU["name"],
        major=major,
        minor=minor,
        total_memory=int(GPU["gib"] * 2**30),
        multi_processor_count=132,
    )


import torch._dynamo  # it must not see the faked GPU

torch.version.cuda = "13.0"
mock.patch.multiple(
    torch.cuda,
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1024,
    get_device_properties=properties,
    get_device_name=lambda *_: GPU["name"],
    get_device_capability=lambda *_: tuple(GPU["capability"]),
).start()

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.server_args import prepare_server_args
from sglang.srt.utils import device

device.get_nvgpu_memory_capacity = lambda: GPU["gib"] * 1024


def check(given: dict[str, Any]) -> dict[str, Any]:
    GPU.update(given["gpu"])
    for function in vars(device).values():  # it remembers what it found of the last GPU
        if hasattr(function, "cache_clear"):
            function.cache_clear()
    with mock.patch.dict(os.environ, given["env"]):
        model = checkpoint(given["config"])
        args = prepare_server_args(["--model-path", model, *with_draft(given)])
        args.resolve_once()
        args.check_server_args()
    config = resolving_view(args)
    return {
        "gpus": config.tp_size * config.pp_size,
        "dp": config.attn_dp_size,
        "pp": config.pp_size,
        "spreads_experts": config.ep_size > 1,
        "speculative_tokens": config.speculative_num_steps or 0,
    }
