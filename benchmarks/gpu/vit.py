"""Vision transformer training and inference steps."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from harness import DTYPES, Row, graphed, run, step_row, wall_time
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

COLUMNS = """id family scored source year framework mode model layers hidden heads ffn mlp patch
image_size seq_len gpu num_gpus gpus_per_node nic_gbps_per_gpu precision global_batch local_batch
micro_batch zero recompute attention compiled samples_per_s step_time_s assumed note"""
CLASSES = 1000


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    ffn: int
    patch: int


SHAPES = {
    "vit-b16": Shape(12, 768, 12, 3072, 16),
    "vit-l16": Shape(24, 1024, 16, 4096, 16),
    "vit-h14": Shape(32, 1280, 16, 5120, 14),
    "vit-g14": Shape(40, 1408, 16, 6144, 14),
}


class Case(NamedTuple):
    mode: str
    model: str
    batch: int
    precision: str = "bf16"
    attention: str = "fused"
    compiled: bool = False
    image_size: int = 224


LARGE_BATCH = {"vit-b16": 256, "vit-l16": 128, "vit-h14": 64, "vit-g14": 64}
CASES = [
    *(Case("infer", model, batch, "fp16") for model in SHAPES for batch in (1, 32, 256)),
    *(Case("infer", model, 128, "fp16", "unfused") for model in SHAPES),
    Case("infer", "vit-b16", 8, "fp16", "unfused"),
    *(Case("infer", "vit-l16", 32, "fp16", kind, image_size=384) for kind in ("fused", "unfused")),
    *(Case("infer", m, 64, p, "unfused") for m in ("vit-b16", "vit-l16") for p in ("tf32", "fp32")),
    *(Case("train", model, batch) for model, big in LARGE_BATCH.items() for batch in (8, big)),
    Case("train", "vit-b16", 64),
    Case("train", "vit-l16", 32, image_size=384),
    *(Case("train", model, big // 2, attention="unfused") for model, big in LARGE_BATCH.items()),
    Case("train", "vit-b16", 128, "tf32", "unfused"),
    *(Case("infer", m, b, "fp16", compiled=True) for m in ("vit-b16", "vit-h14") for b in (1, 256)),
    *(Case("train", model, big, compiled=True) for model, big in LARGE_BATCH.items()),
    Case("train", "vit-l16", 8, compiled=True),
]


class Block(nn.Module):
    def __init__(self, shape: Shape, fused: bool) -> None:
        super().__init__()
        self.heads, self.fused = shape.heads, fused
        self.norm = nn.LayerNorm(shape.hidden)
        self.qkv = nn.Linear(shape.hidden, 3 * shape.hidden)
        self.out = nn.Linear(shape.hidden, shape.hidden)
        self.mlp = nn.Sequential(
            nn.LayerNorm(shape.hidden),
            nn.Linear(shape.hidden, shape.ffn),
            nn.GELU(),
            nn.Linear(shape.ffn, shape.hidden),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ViT(nn.Module):
    def __init__(self, shape: Shape, seq_len: int, fused: bool) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, shape.hidden, shape.patch, shape.patch)
        self.token = nn.Parameter(torch.randn(1, 1, shape.hidden))
        self.positions = nn.Parameter(torch.randn(seq_len, shape.hidden))
        self.blocks = nn.Sequential(*(Block(shape, fused) for _ in range(shape.layers)))
        self.head = nn.Sequential(nn.LayerNorm(shape.hidden), nn.Linear(shape.hidden, CLASSES))

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).mT
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
        return self.head(self.blocks(x)[:, 0])


def measure(case: Case) -> Iterator[Row]:
    shape, training = SHAPES[case.model], case.mode == "train"
    seq_len = (case.image_size // shape.patch) ** 2 + 1
    dtype = torch.float32 if training else DTYPES[case.precision]
    torch.backends.cuda.matmul.allow_tf32 = case.precision == "tf32"
    torch.backends.cudnn.allow_tf32 = case.precision == "tf32"
    with torch.device("cuda"):
        model = ViT(shape, seq_len, case.attention == "fused").to(dtype)
        images = torch.randn(case.batch, 3, case.image_size, case.image_size, dtype=dtype)
        labels = torch.randint(CLASSES, (case.batch,))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=case.compiled)

    def train() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, case.precision == "bf16", cache_enabled=False):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    step = train if training else lambda: model(images)
    with torch.set_grad_enabled(training), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        if case.compiled:
            torch.compiler.reset()
            for block in model.blocks:
                block.compile(dynamic=False)
        seconds = wall_time(graphed(step) if case.compiled else step)
    values = case._asdict() | shape._asdict()
    if training:
        values |= {"micro_batch": case.batch, "zero": 0, "recompute": "none"}
    note = "torch.compile per block; one CUDA graph" if case.compiled else ""
    yield step_row("vit", seconds=seconds, mlp="gelu", seq_len=seq_len, note=note, **values)


if __name__ == "__main__":
    run("vit", COLUMNS, CASES, measure)
