"""Find the commands that start an engine, and gather each one's options."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from perfmodel.files import parse_keys, read_data
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Unknown
from perfmodel.launch.table import Options, command_options, file_options, flag_table, spelled

_ENGINES = ("sglang", "lmdeploy", "vllm")
_SWITCH = re.compile(r"(enable|disable|no|trust|enforce|async)-")
_SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class Server(NamedTuple):
    command: Command
    options: Options
    unseen: list[Unknown]  # variables and files that may hold any other flag


def servers(file: JobFile, engine: str) -> Iterator[Server]:
    return (_server(x, engine, file) for x in file.commands if _engine_of(x) == engine)


def _engine_of(command: Command) -> str | None:
    """Return the engine whose program a command runs, or else the first whose flags it has."""
    named = [name for name in _ENGINES if flag_table(name).arguments(command) is not None]
    return next(iter(named or [x for x in _ENGINES if flag_table(x).owns(command)]), None)


def _server(command: Command, engine: str, file: JobFile) -> Server:
    table = flag_table(engine)
    words = table.arguments(command)
    options = _renamed(command_options(command.arguments if words is None else words), engine)
    unseen = _strays(options) + table.take_strays(options)
    if (config := options.pop("config", None)) is not None:
        name = config[0] if config else ""
        if linked := None if isinstance(name, Unknown) else file.linked(name, command):
            keys = parse_keys(linked.text, linked.path.with_suffix(".yaml"))
            options = _renamed(_from_config(keys), engine) | options
        else:
            unseen.append(Unknown.because(f"--config {name}", "was not found"))
    for name in ("eplb-config", "speculative-config", "kv-transfer-config"):
        options = _unpacked(options, name)
    return Server(command, _in_usual_words(options, engine), unseen)


def _strays(options: Options) -> list[Unknown]:
    """Remove the variables that follow a switch, or stand where a model that a flag names would."""
    names = [name for name in options if _SWITCH.match(name)]
    names += [] if {"model", "model-path"}.isdisjoint(options) else [""]
    strays = [word for name in names for word in options[name] if isinstance(word, Unknown)]
    for name in names:
        options[name] = [word for word in options[name] if not isinstance(word, Unknown)]
    return strays


def _from_config(keys: dict[str, Any]) -> Options:
    def settled(value: Any) -> Any:
        return Unknown(value) if isinstance(value, str) and "$" in value else value

    return {name: list(map(settled, values)) for name, values in file_options(keys).items()}


def _renamed(options: Options, engine: str) -> Options:
    """Each flag under one name, so that the last mention counts whichever name it has."""
    table = flag_table(engine)
    flags = table.flags
    names = {spelled(x): spelled(each.name) for each in flags for x in (each.name, *each.aliases)}
    found: Options = {}
    for name, values in options.items():
        if name not in names and name.startswith("no-") and name[3:] in names and not values:
            found[names[name[3:]]] = [False]
            continue
        # As in argparse, the start of one flag's name stands for it.
        shortened = "-" in name and not table.knows(name)
        begun = {full for x, full in names.items() if shortened and x.startswith(name)}
        found[names.get(name) or (begun.pop() if len(begun) == 1 else name)] = values
    return found


def _unpacked(options: Options, name: str) -> Options:
    """A flag whose value is JSON, as the dotted flags that mean the same."""
    if not options.get(name):
        return options
    try:
        keys = json.loads(options[name][0])
    except (ValueError, TypeError):
        return options
    if not isinstance(keys, dict):
        return options
    return {k: x for k, x in options.items() if k != name} | _from_config({name: keys})


def _in_usual_words(options: Options, engine: str) -> Options:
    synonyms = read_data(f"flags/{engine}.toml")["synonyms"]
    found: Options = {}
    for name, values in options.items():
        word = str(values[0]) if values else ""
        if (usual := synonyms.get(name, {}).get(word.lower())) is not None:
            found |= {name: [usual]} if usual else {}
        elif name.startswith("max-") and (size := re.fullmatch(r"(\d+\.?\d*)([kKmM])", word)):
            found[name] = [float(size[1]) * _SUFFIXES[size[2]]]
        else:
            found[name] = values
    return found
