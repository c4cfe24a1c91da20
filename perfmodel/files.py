"""Find and read users' files and the shipped presets."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from perfmodel.errors import ConfigError, suggest

Kind: TypeAlias = Literal["model", "system", "task"]
Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

MAX_FILE_BYTES = 64 * 2**20
MAX_NESTING = 32

PACKAGE = Path(__file__).parent
DATA = PACKAGE / "data"
# A wheel holds the presets inside the package; a checkout keeps them beside it.
PRESETS = PACKAGE / "presets" if (PACKAGE / "presets").is_dir() else PACKAGE.parent


def presets(kind: Kind) -> dict[str, Path]:
    """The shipped presets of one kind, by name."""
    return {path.stem: path for path in sorted((PRESETS / f"{kind}_cfgs").rglob("*.json"))}


def read_text(path: Path) -> str:
    """A file's text, in whichever Unicode encoding it was saved."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data.decode(json.detect_encoding(data), errors="replace")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path)
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ConfigError(f"{path}: nested deeper than the limit of {MAX_NESTING}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ConfigError(f"{path}: must hold one JSON object, {{...}}")
    if _nests_past(data, MAX_NESTING):
        raise ConfigError(f"{path}: nested deeper than the limit of {MAX_NESTING}")
    return data


def read_config(kind: Kind, source: Source) -> tuple[dict[str, Any], str]:
    """The keys of a config, and what to call it in messages."""
    if isinstance(source, Mapping):
        return dict(source), kind
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"a {kind} is a preset name, a path or a dict, not {source!r}")
    return read_json(_locate(kind, os.fspath(source))), os.fspath(source)


def _locate(kind: Kind, name: str) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on a stray ~)
    for candidate in (path, path / "config.json", PRESETS / path):
        if os.path.isfile(candidate):  # noqa: PTH113 (Path.is_file raises on a long name)
            return candidate
    known = presets(kind)
    spelled = {key.replace("_", "-"): value for key, value in known.items()}
    if found := spelled.get(name.strip().lower().replace("_", "-")):
        return found
    raise ConfigError(
        f"{kind} '{name}' is not a file, a folder with config.json or a preset; "
        f"{suggest(path.stem, known)}"
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if key in seen and seen[key] != value:
            raise ValueError(f"'{key}' is given twice, as {seen[key]!r} and {value!r}")
        seen[key] = value
    return seen


def _nests_past(data: object, depth: int) -> bool:
    if not isinstance(data, dict | list):
        return False
    children = data.values() if isinstance(data, dict) else data
    return depth == 0 or any(_nests_past(child, depth - 1) for child in children)
