"""The options that commands share, and the loading of configs with `--set` applied."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from typer import Option

from perfmodel.cli.output import warn
from perfmodel.config import with_key
from perfmodel.errors import ConfigError
from perfmodel.files import MAX_NESTING, Kind, Source, read_config, stem
from perfmodel.models.registry import check_read, load_model
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.case import AnyTask, load_task

# MAD-Max's defaults. Where no such file exists, the path names a preset.
DEFAULT_MODEL = "model_cfgs/dlrm/dlrm_a.json"
DEFAULT_SYSTEM = "system_cfgs/zionex/zionex_128.json"
DEFAULT_TASK = "task_cfgs/dlrm/dlrm_train.json"
DEFAULT_FIGURES_DIR = Path("figures")


def _config_option(kind: Kind, help: str) -> Any:
    return Option(f"--{kind}-cfg-file", f"-{kind[0]}", metavar=kind.upper(), help=help)


def _table_name(path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in ("", ".csv", ".parquet"):
        raise ConfigError(f"--out {path}: a table's name must end in .csv or .parquet")
    return path


def count(text: str) -> int:
    """A whole number as typed: 1000, 1e3 or 1000.0."""
    if not (number := float(text)).is_integer():
        raise ValueError(text)
    return int(number)


ModelOption = Annotated[
    str, _config_option("model", "A preset, a file, or a folder with config.json.")
]
SystemOption = Annotated[
    str, _config_option("system", "A preset, a file, or a GPU's name for one.")
]
SystemsOption = Annotated[
    list[str], _config_option("system", "A preset, a file or a GPU's name. May be repeated.")
]
TaskOption = Annotated[
    str, _config_option("task", "A preset or a file; or give its keys by --set.")
]
FromOption = Annotated[
    list[Path] | None,
    Option("--from", metavar="FILE", help="A job's own command, config or log. May be repeated."),
]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change one key, as in task.tp=8. May be repeated."),
]
CostModelOption = Annotated[
    str | None,
    Option(
        "--cost-model",
        metavar="calibrated|madmax",
        help="Default: madmax if all three configs are in MAD-Max's format, else calibrated.",
    ),
]
CalibrationOption = Annotated[
    Path | None,
    Option("--calibration", metavar="FILE", help="Constants from `perfmodel calibrate`."),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
OutOption = Annotated[
    Path | None,
    Option(
        "--out", metavar="FILE", callback=_table_name, help="Write the table, as .csv or .parquet."
    ),
]
FiguresDirOption = Annotated[Path, Option("--figures-dir", metavar="DIR", help="Where figures go.")]
NoFiguresOption = Annotated[bool, Option("--no-figures", help="Draw nothing.")]
FormatOption = Annotated[
    Literal["png", "pdf", "svg"], Option("--format", case_sensitive=False, help="Of the figures.")
]

T = TypeVar("T")


def check_figures(no_figures: bool, folder: Path, kind: str, **others: object) -> None:
    given = {"figures-dir": folder != DEFAULT_FIGURES_DIR, "format": kind != "png", **others}
    warn(f"--{x} has no effect beside --no-figures" for x in given if no_figures and given[x])


def parse_value(text: str) -> Any:
    """A value as typed: JSON where it is valid JSON, else plain text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def parse_settings(
    settings: Iterable[str] | None, quiet: bool = False
) -> dict[Kind, dict[str, Any]]:
    """The value of each dotted key that `--set` gives, by kind of config."""
    changes: dict[Kind, dict[str, Any]] = {kind: {} for kind in get_args(Kind)}
    for setting in settings or ():
        path, equals, text = setting.partition("=")
        kind, _, key = path.strip().partition(".")
        value: Any = text if key in ("name", "note") else parse_value(text)
        whole = not key and isinstance(value, dict)
        if kind not in changes or not (key or whole) or not equals or key.count(".") > MAX_NESTING:
            raise ConfigError(
                f"--set {setting}: write model.KEY=VALUE, system.KEY=VALUE or task.KEY=VALUE, "
                "as in task.tp=8"
            )
        for name, each in value.items() if whole else [(key, value)]:
            own, name = changes[kind], "num_devices" if name == "num_gpus" else name
            for old in [x for x in own if f"{x}.".startswith(f"{name}.")]:
                if own.pop(old) != each and not quiet:
                    warn(
                        [f"--set {kind}.{old} has no effect: the later --set {setting} replaces it"]
                    )
            own[name] = each
    return changes


def load_changed(
    load: Callable[[Source], T], kind: Kind, source: Source, changes: dict[str, Any]
) -> T:
    """One config, as if its file had been edited."""
    if source == "" and not changes:
        raise ConfigError(
            f"no {kind} is given; name one with -{kind[0]}, or give its keys by --set"
        )
    if not changes:
        return load(source)
    data, origin = read_config(kind, source or {})
    data = _without_file(kind, data, Path(origin))
    for key, value in changes.items():
        data = with_key(data, key, value)
        if kind == "model":
            check_read(data, key, f"{origin} with --set")
    try:
        return load(data)
    except ConfigError as error:
        fault = str(error).removeprefix(f"{kind}: ")
        raise ConfigError(f"{origin} with --set: {fault}") from None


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
                "--set, as in --set task.global_batch=8"
            )
        task = ""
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
    from perfmodel.launch.importing import import_job

    if task != DEFAULT_TASK:
        raise ConfigError("--from and -t both give the task; keep one, and change keys by --set")
    job, changes = import_job(*files), parse_settings(settings)
    own = None
    if model != DEFAULT_MODEL:
        own = load_changed(load_model, "model", model, changes.pop("model"))
    elif changes["model"] and "type" not in job.model and "name" in job.model:
        own = load_changed(load_model, "model", job.model["name"], changes.pop("model"))
    keys = {f"{kind}.{key}": value for kind, each in changes.items() for key, value in each.items()}
    warn(f"the prediction leaves out {each}" for each in job.ignored)
    return job.configs(own, None if system == DEFAULT_SYSTEM else system, keys), job.measured


def _without_file(kind: Kind, data: dict[str, Any], file: Path) -> dict[str, Any]:
    """Write in what a config takes from its file's place: a name, and the folder of a graph."""
    if kind == "model" and not data.get("name"):
        return {**data, "name": stem(file)}
    if kind == "system" and "num_gpus" in data and "num_devices" not in data:
        data["num_devices"] = data.pop("num_gpus")
    if isinstance(network := data.get("network"), dict) and isinstance(network.get("graph"), str):
        return with_key(data, "network.graph", str(file.parent / network["graph"]))
    return data
