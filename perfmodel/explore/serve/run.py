"""Plan a deployment: how many of which GPU, in what layout, meet a load's latency targets.

`pools` prices every layout in closed form, `sizing` searches the likeliest for their load or their
replicas, and `trials` confirms each by replay. Only confirmed rows are recommended.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from perfmodel.arrays import integer
from perfmodel.config import parse
from perfmodel.constants import Calibration, Constants, load_calibration
from perfmodel.costs.base import CostModel
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import batching
from perfmodel.explore.search.progress import Meter, Progress
from perfmodel.explore.serve.batches import BatchPlan, plan_batches
from perfmodel.explore.serve.hourly import MOST_HOURS, hours, trace_hours
from perfmodel.explore.serve.plan import Row, ServingPlan, prefill_system
from perfmodel.explore.serve.pools import POOL_KEYS, Pools
from perfmodel.explore.serve.sizing import Sizing, resized
from perfmodel.explore.serve.tables import (
    best_rows,
    dollars_per_hour,
    front_rows,
    proposals,
    ranked,
    tried,
)
from perfmodel.explore.serve.targets import Targets
from perfmodel.files import Source
from perfmodel.models.loading import load_model
from perfmodel.models.structure import Model
from perfmodel.results.bill import bill
from perfmodel.results.diagnosis import unmeasured_gpu
from perfmodel.results.ranges import extrapolations
from perfmodel.results.result import Result
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.case import Case, serving_task
from perfmodel.tasks.effects import without_effect
from perfmodel.tasks.provenance import provenance
from perfmodel.tasks.serving.config import (
    CONVERSATION_KEYS,
    PREFILL_KEYS,
    TRAFFIC_KEYS,
    ServingTask,
)
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS, smallest_that_fits
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay.cached import CachedServing
from perfmodel.tasks.serving.replay.conversations import replay_class
from perfmodel.tasks.serving.replay.evaluation import ReplayedServing
from perfmodel.tasks.serving.replay.pools import steady_task
from perfmodel.tasks.serving.steady_state import front_s
from perfmodel.tasks.serving.warnings import TTFT_NOTE, too_long
from perfmodel.tasks.simulate import simulate

if TYPE_CHECKING:
    import pandas as pd

_PREFILL_GPU = ("prefill_gpu", "prefill_price_per_gpu_hour")
_MEAN_TURN = ("input_len", "output_len", "prefix_hit_rate", "history_hit_rate")
_LARGEST_REPLICA = 144  # GPUs, where a system may grow: DeepSeek's own decode pool


def serve(
    model: Source | Model,
    system: Source | System | Sequence[Source | System],
    *,
    input_len: int | None = None,
    output_len: int | None = None,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    top: int = 10,
    calibration: Calibration = None,
    request_rate: float | None = None,
    length_spread: float | None = None,
    ttft_p99_ms: float | None = None,
    tpot_p99_ms: float | None = None,
    by: str | None = None,
    latency_ms: float | None = None,
    progress: Progress | None = None,
    whole_nodes: bool = False,
    **keys: Any,
) -> ServingPlan | BatchPlan:
    """Search layouts, with prefill and decode together and on separate pools, on each system.

    With `request_rate`, or a trace in `requests`, a system grows or shrinks to the fewest GPUs
    that meet the targets. Otherwise its GPUs are the budget, and the highest throughput wins.
    `by` is gpus or cost; cost is the default among several systems that all have a price.
    `keys` are those of a serving task; a degree or switch given there is not searched. For
    conversations, or a trace with hashes, the router and a host tier are searched too.
    `whole_nodes` rounds each pool that is sized for a rate up to whole nodes.

    A model that answers in one pass, such as a recommender, takes `latency_ms` for its target.
    `progress` is called with the steps that are done, and the steps in all.
    """
    limits = {"ttft_p99_ms": ttft_p99_ms, "tpot_p99_ms": tpot_p99_ms}
    wanted = {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, **limits, "top": top, "by": by}
    targets = parse(Targets, wanted | {"whole_nodes": whole_nodes}, "serve")
    systems = _named(system)
    load = {"input_len": input_len, "output_len": output_len, "length_spread": length_spread}
    loaded, constants = load_model(model), load_calibration(calibration)
    by_cost, meter = _by_cost(targets, systems), Meter(progress)
    if latency_ms is None and loaded.has_tables:
        raise ConfigError(f"serve: {loaded.name} is a recommender; give its target as latency_ms")
    if latency_ms is None:
        task, prefill = _task({**keys, **load, "request_rate": request_rate})
        traffic = replay_class(task)(
            loaded, next(iter(systems.values())), task, CostModel(), constants
        )
        plan = _plan_requests(traffic, systems, prefill, targets, by_cost, meter)
        asked = {key: x for key, x in targets.given().items() if x}
        return _stamped(plan, loaded, systems, constants, task.given() | dict(prefill), asked)
    if whole_nodes:
        raise ConfigError("serve: whole_nodes is for language models; leave it out")
    for key in (*targets.limits(), *(key for key in load if load[key] is not None)):
        raise ConfigError(f"serve: latency_ms is for one pass, and {key} for generation; keep one")
    own = {"latency_ms": latency_ms, "request_rate": request_rate, "top": top}
    batches = plan_batches(loaded, systems, own, keys, constants, by_cost, meter)
    asked = {key: x for key, x in (own | {"by": by}).items() if x}
    return _stamped(batches, loaded, systems, constants, keys, asked)


def _stamped(
    plan: ServingPlan | BatchPlan,
    model: Model,
    systems: Mapping[str, System],
    constants: Constants,
    keys: Mapping[str, Any],
    asked: Mapping[str, Any],
) -> ServingPlan | BatchPlan:
    """Return the plan, with its provenance on each table."""

    def rerun(_: object, row: Mapping[str, Any]) -> Result:
        return simulate(model, plan.system(row), plan.task(row), calibration=constants)

    configs = {"model": model, "systems": systems.values(), "task": keys}
    made = provenance(rerun, **configs, calibration=constants, serve=asked)
    for table in (x for x in vars(plan).values() if hasattr(x, "attrs")):
        table.attrs["provenance"] = made
    return plan


def _plan_requests(
    load: ReplayedServing,
    systems: Mapping[str, System],
    prefill_keys: Mapping[str, Any],
    targets: Targets,
    by_cost: bool,
    meter: Meter,
) -> ServingPlan:
    task, constants = load.given, load.constants
    rate, steady = load.offered_rate, steady_task(load.deployment.task, mode="concurrency")
    if rate == 0:
        raise ConfigError(f"serve: all of {task.requests} arrives at once, so it has no rate")
    sizings, under_rate = {}, bool(rate or targets.has_tails)
    for name, system in systems.items():
        base = Deployment(load.model, _roomy(system) if rate else system, steady)
        own = prefill_system(base.system, prefill_keys)
        priced = Pools(base, constants, targets, meter, under_rate=under_rate, prefill_system=own)
        sizings[name] = Sizing(priced, load, prefill_keys)
    pools = {name: sizing.pools for name, sizing in sizings.items()}
    by_cost = by_cost or (bool(prefill_keys) and not targets.by and not _unpriced_pools(pools))
    with batching():
        meter.total = sum(x.passes + 1 for x in pools.values())  # 1 to pair and size them
        closed, table, caching = _tables(sizings, by_cost)
        closed, table = ranked(closed, by_cost), ranked(table, by_cost, one_load=bool(rate))
        best = best_rows(table[table["excess"] <= 1], targets.top)
        hourly = _hourly(sizings, best) if 1 < trace_hours(load) <= MOST_HOURS else None
    meter.finish()
    miss = table.loc[[table["excess"].idxmin()]] if best.empty and len(table) else table[:0]
    timely = closed[closed["ttft_ms"] <= targets.least_ms("ttft")]
    shown = best, front_rows(timely if len(timely) else closed), miss
    best, front, miss = (rows.drop(columns="excess").reset_index(drop=True) for rows in shown)
    bases = {name: replace(x.base, task=task) for name, x in pools.items()}
    turn = {key: getattr(load.stand_in, key) for key in _MEAN_TURN if task.converses}
    plan = ServingPlan(
        *(best, front, miss, "", targets.ttft_ms, targets.tpot_ms, [], bases),
        *(targets.ttft_p99_ms, targets.tpot_p99_ms, rate, caching, hourly, prefill_keys, turn),
    )
    warnings = [*too_long(load.deployment), *_without_effect(plan, closed, constants)]
    warnings += [*_warnings(load, pools), *_left_unranked(targets, systems), TTFT_NOTE]
    limit = "" if len(best) else _limit(plan, pools)
    return replace(plan, limit=limit, warnings=list(dict.fromkeys(warnings)))


def _warnings(load: ReplayedServing, pools: Mapping[str, Pools]) -> Iterator[str]:
    task, rate = load.given, load.offered_rate
    yield from load.load_warnings() if rate or task.length_spread or task.converses else ()
    for priced in pools.values():
        for system in filter(None, (priced.base.system, priced.prefill_system)):
            yield from [*unmeasured_gpu(system), *extrapolations(system)]
        if priced.targets.whole_nodes and not rate:
            yield "whole_nodes has no effect without a rate: the system's GPUs are all used"
        if priced.prefill_system and len(_unpriced_pools({"": priced})) == 1:
            yield "only one pool's GPU has a price; give both, as prefill_price_per_gpu_hour does"
    if trace_hours(load) > MOST_HOURS:
        yield f"the trace is over {MOST_HOURS} hours long, so it is not sized hour by hour"


def _unpriced_pools(pools: Mapping[str, Pools]) -> list[System]:
    systems = (x for each in pools.values() for x in (each.base.system, each.prefill_system) if x)
    return [system for system in systems if bill(system).dollars_per_hour is None]


def _named(given: Source | System | Sequence[Source | System]) -> dict[str, System]:
    """Return the systems by their names, made distinct."""
    systems: dict[str, System] = {}
    for source in given if isinstance(given, list | tuple) else [given]:
        system = load_system(cast("Source | System", source))
        name = system.name or system.gpu.name
        systems[f"{name} ({len(systems) + 1})" if name in systems else name] = system
    if not systems:
        raise ConfigError("serve: the list of systems is empty")
    return systems


def _task(keys: Mapping[str, Any]) -> tuple[ServingTask, dict[str, Any]]:
    """Return the load as a task, and a prefill pool's GPU and price; or refuse the keys that
    `serve` would overrule."""
    given = {key: value for key, value in keys.items() if value is not None}
    own = {key: given.pop(key) for key in _PREFILL_GPU if key in given}
    checked = serving_task({"prefill_gpus": 1, **own}, "serve")
    for key in given.keys() & {"mode", "batch", "global_batch", *PREFILL_KEYS}:
        raise ConfigError(f"serve: {key} = {given[key]!r}: serve chooses it, so leave it out")
    for key in given.keys() & {"ttft_target_ms", "tpot_target_ms"}:
        raise ConfigError(f"serve: its targets are {key[:4]}_ms and {key[:4]}_p99_ms, not {key}")
    if not given.keys() & {"request_rate", "requests"}:
        closed = "router", *CONVERSATION_KEYS
        for key in given.keys() & set(TRAFFIC_KEYS) - {"seed", "trace_time_unit", *closed}:
            raise ConfigError(f"serve: {key} needs request_rate too")
    if "requests" not in given and not given.keys() >= {"input_len", "output_len"}:
        raise ConfigError("serve: give input_len and output_len, or a trace in requests")
    if (task := serving_task(given, "serve")).qos in ("auto", "best"):
        raise ConfigError(f"serve: qos = '{task.qos}' is chosen for one layout; give a list")
    return task, {key: getattr(checked, key) for key in own}


def _unpriced(systems: Mapping[str, System]) -> list[str]:
    return [name for name, system in systems.items() if bill(system).dollars_per_hour is None]


def _left_unranked(targets: Targets, systems: Mapping[str, System]) -> list[str]:
    """Return a warning if prices are shown, and the rows are not in their order."""
    unpriced = _unpriced(systems)
    if targets.by or len(unpriced) in (0, len(systems)):
        return []
    return [f"rows are ranked by GPUs, not by cost: {unpriced[0]} has no price_per_gpu_hour"]


def _by_cost(targets: Targets, systems: Mapping[str, System]) -> bool:
    unpriced = _unpriced(systems)
    if targets.by == "cost" and unpriced:
        raise ConfigError(f"to rank by cost, give the price_per_gpu_hour of {unpriced[0]}")
    return targets.by != "gpus" and len(systems) > 1 and not unpriced


def _roomy(system: System) -> System:
    """Return the system with room for the largest replicas, if its fabric can grow."""
    with suppress(ConfigError):
        return resized(system, max(integer(system.num_devices), _LARGEST_REPLICA))
    return system


def _tables(
    sizings: Mapping[str, Sizing], by_cost: bool
) -> tuple["pd.DataFrame", "pd.DataFrame", "pd.DataFrame | None"]:
    """Return all systems' deployments in closed form, those that were replayed, and the routers
    and tiers that were."""
    import pandas as pd

    closed, replayed, choices = [], [], []
    for name, sizing in sizings.items():
        priced, grows = sizing.pools, bool(sizing.load.offered_rate)
        closed.append(table := proposals(name, priced, grows))
        near = table[table["excess"] <= max(1, table["excess"].min())]
        if rows := sizing.rows(near.drop_duplicates(["pools", *LAYOUT_KEYS])):
            if isinstance(sizing.load, CachedServing):
                order = ranked(tried(name, rows, priced, grows), by_cost, grows)
                for best in order.index[order["excess"] <= 1][:1]:
                    rows[best], compared = sizing.compared(rows[best])
                    choices += [{"system": name, **row} for row in compared]
            replayed.append(tried(name, rows, priced, grows))
        priced.meter.add()
    every = pd.concat(closed, ignore_index=True)
    table = pd.concat(replayed, ignore_index=True) if replayed else every[:0]
    return every, table, pd.DataFrame(choices) if choices else None


def _hourly(sizings: Mapping[str, Sizing], best: "pd.DataFrame") -> "pd.DataFrame | None":
    """Return the best row's GPUs for each hour, beside those that it needs for the whole trace."""
    import pandas as pd

    if best.empty:
        return None
    fixed = best.iloc[0].dropna().to_dict()
    sizing = sizings[fixed["system"]]
    table = pd.DataFrame(hours(sizing, fixed)).assign(fixed_gpus=fixed["gpus"])
    counts = table["gpus"].to_numpy(), table["prefill_gpus"].to_numpy()
    if (hourly := dollars_per_hour(sizing.pools, *counts)) is not None:
        table["dollars"] = hourly * table["duration_s"] / 3600
        table["fixed_dollars"] = (
            fixed.get("dollars_per_hour", math.nan) * table["duration_s"] / 3600
        )
    return table if fixed["pools"] == "separate" else table.drop(columns="prefill_gpus")


