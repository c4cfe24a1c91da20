"""Sparse embedding tables: spread them over the ranks, and work out the slowest rank's share."""

import heapq
import math
from dataclasses import astuple, dataclass
from functools import lru_cache

import numpy as np

from perfmodel.arrays import Num, exp, minimum, some, total
from perfmodel.models.parts import Table
from perfmodel.operations import DTYPE_BYTES, Collective, Lookup
from perfmodel.parallel.layout import Plan
from perfmodel.tasks.placement import Placed, blocking
from perfmodel.tasks.recipe import Recipe, Tuning
from perfmodel.tasks.schedule import Run, Step
from perfmodel.tasks.traffic import OPTIMIZERS

_NARROWEST = 32  # columns of a shard; narrower rows waste most of each memory transaction
_TABLE_MEMORY = 0.85  # of a GPU that a plan fills; TorchRec's planner reserves 15% too
_INDEX_BYTES = 8


@dataclass(frozen=True)
class Holding:
    """The most that any rank has of each thing. Traffic is per sample of the whole batch."""

    looked_up_bytes: Num = 0.0
    lookups: Num = 0.0
    pooled: Num = 0.0  # elements that it sends to the sample's owner
    weight_bytes: Num = 0.0
    state_bytes: Num = 0.0
    replicated_params: Num = 0.0  # in tables that every rank holds, and trains as dense weights


def _shard(table: Table, optimizer: str, columns: int = 1, rows: int = 1) -> Holding:
    """One piece of a table cut both ways. Each row piece pools a partial sum of full width."""
    width, height = table.width / columns, table.rows / rows
    states, row_states = OPTIMIZERS[optimizer]
    element = DTYPE_BYTES[table.dtype]
    return Holding(
        table.pooling / rows * width * element,
        table.pooling / rows,
        width,
        height * width * element,
        height * (width * states + row_states) * 4,
    )


