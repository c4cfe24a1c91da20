"""A bar for a search or a sweep that takes long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from perfmodel.cli.output import note

_PATIENCE_S = 1.0  # work that ends sooner shows no bar


@contextmanager
def progress_bar(label: str, unit: str = "") -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total) that draws a bar, if standard error is a terminal.
    Elsewhere, work that has a `unit` gets a line at every tenth."""
    from rich.console import Console
    from rich.progress import Progress

    bar, started_s = Progress(console=Console(stderr=True), transient=True), time.monotonic()
    job, tenths, on_terminal = bar.add_task(label), set[int](), sys.stderr.isatty()

    def report(done: int, total: int) -> None:
        bar.update(job, completed=done, total=total)
        if on_terminal and time.monotonic() - started_s >= _PATIENCE_S:
            bar.start()
        elif not on_terminal and unit and done and (tenth := 10 * done // total) not in tenths:
            tenths.add(tenth)
            note(f"{done:,} of {total:,} {unit}")

    try:
        yield report
    finally:
        if on_terminal:
            bar.stop()


def search_progress() -> AbstractContextManager[Callable[[int, int], None]]:
    return progress_bar("searching")
