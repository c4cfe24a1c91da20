"""Expert parallelism: how tokens reach their experts, and the results come back."""

from dataclasses import replace

from perfmodel.arrays import Mask, Num, some, where
from perfmodel.lowering.options import Options
from perfmodel.lowering.part import Context, LoweredPart
from perfmodel.lowering.parts.elementwise import hbm_traffic
from perfmodel.lowering.tensor_parallel import LayerCollectives, mirrored, tensor_collectives
from perfmodel.models.structure import Layer
from perfmodel.operations import DTYPE_BYTES, Collective, MemoryPass
from perfmodel.parallel.layout import Plan
from perfmodel.program import Run, present


def expert_collectives(layer: Layer, plan: Plan, options: Options, tokens: Num) -> LayerCollectives:
    # Ranks that hold different tokens must route them. Ranks that all hold the same tokens run
    # their own experts on them and add up the results, as a dense layer does.
    ranks = plan.ep.size * plan.etp.size
    routes = (plan.ep.size > 1) & (ranks > plan.tp.size) | plan.sequence_parallel
    if not some(routes):
        return _shared_tokens(layer, plan, options, tokens, True)
    routed = _routed(layer, plan, options, tokens, routes)
    stays = routes ^ True
    if not some(stays):
        return routed
    shared = _shared_tokens(layer, plan, options, tokens, stays)
    return LayerCollectives(
        plan.etp,
        where(routes, routed.tokens, shared.tokens),
        routed.enter + shared.enter,
        routed.leave + shared.leave,
        routed.leave_back + shared.leave_back,
        routed.enter_back + shared.enter_back,
    )


def _shared_tokens(
    layer: Layer, plan: Plan, options: Options, tokens: Num, rows: Mask
) -> LayerCollectives:
    over_tp = tensor_collectives(layer, plan, options, tokens, plan.etp, rows & (plan.ep.size == 1))
    over_ep = tensor_collectives(layer, plan, options, tokens, plan.tp, rows & (plan.ep.size > 1))
    return replace(
        over_tp,
        tokens=where(plan.ep.size > 1, tokens / plan.ep.size, over_tp.tokens) * layer.top_k,
        leave=over_tp.leave + over_ep.leave,
        enter_back=over_tp.enter_back + over_ep.enter_back,
    )


def _routed(
    layer: Layer, plan: Plan, options: Options, tokens: Num, rows: Mask
) -> LayerCollectives:
    """Each rank sends its share of the tokens to their experts, and gets the results back."""
    copies = tokens / plan.tp.size * layer.top_k
    width = options.activation_bytes
    sent = DTYPE_BYTES[options.dispatch_dtype or options.activation_dtype]
    inward, outward = copies * layer.inputs * rows, copies * layer.outputs * rows

    def over_ep(name: str, size_bytes: Num) -> Collective:
        library, top_k, groups = options.dispatcher, layer.top_k, layer.expert_groups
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


def permutation(layer: Layer, route: LayerCollectives, context: Context) -> LoweredPart:
    fused = "fused" if context.options.dispatcher == "nccl" else "deepep"
    traffic = hbm_traffic(
        "permute", fused if context.options.conventions.kernels.fused_permute else "unfused"
    )
    size_bytes = route.tokens * layer.inputs * context.options.activation_bytes
    passes = [
        MemoryPass("permute", size_bytes * moved, "permute", traffic.kernels)
        for moved in (traffic.forward, traffic.backward)
    ]
    return LoweredPart(
        [Run(passes[0])], [Run(passes[1])], saved={"routing": size_bytes * traffic.saved}
    )
