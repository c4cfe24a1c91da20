"""Units: the placed layers that the host launches, and that ZeRO gathers and reduces, as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from perfmodel.arrays import Num, masked, maximum, scale, some, total, where
from perfmodel.models.parts import Embedding, Linear, Table, Tables
from perfmodel.models.structure import Block
from perfmodel.operations import DTYPE_BYTES, Collective, Gemm, Host, MemoryPass
from perfmodel.parallel.layout import Level, Plan, degree
from perfmodel.tasks.job import Job
from perfmodel.tasks.placement import Placed, Weights, place
from perfmodel.tasks.recipe import Batch, Recipe, Sequences, Tuning
from perfmodel.tasks.schedule import Launch, Run, Step, Wait, Work, operations
from perfmodel.tasks.tables import Holding, hold, place_tables
from perfmodel.tasks.tuning import tuned_blocks


@dataclass(frozen=True, eq=False)
class Owned:
    """Weights, and the levels over which they are sharded and replicated."""

    weights: Weights
    levels: tuple[Level, ...]
    zero: int

    @property
    def shards(self) -> Num:
        return degree(self.levels, "fsdp")


@dataclass(frozen=True, eq=False)
class Unit:
    layers: tuple[Placed, ...]
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
    owned: tuple[Owned, ...]


@dataclass(frozen=True, eq=False)
class PlacedBlock:
    block: Block
    plan: Plan
    tuning: Tuning
    units: tuple[Unit, ...]
    passes: Num  # per micro-batch: 0 if the task does not use it, and one per decoded position
    token_bytes: Num  # what it hands to the next block
    tables: Holding | None = None
    kv_cache_bytes: Num = 0.0

    @property
    def is_head(self) -> bool:
        return self.block.layers[-1].kind == "head"

    @property
    def layers(self) -> list[Placed]:
        return [layer for unit in self.units for layer in unit.layers]


def place_job(job: Job) -> list[PlacedBlock]:
    return [_place_block(block, tuning, job) for block, tuning in tuned_blocks(job)]


def _place_block(block: Block, tuning: Tuning, job: Job) -> PlacedBlock:
    plan = job.layout.plans[block.group]
    if block.name in job.conventions.centralised and not job.task.has_strategies:
        plan = Plan(plan.micro_batch * job.layout.dp)
    recipe = replace(job.recipe, accumulation_bytes=_accumulation_bytes(job, plan))
    if not block.depth:
        recipe = replace(recipe, recompute="none")
    batch, passes = _batch(block, plan, job)
    token_bytes = batch.tokens * block.layers[-1].outputs * recipe.activation_bytes

    if tables := _sparse_tables(block, plan, job):
        how = job.task.sharding, job.task.emb_optimizer or job.task.optimizer
        held = hold(tables, plan, recipe, how, job.system)
        layer = place_tables(tables, held, replace(plan, micro_batch=batch.tokens), recipe, tuning)
        unit = make_unit([layer], (), recipe, runs_ahead=True)
        return PlacedBlock(block, plan, tuning, (unit,), passes, token_bytes / plan.mp.size, held)

    # The host can run ahead of the device, but gains nothing by that in a stack of like layers.
    runs_ahead = block.repeat == 1 and not (block.decodes and not job.task.trains)
    size = 1 if job.conventions.by_level or not block.depth else len(block.layers) // block.depth
    units = []
    for start in range(0, len(block.layers), size):
        layers = block.layers[start : start + size]
        placed = [place(layer, plan, recipe, tuning, batch) for layer in layers]
        owned = _owned(placed, plan)
        units.append(make_unit(placed, owned, recipe, runs_ahead))
    cache = _kv_cache_bytes(block, plan, batch, job) if some(passes > 1) else 0.0
    return PlacedBlock(block, plan, tuning, tuple(units), passes, token_bytes, None, cache)


def _batch(block: Block, plan: Plan, job: Job) -> tuple[Batch, Num]:
    """What a block works on in one pass, and how many passes a micro-batch takes."""
    length = block.tokens(job.sample)
    used, length = where(length > 0, 1, 0), maximum(length, 1)
    source_len = block.source_tokens(job.sample) if block.source_tokens else 0
    count, cp = plan.micro_batch, plan.cp.size
    if job.task.trains or not block.decodes:
        sequences = Sequences(count, length, length)
        return Batch(count * length / cp, (sequences,), source_len, count * source_len / cp), used
    # Step by step, at the mean context. The source's keys and values are made once for all steps.
    count = count * job.task.num_beams
    sequences = Sequences(count, 1, (length + 1) / 2, "decode")
    return Batch(count, (sequences,), source_len, count * source_len, length), used * length


def _kv_cache_bytes(block: Block, plan: Plan, batch: Batch, job: Job) -> Num:
    length = block.tokens(job.sample)
    elements = total(
        layer.scores.cached_elements * (batch.source_len if layer.scores.cross else length)
        for layer in block.layers
        if layer.scores
    )
    return elements * batch.tokens * job.recipe.activation_bytes / plan.tp.size


def _sparse_tables(block: Block, plan: Plan, job: Job) -> tuple[Table, ...]:
    """A block's tables, if it is trained by the rows it looks up rather than as dense weights."""
    parts = [part for layer in block.layers for part in layer.core]
    tables = tuple(table for part in parts if isinstance(part, Tables) for table in part.tables)
    dense = [part for part in parts if isinstance(part, Embedding)]
    if len(dense) == len(parts) and (job.conventions.sparse_embeddings or some(plan.mp.size > 1)):
        dtype = job.recipe.formats["embedding"].stored
        return tuple(Table(part.rows, part.width, 1.0, dtype) for part in dense)
    return tables


