"""How commands print and write. Notes go to standard error, so standard output can be piped."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perfmodel.errors import ConfigError
from perfmodel.files import check_output, mark_input, replacing
from perfmodel.report.formatting import printable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from rich.console import RenderableType

_WIDEST = 10_000  # columns; no table is cut to fit a terminal


def show(renderable: "RenderableType", width: int | None = None) -> None:
    """Print text or a rich object. Text is never read as markup."""
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as printed:
        console.print(printable(renderable) if isinstance(renderable, str) else renderable)
    print("\n".join(line.rstrip() for line in printed.get().splitlines()))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_frame(frame: "pd.DataFrame", *, as_json: bool = False, rows: int | None = None) -> None:
    """Print a table's first `rows` rows, or all of it as a JSON list of objects."""
    from perfmodel.report.tables import frame_table

    if as_json:
        print_json(frame.astype(object).where(frame.notna(), None).to_dict("records"))
        return
    show(frame_table(frame if rows is None else frame.head(rows)), _WIDEST)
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

    with writing(path), replacing(path) as draft:
        if path.suffix.lower() == ".parquet":
            frame.to_parquet(draft, index=False)
        else:
            spreadsheet_safe(frame).to_csv(draft, index=False)


def write_figure(ax: "Axes", path: Path) -> None:
    from perfmodel.report.style import save_figure

    with writing(path):
        save_figure(ax, path)
