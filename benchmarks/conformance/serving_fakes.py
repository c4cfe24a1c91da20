"""What the serving engines' checkers share: stand-ins for a GPU's libraries, and a checkpoint."""

import importlib.abc
import importlib.machinery
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import mkdtemp
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

os.environ["HF_HUB_OFFLINE"] = "1"


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: Sequence[str]) -> None:
        self.packages = packages

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return MagicMock(name=spec.name, __name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module: ModuleType) -> None:
        """A mock needs no code run."""


def stand_in_for(*packages: str) -> None:
    """Make these import as mocks. They hold kernels or read media, and check no argument."""
    sys.meta_path.insert(0, _Absent(packages))


def checkpoint(config: Mapping[str, Any]) -> str:
    """Return a new folder that holds a model's config, and no weights."""
    folder = Path(mkdtemp(dir="."))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder.resolve())


def with_draft(given: Mapping[str, Any]) -> list[str]:
    """Return the flags, with a real folder where they ask the user for a draft model's."""
    draft = checkpoint(given["draft"])
    return [word.replace("DRAFT_MODEL", draft) for word in given["flags"]]
