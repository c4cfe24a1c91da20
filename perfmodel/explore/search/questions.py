"""What a search asks the engine about a table of candidates: rules, memory, bounds and figures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from perfmodel.arrays import Array, Mask, Num
from perfmodel.engine.lower_bound import bound_parts
from perfmodel.explore.batch import broken
from perfmodel.explore.figures import figures
from perfmodel.explore.search.candidates import CandidateGroup, Rules, Table, length
from perfmodel.explore.search.points import Points
from perfmodel.results.evaluation import Evaluation
from perfmodel.tasks.training.metrics import Training

MEMORY = ("peak_memory_bytes", "fits")


@dataclass(eq=False)
class Questions:
    """Each is one pass through the engine, for some rows of one variant of a group."""

    points: Points
    group: CandidateGroup
    breakdown: bool
    # The rows that have just kept the rules, whose layout is worked out already.
    _checked: tuple[Table, Evaluation[Any]] | None = None

    def broken(self, rows: Table, rules: Rules) -> tuple[Array, list[tuple[str, Mask]]]:
        legal, faults = broken(rules(evaluation := self._evaluation(rows)))
        self._checked = None if faults else (rows, evaluation)
        return legal, faults

    def _evaluation(self, rows: Table, **more: bool) -> Evaluation[Any]:
        checked, self._checked = self._checked, None
        if checked and checked[0] is rows and not more:
            return checked[1]
        keys = self.group.row_keys(rows, 0) if length(rows) == 1 else self.group.batch_keys(rows)
        return self.points.case.having({**keys, **more}).evaluation

    def columns(self, rows: Table) -> dict[str, Num]:
        return figures(self._evaluation(rows), self.breakdown)

    def memory(self, rows: Table, evaluation: Evaluation[Any] | None = None) -> dict[str, Num]:
        """Return the least memory of each base: with no interleaving, and ZeRO over all ranks."""
        evaluation = evaluation or self._evaluation(rows)
        if not isinstance(evaluation, Training):
            return evaluation.columns()
        if evaluation.task.ep_overlap and self.group.vpps:  # its extra chunk shrinks with vpp
            evaluation = self._evaluation(rows, ep_overlap=False)
        assert isinstance(evaluation, Training)
        planned = self.group.bounded and evaluation.model.has_tables  # anew for each candidate
        fits = planned or evaluation.fits_host
        sizes = evaluation.peak_memory_bytes, fits, evaluation.capacity_bytes
        return self.against_capacity(dict(zip((*MEMORY, "capacity_bytes"), sizes, strict=True)))

    def against_capacity(self, figures: Mapping[str, Num]) -> dict[str, Num]:
        """Where the stages' GPUs differ, a peak counts as that share of the system's `gpu`."""
        found, system = {name: figures[name] for name in MEMORY}, self.points.case.system
        if system.stage_gpus:
            share = figures["peak_memory_bytes"] / figures["capacity_bytes"]
            found["peak_memory_bytes"] = share * system.gpu.memory_bytes
        return found

    def parts(self, rows: Table) -> dict[str, Num]:
        evaluation = self._evaluation(rows)
        return bound_parts(evaluation.plain_steps[0].estimate) | self.memory(rows, evaluation)

    def dense_parts(self, rows: Table) -> dict[str, Num]:
        return bound_parts(self._evaluation(rows).plain_steps[0].estimate, experts=False)
