"""Assign sparse tables to ranks, and work out the slowest rank's share."""

import heapq
import math
from dataclasses import astuple, dataclass, replace
from functools import lru_cache

import numpy as np

from perfmodel.arrays import Array, Num, clip, scalar
from perfmodel.lowering.optimizer import OPTIMIZERS
from perfmodel.lowering.options import Options
from perfmodel.models.parts import Table
from perfmodel.operations import DTYPE_BYTES
from perfmodel.parallel.layout import Plan

_NARROWEST = 32  # columns of a shard; narrower rows waste most of each memory transaction
_TABLE_MEMORY = 0.85  # of a GPU that a plan fills; TorchRec's planner reserves 15% too
_LEAST_RESERVE = 7 * 2**30  # bytes, for the runtime and the dense layers, which do not shrink
_ROOMS = (math.inf, 16, 8, 4, 3, 2, 1.5, 1.2, 1.05)  # times the mean bytes on a rank
# Places in a piece, which is an array of a TableShards's first six fields.
_READ, _SENT, _STORED, _REPLICATED = 0, 2, slice(3, 5), 5
_SENT_COST = 16  # a 2-byte value, on a link about 8 times slower than memory


@dataclass(frozen=True)
class TableShards:
    """The most that any rank has of each thing. Traffic is per sample of the whole batch."""

    looked_up_bytes: Num = 0.0
    lookups: Num = 0.0
    pooled: Num = 0.0  # elements that it sends to the sample's owner
    weight_bytes: Num = 0.0
    state_bytes: Num = 0.0
    replicated_params: Num = 0.0  # that a step touches, in tables that every rank holds
    node_ranks: Num = 1.0  # that shard a node's tables by row, and add up their partial sums


def _shard(table: Table, optimizer: str, columns: int = 1, rows: int = 1) -> Array:
    """One piece of a table cut both ways, as the first fields of TableShards. Each row piece
    pools a partial sum of full width."""
    width, height, lookups = table.width / columns, table.rows / rows, table.pooling / rows
    states, row_states, *_ = OPTIMIZERS[optimizer]
    row_bytes, state_bytes = width * DTYPE_BYTES[table.dtype], (width * states + row_states) * 4
    return np.array(
        [lookups * row_bytes, lookups, width, height * row_bytes, height * state_bytes, 0]
    )


