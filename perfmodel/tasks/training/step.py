"""A job's one kind of step, as the engine sees it."""

from collections.abc import Iterator
from dataclasses import replace

from perfmodel.arrays import Num, ceil, maximum, minimum, scale, where
from perfmodel.engine.workload import Workload
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.data_parallel import POLICIES
from perfmodel.lowering.optimizer import OPTIMIZERS
from perfmodel.lowering.options import (
    Batch,
    Format,
    Gradients,
    Offloaded,
    Options,
    Sequences,
    TableOptions,
)
from perfmodel.lowering.update import Update
from perfmodel.models.structure import Block
from perfmodel.operations import DTYPE_BYTES
from perfmodel.parallel.layout import ALONE, Plan
from perfmodel.parallel.world import locate
from perfmodel.tasks.training import jagged
from perfmodel.tasks.training.job import Job


def workload(job: Job) -> Workload:
    task, options = job.task, _options(job)
    update = Update(OPTIMIZERS[task.optimizer], 4.0 if task.master_weights else 2.0)
    input_s: Num = 0.0
    if task.loader_workers is not None and task.loader_samples_per_s is not None:
        # The ranks of a replica all read the same samples, so the loaders see one rank of each.
        loaders = locate(0, job.layout.dp, job.system.node_size, 0, task.loader_workers)
        input_s = job.global_batch / (loaders.global_num_workers * task.loader_samples_per_s)
    return Workload(
        "forward",
        list(_works(job, options)),
        job.layout,
        job.partition,
        options.policy,
        job.schedule,
        update if task.trains else None,
        input_s=input_s,
        rounds=job.passes(job.blocks[-1]) if job.model.denoises else 1,
    )


def _options(job: Job) -> Options:
    task, rules, precision = job.task, job.conventions, job.task.precision
    activations = (
        "bf16" if DTYPE_BYTES[precision] < 2 and not rules.kernels.uniform_precision else precision
    )
    width = DTYPE_BYTES[activations]
    gradient = (
        width if rules.kernels.uniform_precision else max(DTYPE_BYTES[task.grad_dtype], width)
    )
    compiles = task.compiled and rules.kernels.fusion == "eager"
    loss = (
        "compiled"
        if compiles and rules.kernels.compiles_loss and rules.kernels.loss == "eager"
        else rules.kernels.loss
    )
    policy = POLICIES[rules.data_parallel.comm_policy]
    widened = (
        rules.update.widens_quantised and task.trains and bool(task.quantize or job.checkpoint)
    )
    words = "fp32" if widened else job.model.embedding_dtype or activations
    formats = {"embedding": Format(activations, words)}
    if job.checkpoint:
        formats |= {kind: Format(precision, *x[:2]) for kind, x in job.checkpoint.formats.items()}
    return Options(
        policy(job.model, job.system, rules, job.layout, width, gradient, task.dp_overlap),
        # Training keeps 16-bit weights, and casts them for each fp8 matmul.
        Format(precision, task.quantize or (activations if task.trains else precision)),
        activations,
        task.attention,
        fusion="fused" if compiles else rules.kernels.fusion,
        loss=("chunked" if task.fused_loss else loss) if task.trains else None,
        formats=formats,
        recompute=task.recompute,
        cp_kind=task.cp_kind,
        tp_overlap=task.tp_overlap,
        ep_overlap=(1 - 1 / job.layout.microbatches) * (task.ep > 1) if task.ep_overlap else 0.0,
        dispatcher=task.dispatcher,
        lora_rank=0 if task.lora_rank is None else task.lora_rank,
        lora_targets=task.lora_targets,
        tables=TableOptions(
            task.sharding,
            (task.emb_optimizer or task.optimizer) if task.trains else "sgd",
            task.exchange_dtype,
            task.table_sync_steps,
        ),
        recomputed_share=_recomputed_share(job),
        widened=widened,
        fp8_recipe=task.fp8_recipe,
        offloaded=Offloaded(
            task.offload_optimizer,
            # ZeRO-Offload keeps the gradients' shard beside the optimizer's.
            task.offload_optimizer and (job.layout.main.zero >= 2 or task.offload_params),
            task.offload_params,
            task.offload_activations,
        ),
    )


