"""Board power under steady loads, from NVML's energy counter, with each load's rates of work."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pynvml
import torch
from harness import DEVICE, DTYPES, GPU, Row, Step, device_time, graphed, run
from jobs import CONFIGS, Job, Training
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

COLUMNS = """gpu load variant dtype step_time_s tflops gbytes_per_s power_w sm_clock_mhz busy
memory_busy temperature_c power_limit_w"""
SETTLE_S, WINDOW_S, SAMPLES = 1.5, 2.0, 8
PERIOD_S = 0.04  # of a mix of loads; well under the energy counter's 0.1 s
BF16 = {"device": "cuda", "dtype": torch.bfloat16}


class Load(NamedTuple):
    """A step to repeat, with its matmul FLOPs and the bytes of its operands, each counted once."""

    step: Step
    flops: float = 0
    size_bytes: float = 0
    dtype: str = "bf16"


def next_energy() -> tuple[float, float]:
    """Wait for the counter to move, and return the time and its joules."""
    before = pynvml.nvmlDeviceGetTotalEnergyConsumption(DEVICE)
    while (millijoules := pynvml.nvmlDeviceGetTotalEnergyConsumption(DEVICE)) == before:
        time.sleep(0.002)
    return time.perf_counter(), millijoules / 1e3


def watch() -> tuple[float, float, Row]:
    """Return the start and the end of a window, and the sensors' means over it."""
    time.sleep(SETTLE_S)
    start, start_j = next_energy()
    samples = []
    for _ in range(SAMPLES):
        time.sleep(WINDOW_S / SAMPLES)
        use = pynvml.nvmlDeviceGetUtilizationRates(DEVICE)
        clock = pynvml.nvmlDeviceGetClockInfo(DEVICE, pynvml.NVML_CLOCK_SM)
        heat = pynvml.nvmlDeviceGetTemperature(DEVICE, pynvml.NVML_TEMPERATURE_GPU)
        samples.append((clock, use.gpu / 100, use.memory / 100, heat))
    end, end_j = next_energy()
    means = map(statistics.fmean, zip(*samples, strict=True))
    sensors = dict(
        zip(("sm_clock_mhz", "busy", "memory_busy", "temperature_c"), means, strict=True)
    )
    return start, end, sensors | {"power_w": (end_j - start_j) / (end - start)}


def steady(load: Load) -> Row:
    for _ in range(2):
        load.step()
    torch.cuda.synchronize()
    ends = [time.perf_counter()]
    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        while not watching.done():
            load.step()
            torch.cuda.synchronize()
            ends.append(time.perf_counter())
    start, end, sensors = watching.result()
    first, last = np.interp([start, end], ends, range(len(ends)))
    seconds = float((end - start) / (last - first))
    return sensors | {
        "dtype": load.dtype,
        "step_time_s": seconds,
        "tflops": load.flops / seconds / 1e12,
        "gbytes_per_s": load.size_bytes / seconds / 1e9,
    }


def idle(seconds: float = PERIOD_S) -> Load:
    return Load(partial(time.sleep, seconds))


def gemm(size: int, dtype: str = "bf16", fill: Callable = torch.randn) -> Load:
    torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
    stored = torch.float8_e4m3fn if dtype == "fp8" else DTYPES[dtype]
    a, b = (fill(size, size, device="cuda").to(stored) for _ in range(2))
    step: Step = partial(torch.mm, a, b.T)
    if dtype == "fp8":
        one = torch.ones((), device="cuda")
        step = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    return Load(step, 2 * size**3, a.nbytes + b.nbytes + step().nbytes, dtype)


