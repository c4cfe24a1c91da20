"""Take, reword and account for the settings of these formats."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import PER_REPLICA, Reading, Unknown
from perfmodel.launch.table import (
    Options,
    command_options,
    file_options,
    flag_table,
    named,
    spelled,
    take,
    typed,
)

# Patterns of the values that mean the same to us, and the one that the tables know.
_OPTIMIZERS = {
    r".*adam.*[48]bit": "adamw_bnb_8bit",
    r"(paged_)?adamw(_(torch|hf|apex|32bit)(_fused)?)?": "adamw_torch_fused",
}
_KERNELS = {
    "disabled|off|false": "eager",
    "auto|sdpa|varlen|fa2|flex_attention|xformers|flash_attn|.*flash-attn2?": "flash_attention_2",
    "fa[34]|flash_attention_4|.*flash-attn[34]": "flash_attention_3",
}
_APPROXIMATED = re.compile("paged|flex|xformers|.*galore|.*4bit")
_WORKING_KEYS = ("mesh.", "own.")  # no config's: ours follow from them


class Site(NamedTuple):
    """Where settings were written: a file, and perhaps one of its commands."""

    file: JobFile
    command: Command | None = None

    def linked(self, name: Any) -> JobFile | None:
        """Return the config file that a setting names, if it is found and holds any keys."""
        is_path = isinstance(name, str) and name.isprintable() and not isinstance(name, Unknown)
        file = self.file.linked(name, self.command) if is_path else None
        return file if file and file.data else None


def start(name: str) -> Reading:
    """A file that does not shard may be combined with one that does, so these are defaults."""
    unsharded = {"task.zero": 0, "task.offload_optimizer": False, "task.offload_params": False}
    return Reading(name, defaults={"task.framework": "hf", **unsharded})


def options_of(data: Mapping[str, Any]) -> Options:
    """Return a config file's settings, without those that are left empty."""
    options = {name: x for name, x in file_options(data).items() if x not in ([], [""])}
    if data.get("max_length", 0) is None and "cutoff_len" not in data:
        options["max-length"] = [Unknown.because("null", "leaves each sample its own length")]
    return options


def flags_of(words: Sequence[str]) -> Options:
    """Return a command's settings as a config file would have them: JSON values are opened up."""
    options: Options = {}
    for name, values in command_options(words).items():
        table = None
        if len(values) == 1 and not isinstance(values[0], Unknown):
            with suppress(ValueError, RecursionError):
                table = json.loads(values[0])
        options |= options_of({name: table}) if isinstance(table, dict) else {name: values}
    return options


def section(options: Options, name: str) -> Options:
    """Take the settings that are nested under a name, and return them without it."""
    prefix = f"{spelled(name)}."
    nested = [key for key in options if key.startswith(prefix)]
    return {key.removeprefix(prefix): options.pop(key) for key in nested}


def first(options: Options, *names: str) -> Any:
    """Take a setting's first value: True for a bare switch, and None if it is not there."""
    values = take(options, *names)
    return None if values is None else [*values, True][0]


def text(options: Options, *names: str) -> str:
    """Take a setting, in lower case; empty if it is not there."""
    return " ".join(map(str, take(options, *names) or [])).lower()


def is_on(options: Options, *names: str) -> bool:
    """Take a switch, and say whether it is on."""
    return typed(first(options, *names), "bool") is True


def is_off(value: Any) -> bool:
    return str(value).lower() in ("", "none", "null", "no", "false", "0")


def reword(options: Options, name: str, words: Mapping[str, Any]) -> None:
    """Replace a value by what the first pattern that it matches stands for."""
    if (given := options.get(spelled(name))) is None:
        return
    value = [*given, True][0]
    if not isinstance(value, Unknown):
        matched = (x for old, x in words.items() if re.fullmatch(old, str(value).lower()))
        options[spelled(name)] = [next(matched, value), *given[1:]]


def rename(options: Options, names: Mapping[str, str]) -> None:
    """Move settings to the names that the tables know."""
    for old, new in names.items():
        if (values := take(options, old)) is not None:
            options[spelled(new)] = values


def reword_kernels(options: Options, reading: Reading, optimizer: str, attention: str) -> None:
    """Reduce optimizers and attention kernels to those that we price, and name rough matches."""
    for name in (optimizer, attention):
        values = options.get(spelled(name))
        if values and _APPROXIMATED.match(str(values[0])):
            reading.ignored.append(named(name, values))
    reword(options, optimizer, _OPTIMIZERS)
    reword(options, attention, _KERNELS)


def name_unread(options: Options, reading: Reading, table: str) -> None:
    """Name every setting that nothing took, unless the table says that it has no bearing."""
    for setting in flag_table(table).unread(options):
        name, space, value = setting.partition(" ")
        reading.ignored.append(name.replace("-", "_") + space + value)
    options.clear()


def finish(reading: Reading) -> Reading:
    """Drop the working keys, and leave the parts from which a global batch follows."""
    reading.rests_on(PER_REPLICA, "task.micro_batch")
    for values in (reading.stated, reading.defaults):
        if "task.micro_batch" in values:
            values[PER_REPLICA] = values["task.micro_batch"]
        for key in [x for x in values if x in reading.missing or x.startswith(_WORKING_KEYS)]:
            del values[key]
    reading.missing = {k: x for k, x in reading.missing.items() if not k.startswith(_WORKING_KEYS)}
    return reading
