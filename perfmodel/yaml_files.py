"""Load YAML from users: refuse what its aliases blow up, and quote none of it in an error."""

import re
from collections.abc import Callable
from typing import Any

import yaml

_MOST_ALIASED_VALUES = 20_000  # that aliases may add to those that are written out
_CHARS_PER_VALUE = 64  # so that a long text counts for its length
_MOST_OPEN_BRACKETS = 64  # the scanner takes quadratic time in them


def load_documents(text: str, check_pairs: Callable[[list[tuple[str, Any]]], object]) -> list[Any]:
    """Return the documents that are not empty. Any fault is a ValueError."""

    class Loader(yaml.SafeLoader):  # YAML itself would let the last of a repeated key win
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            written = [pair for pair in node.value if not pair[0].tag.endswith(":merge")]
            if node not in checked:  # its merges are flattened into it the first time
                checked.add(node)
                check_pairs([(str(k.value), self.construct_object(v, True)) for k, v in written])
            return super().construct_mapping(node, deep)

        def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
            if not isinstance(node, yaml.ScalarNode):
                return super().construct_object(node, deep)
            try:
                return super().construct_object(node, deep)
            except (ValueError, LookupError, AttributeError, OverflowError):  # they quote the value
                raise yaml.MarkedYAMLError(
                    problem="a value is not of its type", problem_mark=node.start_mark
                ) from None

        def fetch_flow_collection_start(self, token: Any) -> None:
            if self.flow_level > _MOST_OPEN_BRACKETS:
                raise RecursionError
            super().fetch_flow_collection_start(token)

    checked: set[yaml.Node] = set()
    documents, room = [], len(text) + _MOST_ALIASED_VALUES
    try:
        loader = Loader(text)
        while loader.check_node() and (node := loader.get_node()):
            if (room := room - _size(node, {})) < 0:
                raise ValueError(
                    f"its aliases stand for more than the limit of {_MOST_ALIASED_VALUES:,} values"
                )
            documents.append(loader.construct_document(node))
    except yaml.MarkedYAMLError as error:
        # A name in quotes is the file's own text: a password may start with `*` or `!`.
        problem = re.sub(r"""(alias|tag|handle|anchor) ['"].*""", r"\1", error.problem or "")
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(problem + place) from None
    except yaml.YAMLError:
        raise ValueError("it holds a control character") from None
    return [document for document in documents if document is not None]


def _size(node: yaml.Node, sizes: dict[yaml.Node, int]) -> int:
    """Count the values that a node stands for, visiting each alias's target once."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // _CHARS_PER_VALUE
    if node not in sizes:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [x for pair in node.value for x in pair] if is_mapping else node.value
        sizes[node] = 1 + sum(_size(child, sizes) for child in children)
    return sizes[node]
