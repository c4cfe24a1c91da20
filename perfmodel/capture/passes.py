"""Run a copy of a module forward and backward: in each number format, at two batches."""

import copy
import gc
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args
from unittest import mock

import torch
from torch import nn
from torch._subclasses import fake_tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_map_only

from perfmodel.capture.blocks import Traces, blocks
from perfmodel.capture.cuda import as_on_cuda, without_checkpoints
from perfmodel.capture.doubts import doubts
from perfmodel.capture.fakes import Fakes, may_be_real, tensors_in
from perfmodel.capture.loss import are_tokens, is_causal, loss_of
from perfmodel.capture.recorder import Recorder
from perfmodel.capture.repeats import layer_paths
from perfmodel.capture.trace import Trace
from perfmodel.errors import ConfigError
from perfmodel.models.captured import Regime

_BATCHES = 2, 4  # at one, PyTorch leaves out copies that every other batch needs
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def captured_config(module: Any, example_inputs: Any) -> dict[str, Any]:
    module, inputs = _unwrapped(module), _arguments(example_inputs)
    fakes, layers, (first, *_) = Fakes(), layer_paths(module), _batched(inputs)
    traces: Traces = {}
    for regime in get_args(Regime):
        small, large = (_traced(module, inputs, fakes, layers, regime, n) for n in _BATCHES)
        traces[regime] = small, large
    shapes = (", ".join(map(str, ("batch", *x.shape[1:]))) for x in _batched(inputs))
    config = {"type": "Captured", "name": type(module).__name__}
    config["inputs"] = " and ".join(f"[{shape}]" for shape in shapes)
    sample = {}
    if are_tokens(first):
        sample["seq_len"] = first.shape[1]
    elif first.dim() == 4 and first.shape[2] == first.shape[3]:
        sample["image_size"] = first.shape[2]
    facts: dict[str, Any] = {"causal": large.causal, "checkpoints": large.checkpoints}
    facts["warnings"] = list(doubts(*traces["narrow"]))
    return {**config, **sample, **facts, "blocks": blocks(traces)}


def _unwrapped(module: Any) -> Any:
    if not isinstance(module, nn.Module):
        raise ConfigError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    if "_orig_mod" in module._modules:  # torch.compile's wrapper
        return _unwrapped(module._orig_mod)
    for path, each in module.named_modules():
        if isinstance(each, torch.jit.ScriptModule):
            raise ConfigError("from_torch: TorchScript hides its submodules; capture the original")
        if getattr(each, "sparse", None) is True:
            raise ConfigError(
                f"from_torch: {path} has sparse gradients; set sparse=False, or describe a "
                "recommender's tables in a DLRM config"
            )
    for name, weight in module.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise ConfigError(f"from_torch: {name} has no shape yet; call the module once first")
        if hasattr(weight, "device_mesh") or hasattr(weight, "_is_flat_param"):
            raise ConfigError(f"from_torch: {name} is sharded; capture the module before sharding")
        if not (weight.is_floating_point() or weight.is_complex()):
            raise ConfigError(f"from_torch: {name} is quantised; capture the unquantised module")
    return module


def _arguments(example: Any) -> Inputs:
    if isinstance(example, Mapping):
        inputs: Inputs = (), dict(example)
    else:
        inputs = tuple(example) if isinstance(example, tuple | list) else (example,), {}
    if not any(x.dim() and x.numel() for x in tensors_in(inputs)):
        raise ConfigError(
            "from_torch: example_inputs must be a tuple, or a dict of keyword arguments, with a "
            "tensor whose first dimension is the batch"
        )
    return inputs


def _batched(inputs: Inputs) -> list[Any]:
    """Return the inputs that have a row for each sample: as many as the first has."""
    tensors = [x for x in tensors_in(inputs) if x.dim() and x.numel()]
    return [x for x in tensors if len(x) == len(tensors[0])]


