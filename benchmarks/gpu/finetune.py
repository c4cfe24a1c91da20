"""Step time and peak memory of LoRA, partial and full tuning of transformers' Llama."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from harness import GPU, Row, run, wall_time
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

COLUMNS = """id model gpu precision master_weights grad_dtype attention seq_len micro_batch
recompute lora_rank lora_targets frozen_layers train_head params trainable_params step_time_s
resident_gib peak_allocated_gib peak_reserved_gib"""
SMALL, LARGE = "llama3.2-1b", "llama3-8b"
COMMON = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIGS = {
    SMALL: {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    LARGE: {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
QV = ("q", "v")
ALL = ("q", "k", "v", "o", "gate", "up", "down")
GIB = 2**30


class Case(NamedTuple):
    model: str
    seq_len: int
    micro_batch: int
    recompute: str = "none"
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()
    frozen_layers: int = 0


CASES = [
    *(Case(SMALL, s, b) for s, b in ((512, 1), (2048, 1), (2048, 4), (4096, 2))),
    Case(SMALL, 2048, 4, "full"),
    *(Case(SMALL, 2048, 4, frozen_layers=frozen) for frozen in (8, 12)),
    *(Case(SMALL, 512, 1, "none", 8, targets) for targets in (QV, ALL)),
    *(Case(SMALL, 2048, 4, "none", rank, t) for rank in (8, 64) for t in (QV, ALL)),
    Case(SMALL, 4096, 2, "full", 8, ALL),
    *(Case(LARGE, s, 1, "none", 8, t) for s in (512, 2048, 4096) for t in (QV, ALL)),
    *(Case(LARGE, 2048, 1, "none", 64, targets) for targets in (QV, ALL)),
    Case(LARGE, 512, 8, "none", 8, QV),
    Case(LARGE, 4096, 1, "full", 8, QV),
    Case(LARGE, 4096, 2, "full", 64, ALL),
    *(Case(LARGE, 2048, 2, frozen_layers=frozen) for frozen in (16, 24)),
    Case(LARGE, 2048, 2, "full", frozen_layers=24),
]


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        like = {"device": base.weight.device, "dtype": base.weight.dtype}
        self.base, self.scale = base, 16 / rank
        self.down = nn.Linear(base.in_features, rank, bias=False, **like)
        self.up = nn.Linear(rank, base.out_features, bias=False, **like)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x)) * self.scale


def build(case: Case) -> nn.Module:
    config = LlamaConfig(
        **COMMON,
        **CONFIGS[case.model],
        max_position_embeddings=8192,
        tie_word_embeddings=case.model == SMALL,
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    if case.lora_rank:
        model.requires_grad_(False)
        for layer in model.model.layers:
            for target in case.lora_targets:
                name = f"{target}_proj"
                parent = layer.mlp if hasattr(layer.mlp, name) else layer.self_attn
                setattr(parent, name, LoRA(getattr(parent, name), case.lora_rank))
    if case.frozen_layers:
        model.model.embed_tokens.requires_grad_(False)
        model.model.layers[: case.frozen_layers].requires_grad_(False)
    if case.recompute == "full":
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        model.disable_input_require_grads()  # else the backward pass crosses the frozen layers
    return model.train()


def measure(case: Case) -> Iterator[Row]:
    model = build(case)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-5, fused=True)
    tokens = torch.randint(COMMON["vocab_size"], (case.micro_batch, case.seq_len), device="cuda")

    def step() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        seconds = wall_time(step)
    yield case._asdict() | {
        "gpu": GPU,
        "precision": "bf16",
        "master_weights": False,
        "grad_dtype": "bf16",
        "attention": "flash2",
        "train_head": model.lm_head.weight.requires_grad,
        "params": sum(weight.numel() for weight in model.parameters()),
        "trainable_params": sum(weight.numel() for weight in trainable),
        "step_time_s": seconds,
        "resident_gib": torch.cuda.memory_allocated() / GIB,
        "peak_allocated_gib": torch.cuda.max_memory_allocated() / GIB,
        "peak_reserved_gib": torch.cuda.max_memory_reserved() / GIB,
    }


if __name__ == "__main__":
    run("finetune", COLUMNS, CASES, measure)
