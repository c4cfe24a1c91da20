"""Lower one layer: its steps on one device in each pass, and what it holds there."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import perfmodel.lowering.parts  # noqa: F401 (it registers their lowerings)
from perfmodel.arrays import Mask, Num, ceil, exp, masked, minimum, scale, some, total, where
from perfmodel.lowering.expert_parallel import permutation
from perfmodel.lowering.options import Batch, Gradients, Options
from perfmodel.lowering.part import Context, LoweredPart, lower_part
from perfmodel.lowering.recompute import SAVED, Recompute, recompute_for
from perfmodel.lowering.tensor_parallel import LayerCollectives, outside_tokens, tensor_collectives
from perfmodel.models.parts import Embedding, Linear, Part, Pointwise, Scores
from perfmodel.models.structure import Layer
from perfmodel.operations import Collective, Group, MemoryPass
from perfmodel.parallel.layout import ALONE, Plan
from perfmodel.parallel.sharding import largest_shard
from perfmodel.program import Launch, Run, Step, Wait, scaled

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
class LoweredLayer:
    """A layer on one device, for one micro-batch."""

    forward: list[Step]
    backward: list[Step]
    weight_gradient: Sequence[Step] = ()  # the steps of `backward` that a schedule may defer
    dense: Weights = Weights()
    experts: Weights = Weights()
    saved_bytes: Num = 0.0  # from forward until backward
    recomputed_bytes: Num = 0.0  # alive again while backward recomputes it
    widest_bytes: Num = 0.0  # the largest tensors that it works on at once
    logits_bytes: Num = 0.0
    imbalance: Num = 0.0  # how far its largest shard exceeds an even one
    sends: Sequence[Collective] = ()  # a side branch's output, to its consumers
    inputs: Sequence[Collective] = ()  # what brings it the batch; training sends the next one's


def lower_layer(
    layer: Layer, plan: Plan, options: Options, gradients: Gradients, batch: Batch
) -> LoweredLayer:
    route = _collectives(layer, plan, options, batch.tokens)
    outside = Context(
        options,
        gradients,
        batch,
        options.formats.get(layer.kind, options.matrices),
        outside_tokens(plan, batch.tokens),
        plan.cp,
    )
    inside = _core_context(layer, plan, route, outside)
    outer = [lower_part(part, outside) for part in (*layer.before, *layer.after)]
    core = [lower_part(part, inside) for part in layer.core]
    if layer.scan:
        _sum_inner_rows(layer, core, route.group, options)
    local_experts = options.local_experts(layer, plan) if layer.kind == "experts" else 1.0
    if layer.kind == "experts":
        outer.append(permutation(layer, route, inside))

    redo = recompute_for(options.recompute, layer, options.recomputed_share)
    regather = _kv_regather(layer, plan, inside)
    forward = _forward(layer, outer, core, route, regather, options, redo=None)
    backward: list[Step] = []
    dense, cores = _weights(outer, gradients, 1.0), _weights(core, gradients, local_experts)
    if gradients.backward:
        backward = [
            *(_forward(layer, outer, core, route, regather, options, redo) if redo.repeats else ()),
            *_accumulation(dense.trained + cores.trained, options),
            *_backward(outer, core, route, regather, options),
        ]
    saved = _saved(layer, plan, outer, core, outside, inside.share) if gradients.backward else {}
    stays = total(scale(size, redo.keeps(tag)) for tag, size in saved.items())
    restored = total(size for tag, size in saved.items() if redo.restores(tag))
    widest = [lowered.output_bytes for lowered in core if layer.kind != "head"]
    if not gradients.backward:  # otherwise an activation function's output counts as saved
        pairs = zip(layer.core, core, strict=True)
        widest += [x.unit_bytes for part, x in pairs if isinstance(part, Pointwise) and widest]
    return LoweredLayer(
        forward,
        backward,
        [step for lowered in (*outer, *core) for step in lowered.weight_gradient if backward],
        dense if layer.kind == "experts" else dense + cores,
        cores if layer.kind == "experts" else Weights(),
        saved_bytes=stays,
        recomputed_bytes=masked(restored, redo.layers > 0),
        widest_bytes=total([*widest, *(lowered.scratch_bytes for lowered in core)]),
        logits_bytes=total(lowered.saved.get("logits", 0.0) for lowered in core),
        imbalance=inside.share * route.group.size - 1,
    )


def _collectives(layer: Layer, plan: Plan, options: Options, tokens: Num) -> LayerCollectives:
    """How a TP group's `tokens` reach the core of a layer."""
    matrices = [part for part in layer.core if isinstance(part, Linear | Embedding)]
    if not any(part.split not in ("none", False) for part in matrices):
        return LayerCollectives(ALONE, outside_tokens(plan, tokens) * layer.top_k)
    if layer.kind == "experts":
        return options.policy.expert_collectives(layer, plan, options, tokens)
    group = plan.mlp_tp if layer.kind == "mlp" else plan.tp
    return tensor_collectives(layer, plan, options, tokens, group)


