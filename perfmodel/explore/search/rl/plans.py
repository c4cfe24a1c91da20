"""Find the best plans for an RL job.

For one placement, the two sides hardly depend on each other. So the trainer's layouts are priced
in a batch, its best is joined to each layout of the engine, and the best engine to its runners-up.
Every row is then a whole evaluation, as `simulate` would make it.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from perfmodel.arrays import integer, scalar
from perfmodel.errors import ConfigError, either
from perfmodel.explore.batch import batching, broken
from perfmodel.explore.figures import bottleneck, case_columns, figures, figures_first
from perfmodel.explore.limits import check_columns
from perfmodel.explore.search.close_calls import CLOSE, MOST_CLOSE
from perfmodel.explore.search.progress import Meter, Progress
from perfmodel.explore.search.ranking import Goal
from perfmodel.explore.search.rl.candidates import (
    NO_ROOM,
    SLOWER,
    Changes,
    engine_layouts,
    placements,
    trainer_layouts,
)
from perfmodel.lowering.constraints import Rule
from perfmodel.results import chances
from perfmodel.tasks.case import Case
from perfmodel.tasks.rl.metrics import Reinforcement
from perfmodel.tasks.rl.words import layout

if TYPE_CHECKING:
    import pandas as pd

_SCORES = {"time": "step_time_s", "cost": "dollars_per_step", "energy": "energy_per_step_j"}
_NEEDS = {
    "cost": "the system's price_per_gpu_hour or prices, and any rollout.gpu's price_per_gpu_hour",
    "energy": "gpu.tdp_w or prices",
}
_WORTH_NOTING = 0.05  # of the step, which staleness must save to be mentioned
_STATED_FRAMEWORK = "train.framework"


class Plan(NamedTuple):
    case: Case
    row: dict[str, Any]
    fits: bool  # with the margin

    @property
    def step(self) -> Reinforcement:
        return cast(Reinforcement, self.case.evaluation)


def _chances(plans: list[Plan], by: str) -> list[float]:
    """Return each plan's chance to beat the first, if they have ranges."""
    doubted = [
        chances.with_draws(x.row, by, chances.responses(x.step, by)[:, 0], chances.job_keys(x.step))
        for x in plans
        if chances.can_compare(x.row, by)
    ]
    return [chances.chance(chances.log_ratios(x, doubted[0]), by) for x in doubted]


