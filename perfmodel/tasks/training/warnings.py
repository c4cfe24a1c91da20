"""The warnings of a task that runs in steps."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import Any

from perfmodel.arrays import GIB, scalar
from perfmodel.costs.base import CostModel
from perfmodel.engine.workload import Workload
from perfmodel.parallel.stages import total_layers
from perfmodel.results import diagnosis
from perfmodel.tasks.training.job import Job


def warnings(
    job: Job, cost_model: CostModel, figures: Mapping[str, Any], step: Workload
) -> Iterator[str]:
    model = job.model
    peak, capacity = figures["peak_memory_bytes"], figures["capacity_bytes"]
    room = scalar(job.host_memory_gib or inf) * GIB
    overfills_host = figures["host_memory_bytes"] > room
    if peak > capacity:
        doubt = diagnosis.reserve_decides(figures["allocated_bytes"], capacity)
        yield diagnosis.shortfall(peak, capacity) + ("" if overfills_host else doubt)
    if overfills_host:
        yield diagnosis.shortfall(figures["host_memory_bytes"], room, " in host memory")
    if job.recommender and "cache_hit_rate" in figures:
        yield from job.recommender.host_warnings(step.blocks)
    if "seq_len" in model.sample:
        yield from diagnosis.long_sample(job.sample.seq_len, model.max_positions)
    yield from _length_warnings(job)
    if job.syncs_rarely:
        yield (
            "sync_every_steps changes the optimizer, and so can change the model's quality; times "
            "are for as many tokens, and not for the same loss"
        )
    tunes_weights = job.task.type == "finetune" and job.task.lora_rank is None
    if tunes_weights and model.checkpoint and not model.checkpoint.inference_only:
        yield f"the checkpoint is quantised ({model.checkpoint.method}), but training widens it"
    if model.denoises and not job.task.trains and job.task.denoising_steps is None:
        yield "denoising_steps is taken as 1, so this is one step and not a finished sample"
    if figures.get("goodput", 1.0) < 0.5:
        yield "checkpoints and failures take more than half of the run's time"
    if figures.get("checkpoint_every_s", 0.0) > (job.task.checkpoint_interval_s or inf):
        yield "checkpoint_interval_s is shorter than a step, so it is taken as one step"
    yield from map(diagnosis.no_effect, sorted(job.given_keys.intersection(_idle_keys(job))))
    if job.task.trains and job.system.checkpoint_gbytes_per_s and "goodput" not in figures:
        yield diagnosis.no_effect("system.checkpoint_gbytes_per_s")
    yield from model.capture.warnings if model.capture else ()
    if cost_model.framework and job.system.power_limit_w is not None:
        yield f"the {cost_model.name} cost model's flat rates do not slow under power_limit_w"
    if not cost_model.has_range:
        return
    for system in job.system.stage_systems or [job.system]:
        yield from diagnosis.unmeasured_gpu(system)
    if job.system.network.sites > 1:
        yield "no measured run checks traffic between sites, so expect more error"
    yield from diagnosis.unmeasured_type(model.type)
    for unmeasured in sorted({"fp4", "muon"} & {job.task.precision, job.task.optimizer}):
        yield f"no measured run checks {unmeasured} here, so expect more error"
    if "input_seconds" in model.sample:
        yield "no published run checks speech models end to end, so expect more error"
        if "input_seconds" in job.given_keys and "output_tokens" not in job.given_keys:
            yield f"output_tokens is taken as {job.sample.output_len}, however long the audio is"


def _length_warnings(job: Job) -> Iterator[str]:
    task = job.task
    if task.sample_packing and not task.states_lengths:
        yield (
            "sample_packing has no mean_seq_len or lengths, so each pack is priced as one sample; "
            "packs of shorter samples are quicker"
        )
    elif task.sample_packing and task.attention == "unfused":
        yield "unfused attention computes a pack's whole square, so packing does not shorten it"
    if not (batching := job.batching):
        return
    lengths, cap = batching.lengths, job.sample.seq_len
    unstated = task.mean_seq_len is not None and task.length_spread is None
    if unstated and not lengths.varies and lengths.mean < cap and batching.kind != "max_length":
        yield "length_spread is taken as 0, so no sample waits for a longer one; give the data's"
    if lengths.recorded is not None and (cut := int((lengths.recorded > cap).sum())):
        yield f"seq_len cuts {cut:,} of the {len(lengths.recorded):,} samples in {task.lengths}"


def _idle_keys(job: Job) -> Iterator[str]:
    """Yield the keys that would act, but whose values reach no layer."""
    task = job.task
    if task.recompute == "moe" and not job.model.experts:
        yield "recompute"
    if (task.min_frozen_layer or -1) >= total_layers(job.blocks):
        yield "min_frozen_layer"