def _recomputed_share(job: Job) -> Num:
    """That of the longest chunk, which stands for all."""
    if job.task.recompute_layers is None:
        return 1.0
    layers = ceil(job.partition.most_layers / job.partition.interleaving - 1e-9)
    return minimum(job.task.recompute_layers / layers, 1.0)


def _works(job: Job, options: Options) -> Iterator[BlockWork]:
    """Blocks that are placed and fed alike differ only in their layers."""
    alike: dict[tuple[object, ...], BlockWork] = {}
    for block, gradients in job.gradients:
        decodes = generates(job, block)
        lengths = block.tokens, block.source_tokens, block.sequences, block.inference_passes
        placed = block.group, block.name in job.conventions.tables.centralised, block.is_tower
        key = *map(id, lengths), *placed, _recomputes(block), decodes, gradients
        work = alike[key] = alike.get(key) or _work(job, block, gradients, options)
        # The host can run ahead of the device, but gains nothing by that in a stack of like layers.
        ahead = not block.repeats and not decodes
        yield replace(work, block=block, launching="ahead" if ahead else "paced")


def _recomputes(block: Block) -> bool:
    return bool(block.depth) or (block.is_tower and block.repeats)


def _work(job: Job, block: Block, gradients: Gradients, options: Options) -> BlockWork:
    task, layout = job.task, job.layout
    plan = layout.plans.get(block.group, layout.plans["transformer"])
    if block.name in job.conventions.tables.centralised and not task.has_strategies:
        plan = Plan(plan.micro_batch * layout.dp)
    if block.is_tower:  # the ranks that share a sequence share out its images
        plan = replace(plan, micro_batch=plan.micro_batch / plan.cp.size, cp=ALONE)
    # Sharded gradients are added as they are reduced; but a pipeline reduces only once a step.
    adds = task.trains and (plan.zero < 2 or layout.pp.size > 1)
    # Fused, the GEMM reads the sum and writes it back, in place of writing its own result.
    own = options.activation_bytes * (-1 if job.conventions.kernels.fused_accumulation else 1)
    # Where gradients are freed, a step's first pass has no sum to read.
    reads = 1 - 1 / layout.microbatches if job.conventions.kernels.frees_gradients else 1
    options = replace(
        options,
        accumulation_bytes=adds * ((1 + reads) * options.policy.gradient_bytes + own),
        recompute=task.recompute if _recomputes(block) else "none",
    )
    batch, passes = _batch(job, block, plan, generates(job, block))
    return BlockWork(block, plan, options, batch, passes, gradients, "paced")


def generates(job: Job, block: Block) -> bool:
    """Whether the job runs a block one position at a time."""
    return not job.task.trains and not block.runs_in("prefill")


def _batch(job: Job, block: Block, plan: Plan, decodes: bool) -> tuple[Batch, Num]:
    """What a block works on in one pass, and how many passes a micro-batch takes."""
    length = block.tokens(job.sample)
    used, length = where(length > 0, 1, 0), maximum(length, 1)
    source_len = block.source_tokens(job.sample) if block.source_tokens else 0
    count, cp = scale(plan.micro_batch, block.sequences(job.sample)), plan.cp.size
    used = scale(used, job.passes(block))
    if job.task.mean_seq_len is not None and block.follows_text:
        # A table's rank looks up every rank's tokens; any other block waits for the busiest.
        tokens, squares = jagged.sums(job, count, busiest=block.group != "emb")
        count, length = tokens * tokens / squares, length / job.sample.seq_len * squares / tokens
    if not decodes:
        sequences = Sequences(count, length, length)
        return Batch(count * length / cp, (sequences,), source_len, count * source_len / cp), used
    # Step by step, at the mean context. The source's keys and values are made once for all steps.
    count = count * job.task.num_beams
    sequences = Sequences(count, 1, (length + 1) / 2, "decode")
    return Batch(count, (sequences,), source_len, count * source_len, length), used * length
