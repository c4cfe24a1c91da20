"""What a stage runs: its blocks in order, with side branches, pipeline sends and the update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from perfmodel.arrays import Num, scale, some, total
from perfmodel.engine.workload import Workload
from perfmodel.lazy import cached_property
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.data_parallel import GATHERED, Unit
from perfmodel.lowering.pipeline_parallel import PipelineSends
from perfmodel.operations import Collective
from perfmodel.parallel.stages import Stage
from perfmodel.program import STREAMS, Clock, Launch, Program, Repeat, Run, Step, Wait, scaled


@dataclass(eq=False)
class Programs:
    """A workload's steps, in order. They hold no time.

    An `edge` pass is a step's first forward or last backward. A `whole` stage has all its chunks.
    """

    workload: Workload
    _steps: dict[tuple[int, bool, bool], list[Step]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.blocks, self.policy = self.workload.blocks, self.workload.policy
        layout, schedule = self.workload.layout, self.workload.schedule
        busy = schedule.pairs_passes or schedule.defers_weights
        self.sends = PipelineSends(self.blocks, layout, self.workload.rounds, busy)
        self.defers_weights = schedule.defers_weights and some(layout.pp.size > 1)
        self._arrived = {work.block.name: Clock(work.block.name) for work in self.blocks}
        self._side_branches = {name for work in self.blocks for name in work.block.waits_for}

    def forward(self, stage: Stage, edge: bool, whole: bool = True) -> Program:
        after = self.workload.schedule.sender_waits
        sends = self.sends.steps(stage, after, whole)
        program = self.layers_forward(stage, edge and not some(stage.index))
        program = [*program, Repeat(sends, 1 - stage.last)] if after else [Repeat(sends), *program]
        if edge and some(stage.index):
            gathers = self._each_unit(stage, partial(self.policy.in_bubble, backward=False))
            program = [*gathers, Repeat([Wait(GATHERED, "dp")]), *program]
        return [*program, Repeat([Wait(STREAMS["pp"], "pp")])]

    def layers_forward(self, stage: Stage, edge: bool) -> Program:
        program = [] if self.workload.has_backward else [Repeat([Run(x) for x in self._inputs])]
        for index in self._used:
            if branches := self._branches(index):
                program.append(Repeat([self._arrival(each) for each in branches]))
            count, rounds = self._count(stage, index), self.workload.rounds
            if edge and some(rounds > 1):  # weights that stay gathered arrive in the first round
                program.append(Repeat(self._block(index, False, True), count / rounds))
                program.append(Repeat(self._block(index, False, False), count - count / rounds))
            else:
                program.append(Repeat(self._block(index, False, edge), count))
        return [*program, Repeat(self._host, 1 * stage.last)]

    def backward(self, stage: Stage, edge: bool, whole: bool = True) -> Program:
        """It may end with reductions still in flight: `finish` waits for them."""
        if not self.workload.has_backward:
            return []
        program, reductions = [Repeat(self.sends.steps(stage, True, whole))], []
        if edge and self.reduces_late(stage):
            reductions, edge = self.late_reductions(stage), False
        for index in reversed(self._used):
            work = self.blocks[index]
            if work.tables and work.layers[0].sends:
                ids = (Launch(op, self.policy.stream("emb")) for op in work.layers[0].inputs)
                program.append(Repeat([self._arrival(work), *ids]))  # those of the next batch
            program.append(Repeat(self._block(index, True, edge), self._count(stage, index)))
            if work.block.repeats:
                program.append(Repeat(self._returns(index)))
        return [*program, Repeat([Wait(STREAMS["pp"], "pp")]), *reductions]

    def reduces_late(self, stage: Stage) -> bool:
        """Whether a stage's last backward is like its others, and then reduces in the bubble."""
        return self.workload.has_backward and some(stage.index)

    def late_reductions(self, stage: Stage) -> Program:
        return self._each_unit(stage, partial(self.policy.in_bubble, backward=True))

    def weight_gradients(self, stage: Stage) -> Program:
        """The part of backward that a schedule may defer."""
        return [
            Repeat(layer.weight_gradient, self._count(stage, index))
            for index in self._used
            for layer in self.blocks[index].layers
        ]

    def finish(self, stage: Stage, edge: bool) -> Program:
        """The end of a backward pass."""
        if not self.workload.has_backward:
            return []
        ids = [Wait(self.policy.stream("emb"), "emb")] if self._inputs else []
        program = [Repeat([*self.policy.drain(), *ids])]
        if edge:
            program += self._each_unit(stage, self.policy.deferred)
            if not self.workload.partition.folded:
                program.append(Repeat(self._tied_gradients, 1 * (stage.first | stage.last)))
            if some(stage.copies > 1):
                program += self._each_unit(stage, self._mirrored_gradients)
        return program

    def update(self, stage: Stage) -> Program:
        """The optimizer's step, and any gather that must follow it."""
        if self.workload.update is None:
            return []
        step = [Repeat(self.workload.update.steps(self.blocks, stage.held))]
        return step + self._each_unit(stage, lambda unit: unit.after_update)

    @cached_property
    def gathers(self) -> bool:
        """Whether a step's first forward differs from the others."""
        return any(unit.gathers for work in self.blocks if work.plan.zero for unit in work.units)

    @cached_property
    def _used(self) -> list[int]:
        return [index for index, work in enumerate(self.blocks) if some(work.passes)]

    @cached_property
    def _inputs(self) -> list[Collective]:
        return [op for work in self.blocks if work.tables for op in work.layers[0].inputs]

    @cached_property
    def _host(self) -> list[Step]:
        return [Run(self.workload.host)] if self.workload.host else []

    @cached_property
    def _tied_gradients(self) -> list[Step]:
        return self.sends.tied_gradients(self.policy.gradient_bytes)

    def _mirrored_gradients(self, unit: Unit) -> list[Step]:
        params = total(each.weights.trained / each.shards for each in unit.params)
        return self.sends.mirrored_gradients(params * self.policy.gradient_bytes)

    def _block(self, index: int, backward: bool, edge: bool) -> list[Step]:
        """One repeat of a block in one pass."""
        if (key := (index, backward, edge)) not in self._steps:
            work = self.blocks[index]
            if not backward:
                steps = [step for unit in work.units for step in self.policy.forward(unit, edge)]
                steps += self._exchange(work, alone=not self.gathers)
            else:
                steps = [x for unit in work.units[::-1] for x in self.policy.backward(unit, edge)]
                if not work.block.repeats:  # gradients go back as soon as they exist
                    steps = _without_last_wait(steps) if self._reads_input(index) else steps
                    steps += self._returns(index)
            self._steps[key] = steps
        return self._steps[key]

    def _reads_input(self, index: int) -> bool:
        """Whether only side branches come before a block, and it runs beside them."""
        earlier = {work.block.name for work in self.blocks[:index]}
        beside = earlier and not self.blocks[index].block.waits_for
        return bool(beside) and earlier <= self._side_branches

    def _each_unit(self, stage: Stage, steps: Callable[[Unit], Sequence[Step]]) -> Program:
        """Some steps for each of a stage's units. They only queue up, so need no walk each."""
        return [
            Repeat(scaled((step for unit in work.units for step in steps(unit)), repeats))
            for work, repeats in zip(self.blocks, stage.held, strict=True)
            if some(repeats)
        ]

    def _count(self, stage: Stage, index: int) -> Num:
        return scale(stage.repeats[index], self.blocks[index].passes)

    @cached_property
    def _senders(self) -> list[tuple[int, BlockWork]]:
        return [(i, x) for i, x in enumerate(self.blocks) if x.tables and x.layers[0].sends]

    def _branches(self, index: int) -> list[BlockWork]:
        """The earlier blocks whose exchange this one waits for."""
        if not (senders := self._senders):
            return []
        if self.policy.conventions.tables.pipelines_batches:
            return [work for _, work in senders if index == len(self.blocks) - 1]
        return [
            work
            for position, work in senders
            if (position < index and work.block.name in self.blocks[index].block.waits_for)
            or (position == index - 1 and work.block.name not in self._side_branches)
        ]

    def _arrival(self, work: BlockWork) -> Step:
        return Wait(self._arrived[work.block.name], "emb")

    def _exchange(self, work: BlockWork, alone: bool = False) -> list[Step]:
        stream, signal = self.policy.stream("emb"), self._arrived[work.block.name]
        overlaps = self.policy.conventions.tables.overlaps_exchange
        sends = (replace(op, alone=True) if alone else op for op in work.layers[0].sends)
        return [Launch(op, stream, signal=signal) if overlaps else Run(op) for op in sends]

    def _returns(self, index: int) -> list[Step]:
        trained = [work for work in self._branches(index) if work.gradients.backward]
        return [step for work in trained for step in self._exchange(work)]


def _without_last_wait(steps: list[Step]) -> list[Step]:
    """Nothing needs the gradient of the model's own input, so nothing waits for its reduction."""
    waits = [i for i, step in enumerate(steps) if isinstance(step, Wait) and step.domain == "tp"]
    return [step for i, step in enumerate(steps) if i not in waits[-1:]]
