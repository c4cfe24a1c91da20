"""The estimate of a step, for one layout or a batch: place, price, schedule, and count memory."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple

from perfmodel.arrays import Mask, Num, add, masked, maximum, minimum, scale, some, total, where
from perfmodel.constants import Constants
from perfmodel.costs.models import Calibrated, CostModel, MadMax, Software
from perfmodel.models.counts import block_flops
from perfmodel.parallel.world import locate
from perfmodel.tasks.job import Job, is_language_model
from perfmodel.tasks.memory import Footprint, Memory, footprint, stage_memory
from perfmodel.tasks.pipeline import (
    Stage,
    deciding_stages,
    holding,
    interleaving,
    pipeline_time_s,
    total_layers,
)
from perfmodel.tasks.pricing import PerLink, Pricing
from perfmodel.tasks.programs import Programs
from perfmodel.tasks.schedule import (
    COMPUTE,
    Clocks,
    Program,
    Repeat,
    Run,
    Scheduler,
    exposed,
    operations,
)


class Passes(NamedTuple):
    """A stage's programs. Each but `update` runs one micro-batch."""

    forward: Program
    backward: Program
    first_forward: Program
    last_backward: Program
    update: Program


@dataclass(frozen=True, eq=False)
class StageTime:
    stage: Stage
    forward: Clocks
    backward: Clocks
    first_forward: Clocks
    last_backward: Clocks
    update: Clocks

    @property
    def clocks(self) -> tuple[Clocks, ...]:
        return self.forward, self.backward, self.first_forward, self.last_backward, self.update

    @cached_property
    def microbatch_s(self) -> Num:
        return masked(self.forward[COMPUTE] + self.backward[COMPUTE], self.stage.weight > 0)

    def over_a_step(self, key: str, microbatches: Num) -> Num:
        """One of the clocks' totals, summed over a step."""
        steady = add(self.forward.get(key, 0.0), self.backward.get(key, 0.0))
        edges = (self.first_forward, self.last_backward, self.update)
        return total([(microbatches - 1) * steady, *(clocks.get(key, 0.0) for clocks in edges)])


