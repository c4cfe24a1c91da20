"""Place one layer: its steps on one device in each pass, and what it holds there."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from perfmodel.arrays import Num, ceil, exp, minimum, scale, some, total
from perfmodel.models.parts import Embedding, Linear, Part, Pointwise
from perfmodel.models.structure import Layer
from perfmodel.operations import Collective, Group, MemoryPass
from perfmodel.parallel.layout import Plan
from perfmodel.parallel.sharding import largest_shard
from perfmodel.tasks.exchange import Exchange, exchange, outside_tokens
from perfmodel.tasks.lowering import Lowered, Site, lower
from perfmodel.tasks.recipe import Batch, Recipe, Tuning
from perfmodel.tasks.recompute import Recompute, recompute_for
from perfmodel.tasks.schedule import Launch, Run, Step, Wait, scaled
from perfmodel.tasks.traffic import PERMUTE

SHARED_STREAM = "communication"
_GRANULARITY = 32  # an MLP's shards are whole multiples of this many features


@dataclass(frozen=True, eq=False)
class Weights:
    """Parameters on one device, before ZeRO shards them."""

    params: Num = 0.0
    stored_bytes: Num = 0.0
    trained: Num = 0.0  # adapters included

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(
            self.params + other.params,
            self.stored_bytes + other.stored_bytes,
            self.trained + other.trained,
        )


@dataclass(frozen=True, eq=False)
class Placed:
    """A layer on one device, for one micro-batch."""

    forward: list[Step]
    backward: list[Step]
    dense: Weights = Weights()
    experts: Weights = Weights()
    kept_bytes: Num = 0.0  # from forward until backward
    redone_bytes: Num = 0.0  # alive again while backward recomputes it
    widest_bytes: Num = 0.0  # the largest tensors that it works on at once
    logits_bytes: Num = 0.0
    imbalance: Num = 0.0  # how far its largest shard exceeds an even one
    sends: Sequence[Collective] = field(default=())  # a side branch's output, to its consumers


def place(layer: Layer, plan: Plan, recipe: Recipe, tuning: Tuning, batch: Batch) -> Placed:
    route = exchange(layer, plan, recipe, batch.tokens)
    outside = Site(
        recipe,
        tuning,
        batch,
        recipe.formats.get(layer.kind, recipe.matrices),
        outside_tokens(plan, batch.tokens),
        plan.cp,
    )
    inside = _core_site(layer, plan, route, outside)
    outer = [lower(part, outside) for part in (*layer.before, *layer.after)]
    core = [lower(part, inside) for part in layer.core]
    local_experts = ceil(layer.experts / plan.ep.size) if layer.kind == "experts" else 1.0
    if layer.kind == "experts":
        outer.append(_permutation(layer, route, inside))

    redo = recompute_for(recipe.recompute, layer)
    regather = _kv_regather(layer, plan, inside)
    forward = _forward(layer, outer, core, route, regather, recipe, redo=None)
    backward: list[Step] = []
    dense, cores = _weights(outer, tuning, 1.0), _weights(core, tuning, local_experts)
    if tuning.backward:
        backward = [
            *(_forward(layer, outer, core, route, regather, recipe, redo) if redo.repeats else ()),
            *_accumulation(dense.trained + cores.trained, recipe),
            *_backward(outer, core, route, regather, recipe),
        ]
    kept = _kept(layer, plan, outer, core, outside) if tuning.backward else {}
    stays = total(size * redo.keeps(tag) for tag, size in kept.items() if redo.keeps(tag))
    widest = [lowered.output_bytes for lowered in core if layer.kind != "head"]
    return Placed(
        forward,
        backward,
        dense if layer.kind == "experts" else dense + cores,
        cores if layer.kind == "experts" else Weights(),
        kept_bytes=stays,
        redone_bytes=total(size for tag, size in kept.items() if redo.restores(tag)),
        widest_bytes=total([*widest, *(lowered.scratch_bytes for lowered in core)]),
        logits_bytes=total(lowered.kept.get("logits", 0.0) for lowered in core),
        imbalance=inside.share * route.group.size - 1,
    )


def _core_site(layer: Layer, plan: Plan, route: Exchange, outside: Site) -> Site:
    """The busiest rank's share of a layer's core."""
    ranks, conventions = route.group.size, outside.recipe.conventions
    site = replace(outside, tokens=route.tokens, share=_share(layer, route.group, outside.recipe))
    if scores := layer.scores:
        held = site.share * scores.heads if scores.kv_heads == scores.heads else None
        held = largest_shard(scores.kv_heads, ranks) if held is None else held
        split = conventions.spare_kv_ranks == "gather" or conventions.shards == "fractional"
        return replace(
            site, kv_heads=held, kv_share=site.share if split else held / scores.kv_heads
        )
    if layer.kind == "experts":
        local = ceil(layer.experts / plan.ep.size)
        if outside.batch.active_experts:
            active = outside.batch.active_experts(layer, route.tokens)
        else:
            active = local * (1 - exp(-route.tokens / local))
        return replace(site, role="expert", experts=minimum(active, local))
    return replace(site, role="head") if layer.kind == "head" else site


def _share(layer: Layer, group: Group, recipe: Recipe) -> Num:
    ranks, conventions = group.size, recipe.conventions
    matrix = next((part for part in layer.core if isinstance(part, Linear | Embedding)), None)
    if conventions.shards == "fractional" or matrix is None:
        return 1 / ranks
    if layer.kind in ("embedding", "head"):
        rows = matrix.rows if isinstance(matrix, Embedding) else matrix.outputs
        multiple = conventions.vocab_multiple
        return ceil(rows / (multiple * ranks)) * multiple / rows
    units = cut_units(layer)
    if layer.scores is None and conventions.shards == "uneven" and units % _GRANULARITY == 0:
        units //= _GRANULARITY
    return largest_shard(units, ranks) / units


def cut_units(layer: Layer) -> int:
    """What tensor parallelism deals out in a layer: heads, or an MLP's inner features."""
    if layer.scores:
        return layer.scores.heads
    cut = [part for part in layer.core if isinstance(part, Linear) and part.split != "none"]
    if not cut:
        return 1
    return cut[-1].inputs if cut[-1].split == "row" else cut[-1].outputs


