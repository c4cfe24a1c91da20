"""A script's text as statements, and their words with variables put in."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from perfmodel.launch.reading import Unknown

Variables = Mapping[str, list[str]]  # a plain one is an array of one

# What is not known travels in hexadecimal between marks, which splitting and `eval` leave whole.
COMPUTED, UNSET, _END, _BREAK = "\ue000", "\ue001", "\ue002", "\ue003"
_MARKED = re.compile(f"[{COMPUTED}{UNSET}]((?:[0-9a-f]{{2}})*){_END}")
LONGEST = 1 << 16  # characters of a value

_PARENS = r"\((?:[^()]|\((?:[^()]|\([^()]{0,999}\)){0,999}\)){0,4000}\)"
_DOLLAR = (
    rf"\${_PARENS}|\$\{{(?:[^{{}}]|\{{[^{{}}]{{0,999}}\}}){{0,999}}\}}|\$\w+|\$[@*#?!$]|`[^`\n]*`"
)
# An apostrophe in prose opens no quote that outlasts its line.
_QUOTED = rf"""'[^'\n]*'|(?<!\w)'[^']*'|"(?>\\.|{_DOLLAR}|[^"])*+\""""
_PLACEHOLDER = r"<[A-Za-z][^<>\n]{0,80}(?<! )>"
_TOKEN = re.compile(
    r"(?P<comment>#[^\n]*)|(?P<here><<-?[ \t]*['\"\\]?\w+['\"]?)"
    rf"|(?P<word>(?!\d[<>])(?:{_QUOTED}|{_DOLLAR}|{_PLACEHOLDER}|\\.|(?=\(\(){_PARENS}|[^\s;&|<>()])++)"
    r"|(?P<redirect>[\d&]?[<>]+&?)|(?P<end>;;|&&|\|\||[\n;&|()])",
    re.DOTALL,
)
_PIECE = re.compile(rf"{_QUOTED}|{_DOLLAR}|{_PLACEHOLDER}|\\.|[^'\"$`<\\]+|.", re.DOTALL)
_IN_QUOTES = re.compile(rf'\\[$`"\\]|{_DOLLAR}')
_VARIABLE = re.compile(
    r"\$\{?(\w+)(?:\[([@*]|\d{1,4})\])?(?:(:?[-=+?])(.*))?(?(3)\}|\}?)", re.DOTALL
)
_SUMS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: lambda a, b: a - b * int(a / b),
}


@dataclass
class Statement:
    words: list[str] = field(default_factory=list)  # as written
    items: list[str] | None = None  # of the array that its last word assigns
    end: str = "\n"
    target: str = ""  # the file that it writes
    document: str | None = None
    literal: bool = False  # whether its document's variables stay as written


def statements(text: str) -> Iterator[Statement]:
    text = re.sub(r"\\[ \t]*\n", "", text) + "\n"
    now, at, redirect, array = Statement(), 0, "", False
    while found := _TOKEN.search(text, at):
        kind, token, at = found.lastgroup, found[0], found.end()
        if token.startswith("#SBATCH"):
            yield Statement(["#SBATCH", *token.split(" #")[0].split()[1:]])
        elif array and now.items is not None:
            array = token != ")"
            now.items += [token] * (kind == "word")
        elif token == "(" and now.words and text[at - 2] == "=":
            now.items, array = [], True
        elif kind == "here":
            name, start = token.strip("<-'\"\\ \t"), text.find("\n", at)
            if last := re.compile(rf"^[ \t]*{name}$", re.MULTILINE).search(text, start):
                now.document, now.literal = text[start + 1 : last.start()], token[-1] in "'\""
                text, at = text[at:start] + text[last.end() :], 0
        elif kind == "redirect":
            redirect = token
        elif kind == "word":
            now.target = token if redirect in (">", ">>") else now.target
            now.words += [token] * (not redirect)
            redirect = ""
        elif kind == "end":
            now.end, redirect = token, ""
            if now.words or token == ";;":
                yield now
            now = Statement()


def mark(text: str, why: str = COMPUTED) -> str:
    return f"{why}{text[:80].encode(errors='replace').hex()}{_END}"


def unmarked(text: str) -> str:
    plain = _MARKED.sub(lambda each: bytes.fromhex(each[1]).decode(errors="replace"), text)
    return text if plain == text else Unknown(plain)


def without_unset(text: str) -> str:
    return re.sub(f"{UNSET}[0-9a-f]*{_END}", "", text)


def fields(word: str, variables: Variables, split: bool = True) -> list[str]:
    """What a word becomes: without its quotes, and split where a bare variable has spaces."""
    text = ""
    for piece in _PIECE.findall(word):
        if len(piece) > 1 and piece[0] in "'\"\\":
            quoted = piece[1:] if piece[0] == "\\" else piece[1:-1]
            piece = filled(quoted, variables, _BREAK) if piece[0] == '"' else quoted
        elif len(piece) > 1 and piece[0] in "$`<":
            piece = _value(piece, variables, " ")
            piece = re.sub(r"\s+", _BREAK, piece) if split else piece
        if len(text := text + piece) > LONGEST:
            return [mark(word)]
    if not split:
        return [text.replace(_BREAK, " ")]
    return [each for each in text.split(_BREAK) if each or word in ('""', "''")]


def filled(text: str, variables: Variables, between: str = " ") -> str:
    """Text as between double quotes."""
    found, at = "", 0
    for each in _IN_QUOTES.finditer(text):
        value = each[0][1] if each[0][0] == "\\" else _value(each[0], variables, between)
        found, at = found + text[at : each.start()] + value, each.end()
        if len(found) > LONGEST:
            return mark(text)
    return found + text[at:]


def _value(text: str, variables: Variables, between: str) -> str:
    if text in ("$@", "$*", "${@}", "$#"):  # a script is read as if given no arguments
        return "0" * (text == "$#")
    if text.startswith("$(("):
        try:
            return str(
                _sum(ast.parse(filled(text[3:-2], variables).strip(), mode="eval").body, variables)
            )
        except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
            return mark(text)
    if not (found := _VARIABLE.fullmatch(text)):
        return mark(text)
    name, index, how, other = found.groups("")
    items = variables.get(name, [mark(text, UNSET)])
    value = between.join(items if index in ("@", "*") else items[int(index or 0) :][:1])
    is_set = bool(without_unset(value)) if ":" in how else name in variables
    if how.endswith("+") and COMPUTED in value:
        return mark(text)
    if how.endswith("+") or (how.endswith(("-", "=")) and not is_set):
        return "" if how.endswith("+") and not is_set else fields(other, variables, False)[0]
    return value


def _sum(node: ast.expr, variables: Variables) -> int:
    if isinstance(node, ast.BinOp):
        return _SUMS[type(node.op)](_sum(node.left, variables), _sum(node.right, variables))
    text = "".join(variables[node.id]) if isinstance(node, ast.Name) else ast.unparse(node)
    return int(text if len(text) < 19 else "too long")
