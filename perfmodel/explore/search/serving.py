"""Plan a deployment: the layouts and batches that meet latency targets on a budget of GPUs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from perfmodel.arrays import integer
from perfmodel.config import Config, Count, Positive, parse
from perfmodel.constants import Calibration, Constants, load_calibration
from perfmodel.costs.base import CostModel
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import batching
from perfmodel.explore.pareto import pareto
from perfmodel.explore.search import serving_candidates
from perfmodel.explore.search.serving_candidates import POOL_KEYS, SWITCHES
from perfmodel.files import Source
from perfmodel.lowering.constraints import enforce
from perfmodel.models.registry import load_model
from perfmodel.models.structure import Model
from perfmodel.results.diagnosis import unmeasured_gpu
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.case import Case, serving_task
from perfmodel.tasks.effects import without_effect
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.constraints import rules
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS, smallest_that_fits
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.warnings import TTFT_NOTE, too_long

if TYPE_CHECKING:
    import pandas as pd

_PREFILL_KEYS = tuple(f"prefill_{key}" for key in POOL_KEYS)
_RATES = ("output_tokens_per_s", "tokens_per_s_per_gpu", "tokens_per_s_per_user")
_COLUMNS = ("pools", "gpus", *POOL_KEYS, *_PREFILL_KEYS, "kv_transfer_ms", "ttft_ms", "tpot_ms")


class _Wanted(Config):
    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    top: Count = 10


@dataclass(frozen=True, eq=False)
class ServingPlan:
    """Each table has a row for a deployment. `pools` is "together" or "separate"; in separate
    pools the plain layout columns are the decode pool's, beside `prefill_tp` and the like."""

    best: "pd.DataFrame"  # that meet the targets, by throughput; one batch for each layout
    front: "pd.DataFrame"  # throughput against speed per user within the TTFT target, by `pools`
    nearest_miss: "pd.DataFrame"  # one row if something fits but nothing meets the targets
    limit: str  # why nothing does; empty if something does
    ttft_ms: float | None
    tpot_ms: float | None
    warnings: list[str]
    _base: Deployment = field(repr=False)

    def task(
        self, row: "Mapping[str, Any] | pd.Series", pool: Literal["prefill", "decode"] | None = None
    ) -> dict[str, Any]:
        """The task of one row, for `simulate` on the same model and system.

        Separate pools have a task each: name the `pool`, whose replicas then fill the system.
        """
        return _task(self._base, row, pool)


def serve(
    model: Source | Model,
    system: Source | System,
    *,
    input_len: int,
    output_len: int,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    top: int = 10,
    calibration: Calibration = None,
    **keys: Any,
) -> ServingPlan:
    """Search layouts and batches, with prefill and decode together and on separate pools.

    The system's GPUs are the budget. `keys` are those of a serving task, such as `weights` and
    `engine`; a degree or switch given there is not searched.
    """
    wanted = parse(_Wanted, {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "top": top}, "serve")
    given = {key: value for key, value in keys.items() if value is not None}
    for key in given.keys() & {"mode", "batch", "global_batch"}:
        raise ConfigError(f"serve: {key} = {given[key]!r}: serve chooses it, so leave it out")
    task = serving_task({**given, "input_len": input_len, "output_len": output_len}, "serve")
    if task.qos in ("auto", "best"):
        raise ConfigError(f"serve: qos = '{task.qos}' is chosen for one layout; give a list")
    base = Deployment(load_model(model), load_system(system), task)
    constants = load_calibration(calibration)

    with batching():
        table = _deployments(base, constants, wanted.ttft_ms or math.inf)
    timely = table["ttft_ms"] / (wanted.ttft_ms or math.inf)
    fluent = table["tpot_ms"] / (wanted.tpot_ms or math.inf)
    excess = timely.where(timely > fluent, fluent)
    best = table[excess <= 1].drop_duplicates(["pools", *LAYOUT_KEYS]).head(wanted.top)
    miss = table.loc[[excess.idxmin()]] if best.empty and len(table) else table[:0]
    return ServingPlan(
        best.reset_index(drop=True),
        _front(table[timely <= 1] if (timely <= 1).any() else table),
        miss.reset_index(drop=True),
        _limit(base, miss, wanted, constants) if best.empty else "",
        wanted.ttft_ms,
        wanted.tpot_ms,
        [
            *too_long(base),
            *_without_effect(base, table, constants),
            *unmeasured_gpu(base.system),
            TTFT_NOTE,
        ],
        base,
    )


