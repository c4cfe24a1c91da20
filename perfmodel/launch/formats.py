"""The formats of job files. Each reader gives None for a file that is not its own."""

from collections.abc import Callable

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Reading

Reader = Callable[[JobFile], Reading | None]

READERS: list[Reader] = []