@dataclass(eq=False)
class Estimate:
    """Each figure is worked out when first read, in as many dimensions as it depends on."""

    programs: Programs
    cost_model: str
    constants: Constants
    priorities: Mapping[str, PerLink] = field(default_factory=dict)

    @property
    def job(self) -> Job:
        return self.programs.job

    @cached_property
    def stages(self) -> list[Stage]:
        return deciding_stages(self.job, [placed.block for placed in self.programs.blocks])

    def passes(self, stage: Stage) -> Passes:
        programs, vpp = self.programs, self.job.layout.vpp
        forward = [programs.forward(stage, edge, vpp) for edge in (False, True)]
        backward = [
            programs.backward(stage, edge, vpp) + programs.finish(stage, edge)
            for edge in (False, True)
        ]
        return Passes(forward[0], backward[0], forward[1], backward[1], programs.update(stage))

    def runs(self, stage: Stage) -> Iterable[tuple[str, Run]]:
        """Every operation of a stage, its pass, and how often it runs in a step."""
        for phase, (steps, repeats) in self._repeats(stage):
            for op, each in operations(steps):
                yield phase, Run(op, each * repeats)

    def _repeats(self, stage: Stage) -> Iterable[tuple[str, Repeat]]:
        passes, steady = self.passes(stage), self.job.layout.microbatches - 1
        for phase, program, times in (
            ("forward", passes.first_forward, 1.0),
            ("forward", passes.forward, steady),
            ("backward", passes.backward, steady),
            ("backward", passes.last_backward, 1.0),
            ("update", passes.update, 1.0),
        ):
            for steps, count in program:
                if steps and some(repeats := scale(times, count)):
                    yield phase, Repeat(steps, repeats)

    @cached_property
    def uncontended(self) -> Pricing:
        return Pricing(_cost_model(self.cost_model, self.job, self.constants))

    @cached_property
    def pricing(self) -> Pricing:
        alone = self.uncontended
        if self.job.conventions.by_level:  # one stream: nothing overlaps, so nothing contends
            return alone
        blocks = [placed.block for placed in self.programs.blocks]
        pp = self.job.layout.pp.size
        whole = holding(blocks, 0, 0, total_layers(blocks), (True, True))
        mean = Stage(0, tuple(count / pp for count in whole.repeats), whole.layers / pp, True, True)
        step = [repeat for _, repeat in self._repeats(mean)]
        return alone.contended(step, self.job.task.dp_overlap, self.priorities)

    @cached_property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.pricing)

    def time_stage(self, stage: Stage) -> StageTime:
        passes = self.passes(stage)
        return StageTime(stage, *map(self.scheduler.run, passes))

    @cached_property
    def stage_times(self) -> list[StageTime]:
        return [self.time_stage(stage) for stage in self.stages]

    @cached_property
    def slowest_microbatch_s(self) -> Num:
        return reduce(maximum, (each.microbatch_s for each in self.stage_times))

    @cached_property
    def pipeline_s(self) -> Num:
        layout = self.job.layout
        together = total(each.microbatch_s * each.stage.weight for each in self.stage_times)
        chunks = interleaving(self.job, self.stages)
        return pipeline_time_s(self.slowest_microbatch_s, together, layout.microbatches, chunks)

    @cached_property
    def device_s(self) -> Num:
        """The step, if the input pipeline keeps up."""
        first, vpp = self.stage_times[0], self.job.layout.vpp
        gathering, reducing, updating = [], [], []
        for each in self.stage_times:
            # A later stage starts late and ends early, and has its other chunks to hide traffic.
            index, present = each.stage.index, each.stage.weight > 0
            idle = (index + (vpp - 1) * self.job.task.dp_overlap) / vpp if some(index) else 0.0
            before_s = each.first_forward[COMPUTE] - each.forward[COMPUTE]
            after_s = each.last_backward[COMPUTE] - each.backward[COMPUTE]
            gathering.append(masked(before_s - scale(idle, first.forward[COMPUTE]), present))
            reducing.append(masked(after_s - scale(idle, first.backward[COMPUTE]), present))
            updating.append(masked(each.update[COMPUTE], present))
        edges = (reduce(maximum, times) for times in (gathering, reducing, updating))
        return total([self.pipeline_s, *edges])

    @cached_property
    def step_time_s(self) -> Num:
        task = self.job.task
        if task.loader_workers is None or task.loader_samples_per_s is None:
            return self.device_s
        # The ranks of a replica all read the same samples, so the loaders see one rank of each.
        loaders = locate(0, self.job.layout.dp, self.job.system.node_size, 0, task.loader_workers)
        supplied_per_s = loaders.global_num_workers * task.loader_samples_per_s
        return maximum(self.device_s, self.job.global_batch / supplied_per_s)

    def on_slowest_stage(self, values: list[Num]) -> Num:
        """Of a value for each deciding stage, that of the stage which sets the pace."""
        return self._on_slowest(lambda index: values[index])

    @cached_property
    def _setting_the_pace(self) -> list[tuple[int, Mask]]:
        """The stages that are slowest in some row, with those rows. Of equals, the last counts."""
        rows = (each.microbatch_s >= self.slowest_microbatch_s for each in self.stage_times)
        return [(index, mask) for index, mask in enumerate(rows) if some(mask)]

    def _on_slowest(self, value: Callable[[int], Num]) -> Num:
        (first, _), *others = self._setting_the_pace or [(0, True)]  # none, if all are illegal
        chosen = value(first)
        for index, rows in others:
            chosen = where(rows, value(index), chosen)
        return chosen

    def _over_a_step(self, key: str) -> Num:
        microbatches = self.job.layout.microbatches
        return self._on_slowest(lambda i: self.stage_times[i].over_a_step(key, microbatches))

    def exposed_s(self, domain: str) -> Num:
        waited_s = self._over_a_step(f"exposed {domain}")
        if domain != "dp" or len(self.stages) == 1:
            return waited_s
        # What a stage waits for while the pipeline fills or drains costs the step nothing.
        return maximum(waited_s - maximum(self.bubble_s - self._idle_s, 0), 0)

    @cached_property
    def _idle_s(self) -> Num:
        return self.device_s - self._over_a_step(COMPUTE)

    @cached_property
    def domains(self) -> list[str]:
        """Those that some row of the batch waits for."""
        clocks = [clocks for each in self.stage_times for clocks in each.clocks]
        return sorted({domain for each in clocks for domain in exposed(each)} - {"host"})

    @cached_property
    def exposed_comm_s(self) -> Num:
        return total(self.exposed_s(domain) for domain in self.domains)

    @cached_property
    def bubble_s(self) -> Num:
        """How long the slowest stage stands idle for want of the other stages."""
        if len(self.stages) == 1:
            return 0.0
        layout = self.job.layout
        filling_s = self.pipeline_s - layout.microbatches * self.slowest_microbatch_s
        return masked(maximum(filling_s, self._idle_s), layout.pp.size > 1)

    @cached_property
    def footprints(self) -> list[Footprint]:
        return [footprint(placed, self.job) for placed in self.programs.blocks]

    def memory(self, stage: Stage) -> Memory:
        return stage_memory(self.job, self.programs.blocks, self.footprints, stage, self.constants)

    @cached_property
    def memories(self) -> list[Memory]:
        return [self.memory(stage) for stage in self.stages]

    def _fullest(self, sizes: Iterable[Num]) -> Num:
        present = (stage.weight > 0 for stage in self.stages)
        return reduce(maximum, map(masked, sizes, present))

    @cached_property
    def peak_memory_bytes(self) -> Num:
        return self._fullest(memory.peak_bytes for memory in self.memories)

    @cached_property
    def allocated_bytes(self) -> Num:
        return self._fullest(memory.allocated_bytes for memory in self.memories)

    @cached_property
    def reserved_bytes(self) -> Num:
        """The allocator gives its cache back rather than fail, so that stops at the capacity."""
        wanted = self._fullest(memory.reserved_bytes for memory in self.memories)
        room = self.job.system.gpu.memory_bytes
        return maximum(minimum(wanted, room), self.allocated_bytes)

    @cached_property
    def model_flops(self) -> Num:
        """Useful FLOPs of a step: causal attention counts half, recomputation not at all."""
        passes = {(False, False): 1, (True, False): 2, (True, True): 3}
        per_sample = total(
            placed.block.repeat
            * block_flops(placed.block, self.job.sample)
            * passes[placed.tuning.backward, placed.tuning.weights]
            for placed in self.programs.blocks
        )
        return per_sample * self.job.global_batch


def _cost_model(name: str, job: Job, constants: Constants) -> CostModel:
    if name == "madmax":
        return MadMax(job.system)
    task = job.task
    software = Software(
        "training" if is_language_model(job.model) and task.trains else "general",
        job.conventions.runtime,
        job.recipe.fusion,
        task.compiled,
        task.ep if task.routing == "real" else 1,
        (task.pp > 1) & (job.system.num_devices > job.system.node_size),
    )
    return Calibrated(job.system, constants, software)