def _deployments(base: Deployment, constants: Constants, ttft_ms: float) -> "pd.DataFrame":
    """All that fit, the highest throughput first."""
    import pandas as pd

    degrees, system = serving_candidates.layouts(base), base.system
    if not len(degrees["tp"]):
        enforce(rules(base))  # the degrees that were given are at fault
    both, prefill, decode = (
        serving_candidates.pools(base, degrees, mode, constants)
        for mode in ("concurrency", "prefill", "decode")
    )
    tables = [serving_candidates.together(both)]
    if len(prefill) and len(decode):
        tables.append(
            serving_candidates.separate(prefill, decode, integer(system.num_devices), ttft_ms)
        )
    found = pd.concat(tables, ignore_index=True)
    table = found.reindex(columns=_COLUMNS)
    table[_RATES[0]] = found["requests_per_s"] * base.task.output_len
    table[_RATES[1]] = table[_RATES[0]] / system.num_devices
    table[_RATES[2]] = 1e3 / table["tpot_ms"]
    if (price := system.price_per_gpu_hour) is not None:
        table["dollars_per_million_tokens"] = price / 3600 * 1e6 / table[_RATES[1]]
    types = {key: "boolean" if key.endswith(SWITCHES) else "Int64" for key in _PREFILL_KEYS}
    table = table.astype(types | dict.fromkeys(("gpus", "replicas", "batch"), "int64"))
    order = [_RATES[0], "tpot_ms", "ttft_ms"]
    return table.sort_values(order, ascending=[False, True, True], kind="stable")


def _without_effect(base: Deployment, table: "pd.DataFrame", constants: Constants) -> list[str]:
    """Tried on the best deployment of each kind of layout."""
    together = table[table["pools"] == "together"]
    rows = together[~together[[*LAYOUT_KEYS[1:]]].gt(1).duplicated()].to_dict("records")
    tasks = (serving_task(_task(base, row, None), "serve") for row in rows)
    cases = (Case(base.model, base.system, task, constants=constants) for task in tasks)
    return without_effect(cases, {}, {*POOL_KEYS, "mode"} - base.task.model_fields_set)


def _front(table: "pd.DataFrame") -> "pd.DataFrame":
    fronts = (pareto(each, maximize=_RATES[1:]) for _, each in table.groupby("pools", sort=False))
    return table.loc[[row for front in fronts for row in front.index]].reset_index(drop=True)


def _task(
    base: Deployment, row: "Mapping[str, Any] | pd.Series", pool: str | None
) -> dict[str, Any]:
    allowed = ("prefill", "decode") if row["pools"] == "separate" else (None,)
    if pool not in allowed:
        raise ConfigError(
            f"pool = {pool!r}: separate pools need 'prefill' or 'decode', and a deployment that "
            f"runs them together needs none; this one's pools are {row['pools']}"
        )
    cells = {key: row[f"prefill_{key}" if pool == "prefill" else key] for key in POOL_KEYS}
    keys: dict[str, Any] = {key: int(cells[key]) for key in LAYOUT_KEYS}
    keys |= {key: True for key in SWITCHES if cells[key]}
    filled = Deployment(base.model, base.system, base.task.model_copy(update=keys)).replicas
    batch = int(cells["batch"] // cells["replicas"] * filled)
    chosen = {"mode": pool or "concurrency", "batch": batch}
    return {"type": "inference", **base.task.given(), **keys, **chosen}


def _limit(base: Deployment, miss: "pd.DataFrame", wanted: _Wanted, constants: Constants) -> str:
    """Each target that the nearest miss fails, and what the step that decides it waits for."""
    if miss.empty:
        gpus = integer(base.system.num_devices)
        return (
            f"does not fit on {gpus:,} GPU{'s' * (gpus > 1)}; {smallest_that_fits(base, constants)}"
        )
    row, reasons = miss.iloc[0], []
    for name, pool in (("ttft_ms", "prefill"), ("tpot_ms", "decode")):
        if (target := getattr(wanted, name)) is None or row[name] <= target:
            continue
        keys = _task(base, row, pool if row["pools"] == "separate" else None)
        phases = Serving(
            base.model, base.system, ServingTask(**keys), CostModel(), constants
        ).phases()
        step = pool if pool in phases else "mixed"
        phase = phases[step]
        share = phase.parts_s[phase.bound] / phase.step_time_s
        reasons.append(
            f"{name[:4].upper()} is {row[name]:,.1f} ms against {target:g}: a {step} step takes "
            f"{phase.step_time_s * 1e3:,.1f} ms, and is bound by {phase.bound} ({share:.0%})"
        )
        if pool == "prefill":
            reasons[-1] += f", and the server adds {constants('serving.front_s') * 1e3:.0f} ms"
    return "no deployment meets the targets; in the nearest, " + "; ".join(reasons)