def _accumulation_bytes(job: Job, plan: Plan) -> Num:
    """Traffic per parameter to add a micro-batch's gradient to the step's."""
    # Sharded gradients are added as they are reduced; but a pipeline reduces only once a step.
    adds = job.task.trains and (plan.zero < 2 or job.layout.pp.size > 1)
    width = job.recipe.activation_bytes
    # Fused, the GEMM reads the sum and writes it back, in place of writing its own result.
    return adds * (
        2 * job.gradient_bytes + (-width if job.conventions.fused_accumulation else width)
    )


def _owned(placed: Sequence[Placed], plan: Plan) -> tuple[Owned, ...]:
    dense = sum((each.dense for each in placed[1:]), placed[0].dense)
    experts = sum((each.experts for each in placed[1:]), placed[0].experts)
    if plan.expert_levels is plan.levels:
        dense, experts = dense + experts, Weights()
    pairs = (dense, plan.levels), (experts, plan.expert_levels)
    return tuple(
        Owned(weights, levels, plan.zero) for weights, levels in pairs if some(weights.params)
    )


def tied_params(placed: PlacedBlock) -> Num:
    """The embedding's weights that a head shares, and holds a copy of on a later stage."""
    parts = [part for layer in placed.block.layers for part in layer.core]
    shared = sum(
        part.depth * part.outputs for part in parts if isinstance(part, Linear) and part.tied
    )
    return 0.0 if placed.block.training_only else shared / placed.plan.tp.size


def make_unit(
    placed: Sequence[Placed], owned: tuple[Owned, ...], recipe: Recipe, runs_ahead: bool = False
) -> Unit:
    forward = [step for layer in placed for step in layer.forward]
    backward = [step for layer in placed[::-1] for step in layer.backward]
    passes = [_driven(steps, recipe, runs_ahead) if steps else () for steps in (forward, backward)]
    return Unit(tuple(placed), passes[0], passes[1], owned)


def _driven(steps: list[Step], recipe: Recipe, runs_ahead: bool) -> tuple[Step, ...]:
    """One pass over a unit, which can end no sooner than the host has launched it."""
    if recipe.conventions.by_level:
        return tuple(steps)
    host = _host_work(steps)
    if some(recipe.ep_overlap):
        steps = _under_another_microbatch(steps, recipe.ep_overlap)
    if runs_ahead:
        return Launch(host, "host", after="host"), Work(tuple(steps)), Wait("host", "host")
    return (Work((Launch(host, "host"), *steps, Wait("host", "host"))),)


def _under_another_microbatch(steps: list[Step], share: Num) -> list[Step]:
    """Two micro-batches take turns, so one's expert traffic has all of the other's compute."""
    launches: list[Step] = []
    others: list[Step] = []
    for step in steps:
        if isinstance(step, Run) and isinstance(step.op, Collective) and step.op.domain == "ep":
            launches.append(Launch(step.op, "ep", step.times * share))
            others.append(Run(step.op, step.times * (1 - share)))
        else:
            others.append(step)
    return [*launches, *others, Wait("ep", "ep")]


def _host_work(steps: list[Step]) -> Host:
    kernels, collectives, peers, routers, experts = [], [], [], [], []
    for op, times in operations(steps):
        if isinstance(op, Collective):
            collectives.append(masked(times, (op.group.size > 1) & (op.size_bytes > 0)))
            peers.append(scale(collectives[-1], op.group.size))
        elif isinstance(op, MemoryPass):
            kernels.append(masked(scale(times, op.kernels), op.size_bytes > 0))
            routers.append(masked(times, op.kind == "permute"))
        elif isinstance(op, Gemm):
            kernels.append(scale(times, 2 if DTYPE_BYTES[op.dtype] < 2 else 1))
            experts.append(times * op.count if op.role == "expert" else 0.0)
        else:
            kernels.append(times)
    return Host(
        "launch", total(kernels), total(collectives), total(peers), total(routers), total(experts)
    )
