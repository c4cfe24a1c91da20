"""A recipe of torchtitan 0.3 or 0.4 as dotted settings, like those of its older TOML files."""

from collections.abc import Iterator
from typing import Any

from perfmodel.files import read_data
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Unknown
from perfmodel.launch.table import Options, spelled
from perfmodel.launch.training.titan_catalog import flavors, stock_recipe
from perfmodel.launch.training.titan_python import (
    MODEL_BUILDERS,
    Built,
    Recipes,
    Symbol,
    Unreadable,
    from_settings,
    short_name,
)

_CHOSEN_BY_CLASS = ("activation-remat", "activation-checkpoint", "loss", "dist-moe-runtime")
_SECTIONS = ("training", "parallelism", "compile", "model")  # whose defaults we rely on
_DEEPEST = 8
_MOST_VALUES = 10_000


def named_recipe(file: JobFile, command: Command, module: str, function: str) -> Options:
    """Return what `--module` and `--config` pick. A file beside the script wins over the stock."""
    if isinstance(module, Unknown) or isinstance(function, Unknown):
        raise Unreadable("is picked by a variable that the file does not settle")
    is_family = any(module == flavor.family for flavor in flavors())  # 0.3's short form
    package = f"torchtitan.models.{module}" if is_family else module
    for name in (package, f"{package}.config_registry")[is_family:]:
        if settings := stock_recipe(name, function):
            break
    path = (name if settings or is_family else package).replace(".", "/")
    if linked := file.linked(f"{path}.py", command):
        return recipe_options(recipes_in(linked).config(function))
    if not settings:
        raise Unreadable(f"is {function} in {path}.py, which was not found; import that file too")
    return recipe_options(from_settings(settings))


def recipes_in(file: JobFile) -> Recipes:
    return Recipes(file.text, file.path.absolute().parent.name)


def recipe_options(config: Built) -> Options:
    """Return a config's settings, with the defaults of its release that differ from 0.2's."""
    release = "0.3" if "model_spec" in config.fields else "0.4"
    fields = {"model" if name == "model_spec" else name: x for name, x in config.fields.items()}
    for name in fields.keys() & _SECTIONS:
        maker = fields[name].maker if isinstance(fields[name], Built) else ""
        if not maker.endswith(("Config", *MODEL_BUILDERS)):
            raise Unreadable(f"gets its {name} from other code")
    options: Options = {}
    for count, (name, value) in enumerate(_settings("", Built(fields=fields), 0)):
        if count > _MOST_VALUES:
            raise Unreadable("is too long to follow")
        options.setdefault(name, []).append(value)
    defaults = read_data("frameworks/torchtitan.toml")["defaults"][release]
    return {spelled(name): [value] for name, value in defaults.items()} | options


def _settings(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield each value under its dotted name. A class that is one of a choice is a value too."""
    if depth > _DEEPEST or name == "model.parallelism":
        return
    if name.endswith("fqns-per-model-part") and isinstance(value, list):
        yield from ((name, _layers_in(part)) for part in value)
    elif isinstance(value, list):
        if not value and name != "model.transforms":
            yield name, "none"
        for item in value:
            if isinstance(item, Built):
                yield name, short_name(item.maker)
            yield from _settings(name, item, depth + 1)
    elif isinstance(value, Built):
        if name in _CHOSEN_BY_CLASS and value.maker != "Config":
            yield name, short_name(value.maker)
        for key, part in value.fields.items():
            yield from _settings(spelled(f"{name}.{key}").lstrip("."), part, depth + 1)
    elif value is None:
        if name in _CHOSEN_BY_CLASS:
            yield name, "none"
    elif isinstance(value, str | int | float):
        yield name, short_name(value) if isinstance(value, Symbol) else value


def _layers_in(part: Any) -> Any:
    if not isinstance(part, list) or any(type(name) is not str for name in part):
        return Unknown("a list of modules that the recipe computes")
    return sum(name.startswith("layers.") for name in part)
