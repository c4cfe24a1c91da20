"""What words and tests come to, where a script's own variables settle that."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase

from tree_sitter import Node

from perfmodel.errors import ConfigError
from perfmodel.launch.shell.scope import Scope, certain, gap, has_gap
from perfmodel.launch.shell.syntax import text_of

_BREAK = "\ue002"  # between two words that one word becomes
_EXPANSIONS = ("expansion", "simple_expansion", "arithmetic_expansion", "command_substitution")
_VARIABLE = re.compile(r"\$\{?(\w+|[@*#])(?:\[([@*]|\d{1,4})\])?(?:(:?[-=+?])|\}?$)")
_SCRIPTS_FOLDER = re.compile(
    r"\$\((cd (-- )?\$\()?dirname (-- )?\$\{?(0|BASH_SOURCE(\[0\])?)\}? ?\)( ?(&&|;) pwd ?\))?"
)
_LONGEST_WORD = 2**22  # characters
_LARGEST_NUMBER = 2**63
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: lambda a, b: a - b * int(a / b),
}
_COMPARISONS = {f"-{x}": getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")}


def fields(nodes: Iterable[Node], scope: Scope) -> list[str]:
    """Return a command's words, without quotes, and split where a bare variable has spaces."""
    pieces, end = [], -1
    for node in nodes:
        text = _expanded(node, scope, splits=True)
        pieces += ["" if node.start_byte == end else _BREAK, text]
        end = node.end_byte
        _check_length(len(text) * len(pieces) // 64)
    return [word.replace("\0", "") for word in "".join(pieces).split(_BREAK) if word]


def text(node: Node | None, scope: Scope) -> str:
    """Return a word that is not split, such as the value of an assignment."""
    whole = _expanded(node, scope, splits=False) if node else ""
    return whole.replace(_BREAK, " ").replace("\0", "")


def _expanded(node: Node, scope: Scope, splits: bool) -> str:
    written = text_of(node)
    if node.has_error:
        return gap("$(...)", "is not valid in a shell")
    if node.type in _EXPANSIONS:
        value = written[: len(written) - len(written.lstrip())] + _value(node, scope)
        return re.sub(r"\s+", _BREAK, value) if splits else value
    if node.type in ("raw_string", "ansi_c_string"):
        return written.removeprefix("$")[1:-1] or "\0"  # an empty word is a word
    if node.type == "string":
        inner = _filled(node, scope).lstrip()[1:-1]
        return inner or ("" if "@" in written else "\0")
    if node.type == "heredoc_body":
        return _filled(node, scope)
    if node.type in ("concatenation", "command_name"):
        return _joined(_expanded(child, scope, splits) for child in node.children)
    return re.sub(r"\\(.)", r"\1", written)


def _filled(node: Node, scope: Scope) -> str:
    """Return quoted text with its variables put in."""
    source, start = node.text or b"", node.start_byte

    def pieces() -> Iterator[str]:
        at = 0
        for child in node.children:
            if child.type in _EXPANSIONS:
                yield _unescaped(source[at : child.start_byte - start])
                yield _expanded(child, scope, splits=False)
                at = child.end_byte - start
        yield _unescaped(source[at:])

    return _joined(pieces())


def _unescaped(quoted: bytes) -> str:
    return re.sub(r'\\([$`"\\])', r"\1", quoted.decode(errors="replace"))


def _joined(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        _check_length(length := length + len(piece))
    return "".join(kept)


def _check_length(chars: int) -> None:
    if chars > _LONGEST_WORD:
        raise ConfigError("its variables expand to too much text; give the command alone")


def _value(node: Node, scope: Scope) -> str:
    written = text_of(node).strip()
    if node.type == "arithmetic_expansion":
        number = arithmetic(written.removeprefix("$"), scope)
        return gap("$((...))", "rests on arithmetic") if number is None else str(number)
    if node.type == "command_substitution":
        if _SCRIPTS_FOLDER.fullmatch(written.replace('"', "").replace("( ", "(")):
            return "."
        if writes_a_file(node):
            return ""
        if written == "$(placeholder)":
            return gap("<...>", "is a placeholder")
        program = re.search(r"[\w./-]+|$", written)  # its arguments may be secret
        return gap(f"$({program[0] if program else ''} ...)", "is another program's output")
    if not (variable := _VARIABLE.match(written)):
        name = re.search(r"\w+|$", written)
        return gap(f"${{{name[0] if name else ''}...}}", "the script computes")
    return _variable(node, scope, *variable.groups(""))


def writes_a_file(substitution: Node) -> bool:
    """Say whether `$(...)` is `cat > FILE <<END` alone, which prints nothing."""
    is_cat = re.match(r"\s*\$\(\s*cat > ?\S+ <<", text_of(substitution))
    return bool(is_cat) and substitution.named_child_count == 1


def _variable(node: Node, scope: Scope, name: str, index: str, how: str) -> str:
    items = scope.get(name)
    if has_gap(items[0] if len(items) == 1 else "") or {name, index} & {"@", "*"}:
        value = _BREAK.join(items)
    else:
        value = "".join(items[int(index or 0) :][:1])
    if not how or how.endswith("?") or (known := certain(value)) is None:
        return gap(f"${name}", "the script computes") if how.endswith("+") else value
    is_set = bool(known) or (":" not in how and not has_gap(value))
    if is_set == how.endswith("+"):
        return _joined(_expanded(x, scope, splits=False) for x in node.named_children[1:])
    return value if is_set else ""


def arithmetic(expression: str, scope: Scope) -> int | None:
    """Return the value of sums and products of known whole numbers; None for anything else."""
    plain = re.sub(r"\$\{(\w+)\}|\$(?=\(\()", r"\1", expression[:1000])
    try:
        if not re.fullmatch(r"[\w\s()*/%+-]+", plain):
            return None
        return _evaluated(ast.parse(" ".join(plain.split()), mode="eval").body, scope)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, MemoryError):
        return None


def _evaluated(node: ast.expr, scope: Scope) -> int:
    if isinstance(node, ast.BinOp):
        number = _OPERATORS[type(node.op)](*(_evaluated(x, scope) for x in (node.left, node.right)))
    else:
        digits = "".join(scope.get(node.id)) if isinstance(node, ast.Name) else ast.unparse(node)
        number = int(digits if re.fullmatch(r"0|[1-9]\d{0,17}", digits) else "not plain")
    if abs(number) >= _LARGEST_NUMBER:
        raise ValueError("it overflows")
    return number


def operands(nodes: list[Node], scope: Scope) -> list[str]:
    """Return the words of `test`, from which a bare variable that is unset drops out."""
    kept = [x for x in nodes if x.type not in _EXPANSIONS or certain(text(x, scope)) != ""]
    return fields(kept, scope)


def test_words(node: Node, scope: Scope) -> Iterator[str]:
    """Return the operands and operators of `[[ ]]` in order."""
    for child in node.children:
        if child.type.endswith("_expression"):
            yield from test_words(child, scope)
        elif child.type not in ("[", "]", "[[", "]]"):
            yield text(child, scope)


def holds(test: list[str]) -> bool | None:
    """Return the outcome of a test of strings or numbers, or None if it is not certain."""
    if "(" in test:
        return None
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if at := next((n for n, word in enumerate(test) if word in joints), 0):
            sides = holds(test[:at]), holds(test[at + 1 :])
            return decisive if decisive in sides else None if None in sides else not decisive
    match [certain(word) for word in test]:
        case ["!", _, *_]:
            return None if (outcome := holds(test[1:])) is None else not outcome
        case ["-z" | "-n" as how, str(word)]:
            return bool(word) == (how == "-n")
        case [str(word)]:
            return bool(word)
        case [] | ["=" | "==" | "!=", _]:  # a bare variable was empty, and the test is an error
            return False
        case [str(left), "=" | "==" | "!=" as how, str(right)] if not re.search(r"[*?[(]", right):
            return (left == right) == (how != "!=")
        case [str(left), str(how), str(right)] if how in _COMPARISONS:
            if re.fullmatch(r"\d{1,18} \d{1,18}", f"{left} {right}"):
                return bool(_COMPARISONS[how](int(left), int(right)))
    return None


def matches(subject: str, patterns: list[str]) -> bool | None:
    """Return whether a branch of `case` is taken. An unset subject is the user's to give."""
    if "*" in patterns:
        return True
    if any(has_gap(word) or "(" in word or len(word) > 200 for word in (subject, *patterns)):
        return None
    return any(fnmatchcase(subject, pattern) for pattern in patterns)