def _case(plan: ServingPlan, row: Row, pool: Any, constants: Constants) -> Case:
    task = serving_task(plan.task(row, pool), "serve")
    return Case(plan._base(row).model, plan.system(row, pool), task, constants=constants)


def _without_effect(plan: ServingPlan, table: "pd.DataFrame", constants: Constants) -> list[str]:
    """Return a warning for each key that changes nothing in the best of each kind of layout."""
    together = table[table["pools"] == "together"]
    rows = together[~together[[*LAYOUT_KEYS[1:]]].gt(1).duplicated()].iterrows()
    given = next(iter(plan._bases.values())).task.model_fields_set
    chosen = {*POOL_KEYS, "mode"} - given | {"seed"}  # the replays read the seed
    return without_effect((_case(plan, row, None, constants) for _, row in rows), {}, chosen)


def _limit(plan: ServingPlan, pools: Mapping[str, Pools]) -> str:
    """Say which targets the nearest miss fails, and what the step that decides each waits for."""
    first = pools[next(iter([*plan.nearest_miss["system"], *pools]))]
    base, constants = first.base, first.constants
    if plan.nearest_miss.empty and first.refused:
        return f"no layout that fits can be launched: {'; '.join(sorted(first.refused))}"
    if plan.nearest_miss.empty:
        gpus = integer(base.system.num_devices)
        return (
            f"does not fit on {gpus:,} GPU{'s' * (gpus > 1)}; {smallest_that_fits(base, constants)}"
        )
    row, reasons = plan.nearest_miss.iloc[0], []
    for name, target in first.targets.limits().items():
        if row[name] <= target:
            continue
        pool = "prefill" if name.startswith("ttft") else "decode"
        case = _case(plan, row, pool if row["pools"] == "separate" else None, constants)
        phases = cast(Serving, case.evaluation).phases()
        step = pool if pool in phases else next(iter(phases))
        phase = phases[step]
        share = phase.parts_s[phase.bound] / phase.step_time_s
        reasons.append(
            f"{'p99 ' * ('p99' in name)}{name[:4].upper()} is {row[name]:,.1f} ms against "
            f"{target:g}: a {step} step takes {phase.step_time_s * 1e3:,.1f} ms, and is bound by "
            f"{phase.bound} ({share:.0%})"
        )
        if pool == "prefill":
            server_ms = 1e3 * front_s(base, constants, base.task.input_len)
            reasons[-1] += f", and the server adds {server_ms:.0f} ms"
    reason = "; ".join(reasons) or "the load is past capacity"
    return f"no deployment meets the targets; in the nearest, {reason}"
