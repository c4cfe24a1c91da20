"""Memory on one device of a stage, tensor by tensor."""

from dataclasses import dataclass
from functools import cached_property, reduce

from perfmodel.arrays import Num, masked, maximum, minimum, scalar, scale, some, total, where
from perfmodel.constants import Constants
from perfmodel.tasks.job import Job
from perfmodel.tasks.pipeline import Stage, live_microbatches
from perfmodel.tasks.placement import Weights
from perfmodel.tasks.traffic import OPTIMIZERS
from perfmodel.tasks.units import Owned, PlacedBlock, tied_params

GIB = 2.0**30
MARGIN = 0.10  # within this share of capacity the verdict is too close to call


@dataclass(frozen=True, eq=False)
class Memory:
    """Bytes at a stage's peak."""

    tensors: dict[str, Num]  # by what they are for
    cached_bytes: Num  # that the allocator holds beyond them when it has room
    runtime_bytes: Num  # the CUDA context, NCCL's buffers, and fragments that cannot be freed

    @cached_property
    def allocated_bytes(self) -> Num:
        return total(self.tensors.values())

    @property
    def reserved_bytes(self) -> Num:
        return self.allocated_bytes + self.cached_bytes

    @property
    def peak_bytes(self) -> Num:
        """What must fit."""
        return self.allocated_bytes + self.runtime_bytes

    def itemised(self) -> dict[str, float]:
        """The parts of the peak, in a batch of one."""
        parts = {**self.tensors, "runtime": self.runtime_bytes}
        return {name: scalar(size) for name, size in parts.items()}


@dataclass(frozen=True, eq=False)
class Footprint:
    """What one repeat of a block holds."""

    weights: Num
    gradients: Num
    optimizer: Num
    kept: Num  # per live micro-batch
    working: Num  # activations while one of its units runs
    logits: Num
    gathered: Num  # one unit's weights, if FSDP gathers them
    unit_gradient: Num  # one unit's gradient, before it is added or reduced


def footprint(placed: PlacedBlock, job: Job) -> Footprint:
    owned = [each for unit in placed.units for each in unit.owned]
    if placed.is_head:
        tied = masked(tied_params(placed), job.layout.pp.size > 1)
        copy = Weights(tied, tied * job.recipe.activation_bytes, tied * placed.tuning.weights)
        owned.append(Owned(copy, placed.plan.levels, placed.plan.zero))
    state = [
        total(sizes)
        for sizes in zip((0, 0, 0), *(_state(each, job) for each in owned), strict=True)
    ]
    if placed.tables:
        state[0] = state[0] + placed.tables.weight_bytes
        state[2] = state[2] + placed.tables.state_bytes * placed.tuning.weights

    def largest(sizes: list[Num]) -> Num:
        return reduce(maximum, sizes)

    used, units = minimum(placed.passes, 1), placed.units
    working = [
        total(layer.redone_bytes for layer in unit.layers)
        + largest([layer.widest_bytes for layer in unit.layers])
        for unit in units
    ]
    stored = largest([total(each.weights.stored_bytes for each in unit.owned) for unit in units])
    trained = largest([total(each.weights.trained for each in unit.owned) for unit in units])
    return Footprint(
        weights=state[0],
        gradients=state[1],
        optimizer=state[2],
        kept=used * total(layer.kept_bytes for layer in placed.layers) + placed.kv_cache_bytes,
        working=used * (largest(working) + (0.0 if job.task.trains else 2 * placed.token_bytes)),
        logits=used * total(layer.logits_bytes for layer in placed.layers),
        gathered=stored if placed.plan.zero == 3 else 0.0,
        unit_gradient=trained + tied_params(placed) * placed.tuning.weights,
    )


