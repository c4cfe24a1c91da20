"""Triton kernels over bags of table rows: bag i is indices[offsets[i] : offsets[i + 1]]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ELEMENTS_PER_PROGRAM = 1024


@triton.jit
def _visit(table, indices, offsets, pooled, scale, WIDTH: tl.constexpr, BAGS: tl.constexpr,
           UPDATE: tl.constexpr):  # fmt: skip
    bag = tl.program_id(0).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    column = tl.arange(0, WIDTH)[None, :]
    start = tl.load(offsets + bag)
    length = tl.load(offsets + bag + 1) - start
    slots = pooled + bag[:, None] * WIDTH + column
    if UPDATE:
        value = (tl.load(slots).to(tl.float32) * scale).to(table.dtype.element_ty)
    else:
        value = tl.zeros((BAGS, WIDTH), tl.float32)
    for i in range(tl.max(length)):
        live = i < length
        row = table + tl.load(indices + start + i, live, 0)[:, None] * WIDTH + column
        if UPDATE:
            tl.atomic_add(row, value, live[:, None], sem="relaxed")
        else:
            value += tl.load(row, live[:, None], 0).to(tl.float32)
    if not UPDATE:
        tl.store(slots, value)


def _launch(
    table: Tensor, indices: Tensor, offsets: Tensor, pooled: Tensor, scale: float, update: bool
) -> None:
    width = table.shape[1]
    bags = ELEMENTS_PER_PROGRAM // width
    if len(pooled) % bags or not pooled.is_contiguous():
        raise ValueError(f"need contiguous bags in multiples of {bags}")
    _visit[(len(pooled) // bags,)](table, indices, offsets, pooled, scale, width, bags, update)


def pool_rows(table: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """Sum the rows of each bag."""
    pooled = table.new_empty(len(offsets) - 1, table.shape[1])
    _launch(table, indices, offsets, pooled, 1.0, update=False)
    return pooled


def update_rows(table: Tensor, indices: Tensor, offsets: Tensor, grad: Tensor, lr: float) -> None:
    """Apply SGD in place: subtract lr times a bag's gradient from each of its rows."""
    _launch(table, indices, offsets, grad, -lr, update=True)


def check() -> None:
    """Compare both kernels with PyTorch on ragged bags that share rows."""
    with torch.device("cuda"):
        table, grad = torch.randn(100, 128), torch.randn(64, 128)
        lengths = torch.randint(1, 9, (64,))
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        indices = torch.randint(100, (int(offsets[-1]),))
    pooled = torch.nn.functional.embedding_bag(indices, table, offsets[:-1], mode="sum")
    torch.testing.assert_close(pool_rows(table, indices, offsets), pooled)
    updated = table.index_add(0, indices, grad.repeat_interleave(lengths, 0), alpha=-0.1)
    update_rows(table, indices, offsets, grad, 0.1)
    torch.testing.assert_close(table, updated)
