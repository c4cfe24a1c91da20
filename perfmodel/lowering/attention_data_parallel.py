"""Attention data parallelism: ranks hold different requests, and share the MLPs and experts.

Everything waits for the busiest attention rank; layers that gather several ranks see the mean one.
"""

from dataclasses import replace

from perfmodel.arrays import Mask, Num, ceil, maximum, some, where
from perfmodel.frameworks.conventions import Conventions
from perfmodel.lowering.layer import lower_layer
from perfmodel.lowering.lowered import LoweredLayer
from perfmodel.lowering.options import Batch, Gradients, Options
from perfmodel.models.structure import Layer
from perfmodel.operations import Axis, Collective, Group
from perfmodel.parallel.layout import Plan
from perfmodel.program import Run, Step, overlapped, present, scaled


def dispatches(plan: Plan, conventions: Conventions) -> Mask:
    """Whether tokens travel to their experts. If not, every rank sees them all."""
    return (plan.ep.size > 1) & ((plan.dp.size > 1) | conventions.serving.always_dispatches)


def lower_uneven_layer(
    layer: Layer, plan: Plan, options: Options, gradients: Gradients, batch: Batch
) -> LoweredLayer:
    if layer.kind == "head":  # it sees the sampled positions, and one rank needs all their logits
        lowered = lower_layer(layer, plan, options, gradients, Batch(batch.sampled, ()))
        size_bytes = batch.sampled * (layer.outputs * options.activation_bytes)
        return _then(lowered, Collective("logits", "all_gather", "tp", plan.tp, size_bytes))
    if layer.kind == "experts":
        return _experts(layer, plan, options, gradients, batch)
    if layer.joined:
        return _shared_expert(layer, plan, options, gradients, batch)
    if layer.kind == "mlp":
        batch = replace(batch, tokens=_gathered(batch, plan.mlp_tp.size / plan.tp.size))
    return lower_layer(layer, plan, options, gradients, batch)


def _shared_expert(
    layer: Layer, plan: Plan, options: Options, gradients: Gradients, batch: Batch
) -> LoweredLayer:
    """Replicated under attention dp. Otherwise it is sharded like an MLP, and its sum rides on the
    routed experts' all-reduce if they have one."""
    plan = replace(plan, mlp_tp=_alone(plan.mlp_tp, plan.dp.size > 1))
    lowered = lower_layer(layer, plan, options, gradients, batch)
    kernels = [step for step in lowered.forward if not _is_tp(step)]
    sums = [step for step in lowered.forward if _is_tp(step)]
    own = 1.0 * dispatches(plan, options.conventions)
    return replace(lowered, forward=kernels + (scaled(sums, own) if some(own) else []))


def _experts(
    layer: Layer, plan: Plan, options: Options, gradients: Gradients, batch: Batch
) -> LoweredLayer:
    own, sent, tp = batch.tokens, dispatches(plan, options.conventions), plan.tp.size
    groups = plan.etp.size / tp
    # Each rank of a TP group dispatches its own share of the group's tokens.
    batch = replace(batch, tokens=where(sent, _mean(batch) / tp, _gathered(batch, groups)))
    apart = replace(plan, tp=_alone(plan.tp, sent)) if some(sent) else plan
    lowered = lower_layer(layer, apart, options, gradients, batch)
    if (limit := options.conventions.serving.gather_round_tokens) and some(groups > 1):
        hidden = 1 - 1 / maximum(where(groups > 1, ceil(own * groups / limit), 1), 1)
        sends = [step for step in lowered.forward if _is_tp(step)]
        rest = [*(step for step in lowered.forward if step not in sends), *scaled(sends, hidden)]
        forward = [*overlapped(rest, "tp", 1), *scaled(sends, 1 - hidden)]
        lowered = replace(lowered, forward=forward) if some(hidden) else lowered
    size_bytes = own * (sent & (own >= tp)) * (layer.outputs * options.activation_bytes)
    return _then(lowered, Collective("rejoin tokens", "all_gather", "tp", plan.tp, size_bytes))


def _is_tp(step: Step) -> bool:
    return isinstance(step, Run) and isinstance(step.op, Collective) and step.op.domain == "tp"


def _alone(group: Group, rows: Mask) -> Group:
    return Group((Axis(where(rows, 1, group.size), 1),), group.world)


def _mean(batch: Batch) -> Num:
    return batch.tokens if batch.mean_tokens is None else batch.mean_tokens


def _gathered(batch: Batch, groups: Num) -> Num:
    """Tokens per TP group of attention, in a layer that gathers those of several `groups`."""
    return where(groups > 1, maximum(_mean(batch), batch.tokens / groups), batch.tokens)


def _then(lowered: LoweredLayer, op: Collective) -> LoweredLayer:
    return replace(lowered, forward=[*lowered.forward, *map(Run, present(op))])
