"""Stream one trace file, and keep the little of it that is needed.

A file's other keys are never kept: some tools store the whole environment there, secrets included.
"""

import gzip
import math
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

import ijson

from perfmodel.errors import ConfigError
from perfmodel.files import mark_input
from perfmodel.profiles import names
from perfmodel.profiles.names import Sizes, StepLoad

GPU_COLUMNS = ("start_us", "time_us", "device", "stream", "correlation", "name", "copy", "sizes")
LAUNCH_COLUMNS = ("start_us", "thread", "correlation", "of_kernel")
OPERATOR_COLUMNS = ("start_us", "time_us", "thread", "sizes")
_COPIES = ("gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_OPERATORS = ("cpu_op", "operator", "user_annotation")
_GZIP, _BOM, _HEAD_BYTES = b"\x1f\x8b", b"\xef\xbb\xbf", 2**22
_MARKS = (b'"traceEvents"', b'"deviceProperties"', b'"schemaVersion"', b'"ph"')
_HOW = "write one with torch.profiler's export_chrome_trace"


class NoGpuEventsError(ConfigError):
    """A file that is no trace of a GPU. In a folder it is skipped."""


def _numbers() -> "array[float]":
    return array("d")


@dataclass(eq=False)
class Events:
    """Rows of numbers, end to end, with the columns above. Names and sizes go by their places."""

    gpu: "array[float]" = field(default_factory=_numbers)
    launches: "array[float]" = field(default_factory=_numbers)
    operators: "array[float]" = field(default_factory=_numbers)
    names: dict[str, int] = field(default_factory=dict)
    sizes: dict[Sizes, int] = field(default_factory=lambda: {Sizes(): 0})
    threads: dict[object, int] = field(default_factory=dict)
    steps_us: dict[str, float] = field(default_factory=dict)  # each ProfilerStep's, on the host
    loads: dict[str, list[StepLoad]] = field(default_factory=lambda: defaultdict(list))
    host_events: int = 0
    has_stacks: bool = False
    devices: list[dict[str, Any]] = field(default_factory=list)
    rank: int | None = None
    world_size: int | None = None

    def add(self, event: Mapping[str, Any]) -> None:
        if event.get("ph") != "X":
            return
        category = event.get("cat", "").lower()
        if category == "python_function":
            self.has_stacks = True
        elif category in _OPERATORS:
            self._add_operator(event)
        elif category in _LAUNCHES:
            self.host_events += 1
            correlation = event.get("args", {}).get("correlation", -1)
            of_kernel = "LaunchKernel" in event["name"]
            self.launches.extend((float(event["ts"]), self._thread(event), correlation, of_kernel))
        elif category == "kernel" or category in _COPIES:
            self._add_gpu_event(event, category != "kernel")

    def _thread(self, event: Mapping[str, Any]) -> int:
        return self.threads.setdefault(str(event.get("tid")), len(self.threads))

    def _place(self, sizes: Sizes | None) -> int:
        return self.sizes.setdefault(sizes, len(self.sizes)) if sizes else 0

    def _add_operator(self, event: Mapping[str, Any]) -> None:
        self.host_events += 1
        name = event["name"]
        if name.startswith("ProfilerStep#"):
            self.steps_us[name] = float(event["dur"])
        elif name.startswith(("execute_", "step[")) and (found := names.step_load(name)):
            self.loads[found[0]].append(found[1])
        elif sizes := names.operator_sizes(name, event.get("args", {})):
            times = float(event["ts"]), float(event["dur"])
            self.operators.extend((*times, self._thread(event), self._place(sizes)))

    def _add_gpu_event(self, event: Mapping[str, Any], is_copy: bool) -> None:
        args, start_us, time_us = event.get("args", {}), float(event["ts"]), float(event["dur"])
        if not (math.isfinite(start_us) and 0 <= time_us < math.inf):
            raise ValueError
        ids = (args.get(key, 0) for key in ("device", "stream", "correlation"))
        name = self.names.setdefault(str(event["name"]), len(self.names))
        sizes = self._place(names.collective_sizes(args))
        self.gpu.extend((start_us, time_us, *ids, name, is_copy, sizes))


def read_events(path: Path) -> Events:
    """Return what a Kineto trace holds, plain or gzipped."""
    if not is_trace(path):
        raise NoGpuEventsError(f"{path}: {_what_else(path)}")
    events, number = Events(), 0
    with _opened(path) as file:
        prefix = "item" if _head(path).lstrip().startswith(b"[") else "traceEvents.item"
        for number, event in enumerate(ijson.items(file, prefix), 1):
            try:
                events.add(event)
            except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError):
                raise ConfigError(
                    f"{path}: event {number:,} lacks a name, ts or dur, or has a value that the "
                    f"profiler does not write; {_HOW}"
                ) from None
    mark_input(path)
    if not events.gpu:
        raise NoGpuEventsError(
            f"{path}: none of its {number:,} events is a GPU kernel; profile with "
            "activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], in a process that uses the "
            "GPU, and check that the profiler printed no CUPTI error"
        )
    events.devices = [x for x in _value(path, "deviceProperties", list) if isinstance(x, dict)]
    info = _value(path, "distributedInfo", dict)
    if all(isinstance(info.get(key), int) for key in ("rank", "world_size")):
        events.rank, events.world_size = info["rank"], max(info["world_size"], 1)
    return events


def is_trace(path: Path) -> bool:
    """Return whether a file starts as a trace does."""
    head = _head(path).lstrip()
    return head.startswith((b"{", b"[")) and any(mark in head for mark in _MARKS)


def _what_else(path: Path) -> str:
    if not (head := _head(path)):
        return "is empty; the job may have ended before the profiler wrote it"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "is UTF-16 text; save it as UTF-8, as the profiler did"
    if head.startswith(b"PK\x03\x04") or head[257:262] == b"ustar":
        return "is an archive; unpack it, and give the folder"
    return f"is no PyTorch profiler trace (Chakra and Nsight files are not read); {_HOW}"


def _head(path: Path) -> bytes:
    with _opened(path) as file:
        return file.read(_HEAD_BYTES)


def _value(path: Path, key: str, kind: type) -> Any:
    """Return a key's value. Reading stops there, and the profiler writes its keys first."""
    with _opened(path) as file:
        value = next(ijson.items(file, key), None)
    return value if isinstance(value, kind) else kind()


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    cut_off = f"{path}: is cut off; copy it again, or let the profiler finish writing it"
    try:
        with path.open("rb") as raw:
            zipped = raw.read(2) == _GZIP
            raw.seek(0)
            file = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if zipped else raw
            file.seek(len(_BOM) * (file.read(len(_BOM)) == _BOM))
            yield file
    except EOFError:
        raise ConfigError(cut_off) from None
    except (ijson.JSONError, UnicodeDecodeError) as error:
        if "premature EOF" in (cause := str(error)) or "Incomplete JSON" in cause:
            raise ConfigError(cut_off) from None
        cause = cause.removeprefix("b'").replace("\\n", "\n").partition("\n")[0]
        raise ConfigError(f"{path}: is not valid JSON: {cause.rstrip('.')}; {_HOW}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ConfigError(f"{path}: its compression is damaged ({error}); copy it again") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror or 'is a pipe; give a file'}") from None
