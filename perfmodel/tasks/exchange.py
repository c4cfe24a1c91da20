"""The collectives that carry tokens into a layer's core and results out of it."""

from dataclasses import dataclass, replace

from perfmodel.arrays import Mask, Num, maximum, some, where
from perfmodel.models.parts import Embedding, Linear
from perfmodel.models.structure import Layer
from perfmodel.operations import DTYPE_BYTES, Collective, CollectiveKind, Group
from perfmodel.parallel.layout import ALONE, Plan, split
from perfmodel.tasks.recipe import Recipe

_CHOICE_BYTES = 4  # a router's weight, or the index of the expert that it picked
_REVERSED: dict[str, CollectiveKind] = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "all_to_all": "all_to_all",
}


@dataclass(frozen=True, eq=False)
class Exchange:
    """Forward runs `enter` and `leave` round the core; backward, `leave_back` and `enter_back`."""

    group: Group  # that cuts the core's matrices
    tokens: Num  # that the core sees, each routed copy counted
    enter: tuple[Collective, ...] = ()
    leave: tuple[Collective, ...] = ()
    leave_back: tuple[Collective, ...] = ()
    enter_back: tuple[Collective, ...] = ()


def exchange(layer: Layer, plan: Plan, recipe: Recipe, tokens: Num) -> Exchange:
    """How a tp team's `tokens` reach the core of a layer."""
    matrices = [part for part in layer.core if isinstance(part, Linear | Embedding)]
    if not any(part.split not in ("none", False) for part in matrices):
        return Exchange(ALONE, outside_tokens(plan, tokens) * layer.top_k)
    if layer.kind != "experts":
        group = plan.mlp_tp if layer.kind == "mlp" else plan.tp
        return _tensor(layer, plan, recipe, tokens, group, True)
    if recipe.conventions.experts_exchange_over_tp:
        return _experts_over_tp(layer, plan, recipe, tokens)

    # Ranks that hold different tokens must route them. Ranks that all hold the same tokens run
    # their own experts on them and add up the results, as a dense layer does.
    team = plan.ep.size * plan.etp.size
    routes = (plan.ep.size > 1) & (team > plan.tp.size) | plan.sequence_parallel
    if not some(routes):
        return _shared_tokens(layer, plan, recipe, tokens, True)
    routed = _routed(layer, plan, recipe, tokens, routes)
    stays = routes ^ True
    if not some(stays):
        return routed
    shared = _shared_tokens(layer, plan, recipe, tokens, stays)
    return Exchange(
        plan.etp,
        where(routes, routed.tokens, shared.tokens),
        routed.enter + shared.enter,
        routed.leave + shared.leave,
        routed.leave_back + shared.leave_back,
        routed.enter_back + shared.enter_back,
    )


def outside_tokens(plan: Plan, tokens: Num) -> Num:
    """What one rank holds between the cores."""
    return tokens / plan.tp.size if plan.sequence_parallel else tokens


def _present(*ops: Collective) -> tuple[Collective, ...]:
    return tuple(op for op in ops if some(op.group.size > 1) and some(op.size_bytes))


def _reversed(ops: tuple[Collective, ...]) -> tuple[Collective, ...]:
    return tuple(replace(op, kind=_REVERSED[op.kind]) for op in ops[::-1])


