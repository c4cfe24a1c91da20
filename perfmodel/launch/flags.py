"""A command line in the making."""

import shlex
from dataclasses import dataclass, field


@dataclass
class LaunchFlags:
    """A layout's flags; `str` gives them quoted for a shell."""

    args: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the flags leave to the user
    refusals: list[str] = field(default_factory=list, repr=False)
    document: str = ""  # for a framework that takes a file in place of flags
    env: dict[str, str] = field(default_factory=dict)  # that the prediction assumes

    def add(self, flag: str, *values: object, when: object = True) -> None:
        if when:
            self.args += [flag, *map(str, values)]

    def refuse(self, what: str, when: object) -> None:
        """Record something that the framework cannot express."""
        if when:
            self.refusals.append(what)

    def __str__(self) -> str:
        return self.document or shlex.join(self.args)
