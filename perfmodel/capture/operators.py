"""What each of PyTorch's operators asks of a GPU: a matmul, attention, a lookup, or bytes moved."""

import re
from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch

from perfmodel.capture.fakes import name_of, tensors_in
from perfmodel.models.captured import OperatorKind

_NO_KERNEL = re.compile(r"empty|_unsafe_view|_local_scalar|lift_fresh|_assert|^(is|sym)_|^set_$")
# Their arithmetic is not bound by memory traffic, and no curve covers it.
_UNPRICED = re.compile(
    r"fft|linalg_(?!vector_norm)|cholesky|solve|[cp]dist|trilinear|rnn|lstm|gru|sparse|ctc|attention|mm$|^conv_"
)
# Where the two matrices stand among the arguments.
_MATMULS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
_PICKS = ("index", "index_select", "gather", "take")  # they read only what they write
_PUTS = ("index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_", "scatter_add_")
_WRITES = re.compile(r"_like$|^new_|^fill_|^zero_|^nll_loss")  # they read next to nothing


class Work(NamedTuple):
    """A kernel, with its sizes as a `CapturedOperator` lists them."""

    kind: OperatorKind
    sizes: tuple[float, ...]
    wide: bool = False
    for_weights: bool = False  # it is known to make a weight's gradient


@cache
def launches_kernel(op: Any) -> bool:
    is_free = op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler"
    return not (is_free or (op.namespace == "aten" and _NO_KERNEL.search(name_of(op))))


def is_unpriced(op: Any, work: Work) -> bool:
    is_unknown = op.namespace != "aten" or bool(_UNPRICED.search(name_of(op)))
    return is_unknown and work.kind == "elementwise"


def is_matmul(op: Any) -> bool:
    return name_of(op) in (*_MATMULS, "_grouped_mm", "convolution", "convolution_backward")


def works(op: Any, args: Any, kwargs: Any, result: Any) -> Iterator[Work]:
    name = name_of(op) if op.namespace == "aten" else ""
    if name in _MATMULS or name == "_grouped_mm":
        a, b = args[_MATMULS.get(name, 0) :][:2]
        sizes = _grouped(a, b, result) if name == "_grouped_mm" else _product(a, b)
        yield Work("expert" if name == "_grouped_mm" else "dense", sizes, _is_wide(a, b))
    elif name == "convolution":
        yield _convolution(args[0], args[1], result, transposed=args[6])
    elif name == "convolution_backward":
        yield from _convolution_backward(args)
    elif name.startswith("_scaled_dot_product"):
        yield _attention(op, args, kwargs)
    elif name.startswith(("embedding", "_embedding_bag")) and "renorm" not in name:
        yield from _lookup(name, args, result)
    else:
        output = next(tensors_in(result, args))
        kind: OperatorKind = "cast" if name == "_to_copy" else "elementwise"
        kind = "softmax" if "softmax" in name and output.dim() > 3 else kind
        yield Work(kind, (_moved_bytes(name, args, kwargs, result), *output.shape))


def size_bytes(*values: Any) -> int:
    """Return the bytes of some tensors. A broadcast one is read once."""
    return sum(
        prod([size for size, stride in zip(x.shape, x.stride(), strict=True) if stride])
        * x.element_size()
        for x in tensors_in(*values)
    )


def _moved_bytes(name: str, args: Any, kwargs: Any, result: Any) -> int:
    if name in _PICKS:
        return 2 * size_bytes(result) + size_bytes(args[1:])
    if name in _PUTS:
        return 2 * size_bytes(args[1:])
    if name == "copy_" or "out" in kwargs:
        return size_bytes(args, kwargs)
    return size_bytes(result) + (0 if _WRITES.search(name) else size_bytes(args, kwargs))


def _is_wide(*tensors: Any) -> bool:
    return all(x.element_size() >= 4 for x in tensors)


def _product(a: Any, b: Any) -> tuple[float, ...]:
    m, n = a.shape[-2] if a.dim() > 1 else 1, b.shape[-1] if b.dim() > 1 else 1
    return prod(a.shape[:-2]), m, n, a.shape[-1]


def _grouped(a: Any, b: Any, result: Any) -> tuple[float, ...]:
    """The groups share out evenly whichever dimension is not stacked."""
    count = next(x.shape[0] for x in (a, b, result) if x.dim() == 3)
    m, n, k = a.shape[-2], b.shape[-1], a.shape[-1]
    if a.dim() == b.dim():
        return count, m, n, k / count if a.dim() == 2 else k
    return (count, m / count, n, k) if a.dim() == 2 else (count, m, n / count, k)


def _convolution(x: Any, weight: Any, output: Any, transposed: bool) -> Work:
    """It is the matmul of each place's window with the filters."""
    places, filters, window = x if transposed else output, weight.shape[0], prod(weight.shape[1:])
    m = places.numel() // max(places.shape[1], 1)
    sizes = (1, m, window, filters) if transposed else (1, m, filters, window)
    kind: OperatorKind = "convolution" if prod(weight.shape[2:]) > 1 else "dense"
    return Work(kind, sizes, _is_wide(x, weight))


def _convolution_backward(args: Any) -> Iterator[Work]:
    gradient, x, weight = args[:3]
    forward, (for_input, for_weight, for_bias) = (
        _convolution(x, weight, gradient, transposed=args[7]),
        args[10],
    )
    count, m, n, k = forward.sizes
    if for_input:
        yield forward._replace(sizes=(count, m, k, n))
    if for_weight:
        yield forward._replace(sizes=(count, k, n, m), for_weights=True)
    if for_bias:
        yield Work("elementwise", (size_bytes(gradient), gradient.shape[1]), for_weights=True)


def _attention(op: Any, args: Any, kwargs: Any) -> Work:
    given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
    (batch, heads, queries, qk_dim), value = given["query"].shape, given["value"]
    sizes = batch, queries, value.shape[2], heads, value.shape[1], qk_dim, value.shape[3]
    is_causal = given.get("is_causal") and queries <= value.shape[2]
    return Work("causal_attention" if is_causal else "attention", sizes, _is_wide(value))


def _lookup(name: str, args: Any, result: Any) -> Iterator[Work]:
    rows, backward = args[0], "backward" in name
    yield Work("lookup", (args[1].numel(), rows.shape[-1] * rows.element_size()), False, backward)
    if backward:  # the gradient is a whole table, which starts as zeros
        yield Work("elementwise", (size_bytes(result), *result.shape), for_weights=True)
