"""What arithmetic, expansions and here-documents change in a scope."""

import re
from dataclasses import replace

from tree_sitter import Node

from perfmodel.launch.shell import words
from perfmodel.launch.shell.scope import Scope, as_word
from perfmodel.launch.shell.syntax import text_of


def after_arithmetic(expression: str, scope: Scope) -> Scope:
    pattern = r"\b(\w+) ?(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)"
    names = [before or after for before, after in re.findall(pattern, expression)]
    return replace(scope.forgetting(names, "arithmetic changes"), succeeded=None)


def after_side_effects(node: Node, scope: Scope) -> Scope:
    """Take in what expansions assign, as `${N:=4}` and `$((n++))` do."""
    if node.type == "arithmetic_expansion":
        return after_arithmetic(text_of(node), scope)
    if node.type == "expansion" and (name := re.match(r"\s*\$\{(\w+):?=", text_of(node))):
        return scope.setting(name[1], (words.text(node, scope).strip(),))
    if node.type == "command_substitution":
        redirects = node.named_children[0].children[1:] if words.writes_a_file(node) else []
        return after_here_document(["cat"], redirects, scope)
    for child in node.named_children:
        scope = after_side_effects(child, scope) if child.child_count else scope
    return scope


def after_here_document(line: list[str], redirects: list[Node], scope: Scope) -> Scope:
    if (document := next((x for x in redirects if x.type == "heredoc_redirect"), None)) is None:
        return scope
    parts = {child.type: child for child in document.children}
    targets = [x for x in (*redirects, *document.children) if x.type == "file_redirect"]
    if line[:1] == ["tee"]:
        name, appends = line[-1], "-a" in line
    elif line == ["cat"] and targets:
        name = words.text(targets[0].child_by_field_name("destination"), scope)
        appends = ">>" in text_of(targets[0])
    else:
        return scope
    body, name = parts.get("heredoc_body"), str(as_word(name))
    is_literal = re.search(r"['\"\\]", text_of(parts.get("heredoc_start")))
    content = text_of(body) if is_literal else words.text(body, scope)
    indent = " " * body.start_point.column if body else ""  # the grammar skips the first
    old = scope.files.get(name, "") if appends else ""
    return replace(scope, files=scope.files | {name: old + indent + content})
