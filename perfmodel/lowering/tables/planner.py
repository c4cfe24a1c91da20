"""Cut sparse tables into shards, and assign those to ranks, in the ways that TorchRec can."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError
from perfmodel.lazy import cached_property
from perfmodel.lowering.optimizer import OPTIMIZERS
from perfmodel.models.parts import Table
from perfmodel.operations import DTYPE_BYTES

SENT_COST = 16  # bytes of memory traffic: a 2-byte value, on a link about 8 times slower
_NARROWEST = 32  # columns of a shard; narrower rows waste most of each memory transaction
_ROOMS = (np.inf, 8, 4, 2, 1.5, 1.2, 1.05)  # times the mean bytes on a rank


@dataclass(frozen=True, eq=False)
class TableSet:
    """A model's tables as arrays, with an entry for each kind."""

    tables: tuple[Table, ...]
    optimizer: str

    @cached_property
    def _columns(self) -> dict[str, Array]:
        names = "rows", "width", "pooling", "count", "skew", "pooled"
        found = {name: np.array([getattr(x, name) for x in self.tables], float) for name in names}
        return found | {"value_bytes": np.array([DTYPE_BYTES[x.dtype] for x in self.tables])}

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]


@dataclass(frozen=True, eq=False)
class Cut:
    """Each kind of table in pieces, and what one piece holds and does for a sample."""

    tables: TableSet
    columns: Array
    rows: Array

    @property
    def count(self) -> Array:
        return np.asarray(self.tables["count"] * self.columns * self.rows, int)

    @cached_property
    def width(self) -> Array:
        return np.asarray(self.tables["width"] / self.columns)

    @cached_property
    def height(self) -> Array:
        return np.asarray(self.tables["rows"] / self.rows)

    @cached_property
    def lookups(self) -> Array:
        return np.asarray(self.tables["pooling"] / self.rows)

    @cached_property
    def row_bytes(self) -> Array:
        return np.asarray(self.width * self.tables["value_bytes"])

    @cached_property
    def row_state_bytes(self) -> Array:
        states, row_states, *_ = OPTIMIZERS[self.tables.optimizer]
        return (self.width * states + row_states) * 4

    @cached_property
    def sent(self) -> Array:
        """Values. A piece of some rows pools a partial sum of full width."""
        return np.asarray(self.width * np.where(self.tables["pooled"], 1, self.lookups))

    @cached_property
    def size_bytes(self) -> Array:
        return np.asarray(self.height * (self.row_bytes + self.row_state_bytes))

    @cached_property
    def load(self) -> Array:
        """In bytes of memory traffic: rows read, and values sent."""
        return np.asarray(self.lookups * self.row_bytes + SENT_COST * self.sent)


@dataclass(frozen=True, eq=False)
class Assignment:
    """Pieces on slots. A slot is a rank, or a node whose ranks share each of its pieces by row."""

    cut: Cut
    replicated: Array  # the kinds that every rank holds whole
    slots: int
    node_ranks: int
    # Whole rounds of a kind's pieces go to all slots alike. These are the rest: kind, and slot.
    kinds: Array
    places: Array

    @property
    def ranks(self) -> int:
        return self.slots * self.node_ranks

    @cached_property
    def _everywhere(self) -> Array:
        shared = self.cut.count // self.slots / self.node_ranks
        return np.where(self.replicated, self.cut.count, shared)

    def by_slot(self, each: Array) -> Array:
        """A rank's total in each slot, of something that a piece has."""
        rest = np.bincount(self.places, each[self.kinds], self.slots)
        return np.asarray(rest / self.node_ranks + self._everywhere @ each)


@lru_cache(maxsize=64)
def table_set(tables: tuple[Table, ...], optimizer: str) -> TableSet:
    return TableSet(tables, optimizer)


