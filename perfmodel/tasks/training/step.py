"""A job's one kind of step, as the engine sees it."""

from collections.abc import Iterator
from dataclasses import replace

from perfmodel.arrays import Num, ceil, masked, maximum, minimum, scale, some, where
from perfmodel.engine.workload import Workload
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.data_parallel import POLICIES
from perfmodel.lowering.exchanges import Exchanges
from perfmodel.lowering.options import (
    Accumulation,
    Adapters,
    Batch,
    Format,
    Gradients,
    Kernels,
    Offloaded,
    Options,
    Precision,
    Recomputation,
    Sequences,
)
from perfmodel.lowering.update import Update
from perfmodel.models.structure import Block, Sample
from perfmodel.operations import DTYPE_BYTES
from perfmodel.parallel.layout import ALONE, Plan
from perfmodel.parallel.world import locate
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.recommenders import table_options
from perfmodel.tasks.training.sites import sync


def workload(job: Job, fullest: bool = False) -> Workload:
    """Return the slowest rank's step, or one whose micro-batches are all the `fullest` of a run."""
    task, options = job.task, _options(job)
    update = Update(job.optimizer, job.master_bytes)
    input_s: Num = 0.0
    if task.loader_workers is not None and task.loader_samples_per_s is not None:
        # The ranks of a replica all read the same samples, so the loaders see one rank of each.
        loaders = locate(0, job.layout.dp, job.system.node_size, 0, task.loader_workers)
        input_s = job.global_batch / (loaders.global_num_workers * task.loader_samples_per_s)
    works = list(_works(job, options, fullest))
    return Workload(
        "forward",
        works,
        job.layout,
        job.partition,
        options.policy,
        job.schedule,
        update if task.trains else None,
        input_s=input_s,
        rounds=job.passes(job.blocks[-1]) if job.model.denoises else 1,
        sync=sync(job, works),
    )


def at_fullest(job: Job, step: Workload) -> Workload:
    """Return a step as memory sees it. Its tables stay where they were planned."""
    if job.batching is None:
        return step
    full = workload(job, fullest=True)
    pairs = zip(full.blocks, step.blocks, strict=True)
    return replace(full, blocks=[replace(work, planned=usual.planned) for work, usual in pairs])


def _options(job: Job) -> Options:
    task, rules, precision = job.task, job.conventions, _precision(job)
    width = DTYPE_BYTES[precision.activations]
    gradient = (
        width if rules.kernels.uniform_precision else max(DTYPE_BYTES[task.grad_dtype], width)
    )
    policy = POLICIES[rules.data_parallel.comm_policy]
    exchanges = Exchanges(
        width,
        rules.sharding,
        task.cp_kind,
        task.tp_overlap,
        (1 - 1 / job.layout.microbatches) * (task.ep > 1) if task.ep_overlap else 0.0,
        task.dispatcher,
        routes_first=not task.scores,
        separate_matrices=rules.kernels.separate_matrices,
    )
    rank = 0 if task.lora_rank is None else task.lora_rank
    offloaded = Offloaded(
        task.offload_optimizer,
        # ZeRO-Offload keeps the gradients' shard beside the optimizer's.
        task.offload_optimizer and (job.layout.main.zero >= 2 or task.offload_params),
        task.offload_params,
        task.offload_activations,
    )
    return Options(
        policy(job.model, job.system, rules, job.layout, width, gradient, task.dp_overlap),
        precision,
        _kernels(job),
        exchanges,
        Recomputation(task.recompute, _recomputed_share(job)),
        adapters=Adapters(
            rank, task.lora_targets, task.lora_rank is not None and rules.update.fp32_adapters
        ),
        offloaded=offloaded,
        tables=table_options(task),
    )


def _precision(job: Job) -> Precision:
    task, rules, matmuls = job.task, job.conventions, job.task.precision
    narrow = DTYPE_BYTES[matmuls] < 2 and not rules.kernels.uniform_precision
    activations = "bf16" if narrow else matmuls
    quantised = bool(task.quantize or job.checkpoint)
    widened = rules.update.widens_quantised and task.trains and quantised
    words = "fp32" if widened else job.model.embedding_dtype or activations
    by_kind = {"embedding": Format(activations, words)}
    if job.checkpoint:
        by_kind |= {kind: Format(matmuls, *x[:2]) for kind, x in job.checkpoint.formats.items()}
    # Where the weights are their own fp32 masters, FSDP narrows them as it gathers. Without FSDP,
    # autocast does. A model that is tuned with adapters is loaded in 16 bits.
    mixed = task.trains and task.master_weights and DTYPE_BYTES[activations] == 2
    wide = mixed and rules.data_parallel.shards_are_master and not task.offload_optimizer
    fp32_frozen = wide and rules.update.fp32_frozen and not quantised
    autocast = wide and job.layout.main.zero < 2 and (task.lora_rank is None or fp32_frozen)
    # Training keeps 16-bit weights, and casts them for each fp8 matmul.
    matrices = Format(matmuls, task.quantize or (activations if task.trains else matmuls))
    return Precision(
        matrices, activations, by_kind, None, task.fp8_recipe, autocast, fp32_frozen, widened
    )


