"""Data parallelism: the gathers and reductions round each unit, by ZeRO stage."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from perfmodel.arrays import Mask, Num, maximum, minimum, some
from perfmodel.errors import ConfigError
from perfmodel.frameworks.conventions import Conventions
from perfmodel.lazy import cached_property
from perfmodel.lowering.exchanges import Exchanges
from perfmodel.lowering.expert_parallel import expert_collectives
from perfmodel.lowering.lowered import LoweredLayer, Weights
from perfmodel.lowering.tensor_parallel import LayerCollectives
from perfmodel.models.structure import Layer, Model
from perfmodel.operations import Collective, CollectiveKind, Group, MemoryPass, Operation
from perfmodel.parallel.layout import Layout, Level, Plan, degree, from_strategies
from perfmodel.program import (
    COMPUTE,
    STREAMS,
    Clock,
    Launch,
    Mark,
    Release,
    Run,
    Step,
    Wait,
    present,
    scaled,
)
from perfmodel.registry import Registry
from perfmodel.systems.cluster import System
from perfmodel.systems.routing import Routes

_REPLICAS_PER_BUCKET = 40  # past this many, Megatron's buckets grow with the replicas
PREFETCH, GATHERED, _REPLICAS = Clock("prefetch"), Clock("gathered"), Clock("replicas")


@dataclass(frozen=True, eq=False)
class ParamGroup:
    """Weights, and the levels over which they are sharded and replicated."""

    weights: Weights
    levels: tuple[Level, ...]
    zero: int

    @cached_property
    def shards(self) -> Num:
        return degree(self.levels, "fsdp")


def param_groups(plan: Plan, layers: Sequence[LoweredLayer]) -> list[ParamGroup]:
    """Return some layers' weights: the experts' apart, if other ranks share them."""
    dense = sum((layer.dense for layer in layers[1:]), layers[0].dense)
    experts = sum((layer.experts for layer in layers[1:]), layers[0].experts)
    if plan.expert_levels is plan.levels:
        dense, experts = dense + experts, Weights()
    pairs = (dense, plan.levels), (experts, plan.expert_levels)
    return [ParamGroup(*pair, plan.zero) for pair in pairs if some(pair[0].params)]


@dataclass(eq=False)
class HeldUnit:
    """Layers that ZeRO gathers and reduces as one. This is all that memory needs of them."""

    layers: Sequence[LoweredLayer]
    params: Sequence[ParamGroup]
    zero: int
    root: bool  # FSDP's outermost unit, which stays gathered from forward to backward


@dataclass(eq=False)
class Unit(HeldUnit):
    """The same with their steps, which the host launches as one."""

    forward: Sequence[Step]
    backward: Sequence[Step]
    gathers: list[Run] = field(default_factory=list)  # before forward
    regathers: list[Run] = field(default_factory=list)  # before backward
    reductions: list[Run] = field(default_factory=list)  # after backward
    after_update: list[Run] = field(default_factory=list)
    # HSDP's all-reduces, and the rows in which they have their links to themselves.
    apart: dict[Operation, Mask] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class CommPolicy:
    """What a job sends, when, and on which stream: here, as DDP, ZeRO and FSDP do.

    An `edge` pass is a step's first forward or last backward, where once-a-step traffic goes.
    """

    model: Model
    system: System
    conventions: Conventions
    layout: Layout
    activation_bytes: float
    gradient_bytes: float = 0.0
    overlap: bool = False

    concurrent: ClassVar[bool] = True  # several domains' collectives can be in flight at once
    joins_layers: ClassVar[bool] = True  # a transformer layer's attention and MLP are one unit

    @staticmethod
    def plan(strategies: Sequence[str], sizes: Sequence[int], base: Plan) -> Plan:
        return from_strategies(strategies, sizes, base)

    def stream(self, domain: str) -> Clock:
        return STREAMS[domain]

    def blocking(self, op: Collective) -> list[Step]:
        return [Run(op)]

    def expert_collectives(
        self, layer: Layer, plan: Plan, exchanges: Exchanges, tokens: Num
    ) -> LayerCollectives:
        return expert_collectives(layer, plan, exchanges, tokens)

    def words_are_sparse(self, plan: Plan) -> bool:
        return some(plan.mp.size > 1)

    def exchange_bytes(self, pooled_bytes: Num, looked_up_bytes: Num) -> Num:
        return pooled_bytes

    def table_gradient_bytes(self, touched_bytes: Num, looked_up_bytes: Num) -> Num:
        return touched_bytes

    def reduced_params(self, params: ParamGroup, level: int) -> Num:
        """Return the parameters whose gradients one level reduces. Replicas of shards
        reduce only their own."""
        shard = params.levels[level].strategy == "ddp" and self._scatters(params)
        return params.weights.trained / params.shards if shard else params.weights.trained

    def unit(self, held: HeldUnit, forward: Sequence[Step], backward: Sequence[Step]) -> Unit:
        """Return some layers' passes, with their data-parallel collectives."""
        unit = Unit(held.layers, held.params, held.zero, held.root, forward, backward)
        for params in unit.params:
            self._add_gathers(unit, params)
            if some(params.weights.trained):
                self._add_reductions(unit, params)
        return unit

    def forward(self, unit: Unit, edge: bool) -> list[Step]:
        if not unit.zero or not self._is_due(self.shards_weights(unit.zero), edge):
            return [*unit.forward]
        return [*self._prefetched(self._due(unit.gathers, edge)), *unit.forward]

    def backward(self, unit: Unit, edge: bool) -> list[Step]:
        if not self._is_due(unit.zero >= 2, edge):
            return [*unit.backward]
        regathers = unit.zero == 3 and unit.backward and some(self._every_microbatch)
        gathers = self._due(unit.regathers, False) if regathers else []
        reductions = self._due(unit.reductions, edge)
        if not self.overlap:
            return [*gathers, *unit.backward, *(() if edge else reductions)]
        steps = [*(self._prefetched(gathers) if unit.zero == 3 else ()), *unit.backward]
        return self.with_reductions(unit, steps, reductions)

    def with_reductions(self, unit: Unit, steps: list[Step], reductions: list[Step]) -> list[Step]:
        """FSDP queues the next unit's gather ahead of this one's reductions."""
        return [*steps, *self.launch_reductions(unit, reductions, hold=unit.zero == 3)]

    def launch_reductions(self, unit: Unit, reductions: Sequence[Step], hold: bool) -> list[Step]:
        steps: list[Step] = []
        for step in reductions:
            if not (isinstance(step, Run) and isinstance(step.op, Collective)):
                steps.append(step)
                continue
            if some(apart := unit.apart.get(step.op, False) & self.concurrent):
                steps.append(Launch(step.op, _REPLICAS, step.times * apart))
            if some(shared := apart == 0):
                steps.append(Launch(step.op, self.stream("dp"), step.times * shared, held=hold))
        return steps

    def in_bubble(self, unit: Unit, backward: bool) -> list[Step]:
        """A later stage's once-a-step traffic: it gathers while the pipeline fills, and reduces
        while it drains."""
        runs = unit.gathers if not backward else unit.reductions if self.overlap else []
        after = COMPUTE if backward else None
        return [
            Launch(run.op, self.stream("dp"), run.times, after, GATHERED, in_bubble=True)
            for run in runs
            if isinstance(run.op, Collective)
        ]

    def deferred(self, unit: Unit) -> list[Step]:
        """Return the reductions that wait until the last backward has ended."""
        return [] if self.overlap else [*unit.reductions]

    def drain(self) -> list[Step]:
        return [Release(self.stream("dp")), Wait(self.stream("dp"), "dp"), Wait(_REPLICAS, "dp")]

    @cached_property
    def _every_microbatch(self) -> Num:
        """Under a pipeline FSDP keeps its weights gathered, and reduces once."""
        return (self.layout.pp.size == 1) * 1.0

    def shards_weights(self, zero: int) -> bool:
        """Return whether a rank holds only its shard of the weights between steps."""
        return zero == 3 or (zero == 2 and self.conventions.data_parallel.shards_are_master)

    def _scatters(self, params: ParamGroup) -> bool:
        return not (params.zero == 1 and self.conventions.data_parallel.zero1_all_reduces)

    def _is_due(self, recurs: bool, edge: bool) -> bool:
        return edge or (recurs and some(self._every_microbatch))

    def _due(self, runs: list[Run], edge: bool) -> list[Step]:
        return [*runs] if edge else scaled(runs, self._every_microbatch)

    def _prefetched(self, gathers: list[Step]) -> list[Step]:
        """A gather may start while the unit before computes, but no sooner."""
        if not self.overlap:
            return gathers
        launches = [
            Launch(step.op, self.stream("dp"), step.times, PREFETCH, GATHERED)
            if isinstance(step, Run) and isinstance(step.op, Collective)
            else step
            for step in gathers
        ]
        return [*launches, Release(self.stream("dp")), Mark(PREFETCH), Wait(GATHERED, "dp")]

    def _add_gathers(self, unit: Unit, params: ParamGroup) -> None:
        weights, width = params.weights, self.activation_bytes
        for group in (level.group for level in params.levels if level.strategy == "fsdp"):
            if self.shards_weights(params.zero):
                runs = _run("gather weights", "all_gather", group, weights.stored_bytes)
                if runs and self.conventions.data_parallel.shards_are_master:
                    # The shards are cast and copied in, and the gathered weights copied out.
                    size = 2 * weights.stored_bytes * (group.size > 1)
                    runs.append(
                        Run(MemoryPass("unpack weights", size, "cast", 3, (weights.params,)))
                    )
                unit.gathers += runs
                unit.regathers += runs if params.zero == 3 and not unit.root else []
            else:
                runs = self._bucketed("gather weights", "all_gather", group, weights.trained, width)
                hidden = self.overlap and self.conventions.data_parallel.overlaps_gather
                (unit.gathers if hidden else unit.after_update).extend(runs)

    def _add_reductions(self, unit: Unit, params: ParamGroup) -> None:
        width, shards = self.gradient_bytes, None
        for index, (strategy, group) in enumerate(params.levels):
            if strategy not in ("fsdp", "ddp"):
                continue
            scatters = strategy == "fsdp" and self._scatters(params)
            kind: CollectiveKind = "reduce_scatter" if scatters else "all_reduce"
            count = self.reduced_params(params, index)
            if params.zero < 2:
                runs = self._bucketed("reduce gradients", kind, group, count, width)
            else:
                runs = _run("reduce gradients", kind, group, count * width)
            if strategy == "fsdp":
                shards = group
            elif runs and shards:
                unit.apart[runs[0].op] = Routes(shards, self.system).crosses_nodes == 0
            if runs:
                before, after = self._copies(params, count * (group.size > 1), scatters)
                runs = [*before, *runs, *after]
            unit.reductions += runs

    def _copies(
        self, params: ParamGroup, count: Num, scatters: bool
    ) -> tuple[list[Run], list[Run]]:
        """Return the kernels before and after a reduction of `count` gradients."""
        rules, width = self.conventions.data_parallel, self.gradient_bytes
        tensors, shape = params.weights.trained_tensors, (count,)
        if params.zero < 2 and rules.copies_buckets:  # each gradient goes in, and comes out again
            copy = Run(MemoryPass("bucket copy", count * (2 * width), "cast", tensors, shape))
            return [copy], [copy]
        if not (scatters and params.zero >= 2 and rules.shards_are_master):
            return [], []
        pack = MemoryPass(
            "pack gradients", count * (width + self.activation_bytes), "cast", 2, shape
        )
        # All but a step's first micro-batch add the reduced shard to the fp32 sum.
        later = (1 - 1 / self.layout.microbatches) * self._every_microbatch
        size_bytes = 3 * 4 * count / params.shards
        adding = MemoryPass("accumulate gradients", size_bytes, kernels=tensors, shape=shape)
        return [Run(pack)], [Run(adding, later)] if some(later) else []

    def _bucketed(
        self, name: str, kind: CollectiveKind, group: Group, params: Num, width: float
    ) -> list[Run]:
        """A small unit shares a bucket, and so the latency of its collective, with others."""
        rules = self.conventions
        if not some(params) or not some(group.size > 1):
            return []
        grown = rules.data_parallel.bucket_params * maximum(group.size / _REPLICAS_PER_BUCKET, 1)
        most = self.model.params / (self.layout.world / group.size)
        full = maximum(maximum(grown, rules.data_parallel.bucket_bytes / width), 1)
        # Seldom is a model smaller than a bucket, so buckets seldom vary with its depth.
        bucket = maximum(params, minimum(full, most) if some(full > most) else full)
        return [Run(Collective(name, kind, "dp", group, bucket * width), params / bucket)]


def _run(name: str, kind: CollectiveKind, group: Group, size_bytes: Num) -> list[Run]:
    return [Run(op) for op in present(Collective(name, kind, "dp", group, size_bytes))]


POLICIES = Registry[type[CommPolicy]]("communication policy")
POLICIES.add("overlapped", CommPolicy, built_in=True)


def register_policy(name: str, policy: type[CommPolicy]) -> None:
    """Let a framework's `comm_policy` name a subclass of `CommPolicy`."""
    if not (isinstance(policy, type) and issubclass(policy, CommPolicy)):
        raise ConfigError(f"policy '{name}' must be a subclass of CommPolicy, not {policy!r}")
    POLICIES.add(name, policy)
