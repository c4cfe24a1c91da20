"""Programs: operations in the order in which a device runs them, and what each waits for.

A pass has two tracks. The scheduler walks its steps for time, and `engine/memory_walk.py` walks its
allocations and frees for memory. They are apart because memory depends on no rate.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from perfmodel.arrays import Num, scale, some
from perfmodel.lazy import cached_property
from perfmodel.operations import Collective, Host, Offload, Operation


@dataclass(frozen=True, eq=False)
class Clock:
    """A stream, or an event that one stream records for another to wait on."""

    name: str


COMPUTE, HOST = Clock("compute"), Clock("host")
STREAMS = {domain: Clock(domain) for domain in ("tp", "cp", "ep", "pp", "dp", "emb")}


@dataclass(eq=False, slots=True)
class Run:
    """An operation that holds up the compute stream: a kernel, or a blocking collective."""

    op: Operation
    times: Num = 1.0


@dataclass(eq=False, slots=True)
class Launch:
    """An operation on another stream, which starts once that stream is free."""

    op: Collective | Host | Offload
    stream: Clock
    times: Num = 1.0
    after: Clock | None = COMPUTE  # and once this clock has been reached
    signal: Clock | None = None  # an event recorded at its end, for a later Wait
    held: bool = False  # it joins the queue only at the stream's next Release
    in_bubble: bool = False  # it runs while the stage is idle, so takes nothing from compute


class Wait(NamedTuple):
    """The compute stream waits for a clock. The wait is exposed time of `domain`."""

    clock: Clock
    domain: str


class Mark(NamedTuple):
    """Record an event where the compute stream is."""

    clock: Clock


class Release(NamedTuple):
    stream: Clock


@dataclass(frozen=True, eq=False)
class Work:
    """Steps that wait for all they launch, on streams of their own. They always take the same time,
    so they are walked once however often they recur."""

    steps: tuple["Step", ...]

    @cached_property
    def operations(self) -> list[Run | Launch]:
        return operations(self.steps)


Step: TypeAlias = Run | Launch | Wait | Mark | Release | Work


class Repeat(NamedTuple):
    steps: Sequence[Step]
    times: Num = 1


Program: TypeAlias = list[Repeat]
Bytes: TypeAlias = Mapping[str, Num]  # by what they are for: weights, activations, logits, ...


class Allocate(NamedTuple):
    tensors: Bytes


class Free(NamedTuple):
    tensors: Bytes


class Temporary(NamedTuple):
    """Tensors that are allocated, and freed again before the next step."""

    tensors: Bytes


class Allocations(NamedTuple):
    """Memory steps that are taken some number of times, which need not be whole."""

    steps: Sequence["Allocate | Free | Temporary | Allocations"]
    times: Num = 1
    block: int | None = None  # the index of the block that runs meanwhile, if one does


MemoryStep: TypeAlias = Allocate | Free | Temporary | Allocations


def operations(steps: Iterable[Step]) -> list[Run | Launch]:
    """Every operation in some steps, and how often it runs."""
    runs: list[Run | Launch] = []
    for step in steps:
        if isinstance(step, (Run, Launch)):
            runs.append(step)
        elif isinstance(step, Work):
            runs += step.operations
    return runs


def scaled(steps: Iterable[Step], factor: Num) -> list[Step]:
    return [_scaled(step, factor) for step in steps]


def _scaled(step: Step, factor: Num) -> Step:
    if isinstance(step, Run):
        return Run(step.op, scale(step.times, factor))
    if isinstance(step, Launch):
        waits = step.after, step.signal, step.held, step.in_bubble
        return Launch(step.op, step.stream, scale(step.times, factor), *waits)
    return Work(tuple(scaled(step.steps, factor))) if isinstance(step, Work) else step


def without(steps: Iterable[Step], ops: Container[Operation]) -> list[Step]:
    kept = (step for step in steps if not (isinstance(step, Run) and step.op in ops))
    return [Work(tuple(without(x.steps, ops))) if isinstance(x, Work) else x for x in kept]


def overlapped(steps: Sequence[Step], domain: str, share: Num) -> list[Step]:
    """`steps`, with a share of one domain's blocking traffic moved under the rest of them."""
    if not some(share):
        return list(steps)
    launches: list[Step] = []
    others: list[Step] = []
    for step in steps:
        if isinstance(step, Run) and isinstance(step.op, Collective) and step.op.domain == domain:
            launches.append(Launch(step.op, STREAMS[domain], step.times * share))
            others += scaled([step], 1 - share) if some(share < 1) else []
        else:
            others.append(step)
    return [*launches, *others, Wait(STREAMS[domain], domain)]


def present(*ops: Collective) -> tuple[Collective, ...]:
    """The collectives that send something in some row."""
    return tuple(op for op in ops if some(op.group.size > 1) and some(op.size_bytes))
