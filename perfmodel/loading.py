"""Imports that wait until they are needed, so that a command pays only for what it uses."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Literal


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
