"""Measure perfmodel's speed beside llm-analysis 0.2.2, as Markdown tables.

Times are CPU time on one core and the least of a few runs, unless a row says otherwise.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import chain, product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import large_trace
import numpy as np
from cases import BATCHED, LAYOUTS, agents, design_space, peak_bytes

import perfmodel as pm
from perfmodel.explore.batch import BATCH_ROWS, batching, broken
from perfmodel.explore.search.training_candidates import LAYOUT_KEYS
from perfmodel.tasks.case import Case

ROOT = Path(__file__).parent.parent
PEER = ROOT / ".venv-peer"

Row = tuple[str, ...]

COMPARED = {
    "batches": "`sweep`: 288 layouts x 500 batch sizes",
    "rates": "`sweep`: 576 layouts x 900 settings of three rates",
    "gpus": "`sweep`: 576 layouts x 4 GPUs x 8 NIC rates",
    "sizes": "`sweep`: 150 model sizes x 8 GPUs x 48 layouts",
    "layouts first": "The same, with the layouts' keys first",
    "recommenders": "`sweep`: dlrm-dcnv2, 100 sizes x 5 batches x 100 settings of two rates",
    "diffusion": "`sweep`: dit-xl-2, 100 sizes x 5 image sizes x 100 settings of two rates",
    "designs": "`sweep` with `best`: llama3-70b on 64 GPUs, 5 memory sizes x 8 NIC rates",
    "search dense": "`search`: gpt3-175b on a100-1024",
    "search experts": "`search`: deepseek-v3 on h800-2048",
    "search recommender": "`search`: dlrm_a_transformer on zionex_128, calibrated",
    "front dense": "`serve`: llama3-70b on h100-8",
    "serve dense": "The same with latency targets, confirmed by replay",
    "front experts": "`serve`: deepseek-v3 on h200-64",
    "serve experts": "The same with latency targets",
    "simulate dense": "One `simulate`: llama3-70b",
    "simulate experts": "One `simulate`: deepseek-v3",
}
_BESIDE_PEER = "batches", "rates", "gpus", "sizes", "layouts first", "recommenders", "diffusion"
_FEWEST_TURNS, _CASE_S = 3, 8.0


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
    return time_s, peak_bytes()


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
    keys = [key.removeprefix("task.") for key in LAYOUTS]
    case = case.having(dict(zip(["global_batch", *keys], rows.T.copy(), strict=True)))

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
    yield "Batched engine, GPT-3, no work shared", against_peer(batches[0], BATCH_ROWS)
    for what, time_s in zip(larger, others_s, strict=True):
        ratio = time_s / base_s
        yield f"The same with 10 times the {what}", f"{ratio:.2f} times the cost"


def against_peer(work: Callable[[], object], layouts: int) -> str:
    """The best rate of each, measured in turns."""
    rate, peer = np.max([(layouts / cpu_s(work), peer_rate()) for _ in range(4)], axis=0)
    return f"{rate:,.0f} a second, {rate / peer:,.0f}x the peer's {peer:,.0f}"


def in_tree(tree: Path) -> dict[str, Any]:
    """How to start Python on a source tree, whose bytecode is kept as an installed package's is."""
    env = os.environ | {"PYTHONPATH": str(tree), "PYTHONDONTWRITEBYTECODE": ""}
    return {"env": env, "cwd": tree}


def run_python(tree: Path, *words: str | Path) -> str:
    """What a new process prints."""
    return subprocess.check_output([sys.executable, *words], text=True, **in_tree(tree))


def case_figures(tree: Path, name: str) -> list[float]:
    return [*map(float, run_python(tree, ROOT / "benchmarks" / "cases.py", name).split())]


def checked_out(commit: str, folder: Path) -> Path:
    archive = folder / "release.tar"
    subprocess.run(["git", "archive", "-o", archive, commit], check=True, cwd=ROOT)
    shutil.unpack_archive(archive, folder)
    return folder


def duration(time_s: float) -> str:
    return f"{time_s * 1e3:.3g} ms" if time_s < 0.9995 else f"{time_s:.3g} s"


def beside(what: str, times_s: Sequence[float], rate: str = "") -> Row:
    """Return a row with today's time, then any other commit's and today's over it."""
    now_s, *others_s = times_s
    others = (x for s in others_s for x in (duration(s), f"{now_s / s:.2f}"))
    return what, duration(now_s), rate, *others


