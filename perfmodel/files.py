"""Find and read users' files and the shipped presets, and write files whole or not at all."""

import json
import os
import re
import shutil
import tempfile
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeAlias

from perfmodel.errors import ConfigError, suggest
from perfmodel.hub import hub_config
from perfmodel.redaction import quoted, shown

Kind: TypeAlias = Literal["model", "system", "task"]
Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

MAX_FILE_BYTES = 64 * 2**20
MAX_YAML_BYTES = 2**20  # its parser is slow
MAX_NESTING = 32
MAX_VALUES = 10**7  # at one level of a file, or of one key of a sweep

PACKAGE = Path(__file__).parent
DATA = PACKAGE / "data"
# A wheel holds the presets inside the package; a checkout keeps them beside it.
PRESETS = PACKAGE / "presets" if (PACKAGE / "presets").is_dir() else PACKAGE.parent

_MAKERS = ("nvidia", "geforce", "tesla", "amd", "instinct", "intel", "huawei", "aws", "google")
# A GPU's name alone, and then with a count: 4xh100, h100x4, h100-4.
_COUNTED = (
    r"(?P<gpu>.+)",
    r"(?P<count>\d{1,9})-*[x*\u00d7]-*(?P<gpu>.+)",
    r"(?P<gpu>.+?)-*[x*\u00d7:]-*(?P<count>\d{1,9})",
    r"(?P<gpu>.+)-(?P<count>\d{1,9})",
)

# What people call the folders of their own checkpoints, and no publisher is called.
_LOCAL_FOLDERS = (
    *("output", "outputs", "out", "checkpoint", "checkpoints", "ckpt", "ckpts", "saves", "saved"),
    *("model", "models", "weights", "runs", "results", "experiments", "data", "tmp", "local"),
)
_SPELLINGS = {"system": {"num_gpus": "num_devices"}}  # other words for our keys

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
        raise ConfigError(f"{what}, not {quoted('path', source)}")
    return Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on a stray ~)


@contextmanager
def keeping_inputs() -> Iterator[None]:
    """Within this, `check_output` refuses any file that has been read."""
    token = _INPUTS.set(set())
    try:
        yield
    finally:
        _INPUTS.reset(token)


def input_stamp(path: Path, named: str) -> tuple[int, int]:
    """Mark a file as an input, and return what tells a cache that it has changed."""
    try:
        stat = path.stat()
    except (OSError, ValueError) as error:
        raise ConfigError(f"{named}: cannot be read: {error}") from None
    mark_input(path)
    return stat.st_mtime_ns, stat.st_size


def mark_input(path: Path) -> None:
    _INPUTS.get(set()).add(path)


def check_output(path: Path) -> None:
    if path.is_file() and any(read.exists() and path.samefile(read) for read in _INPUTS.get(set())):
        raise ConfigError(
            f"{path}: is an input or another output, and would be overwritten; choose another path"
        )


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
            _check_kind(target, draft)
            shutil.copymode(real, draft)
        draft.replace(real)


def _check_kind(path: Path, draft: Path) -> None:
    """Refuse to replace a config, a script or other data that is not an output like the draft."""
    old, new = (_leading_keys(file) for file in (path, draft))
    with path.open("rb") as file:
        is_script = file.read(2) == b"#!"
    if is_script or (old and not old & new):
        raise ConfigError(
            f"{path}: holds something else than this output, and would be lost; move it away, or "
            "choose another path"
        )


def _leading_keys(path: Path) -> set[bytes]:
    """Return the first keys of a JSON object; none for any other file."""
    with path.open("rb") as file:
        head = file.read(2**12).removeprefix(b"\xef\xbb\xbf").lstrip()
    keys = re.findall(rb'"(\w+)"\s*:', head) if head.startswith(b"{") else []
    return set(keys) - {b"name", b"note", b"type"}


