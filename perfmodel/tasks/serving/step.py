"""One engine step, scheduled. The same function serves prefill, decode and a mix of the two."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce

from perfmodel.arrays import Num, maximum, some, total, where
from perfmodel.models.structure import Block
from perfmodel.operations import Collective
from perfmodel.tasks.pipeline import Stage
from perfmodel.tasks.placement import Placed
from perfmodel.tasks.schedule import COMPUTE, Clocks, Program, Repeat, Run, Scheduler, Step, Work
from perfmodel.tasks.serving.costs import Turn
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.placing import Load, Placer, overlapped
from perfmodel.tasks.units import make_unit


@dataclass(eq=False)
class EngineStep:
    """One micro-batch's pass through a replica. `microbatches` like it share the pipeline."""

    name: str  # prefill, mixed or decode
    placer: Placer
    microbatches: Num
    scheduler: Scheduler

    @property
    def deployment(self) -> Deployment:
        return self.placer.deployment

    @cached_property
    def blocks(self) -> Program:
        """One repeat of each of the model's blocks."""
        return [_repeat(self.placer, block) for block in self.deployment.blocks]

    @cached_property
    def drafting(self) -> Program:
        """A pass of the draft model and the head for each token that it proposes."""
        task, placer = self.deployment.task, self.placer
        if not some(task.speculative_tokens) or not some(placer.load.decodes):
            return []
        placer = replace(placer, load=Load(placer.load.decodes))
        *_, body, head = self.deployment.blocks
        passes = task.speculative_tokens * (placer.load.decodes > 0)
        sized = (body, task.draft_layers / body.depth), (head, 1)
        repeats = ((_repeat(placer, block), count) for block, count in sized)
        return [Repeat(steps, times * count * passes) for (steps, times), count in repeats]

    @cached_property
    def handover(self) -> list[Step]:
        """Each rank sends its share of a stage's output, and the receivers put it together."""
        deployment = self.deployment
        if not some(deployment.task.pp > 1):
            return []
        team, width = deployment.plan.tp, deployment.blocks[0].layers[-1].outputs
        size_bytes = self.placer.tokens * (deployment.task.pp > 1)
        size_bytes = size_bytes * (width * deployment.recipe.activation_bytes)
        share = size_bytes / team.size
        return [
            Run(Collective("stage output", "send_recv", "pp", deployment.pipeline, share)),
            Run(Collective("stage input", "all_gather", "tp", team, size_bytes)),
        ]

    @cached_property
    def turn(self) -> list[Step]:
        return [Run(Turn("schedule and sample", 0, sequences=self.placer.decodes))]

    def program(self, stage: Stage, handovers: Num | None = None) -> Program:
        """A stage's part of the step. The last stage also drafts and samples."""
        last = 1 * stage.last
        held = zip(self.blocks, stage.repeats, strict=True)
        return [
            *(Repeat(steps, times * repeats) for (steps, times), repeats in held),
            Repeat(self.handover, 1 - last if handovers is None else handovers),
            *(Repeat(steps, times * last) for steps, times in self.drafting),
            Repeat(self.turn, last),
        ]

    @cached_property
    def stage_clocks(self) -> list[Clocks]:
        return [self.scheduler.run(self.program(stage)) for stage in self.deployment.stages]

    @cached_property
    def latency_s(self) -> Num:
        """Through every stage, with no other micro-batch in the way."""
        deployment = self.deployment
        if len(deployment.stages) == 1:
            return self.stage_clocks[0][COMPUTE]
        return self.scheduler.run(self.program(deployment.whole, deployment.task.pp - 1))[COMPUTE]

    @cached_property
    def slowest_s(self) -> Num:
        return reduce(maximum, (clocks[COMPUTE] for clocks in self.stage_clocks))

    @cached_property
    def time_s(self) -> Num:
        """Until every micro-batch has taken a step."""
        return maximum(self.latency_s, self.microbatches * self.slowest_s)

    @cached_property
    def exposed_comm_s(self) -> Num:
        """On the stage that sets the pace."""
        chosen: Num = 0.0
        for clocks in self.stage_clocks:
            waited_s = total(clocks.get(f"exposed {name}", 0.0) for name in ("tp", "ep", "pp"))
            chosen = where(clocks[COMPUTE] >= self.slowest_s, waited_s, chosen)
        return chosen * self.microbatches


def _repeat(placer: Placer, block: Block) -> Repeat:
    """Decode replays a captured graph; a step with prompts is launched kernel by kernel."""
    halves = placer.halves(block)
    steps = [step for layer in placer.layers(block) for step in layer.forward]
    steps = overlapped(steps, "ep", halves - 1)
    if some(placer.load.prompt_tokens) and block.depth:
        return Repeat(make_unit([Placed(steps, [])], (), placer.recipe).forward, halves)
    return Repeat((Work(tuple(steps)),), halves)
