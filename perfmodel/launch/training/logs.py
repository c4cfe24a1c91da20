"""One launch out of a log. A job that is requeued, or retried, appends to the same file."""

import re
from collections.abc import Callable

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.training.drafts import uncoloured

_FAILED = r"Traceback \(most recent call last\)|OutOfMemoryError|\*\*\* (JOB|STEP) \S+ ON"


def last_launch(file: JobFile, opens: str, is_up: str, is_timed: Callable[[str], object]) -> str:
    """Return the text of the last launch that `is_timed`, or else of the last one.

    Every rank may repeat a line that `opens` a start-up. So it begins a new launch only after one
    that says that the job `is_up`, or that it failed.
    """
    opening, closing = re.compile(opens), re.compile(f"{is_up}|{_FAILED}")
    lines: list[list[str]] = [[]]
    has_run = has_content = False
    for line in uncoloured(file.text).splitlines():
        if opening.search(line):
            if has_run and has_content:
                lines.append([])
            has_run, has_content = False, True
        elif closing.search(line):
            has_run = True
            has_content = has_content or bool(re.search(is_up, line))
        lines[-1].append(line)
    launches = ["\n".join(launch) for launch in lines]
    places = range(len(launches) - 1, -1, -1)
    place = next((n for n in places if is_timed(launches[n])), places[0])
    if len(launches) > 1:
        file.notes.append(
            f"{file.path} holds {len(launches)} launches; only number {place + 1} was read"
        )
    return launches[place]
