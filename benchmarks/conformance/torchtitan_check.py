"""Load a recipe with torchtitan's own loader, which builds its whole config and validates it."""

import importlib
import logging
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import torch.distributed.pipelining as pipelining
from stand_ins import fake_gpu, mock_packages

warnings.simplefilter("ignore")
logging.disable()
mock_packages("grain", "datasets", "tokenizers", "renderers", "torchao", "triton")
sys.modules["torch.utils.tensorboard"] = Mock()
# It asks for PyTorch 2.15. These names are new there, and only a running job calls them.
for _name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(_name, Mock)

from torchtitan.config.loader import ConfigLoader  # noqa: E402
from torchtitan.distributed.parallelism_context import ParallelismContext  # noqa: E402
from torchtitan.distributed.pipeline_parallel import _get_pipeline_metadata  # noqa: E402
from torchtitan.models.base.module import Module  # noqa: E402
from torchtitan.quantization.utils import has_quantization  # noqa: E402
from torchtitan.tools import utils  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

utils.device_type = "cuda"
sys.path.append(str(Path.cwd()))
sys.dont_write_bytecode = True  # each job's recipe replaces the last


def check(given: dict[str, Any]) -> dict[str, Any]:
    fake_gpu(given["capability"])
    shell = ["bash", "-c", f"printf '%s\\n' {given['tail']}"]
    args = subprocess.run(shell, check=True, capture_output=True, text=True).stdout.splitlines()
    sys.modules.pop(args[1], None)
    importlib.invalidate_caches()
    config = ConfigLoader().load(args)
    degrees = config.parallelism
    mesh = ParallelismContext(
        dp_replicate=degrees.data_parallel_replicate_degree,
        dp_shard=degrees.data_parallel_shard_degree,
        cp=degrees.context_parallel_degree,
        tp=degrees.tensor_parallel_degree,
        pp=degrees.pipeline_parallel_degree,
        ep=degrees.expert_parallel_degree,
        world_size=given["world_size"],
        enable_sequence_parallel=degrees.enable_sequence_parallel,
    )
    return _layout(config, mesh) | _kernels(config)


def _layout(config: Trainer.Config, mesh: ParallelismContext) -> dict[str, Any]:
    degrees, training, model = config.parallelism, config.training, config.model
    chunks = [len(model.layers) + len(getattr(model, "mtp_layers", None) or [])]
    if mesh.pp > 1:
        _get_pipeline_metadata(mesh, degrees, model)
        parts = degrees.pipeline_parallel_module_fqns_per_model_part
        chunks = [sum(name.startswith("layers.") for name in part) for part in parts]
        if sum(chunks) != len(model.layers):
            raise ValueError("the stages do not hold the model's layers")
    length = training.max_context_length
    return {
        **{axis: getattr(mesh, axis) for axis in ("tp", "pp", "cp", "ep")},
        "dp": mesh.dp_replicate * mesh.dp_shard,
        "shard_degree": mesh.dp_shard * mesh.cp,
        "zero": {"default": 0, "never": 2, "always": 3}[degrees.fsdp_reshard_after_forward],
        "vpp": len(chunks) // mesh.pp,
        "chunk_layers": chunks,
        "microbatches": degrees.num_pp_microbatches,
        "sequence_parallel": degrees.enable_sequence_parallel,
        "seq_len": length,
        "micro_batch": training.num_tokens_per_microbatch_per_dp_rank / length,
        "global_batch": training.num_tokens_per_train_step / length,
    }


def _kernels(config: Trainer.Config) -> dict[str, Any]:
    training, remat = config.training, config.activation_remat
    modules = " ".join({type(x).__qualname__ for x in _configs(config.model)})
    plain = {"bfloat16": "bf16", "float32": "fp32"}[training.mixed_precision_param]
    return {
        "precision": "fp8" if has_quantization(config.model) else plain,
        "master_weights": training.dtype == "float32",
        "recompute": "none" if remat is None else "modules" if remat.save_regions else "full",
        "compiled": bool(config.model.local_compile_regions),
        "fused_loss": "Chunked" in type(config.loss).__qualname__,
        "offload_params": training.enable_cpu_offload,
        "tp_overlap": "Async" in modules,
        "narrow_moments": config.optim.optimizer.optimizers[0].moment_dtype == "bfloat16",
        "deepep": "DeepEP" in modules or "HybridEP" in modules,
        "cp_kind": "all_to_all" if "Ulysses" in modules else "all_gather",
    }


def _configs(value: object) -> list[Module.Config]:
    """Return the config of every module in a tree."""
    if isinstance(value, list):
        return [config for item in value for config in _configs(item)]
    if not isinstance(value, Module.Config):
        return []
    return [value, *_configs([getattr(value, name) for name in value.__dataclass_fields__])]
