"""The model types by name."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import BaseModel

from perfmodel.config import parse
from perfmodel.errors import ConfigError
from perfmodel.models.checks import check_blocks
from perfmodel.models.structure import Model
from perfmodel.registry import Registry

Builder = TypeVar("Builder", bound=Callable[[Any], Model])


@dataclass(frozen=True)
class _ModelType:
    name: str
    build: Callable[[Any], Model]
    schema: type[BaseModel] | None

    @property
    def keys(self) -> Collection[str]:
        return self.schema.model_fields if self.schema else ()

    def __call__(self, keys: Mapping[str, Any], origin: str) -> Model:
        config = parse(self.schema, keys, origin) if self.schema else _Required(keys)
        try:
            model = self.build(config)
            if not isinstance(model, Model) or not model.blocks:
                raise ConfigError(f"model type '{self.name}' must return a Model with some blocks")
            if not is_built_in(self.build):
                check_blocks(model.blocks)
        except ConfigError as error:
            raise type(error)(f"{origin}: {error}") from None
        return replace(model, type=self.name)


class _Required(dict[str, Any]):
    """The keys of a type that has no schema: a missing one is the config's fault."""

    def __missing__(self, key: str) -> Any:
        raise ConfigError(f"'{key}' is required")


TYPES = Registry[_ModelType]("model type")
MADMAX_TYPES = Registry[_ModelType]("model type")  # the same names, in MAD-Max's format


def register_model(name: str) -> Callable[[Builder], Builder]:
    """Decorate a function from a config to a `Model`, to serve configs with this `type`.

    If its argument is annotated with a `Config` class, the keys are checked against that class.
    Otherwise it gets them as a dict.
    """
    return registrar(TYPES, name)


def registrar(table: Registry[_ModelType], name: str) -> Callable[[Builder], Builder]:
    if not isinstance(name, str) or not name.strip():
        raise ConfigError('a model type needs a name: write @register_model("MyType")')

    def register(build: Builder) -> Builder:
        arguments = list(inspect.signature(build, eval_str=True).parameters.values())
        if not arguments:
            raise ConfigError(f"the function of model type '{name}' must take the config")
        hint = arguments[0].annotation
        typed = isinstance(hint, type) and issubclass(hint, BaseModel)
        table.add(name, _ModelType(name, build, hint if typed else None), is_built_in(build))
        return build

    return register


def is_built_in(build: object) -> bool:
    return str(getattr(build, "__module__", "")).startswith("perfmodel.")


def model_types() -> list[str]:
    """The names that a config's `type` may take."""
    return sorted(entry.name for entry in TYPES.entries.values())
