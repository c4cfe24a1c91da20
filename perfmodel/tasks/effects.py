"""Find the keys that have no effect, by trial: a key has none if nothing changes when it is left
out or given other values. No list says which key needs what, so a new key is covered at once."""

import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, reduce
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal, cast, get_args, get_origin

from perfmodel.config import Config, declared, with_key, without_key
from perfmodel.errors import ConfigError
from perfmodel.lazy import cached_property
from perfmodel.models.loading import load_model, own_config
from perfmodel.models.structure import Model, Sample
from perfmodel.results.diagnosis import no_effect
from perfmodel.results.evaluation import Evaluation
from perfmodel.tasks.case import Case
from perfmodel.tasks.config import TaskKeys
from perfmodel.tasks.rl.config import RLTask
from perfmodel.tasks.serving.config import PREFILL_KEYS, TRAFFIC_KEYS
from perfmodel.tasks.training.config import Task
from perfmodel.tasks.training.spellings import FREEZE_SWITCHES

if TYPE_CHECKING:
    from perfmodel.tasks.rl.metrics import Reinforcement

_MOST_CASES = 6  # of a sweep or a plan, in which a key is tried before it is given up
_SPOKEN = {"source": "text", "target": "speech"}  # it runs the modules that the default does not
_PICTURED = {"images_per_sample": 1}  # and this, a vision tower
_SHAPE_KEYS = ("topology", "gpus_per_board", "groups", "switches_per_group", "endpoints_per_switch")


def without_effect(
    cases: Iterable[Case], swept: Mapping[str, Sequence[Any]], chosen: Container[str] = ()
) -> list[str]:
    """Return a warning for each key that was given, and acts in none of some legal cases.

    `swept` adds keys, such as task.year or calibration.NAME, with their values. `chosen` names
    keys to leave untried, with or without their kind.
    """
    idle: list[str] | None = None
    inner: list[str] = []
    for case in islice(cases, _MOST_CASES):
        if idle is None:
            inner = [] if swept else list(_in_sections(case))
            keys, sure = dict.fromkeys((*_stated(case), *swept)), _sure_to_act(case)
            paths = {key: key.partition(".")[2] for key in keys if key not in chosen}
            idle = [key for key, path in paths.items() if path not in sure and path not in chosen]
        quick = case.evaluation.stand_in
        trial = _Trial(case if quick is case.task else replace(case, task=quick))
        if not (idle := [key for key in idle if not trial.acts(key, swept.get(key, ()))]):
            break
    return [no_effect(name) for key in idle or () for name in _as_written(key, case, swept)] + inner


def _in_sections(case: Case) -> Iterator[str]:
    """Yield the warnings for the keys of an RL task's two sections, each tried on its own case."""
    if not isinstance(case.task, RLTask):
        return
    step = cast("Reinforcement", case.evaluation)
    for name, own in ("rollout", step.rollout.engines), ("train", step.trainer.update):
        part, given = replace(case, system=own.system, task=own.given), getattr(step.given, name)
        derived = set(_stated(part)).difference(f"task.{key}" for key in given)
        yield from (f"{name}.{line}" for line in without_effect([part], {}, derived))


def _as_written(key: str, case: Case, swept: Container[str]) -> list[str]:
    """Return a key as its user gave it: MAD-Max's switches became names in `freeze` on loading."""
    if key == "task.freeze" and key not in swept and isinstance(task := case.task, Task):
        absent = {block.name for block in case.model.blocks}.isdisjoint(task.freeze)
        if set(task.freeze) <= set(FREEZE_SWITCHES) and (absent or task.madmax_format):
            return [f"freeze_{name}" for name in task.freeze]
    return [key.removeprefix("task.")]


def changed_keys(config: Config) -> Iterator[str]:
    """Yield the (dotted) keys that a config gives, other than at their declared defaults."""
    for key, info in type(config).model_fields.items():
        value = getattr(config, key)
        if key in config.untried or key not in config.model_fields_set or info.is_required():
            continue
        if isinstance(value, Config):
            yield from (f"{key}.{inner}" for inner in changed_keys(value))
        elif value != info.get_default(call_default_factory=True):
            yield key


def _stated(case: Case) -> Iterator[str]:
    """Yield the keys that the user gave, and that are worth a trial."""
    if "type" in case.model.config:
        yield from _idle_model_keys(json.dumps(case.model.config, default=str))
    # A MAD-Max file must bring its utilisations, and a fabric has its shape whatever the job uses.
    facts = ["utilisation."] if case.system.madmax_format else []
    facts += [f"network.{key}" for key in _SHAPE_KEYS if case.cost_model.reads_fabric]
    yield from (f"system.{x}" for x in changed_keys(case.system) if not x.startswith(tuple(facts)))
    yield from (f"task.{key}" for key in changed_keys(case.task))


def _sure_to_act(case: Case) -> set[str]:
    sure = {"", *TaskKeys.untried, "num_devices"}
    if case.replayed:  # the quick task that stands in for a replay cannot show what these do
        sure |= {*TRAFFIC_KEYS, *PREFILL_KEYS, "length_spread"}
    quick = dict(case.evaluation.stand_in)
    sure |= {key for key, value in case.task if value != quick[key]}
    return sure | {"seq_len"} if case.model.is_language_model else sure


