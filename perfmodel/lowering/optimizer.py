"""The state that each optimizer keeps."""

from typing import NamedTuple


class Optimizer(NamedTuple):
    states: float  # tensors the size of the weights
    row_states: float = 0.0  # values per row of an embedding table
    value_bytes: float | None = None  # of a state, if it is quantised
    orthogonalises: bool = False  # the layers' matrices, which then need one state alone

    def state_bytes(self, width: float, in_layers: bool) -> float:
        """Per parameter, where the master weights are `width` bytes."""
        return (1 if self.orthogonalises and in_layers else self.states) * (
            self.value_bytes or width
        )


OPTIMIZERS = {
    "adam": Optimizer(2),
    "adam8bit": Optimizer(2, value_bytes=1 + 4 / 256),  # an fp32 scale for each block of 256
    "muon": Optimizer(2, orthogonalises=True),  # Adam for the embedding and the head
    "adagrad": Optimizer(1),
    "rowwise_adagrad": Optimizer(0, 1),
    "sgd": Optimizer(0),
}
