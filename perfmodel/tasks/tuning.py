"""Fine-tuning: which blocks are trained, and how far back gradients must flow."""

from dataclasses import replace

from perfmodel.arrays import some
from perfmodel.models.parts import Linear
from perfmodel.models.structure import Block
from perfmodel.tasks.job import Job
from perfmodel.tasks.lowering import adapter_targets
from perfmodel.tasks.recipe import Tuning

FREEZE_SWITCHES = ("emb", "bot_mlp", "top_mlp", "transformer")


def tuned_blocks(job: Job) -> list[tuple[Block, Tuning]]:
    """The job's blocks, cut where frozen layers end, each with what backward does in it."""
    task, rules = job.task, job.conventions
    if not task.trains:
        return [(block, Tuning()) for block in job.blocks]
    frozen = {*task.freeze, *(name for name in FREEZE_SWITCHES if getattr(task, f"freeze_{name}"))}
    if task.freeze_layers:
        frozen.add("emb")
    if "emb" in frozen:  # and so is a head that shares its weights
        frozen |= {
            block.name for block in job.model.deployed if block.name == "head" and _is_tied(block)
        }
    branches = {name for block in job.blocks for name in block.waits_for}

    tuned = []
    flows: dict[str, bool] = {}  # whether anything trained feeds the main path, or a side branch
    for block, in_trained_range in _cut(job):
        trained = in_trained_range and block.name not in frozen
        trained = trained and some(block.tokens(job.sample))
        adapters = trained and task.lora_rank is not None and _has_adapters(block, job)
        weights = trained and task.lora_rank is None
        path = block.name if block.name in branches else "main"
        fed = any(flows.get(name) for name in (path, *block.waits_for))
        flows[path] = fed or weights or adapters
        always = rules.frozen_backward and block.name not in rules.skipped_if_frozen
        tuned.append((block, Tuning(flows[path] or always, weights, adapters)))
    return tuned


def _cut(job: Job) -> list[tuple[Block, bool]]:
    """Blocks, and whether each lies between `freeze_layers` and `min_frozen_layer`."""
    low, high = job.task.freeze_layers, job.task.min_frozen_layer
    pieces = []
    start = 0
    for block in job.blocks:
        if not block.depth:
            pieces.append((block, True))
            continue
        below, under = (
            block.repeat
            if edge is None
            else min(max(round((edge - start) / block.depth), 0), block.repeat)
            for edge in (low, high)
        )
        under = max(under, below)
        for repeat, trained in (
            (below, False),
            (under - below, True),
            (block.repeat - under, False),
        ):
            if repeat:
                pieces.append((replace(block, repeat=repeat), trained))
        start += block.repeat * block.depth
    return pieces


def _matrices(block: Block) -> list[Linear]:
    return [part for layer in block.layers for part in layer.parts if isinstance(part, Linear)]


def _is_tied(block: Block) -> bool:
    return any(part.tied for part in _matrices(block))


def _has_adapters(block: Block, job: Job) -> bool:
    return any(adapter_targets(part, job.task.lora_targets) for part in _matrices(block))


def matrix_names(job: Job) -> set[str]:
    """What `lora_targets` may name."""
    parts = [part for block in job.blocks for part in _matrices(block)]
    return {name for part in parts for name, _ in part.fuses or ((part.name, 0),)}
