"""Lines of flags that a comment or a missing backslash has cut from their command."""

import re

from tree_sitter import Node

from perfmodel.launch.shell import words
from perfmodel.launch.shell.scope import Scope, gap
from perfmodel.launch.shell.syntax import text_of


def _is_flags(node: Node | None) -> bool:
    kinds = ("command", "redirected_statement", "pipeline")
    return node is not None and node.type in kinds and (node.text or b"").startswith(b"--")


def is_cut_off(node: Node) -> bool:
    """Say whether a line of flags belongs to the command above it, but for a backslash."""
    if not _is_flags(node):
        return False
    above = node.prev_named_sibling
    while above and above.type == "comment":
        above = above.prev_named_sibling
    return above is not None and above.type == "command"


def cut_off_words(node: Node, scope: Scope) -> list[str]:
    """Return the lines of flags below a command: more of a pasted list, or else a doubt."""
    line, below = [], node.next_named_sibling
    while below and node.type == "command" and (below.type == "comment" or _is_flags(below)):
        if below.type == "command" and _is_flags(node):
            line += words.fields(below.named_children, scope)
        elif below.type != "comment":
            flag = re.split(r"[\s=]", text_of(below))[0]
            return [gap(f"$({flag} ...)", "a comment or a missing backslash cuts from the command")]
        below = below.next_named_sibling
    return line
