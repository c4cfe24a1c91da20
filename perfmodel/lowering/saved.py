"""A layer's tensors: what each part saves for backward, and what recomputation leaves of that."""

from perfmodel.arrays import Num, add, masked, scale, some, total
from perfmodel.lowering.lowered import LayerTensors, PartBackward
from perfmodel.lowering.part import Context, LoweredPart
from perfmodel.lowering.passes import PlacedLayer
from perfmodel.lowering.recompute import SAVED, Recompute
from perfmodel.models.parts import Linear, Part, Pointwise, Scores
from perfmodel.parallel.layout import Plan

_PURPOSES = {"logits": "logits", "cast weights": "weights"}  # by tag; all others are activations


def layer_tensors(
    placed: PlacedLayer, plan: Plan, outside: Context, inside: Context, redo: Recompute
) -> LayerTensors:
    layer, is_head = placed.layer, placed.layer.kind == "head"
    width = layer.inputs if is_head else layer.width
    stream_bytes = placed.core[0][1].stream_bytes if placed.core else None
    if stream_bytes is None:
        stream_bytes = outside.tokens * (width * placed.options.stream_bytes)
    outputs = [lowered.output_bytes for _, lowered in placed.core if not is_head]
    widest_bytes = total([*outputs, *(lowered.scratch_bytes for _, lowered in placed.core)])
    logits_bytes = total(lowered.logits_bytes for _, lowered in placed.core) if is_head else 0.0
    if not outside.gradients.backward:
        return LayerTensors(stream_bytes, widest_bytes, logits_bytes)

    kept: dict[str, Num] = {}
    recomputed: dict[str, Num] = {}
    backward, cached_bytes = [], list[Num]()
    copies = placed.options.local_experts(layer, plan) if layer.kind == "experts" else 1.0
    # A recomputed layer keeps its input, which its first norm may be saving anyway.
    input_share = redo.keeps("block input" if layer.is_first else "layer input")
    input_bytes = scale(stream_bytes, input_share)
    for index, (lowered, saved, in_core) in enumerate(_saved_by_part(placed, plan, inside)):
        freed: dict[str, Num] = {}
        if index == 0 and some(input_share):
            kept["activations"] = freed["activations"] = input_bytes
        for tag, size_bytes in saved.items():
            purpose, stays = _PURPOSES.get(tag, "activations"), scale(size_bytes, redo.keeps(tag))
            again: Num = 0.0
            if redo.restores(tag):
                if index == 0 and lowered.keeps_input and some(input_share):
                    size_bytes = size_bytes - stream_bytes
                again = masked(size_bytes, redo.layers > 0)
                recomputed[purpose] = add(recomputed.get(purpose, 0.0), again)
                is_trained = outside.gradients.weights and some(lowered.trained_tensors)
                if tag == "cast weights" and is_trained:  # autocast caches no frozen weight
                    cached_bytes.append(size_bytes - stays)
            kept[purpose] = add(kept.get(purpose, 0.0), stays)
            freed[purpose] = add(freed.get(purpose, 0.0), add(stays, again))
        working = {"logits" if is_head and in_core else "activations": lowered.backward_bytes}
        owned = scale(lowered.trained(outside.gradients), copies if in_core else 1.0)
        computed = add(owned, lowered.borrowed_params if outside.gradients.weights else 0.0)
        backward.append(PartBackward(working, freed, computed, owned))
    sizes = stream_bytes, widest_bytes, logits_bytes
    return LayerTensors(*sizes, kept, recomputed, total(cached_bytes), backward[::-1])


def _saved_by_part(
    placed: PlacedLayer, plan: Plan, inside: Context
) -> list[tuple[LoweredPart, dict[str, Num], bool]]:
    """Return each part in forward's order, with its saved bytes under the tags that `Recompute`
    reads, and whether it is in the core."""
    options = placed.options
    core: list[dict[str, Num]] = []
    previous: Part | None = None
    for part, lowered in placed.core:
        core.append(saved := _tagged(lowered))
        if "input" in lowered.saved:
            tag, share = _core_input(placed, plan, part, previous, inside.share)
            saved[tag] = add(saved.get(tag, 0.0), scale(lowered.saved["input"], share))
        if isinstance(part, Linear) and options.recomputation.policy == "per_op":
            saved["matmuls"] = lowered.output_bytes
        previous = part
    scores = placed.layer.scores
    fused = scores and options.kernels.attention != "unfused"
    if fused and not any("attention output" in saved for saved in core):
        # The fused kernel needs its own output, even if the frozen matrix after it does not.
        at = placed.layer.core.index(scores)
        core[at]["attention output"] = placed.core[at][1].output_bytes

    outer = [(lowered, _tagged(lowered), False) for _, lowered in (*placed.before, *placed.after)]
    # Matrices outside the core all read the same normalised input.
    for lowered, saved, _ in outer:
        if "input" in lowered.saved:
            saved["norm output"] = lowered.saved["input"]
            break
    inner = [(lowered, saved, True) for (_, lowered), saved in zip(placed.core, core, strict=True)]
    return [*outer[: len(placed.before)], *inner, *outer[len(placed.before) :]]


def _tagged(lowered: LoweredPart) -> dict[str, Num]:
    """Return what a part saves besides its input. A tag of the user's own counts as pointwise."""
    saved: dict[str, Num] = {}
    for name, size_bytes in lowered.saved.items():
        if name != "input":
            tag = name if name in SAVED else "pointwise"
            saved[tag] = add(saved.get(tag, 0.0), size_bytes)
    return saved


def _core_input(
    placed: PlacedLayer, plan: Plan, part: Part, previous: Part | None, share: Num
) -> tuple[str, Num]:
    """Return the tag of the input that a part of the core saves, and the share that it holds."""
    layer = placed.layer
    if layer.kind == "experts" and previous is None:
        return "routing", 1.0
    if isinstance(part, Linear):
        if layer.scan or (layer.scores and layer.scores.is_sparse):
            if part.split == "none":  # an indexer's or a gate's matrix, whose input is kept already
                return "norm output", 0.0
            if isinstance(previous, Scores):  # a grouped matrix reads only this rank's heads
                return "attention output", share if part.split == "column" else 1.0
        if part.split == "column":
            if layer.joined:  # a shared expert reads the tensor that the router keeps
                return "norm output", 0.0
            if layer.shares_input and not placed.options.precision.autocast:  # which casts a copy
                return "norm output", 0.0
            regathers = placed.options.conventions.sharding.regathers_input
            return "norm output", 1 / plan.tp.size if plan.sequence_parallel and regathers else 1.0
    return "norm output" if isinstance(previous, Pointwise) else "attention output", 1.0
