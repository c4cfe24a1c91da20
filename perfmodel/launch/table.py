"""A framework's settings beside our keys: one table in data/flags, read in both directions.

An import accounts for every setting in a file. A row of the table or the reader's own code takes
it, or the table says that it has no bearing, or `unread` names it to the user.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

from perfmodel.files import read_data
from perfmodel.frameworks.refusals import matches
from perfmodel.launch.flags import LaunchFlags
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Reading, Unknown
from perfmodel.redaction import shown

Options = dict[str, list[Any]]  # by `spelled` name, the values that follow it

_OFF = ("false", "none", "null", "no", "0", "0.0", "[]", "{}", "")
_LEAST_KNOWN = 0.6  # share of a script's flags; a fork adds some, and another program has its own
_WITH_PROGRAMS = (
    *("megatron", "torchtitan", "trainer", "swift", "axolotl", "llamafactory"),
    *("vllm", "sglang", "lmdeploy", "verl"),
)
_MOST_SHOWN = 8  # values of one setting
_WHOLE_VARIABLE = re.compile(r"\$\{.*\}|\$\(.*\)|`.*`|\$[\w@*]+", re.DOTALL)
_HOLDS_FLAGS = re.compile(r"args|opts|options|flags|extra|[@*]", re.IGNORECASE)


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
    """Patterns match whole names, as `spelled` gives them."""

    release: str
    flags: Sequence[Flag]
    programs: Sequence[str] = ()  # patterns of its programs, each with any subcommand
    marks: Sequence[str] = ()  # of flags that tell a script with another name for one of them
    inert: Sequence[str] = ()  # of settings with no bearing on time or memory
    inert_when_off: Sequence[str] = ()  # of features that are off unless they are asked for
    assumed: Mapping[str, Any] = field(default_factory=dict)  # the values that we predict for
    environment: Sequence[str] = ()  # patterns of the variables that bear on speed
    slows: Sequence[str] = ()

    def owns(self, command: Command) -> bool:
        """Say whether a command runs this framework. Sharing some flags with it is not enough."""
        if self.arguments(command) is not None:
            return True
        if command.program and not (command.is_script or isinstance(command.program, Unknown)):
            return False
        if any(flag_table(name).arguments(command) is not None for name in _WITH_PROGRAMS):
            return False
        names = command_options(command.arguments).keys() - {""}
        is_marked = any(_is_among(name, self.marks) for name in names)
        return is_marked and sum(map(self.knows, names)) >= _LEAST_KNOWN * len(names)

    def arguments(self, command: Command) -> list[str] | None:
        """Return the words after the program and its subcommand; None unless `programs` has it."""
        for length in (2, 1, 0):
            name = " ".join([command.program, *command.arguments[:length]])
            if _is_among(name, [rf"(\S*/)?(?:{program})" for program in self.programs]):
                return command.arguments[length:]
        return None

    def knows(self, name: str) -> bool:
        listed = (*self.inert, *self.inert_when_off, *self.marks)
        return name in self._kinds or name in self.assumed or _is_among(name, listed)

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return {spelled(x): flag.kind for flag in self.flags for x in (flag.name, *flag.aliases)}

    def take_strays(self, options: Options) -> list[Unknown]:
        """Remove the variables that stand where a flag may, for `Reading.doubt`."""
        strays: list[Unknown] = []
        for name, values in options.items():
            kind, kept = self._kinds.get(name), []
            for place, word in enumerate(values):
                is_variable = isinstance(word, Unknown) and _WHOLE_VARIABLE.fullmatch(word)
                is_value = place == 0 and kind != "switch"
                if is_variable and not (is_value and (kind or not _HOLDS_FLAGS.search(word))):
                    strays.append(word)
                else:
                    kept.append(word)
            values[:] = kept
        return strays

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

    def unread(self, options: Options, *, dumped: bool = False) -> Iterator[str]:
        """Name the options that nothing took, but for those that are known to have no bearing.

        In a log's dump of all arguments, a feature that is off is passed over too.
        """
        for name, values in options.items():
            text = " ".join(map(str, values)).lower()
            is_off = bool(values) and text in _OFF
            if not name or _is_among(name, self.inert):
                continue
            if self.slows and (is_off or not any(re.search(x, name) for x in self.slows)):
                continue
            if is_off and (dumped or _is_among(name, self.inert_when_off)):
                continue
            if not (name in self.assumed and _is_same(text or "true", self.assumed[name])):
                yield named(name, values)

    def unread_environment(self, command: Command) -> Iterator[str]:
        """Name the variables of a command that bear on speed."""
        for name, value in command.env.items():
            if _is_among(name, self.environment):
                yield f"{name}={shown(name, value)}"


@cache
def flag_table(name: str) -> FlagTable:
    """Load a table. One that `inherits` from others has their lists of settings too."""
    data = read_data(f"flags/{name}.toml")
    bases = [flag_table(base) for base in data.get("inherits", ())]
    lists: dict[str, Any] = {
        key: (*data.get(key, ()), *(x for base in bases for x in getattr(base, key)))
        for key in ("inert", "inert_when_off", "environment")
    }
    lists |= {key: tuple(data.get(key, ())) for key in ("programs", "marks", "slows")}
    assumed = {key: x for base in bases for key, x in base.assumed.items()}
    assumed |= {spelled(key): x for key, x in data.get("assumed", {}).items()}
    rows = [Flag(**row) for row in data["flag"]]
    return FlagTable(data["release"], rows, assumed=assumed, **lists)


def named(name: str, values: Sequence[Any]) -> str:
    """Return a setting as the user is told of it, with no value that could be a secret."""
    return " ".join([name, *(shown(name, value) for value in values[:_MOST_SHOWN])])


def _is_among(name: str, patterns: Sequence[str]) -> bool:
    return bool(patterns) and len(name) < 300 and bool(_any_of(tuple(patterns)).fullmatch(name))


@cache
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


def _is_same(text: str, assumed: Any) -> bool:
    """Say whether a value is the assumed one, or one of a list of them."""
    return any(
        text == str(value).lower() or typed(text, "float") == value
        for value in (assumed if isinstance(assumed, list) else [assumed])
    )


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
            value = word.part(value) if isinstance(word, Unknown) else value
            values = options[spelled(name)] = [value] if equals else []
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
