"""How a framework behaves, as one value. No other code asks which framework it is."""

from collections.abc import Mapping
from functools import cache, reduce
from typing import Any

from pydantic import Field

from perfmodel.config import Config, parse
from perfmodel.errors import ConfigError, UnknownKeyError, suggest
from perfmodel.files import read_data
from perfmodel.frameworks.serving import ServingConventions
from perfmodel.frameworks.tables import TableConventions
from perfmodel.frameworks.training import (
    DataParallelConventions,
    KernelConventions,
    ShardingConventions,
    UpdateConventions,
)

_FIRST_ERA = 2024  # of the measured serving runs; it stands for earlier years too


class Conventions(Config):
    """The defaults here are `other`'s. data/frameworks/ holds what each framework changes."""

    name: str = "other"
    defaults: Mapping[str, Any] = Field(default_factory=dict)  # for the keys a task leaves out
    runtime: tuple[str, ...] = ()  # keys of its fitted constants, the most specific first

    kernels: KernelConventions
    update: UpdateConventions
    sharding: ShardingConventions
    data_parallel: DataParallelConventions
    tables: TableConventions
    serving: ServingConventions

    # What a search may propose: key to allowed values
    runs: Mapping[str, tuple[Any, ...]] = Field(default_factory=dict)
    refuses: Mapping[str, Mapping[str, Any]] = Field(default_factory=dict)  # words to key to values

    def flat(self) -> dict[str, Any]:
        """Return every convention under the one name that files and tasks give it."""
        values = dict(self)
        grouped = {key: value for concern in CONCERNS for key, value in values.pop(concern)}
        return values | grouped


CONCERNS: dict[str, type[Config]] = {
    name: field.annotation
    for name, field in Conventions.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Config)
}


@cache
def _entries() -> dict[str, dict[str, Any]]:
    """Return each framework's table, joined with the rules for what it can launch."""
    behaviours = read_data("frameworks/training.toml") | read_data("frameworks/serving.toml")
    rules = read_data("frameworks/launchable.toml")
    return {name: _amended(entry, rules.get(name, {})) for name, entry in behaviours.items()}


def frameworks(role: str) -> list[str]:
    """The names that a task's `framework`, or a serving task's `engine`, may take."""
    return [name for name, entry in _entries().items() if role in entry["roles"]]


def conventions(
    given: str | Mapping[str, Any], year: int | None, role: str, zero: int = 0
) -> Conventions:
    """As they stood in `year`, at a stage of ZeRO: a framework's by name, or {"base": name} with
    the keys that differ. An engine's last key for fitted constants is its era."""
    if isinstance(given, str):
        return _named(given, year, role, zero)
    entry = {"base": "other", "name": "custom", **given}
    if entry["base"] not in frameworks(role):
        raise ConfigError(f"base = {entry['base']!r}: {suggest(entry['base'], frameworks(role))}")
    base = _named(entry.pop("base"), year, role, zero)
    return _grouped(_amended(base.flat(), entry), role)


@cache
def _named(name: str, year: int | None, role: str, zero: int) -> Conventions:
    values: dict[str, Any] = _settings(name, year) | {"name": name}
    stages = sorted(values.pop("from_zero", {}).items())
    values = reduce(_amended, (each for stage, each in stages if zero >= int(stage)), values)
    if role == "engine" and year is not None:
        values["runtime"] = (*values.get("runtime", ()), str(max(year, _FIRST_ERA)))
    return _grouped(values, role)


def _grouped(flat: Mapping[str, Any], origin: str) -> Conventions:
    """Check flat keys, and sort them by concern. `origin` names them in an error."""
    rest, groups = dict(flat), {}
    for name, concern in CONCERNS.items():
        keys = {key: rest.pop(key) for key in concern.model_fields if key in rest}
        groups[name] = parse(concern, keys, origin)
    shared = Conventions.model_fields.keys() - CONCERNS.keys()
    if unknown := rest.keys() - shared:
        known = [*shared, *(key for group in CONCERNS.values() for key in group.model_fields)]
        key = min(unknown)
        raise UnknownKeyError(f"{origin}: unknown key '{key}'; {suggest(key, sorted(known))}")
    return parse(Conventions, rest | groups, origin)


def _settings(name: str, year: int | None) -> dict[str, Any]:
    """What a framework's entry changes in `year`, with all that it inherits."""
    entry = _entries()[name]
    values = _settings(entry["base"], year) if "base" in entry else {}
    own = {key: entry[key] for key in entry.keys() - {"base", "before", "roles", "source"}}
    eras = sorted(entry.get("before", {}).items(), reverse=True)
    earlier = (era for end, era in eras if year is not None and year < int(end))
    return reduce(_amended, (own, *earlier), values)


def _amended(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    tables = {key: each for key, each in changes.items() if isinstance(each, dict)}
    joined = {k: {**values[k], **v} for k, v in tables.items() if isinstance(values.get(k), dict)}
    return {**values, **changes, **joined}
