"""The warnings of a task that runs in steps."""

from collections.abc import Iterator, Mapping
from typing import Any

from perfmodel.costs.base import CostModel
from perfmodel.models.parts import Tables
from perfmodel.parallel.stages import total_layers
from perfmodel.results import diagnosis
from perfmodel.tasks.training.config import LAYER_GROUPS, SAMPLE_KEYS
from perfmodel.tasks.training.finetune import FREEZE_SWITCHES
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.step import generates

_LARGEST_MEASURED_TABLES = 2e11  # parameters; the measured recommenders are all Criteo-sized


def warnings(job: Job, cost_model: CostModel, figures: Mapping[str, Any]) -> Iterator[str]:
    model = job.model
    if not figures["fits"]:
        yield diagnosis.shortfall(figures["peak_memory_bytes"], figures["capacity_bytes"])
    if "seq_len" in model.sample and job.sample.seq_len > (model.max_positions or float("inf")):
        yield f"seq_len {job.sample.seq_len} exceeds the {model.max_positions} model positions"
    yield from _without_effect(job)
    if cost_model.framework and job.task.framework != cost_model.framework:
        yield f"framework has no effect under the {cost_model.name} cost model"
    if cost_model.name != "calibrated":
        return
    yield from diagnosis.unmeasured_gpu(job.system)
    if "input_seconds" in model.sample:
        yield "no published run checks speech models end to end, so expect more error"
        if "input_seconds" in job.given_keys and "output_tokens" not in job.given_keys:
            yield f"output_tokens is taken as {job.sample.output_len}, however long the audio is"
    tables = [part for layer in model.layers for part in layer.core if isinstance(part, Tables)]
    if sum(part.params for part in tables) > _LARGEST_MEASURED_TABLES:
        yield "no measured run has tables this large, so expect more error"


def _without_effect(job: Job) -> Iterator[str]:
    """Keys that this model or task gives nothing to act on. A switch that only waits for a degree
    above 1, as in a sweep, is no cause for a warning."""
    task, model = job.task, job.model
    layers, experts = total_layers(job.blocks), bool(model.experts)
    modules, groups = {block.name for block in job.blocks}, {block.group for block in job.blocks}
    needs = {
        **{
            key: (name in model.sample, "a model that reads it")
            for name, key in SAMPLE_KEYS.items()
        },
        **{f"freeze_{name}": (name in modules, f"a module {name}") for name in FREEZE_SWITCHES},
        **{f"{name}_parallel": (name in groups, f"{name} layers") for name in LAYER_GROUPS},
        **dict.fromkeys(("sharding", "emb_optimizer"), (model.has_tables, "embedding tables")),
        **dict.fromkeys(("etp", "routing", "dispatcher", "ep_overlap"), (experts, "experts")),
        "recompute": (experts, "experts")
        if task.recompute == "moe"
        else (layers > 0, "a transformer"),
        "min_frozen_layer": ((task.min_frozen_layer or 0) < layers, "that many layers"),
        "shard_degree": (task.zero > 0, "zero above 0"),
        "num_beams": (any(generates(job, block) for block in job.blocks), "speech inference"),
    }
    changed = task.model_dump(include=job.given_keys & set(needs), exclude_defaults=True)
    return diagnosis.without_effect(changed, needs)
