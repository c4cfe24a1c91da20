"""Small traces in Kineto's form: written by hand, or played from a job's operations."""

import gzip
import json
from itertools import count

import pytest

import perfmodel as pm

H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3", "numSms": 132, "totalGlobalMem": 85018279936}
NAMES = {"attention": "flash_fwd_kernel", "optimizer": "AdamFunctor", "embedding": "embedding_bag"}


class Trace:
    """Times are in microseconds. The host's clock is its own, since only its order matters."""

    def __init__(self, rank=0, world=1, device=H100):
        self.events, self.ids, self.now = [], count(1), 0.0
        self.head = {
            "schemaVersion": 1,
            "deviceProperties": [device],
            "distributedInfo": {"rank": rank, "world_size": world},
        }

    def event(self, cat, name, ts, dur, **args):
        event = {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": 1}
        self.events.append(event | {"ts": ts, "dur": dur, "args": args})

    def kernel(self, name, dur, at=None, cat="kernel", op=None, launched=True, **args):
        at, number = self.now if at is None else at, next(self.ids)
        if op:
            self.event("cpu_op", op[0], 10 * number, 5, **op[1])
        if launched:
            self.event("cuda_runtime", "cudaLaunchKernel", 10 * number + 1, 1, correlation=number)
        self.event(cat, name, at, dur, correlation=number, **args)
        self.now = max(self.now, at + dur)

    def gemm(self, m, n, k, dur, at=None, dtype="c10::BFloat16", name="nvjet_tst_128x128"):
        inputs = {"Input Dims": [[m, k], [k, n]], "Input type": [dtype, dtype]}
        self.kernel(name, dur, at, op=("aten::mm", inputs))

    def collective(self, kind, size_bytes, ranks, dur, at=None):
        args = {"Collective name": kind, "In msg nelems": size_bytes // 2, "dtype": "BFloat16"}
        args |= {"Group size": ranks, "Process Group Ranks": str(list(range(ranks)))}
        self.kernel("ncclDevKernel_Generic", dur, at, **args)

    def mark(self, name, dur=1):
        self.event("user_annotation", name, -2, dur)

    def play(self, result, steps=2, slow=None, gap=0.0, wait=0.0, shapes=True):
        """Run a result's operations one after another, each category `slow` times as long."""
        rows = result.operations.query("category != 'host'").to_dict("records")
        for step in range(steps):
            self.mark(f"ProfilerStep#{step}")
            for row in rows:
                dur = row["each_s"] * 1e6 * (slow or {}).get(row["category"], 1)
                for _ in range(round(row["count"])):
                    self.now += gap
                    if row["ranks"] > 0:
                        sizes = int(row["bytes"]), int(row["ranks"])
                        self.collective(row["category"], *sizes, dur + wait)
                    elif row["category"] != "gemm":
                        self.kernel(NAMES.get(row["category"], "elementwise_kernel"), dur)
                    elif shapes:
                        _, m, n, k = row["shape"]
                        self.gemm(*((n, m) if "wgrad" in row["name"] else (m, n)), k, dur)
                    else:
                        self.kernel("nvjet_tst_128x128", dur)
        return self

    def save(self, path):
        text = json.dumps(self.head | {"traceEvents": self.events}).encode()
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
        return path


@pytest.fixture(scope="session")
def new_trace():
    return Trace


@pytest.fixture(scope="session")
def job():
    """Two layers of Llama 3 8B, in training on one H100."""
    model = {**pm.load_model("llama3-8b").config, "num_hidden_layers": 2, "vocab_size": 32000}
    task = {"type": "pretrain", "seq_len": 4096, "global_batch": 2, "micro_batch": 2}
    return model, {"gpu": "h100-sxm", "num_devices": 1}, task
