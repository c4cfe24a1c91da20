"""The model types by name, and the loader that picks one for a config."""

import copy
import inspect
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from perfmodel.config import Config, parse
from perfmodel.errors import ConfigError, UnknownKeyError, suggest
from perfmodel.files import Source, read_config, stem
from perfmodel.loading import load_plugin
from perfmodel.models import huggingface
from perfmodel.models.checks import check_blocks
from perfmodel.models.quantization import as_stored
from perfmodel.models.structure import Model
from perfmodel.registry import Registry

Builder = TypeVar("Builder", bound=Callable[[Any], Model])

_LABELS = (
    "type",
    "name",
    "note",
    "quantization_config",
)  # allowed in every format, and not passed to a type's function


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
            if not _is_built_in(self.build):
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
# Other built-in types give way to a user's of the same name, which may be the older.
_RESERVED = {"llm", "llm_moe", "vit", "seamless", "dlrm", "dlrm_moe", "dlrm_transformer"}
_MADMAX_ONLY = {"bytes_per_nonemb_param", "bytes_per_emb_param", "entries_per_table", "mlp_dim"}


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
        built_in = _is_built_in(build)
        entry = _ModelType(name, build, hint if typed else None)
        if not built_in and name.strip().lower() not in _RESERVED:
            table.entries[name.strip().lower()] = entry
        else:
            table.add(name, entry, built_in)
        return build

    return register


def _is_built_in(build: object) -> bool:
    return str(getattr(build, "__module__", "")).startswith("perfmodel.")


def model_types() -> list[str]:
    """The names that a config's `type` may take."""
    return sorted(entry.name for entry in TYPES.entries.values())


def load_model(source: Source | Model) -> Model:
    """A model from a preset name, path or dict, in perfmodel, MAD-Max or Hugging Face format."""
    if isinstance(source, Model):
        if not source.type:  # put together by hand
            check_blocks(source.blocks)
        return source
    data, origin = read_config("model", source)
    for label in ("name", "note"):
        if not isinstance(data.get(label), str | None):
            raise ConfigError(f"{origin}: {label} = {reprlib.repr(data[label])}: must be text")
    keys = {key: value for key, value in data.items() if key not in _LABELS}
    if "type" in data:
        model = _from_type(data["type"], keys, origin)
    elif not data.keys().isdisjoint(huggingface.NAMING_KEYS):
        model = _from_huggingface(keys, origin)
    else:
        raise ConfigError(
            f"{origin}: needs 'type' (one of {', '.join(model_types())}) "
            "or Hugging Face's 'model_type'"
        )
    filed = "" if isinstance(source, Mapping) else stem(Path(source))
    named = (data.get(key) for key in huggingface.NAMING_KEYS)
    name = data.get("name") or filed or next(filter(None, named), model.type)
    model = as_stored(model, data, origin)
    return replace(model, name=name, config=copy.deepcopy({**data, "name": name}))


def own_config(model: Model) -> Config | None:
    """The checked keys of a model that was written in the format of a built-in type."""
    entry = TYPES.entries.get(str(model.config.get("type")).strip().lower())
    if not (entry and entry.schema and _is_built_in(entry.build)) or model.madmax_format:
        return None
    keys = {key: value for key, value in model.config.items() if key not in _LABELS}
    return cast(Config, parse(entry.schema, keys, model.name))


def check_read(config: Mapping[str, Any], path: str, origin: str) -> None:
    """Refuse a change to a (dotted) key that a Hugging Face config would skip."""
    if "type" in config or config.keys().isdisjoint(huggingface.NAMING_KEYS):
        return
    file, (section, _, key) = huggingface.read(config, origin), path.rpartition(".")
    read = {*file.keys_read(_keys_of), *_LABELS}
    if section == "vision_config":
        read = {*file.tower.reads, *_keys_of("tower")}
    if not {key, path, path.partition(".")[0]} & read:
        raise UnknownKeyError(
            f"{origin}: '{key}' is not read, so changes nothing; {suggest(key, read)}"
        )


def _keys_of(name: str) -> Collection[str]:
    from perfmodel.models.types.llm.towers import TowerConfig  # it imports this module

    return TowerConfig.model_fields if name == "tower" else TYPES.built_in[name.lower()].keys


def _from_type(name: object, keys: Mapping[str, Any], origin: str) -> Model:
    spelled = str(name).strip().lower()
    if spelled not in TYPES.entries:
        raise ConfigError(
            f"{origin}: type = {reprlib.repr(name)}: not a model type; "
            f"choose from {', '.join(model_types())}"
        )
    if not _MADMAX_ONLY.isdisjoint(keys):
        load_plugin("madmax")
        if spelled in MADMAX_TYPES.entries:
            return replace(MADMAX_TYPES[spelled](keys, origin), madmax_format=True)
    return TYPES[spelled](keys, origin)


def _from_huggingface(config: Mapping[str, Any], origin: str) -> Model:
    file = huggingface.read(config, origin)
    file.check(_keys_of)
    with file.in_its_words():
        name, keys = file.translated(_keys_of)
        return TYPES.built_in[name.lower()](keys, origin)
