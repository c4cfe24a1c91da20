"""Run operators without computing them.

Weights, and all that follows from them, are fake tensors: they have a shape and no values. Small
tensors that follow from the inputs alone, such as positions and masks, stay real, so that code can
branch on them. What a router picks is made up, and is even.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")
CHOICES = ("topk", "sort", "argmax", "argmin", "max", "min", "multinomial")
_MOST_REAL = {True: 2**16, False: 2**23}  # elements, by whether they are floating-point
_Outline = tuple[tuple[int, ...], tuple[int, ...], Any]  # shape, strides and type


def tensors_in(*values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)
        elif isinstance(value, dict):
            yield from tensors_in(*value.values())


def may_be_real(tensor: Any) -> bool:
    return bool(tensor.numel() <= _MOST_REAL[tensor.dtype.is_floating_point])


@cache
def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


@cache
def _reads_values(op: Any) -> bool:
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags)


class Fakes:
    """The fake tensors of one capture."""

    def __init__(self) -> None:
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.guesses = 0  # values of fake tensors that code has asked for
        # Results, and a view's offset from its base. PyTorch's own cache is several times slower.
        self._known: dict[Hashable, tuple[_Outline, int | None]] = {}

    def empty(self, shape: Any, strides: Any, dtype: Any) -> Any:
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return FakeTensor(self.mode, meta, CPU)

    def like(self, tensor: Any, dtype: Any = None) -> Any:
        return self.empty(tensor.shape, tensor.stride(), dtype or tensor.dtype)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        inputs = list(tensors_in(args, kwargs))
        fakes = sum(isinstance(each, FakeTensor) for each in inputs)
        if not fakes and (op.is_view or _reads_values(op) or op._schema.is_mutable):
            return op(*args, **kwargs)
        if name_of(op) == "_grouped_mm":  # its fake kernel takes only bf16, and its real one more
            return self._grouped_product(*args, **kwargs)
        if _reads_values(op):
            return self._with_values(op, args, kwargs)
        result = self._fake(op, args, kwargs, all_fake=fakes == len(inputs))
        if op._schema.is_mutable or op.is_view:
            return result
        if not fakes and all(map(may_be_real, tensors_in(result))):
            if name_of(op) == "rand" and result.numel() == 1:  # so LayerDrop keeps every layer
                return torch.ones(result.shape, dtype=result.dtype)
            with suppress(RuntimeError, IndexError):  # made-up values may be out of range
                return op(*args, **kwargs)
        if name_of(op) in CHOICES and inputs[0].dim():
            return _evenly_chosen(result, _choices(op, inputs[0], args, kwargs))
        return result

    def _fake(self, op: Any, args: Any, kwargs: Any, all_fake: bool) -> Any:
        key = op, _signature(args), _signature(tuple(kwargs.items()))
        if known := self._known.get(key):
            return self.empty(*known[0]) if known[1] is None else self._view(args[0], *known)
        written = kwargs.get("out", args[0] if args else None)
        if not all_fake:
            args, kwargs = tree_map_only(torch.Tensor, self._as_fake, (args, kwargs))
        with self.mode:
            result = op(*args, **kwargs)
        if op._schema.is_mutable:  # a real tensor that is written to keeps its old values
            return written if result is kwargs.get("out", args[0]) else result
        if isinstance(result, FakeTensor) and not (result.is_complex() or result.is_sparse):
            outline, memory = (
                (result.shape, result.stride(), result.dtype),
                result.untyped_storage(),
            )
            if not any(x.untyped_storage() is memory for x in tensors_in(args)):
                self._known[key] = outline, None
            elif all_fake and args[0].untyped_storage() is memory and args[0].dtype == result.dtype:
                self._known[key] = outline, result.storage_offset() - args[0].storage_offset()
        return result

    def _view(self, base: Any, outline: _Outline, offset: Any) -> Any:
        meta = torch.empty(0, dtype=outline[2], device="meta")
        meta.set_(base.untyped_storage(), base.storage_offset() + offset, *outline[:2])
        return FakeTensor(self.mode, meta, CPU)

    def _grouped_product(self, a: Any, b: Any, offs: Any = None, *_: Any, **__: Any) -> Any:
        stacked = () if a.dim() != b.dim() else (len(a if offs is None else offs),)
        outline = torch.empty(*stacked, a.shape[-2], b.shape[-1], device="meta")
        return self.like(outline, a.dtype)

    def _as_fake(self, tensor: Any) -> Any:
        return tensor if isinstance(tensor, FakeTensor) else self.like(tensor)

    def _with_values(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator whose result, or its shape, depends on values."""
        if name_of(op) == "index":
            picks = [x for index in args[1] for x in self._positions(index)]
            return self._fake(op, (args[0], picks), kwargs, all_fake=False)
        if name_of(op) == "masked_select":
            mask = args[1].expand(torch.broadcast_shapes(args[0].shape, args[1].shape))
            return self.empty((len(self._positions(mask)[0]),), (1,), args[0].dtype)
        self.guesses += 1
        if name_of(op) == "_local_scalar_dense":
            return torch.tensor(args[0].dtype != torch.bool, dtype=args[0].dtype).item()
        args, kwargs = tree_map_only(FakeTensor, _ones, (args, kwargs))
        return op(*args, **kwargs)

    def _positions(self, index: Any) -> list[Any]:
        """Return a mask as the positions that it picks: all, if it is fake."""
        if index is None or index.dtype != torch.bool:
            return [index]
        if not isinstance(index, FakeTensor):
            return list(index.nonzero().unbind(1))
        self.guesses += 1
        return [self.empty((index.numel(),), (1,), torch.int64)] * index.dim()


def _ones(tensor: Any) -> Any:
    return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(each) for each in value])
    return type(value), value


def _choices(op: Any, scores: Any, args: Any, kwargs: Any) -> int:
    """Return how many things an operator chooses from."""
    names = [argument.name for argument in op._schema.arguments]
    dim = (dict(zip(names, args, strict=False)) | kwargs).get("dim")
    return max(int(scores.shape[-1 if dim is None else dim]), 1)


def _evenly_chosen(result: Any, choices: int) -> Any:
    def in_turn(tensor: Any) -> Any:
        if tensor.dtype != torch.int64 or not tensor.dim() or not may_be_real(tensor):
            return tensor
        return (torch.arange(tensor.numel()) % choices).view(tensor.shape)

    return tree_map_only(torch.Tensor, in_turn, result)
