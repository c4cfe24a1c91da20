"""One pipeline stage's step as a graph: its programs, walked for dependencies and not for times.

Where the scheduler keeps a time for each stream and event, this keeps the nodes that must have
ended. ASTRA-sim runs one send or collective at a time, and matches collectives by their order
alone, so each also follows the one before it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Literal, NamedTuple

from perfmodel.arrays import integer, scalar
from perfmodel.engine.estimate import Estimate
from perfmodel.engine.timeline import stage_programs
from perfmodel.lowering.data_parallel import PREFETCH
from perfmodel.operations import Collective, Group, Host, Offload, Operation
from perfmodel.program import (
    COMPUTE,
    HOST,
    Clock,
    Launch,
    Mark,
    Program,
    Release,
    Run,
    Step,
    Wait,
    Work,
    operations,
    scaled,
)

Ids = frozenset[int]
_NOTHING: Ids = frozenset()
_EXCHANGE_TAG = 0  # exchanges come in one order on both sides; a pipeline's sends each have a tag


class Peer(NamedTuple):
    """The other end of a send: some places on in a rank's group, or at a given place in it."""

    place: int
    relative: bool = False
    ring: bool = False


class Node(NamedTuple):
    """Its id is its place in the list."""

    kind: Literal["kernel", "host", "send", "receive", "collective"]
    name: str
    after: Ids
    time_s: float
    size_bytes: float = 0.0
    flops: float = 0.0
    collective: str = ""
    group: Group | None = None
    peer: Peer | None = None
    tag: int = 0


def count_nodes(estimate: Estimate) -> int:
    """Return about how many nodes one rank of each stage has in all, without making them."""
    return sum(
        ceil(scalar(repeats))
        * sum(_nodes_of(run.op, scalar(run.times)) for run in operations(steps))
        for stage in estimate.workload.partition.stages
        for _, (steps, repeats) in estimate.repeats(stage)
    )


def _nodes_of(op: Operation, times: float) -> int:
    if not isinstance(op, Collective):
        return times > 0
    return _pieces(op, times) * (2 if op.kind == "send_recv" else 1)


def _pieces(op: Collective, times: float) -> int:
    """Return how many collectives stand for some runs of one. A share of one is a smaller one."""
    return max(round(times), 1) if times * scalar(op.wire_bytes) > 0 else 0


def stage_nodes(estimate: Estimate, stage: int) -> list[Node]:
    walk = _Walk(estimate, stage)
    for each, program in stage_programs(estimate, stage):
        if each is None:  # the update
            walk.program(program)
            continue
        phase, chunk, microbatch = each
        way = {"forward": 1, "weight_gradient": 0}.get(phase, -1)
        walk.cross(chunk, microbatch, way, receives=True)
        walk.at |= dict.fromkeys((PREFETCH, HOST), walk.at[COMPUTE])
        walk.program(program)
        walk.cross(chunk, microbatch, way, receives=False)
    return walk.nodes


