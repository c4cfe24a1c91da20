"""The way into the engine: three configs, loaded, and the costs that price them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from perfmodel.config import parse, with_arrays, with_key, without_key
from perfmodel.constants import Calibration, Constants, load_calibration, shipped
from perfmodel.costs.base import CostModel
from perfmodel.errors import ConfigError, suggest
from perfmodel.files import Source, read_config
from perfmodel.lazy import cached_property
from perfmodel.lowering.constraints import enforce
from perfmodel.madmax.costs import MadMax
from perfmodel.models.loading import load_model
from perfmodel.models.structure import Model
from perfmodel.results.builder import ResultBuilder
from perfmodel.systems.cluster import System, load_system, with_system_keys
from perfmodel.tasks.rl.config import RLTask
from perfmodel.tasks.serving.config import ALIASES, SERVING_KEYS, ServingTask
from perfmodel.tasks.training.config import Task
from perfmodel.tasks.training.metrics import Training
from perfmodel.tasks.training.objectives import WithFrozenModel

AnyTask = Task | ServingTask | RLTask
Costs = str | CostModel | None
COST_MODELS = {each.name: each for each in (CostModel(), MadMax())}
_STEPPED_KEYS = frozenset(Task.model_fields).difference(ServingTask.model_fields, ALIASES)


def task_schema(data: Mapping[str, Any]) -> type[AnyTask]:
    kind = str(data.get("type") or "inference").strip().lower()
    if kind in ("rl", "grpo", "ppo") or "samples_per_step" in data:
        return RLTask
    infers = kind == "inference"
    # Both kinds of task have these two keys. They mean serving unless a key says otherwise.
    shared = {"length_spread", "max_num_tokens"} if _STEPPED_KEYS.isdisjoint(data) else set()
    return ServingTask if infers and not (SERVING_KEYS | shared).isdisjoint(data) else Task


def load_task(source: Source | AnyTask) -> AnyTask:
    """A task from a preset name, a path or a dict. A null leaves its key to the default.

    An inference task with any serving key, such as `mode` or `input_len`, is a `ServingTask`.
    """
    if isinstance(source, AnyTask):
        return source
    data, origin = read_config("task", source)
    given = {key: value for key, value in data.items() if value is not None}
    if task_schema(data) is RLTask:
        return parse(RLTask, given, origin)
    if task_schema(data) is Task:
        return parse(Task, given, origin)
    if foreign := sorted(_STEPPED_KEYS.intersection(given)):
        raise ConfigError(
            f"{origin}: '{min(SERVING_KEYS & data.keys())}' makes this an LLM serving task, which "
            f"has no '{foreign[0]}'; remove one of the two"
        )
    return serving_task(given, origin)


def serving_task(given: Mapping[str, Any], origin: str) -> ServingTask:
    for alias, key in ALIASES.items():
        if alias in given and key in given and given[alias] != given[key]:
            raise ConfigError(f"{origin}: {alias} and {key} are one key, and differ; keep one")
    return parse(ServingTask, {ALIASES.get(key, key): given[key] for key in given}, origin)


def choose_cost_model(model: Model, system: System, task: AnyTask, asked: Costs) -> CostModel:
    """`madmax` is the default when all three configs are in MAD-Max's format."""
    if asked is None:
        theirs = model.madmax_format and system.madmax_format
        asked = "madmax" if theirs and getattr(task, "madmax_format", False) else "calibrated"
    if not isinstance(asked, str | CostModel):
        raise ConfigError(f"cost_model = {asked!r}: give a name, or an instance of a CostModel")
    if isinstance(asked, str):
        if (name := asked.strip().lower()) not in COST_MODELS:
            raise ConfigError(f"cost model '{asked}' is not known; {suggest(asked, COST_MODELS)}")
        asked = COST_MODELS[name]
    if asked.framework and isinstance(task, ServingTask | RLTask):
        raise ConfigError(
            f"cost model '{asked.name}' cannot price serving: it has no KV cache and no cost for "
            "reading weights; use 'calibrated'"
        )
    return asked


@dataclass(frozen=True, eq=False)
class Case:
    """All that an evaluation needs."""

    model: Model
    system: System
    task: AnyTask
    cost_model: CostModel = COST_MODELS["calibrated"]
    constants: Constants = field(default_factory=shipped)

    def having(self, task: Mapping[str, Any], system: Mapping[str, Any] | None = None) -> "Case":
        """Return the case with other values, or arrays of them, that were checked already."""
        changed = with_arrays(self.system, system) if system else self.system
        return replace(self, system=changed, task=with_arrays(self.task, task))

    def changed(self, changes: Mapping[str, Any]) -> "Case":
        """Return the case as if its files had been edited and loaded again. The keys are written
        as in a sweep, such as task.tp or calibration.NAME, and None leaves a key out."""
        case = self
        if task := _of_kind(changes, "task"):
            case = replace(case, task=load_task(_with_keys(self.task.given(), task)))
        if system := _of_kind(changes, "system"):
            keys = with_system_keys(self.system.given(), system)
            left_out = (path for path, value in system.items() if value is None)
            case = replace(case, system=load_system(reduce(without_key, left_out, keys)))
        if constants := _of_kind(changes, "calibration"):
            given = {name: value for name, value in constants.items() if value is not None}
            case = replace(case, constants=self.constants.updated(given))
        return case

    @property
    def batchable(self) -> bool:
        """Whether its numeric keys may be arrays: not if it takes a replay, QoS is chosen, or
        layers are shared out among unlike GPUs."""
        if self.system.stage_gpus and getattr(self.task, "pp_layers", None) is None:
            return False
        if isinstance(self.task, RLTask) or getattr(self.task, "has_targets", False):
            return False
        return self.task.qos not in ("auto", "best") and not self.replayed

    @property
    def replayed(self) -> bool:
        return isinstance(self.task, ServingTask) and self.task.replayed

    @cached_property
    def evaluation(self) -> ResultBuilder[Any]:
        kind = _evaluation_class(self.task)
        return kind(self.model, self.system, self.task, self.cost_model, self.constants)

    def checked(self) -> ResultBuilder[Any]:
        """The evaluation of a batch of one, which must be legal."""
        enforce(self.evaluation.rules())
        return self.evaluation


def _evaluation_class(task: AnyTask) -> type[ResultBuilder[Any]]:
    """Serving and RL are loaded only for their own tasks, since a command would wait for them."""
    if isinstance(task, Task):
        return WithFrozenModel if task.has_frozen_model else Training
    if isinstance(task, RLTask):
        from perfmodel.tasks.rl.metrics import Reinforcement

        return Reinforcement
    from perfmodel.tasks.serving.replay import conversations, evaluation

    return conversations.replay_class(task) if task.replayed else evaluation.ClosedFormServing


def _with_keys(data: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return reduce(lambda keys, path: with_key(keys, path, changes[path]), changes, data)


def _of_kind(changes: Mapping[str, Any], kind: str) -> dict[str, Any]:
    start = f"{kind}."
    return {key.removeprefix(start): x for key, x in changes.items() if key.startswith(start)}


def load_case(
    model: Source | Model,
    system: Source | System,
    task: Source | AnyTask,
    cost_model: Costs = None,
    calibration: Calibration = None,
) -> Case:
    configs = load_model(model), load_system(system), load_task(task)
    return Case(*configs, choose_cost_model(*configs, cost_model), load_calibration(calibration))
