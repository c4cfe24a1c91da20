"""Burst and sustained GEMM rates, copy bandwidth and the host's cost of a kernel launch."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import pynvml
import torch
from harness import DEVICE, GPU, Row, Step, device_time, graphed, run, wall_time
from torch.nn import functional as F

COLUMNS = "gpu test variant dtype size duration_s value unit sm_clock_mhz power_w power_limit_w"
SIZE, SUSTAIN_S, REST_S = 8192, 15, 3
LAUNCHES = 500


def sensors() -> tuple[int, float]:
    """The SM clock in MHz and the board power in W."""
    return torch.cuda.clock_rate(), torch.cuda.power_draw() / 1e3


def gemm(dtype: str, data: str) -> Iterator[Row]:
    fill = torch.randn if data == "normal" else torch.zeros
    a, b = (fill(SIZE, SIZE, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    step: Step = partial(torch.mm, a, b.T)
    if dtype == "fp8":
        one = torch.ones((), device="cuda")
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        step = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)

    def window(calls: int) -> tuple[float, int, float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        step()
        start.record()
        for _ in range(calls):
            step()
        end.record()
        clock, watts = sensors()
        end.synchronize()
        return 2 * SIZE**3 * calls / start.elapsed_time(end) / 1e9, clock, watts

    limit = pynvml.nvmlDeviceGetEnforcedPowerLimit(DEVICE) / 1e3
    row = {"dtype": dtype, "size": SIZE, "unit": "TFLOP/s", "power_limit_w": limit, "variant": data}
    window(3)
    time.sleep(REST_S)
    rate, clock, _ = window(10)  # too short for the power sensor
    burst = {"duration_s": 10 * 2 * SIZE**3 / rate / 1e12, "value": rate, "sm_clock_mhz": clock}
    yield row | burst | {"test": "gemm_burst"}
    windows, deadline = [], time.perf_counter() + SUSTAIN_S
    while time.perf_counter() < deadline:
        windows.append(window(100))
    settled = map(statistics.median, zip(*windows[len(windows) // 2 :], strict=True))
    values = dict(zip(("value", "sm_clock_mhz", "power_w"), settled, strict=True))
    yield row | values | {"test": "gemm_sustained", "duration_s": SUSTAIN_S}


def copies() -> Iterator[Row]:
    for size in (2**20, 2**24, 2**26, 2**28, 2**32):
        source = torch.randn(size // 2, device="cuda", dtype=torch.bfloat16)
        target, other = torch.empty_like(source), torch.randn_like(source)
        steps = {
            "copy": (partial(target.copy_, source), 2),
            "add": (partial(torch.add, source, other, out=target), 3),
        }
        if size == 2**28:
            pinned = source.cpu().pin_memory()
            steps["host_to_device"] = (partial(target.copy_, pinned, non_blocking=True), 1)
            steps["device_to_host"] = (partial(pinned.copy_, source, non_blocking=True), 1)
        for variant, (step, passes) in steps.items():
            rate = passes * size / device_time(step) / 1e9
            row = {"test": "bandwidth", "variant": variant, "dtype": "bf16", "size": size}
            yield row | {"value": rate, "unit": "GB/s"}


def launches() -> Iterator[Row]:
    x = torch.randn(64, 64, device="cuda", dtype=torch.bfloat16)
    linear, norm = (
        module.cuda().bfloat16() for module in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))
    )

    def chain(op: Step) -> None:
        for _ in range(LAUNCHES):
            op()

    ops = {
        "add": lambda: x + x,
        "gelu": lambda: F.gelu(x),
        "matmul": lambda: x @ x,
        "layer_norm": lambda: norm(x),
        "linear": lambda: linear(x),
    }
    for variant, op in ops.items():
        step = partial(chain, op)
        with torch.no_grad():
            times = {"launch_eager": wall_time(step), "launch_graph": wall_time(graphed(step))}
        for test, seconds in times.items():
            row = {"test": test, "variant": variant, "dtype": "bf16", "size": 64}
            yield row | {"value": seconds / LAUNCHES * 1e6, "unit": "us"}


CASES = [
    launches,
    partial(gemm, "bf16", "normal"),
    partial(gemm, "fp8", "normal"),
    partial(gemm, "bf16", "zeros"),
    copies,
]

if __name__ == "__main__":
    run("sustained", COLUMNS, CASES, lambda case: (row | {"gpu": GPU} for row in case()))