def _core_context(layer: Layer, plan: Plan, route: LayerCollectives, outside: Context) -> Context:
    """The busiest rank's share of a layer's core."""
    ranks, conventions = route.group.size, outside.options.conventions
    context = replace(
        outside, tokens=route.tokens, share=_share(layer, route.group, outside.options)
    )
    if scores := layer.scores:
        held = _held(scores.kv_heads, scores.kv_heads == scores.heads, context.share, ranks)
        split = (
            conventions.sharding.spare_kv_ranks == "gather"
            or conventions.sharding.shards == "fractional"
        )
        return replace(
            context, kv_heads=held, kv_share=context.share if split else held / scores.kv_heads
        )
    if scan := layer.scan:
        even = (scan.groups == scan.heads) | (conventions.sharding.shards == "fractional")
        held = _held(scan.groups, even, context.share, ranks)
        return replace(context, kv_heads=held, kv_share=held / scan.groups)
    if layer.kind == "experts":
        local = outside.options.local_experts(layer, plan)
        if outside.batch.active_experts:
            active = outside.batch.active_experts(local, layer.top_k, route.tokens)
        else:
            active = local * (1 - exp(-route.tokens / local))
        return replace(context, role="expert", experts=minimum(active, local))
    return replace(context, role="head") if layer.kind == "head" else context


def _held(shared_heads: Num, even: Mask, share: Num, ranks: Num) -> Num:
    """A rank's KV heads or groups: its share of the heads if they are cut `even`, or whole ones."""
    if not some(even):
        return largest_shard(shared_heads, ranks)
    return where(even, share * shared_heads, largest_shard(shared_heads, ranks))


def _share(layer: Layer, group: Group, options: Options) -> Num:
    ranks, conventions = group.size, options.conventions
    matrix = next((part for part in layer.core if isinstance(part, Linear | Embedding)), None)
    if conventions.sharding.shards == "fractional" or matrix is None:
        return 1 / ranks
    if layer.kind in ("embedding", "head"):
        rows = matrix.rows if isinstance(matrix, Embedding) else matrix.outputs
        multiple = conventions.sharding.vocab_multiple
        return ceil(rows / (multiple * ranks)) * multiple / rows
    units: Num = shard_units(layer)
    if conventions.sharding.shards == "uneven" and not (layer.scores or layer.scan):
        units = where(units % _GRANULARITY == 0, units // _GRANULARITY, units)
    return largest_shard(units, ranks) / units


def shard_units(layer: Layer) -> int:
    """What tensor parallelism shards a layer by: heads, or an MLP's inner features."""
    if mixer := layer.scores or layer.scan:
        return mixer.heads
    sharded = [part for part in layer.core if isinstance(part, Linear) and part.split != "none"]
    if not sharded:
        return 1
    return sharded[-1].inputs if sharded[-1].split == "row" else sharded[-1].outputs


def _sum_inner_rows(layer: Layer, core: list[LoweredPart], group: Group, options: Options) -> None:
    """A row-parallel matrix before the core's end leaves partial sums that every rank needs whole,
    and so do their gradients."""
    for part, lowered in zip(layer.core[:-1], core, strict=False):
        if isinstance(part, Linear) and part.split == "row" and some(group.size > 1):
            name, size_bytes = f"{part.name} output", lowered.output_bytes
            op = Collective(name, "all_reduce", "tp", group, size_bytes, options.all_reduce)
            lowered.forward = [*lowered.forward, *options.policy.blocking(op)]
            lowered.input_gradient = [*options.policy.blocking(op), *lowered.input_gradient]


def _kv_regather(layer: Layer, plan: Plan, context: Context) -> list[Step]:
    """Megatron shards Q, K and V evenly even past the KV heads, then gathers them again."""
    scores = layer.scores
    if (
        not scores
        or scores.is_latent
        or context.options.conventions.sharding.spare_kv_ranks != "gather"
    ):
        return []
    if not some(spare := plan.tp.size > scores.kv_heads):
        return []
    width = scores.heads * scores.qk_dim + scores.cached_elements
    size_bytes = context.tokens * spare * (width * context.options.activation_bytes)
    return [Run(Collective("qkv regather", "all_gather", "tp", plan.tp, size_bytes))]


def _elementwise(name: str, parts: Iterable[LoweredPart], backward: bool) -> list[Step]:
    """All of a layer's elementwise kernels as one operation."""
    counted = [(lowered.traffic, lowered.unit_bytes) for lowered in parts if lowered.traffic]
    if not counted:
        return []
    size = total(scale(row.backward if backward else row.forward, size) for row, size in counted)
    return [Run(MemoryPass(name, size, kernels=sum(row.kernels for row, _ in counted)))]


def _around(
    ops: Sequence[Collective], beside: Sequence[Step], options: Options, overlap: bool
) -> tuple[list[Step], list[Step]]:
    """Collectives that block, and `beside` with those that may run under it."""
    policy, stream = options.policy, options.policy.stream("tp")
    waited: list[Step] = []
    launched: list[Step] = []
    for op in ops:
        if overlap and op.domain == "tp" and beside and policy.concurrent:
            launched.append(Launch(op, stream))
        else:
            waited += policy.blocking(op)
    return waited, [*launched, *beside, *([Wait(stream, "tp")] if launched else ())]


def _through_core(
    pieces: list[list[Step]],
    first: tuple[Sequence[Collective], bool],
    last: tuple[Sequence[Collective], bool],
    options: Options,
) -> list[Step]:
    """A core's steps between two sets of collectives, each of which may overlap its own GEMM."""
    pieces = [piece for piece in pieces if piece] or [[]]
    before, pieces[0] = _around(first[0], pieces[0], options, first[1])
    after, pieces[-1] = _around(last[0], pieces[-1], options, last[1])
    return [*before, *(step for piece in pieces for step in piece), *after]


def _forward(
    layer: Layer,
    outer: list[LoweredPart],
    core: list[LoweredPart],
    route: LayerCollectives,
    regather: list[Step],
    options: Options,
    redo: Recompute | None,
) -> list[Step]:
    """The forward pass, or the part of it that `redo` repeats."""

    def again(steps: list[Step], share: Num) -> list[Step]:
        return steps if not some(share != 1) else scaled(steps, share) if some(share) else []

    redo = redo or recompute_for("full", layer)
    overlap = options.tp_overlap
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
        *_through_core(pieces, first, last, options),
    ]
    return again(steps, redo.layers)


