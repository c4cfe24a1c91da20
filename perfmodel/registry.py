"""Names that users may add to: model types, pipeline schedules and communication policies."""

import reprlib
from typing import Generic, TypeVar

from perfmodel.errors import ConfigError, suggest

T = TypeVar("T")


class Registry(Generic[T]):
    """Entries by lower-case name. Users may replace their own, as when a notebook's cell runs
    again, but not one that is built in."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.entries: dict[str, T] = {}
        self.built_in: dict[str, T] = {}

    def add(self, name: str, entry: T, built_in: bool = False) -> None:
        if not isinstance(name, str) or not (key := name.strip().lower()):
            raise ConfigError(f"a {self.what} needs a name, not {reprlib.repr(name)}")
        if key in self.built_in:
            raise ConfigError(f"{self.what} '{name}' is already registered; choose another name")
        self.entries[key] = entry
        self.built_in |= {key: entry} if built_in else {}

    def __getitem__(self, name: str) -> T:
        if name not in self.entries:
            raise ConfigError(f"{self.what} '{name}' is not known; {suggest(name, self.entries)}")
        return self.entries[name]
