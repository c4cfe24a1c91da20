"""What a stage allocates and frees in each pass: its blocks in order, and what they share."""

from collections.abc import Callable
from dataclasses import dataclass

from perfmodel.arrays import Num, largest, masked, maximum, minimum, scale, some, total
from perfmodel.engine.workload import Workload
from perfmodel.lazy import cached_property
from perfmodel.lowering.allocations import BlockAllocations
from perfmodel.lowering.data_parallel import HeldUnit
from perfmodel.parallel.stages import Stage
from perfmodel.program import Allocate, Allocations, Free, MemoryStep


@dataclass(eq=False)
class MemoryPrograms:
    """One micro-batch's memory steps. They hold no time, and no state that outlives a step."""

    workload: Workload
    adopted_bytes: Num = 0.0  # see `BlockAllocations`

    def __post_init__(self) -> None:
        used = (pair for pair in enumerate(self.workload.blocks) if some(pair[1].passes))
        self.blocks = {index: BlockAllocations(work, self.adopted_bytes) for index, work in used}
        self._forward = {index: block.forward() for index, block in self.blocks.items()}

    def forward(self, stage: Stage) -> list[MemoryStep]:
        steps: list[MemoryStep] = [
            Allocations(self._forward[index], self._count(stage, index), index)
            for index in self.blocks
        ]
        cached = [scale(size, self._count(stage, i)) for i, size in self._cached_bytes.items()]
        return [*steps, Free({"weights": total(cached)})] if cached else steps

    def backward(self, stage: Stage) -> list[MemoryStep]:
        if not self.workload.has_backward:
            return []
        order = [index for index in reversed(self.blocks) if self._backward[index]]
        wrapped = [index for index in order if not self.blocks[index].work.in_root_unit]
        # ZeRO holds the next unit's gather, and the last unit's reduction, while a unit runs.
        prefetched = {"gathered": self._prefetched_bytes(stage, wrapped)}
        reducing = {"buffers": self._largest(stage, wrapped, BlockAllocations.reduced_bytes)}
        steps: list[MemoryStep] = [Allocate(prefetched)]
        for index in order:
            block: list[MemoryStep] = [
                Allocations(self._backward[index], self._count(stage, index), index)
            ]
            if wrapped and index == wrapped[0]:
                block.insert(0, Allocate(reducing))
            if wrapped and index == wrapped[-1]:
                block.append(Free(prefetched))
            steps += self._with_tied_gradient(index, block)
        return [*steps, Free(reducing), *self._root_reduction(stage)]

    def kept_bytes(self, stage: Stage, purpose: str) -> Num:
        """Return what one micro-batch keeps on a stage from its forward to its backward."""
        return total(
            scale(kept[purpose], stage.repeats[index])
            for index, kept in self._kept.items()
            if purpose in kept
        )

    def _count(self, stage: Stage, index: int) -> Num:
        """Repeats that run in one pass. Later passes of a decoder reuse the first's memory."""
        work = self.workload.blocks[index]
        repeats = stage.repeats[index] if work.block.depth else stage.held[index]
        return scale(repeats, minimum(work.passes, 1))

    @cached_property
    def _backward(self) -> dict[int, list[MemoryStep]]:
        return {index: block.backward() for index, block in self.blocks.items()}

    @cached_property
    def _kept(self) -> dict[int, dict[str, Num]]:
        kept = {}
        for index, block in self.blocks.items():
            layers = [layer.tensors.kept for layer in block.work.layers]
            purposes = {purpose for layer in layers for purpose in layer}
            sums = {x: total(layer.get(x, 0.0) for layer in layers) for x in purposes}
            kept[index] = {
                x: scale(size, minimum(block.work.passes, 1)) for x, size in sums.items()
            }
        return kept

    @cached_property
    def _cached_bytes(self) -> dict[int, Num]:
        """Autocast empties its cache of cast weights when forward ends."""
        return {
            index: total(layer.tensors.cached_bytes for layer in block.work.layers)
            for index, block in self.blocks.items()
            if block.work.options.precision.autocast
        }

    def _largest(
        self, stage: Stage, indices: list[int], size: Callable[[BlockAllocations, HeldUnit], Num]
    ) -> Num:
        blocks = ((self.blocks[index], stage.held[index]) for index in indices)
        sizes = [
            masked(size(block, unit), repeats > 0)
            for block, repeats in blocks
            if block.staged and (block.reduces or block.reshards)
            for unit in block.work.held_units
        ]
        return largest([0.0, *sizes])

    def _prefetched_bytes(self, stage: Stage, wrapped: list[int]) -> Num:
        """A framework may keep more than the next unit gathered, up to its `live_params`."""
        fetched = [index for index in wrapped if self.blocks[index].reshards]
        unit_bytes = self._largest(stage, fetched, BlockAllocations.gathered_bytes)
        policy = self.workload.policy
        if not (live_params := policy.conventions.data_parallel.live_params):
            return unit_bytes
        whole_bytes = total(
            scale(self.blocks[index].gathered_bytes(unit), stage.held[index])
            for index in fetched
            for unit in self.blocks[index].work.held_units
        )
        live_bytes = minimum(live_params * policy.activation_bytes, whole_bytes)
        return maximum(unit_bytes, live_bytes - unit_bytes)

    @cached_property
    def _tied_gradient(self) -> tuple[int, int, dict[str, Num]] | None:
        """Return the blocks that share a matrix on one stage, and the size of its gradient."""
        works = {index: block.work for index, block in self.blocks.items()}
        heads = [i for i, x in works.items() if x.gradients.weights and some(x.tied_params)]
        kernels = self.workload.policy.conventions.kernels
        if not heads or kernels.fused_accumulation or kernels.plans_memory:
            return None
        head = works[heads[-1]]
        words = next(i for i, x in works.items() if x.block.group == head.block.group)
        width = 4.0 if head.options.precision.autocast else head.options.activation_bytes
        size_bytes = masked(head.tied_params * width, self.workload.layout.pp.size == 1)
        return heads[-1], words, {"buffers": size_bytes}

    def _with_tied_gradient(self, index: int, steps: list[MemoryStep]) -> list[MemoryStep]:
        """Autograd holds the head's gradient until the embedding has its own, and adds the two into
        a third tensor."""
        if self._tied_gradient is None:
            return steps
        head, words, gradient = self._tied_gradient
        if index == head != words and self._backward[words]:
            return [*steps, Allocate(gradient)]
        if index == words != head:
            return [Allocate(gradient), *steps, Free(gradient), Free(gradient)]
        return steps

    def _root_reduction(self, stage: Stage) -> list[MemoryStep]:
        """The root unit is resharded, and its gradients are packed and reduced, last of all."""
        roots = [(i, block) for i, block in self.blocks.items() if block.work.in_root_unit]
        freed, packed, reduced = [], [], list[MemoryStep]()
        for index, block in roots:
            if block.reduces or block.reshards:
                count, units = self._count(stage, index), block.work.held_units
                freed.append(scale(total(map(block.gathered_bytes, units)), count))
                packed.append(scale(total(map(block.reduced_bytes, units)), count))
                reduced.append(Allocations(block.reduction(units), count))
        if not reduced:
            return []
        buffer = {"buffers": total(packed)}
        return [Free({"gathered": total(freed)}), Allocate(buffer), *reduced, Free(buffer)]