def _kernels(job: Job) -> Kernels:
    task, rules = job.task, job.conventions.kernels
    compiles = task.compiled and rules.fusion == "eager"
    loss: str = rules.loss
    if task.fused_loss:
        loss = "chunked"
    elif compiles and rules.compiles_loss and loss == "eager":
        loss = "compiled"
    fusion = "eager" if job.model.capture else "fused" if compiles else rules.fusion
    return Kernels(task.attention, fusion, loss if task.scores else None)


def _accumulation(job: Job, plan: Plan, options: Options) -> Accumulation:
    # Sharded gradients are added as they are reduced; but a pipeline reduces only once a step.
    adds = job.task.trains and (plan.zero < 2 or some(job.layout.pp.size > 1))
    if not adds:
        return Accumulation()
    rules, sum_bytes = job.conventions.kernels, options.policy.gradient_bytes
    addend_bytes = 4.0 if options.precision.autocast else options.activation_bytes
    # Fused, the GEMM reads the sum and writes it back, in place of writing its own result.
    moved_bytes = 2 * sum_bytes + (-addend_bytes if rules.fused_accumulation else addend_bytes)
    # Where gradients are freed, a step's first gradient simply becomes the sum.
    share = 1 - 1 / job.layout.microbatches if rules.frees_gradients else 1.0
    return Accumulation(moved_bytes, masked(share, (plan.zero < 2) | (job.layout.pp.size > 1)))


def _recomputed_share(job: Job) -> Num:
    """Return the share of the longest chunk's layers that are recomputed; it stands for all."""
    if job.task.recompute_layers is None:
        return 1.0
    layers = ceil(job.partition.most_layers / job.partition.interleaving - 1e-9)
    return minimum(job.task.recompute_layers / layers, 1.0)


def _works(job: Job, options: Options, fullest: bool) -> Iterator[BlockWork]:
    """Blocks that are placed and fed alike differ only in their layers."""
    alike: dict[tuple[object, ...], BlockWork] = {}
    for block, gradients in job.gradients:
        decodes = generates(job, block)
        lengths = block.tokens, block.source_tokens, block.sequences, block.inference_passes
        placed = block.group, block.name in job.conventions.tables.centralised, block.is_tower
        key = *map(id, lengths), *placed, _recomputes(block), decodes, gradients
        work = alike[key] = alike.get(key) or _work(job, block, gradients, options, fullest)
        # The host can run ahead of the device, but gains nothing by that in a stack of like layers.
        ahead = not block.repeats and not decodes
        yield replace(work, block=block, launching="ahead" if ahead else "paced")


def _recomputes(block: Block) -> bool:
    return bool(block.depth) or (block.is_tower and block.repeats)


def _work(
    job: Job, block: Block, gradients: Gradients, options: Options, fullest: bool
) -> BlockWork:
    task, layout = job.task, job.layout
    plan = layout.plans.get(block.group, layout.plans["transformer"])
    sample, count = _fed(job, block, plan, fullest)
    if block.name in job.conventions.tables.centralised and not task.has_strategies:
        plan = Plan(plan.micro_batch * layout.dp)
    if block.is_tower:  # the ranks that share a sequence share out its images
        plan = replace(plan, micro_batch=plan.micro_batch / plan.cp.size, cp=ALONE)
    options = replace(
        options,
        accumulation=_accumulation(job, plan, options),
        recomputation=options.recomputation if _recomputes(block) else Recomputation(),
    )
    batch, passes = _batch(job, block, plan, sample, count)
    return BlockWork(block, plan, options, batch, passes, gradients, "paced")


def generates(job: Job, block: Block) -> bool:
    """Whether the job runs a block one position at a time."""
    return not job.task.scores and not block.runs_in("prefill")


def _fed(job: Job, block: Block, plan: Plan, fullest: bool) -> tuple[Sample, Num]:
    """Return a sample, and how many of them stand for each row of a micro-batch."""
    if (batching := job.batching) is None:
        return job.sample, job.row_sequences
    if job.recommender and block.group == "emb":  # a table's rank looks up every rank's tokens
        row = batching.mean(job.layout.main.micro_batch)
    else:
        row = (batching.fullest if fullest else batching.slowest)(job.ranks(plan))
    sample, count = row.fed(block, job.sample)
    return sample, scale(count, job.row_sequences)


def _batch(job: Job, block: Block, plan: Plan, sample: Sample, each: Num) -> tuple[Batch, Num]:
    """Return what a block works on in one pass, and how many passes a micro-batch takes."""
    length = block.tokens(sample)
    used, length = where(length > 0, 1, 0), maximum(length, 1)
    source_len = block.source_tokens(sample) if block.source_tokens else 0
    count, cp = scale(plan.micro_batch, scale(each, block.sequences(sample))), plan.cp.size
    used = scale(used, job.passes(block))
    if not generates(job, block):
        sequences = Sequences(count, length, length)
        return Batch(count * length / cp, (sequences,), source_len, count * source_len / cp), used
    # Step by step, at the mean context. The source's keys and values are made once for all steps.
    count = count * job.task.num_beams
    sequences = Sequences(count, 1, (length + 1) / 2, "decode")
    return Batch(count, (sequences,), source_len, count * source_len, length), used * length
