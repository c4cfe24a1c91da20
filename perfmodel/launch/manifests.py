"""Kubernetes manifests and compose files, as the scripts that their containers amount to."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from perfmodel.launch.programs import image_entrypoint
from perfmodel.launch.table import typed

_COUNTS = ("replicas", "parallelism", "numNodes")  # of the pods that a template stands for
_RUN_TOGETHER = ("PyTorchJob", "MPIJob", "Job", "JobSet", "TrainJob")


class Container(NamedTuple):
    script: str
    gpus: int | None = None  # of all the pods that work as one job
    copies: int = 1  # that work apart


def is_manifest(document: Mapping[str, Any]) -> bool:
    services = _mapping(document.get("services")).values()
    is_compose = any({"image", "command", "build"} & _mapping(x).keys() for x in services)
    return is_compose or {"apiVersion", "kind"} <= document.keys()


def containers(document: Mapping[str, Any], has_env_file: bool) -> list[Container]:
    """Return a document's containers. A compose file takes variables from a `.env` beside it."""
    if "apiVersion" not in document:
        services = _mapping(document.get("services")).values()
        return [_service(_mapping(service), has_env_file) for service in services]
    pods = list(_pods(document, 1))
    if document.get("kind") not in _RUN_TOGETHER:
        return [Container(_script(x), _gpus(x) or None, count) for x, count in pods]
    gpus = sum(_gpus(container) * count for container, count in pods)
    return [Container(_script(container), gpus or None) for container, _ in pods]


def _pods(value: Any, count: int) -> Iterator[tuple[Mapping[str, Any], int]]:
    """Find the containers under any kind of resource, each with its number of pods."""
    keys = _mapping(value)
    count *= next((keys[name] for name in _COUNTS if isinstance(keys.get(name), int)), 1)
    if {"image", "command", "args"} & keys.keys() and not isinstance(keys.get("image"), dict):
        yield keys, count
        return
    children = [x for name, x in keys.items() if name not in ("initContainers", "metadata")]
    for child in value if isinstance(value, list) else children:
        yield from _pods(child, count)


def _script(container: Mapping[str, Any]) -> str:
    lines = ["source envFrom"] if container.get("envFrom") else []
    names: set[str] = set()
    for variable in map(_mapping, _items(container.get("env"))):
        if (name := str(variable.get("name"))).isidentifier():
            is_given = "valueFrom" not in variable
            value = _quoted(variable.get("value", ""), names) if is_given else "$(valueFrom)"
            lines.append(f"export {name}={value}")
            names.add(name)
    program = _items(container.get("command")) or _entrypoint(container)
    words = [_quoted(word, names) for word in (*program, *_items(container.get("args")))]
    return "\n".join([*lines, " ".join(words)])


def _quoted(word: Any, names: set[str]) -> str:
    """Return a word for a shell. Kubernetes puts in `$(NAME)`, and leaves all else as it is."""
    pieces = re.split(r"\$\((\w+)\)", str(word))
    return "".join(
        shlex.quote(piece)
        if place % 2 == 0
        else f'"${{{piece}}}"'
        if piece in names
        else f'"$({piece})"'
        for place, piece in enumerate(pieces)
    )


def _gpus(container: Mapping[str, Any]) -> int:
    resources = _mapping(container.get("resources"))
    limits = {**_mapping(resources.get("requests")), **_mapping(resources.get("limits"))}
    counts = [typed(count, "int") for name, count in limits.items() if str(name).endswith("/gpu")]
    return sum(count for count in counts if isinstance(count, int) and count > 0)


def _service(service: Mapping[str, Any], has_env_file: bool) -> Container:
    environment = service.get("environment")
    settings = [f"{name}={x}" for name, x in _mapping(environment).items() if x is not None]
    settings += [str(x) for x in environment if "=" in str(x)] if type(environment) is list else []
    program = _split(service.get("entrypoint")) or _entrypoint(service)
    words = map(_interpolated, ["env", *settings, *program, *_split(service.get("command"))])
    deploy = _mapping(service.get("deploy"))
    devices = _mapping(_mapping(deploy.get("resources")).get("reservations")).get("devices")
    counts = [
        x.get("count") or len(_items(x.get("device_ids"))) for x in map(_mapping, _items(devices))
    ]
    gpus = sum(count for count in counts if isinstance(count, int) and count > 0)
    copies = deploy["replicas"] if isinstance(deploy.get("replicas"), int) else 1
    script = ("source .env\n" if has_env_file else "") + " ".join(words)
    return Container(script, gpus or None, copies)


def _entrypoint(container: Mapping[str, Any]) -> list[str]:
    """Return what the image runs. Arguments that start with a flag need some program."""
    image = str(container.get("image", "image"))
    arguments = _split(container.get("args") or container.get("command"))
    is_hidden = not arguments or arguments[0].startswith("-")
    return image_entrypoint(image) or ([image] if is_hidden else [])


def _split(command: Any) -> list[str]:
    if not isinstance(command, str):
        return [str(word) for word in _items(command)]
    try:
        return shlex.split(command[: 2**16].replace("\\\n", ""))
    except ValueError:
        return ["$(unbalanced quotes)"]


def _interpolated(word: str) -> str:
    """Return a word for a shell. Compose puts in variables as a shell does; `$$` is a dollar."""
    return '"' + re.sub(r'(["\\`])', r"\\\1", word).replace("$$", r"\$") + '"'


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
