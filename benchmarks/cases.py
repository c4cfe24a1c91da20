"""Work that any release can do, through the public interface alone.

`python cases.py NAME` prints its least CPU-seconds, its rows and its peak bytes. With `--turns` it
does so again for each line that it reads, which is how speed.py runs two commits in turns.
"""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import perfmodel as pm

GPT3 = {"seq_len": 2048, "global_batch": 1536}
DEEPSEEK = {"seq_len": 4096, "global_batch": 15360, "precision": "fp8"}
BATCHED = {"seq_len": 2048, "global_batch": 12288, "zero": 1, "sequence_parallel": True}
FEW_LAYOUTS = {"task.tp": [1, 2, 4, 8], "task.pp": [2, 4, 8, 16], "task.micro_batch": [1, 2, 3]}
LAYOUTS = {
    "task.tp": [1, 2, 4, 8],
    "task.pp": [2, 4, 8, 16],
    "task.cp": [1, 2],
    "task.vpp": [1, 2, 3],
    "task.micro_batch": [1, 2, 3],
}
GPUS = ["a100-sxm-80gb", "h100-sxm", "h200-sxm", "b200"]
EIGHT_GPUS = {"system.gpu": [*GPUS, "a100-sxm-40gb", "h800-sxm", "gh200", "b300"]}
SIZES = {
    "model.num_hidden_layers": range(32, 272, 16),
    "model.hidden_size": range(6144, 21504, 1536),
}
DESIGNS = {
    "system.gpu.hbm_gib": [48, 64, 80, 141, 192],
    "system.nic_gbps_per_gpu": [25, 50, 100, 200, 300, 400, 600, 800],
}
RATES = {
    "system.nic_gbps_per_gpu": np.linspace(100, 800, 10),
    "system.gpu.hbm_gbytes_per_s": np.linspace(1000, 4000, 10),
}
RECOMMENDERS = {
    "model.embedding_dim": [64, 128, 192, 256],
    "model.cross_rank": range(128, 3328, 128),
    "task.global_batch": [16384, 32768, 65536, 131072, 262144],
}
DIFFUSERS = {
    "model.num_layers": range(12, 52, 4),
    "model.num_attention_heads": range(8, 48, 4),
    "task.image_size": [128, 256, 512, 768, 1024],
}
H100S = {"gpu": "h100-sxm", "num_devices": 64}
REQUESTS = {"input_len": 2048, "output_len": 256}
AGENTS = {"weights": "fp8", "input_len": 12000, "prefix_hit_rate": 0.75, "output_len": 400}
AGENTS |= {"turns": 20, "turn_input_len": 1900, "think_time_s": 10}
GRPO = {"type": "rl", "samples_per_step": 3840, "samples_per_prompt": 16, "input_len": 200}
GRPO |= {"output_len": 4000, "max_output_len": 16384, "reference": True, "max_staleness": 1}
GRPO |= {"train": {"global_batch": 960}}
_ENOUGH_S, _TURN_S, _MOST_RUNS = 1.0, 0.05, 50


def design_space(nic_rates: int) -> dict[str, Any]:
    """57,600 legal points for each rate."""
    return {
        "system.nic_gbps_per_gpu": np.linspace(100, 800, nic_rates),
        "system.gpu.hbm_gbytes_per_s": np.linspace(1000, 4000, 10),
        "system.gpu.scaleup_gbytes_per_s": np.linspace(100, 900, 10),
        "system.num_devices": [512, 1024],
        **LAYOUTS,
    }


def agents(count: int, router: str = "sticky") -> dict[str, Any]:
    """For 32 H100s."""
    load = {"request_rate": 10, "num_requests": count, "router": router}
    return {**AGENTS, **load, "tp": 4, "kv_offload_gib": 500}


def routed_requests() -> pd.DataFrame:
    system = {"gpu": "h100-sxm", "num_devices": 32}
    return pm.simulate("llama3.1-70b", system, agents(50_000, "cache_aware")).requests


