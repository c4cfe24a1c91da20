"""The commands in a script or a log, found without running anything."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from perfmodel.launch import shell_words as sh
from perfmodel.launch.programs import Command as Command
from perfmodel.launch.shell_words import Statement

_MOST_TEXT, _MOST_WORK = 1 << 18, 1 << 22  # characters read, and made in one pass
_MOST_WAYS, _MOST_NESTING = 8, 4
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARES = ("export", "local", "declare", "readonly")
_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def commands(text: str) -> list[Command]:
    """A command that depends on a branch appears once for each way that it may read. The
    environment is taken to be empty. What is only echoed is left out."""
    script = list(sh.statements(text if len(text) <= _MOST_TEXT else _lines_with_flags(text)))
    found: dict[str, Command] = {}
    for way in range(_MOST_WAYS + 1):
        walk = _Walk(way if way < _MOST_WAYS else -1)
        walk.through(script)
        found |= {repr(each): each for each in walk.commands}
        if not walk.chose:
            break
    batch = [x for each in script if each.words[:1] == ["#SBATCH"] for x in each.words[1:]]
    return [Command(["sbatch", *batch])] * bool(batch) + list(found.values())


def _lines_with_flags(text: str) -> str:
    """So long a text is a log, where only an echoed command matters."""
    kept, at = "", 0
    while len(kept) < _MOST_TEXT // 2 and (found := re.compile(" --[a-z]").search(text, at)):
        start = text.rfind("\n", 0, max(text.rfind("\n", 0, found.start()), 0)) + 1
        end = re.compile(r"(?<!\\)\n|\Z").search(text, found.end())
        start, at = max(start, at), end.end() if end else len(text)
        kept += text[start : min(at, start + sh.LONGEST)] + "\n"
    return kept


@dataclass
class _Block:
    """An `if`, a `case` or a loop."""

    taken: bool  # whether no later branch can run
    runs: bool
    testing: bool = False
    subject: str | None = None  # of a `case`
    doubts: int = 0  # its tests so far that could go either way


@dataclass
class _Walk:
    """One pass. Of each block's branches that may or may not run, it takes the `way`th."""

    way: int
    chose: bool = False
    work: int = 0
    variables: dict[str, list[str]] = field(default_factory=dict)
    exported: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    commands: list[Command] = field(default_factory=list)

    def through(self, script: Iterable[Statement], depth: int = 0) -> None:
        blocks, joint = [_Block(True, True)], ""
        status: bool | None = True
        for each in script:
            if self.work > _MOST_WORK:
                return
            words = self._after_keywords(each, blocks, status)
            block = blocks[-1]
            if words and block.runs:
                stops = joint == "||"  # the status at which the list goes no further
                if joint not in ("&&", "||") or status is (not stops):
                    status = self._run(words, each, depth, block.testing)
                elif status is None and block.testing:
                    status = stops if self._run(words, each, depth, True) is stops else None
                elif status is None and self._takes(_Block(False, True), None):
                    self._run(words, each, depth, False)
            block.runs &= each.end != ";;" or block.subject is None
            joint = each.end

    def _after_keywords(
        self, each: Statement, blocks: list[_Block], status: bool | None
    ) -> list[str]:
        words = each.words
        while words:
            first, block = words[0], blocks[-1]
            if first in ("if", "while", "until", "for"):
                blocks.append(_Block(not block.runs, block.runs, testing=True))
                words = words if first in ("if", "while") else [first, "read", *words[1:2]]
            elif first == "case" and words[2:3] == ["in"]:
                blocks.append(_Block(not block.runs, False, subject=self._text(words[1])))
                words = words[2:]
            elif first in ("fi", "done", "esac"):
                del blocks[max(len(blocks) - 1, 1) :]
            elif first in ("then", "do") and block.testing:
                block.runs, block.testing = self._takes(block, status), False
            elif first in ("elif", "else") and len(blocks) > 1:
                block.runs, block.testing = not block.taken, first == "elif"
            elif block.subject is not None and not block.runs and each.end in ("|", ")"):
                known = sh.unmarked(block.subject) == block.subject or first == "*"
                fits = fnmatchcase(block.subject, self._text(first)) if known else None
                block.runs = self._takes(block, fits)
            elif block.subject is not None and each.end == ")" and len(words) == 1:
                return []  # a further pattern of the branch that runs
            elif first not in ("{", "}"):
                break
            words = words[1:]
        return words

    def _takes(self, block: _Block, holds: bool | None) -> bool:
        if block.taken:
            return False
        if holds is None:
            holds, block.doubts = block.doubts == self.way, block.doubts + 1
            self.chose |= holds
        block.taken = holds
        return holds

    def _run(self, words: list[str], each: Statement, depth: int, testing: bool) -> bool | None:
        """Whether it succeeds; None if that is not known."""
        if words[0] in ("[", "[[", "test", "!") or words[-1] == "]]":
            return _holds([self._text(x) for x in words if x not in ("[", "[[", "test", "]", "]]")])
        if words[0] in ("read", "unset"):
            for name in words[1:]:
                self.variables[name] = [
                    sh.mark(f"${name}", sh.COMPUTED if words[0] == "read" else sh.UNSET)
                ]
        elif words[0] == ":":
            for name, value in re.findall(r"\$\{(\w+):?=(.*?)\}", " ".join(words)):
                self._assign(f"{name}=${{{name}:-{value}}}", None)
        elif words[0] in _DECLARES or all(map(_ASSIGNMENT.match, words)):
            for word in words:
                self._assign(word, each.items if word.endswith("=") else None)
            names = [word.partition("=")[0] for word in words[1:] if words[0] == "export"]
            self.exported |= {x: self._text(f"${x}") for x in names}
        elif words[0] not in ("echo", "printf", "#SBATCH"):
            self._command(words, each, depth)
        return None if testing or words[0].startswith("((") else True

    def _assign(self, word: str, items: list[str] | None) -> None:
        if found := _ASSIGNMENT.match(word):
            name, appends, value = found.groups()
            old = self.variables.get(name, []) if appends else []
            new = ["".join(old) + self._text(value)] if items is None else old + self._words(items)
            self.variables[name] = (
                new if sum(map(len, new)) + len(new) < sh.LONGEST else [sh.mark(f"${name}")]
            )
            if name in self.exported:
                self.exported[name] = "".join(self.variables[name])

    def _command(self, written: list[str], each: Statement, depth: int) -> None:
        words, env = self._words(written), dict(self.exported)
        while words and (words[0] == "env" or _ASSIGNMENT.match(words[0])):
            name, equals, value = words.pop(0).partition("=")
            env |= {name: value} if equals else {}
        if each.document is not None and (each.target or words[:1] == ["tee"]):
            name = words[-1] if words[:1] == ["tee"] else self._text(each.target)
            text = each.document if each.literal else sh.filled(each.document, self.variables)
            self.files = self.files | {str(sh.unmarked(name)): str(sh.unmarked(text))}
            self.work += len(text)
        inner = ""
        if words[:1] == ["eval"]:
            words, inner = [], " ".join(words[1:])
        for at in range(1, len(words) - 1):
            if re.fullmatch(r"(.*/)?(ba|z)?sh -\w*c", f"{words[at - 1]} {words[at]}"):
                words, inner = words[: at + 1], words[at + 1]
                break
        # Arrays often hold a flag and its value as one item.
        words = [x for w in words for x in (w.split() if re.match(r"\s*--[\w-]+\s", w) else [w])]
        if words:
            shown = {name: sh.unmarked(value) for name, value in env.items()}
            self.commands.append(Command(list(map(sh.unmarked, words)), shown, self.files))
            self.work += sum(len(x) + 9 for x in (*env.values(), *self.files.values()))
        if inner and depth < _MOST_NESTING:
            self.exported, outer = env, self.exported
            self.through(sh.statements(inner), depth + 1)
            self.exported = outer

    def _words(self, written: Iterable[str]) -> list[str]:
        return [x for word in written for x in self._fields(word, True)]

    def _text(self, word: str) -> str:
        return self._fields(word, False)[0]

    def _fields(self, word: str, split: bool) -> list[str]:
        try:
            found = (
                sh.fields(word, self.variables, split)
                if self.work <= _MOST_WORK
                else [sh.mark(word)]
            )
        except RecursionError:
            found = [sh.mark(word)]
        self.work += sum(len(each) + 9 for each in found)
        return found


def _holds(test: list[str]) -> bool | None:
    """A plain test's outcome. A number that is not set is one that the user has to give."""
    if test[:1] == ["!"] and "!" not in test[1:]:
        return None if (holds := _holds(test[1:])) is None else not holds
    if any(sh.COMPUTED in word for word in test):
        return None
    match [sh.without_unset(word) for word in test]:
        case ["-z" | "-n" as how, text]:
            return bool(text) == (how == "-n")
        case [left, "=" | "==" | "!=" as how, right]:
            return fnmatchcase(left, right) == (how != "!=")
        case [left, how, right] if how in _COMPARISONS and re.fullmatch(
            r"\d{1,18} \d{1,18}", f"{left} {right}"
        ):
            return bool(_COMPARISONS[how](int(left), int(right)))
    return None