@dataclass(eq=False)
class _Walk:
    estimate: Estimate
    stage: int
    nodes: list[Node] = field(default_factory=list)
    at: dict[Clock, Ids] = field(default_factory=lambda: {COMPUTE: _NOTHING})
    held: dict[Clock, list[Launch]] = field(default_factory=dict)
    last_sent: Ids = _NOTHING

    def program(self, program: Program) -> None:
        for steps, count in program:
            if steps and (count := scalar(count)):
                walks = ceil(count - 1e-9) or 1
                each = steps if walks == count else scaled(steps, count / walks)
                for _ in range(walks):
                    self._steps(each)

    def cross(self, chunk: int, microbatch: int, way: int, receives: bool) -> None:
        """Add what a pass takes from the chunk before it, or hands to the next."""
        partition, stages = self.estimate.workload.partition, integer(self.estimate.stages)
        places, own = (
            len(partition.chunk_layers),
            partition.placement.place(self.stage, chunk, stages),
        )
        other = own - way if receives else own + way
        if not way or not 0 <= other < places:
            return
        peer, peer_chunk = next(self._holders(other, microbatch))
        upstream = (self.stage, chunk) if own < other else (peer, peer_chunk)
        sends = self.estimate.programs.sends.steps(
            partition.chunks[upstream[0]][upstream[1]], downstream=True, whole=False
        )
        tag = 1 + 2 * (microbatch * places + min(own, other)) + (way < 0)
        for step in (x for x in operations(sends) if _is_stage_send(x.op) and peer != self.stage):
            op = step.op
            assert isinstance(op, Collective)
            name = "stage output" if way > 0 else "stage input gradient"
            node = self._transfer(op, scalar(step.times))._replace(name=name, tag=tag)
            node = node._replace(peer=Peer(peer), after=self.at[COMPUTE])
            if receives:
                self.at[COMPUTE] = self._add(node._replace(kind="receive"))
            else:
                self.at[step.stream if isinstance(step, Launch) else COMPUTE] = self._send(node)

    def _holders(self, place: int, microbatch: int) -> Iterator[tuple[int, int]]:
        """Yield the stage and chunk at a place on a micro-batch's way through the model."""
        chunks, placement = (
            self.estimate.workload.partition.chunks,
            self.estimate.workload.partition.placement,
        )
        for chunk in range(count := len(chunks[0])):
            if microbatch in placement.microbatches(chunk, count, microbatch + 1):
                stages = range(len(chunks))
                yield from (
                    (x, chunk) for x in stages if placement.place(x, chunk, len(chunks)) == place
                )

    def _steps(self, steps: Iterable[Step]) -> None:
        at = self.at
        for step in steps:
            if isinstance(step, Run):
                at[COMPUTE] = self._run(step.op, scalar(step.times), at[COMPUTE])
            elif isinstance(step, Work):
                self._steps(step.steps)
            elif isinstance(step, Launch) and step.held:
                self.held.setdefault(step.stream, []).append(step)
            elif isinstance(step, Launch):
                ready = at.get(step.stream, _NOTHING) | at.get(step.after or step.stream, _NOTHING)
                at[step.stream] = ended = self._run(step.op, scalar(step.times), ready)
                at |= {step.signal: ended} if step.signal else {}
            elif isinstance(step, Wait):
                at[COMPUTE] |= at.get(step.clock, _NOTHING)
            elif isinstance(step, Mark):
                at[step.clock] = at[COMPUTE]
            elif isinstance(step, Release):
                waiting = self.held.pop(step.stream, [])
                self._steps(replace(each, held=False, after=COMPUTE) for each in waiting)

    def _run(self, op: Operation, times: float, after: Ids) -> Ids:
        """Add some runs of an operation, and return the nodes with which they end."""
        if isinstance(op, Collective):
            for _ in range(pieces := 0 if _is_stage_send(op) else _pieces(op, times)):
                after = self._communicate(
                    op, self._transfer(op, times / pieces)._replace(after=after)
                )
            return after
        if not (time_s := times * self._time_s(op)):
            return after
        if isinstance(op, Host | Offload):
            return self._add(Node("host", op.name, after, time_s))
        sizes = times * scalar(op.moved_bytes), times * scalar(op.flops)
        return self._add(Node("kernel", op.name, after, time_s, *sizes))

    def _time_s(self, op: Operation) -> float:
        stage = self.estimate.workload.partition.stages[self.stage]
        return scalar(self.estimate.scheduler_of(stage).prices.time_s(op))

    def _transfer(self, op: Collective, share: float) -> Node:
        time_s, size_bytes = self._time_s(op), scalar(op.size_bytes)
        sizes = time_s * share, size_bytes * share
        if op.kind == "send_recv":
            return Node("send", op.name, _NOTHING, *sizes, group=op.group, tag=_EXCHANGE_TAG)
        return Node("collective", op.name, _NOTHING, *sizes, collective=op.kind, group=op.group)

    def _communicate(self, op: Collective, node: Node) -> Ids:
        if node.kind == "collective":
            return self._send(node)
        if op.group is self.estimate.workload.layout.pp:  # two stages hold copies of one weight
            to = source = Peer(integer(self.estimate.stages) - 1 - self.stage)
        else:
            to, source = (Peer(step, relative=True, ring=op.ring) for step in (1, -1))
        return self._send(node._replace(peer=to)) | self._add(
            node._replace(kind="receive", peer=source)
        )

    def _send(self, node: Node) -> Ids:
        self.last_sent = self._add(node._replace(after=node.after | self.last_sent))
        return self.last_sent

    def _add(self, node: Node) -> Ids:
        self.nodes.append(node)
        return frozenset([len(self.nodes) - 1])


def _is_stage_send(op: Operation) -> bool:
    """The programs price these where they cost time; `cross` puts them where they happen."""
    return isinstance(op, Collective) and op.kind == "send_recv" and op.domain == "pp"
