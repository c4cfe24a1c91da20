"""A framework's settings beside our keys: one table in data/flags, read in both directions."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from perfmodel.files import read_data
from perfmodel.frameworks.refusals import matches
from perfmodel.launch.flags import LaunchFlags
from perfmodel.launch.reading import Reading, Unknown

Options = dict[str, list[Any]]  # by `spelled` name, the values that follow it


@dataclass(frozen=True)
class Flag:
    name: str  # as it is written out
    key: str
    kind: Literal["int", "float", "text", "bool", "switch"] = "int"  # a switch takes no value
    aliases: Sequence[str] = ()  # its other and older names
    default: Any = None  # our key's value where the flag is left out
    sets: Any = True  # our key's value under a switch
    words: Mapping[str, str] = field(default_factory=dict)  # ours to theirs; no other is legal
    needs: Mapping[str, Any] = field(default_factory=dict)  # it is written only where these hold
    always: bool = False  # it is written even at its default
    written: bool = True  # else it is only read


@dataclass(frozen=True)
class FlagTable:
    release: str
    flags: Sequence[Flag]
    slows: Sequence[str]  # patterns of the settings that bear on speed

    def write(self, settings: Mapping[str, Any], launch: LaunchFlags) -> None:
        """`settings` are by dotted key. One that is absent or None is not written."""
        for flag in self.flags:
            value = settings.get(flag.key)
            wanted = all(matches(settings.get(key), each) for key, each in flag.needs.items())
            if value is None or not (wanted and flag.written):
                continue
            if flag.kind == "switch":
                launch.add(flag.name, when=value == flag.sets)
            elif flag.always or value != flag.default:
                known = not flag.words or value in flag.words
                launch.refuse(f"{flag.key.partition('.')[2]} {value}", not known)
                launch.add(flag.name, flag.words.get(value, value))

    def read(self, options: Options, reading: Reading) -> None:
        """It takes from `options` those that it knows; the reader's own code may take more."""
        for flag in self.flags:
            if flag.default is not None:
                reading.defaults.setdefault(flag.key, flag.default)
            if (given := take(options, flag.name, *flag.aliases)) is None:
                continue
            if flag.kind != "switch":
                reading.set(flag.key, _ours(flag, given[0] if given else Unknown("left empty")))
            elif (on := typed(given[0], "bool") if given else True) is not False:
                reading.set(flag.key, flag.sets if on is True else on)

    def unread(self, options: Options) -> Iterator[str]:
        """Of the options that nothing took, those that bear on speed."""
        for name, values in options.items():
            off = len(values) == 1 and str(values[0]).lower() in ("false", "none", "0", "[]", "")
            if not off and any(re.search(each, name) for each in self.slows):
                yield " ".join([name, *map(str, values)])


@cache
def flag_table(name: str) -> FlagTable:
    data = read_data(f"flags/{name}.toml")
    return FlagTable(data["release"], [Flag(**each) for each in data["flag"]], data["slows"])


def spelled(name: str) -> str:
    return name.lstrip("-").replace("_", "-").lower()


def take(options: Options, *names: str) -> list[Any] | None:
    """Remove a setting under all its names, and give its values."""
    found = [options.pop(spelled(name), None) for name in names]
    return next((each for each in found if each is not None), None)


def command_options(words: Iterable[str]) -> Options:
    """Words before the first flag are under "". The last of a repeated flag counts."""
    options: Options = {"": (values := [])}
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = word.partition("=")
            values = options[spelled(name)] = [type(word)(value)] if equals else []
        else:
            values.append(word)
    return options


def file_options(data: Mapping[str, Any], prefix: str = "") -> Options:
    """Those of a config file, with dots between the names of nested tables. Null is left out."""
    options: Options = {}
    for key, value in data.items():
        if isinstance(value, Mapping):
            options |= file_options(value, f"{prefix}{key}.")
        elif value is not None:
            options[spelled(f"{prefix}{key}")] = list(value) if isinstance(value, list) else [value]
    return options


def typed(value: Any, kind: str) -> Any:
    """A value as its kind, or `Unknown` if it is none."""
    text = str(value).strip()
    if isinstance(value, Unknown) or kind == "text":
        return value if isinstance(value, Unknown) else text
    if kind == "bool":
        truths = dict.fromkeys(("true", "1", "yes"), True) | dict.fromkeys(
            ("false", "0", "no"), False
        )
        return truths.get(text.lower(), Unknown(text))
    try:
        number = float(text)
    except ValueError:
        return Unknown(text)
    if not math.isfinite(number) or (kind == "int" and number % 1):
        return Unknown(text)
    return int(number) if kind == "int" else number


def _ours(flag: Flag, value: Any) -> Any:
    if not flag.words or isinstance(value, Unknown):
        return typed(value, flag.kind)
    found = (ours for ours, theirs in flag.words.items() if theirs.lower() == str(value).lower())
    return next(found, Unknown(value))
