"""The table of architectures: what each `model_type` means. Its rows are in data/architectures/,
whose README explains their columns."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import Any, NamedTuple, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, create_model

from perfmodel.config import Config, parse
from perfmodel.files import PACKAGE, read_data

Keys: TypeAlias = dict[str, Any]
Rule = TypeVar("Rule", bound=Callable[..., Keys])

_RULES: dict[str, Callable[..., Keys]] = {}


class Architecture(NamedTuple):
    type: str = ""
    features: tuple[str, ...] = ()
    ignores: tuple[str, ...] = ()
    renames: Mapping[str, str | list[str]] = {}
    defaults: Mapping[str, Any] = {}
    nested: Mapping[str, Any] = {}
    on: Mapping[str, Keys] = {}
    off: Mapping[str, Keys] = {}
    words: Mapping[str, Mapping[str, Keys]] = {}
    lists: Mapping[str, Mapping[str, Keys]] = {}
    every: Mapping[str, Mapping[str, list[str]]] = {}
    at: Mapping[str, Keys] = {}
    rules: tuple[str, ...] = ()
    language: str = ""
    tower: str = ""
    requires: tuple[str, ...] = ()

    @property
    def reads(self) -> set[str]:
        """The file's keys that it names."""
        columns = self.renames, self.on, self.off, self.words, self.lists, self.every, self.at
        return set().union(*columns, *(_arguments(name).model_fields for name in self.rules))


def rule(function: Rule) -> Rule:
    """Name a function that a row may list under `rules`. It gets the keys so far, and its other
    arguments are those of the keys that it reads, checked against their annotations."""
    _RULES[function.__name__] = function
    return function


def apply_rule(name: str, keys: Keys, origin: str) -> Keys:
    return _RULES[name](keys, **dict(parse(_arguments(name), keys, origin)))


class _Lenient(Config):
    model_config = ConfigDict(extra="ignore")


@cache
def _arguments(name: str) -> type[BaseModel]:
    _, *own = inspect.signature(_RULES[name]).parameters.values()
    fields: Keys = {x.name: (x.annotation, ... if x.default is x.empty else x.default) for x in own}
    return create_model(name, __base__=_Lenient, **fields)


@cache
def _one_key(key: str, kind: Any) -> type[BaseModel]:
    fields: Keys = {key: (kind, ...)}
    return create_model("Key", __base__=_Lenient, **fields)


def checked(keys: Keys, key: str, kind: Any, origin: str) -> Any:
    return getattr(parse(_one_key(key, kind), keys, origin), key)


@cache
def _rows() -> dict[str, Keys]:
    files = sorted((PACKAGE / "data" / "architectures").glob("*.toml"))
    return {k: v for path in files for k, v in read_data(f"architectures/{path.name}").items()}


def names() -> list[str]:
    return [name for name in _rows() if not name.startswith("_")]


@cache
def architecture(name: str) -> Architecture:
    return Architecture(**_inherited(name))


def _inherited(name: str) -> Keys:
    own = dict(_rows()[name])
    return reduce(_amended, [*map(_inherited, own.pop("base", "").split()), own], {})


def _amended(row: Keys, changes: Keys) -> Keys:
    """Tables and lists grow; anything else is replaced."""
    grown = {k: {**row.get(k, {}), **v} for k, v in changes.items() if isinstance(v, dict)}
    lists = {k: v for k, v in changes.items() if isinstance(v, list | tuple)}
    longer = {k: tuple(dict.fromkeys([*row.get(k, ()), *v])) for k, v in lists.items()}
    return row | changes | grown | longer