class _Trial:
    """One legal case, on which keys are tried."""

    def __init__(self, case: Case) -> None:
        self.case = case

    @cached_property
    def _figures(self) -> dict[str, Any]:
        return _central(self.case.evaluation)

    def acts(self, key: str, values: Sequence[Any]) -> bool:
        """A switch that only waits for a degree above 1, as in a sweep, counts as acting."""
        kind, _, path = key.partition(".")
        if kind == "model":
            return _shapes(self.case.model, path, values)
        wider = map(_Trial, _wider(self.case) if kind == "task" else ())
        return any(trial._acts_here(key, values) for trial in chain([self], wider))

    def _acts_here(self, key: str, values: Sequence[Any]) -> bool:
        (kind, _, path), given = key.partition("."), self.case.evaluation

        def differs(value: Any) -> bool:
            other = self.case.changed({key: value}).checked()
            left_out = kind == "task" and value is None and not values
            if left_out and dict(other.task) == dict(given.task):
                return True  # it states its framework's default
            same_memory = other.peak_memory_bytes == given.peak_memory_bytes
            return not (same_memory and _central(other) == self._figures)

        return _matters(_values_to_try(getattr(self.case, kind, None), path, values), differs)


def _central(evaluation: Evaluation[Any]) -> dict[str, Any]:
    """Return the figures without their ranges, which a stated switch narrows whatever it does."""
    return {k: x for k, x in evaluation.columns().items() if not k.endswith(("_low", "_high"))}


def _matters(values: Iterable[Any], differs: Callable[[Any], bool]) -> bool:
    """A key that can take no other legal value is a check on the others, and matters too."""
    legal = []
    for value in values:
        try:
            if differs(value):
                return True
            legal.append(True)
        except ConfigError:
            legal.append(False)
    return not any(legal[1:] or legal)


def _wider(case: Case) -> Iterator[Case]:
    """Yield the job on twice the GPUs, with each degree that is 1 doubled in turn."""
    larger = {"system.num_devices": 2 * case.system.num_devices, "task.dp": None}
    for key, factor in (("global_batch", 4), ("world_size", 2)):
        if given := getattr(case.task, key, None):
            larger[f"task.{key}"] = factor * given
    for degree in case.evaluation.waits_for:
        if degree == "dp" or getattr(case.task, degree) == 1:
            with suppress(ConfigError):
                wide = case.changed(larger if degree == "dp" else larger | {f"task.{degree}": 2})
                wide.checked()
                yield wide


@lru_cache(maxsize=64)
def _idle_model_keys(text: str) -> list[str]:
    with suppress(ConfigError):
        if config := own_config(model := load_model(json.loads(text))):
            return [f"model.{key}" for key in changed_keys(config) if not _shapes(model, key, ())]
    return []


def _shapes(model: Model, path: str, values: Sequence[Any]) -> bool:
    """Return whether a key changes a model's blocks."""

    def differs(value: Any) -> bool:
        keys = with_key(model.config, path, value)
        other = load_model(without_key(keys, path) if value is None else keys)
        return _outline(other) != _outline(model)

    return _matters(_values_to_try(own_config(model), path, values), differs)


def _outline(model: Model) -> list[Any]:
    samples = [Sample(**{**model.sample, **keys}) for keys in ({}, _SPOKEN, _PICTURED)]
    blocks = [(x.layers, x.repeat, [*map(x.lengths, samples)]) for x in model.blocks]
    formats = model.precision, model.embedding_dtype, model.checkpoint
    return [blocks, model.sample, model.max_positions, formats]


def _values_to_try(config: Config | None, path: str, values: Sequence[Any]) -> Iterator[Any]:
    """Yield None, which leaves a key out, then `values`, then others that it may take."""
    yield from (None, *values)
    *outer, last = path.split(".")
    config = reduce(lambda inner, key: getattr(inner, key, None), outer, config)
    if isinstance(config, Config) and last in type(config).model_fields:
        marks = list(declared(type(config).model_fields[last]))
        # A torus would change the nodes too, and so make any topology seem to act.
        yield from (x for x in _others(getattr(config, last), marks) if x != "torus")


def _others(value: Any, marks: list[Any]) -> list[Any]:
    """Return a few values far from `value`, of those that its declaration allows."""
    words = [word for mark in marks if get_origin(mark) is Literal for word in get_args(mark)]
    if isinstance(value, tuple):  # a list of words restates no default, so leaving it out tells
        numbers = value and not isinstance(value[0], str)
        return [[other, *value[1:]] for other in _others(value[0], marks)] if numbers else []
    if words or isinstance(value, bool):
        return [word for word in words or (True, False) if word != value]
    if not isinstance(value, int | float):
        return []
    least = (mark.ge for mark in marks if getattr(mark, "ge", None) is not None)
    return [other for other in (*least, 2 * value) if other != value]