def _backward(
    outer: list[LoweredPart],
    core: list[LoweredPart],
    route: LayerCollectives,
    regather: list[Step],
    options: Options,
) -> list[Step]:
    overlap = options.tp_overlap
    first = route.leave_back, overlap
    last = route.enter_back, overlap or options.conventions.sharding.overlaps_input_gradient
    pieces = [each.input_gradient + each.weight_gradient for each in core[::-1]]
    return [
        *(step for each in outer for step in each.input_gradient + each.weight_gradient),
        *_elementwise("elementwise backward", (*outer, *core), True),
        *regather,
        *_through_core(pieces, first, last, options),
    ]


def _accumulation(trained: Num, options: Options) -> list[Step]:
    size_bytes = trained * options.accumulation_bytes
    return [Run(MemoryPass("accumulate gradients", size_bytes))] if some(size_bytes) else []


def _weights(parts: list[LoweredPart], gradients: Gradients, copies: Num) -> Weights:
    own = total(lowered.params for lowered in parts) * copies
    stored = total(lowered.stored_bytes for lowered in parts) * copies
    if not gradients.adapters:
        return Weights(own, stored, own if gradients.weights else 0.0)
    adapters = total(lowered.adapter_params for lowered in parts) * copies
    return Weights(own + adapters, stored + 2 * adapters, adapters)


def _saved(
    layer: Layer,
    plan: Plan,
    outer: list[LoweredPart],
    core: list[LoweredPart],
    outside: Context,
    share: Num,
) -> dict[str, Num]:
    """Bytes that backward needs, by the tags that `Recompute.keeps` reads."""
    options = outside.options
    saved: dict[str, Num] = {}

    def keep(tag: str, size_bytes: Num) -> None:
        saved[tag] = saved[tag] + size_bytes if tag in saved else size_bytes

    sharded = plan.sequence_parallel and options.conventions.sharding.regathers_input
    mixes = layer.scan or (layer.scores and layer.scores.is_sparse)
    previous: Part | None = None
    for part, lowered in zip(layer.core, core, strict=True):
        if "input" in lowered.saved:
            size = lowered.saved["input"]
            if layer.kind == "experts" and previous is None:
                keep("routing", size)
            elif mixes and isinstance(part, Linear) and part.split == "none":
                pass  # an indexer's or a gate's matrix reads an input that is kept already
            elif mixes and isinstance(previous, Scores) and isinstance(part, Linear):
                # A grouped matrix reads only this rank's heads.
                keep("attention output", size * share if part.split == "column" else size)
            elif isinstance(part, Linear) and part.split == "column":
                # A shared expert reads the tensor that the router keeps.
                keep(
                    "norm output", 0.0 if layer.joined else size / plan.tp.size if sharded else size
                )
            else:
                keep("norm output" if isinstance(previous, Pointwise) else "attention output", size)
        previous = part
    if layer.scores and "attention output" not in saved and options.attention != "unfused":
        # The fused kernel needs its own output, even if the frozen matrix after it does not.
        keep("attention output", core[layer.core.index(layer.scores)].output_bytes)
    for lowered in (*outer, *core):
        for tag, size in lowered.saved.items():
            if tag not in ("input", "logits"):
                keep(tag if tag in SAVED else "pointwise", size)
    # Matrices outside the core all read the same normalised input.
    keep("norm output", next((each.saved["input"] for each in outer if "input" in each.saved), 0.0))
    if options.recompute != "none":
        pairs = zip(layer.core, core, strict=True)
        keep("matmuls", total(x.output_bytes for part, x in pairs if isinstance(part, Linear)))
        width = layer.width * options.activation_bytes
        keep("block input" if layer.is_first else "layer input", outside.tokens * width)
    return saved
