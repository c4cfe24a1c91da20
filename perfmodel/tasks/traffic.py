"""What elementwise work moves and keeps, counted from the kernels that each kind of software runs.

Figures are activation-sized elements per unit of width, so an fp32 value counts as two.
"""

from typing import NamedTuple


class Traffic(NamedTuple):
    forward: float  # read plus written
    backward: float
    kept: float  # for backward
    kernels: float = 1.0


_FUSED = {
    "layer_norm": Traffic(2, 4, 1),
    "rms_norm": Traffic(2, 4, 1),
    "activation": Traffic(2, 3, 1),
    "gate": Traffic(3, 5, 2),
    "rope": Traffic(2, 2, 0, 2),
    "residual": Traffic(3, 3, 0),
    "dropout": Traffic(0.5, 2.5, 0.5, 0),  # inside the residual's kernel; keeps a byte mask
    "copy": Traffic(2, 2, 0),
    "softmax": Traffic(2, 3, 1),
}

POINTWISE = {
    "fused": _FUSED,
    "eager": {
        **_FUSED,
        "rms_norm": Traffic(18, 36, 3, 7),  # widen, square, mean, scale, narrow, weigh
        "gate": Traffic(5, 9, 3, 2),
        "rope": Traffic(10, 10, 0, 8),
        "dropout": Traffic(2.5, 2.5, 0.5),
        "softmax": Traffic(4, 5, 1, 2),  # the scaling is a pass of its own
    },
    "epilogue": {
        **_FUSED,
        "activation": Traffic(0, 0, 1, 0),
        "residual": Traffic(1, 1, 0, 0),
    },
}

# Per logit. `kept` is the most alive at once, the logits and their gradient included.
LOSS = {
    "fused": Traffic(3, 2, 1, 2),
    "compiled": Traffic(3, 3, 2, 2),
    "fp32": Traffic(19, 7, 3, 10),
    "eager": Traffic(7, 11, 6, 3),
    None: Traffic(1, 0, 1),  # picking the next token
}

# A bias is added in its GEMM's epilogue, but its gradient is a reduction of its own. In training a
# grouped GEMM has no such epilogue: each expert's bias is scaled by the router's fp32 weights,
# added, concatenated and narrowed again.
BIAS = Traffic(0, 1, 0, 0.5)
EXPERT_BIAS = Traffic(14, 20, 0, 4)

# Per routed copy of a token, for sorting by expert and back again. An all-to-all needs that once
# round the exchange and once round the local experts; DeepEP does the first itself. Unfused, each
# sort is a gather and a scatter-add, and the router's weights are applied in a further pass.
PERMUTE = {
    "deepep": Traffic(3, 3, 0, 8),
    "fused": Traffic(6, 6, 0, 8),
    "unfused": Traffic(14, 18, 1, 24),
}


class Optimizer(NamedTuple):
    states: float  # tensors the size of the weights
    row_states: float = 0.0  # values per row of an embedding table


OPTIMIZERS = {
    "adam": Optimizer(2),
    "adagrad": Optimizer(1),
    "rowwise_adagrad": Optimizer(0, 1),
    "sgd": Optimizer(0),
}
