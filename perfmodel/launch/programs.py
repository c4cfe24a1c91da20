"""Find the program that a command starts, behind its launchers and containers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from perfmodel.files import read_data
from perfmodel.launch.reading import Unknown

_FLAG = re.compile(r"--?[A-Za-z]")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_MOST_LAUNCHERS = 16


class Launcher(NamedTuple):
    name: str  # its table in data/launchers.toml
    words: list[str]  # its own flags and their values


class _Call(NamedTuple):
    launchers: list[Launcher]
    program: str
    arguments: list[str]
    is_script: bool


@dataclass(frozen=True)
class Command:
    """One command of a script or a manifest. A word that is not known is an `Unknown`."""

    words: list[str]
    env: Mapping[str, str] = field(default_factory=dict)  # exported, or set in front of it
    files: Mapping[str, str] = field(default_factory=dict)  # written by here-documents before it
    allotted_gpus: int | None = None  # to its container, by a manifest

    @property
    def program(self) -> str:
        """A command's name, a module or a script's path; empty for a line of flags alone."""
        return self._call.program

    @property
    def arguments(self) -> list[str]:
        """The words after the program, with any subcommand first."""
        return self._call.arguments

    @property
    def launchers(self) -> list[Launcher]:
        """What stands before the program, outermost first."""
        return self._call.launchers

    @property
    def is_script(self) -> bool:
        """Whether it is Python or shell code, which a user may have given any name."""
        return self._call.is_script

    @cached_property
    def _call(self) -> _Call:
        return _unwrapped(self.words)


def image_entrypoint(image: str) -> list[str]:
    """Return the command that a well-known container image runs when it is given none."""
    name = re.split(r"[:@]", image.rpartition("/")[2])[0]
    images = read_data("launchers.toml")["images"]
    return next((list(words) for x, words in images.items() if re.fullmatch(x, name)), [])


def _unwrapped(words: list[str]) -> _Call:
    launchers: list[Launcher] = []
    is_python = False
    while len(launchers) < _MOST_LAUNCHERS and (match := _launcher_at(words, 0, is_python)):
        name, length = match
        rules = read_data("launchers.toml")["launchers"][name]
        end = _program_at(words, length, rules)
        launchers.append(Launcher(name, words[length:end]))
        is_python = rules.get("runs_python", False)
        if rules.get("takes_image") and end < len(words):
            words = _in_container(words[length:end], words[end], words[end + 1 :])
        else:
            words = words[end:]
    if not words or _FLAG.match(words[0]):
        return _Call(launchers, "", words, False)
    is_script = is_python or words[0].endswith((".py", ".sh"))
    is_whole = is_script or isinstance(words[0], Unknown)
    return _Call(launchers, words[0] if is_whole else _name(words[0]), words[1:], is_script)


def _name(word: str) -> str:
    return word.rpartition("/")[2]


def _launcher_at(words: Sequence[str], at: int, is_python: bool) -> tuple[str, int] | None:
    """Return the launcher that starts at a word, and the number of words in its name."""
    if at >= len(words):
        return None
    for name, rules in read_data("launchers.toml")["launchers"].items():
        for length in (3, 2, 1):
            spelling = " ".join([_name(words[at]), *words[at + 1 : at + length]])
            if at + length <= len(words) and re.fullmatch(rules["spelled"], spelling):
                return name, length
    # In `$LAUNCHER train.py`, the variable can only be some launcher.
    is_hidden = isinstance(words[at], Unknown) and not (is_python or words[at].endswith(".py"))
    if is_hidden and any(x.endswith(".py") or x == "-m" for x in words[at + 1 : at + 24]):
        return "unknown", 1
    return None


def _program_at(words: Sequence[str], at: int, rules: Mapping[str, object]) -> int:
    """Return the place of the first word that is not one of a launcher's own."""
    operands = int(bool(rules.get("takes_operand")))
    while at < len(words):
        word = words[at]
        if word == "--" or (rules.get("runs_python") and word in ("-m", "--module")):
            if not _FLAG.match(words[at + 1] if at + 1 < len(words) else ""):
                return at + 1
        elif _FLAG.match(word) and re.fullmatch(str(rules.get("pairs", "")), word):
            at += 2
        elif _FLAG.match(word):
            value = words[at + 1] if at + 1 < len(words) else "--"
            is_switch = "=" in word or re.fullmatch(str(rules.get("switches", "")), word)
            is_program = value.endswith(".py") or _name(value) in ("python", "python3", "torchrun")
            at += not (is_switch or is_program or value == "--" or _FLAG.match(value))
        elif operands:
            operands -= 1
        elif not (_ASSIGNMENT.match(word) or _may_be_flags(words, at, rules)):
            return at
        at += 1
    return min(at, len(words))


def _may_be_flags(words: Sequence[str], at: int, rules: Mapping[str, object]) -> bool:
    """Say whether a variable stands among a launcher's flags, as in `torchrun $ARGS train.py`."""
    if not isinstance(words[at], Unknown) or words[at].endswith(".py") or rules.get("takes_image"):
        return False
    later = range(at + 1, min(at + 24, len(words)))
    return any(words[n].endswith(".py") or words[n] == "-m" for n in later) or (
        at + 1 in later and not _FLAG.match(words[at + 1]) and not rules.get("runs_python")
    )


def _in_container(flags: list[str], image: str, words: list[str]) -> list[str]:
    for flag, value in zip(flags, [*flags[1:], ""], strict=False):
        if flag.partition("=")[0] == "--entrypoint":
            return [*(flag.partition("=")[2] or value).split(), *words]
    entrypoint = image_entrypoint(image)
    if words and entrypoint and (words[0] == entrypoint[0] or _launcher_at(words, 0, False)):
        return words
    if not entrypoint and (not words or _FLAG.match(words[0])):
        return [image, *words]  # its own entry point, which is not known
    return [*entrypoint, *words]
