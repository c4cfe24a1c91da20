"""Load a model: tell its config's format, and hand its keys to the type that it names."""

import copy
import pickle
import reprlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from perfmodel.config import Config, parse
from perfmodel.errors import ConfigError, UnknownKeyError, suggest
from perfmodel.files import Source, read_config, stem
from perfmodel.models import huggingface
from perfmodel.models.checks import check_blocks
from perfmodel.models.quantization import as_stored
from perfmodel.models.registry import MADMAX_TYPES, TYPES, is_built_in, model_types
from perfmodel.models.structure import AsLoaded, Model
from perfmodel.models.types.llm.towers import TowerConfig
from perfmodel.redaction import shown

# Every format allows these keys, and a type's function does not get them.
_LABELS = ("type", "name", "note", "quantization_config")
_SECTIONS = ("text_config", "vision_config")
_MADMAX_ONLY = {"bytes_per_nonemb_param", "bytes_per_emb_param", "entries_per_table", "mlp_dim"}


def load_model(source: Source | Model) -> Model:
    """A model from a preset name, path or dict, in perfmodel, MAD-Max or Hugging Face format."""
    if isinstance(source, Model):
        return _as_it_stands(source)
    data, origin = read_config("model", source)
    for label in ("name", "note"):
        if not isinstance(data.get(label), str | None):
            raise ConfigError(f"{origin}: {label} = {reprlib.repr(data[label])}: must be text")
    filed = "" if isinstance(source, Mapping) else stem(Path(source))
    users_type = "type" in data and str(data["type"]).strip().lower() not in TYPES.built_in
    model = _built(data, origin) if users_type or not filed else _filed(pickle.dumps(data), origin)
    named = (data.get(key) for key in huggingface.NAMING_KEYS)
    name = data.get("name") or filed or next(filter(None, named), model.type)
    config = _copied({**data, "name": name})
    as_loaded = AsLoaded(model, name, repr(config))
    return replace(model, name=name, sample=dict(model.sample), config=config, as_loaded=as_loaded)


def _as_it_stands(model: Model) -> Model:
    """Return a model whose `config` is true of it, since sweeps and records go by that. One that
    was edited has none, and one whose `config` was edited is built again."""
    before = model.as_loaded
    if model.is_edited:
        model = replace(model, config={}, as_loaded=None)
    elif before and model.config and (model.name, repr(model.config)) != before[1:]:
        renamed = {} if model.name == before.name else {"name": model.name}
        return load_model({**model.config, **renamed})
    if model.as_loaded is None:
        check_blocks(model.blocks)
    return model


def _built(data: Mapping[str, Any], origin: str) -> Model:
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
    return as_stored(model, data, origin)


@lru_cache(maxsize=16)
def _filed(keys: bytes, origin: str) -> Model:
    """A script that names one file in a loop builds its layers once, unless the file changes."""
    return _built(pickle.loads(keys), origin)


def _copied(keys: Mapping[str, Any]) -> dict[str, Any]:
    plain = str, int, float, bool
    return {key: x if type(x) in plain else copy.deepcopy(x) for key, x in keys.items()}


def own_config(model: Model) -> Config | None:
    """The checked keys of a model that was written in the format of a built-in type."""
    entry = TYPES.entries.get(str(model.config.get("type")).strip().lower())
    if not (entry and entry.schema and is_built_in(entry.build)) or model.madmax_format:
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


def without_unread_text(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a Hugging Face config without the free text that other tools left in it, which may
    hold anything. Other mappings stay as they are."""
    if "type" in config or config.keys().isdisjoint(huggingface.NAMING_KEYS):
        return config
    try:
        file = huggingface.read(config, "model")
        paths = {*file.keys_read(_keys_of), *file.tower.reads, *_keys_of("tower")}
    except ConfigError:  # a section of another config, which has been through here
        return config
    read = {key for path in (*paths, *_LABELS) for key in path.split(".")}

    def kept(keys: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in keys.items():
            if isinstance(value, Mapping) and (key not in read or key in _SECTIONS):
                yield key, dict(kept(value))
            elif key in read or not _holds_text(value):
                yield key, value

    return dict(kept(config))


def _holds_text(value: Any) -> bool:
    """Whether there is more in it than numbers and plain words, such as fp8."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_text, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and shown("", value) != value


def _keys_of(name: str) -> Collection[str]:
    return TowerConfig.model_fields if name == "tower" else TYPES.built_in[name.lower()].keys


def _from_type(name: object, keys: Mapping[str, Any], origin: str) -> Model:
    spelled = str(name).strip().lower()
    if spelled not in TYPES.entries:
        raise ConfigError(
            f"{origin}: type = {reprlib.repr(name)}: not a model type; "
            f"choose from {', '.join(model_types())}"
        )
    if spelled in MADMAX_TYPES.entries and not _MADMAX_ONLY.isdisjoint(keys):
        return replace(MADMAX_TYPES[spelled](keys, origin), madmax_format=True)
    return TYPES[spelled](keys, origin)


def _from_huggingface(config: Mapping[str, Any], origin: str) -> Model:
    file = huggingface.read(config, origin)
    file.check(_keys_of)
    with file.in_its_words():
        name, keys = file.translated(_keys_of)
        return TYPES.built_in[name.lower()](keys, origin)
