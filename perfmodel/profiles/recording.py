"""One rank's trace, reduced to its mean step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from perfmodel.arrays import GIB
from perfmodel.errors import either
from perfmodel.files import gpu_named
from perfmodel.profiles.activity import COPY, Step, activity, frame, step_of, without_strays
from perfmodel.profiles.events import (
    GPU_COLUMNS,
    LAUNCH_COLUMNS,
    Events,
    NoGpuEventsError,
    read_events,
)
from perfmodel.profiles.names import StepLoad
from perfmodel.systems.accelerators import Accelerator, catalogue

NOTICED = 0.02  # a smaller share of a step, or of its kernels, gets no warning
_HOST_BOUND = 0.1  # of the step, idle
_SAME_MEMORY = 0.03  # drivers differ this much in what they report of one GPU


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Recording(Step):
    """A trace's whole GPU window over its steps."""

    path: Path
    device_name: str
    gpu: str | None  # the catalogue's name for it
    gpu_is_guessed: bool
    rank: int | None
    world_size: int | None
    visible_gpus: int  # that its process saw
    steps: int
    launched: Step  # without the work that was queued before the recording began
    loads: tuple[StepLoad, ...]  # of a serving engine's steps, if it states them
    host_step_s: float | None  # the mean ProfilerStep
    host_events: float  # that the profiler recorded in a step
    has_stacks: bool
    warnings: list[str]

    def other_gpu(self, gpu: Accelerator) -> Iterator[str]:
        """Yield a sign that it did not run on this GPU."""
        if self.gpu and not self.gpu_is_guessed and gpu.base not in (self.gpu, None):
            yield f"it ran on {self.gpu}, and the system given is of {gpu.name}"


def read_recording(path: Path, steps: int | None) -> Recording:
    events = read_events(path)
    loads = events.loads.get("execute") or events.loads.get("step", [])
    loads = [load for load in loads if load.requests or load.prompt_tokens]
    marked = len(loads) or len(events.steps_us)
    count, everything = steps or marked or 1, activity(events)
    busy_s = everything[everything["kind"] != COPY].groupby("device")["time_s"].sum()
    if not busy_s.sum() > 0:
        raise NoGpuEventsError(f"{path}: no GPU kernel in it takes any time; profile a whole step")
    device = busy_s.idxmax()
    on_device = everything[everything["device"] == device]
    rows = on_device if events.steps_us else without_strays(on_device)
    whole, first = step_of(rows, count), int(rows["launched"].to_numpy().argmax())
    described = next((x for x in events.devices if x.get("id") == device), None)
    name, gpus = _gpus(described or next(iter(events.devices), {}))
    found = Recording(
        **vars(whole),
        path=path,
        device_name=name,
        gpu=next(iter(gpus), None),
        gpu_is_guessed=gpu_named(name) is None,
        rank=events.rank,
        world_size=events.world_size,
        visible_gpus=len(events.devices),
        steps=count,
        launched=step_of(rows.iloc[first:], count) if first else whole,
        loads=tuple(loads) if count == len(loads) else (),
        host_step_s=sum(events.steps_us.values()) * 1e-6 / count or None,
        host_events=events.host_events / count,
        has_stacks=events.has_stacks,
        warnings=[],
    )
    if not (steps or marked):
        found.warnings.append("no step is marked, so all of it is one; if not, give --steps")
    if len(gpus) > 1:
        found.warnings.append(f"its GPU may be {either(gpus)}; the first is taken, unless -s says")
    if len(busy_s) > 1:
        found.warnings.append(f"it ran on {len(busy_s)} GPUs; this is the busiest, device {device}")
    if strays := len(on_device) - len(rows):
        found.warnings.append(f"stray GPU events, far from all others, are left out: {strays}")
    found.warnings.extend(_doubts(found, events))
    return found


def _gpus(device: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return a device's name, and the catalogue's GPUs of that name or else of its sizes."""
    name, memory = str(device.get("name", "")), device.get("totalGlobalMem")
    if known := gpu_named(name):
        return name, [known]
    return name, [
        key
        for key, sheet in catalogue().items()
        if isinstance(memory, int)
        and sheet.get("sm_count") == device.get("numSms")
        and abs(memory / GIB / sheet["hbm_gib"] - 1) < _SAME_MEMORY
    ]


def _doubts(found: Recording, events: Events) -> Iterator[str]:
    own = found.launched
    if own.step_time_s < (1 - NOTICED) * found.step_time_s:
        yield (
            f"{1 - own.step_time_s / found.step_time_s:.0%} of its window is work that was queued "
            f"before the recording began. Its own steps take {own.step_time_s * 1e3:,.2f} ms each "
            "(`launched`), and those are what a job is compared with"
        )
    if found.host_step_s and found.host_step_s > (1 + _HOST_BOUND) * found.step_time_s:
        yield (
            f"the host's step is {found.host_step_s * 1e3:,.2f} ms: the GPU also stood idle before "
            "its first kernel or after its last, which these times leave out"
        )
    if found.has_stacks and own.idle_s > _HOST_BOUND * own.step_time_s:
        yield (
            "it records Python stacks, which slow the host: trust its kernels' times, and not "
            "its idle time or its step. Profile again with with_stack=False"
        )
    launches: pd.DataFrame = frame(events.launches, LAUNCH_COLUMNS).query("of_kernel > 0")
    ran = np.isin(launches["correlation"], frame(events.gpu, GPU_COLUMNS)["correlation"])
    if len(ran) and ran.mean() < 1 - NOTICED:
        yield (
            f"{1 - ran.mean():.0%} of its launches have no kernel, so its times are too short: the "
            "profiler's buffer filled, or it stopped before the GPU did. Record fewer steps"
        )
