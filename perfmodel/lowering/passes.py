"""The order of a layer's steps in each pass, with its collectives in their places."""

from collections.abc import Sequence
from typing import NamedTuple

from perfmodel.arrays import Num, some
from perfmodel.lowering.options import Options
from perfmodel.lowering.part import LoweredPart
from perfmodel.lowering.recompute import Recompute
from perfmodel.lowering.tensor_parallel import LayerCollectives
from perfmodel.models.parts import Linear, Part, Pointwise
from perfmodel.models.structure import Layer
from perfmodel.operations import Collective
from perfmodel.program import Launch, Step, Wait, scaled, without

Placed = list[tuple[Part, LoweredPart]]


class PlacedLayer(NamedTuple):
    """A layer's parts on one device, each with its lowering."""

    layer: Layer
    before: Placed
    core: Placed
    after: Placed
    route: LayerCollectives
    regather: list[Step]  # of Q, K and V, in each pass
    options: Options


def forward_steps(placed: PlacedLayer) -> list[Step]:
    route, overlap = placed.route, placed.options.exchanges.tp_overlap
    pieces = _pieces([(part, lowered.forward) for part, lowered in placed.core])
    return [
        *(step for _, lowered in placed.before for step in lowered.forward),
        *placed.regather,
        *_through_core(pieces, (route.enter, overlap), (route.leave, overlap), placed.options),
        *(step for _, lowered in placed.after for step in lowered.forward),
    ]


def recomputed_steps(placed: PlacedLayer, redo: Recompute, ends_unit: bool) -> list[Step]:
    """Return the part of the forward pass that backward runs again."""
    if not redo.repeats:
        return []
    layer, route, overlap = placed.layer, placed.route, placed.options.exchanges.tp_overlap
    core, after, leave = placed.core, placed.after, route.leave if redo.leave else ()
    if ends_unit and redo.leave and _skips_last_matrix(placed):
        core, after, leave = core[:-1], [], ()

    def outside(parts: Placed) -> list[Step]:
        shares = (redo.elementwise if isinstance(x, Pointwise) else redo.matmuls for x, _ in parts)
        pairs = zip(parts, shares, strict=True)
        return [step for (_, lowered), share in pairs for step in _share_of(lowered.forward, share)]

    pieces = _pieces([(x, _share_of(lowered.forward, redo.of(x, layer))) for x, lowered in core])
    enter = route.enter if redo.enter else ()
    steps = [
        *outside(placed.before),
        *_share_of(placed.regather, redo.enter),
        *_through_core(pieces, (enter, overlap), (leave, overlap), placed.options),
        *outside(after),
    ]
    needless = {op for _, lowered in core for op in lowered.after_saving}
    if needless and ends_unit and placed.options.conventions.kernels.recompute_stops_early:
        steps = without(steps, needless)
    return _share_of(steps, redo.layers)


def backward_steps(placed: PlacedLayer) -> list[Step]:
    route, options = placed.route, placed.options
    overlap = options.exchanges.tp_overlap
    first = route.leave_back, overlap
    last = route.enter_back, overlap or options.conventions.sharding.overlaps_input_gradient
    pieces = _pieces([(part, lowered.backward) for part, lowered in placed.core[::-1]])
    return [
        *(step for _, lowered in placed.after[::-1] for step in lowered.backward),
        *placed.regather,
        *_through_core(pieces, first, last, options),
        *(step for _, lowered in placed.before[::-1] for step in lowered.backward),
    ]


def _skips_last_matrix(placed: PlacedLayer) -> bool:
    """A non-reentrant checkpoint stops once it has every saved tensor again. A matrix saves its
    input before it runs, so the last one need not run unless something after it saves too."""
    part, lowered = placed.core[-1]
    return (
        placed.options.conventions.kernels.recompute_stops_early
        and isinstance(part, Linear)
        and not some(lowered.adapter_params)
        and not any(some(size) for _, later in placed.after for size in later.saved.values())
    )


def _share_of(steps: list[Step], share: Num) -> list[Step]:
    return steps if not some(share != 1) else scaled(steps, share) if some(share) else []


def _pieces(parts: list[tuple[Part, list[Step]]]) -> list[list[Step]]:
    """Group a core's steps round its matmuls: elementwise work goes with its neighbour."""
    pieces: list[list[Step]] = [[]]
    has_matmul = False
    for part, steps in parts:
        if steps and not isinstance(part, Pointwise):
            if has_matmul:
                pieces.append([])
            has_matmul = True
        pieces[-1] += steps
    return pieces


def _through_core(
    pieces: list[list[Step]],
    first: tuple[Sequence[Collective], bool],
    last: tuple[Sequence[Collective], bool],
    options: Options,
) -> list[Step]:
    """Put a core's steps between two sets of collectives, each of which may overlap its GEMM."""
    before, pieces[0] = _around(first[0], pieces[0], options, first[1])
    after, pieces[-1] = _around(last[0], pieces[-1], options, last[1])
    return [*before, *(step for piece in pieces for step in piece), *after]


def _around(
    ops: Sequence[Collective], beside: list[Step], options: Options, overlap: bool
) -> tuple[list[Step], list[Step]]:
    """Return the collectives that block, and `beside` with those that may run under it."""
    if not ops:
        return [], beside
    policy, stream = options.policy, options.policy.stream("tp")
    waited: list[Step] = []
    launched: list[Step] = []
    for op in ops:
        if overlap and op.domain == "tp" and beside and policy.concurrent:
            launched.append(Launch(op, stream))
        else:
            waited += policy.blocking(op)
    return waited, [*launched, *beside, *([Wait(stream, "tp")] if launched else ())]
