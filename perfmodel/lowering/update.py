"""The optimizer's step, on the GPU or on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

from perfmodel.arrays import Num, maximum, minimum, scale, some, total
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.optimizer import OPTIMIZERS, Optimizer
from perfmodel.models.parts import Linear
from perfmodel.operations import Gemm, Host, MemoryPass, Offload
from perfmodel.program import Run, Step

_KERNELS = 12  # norm, clip, step and zero, each over a few lists of tensors
# PyTorch's foreach AdamW is eight kernels, which read or write a tensor the size of the weights 20
# times (torch/optim/adam.py): decay 2, the moments 3 and 5, the denominator 6 and the step 4. The
# fused kernel does so 7 times.
_FOREACH_EXTRA_PASSES = 13
_NEWTON_SCHULZ_STEPS = 5  # Muon's default


@dataclass(frozen=True)
class Update:
    optimizer: Optimizer
    master_bytes: float

    def steps(self, blocks: Sequence[BlockWork], repeats: Sequence[Num]) -> list[Step]:
        """Return the steps of a stage that holds `repeats` of each block."""
        owned = [scale(n, _owned(work)) for work, n in zip(blocks, repeats, strict=True)]
        if not some(params := total(owned)):
            return []
        options, held = blocks[0].options, list(zip(blocks, owned, strict=True))
        offloaded, policy = options.offloaded, options.policy
        steps: list[Step] = []
        if self.optimizer.orthogonalises:
            steps += [x for work, count in held for x in _newton_schulz(work, count)]
        if offloaded.optimizer:
            steps.append(Run(Offload("update on the host", updated_params=params)))
            if not offloaded.gradients:
                steps.append(Run(Offload("gradients to host", params * policy.gradient_bytes)))
        else:
            size = total(scale(count, self._traffic_bytes(work)) for work, count in held)
            steps.append(Run(MemoryPass("optimizer", size, "optimizer", _KERNELS, (params,))))
            steps.append(Run(Host("optimizer launch", _KERNELS)))
        if offloaded.optimizer != offloaded.params:  # they are updated in one tier, kept in another
            steps.append(Run(Offload("updated weights", params * policy.activation_bytes)))
        return steps

    def _traffic_bytes(self, work: BlockWork) -> float:
        """Return the bytes moved for each parameter: its state is read and written; its gradient is
        measured, clipped, read and zeroed; and any 16-bit copy of it is written."""
        state = self.optimizer.state_bytes(self.master_bytes, work.block.depth > 0)
        state += self.master_bytes * (1 + self.optimizer.row_states)
        rules, policy = work.options.conventions, work.options.policy
        passes = 1 + 3 * rules.update.clips_gradients + (not rules.kernels.frees_gradients)
        moved = 2 * state
        if rules.update.foreach_update and self.optimizer == OPTIMIZERS["adam"]:
            moved += _FOREACH_EXTRA_PASSES * self.master_bytes
        if rules.data_parallel.shards_are_master:  # there is no copy, and gradients are as wide
            return moved + passes * self.master_bytes
        copy = policy.activation_bytes if policy.activation_bytes < self.master_bytes else 0.0
        return moved + passes * policy.gradient_bytes + copy


def _owned(work: BlockWork) -> Num:
    return total(x.weights.trained / x.shards for unit in work.held_units for x in unit.params)


def _newton_schulz(work: BlockWork, params: Num) -> list[Step]:
    """Each step on a matrix of r x c, with r the shorter side, is two products of 2 r^2 c FLOPs and
    one of 2 r^3. The ranks that share a matrix share its work."""
    matrices = [
        (minimum(part.depth, part.outputs), maximum(part.depth, part.outputs), layer.experts)
        for layer in work.block.layers
        for part in layer.core
        if isinstance(part, Linear) and work.block.depth
    ]
    if not matrices or not work.gradients.weights:  # an adapter's shorter side is only its rank
        return []
    weights = sum(r * c * count for r, c, count in matrices)
    side = sum(r * r * c * count for r, c, count in matrices) / weights
    products = sum((2 * c + r) * r * r * count for r, c, count in matrices) / weights
    columns = params * (products / side**2)
    return [Run(Gemm("orthogonalise", side, columns, side, "bf16"), _NEWTON_SCHULZ_STEPS)]
