"""Combine what a job's files say, without blending two runs into one that never was."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perfmodel.errors import ConfigError
from perfmodel.launch.reading import Reading

_FRAMEWORK = "task.framework"
# Two runs that differ in one of these are different jobs. Other keys, such as a model's name, may
# differ between a command and its own log.
_IDENTIFYING = {
    "system.num_devices",
    *(f"model.{key}" for key in ("num_hidden_layers", "hidden_size")),
    *(f"task.{key}" for key in ("tp", "pp", "cp", "ep", "dp", "zero", "recompute", "precision")),
    *(f"task.{key}" for key in ("micro_batch", "global_batch", "seq_len", "lora_rank")),
    *(f"task.{key}" for key in ("input_len", "output_len", "batch", "mode", "request_rate")),
}


def combined(files: Sequence[tuple[Path, Reading]], notes: list[str]) -> Reading:
    """Return one reading, in which the later file wins; `notes` gains each disagreement.

    A log is the record of one run, and two files of one format are two jobs. Where those disagree,
    the earlier file is set aside whole.
    """
    kept: list[tuple[Path, Reading]] = []
    for path, reading in files:
        for earlier_path, earlier in list(kept):
            if are_rivals(earlier, reading):
                raise ConfigError(
                    f"{earlier_path} is a job of {software(earlier)}, and {path} of "
                    f"{software(reading)}; give the files of one job"
                )
            is_whole = _is_log(earlier) or _is_log(reading) or earlier.format == reading.format
            if is_whole and (keys := differences(earlier.stated, reading.stated)):
                kept.remove((earlier_path, earlier))
                values = f"{earlier.stated[keys[0]]} there and {reading.stated[keys[0]]} in {path}"
                notes.append(f"{earlier_path} is set aside as another run's: {keys[0]} is {values}")
        kept.append((path, reading))
    whole = Reading("job")
    for path, reading in kept:
        for key, value in reading.stated.items():
            if whole.stated.get(key, value) != value:
                notes.append(f"{key} is {value} in {path}, which wins over {whole.stated[key]}")
        whole = joined(whole, reading)
    return whole


def joined(earlier: Reading, later: Reading) -> Reading:
    """What any file states beats a default, and settles what another leaves unknown."""
    stated = earlier.stated | later.stated
    missing = {k: why for k, why in (earlier.missing | later.missing).items() if k not in stated}
    defaults = earlier.defaults | later.defaults
    framework = earlier.defaults.get(_FRAMEWORK)
    if isinstance(framework, dict) and framework.get("base") == defaults[_FRAMEWORK]:
        defaults[_FRAMEWORK] = framework  # it says more than its base's name does
    return Reading("job", stated, defaults, missing, earlier.ignored + later.ignored)


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the keys by which two sets of settings are different jobs."""
    return [key for key in sorted(_IDENTIFYING & {*first} & {*second}) if first[key] != second[key]]


def software(reading: Reading) -> str:
    """Return the engine or the kind of trainer. Megatron and Hugging Face's files do mix."""
    if reading.get("task.type") == "inference":
        return str(reading.get("task.engine") or "serving")
    return "torchtitan" if reading.get(_FRAMEWORK) == "torchtitan" else "training"


def are_rivals(first: Reading, second: Reading) -> bool:
    """Say whether two readings cannot be of one job. A benchmark is of any engine."""
    names = {software(first), software(second)}
    return len(names) > 1 and not (
        "serving" in names and names.isdisjoint(("torchtitan", "training"))
    )


def _is_log(reading: Reading) -> bool:
    return reading.format.endswith("_log") or any(x.startswith("measured.") for x in reading.stated)