def _kv_regather(layer: Layer, plan: Plan, site: Site) -> list[Step]:
    """Megatron cuts Q, K and V evenly even past the KV heads, then gathers them again."""
    scores = layer.scores
    if not scores or site.recipe.conventions.spare_kv_ranks != "gather":
        return []
    if not some(spare := plan.tp.size > scores.kv_heads):
        return []
    width = scores.heads * scores.qk_dim + scores.cached_elements
    size_bytes = site.tokens * spare * (width * site.recipe.activation_bytes)
    return [Run(Collective("qkv regather", "all_gather", "tp", plan.tp, size_bytes))]


def _permutation(layer: Layer, route: Exchange, site: Site) -> Lowered:
    fused = "fused" if site.recipe.dispatcher == "nccl" else "deepep"
    traffic = PERMUTE[fused if site.recipe.conventions.fused_permute else "unfused"]
    size_bytes = route.tokens * layer.inputs * site.recipe.activation_bytes
    passes = [
        MemoryPass("permute", size_bytes * moved, "permute", traffic.kernels)
        for moved in (traffic.forward, traffic.backward)
    ]
    return Lowered([Run(passes[0])], [Run(passes[1])], kept={"routing": size_bytes * traffic.kept})


def _elementwise(name: str, parts: Iterable[Lowered], backward: bool) -> list[Step]:
    """All of a layer's elementwise kernels as one operation."""
    counted = [(lowered.traffic, lowered.unit_bytes) for lowered in parts if lowered.traffic]
    if not counted:
        return []
    size = total(scale(row.backward if backward else row.forward, size) for row, size in counted)
    return [Run(MemoryPass(name, size, kernels=sum(row.kernels for row, _ in counted)))]


def blocking(op: Collective, recipe: Recipe) -> list[Step]:
    if recipe.conventions.by_level:  # it queues behind whatever else is on the one stream
        return [Launch(op, SHARED_STREAM), Wait(SHARED_STREAM, op.domain)]
    return [Run(op)]


def _around(
    ops: Sequence[Collective], beside: Sequence[Step], recipe: Recipe, overlap: bool
) -> tuple[list[Step], list[Step]]:
    """Collectives that block, and `beside` with those that may run under it."""
    waited: list[Step] = []
    launched: list[Step] = []
    for op in ops:
        if overlap and op.domain == "tp" and beside and not recipe.conventions.by_level:
            launched.append(Launch(op, "tp"))
        else:
            waited += blocking(op, recipe)
    return waited, [*launched, *beside, *([Wait("tp", "tp")] if launched else ())]


