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
_HEADER = re.compile(r"#.*\balgbw\s+busbw\b")
_RANK = re.compile(r"#\s*Rank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s)?.*?\bon\s+(\S+)")
_SPLIT = re.compile(r"NCCL_TESTS_SPLIT\w*=(?![\"']?0(x0+)?\b)\S")
_FAILURE = re.compile(r"\bFAILED\b|\bTest (\w+ )?failure|Out of bounds values\s*:\s*[1-9]")
_LIKE_RESULT = re.compile(r"^\s*-?\d[\d.,]*[KMG]?\s|\d\s+\w+\s+(sum|none)\s+-1\s")
# Size, count, type, then by version the reduction and the root, then the out-of-place results.
_RESULT = re.compile(
    r"\s*(\d{1,18})\s+\d+\s+[a-z]\w*\s+(?:([a-z]+)\s+)?(?:-?\d+\s+(?=\S+\s+\S+\s+\d+\.\d+\s))?"
    r"(\d+(?:\.\d+)?(?:e[+-]?\d\d)?)\s+(\d+\.\d+)\s+(\d+\.\d+)\s"
)


class ResultLine(NamedTuple):
    number: int
    size_bytes: int
    time_us: float
    reduces: bool
    algorithm_rate: float
    bus_rate: float


class Test(NamedTuple):
    kind: str
    ranks: int  # of one group
    hosts: int  # of one group; 0 if the output does not say
    groups: int  # that ran at once, under NCCL_TESTS_SPLIT
    lines: list[ResultLine]


@dataclass
class _Section:
    program: str = ""
    groups: dict[str | None, dict[int, str]] = field(default_factory=dict)  # each rank's host
    lines: list[ResultLine] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # of single lines
    failure: str = ""  # of the whole test
    headed: bool = False  # its table has begun


def is_output(text: str) -> bool:
    return any(_HEADER.match(line, max(line.find("#"), 0)) for line in text.splitlines())


def read(path: Path, default_ranks: int) -> tuple[list[Test], list[str]]:
    """The sound tests in a file, and a warning for each test and line that is left out."""
    text = read_text(path)
    tests, warnings = [], []
    for section in _sections(text):
        warnings += section.faults
        if section.failure:
            warnings.append(section.failure)
        elif section.lines:
            if _SPLIT.search(text) and not any(section.groups):
                raise ConfigError(
                    f"{path}: NCCL_TESTS_SPLIT is set, but no rank's line names its group; keep "
                    "the '# Rank 0 Group 0' lines, or run it without the split"
                )
            ranks, hosts = _group_size(section, path) or (default_ranks, 0)
            where = f"lines {section.lines[0].number} to {section.lines[-1].number} are not fitted"
            if section.program in _UNPRICED:
                warnings.append(f"{where}: perfmodel does not price {section.program}")
            elif ranks == 1:
                warnings.append(f"{where}: a test of one rank sends nothing")
            else:
                kind = _kind(section, ranks, path)
                tests.append(Test(kind, ranks, hosts, len(section.groups) or 1, section.lines))
    if not tests and not warnings:
        raise ConfigError(f"{path}: no nccl-tests results of {', '.join(_PROGRAMS)}")
    return tests, warnings


def _group_size(section: _Section, path: Path) -> tuple[int, int] | None:
    """The ranks and the hosts of each group, if the output lists its ranks."""
    sizes = {(len(hosts), len(set(hosts.values()))) for hosts in section.groups.values()}
    if len(sizes) > 1:
        raise ConfigError(
            f"{path}: the groups of NCCL_TESTS_SPLIT differ in their ranks or hosts, and line "
            f"{section.lines[0].number} averages them; split the ranks evenly"
        )
    if len(section.groups) == 1:
        (hosts,) = section.groups.values()
        if len(hosts) <= max(hosts):  # the list was cut short
            return max(hosts) + 1, 0
    return next(iter(sizes), None)


def _sections(text: str) -> list[_Section]:
    sections = [_Section()]
    for number, raw in enumerate(text.splitlines(), 1):
        line, last = _PREFIX.sub("", raw) + " ", sections[-1]
        quoted = f"line {number}, '{' '.join(line.split())[:80]}',"
        if result := _RESULT.match(line):
            _add_result(last, result, number)
        elif _LIKE_RESULT.search(line):
            last.faults.append(f"{quoted} cannot be read, so it is not fitted")
        elif "concluded" in line or "NCCL INFO" in line:
            continue
        elif _FAILURE.search(line):
            last.failure = last.failure or f"{quoted} tells of a failed test, which is not fitted"
        else:
            program, rank = _PROGRAM.search(line), _RANK.search(line)
            # A stray line among the ranks must not part them from their results.
            ended = last.lines or last.failure or (last.faults and last.headed)
            if ended and (program or rank or "out-of-place" in line):
                sections.append(last := _Section())
            last.headed |= is_output(line)
            if program:
                last.program = program[1]
            if rank:
                last.groups.setdefault(rank[2], {})[int(rank[1])] = rank[3]
    return sections


def _add_result(section: _Section, result: re.Match[str], number: int) -> None:
    size, reduction, time_us, *rates = result.groups()
    # Out of place, then in place. Old versions print a rounding error there, such as 5e-07.
    checks = result.string[result.end() :].split()[:5:4]
    if wrong := [count for count in checks if count.isdecimal() and count.strip("0")]:
        section.faults.append(f"line {number} is not fitted: #wrong = {wrong[0]}")
    elif int(size) and not float(time_us):
        section.faults.append(f"line {number} is not fitted: time = {time_us}")
    elif int(size):
        reduces = reduction not in (None, "none")
        line = ResultLine(number, int(size), float(time_us), reduces, *map(float, rates))
        section.lines.append(line)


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