def assignments(
    tables: TableSet, sharding: str, ranks: int, node: int, batch: float, any_rows: bool = False
) -> list[Assignment]:
    """The plans to choose from. They do not depend on the GPU, and those of `auto` include every
    other sharding's: so neither more memory nor a free choice can make the best one slower."""
    pooled = bool(tables["pooled"].all())
    if sharding == "table_row_wise" and not pooled:
        raise ConfigError("sharding table_row_wise needs pooled lookups; use row_wise, or auto")
    # Reducing a table's gradient moves less than exchanging its vectors, if it has few rows.
    vectors = batch * np.where(tables["pooled"], 1, tables["pooling"]) / ranks
    small = tuple((2 * tables["rows"] <= vectors).tolist())
    none, shares = (False,) * len(small), pooled and ranks >= node and ranks % node == 0
    mixed = "blocks" if any_rows else "mixed"
    ways = {
        "table_wise": [("table_wise", none, 1)],
        "column_wise": [("column_wise", none, 1)],
        "row_wise": [("row_wise", none, 1)],
        "table_row_wise": [(mixed, small, node if shares and ranks > node else 1)],
        "replicated": [("table_wise", (True,) * len(small), 1)],
    }
    ways["auto"] = [(mixed, small, 1), *(way for each in ways.values() for way in each)]
    tried = dict.fromkeys(ways[sharding][: 1 if ranks == 1 else None])
    return [plan for way in tried for plan in _plans(tables, ranks, *way)]


@lru_cache(maxsize=512)
def _plans(
    tables: TableSet, ranks: int, how: str, replicated: tuple[bool, ...], node_ranks: int
) -> list[Assignment]:
    return list(_tightening(tables, how, np.array(replicated), ranks // node_ranks, node_ranks))


def _tightening(
    tables: TableSet, how: str, replicated: Array, slots: int, node_ranks: int
) -> Iterator[Assignment]:
    """The best balance of load, then ever more even shares of the bytes."""
    whole = Cut(tables, *np.ones((2, len(replicated))))
    mean_bytes, fullest = whole.size_bytes @ (whole.count * ~replicated) / slots, np.inf
    for room in _ROOMS:
        if fullest >= (room_bytes := room * max(mean_bytes, 1)):
            plan = _assign(
                _cut(whole, how, replicated, slots, room_bytes),
                replicated,
                slots,
                node_ranks,
                room_bytes,
            )
            fullest = plan.by_slot(plan.cut.size_bytes * ~replicated).max() * node_ranks
            yield plan


def _cut(whole: Cut, how: str, replicated: Array, slots: int, room_bytes: float) -> Cut:
    """`mixed` cuts columns where a table has over half a slot's load. Where even those leave too
    many lookups or bytes, it cuts rows, which lessens them but multiplies what is sent: over
    all slots, or under `blocks` as few as will do."""
    most = np.clip(whole.width // _NARROWEST, 1, slots)
    columns, by_rows = (most if how == "column_wise" else 1 + 0 * most), how == "row_wise"
    if how in ("mixed", "blocks"):
        fair = max(whole.load @ (whole.count * ~replicated) / slots, 1e-30)
        heavy = np.maximum(whole.lookups * whole.row_bytes / fair, whole.size_bytes / room_bytes)
        columns = np.clip(np.ceil(np.maximum(2 * whole.load / fair, 2 * heavy)), 1, most)
        for _ in range(int(most.max())):  # pieces are equally wide
            columns = columns + ((whole.width % columns > 0) & (columns < most))
        if how == "blocks":
            rows = np.clip(np.ceil(2 * heavy / columns), 1, np.maximum(slots // columns, 1))
            return Cut(whole.tables, *(np.where(replicated, 1, each) for each in (columns, rows)))
        by_rows = (heavy > most) | (whole.tables["pooled"] == 0)
    rows = np.where(by_rows & ~replicated, slots, 1)
    return Cut(whole.tables, np.where(by_rows | replicated, 1, columns), rows)


def _assign(
    cut: Cut, replicated: Array, slots: int, node_ranks: int, room_bytes: float
) -> Assignment:
    """The heaviest piece first, to the least loaded slot with room for it, or else the emptiest."""
    rounds, rest = np.divmod(cut.count * ~replicated, slots)
    order = np.lexsort((-cut.size_bytes, -cut.load, -np.floor(2 * cut.size_bytes / room_bytes)))
    kinds = np.repeat(order, rest[order])
    loads, free = np.zeros(slots), np.full(slots, room_bytes - rounds @ cut.size_bytes)
    places = []
    for load, size in zip(cut.load[kinds].tolist(), cut.size_bytes[kinds].tolist(), strict=True):
        if free[slot := loads.argmin()] < size:
            roomy = np.where(free >= size, loads, np.inf).argmin()
            slot = roomy if free[roomy] >= size else free.argmax()
        loads[slot] += load
        free[slot] -= size
        places.append(slot)
    return Assignment(cut, replicated, slots, node_ranks, kinds, np.array(places, int))
