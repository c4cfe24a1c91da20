"""Follow a script's syntax tree to the commands that it may run.

Only what is certain is followed, in an empty environment. Where a branch could go either way, both
ways are kept, and a command appears once for each. A variable that a loop, arithmetic or an unread
file may have changed becomes unknown, with that as its reason.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from tree_sitter import Node

from perfmodel.errors import ConfigError
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Unknown
from perfmodel.launch.shell import syntax, words
from perfmodel.launch.shell.cut_off import cut_off_words, is_cut_off
from perfmodel.launch.shell.effects import after_arithmetic, after_here_document, after_side_effects
from perfmodel.launch.shell.scope import Scope, Value, as_word, certain, gap, has_gap, merged
from perfmodel.launch.shell.syntax import syntax_tree, text_of

Sourcing = Callable[[str], str | None]  # from a file's name to its text, if it is found

_MOST_WAYS = 16  # through the branches so far; past that, only what they agree on is kept
_MOST_WORK = 3 * 10**7  # characters handled
_STATEMENT_WORK = 1000
_MOST_NESTING = 6  # of calls, sourced files and inner shells
_HOLDS_FAULTS = ("program", "command", "redirected_statement")  # which stay within their parts
_SUCCEEDS = ("echo", "printf", "cd", "mkdir", "set", "true", ":", "source", ".")
_SETS_ITS_WORDS = ("read", "mapfile", "readarray", "getopts", "let")
# These choose tools and libraries, and are as much the user's environment as what it exports.
_PREPARES_TOOLS = re.compile(
    r"\b(activate|conda|mamba|pyenv|bashrc|bash_profile|zshrc|setvars|lmod)\b|[/.]profile\b"
)


def commands(
    text: str,
    sourcing: Sourcing = lambda name: None,
    environment: Mapping[str, str] | None = None,
    is_script: bool = True,
) -> list[Command]:
    """Return a text's commands. One that may be a log is taken by lines if it is no script."""
    follower, text = _Follower(sourcing), syntax.code_blocks(text)
    given = {name: (value,) for name, value in (environment or {}).items()}
    start = Scope({"#": ("0",), **given}, frozenset(given))
    fits = len(text) <= syntax.MAX_SCRIPT_CHARS
    if is_script and not fits:
        raise ConfigError("it is too long for a script; give the command alone")
    try:
        if fits and (not (tree := syntax_tree(text)).has_error or is_script):
            follower.statement(tree, start)
        else:
            for line in syntax.lines_with_flags(text):
                follower.statement(syntax_tree(line), Scope(doubt="is set elsewhere"))
    except RecursionError:
        raise ConfigError("it is nested too deeply to follow; give the command alone") from None
    return list(follower.commands.values())


