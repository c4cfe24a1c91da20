"""The way into the engine. `simulate` is `evaluate` for a batch of one."""

from collections.abc import Iterator
from typing import Protocol

from perfmodel.arrays import Num
from perfmodel.config import parse
from perfmodel.constants import Calibration, Constants, load_calibration
from perfmodel.errors import ConfigError, suggest
from perfmodel.files import Source, read_config
from perfmodel.models.registry import load_model
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.config import Task
from perfmodel.tasks.estimate import Estimate
from perfmodel.tasks.job import make_job
from perfmodel.tasks.programs import Programs
from perfmodel.tasks.result import Result
from perfmodel.tasks.rules import Rule, enforce
from perfmodel.tasks.serving.config import ALIASES, SERVING_KEYS, ServingTask
from perfmodel.tasks.serving.cycle import Cycle
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.served import Served
from perfmodel.tasks.stepped import Stepped

COST_MODELS = ("calibrated", "madmax")
AnyTask = Task | ServingTask
_STEPPED_KEYS = frozenset(Task.model_fields).difference(ServingTask.model_fields, ALIASES)


class Evaluation(Protocol):
    """A job whose numeric keys may be arrays. Nothing is worked out until it is asked for."""

    def rules(self) -> Iterator[Rule]:
        """What a row must satisfy for its columns to mean anything."""

    def columns(self) -> dict[str, Num]:
        """The result's scalar fields, each broadcastable to the batch."""

    def result(self) -> Result:
        """The whole result, for a legal batch of one."""


def load_task(source: Source | AnyTask) -> AnyTask:
    """A task from a preset name, a path or a dict. A null leaves its key to the default.

    An inference task with any serving key, such as `mode` or `input_len`, is a `ServingTask`.
    """
    if isinstance(source, AnyTask):
        return source
    data, origin = read_config("task", source)
    given = {key: value for key, value in data.items() if value is not None}
    infers = str(given.get("type", "inference")).strip().lower() == "inference"
    if not infers or SERVING_KEYS.isdisjoint(data):
        return parse(Task, given, origin)
    if foreign := sorted(_STEPPED_KEYS.intersection(given)):
        raise ConfigError(
            f"{origin}: '{min(SERVING_KEYS & data.keys())}' makes this an LLM serving task, which "
            f"has no '{foreign[0]}'; remove one of the two"
        )
    renamed = {old: new for old, new in ALIASES.items() if new not in given}
    return parse(ServingTask, {renamed.get(key, key): given[key] for key in given}, origin)


def choose_cost_model(model: Model, system: System, task: AnyTask, asked: str | None) -> str:
    """`madmax` is the default when all three configs are in MAD-Max's format."""
    if asked is None:
        theirs = isinstance(task, Task) and task.madmax_format
        return "madmax" if theirs and model.madmax_format and system.madmax_format else "calibrated"
    if (name := str(asked).strip().lower()) not in COST_MODELS:
        raise ConfigError(f"cost model '{asked}' is not known; {suggest(asked, COST_MODELS)}")
    if name == "madmax" and isinstance(task, ServingTask):
        raise ConfigError(
            "cost model 'madmax' cannot price serving: it has no KV cache and no cost for reading "
            "weights; use 'calibrated'"
        )
    return name


def batchable(task: AnyTask) -> bool:
    """Whether a task's numeric keys may be arrays. QoS that is chosen per layout rules it out."""
    return isinstance(task, ServingTask) or task.qos not in ("auto", "best")


def evaluate(
    model: Model, system: System, task: AnyTask, cost_model: str, constants: Constants
) -> Evaluation:
    if isinstance(task, ServingTask):
        return Served(Cycle(Deployment(model, system, task), constants))
    job = make_job(model, system, task, "madmax" if cost_model == "madmax" else None)
    return Stepped(Estimate(Programs(job), cost_model, constants))


def simulate(
    model: Source | Model,
    system: Source | System,
    task: Source | AnyTask,
    *,
    cost_model: str | None = None,
    calibration: Calibration = None,
) -> Result:
    """Predict one job. Each config may also be a preset name, a path or a dict."""
    model, system, task = load_model(model), load_system(system), load_task(task)
    name = choose_cost_model(model, system, task, cost_model)
    evaluation = evaluate(model, system, task, name, load_calibration(calibration))
    enforce(evaluation.rules())
    return evaluation.result()