def _cuts(table: Table, sharding: str, ranks: int, excess: float) -> tuple[int, int]:
    """Column and row pieces of a table that is `excess` times what a piece should be."""
    most_columns = min(max(table.width // _NARROWEST, 1), ranks)
    if sharding == "row_wise":
        return 1, ranks
    if sharding == "column_wise":
        return most_columns, 1
    if sharding == "table_wise":
        return 1, 1
    columns = min(most_columns, math.ceil(excess))
    return columns, min(math.ceil(excess / columns), max(ranks // columns, 1))


@lru_cache(maxsize=4096)
def plan_tables(
    tables: tuple[Table, ...], sharding: str, optimizer: str, ranks: int, batch: float, room: float
) -> Holding:
    """Deal the tables' pieces to the least loaded rank that has `room` bytes for them."""
    local = np.zeros(6)
    spread = []
    for table in tables:
        whole = np.array(astuple(_shard(table, optimizer)))
        # Reducing a table's gradient moves less than exchanging its vectors, if it has few rows.
        if sharding == "replicated" or (sharding == "auto" and 2 * table.rows <= batch / ranks):
            own = whole * (1 / ranks, 1 / ranks, 0, 1, 1, 0)
            own[5] = table.rows * table.width
            local += table.count * own
        else:
            spread.append((table, whole))
    fair_load = sum(table.count * _load(whole) for table, whole in spread) / ranks
    pieces = []
    for table, whole in spread:
        excess = max(_load(whole) / fair_load, 2 * (whole[3] + whole[4]) / room)
        columns, rows = _cuts(table, sharding, ranks, excess)
        piece = np.array(astuple(_shard(table, optimizer, columns, rows)))
        pieces.append((piece, table.count * columns * rows))
    return Holding(*(local + _deal(pieces, ranks, room)).tolist())


def _load(piece: np.ndarray) -> float:
    """Bytes that a piece moves per sample: rows read, and pooled values sent in fp32."""
    return float(piece[0] + 4 * piece[2])


def _deal(pieces: list[tuple[np.ndarray, int]], ranks: int, room: float) -> np.ndarray:
    """The worst rank's totals. Whole rounds go to all ranks alike; the rest go greedily."""
    common = sum((piece * (count // ranks) for piece, count in pieces), np.zeros(6))
    rest = [piece for piece, count in pieces for _ in range(count % ranks)]
    held = np.tile(common, (max(min(ranks, len(rest)), 1), 1))
    queue = [(0.0, 0.0, rank) for rank in range(len(held))]
    for piece in sorted(rest, key=lambda piece: (-_load(piece), -piece[3])):
        size = piece[3] + piece[4]
        full = []
        while queue and queue[0][1] + size + common[3] + common[4] > room:
            full.append(heapq.heappop(queue))
        if queue:
            load, used, rank = heapq.heappop(queue)
        else:  # it fits nowhere, so the emptiest rank takes it
            load, used, rank = full.pop(min(range(len(full)), key=lambda i: full[i][1]))
        held[rank] += piece
        for entry in (*full, (load + _load(piece), used + size, rank)):
            heapq.heappush(queue, entry)
    worst = held.max(axis=0)
    worst[3:5] = held[np.argmax(held[:, 3] + held[:, 4]), 3:5]
    return np.asarray(worst)


def hold(
    tables: tuple[Table, ...], plan: Plan, recipe: Recipe, how: tuple[str, str], memory_bytes: Num
) -> Holding:
    """`plan_tables` once for each distinct case of a batch. `how` is sharding and optimizer."""
    sharding, optimizer = how
    ranks = plan.mp.size
    if recipe.conventions.shards == "fractional":
        whole = sum(table.count * np.array(astuple(_shard(table, optimizer))) for table in tables)
        return Holding(*(value / ranks for value in np.asarray(whole).tolist()))
    keys = np.broadcast_arrays(ranks, plan.micro_batch, memory_bytes * _TABLE_MEMORY)
    cases, index = np.unique(np.stack(keys, -1).reshape(-1, 3), axis=0, return_inverse=True)
    found = np.array(
        [
            astuple(plan_tables(tables, sharding, optimizer, max(int(n), 1), batch, room))
            for n, batch, room in cases.tolist()
        ]
    )
    if keys[0].ndim == 0:
        return Holding(*found[0].tolist())
    return Holding(*(column[index.reshape(keys[0].shape)] for column in found.T))


def place_tables(
    tables: tuple[Table, ...], held: Holding, plan: Plan, recipe: Recipe, tuning: Tuning
) -> Placed:
    """Each rank looks up its tables for the whole batch, and sends each sample to its owner."""
    batch, ranks = plan.micro_batch, plan.mp.size
    looked_up = held.looked_up_bytes * batch
    pooled = held.pooled * batch * recipe.activation_bytes
    outputs = sum(table.count * table.width for table in tables) * recipe.activation_bytes
    lookups = sum(table.count * table.pooling for table in tables)
    row_bytes = sum(t.count * t.pooling * t.width * DTYPE_BYTES[t.dtype] for t in tables) / lookups
    distinct = total(t.count * t.rows * (1 - exp(-batch * t.pooling / t.rows)) for t in tables)
    distinct = minimum(distinct / (batch * lookups), 1)

    other = pooled + held.lookups * batch * _INDEX_BYTES
    state = 2 * looked_up * distinct * (held.state_bytes / held.weight_bytes)
    forward: list[Step] = [Run(Lookup("lookup", looked_up, other, row_bytes, False, distinct))]
    update = Run(Lookup("update tables", looked_up, other + state, row_bytes, True, distinct))
    sent = 2 * looked_up / ranks if recipe.conventions.sparse_embeddings else pooled
    send = Collective("embedding exchange", "all_to_all", "emb", plan.mp, sent)
    # Replicas of the tables add up the rows that they touched before they apply them.
    backward: list[Step] = []
    for strategy, group in plan.levels:
        if strategy == "ddp":
            rows = Collective("table gradients", "all_reduce", "dp", group, looked_up)
            backward += blocking(rows, recipe)
    return Placed(
        forward,
        [*backward, update] if tuning.weights else [],
        kept_bytes=outputs * batch / ranks,
        widest_bytes=pooled * (ranks > 1),
        sends=[send] if some(ranks > 1) else [],
    )
