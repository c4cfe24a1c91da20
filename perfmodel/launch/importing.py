"""Bring a job's own files: read each, combine them, and say what is still missing."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perfmodel.config import with_key
from perfmodel.display import Displayed
from perfmodel.errors import ConfigError
from perfmodel.files import Source, as_path, own_key
from perfmodel.launch.combining import combined, differences, joined
from perfmodel.launch.formats import read_job
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import (
    ACCUMULATION,
    CHECKPOINT,
    HOST_GPUS,
    LEAST_BATCH,
    PER_REPLICA,
    UNKNOWN_LENGTHS,
    Reading,
)
from perfmodel.launch.training.pending import PENDING, settle
from perfmodel.models.loading import load_model
from perfmodel.models.structure import Model
from perfmodel.models.types.llm.config import SHORT_KEYS
from perfmodel.parallel.stages import total_layers
from perfmodel.redaction import redacted
from perfmodel.systems.cluster import System, load_system, with_system_keys
from perfmodel.tasks.case import AnyTask, load_task

_KINDS = ("model", "system", "task", "measured")
_DEVICES = "system.num_devices"
_CHECKPOINT_SOURCE = f"{PENDING}checkpoint"  # where the model is loaded from
_LARGEST_HOST = 8  # GPUs; a larger scale-up domain is a rack of several hosts
_LONGEST_LINE = 500  # characters of a note
_UNSTATED = "the files do not state it"
_WAYS_OUT = {"model": "-m", "system": "-s or --set", "task": "--set"}


@dataclass(frozen=True)
class ImportedJob(Displayed):
    """In perfmodel's keys, as far as the files tell. A `model` with only a name is a checkpoint."""

    model: dict[str, Any]
    system: dict[str, Any]
    task: dict[str, Any]
    measured: dict[str, float]
    missing: list[str]  # dotted keys that a prediction needs
    ignored: list[str]  # settings that may bear on speed, and that no key expresses
    notes: list[str]  # why each key is missing, and where the files disagree
    _reading: Reading = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    @property
    def checkpoint(self) -> str | None:
        """The model to load where the files only name one: a path, if it may be a local one."""
        return None if self._reading.get("model.type") else self._reading.get(_CHECKPOINT_SOURCE)

    def changed_by(self, settings: Mapping[str, Any]) -> list[str]:
        """Return the dotted keys by which `settings` make another job of the measured one."""
        return differences(self._reading.stated, settings)

    def configs(
        self,
        model: Source | Model | None = None,
        system: Source | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> tuple[Model, System, AnyTask]:
        """For `simulate` and the like. `model` replaces the files'; `system` gives the GPU and
        whatever else they leave out; `settings` are dotted keys, and win over both."""
        settings = {_respelled(key): value for key, value in (settings or {}).items()}
        if model is None and self.checkpoint and "model.type" not in settings:
            model = settings.get(CHECKPOINT, self.checkpoint)
        loaded = None if model is None else load_model(model)
        layers = total_layers(loaded.blocks) if loaded else None
        reading = _completed(self._reading, system, settings, layers)
        unknown = [
            f"{key} ({why}; use {_WAYS_OUT.get(key.partition('.')[0], '--set')})"
            for key, why in _missing(reading).items()
            if model is None or not key.startswith("model")
        ]
        if unknown:
            raise ConfigError(f"the job still needs {', '.join(unknown)}; its log may have them")
        keys = _nested(reading)
        return (
            loaded or load_model(keys["model"]),
            load_system(keys["system"]),
            load_task(keys["task"]),
        )


def still_true(lines: Iterable[str], task: AnyTask) -> list[str]:
    """Return an import's remarks, without that on lengths if the task now gives them."""
    start, given = UNKNOWN_LENGTHS.partition("{")[0], getattr(task, "states_lengths", False)
    return [line for line in lines if not (given and start in line)]


def import_job(*files: "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]") -> ImportedJob:
    """Read a job's command, configs and log. Nothing is run. The later file wins."""
    paths = [x for item in files for x in (item if isinstance(item, list | tuple) else [item])]
    if not paths:
        raise ConfigError("import: give at least one file")
    readings, notes = [], []
    for path in paths:
        file = JobFile.read(as_path(path, "a job's file is a path"))
        readings.append((file.path, reading := read_job(file)))
        if isinstance(name := reading.get(CHECKPOINT), str):
            reading.defaults[_CHECKPOINT_SOURCE] = _checkpoint_source(name, file)
        for key in reading.stated.keys() & {"task.teacher", "task.reference"}:
            if isinstance(name := reading.stated[key], str):
                reading.stated[key] = redacted(_checkpoint_source(name, file))
        notes += file.notes
    reading = combined(readings, notes)
    whole = _completed(reading, None, {})
    keys, missing = _nested(whole), _missing(whole)
    model = {key: redacted(x) if isinstance(x, str) else x for key, x in keys["model"].items()}
    model |= {short: model[key] for short, key in SHORT_KEYS.items() if key in model}
    notes += [f"{key} is missing: {why}" for key, why in missing.items()]
    return ImportedJob(
        model,
        keys["system"],
        keys["task"],
        keys["measured"],
        list(missing),
        _lines(reading.ignored),
        _lines(notes),
        reading,
    )


def _lines(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(redacted(text[:9999])[:_LONGEST_LINE] for text in texts))


def _respelled(key: str) -> str:
    kind, dot, name = key.partition(".")
    return kind + dot + own_key(kind, name)


def _checkpoint_source(name: str, file: JobFile) -> str:
    """Return the path of a model that is, or may be, beside the job's file; else its name."""
    if (path := file.located(name)) and ("/" in name or (path / "config.json").is_file()):
        return str(path.absolute())
    folder, slash, rest = name.partition("/")
    if slash and folder and (path := file.located(folder)):
        return str(Path(path, rest).absolute())
    return name


def _completed(
    reading: Reading, system: Source | None, settings: Mapping[str, Any], layers: int | None = None
) -> Reading:
    """Return the files' keys between a system's and the user's, with those that follow."""
    given = {} if system is None else load_system(system).given()
    changes = {k.partition(".")[2]: x for k, x in settings.items() if k.startswith("system.")}
    if "price_per_gpu_hour" not in with_system_keys(given, changes):
        given.pop("price_per_gpu_hour", None)
    cluster = Reading("system", {f"system.{key}": value for key, value in given.items()})
    named = {key: x for key, x in cluster.stated.items() if key in ("system.gpu", "system.name")}
    whole = joined(cluster, joined(reading, Reading("user", named | dict(settings))))
    if _DEVICES in reading.missing.keys() - settings.keys() and whole.get(_DEVICES) == 1:
        whole.missing[_DEVICES] = reading.missing[_DEVICES]  # a GPU's name tells no count
    if HOST_GPUS in reading.stated.keys() - settings.keys() and _has_racks(whole, given):
        whole.stated[HOST_GPUS] = given.get("gpus_per_node")
    settle(whole, layers, None)
    _settle_batch(whole)
    return whole


def _has_racks(reading: Reading, given: Mapping[str, Any]) -> bool:
    """Say whether a scale-up domain spans hosts, so that a launcher's count is not its size."""
    gpu = {k: x for k, x in _nested(reading)["system"].items() if k == "gpu"}
    if not gpu:
        return False
    size = given.get("gpus_per_node") or 0
    sheet = load_system({**gpu, "num_devices": 1}).gpu
    return sheet.gpus_per_host is not None or size > _LARGEST_HOST


def _settle_batch(reading: Reading) -> None:
    """Work out the global batch from its parts, once the GPUs are known."""
    degrees = [reading.get(f"task.{axis}", 1) for axis in ("tp", "pp", "cp")]
    local, gpus, steps = (
        reading.get(PER_REPLICA),
        reading.get(_DEVICES),
        reading.get(ACCUMULATION, 1),
    )
    is_known = all(isinstance(x, int) and x > 0 for x in (local, gpus, steps, *degrees))
    if "task.global_batch" in reading.stated or not is_known:
        return
    if reading.missing.get("task.global_batch", "").startswith("it is $"):
        return  # the job gives one, in a variable
    if (least := reading.get(LEAST_BATCH)) and ACCUMULATION not in reading.stated:
        steps = math.ceil(least / (local * gpus))
    reading.missing.pop("task.global_batch", None)
    reading.stated["task.global_batch"] = local * steps * max(gpus // math.prod(degrees), 1)


def _missing(reading: Reading) -> dict[str, str]:
    needed = ["system.gpu", "system.num_devices"]
    if reading.get("task.type") == "rl":
        needed += ["task.samples_per_step", "task.input_len", "task.output_len"]
    elif (
        reading.get("task.type") == "inference"
        or reading.get("task.engine")
        or reading.get("task.input_len")
    ):
        if reading.get("task.requests") is None:
            needed += ["task.input_len", "task.output_len"]
        if reading.get("task.speculative_tokens"):
            needed.append("task.acceptance_rate")
    else:
        needed += ["task.global_batch", "task.seq_len"]
    sizes = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
    if reading.get("model.type"):
        needed += [f"model.{key}" for key in sizes]
    else:
        needed.append("model.name")
    unstated = {key: _UNSTATED for key in needed if reading.get(key) is None}
    missing = unstated | reading.missing
    # The parts of a batch matter only until it is known.
    return {k: why for k, why in missing.items() if not k.startswith(("batch.", "measured."))}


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
