"""Pooled embedding lookups and in-place row updates in a table far larger than L2."""

from collections.abc import Iterator
from itertools import cycle

import embedding_kernels
import torch
from harness import DTYPES, GPU, Row, device_time, run
from torch.nn import functional as F

COLUMNS = "gpu kernel op rows width dtype row_bytes batch pooling time_us"
TABLE_BYTES = 16 * 2**30
BATCH_AND_POOLING = [(16384, 1), (1048576, 1), (131072, 8), (65536, 32), (16384, 128)]
CASES = [(dtype, size) for dtype in ("fp32", "fp16") for size in (64, 128, 256, 512, 1024)]


def time_kernels(table: torch.Tensor, batch: int, pooling: int) -> Iterator[Row]:
    # Fresh indices for each call, so that no call finds its rows in L2.
    indices = cycle(torch.randint(len(table), (128, batch * pooling), device="cuda").unbind())
    offsets = torch.arange(batch + 1, device="cuda") * pooling
    starts = offsets[:-1]
    grad = torch.randn_like(table[:batch])
    steps = {
        ("torch", "lookup"): lambda: F.embedding_bag(next(indices), table, starts, mode="sum"),
        ("triton", "lookup"): lambda: embedding_kernels.pool_rows(table, next(indices), offsets),
        ("triton", "update"): lambda: embedding_kernels.update_rows(
            table, next(indices), offsets, grad, 0.01
        ),
    }
    if pooling == 1:
        steps["torch", "update"] = lambda: table.index_add_(0, next(indices), grad, alpha=-0.01)
    for (kernel, op), step in steps.items():
        yield {"kernel": kernel, "op": op, "time_us": device_time(step) * 1e6}


def measure(case: tuple[str, int]) -> Iterator[Row]:
    dtype, row_bytes = case
    rows, width = TABLE_BYTES // row_bytes, row_bytes // DTYPES[dtype].itemsize
    table = torch.randn(rows, width, dtype=DTYPES[dtype], device="cuda")
    shape = {"gpu": GPU, "rows": rows, "width": width, "dtype": dtype, "row_bytes": row_bytes}
    for batch, pooling in BATCH_AND_POOLING:
        for row in time_kernels(table, batch, pooling):
            yield shape | row | {"batch": batch, "pooling": pooling}


if __name__ == "__main__":
    embedding_kernels.check()
    run("lookups", COLUMNS, CASES, measure)
