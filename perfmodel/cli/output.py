"""How commands print and write. Notes go to standard error, so standard output can be piped."""

import json
import shlex
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perfmodel.errors import ConfigError
from perfmodel.files import check_output, mark_input, replacing
from perfmodel.redaction import redacted
from perfmodel.report.formatting import printable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from rich.console import RenderableType

    from perfmodel.launch.flags import LaunchFlags

_LEDGER = ".perfmodel.sha256"


def terminal_width() -> int:
    """The terminal's columns; or those of COLUMNS, and with neither, 80."""
    from rich.console import Console

    return Console().width


def show(renderable: "RenderableType") -> None:
    """Print text or a rich object. Text is never read as markup."""
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    with console.capture() as printed:
        console.print(printable(renderable) if isinstance(renderable, str) else renderable)
    print("\n".join(line.rstrip() for line in printed.get().splitlines()))


def show_command(words: Sequence[str], indent: str = "") -> None:
    """Print a command that can be pasted. It breaks before a flag, with a backslash."""
    options: list[str] = []  # each flag with its values
    for word in words:
        if word.startswith("-") or not options:
            options.append("")
        options[-1] = f"{options[-1]} {printable(shlex.quote(word))}".lstrip()
    lines, room = [indent], terminal_width() - len(" \\")
    for option in options:
        if lines[-1].strip() and len(lines[-1]) + len(option) > room:
            lines.append(f"{indent}  ")
        lines[-1] += f"{option} "
    print("\\\n".join(lines).rstrip())


def print_launch(launch: "LaunchFlags") -> None:
    """Print flags: over several lines on a terminal, and as one line for a script to read."""
    if sys.stdout.isatty() and not launch.document:
        show_command(launch.args)
    else:
        print(launch)


def note(text: str) -> None:
    """Print to standard error: wrapped on a terminal, and as one line in a log."""
    text = printable(redacted(text))
    if sys.stderr.isatty():
        wrapper = textwrap.TextWrapper(terminal_width(), subsequent_indent="  ")
        wrapper.break_long_words = wrapper.break_on_hyphens = False
        text = "\n".join(map(wrapper.fill, text.splitlines()))
    print(text, file=sys.stderr)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_frame(
    frame: "pd.DataFrame",
    *,
    as_json: bool = False,
    rows: int | None = None,
    keys: int = 1,
    break_at: str | None = None,
) -> None:
    """Print a table's first `rows` rows, or all of it as a JSON list of objects.

    On a narrow terminal it continues below, at `break_at`, beside its first `keys` columns.
    """
    from perfmodel.report.tables import FittedTable, frame_columns

    if as_json:
        print_json(frame.astype(object).where(frame.notna(), None).to_dict("records"))
        return
    show(FittedTable(frame_columns(frame[:rows]), keys, break_at, ruled=True))
    if rows is not None and len(frame) > rows:
        show(f"... and {len(frame) - rows:,} more rows")


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Make a file's folder, turn a failure to write into a ConfigError, and say what was done."""
    try:
        check_output(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        cause = error.strerror or error
        raise ConfigError(f"{path}: cannot be written: {cause}; choose another path") from None
    mark_input(path)  # so that no later output of the command replaces it
    note(f"wrote {path}")


def write_table(frame: "pd.DataFrame", path: Path) -> None:
    """Write Parquet for a name that ends in .parquet, else CSV that no spreadsheet will run."""
    from perfmodel.report.tables import spreadsheet_safe
    from perfmodel.tasks.provenance import KEY, provenance, published

    with writing(path), replacing(path) as draft:
        if path.suffix.lower() == ".parquet":
            frame = frame.copy(deep=False)
            frame.attrs = published({KEY: provenance(), **frame.attrs})
            frame.to_parquet(draft, index=False)
        else:
            spreadsheet_safe(frame).to_csv(draft, index=False)


def write_html(subject: Any, path: Path | None, framework: str | None = None) -> None:
    """Write the page that --html asks for, if it does."""
    if path is not None:
        from perfmodel.report.web import write_page

        with writing(path):
            write_page(subject, path, framework=framework)


def write_folder(folder: Path, texts: Mapping[str, str | None]) -> None:
    """Write files whose names the user did not choose, and remove those that have no text now.

    A ledger in the folder tells which files were written so. No other is replaced or removed.
    """
    ledger = folder / _LEDGER
    digests = ledger.read_text(errors="replace").split() if ledger.is_file() else []
    old = {name: (folder / name).read_bytes() for name in texts if (folder / name).is_file()}
    new = {name: text.encode() for name, text in texts.items() if text is not None}
    foreign = [name for name in old if _digest(old[name]) not in digests]
    if lost := [name for name in foreign if new.get(name, old[name]) != old[name]]:
        raise ConfigError(
            f"{folder / lost[0]}: is not as --save wrote it, so nothing was saved; move it "
            "away, or choose another folder"
        )
    for name in old:
        check_output(folder / name)
    for name, content in new.items():
        with writing(folder / name) as path, replacing(path) as draft:
            draft.write_bytes(content)
    for name in sorted(old.keys() - new.keys()):
        if name in foreign:
            warn([f"{folder / name} is not from this job's files, and was left as it is"])
        else:
            _remove_stale(folder / name)
    with replacing(ledger) as draft:
        draft.write_text("".join(f"{_digest(new[name])}  {name}\n" for name in new))


def _digest(content: bytes) -> str:
    import hashlib  # slow to load, and few commands need it

    return hashlib.sha256(content).hexdigest()


def _remove_stale(path: Path) -> None:
    path.unlink()
    note(f"removed {path}, which was of an earlier job")


def write_figure(ax: "Axes", path: Path) -> None:
    """Write a figure, unless a file of that name is no figure of an earlier command."""
    from perfmodel.report.style import save_figure

    with writing(path):
        if path.is_file() and path.stat().st_size and not _is_figure(path, b"atplotlib"):
            raise ConfigError(
                f"{path}: is not a figure that perfmodel drew; move it away, or choose another "
                "--figures-dir"
            )
        save_figure(ax, path)


def remove_figure(path: Path) -> None:
    """Remove a figure that an earlier job had, and this one has not."""
    from perfmodel.report.style import FIGURE_CREATOR

    if path.is_file() and _is_figure(path, FIGURE_CREATOR.encode()):
        _remove_stale(path)


def _is_figure(path: Path, creator: bytes) -> bool:
    return creator in path.read_bytes()