def _state(owned: Owned, job: Job) -> tuple[Num, Num, Num]:
    """Bytes of weights, gradients and optimizer state."""
    task, rules = job.task, job.conventions
    weights, shards, zero = owned.weights, owned.shards, owned.zero
    width, gradient = job.recipe.activation_bytes, job.gradient_bytes
    mixed = width < 4 and task.master_weights
    state = (4.0 if task.master_weights else 2.0) * OPTIMIZERS[task.optimizer].states
    extra_weights = 0.0
    if mixed and rules.shards_are_master:
        # The weights themselves are fp32. Unsharded, autocast keeps a 16-bit copy beside them.
        gradient = 4.0
        extra_weights, state = (4.0 - width, state) if zero == 3 else (0.0, state + 4)
    elif mixed:
        state += 4
        if gradient == 2 and (rules.both_gradients or task.precision == "fp16"):
            state += 4  # the optimizer's own fp32 copy of the gradient
        elif rules.both_gradients:
            gradient += width
    return (
        (weights.stored_bytes + extra_weights * weights.trained) / (shards if zero == 3 else 1),
        weights.trained * gradient / (shards if zero >= 2 else 1),
        weights.trained * state / shards,
    )


def stage_memory(
    job: Job,
    blocks: list[PlacedBlock],
    footprints: list[Footprint],
    stage: Stage,
    constants: Constants,
) -> Memory:
    held = list(zip(footprints, stage.repeats, strict=True))

    def summed(name: str) -> Num:
        return total(scale(getattr(each, name), repeats) for each, repeats in held)

    def largest(name: str) -> Num:
        return reduce(maximum, (masked(getattr(each, name), n > 0) for each, n in held))

    live: Num = 1.0
    if job.task.trains:
        live = live_microbatches(job, stage)
    # Logits are freed before backward reaches the layers, so only the larger of the two counts.
    logits, working = summed("logits"), largest("working")
    activations = live * summed("kept") + maximum(working - logits, 0)
    tensors = {
        "weights": summed("weights"),
        "gradients": summed("gradients"),
        "optimizer": summed("optimizer"),
        "activations": activations,
        "logits": logits,
        **_buffers(job, blocks, footprints, stage),
    }
    if job.conventions.frees_gradients and job.task.trains:
        tensors = _without_accumulation(tensors, working, job)
    churned = activations + logits + tensors["gathered"]
    keys = job.conventions.runtime
    cached = constants("allocator_cache", *keys) * churned
    return Memory(
        tensors,
        cached + constants("allocator_base_gib", *keys) * GIB,
        constants("fragmentation") * cached + constants("runtime_gib") * GIB,
    )


def _without_accumulation(tensors: dict[str, Num], working: Num, job: Job) -> dict[str, Num]:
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
    }


def _buffers(
    job: Job, blocks: list[PlacedBlock], footprints: list[Footprint], stage: Stage
) -> dict[str, Num]:
    """FSDP's gathered weights, and gradients on their way into the step's sum."""
    width, pipelined = job.recipe.activation_bytes, job.layout.pp.size > 1
    gathered: list[Num] = [0.0]
    layer_gradient: Num = 0.0
    head_gradient: Num = 0.0
    stays: list[Num] = []
    for placed, each, repeats in zip(blocks, footprints, stage.repeats, strict=True):
        here = repeats > 0
        if placed.plan.zero >= 2:
            # A pipeline keeps the whole stage gathered, and its gradients unsharded.
            units = len(placed.units) * repeats * pipelined
            stays.append(units * (each.gathered + each.unit_gradient * job.gradient_bytes))
        if placed.block.depth or placed.block.group == "mlp":
            gathered.append(masked(2 * each.gathered, here))  # the unit that runs, and the next
            layer_gradient = maximum(layer_gradient, masked(each.unit_gradient, here))
        else:  # the root unit is never resharded
            stays.append(where(pipelined, 0.0, masked(each.gathered, here)))
            head_gradient = maximum(
                head_gradient, masked(each.unit_gradient, here & placed.is_head)
            )
    staging = width + job.gradient_bytes * (job.layout.main.zero >= 2)
    return {
        "gathered": total(stays) + reduce(maximum, gathered),
        "buffers": layer_gradient * staging + head_gradient * width,
    }
