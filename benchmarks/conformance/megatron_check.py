"""Run Megatron's parser, `validate_args`, and the validation of its whole pre-training config."""

import logging
import os
import sys
import typing
import warnings
from argparse import ArgumentParser, Namespace
from copy import deepcopy
from typing import Any
from unittest.mock import Mock, patch

from packaging.version import Version
from stand_ins import fake_gpu, mock_packages
from typing_extensions import override

warnings.simplefilter("ignore")
logging.disable()
vars(typing).setdefault("override", override)  # all that it needs of Python 3.12
mock_packages("triton")
sys.modules["triton.language.extra.cuda"] = None  # Megatron then does without its launch options

from megatron.core import parallel_state, utils  # noqa: E402
from megatron.core.models.common.embeddings import rope_utils  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.transformer.transformer_block import get_num_layers_to_build  # noqa: E402
from megatron.training import argument_utils, arguments  # noqa: E402

utils._te_version = Version("2.19.0")  # Transformer Engine needs CUDA to build
for module in (moe_utils, rope_utils):
    vars(module).update({name: Mock() for name in vars(module) if name.startswith("fused_")})


def _fused_adam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad):
    """Stand for Transformer Engine's optimizer, of which only the signature is looked at."""


sys.modules["transformer_engine.pytorch.optimizers"] = Mock(FusedAdam=_fused_adam)
_PARSER = arguments.add_megatron_arguments(ArgumentParser(allow_abbrev=False))
arguments.add_megatron_arguments = lambda _: _PARSER  # it takes half a second to build

_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}


def check(given: dict[str, Any]) -> dict[str, Any]:
    fake_gpu(given["capability"])
    command = ["pretrain_gpt.py", *given["args"]]
    with patch.dict(os.environ, given["env"]), patch.object(sys, "argv", command):
        args = deepcopy(arguments.parse_args())  # validation changes the default lists
        arguments.validate_args(args)
        config = argument_utils.pretrain_cfg_container_from_args(args)
        config.validate()
    if args.bf16 and given["capability"] < 8:
        raise ValueError("this GPU has no bf16")
    return _layout(args, config.model.transformer) | _numbers(args)


def _layout(args: Namespace, model: Any) -> dict[str, Any]:
    pp, vpp = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
    chunks = [(chunk, rank) for chunk in (range(vpp) if vpp else [None]) for rank in range(pp)]
    layers = []
    parallel_state.set_virtual_pipeline_model_parallel_world_size(vpp)
    for chunk, rank in chunks:
        parallel_state.set_pipeline_model_parallel_rank(rank)
        layers.append(get_num_layers_to_build(model, chunk, rank))
    layers[-1] += args.mtp_num_layers or 0
    strategy = args.data_parallel_sharding_strategy
    replicas = args.data_parallel_size * args.context_parallel_size
    return {
        "tp": args.tensor_model_parallel_size,
        "pp": pp,
        "vpp": vpp or 1,
        "cp": args.context_parallel_size,
        "ep": args.expert_model_parallel_size,
        "etp": args.expert_tensor_parallel_size,
        "dp": args.data_parallel_size,
        "chunk_layers": layers,
        "zero": _STAGES[strategy]
        if args.use_megatron_fsdp
        else int(args.use_distributed_optimizer),
        "shard_degree": replicas // args.num_distributed_optimizer_instances,
        "micro_batch": args.micro_batch_size,
        "global_batch": args.global_batch_size,
        "seq_len": args.seq_length,
        "sequence_parallel": args.sequence_parallel,
        "tp_overlap": args.tp_comm_overlap,
        "dp_overlap": args.overlap_grad_reduce,
        "ep_overlap": args.overlap_moe_expert_parallel_comm,
        "routing": "balanced" if args.moe_router_force_load_balancing else "real",
        "compiled": model.cuda_graph_impl != "none",
        "offload_activations": model.cpu_offloading,
    }


def _numbers(args: Namespace) -> dict[str, Any]:
    weight_bytes, is_selective = (
        args.params_dtype.itemsize,
        args.recompute_granularity == "selective",
    )
    return {
        "weight_bytes": weight_bytes,
        "gradient_bytes": 4 if args.accumulate_allreduce_grads_in_fp32 else weight_bytes,
        "fp8_recipe": args.fp8 and args.fp8_recipe,
        "optimizer": "adam8bit" if args.exp_avg_dtype == "fp8" else args.optimizer,
        "optimizer_dtype": args.exp_avg_sq_dtype,
        "offload_optimizer": args.optimizer_cpu_offload,
        "recompute": args.recompute_modules if is_selective else args.recompute_granularity,
        "dropout": args.attention_dropout > 0 or args.hidden_dropout > 0,
    }