def _stand_in(tensor: Any, fakes: Fakes, dtype: Any, batch: int | None = None) -> Any:
    """Return a tensor's copy on the CPU: real if it is small, and has values that code may read."""
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    shape = tensor.shape if batch is None else (batch, *tensor.shape[1:])
    outline = torch.empty(shape, dtype=dtype, device="meta")
    is_weight = isinstance(tensor, nn.Parameter)
    if is_weight or not may_be_real(outline) or (tensor.is_meta and tensor.is_floating_point()):
        fake = fakes.like(outline)
        return nn.Parameter(fake, tensor.requires_grad) if is_weight else fake
    if tensor.is_meta:
        return torch.ones(shape, dtype=dtype)
    values = tensor.detach() if batch is None else tensor.detach()[:1].expand(shape)
    return values.to("cpu", dtype, copy=True).contiguous()


def _copied(module: Any, fakes: Fakes, regime: Regime) -> Any:
    """Return a copy with fake weights. Under autocast only the trained ones are fp32."""
    stand_ins: dict[int, Any] = {}
    for each in module.modules():
        for tensor in tensors_in(vars(each)):
            is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            is_narrow = regime == "narrow" or (regime == "autocast" and is_frozen)
            dtype = torch.bfloat16 if is_narrow else torch.float32
            stand_ins[id(tensor)] = _stand_in(tensor, fakes, dtype)
    twin = copy.deepcopy(module, stand_ins)
    for each in twin.modules():
        each._compiled_call_impl = None
        config: Any = getattr(each, "config", None)
        if hasattr(config, "_attn_implementation"):  # a module of transformers
            vars(config).update({"use_cache": False} if "use_cache" in vars(config) else {})
            if any(word in str(config._attn_implementation) for word in ("flash", "flex")):
                config._attn_implementation = "sdpa"
    return twin if twin.training else twin.train()


def _traced(
    module: Any, inputs: Inputs, fakes: Fakes, layers: set[str], regime: Regime, batch: int
) -> Trace:
    trace, batched = Trace(batch), {*map(id, _batched(inputs))}
    dtype = torch.bfloat16 if regime == "narrow" else torch.float32
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            resized = tree_map_only(
                torch.Tensor,
                lambda x: _stand_in(x, fakes, dtype, batch if id(x) in batched else None),
                inputs,
            )
            _step(_copied(module, fakes, regime), resized, Recorder(fakes, trace, layers), regime)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"from_torch: {type(module).__name__} failed on fake tensors, at a batch of {batch}"
            f"{_where(error)}: {type(error).__name__}: {str(error).strip()[:300]}. It must run on "
            "PyTorch's own operators, at any batch, with the batch as its inputs' first dimension"
        ) from error
    return trace


def _where(error: Exception) -> str:
    """Return the last line of the user's own code that an error went through."""
    libraries = Path(torch.__file__).parent, Path(__file__).parent, Path(copy.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not any(map(Path(x.filename).is_relative_to, libraries))]
    return f", in {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""


def _step(module: Any, inputs: Inputs, recorder: Recorder, regime: Regime) -> None:
    trace = recorder.trace
    recorder.watch(module)
    for tensor in tensors_in(inputs):
        recorder.follow(tensor, 0)
    with ExitStack() as modes:
        modes.enter_context(without_checkpoints(lambda: setattr(trace, "checkpoints", True)))
        # PyTorch would log an operator's error with its traceback, and then raise it too.
        modes.enter_context(mock.patch.object(fake_tensor.log, "disabled", True))
        modes.enter_context(mock.patch.object(Distribution, "_validate_args", False))  # no values
        # Cycles are collected once, so that what is alive does not depend on when that happens.
        modes.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        modes.enter_context(recorder)
        with (
            as_on_cuda(),
            torch.autocast("cpu", torch.bfloat16, enabled=regime == "autocast"),
            torch.autograd.graph.saved_tensors_hooks(recorder.saving, lambda x: x),
        ):
            output = module(*inputs[0], **inputs[1])
            trace.causal = is_causal(module, trace)
            recorder.begin_loss()
            loss = loss_of(output, _batched(inputs)[0], trace.causal)
        del output
        gc.collect(0)
        recorder.turn()
        loss.backward()
    for name, weight in module.named_parameters():
        if weight.grad is not None or not weight.requires_grad:
            (trace.trained if weight.requires_grad else trace.frozen).add(name)
