"""Peak memory, kernels and time of whole training steps of Hugging Face models."""

import re

import torch
from harness import CARD, Row, command_line, wall_time
from jobs import Job, Training, chrome_trace, write_runs
from torch.profiler import ProfilerActivity, profile

GIB = 2**30
KERNEL_KINDS = {  # a kernel is of the first kind that its name matches
    "attention": "flash|sdpa|fmha|cudnn",
    "matmul": "nvjet|gemm|cutlass|cublas",
    "update": "multi_tensor_apply|lpnorm_cleanup",
    "other": "",
}
JOBS = [
    *(Job("llama3.2-1b", recipe, 2048, 1) for recipe in ("bf16", "amp")),
    Job("llama3.2-1b", "bf16", 8192, 1, recompute=True),
    Job("llama3.2-1b", "bf16", 512, 8, passes=2),
    Job("llama3.2-1b", "lora-qv", 1024, 4, passes=2),
    Job("llama3.1-8b", "bf16", 512, 1, recompute=True),
    Job("llama3.1-8b", "lora", 2048, 1, recompute=True),
    Job("llama3.1-8b", "lora", 1024, 2),
    Job("qwen3-8b", "lora", 4096, 1, recompute=True),
    Job("qwen3-8b", "bf16", 4096, 1),
    Job("phi3-mini", "bf16", 2048, 2),
    Job("olmoe-1b-7b", "bf16", 2048, 1),
    *(Job("gpt2", recipe, 1024, 8) for recipe in ("bf16", "amp")),
    Job("bert-base", "amp", 512, 32),
    Job("bert-base", "bf16", 128, 64),
    *(Job("vit-b16", "amp", 0, 128, recompute=on) for on in (False, True)),
    *(Job("gemma2-2b", recipe, 2048, 1) for recipe in ("bf16", "amp")),
    Job("gemma2-2b", "lora", 2048, 2, recompute=True),
    *(Job("small-moe", recipe, 2048, 4) for recipe in ("bf16", "amp")),
    Job("small-moe", "bf16", 4096, 4, passes=2, recompute=True),
    *(Job("qwen3-0.6b", recipe, 2048, 4) for recipe in ("bf16", "amp")),
    Job("qwen3-0.6b", "amp", 4096, 2, passes=2, recompute=True),
    Job("qwen3-0.6b", "bf16", 256, 1),
    Job("llama3.2-1b", "amp", 256, 1),
    Job("llama3.2-1b", "amp", 1024, 4, passes=4),
    Job("llama3.2-1b", "amp", 4096, 2, recompute=True),
    Job("phi3-mini", "amp", 2048, 1, recompute=True),
    Job("phi3-mini", "lora", 4096, 1),
    Job("gpt2", "amp", 1024, 16, passes=2, recompute=True),
    Job("bert-base", "amp", 512, 64, recompute=True),
]
NEAR_THE_LIMIT = {  # of each card's memory, on both sides
    "h100": [
        *(Job("llama3.2-1b", "bf16", 2048, batch) for batch in (10, 11, 12)),
        *(Job("llama3.1-8b", "bf16", seq_len, 1) for seq_len in (3584, 4096)),
        Job("llama3.1-8b", "bf16", 2048, 1, passes=2),
        *(Job("llama3.1-8b", "lora", 1024, batch) for batch in (6, 7, 8)),
        *(Job("qwen3-0.6b", "amp", 4096, batch, recompute=True) for batch in (8, 9)),
    ],
    "h200": [
        *(Job("llama3.2-1b", "bf16", 2048, batch) for batch in (19, 20, 21)),
        *(Job("llama3.1-8b", "amp", seq_len, 1) for seq_len in (2048, 3584)),
        *(Job("llama3.1-8b", "lora", 1024, batch) for batch in (13, 14, 15)),
        *(Job("qwen3-0.6b", "amp", 4096, batch, recompute=True) for batch in (15, 17)),
    ],
}


def memory(training: Training) -> Row:
    """Return the peaks since the process began, and what is held between and within steps."""
    free, total = torch.cuda.mem_get_info()
    resident = torch.cuda.memory_allocated()
    figures = {
        "peak_mem_gib": torch.cuda.max_memory_allocated() / GIB,
        "mem_kind": "allocated",
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "allocator_retries": torch.cuda.memory_stats()["num_alloc_retries"],
        "total_bytes": total,
        "non_torch_bytes": total - free - torch.cuda.memory_reserved(),
        "resident_bytes": resident,
    }
    loss = training.forward()
    figures["forward_bytes"] = torch.cuda.memory_allocated() - resident
    del loss
    return figures


def kernels(training: Training) -> Row:
    """Return the count and the summed seconds of one step's kernels, by kind."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        training.step()
        torch.cuda.synchronize()
    counts = dict.fromkeys([*KERNEL_KINDS, "gpu_memcpy", "gpu_memset"], 0)
    micros = dict.fromkeys(counts, 0.0)
    for event in chrome_trace(profiler)["traceEvents"]:
        kind = event.get("cat")
        if kind == "kernel":
            kind = next(k for k, words in KERNEL_KINDS.items() if re.search(words, event["name"]))
        if kind in counts:
            counts[kind] += 1
            micros[kind] += event["dur"]
    return {"kernels": counts, "kernel_s": {k: round(us / 1e6, 6) for k, us in micros.items()}}


def measure(job: Job) -> Row:
    training = Training(job)
    seconds = wall_time(training.step, min_steps=3)
    return {"step_time_s": round(seconds, 6), "oom": False} | memory(training) | kernels(training)


if __name__ == "__main__":
    out, jobs = command_line("steps", JOBS + NEAR_THE_LIMIT.get(CARD, []))
    write_runs(out / f"{CARD}_steps.jsonl", jobs, measure)
