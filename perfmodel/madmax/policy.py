"""MAD-Max's schedule: each layer issues each level's collectives, on one shared stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from perfmodel.arrays import Num
from perfmodel.lowering.data_parallel import POLICIES, CommPolicy, ParamGroup, Unit
from perfmodel.lowering.exchanges import Exchanges
from perfmodel.lowering.tensor_parallel import LayerCollectives, tensor_collectives
from perfmodel.models.structure import Layer
from perfmodel.operations import Axis, Collective, Group, MemoryPass
from perfmodel.parallel.layout import Level, Plan, degree, from_strategies
from perfmodel.program import STREAMS, Clock, Launch, Run, Step, Wait, present

_SHARED = Clock("communication")


@dataclass(frozen=True, eq=False)
class LevelGroup(Group):
    outermost: bool = False  # it takes in the last level of its strategy


class MadMaxPolicy(CommPolicy):
    concurrent = False
    joins_layers = False

    @staticmethod
    def plan(strategies: Sequence[str], sizes: Sequence[int], base: Plan) -> Plan:
        merged, world = from_strategies(strategies, sizes, base), math.prod(sizes)
        axes = [Axis(size, math.prod(sizes[:index])) for index, size in enumerate(sizes)]
        levels = tuple(
            Level(strategy, LevelGroup((axis,), world, axis is axes[-1]))
            for strategy, axis in zip(strategies, axes, strict=True)
        )
        tp = LevelGroup(merged.tp.axes, world, strategies[-1] == "tp")
        mp = LevelGroup(merged.mp.axes, world, strategies[-1] == "mp")
        return replace(merged, levels=levels, expert_levels=levels, tp=tp, mlp_tp=tp, etp=tp, mp=mp)

    def stream(self, domain: str) -> Clock:
        return _SHARED if domain in ("dp", "emb") else STREAMS[domain]

    def blocking(self, op: Collective) -> list[Step]:
        return [Launch(op, _SHARED), Wait(_SHARED, op.domain)]

    def expert_collectives(
        self, layer: Layer, plan: Plan, exchanges: Exchanges, tokens: Num
    ) -> LayerCollectives:
        """An all-to-all over the TP group on each side of the experts."""
        dense = tensor_collectives(layer, plan, exchanges, tokens, plan.tp)
        size_bytes = tokens * layer.outputs * exchanges.activation_bytes / layer.experts
        route = present(Collective("route", "all_to_all", "tp", plan.tp, size_bytes))
        leave, back = route + dense.leave, route + dense.enter_back
        return LayerCollectives(plan.tp, tokens * layer.top_k, route, leave, route, back)

    def words_are_sparse(self, plan: Plan) -> bool:
        return True

    def exchange_bytes(self, pooled_bytes: Num, looked_up_bytes: Num) -> Num:
        return 2 * looked_up_bytes

    def table_gradient_bytes(self, touched_bytes: Num, looked_up_bytes: Num) -> Num:
        return looked_up_bytes

    def reduced_params(self, params: ParamGroup, level: int) -> Num:
        later = degree(params.levels[level + 1 :], "tp", "fsdp")
        return params.weights.trained * degree(params.levels, "tp") / later

    def with_reductions(self, unit: Unit, steps: list[Step], reductions: list[Step]) -> list[Step]:
        """Those inside a tp level go before that level's own collectives. Only models of images
        and sound queue the next gather first."""
        outer = unit.params[0].levels[-1] if unit.params else None
        if outer and outer.strategy == "tp":
            runs = (i for i, x in enumerate(steps) if isinstance(x, Run) and _is_priced(x))
            at = max(runs, default=-1) + 1
            return [*steps[:at], *self.launch_reductions(unit, reductions, False), *steps[at:]]
        late = self.model.is_language_model or self.model.has_tables
        return [*steps, *self.launch_reductions(unit, reductions, unit.zero == 3 and not late)]


def _is_priced(run: Run) -> bool:
    return not isinstance(run.op, MemoryPass)


POLICIES.add("madmax", MadMaxPolicy, built_in=True)
