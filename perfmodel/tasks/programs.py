"""What a stage runs: its blocks in order, with side branches, pipeline sends and the update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from perfmodel.arrays import Num, scale, some, total
from perfmodel.operations import Collective, Host, MemoryPass
from perfmodel.tasks.job import Job
from perfmodel.tasks.pipeline import Stage
from perfmodel.tasks.placement import SHARED_STREAM
from perfmodel.tasks.schedule import Launch, Program, Repeat, Run, Step, Wait, scaled
from perfmodel.tasks.sync import Sync
from perfmodel.tasks.traffic import OPTIMIZERS
from perfmodel.tasks.units import PlacedBlock, Unit, place_job, tied_params

_UPDATE_KERNELS = 12  # norm, clip, step and zero, each over a few lists of tensors


@dataclass(eq=False)
class Programs:
    """A job's work, placed. It holds no price and no fitted constant."""

    job: Job
    _steps: dict[tuple[int, bool, bool], list[Step]] = field(default_factory=dict)

    @cached_property
    def blocks(self) -> list[PlacedBlock]:
        return place_job(self.job)

    @cached_property
    def sync(self) -> Sync:
        return Sync(self.job, self.blocks)

    def steps(self, index: int, backward: bool, edge: bool) -> list[Step]:
        """One repeat of a block in one pass."""
        key = index, backward, edge
        if key not in self._steps:
            placed = self.blocks[index]
            wrap = self.sync.backward if backward else self.sync.forward
            units = placed.units[::-1] if backward else placed.units
            pieces = [wrap(unit, placed.plan.zero, edge) for unit in units]
            if not backward:
                pieces.append(self._sends(placed))
            elif placed.block.repeat == 1:  # gradients go back as soon as they exist
                pieces.append(self._returns(index))
            if backward and index and self.blocks[index - 1].block.name in self._side_branches:
                pieces[-2] = _without_last_wait(pieces[-2])
            self._steps[key] = [step for piece in pieces for step in piece]
        return self._steps[key]

    def forward(self, stage: Stage, edge: bool, chunks: Num) -> Program:
        program = [Repeat(self._pipeline_sends(chunks))]
        if edge and some(stage.index):
            gathers = self._each_unit(stage, lambda unit: self.sync.in_bubble(unit, False))
            program, edge = [*gathers, Repeat([Wait("gathered", "dp")]), *program], False
        for index in range(len(self.blocks)):
            if branches := self._branches(index):
                program.append(Repeat([Wait(each.block.name, "emb") for each in branches]))
            program.append(Repeat(self.steps(index, False, edge), self._count(stage, index)))
        return [*program, Repeat([Wait("pp", "pp")])]

    def backward(self, stage: Stage, edge: bool, chunks: Num) -> Program:
        """It may end with reductions still in flight: `finish` waits for them."""
        if not self.job.task.trains:
            return []
        program, reductions = [Repeat(self._pipeline_sends(chunks))], []
        if edge and some(stage.index):
            reductions = self._each_unit(stage, lambda unit: self.sync.in_bubble(unit, True))
            edge = False
        for index, placed in reversed(list(enumerate(self.blocks))):
            if placed.layers[0].sends:
                program.append(Repeat([Wait(placed.block.name, "emb")]))
            program.append(Repeat(self.steps(index, True, edge), self._count(stage, index)))
            if placed.block.repeat > 1:
                program.append(Repeat(self._returns(index)))
        return [*program, Repeat([Wait("pp", "pp")]), *reductions]

    def finish(self, stage: Stage, edge: bool) -> Program:
        """The end of a backward pass."""
        if not self.job.task.trains:
            return []
        program = [Repeat(self.sync.drain())]
        if edge:
            program += self._each_unit(stage, self.sync.deferred)
            program.append(Repeat(self._tied_gradients, 1 * (stage.first | stage.last)))
        return program

    def update(self, stage: Stage) -> Program:
        """The optimizer's step, and any gather that must follow it."""
        owned = total(
            scale(repeats, each.weights.trained) / each.shards
            for placed, repeats in zip(self.blocks, stage.repeats, strict=True)
            for unit in placed.units
            for each in unit.owned
        )
        if not some(owned):
            return []
        step = MemoryPass("optimizer", owned * self._update_bytes, "optimizer", _UPDATE_KERNELS)
        gathers = self._each_unit(stage, lambda unit: self.sync.traffic[unit].after_update)
        return [Repeat([Run(step), Run(Host("optimizer launch", _UPDATE_KERNELS))]), *gathers]

    def _each_unit(self, stage: Stage, steps: Callable[[Unit], Sequence[Step]]) -> Program:
        """Some steps for each of a stage's units. They only queue up, so need no walk each."""
        return [
            Repeat(scaled((step for unit in placed.units for step in steps(unit)), repeats))
            for placed, repeats in zip(self.blocks, stage.repeats, strict=True)
            if some(repeats)
        ]

    def _count(self, stage: Stage, index: int) -> Num:
        return scale(stage.repeats[index], self.blocks[index].passes)

    @cached_property
    def _update_bytes(self) -> float:
        """Traffic per parameter: state read and written; the gradient measured, clipped, read and
        zeroed; the new weight written."""
        task = self.job.task
        state = 4.0 if task.master_weights else 2.0
        tensors = 1 + sum(OPTIMIZERS[task.optimizer])
        return 2 * tensors * state + 5 * self.job.gradient_bytes + 2

    @cached_property
    def _side_branches(self) -> set[str]:
        return {name for placed in self.blocks for name in placed.block.waits_for}

    def _branches(self, index: int) -> list[PlacedBlock]:
        """The earlier blocks whose exchange this one waits for."""
        if self.job.conventions.pipelines_batches:
            last = index == len(self.blocks) - 1
            return [placed for placed in self.blocks if placed.layers[0].sends and last]
        return [
            placed
            for position, placed in enumerate(self.blocks[:index])
            if placed.layers[0].sends
            and (
                placed.block.name in self.blocks[index].block.waits_for
                or (position == index - 1 and placed.block.name not in self._side_branches)
            )
        ]

    def _sends(self, placed: PlacedBlock) -> list[Step]:
        rules = self.job.conventions
        stream = SHARED_STREAM if rules.by_level else "emb"
        return [
            Launch(op, stream, signal=placed.block.name) if rules.overlaps_exchange else Run(op)
            for op in placed.layers[0].sends
        ]

    def _returns(self, index: int) -> list[Step]:
        trained = [placed for placed in self._branches(index) if placed.tuning.backward]
        return [step for placed in trained for step in self._sends(placed)]

    @cached_property
    def _send(self) -> Collective | None:
        """One micro-batch's activations, from a stage to the next. The ranks of a tp team each
        send their share, and the receivers put it together."""
        layout = self.job.layout
        if not some(layout.pp.size > 1):
            return None
        body = next(placed for placed in self.blocks if placed.block.depth)
        size_bytes = body.token_bytes / body.plan.tp.size
        return Collective("stage output", "send_recv", "pp", layout.pp, size_bytes)

    @cached_property
    def _regather(self) -> list[Step]:
        main = self.job.layout.main
        if self._send is None or main.sequence_parallel or not some(main.tp.size > 1):
            return []
        size_bytes = self._send.size_bytes * main.tp.size * (self.job.layout.pp.size > 1)
        return [Run(Collective("stage input", "all_gather", "tp", main.tp, size_bytes))]

    def _pipeline_sends(self, chunks: Num) -> list[Step]:
        return self._sends_of_a_stage if chunks is self.job.layout.vpp else self._sends_of(chunks)

    @cached_property
    def _sends_of_a_stage(self) -> list[Step]:
        return self._sends_of(self.job.layout.vpp)

    def _sends_of(self, chunks: Num) -> list[Step]:
        """1F1B waits for its sends; the interleaved schedule has other chunks to get on with."""
        if self._send is None:
            return []
        interleaved = self.job.layout.vpp > 1
        steps = scaled(self._regather, chunks)
        if some(interleaved ^ True):
            steps.append(Run(self._send, chunks * (interleaved ^ True)))
        if some(interleaved):
            steps.append(Launch(self._send, "pp", chunks * interleaved))
        return steps

    @cached_property
    def _tied_gradients(self) -> list[Step]:
        """The first and last stage each hold the tied embedding, and add up its two gradients."""
        pipeline = self.job.layout.pp
        tied = total(tied_params(placed) for placed in self.blocks if placed.tuning.weights)
        if not some(tied) or not some(pipeline.size > 1):
            return []
        size_bytes = tied * self.job.gradient_bytes
        return [
            Run(Collective("tied gradients", "send_recv", "dp", pipeline, size_bytes, ring=True))
        ]


def _without_last_wait(steps: list[Step]) -> list[Step]:
    """Nothing needs the gradient of the model's own input, so nothing waits for its reduction."""
    waits = [i for i, step in enumerate(steps) if isinstance(step, Wait) and step.domain == "tp"]
    return [step for i, step in enumerate(steps) if i not in waits[-1:]]
