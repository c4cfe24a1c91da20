"""The command line. Each command is one function in a file of its own, listed here.

A command imports the engine inside its function, so that `--help` and `list` never load it.
"""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from perfmodel import __version__
from perfmodel.cli.advise import advise
from perfmodel.cli.calibrate import calibrate
from perfmodel.cli.compare import compare
from perfmodel.cli.flags import with_key_flags
from perfmodel.cli.importing import import_files
from perfmodel.cli.inspect import inspect
from perfmodel.cli.listing import list_names
from perfmodel.cli.output import note
from perfmodel.cli.profile import profile
from perfmodel.cli.run import run
from perfmodel.cli.schema import schema
from perfmodel.cli.search import search
from perfmodel.cli.serve import serve
from perfmodel.cli.sweep import sweep
from perfmodel.cli.topology import topology
from perfmodel.cli.validate import validate
from perfmodel.errors import ConfigError
from perfmodel.files import keeping_inputs

app = typer.Typer(
    help="Predict the time, memory and cost of distributed machine learning.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(with_key_flags(run))
app.command("import")(import_files)
app.command()(with_key_flags(advise))
app.command()(with_key_flags(profile))
app.command()(with_key_flags(search))
app.command()(with_key_flags(sweep))
app.command()(serve)
app.command()(with_key_flags(compare))
app.command()(with_key_flags(topology))
app.command()(validate)
app.command()(calibrate)
app.command()(inspect)
app.command("list")(list_names)
app.command()(schema)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"perfmodel {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Holds the options that stand before a command."""


def main(args: Sequence[str] | None = None) -> None:
    """Run one command and exit: with 2 for bad input, or for a file that cannot be written."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not be in the locale's alphabet
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with keeping_inputs():
            app(args, prog_name="perfmodel")
    except (ConfigError, OSError) as error:
        note(f"error: {error}")
        raise SystemExit(2) from None
