"""Data parallelism: the gathers and reductions round each unit, by ZeRO stage."""

from dataclasses import dataclass, field

from perfmodel.arrays import Mask, Num, clip, maximum, some
from perfmodel.operations import Collective, CollectiveKind, Group, MemoryPass, Operation
from perfmodel.parallel.layout import degree
from perfmodel.systems.routing import crosses_nodes
from perfmodel.tasks.job import Job
from perfmodel.tasks.placement import SHARED_STREAM
from perfmodel.tasks.schedule import COMPUTE, Launch, Mark, Release, Run, Step, Wait, scaled
from perfmodel.tasks.units import Owned, PlacedBlock, Unit

_REPLICAS_PER_BUCKET = 40  # past this many, Megatron's buckets grow with the replicas


@dataclass(eq=False)
class Traffic:
    """One unit's data-parallel collectives, as they run once."""

    gathers: list[Run] = field(default_factory=list)  # before forward
    regathers: list[Run] = field(default_factory=list)  # before backward
    reductions: list[Run] = field(default_factory=list)  # after backward
    after_update: list[Run] = field(default_factory=list)


class Sync:
    """Puts a job's data-parallel traffic round its units.

    An `edge` pass is a step's first forward or last backward, where once-a-step traffic goes.
    """

    def __init__(self, job: Job, blocks: list[PlacedBlock]) -> None:
        self.job, self.conventions = job, job.conventions
        self.stream = SHARED_STREAM if job.conventions.by_level else "dp"
        self.overlap = job.task.dp_overlap
        # Under a pipeline FSDP keeps its weights gathered, and reduces once.
        self.every_microbatch: Num = (job.layout.pp.size == 1) * 1.0
        # HSDP's all-reduces, and the rows in which they have their links to themselves.
        self._apart: dict[Operation, Mask] = {}
        self.traffic = {
            unit: self._traffic(unit, placed) for placed in blocks for unit in placed.units
        }

    def forward(self, unit: Unit, zero: int, edge: bool) -> list[Step]:
        if not self._is_due(self._regathers(zero), edge) or not zero:
            return [*unit.forward]
        return [*self._prefetched(self._due(self.traffic[unit].gathers, edge)), *unit.forward]

    def backward(self, unit: Unit, zero: int, edge: bool) -> list[Step]:
        traffic = self.traffic[unit]
        if not self._is_due(zero >= 2, edge):
            return [*unit.backward]
        regathers = zero == 3 and unit.backward and some(self.every_microbatch)
        gathers = self._due(traffic.regathers, False) if regathers else []
        reductions = self._due(traffic.reductions, edge)
        if not self.overlap:
            return [*gathers, *unit.backward, *(() if edge else reductions)]
        hold = zero == 3 and self.job.model.type not in self.conventions.gathers_late
        steps = [*(self._prefetched(gathers) if zero == 3 else ()), *unit.backward]
        # Reductions inside the tp level are issued before that level's own blocking collectives.
        tp = [
            level.group for owned in unit.owned for level in owned.levels if level.strategy == "tp"
        ]
        inner = self.conventions.by_level and bool(tp) and bool(tp[-1].outermost)
        at = _after_last_kernel(steps) if inner else len(steps)
        return [*steps[:at], *self._launched(reductions, hold and not inner), *steps[at:]]

    def in_bubble(self, unit: Unit, backward: bool) -> list[Step]:
        """A later stage's once-a-step traffic: it gathers while the pipeline fills, and reduces
        while it drains."""
        traffic = self.traffic[unit]
        runs = traffic.gathers if not backward else traffic.reductions if self.overlap else []
        after = COMPUTE if backward else "start"
        return [
            Launch(run.op, self.stream, run.times, after, "gathered", in_bubble=True)
            for run in runs
            if isinstance(run.op, Collective)
        ]

    def deferred(self, unit: Unit) -> list[Step]:
        """Reductions that wait until the last backward has ended."""
        return [] if self.overlap else [*self.traffic[unit].reductions]

    def drain(self) -> list[Step]:
        return [Release(self.stream), Wait(self.stream, "dp"), Wait("replicas", "dp")]

    def _regathers(self, zero: int) -> bool:
        return zero == 3 or (zero == 2 and self.conventions.shards_are_master)

    def _is_due(self, recurs: bool, edge: bool) -> bool:
        return edge or (recurs and some(self.every_microbatch))

    def _due(self, runs: list[Run], edge: bool) -> list[Step]:
        return [*runs] if edge else scaled(runs, self.every_microbatch)

    def _prefetched(self, gathers: list[Step]) -> list[Step]:
        """A gather may start while the unit before computes, but no sooner."""
        if not self.overlap:
            return gathers
        launches = [
            Launch(step.op, self.stream, step.times, after="ahead", signal="gathered")
            if isinstance(step, Run) and isinstance(step.op, Collective)
            else step
            for step in gathers
        ]
        return [*launches, Release(self.stream), Mark("ahead"), Wait("gathered", "dp")]

    def _launched(self, reductions: list[Step], hold: bool) -> list[Step]:
        steps: list[Step] = []
        for step in reductions:
            if isinstance(step, Run) and isinstance(step.op, Collective):
                apart = self._apart.get(step.op, False)
                if some(apart):
                    steps.append(Launch(step.op, "replicas", step.times * apart))
                if some(apart ^ True):
                    steps.append(
                        Launch(step.op, self.stream, step.times * (apart ^ True), held=hold)
                    )
            else:
                steps.append(step)
        return steps

    def _traffic(self, unit: Unit, placed: PlacedBlock) -> Traffic:
        traffic = Traffic()
        for owned in unit.owned:
            self._add_gathers(traffic, owned)
            if some(owned.weights.trained):
                self._add_reductions(traffic, owned)
        if placed.tables and placed.tuning.weights:
            whole = placed.tables.replicated_params * self.job.recipe.activation_bytes
            traffic.reductions += _run("replicated tables", "all_reduce", placed.plan.mp, whole)
        return traffic

    def _add_gathers(self, traffic: Traffic, owned: Owned) -> None:
        weights, width = owned.weights, self.job.recipe.activation_bytes
        for strategy, group in owned.levels:
            if strategy != "fsdp":
                continue
            if self._regathers(owned.zero):
                runs = _run("gather weights", "all_gather", group, weights.stored_bytes)
                if runs and self.conventions.shards_are_master:  # cast in, and copied out
                    size = 2 * weights.stored_bytes * (group.size > 1)
                    runs.append(Run(MemoryPass("unpack weights", size, "cast", 2)))
                traffic.gathers += runs
                traffic.regathers += runs if owned.zero == 3 else []
            else:
                runs = self._bucketed("gather weights", "all_gather", group, weights.trained, width)
                hidden = self.overlap and self.conventions.overlaps_gather
                (traffic.gathers if hidden else traffic.after_update).extend(runs)

    def _add_reductions(self, traffic: Traffic, owned: Owned) -> None:
        trained, width = owned.weights.trained, self.job.gradient_bytes
        scatters = not (owned.zero == 1 and self.conventions.zero1_all_reduces)
        for index, (strategy, group) in enumerate(owned.levels):
            if strategy not in ("fsdp", "ddp"):
                continue
            kind: CollectiveKind = (
                "reduce_scatter" if strategy == "fsdp" and scatters else "all_reduce"
            )
            if self.conventions.by_level:
                later = degree(owned.levels[index + 1 :], "tp", "fsdp")
                params = trained * degree(owned.levels, "tp") / later
            else:
                params = trained / owned.shards if strategy == "ddp" and scatters else trained
            if owned.zero < 2:
                runs = self._bucketed("reduce gradients", kind, group, params, width)
            else:
                runs = _run("reduce gradients", kind, group, params * width)
            if runs and strategy == "ddp" and not self.conventions.by_level:
                self._apart[runs[0].op] = self._shards_within_nodes(owned)
            if (
                runs
                and strategy == "fsdp"
                and owned.zero >= 2
                and self.conventions.shards_are_master
            ):
                size = params * (width + self.job.recipe.activation_bytes) * (group.size > 1)
                runs.insert(0, Run(MemoryPass("pack gradients", size, "cast", 2)))
            traffic.reductions += runs

    def _shards_within_nodes(self, owned: Owned) -> Mask:
        shards = next((level.group for level in owned.levels if level.strategy == "fsdp"), None)
        return shards is not None and crosses_nodes(shards, self.job.system) ^ True

    def _bucketed(
        self, name: str, kind: CollectiveKind, group: Group, params: Num, width: float
    ) -> list[Run]:
        """A small unit shares a bucket, and so the latency of its collective, with others."""
        rules = self.conventions
        if not some(params) or not some(group.size > 1):
            return []
        grown = rules.bucket_params * maximum(group.size / _REPLICAS_PER_BUCKET, 1)
        most = self.job.model.params / (self.job.layout.world / group.size)
        bucket = maximum(params, clip(maximum(grown, rules.bucket_bytes / width), 1, most))
        return [Run(Collective(name, kind, "dp", group, bucket * width), params / bucket)]


def _run(name: str, kind: CollectiveKind, group: Group, size_bytes: Num) -> list[Run]:
    present = some(group.size > 1) and some(size_bytes)
    return [Run(Collective(name, kind, "dp", group, size_bytes))] if present else []


def _after_last_kernel(steps: list[Step]) -> int:
    return max((i + 1 for i, step in enumerate(steps) if isinstance(step, Run)), default=0)
