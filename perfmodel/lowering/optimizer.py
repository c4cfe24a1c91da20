"""The optimizer's state, and its step."""

from typing import NamedTuple

from perfmodel.arrays import Num
from perfmodel.operations import Host, MemoryPass
from perfmodel.program import Run, Step

_UPDATE_KERNELS = 12  # norm, clip, step and zero, each over a few lists of tensors


class Optimizer(NamedTuple):
    states: float  # tensors the size of the weights
    row_states: float = 0.0  # values per row of an embedding table


OPTIMIZERS = {
    "adam": Optimizer(2),
    "adagrad": Optimizer(1),
    "rowwise_adagrad": Optimizer(0, 1),
    "sgd": Optimizer(0),
}


def update_bytes(optimizer: str, state_bytes: float, gradient_bytes: float) -> float:
    """Traffic per parameter: state read and written; the gradient measured, clipped, read and
    zeroed; the new weight written."""
    return 2 * (1 + sum(OPTIMIZERS[optimizer])) * state_bytes + 5 * gradient_bytes + 2


def update_steps(size_bytes: Num) -> list[Step]:
    step = MemoryPass("optimizer", size_bytes, "optimizer", _UPDATE_KERNELS)
    return [Run(step), Run(Host("optimizer launch", _UPDATE_KERNELS))]
