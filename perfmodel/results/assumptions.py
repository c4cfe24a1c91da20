"""The switches that a task leaves unstated, and that would move its answer if they were wrong."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from perfmodel.results.changes import as_given, changed

if TYPE_CHECKING:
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


def assumptions(evaluation: "Evaluation[Any]") -> list[Assumption]:
    """The largest change first. A value with which the job would no longer fit is ruled out."""
    if evaluation.cost_model.framework:  # a cost model with its own conventions has no switches
        return []
    quick, stated = _quick(evaluation), evaluation.given.given()
    assumed = {key: value for key, value in _switches(quick) if stated.get(key) is None}
    others = {key: _other(key, value) for key, value in assumed.items()}
    runs, start = quick.conventions.runs, as_given(quick)
    able = [(key, x) for key, x in others.items() if x in runs.get(key, [x])]
    found = [
        Assumption(key, assumed[key], value, each.cost_s / start.cost_s - 1)
        for each in changed(start, able)
        if each.fits or not start.fits
        for key, value in each.keys.items()
    ]
    return sorted((x for x in found if abs(x.change) > NOTABLE), key=lambda x: -abs(x.change))


def _quick(evaluation: "Evaluation[Any]") -> "Evaluation[Any]":
    """A replay's stand-in, under the closed form that the replay's class extends."""
    if (task := evaluation.stand_in) is evaluation.given:
        return evaluation
    closed_form: type[Evaluation[Any]] = type(evaluation).__bases__[0]
    return closed_form(
        evaluation.model, evaluation.system, task, evaluation.cost_model, evaluation.constants
    )


def _other(key: str, value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    return _OTHERS[key].get(value) or _OTHERWISE[key]


def _switches(evaluation: "Evaluation[Any]") -> Iterator[tuple[str, Any]]:
    """Those that can act on the job, with the values that it is taken to have."""
    task, model = evaluation.task, evaluation.model
    spread_experts = task.ep > 1
    if served := getattr(evaluation, "deployment", None):
        values = dict(task) | {"kv_cache": served.kv_dtype, "chunked_prefill": served.chunked}
        acts = {
            "kv_cache": True,
            "chunked_prefill": task.mode != "decode",
            "routing": bool(model.experts),
            "enable_microbatch": spread_experts,
            "enable_eplb": spread_experts and task.routing == "real",
        }
    else:
        values = dict(task)
        replicated = evaluation.workload.layout.world > task.tp * task.pp
        acts = {
            "compiled": True,
            "attention": not model.has_tables,
            "recompute": task.trains and not model.has_tables,
            "grad_dtype": task.trains,
            "dp_overlap": replicated and (task.trains or task.zero == 3),
            "fp8_recipe": task.trains and task.precision == "fp8",
            **dict.fromkeys(("sequence_parallel", "tp_overlap"), task.tp > 1),
            **dict.fromkeys(("routing", "dispatcher", "ep_overlap"), spread_experts),
        }
    return ((key, values[key]) for key, can in acts.items() if can)