@dataclass
class _Follower:
    """Each method takes the scope before a statement, and returns those that may follow it."""

    sourcing: Sourcing
    commands: dict[str, Command] = field(default_factory=dict)
    functions: dict[str, Node] = field(default_factory=dict)
    launcher: Sequence[str] = ()  # the words before the `sh -c` that is being followed
    depth: int = 0
    work: int = 0

    def statement(self, node: Node, scope: Scope) -> list[Scope]:
        self._spend(_STATEMENT_WORK + 10 * len(scope.variables))
        if node.is_error or (node.has_error and node.type not in _HOLDS_FAULTS):
            return [self._unparsed(node, scope)]
        match node.type:
            case "command" | "redirected_statement":
                return self._redirected(node, scope)
            case "variable_assignment":
                return [replace(self._assigned(node, scope), succeeded=_outcome_of(node))]
            case "declaration_command" | "unset_command":
                return [replace(self._declared(node, scope), succeeded=True)]
            case "test_command":
                return [replace(scope, succeeded=words.holds([*words.test_words(node, scope)]))]
            case "negated_command":
                ways = self.sequence(node.named_children, [scope])
                return [replace(x, succeeded=_negated(x.succeeded)) for x in ways]
            case "list" | "if_statement" | "case_statement":
                follow = {"list": self._list, "if_statement": self._if}.get(node.type, self._case)
                return _past_usage_checks(follow(node, scope))
            case "for_statement" | "c_style_for_statement" | "while_statement":
                return [self._loop(node, scope)]
            case "function_definition":
                self.functions[text_of(node.child_by_field_name("name"))] = node.named_children[-1]
                return [scope]
            case "subshell" | "pipeline":
                stages = [[x] for x in node.named_children]
                for stage in stages if node.type == "pipeline" else [node.named_children]:
                    self.sequence(stage, [scope])
                return [replace(scope, succeeded=None)]
            case "compound_statement" if node.children[0].type == "((":
                return [after_arithmetic(text_of(node), scope)]
        return self.sequence(node.children, [scope])

    def sequence(self, nodes: Sequence[Node], ways: list[Scope]) -> list[Scope]:
        for node, following in zip_longest(nodes, nodes[1:]):
            if node.is_named and node.type != "comment" and not is_cut_off(node):
                after = _few(
                    way
                    for scope in ways
                    for way in ([scope] if scope.ended_by else self.statement(node, scope))
                )
                is_in_background = following is not None and following.type == "&"
                ways = ways if is_in_background else after
        return ways

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > _MOST_WORK:
            raise ConfigError("it is too intricate to follow; give the job's log, or the command")

    def _unparsed(self, node: Node, scope: Scope) -> Scope:
        """Read the commands in what the grammar failed on, and trust nothing that it may set."""
        why, source = "is set where the script could not be parsed", text_of(node)
        scope = scope.forgetting(re.findall(r"(?<![-\w])([A-Za-z_]\w*+)[+:]?[=+]", source), why)
        if {*re.findall(r"[\w.-]+", source)} & {"source", ".", "eval", *self.functions}:
            scope = scope.doubting(why)
        for child in node.named_children:
            self.statement(child, scope)
        return replace(scope, succeeded=None)

    def _list(self, node: Node, scope: Scope) -> list[Scope]:
        goes_on_after = any(child.type == "&&" for child in node.children)
        ways = []
        for left in self.sequence(node.children[:1], [scope]):
            if left.succeeded is not goes_on_after:
                ways.append(replace(left, succeeded=not goes_on_after))
            if left.succeeded in (goes_on_after, None):
                ways += self.sequence(node.children[1:], [left])
        return ways

    def _if(self, node: Node, scope: Scope) -> list[Scope]:
        clauses = [x for x in node.children if x.type in ("elif_clause", "else_clause")]
        untaken, ways = [scope], []
        for clause in (node, *clauses):
            children = [x for x in clause.children if x not in clauses]
            then = next((n for n, child in enumerate(children) if child.type == "then"), 0)
            tested = self.sequence(children[:then], [replace(x, succeeded=True) for x in untaken])
            ways += self.sequence(children[then:], [x for x in tested if x.succeeded is not False])
            untaken = [x for x in tested if not x.succeeded]
        return ways + untaken

    def _case(self, node: Node, scope: Scope) -> list[Scope]:
        subject, ways = words.text(node.child_by_field_name("value"), scope), []
        for item in (x for x in node.children if x.type == "case_item"):
            patterns = item.children_by_field_name("value")
            is_taken = words.matches(subject, [words.text(x, scope).strip("\"'") for x in patterns])
            if is_taken is not False:
                ways += self.sequence([x for x in item.children if x not in patterns], [scope])
            if is_taken and not item.child_by_field_name("fallthrough"):
                return ways
        return [*ways, scope]

    def _loop(self, node: Node, scope: Scope) -> Scope:
        """Forget what the body changes, until it changes nothing more; then read it once."""
        why, body = "a loop changes", node.children_by_field_name("body")
        if node.children[0].type == "while":
            body = [*(condition := node.children_by_field_name("condition")), *body]
            if all(x.succeeded is False for x in self.sequence(condition, [scope])):
                return scope
        elif node.type == "c_style_for_statement":
            scope = after_arithmetic(text_of(node).partition("))")[0], scope)
        elif counter := node.child_by_field_name("variable"):
            values = words.fields(node.children_by_field_name("value"), scope)
            is_once = len(values) == 1 and not re.search(r"[{*?]", values[0])
            name = text_of(counter)
            scope = scope.setting(name, (values[0],)) if is_once else scope.forgetting([name], why)
            if is_once:
                return merged(self.sequence(body, [scope]), why)
        before = self.commands
        while True:
            self.commands = dict(before)
            after = merged([scope, *self.sequence(body, [scope])], why)
            if (after.variables, after.doubt) == (scope.variables, scope.doubt):
                return after
            scope = after

    def _assigned(self, node: Node, scope: Scope) -> Scope:
        target, value = node.child_by_field_name("name"), node.child_by_field_name("value")
        name, is_item, _ = text_of(target).partition("[")
        scope = after_side_effects(node, scope)
        if is_item:
            return scope.forgetting([name], "the script computes")
        appends = any(child.type == "+=" for child in node.children)
        old = scope.get(name) if appends and (name in scope.variables or scope.doubt) else ()
        if value and value.type == "array":
            items = [child for child in value.named_children if child.type != "comment"]
            new = (*old, *words.fields(items, scope))
        else:
            new = ("".join(old[:1]) + words.text(value, scope), *old[1:])
        self._spend(sum(map(len, new)) + 20 * len(new))
        return scope.setting(name, new)

    def _declared(self, node: Node, scope: Scope) -> Scope:
        keyword, flags = node.children[0].type, ""
        for child in node.named_children:
            name = text_of(child.child_by_field_name("name") or child)
            if name.startswith("-"):
                flags += name
            elif child.type == "variable_assignment":
                scope = self._assigned(child, scope)
                if {"i", "n", "l", "u"} & {*flags} and not "".join(scope.get(name)).isdigit():
                    scope = scope.forgetting([name], "the script computes")
            elif not name.isidentifier():
                scope = scope.doubting(f"a computed `{keyword}` may set")
            elif keyword in ("unset", "local"):
                scope = scope.forgetting([name], "")
            if keyword == "export" or "x" in flags:
                scope = replace(scope, exported=scope.exported | {name})
        return scope

    def _redirected(self, node: Node, scope: Scope) -> list[Scope]:
        body = node.child_by_field_name("body") or node
        redirects = node.children_by_field_name("redirect")
        if body.type != "command":
            return [scope] if body == node else self.statement(body, scope)
        written = [*body.children_by_field_name("name"), *body.children_by_field_name("argument")]
        # The grammar takes the words after `> log` for more of its files.
        written += [x for each in redirects for x in each.children_by_field_name("destination")[1:]]
        scope = after_side_effects(body, scope)
        if written and text_of(written[0]) in ("[", "test"):
            return [replace(scope, succeeded=words.holds(words.operands(written[1:], scope)))]
        line = words.fields(written, scope) + cut_off_words(node, scope)
        if node.has_error and not any(child.has_error for child in written):
            line.append(gap("$(...)", "is not valid in a shell"))
        self._spend(sum(map(len, line)) + 20 * len(line))
        inner = scope
        for prefix in (x for x in body.children if x.type == "variable_assignment"):
            name = text_of(prefix.child_by_field_name("name"))
            inner = replace(self._assigned(prefix, inner), exported=inner.exported | {name})
        if any(child.type == "heredoc_redirect" for child in redirects):
            return [after_here_document(line, redirects, scope)]
        return self._command(line, scope, inner) if line else [inner]

    def _command(self, line: list[str], scope: Scope, inner: Scope) -> list[Scope]:
        """`inner` has the variables that are set in front of the command too."""
        name, arguments = line[0], line[1:]
        if name in self.functions:
            prefixed = [k for k, x in inner.variables.items() if scope.variables.get(k) != x]
            return self._call(name, arguments, inner, {x: scope.get(x) for x in prefixed})
        if name in ("source", ".", "eval"):
            return self._included(name, arguments, inner)
        if name in ("exit", "return"):
            ending = "failure" if name == "exit" and arguments != ["0"] else name
            return [replace(scope, ended_by=ending, succeeded=None)]
        if name in _SETS_ITS_WORDS or line[:2] == ["printf", "-v"]:
            names = re.findall(r"(?<![-\w])[A-Za-z_]\w*", " ".join(arguments))
            scope = scope.forgetting(names, f"`{name}` sets")
        elif name == "shift" or line[:2] == ["set", "--"]:
            scope = scope.forgetting(["@", "#", *map(str, range(1, 10))], f"`{name}` changes")
        elif name == "set" and re.search(r"(^| )-\w*a|allexport", " ".join(arguments)[:99]):
            scope = replace(scope, exported=scope.exported | {"*"})
        elif name not in _SUCCEEDS:
            self._record([*self.launcher, *line], inner)
        return [replace(scope, succeeded={"false": False}.get(name, name in _SUCCEEDS or None))]

    def _record(self, line: list[str], scope: Scope) -> None:
        # Arrays and manifests often hold a flag and its value as one item.
        line = [x for w in line for x in (w.split() if re.match(r"\s*--[\w-]+\s", w) else [w])]
        env = {name: "".join(value) for name, value in scope.environment().items()}
        at = next((n for n, word in enumerate(line) if re.fullmatch(r"-[a-z]{0,4}c", word)), 0)
        launchers = Command(list(map(as_word, line[: at or None]))).launchers
        for word in (x for launcher in launchers for x in launcher.words):  # env A=1, docker -e A=1
            name, equals, value = word.partition("=")
            if equals and name.isidentifier():
                env[name] = word.part(value) if isinstance(word, Unknown) else value
        if 0 < at < len(line) - 1 and launchers and launchers[-1].name == "shell":
            given: dict[str, Value] = {name: (value,) for name, value in env.items()}
            start = Scope(given, frozenset(given), scope.files, scope.doubt)
            outer, self.launcher = self.launcher, line[:at]
            self._nested(syntax_tree(line[at + 1]), start)
            self.launcher = outer
            return
        env, files = ({k: as_word(x) for k, x in texts.items()} for texts in (env, scope.files))
        self.commands[key := repr((line, env, files))] = Command([*map(as_word, line)], env, files)
        self._spend(len(key))

    def _nested(self, tree: Node, scope: Scope) -> list[Scope]:
        if self.depth >= _MOST_NESTING:
            return [scope.doubting("deeply nested code may set")]
        self.depth += 1
        ways = self.statement(tree, scope)
        self.depth -= 1
        return [replace(x, ended_by="") if x.ended_by == "return" else x for x in ways]

    def _call(
        self, function: str, arguments: list[str], scope: Scope, before: dict[str, Value]
    ) -> list[Scope]:
        """Follow a function. Its arguments, its locals and its prefixes (`before`) end with it."""
        body = self.functions[function]
        given = {str(n): (x,) for n, x in enumerate(arguments[:9], 1)}
        count = gap("$#", "the caller sets") if any(map(has_gap, arguments)) else len(arguments)
        given |= {"#": (str(count),)}
        lines = re.findall(r"\b(?:local|declare|typeset) (?!-g)([^\n;]*)", text_of(body))
        local = set(re.findall(r"(?<!\S)(\w+)(?![^\s=])", " ".join(lines)))
        visible = {k: x for k, x in scope.variables.items() if k.isidentifier()}
        outer = {k: x for k, x in scope.variables.items() if k in local or k not in visible}
        start = replace(scope, variables=visible | given | {"@": tuple(arguments)})
        ways = []
        for way in self._nested(body, start):
            kept = {k: x for k, x in way.variables.items() if k.isidentifier() and k not in local}
            ways.append(replace(way, variables=kept | outer | before))
        return ways

    def _included(self, keyword: str, arguments: list[str], scope: Scope) -> list[Scope]:
        given = " ".join(arguments if keyword == "eval" else arguments[:1])
        name = as_word(given)
        if _PREPARES_TOOLS.search(name) and (keyword != "eval" or name.startswith("$(")):
            return [scope]
        if keyword == "eval":
            is_opaque = certain(given.lstrip().partition(" ")[0].partition("=")[0]) is None
            ways = self._nested(syntax_tree(given), scope)
            return [x.doubting("a computed `eval` may set") for x in ways] if is_opaque else ways
        script = None if has_gap(given) else scope.files.get(given) or self.sourcing(given)
        if script is None or len(script) > syntax.MAX_SCRIPT_CHARS:
            return [scope.doubting(f"the unread {name[-80:]} may set")]
        self._spend(10 * len(script))
        return self._nested(syntax_tree(script), scope)


def _few(ways: Iterable[Scope]) -> list[Scope]:
    distinct: list[Scope] = []
    for way in ways:
        if way not in distinct:
            distinct.append(way)
    if len(distinct) <= _MOST_WAYS:
        return distinct
    why = "differs between the script's branches"
    endings = dict.fromkeys(way.ended_by for way in distinct)
    return [merged([way for way in distinct if way.ended_by == x], why) for x in endings]


def _past_usage_checks(ways: list[Scope]) -> list[Scope]:
    """Go on past a check that stops the script, since its user will have met it."""
    passing = [way for way in ways if way.ended_by != "failure"]
    return passing or [replace(way, ended_by="") for way in ways]


def _negated(outcome: bool | None) -> bool | None:
    return None if outcome is None else not outcome


def _outcome_of(assignment: Node) -> bool | None:
    return None if re.search(r"\$\(|`", text_of(assignment)) else True
