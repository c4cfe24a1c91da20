"""Memory on one device of a stage, tensor by tensor."""

from dataclasses import dataclass
from typing import NamedTuple

from perfmodel.arrays import (
    Num,
    largest,
    masked,
    maximum,
    minimum,
    scale,
    some,
    total,
    where,
)
from perfmodel.engine.workload import Workload
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.data_parallel import CommPolicy, ParamGroup
from perfmodel.lowering.layer import Weights
from perfmodel.lowering.optimizer import OPTIMIZERS
from perfmodel.models.counts import state_bytes
from perfmodel.parallel.stages import Stage
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.pipeline import in_flight
from perfmodel.tasks.training.step import generates


@dataclass(frozen=True, eq=False)
class Footprint:
    """What one repeat of a block holds."""

    weights: Num
    gradients: Num
    optimizer: Num
    saved: Num  # per micro-batch in flight
    working: Num  # activations while one of its units runs
    logits: Num
    gathered: Num  # one unit's weights, if they are gathered or fetched for each pass
    unit_gradient: Num  # one unit's gradient, before it is added or reduced
    units: int
    updated: Num  # parameters whose optimizer state is here
    on_host: Num  # of weights, gradients and optimizer state


class Tensors(NamedTuple):
    """One GPU's bytes at a stage's peak."""

    device: dict[str, Num]  # by what they are for
    short_lived: Num  # those of them that come and go in a step
    host_bytes: Num


def footprint(work: BlockWork, job: Job) -> Footprint:
    params = [each for unit in work.units for each in unit.params]
    if work.block.is_head and not job.partition.folded:
        tied = masked(work.tied_params, job.layout.pp.size > 1)
        copy = Weights(tied, tied * work.options.activation_bytes, tied * work.gradients.weights)
        params.append(ParamGroup(copy, work.plan.levels, work.plan.zero))
    each_state = (_state(each, job, work.options.policy, work.block.depth > 0) for each in params)
    state = [total(sizes) for sizes in zip((0, 0, 0), *each_state, strict=True)]
    offloaded = work.options.offloaded
    moved = offloaded.params, offloaded.gradients, offloaded.optimizer
    owned = total(each.weights.trained / each.shards for each in params)
    on_host = total(map(masked, state, moved))
    if offloaded.optimizer:  # the CPU reads gradients from a buffer as wide as the master weights
        buffer = owned * (4.0 if job.task.master_weights else 2.0)
        on_host = on_host + maximum(buffer - masked(state[1], offloaded.gradients), 0)
    state = [masked(size, not away) for size, away in zip(state, moved, strict=True)]
    if work.tables:
        held = work.tables
        state[0] = state[0] + held.weight_bytes + held.cache_bytes
        state[2] = state[2] + held.state_bytes * work.gradients.weights
        on_host = on_host + held.host_weight_bytes + held.host_state_bytes * work.gradients.weights

    used, units = minimum(work.passes, 1), work.units
    working = [
        total(layer.recomputed_bytes for layer in unit.layers)
        + largest([layer.widest_bytes for layer in unit.layers])
        for unit in units
    ]
    stored = largest([total(each.weights.stored_bytes for each in unit.params) for unit in units])
    trained = largest([total(each.weights.trained for each in unit.params) for unit in units])
    return Footprint(
        weights=state[0],
        gradients=state[1],
        optimizer=state[2],
        saved=used * total(layer.saved_bytes for layer in work.layers) + _kv_cache_bytes(work, job),
        working=used * (largest(working) + (0.0 if job.task.trains else 2 * work.output_bytes)),
        logits=used * total(layer.logits_bytes for layer in work.layers),
        gathered=stored if work.plan.zero == 3 or offloaded.params else 0.0,
        unit_gradient=trained + work.tied_params * work.gradients.weights,
        units=len(units),
        updated=masked(owned, not offloaded.optimizer),
        on_host=on_host,
    )


