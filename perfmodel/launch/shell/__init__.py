"""The commands in a script or a log, found without running anything."""

from perfmodel.launch.programs import Command
from perfmodel.launch.shell.following import commands

__all__ = ["Command", "commands"]
