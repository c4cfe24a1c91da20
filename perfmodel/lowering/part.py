"""Turn one part of a layer into its operations and the tensors it saves for backward."""

import reprlib
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Literal, NamedTuple

from perfmodel.arrays import Num, add, some
from perfmodel.errors import ConfigError
from perfmodel.lowering.options import Batch, Format, Gradients, Options, Sequences
from perfmodel.models.parts import Part
from perfmodel.operations import Group, Operation
from perfmodel.program import Run, Step


class Context(NamedTuple):
    """Where a part runs: on which tokens, and on what share of its width."""

    options: Options
    gradients: Gradients
    batch: Batch
    format: Format
    tokens: Num
    cp: Group
    module: str  # the layer's name, with which its parts' module paths begin
    in_core: bool = False
    role: Literal["dense", "expert", "head"] = "dense"
    share: Num = 1.0
    kv_share: Num = 1.0  # of the key and value weights
    kv_heads: Num = 1.0  # that attention runs with; or a scan's groups
    experts: Num | None = None  # that share the tokens, in a grouped GEMM

    def name(self, kernel: str, sequences: Sequences) -> str:
        """Return a kernel's name, with its phase if the step mixes several."""
        return f"{kernel} {sequences.phase}" if len(self.batch.sequences) > 1 else kernel


@dataclass(eq=False, slots=True)
class LoweredPart:
    """A part on one device."""

    forward: list[Step] = field(default_factory=list)
    input_gradient: list[Step] = field(default_factory=list)
    weight_gradient: list[Step] = field(default_factory=list)  # it runs only if they are trained
    saved: dict[str, Num] = field(default_factory=dict)  # bytes, by what recomputing drops them
    params: Num = 0.0  # by default the part's own, times its share
    stored_bytes: Num = 0.0
    adapter_params: Num = 0.0
    output_bytes: Num = 0.0
    scratch_bytes: Num = 0.0  # alive only while one of its passes runs
    # The most that backward holds beyond `saved`. Default: scratch, and two outputs' gradients.
    working_bytes: Num | None = None
    logits_bytes: Num = 0.0  # a loss: the most that forward has of logits and their copies
    keeps_input: bool = False  # one of the saved tensors is its input, as it came
    borrowed_params: Num = 0.0  # whose gradients it makes, though another part or rank stores them
    weight_tensors: int = 1  # that hold `params`; `lower_part` leaves only those that are trained
    adapter_tensors: int = 0
    frozen_params: Num = 0.0  # those of `params` that no task trains
    stream_bytes: Num | None = None  # of its layer's input, if it is first and knows them
    after_saving: list[Operation] = field(default_factory=list)  # its layer saves nothing later

    @property
    def backward(self) -> list[Step]:
        return self.input_gradient + self.weight_gradient

    @property
    def backward_bytes(self) -> Num:
        if self.working_bytes is not None:
            return self.working_bytes
        return add(self.scratch_bytes, 2 * self.output_bytes)

    @property
    def trained_tensors(self) -> int:
        return self.weight_tensors + self.adapter_tensors

    def trained(self, gradients: Gradients) -> Num:
        """Return how many of its parameters are trained."""
        if not gradients.weights:
            return self.adapter_params
        return self.params - self.frozen_params if some(self.frozen_params) else self.params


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
    if not type(part).__module__.startswith("perfmodel."):
        _check(lowered, f"the lowering of {type(part).__name__}")
        if not some(lowered.params):
            lowered.params = part.params * context.share
            lowered.stored_bytes = lowered.params * context.options.activation_bytes
    if not (context.gradients.weights or context.options.conventions.update.frozen_backward):
        lowered.weight_gradient = []
    if not (context.gradients.weights and some(lowered.params)):
        lowered.weight_tensors = 0
    return lowered


def _check(lowered: object, what: str) -> None:
    if not isinstance(lowered, LoweredPart):
        raise ConfigError(f"{what} returned {reprlib.repr(lowered)}; it must return a LoweredPart")
    for step in (*lowered.forward, *lowered.input_gradient, *lowered.weight_gradient):
        if not isinstance(step, Step) or (type(step) is Run and not isinstance(step.op, Operation)):
            raise ConfigError(f"{what} lists {reprlib.repr(step)}; write each as Run(operation)")
