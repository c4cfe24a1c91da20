"""A task as weighted steps, and the figures that every kind of task derives from them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from perfmodel.arrays import (
    Mask,
    Num,
    add,
    collapsed,
    divides,
    every,
    integer,
    largest,
    masked,
    maximum,
    minimum,
    scalar,
    scale,
    total,
    where,
)
from perfmodel.config import Config, with_arrays
from perfmodel.constants import Constants
from perfmodel.costs.base import CostModel
from perfmodel.costs.power import ChipPower
from perfmodel.engine.estimate import microbatch_s
from perfmodel.engine.op_times import PerLink
from perfmodel.engine.qos import best_qos, priorities
from perfmodel.engine.timeline import Timeline, timeline
from perfmodel.engine.workload import Workload
from perfmodel.frameworks.conventions import Conventions
from perfmodel.frameworks.refusals import refusals
from perfmodel.lazy import cached_property
from perfmodel.lowering.constraints import Rule, shown
from perfmodel.models.structure import Model
from perfmodel.operations import Axis, Group
from perfmodel.parallel.layout import Layout, within
from perfmodel.parallel.qos import DOMAINS, ParallelCommDomain, Qos
from perfmodel.parallel.stages import Stage
from perfmodel.results import breakdown, ranges
from perfmodel.results.bill import Bill, bill, power_rules
from perfmodel.results.breakdown import Domain, WeightedStep, mean
from perfmodel.results.table_plan import Shard
from perfmodel.systems import racks
from perfmodel.systems.cluster import System

TaskT = TypeVar("TaskT", bound=Config)
SERVING_RANGED = ("ttft_ms", "tpot_ms", "e2e_s", "output_tokens_per_s")
_RANGED_COSTS = ("days", "dollars", "dollars_per_step", "dollars_per_million_tokens")
RANGED = ("step_time_s", "samples_per_s", "tokens_per_s", *SERVING_RANGED, *_RANGED_COSTS)
# What a job would cost. One that does not fit never runs, so it has none of these.
OF_A_RUN = (
    *("dollars_per_step", "days", "gpu_hours", "dollars", "energy_kwh"),
    *("dollars_per_million_tokens", "energy_per_token_j", "carbon_kg", "carbon_per_token_g"),
    *(f"{name}_{end}" for name in _RANGED_COSTS for end in ("low", "high")),
)


@dataclass(frozen=True)
class StageReport:
    """One pipeline stage."""

    layers: float
    params: float  # on one GPU, before ZeRO shards them
    microbatch_s: float
    memory_bytes: dict[str, float]


class Switch(NamedTuple):
    key: str
    value: Any  # that the job is taken to have
    acts: Mask


@dataclass(eq=False)
class Evaluation(ABC, Generic[TaskT]):
    """A job whose numeric keys may be arrays. Nothing is worked out until it is asked for.

    A kind of task supplies the abstract methods, through `ResultBuilder`.
    A `Result` keeps this as its `details`.
    """

    model: Model
    system: System
    given: TaskT
    cost_model: CostModel
    constants: Constants

    time_figure: ClassVar[str]  # the column that says how long its user waits
    keeps_margin: ClassVar[bool]  # its software leaves memory free, so a search need not
    waits_for: ClassVar[tuple[str, ...]] = ()  # degrees that a switch may be set ahead of

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    @abstractmethod
    def task(self) -> TaskT:
        """With its defaults filled in."""

    @abstractmethod
    def rules(self) -> Iterator[Rule]:
        """What a row must satisfy for its columns to mean anything."""

    @property
    @abstractmethod
    def plain_steps(self) -> Sequence[WeightedStep]:
        """The job's steps and their shares, priced without QoS."""

    @abstractmethod
    def columns(self) -> dict[str, Num]:
        """The result's scalar fields. Those that the inputs do not determine are left out."""

    @abstractmethod
    def memory(self, stage: Stage) -> dict[str, Num]:
        """The parts of a stage's peak."""

    @abstractmethod
    def params(self, stage: Stage) -> Num:
        """On one of its GPUs, before ZeRO shards them."""

    @abstractmethod
    def warnings(self, figures: Mapping[str, Any]) -> Iterable[str]: ...

    def reported(self) -> dict[str, Num]:
        """Return the columns as users see them: NaN for the costs of a job that does not fit."""
        columns = self.columns()
        if every(fits := columns["fits"] > 0):
            return columns
        return columns | {x: where(fits, columns[x], np.nan) for x in OF_A_RUN if x in columns}

    @property
    def mfu_precision(self) -> str:
        """The format of the peak that MFU is a share of."""
        return str(self.settings().get("precision", "bf16"))

    @property
    def stand_in(self) -> TaskT:
        """A task that is quick to evaluate, and on which this one's keys act alike."""
        return self.given

    @property
    def quick(self) -> "Evaluation[TaskT]":
        """The evaluation of the job with `stand_in` for its task."""
        return self

    def columns_under(self, batch: Constants) -> dict[str, Num]:
        """Return columns that move with a batch of constants as the job's own do. A replay is
        priced in closed form, and a choice of QoS is left out, since neither can be batched."""
        quick = self.quick
        chooses = getattr(quick.given, "qos", None) in ("auto", "best")
        given = with_arrays(quick.given, {"qos": None}) if chooses else quick.given
        return replace(quick, given=given, constants=batch).columns()

    def switches(self) -> Iterator[Switch]:
        """Those that users often leave unstated."""
        return iter(())

    def unstated(self) -> list[Switch]:
        stated = self.given.model_fields_set
        return [
            x for x in self.switches() if x.key not in stated or getattr(self.given, x.key) is None
        ]

    def settings(self) -> Mapping[str, Any]:
        """The task's keys, as its framework sees them."""
        return dict(self.task)

    def changes(self) -> Iterator[tuple[str, Any]]:
        """Each task key and value that is worth trying by itself."""
        return iter(())

    def launch_rules(self, given: Collection[str] = ()) -> Iterator[Rule]:
        """What its framework asks besides. A job that breaks these can still be predicted."""
        conventions = self.conventions
        for what, found in refusals(conventions, self.settings(), given):
            yield Rule(f"{conventions.name} refuses {what}", np.logical_not(found), str)

    @property
    def conventions(self) -> Conventions:
        return self.workload.policy.conventions

    @property
    def placed_system(self) -> System:
        """The system as this layout fills its racks: the one that traffic is priced on."""
        return self.system

    @property
    def idle_gpus(self) -> Num:
        system = self.placed_system  # it lacks the GPUs that a task's world_size leaves out
        left_out = self.system.num_devices - system.num_devices
        return racks.idle_gpus(system, self.workload.layout.world) + left_out

    @property
    def workload(self) -> Workload:
        """Its steps share their layout and their stages."""
        return self.plain_steps[0].estimate.workload

    @cached_property
    def memories(self) -> list[tuple[Stage, dict[str, Num]]]:
        return [(stage, self.memory(stage)) for stage in self.workload.partition.representatives]

    @cached_property
    def peak_memory_bytes(self) -> Num:
        return largest(masked(total(parts.values()), x.weight > 0) for x, parts in self.memories)

    @cached_property
    def qos(self) -> Qos | None:
        """The priorities that the task asks for. `auto` and `best` need a batch of one."""
        if (mode := getattr(self.given, "qos", None)) not in ("auto", "best"):
            return Qos.manual(mode) if mode else None
        plain, workload = self.plain_steps, self.workload
        found = breakdown.domains(plain, breakdown.entries(plain))
        groups = list(breakdown.comm_domains(workload.layout, found))
        auto = Qos.auto(groups, workload.policy.overlap, integer(self.placed_system.node_ranks))
        active = [name for name in DOMAINS if any(name in x.estimate.domains for x in plain)]
        if mode == "auto":
            return auto
        return best_qos(lambda each: step_time_s(self._prioritised(each)), active, auto)

    def _prioritised(self, each: Mapping[str, PerLink]) -> list[WeightedStep]:
        return [WeightedStep(replace(x, priorities=each), share) for x, share in self.plain_steps]

    @cached_property
    def steps(self) -> Sequence[WeightedStep]:
        return self._prioritised(priorities(self.qos)) if self.qos else self.plain_steps

    @cached_property
    def bill(self) -> Bill:
        return bill(self.system, self.constants)

    @property
    def machines(self) -> Sequence[System]:
        """For each kind of GPU in the job, the system as if all were of that kind."""
        return self.system.stage_systems or [self.system]

    @cached_property
    def chip(self) -> ChipPower:
        return ChipPower(self.system, self.constants)

    def machine_rules(self, system: System, layout: Layout) -> Iterator[Rule]:
        """Yield what the GPUs that get a rank must satisfy, whatever the task."""
        for each in system.stage_systems or [system]:
            yield from power_rules(each, self.constants)
        if (sites := system.network.sites) == 1:
            return
        count, ranks = system.num_devices, system.site_devices
        yield Rule(
            "network.sites must divide num_devices",
            divides(sites, count),
            lambda: f"{sites} sites cannot share {shown(count)} GPUs equally",
        )
        cut: Mask = False
        for span in layout.spans():
            cut = cut | ~np.asarray(divides(minimum(span, ranks), maximum(span, ranks)))
        yield Rule(
            "sites must cut each group of ranks evenly",
            np.logical_not(cut),
            lambda: f"a site has {shown(ranks)} GPUs; choose degrees whose products divide that",
        )

    def running_costs(self, step_s: Num) -> dict[str, Num]:
        """Of the mean step. All of `num_devices` are paid for and powered, even if idle."""
        found, system, (hourly, chips_w, others_w, _) = {}, self.system, self.bill
        if hourly is not None:
            found["dollars_per_step"] = step_s * (hourly / 3600)
        if chips_w is None:
            return found
        drawn_w = self.power_share(step_s) * chips_w
        pue = system.prices.pue if system.prices else 1.0
        found["gpu_power_w"] = drawn_w / scale(system.num_devices, pue)
        found["energy_per_step_j"] = energy_j = add(drawn_w, others_w) * step_s
        if system.carbon_g_per_kwh is not None:
            found["carbon_per_step_g"] = energy_j * (system.carbon_g_per_kwh / 3.6e6)
        return found

    def power_share(self, step_s: Num) -> Num:
        """Return the share of their full load that all of `num_devices` draw."""
        chip, used = self.chip, collapsed(self.workload.layout.world / self.system.num_devices)
        used_j = mean(self.steps, lambda x: chip.joules(x.step_time_s, x.busy_s, x.work_j))
        return chip.share(add(scale(used_j / step_s, used), scale(chip.idle_w, 1 - used)))

    def machine_costs(self) -> dict[str, Num]:
        """Those of a system whose parts have prices."""
        _, chips_w, others_w, capital = self.bill
        if capital is None or chips_w is None:
            return {}
        return {"capital_dollars": capital, "power_w": chips_w + others_w}

    def _reliance(self) -> ranges.Reliance:
        step_s = step_time_s(self.steps)
        return ranges.Reliance(
            mean(self.steps, lambda step: step.exposed_comm_s) / step_s,
            maximum(mean(self.steps, lambda step: step.exposed_host_s), 0) / step_s,
            total(1.0 * each.acts for each in self.unstated()),
            largest(ranges.thinness(each.gpu) for each in self.machines),
        )

    def ranged(self, kind: str, columns: Mapping[str, Num]) -> dict[str, Num]:
        """The ends of the 80% range, for each time, rate and cost among some columns."""
        if not self.cost_model.has_range:
            return {}
        doubt = ranges.doubt(kind, self._reliance(), self.system.gpu, self.constants)
        ratios = ranges.likely_ratios(kind, doubt, self.machines, self.constants)
        return ranges.ends(columns, RANGED, *ratios)

    # The rest is for a legal batch of one.

    @property
    def fullest(self) -> tuple[Stage, dict[str, Num]]:
        return max(self.memories, key=lambda each: scalar(total(each[1].values())))

    @cached_property
    def _entries(self) -> list[breakdown.Entry]:
        return list(breakdown.entries(self.steps))

    @cached_property
    def _domains(self) -> dict[str, Domain]:
        return breakdown.domains(self.steps, self._entries)

    @property
    def groups(self) -> dict[str, Group]:
        layout, system = self.workload.layout, self.placed_system
        if not self.workload.sync:
            return layout.groups
        across = Group((Axis(system.network.sites, system.site_devices),), layout.world)
        return layout.groups | {"dp": within(layout.main.dp, system.site_devices), "wan": across}

    def operations(self) -> list[dict[str, Any]]:
        return breakdown.operation_rows(self.steps)

    def table_plan(self) -> list[Shard]:
        return []

    def timeline(self) -> Timeline:
        return timeline([step.estimate for step in self.steps])

    def stages(self) -> list[StageReport]:
        return [
            StageReport(
                scalar(stage.layers),
                scalar(self.params(stage)),
                sum(scalar(microbatch_s(x.clocks(stage)) * share) for x, share in self.steps),
                {name: scalar(size) for name, size in self.memory(stage).items()},
            )
            for stage in self.workload.partition.stages
        ]

    def comm_domains(self) -> list[ParallelCommDomain]:
        return list(breakdown.comm_domains(self.workload.layout, self._domains))


def step_time_s(steps: Sequence[WeightedStep]) -> Num:
    return mean(steps, lambda step: step.step_time_s)
