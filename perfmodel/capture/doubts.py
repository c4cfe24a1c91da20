"""The ways in which a capture may mislead: it shows the code that ran here, and only that."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from math import prod

from perfmodel.capture.fakes import CHOICES
from perfmodel.capture.trace import PartTrace, Trace
from perfmodel.models.captured import GEMM_ROLES

_LOOP = 24  # runs of one operator in one call of a submodule; no written-out formula has as many
_EXPERTS = 4  # matrices of one shape behind a router
_OVERSIZE = 16  # a tensor's elements over those of the largest that a matmul beside it makes
_SUPERLINEAR = 1.1  # saved bytes a sample, at the larger batch over the smaller
_NAMED = 3


def doubts(small: Trace, trace: Trace) -> Iterator[str]:
    experts = [part for part in trace.parts if _loops_over_experts(part)]
    others = [part for part in trace.parts if part not in experts]
    if experts:
        yield (
            f"looped experts in {_modules(experts)}: each runs by itself, with tokens dealt "
            "evenly; a grouped GEMM would be much quicker"
        )
    if slow := [part for part in others if _is_fallback(part)]:
        yield (
            f"fallback code in {_modules(slow)}: a loop or a scan in plain operators is priced as "
            "it ran here; if a GPU runs a fused kernel for it, time and memory are overstated"
        )
    if unfused := [part for part in others if _is_unfused_attention(part)]:
        yield (
            f"fallback code in {_modules(unfused)}: attention is unfused, and keeps its scores; "
            "scaled_dot_product_attention would be quicker and smaller"
        )
    if idle := [name for name in trace.parameters if name not in trace.trained | trace.frozen]:
        owners = _listed(name.rpartition(".")[0] or name for name in idle)
        size = sum(trace.parameters[name] for name in idle)
        yield (
            f"{size:,} weights ({size / sum(trace.parameters.values()):.1%}) got no gradient, in "
            f"{owners}: they are held, but not trained; give inputs that reach them"
        )
    if trace.unpriced:
        yield f"cannot price {_listed(sorted(trace.unpriced))}: only the bytes moved are counted"
    if trace.guessed:
        yield (
            f"code in {_listed(sorted(trace.guessed))} reads values that fake tensors lack: a test "
            "was taken as false, a number as 1, and a mask as picking all"
        )
    if trace.checkpoints:
        yield "the module checkpoints activations: recompute is full, unless the task states it"
    if _longest_attention(trace) > _longest_attention(small):
        yield (
            "attention runs along the inputs' first dimension, which is taken as the batch; put "
            "the batch first, as batch_first=True does"
        )
    if _saved_bytes(trace) > _SUPERLINEAR * _saved_bytes(small):
        yield "activations grow faster than the batch, so they are understated at large batches"


def _longest_attention(trace: Trace) -> float:
    calls = (call for part in trace.parts for call in part.calls)
    return max((sizes[1] for call, sizes in calls if "attention" in call.kind), default=0)


def _saved_bytes(trace: Trace) -> float:
    return sum(x.size_bytes for x in trace.storages if x.saved and not x.is_weight) / trace.batch


def _forward(part: PartTrace) -> list[tuple[str, str, tuple[float, ...]]]:
    return [(x.name, x.kind, sizes) for x, sizes in part.calls if x.phase == "forward"]


def _loops_over_experts(part: PartTrace) -> bool:
    calls = _forward(part)
    if calls and re.search(r"expert\w*\.\d", part.module):
        return True
    shapes = Counter(sizes[2:] for _, kind, sizes in calls if kind == "dense")
    routes = any(name in (*CHOICES, "nonzero", "index_add") for name, _, _ in calls)
    return routes and max(shapes.values(), default=0) >= _EXPERTS and _picks(part) >= _EXPERTS


def _picks(part: PartTrace) -> int:
    return sum(name.startswith(("index", "nonzero", "cat", "add")) for name, _, _ in _forward(part))


def _is_fallback(part: PartTrace) -> bool:
    calls = _forward(part)
    repeats = Counter((x.module, x.name, sizes) for x, sizes in part.calls if x.phase == "forward")
    made = [prod(sizes[:3]) for _, kind, sizes in calls if kind in GEMM_ROLES]
    is_oversize = made and prod(part.largest) > _OVERSIZE * max(made)
    # A chunked scan sums its decays along each chunk, and takes their exponentials.
    scans = {"cumsum", "exp"} <= {name for name, _, _ in calls}
    return bool(is_oversize or scans or max(repeats.values(), default=0) >= _LOOP)


def _is_unfused_attention(part: PartTrace) -> bool:
    calls = _forward(part)
    scores = {prod(sizes[:3]) for _, kind, sizes in calls if kind == "scores"}
    return any(
        name == "softmax" and prod(sizes[1:]) >= min(scores) for name, _, sizes in calls if scores
    )


def _modules(parts: Iterable[PartTrace]) -> str:
    return _listed(part.module for part in parts)


def _listed(paths: Iterable[str]) -> str:
    names = list(dict.fromkeys(re.sub(r"\b\d+\b", "N", path) or "forward" for path in paths))
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
