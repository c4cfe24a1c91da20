"""Serve a model that answers in one pass, such as a recommender, within a latency target."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import Array, divisors, integer
from perfmodel.config import Config, Count, Positive, parse
from perfmodel.constants import Constants
from perfmodel.display import Displayed
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import batching, broken
from perfmodel.explore.search.candidates import TooManyCandidatesError
from perfmodel.explore.search.progress import Meter
from perfmodel.explore.serve.sizing import resized
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import Case, load_task
from perfmodel.tasks.serving.disaggregated import MOST_UTILISATION
from perfmodel.tasks.simulate import simulate
from perfmodel.tasks.training.config import Task

if TYPE_CHECKING:
    import pandas as pd

MAX_REPLICA_GPUS = 2**16
_LOCAL_BATCHES = np.unique(np.round(2 ** (np.arange(81) / 4)))  # on each GPU, up to a million
_REFINEMENTS = 32  # batches that are tried between two of those
_COLUMNS = (
    "system",
    "gpus",
    "replicas",
    "batch",
    "latency_ms",
    "samples_per_s",
    "samples_per_s_per_gpu",
)


class BatchTargets(Config):
    latency_ms: Positive
    request_rate: Positive | None = None
    top: Count = 10


@dataclass(frozen=True, eq=False)
class BatchPlan(Displayed):
    """Deployments of a one-pass model. In a row, each replica takes `batch` samples at a time."""

    best: "pd.DataFrame"  # each size of replica at its largest batch; the fewest GPUs first
    front: "pd.DataFrame"  # every batch that fits, on one replica of each size
    nearest_miss: "pd.DataFrame"  # the quickest, if none meets the target
    limit: str
    latency_ms: float
    request_rate: float | None
    warnings: list[str]
    _systems: Mapping[str, System] = field(repr=False)
    _keys: Mapping[str, Any] = field(repr=False)

    def system(self, row: "Mapping[str, Any] | pd.Series") -> System:
        """Return the system of one of a row's replicas."""
        return resized(self._systems[row["system"]], int(row["gpus"] // row["replicas"]))

    def task(self, row: "Mapping[str, Any] | pd.Series") -> dict[str, Any]:
        return {**self._keys, "global_batch": int(row["batch"])}


def plan_batches(
    model: Model,
    systems: Mapping[str, System],
    wanted: Mapping[str, Any],
    keys: Mapping[str, Any],
    constants: Constants,
    by_cost: bool,
    meter: Meter,
) -> BatchPlan:
    import pandas as pd

    targets, keys = parse(BatchTargets, wanted, "serve"), {"type": "inference", **keys}
    for key in keys.keys() & {"global_batch", "micro_batch"}:
        raise ConfigError(f"serve: {key} = {keys[key]!r}: serve chooses it, so leave it out")
    if not isinstance(task := load_task(keys), Task) or task.trains:
        raise ConfigError(f"serve: with latency_ms, the keys are those of a forward pass: {keys}")
    fronts, errors = [], []
    sizes = {name: _replica_sizes(system) for name, system in systems.items()}
    meter.total = sum(map(len, sizes.values()))
    for name, system in systems.items():
        for gpus in sizes[name]:
            try:
                case = Case(model, resized(system, gpus), task, constants=constants)
                fronts.append(_front(case, targets).assign(system=name))
            except ConfigError as error:
                errors.append(error)
            meter.add()
    meter.finish()
    if not fronts:
        raise errors[-1]
    front = pd.concat(fronts, ignore_index=True)
    timely = front[front["latency_ms"] <= targets.latency_ms]
    order = ["dollars_per_hour" if by_cost else "gpus", "batch"]
    best = timely.sort_values(order, ascending=[True, False])
    best = best.drop_duplicates(["system", "replica_gpus"]).head(targets.top)
    miss = front.nsmallest(int(best.empty), "latency_ms")
    limit = "" if len(best) else "does not fit on these GPUs, in HBM and host memory together"
    if len(miss):
        limit = f"no batch meets the target: the quickest takes {miss['latency_ms'].item():,.2f} ms"
    columns = [*_COLUMNS, *front.columns.intersection(["dollars_per_hour"])]
    shown = [rows[columns].reset_index(drop=True) for rows in (best, front, miss)]
    plan = BatchPlan(
        shown[0],
        shown[1],
        shown[2],
        limit,
        targets.latency_ms,
        targets.request_rate,
        [],
        systems,
        keys,
    )
    for _, row in shown[0].head(1).iterrows():
        plan.warnings.extend(
            simulate(model, plan.system(row), plan.task(row), calibration=constants).warnings
        )
    return plan


def _replica_sizes(system: System) -> list[int]:
    if (gpus := integer(system.num_devices)) > MAX_REPLICA_GPUS:
        raise TooManyCandidatesError(
            f"serve: with latency_ms, a system is the largest replica to try, and {gpus:,} GPUs "
            f"are past {MAX_REPLICA_GPUS:,}; give fewer, and a request_rate to count replicas"
        )
    return divisors(gpus)


def _front(case: Case, targets: BatchTargets) -> "pd.DataFrame":
    """Price a coarse ladder of batches, and finer ones near the largest that meets the target."""
    import pandas as pd

    coarse = _priced(case, _LOCAL_BATCHES, targets.request_rate)
    timely = coarse["batch"][coarse["latency_ms"] <= targets.latency_ms]
    if timely.empty:
        return coarse
    local = timely.max() / case.system.num_devices
    finer = np.setdiff1d(np.round(local * np.geomspace(1, 2**0.25, _REFINEMENTS)), _LOCAL_BATCHES)
    both = [coarse, *([_priced(case, finer, targets.request_rate)] if len(finer) else [])]
    return pd.concat(both).sort_values("batch")


def _priced(case: Case, local_batches: Array, rate: float | None) -> "pd.DataFrame":
    """Under a rate, a batch's first sample also waits for the others to arrive."""
    import pandas as pd

    gpus = integer(case.system.num_devices)
    batch = local_batches * gpus
    with batching():
        evaluation = case.having({"global_batch": batch}).evaluation
        if not np.any(legal := broken(evaluation.rules())[0]):
            case.having({"global_batch": gpus}).checked()
        columns = evaluation.columns()
    step_s = columns["step_time_s"] + 0 * batch
    replicas = np.ceil(rate * step_s / batch / MOST_UTILISATION) if rate else np.ones(len(batch))
    served = rate or batch / step_s
    table = {"replica_gpus": gpus, "replicas": replicas, "gpus": replicas * gpus, "batch": batch}
    table["latency_ms"] = 1e3 * (step_s + ((batch - 1) * replicas / rate if rate else 0))
    table |= {"samples_per_s": served, "samples_per_s_per_gpu": served / (replicas * gpus)}
    if (hourly := evaluation.bill.dollars_per_hour) is not None:
        table["dollars_per_hour"] = hourly * replicas
    rows = pd.DataFrame(table)[np.broadcast_to(legal & columns["fits"], batch.shape)]
    return rows.astype(dict.fromkeys(("replicas", "gpus", "batch"), int))
