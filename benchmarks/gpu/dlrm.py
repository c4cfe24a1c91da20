"""One-GPU DLRM inference and SGD training, with all tables in one EmbeddingBag."""

from collections.abc import Iterator
from itertools import cycle, pairwise
from typing import NamedTuple

import torch
from embedding_kernels import update_rows
from harness import DTYPES, Row, graphed, run, step_row, wall_time
from torch import Tensor, nn
from torch.nn import functional as F

COLUMNS = """id family scored source year framework mode model dense_features bottom_mlp top_mlp
interaction cross_layers cross_rank num_tables embedding_dim total_rows lookups_per_sample
table_rows table_lookups embedding_dtype gpu system num_gpus gpus_per_node nic_gbps_per_gpu
precision optimizer sharding compiled global_batch local_batch samples_per_s step_time_s assumed
note"""
# Criteo 1TB at frequency threshold 15, and the bag sizes of MLPerf's multi-hot Criteo.
TABLE_ROWS = (
    7912889, 33823, 17139, 7339, 20046, 4, 7105, 1382, 63, 5554114, 582469, 245828, 11,
    2209, 10667, 104, 4, 968, 15, 8165896, 2675940, 7156453, 302516, 12022, 97, 35,
)  # fmt: skip
MULTI_HOT = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
TABLES, WIDTH, DENSE_FEATURES = len(TABLE_ROWS), 128, 13
BOTTOM_MLP, TOP_MLP = (512, 256, 128), (1024, 1024, 512, 256, 1)
CROSS_LAYERS, CROSS_RANK = 3, 512
LEARNING_RATE = 0.01


class Case(NamedTuple):
    mode: str
    precision: str
    interaction: str
    multi_hot: bool
    batch: int
    compiled: bool


CASES = [
    *(
        Case(mode, precision, interaction, multi_hot, batch, compiled)
        for mode, precision in (("infer", "fp16"), ("train", "bf16"))
        for interaction, multi_hot in (("dot", False), ("dcnv2", True))
        for batch in (2048, 16384, 65536)
        for compiled in (False, True)
    ),
    *(
        Case(mode, precision, interaction, multi_hot, 32768, True)
        for mode, half in (("infer", "fp16"), ("train", "bf16"))
        for precision, interaction, multi_hot in (
            (half, "dot", True),
            (half, "dcnv2", False),
            ("tf32", "dot", False),
        )
    ),
]


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(m for i, o in pairwise(widths) for m in (nn.Linear(i, o), nn.ReLU())))


class Dot(nn.Module):
    """Pairwise dot products beside the dense vector; one diagonal term pads 479 to 480."""

    width = WIDTH + TABLES * (TABLES + 1) // 2 + 1

    def __init__(self) -> None:
        super().__init__()
        row, column = torch.tril_indices(TABLES + 1, TABLES + 1, -1)
        self.pairs = F.pad(row * (TABLES + 1) + column, (0, 1))

    def forward(self, features: Tensor) -> Tensor:
        products = (features @ features.mT).flatten(1).index_select(1, self.pairs)
        return torch.cat([features[:, 0], products], 1)


class Cross(nn.Module):
    """The low-rank cross network of DCNv2."""

    width = (TABLES + 1) * WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(self.width, CROSS_RANK, bias=False), nn.Linear(CROSS_RANK, self.width)
            )
            for _ in range(CROSS_LAYERS)
        )

    def forward(self, features: Tensor) -> Tensor:
        x = first = features.flatten(1)
        for layer in self.layers:
            x = first * layer(x) + x
        return x


class DenseLayers(nn.Module):
    def __init__(self, interaction: Dot | Cross) -> None:
        super().__init__()
        self.bottom = mlp(DENSE_FEATURES, *BOTTOM_MLP)
        self.interaction = interaction
        self.top = mlp(interaction.width, *TOP_MLP)[:-1]

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        bottom = self.bottom(dense)[:, None]
        sparse = pooled.view(-1, TABLES, WIDTH).to(bottom.dtype)
        return self.top(self.interaction(torch.cat([bottom, sparse], 1)))


def random_indices(batch: int, lookups: tuple[int, ...]) -> Tensor:
    """Uniform rows of the stacked tables, sample by sample."""
    bags = [
        torch.randint(rows, (batch, count)) + sum(TABLE_ROWS[:table])
        for table, (rows, count) in enumerate(zip(TABLE_ROWS, lookups, strict=True))
    ]
    return torch.cat(bags, 1).flatten()


def time_step(case: Case, lookups: tuple[int, ...], dtype: torch.dtype) -> float:
    torch.backends.cuda.matmul.allow_tf32 = case.precision == "tf32"
    with torch.device("cuda"):
        model = DenseLayers(Dot() if case.interaction == "dot" else Cross()).to(dtype)
        table = torch.empty(sum(TABLE_ROWS), WIDTH, dtype=dtype).normal_(std=0.05)
        dense = torch.randn(case.batch, DENSE_FEATURES, dtype=dtype)
        labels = torch.rand(case.batch, 1).round()
        batches = cycle([random_indices(case.batch, lookups) for _ in range(16)])
        offsets = F.pad(torch.tensor(lookups).repeat(case.batch).cumsum(0), (1, 0))
    indices = next(batches).clone()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)

    def lookup() -> Tensor:
        return F.embedding_bag(indices, table, offsets[:-1], mode="sum")

    def train() -> None:
        optimizer.zero_grad()
        pooled = lookup().requires_grad_()
        with torch.autocast("cuda", torch.bfloat16, case.precision == "bf16", cache_enabled=False):
            loss = F.binary_cross_entropy_with_logits(model(dense, pooled), labels)
        loss.backward()
        optimizer.step()
        update_rows(table, indices, offsets, pooled.grad, LEARNING_RATE)

    body = train if case.mode == "train" else lambda: model(dense, lookup()).sigmoid()
    with torch.set_grad_enabled(case.mode == "train"):
        step = graphed(body) if case.compiled else body
        return wall_time(lambda: (indices.copy_(next(batches)), step()), min_seconds=0.4)


def measure(case: Case) -> Iterator[Row]:
    lookups = MULTI_HOT if case.multi_hot else (1,) * TABLES
    storage = "fp16" if case.precision == "fp16" else "fp32"
    cross = case.interaction == "dcnv2"
    yield step_row(
        "dlrm",
        case.batch,
        time_step(case, lookups, DTYPES[storage]),
        mode=case.mode,
        model=f"{'dcnv2' if cross else 'dlrm'}-criteo-t15{'-multihot' if case.multi_hot else ''}",
        dense_features=DENSE_FEATURES,
        bottom_mlp=BOTTOM_MLP,
        top_mlp=TOP_MLP,
        interaction=case.interaction,
        cross_layers=CROSS_LAYERS if cross else "",
        cross_rank=CROSS_RANK if cross else "",
        num_tables=TABLES,
        embedding_dim=WIDTH,
        total_rows=sum(TABLE_ROWS),
        lookups_per_sample=sum(lookups),
        table_rows=TABLE_ROWS,
        table_lookups=lookups,
        embedding_dtype=storage,
        precision=case.precision,
        optimizer="sgd" if case.mode == "train" else "",
        sharding="none",
        compiled=case.compiled,
        note="CUDA graph of the eager kernels; no fusion" if case.compiled else "",
    )


if __name__ == "__main__":
    run("dlrm", COLUMNS, CASES, measure)
