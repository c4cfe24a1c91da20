"""Apply one row of the table to a file's keys."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Annotated

from perfmodel.config import MAX_LAYERS, Depth, Items
from perfmodel.errors import ConfigError, suggest
from perfmodel.models.checks import Index
from perfmodel.models.huggingface.table import Architecture, Keys, apply_rule, checked

_Indices = Annotated[frozenset[Index], Items]


def spellings(row: Architecture, given: Keys) -> dict[str, str]:
    """Our key: the file's. A key under our own name wins over the family's spelling of it."""
    return {
        own: theirs
        for theirs, ours in row.renames.items()
        for own in ([ours] if isinstance(ours, str) else ours)
        if given.get(theirs) is not None and given.get(own) is None
    }


def applied(row: Architecture, given: Keys, origin: str, nested: bool = False) -> Keys:
    """The file's keys, and ours beside them. A null in the file unsets a default."""
    given = {key: value for key, value in given.items() if key not in row.ignores}
    given |= {own: given[theirs] for own, theirs in spellings(row, given).items()}
    defaults = {**(row.nested if nested else {}), **row.defaults}
    keys = {key: value for key, value in (defaults | given).items() if value is not None}
    for key in row.lists.keys() & keys.keys():
        keys = _spelled_out(row, keys, key, given)
    for implied in _switched(row, keys, origin):
        keys |= {key: value for key, value in implied.items() if key not in given or value == {}}
    keys = {key: value for key, value in keys.items() if value != {}}
    for target, pattern in _patterns(row, keys, given, origin):
        keys[target] = pattern
    for key in set(row.requires) - keys.keys():
        raise ConfigError(f"{origin}: '{key}' is required")
    for name in row.rules:
        keys = {k: v for k, v in apply_rule(name, keys, origin).items() if v is not None}
    return keys


def _spelled_out(row: Architecture, keys: Keys, key: str, given: Keys) -> Keys:
    """A list, or a string, with an item for each layer, in our words."""
    items, found = keys[key], {}
    if not isinstance(items, list | tuple | str) or (
        isinstance(items, str) and key in row.lists[key]
    ):
        return keys
    for target, words in row.lists[key].items():
        if items and (target == key or given.get(target) is None):
            found[target] = [words.get(str(item), item) for item in items[: MAX_LAYERS + 1]]
    return {each: value for each, value in keys.items() if each != key} | found


def _switched(row: Architecture, keys: Keys, origin: str) -> Iterator[Mapping[str, object]]:
    for key in dict.fromkeys([*row.on, *row.off]):
        is_on = key in keys and checked(keys, key, bool, origin)
        yield (row.on if is_on else row.off).get(key, {})
    for key, meanings in row.words.items():
        if key in keys:
            if (word := str(keys[key]).strip().lower()) not in meanings:
                hint = suggest(word, meanings)
                raise ConfigError(f"{origin}: {key} = {reprlib.repr(keys[key])}: unknown; {hint}")
            yield meanings[word]


def _patterns(
    row: Architecture, keys: Keys, given: Keys, origin: str
) -> Iterator[tuple[str, list[str]]]:
    """Those that a period, or a list of indices, stands for, unless they are spelled out."""
    for key, targets in row.at.items():
        (target, (usual, chosen)), *_ = targets.items()
        if key in keys and given.get(target) is None:
            indices, first = checked(keys, key, _Indices, origin), targets.get("first", 0)
            count = checked(keys, "num_hidden_layers", Depth, origin)
            yield target, [chosen if i + first in indices else usual for i in range(count)]
    for key, periodic in row.every.items():
        ((target, (usual, chosen)),) = periodic.items()
        if key in keys and target not in keys:
            yield target, [usual] * (checked(keys, key, Depth, origin) - 1) + [chosen]
