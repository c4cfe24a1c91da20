"""Lookups: in a dense word table, and in a recommender's sparse tables."""

from dataclasses import replace

from perfmodel.arrays import exp, maximum, minimum, some, total
from perfmodel.lowering.layer import LoweredLayer
from perfmodel.lowering.options import Gradients, Options
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.lowering.table_planner import TableShards
from perfmodel.models.parts import Embedding, Table
from perfmodel.operations import DTYPE_BYTES, Collective, Lookup, MemoryPass
from perfmodel.parallel.layout import Plan, split
from perfmodel.program import Run, Step

_INDEX_BYTES = 8


@lower.register
def _embedding(part: Embedding, context: Context) -> LoweredPart:
    width = DTYPE_BYTES[context.format.stored]
    row_bytes = part.width * width
    size = context.tokens * row_bytes
    params = part.params * (context.share if part.split else 1.0)
    return LoweredPart(
        [Run(Lookup("lookup", size, size, row_bytes))],
        [Run(Lookup("lookup gradient", size, size, row_bytes, update=True))],
        params=params,
        stored_bytes=params * width,
    )


def lower_tables(
    tables: tuple[Table, ...], held: TableShards, plan: Plan, options: Options, gradients: Gradients
) -> LoweredLayer:
    """Each rank looks up its tables for the whole batch, and sends each sample to its owner."""
    batch, ranks, width = plan.micro_batch, plan.mp.size, options.activation_bytes
    looked_up, pooled = held.looked_up_bytes * batch, held.pooled * batch * width
    received = sum(table.count * table.width for table in tables) * batch / ranks * width
    lookups = sum(table.count * table.pooling for table in tables)
    row_bytes = sum(t.count * t.pooling * t.width * DTYPE_BYTES[t.dtype] for t in tables) / lookups
    distinct = total(t.count * t.rows * (1 - exp(-batch * t.pooling / t.rows)) for t in tables)
    distinct = minimum(distinct / (batch * lookups), 1)

    # Only a fused library pools straight into the activations' type and the exchange's buffer.
    fused = options.fusion == "epilogue"
    widening = 1.0 if fused else max(DTYPE_BYTES[tables[0].dtype] / width, 1)
    written = maximum(pooled * held.node_ranks, received) * widening
    other = written + held.lookups * batch * _INDEX_BYTES
    state = 2 * looked_up * distinct * (held.state_bytes / held.weight_bytes)
    forward: list[Step] = [Run(Lookup("lookup", looked_up, other, row_bytes, False, distinct))]
    backward: list[Step] = []
    moved = (written + written / widening) * (widening > 1) + 2 * (pooled + received) * (ranks > 1)
    if not fused and some(moved):
        forward.append(Run(MemoryPass("arrange vectors", moved, kernels=2)))
        backward.append(forward[-1])

    policy, (inside, across) = options.policy, split(plan.mp, held.node_ranks)
    if some(held.node_ranks > 1):
        partial = pooled * held.node_ranks
        forward.append(
            Run(Collective("add partial sums", "reduce_scatter", "emb", inside, partial))
        )
        backward.append(Run(Collective("share gradients", "all_gather", "emb", inside, partial)))
    # Replicas of the tables add up the rows that they touched before they apply them.
    for strategy, group in plan.levels:
        if strategy == "ddp":
            touched = minimum(looked_up * group.size, held.weight_bytes)
            size = policy.table_gradient_bytes(touched, looked_up)
            backward += policy.blocking(
                Collective("table gradients", "all_reduce", "dp", group, size)
            )
    backward.append(
        Run(Lookup("update tables", looked_up, other + state, row_bytes, True, distinct))
    )

    sent = pooled * widening if options.conventions.sends_table_dtype else pooled
    sent, peers = policy.exchange_bytes(sent, looked_up / ranks), replace(plan.mp, axes=across.axes)
    send = Collective("embedding exchange", "all_to_all", "emb", peers, sent)
    return LoweredLayer(
        forward,
        backward if gradients.weights else [],
        saved_bytes=received,
        widest_bytes=written + held.replicated_params * width * (gradients.weights & (ranks > 1)),
        sends=[send] if some(ranks > 1) else [],
    )
