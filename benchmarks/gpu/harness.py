"""Timing and CSV output shared by the GPU benchmarks."""

import argparse
import csv
import gc
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import pynvml
import torch

Case = TypeVar("Case")
Row = dict[str, object]
Step = Callable[[], object]

pynvml.nvmlInit()  # unlike CUDA, it leaves the process free to fork
DEVICE = pynvml.nvmlDeviceGetHandleByIndex(0)
DEVICE_NAME = pynvml.nvmlDeviceGetName(DEVICE)
CARD = DEVICE_NAME.split()[1].lower()  # "NVIDIA H200" is h200
GPU = f"{CARD}-sxm"
DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "fp32": torch.float32,
}
MAX_CLOCK_HZ = 2e9


def wall_time(step: Step, min_steps: int = 5, min_seconds: float = 0.6) -> float:
    """Median seconds of a synchronised step, host time included."""

    def sample(steps: int, seconds: float) -> list[float]:
        times: list[float] = []
        while len(times) < steps or sum(times) < seconds:
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return times

    sample(3, 0)  # compilation and allocation
    sample(0, min_seconds / 2)  # clocks settle
    return statistics.median(sample(min_steps, min_seconds))


def device_time(step: Step, repeats: int = 5) -> float:
    """Median seconds of a call on the GPU alone: a spin kernel lets the host queue ahead."""
    calls = max(1, min(20, int(0.01 / wall_time(step, min_steps=1, min_seconds=0))))
    times = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int((calls + 1) * 1e-3 * MAX_CLOCK_HZ))
        start.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / calls)
    return statistics.median(times)


def graphed(step: Step) -> Step:
    """Capture a step as a CUDA graph. The caller keeps the step's tensors alive."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def step_row(subject: str, batch: int, seconds: float, **values: object) -> Row:
    """The columns that the ViT and DLRM tables share, and a row's own."""
    return {
        "family": f"{CARD}-{subject}",
        "scored": True,
        "source": f"benchmarks/gpu/{subject}.py",
        "year": 2026,
        "framework": "pytorch",
        "gpu": GPU,
        "num_gpus": 1,
        "global_batch": batch,
        "local_batch": batch,
        "samples_per_s": batch / seconds,
        "step_time_s": seconds,
        **values,
    }


def cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{float(f'{value:.5g}'):.12g}"
    if isinstance(value, tuple):
        return ";".join(map(str, value))
    return value


def command_line(subject: str, cases: Sequence[Case]) -> tuple[Path, Sequence[Case]]:
    """Return the folder to write to, and the cases to run."""
    parser = argparse.ArgumentParser(description=f"Measure {CARD}_{subject} on one GPU.")
    parser.add_argument("--out", type=Path, required=True, help="folder for the results")
    parser.add_argument("--smoke", action="store_true", help="run at most three cases")
    args = parser.parse_args()
    if args.smoke:
        cases = [cases[i] for i in sorted({0, len(cases) // 2, len(cases) - 1})]
    args.out.mkdir(parents=True, exist_ok=True)
    return args.out, cases


def run(
    subject: str, columns: str, cases: Sequence[Case], measure: Callable[[Case], Iterable[Row]]
) -> None:
    """Write the rows of every case to <card>_<subject>.csv; report and skip a case that fails."""
    out, cases = command_line(subject, cases)
    torch.manual_seed(0)
    names = columns.split()
    written = 0
    with (out / f"{CARD}_{subject}.csv").open("w", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, names, lineterminator="\n")
        writer.writeheader()
        for case in cases:
            try:
                for row in measure(case):
                    written += 1
                    if "id" in names:
                        row["id"] = f"{CARD}-{subject}-{written:03}"
                    writer.writerow({name: cell(value) for name, value in row.items()})
            except RuntimeError:  # out of memory, or no kernel for the shape
                print(f"skipped {case}\n{traceback.format_exc(limit=-2)}", flush=True)
            gc.collect()
            torch.cuda.empty_cache()
    print(f"{subject}: {written} rows on {DEVICE_NAME}")
