"""Fine-tuning: which blocks are trained, and how far back gradients must flow."""

from collections.abc import Sequence
from dataclasses import replace

from perfmodel.arrays import some
from perfmodel.frameworks.conventions import Conventions
from perfmodel.lowering.options import Gradients
from perfmodel.lowering.parts.adapters import adapter_targets
from perfmodel.models.parts import Linear
from perfmodel.models.structure import Block, Sample
from perfmodel.tasks.training.config import Task


def with_gradients(
    blocks: Sequence[Block], task: Task, sample: Sample, rules: Conventions
) -> list[tuple[Block, Gradients]]:
    """Return the blocks, cut where frozen layers end, each with what backward does in it."""
    if not task.trains:  # in RL, a policy scores samples through its adapters
        adapted = task.lora_rank is not None
        return [(x, Gradients(adapters=adapted and _has_adapters(x, task))) for x in blocks]
    frozen = set(task.freeze)
    if task.freeze_layers:
        frozen.add("emb")
    if "emb" in frozen:  # and so is a head that shares its weights
        frozen |= {
            block.name for block in blocks if block.name == "head" and some(block.tied_params)
        }
    branches = {name for block in blocks for name in block.waits_for}

    tuned = []
    flows: dict[str, bool] = {}  # whether anything trained feeds the main path, or a side branch
    for block, in_trained_range in _frozen_ranges(blocks, task):
        trained = in_trained_range and block.name not in frozen
        trained = trained and some(block.tokens(sample))
        adapters = trained and task.lora_rank is not None and _has_adapters(block, task)
        weights = trained and task.lora_rank is None
        path = block.name if block.name in branches else "main"
        fed = any(flows.get(name) for name in (path, *block.waits_for))
        flows[path] = fed or weights or adapters
        always = rules.update.frozen_backward and block.name not in rules.update.skipped_if_frozen
        tuned.append((block, Gradients(flows[path] or always, weights, adapters)))
    return tuned


def _frozen_ranges(blocks: Sequence[Block], task: Task) -> list[tuple[Block, bool]]:
    """Return the blocks, and whether each lies between `freeze_layers` and `min_frozen_layer`."""
    low, high = task.freeze_layers, task.min_frozen_layer
    if not low and high is None:
        return [(block, True) for block in blocks if not block.depth or some(block.repeat)]
    pieces = []
    start = 0
    for block in blocks:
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
        ranges = (below, False), (under - below, True), (block.repeat - under, False)
        pieces += [(replace(block, repeat=count), trained) for count, trained in ranges if count]
        start += block.repeat * block.depth
    return pieces


def _matrices(block: Block) -> list[Linear]:
    return [part for layer in block.layers for part in layer.parts if isinstance(part, Linear)]


def _has_adapters(block: Block, task: Task) -> bool:
    return any(adapter_targets(part, task.lora_targets) for part in _matrices(block))


def matrix_names(blocks: Sequence[Block]) -> set[str]:
    """Return what `lora_targets` may name."""
    parts = [part for block in blocks for part in _matrices(block)]
    packed = {part.name for part in parts if part.packed}
    return packed | {name for part in parts for name, _ in part.fuses or ((part.name, 0),)}
