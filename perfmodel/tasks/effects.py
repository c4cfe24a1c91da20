"""Find the keys that have no effect, by trial: a key has none if nothing changes when it is left
out or given other values. No list says which key needs what, so a new key is covered at once."""

import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial, reduce
from itertools import chain, islice
from typing import Any, Literal, get_args, get_origin

from perfmodel.config import Config, declared, with_key, without_key
from perfmodel.errors import ConfigError
from perfmodel.models.registry import load_model, own_config
from perfmodel.models.structure import Model, Sample
from perfmodel.results.diagnosis import no_effect
from perfmodel.results.evaluation import Evaluation
from perfmodel.systems.cluster import load_system
from perfmodel.tasks.case import Case, load_task
from perfmodel.tasks.config import TaskKeys
from perfmodel.tasks.serving.config import PREFILL_KEYS, TRAFFIC_KEYS

_MOST_CASES = 6  # of a sweep or a plan, in which a key is tried before it is given up
_SPOKEN = {"source": "text", "target": "speech"}  # it runs the modules that the default does not
_LOADERS: dict[str, Callable[[Any], Any]] = {"system": load_system, "task": load_task}


def without_effect(
    cases: Iterable[Case], swept: Mapping[str, Sequence[Any]], chosen: Container[str] = ()
) -> list[str]:
    """A warning for each key that acts in none of some legal cases. `swept` gives further keys,
    such as task.year, with their values; `chosen` those to leave untried, by path or in full."""
    dead: list[str] | None = None
    for full in islice(cases, _MOST_CASES):
        case = full if not full.replayed else replace(full, task=full.evaluation.stand_in)
        if dead is None:
            sure = {"", *TaskKeys.untried, "num_devices"}
            sure |= {*TRAFFIC_KEYS, *PREFILL_KEYS, "length_spread"} if full.replayed else set()
            sure |= {"seq_len"} if case.model.is_language_model else set()
            keys = dict.fromkeys(x for x in (*_stated(case), *swept) if x not in chosen)
            dead = [
                x for x in keys if (path := x.partition(".")[2]) not in sure and path not in chosen
            ]
        trial = _Trial(case)
        if not (dead := [key for key in dead if not trial.acts(key, swept.get(key, ()))]):
            break
    return [no_effect(key.removeprefix("task.")) for key in dead or ()]


def changed_keys(config: Config) -> Iterator[str]:
    """The (dotted) keys that a config gives, other than at their declared defaults."""
    for key, info in type(config).model_fields.items():
        value = getattr(config, key)
        if key in config.untried or key not in config.model_fields_set or info.is_required():
            continue
        if isinstance(value, Config):
            yield from (f"{key}.{inner}" for inner in changed_keys(value))
        elif value != info.get_default(call_default_factory=True):
            yield key


def _stated(case: Case) -> Iterator[str]:
    if "type" in case.model.config:
        yield from _idle_model_keys(json.dumps(case.model.config, default=str))
    # A MAD-Max file must bring its utilisations, and a fabric has its shape whatever the job uses.
    facts = ("utilisation.",) * case.system.madmax_format
    shape = "topology", "gpus_per_board", "groups", "switches_per_group", "endpoints_per_switch"
    facts += tuple(f"network.{key}" for key in shape if case.cost_model.name == "calibrated")
    yield from (f"system.{key}" for key in changed_keys(case.system) if not key.startswith(facts))
    yield from (f"task.{key}" for key in changed_keys(case.task))


class _Trial:
    def __init__(self, case: Case) -> None:
        self.case, self.evaluation = case, case.evaluation
        self._columns = cache(partial(_central, self.evaluation))

    def acts(self, key: str, values: Sequence[Any]) -> bool:
        """A switch that only waits for a degree above 1, as in a sweep, counts as acting."""
        kind, _, path = key.partition(".")
        if kind == "model":
            return _shapes(self.case.model, path, values)
        wider = map(_Trial, _wider(self.case) if kind == "task" else ())
        return any(trial._acts_here(kind, path, values) for trial in chain([self], wider))

    def _acts_here(self, kind: str, path: str, values: Sequence[Any]) -> bool:
        def differs(keys: dict[str, Any]) -> bool:
            other = replace(self.case, **{kind: _LOADERS[kind](keys)}).checked()
            if (
                kind == "task"
                and path not in keys
                and not values
                and dict(other.task) == dict(own.task)
            ):
                return True  # it states its framework's default
            same = other.peak_memory_bytes == own.peak_memory_bytes
            return not (same and _central(other) == columns())

        config, own, columns = getattr(self.case, kind), self.evaluation, self._columns
        return _matters(_variants(config, config.given(), path, values), differs)


def _central(evaluation: Evaluation[Any]) -> dict[str, Any]:
    """Stating a switch narrows the range, even where it changes nothing."""
    return {k: x for k, x in evaluation.columns().items() if not k.endswith(("_low", "_high"))}


def _matters(variants: Iterable[dict[str, Any]], differs: Callable[[dict[str, Any]], bool]) -> bool:
    """A key that can take no other legal value is a check on the others, and matters too."""
    legal = []
    for keys in variants:
        try:
            if differs(keys):
                return True
            legal.append(True)
        except ConfigError:
            legal.append(False)
    return not any(legal[1:] or legal)


def _wider(case: Case) -> Iterator[Case]:
    """The job on twice the GPUs, with each degree that is 1 doubled in turn."""
    given = without_key(case.task.given(), "dp")
    given |= {key: 4 * given[key] for key in given.keys() & {"global_batch"}}
    for degree in case.evaluation.waits_for:
        if degree == "dp" or getattr(case.task, degree) == 1:
            with suppress(ConfigError):
                system = case.system.given() | {"num_devices": 2 * case.system.num_devices}
                task = load_task(given if degree == "dp" else given | {degree: 2})
                (wide := replace(case, system=load_system(system), task=task)).checked()
                yield wide


@lru_cache(maxsize=64)
def _idle_model_keys(text: str) -> list[str]:
    with suppress(ConfigError):
        if config := own_config(model := load_model(json.loads(text))):
            return [f"model.{key}" for key in changed_keys(config) if not _shapes(model, key, ())]
    return []


def _shapes(model: Model, path: str, values: Sequence[Any]) -> bool:
    """Whether a key changes a model's blocks."""
    variants = _variants(own_config(model), model.config, path, values)
    return _matters(variants, lambda keys: _outline(load_model(keys)) != _outline(model))


def _outline(model: Model) -> list[Any]:
    samples = [Sample(**{**model.sample, **keys}) for keys in ({}, _SPOKEN)]
    blocks = [(x.layers, x.repeat, [*map(x.lengths, samples)]) for x in model.blocks]
    return [blocks, model.sample, model.max_positions, model.precision, model.embedding_dtype]


def _variants(
    config: Config | None, keys: Mapping[str, Any], path: str, values: Sequence[Any]
) -> Iterator[dict[str, Any]]:
    """The keys without one, and then with other values of it."""
    yield without_key(keys, path)
    *outer, last = path.split(".")
    config = reduce(lambda inner, key: getattr(inner, key, None), outer, config)
    if isinstance(config, Config) and last in type(config).model_fields:
        marks = list(declared(type(config).model_fields[last]))
        # A torus would change the nodes too, and so make any topology seem to act.
        values = [*values, *(x for x in _others(getattr(config, last), marks) if x != "torus")]
    yield from (with_key(keys, path, value) for value in values)


def _others(value: Any, marks: list[Any]) -> list[Any]:
    """A few values far from `value`, of those that its declaration allows."""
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
