"""A step as a Chrome trace, which Perfetto opens: a process per stage, a track per stream."""

import json
import os
from collections.abc import Iterator
from typing import Any

from perfmodel.engine.timeline import Slot, Timeline
from perfmodel.files import replacing
from perfmodel.report.summary import title
from perfmodel.results.result import Result

MAX_OPERATIONS = 100_000  # about 12 MB
_PASSES = "passes"


def chrome_trace(result: Result) -> dict[str, Any]:
    """Every pass, and the operations of as many passes as `MAX_OPERATIONS` allows: those of the
    first and the last micro-batch before the others."""
    timeline = result.timeline
    bars: dict[tuple[int, str], list[tuple[float, float, str, str]]] = {}
    for slot in timeline.slots:
        bar = slot.start_s, slot.end_s, _pass_name(slot), slot.phase
        bars.setdefault((slot.stage, _PASSES), []).append(bar)
    left = MAX_OPERATIONS
    for span in timeline.spans(_by_interest(timeline)):
        if (left := left - 1) < 0:
            break
        bar = span.start_s, span.end_s, span.name, span.category
        bars.setdefault((span.stage, span.stream), []).append(bar)
    return {
        "traceEvents": list(_events(bars)),
        "displayTimeUnit": "ms",
        "otherData": {
            "job": title(result),
            "microbatches_written": timeline.microbatches,
            "microbatches": timeline.all_microbatches,
            "every_operation": left >= 0,
        },
    }


def write_trace(result: Result, path: str | os.PathLike[str]) -> None:
    text = json.dumps(chrome_trace(result), separators=(",", ":"))
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _pass_name(slot: Slot) -> str:
    if slot.phase == "update":
        return slot.phase
    return f"{slot.phase} {slot.microbatch}" + f", chunk {slot.chunk}" * (slot.chunk > 0)


def _by_interest(timeline: Timeline) -> list[Slot]:
    last = timeline.microbatches - 1
    return sorted(timeline.slots, key=lambda slot: min(slot.microbatch, last - slot.microbatch))


def _events(
    bars: dict[tuple[int, str], list[tuple[float, float, str, str]]],
) -> Iterator[dict[str, Any]]:
    tracks: dict[tuple[int, str, int], int] = {}
    for (stage, stream), each in bars.items():
        if stream == _PASSES:
            yield _name("process_name", stage, 0, f"stage {stage}")
        free_ns: list[int] = []  # slices of one track must not overlap, so a stream may need more
        for start_s, end_s, name, category in sorted(each):
            start_ns, end_ns = round(start_s * 1e9), round(end_s * 1e9)
            lane = next((i for i, ns in enumerate(free_ns) if ns <= start_ns + 1), len(free_ns))
            if lane == len(free_ns):
                free_ns.append(0)
                tracks[stage, stream, lane] = track = len(tracks) + 1
                yield _name("thread_name", stage, track, stream + f" ({lane + 1})" * (lane > 0))
            start_ns = max(start_ns, free_ns[lane])
            free_ns[lane] = end_ns = max(end_ns, start_ns)
            place = {"pid": stage + 1, "tid": tracks[stage, stream, lane]}
            times = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
            yield {"name": name, "cat": category, "ph": "X", **times, **place}


def _name(what: str, stage: int, track: int, name: str) -> dict[str, Any]:
    return {"name": what, "ph": "M", "pid": stage + 1, "tid": track, "args": {"name": name}}