def _kv_cache_bytes(work: BlockWork, job: Job) -> Num:
    if not generates(job, work.block):
        return 0.0
    lengths, dtype = work.block.lengths(job.sample), work.options.activation_dtype
    each = state_bytes(work.block, lengths, work.plan.tp.size, dtype)
    return masked(each * work.batch.tokens, work.passes > 0)


def _state(
    params: ParamGroup, job: Job, policy: CommPolicy, in_layers: bool
) -> tuple[Num, Num, Num]:
    """Bytes of weights, gradients and optimizer state."""
    task, rules = job.task, job.conventions
    weights, shards, zero = params.weights, params.shards, params.zero
    width, gradient = policy.activation_bytes, policy.gradient_bytes
    mixed = width < 4 and task.master_weights
    state = OPTIMIZERS[task.optimizer].state_bytes(4.0 if task.master_weights else 2.0, in_layers)
    extra_weights = 0.0
    if mixed and rules.data_parallel.shards_are_master:
        # The weights themselves are fp32. Unsharded, autocast keeps a 16-bit copy beside them.
        gradient = 4.0
        apart = zero < 3 or task.offload_optimizer
        extra_weights, state = (0.0, state + 4) if apart else (4.0 - width, state)
    elif mixed:
        state += 4
        if gradient == 2 and rules.data_parallel.both_gradients:
            state += 4  # the optimizer's own fp32 copy of the gradient
        elif rules.data_parallel.both_gradients:
            gradient += width
    always_shards = rules.data_parallel.shards_bf16_state and task.precision == "bf16" and mixed
    return (
        (weights.stored_bytes + extra_weights * weights.trained) / (shards if zero == 3 else 1),
        weights.trained * gradient / (shards if zero >= 2 else 1),
        weights.trained * state / (job.layout.dp if always_shards and zero == 0 else shards),
    )


def stage_tensors(
    job: Job, workload: Workload, footprints: list[Footprint], stage: Stage
) -> Tensors:
    held = list(zip(footprints, stage.held, strict=True))

    def summed(name: str) -> Num:
        return total(scale(getattr(each, name), repeats) for each, repeats in held)

    live = in_flight(workload, stage) if job.task.trains else 1.0
    # Logits are freed before backward reaches the layers, so only the larger of the two counts.
    logits, working = summed("logits"), largest(masked(each.working, n > 0) for each, n in held)
    saved, host_bytes = live / stage.copies * summed("saved"), summed("on_host")
    if job.task.trains:
        losses = workload.schedule.losses_in_flight(job.layout.pp.size, job.layout.microbatches)
        logits = scale(logits, losses)
    if job.task.offload_activations:  # one layer's are on their way down while the next are made
        moving = 2 * largest(masked(x.saved, n > 0) / max(x.units, 1) for x, n in held)
        saved, host_bytes = minimum(saved, moving), host_bytes + saved
    activations = saved + maximum(working - logits, 0)
    tensors = {
        "weights": summed("weights"),
        "gradients": summed("gradients"),
        "optimizer": summed("optimizer"),
        "activations": activations,
        "logits": logits,
        **_buffers(workload, footprints, stage, maximum(logits - working, 0)),
    }
    rules = job.conventions
    if rules.kernels.frees_gradients and job.task.trains:
        last_buffers = _buffers(workload, footprints, stage, 0.0)["buffers"]
        tensors = _without_accumulation(tensors, working, last_buffers, job)
    if (copies := _update_copies(job, workload.policy)) and job.task.trains:
        tensors = _with_update(tensors, summed("updated"), copies, summed("gradients"), job)
    return Tensors(tensors, activations + logits + tensors["gathered"], host_bytes)


def _update_copies(job: Job, policy: CommPolicy) -> int:
    """Temporaries as wide as the master weights. fp16 gradients are widened to be unscaled."""
    task, rules = job.task, job.conventions
    scaled = task.precision == "fp16" and task.master_weights and policy.gradient_bytes == 2
    unscales = scaled and not (
        rules.data_parallel.both_gradients or rules.data_parallel.shards_are_master
    )
    return rules.update.foreach_update + (rules.update.widens_gradients or unscales)


