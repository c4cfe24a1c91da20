"""Read a config.json of transformers or diffusers into the keys of one of perfmodel's types."""

import importlib
import pkgutil
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from perfmodel.config import with_key
from perfmodel.errors import ConfigError, suggest
from perfmodel.models.huggingface import table
from perfmodel.models.huggingface.row import applied, spellings
from perfmodel.models.huggingface.table import Architecture, Keys
from perfmodel.models.huggingface.unread import OWN_FORMAT, refuse_unread

for _module in pkgutil.iter_modules(__path__):  # those with rules name them as they are imported
    importlib.import_module(f"{__name__}.{_module.name}")

MAX_KEYS = 4096
NAMING_KEYS = ("model_type", "_class_name")
_SECTIONS = ("text_config", "attn_config", "ffn_config")  # whose keys count as the file's own
_OURS = ("scan", "vision", "audio")  # sections of our own, which may stand in such a file

KeysOf = Callable[[str], Collection[str]]  # of a model type


def _find(name: object, origin: str, key: str = "model_type") -> Architecture:
    known = {each.lower(): each for each in table.names()}
    if (spelled := str(name).strip().lower()) not in known:
        raise ConfigError(
            f"{origin}: {key} = {reprlib.repr(name)}: unknown; {suggest(spelled, known.values())}; "
            f"or set {key} to a known one that is built alike; or {OWN_FORMAT}"
        )
    return table.architecture(known[spelled])


def _section(config: Mapping[str, Any], name: str, origin: str) -> Keys:
    if not isinstance(inner := config.get(name) or {}, Mapping):
        raise ConfigError(f"{origin}: {name} = {reprlib.repr(inner)}: must be an object")
    return {str(key): value for key, value in inner.items()}


class HfConfig(NamedTuple):
    """A file, and its rows: its own, and those of its language model and its vision tower."""

    given: Keys  # a section's keys are there too, dotted
    own: Architecture
    language: Architecture
    tower: Architecture
    origin: str

    def keys_read(self, keys_of: KeysOf) -> set[str]:
        rows = self.own, self.language
        known = keys_of(self.own.type or self.language.type)
        return {*known, *NAMING_KEYS, "architectures"}.union(*(row.reads for row in rows))

    def check(self, keys_of: KeysOf) -> None:
        given, own, language, _, origin = self
        ignored = {*own.ignores, *language.ignores}
        heeded = {key: value for key, value in given.items() if key not in ignored}
        refuse_unread(heeded, self.keys_read(keys_of), {*own.features, *language.features}, origin)

    def translated(self, keys_of: KeysOf) -> tuple[str, Keys]:
        """The model's type, and the keys of that type."""
        given, own, language, tower, origin = self
        keys = applied(language, given, origin, "text_config" in given) if own.language else given
        if own.tower and given.get("vision_config") is not None:
            inner = applied(tower, _section(given, "vision_config", origin), origin, nested=True)
            keys = {f"vision.{k}": inner[k] for k in keys_of("tower") if k in inner} | keys
        keys = applied(own, keys, origin)
        name = keys.get("type") or own.type or language.type
        known, found = keys_of(name), dict[str, Any]()
        for key, value in keys.items():
            section, dot, _ = key.partition(".")
            # A row's defaults for a tower do not make one.
            there = section not in _OURS[1:] or any(
                given.get(x) is not None for x in (section, f"{section}_config")
            )
            if section in known and (section in _OURS) == bool(dot) and there:
                found = with_key(found, key, value)
        return name, found

    @contextmanager
    def in_its_words(self) -> Iterator[None]:
        """Have errors name each key as the file does."""
        try:
            yield
        except ConfigError as error:
            theirs = spellings(self.own, self.given) | spellings(self.language, self.given)
            inner = spellings(self.tower, _section(self.given, "vision_config", self.origin))
            theirs |= {f"vision.{own}": f"vision_config.{key}" for own, key in inner.items()}
            fault = str(error).removeprefix(self.origin).removeprefix(": ")
            fault = re.sub(r"\w+(\.\w+)?", lambda word: theirs.get(word[0], word[0]), fault)
            raise type(error)(f"{self.origin}: {fault}") from None


def read(config: Mapping[str, Any], origin: str) -> HfConfig:
    naming = next(key for key in NAMING_KEYS if key in config)
    own, language, tower = _find(config[naming], origin, naming), Architecture(), Architecture()
    if own.language:
        name = _section(config, "text_config", origin).get("model_type")
        language = _find(name or own.language, origin, "text_config.model_type")
        language = table.architecture(language.language) if language.language else language
        if not language.type.startswith("LLM") and not own.type:
            raise ConfigError(f"{origin}: text_config.model_type = {name!r}: not a language model")
    if own.tower.startswith("_"):
        tower = table.architecture(own.tower)
    elif own.tower:
        name = _section(config, "vision_config", origin).get("model_type")
        if (tower := _find(name or own.tower, origin, "vision_config.model_type")).type != "ViT":
            raise ConfigError(f"{origin}: vision_config.model_type = {name!r}: not a vision model")
    given: Keys = {}
    for section in _SECTIONS:
        given |= _section(config, section, origin)
    given |= {str(key): value for key, value in config.items()}
    if own.language and "ForCausalLM" in str(config.get("architectures")):  # the text half alone
        given = {k: v for k, v in given.items() if k not in ("vision_config", "audio_config")}
    for name, inner in list(given.items()):
        if isinstance(inner, Mapping) and name not in _SECTIONS and len(inner) < MAX_KEYS / 16:
            given |= {f"{name}.{key}": value for key, value in inner.items()}
    for name in given.keys() & _OURS:
        _section(given, name, origin)
    if len(given) > MAX_KEYS:
        raise ConfigError(f"{origin}: more than the limit of {MAX_KEYS} keys; is it a config.json?")
    return HfConfig(given, own, language, tower, origin)
