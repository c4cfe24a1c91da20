"""Which layouts of a task that runs in steps are legal."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from perfmodel.arrays import Mask, Num, divides, divisors, integer, minimum, scalar, some
from perfmodel.errors import ConfigError, either, suggest
from perfmodel.lowering.constraints import (
    Rule,
    images_rule,
    multiples,
    nearest,
    no_experts_rule,
    shard_rule,
    shown,
)
from perfmodel.models.lengths import widest_spread
from perfmodel.models.parts import Scan, Scores, ShortConv
from perfmodel.operations import Group
from perfmodel.parallel.stages import total_layers
from perfmodel.tasks.training.captured import captured_rules
from perfmodel.tasks.training.config import LAYER_GROUPS, LENGTH_KEYS
from perfmodel.tasks.training.finetune import matrix_names
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.pipeline import pipeline_rules
from perfmodel.tasks.training.spellings import FREEZE_SWITCHES


def rules(job: Job) -> Iterator[Rule]:
    """Yield the rules in order. Each may take those before it to hold."""
    yield from captured_rules(job, job.model.capture) if job.model.capture else ()
    _check_keys(job)
    yield Rule(
        "world_size must be at most num_devices",
        job.system.num_devices <= job.given_gpus,
        lambda: f"the system has {shown(job.given_gpus)} GPUs; leave world_size out to use all",
    )
    yield images_rule("seq_len", job.model, job.sample)
    if job.task.states_lengths and job.sample.images_per_sample:
        mean = replace(job.sample, seq_len=job.row_tokens / job.row_sequences)
        yield images_rule("mean_seq_len", job.model, mean)
    if job.model.denoises and job.task.seq_len is not None:
        prompt = job.model.joined_tokens(job.sample)
        yield Rule(
            "seq_len must exceed the prompt's tokens, which it includes",
            job.task.seq_len > prompt,
            lambda: f"the prompt has {shown(prompt)}; raise seq_len, or lower input_tokens",
        )
    yield from _strategy_rules(job) if job.task.has_strategies else _grid_rules(job)
    yield from _batch_rules(job)
    yield from job.recommender.rules() if job.recommender else ()
    yield from _length_rules(job)
    yield from _group_rules(job) if job.task.has_strategies else ()
    yield from _tensor_rules(job)
    if not job.task.has_strategies:
        yield from _expert_rules(job)
        yield from pipeline_rules(job)


def _check_keys(job: Job) -> None:
    """Raise on faults that no choice of degrees can mend."""
    task, gpu = job.task, job.system.gpu
    gpu.peak_flops(task.precision)
    if task.precision == "fp8" and task.fp8_recipe == "mxfp8" and not gpu.supports("fp4"):
        raise ConfigError(
            f"fp8_recipe mxfp8 needs tensor cores that scale by blocks, as those with fp4 do; on "
            f"{gpu.name} use blockwise"
        )
    if task.trains and task.global_batch is None and not task.has_strategies:
        raise ConfigError("task: 'global_batch' is required, in samples per step")
    if (job.batching or task.sample_packing) and not (
        "seq_len" in job.model.sample and some(job.sample.seq_len)
    ):
        key = next(
            key for key in LENGTH_KEYS if getattr(task, key) is not None and key in job.given_keys
        )
        way = "give seq_len, their cap" if "seq_len" in job.model.sample else "remove it"
        raise ConfigError(f"{key} is for samples that are sequences of up to seq_len tokens; {way}")
    if task.objective != "sft" and job.recommender:
        raise ConfigError(f"objective {task.objective} is not for recommenders; remove it")
    if some(task.freeze_layers > (layers := total_layers(job.blocks))):
        raise ConfigError(
            f"freeze_layers = {task.freeze_layers}: the model has {layers} transformer layers"
        )
    modules = {block.name for block in job.blocks}
    for key, names, known in (
        ("freeze", set(task.freeze).difference(FREEZE_SWITCHES), modules),
        (
            "lora_targets",
            task.lora_targets,
            matrix_names(job.blocks) if task.lora_targets else set(),
        ),
    ):
        for name in set(names) - known:
            raise ConfigError(f"{key} = '{name}': the model has none; {suggest(name, known)}")
    if task.type == "finetune" and not any(t.weights or t.adapters for _, t in job.gradients):
        raise ConfigError("everything is frozen; leave something to train, or use type inference")


def _grid_rules(job: Job) -> Iterator[Rule]:
    task, degrees, world = job.task, job.degrees, job.system.num_devices
    ranks = task.tp * task.cp * task.pp
    yield Rule(
        "tp x cp x pp must divide num_devices",
        divides(ranks, world),
        lambda: (
            f"{task.tp} x {task.cp} x {task.pp} = {ranks} does not divide {world}; "
            f"use {multiples(world, ranks)} GPUs, or degrees whose product is "
            f"{nearest(ranks, divisors(integer(world)))}"
        ),
    )
    if task.dp is not None:
        yield Rule(
            "dp must be num_devices / (tp x cp x pp)",
            degrees.dp == task.dp,
            lambda: f"dp is {task.dp}, not {shown(degrees.dp)}; leave dp out",
        )
    for axis, size in degrees._asdict().items():
        if axis in ("tp", "cp", "dp", "pp", "ep") and axis not in task.order.split("-"):
            yield Rule(f"order must name {axis}", size == 1, lambda: f"it is '{task.order}'")
    if task.shard_degree is not None:
        replicas = degrees.dp * task.cp
        yield Rule(
            "shard_degree must divide dp x cp",
            divides(task.shard_degree, replicas) & _is_whole(job.layout.main.levels[-1].group),
            lambda: (
                f"{task.shard_degree} does not cut {shown(replicas)} replicas evenly; "
                f"use {nearest(task.shard_degree or 1, divisors(int(replicas)))}"
            ),
        )


def _strategy_rules(job: Job) -> Iterator[Rule]:
    task, world = job.task, job.system.num_devices
    for group in LAYER_GROUPS:
        strategies, sizes, _ = task.strategy(group)
        if not strategies:
            continue
        covered = job.layout.plans[group].levels[0].group.world
        yield Rule(
            f"{group}_parallel_degree must multiply to num_devices",
            covered == world,
            lambda s=sizes, c=covered: f"{list(s)} makes {c}, and the system has {world}",  # type: ignore[misc]
        )
    for group in LAYER_GROUPS:
        local, replicas = task.strategy(group)[2], job.replicas(group)
        if local is not None:
            yield Rule(
                "every layer group must see the same global batch",
                local * replicas == job.global_batch,
                lambda g=group, n=local, r=replicas: (  # type: ignore[misc]
                    f"local_{g}_bs {n} x {r} replicas is not {shown(job.global_batch)}; "
                    f"set it to {shown(job.global_batch / r)}"
                ),
            )


def _batch_rules(job: Job) -> Iterator[Rule]:
    task, batch, dp = job.task, job.global_batch, job.replicas(job.main_group)
    yield Rule(
        "dp must divide global_batch",
        divides(dp, batch),
        lambda: (
            f"dp {shown(dp)} does not divide {shown(batch)}; "
            f"the nearest batches are {multiples(batch, dp * (task.micro_batch or 1))}"
        ),
    )
    if task.max_num_tokens is not None:
        return
    yield Rule(
        "dp x micro_batch must divide global_batch",
        divides(1, job.microbatches) & divides(job.microbatches, batch / dp),
        lambda: (
            f"each of {shown(dp)} replicas has {shown(batch / dp)} samples; use micro_batch "
            f"{nearest(batch / dp / job.microbatches, divisors(int(batch / dp)))}, or global_batch "
            f"{multiples(batch, dp * (task.micro_batch or task.pp))}"
        ),
    )


def _length_rules(job: Job) -> Iterator[Rule]:
    task, cap = job.task, job.sample.seq_len
    if task.mean_seq_len is not None:
        yield Rule(
            "mean_seq_len must be at most seq_len, the longest",
            task.mean_seq_len <= cap,
            lambda: f"seq_len is {shown(cap)}; give the mean of the samples as it cuts them",
        )
        if task.length_spread is not None:
            widest = widest_spread(task.mean_seq_len, cap)
            yield Rule(
                "length_spread must leave the lengths between 0 and seq_len",
                task.length_spread <= widest + 1e-9,
                lambda: (
                    f"at this mean it is at most {scalar(widest):.3g}; lower it, or raise seq_len"
                ),
            )
    if job.batching and task.max_num_tokens is not None:
        longest = job.batching.longest_row * job.row_sequences
        yield Rule(
            "max_num_tokens must hold the longest sample, pair or pack",
            task.max_num_tokens >= longest,
            lambda: f"that has {shown(longest)} tokens; raise it, or lower seq_len",
        )


def _group_rules(job: Job) -> Iterator[Rule]:
    batch = job.global_batch / job.microbatches
    for group in dict.fromkeys(x.group for x in job.blocks if x.group in LAYER_GROUPS):
        replicas = job.replicas(group) if job.strategy(group)[0] else 1
        yield Rule(
            f"the replicas of {group}_parallel must each get whole samples",
            divides(replicas, batch),
            partial("{} of them share {}; use a larger batch, or fewer".format, replicas, batch),
        )


def _tensor_rules(job: Job) -> Iterator[Rule]:
    task, model = job.task, job.model
    plan = job.layout.plans["transformer"]
    if not model.madmax_format or not task.has_strategies:
        yield shard_rule("tp", plan.tp.size, model, "attention", job.conventions)
        yield shard_rule("tp", job.layout.main.tp.size, model, "mlp", job.conventions)
    yield from _context_rules(job)
    if "seq_len" in model.sample:
        # Causal attention is balanced by giving each rank two pieces of the sequence.
        scores = [layer.scores for layer in model.main_layers if layer.scores]
        scores = [each for each in scores if each.causal]
        by_queries = any(task.cp_kind != "all_to_all" or each.is_sparse for each in scores)
        pieces = task.cp * (1 + (task.cp > 1) * by_queries)
        length = job.sample.seq_len
        if task.sequence_parallel and job.conventions.sharding.shards == "even":
            ranks = plan.tp.size * task.cp
            yield Rule(
                "sequence_parallel needs tp x cp to divide seq_len",
                divides(ranks, length),
                lambda: (
                    f"{shown(ranks)} does not divide {shown(length)}; "
                    f"use {multiples(length, ranks)}"
                ),
            )
        yield Rule(
            "cp must cut seq_len evenly",
            divides(pieces, length),
            lambda: (
                f"{shown(length)} is not a multiple of {pieces}; use {multiples(length, pieces)}"
            ),
        )


def _context_rules(job: Job) -> Iterator[Rule]:
    task, parts = job.task, [part for layer in job.model.main_layers for part in layer.core]
    mixes = any(isinstance(part, Scores | Scan | ShortConv) for part in parts)
    yield Rule("cp needs attention", (task.cp == 1) | mixes, lambda: "set cp to 1")
    if task.cp_kind == "all_to_all":
        counts: list[Num] = [x.heads for x in parts if isinstance(x, Scores) and not x.is_sparse]
        heads = reduce(minimum, counts or [0])
        yield Rule(
            "tp x cp must divide the heads under all_to_all",
            (task.cp == 1) | divides(task.tp * task.cp, heads),
            lambda: f"{task.tp} x {task.cp} does not divide {heads}; use cp_kind ring",
        )
    if scans := [part for part in parts if isinstance(part, Scan)]:
        # The delta rules' kernels keep a key head with its value heads.
        sizes = (x.groups if "delta" in x.rule else x.heads for x in scans)
        units: Any = reduce(np.gcd, map(np.int64, sizes))
        what = "key heads" if any(x.rule == "delta" for x in scans) else "heads"
        yield Rule(
            f"tp x cp must divide the {what} of a scan",
            (task.cp == 1) | divides(task.tp * task.cp, units),
            lambda: (
                f"{task.tp} x {task.cp} does not divide {units}, and every cp_kind splits a scan "
                "by heads; use cp "
                + nearest(
                    task.cp, [n for n in divisors(units) if n == 1 or divides(task.tp * n, units)]
                )
            ),
        )


def _expert_rules(job: Job) -> Iterator[Rule]:
    task, degrees = job.task, job.degrees
    if not some(experts := job.model.experts):
        yield no_experts_rule(task.ep)
        return
    stage = job.system.num_devices / task.pp

    def legal_ep() -> str:
        legal = [n for n in divisors(experts) if divides(n * degrees.etp, stage)]
        return f"use ep {either(legal)}" if legal else "use a smaller etp"

    yield Rule(
        "ep must divide the experts",
        divides(task.ep, experts)
        if job.conventions.sharding.shards == "even"
        else task.ep <= experts,
        lambda: f"ep is {task.ep} and there are {experts}; {legal_ep()}",
    )
    plan = job.layout.main
    yield Rule(
        "etp x ep must divide the GPUs of a stage",
        divides(task.ep * degrees.etp, stage) & _is_whole(plan.ep) & _is_whole(plan.etp),
        lambda: f"{degrees.etp} x {task.ep} does not tile {shown(stage)}; {legal_ep()}",
    )
    yield Rule(
        "shard_degree must leave whole copies of the experts",
        divides(plan.levels[-1].group.size, stage / (task.ep * degrees.etp)) | (task.zero == 0),
        lambda: f"use a multiple of {shown(task.ep * degrees.etp / task.tp)}, or leave it out",
    )
    yield shard_rule("etp", degrees.etp, job.model, "experts", job.conventions)
    if job.conventions.sharding.experts_need_sequence_parallel and not task.sequence_parallel:
        yield Rule(
            "experts with tp above 1 need sequence_parallel",
            task.tp == 1,
            lambda: f"{job.conventions.name} requires it; set sequence_parallel to true",
        )


def _is_whole(group: Group) -> Mask:
    whole: Mask = True
    for axis in group.axes:
        whole = whole & divides(1, axis.size) & divides(1, axis.stride)
    return whole
