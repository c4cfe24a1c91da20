"""Expert parallelism: how tokens reach their experts, and the results come back."""

from dataclasses import replace

from perfmodel.arrays import Mask, Num, some, where
from perfmodel.lowering.exchanges import Exchanges
from perfmodel.lowering.tensor_parallel import LayerCollectives, mirrored, tensor_collectives
from perfmodel.models.structure import Layer
from perfmodel.operations import DTYPE_BYTES, Collective
from perfmodel.parallel.layout import Plan
from perfmodel.program import present


def expert_collectives(
    layer: Layer, plan: Plan, exchanges: Exchanges, tokens: Num
) -> LayerCollectives:
    # Ranks that hold different tokens must route them. Ranks that all hold the same tokens run
    # their own experts on them and add up the results, as a dense layer does.
    ranks = plan.ep.size * plan.etp.size
    routes = (plan.ep.size > 1) & (ranks > plan.tp.size) | plan.sequence_parallel
    if not some(routes):
        return _shared_tokens(layer, plan, exchanges, tokens, True)
    routed = _routed(layer, plan, exchanges, tokens, routes)
    stays = routes == 0
    if not some(stays):
        return routed
    shared = _shared_tokens(layer, plan, exchanges, tokens, stays)
    return LayerCollectives(
        plan.etp,
        where(routes, routed.tokens, shared.tokens),
        routed.enter + shared.enter,
        routed.leave + shared.leave,
        routed.leave_back + shared.leave_back,
        routed.enter_back + shared.enter_back,
    )


def _shared_tokens(
    layer: Layer, plan: Plan, exchanges: Exchanges, tokens: Num, rows: Mask
) -> LayerCollectives:
    over_tp = tensor_collectives(
        layer, plan, exchanges, tokens, plan.etp, rows & (plan.ep.size == 1)
    )
    over_ep = tensor_collectives(layer, plan, exchanges, tokens, plan.tp, rows & (plan.ep.size > 1))
    return replace(
        over_tp,
        tokens=where(plan.ep.size > 1, tokens / plan.ep.size, over_tp.tokens) * layer.top_k,
        leave=over_tp.leave + over_ep.leave,
        enter_back=over_tp.enter_back + over_ep.enter_back,
    )


def _routed(
    layer: Layer, plan: Plan, exchanges: Exchanges, tokens: Num, rows: Mask
) -> LayerCollectives:
    """Each rank sends its share of the tokens to their experts, and gets the results back."""
    copies = tokens / plan.tp.size * layer.top_k
    width = exchanges.activation_bytes
    sent = DTYPE_BYTES[exchanges.dispatch_dtype] if exchanges.dispatch_dtype else width
    inward, outward = copies * layer.inputs * rows, copies * layer.outputs * rows

    def over_ep(name: str, size_bytes: Num) -> Collective:
        library, top_k, groups = exchanges.dispatcher, layer.top_k, layer.expert_groups
        return Collective(
            name, "all_to_all", "ep", plan.ep, size_bytes, library, top_k, expert_groups=groups
        )

    etp = plan.etp
    enter = present(
        over_ep("dispatch", inward * sent),
        Collective("experts input", "all_gather", "etp", etp, inward * width * etp.size),
    )
    leave = present(
        Collective("experts output", "reduce_scatter", "etp", etp, outward * width * etp.size),
        over_ep("combine", outward * width),
    )
    back = mirrored(leave), mirrored(enter)
    if plan.sequence_parallel:
        return LayerCollectives(etp, copies * etp.size, enter, leave, *back)
    whole = tokens * layer.outputs * width * rows
    rejoin = present(Collective("rejoin tokens", "all_gather", "tp", plan.tp, whole))
    return LayerCollectives(
        etp, copies * etp.size, enter, leave + rejoin, back[0], back[1] + rejoin
    )
