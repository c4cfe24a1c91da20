"""A file that describes a job, before its format is known."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from perfmodel.files import parse_keys, read_text
from perfmodel.launch.shell import Command, commands

_MOST_LINKS = 4  # in a chain; a file may link to itself
_STRUCTURED = (".json", ".yaml", ".yml", ".toml")


@dataclass(frozen=True, eq=False)
class JobFile:
    path: Path
    text: str
    depth: int = 0
    notes: list[str] = field(default_factory=list)  # for the user, on how it was read

    @classmethod
    def read(cls, path: Path, depth: int = 0) -> "JobFile":
        return cls(path, read_text(path).replace("\r\n", "\n"), depth)

    @cached_property
    def data(self) -> dict[str, Any]:
        """Its keys, if it is JSON, YAML or TOML."""
        structured = self.path.suffix.lower() in _STRUCTURED or self.text.lstrip().startswith('{"')
        return parse_keys(self.text, self.path) if structured else {}

    @cached_property
    def commands(self) -> list[Command]:
        return [] if self.data else commands(self.text)

    def linked(self, name: str, command: Command | None = None) -> "JobFile | None":
        """A file that this one names: from a here-document, or beside it, or in a folder above."""
        if command and name in command.files:
            return JobFile(Path(name), command.files[name], self.depth + 1)
        folders = [self.path.parent, *self.path.absolute().parents, Path()]
        places = [*(folder / name for folder in folders), self.path.parent / Path(name).name]
        found = next(filter(os.path.isfile, places), None)
        return JobFile.read(found, self.depth + 1) if found and self.depth < _MOST_LINKS else None
