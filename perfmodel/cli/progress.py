"""A bar for a search that takes long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE_S = 1.0  # a search that ends sooner shows nothing


@contextmanager
def search_progress() -> Iterator[Callable[[int, int], None] | None]:
    """On standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar, started_s = Progress(console=Console(stderr=True), transient=True), time.monotonic()
    job = bar.add_task("searching")

    def report(done: int, total: int) -> None:
        bar.update(job, completed=done, total=total)
        if time.monotonic() - started_s >= _PATIENCE_S:
            bar.start()

    try:
        yield report
    finally:
        bar.stop()
