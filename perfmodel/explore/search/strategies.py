"""The strategy lists that a search tries for each layer group, and a batch of them as one list.

A list has one level, or two: one in a node and another across. To share a pass through the engine,
every row is written over the same levels, with a degree of 1 at those that it does not use.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations, product
from typing import Any

import numpy as np

from perfmodel.arrays import Array, divisors
from perfmodel.explore.search.candidates import CandidateGroup, Keys, Table
from perfmodel.tasks.training.config import LAYER_GROUPS

_DENSE = ("ddp", "fsdp", "tp")
_EVERY_ORDER = ("mp", "tp", "ddp", "fsdp", "tp", "ddp")  # any list that is tried is a subsequence
_KEYS = {group: (f"{group}_parallel", f"{group}_parallel_degree") for group in LAYER_GROUPS}
LIST_KEYS = tuple(key for keys in _KEYS.values() for key in keys)


def choices(groups: Sequence[str], world: int, node: int) -> list[Keys]:
    """Return the task keys of each way to give every one of some layer groups a list."""
    each = (
        [dict(zip(_KEYS[group], levels, strict=True)) for levels in _lists(group, world, node)]
        for group in groups
    )
    return [dict(pair for keys in chosen for pair in keys.items()) for chosen in product(*each)]


def _lists(group: str, world: int, node: int) -> list[tuple[tuple[str, ...], tuple[int, ...]]]:
    inner = [size for size in divisors(world)[1:-1] if world <= node or size % node == 0]
    if group == "emb":
        nested = [(("mp", "ddp"), (size, world // size)) for size in inner]
        return [(("mp",), (world,)), *nested, (("ddp",), (world,))][: 1 if world == 1 else None]
    flat = [((strategy,), (world,)) for strategy in _DENSE[: 1 if world == 1 else None]]
    sizes = [size for size in inner if size <= node]
    pairs = permutations(_DENSE, 2)
    return [*flat, *((pair, (size, world // size)) for pair in pairs for size in sizes)]


def batches(every: Sequence[Keys], variants: Sequence[Keys]) -> Iterator[CandidateGroup]:
    """Yield the choices in groups that can share a pass."""
    alike: dict[tuple[bool, ...], list[Keys]] = {}
    for keys in every:
        alike.setdefault(_traffic(keys), []).append(keys)
    for lists in alike.values():
        yield _Lists(variants, {"choice": np.arange(len(lists))}, ("choice",), choices=lists)


def _traffic(keys: Keys) -> tuple[bool, ...]:
    """Return which layer groups gather weights, and which send nothing. Even a reduction of no
    bytes would hold up a later gather, which may else be prefetched."""
    lists = [keys.get(names, ()) for names, _ in _KEYS.values()]
    gathers = tuple("fsdp" in names for names in lists)
    return (*gathers, *(names == ("tp",) for names in lists)) if any(gathers) else ()


class _Lists(CandidateGroup):
    """A group whose rows are places among its `choices`."""

    def batch_keys(self, rows: Table) -> Keys:
        chosen, keys = [self.choices[index] for index in rows["choice"]], dict[str, Any]()
        for names, degrees in _KEYS.values():
            if names in chosen[0]:
                keys[names], keys[degrees] = _stacked([(x[names], x[degrees]) for x in chosen])
        return keys

    def row_keys(self, rows: Table, row: int) -> Keys:
        return self.choices[int(rows["choice"][row])]


def written(chosen: Sequence[Keys]) -> dict[str, Array]:
    """Return some choices as a table's columns show them."""
    keys = chosen[0] if chosen else ()
    return {key: np.array([",".join(map(str, x[key])) for x in chosen]) for key in keys}


def _stacked(
    lists: Sequence[tuple[tuple[str, ...], tuple[int, ...]]],
) -> tuple[tuple[str, ...], tuple[Array, ...]]:
    """Return the levels that some of the lists use, and each one's degree in every row."""
    degrees = np.ones((len(_EVERY_ORDER), len(lists)))
    used = set()
    for row, (names, sizes) in enumerate(lists):
        level = -1
        for name, size in zip(names, sizes, strict=True):
            level = _EVERY_ORDER.index(name, level + 1)
            degrees[level, row] = size
            used.add(level)
    return tuple(_EVERY_ORDER[x] for x in sorted(used)), tuple(degrees[sorted(used)])