def _through_core(
    pieces: list[list[Step]],
    first: tuple[Sequence[Collective], bool],
    last: tuple[Sequence[Collective], bool],
    recipe: Recipe,
) -> list[Step]:
    """A core's steps between two sets of collectives, each of which may overlap its own GEMM."""
    pieces = [piece for piece in pieces if piece] or [[]]
    before, pieces[0] = _around(first[0], pieces[0], recipe, first[1])
    after, pieces[-1] = _around(last[0], pieces[-1], recipe, last[1])
    return [*before, *(step for piece in pieces for step in piece), *after]


def _forward(
    layer: Layer,
    outer: list[Lowered],
    core: list[Lowered],
    route: Exchange,
    regather: list[Step],
    recipe: Recipe,
    redo: Recompute | None,
) -> list[Step]:
    """The forward pass, or the part of it that `redo` repeats."""

    def again(steps: list[Step], share: float) -> list[Step]:
        return steps if share == 1 else scaled(steps, share) if share else []

    redo = redo or recompute_for("full", layer)
    overlap = recipe.tp_overlap
    pieces = [
        again(lowered.forward, redo.of(part, layer))
        for part, lowered in zip(layer.core, core, strict=True)
    ]
    first = (route.enter if redo.enter else ()), overlap
    last = (route.leave if redo.leave else ()), overlap
    steps = [
        *again([step for lowered in outer for step in lowered.forward], redo.matmuls),
        *again(_elementwise("elementwise", (*outer, *core), False), redo.elementwise),
        *again(regather, redo.enter),
        *_through_core(pieces, first, last, recipe),
    ]
    return again(steps, redo.layers)


def _backward(
    outer: list[Lowered], core: list[Lowered], route: Exchange, regather: list[Step], recipe: Recipe
) -> list[Step]:
    overlap = recipe.tp_overlap
    first = route.leave_back, overlap
    last = route.enter_back, overlap or recipe.conventions.overlaps_input_gradient
    return [
        *(step for lowered in outer for step in lowered.backward),
        *_elementwise("elementwise backward", (*outer, *core), True),
        *regather,
        *_through_core([lowered.backward for lowered in core[::-1]], first, last, recipe),
    ]


def _accumulation(trained: Num, recipe: Recipe) -> list[Step]:
    size_bytes = trained * recipe.accumulation_bytes
    return [Run(MemoryPass("accumulate gradients", size_bytes))] if some(size_bytes) else []


def _weights(parts: list[Lowered], tuning: Tuning, copies: Num) -> Weights:
    own = total(lowered.params for lowered in parts) * copies
    stored = total(lowered.stored_bytes for lowered in parts) * copies
    if not tuning.adapters:
        return Weights(own, stored, own if tuning.weights else 0.0)
    adapters = total(lowered.adapter_params for lowered in parts) * copies
    return Weights(own + adapters, stored + 2 * adapters, adapters)


def _kept(
    layer: Layer, plan: Plan, outer: list[Lowered], core: list[Lowered], outside: Site
) -> dict[str, Num]:
    """Bytes that backward needs, by the tags that `Recompute.keeps` reads."""
    recipe = outside.recipe
    kept: dict[str, Num] = {}

    def keep(tag: str, size_bytes: Num) -> None:
        kept[tag] = kept[tag] + size_bytes if tag in kept else size_bytes

    sharded = plan.sequence_parallel and recipe.conventions.regathers_input
    previous: Part | None = None
    for part, lowered in zip(layer.core, core, strict=True):
        if "input" in lowered.kept:
            size = lowered.kept["input"]
            if layer.kind == "experts" and previous is None:
                keep("routing", size)
            elif isinstance(part, Linear) and part.split == "column":
                # A shared expert reads the tensor that the router keeps.
                keep("cheap", 0.0 if layer.joined else size / plan.tp.size if sharded else size)
            else:
                keep("cheap" if isinstance(previous, Pointwise) else "attention output", size)
        previous = part
    if layer.scores and "attention output" not in kept and recipe.attention != "unfused":
        # The fused kernel needs its own output, even if the frozen matrix after it does not.
        keep("attention output", core[layer.core.index(layer.scores)].output_bytes)
    for lowered in (*outer, *core):
        for tag, size in lowered.kept.items():
            if tag not in ("input", "logits"):
                keep(tag, size)
    # Matrices outside the core all read the same normalised input.
    keep("cheap", next((each.kept["input"] for each in outer if "input" in each.kept), 0.0))
    if recipe.recompute != "none":
        cut = zip(layer.core, core, strict=True)
        keep("matmuls", total(each.output_bytes for part, each in cut if isinstance(part, Linear)))
        width = layer.outputs * recipe.activation_bytes
        keep("block input" if layer.kind == "attention" else "layer input", outside.tokens * width)
    return kept
