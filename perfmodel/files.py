"""Find and read users' files and the shipped presets, and write files whole or not at all."""

import json
import os
import reprlib
import shutil
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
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

_INPUTS: ContextVar[set[Path]] = ContextVar("inputs")


@cache
def presets(kind: Kind) -> dict[str, Path]:
    """The shipped presets of one kind, by name."""
    return {path.stem: path for path in sorted((PRESETS / f"{kind}_cfgs").rglob("*.json"))}


@cache
def read_data(name: str) -> dict[str, Any]:
    """One of the package's TOML files. Do not edit what it returns."""
    return tomllib.loads((DATA / name).read_text(encoding="utf-8"))


def as_path(source: object, what: str) -> Path:
    """A path as a script gives it. `what` says what belongs there."""
    if not isinstance(source, str | os.PathLike) or "\0" in os.fspath(source):
        raise ConfigError(f"{what}, not {reprlib.repr(source)}")
    return Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on a stray ~)


@contextmanager
def keeping_inputs() -> Iterator[None]:
    """Within this, `check_output` refuses any file that has been read."""
    token = _INPUTS.set(set())
    try:
        yield
    finally:
        _INPUTS.reset(token)


def mark_input(path: Path) -> None:
    _INPUTS.get(set()).add(path)


def check_output(path: Path) -> None:
    if path.is_file() and any(read.exists() and path.samefile(read) for read in _INPUTS.get(set())):
        raise ConfigError(f"{path}: is an input, and would be overwritten; choose another path")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only if all goes well."""
    target = Path(path)
    if target.exists() and not target.is_file():  # a pipe or a terminal
        yield target
        return
    real = Path(os.path.realpath(target))
    with tempfile.TemporaryDirectory(dir=real.parent, prefix=".perfmodel-") as folder:
        draft = Path(folder) / target.name
        yield draft
        if real.exists():
            shutil.copymode(real, draft)
        draft.replace(real)


def read_text(path: Path) -> str:
    """A file's text, in whichever Unicode encoding it was saved."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    if data.startswith((b"PK\x03\x04", b"PAR1")):
        raise ConfigError(f"{path}: a workbook, archive or Parquet file; save it as CSV or JSON")
    mark_input(path)
    return data.decode(json.detect_encoding(data), errors="replace")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path)
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ConfigError(f"{path}: nested deeper than the limit of {MAX_NESTING}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f'{path}: not valid JSON: {error}; write {{"key": value, ...}} with straight double '
            "quotes, and without comments or a comma at the end"
        ) from None
    except ValueError as error:
        raise ConfigError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ConfigError(f"{path}: must hold one JSON object, {{...}}")
    _check_nesting(data, str(path))
    return data


def read_config(kind: Kind, source: Source) -> tuple[dict[str, Any], str]:
    """The keys of a config, and what to call it in messages."""
    if isinstance(source, Mapping):
        _check_nesting(data := dict(source), kind)
        return data, kind
    path = as_path(source, f"a {kind} is a preset name, a path or a dict")
    return read_json(_locate(kind, path, os.fspath(source))), os.fspath(source)


def _locate(kind: Kind, path: Path, name: str) -> Path:
    for candidate in (path, path / "config.json", PRESETS / path):
        if os.path.isfile(candidate):  # noqa: PTH113 (Path.is_file raises on a long name)
            return candidate
    known = presets(kind)
    spelled = {key.replace("_", "-"): value for key, value in known.items()}
    if found := spelled.get(name.strip().lower().replace("_", "-")):
        return found
    raise ConfigError(
        f"{kind} '{name}' is not a file, a folder with config.json or a preset; "
        f"{suggest(path.name.removesuffix('.json'), known)}"
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if key in seen and seen[key] != value:
            raise ValueError(f"'{key}' is given twice, as {seen[key]!r} and {value!r}")
        seen[key] = value
    return seen


def _check_nesting(data: dict[str, Any], origin: str) -> None:
    if _nests_past(data, MAX_NESTING):
        raise ConfigError(f"{origin}: nested deeper than the limit of {MAX_NESTING}")


def _nests_past(data: object, depth: int) -> bool:
    if not isinstance(data, (dict, list, tuple)):
        return False
    children = data.values() if isinstance(data, dict) else data
    return depth == 0 or any(_nests_past(child, depth - 1) for child in children)
