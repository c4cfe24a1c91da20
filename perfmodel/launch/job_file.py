"""A file that describes a job, before its format is known."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from perfmodel.errors import ConfigError
from perfmodel.files import as_path, parse_documents, read_text
from perfmodel.launch import manifests, shell, slurm
from perfmodel.launch.programs import Command

_MOST_LINKS = 4  # in a chain; a file may link to itself
_MOST_VALUES = 20_000  # in a config; the largest real ones have some hundreds
_MOST_CONTAINERS = 64
_YAML, _SCRIPTS = (".yaml", ".yml"), (".sh", ".bash", ".slurm", ".sbatch")
_STRUCTURED = (".json", ".toml", *_YAML)
_MOST_FOLDERS_UP = 5  # from a job's file to the root of its project


@dataclass(frozen=True, eq=False)
class JobFile:
    path: Path
    text: str
    depth: int = 0
    notes: list[str] = field(default_factory=list)  # for the user, on how it was read

    @classmethod
    def read(cls, path: Path) -> "JobFile":
        return cls(path, re.sub(r"\r\n?", "\n", read_text(path)))

    @property
    def is_script(self) -> bool:
        """Whether it is surely a script. Another text may be one, or a log, or prose."""
        return self.path.suffix.lower() in _SCRIPTS or self.text.startswith("#!")

    @cached_property
    def data(self) -> dict[str, Any]:
        """Its keys, if it is a config in JSON, YAML or TOML. A manifest has commands instead."""
        if len(self._documents) > 1 and not self._manifests:
            raise ConfigError(f"{self.path}: holds several YAML documents; give one job's")
        return self._documents[0] if self._documents and not self._manifests else {}

    @cached_property
    def commands(self) -> list[Command]:
        if self.data or self.path.suffix.lower() == ".py":
            return []
        try:
            if self._manifests:
                return self._containers_commands()
            given = slurm.allocation(slurm.directives(self.text)).variables()
            return shell.commands(self.text, self._sourced, given, self.is_script)
        except ConfigError as error:
            raise ConfigError(f"{self.path}: {error}") from None

    def linked(self, name: str, command: Command | None = None) -> "JobFile | None":
        """Return a file that this one names, or writes by a here-document."""
        written = {os.path.normpath(k): x for k, x in command.files.items()} if command else {}
        if (text := written.get(os.path.normpath(name))) is not None:
            return JobFile(Path(name), text, self.depth + 1, self.notes)
        path = self.located(name)
        if path is None or not path.is_file() or self.depth >= _MOST_LINKS:
            return None
        return replace(JobFile.read(path), depth=self.depth + 1, notes=self.notes)

    def located(self, name: str) -> Path | None:
        """Return where a path in this file leads: from beside it, or from its project's root.

        Projects' configs name paths from their root, so folders above are tried as far as the
        working folder or a repository's. Another file of the same name is never taken for it.
        """
        if not name or "\0" in name:
            return None
        given = as_path(name, "a file's name is a path")
        if os.path.exists(beside := self.path.parent / given):  # noqa: PTH110 (Path's raises on a long name)
            return beside
        above = Path(os.path.abspath(self.path)).parents[1 : _MOST_FOLDERS_UP + 1]  # noqa: PTH100
        roots = [n for n, x in enumerate(above) if x == Path.cwd() or os.path.exists(x / ".git")]  # noqa: PTH110
        tried = above[: roots[0] + 1] if roots else above if len(given.parts) > 1 else ()
        for folder in (*tried, Path.cwd()):
            if os.path.exists(folder / given):  # noqa: PTH110
                self.notes.append(f"{name} is not beside {self.path}, and was found in {folder}")
                return folder / given
        return None

    @cached_property
    def _documents(self) -> list[dict[str, Any]]:
        ending = self.path.suffix.lower()
        if ending in _YAML:
            return parse_documents(self.text, self.path, _MOST_VALUES)
        if ending in _STRUCTURED or re.match(r'\s*\{\s*"', self.text):
            return parse_documents(self.text, self.path, _MOST_VALUES)
        return []

    @cached_property
    def _manifests(self) -> list[dict[str, Any]]:
        return [document for document in self._documents if manifests.is_manifest(document)]

    def _containers_commands(self) -> list[Command]:
        has_env_file = (self.path.parent / ".env").is_file()
        containers = [
            x for each in self._manifests for x in manifests.containers(each, has_env_file)
        ]
        if len(containers) > _MOST_CONTAINERS:
            raise ConfigError(f"has over {_MOST_CONTAINERS} containers; give one job's")
        commands = []
        for script, gpus, copies in dict.fromkeys(containers):
            if copies > 1 and gpus:
                self.notes.append(f"{self.path} runs {copies} pods; the import is of one")
            commands += [
                replace(x, allotted_gpus=gpus) for x in shell.commands(script, self._sourced)
            ]
        return commands

    def _sourced(self, name: str) -> str | None:
        return linked.text if (linked := self.linked(name)) else None
