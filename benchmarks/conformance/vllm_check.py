"""Run vLLM's parser, and build its whole engine config, on its CUDA platform with a faked GPU."""

# ruff: noqa: E402 (the fakes must stand before the engine is imported)

import os
from typing import Any
from unittest import mock

from serving_fakes import checkpoint, stand_in_for, with_draft

os.environ |= {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_CACHE_ROOT": "cache"}
import transformers  # noqa: F401 (it must not take the stand-ins for real packages)

stand_in_for("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm.vllm_flash_attn")
stand_in_for("llguidance", "openai_harmony", "xgrammar")

import torch

# Models ask the absent kernel library, as they are imported, what it can do.
for query in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
    setattr(torch.ops._C, f"cutlass_{query}", lambda capability: capability >= 90)

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability

GPU: dict[str, Any] = {"name": "NVIDIA H200", "gib": 139.8, "capability": [9, 0]}


class FakedPlatform(NonNvmlCudaPlatform):
    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(*GPU["capability"])

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return GPU["name"]

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return int(GPU["gib"] * 2**30)

    @classmethod
    def device_count(cls) -> int:
        return 1024


vllm.platforms.current_platform = FakedPlatform()

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

registry._run_in_subprocess = lambda inspect: inspect()  # a new process would lack the fakes
PARSER = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


def check(given: dict[str, Any]) -> dict[str, Any]:
    GPU.update(given["gpu"])
    args = PARSER.parse_args(["--model", checkpoint(given["config"]), *with_draft(given)])
    args.skip_tokenizer_init = True
    with mock.patch.dict(os.environ, given["env"]):
        engine = AsyncEngineArgs.from_cli_args(args)
        config = engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
    FakedPlatform.check_if_supports_dtype(config.model_config.dtype)
    parallel, drafts = config.parallel_config, config.speculative_config
    return {
        "gpus": parallel.world_size_across_dp,
        "dp": parallel.data_parallel_size,
        "pp": parallel.pipeline_parallel_size,
        "spreads_experts": parallel.enable_expert_parallel,
        "speculative_tokens": drafts.num_speculative_tokens if drafts else 0,
    }
