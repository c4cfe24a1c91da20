"""What a block's units allocate and free in each pass, in the order in which they do it.

Forward keeps what backward needs. Backward first recomputes what was dropped. Then each part, last
first, makes its gradients and lets go of what was saved for it. Round that, ZeRO gathers a unit's
weights and reduces its gradients, and offload moves what was saved.
"""

from dataclasses import dataclass, field

from perfmodel.arrays import Num, add, masked, scale, some, total
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.data_parallel import HeldUnit
from perfmodel.lowering.lowered import LayerTensors
from perfmodel.program import Allocate, Allocations, Free, MemoryStep, Temporary


@dataclass(frozen=True, eq=False)
class BlockAllocations:
    """One repeat of a block, for one micro-batch."""

    work: BlockWork
    # What stays of each parameter's gradient where it is the step's first, and so becomes the sum.
    adopted_bytes: Num
    # A layer that recurs has one list of steps, which is then walked once.
    _backward: dict[LayerTensors, Allocations] = field(default_factory=dict)

    @property
    def staged(self) -> bool:
        """Whether collectives work on copies. A compiler gathers and reduces in place."""
        return not self.work.options.conventions.kernels.plans_memory

    @property
    def reshards(self) -> bool:
        """Whether a unit's whole weights are dropped after forward, and fetched again."""
        return self.work.plan.zero == 3 or self.work.options.offloaded.params

    @property
    def reduces(self) -> bool:
        """Whether each unit's gradients are reduced to a shard as soon as they exist."""
        return self.work.plan.zero >= 2

    def whole_bytes(self, unit: HeldUnit) -> Num:
        """Return the weights of a unit, if they are not all on the device between passes."""
        policy = self.work.options.policy
        if not (self.reshards or policy.shards_weights(unit.zero)):
            return 0.0
        return total(group.weights.stored_bytes for group in unit.params)

    def gathered_bytes(self, unit: HeldUnit) -> Num:
        """Return those that each pass fetches. A pipeline keeps its whole stage gathered."""
        options = self.work.options
        fetched = options.offloaded.params | (options.policy.layout.pp.size == 1)
        return masked(self.whole_bytes(unit), fetched)

    def reduced_bytes(self, unit: HeldUnit) -> Num:
        """Return the buffer that a unit's reduce-scatter reads."""
        if not (self.reduces and self.staged):
            return 0.0
        return _trained(unit) * self.work.options.policy.gradient_bytes

    def forward(self) -> list[MemoryStep]:
        steps: list[MemoryStep] = []
        for unit in self.work.held_units:
            body = [step for layer in unit.layers for step in _forward(layer.tensors)]
            if self.work.options.offloaded.activations:
                body.append(Free({"activations": _saved_bytes(unit)}))
            if not some(size := self.gathered_bytes(unit)):
                steps += body
                continue
            weights = {"gathered": size}
            buffer = (
                weights if self.staged else {}
            )  # that the gather wrote, and they are copied from
            if unit.root:
                steps += [Allocate(weights), Temporary(buffer), *body]
                continue
            steps += [Allocate(weights), Allocate(buffer), *body, Free(buffer)]
            if self.reshards or not self.work.gradients.backward:
                steps.append(Free(weights))
        return steps

    def backward(self) -> list[MemoryStep]:
        """The root unit's weights and gradients are still alive at its end."""
        if not self.work.gradients.backward:
            return []
        steps: list[MemoryStep] = []
        for unit in self.work.held_units[::-1]:
            body = self._layers_backward(unit)
            if self.work.options.offloaded.activations:  # the next unit's come while this one runs
                saved = {"activations": _saved_bytes(unit)}
                ahead = saved if self.work.block.repeats else {}
                body = [Allocate(saved), Allocate(ahead), *body, Free(ahead)]
            if not unit.root and some(size := self.gathered_bytes(unit)):
                weights = {"gathered": size}
                body = [Allocate(weights if self.reshards else {}), *body, Free(weights)]
            steps += body if unit.root else [*body, *self.reduction([unit])]
        return steps

    def reduction(self, units: list[HeldUnit]) -> list[MemoryStep]:
        """Return the steps that turn whole gradients into this rank's shard of the step's sum."""
        if not self.reduces or not some(trained := total(map(_trained, units))):
            return []
        options = self.work.options
        shard = total(x.weights.trained / x.shards for unit in units for x in unit.params)
        steps: list[MemoryStep] = [Free({"buffers": trained * options.activation_bytes})]
        if self.staged:  # the collective's output, and its fp32 copy
            steps.append(Temporary({"buffers": shard * (options.policy.gradient_bytes + 4)}))
        return [*steps, Allocate({"gradients": scale(shard, self.adopted_bytes)})]

    def _layers_backward(self, unit: HeldUnit) -> list[MemoryStep]:
        layers = [layer.tensors for layer in unit.layers]
        for tensors in layers:
            if tensors not in self._backward:
                self._backward[tensors] = Allocations(self._layer_backward(tensors))
        recomputed = [Allocate(x.recomputed) for x in layers if x.recomputed]
        return [*recomputed, *(self._backward[x] for x in layers[::-1])]

    def _layer_backward(self, tensors: LayerTensors) -> list[MemoryStep]:
        options = self.work.options
        made_bytes = 4.0 if options.precision.autocast else options.activation_bytes
        # Sharded gradients wait whole for the unit's end. Others are adopted, or added and freed.
        purpose, stays = (
            ("buffers", made_bytes) if self.reduces else ("gradients", self.adopted_bytes)
        )
        stream = {"activations": tensors.stream_bytes}  # its gradient
        steps: list[MemoryStep] = [Allocate(stream)]
        for working, freed, computed, owned in tensors.backward:
            steps.append(Temporary({**working, "buffers": scale(computed, made_bytes)}))
            if freed:
                steps.append(Free(freed))
            if some(stays) and some(owned):
                steps.append(Allocate({purpose: owned * stays}))
        return [*steps, Free(stream)]


def _forward(tensors: LayerTensors) -> list[MemoryStep]:
    """A layer works between its input and its output, and then keeps what backward needs."""
    working = {"activations": add(tensors.widest_bytes, 2 * tensors.stream_bytes)}
    if some(tensors.logits_bytes):  # the loss comes last, when the head's weights have been cast
        cast_bytes = tensors.kept.get("weights", 0.0)
        working |= {"logits": tensors.logits_bytes, "weights": cast_bytes}
    steps: list[MemoryStep] = [Temporary(working), Allocate(tensors.kept)]
    return (
        [*steps, Allocate({"weights": tensors.cached_bytes})]
        if some(tensors.cached_bytes)
        else steps
    )


def _trained(unit: HeldUnit) -> Num:
    return total(group.weights.trained for group in unit.params)


def _saved_bytes(unit: HeldUnit) -> Num:
    return total(layer.saved_bytes for layer in unit.layers)
