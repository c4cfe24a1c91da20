"""Turn a script, as people save and paste it, into tree-sitter's syntax tree."""

import re
import time
from collections.abc import Iterator
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from perfmodel.errors import ConfigError

MAX_SCRIPT_CHARS = 2**21
_MOST_LOG_CHARS = 2**17  # of the lines that are kept from a log
_MOST_PARSE_S = 2.0  # the parser takes quadratic time to recover from some nonsense
_CHUNK_BYTES = 256

_BASH = Language(tree_sitter_bash.language())
_PREFIXES = Query(_BASH, "(command (variable_assignment) @prefix)")
_ENDS_A_LINE = re.compile(rb"[ \t]*[\n#]")
_FENCE = re.compile(r"^ {0,8}```.*\n", re.MULTILINE)
_PROMPT = re.compile(r"^(?:\(\w+\) )?(?:[\w.-]{1,40}@\S{1,200}[$#]|\$|\++) +|^!(?=[a-z])")
_LOG_PREFIX = re.compile(
    r"^(?:\[[^\]\n]{0,80}\]:? *)*(?:[\w -]{0,30}(?:[Cc]ommand|cmd|ing): )?(?:\++ )?"
)
_BEFORE_A_COMMAND = r"^[ \t]{0,80}|(?:if|while|until|then|else|do|[!;&|{()]) {1,9}"
_REWRITES = (
    (re.compile(r"`#[^`\n]{0,300}`"), ""),  # a comment inside a command
    (re.compile(r"(?<=[A-Za-z])'(?=(?:t|s|re|ll|ve)\s)"), ""),  # an apostrophe in prose
    (re.compile(r"(?<![\\$])\$([A-Za-z_]\w*)"), r"${\1}"),  # the grammar splits `$A/$B.py`
    # The grammar misreads some tests in single brackets, and no plain command.
    (re.compile(rf"(?m)({_BEFORE_A_COMMAND})\[ ([^\n]{{0,300}}?) \](?![^\s;&|)])"), r"\1test \2"),
    (re.compile(r"(?<=\w=)(?=;)"), '""'),  # it stumbles on `A=;`
    # What a reader or a template is to fill in: <NODES> and {{ nodes }}.
    (re.compile(r"(?<![<\w])<[A-Za-z][\w ./-]{0,60}(?<! )>"), "$(placeholder)"),
    (re.compile(r"\$?\{\{[\w .|()-]{1,80}\}\}"), "$(placeholder)"),
)


def syntax_tree(script: str) -> Node:
    source = "\n".join(_logical_lines(script)) + "\n"
    for pattern, replacement in _REWRITES:
        source = pattern.sub(replacement, source)
    data = source.encode(errors="replace")
    tree = _parsed(data)
    # The grammar takes a line such as `A=1 B=2` for a prefix of the next line's command.
    assignments = QueryCursor(_PREFIXES).captures(tree).get("prefix", [])
    ends = sorted(x.end_byte for x in assignments if _ENDS_A_LINE.match(data, x.end_byte))
    pieces = (data[start:end] for start, end in pairwise([0, *ends, len(data)]))
    return _parsed(b";".join(pieces)) if ends else tree


def _parsed(data: bytes) -> Node:
    deadline = time.process_time() + _MOST_PARSE_S

    def chunk(at: int, _: object) -> bytes:
        return data[at : at + _CHUNK_BYTES] if time.process_time() < deadline else b""

    Parser(_BASH).parse(chunk)
    if time.process_time() >= deadline:
        raise ConfigError("it is not a shell script that can be parsed; give the command alone")
    # That tree would ask `chunk` for its text, and get none once the time is up.
    return Parser(_BASH).parse(data).root_node


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def code_blocks(text: str) -> str:
    """Return what stands between Markdown's fences, or the whole text if it has none."""
    return "".join(_FENCE.split(text + "\n")[1::2]) or text


def lines_with_flags(text: str) -> Iterator[str]:
    """Return the lines of a log or of prose that may be commands."""
    room, at = _MOST_LOG_CHARS, 0
    while room > 0 and (flag := re.compile(" --[a-z]").search(text, at)):
        start = text.rfind("\n", 0, flag.start()) + 1
        while start > at and text[start - 2 : start] == "\\\n":
            start = text.rfind("\n", 0, start - 1) + 1
        end = re.compile(r"(?<!\\)\n|\Z").search(text, flag.end())
        at = end.end() if end else len(text)
        room -= max(at - start, 100)
        if room > 0:
            yield _LOG_PREFIX.sub("", text[start:at])


def _logical_lines(script: str) -> Iterator[str]:
    """Join continued lines. As in a shell, a comment ends the command that it stands in."""
    begun: list[str] = []
    for written in script.replace("\xa0", " ").split("\n"):
        line = written.rstrip() if begun else _PROMPT.sub("", written.rstrip())
        if line.lstrip().startswith("#"):
            line = ""
        code, comment, _ = line.partition(" # ")
        if comment and not (code.count('"') % 2 or code.count("'") % 2 or code.count("`") % 2):
            line = code.rstrip().removesuffix("\\") + " " if line.endswith("\\") else line
        if line.endswith("\\"):
            begun.append(line[:-1])
        else:
            yield "".join([*begun, line])
            begun = []
    yield "".join(begun)