def read_text(path: Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    """A file's text, in whichever Unicode encoding it was saved, and unzipped if it is gzip."""
    try:
        with path.open("rb") as file:
            # Room for all that may come is slow to reserve; but a pipe has no size.
            data = file.read(min(os.fstat(file.fileno()).st_size or most_bytes, most_bytes) + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if data.startswith(b"\x1f\x8b") and len(data) <= most_bytes:
        data = _unzipped(data, path, most_bytes + 1)
    if len(data) > most_bytes:
        raise ConfigError(f"{path}: larger than the limit of {most_bytes >> 20} MiB")
    if data.startswith((b"PK\x03\x04", b"PAR1")):
        raise ConfigError(f"{path}: a workbook, archive or Parquet file; save it as CSV or JSON")
    mark_input(path)
    return data.decode(json.detect_encoding(data), errors="replace")


def _unzipped(data: bytes, path: Path, most_bytes: int) -> bytes:
    import gzip
    import io
    import zlib

    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(most_bytes)
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path}: a damaged gzip file: {error}") from None


def read_keys(path: Path) -> dict[str, Any]:
    """The keys in a file: YAML or TOML by its ending, and else JSON."""
    return parse_keys(read_text(path), path)


def parse_keys(text: str, path: Path) -> dict[str, Any]:
    documents = parse_documents(text, path)
    if len(documents) > 1:
        raise ConfigError(f"{path}: holds {len(documents)} YAML documents; keep one")
    return documents[0]


def parse_documents(text: str, path: Path, most_values: int = MAX_VALUES) -> list[dict[str, Any]]:
    """Return a file's objects of keys and values. Only YAML may hold more than one."""
    name, load, advice = _FORMATS.get(path.suffix.lower(), _JSON)
    try:
        documents: list[Any] = load(text)
    except RecursionError:
        raise ConfigError(f"{path}: nested deeper than the limit of {MAX_NESTING}") from None
    except ValueError as error:
        way_out = advice if isinstance(error, json.JSONDecodeError) else ""
        raise ConfigError(f"{path}: not valid {name}: {error}{way_out}") from None
    if not documents or not all(isinstance(document, dict) for document in documents):
        raise ConfigError(f"{path}: must hold one {name} object of keys and values")
    _check_nesting(documents, str(path), most_values)
    return documents


def _load_yaml(text: str) -> list[Any]:
    from perfmodel.yaml_files import load_documents  # PyYAML is slow to import

    if len(text) > MAX_YAML_BYTES:
        raise ValueError(f"larger than the limit of {MAX_YAML_BYTES >> 20} MiB; write it as JSON")
    return load_documents(text, _without_repeats)


def _load_toml(text: str) -> list[Any]:
    # tomllib takes quadratic time over the parts of a dotted key.
    if re.search(rf"""(?m)^[ \t\[]*+(?:[\w "'-]*+\.){{{MAX_NESTING}}}""", text):
        raise RecursionError
    return [tomllib.loads(text)]


_JSON = (
    "JSON",
    lambda text: [json.loads(text, object_pairs_hook=_without_repeats)],
    '; write {"key": value, ...} with straight double quotes, and without comments or a comma at '
    "the end",
)
_FORMATS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    ".toml": ("TOML", _load_toml, ""),
    **dict.fromkeys((".yaml", ".yml"), ("YAML", _load_yaml, "")),
}


def read_config(kind: Kind, source: Source) -> tuple[dict[str, Any], str]:
    """Return the keys of a config, in our spelling, and what to call it in messages."""
    data, origin = _read_config(kind, source)
    for spelling, key in _SPELLINGS.get(kind, {}).items():
        if (value := data.pop(spelling, None)) is None:
            continue
        if data.get(key) not in (None, value):
            raise ConfigError(
                f"{origin}: {spelling} = {value} and {key} = {data[key]} mean the same; keep one"
            )
        data[key] = value
    if kind == "task" and not isinstance(source, Mapping):
        data |= _files_beside(data, Path(origin))
    return data, origin


def _files_beside(task: Mapping[str, Any], file: Path) -> dict[str, str]:
    """Return the paths of the files that a task names, where they lie beside the task's own."""
    names = {
        key: task.get(key) for key in ("requests", "lengths", "teacher", "reference", "critic")
    }
    paths = {
        key: file.parent / name for key, name in names.items() if name and isinstance(name, str)
    }
    return {key: str(x.absolute()) for key, x in paths.items() if os.path.exists(x)}  # noqa: PTH110


def own_key(kind: str, key: str) -> str:
    """Return our spelling of a key that a user names apart from its file, as `--set` does."""
    return _SPELLINGS.get(kind, {}).get(key, key)


def _read_config(kind: Kind, source: Source) -> tuple[dict[str, Any], str]:
    if isinstance(source, Mapping):
        _check_nesting(data := dict(source), kind)
        return data, kind
    path = as_path(source, f"a {kind} is a preset name, a path or a dict")
    name = os.fspath(source)
    if kind == "system" and (named := some_gpus(name)):
        label = {"name": f"{named.count}x{named.gpu}"} if named.count is not None else {}
        count = 1 if named.count is None else named.count
        return {**label, "gpu": named.gpu, "num_devices": count}, name
    return read_keys(_locate(kind, path, name)), name


@dataclass(frozen=True)
class SomeGpus:
    gpu: str  # the catalogue's name
    count: int | None
    short_name: str  # as it was typed, if that stands for the usual one of several parts


