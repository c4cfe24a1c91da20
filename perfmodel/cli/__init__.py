"""The command line. Each command is one function in a file of its own, listed here.

A command imports the engine inside its function, so that `--help` and `list` never load it.
"""

import atexit
import gc
import io
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Annotated

import typer

from perfmodel import __version__
from perfmodel.cli.flags import with_key_flags
from perfmodel.cli.output import note
from perfmodel.errors import ConfigError
from perfmodel.files import keeping_inputs

COMMANDS = (
    *("run", "import", "advise", "profile", "search", "sweep", "serve", "compare", "topology"),
    *("validate", "calibrate", "inspect", "list", "schema"),
)
# The file and the function of each command whose name is Python's own.
_RENAMED = {"import": ("importing", "import_files"), "list": ("listing", "list_names")}
_WITH_KEY_FLAGS = ("run", "advise", "profile", "search", "sweep", "compare", "topology")
_OBJECTS_PER_COLLECTION = 50_000  # Python's 700 spends a tenth of a short command on its modules


def program(names: Iterable[str] = COMMANDS, options: bool = True) -> typer.Typer:
    """Return the program with some of its commands. Reading their `options` is slow, and a list of
    the commands needs none."""
    app = typer.Typer(
        help="Predict the time, memory and cost of distributed machine learning.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_before_command)
    for name in names:
        file, function = _RENAMED.get(name, (name, name))
        command = getattr(import_module(f"{__name__}.{file}"), function)
        if options:
            app.command(name)(with_key_flags(command) if name in _WITH_KEY_FLAGS else command)
        else:
            app.command(name, help=command.__doc__)(lambda: None)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"perfmodel {__version__}")
        raise typer.Exit


def _before_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Holds the options that stand before a command."""


def main(args: Sequence[str] | None = None) -> None:
    """Run one command and exit: with 2 for bad input, or for a file that cannot be written."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not be in the locale's alphabet
        sys.stdout.reconfigure(errors="backslashreplace")
    if args is None:  # the process is ours, so it need not collect its garbage as it ends
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
    first = next(iter(sys.argv[1:] if args is None else args), "--help")
    app = program([first] if first in COMMANDS else COMMANDS, first not in ("-h", "--help"))
    try:
        with keeping_inputs():
            app(args, prog_name="perfmodel")
    except (ConfigError, OSError) as error:
        note(f"error: {error}")
        raise SystemExit(2) from None
