"""A PyTorch module as it ran: the operators of each part, and the tensors that it kept.

`perfmodel.from_torch` writes these, and they stand in a config as they are. Every size is a line in
the micro-batch, so one capture serves all batches.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from perfmodel.arrays import Num, maximum
from perfmodel.config import Config, Whole
from perfmodel.models.parts import Lengths, Part
from perfmodel.operations import Attention, Gemm, Kernel, Lookup, MemoryPass

_Term = Annotated[float, Field(ge=-1e20, le=1e20)]
Line: TypeAlias = tuple[_Term, _Term]  # a size at a batch of zero, and what each sample adds
Phase: TypeAlias = Literal["forward", "input_gradient", "weight_gradient"]
# The formats that a module runs in: all in 16 bits; under autocast on fp32 weights; all in fp32.
Regime: TypeAlias = Literal["narrow", "autocast", "wide"]
GemmRole: TypeAlias = Literal["dense", "expert", "scores", "convolution"]
OperatorKind: TypeAlias = Literal[
    GemmRole, "attention", "causal_attention", "lookup", "elementwise", "softmax", "cast"
]
ZERO: Line = (0.0, 0.0)
LOSS = "loss"  # the module path of a loss that the capture added
GEMM_ROLES = ("dense", "expert", "scores", "convolution")
_SIZES = dict.fromkeys(GEMM_ROLES, 4) | {"attention": 7, "causal_attention": 7, "lookup": 2}


def at(line: Line, batch: Num) -> Num:
    fixed, each = line
    if not each:
        return max(fixed, 0.0)
    return fixed + each * batch if min(line) >= 0 else maximum(fixed + each * batch, 0.0)


class CapturedOperator(Config):
    """Runs of one operator of one submodule."""

    name: str
    module: str
    """Its submodule's path inside its block."""
    phase: Phase
    kind: OperatorKind
    sizes: Annotated[tuple[Line, ...], Field(min_length=1, max_length=64)]
    """Each is [fixed, per sample]. A matmul has count, m, n and k; attention has batch, queries,
    keys, heads, KV heads, and the widths of keys and values; a lookup has rows and a row's bytes;
    all others have the bytes that they move, and then their output's shape."""
    times: Line = (1.0, 0.0)
    wide: bool = False
    """Its arithmetic is in fp32."""
    last: bool = False
    """It comes after the last tensor that its layer saves, so a checkpoint need not repeat it."""

    @model_validator(mode="after")
    def _has_its_sizes(self) -> Self:
        if len(self.sizes) != (wanted := _SIZES.get(self.kind, len(self.sizes))):
            raise ValueError(f"an operator of kind {self.kind} has {wanted} sizes")
        return self

    def kernel(self, batch: Num, dtype: str = "bf16", attention: str = "flash2") -> Kernel:
        """Return one run of it on a micro-batch."""
        name, module, kind = self.name, self.module, self.kind
        sizes, backward = [at(size, batch) for size in self.sizes], self.phase != "forward"
        match kind:
            case "dense" | "expert" | "scores" | "convolution":
                count, m, n, k = sizes
                return Gemm(name, m, n, k, dtype, None, count, kind, module=module)
            case "attention" | "causal_attention":
                sequences, queries, keys, heads, kv_heads = sizes[:5]
                qk_dim, v_dim = (round(fixed) for fixed, _ in self.sizes[5:])
                return Attention(
                    name, "backward" if backward else "prefill", attention, sequences, queries,
                    keys, heads, kv_heads, qk_dim, v_dim, kind == "causal_attention",
                    dtype=dtype, kv_dtype=dtype, module=module,
                )  # fmt: skip
            case "lookup":
                size_bytes = sizes[0] * (row_bytes := max(self.sizes[1][0], 1.0))
                return Lookup(name, size_bytes, size_bytes, row_bytes, backward, module=module)
        return MemoryPass(name, sizes[0], kind, shape=tuple(sizes[1:]), module=module)


class CapturedRun(Config):
    """A part's forward and backward pass in one number format. Bytes are [fixed, per sample]."""

    operators: tuple[CapturedOperator, ...] = ()
    saved_bytes: Line = ZERO
    """Activations that stay from forward until backward."""
    cast_bytes: Line = ZERO
    """Copies of weights that stay as long."""
    backward_bytes: Line = ZERO
    """The most that backward holds besides those, the input's gradient and the weights'."""
    input_bytes: Line = ZERO
    """What the layer gets from the one before. Its first part has this, and the next three."""
    keeps_input: bool = False
    """The input is among the saved activations."""
    forward_bytes: Line = ZERO
    """The most of the layer's activations that are alive in a training step's forward pass."""
    widest_bytes: Line = ZERO
    """The most activations that one of the layer's operators reads and writes."""


class CapturedPartConfig(Config):
    """One call of a submodule, or the code between two calls."""

    narrow: CapturedRun
    """With weights and activations in 16 bits."""
    autocast: CapturedRun
    """With fp32 weights, under autocast."""
    wide: CapturedRun
    """In fp32."""
    params: Whole = 0
    frozen_params: Whole = 0
    """Those of `params` that get no gradient."""
    trained_tensors: Whole = 0
    shared_params: Whole = 0
    """Weights that it reads, and that an earlier layer holds."""
    buffer_bytes: Whole = 0

    @model_validator(mode="after")
    def _freezes_its_own(self) -> Self:
        if self.frozen_params > self.params:
            raise ValueError("frozen_params must be at most params")
        return self


@dataclass(frozen=True)
class CapturedPart(Part):
    """A part that carries its own operations. A token of it is a whole sample."""

    config: CapturedPartConfig

    @cached_property
    def params(self) -> int:
        return self.config.params

    @property
    def tied_params(self) -> int:
        return self.config.shared_params

    def flops(self, lengths: Lengths) -> Num:
        return self.matmul_flops(backward=False, masked=lengths.masked)

    def matmul_flops(self, backward: bool, masked: bool = True) -> Num:
        """Return those of one pass over one sample."""
        flops: Num = 0.0
        for each in self.config.narrow.operators:
            if (each.phase != "forward") == backward:
                op = each.kernel(1.0)
                whole = op.keys / op.context if isinstance(op, Attention) and not masked else 1
                flops += op.flops * whole * at(each.times, 1.0)
        return flops