def _tensor(
    layer: Layer, plan: Plan, recipe: Recipe, tokens: Num, group: Group, rows: Mask
) -> Exchange:
    """Tensor parallelism over `group`, in the `rows` of a batch that use it."""
    matrices = [part for part in layer.core if isinstance(part, Linear)]
    opens = bool(matrices) and matrices[0].split == "column"
    closes = not matrices or matrices[-1].split == "row"
    token_bytes = tokens * recipe.activation_bytes * rows
    inward, outward = token_bytes * (layer.inputs * opens), token_bytes * (layer.outputs * closes)
    name = layer.kind

    if plan.sequence_parallel:
        enter = _present(Collective(f"{name} input", "all_gather", "tp", group, inward))
        leave = _present(Collective(f"{name} output", "reduce_scatter", "tp", group, outward))
        again = enter if recipe.conventions.regathers_input else ()
        return Exchange(group, tokens, enter, leave, _reversed(leave), again + _reversed(enter))

    def summed(what: str, size_bytes: Num) -> tuple[Collective, ...]:
        levels = [level.group for level in plan.levels if level.strategy == "tp"]
        return _present(
            *(
                Collective(
                    f"{name} {what}", "all_reduce", "tp", each, size_bytes, recipe.all_reduce
                )
                for each in (levels if len(levels) > 1 else [group])
            )
        )

    teams = maximum(group.size / plan.tp.size, 1)
    if not some(teams > 1):
        return Exchange(group, tokens, (), summed("output", outward), (), summed("input", inward))

    # DP_TP: the core is cut over several attention teams, so it first gathers their tokens.
    wide = teams > 1
    peers = split(group, plan.tp.size)[1]
    enter = _present(Collective(f"{name} input", "all_gather", "tp", peers, inward * teams))
    if layer.kind == "experts" and not recipe.loss:  # engines route first, then gather
        choices = tokens * teams * rows * (layer.top_k * _CHOICE_BYTES)
        parts = ("expert weights", "expert ids")
        enter += _present(*(Collective(x, "all_gather", "tp", peers, choices) for x in parts))
    scatter = outward * group.size * wide
    leave = _present(Collective(f"{name} output", "reduce_scatter", "tp", group, scatter))
    return Exchange(
        group,
        tokens * teams,
        enter,
        leave + summed("output", outward * (teams == 1)),
        _reversed(leave),
        _reversed(enter) + summed("input", inward * (teams == 1)),
    )


def _shared_tokens(layer: Layer, plan: Plan, recipe: Recipe, tokens: Num, rows: Mask) -> Exchange:
    over_tp = _tensor(layer, plan, recipe, tokens, plan.etp, rows & (plan.ep.size == 1))
    over_ep = _tensor(layer, plan, recipe, tokens, plan.tp, rows & (plan.ep.size > 1))
    return replace(
        over_tp,
        tokens=where(plan.ep.size > 1, tokens / plan.ep.size, over_tp.tokens) * layer.top_k,
        leave=over_tp.leave + over_ep.leave,
        enter_back=over_tp.enter_back + over_ep.enter_back,
    )


def _routed(layer: Layer, plan: Plan, recipe: Recipe, tokens: Num, rows: Mask) -> Exchange:
    """Each rank sends its share of the tokens to their experts, and gets the results back."""
    copies = tokens / plan.tp.size * layer.top_k
    width = recipe.activation_bytes
    sent = DTYPE_BYTES[recipe.dispatch_dtype or recipe.activation_dtype]
    inward, outward = copies * layer.inputs * rows, copies * layer.outputs * rows

    def over_ep(name: str, size_bytes: Num) -> Collective:
        library, top_k = recipe.dispatcher, layer.top_k
        return Collective(name, "all_to_all", "ep", plan.ep, size_bytes, library, top_k)

    etp = plan.etp
    enter = _present(
        over_ep("dispatch", inward * sent),
        Collective("experts input", "all_gather", "etp", etp, inward * width * etp.size),
    )
    leave = _present(
        Collective("experts output", "reduce_scatter", "etp", etp, outward * width * etp.size),
        over_ep("combine", outward * width),
    )
    back = _reversed(leave), _reversed(enter)
    if plan.sequence_parallel:
        return Exchange(etp, copies * etp.size, enter, leave, *back)
    whole = tokens * layer.outputs * width * rows
    rejoin = _present(Collective("rejoin tokens", "all_gather", "tp", plan.tp, whole))
    return Exchange(etp, copies * etp.size, enter, leave + rejoin, back[0], back[1] + rejoin)


def _experts_over_tp(layer: Layer, plan: Plan, recipe: Recipe, tokens: Num) -> Exchange:
    dense = _tensor(layer, plan, recipe, tokens, plan.tp, True)
    size_bytes = tokens * layer.outputs * recipe.activation_bytes / layer.experts
    routing = _present(Collective("route", "all_to_all", "tp", plan.tp, size_bytes))
    return Exchange(
        plan.tp,
        tokens * layer.top_k,
        routing,
        routing + dense.leave,
        routing,
        routing + dense.enter_back,
    )
