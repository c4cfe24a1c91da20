"""Load the configs that a command names, with `--set` applied."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args

from perfmodel.cli.options import DEFAULT_MODEL, DEFAULT_SYSTEM, DEFAULT_TASK, parse_value
from perfmodel.cli.output import note, warn
from perfmodel.config import with_key
from perfmodel.errors import ConfigError, either, suggest
from perfmodel.files import MAX_NESTING, Kind, Source, own_key, read_config, some_gpus, stem
from perfmodel.models.loading import check_read, load_model
from perfmodel.models.registry import MADMAX_TYPES, TYPES
from perfmodel.models.structure import Model
from perfmodel.systems import madmax_format
from perfmodel.systems.cluster import System, load_system, with_system_keys
from perfmodel.tasks.case import AnyTask, load_task, task_schema
from perfmodel.tasks.serving.config import ALIASES
from perfmodel.tasks.training.config import Task

T = TypeVar("T")


def whole_key(path: str) -> str:
    """Put the kind of config before a key that lacks it, if only one kind has such a key."""
    path = path.strip()
    first = path.partition(".")[0]
    if not first or first in (*get_args(Kind), "calibration"):
        return path
    known = _known_keys()
    kinds = [kind for kind, keys in known.items() if first in keys]
    if first not in ("name", "note") and "task" in kinds:
        kinds = ["task"]  # a model's seq_len or image_size is only the task's default
    if not kinds:
        hint = suggest(first, set().union(*known.values()))
        raise ConfigError(f"no model, system or task has the key '{first}'; {hint}")
    if len(kinds) > 1:
        raise ConfigError(f"'{path}' is ambiguous; write {either(f'{x}.{path}' for x in kinds)}")
    return f"{kinds[0]}.{own_key(kinds[0], path)}"


def _known_keys() -> dict[Kind, set[str]]:
    types = (*TYPES.entries.values(), *MADMAX_TYPES.entries.values())
    return {
        "model": {"name", "note", "quantization_config"}.union(*(each.keys for each in types)),
        "system": {*System.model_fields, *madmax_format.KEYS, "num_gpus"},
        "task": {"gradient_checkpointing"}.union(*(x.model_fields for x in get_args(AnyTask))),
    }


def parse_settings(
    settings: Iterable[str] | None, quiet: bool = False
) -> dict[Kind, dict[str, Any]]:
    """The value of each dotted key that `--set` gives, by kind of config."""
    changes: dict[Kind, dict[str, Any]] = {kind: {} for kind in get_args(Kind)}
    for setting in settings or ():
        path, equals, text = setting.partition("=")
        kind, _, key = (whole_key(path) if equals else path).partition(".")
        value: Any = text if key in ("name", "note") else parse_value(text)
        whole = not key and isinstance(value, dict)
        if kind not in changes or not (key or whole) or not equals or key.count(".") > MAX_NESTING:
            raise ConfigError(
                f"--set {setting}: write KEY=VALUE, as in tp=8, task.seq_len=4096 or "
                "system.network.oversubscription=2"
            )
        for name, each in value.items() if whole else [(key, value)]:
            own, name = changes[kind], own_key(kind, name)
            for old in [x for x in own if f"{x}.".startswith(f"{name}.")]:
                if own.pop(old) != each and not quiet:
                    warn([f"{kind}.{old} is given twice, and --set {setting} replaces it"])
            own[name] = each
    return changes


def load_changed(
    load: Callable[[Source], T],
    kind: Kind,
    source: Source,
    changes: dict[str, Any],
    quiet: bool = False,
) -> T:
    """One config, as if its file had been edited."""
    if source == "" and not changes:
        raise ConfigError(
            f"no {kind} is given; name one with -{kind[0]}, or give its keys by --set"
        )
    named = some_gpus(source) if kind == "system" and isinstance(source, str) else None
    if named and named.short_name and not quiet and "gpu" not in changes:
        note(f"note: {named.short_name} means {named.gpu}; `perfmodel list gpus` has the others")
    if not changes:
        return load(source)
    data, origin = read_config(kind, source or {})
    if named:  # its name would no longer be true
        data = {key: value for key, value in data.items() if key != "name"}
    data = _without_file(kind, data, Path(origin))
    data = _with_changes(kind, data, changes, origin)
    try:
        return load(data)
    except ConfigError as error:
        fault = str(error).removeprefix(f"{kind}: ")
        raise ConfigError(f"{origin} with --set: {fault}") from None


def _with_changes(
    kind: Kind, data: dict[str, Any], changes: dict[str, Any], origin: str
) -> dict[str, Any]:
    if kind == "system":
        changed, price = with_system_keys(data, changes), "price_per_gpu_hour"
        if price in data and price not in changed:
            warn([f"the system's price is for its own GPU, so it is dropped; set system.{price}"])
        return changed
    for key, value in changes.items():
        if kind == "task" and ALIASES.get(key) in data.keys() - changes.keys():
            key = ALIASES[key]  # as a serving task spells it
        data = with_key(data, key, value)
        if kind == "model":
            check_read(data, key, f"{origin} with --set")
    return data


def load_configs(
    model: Source,
    system: Source,
    task: Source,
    settings: Iterable[str] | None = None,
    quiet: bool = False,
) -> tuple[Model, System, AnyTask]:
    """The three configs, with the values of `--set`."""
    changes = parse_settings(settings, quiet)
    loaded = load_changed(load_model, "model", model, changes["model"])
    if task == DEFAULT_TASK and not loaded.has_tables:
        if not changes["task"]:
            raise ConfigError(
                f"the default task is for recommenders, and {loaded.name} is of type "
                f"{loaded.type}; give a task with -t (see `perfmodel list tasks`), or its keys by "
                "flags or --set, as in --batch 8"
            )
        task = ""
        if task_schema(keys := changes["task"]) is Task and not any(
            key == "global_batch" or key.startswith("local_") for key in keys
        ):
            load_changed(load_task, "task", task, keys)  # a fault in its keys comes first
            raise ConfigError(
                "task: 'global_batch' is required, in samples per step; give --batch N to train, "
                "--input-len N to serve, or a task with -t"
            )
    if system == DEFAULT_SYSTEM and not (loaded.has_tables or loaded.madmax_format or quiet):
        note(f"note: the system is the default, {stem(Path(system))}; name yours with -s")
    return (
        loaded,
        load_changed(load_system, "system", system, changes["system"]),
        load_changed(load_task, "task", task, changes["task"]),
    )


def load_job(
    model: str, system: str, task: str, files: list[Path] | None, settings: list[str] | None
) -> tuple[tuple[Model, System, AnyTask], dict[str, float]]:
    """The three configs, from a job's own files if there are any; and what those measured."""
    if not files:
        return load_configs(model, system, task, settings), {}
    from perfmodel.launch.importing import import_job, still_true

    if task != DEFAULT_TASK:
        raise ConfigError("--from and -t both give the task; keep one, and change keys by --set")
    job, changes = import_job(*files), parse_settings(settings)
    source = job.checkpoint if model == DEFAULT_MODEL else model
    loaded = None
    if source is not None and (model != DEFAULT_MODEL or changes["model"]):
        loaded = load_changed(load_model, "model", source, changes.pop("model"))
    keys = {f"{kind}.{key}": x for kind, given in changes.items() for key, x in given.items()}
    configs = job.configs(loaded, None if system == DEFAULT_SYSTEM else system, keys)
    for line in still_true(job.notes, configs[2]):
        if line.partition(" is missing: ")[0] not in job.missing:
            note(f"note: {line}")
    warn(f"the prediction leaves out {setting}" for setting in still_true(job.ignored, configs[2]))
    if job.measured and (changed := job.changed_by(keys)):
        note(f"note: the log's measurements are left out, since --set changes {changed[0]}")
        return configs, {}
    return configs, job.measured


def _without_file(kind: Kind, data: dict[str, Any], file: Path) -> dict[str, Any]:
    """Write in what a config takes from its file's place: a name, and the folder of a graph."""
    if kind == "model" and not data.get("name"):
        return {**data, "name": stem(file)}
    if isinstance(network := data.get("network"), dict) and isinstance(network.get("graph"), str):
        return with_key(data, "network.graph", str(file.parent / network["graph"]))
    return data
