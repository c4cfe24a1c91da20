"""Models, or systems, that differ only in their numbers: one pass prices a stack of them.

Each config has an outline: its structure, and a list of its numbers. Configs of one structure are
the members of a stack, which is one config with an array wherever their numbers differ. A side of
a stack is an axis of the sweep along which its members differ.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from perfmodel.arrays import Array, Mask, Num, collapsed
from perfmodel.costs.base import CostModel
from perfmodel.errors import ConfigError
from perfmodel.explore.sweep import stacked_models, stacked_systems
from perfmodel.explore.sweep.space import ConfigVariant, SweptKey
from perfmodel.lowering.data_parallel import POLICIES, CommPolicy
from perfmodel.models.parts import Embedding
from perfmodel.models.structure import Model
from perfmodel.tasks.case import Case
from perfmodel.tasks.rl.config import RLTask
from perfmodel.tasks.serving.config import ServingTask

StackKind: TypeAlias = Literal["model", "system"]
Places: TypeAlias = Mapping[str, Any]  # of each row, along each of a stack's sides

SIDE = "#"  # begins the path of a key that holds places
_OUTLINES: dict[str, Callable[[Any], tuple[Hashable, list[float]] | None]] = {
    "model": stacked_models.outline,
    "system": stacked_systems.outline,
}


class Member(NamedTuple):
    variant: ConfigVariant
    numbers: Sequence[float] = ()


@dataclass(frozen=True, eq=False)
class Stack:
    """Configs of one structure. They lie in a box, which may have holes, so a number that follows
    one side alone, as a width does, has no other dimension."""

    kind: StackKind
    members: Sequence[Member]

    def __len__(self) -> int:
        return len(self.members)

    @cached_property
    def held(self) -> list[dict[int, int]]:
        """Each member's offset along each axis that it was loaded for."""
        return [{x.axis: x.offsets.item() for x in m.variant.held} for m in self.members]

    @cached_property
    def _sides(self) -> dict[int, tuple[Array, Array]]:
        """The offsets that the members have along each axis, and each member's place among them."""
        along = {axis: [held[axis] for held in self.held] for axis in self.held[0]}
        sides = {axis: np.unique(x, return_inverse=True) for axis, x in along.items()}
        return {axis: side for axis, side in sides.items() if len(side[0]) > 1}

    @cached_property
    def variant(self) -> ConfigVariant:
        """The first member, with a key for each side."""
        first = self.members[0].variant
        if len(self) == 1:
            return first
        sides = (
            SweptKey("", self.kind, f"{SIDE}{axis}", axis, np.arange(len(offsets)), offsets)
            for axis, (offsets, _) in self._sides.items()
        )
        held = tuple(key for key in first.held if key.axis not in self._sides)
        return ConfigVariant(first.config, held, (*first.axes, *sides))

    @cached_property
    def _box(self) -> Array:
        """The member in each cell, or -1."""
        box = np.full([len(offsets) for offsets, _ in self._sides.values()], -1)
        box[tuple(places for _, places in self._sides.values())] = np.arange(len(self))
        return box

    @cached_property
    def _tables(self) -> list[Num]:
        """Each number over the box, with a length of 1 along any side that it does not follow."""
        listed = np.array([member.numbers for member in self.members], float)
        missing = np.isnan(listed)
        varies = ((listed != listed[0]) & ~missing.all(axis=0)).any(axis=0)
        numbers = np.where(self._box >= 0, listed.T[varies][:, self._box], np.nan)
        tables: list[Num] = list(self.members[0].numbers)
        for index, table in zip(varies.nonzero()[0], numbers, strict=True):
            # A rate that some lack is NaN in earnest; any other NaN is a hole.
            tables[index] = table if missing[:, index].any() else _least(table, listed[0, index])
        return tables

    def _cell(self, places: Places) -> tuple[Any, ...]:
        return tuple(np.asarray(places[f"{SIDE}{axis}"], int) for axis in self._sides)

    def holds(self, places: Places) -> Mask:
        """Mark the rows that are not holes."""
        if len(self) == 1 or len(self) == self._box.size:
            return True
        return np.asarray(self._box[self._cell(places)] >= 0)

    def _numbers(self, cell: Sequence[Array]) -> Iterator[Num]:
        for table in self._tables:
            if not isinstance(table, np.ndarray):
                yield table
                continue
            at = tuple(x if length > 1 else 0 for x, length in zip(cell, table.shape, strict=True))
            yield collapsed(table[at])

    def put_in(self, case: Case, places: Places) -> Case:
        """Return the case of the first member, with arrays of all the members' numbers."""
        if len(self) == 1:
            return case
        numbers = self._numbers(cell := self._cell(places))
        if self.kind == "model":
            return replace(case, model=stacked_models.resized(case.model, list(numbers)))
        systems, place = [x.variant.config for x in self.members], np.maximum(self._box[cell], 0)
        system, constants = stacked_systems.stacked(systems, place, numbers, case.constants)
        return replace(case, system=system, constants=constants)

    def split(self, question: Callable[[Any], Hashable]) -> list["Stack"]:
        """Return a stack for each answer that the members' configs give."""
        return _grouped(self.kind, ((question(x.variant.config), x) for x in self.members))

    def singles(self) -> list["Stack"]:
        return [Stack(self.kind, [member]) for member in self.members]


