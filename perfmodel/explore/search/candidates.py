"""Candidates as tables: every value of the layout keys that a task leaves out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from perfmodel.arrays import Array
from perfmodel.tasks.case import Case

Table: TypeAlias = dict[str, Array]  # columns of equal length
Keys: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class CandidateGroup:
    """Candidates: each variant, with each row of `bases`, with each of its `vpp` and shard groups.

    The variants differ only in `zero` and `recompute`, and the first recomputes least. So they
    share a lower bound on their time, as they do with any `vpp` and `shard_degree`.
    """

    variants: Sequence[Keys]
    bases: Table = field(default_factory=lambda: {"only": np.ones(1)})
    free: tuple[str, ...] = ()  # the task keys among the columns of `bases`; and these two:
    vpps: Sequence[int] = ()
    shard_degrees: Sequence[int] = ()
    dense: Table | None = None  # the bases without ep and etp; their column `dense` indexes it
    bounded: bool = False  # a lower bound screens its rows
    least_bytes: float = 0.0  # that any of them needs

    def keys(self, rows: Table) -> Table:
        return {key: rows[key] for key in (*self.free, "vpp", "shard_degree") if key in rows}

    def with_vpp(self, rows: Table) -> Table:
        if not self.vpps:
            return rows
        return extended(rows, "vpp", self.vpps, thinner(self.vpps, rows["most_vpp"]))

    def with_shards(self, rows: Table, variant: Keys) -> Table:
        if not (self.shard_degrees and variant["zero"]):
            return rows
        options = self.shard_degrees
        return extended(rows, "shard_degree", options, dividing(options, rows["replicas"]))

    def counts(self, rows: Table, variant: Keys) -> Array:
        """The candidates that each row stands for."""
        each = np.ones(length(rows))
        if self.vpps and "vpp" not in rows:
            each *= rows["vpp_options"]
        if self.shard_degrees and variant["zero"] and "shard_degree" not in rows:
            each *= rows["shard_options"]
        return each


def length(table: Table) -> int:
    return len(next(iter(table.values())))


def taken(table: Table, rows: Array | slice) -> Table:
    return {key: column[rows] for key, column in table.items()}


def extended(table: Table, key: str, options: Sequence[int], allowed: Array) -> Table:
    """Each row, once for each of the options that its row of `allowed` marks."""
    rows, chosen = np.nonzero(allowed)
    return {**taken(table, rows), key: np.array(options, float)[chosen]}


def dividing(options: Sequence[int], values: Array) -> Array:
    """Which options divide each value."""
    distinct, index = np.unique(values, return_inverse=True)
    return np.asarray((distinct[:, None] % np.array(options, float) == 0)[index])


def thinner(vpps: Sequence[int], layers: Array) -> Array:
    """Which values make a stage's largest chunk thinner. The others only add sends."""
    distinct, index = np.unique(layers, return_inverse=True)
    each, vpp = distinct[:, None], np.array(vpps, float)
    return np.asarray(
        ((vpp == 1) | (np.ceil(each / vpp) < np.ceil(each / (vpp - 1).clip(1))))[index]
    )


def left_out(case: Case, key: str) -> bool:
    return key not in case.task.model_fields_set