def copy(size_bytes: int = 2**30) -> Load:
    source = torch.randn(size_bytes // 2, **BF16)
    return Load(partial(torch.empty_like(source).copy_, source), 0, 2 * size_bytes)


def repeated(load: Load, seconds: float = PERIOD_S) -> Load:
    """Return a CUDA graph that runs the load for about this long."""
    calls = max(1, round(seconds / device_time(load.step, repeats=1)))

    def chain() -> None:
        for _ in range(calls):
            load.step()

    return replayed(Load(chain, calls * load.flops, calls * load.size_bytes, load.dtype))


def replayed(load: Load) -> Load:
    replay = graphed(load.step)
    return load._replace(step=lambda tensors_kept_alive=load: replay())


def mix(gemm_share: float, copy_share: float) -> Load:
    """Return GEMMs and then copies, each for its share of a period, and idling for the rest."""
    shares = ((gemm(8192), gemm_share), (copy(), copy_share))
    loads = [repeated(load, share * PERIOD_S) for load, share in shares if share]

    def step() -> None:
        for load in loads:
            load.step()
        torch.cuda.synchronize()
        time.sleep(max(0, 1 - gemm_share - copy_share) * PERIOD_S)

    return Load(step, sum(x.flops for x in loads), sum(x.size_bytes for x in loads))


def decode(batch: int, context: int) -> Load:
    """Return the matmuls, norms and attention of one token for each request, in Llama 3.1 8B."""
    layers, hidden, ffn, kv_heads, head_dim = 32, 4096, 14336, 8, 128
    shapes = ((hidden + 2 * kv_heads * head_dim, hidden), (hidden, hidden))
    shapes += ((2 * ffn, hidden), (hidden, ffn))
    weights = [[torch.randn(shape, **BF16) * 0.02 for shape in shapes] for _ in range(layers)]
    head = torch.randn(128256, hidden, **BF16) * 0.02
    cache = torch.randn(layers, 2, batch, kv_heads, context, head_dim, **BF16)
    tokens = torch.randn(batch, hidden, **BF16)

    def step() -> None:
        x = tokens
        for (qkv, out, gate_up, down), (keys, values) in zip(weights, cache, strict=True):
            queries = F.linear(F.rms_norm(x, (hidden,)), qkv)[:, :hidden]
            grouped = queries.unflatten(1, (kv_heads, -1, head_dim))
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                mixed = F.scaled_dot_product_attention(grouped, keys, values)
            x = x + F.linear(mixed.flatten(1), out)
            gate, up = F.linear(F.rms_norm(x, (hidden,)), gate_up).chunk(2, 1)
            x = x + F.linear(F.silu(gate) * up, down)
        F.linear(F.rms_norm(x, (hidden,)), head)

    params = sum(matrix.numel() for matrix in tree_leaves((weights, head)))
    flops = batch * (2 * params + 4 * layers * context * hidden)
    return Load(step, flops, 2 * params + cache.nbytes)


class Traffic(TorchDispatchMode):
    """Adds up the operands of the operators that run, and the FLOPs of the matmuls."""

    flops = size_bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not op.is_view and name != "_unsafe_view" and "empty" not in name:
            tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            self.size_bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        if name in ("mm", "addmm", "bmm"):
            self.flops += 2 * result.numel() * args[-1].shape[-2]
        return result


def training(job: Job) -> Load:
    """Return a step of a causal language model, whose attention is counted inside its mask."""
    step, config = Training(job).step, CONFIGS[job.model]
    step()
    with Traffic() as traffic:
        step()
    heads = config["num_attention_heads"]
    width = heads * config.get("head_dim", config["hidden_size"] // heads)
    attention = (
        (8 if job.recompute else 6)
        * config["num_hidden_layers"]
        * width
        * job.seq_len**2
        * job.micro_batch
    )
    return Load(step, traffic.flops + attention, traffic.size_bytes)


MIXES = [(0.25, 0), (0.5, 0), (0.75, 0), (0, 0.25), (0, 0.5), (0.25, 0.25)]
MIXES += [(0.1, 0.9), (0.25, 0.75), (0.5, 0.5), (0.75, 0.25)]
DECODES = [(1, 1024), (8, 1024), (32, 1024), (128, 1024), (256, 1024), (512, 256), (16, 16384)]
JOBS = [  # steps.py runs these too
    *(Job("llama3.2-1b", recipe, 2048, 1) for recipe in ("bf16", "amp")),
    Job("llama3.2-1b", "bf16", 8192, 1, recompute=True),
    Job("llama3.1-8b", "lora", 1024, 2),
    Job("phi3-mini", "bf16", 2048, 2),
]
Case = tuple[str, str, Callable[[], Load]]
CASES: list[Case] = [
    ("idle", "cold", idle),
    *(("gemm", f"{n}", lambda n=n: repeated(gemm(n))) for n in (256, 512, 1024, 2048, 4096, 8192)),
    *(("gemm", "8192", lambda t=t: repeated(gemm(8192, t))) for t in ("fp16", "tf32", "fp32")),
    *(("gemm", f"{n}", lambda n=n: repeated(gemm(n, "fp8"))) for n in (1024, 8192)),
    ("gemm", "8192 of zeros", lambda: repeated(gemm(8192, fill=torch.zeros))),
    *(("copy", f"{n} MiB", lambda n=n: repeated(copy(n * 2**20))) for n in (8, 128, 1024)),
    *(("mix", f"gemm {g:.0%} copy {c:.0%}", partial(mix, g, c)) for g, c in MIXES),
    *(("decode", f"b{b} s{s}", lambda b=b, s=s: replayed(decode(b, s))) for b, s in DECODES),
    ("decode", "b1 s1024 eager", partial(decode, 1, 1024)),
    *(("training", job.name, partial(training, job)) for job in JOBS),
    ("idle", "warm", idle),
]


def measure(case: Case) -> Iterator[Row]:
    load, variant, build = case
    limit_w = pynvml.nvmlDeviceGetEnforcedPowerLimit(DEVICE) / 1e3
    yield {"gpu": GPU, "load": load, "variant": variant, "power_limit_w": limit_w} | steady(build())


if __name__ == "__main__":
    run("power", COLUMNS, CASES, measure)
