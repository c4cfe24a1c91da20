"""Profiler traces of training steps, each with the step's time when it is not profiled."""

import gzip
import json
import statistics
from functools import partial
from pathlib import Path

import torch
from harness import CARD, Row, command_line, wall_time
from jobs import Job, Training, chrome_trace, write_runs
from torch.profiler import profile, schedule

WARMUP_STEPS, TRACED_STEPS = 2, 2
MACHINE_KEYS = ("host_name", "traceName")  # the second is the path that it was exported to
JOBS = [
    *(Job("llama3.2-1b", "bf16", s, b) for s, b in ((256, 1), (2048, 1), (2048, 4), (8192, 1))),
    Job("vit-b16", "amp", 0, 256),
    *(Job("gpt2", "amp", s, b) for s, b in ((128, 4), (1024, 16), (1024, 4))),
    Job("vit-b16", "amp", 0, 16),
]


def measure(folder: Path, job: Job) -> Row:
    training = Training(job)
    seconds = wall_time(training.step, min_seconds=1)
    steps = schedule(wait=0, warmup=WARMUP_STEPS, active=TRACED_STEPS, repeat=1)
    with profile(schedule=steps, record_shapes=True) as profiler:
        for _ in range(WARMUP_STEPS + TRACED_STEPS):
            training.step()
            torch.cuda.synchronize()
            profiler.step()
    trace = {key: x for key, x in chrome_trace(profiler).items() if key not in MACHINE_KEYS}
    text = json.dumps(trace, separators=(",", ":"))
    (folder / f"{job.name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    profiled_us = statistics.mean(
        event["dur"]
        for event in trace["traceEvents"]
        if event.get("cat") == "user_annotation" and event["name"].startswith("ProfilerStep")
    )
    return {"step_time_s": round(seconds, 6), "profiled_step_s": round(profiled_us / 1e6, 6)}


if __name__ == "__main__":
    out, jobs = command_line("traces", JOBS)
    (out / "traces").mkdir(exist_ok=True)
    write_runs(out / f"{CARD}_traces.jsonl", jobs, partial(measure, out / "traces"))
