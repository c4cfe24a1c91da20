"""The switches that a task leaves unstated, and that would move its answer if they were wrong."""

from typing import Any, NamedTuple

from perfmodel.results.changes import as_given, changed
from perfmodel.results.evaluation import Evaluation

NOTABLE = 0.05  # of the time
# For each value that may be assumed, the likeliest other. A boolean takes its opposite.
_OTHERS = {
    "attention": {"flash3": "flash2", "flash2": "flash3", "flash1": "unfused", "unfused": "flash2"},
    "grad_dtype": {"fp32": "bf16", "bf16": "fp32", "fp16": "fp32"},
    "routing": {"balanced": "real", "real": "balanced"},
    "dispatcher": {"nccl": "deepep", "deepep": "nccl"},
    "recompute": {"none": "full"},
    "fp8_recipe": {"blockwise": "delayed"},
    "kv_cache": {"bf16": "fp8", "fp16": "fp8"},
}
_OTHERWISE = {"recompute": "none", "fp8_recipe": "blockwise", "kv_cache": "bf16"}


class Assumption(NamedTuple):
    key: str
    assumed: Any
    other: Any
    change: float  # in the time of a sample or a request: 0.1 is 10% longer with `other`


def assumptions(evaluation: Evaluation[Any]) -> list[Assumption]:
    """Return the switches, the largest change first. A value that would not fit is left out."""
    if evaluation.cost_model.framework:  # a cost model with its own conventions has no switches
        return []
    quick = evaluation.quick
    assumed = {key: value for key, value, acts in quick.unstated() if acts}
    others = {key: _other(key, value) for key, value in assumed.items()}
    runs, start = quick.conventions.runs, as_given(quick)
    able = [(key, x) for key, x in others.items() if x in runs.get(key, [x])]
    moves = [
        Assumption(key, assumed[key], value, variant.cost_s / start.cost_s - 1)
        for variant in changed(start, able)
        if variant.fits or not start.fits
        for key, value in variant.keys.items()
    ]
    return sorted((x for x in moves if abs(x.change) > NOTABLE), key=lambda x: -abs(x.change))


def _other(key: str, value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    return _OTHERS[key].get(value) or _OTHERWISE[key]
