"""Lists what a program can depend on. `python tests/releases/surface.py` prints a release's.

Commands, flags, keys and functions' arguments are all promised. Of a class's members, only those
that the manual shows are.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import typer.main

import perfmodel as pm
from perfmodel.cli import program
from perfmodel.report.schemas import json_schema

PACKAGES = ("", ".extend", ".models", ".parallel", ".systems", ".report")
JOBS = {
    "training": ("gpt2", "h100-8", {"global_batch": 8, "train_tokens": 1e9}),
    "serving": ("gpt2", "h100-8", {"input_len": 64}),
}


def arguments(function):
    """Each by name, and those that can be given by position with it."""
    found = list(inspect.signature(function).parameters.values())
    placed = [x for x in found if x.kind == x.POSITIONAL_OR_KEYWORD]
    return [x.name for x in found] + [f"{index}:{x.name}" for index, x in enumerate(placed)]


def members(thing):
    if inspect.isfunction(thing):
        return arguments(thing)
    if not inspect.isclass(thing) or not thing.__module__.startswith("perfmodel"):
        return []
    own = [base for base in thing.__mro__ if base.__module__.startswith("perfmodel")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith(("_", "model_")))


def documented(everything):
    """Leave out the members of classes that no page or notebook names."""
    root = Path(pm.__file__).parents[1]
    pages = [root / "README.md", *root.glob("docs/*.md"), *root.glob("notebooks/*.ipynb")]
    shown = set(re.findall(r"(?<=[.`( ])\w+(?=[`(=.\[),])", "".join(x.read_text() for x in pages)))
    return {
        name: [x for x in members if x in shown] if re.search(r"\.[A-Z]", name) else members
        for name, members in everything.items()
    }


def task_keys(title):
    """The keys that a task's file may hold, which the schema lists with their other spellings."""
    tasks = json_schema("task")["anyOf"]
    return next(list(each["properties"]) for each in tasks if each["title"] == title)


def surface():
    found = {}
    for package in PACKAGES:
        if importlib.util.find_spec(f"perfmodel{package}"):
            module = importlib.import_module(f"perfmodel{package}")
            found |= {f"{module.__name__}.{x}": members(getattr(module, x)) for x in module.__all__}
    for name, command in typer.main.get_command(program()).commands.items():
        found[f"command {name}"] = [flag for option in command.params for flag in option.opts]
    for kind, job in JOBS.items():
        result = pm.simulate(*job)
        found[f"{kind} result"] = list(result.to_dict())
        found[f"{kind} task"] = task_keys(type(result.details.task).__name__)
        found[f"{kind} sweep"] = list(pm.sweep(*job, {"task.tp": [1, 2]}))
        found[f"{kind} search"] = list(pm.search(*job, top=1))
    system = result.details.system
    for name, config in ("system", system), ("gpu", system.gpu), ("network", system.network):
        found[name] = list(type(config).model_fields)
    found["serve"] = list(pm.serve("gpt2", "h100-8", input_len=64, output_len=8).best)
    return found | {"inspect": list(pm.inspect_model(result.details.model))}


if __name__ == "__main__":
    lines = (
        f" {json.dumps(name)}: {json.dumps(each)}" for name, each in documented(surface()).items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
