"""What the requests of a load have in common, as a tree of runs of tokens.

A run is a stretch that the same requests share, however many blocks it has. A request is a path of
shared runs from the root, and then a run of its own: its conversation's history, if it has one.
A trace's tree comes from sorting its requests by their hashes and comparing neighbours, as a suffix
tree comes from a suffix array.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self, TypeAlias

import numpy as np

from perfmodel.arrays import Array

ROOT = 0  # the run that has no tokens, and that every path starts from
HASH_BYTES = 8

Path: TypeAlias = list[tuple[int, int]]  # each shared run and its tokens, from the root on


@dataclass(frozen=True, eq=False)
class Prefixes:
    parents: list[int]  # of each run
    ends: list[int]  # the tokens up to each run's end
    last_run: Array  # of each request, among those that it shares
    owner: Array  # of its own run. No two requests with one owner are in flight together
    conversation: Array  # its number, which is what a sticky router sees

    @classmethod
    def of_groups(cls, groups: Array, tokens: Sequence[int], owner: Array | None = None) -> Self:
        """Each request starts with the `tokens` of its group. Unless it has an `owner`, the rest is
        its own, and its group is its conversation."""
        runs = [ROOT] * (len(tokens) + 1), [0, *map(int, tokens)]
        if owner is None:
            return cls(*runs, groups + 1, np.arange(len(groups)), groups)
        return cls(*runs, groups + 1, owner, owner)

    def of(self, rows: slice) -> Self:
        """Return those of some of the requests."""
        each = ("last_run", "owner", "conversation")
        return replace(self, **{name: getattr(self, name)[rows] for name in each})

    def path_to(self, run: int) -> Path:
        parents, ends, path = self.parents, self.ends, []
        while run != ROOT:
            parent = parents[run]
            path.append((run, ends[run] - ends[parent]))
            run = parent
        path.reverse()
        return path

    def repeated_tokens(self) -> int:
        """Return the tokens of shared runs that an earlier request has sent already."""
        seen, distinct = {ROOT}, 0
        for run in np.unique(self.last_run).tolist():
            while run not in seen:
                seen.add(run)
                distinct += self.ends[run] - self.ends[run := self.parents[run]]
        return int(np.array(self.ends)[self.last_run].sum()) - distinct


def from_hashes(
    hashes: Sequence[bytes], inputs: Array, block_tokens: int, conversation: Array | None
) -> Prefixes:
    """Requests are in order of arrival, and share the leading blocks whose hashes are equal."""
    lengths = inputs.tolist()
    order = sorted(np.argsort(inputs, kind="stable").tolist(), key=hashes.__getitem__)
    common = [
        min(_common_blocks(hashes[a], hashes[b]) * block_tokens, lengths[a], lengths[b])
        for a, b in pairwise(order)
    ]
    parents, ends, last_run, stack = [ROOT], [0], [ROOT] * len(order), [ROOT]

    def branch(end: int) -> int:
        parents.append(stack[-1])
        ends.append(end)
        stack.append(len(ends) - 1)
        return stack[-1]

    for request, with_next in zip(order, [*common, 0], strict=True):
        last_run[request] = branch(with_next) if with_next > ends[stack[-1]] else stack[-1]
        while ends[stack[-1]] > with_next:
            closed = stack.pop()
            if ends[stack[-1]] < with_next:  # the next request leaves this run part of the way in
                parents[closed] = branch(with_next)
    if conversation is None:
        conversation = _conversations(parents, ends, last_run, lengths, block_tokens)
    return Prefixes(parents, ends, np.array(last_run), np.arange(len(order)), conversation)


def _common_blocks(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    differing = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (8 * size - differing.bit_length()) // (8 * HASH_BYTES)


def _conversations(
    parents: list[int], ends: list[int], last_run: list[int], lengths: list[int], block_tokens: int
) -> Array:
    """A request is the next turn of an earlier one if it starts with all that one's full blocks."""
    awaited: dict[int, int] = {}  # by the run at which its latest turn ends
    numbers = []
    for request, (last, length) in enumerate(zip(last_run, lengths, strict=True)):
        run = last
        while run != ROOT and run not in awaited:
            run = parents[run]
        numbers.append(awaited.pop(run, request))
        if last != ROOT and length - ends[last] < block_tokens:
            awaited[last] = numbers[-1]
    return np.array(numbers)
