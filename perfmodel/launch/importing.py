"""Bring a job's own files: read each, combine them, and say what is still missing."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from perfmodel.config import with_key
from perfmodel.errors import ConfigError
from perfmodel.files import Source, as_path
from perfmodel.launch.formats import KNOWN, READERS
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import ACCUMULATION, PER_REPLICA, Reading
from perfmodel.launch.training import PENDING, settle
from perfmodel.models.registry import load_model
from perfmodel.models.structure import Model
from perfmodel.models.types.llm.config import SHORT_KEYS
from perfmodel.parallel.stages import total_layers
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.case import AnyTask, load_task

_KINDS = ("model", "system", "task", "measured")
_UNSTATED = "the files do not state it"
_WAYS_OUT = {"model": "-m", "system": "-s or --set", "task": "--set"}


@dataclass(frozen=True)
class ImportedJob:
    """In perfmodel's keys, as far as the files tell. A `model` with only a name is a checkpoint."""

    model: dict[str, Any]
    system: dict[str, Any]
    task: dict[str, Any]
    measured: dict[str, float]
    missing: list[str]  # dotted keys that a prediction needs
    ignored: list[str]  # settings that bear on speed, and that no key expresses
    notes: list[str]  # why each key is missing, and where the files disagree
    _reading: Reading = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def configs(
        self,
        model: Source | Model | None = None,
        system: Source | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> tuple[Model, System, AnyTask]:
        """For `simulate` and the like. `model` replaces the files'; `system` gives the GPU and
        whatever else they leave out; `settings` are dotted keys, and win over both."""
        loaded = None if model is None else load_model(model)
        layers = total_layers(loaded.blocks) if loaded else None
        reading = _completed(self._reading, system, settings or {}, layers)
        if loaded is None and not reading.get("model.type") and reading.get("model.name"):
            return self.configs(reading.get("model.name"), system, settings)
        unknown = [x for x in _missing(reading) if model is None or not x.startswith("model")]
        if unknown:
            lines = (
                f"{x} ({_missing(reading)[x]}; use {_WAYS_OUT.get(x.partition('.')[0], '--set')})"
                for x in unknown
            )
            raise ConfigError(
                f"the job still needs {', '.join(lines)}; the job's log may have them"
            )
        keys = _nested(reading)
        return (
            loaded or load_model(keys["model"]),
            load_system(keys["system"]),
            load_task(keys["task"]),
        )


def import_job(*files: "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]") -> ImportedJob:
    """Read a job's command, configs and log. Nothing is run. The later file wins."""
    paths = [x for each in files for x in (each if isinstance(each, list | tuple) else [each])]
    if not paths:
        raise ConfigError("import: give at least one file")
    reading, notes = Reading("job"), []
    for path in (as_path(each, "a job's file is a path") for each in paths):
        own = _read(file := JobFile.read(path))
        notes += file.notes
        for key, value in own.stated.items():
            if reading.stated.get(key, value) != value:
                notes.append(f"{key} is {value} in {path}, which wins over {reading.stated[key]}")
        reading = _joined(reading, own)
    whole = _completed(reading, None, {})
    keys, missing = _nested(whole), _missing(whole)
    keys["model"] |= {
        short: keys["model"][x] for short, x in SHORT_KEYS.items() if x in keys["model"]
    }
    notes += [f"{key} is missing: {why}" for key, why in missing.items()]
    found = (keys[kind] for kind in _KINDS)
    return ImportedJob(*found, list(missing), list(dict.fromkeys(reading.ignored)), notes, reading)  # type: ignore[call-arg, arg-type]


def _read(file: JobFile) -> Reading:
    if reading := next(filter(None, (read(file) for read in READERS)), None):
        return reading
    raise ConfigError(f"{file.path}: no job was found in it; import reads {KNOWN}")


def _joined(earlier: Reading, later: Reading) -> Reading:
    """What any file states beats a default, and settles what another leaves unknown."""
    stated = earlier.stated | later.stated
    missing = {k: why for k, why in (earlier.missing | later.missing).items() if k not in stated}
    return Reading(
        "job", stated, earlier.defaults | later.defaults, missing, earlier.ignored + later.ignored
    )


def _completed(
    reading: Reading, system: Source | None, settings: Mapping[str, Any], layers: int | None = None
) -> Reading:
    given = (
        {} if system is None else {f"system.{k}": x for k, x in load_system(system).given().items()}
    )
    named = {key: given[key] for key in given.keys() & {"system.gpu", "system.name"}}
    found = _joined(
        Reading("system", given), _joined(reading, Reading("user", named | dict(settings)))
    )
    if "system.num_devices" in reading.missing and found.get("system.num_devices") == 1:
        found.missing["system.num_devices"] = reading.missing[
            "system.num_devices"
        ]  # a GPU's name tells no count
        found.missing = {k: why for k, why in found.missing.items() if k not in settings}
    settle(found, layers, None)
    sizes = [found.get(key, 1) for key in (ACCUMULATION, "task.tp", "task.pp", "task.cp")]
    local, gpus = found.get(PER_REPLICA), found.get("system.num_devices")
    if "task.global_batch" not in found.stated and all(
        isinstance(x, int) and x > 0 for x in (local, gpus, *sizes)
    ):
        found.missing.pop("task.global_batch", None)
        found.stated["task.global_batch"] = (
            local * sizes[0] * max(gpus // (sizes[1] * sizes[2] * sizes[3]), 1)
        )
    return found


def _missing(reading: Reading) -> dict[str, str]:
    needed = ["system.gpu", "system.num_devices"]
    if (
        reading.get("task.type") == "inference"
        or reading.get("task.engine")
        or reading.get("task.input_len")
    ):
        needed += ["task.input_len", "task.output_len"] * (reading.get("task.requests") is None)
        needed += ["task.acceptance_rate"] * bool(reading.get("task.speculative_tokens"))
    else:
        needed += ["task.global_batch", "task.seq_len"]
    sizes = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
    if reading.get("model.type"):
        needed += [f"model.{key}" for key in sizes]
    else:
        needed.append("model.name")
    unstated = {key: _UNSTATED for key in needed if reading.get(key) is None}
    found = unstated | reading.missing
    # The parts of a batch matter only until it is known.
    return {k: why for k, why in found.items() if not k.startswith(("batch.", "measured."))}


def _nested(reading: Reading) -> dict[str, dict[str, Any]]:
    keys: dict[str, Any] = {kind: {} for kind in _KINDS}
    for key, value in (reading.defaults | reading.stated).items():
        if (
            key.startswith(_KINDS)
            and not key.startswith(PENDING)
            and key not in reading.missing
            and value is not None
        ):
            keys = with_key(keys, key, value)
    return keys
