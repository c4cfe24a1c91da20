"""Turn one part of a layer into its operations and the tensors it saves for backward."""

import reprlib
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Literal, NamedTuple

from perfmodel.arrays import Num, some
from perfmodel.errors import ConfigError
from perfmodel.lowering.options import Batch, Format, Gradients, Options, Sequences
from perfmodel.models.parts import Part
from perfmodel.operations import Group, Operation
from perfmodel.program import Run, Step


class HbmTraffic(NamedTuple):
    """Activation-sized elements per unit of width, so an fp32 value counts as two."""

    forward: float  # read plus written
    backward: float
    saved: float  # for backward
    kernels: float = 1.0


@dataclass(frozen=True, eq=False)
class Context:
    """Where a part runs: on which tokens, and on what share of its width."""

    options: Options
    gradients: Gradients
    batch: Batch
    format: Format
    tokens: Num
    cp: Group
    role: Literal["dense", "expert", "head"] = "dense"
    share: Num = 1.0
    kv_share: Num = 1.0  # of the key and value weights
    kv_heads: Num = 1.0  # that attention runs with; or a scan's groups
    experts: Num | None = None  # that share the tokens, in a grouped GEMM

    def name(self, kernel: str, sequences: Sequences) -> str:
        """A mixed step runs a kernel for each phase."""
        return f"{kernel} {sequences.phase}" if len(self.batch.sequences) > 1 else kernel


@dataclass(eq=False)
class LoweredPart:
    """A part on one device. Elementwise traffic stays apart, to be priced once for a layer."""

    forward: list[Step] = field(default_factory=list)
    input_gradient: list[Step] = field(default_factory=list)
    weight_gradient: list[Step] = field(default_factory=list)  # it runs only if they are trained
    traffic: HbmTraffic | None = None
    unit_bytes: Num = 0.0  # of the tensor that `traffic` counts in
    saved: dict[str, Num] = field(default_factory=dict)  # bytes, by what recomputing drops them
    params: Num = 0.0  # by default the part's own, times its share
    stored_bytes: Num = 0.0
    adapter_params: Num = 0.0
    output_bytes: Num = 0.0
    scratch_bytes: Num = 0.0


@singledispatch
def lower(part: Part, context: Context) -> LoweredPart:
    """Each kind of part registers its own function, with `@lower.register`."""
    name = type(part).__name__
    raise ConfigError(
        f"part {name} has no lowering; write a function of (part: {name}, context) that returns a "
        "LoweredPart, and decorate it with @perfmodel.extend.lower.register"
    )


def lower_part(part: Part, context: Context) -> LoweredPart:
    lowered = lower.dispatch(type(part))(part, context)
    if type(part).__module__ != Part.__module__:
        _check(lowered, f"the lowering of {type(part).__name__}")
        if not some(lowered.params):
            lowered.params = part.params * context.share
            lowered.stored_bytes = lowered.params * context.options.activation_bytes
    if not (context.gradients.weights or context.options.conventions.update.frozen_backward):
        lowered.weight_gradient = []
    return lowered


def _check(lowered: object, what: str) -> None:
    if not isinstance(lowered, LoweredPart):
        raise ConfigError(f"{what} returned {reprlib.repr(lowered)}; it must return a LoweredPart")
    for step in (*lowered.forward, *lowered.input_gradient, *lowered.weight_gradient):
        if not isinstance(step, Step) or (type(step) is Run and not isinstance(step.op, Operation)):
            raise ConfigError(f"{what} lists {reprlib.repr(step)}; write each as Run(operation)")