def in_turns(trees: Sequence[Path], name: str) -> tuple[list[float], float]:
    """Return a case's least time in each tree, and its rows. The turns are short, so that a busy
    moment falls on all alike."""
    words = [sys.executable, ROOT / "benchmarks" / "cases.py", name, "--turns"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        runs = [stack.enter_context(subprocess.Popen(words, **pipes, **in_tree(x))) for x in trees]
        turns, start_s = [], time.perf_counter()
        while len(turns) < _FEWEST_TURNS or time.perf_counter() - start_s < _CASE_S:
            turns.append([])
            for run in runs:
                run.stdin.write("\n")
                turns[-1].append([*map(float, run.stdout.readline().split())])
    times_s, rows, _ = np.min(turns, axis=0).T
    return times_s.tolist(), rows[0]


def cases(trees: Sequence[Path]) -> Iterator[Row]:
    for name, what in COMPARED.items():
        times_s, rows = in_turns(trees, name)
        peer = max(peer_rate() for _ in range(_FEWEST_TURNS)) if name in _BESIDE_PEER else 0
        rate = rows / times_s[0]
        yield beside(what, times_s, f"{rate:,.0f}, {rate / peer:,.0f}x the peer" if peer else "")


def commands(trees: Sequence[Path]) -> Iterator[Row]:
    def wall_s(tree: Path, words: str) -> float:
        start_s = time.perf_counter()
        run_python(tree, "-m", "perfmodel", *words.split())
        return time.perf_counter() - start_s

    job = " -m llama3-70b -s h100-512 -t llama3-70b-pretrain"
    for words, more in (("run --no-figures", job), ("--help", ""), ("list", "")):
        times_s = [[wall_s(tree, words + more) for tree in trees] for _ in range(6)]
        yield beside(f"`perfmodel {words}`, wall time", np.min(times_s, axis=0))


def preset_search(path: Path) -> Callable[[], object]:
    """Return the search of a task with its layout left out, on the configs that its note names."""
    task = json.loads(path.read_text(encoding="utf-8"))
    model, system = re.findall(r"^For (\S+) on ([^\s:,]+)", task["note"])[0]
    keys = {k: x for k, x in task.items() if k not in LAYOUT_KEYS and not k.startswith("local_")}
    keys |= {"global_batch": task["local_emb_bs"]} if "local_emb_bs" in task else {}
    return lambda: pm.search(model, system, keys, cost_model="calibrated")


def presets() -> Iterator[Row]:
    paths = sorted(ROOT.glob("task_cfgs/*/*.json"))
    times_s = sorted((cpu_s(preset_search(path), runs=2), path.stem) for path in paths)
    median_s = np.median([time_s for time_s, _ in times_s])
    yield f"`search` of each of the {len(paths)} task presets, the median", duration(median_s)
    yield "The slowest", ", ".join(f"{name} {duration(s)}" for s, name in times_s[:-4:-1])


def large_search() -> Iterator[Row]:
    time_s, _, peak = case_figures(ROOT, "search large")
    yield (
        "`search`: deepseek-v3 on 5,760 GPUs, batch 46,080",
        f"{time_s:.1f} s, {peak / 1e9:.2f} GB",
    )


def replay(count: int) -> None:
    task = {**pm.load_task("llama3-70b-chat").given(), "num_requests": count}
    pm.simulate("llama3-70b", "h100-8", task)


def cached_replay(count: int) -> None:
    pm.simulate("llama3.1-70b", {"gpu": "h100-sxm", "num_devices": 32}, agents(count))


def cached_replays() -> Iterator[Row]:
    short_s, _ = in_new_process(cached_replay, 10**5)
    long_s, peak = in_new_process(cached_replay, 10**6)
    each = f"{long_s:.0f} µs a request, {peak / 1e9:.2f} GB"
    yield "A million agents' turns, through eight caches and their host tiers", each
    yield "Against a tenth as many", f"{long_s / short_s:.1f} times the cost"
    time_s, rows, _ = case_figures(ROOT, "cache aware")
    yield "50,000 of them, under the cache-aware router", f"{time_s / rows * 1e6:.0f} µs a request"
    yield "`serve`: agents at 5 requests/s", f"{case_figures(ROOT, 'serve agents')[0]:.1f} s"


def replays() -> Iterator[Row]:
    (short_s, _), (long_s, peak) = in_new_process(replay, 10**5), in_new_process(replay, 10**6)
    each = f"{long_s:.0f} µs a request, {peak / 1e9:.2f} GB"
    yield "A replay of a million requests", each
    yield "Against a tenth as many", f"{long_s / short_s:.1f} times the cost"
    systems = [{"gpu": gpu, "num_devices": 8} for gpu in ("h100-sxm", "h200-sxm", "b200")]
    load = {"input_len": 2048, "output_len": 256, "request_rate": 50, "ttft_p99_ms": 1000}
    time_s = cpu_s(lambda: pm.serve("llama3-70b", systems, **load), runs=2)
    yield "`serve`: llama3-70b at 50 requests/s, three GPU types", f"{time_s:.1f} s"


def trace() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        large_trace.write(path := Path(folder, "trace.json"))
        time_s, peak = in_new_process(large_trace.read, path)
    yield "A profiler's trace of 500 MB", f"{time_s:.1f} s, {peak / 1e9:.2f} GB"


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
    yield "A plan of 1,000 tables on 128 GPUs", f"{in_new_process(plan_tables)[0]:.2f} s"


def rl_steps() -> Iterator[Row]:
    step_s, search_s = (case_figures(ROOT, f"{name} rl")[0] for name in ("simulate", "search"))
    yield "One `simulate` of RL: qwen3-32b on 64 GPUs, 3,840 responses", f"{1e3 * step_s:.0f} ms"
    yield "`search` for its split and both layouts", f"{search_s:.1f} s"


def stream(nic_rates: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "sweep.parquet")
        pm.sweep_to_file("gpt3-175b", "a100-1024", BATCHED, design_space(nic_rates), out)


def streaming() -> Iterator[Row]:
    (short_s, _), (long_s, peak) = in_new_process(stream, 18), in_new_process(stream, 180)
    yield "10,368,000 points to Parquet", f"{long_s:.1f} s, {peak / 1e9:.2f} GB"
    yield "Against a tenth as many", f"{long_s / short_s:.1f} times the cost"


def on_fabric(gpus: int, network: dict[str, Any]) -> None:
    system = {"gpu": "h100-sxm", "num_devices": gpus, "network": network}
    task = {"seq_len": 8192, "global_batch": gpus, "tp": 4, "pp": 4, "cp": 2, "zero": 1}
    pm.simulate("llama3-70b", system, task)


def fabrics() -> Iterator[Row]:
    small_s, large_s = (cpu_s(lambda n=gpus: on_fabric(n, {}), runs=20) for gpus in (512, 131072))
    yield "131,072 GPUs against 512", f"{large_s / small_s:.2f} times the cost"
    time_s, peak = in_new_process(on_fabric, 4096, {"degraded": {"nic3": 0.5}})
    yield "An edited graph of 4,096 GPUs", f"{time_s:.2f} s, {peak / 1e9:.2f} GB"


# A new process starts from its parent's peak memory, so those that start one come first.
PARTS = {
    part.__name__: part
    for part in (
        *(large_search, streaming, fabrics, replays, cached_replays, trace, planning),
        *(rl_steps, presets, engine),
    )
}


def main() -> None:
    every = ["cases", *PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--against", metavar="COMMIT", help="also run the first table's cases there"
    )
    parser.add_argument("--only", nargs="+", choices=every, default=every, help="run some parts")
    asked = parser.parse_args()
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, NumPy {np.__version__}\n"
    )
    if "cases" in asked.only:
        with tempfile.TemporaryDirectory() as folder:
            header, trees = ["what", "time", "points a second"], [ROOT]
            if asked.against:
                header += [asked.against, "time over that"]
                trees.append(checked_out(asked.against, Path(folder)))
            table(tuple(header), chain(cases(trees), commands(trees)))
    if parts := [part for name, part in PARTS.items() if name in asked.only]:
        table(("what", "measured"), chain.from_iterable(part() for part in parts))


def table(header: Row, rows: Iterable[Row]) -> None:
    for row in chain([header, ("---",) * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()


if __name__ == "__main__":
    main()
