"""Lower one layer: its steps on one device in each pass, and what it holds there."""

import perfmodel.lowering.parts  # noqa: F401 (it registers their lowerings)
from perfmodel.arrays import Num, scale, some, total
from perfmodel.lowering.lowered import LoweredLayer
from perfmodel.lowering.lowered import Weights as Weights
from perfmodel.lowering.options import Batch, Gradients, Options
from perfmodel.lowering.part import Context, lower_part
from perfmodel.lowering.parts.routing import Permutation
from perfmodel.lowering.passes import (
    Placed,
    PlacedLayer,
    backward_steps,
    forward_steps,
    recomputed_steps,
)
from perfmodel.lowering.recompute import recompute_for
from perfmodel.lowering.saved import layer_tensors
from perfmodel.lowering.shards import core_context
from perfmodel.lowering.tensor_parallel import LayerCollectives, outside_tokens, tensor_collectives
from perfmodel.models.parts import Embedding, Linear, Pointwise
from perfmodel.models.structure import Layer
from perfmodel.operations import Collective, Group, MemoryPass
from perfmodel.parallel.layout import ALONE, Plan
from perfmodel.program import Run, Step


def lower_layer(
    layer: Layer,
    plan: Plan,
    options: Options,
    gradients: Gradients,
    batch: Batch,
    ends_unit: bool = False,
) -> LoweredLayer:
    """`ends_unit` says that it is the last of the layers that are checkpointed as one."""
    route = _collectives(layer, plan, options, batch.tokens)
    tokens, formats = outside_tokens(plan, batch.tokens), options.format_of(layer.kind)
    outside = Context(options, gradients, batch, formats, tokens, plan.cp, module_of(layer))
    inside = core_context(layer, plan, route, outside)
    before = [(part, lower_part(part, outside)) for part in layer.before]
    core = [(part, lower_part(part, inside)) for part in layer.core]
    after = [(part, lower_part(part, outside)) for part in layer.after]
    if layer.scan:
        _sum_inner_rows(core, route.group, options)
    elif layer.kind == "head" and options.conventions.sharding.gathers_logits:
        _gather_logits(core, plan, route.group, inside)
    elif layer.kind == "experts":
        sorting = Permutation(layer.inputs, plan.ep.size > 1, plan.etp.size)
        after.insert(0, (sorting, lower_part(sorting, inside)))
    regather = _kv_regather(layer, plan, inside)
    placed = PlacedLayer(layer, before, core, after, route, regather, options)

    copies = options.local_experts(layer, plan) if layer.kind == "experts" else 1.0
    dense, cores = _weights(before + after, gradients, 1.0), _weights(core, gradients, copies)
    redo = recompute_for(options.recomputation.policy, layer, options.recomputation.share)
    backward: list[Step] = []
    deferrable: list[Step] = []
    if gradients.backward:
        backward += recomputed_steps(placed, redo, ends_unit)
        backward += backward_steps(placed)
        backward += _accumulation(dense + cores, outside)
        deferrable = [step for _, x in (*before, *core, *after) for step in x.weight_gradient]
    return LoweredLayer(
        forward_steps(placed),
        backward,
        layer_tensors(placed, plan, outside, inside, redo),
        deferrable,
        dense if layer.kind == "experts" else dense + cores,
        cores if layer.kind == "experts" else Weights(),
        imbalance=inside.share * route.group.size - 1,
    )


def module_of(layer: Layer) -> str:
    """Return a layer's name in the module paths of its operations."""
    return "shared_expert" if layer.joined else layer.kind


def _collectives(layer: Layer, plan: Plan, options: Options, tokens: Num) -> LayerCollectives:
    """Return how a TP group's `tokens` reach the core of a layer."""
    matrices = [part for part in layer.core if isinstance(part, (Linear, Embedding))]
    if not any(part.split not in ("none", False) for part in matrices):
        return LayerCollectives(ALONE, outside_tokens(plan, tokens) * layer.top_k)
    if layer.kind == "experts":
        return options.policy.expert_collectives(layer, plan, options.exchanges, tokens)
    group = plan.mlp_tp if layer.kind == "mlp" else plan.tp
    return tensor_collectives(layer, plan, options.exchanges, tokens, group)


def _sum_inner_rows(core: Placed, group: Group, options: Options) -> None:
    """A row-parallel matrix before the core's end leaves partial sums that every rank needs whole,
    and so do their gradients."""
    for part, lowered in core[:-1]:
        if isinstance(part, Linear) and part.split == "row" and some(group.size > 1):
            name, library = f"{part.name} output", options.exchanges.all_reduce
            op = Collective(name, "all_reduce", "tp", group, lowered.output_bytes, library)
            lowered.forward = [*lowered.forward, *options.policy.blocking(op)]
            lowered.input_gradient = [*options.policy.blocking(op), *lowered.input_gradient]


def _gather_logits(core: Placed, plan: Plan, group: Group, inside: Context) -> None:
    """Without a parallel loss, every rank gathers all the logits and computes the whole loss."""
    if plan.sequence_parallel or not some(group.size > 1):
        return
    loss = core[-1][0]
    if not isinstance(loss, Pointwise) or inside.options.kernels.loss == "chunked":
        return
    whole = lower_part(loss, inside._replace(share=1.0))
    gather = Collective("logits", "all_gather", "tp", group, whole.output_bytes)
    whole.forward = [Run(gather), *whole.forward]
    core[-1] = loss, whole


def _kv_regather(layer: Layer, plan: Plan, context: Context) -> list[Step]:
    """Megatron shards Q, K and V evenly even past the KV heads, then gathers them again."""
    scores, rules = layer.scores, context.options.conventions.sharding
    if not scores or scores.is_latent or rules.spare_kv_ranks != "gather":
        return []
    if not some(spare := plan.tp.size > scores.kv_heads):
        return []
    width = scores.heads * scores.qk_dim + scores.cached_elements
    size_bytes = context.tokens * spare * (width * context.options.activation_bytes)
    return [Run(Collective("qkv regather", "all_gather", "tp", plan.tp, size_bytes))]


def _accumulation(weights: Weights, context: Context) -> list[Step]:
    """Return the step that adds a layer's gradients to those of earlier micro-batches."""
    moved_bytes, share = context.options.accumulation
    if not (moved_bytes and weights.trained_tensors and some(share)):
        return []
    kernels = (
        1 if context.options.conventions.kernels.fused_accumulation else weights.trained_tensors
    )
    size_bytes, shape = weights.trained * moved_bytes, (weights.trained,)
    op = MemoryPass(
        "accumulate gradients", size_bytes, kernels=kernels, shape=shape, module=context.module
    )
    return [Run(op, share)]


def _weights(parts: Placed, gradients: Gradients, copies: Num) -> Weights:
    if not parts:
        return Weights()
    params = scale(total([lowered.params for _, lowered in parts]), copies)
    stored_bytes = scale(total([lowered.stored_bytes for _, lowered in parts]), copies)
    tensors = sum([lowered.trained_tensors for _, lowered in parts])
    if not gradients.adapters:
        frozen = total([lowered.frozen_params for _, lowered in parts])
        trained = params - scale(frozen, copies) if some(frozen) else params
        return Weights(params, stored_bytes, trained if gradients.weights else 0.0, tensors)
    adapters = total(lowered.adapter_params for _, lowered in parts) * copies
    return Weights(params + adapters, stored_bytes + 2 * adapters, adapters, tensors)
