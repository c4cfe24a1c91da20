"""Measure perfmodel's speed beside llm-analysis 0.2.2, and print a Markdown table.

Times are CPU time on one core and the least of a few runs, unless a row says otherwise.
"""

import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import perfmodel as pm
from perfmodel.explore.batch import BATCH_ROWS, batching, broken
from perfmodel.tasks.case import Case

ROOT = Path(__file__).parent.parent
PEER = ROOT / ".venv-peer"

Row = tuple[str, str, str]  # what, measured, target

GPT3 = {"seq_len": 2048, "global_batch": 1536}
DEEPSEEK = {"seq_len": 4096, "global_batch": 15360, "precision": "fp8"}
BATCHED = {"seq_len": 2048, "global_batch": 12288, "zero": 1, "sequence_parallel": True}
LAYOUTS = {
    "tp": [1, 2, 4, 8],
    "pp": [2, 4, 8, 16],
    "cp": [1, 2],
    "vpp": [1, 2, 3],
    "micro_batch": [1, 2, 3],
}


def cpu_s(work: Callable[[], object], runs: int = 3) -> float:
    times_s = []
    for _ in range(runs):
        start_s = time.process_time()
        work()
        times_s.append(time.process_time() - start_s)
    return min(times_s)


def in_new_process(work: Callable[..., object], *args: Any) -> tuple[float, float]:
    """CPU-seconds and peak bytes, with no cache warm."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measured, work, *args).result()


def _measured(work: Callable[..., object], *args: Any) -> tuple[float, float]:
    import pandas  # noqa: F401 (start-up is measured apart)

    time_s = cpu_s(lambda: work(*args), runs=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time_s, peak * (1 if sys.platform == "darwin" else 1024)


def peer_rate() -> float:
    python = PEER / "bin" / "python"
    if not (ready := PEER / ".ready").exists():
        venv.create(PEER, clear=True, with_pip=True)
        # Its other requirements only fetch configs from Hugging Face.
        for wanted in (["fire"], ["--no-deps", "llm-analysis==0.2.2"]):
            subprocess.run([python, "-m", "pip", "install", "-q", *wanted], check=True)
        ready.touch()
    script = ROOT / "benchmarks" / "peer.py"
    return float(subprocess.run([python, script], check=True, capture_output=True).stdout)


def flat_batch(layers: int = 96, batches: int = 1, gpus: int = 1024) -> Callable[[], object]:
    """Distinct legal layouts, with every key a full-length array so that rows share no work."""
    model = pm.load_model({**pm.load_model("gpt3-175b").config, "num_hidden_layers": layers})
    system = pm.load_system({**pm.load_system("a100-1024").given(), "num_devices": gpus})
    case = Case(model, system, pm.load_task(BATCHED))
    sizes = [12 * gpus * batches * n for n in range(1, 60)]
    rows = np.array(list(product(sizes, *LAYOUTS.values()))[:BATCH_ROWS], float)
    case = case.having(dict(zip(["global_batch", *LAYOUTS], rows.T.copy(), strict=True)))

    @batching()
    def work() -> None:
        evaluation = case.having({}).evaluation  # afresh
        assert broken(evaluation.rules())[0].all()
        assert len(evaluation.columns()["step_time_s"]) == BATCH_ROWS

    return work


def engine() -> Iterator[Row]:
    larger = {"layers": {"layers": 960}, "micro-batches": {"batches": 10}, "GPUs": {"gpus": 10240}}
    batches = [flat_batch(**sizes) for sizes in ({}, *larger.values())]
    # In turns, so that a busy moment falls on all alike.
    base_s, *others_s = np.min([[cpu_s(each) for each in batches] for _ in range(8)], axis=0)
    yield "Batched engine, GPT-3, no work shared", against_peer(batches[0], BATCH_ROWS), "100x"
    for what, time_s in zip(larger, others_s, strict=True):
        ratio = time_s / base_s
        yield f"The same with 10 times the {what}", f"{ratio:.2f} times the cost", "under 1.5"


def against_peer(work: Callable[[], object], layouts: int) -> str:
    """The best rate of each, measured in turns."""
    rate, peer = np.max([(layouts / cpu_s(work), peer_rate()) for _ in range(4)], axis=0)
    return f"{rate:,.0f} a second, {rate / peer:,.0f}x the peer's {peer:,.0f}"


def design_space(nic_rates: int) -> dict[str, Any]:
    """57,600 legal points for each rate."""
    return {
        "system.nic_gbps_per_gpu": np.linspace(100, 800, nic_rates),
        "system.gpu.hbm_gbytes_per_s": np.linspace(1000, 4000, 10),
        "system.gpu.scaleup_gbytes_per_s": np.linspace(100, 900, 10),
        "system.num_devices": [512, 1024],
        **{f"task.{key}": values for key, values in LAYOUTS.items()},
    }


def sweeps() -> Iterator[Row]:
    by_name = {"system.gpu": ["a100-sxm-80gb", "h100-sxm", "h200-sxm", "b200"]}
    by_name |= {key: each for key, each in design_space(8).items() if ".gpu." not in key}
    batches = {"task.global_batch": 12288 * np.arange(1, 501)}
    batches |= {f"task.{key}": values for key, values in LAYOUTS.items()}
    for what, over, target in (
        ("288 layouts x 500 batch sizes", batches, "100x"),
        ("576 layouts x 900 settings of three rates", design_space(9), "300x"),
        ("576 layouts x 4 GPUs x 8 NIC rates", by_name, ""),
    ):
        work = partial(pm.sweep, "gpt3-175b", "a100-1024", BATCHED, over)
        valid = work().valid
        assert valid.all()
        yield f"`sweep` to a DataFrame: {what}", against_peer(work, len(valid)), target


def searches() -> Iterator[Row]:
    for configs in (("gpt3-175b", "a100-1024", GPT3), ("deepseek-v3", "h800-2048", DEEPSEEK)):
        count = pm.search(*configs).attrs["candidates"]
        time_s = cpu_s(lambda c=configs: pm.search(*c), runs=2)
        name = f"`search`: {configs[0]} on {configs[1]}, best 1,000 of {count:,}"
        yield name, f"{time_s:.2f} s", "about 2 s"
    for model, system, keys in (
        ("llama3-70b", "h100-8", {"ttft_ms": 500, "tpot_ms": 30}),
        ("deepseek-v3", "h200-64", {"ttft_ms": 2000, "tpot_ms": 50, "weights": "fp8"}),
    ):
        keys = {"model": model, "system": system, "input_len": 2048, "output_len": 256, **keys}
        time_s = cpu_s(lambda k=keys: pm.serve(**k), runs=2)
        yield f"`serve`: {model} on {system}", f"{time_s:.2f} s", "about 2 s"


def replay(count: int) -> None:
    task = {**pm.load_task("llama3-70b-chat").given(), "num_requests": count}
    pm.simulate("llama3-70b", "h100-8", task)


def replays() -> Iterator[Row]:
    (short_s, _), (long_s, peak) = in_new_process(replay, 10**5), in_new_process(replay, 10**6)
    each = f"{long_s:.0f} µs a request, {peak / 1e9:.2f} GB"
    yield "A replay of a million requests", each, "100 µs"
    yield "Against a tenth as many", f"{long_s / short_s:.1f} times the cost", "about 10"
    systems = [{"gpu": gpu, "num_devices": 8} for gpu in ("h100-sxm", "h200-sxm", "b200")]
    load = {"input_len": 2048, "output_len": 256, "request_rate": 50, "ttft_p99_ms": 1000}
    time_s = cpu_s(lambda: pm.serve("llama3-70b", systems, **load), runs=2)
    yield "`serve`: llama3-70b at 50 requests/s, three GPU types", f"{time_s:.1f} s", "about 5 s"


def plan_tables() -> None:
    rng = np.random.default_rng(0)
    sizes = (
        10 ** rng.uniform(2, 7.5, 1000),
        2 ** rng.integers(4, 9, 1000),
        rng.integers(1, 60, 1000),
    )
    tables = [
        {"rows": int(n), "width": int(w), "pooling": int(p)} for n, w, p in zip(*sizes, strict=True)
    ]
    model = {"type": "DLRM", "dense_features": 13, "bottom_mlp": [128], "top_mlp": [1024, 1]}
    model |= {"interaction": "concat", "tables": tables}
    _ = pm.simulate(model, "zionex_128", {"global_batch": 65536}).table_plan


def planning() -> Iterator[Row]:
    yield "A plan of 1,000 tables on 128 GPUs", f"{in_new_process(plan_tables)[0]:.2f} s", "1 s"


def single_runs() -> Iterator[Row]:
    llama = "llama3-70b", "h100-512", "llama3-70b-pretrain"
    for configs in (llama, ("deepseek-v3", "h800-2048", "deepseek-v3-pretrain")):
        time_s = cpu_s(lambda c=configs: pm.simulate(*c), runs=20)
        yield f"One `simulate`: {configs[0]}", f"{time_s * 1e3:.1f} ms", "about 10 ms"
    flags = [word for pair in zip(("-m", "-s", "-t"), llama, strict=True) for word in pair]
    command = [Path(sys.executable).with_name("perfmodel"), "run", *flags, "--no-figures"]
    times_s = []
    for _ in range(3):
        start_s = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times_s.append(time.perf_counter() - start_s)
    yield "`perfmodel run --no-figures`, wall time", f"{min(times_s):.2f} s", "about 1 s"


def stream(nic_rates: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "sweep.parquet")
        pm.sweep_to_file("gpt3-175b", "a100-1024", BATCHED, design_space(nic_rates), out)


def streaming() -> Iterator[Row]:
    (short_s, _), (long_s, peak) = in_new_process(stream, 18), in_new_process(stream, 180)
    yield "10,368,000 points to Parquet", f"{long_s:.1f} s, {peak / 1e9:.2f} GB", "under 1 GB"
    yield "Against a tenth as many", f"{long_s / short_s:.1f} times the cost", "about 10"


def on_fabric(gpus: int, network: dict[str, Any]) -> None:
    system = {"gpu": "h100-sxm", "num_devices": gpus, "network": network}
    task = {"seq_len": 8192, "global_batch": gpus, "tp": 4, "pp": 4, "cp": 2, "zero": 1}
    pm.simulate("llama3-70b", system, task)


def fabrics() -> Iterator[Row]:
    small_s, large_s = (cpu_s(lambda n=gpus: on_fabric(n, {}), runs=20) for gpus in (512, 131072))
    yield "131,072 GPUs against 512", f"{large_s / small_s:.2f} times the cost", "about 1"
    time_s, peak = in_new_process(on_fabric, 4096, {"degraded": {"nic3": 0.5}})
    yield "An edited graph of 4,096 GPUs", f"{time_s:.2f} s, {peak / 1e9:.2f} GB", "5 s, 1 GB"


def main() -> None:
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, NumPy {np.__version__}\n"
    )
    print("| what | measured | target |\n|---|---|---|")
    # A new process starts from its parent's peak memory, so these are measured first.
    large = [*streaming(), *fabrics(), *replays(), *planning()]
    for rows in (engine(), sweeps(), searches(), single_runs(), large):
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
