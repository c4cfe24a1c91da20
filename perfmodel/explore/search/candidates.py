"""Candidates as tables: every value of the layout keys that a task leaves out.

A candidate is built in three steps, so that a bound can rule out many at once:

- a variant sets the keys that change the list of operations, such as `zero` and `recompute`;
- a base sets the degrees and the micro-batch, which are arrays: a row of a table;
- `vpp` and `shard_degree` come last, since a base's lower bound holds for all their values.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from perfmodel.arrays import Array, collapsed
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import BATCH_ROWS, blocks, broken
from perfmodel.lowering.constraints import Rule
from perfmodel.results.evaluation import Evaluation
from perfmodel.tasks.case import Case

# Columns of equal length. One that differs between a search's points has an axis for them first.
Table: TypeAlias = dict[str, Array]
Keys: TypeAlias = Mapping[str, Any]
Rules: TypeAlias = Callable[[Evaluation[Any]], Iterable[Rule]]

MAX_BASES = 2_000_000  # of one group: up to 1 GB, and about half a minute


class TooManyCandidatesError(ConfigError):
    """A search that is past its stated size."""


@dataclass(frozen=True, eq=False)
class CandidateGroup:
    """The product of some variants, some bases, and each base's `vpp` and shard groups. A base is
    a row of `dense` with one of the rows of `experts` that have its pp, joined a batch at a time.

    The variants differ only in `zero` and `recompute`, and the first recomputes least. So they
    share a lower bound on their time, as they do with any `vpp` and `shard_degree`.
    """

    variants: Sequence[Keys]
    dense: Table = field(default_factory=lambda: {"only": np.ones(1)})
    free: tuple[str, ...] = ()  # the task keys among the columns of a base; and these two:
    vpps: Sequence[int] = ()
    shard_degrees: Sequence[int] = ()
    experts: Table | None = None  # those of a dense row start at its `first_expert`
    illegal: Mapping[str, Table] = field(default_factory=dict)  # left out already, by reason
    bounded: bool = False  # a lower bound screens its rows
    least_bytes: float = 0.0  # that any of them needs
    choices: Sequence[Keys] = ()  # keys that are not numbers, if each row has its own

    @property
    def size(self) -> int:
        """The number of its bases."""
        return (
            length(self.dense) if self.experts is None else int(self.dense["expert_options"].sum())
        )

    def pairs(self) -> Table:
        """Return each base, as its rows of `dense` and `experts`."""
        if self.experts is None:
            return {"dense": np.arange(length(self.dense))}
        dense, expert = _runs(self.dense["first_expert"], self.dense["expert_options"])
        return {"dense": dense, "expert": expert}

    def bases(self, pairs: Table) -> Table:
        rows = taken(self.dense, pairs["dense"])
        if self.experts is None:
            return rows
        del rows["expert_options"], rows["first_expert"]
        return rows | taken(self.experts, pairs["expert"])

    def keys(self, rows: Table) -> Table:
        return {key: rows[key] for key in (*self.free, "vpp", "shard_degree") if key in rows}

    def batch_keys(self, rows: Table) -> Keys:
        """Return the task keys of some rows, as the engine takes them in one pass. A value that
        they share is a plain number, which is quicker."""
        return {key: collapsed(column) for key, column in self.keys(rows).items()}

    def row_keys(self, rows: Table, row: int) -> Keys:
        """Return the task keys of one row, as a file would hold them."""
        return {key: int(column[row]) for key, column in self.keys(rows).items()}

    def with_vpp(self, rows: Table) -> Table:
        if not self.vpps:
            return rows
        return extended(rows, "vpp", self.vpps, thinner(self.vpps, rows["most_vpp"]))

    def with_shards(self, rows: Table, variant: Keys) -> Table:
        if not (self.shard_degrees and variant["zero"]):
            return rows
        return with_divisors(rows, "shard_degree", self.shard_degrees, rows["replicas"])

    def counts(self, rows: Table, variant: Keys) -> Array:
        """Return the candidates that each row stands for."""
        counts = np.ones(length(rows)) * rows.get("expert_options", 1)
        if self.vpps and "vpp" not in rows:
            counts *= rows["vpp_options"]
        if self.shard_degrees and variant["zero"] and "shard_degree" not in rows:
            counts *= rows["shard_options"]
        return counts

    def count(self, rows: Table) -> int:
        """Return the number of candidates that some rows stand for, in all the variants."""
        by_zero = {variant.get("zero"): variant for variant in self.variants}
        sums = {zero: int(self.counts(rows, keys).sum()) for zero, keys in by_zero.items()}
        return sum(sums[variant.get("zero")] for variant in self.variants)


def check_size(bases: float) -> None:
    if bases > MAX_BASES:
        raise TooManyCandidatesError(
            f"the search has {bases:,.0f} combinations of tp, cp, pp, ep, etp and micro_batch, "
            f"past {MAX_BASES:,}; give some of them in the task, such as micro_batch 1 and etp 1"
        )


def screened(
    case: Case, keys: Table, count: int, unchosen: Sequence[str], rules: Rules
) -> tuple[Array, dict[str, Array]]:
    """Return a mask of the rows that keep every rule which no `unchosen` key bears on, and masks
    of the others by reason. Those keys get an axis of their own, so a rule that reads one has two
    dimensions."""
    probes = {key: np.array([[1.0], [2.0 + index]]) for index, key in enumerate(unchosen)}
    legal, faults = np.ones(count, bool), dict[str, Array]()
    for (cut,) in blocks([count], 4 * BATCH_ROWS):
        applied = rules(case.having(taken(keys, cut) | probes).evaluation)
        legal[cut], reasons = broken(rule for rule in applied if np.ndim(rule.holds) < 2)
        for reason, rows in reasons:
            faults.setdefault(reason, np.zeros(count, bool))[cut] |= rows
    return legal, faults


def length(table: Table) -> int:
    return int(next(iter(table.values())).shape[-1])


def taken(table: Table, rows: Any) -> Table:
    return {key: x[rows] if x.ndim == 1 else x[:, rows] for key, x in table.items()}


def joined(tables: Sequence[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    return {key: np.concatenate([table[key] for table in tables], axis=-1) for key in tables[0]}


def extended(table: Table, key: str, options: Sequence[int], allowed: Array) -> Table:
    """Repeat each row for each of the options that its row of `allowed` marks."""
    rows, chosen = np.nonzero(allowed)
    return {**taken(table, rows), key: np.array(options, float)[chosen]}


def with_divisors(table: Table, key: str, options: Sequence[int], values: Array) -> Table:
    """Repeat each row for each of the options that divide its value. A row with none, as a given
    key may leave, stays in with the first, for the rules to say why."""
    allowed, index = _dividing(options, values)
    sizes = allowed.sum(axis=1)
    rows, places = _runs((np.cumsum(sizes) - sizes)[index], sizes[index])
    return {**taken(table, rows), key: np.array(options, float)[allowed.nonzero()[1][places]]}


def count_divisors(options: Sequence[int], values: Array) -> Array:
    allowed, index = _dividing(options, values)
    return np.asarray(allowed.sum(axis=1)[index])


def _dividing(options: Sequence[int], values: Array) -> tuple[Array, Array]:
    """Return which options divide each distinct value, and each value's place among those."""
    distinct, index = np.unique(values, return_inverse=True)
    allowed = distinct[:, None] % np.array(options, float) == 0
    allowed[:, 0] |= ~allowed.any(axis=1)
    return allowed, index


def _runs(starts: Array, sizes: Array) -> tuple[Array, Array]:
    """Lay runs of consecutive numbers end to end; return each one's run, and the number."""
    runs = np.arange(len(sizes)).repeat(sizes)
    return runs, np.arange(len(runs)) + (starts - (np.cumsum(sizes) - sizes))[runs]


def thinner(vpps: Sequence[int], layers: Array) -> Array:
    """Mark each vpp that makes a stage's largest chunk thinner. The others only add sends."""
    distinct, index = np.unique(layers, return_inverse=True)
    depth, vpp = distinct[:, None], np.array(vpps, float)
    return np.asarray(
        ((vpp == 1) | (np.ceil(depth / vpp) < np.ceil(depth / (vpp - 1).clip(1))))[index]
    )


def left_out(case: Case, key: str) -> bool:
    given = case.task.model_fields_set
    return key not in given and not (key == "micro_batch" and "max_num_tokens" in given)
