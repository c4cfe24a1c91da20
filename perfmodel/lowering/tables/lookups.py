"""A rank's work on its shards of the tables, and the traffic to and from them."""

from dataclasses import replace

from perfmodel.arrays import Num, clip, maximum, minimum, some, where
from perfmodel.lowering.lowered import LayerTensors, LoweredLayer, PartBackward
from perfmodel.lowering.options import Gradients, Options
from perfmodel.lowering.tables.shards import TableShards
from perfmodel.models.parts import Table
from perfmodel.operations import DTYPE_BYTES, Collective, Lookup, MemoryPass, Offload
from perfmodel.parallel.layout import Plan, split
from perfmodel.program import Run, Step, present

_ID_BYTES = 8
# In FBGEMM's codecs: 8 bytes of scales for 32 values of 8 bits, and one for 32 of 4.
_EXCHANGE_BYTES = DTYPE_BYTES | {"fp8": 1.25, "int8": 1.25, "mx4": 0.53125}


def lower_tables(
    tables: tuple[Table, ...], held: TableShards, plan: Plan, options: Options, gradients: Gradients
) -> LoweredLayer:
    """Each rank looks up its tables for the whole batch, and sends each sample to its owner."""
    batch, ranks, width = plan.micro_batch, plan.mp.size, options.activation_bytes
    looked_up, pooled = held.looked_up_bytes * batch, held.sent * batch * width
    received = sum(x.count * x.vectors * x.width for x in tables) * batch / ranks * width
    lookups = sum(table.count * table.pooling for table in tables)
    row_bytes = sum(t.count * t.pooling * t.width * DTYPE_BYTES[t.dtype] for t in tables) / lookups
    distinct = held.gathered_bytes / held.looked_up_bytes

    # Only a fused library pools straight into the activations' type and the exchange's buffer.
    rules, fused = options.conventions, options.kernels.fusion == "epilogue"
    widening = 1.0 if fused else max(DTYPE_BYTES[tables[0].dtype] / width, 1)
    written = maximum(pooled * held.node_ranks, received) * widening
    moved = (written + written / widening) * (widening > 1) + 2 * (pooled + received) * (ranks > 1)
    sent, partial = pooled * (widening if rules.tables.sends_table_dtype else 1), pooled
    if (
        dtype := options.tables.exchange_dtype
    ):  # the lookup writes that type, and the receiver widens it
        narrowing = _EXCHANGE_BYTES[dtype] / width
        sent = partial = pooled * narrowing
        written = where(ranks > 1, minimum(written, sent * held.node_ranks), written)
        moved = where(ranks > 1, minimum(moved, received * (1 + narrowing)), moved)
    other = written + held.lookups * batch * _ID_BYTES
    lookup = Lookup("lookup", looked_up, other, row_bytes, False, distinct)
    fetch, write_back = _host_copies(held, batch)
    forward: list[Step] = [*fetch, Run(lookup)]
    backward: list[Step] = []
    if not fused and some(moved):
        forward.append(Run(MemoryPass("arrange vectors", moved, kernels=2)))
        backward.append(forward[-1])

    inside, across = split(plan.mp, held.node_ranks)
    if some(held.node_ranks > 1):
        partial = partial * held.node_ranks
        forward.append(
            Run(Collective("add partial sums", "reduce_scatter", "emb", inside, partial))
        )
        backward.append(Run(Collective("share gradients", "all_gather", "emb", inside, partial)))
    backward += [*_shared_rows(held, plan, options), Run(_update(lookup, held, batch, options))]

    ids = held.received_ids * batch * _ID_BYTES * rules.tables.distributes_ids
    sent, peers = (
        options.policy.exchange_bytes(sent, looked_up / ranks),
        replace(plan.mp, axes=across.axes),
    )
    send = Collective("embedding exchange", "all_to_all", "emb", peers, sent)
    replicated = held.replicated_params * width
    return LoweredLayer(
        forward,
        [*backward, *write_back] if gradients.weights else [],
        _tensors(received, written + replicated * (gradients.weights & (ranks > 1)), gradients),
        sends=[send] if some(ranks > 1) else [],
        inputs=present(Collective("distribute ids", "all_to_all", "emb", plan.mp, ids)),
    )


def _tensors(received_bytes: Num, widest_bytes: Num, gradients: Gradients) -> LayerTensors:
    """The vectors that a rank receives stay until their gradients go back."""
    if not gradients.backward:
        return LayerTensors(received_bytes, widest_bytes)
    kept = {"activations": received_bytes}
    backward = [PartBackward({"activations": widest_bytes}, kept)]
    return LayerTensors(received_bytes, widest_bytes, kept=kept, backward=backward)


def _update(lookup: Lookup, held: TableShards, batch: Num, options: Options) -> Lookup:
    """Outside a fused kernel, an optimizer with state first needs each distinct row's gradient."""
    other = lookup.other_bytes + 2 * held.touched_state_bytes * batch
    update = replace(lookup, name="update tables", other_bytes=other, update=True)
    update = replace(update, distinct=held.distinct_bytes / held.looked_up_bytes)
    if options.conventions.tables.fuses_table_update or options.tables.optimizer == "sgd":
        return update
    return replace(update, merged_ids=held.lookups * batch)


def _host_copies(held: TableShards, batch: Num) -> tuple[list[Step], list[Step]]:
    """Rows that miss the cache are fetched, while those that they evict go the other way. Backward
    finds them cached, if the cache holds a batch's."""
    if not some(distinct := held.host_distinct_bytes * batch):
        return [], []
    gone = clip(distinct - held.cache_bytes, 0, distinct)
    updated = gone + held.host_touched_state_bytes * batch
    fetch = Offload("fetch rows", distinct * held.missed, scattered="read")
    return [Run(fetch)], [Run(Offload("update host rows", updated, scattered="update"))]


def _shared_rows(held: TableShards, plan: Plan, options: Options) -> list[Step]:
    """Replicas under ddp add up the rows that they touched before they apply them."""
    steps, looked_up = [], held.looked_up_bytes * plan.micro_batch
    for strategy, group in plan.levels:
        if strategy == "ddp":
            touched = minimum(looked_up * group.size, held.weight_bytes + held.host_weight_bytes)
            size = options.policy.table_gradient_bytes(touched, looked_up)
            steps += options.policy.blocking(
                Collective("table gradients", "all_reduce", "dp", group, size)
            )
    return steps


def averaging(held: TableShards, plan: Plan, options: Options) -> list[Run]:
    """Under 2D sharding, the groups now and then average all their weights and state."""
    groups = [group for strategy, group in plan.levels if strategy == "average"]
    ops = present(
        *(Collective("average tables", "all_reduce", "dp", x, held.stored_bytes) for x in groups)
    )
    on_host = (held.host_weight_bytes + held.host_state_bytes) * (groups[0].size > 1) if ops else 0
    copies = [Offload("average host tables", on_host)] if some(on_host) else []
    share = 1 / options.tables.sync_steps
    return [*(Run(op, share) for op in ops), *(Run(op, share) for op in copies)]
