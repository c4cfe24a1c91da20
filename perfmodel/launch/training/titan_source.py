"""Write one Python function, with the imports that it needs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_WIDTH = 100
_INDENT = "    "


@dataclass(frozen=True)
class Name:
    """A local variable, or a class or a function by its full name."""

    path: str
    suffix: str = ""  # written after it


class Call:
    def __init__(self, path: str, /, *args: Any, **keywords: Any) -> None:
        self.function, self.args, self.keywords = Name(path), args, keywords


def recipe_source(function: str, steps: Sequence[tuple[str, Any]], result: Call) -> str:
    """Return a file whose function assigns each step's value to its target, and then returns."""
    imports: dict[str, set[str]] = {}
    lines = [(f"{target} = ", value) for target, value in steps] + [("return ", result)]
    body = [_written(lead, value, _INDENT, imports) for lead, value in lines]
    head = [f"from {x} import {', '.join(sorted(imports[x]))}" for x in sorted(imports)]
    return "\n".join([*head, "", "", f"def {function}():", *body, ""])


def _written(lead: str, value: Any, indent: str, imports: dict[str, set[str]]) -> str:
    """Return a value on one line if it fits, and else with a line for each of its parts."""
    if isinstance(value, Call):
        opening, closing = f"{_imported(value.function, imports)}(", ")"
        parts = [("", x) for x in value.args] + [(f"{k}=", x) for k, x in value.keywords.items()]
    elif isinstance(value, dict):
        opening, closing = "{", "}"
        parts = [(f"{_written('', key, '', imports)}: ", x) for key, x in value.items()]
    elif isinstance(value, list) and not all(isinstance(item, str) for item in value):
        opening, closing, parts = "[", "]", [("", item) for item in value]
    elif isinstance(value, Name):
        return indent + lead + _imported(value, imports)
    else:
        return indent + lead + (json.dumps(value) if isinstance(value, str | list) else str(value))
    written = [_written(*part, indent + _INDENT, imports) for part in parts]
    line = f"{indent}{lead}{opening}{', '.join(part.lstrip() for part in written)}{closing}"
    if len(line) < _WIDTH and "\n" not in line:
        return line
    return "\n".join([indent + lead + opening, *(f"{part}," for part in written), indent + closing])


def _imported(name: Name, imports: dict[str, set[str]]) -> str:
    """Record a name's import, and return how the function spells it."""
    outer = name.path.removesuffix(".Config")
    module, _, short = outer.rpartition(".")
    if module:
        imports.setdefault(module, set()).add(short)
    return short + name.path.removeprefix(outer) + name.suffix
