"""What a captured module cannot do: a capture holds the code that ran, on its own inputs."""

from collections.abc import Iterator

from perfmodel.arrays import Num, some
from perfmodel.errors import ConfigError
from perfmodel.lowering.constraints import Rule, shown
from perfmodel.models.structure import Capture
from perfmodel.tasks.training.config import LENGTH_KEYS, SAMPLE_KEYS, Task
from perfmodel.tasks.training.job import Job

_AGAIN = "and capture it again"
# Keys that would change the module's code, and what to do in their place.
_CODE_KEYS = {
    **dict.fromkeys(
        ("freeze", "freeze_layers", "min_frozen_layer"), f"set requires_grad to False, {_AGAIN}"
    ),
    **dict.fromkeys(LENGTH_KEYS, "leave it out: every sample has the captured length"),
    "lora_rank": f"add the adapters to the module, {_AGAIN}",
    "quantize": "leave it out",
    "fused_loss": "leave it out: the loss is priced as it ran",
    "compiled": "set it to false: the operators are priced one by one, as they ran",
}
_PRECISIONS = ("bf16", "fp16", "tf32", "fp32")
_POLICIES = ("none", "half", "full")


def captured_rules(job: Job, capture: Capture) -> Iterator[Rule]:
    _check_keys(job)
    task, layout = job.task, job.layout
    for name, key in SAMPLE_KEYS.items():
        if (given := getattr(task, key)) is not None:
            yield Rule(
                f"{key} must be that of the capture",
                given == job.model.sample.get(name, -1),
                lambda: f"its inputs were {capture.inputs}; leave the key out, or capture others",
            )
    degrees: dict[str, Num] = {"tp": task.tp, "cp": task.cp, "ep": task.ep}
    for plan in layout.plans.values() if task.has_strategies else ():
        degrees["tp"] = degrees["tp"] * plan.tp.size
    for key, degree in degrees.items():
        yield Rule(
            f"{key} must be 1 for a captured module",
            degree == 1,
            lambda: "a capture does not say how to shard a layer; use dp, zero or pp",
        )
    yield Rule(
        "recompute must be none, half or full for a captured module",
        task.recompute in _POLICIES,
        lambda: f"{task.recompute} picks among a transformer's own parts; use recompute_layers",
    )
    shared = sum(block.tied_params for block in job.blocks if block.depth)
    yield Rule(
        "pp must be 1 where a captured module's layers share weights",
        (task.pp == 1) | (shared == 0),
        lambda: f"they read {shown(shared)} parameters of earlier layers; use dp or zero",
    )


def _check_keys(job: Job) -> None:
    task = job.task
    for key, advice in _CODE_KEYS.items():
        if some(getattr(task, key) != Task.model_fields[key].default):
            raise ConfigError(f"{key} cannot change the code of a captured module; {advice}")
    if task.precision not in _PRECISIONS:
        raise ConfigError(
            f"precision = {task.precision}: a module is captured in {', '.join(_PRECISIONS)}"
        )
    if task.attention == "unfused" and "attention" in job.given_keys:
        raise ConfigError(
            f"attention = unfused cannot change the code of a captured module; change it, {_AGAIN}"
        )