def sweep(over: dict[str, Any]) -> Callable[[], object]:
    return partial(pm.sweep, "gpt3-175b", "a100-1024", BATCHED, over)


CASES: dict[str, Callable[[], object]] = {
    "batches": sweep({"task.global_batch": 12288 * np.arange(1, 501), **LAYOUTS}),
    "rates": sweep(design_space(9)),
    "gpus": sweep(
        {"system.gpu": GPUS} | {key: x for key, x in design_space(8).items() if ".gpu." not in key}
    ),
    "sizes": sweep(SIZES | EIGHT_GPUS | FEW_LAYOUTS),
    "layouts first": sweep(FEW_LAYOUTS | EIGHT_GPUS | SIZES),
    "recommenders": partial(
        pm.sweep, "dlrm-dcnv2", H100S, "dlrm-dcnv2-pretrain", RECOMMENDERS | RATES
    ),
    "diffusion": partial(pm.sweep, "dit-xl-2", H100S, "dit-pretrain", DIFFUSERS | RATES),
    "designs": partial(
        pm.sweep,
        "llama3-70b",
        H100S,
        {"seq_len": 8192, "global_batch": 128},
        DESIGNS,
        best="time",
    ),
    "search dense": partial(pm.search, "gpt3-175b", "a100-1024", GPT3),
    "search experts": partial(pm.search, "deepseek-v3", "h800-2048", DEEPSEEK),
    "search recommender": partial(
        pm.search,
        "dlrm_a_transformer",
        "zionex_128",
        {"global_batch": 65536},
        cost_model="calibrated",
    ),
    "search large": partial(
        pm.search,
        "deepseek-v3",
        {"gpu": "h100-sxm", "num_devices": 5760},
        {"seq_len": 4096, "global_batch": 46080},
    ),
    "front dense": partial(pm.serve, "llama3-70b", "h100-8", **REQUESTS),
    "front experts": partial(pm.serve, "deepseek-v3", "h200-64", **REQUESTS, weights="fp8"),
    "serve dense": partial(pm.serve, "llama3-70b", "h100-8", **REQUESTS, ttft_ms=500, tpot_ms=30),
    "serve experts": partial(
        pm.serve, "deepseek-v3", "h200-64", **REQUESTS, ttft_ms=2000, tpot_ms=50, weights="fp8"
    ),
    "serve agents": partial(
        pm.serve,
        "llama3.1-70b",
        "h100-8",
        **AGENTS,
        request_rate=5,
        ttft_ms=1000,
        tpot_ms=40,
        whole_nodes=True,
    ),
    "simulate rl": partial(pm.simulate, "qwen3-32b", "h200-64", "qwen3-32b-grpo"),
    "search rl": partial(pm.search, "qwen3-32b", "h200-64", GRPO),
    "cache aware": routed_requests,
    "simulate dense": partial(pm.simulate, "llama3-70b", "h100-512", "llama3-70b-pretrain"),
    "simulate experts": partial(pm.simulate, "deepseek-v3", "h800-2048", "deepseek-v3-pretrain"),
}


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def measured(name: str, enough_s: float) -> str:
    times_s, rows = list[float](), 1
    while sum(times_s) < enough_s and len(times_s) < _MOST_RUNS:
        start_s = time.process_time()
        found = CASES[name]()
        times_s.append(time.process_time() - start_s)
        if isinstance(found, pd.DataFrame):
            rows = len(found)
            assert "valid" not in found or found["valid"].all()
        del found
    return f"{min(times_s)} {rows} {peak_bytes()}"


if __name__ == "__main__":
    if sys.argv[2:] == ["--turns"]:
        for _ in sys.stdin:
            print(measured(sys.argv[1], _TURN_S), flush=True)
    else:
        print(measured(sys.argv[1], _ENOUGH_S))
