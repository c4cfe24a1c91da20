"""Make PyTorch on the CPU dispatch the operators that it would on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

aten = torch.ops.aten
# CUDA's autocast runs these in fp32, and the CPU's does not.
_WIDENED = (
    *("layer_norm", "group_norm", "rms_norm", "softmax.int", "log_softmax.int", "softplus", "exp"),
    *("log", "log1p", "rsqrt", "reciprocal", "pow.Tensor_Scalar", "cumsum", "logsumexp", "sum"),
    *("sum.dim_IntList", "upsample_nearest2d", "upsample_bilinear2d"),
)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Any:
    """Run a fused kernel. One that is given a mask adds it to every score, and saves it."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype)
    q, k, v = (x if x.dim() == 4 else x.reshape(-1, 1, *x.shape[-2:]) for x in (query, key, value))
    if attn_mask is None and k.shape == v.shape:
        output = aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal)[0]
    else:
        if (copies := q.shape[1] // k.shape[1]) > 1:  # this kernel shares no KV heads
            k, v = (x.repeat_interleave(copies, dim=1) for x in (k, v))
        kernel = aten._scaled_dot_product_efficient_attention
        output = kernel(q, k, v, attn_mask, True, dropout_p, is_causal)[0]
    return output if query.dim() == 4 else output.reshape(*query.shape[:-1], -1)


def _dropout(x: Any, p: float, train: bool) -> Any:
    return torch.native_dropout(x, p, train)[0] if train and p > 0 else x


def _rms_norm(x: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    """Run one fused kernel. Layer norm's moves and saves the same bytes."""
    return torch.native_layer_norm(x, shape, weight, None, eps or 1e-6)[0]


def _in_fp32(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return op(x.float() if x.is_floating_point() else x, *args, **kwargs)


class _OnTheCpu(TorchFunctionMode):
    """Keeps on the CPU what code moves to a GPU by name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if kwargs and kwargs.get("device") is not None:
            kwargs = kwargs | {"device": "cpu"}
        if func is torch.Tensor.to:
            args = ["cpu" if isinstance(x, str | torch.device) else x for x in args]
        return func(*args, **(kwargs or {}))


@contextmanager
def as_on_cuda() -> Iterator[None]:
    fused = {"scaled_dot_product_attention": _attention, "dropout": _dropout, "rms_norm": _rms_norm}
    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name, function in fused.items():
            library.impl(name, function, "AutogradCPU")
        for name in _WIDENED:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            library.impl(name, partial(_in_fp32, op), "AutocastCPU")
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False
        stack.enter_context(_OnTheCpu())
        yield


@contextmanager
def without_checkpoints(found: Callable[[], None]) -> Iterator[None]:
    """Let `torch.utils.checkpoint` only call its function: recomputing is up to the task."""

    def reentrant(function: Any, _: bool, *args: Any) -> Any:
        found()
        return function(*args)

    def around_forward(*_: Any, **__: Any) -> Iterator[None]:
        found()
        yield

    generators = [x for x in vars(checkpoint) if x.startswith("_checkpoint_without_reentrant_gen")]
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(checkpoint.CheckpointFunction, "apply", reentrant))
        for name in generators:
            patches.enter_context(mock.patch.object(checkpoint, name, around_forward))
        yield
