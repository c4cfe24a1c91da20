"""What a device holds all through a step: weights, gradients and the optimizer's state."""

from typing import NamedTuple

from perfmodel.arrays import Num, add, masked, maximum, scale, some, total
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.data_parallel import ParamGroup
from perfmodel.lowering.lowered import Weights
from perfmodel.models.counts import state_bytes
from perfmodel.models.parts import Embedding, Linear
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.step import generates


class BytesPerParam(NamedTuple):
    """What a trained parameter takes, besides its stored value and the optimizer's moments."""

    wider_weight: float  # where the weights themselves are the fp32 masters
    gradient: float
    optimizer: float  # a master weight, and any gradient of the optimizer's own


class State(NamedTuple):
    """The bytes that one repeat of a block holds."""

    device: dict[str, Num]  # by what they are for
    host_bytes: Num
    updated_params: Num  # whose optimizer state is on the device


def bytes_per_param(job: Job, width: float, gradient: float) -> BytesPerParam:
    """`width` is that of the activations, and `gradient` that in which gradients are reduced."""
    task, rules = job.task, job.conventions.data_parallel
    if width >= 4 or not task.master_weights:
        return BytesPerParam(0.0, gradient, 0.0)
    if rules.shards_are_master and not task.offload_optimizer:
        return BytesPerParam(4.0 - width, 4.0, 0.0)
    if rules.shards_are_master:
        return BytesPerParam(0.0, 4.0, 4.0)
    if not rules.both_gradients:
        return BytesPerParam(0.0, gradient, 4.0)
    return (
        BytesPerParam(0.0, 2.0, 8.0) if gradient == 2 else BytesPerParam(0.0, gradient + width, 4.0)
    )


def block_state(work: BlockWork, job: Job, sizes: BytesPerParam) -> State:
    groups = [group for unit in work.held_units for group in unit.params]
    apart = (job.layout.pp.size > 1) & (work.block.is_head and not job.partition.folded)
    if some(tied := masked(work.tied_params, apart)):  # a later stage has a copy of tied weights
        copy = Weights(tied, tied * work.options.activation_bytes, tied * work.gradients.weights)
        groups.append(ParamGroup(copy, work.plan.levels, work.plan.zero))
    by_group = [_group_bytes(group, work, job, sizes) for group in groups]
    weights, gradients, optimizer = (total(x) for x in zip((0, 0, 0), *by_group, strict=True))
    gradients = add(gradients, _other_ranks_words(work) * sizes.gradient)
    owned = total(group.weights.trained / group.shards for group in groups)

    offloaded = work.options.offloaded
    device = {"weights": weights, "gradients": gradients, "optimizer": optimizer}
    moved = zip(
        list(device), (offloaded.params, offloaded.gradients, offloaded.optimizer), strict=True
    )
    host = {name: device.pop(name) for name, away in moved if away}
    if offloaded.optimizer:  # the CPU reads gradients from a buffer as wide as the master weights
        host["gradients"] = maximum(host.get("gradients", 0.0), owned * job.master_bytes)
    if tables := work.tables:
        trained = work.gradients.weights
        device["weights"] = device.get("weights", 0.0) + tables.weight_bytes + tables.cache_bytes
        device["optimizer"] = device.get("optimizer", 0.0) + tables.state_bytes * trained
        host["tables"] = tables.host_weight_bytes + tables.host_state_bytes * trained
    if generates(job, work.block):
        device["activations"] = _kv_cache_bytes(work, job)
    device |= _data_parallel_copies(work, job)
    first = work.block.layers[0]
    if first.kind == "embedding" and isinstance(first.core[0], Linear):  # the fp32 pixels
        device["buffers"] = add(
            device.get("buffers", 0.0),
            masked(work.batch.tokens * (4 * first.inputs), work.passes > 0),
        )
    return State(device, total(host.values()), masked(owned, not offloaded.optimizer))


def _group_bytes(
    group: ParamGroup, work: BlockWork, job: Job, sizes: BytesPerParam
) -> tuple[Num, Num, Num]:
    """Return the bytes of weights, gradients and optimizer state."""
    weights, shards, zero, options = group.weights, group.shards, group.zero, work.options
    wide = weights.params if options.precision.fp32_frozen else weights.trained
    stored_bytes = weights.stored_bytes + scale(wide, sizes.wider_weight)
    state = sizes.optimizer + job.optimizer.state_bytes(job.master_bytes, work.block.depth > 0)
    mixed_bf16 = job.task.precision == "bf16" and job.task.master_weights
    always_shards = job.conventions.data_parallel.shards_bf16_state and mixed_bf16 and zero == 0
    return (
        stored_bytes / shards if options.policy.shards_weights(zero) else stored_bytes,
        weights.trained * sizes.gradient / (shards if zero >= 2 else 1),
        weights.trained * state / (job.layout.dp if always_shards else shards),
    )


def _other_ranks_words(work: BlockWork) -> Num:
    """Return the parameters of a word table whose gradients a rank keeps without their weights."""
    rules = work.options.conventions.sharding
    if not (rules.whole_embedding_gradient and work.gradients.weights) or work.plan.zero >= 2:
        return 0.0
    parts = (part for layer in work.block.layers for part in layer.core)
    words = total(part.params for part in parts if isinstance(part, Embedding) and part.split)
    return scale(words, 1 - 1 / work.plan.tp.size)


def _data_parallel_copies(work: BlockWork, job: Job) -> dict[str, Num]:
    """Return DDP's buckets, or the whole weights and gradients that ZeRO keeps in a pipeline."""
    policy, layout, zero = work.options.policy, job.layout, work.plan.zero
    if zero < 2:
        if not job.conventions.data_parallel.copies_buckets:
            return {}
        whole = layout.dp * layout.main.cp.size > 1
    elif job.conventions.kernels.plans_memory or not some(whole := layout.pp.size > 1):
        return {}
    weights = [group.weights for unit in work.held_units for group in unit.params]
    copies = {"buffers": masked(total(x.trained for x in weights) * policy.gradient_bytes, whole)}
    if policy.shards_weights(zero) and not work.options.offloaded.params:
        copies["gathered"] = masked(total(x.stored_bytes for x in weights), whole)
    return copies


def _kv_cache_bytes(work: BlockWork, job: Job) -> Num:
    lengths, dtype = work.block.lengths(job.longest_sample), work.options.precision.activations
    request_bytes = state_bytes(work.block, lengths, work.plan.tp.size, dtype)
    return masked(request_bytes * work.batch.tokens, work.passes > 0)