def _with_update(
    tensors: dict[str, Num], params: Num, copies: int, gradients: Num, job: Job
) -> dict[str, Num]:
    """The update's temporaries come when the activations have gone, and may set the peak."""
    rules, width = job.conventions, 4.0 if job.task.master_weights else 2.0
    if rules.update.update_group_params:
        params = minimum(params, rules.update.update_group_params)
    scratch = params * (copies * width)
    passes = total(tensors[name] for name in ("gradients", "activations", "logits", "buffers"))
    later = gradients + scratch > passes
    at_update = {"gradients": gradients, "activations": 0.0, "logits": 0.0, "buffers": scratch}
    return tensors | {name: where(later, size, tensors[name]) for name, size in at_update.items()}


def _without_accumulation(
    tensors: dict[str, Num], working: Num, last_buffers: Num, job: Job
) -> dict[str, Num]:
    """A lone micro-batch's gradients appear as its activations go, so the peak is at one end of
    backward. Not so with replicas: DDP keeps its buckets, and FSDP reduces on another stream, whose
    memory the allocator holds apart."""
    layout = job.layout
    lone = (layout.microbatches == 1) & (layout.dp * layout.main.cp.size == 1)
    if not some(lone):
        return tensors
    at_start = tensors["activations"] + tensors["logits"] >= tensors["gradients"] + working
    ends = lone & (at_start ^ True)
    return tensors | {
        "gradients": where(lone & at_start, 0.0, tensors["gradients"]),
        "activations": where(ends, working, tensors["activations"]),
        "logits": where(ends, 0.0, tensors["logits"]),
        "buffers": where(ends, last_buffers, tensors["buffers"]),
    }


def _buffers(
    workload: Workload, footprints: list[Footprint], stage: Stage, freed_bytes: Num
) -> dict[str, Num]:
    """FSDP's gathered weights, and gradients on their way into the step's sum. A layer's gradient
    comes after the loss, so it first fills the `freed_bytes` that the logits have left."""
    blocks, policy = workload.blocks, workload.policy
    width, pipelined = policy.activation_bytes, workload.layout.pp.size > 1
    if policy.conventions.kernels.plans_memory:
        return _planned_buffers(footprints, stage, width)
    gathered: list[Num] = [0.0]
    layer_gradient: Num = 0.0
    head_gradient: Num = 0.0
    stays: list[Num] = []
    for work, each, repeats in zip(blocks, footprints, stage.held, strict=True):
        here = repeats > 0
        if work.plan.zero >= 2:
            # A pipeline keeps the whole stage gathered, and its gradients unsharded.
            units = len(work.units) * repeats * pipelined
            stays.append(units * (each.gathered + each.unit_gradient * policy.gradient_bytes))
        if work.block.depth or work.block.group == "mlp":
            gathered.append(masked(2 * each.gathered, here))  # the unit that runs, and the next
            layer_gradient = maximum(layer_gradient, masked(each.unit_gradient, here))
        else:  # the root unit is never resharded
            stays.append(where(pipelined, 0.0, masked(each.gathered, here)))
            head_gradient = maximum(
                head_gradient, masked(each.unit_gradient, here & work.block.is_head)
            )
    whole = total(map(scale, (x.gathered * x.units for x in footprints), stage.held))
    live = minimum(policy.conventions.data_parallel.live_params * width, whole)
    staging = width + policy.gradient_bytes * (workload.layout.main.zero >= 2)
    return {
        "gathered": total(stays) + maximum(largest(gathered), live),
        "buffers": maximum(layer_gradient * staging - freed_bytes, 0) + head_gradient * width,
    }


def _planned_buffers(footprints: list[Footprint], stage: Stage, width: float) -> dict[str, Num]:
    """A compiler gathers each matrix just before its use and reduces its gradient in place, so one
    unit's worth of each covers the one that runs and the next."""
    held = list(zip(footprints, stage.held, strict=True))
    return {
        "gathered": largest(masked(each.gathered, n > 0) for each, n in held),
        "buffers": largest(masked(each.unit_gradient, n > 0) for each, n in held) * width,
    }
