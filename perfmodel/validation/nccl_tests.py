"""Read what nccl-tests and rccl-tests print."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from perfmodel.errors import ConfigError
from perfmodel.files import read_text

_PROGRAMS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
}
_UNPRICED = ("broadcast", "reduce", "scatter", "gather", "hypercube", "alltoallv")
_PROGRAM = re.compile(rf"(?<![a-z_])({'|'.join([*_PROGRAMS, *_UNPRICED])})_perf")
_PREFIX = re.compile(r"^\s*(\[\d+,\d+\]<std\w+>:|\d+:\s)")  # from mpirun and srun
_RANK = re.compile(r"#\s*Rank\s+(\d+)\s.*?\bon\s+(\S+)")
# Size, count, type, then by version the reduction and the root, then the out-of-place results.
_RESULT = re.compile(
    r"\s*(\d{1,18})\s+\d+\s+[a-z]\w*\s+(?:([a-z]+)\s+)?(?:-?\d+\s+(?=\S+\s+\S+\s+\d+\.\d+\s))?"
    r"(\d+(?:\.\d+)?(?:e[+-]?\d\d)?)\s+(\d+\.\d+)\s+(\d+\.\d+)\s"
)


class ResultLine(NamedTuple):
    size_bytes: int
    time_us: float
    reduces: bool
    algorithm_rate: float
    bus_rate: float


class Test(NamedTuple):
    kind: str
    ranks: int
    hosts: int  # 0 if the output does not say
    lines: list[ResultLine]


@dataclass
class _Section:
    program: str = ""
    hosts: dict[int, str] = field(default_factory=dict)
    lines: list[ResultLine] = field(default_factory=list)


def read(path: Path, default_ranks: int) -> list[Test]:
    """The tests in a file, less those of collectives that perfmodel does not price."""
    tests = []
    for section in _sections(read_text(path)):
        if section.lines and section.program not in _UNPRICED:
            ranks = max(section.hosts) + 1 if section.hosts else default_ranks
            hosts = len(set(section.hosts.values())) if len(section.hosts) == ranks else 0
            tests.append(Test(_kind(section, ranks, path), ranks, hosts, section.lines))
    if not tests:
        raise ConfigError(f"{path}: no nccl-tests results of {', '.join(_PROGRAMS)}")
    return tests


def _sections(text: str) -> list[_Section]:
    sections = [_Section()]
    for raw in text.splitlines():
        line, last = _PREFIX.sub("", raw) + " ", sections[-1]
        if result := _RESULT.match(line):
            size, reduction, time_us, *rates = result.groups()
            if int(size) and float(time_us):
                reduces = reduction not in (None, "none")
                last.lines.append(
                    ResultLine(int(size), float(time_us), reduces, *map(float, rates))
                )
            continue
        program, rank = _PROGRAM.search(line), _RANK.search(line)
        if "concluded" in line or "NCCL INFO" in line:
            continue
        if last.lines and (program or rank or "out-of-place" in line):
            sections.append(last := _Section())
        if program:
            last.program = program[1]
        if rank:
            last.hosts[int(rank[1])] = rank[2]
    return sections


def _kind(section: _Section, ranks: int, path: Path) -> str:
    """Old versions do not print the test's name: the file's name or the bus factor may tell it."""
    if section.program:
        return _PROGRAMS[section.program]
    name = re.sub(r"[^a-z]", "", path.stem.lower())
    named = [kind for program, kind in _PROGRAMS.items() if program.replace("_", "") in name]
    if len(named) == 1:
        return named[0]
    line = max(section.lines, key=lambda line: line.algorithm_rate)
    for kind, passes in (("all_reduce", 2), ("reduce_scatter", 1)):
        expected = line.algorithm_rate * passes * (ranks - 1) / ranks
        if line.reduces and math.isclose(line.bus_rate, expected, rel_tol=0.01):
            return kind
    raise ConfigError(
        f"{path}: cannot tell which collective ran on {ranks} ranks; put the program's name, such "
        "as '# all_gather_perf', on a line above its results"
    )
