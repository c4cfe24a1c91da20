"""Forward and backward time of PyTorch's fused attention kernels."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from harness import CARD, GPU, Row, device_time, run
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

COLUMNS = (
    "gpu kernel phase dtype kv_dtype batch seq_len heads kv_heads head_dim causal time_us source"
)
BACKENDS = {"fa2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


class Shape(NamedTuple):
    batch: int
    seq_len: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool


SHAPES = [
    *(
        Shape(max(1, 16384 // seq_len), seq_len, heads, kv_heads, head_dim, causal)
        for heads, kv_heads, head_dim in ((32, 8, 128), (32, 32, 64))
        for seq_len in (256, 1024, 2048, 4096, 8192, 32768)
        for causal in (True, False)
    ),
    # One sequence and few heads, as on one rank under tensor parallelism.
    *(
        Shape(1, seq_len, heads, kv_heads, head_dim, True)
        for heads, kv_heads, head_dim in ((4, 1, 128), (8, 1, 128), (12, 12, 128), (4, 4, 64))
        for seq_len in (512, 2048, 4096, 8192, 32768)
    ),
    *(Shape(1, seq_len, 32, 32, 128, True) for seq_len in (512, 2048, 4096, 16384)),
    *(Shape(4, seq_len, 32, 8, 64, True) for seq_len in (512, 4096)),
    *(Shape(2, s, 16, 16, head_dim, True) for head_dim in (80, 96, 256) for s in (2048, 8192)),
    # Vision and speech encoders.
    Shape(128, 197, 16, 16, 64, False),
    Shape(64, 257, 16, 16, 80, False),
    Shape(32, 577, 16, 16, 64, False),
    Shape(8, 1500, 20, 20, 64, False),
]
CASES = [(kernel, shape) for shape in SHAPES for kernel in BACKENDS]


def measure(case: tuple[str, Shape]) -> Iterator[Row]:
    kernel, shape = case

    def activations(heads: int) -> torch.Tensor:
        size = (shape.batch, shape.seq_len, heads, shape.head_dim)
        return torch.randn(size, dtype=torch.bfloat16, device="cuda").transpose(1, 2)

    qkv = [activations(n).requires_grad_() for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
    grad = activations(shape.heads)

    def forward() -> torch.Tensor:
        grouped = shape.kv_heads < shape.heads
        return F.scaled_dot_product_attention(*qkv, is_causal=shape.causal, enable_gqa=grouped)

    row = shape._asdict() | {"gpu": GPU, "kernel": kernel, "dtype": "bf16", "kv_dtype": "bf16"}
    row["source"] = f"{CARD}-attention"
    with sdpa_kernel(BACKENDS[kernel]):
        yield row | {"phase": "prefill", "time_us": device_time(forward) * 1e6}
        out = forward()
        seconds = device_time(lambda: torch.autograd.grad(out, qkv, grad, retain_graph=True))
        yield row | {"phase": "backward", "time_us": seconds * 1e6}


if __name__ == "__main__":
    run("attention", COLUMNS, CASES, measure)
