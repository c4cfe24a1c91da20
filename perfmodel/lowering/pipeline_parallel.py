"""Pipeline parallelism: what one stage sends to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from perfmodel.arrays import Num, add, scale, some, total, where
from perfmodel.lazy import cached_property
from perfmodel.lowering.block import BlockWork
from perfmodel.operations import Collective
from perfmodel.parallel.layout import Layout
from perfmodel.parallel.stages import Stage, total_layers
from perfmodel.program import STREAMS, Launch, Run, Step, present


@dataclass(eq=False)
class PipelineSends:
    blocks: Sequence[BlockWork]
    layout: Layout
    rounds: Num = 1  # times that a micro-batch goes through the stages
    has_other_work: bool = False  # a paired pass, or a deferred weight gradient, hides a send
    _uniform: dict[bool, list[Step]] = field(default_factory=dict)

    @cached_property
    def _tensors(self) -> list[tuple[int, Num]]:
        """The bytes that pass between layers, from each layer at which they change. A block that
        does not run passes on what it gets, and cross-attention needs the encoder's output too."""
        sizes: list[tuple[int, Num]] = []
        start = 0
        for work in (x for x in self.blocks if x.block.depth):
            batch, before = work.batch, sizes[-1][1] if sizes else 0.0
            width = work.block.layers[-1].width * work.options.activation_bytes
            source = batch.source_tokens if work.block.cross_attends else 0
            sent = add(scale(batch.tokens, work.passes / self.rounds), source) * width
            size = where(work.passes > 0, sent, before)
            sizes += [(start, size)] if not sizes or some(size != before) else []
            start = start + work.block.repeat * work.block.depth
        return sizes

    def steps(self, stage: Stage, downstream: bool, whole: bool = True) -> list[Step]:
        """One micro-batch across the boundary after a stage, or before it; for all its chunks if
        it is `whole`. At an end of the model, the other boundary stands in."""
        if not some(self.layout.pp.size > 1) or not self._tensors:
            return []
        if len(self._tensors) == 1:
            if whole not in self._uniform:
                self._uniform[whole] = self._steps(self._tensors[0][1], whole)
            return self._uniform[whole]
        layers, sizes = total_layers([work.block for work in self.blocks]), []
        for start, stop in stage.spans:
            cut = where(stop < layers if downstream else start == 0, stop, start)
            size = self._tensors[0][1]
            for first, later in self._tensors[1:]:
                size = where((cut >= first) | (stop - start == layers), later, size)
            sizes.append(size)
        return self._steps(total(sizes) / len(sizes), whole)

    def _steps(self, size_bytes: Num, whole: bool) -> list[Step]:
        """The ranks of a TP group each send their share, and the receivers put it together. 1F1B
        waits for its sends; an interleaved schedule has other chunks to get on with."""
        layout, tp = self.layout, self.layout.main.tp
        chunks = scale(layout.vpp if whole else 1, self.rounds)
        interleaved = (layout.vpp > 1) | self.has_other_work
        send = Collective("stage output", "send_recv", "pp", layout.pp, size_bytes / tp.size)
        gather = Collective(
            "stage input", "all_gather", "tp", tp, size_bytes * (layout.pp.size > 1)
        )
        gathers = () if layout.main.sequence_parallel else present(gather)
        steps: list[Step] = [Run(op, chunks) for op in gathers]
        if some(interleaved == 0):
            steps.append(Run(send, chunks * (interleaved == 0)))
        if some(interleaved):
            steps.append(Launch(send, STREAMS["pp"], chunks * interleaved))
        return steps

    def tied_gradients(self, gradient_bytes: float) -> list[Step]:
        """The first and last stage each hold the tied embedding, and add up its two gradients."""
        size = total(x.tied_params for x in self.blocks if x.gradients.weights) * gradient_bytes
        op = Collective("tied gradients", "send_recv", "dp", self.layout.pp, size, ring=True)
        return [*map(Run, present(op))]

    def mirrored_gradients(self, size_bytes: Num) -> list[Step]:
        """The two stages that hold copies of the same layers add up their gradients."""
        pp = self.layout.pp
        op = Collective("mirrored gradients", "send_recv", "dp", pp, size_bytes, ring=True)
        return [Run(each, 1.0 * (pp.size > 1)) for each in present(op)]
