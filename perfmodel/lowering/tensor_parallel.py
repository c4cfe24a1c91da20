"""Tensor parallelism: the collectives that carry tokens into a layer's core and out of it."""

from dataclasses import dataclass, replace

from perfmodel.arrays import Mask, Num, maximum, some
from perfmodel.lowering.exchanges import Exchanges
from perfmodel.models.parts import Linear
from perfmodel.models.structure import Layer
from perfmodel.operations import Collective, CollectiveKind, Group
from perfmodel.parallel.layout import Plan, split
from perfmodel.program import present

_CHOICE_BYTES = 4  # a router's weight, or the index of the expert that it picked
_REVERSED: dict[str, CollectiveKind] = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "all_to_all": "all_to_all",
}


@dataclass(frozen=True, eq=False)
class LayerCollectives:
    """Forward runs `enter` and `leave` round the core; backward, `leave_back` and `enter_back`."""

    group: Group  # that shards the core's matrices
    tokens: Num  # that the core sees, each routed copy counted
    enter: tuple[Collective, ...] = ()
    leave: tuple[Collective, ...] = ()
    leave_back: tuple[Collective, ...] = ()
    enter_back: tuple[Collective, ...] = ()


def outside_tokens(plan: Plan, tokens: Num) -> Num:
    """Return the tokens that one rank holds between the cores."""
    return tokens / plan.tp.size if plan.sequence_parallel else tokens


def mirrored(ops: tuple[Collective, ...]) -> tuple[Collective, ...]:
    """Return what backward sends where forward sent these."""
    return tuple(replace(op, kind=_REVERSED[op.kind]) for op in ops[::-1])


def tensor_collectives(
    layer: Layer, plan: Plan, exchanges: Exchanges, tokens: Num, group: Group, rows: Mask = True
) -> LayerCollectives:
    """Return the collectives over `group`, in the `rows` of a batch that use it."""
    matrices = [part for part in layer.core if isinstance(part, Linear)]
    opens = bool(matrices) and matrices[0].split == "column"
    closes = not matrices or matrices[-1].split == "row"
    token_bytes = tokens * exchanges.activation_bytes * rows
    inward, outward = token_bytes * (layer.inputs * opens), token_bytes * (layer.outputs * closes)
    name = layer.kind

    if plan.sequence_parallel:
        enter = present(Collective(f"{name} input", "all_gather", "tp", group, inward))
        leave = present(Collective(f"{name} output", "reduce_scatter", "tp", group, outward))
        again = enter if exchanges.sharding.regathers_input else ()
        return LayerCollectives(
            group, tokens, enter, leave, mirrored(leave), again + mirrored(enter)
        )

    def summed(what: str, size_bytes: Num) -> tuple[Collective, ...]:
        levels = [level.group for level in plan.levels if level.strategy == "tp"]
        op = Collective(
            f"{name} {what}", "all_reduce", "tp", group, size_bytes, exchanges.all_reduce
        )
        return present(*([replace(op, group=x) for x in levels] if levels[1:] else [op]))

    groups = maximum(group.size / plan.tp.size, 1)
    if not some(groups > 1):
        separate = opens and exchanges.separate_matrices and matrices[0].separable
        readers = len(matrices[0].fuses) if separate and layer.kind != "experts" else 1
        enter_back = summed("input", inward) * readers
        return LayerCollectives(group, tokens, (), summed("output", outward), (), enter_back)

    # DP_TP: the core spans several attention TP groups, so it first gathers their tokens.
    wide = groups > 1
    peers = split(group, plan.tp.size)[1]
    enter = present(Collective(f"{name} input", "all_gather", "tp", peers, inward * groups))
    if layer.kind == "experts" and exchanges.routes_first:
        choices = tokens * groups * rows * (layer.top_k * _CHOICE_BYTES)
        parts = ("expert weights", "expert ids")
        enter += present(*(Collective(x, "all_gather", "tp", peers, choices) for x in parts))
    scatter = outward * group.size * wide
    leave = present(Collective(f"{name} output", "reduce_scatter", "tp", group, scatter))
    return LayerCollectives(
        group,
        tokens * groups,
        enter,
        leave + summed("output", outward * (groups == 1)),
        mirrored(leave),
        mirrored(enter) + summed("input", inward * (groups == 1)),
    )
