"""Flags for the commonest keys. Each is a short way to write one `--set`."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Annotated, Any, NamedTuple

from typer import Option


class _Flag(NamedTuple):
    key: str
    help: str
    metavar: str = "N"
    aliases: tuple[str, ...] = ()


_FLAGS = {
    "gpus": _Flag("system.num_devices", "The number of GPUs."),
    "batch": _Flag("task.global_batch", "Samples in a step, or requests in flight."),
    "micro_batch": _Flag("task.micro_batch", "Samples in a pass, on one replica."),
    "seq_len": _Flag("task.seq_len", "Tokens in a sample."),
    "input_len": _Flag("task.input_len", "In serving, tokens in a prompt."),
    "output_len": _Flag("task.output_len", "In serving, tokens in an answer."),
    "precision": _Flag("task.precision", "Such as bf16 or fp8.", "FORMAT", ("--weights",)),
    "tp": _Flag("task.tp", "Tensor parallelism."),
    "pp": _Flag("task.pp", "Pipeline stages."),
    "ep": _Flag("task.ep", "Expert parallelism."),
    "zero": _Flag("task.zero", "ZeRO's stage, from 0 to 3."),
    "recompute": _Flag("task.recompute", "Such as none or full.", "POLICY"),
}


class FromFlag(str):
    """A setting that was written as a flag."""


def with_key_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags, and hand their values to its `settings`."""
    signature = inspect.signature(command)
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, flag in _FLAGS.items()
        for names in [(_spelled(name), *flag.aliases)]
        for option in [Annotated[str | None, Option(*names, metavar=flag.metavar, help=flag.help)]]
    ]

    @wraps(command)
    def flagged(**arguments: Any) -> None:
        values = {flag.key: arguments.pop(name) for name, flag in _FLAGS.items()}
        given = [FromFlag(f"{key}={value}") for key, value in values.items() if value is not None]
        command(**arguments | {"settings": [*given, *(arguments["settings"] or ())]})

    parameters = [*signature.parameters.values(), *added]
    flagged.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    flagged.__annotations__ = {each.name: each.annotation for each in parameters}
    return flagged


def as_flags(settings: Iterable[str]) -> list[str]:
    """Write settings as a command's words, each by its flag if it has one."""
    flags, words = {flag.key: _spelled(name) for name, flag in _FLAGS.items()}, []
    for setting in settings:
        key, _, value = setting.partition("=")
        words += [flags[key], value] if key in flags else ["--set", setting.removeprefix("task.")]
    return words


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"