def _pieces(
    table: Table, sharding: str, ranks: int, excess: float, heavy: float
) -> tuple[int, int]:
    """Column and row pieces of a table whose load is `excess` times a rank's fair share, and whose
    lookups or size alone are `heavy` times it. A row cut lessens those but not what is sent."""
    most_columns = min(max(table.width // _NARROWEST, 1), ranks)
    if sharding == "row_wise":
        return 1, ranks
    if sharding == "column_wise":
        return most_columns, 1
    if sharding == "table_wise":
        return 1, 1
    columns = min(most_columns, math.ceil(max(excess, heavy)))
    return columns, min(math.ceil(heavy / columns), max(ranks // columns, 1))


def best_plan(
    tables: tuple[Table, ...],
    how: tuple[str, str],
    ranks: int,
    node: int,
    batch: float,
    room: float,
) -> TableShards:
    """The lightest that fits, of plans for rooms that do not depend on the GPU: so a larger memory
    only adds to the choice. If none fits, the smallest."""
    mean = sum(table.count * _size(_shard(table, how[1])) for table in tables) / ranks
    plans = [plan_tables(tables, how, ranks, node, batch, mean * each) for each in _ROOMS]

    def cost(plan: TableShards) -> tuple[Num, Num]:
        sent = plan.pooled * (_SENT_COST + plan.node_ranks - 1)
        return max(scalar(plan.weight_bytes + plan.state_bytes), room), plan.looked_up_bytes + sent

    return min(plans, key=cost)


@lru_cache(maxsize=4096)
def plan_tables(
    tables: tuple[Table, ...],
    how: tuple[str, str],
    ranks: int,
    node: int,
    batch: float,
    room: float,
) -> TableShards:
    """Assign the tables' pieces to the least loaded rank that has `room` bytes for them. `how` is
    the sharding and the optimizer."""
    sharding, optimizer = how
    automatic = sharding in ("auto", "table_row_wise")
    local = np.zeros(6)
    spread = []
    for table in tables:
        whole = _shard(table, optimizer)
        # Reducing a table's gradient moves less than exchanging its vectors, if it has few rows.
        if sharding == "replicated" or (automatic and 2 * table.rows <= batch / ranks):
            own = whole * (1 / ranks, 1 / ranks, 0, 1, 1, 0)
            own[_REPLICATED] = min(table.rows, batch * table.pooling) * table.width
            local += table.count * own
        else:
            spread.append((table, whole))
    # With more ranks than tables, whole nodes share a table, so that all their NICs send it.
    scarce = sharding == "auto" and sum(table.count for table, _ in spread) < ranks
    shares = (scarce or sharding == "table_row_wise") and ranks > node and ranks % node == 0
    node_ranks = node if shares else 1
    ranks, room = ranks // node_ranks, room * node_ranks
    fair_load = sum(table.count * _load(whole) for table, whole in spread) / ranks
    pieces = []
    for table, whole in spread:
        heavy = max(whole[_READ] / fair_load, 2 * _size(whole) / room)
        columns, rows = _pieces(table, sharding, ranks, 2 * _load(whole) / fair_load, heavy)
        piece = _shard(table, optimizer, columns, rows)
        pieces.append((piece, table.count * columns * rows))
    worst = local + _assign(pieces, ranks, room) / node_ranks
    return replace(TableShards(*worst.tolist()), node_ranks=node_ranks)


def _size(piece: Array) -> float:
    return float(piece[_STORED].sum())


def _load(piece: Array) -> float:
    """What a piece costs per sample, in bytes of memory traffic: rows read and values sent."""
    return float(piece[_READ] + _SENT_COST * piece[_SENT])


def _assign(pieces: list[tuple[Array, int]], ranks: int, room: float) -> Array:
    """The worst rank's totals. Whole rounds go to all ranks alike; the rest go greedily."""
    common = sum((piece * (count // ranks) for piece, count in pieces), np.zeros(6))
    rest = [piece for piece, count in pieces for _ in range(count % ranks)]
    held = np.tile(common, (max(min(ranks, len(rest)), 1), 1))
    queue = [(0.0, 0.0, rank) for rank in range(len(held))]
    for piece in sorted(rest, key=lambda piece: (-_load(piece), -_size(piece))):
        size = _size(piece)
        full = []
        while queue and queue[0][1] + size + _size(common) > room:
            full.append(heapq.heappop(queue))
        if queue:
            load, used, rank = heapq.heappop(queue)
        else:  # it fits nowhere, so the emptiest rank takes it
            load, used, rank = full.pop(min(range(len(full)), key=lambda i: full[i][1]))
        held[rank] += piece
        for entry in (*full, (load + _load(piece), used + size, rank)):
            heapq.heappush(queue, entry)
    worst = held.max(axis=0)
    worst[_STORED] = max(held, key=_size)[_STORED]
    return np.asarray(worst)


def table_shards(tables: tuple[Table, ...], plan: Plan, options: Options) -> TableShards:
    """`plan_tables`, once for each distinct case of a batch."""
    ranks, system = plan.mp.size, options.policy.system
    how = options.table_sharding, options.table_optimizer
    if options.conventions.shards == "fractional":
        whole = np.sum([table.count * _shard(table, how[1]) for table in tables], axis=0)
        return TableShards(*(value / ranks for value in whole.tolist()))
    capacity = system.gpu.memory_bytes
    room = clip(capacity - _LEAST_RESERVE, capacity / 2, capacity * _TABLE_MEMORY)
    keys = np.broadcast_arrays(ranks, system.node_ranks, plan.micro_batch, room)
    cases, index = np.unique(np.stack(keys, -1).reshape(-1, 4), axis=0, return_inverse=True)
    found = np.array(
        [
            astuple(best_plan(tables, how, int(ranks), int(node), batch, room))
            for ranks, node, batch, room in cases.tolist()
        ]
    )
    if keys[0].ndim == 0:
        return TableShards(*found[0].tolist())
    return TableShards(*(column[index.reshape(keys[0].shape)] for column in found.T))