def _least(table: Array, spare: float) -> Array:
    """Drop the sides along which a table does not change, and put `spare` in its holes."""
    for side in range(table.ndim):
        most = np.fmax.reduce(table, side, keepdims=True)
        if not (table < most).any():
            table = most
    return np.where(np.isnan(table), spare, table)


def _grouped(kind: StackKind, members: Iterable[tuple[Hashable, Member]]) -> list[Stack]:
    groups: dict[Hashable, list[Member]] = {}
    for key, member in members:
        groups.setdefault(key, []).append(member)
    return [Stack(kind, alike) for alike in groups.values()]


def stacks(kind: StackKind, variants: Sequence[ConfigVariant]) -> list[Stack]:
    """Group configs by their structure. One that was refused is a stack of one."""

    def keyed(variant: ConfigVariant) -> tuple[Hashable, Member]:
        if variant.reason or len(variants) == 1 or not (outline := _OUTLINES[kind](variant.config)):
            return variant, Member(variant)
        rates = tuple((key.key, key.offsets.tobytes()) for key in variant.axes)
        return (outline[0], rates), Member(variant, outline[1])

    return _grouped(kind, map(keyed, variants))


def pairs(models: Sequence[Stack], systems: Sequence[Stack]) -> Iterator[tuple[Stack, Stack]]:
    """Yield the pairs that share a point: all, unless a model's and a system's keys are zipped."""
    tied = sorted(set.intersection(*(set(stack.held[0]) for stack in (*models, *systems))))

    def places(stack: Stack) -> set[tuple[int, ...]]:
        return {tuple(held[axis] for axis in tied) for held in stack.held}

    at: dict[tuple[int, ...], list[Stack]] = {}
    for system in systems:
        for place in places(system):
            at.setdefault(place, []).append(system)
    for model in models:
        beside = dict.fromkeys(x for place in sorted(places(model)) for x in at.get(place, ()))
        yield from ((model, system) for system in beside)


def can_stack(case: Case) -> bool:
    """Return False where a word table may be planned, or a user's code may need plain numbers."""
    has_words = any(isinstance(x, Embedding) for layer in case.model.layers for x in layer.core)
    if not case.batchable or (has_words and getattr(case.task, "has_strategies", False)):
        return False
    if case.cost_model.framework or stacked_models.has_own_lowerings():
        return False
    try:
        return POLICIES[case.evaluation.conventions.data_parallel.comm_policy] is CommPolicy
    except ConfigError:
        return False


def shared_by_models(case: Case) -> Callable[[Model], Hashable] | None:
    """Return what the models of a stack must share for a task, besides their structure."""
    task = case.task
    if isinstance(task, RLTask):  # it stacks none
        return None
    if isinstance(task, ServingTask):
        if task.weights == "int4" and case.model.has_experts:  # sizes decide what it spares
            return id
        return (lambda model: model.max_positions) if task.length_spread else None
    if task.pp_layers is not None or task.freeze_layers or task.min_frozen_layer is not None:
        return lambda model: tuple(block.repeat for block in model.blocks)
    return None


def runs_users_costs(case: Case) -> bool:
    """Return whether a user's code prices the case. It may read anything of a GPU."""
    return type(case.cost_model) is not CostModel or case.cost_model.kernels is not None
