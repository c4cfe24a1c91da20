"""A result's words: whether it fits, what limits it, and how far to trust it."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from perfmodel.arrays import Num
from perfmodel.files import DATA, read_json
from perfmodel.systems.cluster import System
from perfmodel.tasks.breakdown import Domain
from perfmodel.tasks.memory import GIB, MARGIN

RANGES = DATA / "ranges.json"

_CAUSES = {
    "gemm": "matrix multiplication",
    "attention": "attention",
    "embedding": "embedding lookups",
    "elementwise": "elementwise kernels",
    "optimizer": "the optimizer",
    "host": "the host, which launches kernels more slowly than the GPU runs them",
    "bubble": "the pipeline bubble",
    "input": "the input pipeline",
}


def verdict(peak_bytes: float, capacity_bytes: float) -> str:
    if peak_bytes > capacity_bytes:
        return "does not fit"
    return "marginal" if peak_bytes > (1 - MARGIN) * capacity_bytes else "fits"


def shortfall(peak_bytes: float, capacity_bytes: float) -> str:
    close = " (a close call)" if peak_bytes < (1 + MARGIN) * capacity_bytes else ""
    needed, room = peak_bytes / GIB, capacity_bytes / GIB
    return (
        f"does not fit: it needs {needed:,.1f} GiB of each GPU's {room:,.1f}, "
        f"so is {needed - room:,.1f} GiB short{close}"
    )


def bottleneck(breakdown_s: Mapping[str, float], domains: Mapping[str, Domain]) -> str:
    """One sentence on the largest part of a step, and the largest loss if that part is compute."""
    step_s = sum(breakdown_s.values())

    def named(part: str) -> str:
        cause = _CAUSES.get(part) or f"exposed {part} traffic on the {domains[part].link} link"
        return f"{cause} ({breakdown_s[part] / step_s:.0%})"

    ranked = sorted(breakdown_s, key=lambda part: -breakdown_s[part])
    waits = [part for part in ranked if part in ("host", "bubble", "input", *domains)]
    sentence = f"The step is bound by {named(ranked[0])}"
    if waits and waits[0] != ranked[0] and breakdown_s[waits[0]] >= 0.02 * step_s:
        sentence += f"; the longest wait is for {named(waits[0])}"
    return sentence + "."


@cache
def _ranges() -> dict[str, Any]:
    return read_json(RANGES)


def likely_range(kind: str, value: Num) -> tuple[Num, Num]:
    """Where 80% of measured runs of this kind of job fell, when their family was left out."""
    low, high = _ranges()["ranges"][kind]
    return value * low, value * high


def unmeasured_gpu(system: System) -> list[str]:
    gpu = system.gpu
    if gpu.base in _ranges()["gpus"]:
        return []
    return [
        f"no measured run used {gpu.name}: it is priced from its datasheet, so expect more error"
    ]