@dataclass(eq=False)
class Planner:
    case: Case
    goal: Goal
    plans: list[Plan] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)
    untrainable: list[int] = field(default_factory=list)  # counts of GPUs with no legal trainer

    def run(self, progress: Progress | None = None) -> "Planner":
        options = list(placements(_step(self.case)))
        meter = Meter(progress, len(options))
        with batching():
            for placement in options:
                self._place(placement)
                meter.add()
        meter.finish()
        return self

    def _changed(self, changes: Changes) -> Case:
        return self.case.changed({f"task.{key}": value for key, value in changes.items()})

    def _place(self, placement: Changes) -> None:
        base = _step(self._changed(placement))
        if not self._is_legal(base.job.rules()):
            return
        placement = placement | {_STATED_FRAMEWORK: base.job.trainer_keys["framework"]}
        if base.model.experts and "etp" not in base.given.train:
            placement["train.etp"] = 1
        (trainers, some_fit), engines = (
            self._trainers(placement),
            engine_layouts(base, self.rejected),
        )
        if not some_fit:  # one plan is enough to tell how far it misses
            engines = engines[-1:]
        if not trainers and not base.given.colocated:
            self.untrainable.append(integer(base.job.pools[1].system.num_devices))
        if not (trainers and engines):
            return
        first: Plan | None = None
        tried: list[tuple[bool, float, int, Changes]] = []
        for engine in engines:
            if plan := self._plan(placement | trainers[0] | engine, first):
                first = first or plan
                tried.append((not plan.fits, plan.row["step_time_s"], len(tried), engine))
                if plan.step.rollout.thrashes and "max_num_seqs" not in plan.step.given.rollout:
                    held = integer(plan.step.rollout.replica.state.cache.max_requests)
                    engines.append(engine | {"rollout.max_num_seqs": max(held, 1)})
        for trainer in trainers[1:] if tried else ():
            self._plan(placement | trainer | min(tried)[-1])

    def _trainers(self, placement: Changes) -> tuple[list[Changes], bool]:
        """Return a placement's best layouts of the trainer in order, and whether they fit."""
        stated = not {"recompute", "recompute_layers"}.isdisjoint(_step(self.case).given.train)
        found: list[tuple[float, Changes]] = []
        for policy in [{}] if stated else [{"train.recompute": x} for x in ("none", "full")]:
            base = _step(self._changed(placement | policy))
            room_bytes = (1 - self.goal.margin) * base.system.gpu.memory_bytes
            room_bytes -= base.rollout_asleep_bytes
            layouts = trainer_layouts(base, scalar(room_bytes), self.rejected)
            found = [(time_s, policy | keys) for time_s, keys in layouts] + found
        found.sort(key=lambda each: each[0])
        fitting = [keys for time_s, keys in found if np.isfinite(time_s)]
        return fitting or [keys for _, keys in found[:1]], bool(fitting)

    def _is_legal(self, rules: Iterable[Rule]) -> bool:
        legal, faults = broken(rules)
        self.rejected.update(reason for reason, _ in faults)
        return bool(legal)

    def _plan(self, changes: Changes, same_trainer: Plan | None = None) -> Plan | None:
        case = self._changed(changes)
        step = _step(case)
        if same_trainer:
            step.trainer, step.training = same_trainer.step.trainer, same_trainer.step.training
        if not self._is_legal(step.rules()):
            return None
        row = {name: np.asarray(x).item() for name, x in figures(step, self.goal.breakdown).items()}
        row |= {name: x.item() for name, x in bottleneck(row).items()}
        row = {**layout(step.trainer, step.rollout), "valid": True, **row, **case_columns(case)}
        self.plans.append(Plan(case, row, row["fits"] and step.fullness <= 1 - self.goal.margin))
        return self.plans[-1]

    def ranked(self) -> list[Plan]:
        """Return the plans that fit and meet the limits, the best first."""
        goal, score = self.goal, _SCORES[self.goal.by]
        plans = [plan for plan in self.plans if plan.fits]
        if any(score not in plan.row for plan in plans):
            raise ConfigError(f"to rank by {goal.by}, give {_NEEDS[goal.by]}")
        if plans:
            check_columns(goal.limits, {name for plan in plans for name in plan.row})
        for limit in goal.limits:
            plans = [x for x in plans if limit.holds({limit.column: 0, **x.row})]
        plans.sort(key=lambda plan: (plan.row[score], plan.row["peak_memory_bytes"]))
        return plans[: goal.top]

    def best_row(self) -> dict[str, Any]:
        """Return the winner as a row of a sweep, or the reason that there is none."""
        if best := self.ranked():
            return best[0].row
        return {"reason": self._why_none()}

    def _why_none(self) -> str:
        if any(plan.fits for plan in self.plans):
            return f"no layout that fits meets {' and '.join(map(str, self.goal.limits))}"
        return "no layout fits" if self.plans else "no layout is legal"

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        best, score = self.ranked(), _SCORES[self.goal.by]
        rows = [plan.row for plan in best]
        table = pd.DataFrame(rows, columns=None if rows else ["placement", "valid", score])
        table["chance_better"] = pd.Series(_chances(best[:MOST_CLOSE], score), dtype=float)
        near = table[score] <= (1 + CLOSE) * table[score].min()
        table["too_close_to_call"] = near | (table["chance_better"] > 1 - chances.SURE)
        table["preferred"] = table.index == 0
        table = figures_first(table, self.goal.by)
        fitting = sum(plan.fits for plan in self.plans)
        losers = Counter({NO_ROOM: len(self.plans) - fitting, SLOWER: fitting - len(best)})
        rejected = dict((self.rejected + losers).most_common())
        table.attrs = {"candidates": sum(rejected.values()) + len(best), "rejected": rejected}
        if not best:
            table.attrs["warnings"] = [self._why_none(), *self._nearest_miss()]
            return table
        task = best[0].case.task.given()
        table.attrs |= {"task": task, "preferred": task, "warnings": self._hints(best[0])}
        return table

    def _nearest_miss(self) -> list[str]:
        if not self.plans or any(plan.fits for plan in self.plans):
            return []
        step = min((plan.step for plan in self.plans), key=lambda each: each.fullness)
        result = step.result()
        lines = [] if result.fits else result.to_dict()["warnings"][:1]
        margin = f"it fits, but not with {self.goal.margin:.0%} to spare; lower the margin"
        return [f"in the nearest miss, {line}" for line in lines or [margin]]

    def _hints(self, best: Plan) -> list[str]:
        """Return the winner's warnings, and what a step of staleness would gain."""
        hints, step_s = list[str](best.step.result().to_dict()["warnings"]), best.row["step_time_s"]
        if self.untrainable:
            counts = either(sorted(self.untrainable))
            hints.append(
                f"no layout can train on {counts} GPUs, so those splits are missing; the replicas "
                "must divide train.global_batch"
            )
        apart = [x.step for x in self.plans if x.fits and not x.step.given.colocated]
        if _step(self.case).given.max_staleness or not apart:
            return hints
        quickest = min(apart, key=lambda step: step.overlapped_s)
        if (gain := 1 - quickest.overlapped_s / step_s) > _WORTH_NOTING:
            count = quickest.given.rollout["num_devices"]
            hints.append(
                f"max_staleness 1 with rollout.num_devices {count} would shorten the step by "
                f"{gain:.0%}, but train on samples that are a step old"
            )
        return hints


def _step(case: Case) -> Reinforcement:
    return cast(Reinforcement, case.evaluation)
