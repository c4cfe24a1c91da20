"""Imports that wait until they are needed, so that a command pays only for what it uses."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal


def on_first_use(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `homes` gives each name's module within perfmodel;
    any other name may be one of the package's own modules."""
    known = vars(sys.modules[package])

    def load(name: str) -> Any:
        if name in homes:
            known[name] = getattr(import_module(f"perfmodel.{homes[name]}"), name)
            return known[name]
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module '{package}' has no attribute '{name}'")

    return load, lambda: sorted({*known, *known["__all__"]})


def load_plugin(name: Literal["madmax", "report.explain", "report.html"]) -> None:
    """Have a module from a higher folder register itself. The caller uses none of its names."""
    import_module(f"perfmodel.{name}")


@contextmanager
def collector_paused() -> Iterator[None]:
    """For many imports, which make objects that last and so nothing for the garbage collector."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
