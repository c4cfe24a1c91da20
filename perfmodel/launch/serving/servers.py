"""Find the commands that start an engine, and gather each one's options."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from perfmodel.files import parse_keys, read_data
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Unknown
from perfmodel.launch.shell import Command
from perfmodel.launch.table import Options, command_options, file_options, flag_table, spelled

# The words that come last before its arguments.
_PROGRAMS = {
    "vllm": r"vllm serve|vllm\.entrypoints\.[\w.]*api_server|vllm-openai(:\S+)?",
    "sglang": r"sglang serve|sglang(_router)?\.launch_server",
    "lmdeploy": r"lmdeploy serve api_server",
}
# Flags that tell a line with no program for this engine's. The first engine that matches has it.
_MARKS = {
    "sglang": {"tp-size", "mem-fraction-static", "max-running-requests", "chunked-prefill-size"},
    "lmdeploy": {"cache-max-entry-count", "session-len", "max-prefill-token-num", "quant-policy"},
    "vllm": {"tensor-parallel-size", "gpu-memory-utilization", "max-num-seqs", "max-model-len"},
}
_SWITCH = re.compile(r"(enable|disable|no|trust|enforce|async)-")
_SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class Server(NamedTuple):
    options: Options
    unseen: list[str]  # variables and files that may hold any other flag


def servers(file: JobFile, engine: str) -> Iterator[Server]:
    for command in file.commands:
        if (words := _arguments(command.words, engine)) is not None:
            yield _server(words, engine, file, command)


def _arguments(words: list[str], engine: str) -> list[str] | None:
    if not words or words[0] in ("echo", "printf", "pkill", "pgrep", "grep"):
        return None
    if words[0].startswith("--"):
        names = command_options(words).keys()
        owner = next((name for name, marks in _MARKS.items() if marks & names), None)
        return words if owner == engine else None
    program = re.compile(rf"(^|[ /])({_PROGRAMS[engine]})$")
    ends = [
        n + 1 for n in range(len(words)) if program.search(" ".join(words[max(n - 2, 0) : n + 1]))
    ]
    if not ends or ("vllm-openai" in words[ends[-1] - 1] and "run" not in words):
        return None
    return words[ends[-1] :]


def _server(words: list[str], engine: str, file: JobFile, command: Command) -> Server:
    options = command_options(words)
    unseen = _strays(options)
    if (config := options.pop("config", None)) is not None:
        name = config[0] if config else ""
        if linked := None if isinstance(name, Unknown) else file.linked(name, command):
            keys = parse_keys(linked.text, linked.path.with_suffix(".yaml"))
            options = _renamed(_from_config(keys), engine) | _renamed(options, engine)
        else:
            unseen.append(f"--config {name}")
    options = _renamed(options, engine)
    for name in ("eplb-config", "speculative-config"):
        options = _unpacked(options, name)
    return Server(_in_usual_words(options, engine), unseen)


def _strays(options: Options) -> list[str]:
    """Take out the variables that stand where a flag may."""
    found: list[str] = []
    named = not {"model", "model-path"}.isdisjoint(options)
    for name, values in options.items():
        own = 0 if _SWITCH.match(name) or (named and not name) else 1
        found += [word for word in values[own:] if isinstance(word, Unknown)]
        values[own:] = [word for word in values[own:] if not isinstance(word, Unknown)]
    return found


def _from_config(keys: dict[str, Any]) -> Options:
    def settled(value: Any) -> Any:
        return Unknown(value) if isinstance(value, str) and "$" in value else value

    return {name: list(map(settled, values)) for name, values in file_options(keys).items()}


def _renamed(options: Options, engine: str) -> Options:
    """Each flag under one name, so that the last mention counts whichever name it has."""
    flags = flag_table(engine).flags
    names = {spelled(x): spelled(each.name) for each in flags for x in (each.name, *each.aliases)}
    found: Options = {}
    for name, values in options.items():
        if name not in names and name.startswith("no-") and name[3:] in names and not values:
            found[names[name[3:]]] = [False]
            continue
        # As in argparse, the start of one flag's name stands for it.
        begun = {full for x, full in names.items() if "-" in name and x.startswith(name)}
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
