"""Tell a caller how far a search has come."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from perfmodel.errors import ConfigError

Progress: TypeAlias = Callable[[int, int], object]  # how much is done, and how much there is


@dataclass(eq=False)
class Meter:
    """A count of work done. It reads full only when finished, since not all work is foreseen."""

    progress: Progress | None = None
    total: int = 0
    done: int = 0

    def __post_init__(self) -> None:
        if not (self.progress is None or callable(self.progress)):
            raise ConfigError(f"progress = {self.progress!r}: give a function of (done, total)")

    def add(self, count: int = 1) -> None:
        self.done += count
        if self.progress and count and self.done < self.total:
            self.progress(self.done, self.total)

    def finish(self) -> None:
        if self.progress:
            self.progress(self.total, self.total)
