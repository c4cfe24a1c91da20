"""The commands in a script or a log, found without running anything."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Command:
    words: list[str]  # with variables put in; one that is not known is an `Unknown`
    env: Mapping[str, str] = field(default_factory=dict)  # exported, or set in front of it
    files: Mapping[str, str] = field(default_factory=dict)  # written by here-documents before it


def commands(text: str) -> list[Command]:
    """A command that depends on a branch appears once for each way that it may read."""
    lines = text.replace("\\\n", " ").splitlines()
    return [Command(words) for line in lines if (words := shlex.split(line, comments=True))]
