"""The record of one forward and backward pass. It holds numbers, and nothing of PyTorch's."""

from dataclasses import dataclass, field
from typing import NamedTuple

from perfmodel.models.captured import OperatorKind, Phase


class Call(NamedTuple):
    """What runs of one operator have in common, whatever their sizes."""

    name: str
    module: str
    phase: Phase
    kind: OperatorKind
    wide: bool
    last: bool = False


@dataclass(eq=False, slots=True)
class Storage:
    """The memory under some tensors."""

    size_bytes: int
    elements: int
    part: int  # that last wrote it in forward; -1 for what was there before
    is_weight: bool = False  # or a cast of one, or its gradient
    is_activation: bool = False  # it follows from a weight, and from something else
    last_read: int = -1  # the part, in forward
    parameter: str | None = None  # its name, if it is one
    saved: bool = False  # it is alive between forward and backward


@dataclass(eq=False)
class PartTrace:
    """One call of a submodule, or the code between two calls."""

    module: str
    layer: str | None  # the path of the repeated submodule that it is in
    opens: bool = False  # that submodule's call begins with it
    calls: list[tuple[Call, tuple[float, ...]]] = field(default_factory=list)
    parameters: set[str] = field(default_factory=set)  # that it reads
    saves_at: int | None = None  # how many of `calls` came before the last tensor that it saves
    forward_peak_bytes: int = 0  # of all the activations that are alive
    backward_peak_bytes: int = 0
    widest_bytes: int = 0  # that one operator reads and writes
    largest: tuple[int, ...] = ()  # the shape of the largest activation that it makes


@dataclass(eq=False)
class Trace:
    batch: int
    parts: list[PartTrace] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)  # those of forward
    parameters: dict[str, int] = field(default_factory=dict)  # elements, by name
    trained: set[str] = field(default_factory=set)  # those that got a gradient
    frozen: set[str] = field(default_factory=set)  # those that ask for none
    buffer_bytes: int = 0
    unpriced: set[str] = field(default_factory=set)  # operators
    guessed: set[str] = field(default_factory=set)  # modules that read made-up values
    checkpoints: bool = False
    causal: bool = False
