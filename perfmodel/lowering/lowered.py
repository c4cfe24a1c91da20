"""What lowering makes of a layer: its steps, its weights and its tensors, on one device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perfmodel.arrays import Num, add
from perfmodel.operations import Collective
from perfmodel.program import Bytes, Step


@dataclass(frozen=True, eq=False)
class Weights:
    """Parameters on one device, before ZeRO shards them."""

    params: Num = 0.0
    stored_bytes: Num = 0.0
    trained: Num = 0.0  # adapters included
    trained_tensors: int = 0

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(
            add(self.params, other.params),
            add(self.stored_bytes, other.stored_bytes),
            add(self.trained, other.trained),
            self.trained_tensors + other.trained_tensors,
        )


class PartBackward(NamedTuple):
    """What one part's backward pass holds, and what it lets go."""

    working: Bytes  # the gradients of its output and input, and its temporaries
    freed: Bytes  # what was saved or recomputed for it
    computed_params: Num = 0.0  # whose gradients it computes
    owned_params: Num = 0.0  # those of them that it stores


@dataclass(frozen=True, eq=False)
class LayerTensors:
    """A layer's tensors for one micro-batch, by what they are for."""

    stream_bytes: Num = 0.0  # the residual stream where it passes
    widest_bytes: Num = 0.0  # the largest activations that forward works on at once
    logits_bytes: Num = 0.0  # the most that forward has of logits and their copies
    kept: Bytes = field(default_factory=dict)  # from forward until backward
    recomputed: Bytes = field(default_factory=dict)  # alive again once backward has recomputed them
    cached_bytes: Num = 0.0  # cast weights that only autocast's cache holds, until forward ends
    backward: Sequence[PartBackward] = ()  # in the order in which backward reaches them


@dataclass(frozen=True, eq=False)
class LoweredLayer:
    """A layer on one device, for one micro-batch."""

    forward: list[Step]
    backward: list[Step]
    tensors: LayerTensors
    weight_gradient: Sequence[Step] = ()  # the steps of `backward` that a schedule may defer
    dense: Weights = Weights()
    experts: Weights = Weights()
    imbalance: Num = 0.0  # how far its largest shard exceeds an even one
    sends: Sequence[Collective] = ()  # a side branch's output, to its consumers
    inputs: Sequence[Collective] = ()  # what brings it the batch; training sends the next one's

    @property
    def saved_bytes(self) -> Num:
        """Return the activations that stay from forward until backward."""
        return self.tensors.kept.get("activations", 0.0)

    @property
    def widest_bytes(self) -> Num:
        return self.tensors.widest_bytes

    @property
    def logits_bytes(self) -> Num:
        return self.tensors.logits_bytes