def some_gpus(system: str) -> SomeGpus | None:
    """Read a system's name such as h100, 4xh100 or h100-4, unless a file or a preset has it."""
    if os.path.exists(system) or _spelled(system) in _spelled_presets("system"):  # noqa: PTH110
        return None
    for form in _COUNTED:
        if not (parts := re.fullmatch(form, _spelled(system)[:100])):
            continue
        name, count = _bare(parts["gpu"]), parts.groupdict().get("count")
        usual = read_data("usual_gpus.toml")
        if not (gpu := gpu_named(name) or usual.get(name)):
            continue
        if form == _COUNTED[-1] and f"{name}-{count}gb" in usual:
            raise ConfigError(
                f"system '{system}' may mean {count} GPUs or one of {count} GB; write "
                f"{count}x{name} or {name}-{count}gb"
            )
        return SomeGpus(gpu, int(count) if count else None, "" if gpu_named(name) else name)
    return None


def gpu_named(name: str) -> str | None:
    """The catalogue's name for a GPU, from that or the driver's, however it is spaced."""
    return _gpu_names().get(_bare(name).replace("-", ""))


def gpu_hint(name: str) -> str:
    """The way out for a name that is no GPU's."""
    known = read_data("gpus.toml")
    numbered = [each for each in known if _bare(name) in each.split("-")[1:]]  # such as 4090
    return suggest(numbered[0] if len(numbered) == 1 else _bare(name), known)


@cache
def _gpu_names() -> dict[str, str]:
    return {
        _bare(alias).replace("-", ""): name
        for name, sheet in read_data("gpus.toml").items()
        for alias in (name, *sheet.get("device_name", name).split(";"))
    }


def _bare(name: str) -> str:
    """A device's name without its maker's words."""
    return "-".join(x for x in re.split(r"[\s_-]+", name.lower()) if x and x not in _MAKERS)


def stem(path: Path) -> str:
    """What a config is called after its file, or after the folder of a config.json."""
    if path.name == "config.json":
        return path.absolute().parent.name
    return path.stem if path.suffix.lower() in (".json", *_FORMATS) else path.name


def _spelled(name: str) -> str:
    return name.strip().lower().replace("_", "-").replace(" ", "-")


@cache
def _spelled_presets(kind: Kind) -> dict[str, Path]:
    return {_spelled(name): path for name, path in presets(kind).items()}


def _is_on_hub(name: str) -> bool:
    """org/name, unless it is a mistyped path, which must not go out to the network."""
    if not re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name):
        return False
    path = Path(name)
    here = path.parent.is_dir() or (PRESETS / path.parent).is_dir()
    is_local = path.parts[0].lower() in _LOCAL_FOLDERS or path.name.startswith("checkpoint-")
    return not (here or is_local) and path.suffix.lower() not in (".json", *_FORMATS)


def _locate(kind: Kind, path: Path, name: str) -> Path:
    for candidate in (path, path / "config.json", PRESETS / path):
        if os.path.isfile(candidate):  # noqa: PTH113 (Path.is_file raises on a long name)
            return candidate
    known = presets(kind)
    if found := _spelled_presets(kind).get(_spelled(name)):
        return found
    hint = suggest(stem(path), known)
    if kind == "system":
        counted = re.fullmatch(_COUNTED[1], bare := _bare(stem(path))[:100])
        gpus = [*read_data("usual_gpus.toml"), *read_data("gpus.toml")]
        hint = suggest(
            bare, [f"{counted['count']}x{x}" for x in gpus] if counted else [*gpus, *known]
        )
    if kind != "model" or not _is_on_hub(name):
        raise ConfigError(
            f"{kind} '{name}' is not a file, a folder with config.json or a preset; {hint}"
        )
    try:
        return hub_config(name)
    except ConfigError as error:
        raise ConfigError(f"{error}; of the presets, {hint}") from error.__cause__


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if key in seen and seen[key] != value:
            first, second = shown(key, seen[key]), shown(key, value)
            raise ValueError(f"'{key}' is given twice, as {first} and {second}")
        seen[key] = value
    return seen


def _check_nesting(data: Any, origin: str, most_values: int = MAX_VALUES) -> None:
    """Go level by level, since a dict may hold itself, or one list many times."""
    level: list[Any] = [data]
    for _ in range(MAX_NESTING):
        if sum(map(len, level)) > most_values:
            raise ConfigError(f"{origin}: holds more than the limit of {most_values:,} values")
        children = (
            x for each in level for x in (each.values() if isinstance(each, dict) else each)
        )
        if not (level := [x for x in children if isinstance(x, dict | list | tuple)]):
            return
    raise ConfigError(f"{origin}: nested deeper than the limit of {MAX_NESTING}")
