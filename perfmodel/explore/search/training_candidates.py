"""The layouts that a search tries for a task that runs in steps."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from perfmodel.arrays import Array, Num, divisors, integer, scalar, total
from perfmodel.errors import ConfigError
from perfmodel.explore.search import strategies
from perfmodel.explore.search.candidates import (
    CandidateGroup,
    Keys,
    Table,
    check_size,
    count_divisors,
    left_out,
    length,
    screened,
    taken,
    thinner,
    with_divisors,
)
from perfmodel.lowering.data_parallel import POLICIES, CommPolicy
from perfmodel.parallel.stages import Stage, total_layers
from perfmodel.tasks.case import Case
from perfmodel.tasks.training.config import (
    DEGREE_KEYS,
    LAYER_GROUPS,
    RecomputePolicy,
    Sharding,
    Task,
)
from perfmodel.tasks.training.job import Job, make_job

_BASE_KEYS = ("pp", "tp", "cp", "micro_batch", "ep", "etp")
WHOLE_KEYS = (
    *("tp", "cp", "pp", "vpp", "dp", "ep", "etp", "zero", "shard_degree", "micro_batch"),
    "world_size",
)
SWITCH_KEYS = ("pp_schedule", "pp_balance", "tp_overlap", "ep_overlap")
OFFLOAD_KEYS = ("offload_optimizer", "offload_params", "offload_activations")
LAYOUT_KEYS = (
    *(*WHOLE_KEYS, "recompute", "recompute_layers", "sequence_parallel", "sharding", "pp_layers"),
    *(*SWITCH_KEYS, *OFFLOAD_KEYS, *strategies.LIST_KEYS),
)


def job_of(case: Case) -> Job:
    assert isinstance(case.task, Task)
    return make_job(case.model, case.system, case.task, case.cost_model.framework)


def _world(case: Case) -> int:
    return integer(job_of(case).system.num_devices)


def groups(case: Case) -> Iterator[CandidateGroup]:
    job = job_of(case)
    task = job.task
    if task.global_batch is None and not any(task.strategy(g)[2] for g in LAYER_GROUPS):
        raise ConfigError("task: a search needs 'global_batch', in samples per step")
    in_degrees = not job.given_keys.isdisjoint({*DEGREE_KEYS, "zero", "order"})
    by_group = task.has_strategies or (case.model.has_tables and not in_degrees)
    planned = case.model.has_tables and job.conventions.sharding.shards != "fractional"
    for tables in _choices(case, "sharding", get_args(Sharding)) if planned else [{}]:
        for split in _balanced_splits(case):
            yield from (_strategy_groups if by_group else _degree_groups)(case, {**tables, **split})


def _balanced_splits(case: Case) -> list[Keys]:
    """Return the layers of unlike stages: as they balance with the least tp, and with the most
    that a node holds. Other keys move the balance little."""
    if not case.system.stage_gpus or job_of(case).task.pp_layers is not None:
        return [{}]
    splits, degrees = [], divisors(integer(case.system.node_size))
    for tp in options(case, "tp", degrees):
        with suppress(ConfigError):
            splits.append(case.having({"tp": tp}).checked().task.pp_layers)
    if not splits:  # the plainest layout is illegal, so share the layers evenly
        layers, stages = total_layers(job_of(case).blocks), len(case.system.stage_gpus)
        splits = [tuple((layers + index) // stages for index in range(stages))]
    return [{"pp_layers": layers} for layers in dict.fromkeys((splits[0], splits[-1]))]


def _choices(case: Case, key: str, every: Sequence[Any]) -> list[Keys]:
    return [{key: value} for value in options(case, key, every)]


def options(case: Case, key: str, every: Sequence[Any]) -> list[Any]:
    """Return the value that the task gives, or else those that its framework can run."""
    if key in case.task.model_fields_set:
        return [getattr(case.task, key)]
    runs = job_of(case).conventions.runs
    return [value for value in every if key not in runs or value in runs[key]]


def _recomputes(case: Case) -> list[Keys]:
    """Return the recompute policies that have something to drop."""
    job = job_of(case)
    if not job.task.trains or not total_layers(job.blocks):
        return [{}]
    biased = any(layer.scores and layer.scores.position_products for layer in job.model.layers)
    acts = {"attention": job.task.attention == "unfused" or biased, "moe": bool(job.model.experts)}
    return _choices(case, "recompute", [p for p in get_args(RecomputePolicy) if acts.get(p, True)])


def _strategy_groups(case: Case, tables: Keys) -> Iterator[CandidateGroup]:
    """Yield a strategy list for each layer group that the task gives none."""
    job, used = job_of(case), {block.group for block in case.model.blocks}
    free = [group for group in LAYER_GROUPS if group in used and not job.task.strategy(group)[0]]
    sizes = _world(case), integer(case.system.node_size)
    # MAD-Max's format has no key for recomputation.
    recomputes = [{}] if case.cost_model.framework else _recomputes(case)
    if POLICIES[job.conventions.data_parallel.comm_policy] is CommPolicy:
        variants = [{**tables, **policy} for policy in recomputes]
        yield from strategies.batches(strategies.choices(free, *sizes), variants)
        return
    # Another policy may read the levels as they are written, so each list takes its own pass.
    for emb in strategies.choices([group for group in free if group == "emb"], *sizes):
        least_bytes = _table_bytes(case.having({**tables, **emb}))
        for dense in strategies.choices([group for group in free if group != "emb"], *sizes):
            variants = [{**tables, **emb, **dense, **policy} for policy in recomputes]
            yield CandidateGroup(variants, least_bytes=least_bytes)


def _degree_groups(case: Case, tables: Keys) -> Iterator[CandidateGroup]:
    fixed = {**tables, **_given_split(case.having(tables))}
    # ZeRO's stage may choose the framework. A forward pass has only its weights to shard.
    every = job_of(case).task.trains or not left_out(case, "zero")
    for stages in ((1, 0), (3, 2)) if every else ((0,), (3,)):
        zeros = [zero for zero in stages if _runs_at(case, zero)]
        if not zeros:
            continue
        staged = case.having({**fixed, "zero": zeros[0]})
        vpps = _left_to_vary(staged, "vpp", range(1, total_layers(job_of(staged).blocks) // 2 + 2))
        dense, experts = _dense(staged, vpps), _experts(staged) if case.model.experts else None
        free = tuple(key for key in _BASE_KEYS if left_out(staged, key))
        shards = _left_to_vary(staged, "shard_degree", divisors(_world(case)))
        for switch, rows in _sequence_parallel(staged, dense):
            variants = [
                {**fixed, "zero": zero, **switch, **recompute}
                for recompute in _recomputes(staged)
                for zero in zeros
            ]
            group = CandidateGroup(variants, rows, free, vpps, shards, bounded=True)
            if length(rows):
                yield group if experts is None else _with_experts(case, group, experts)


def _left_to_vary(case: Case, key: str, every: Sequence[int]) -> list[int]:
    return options(case, key, every) if left_out(case, key) else []


def _runs_at(case: Case, zero: int) -> bool:
    if not left_out(case, "zero"):
        return zero == job_of(case).task.zero
    return zero in job_of(case.having({"zero": zero})).conventions.runs.get("zero", [zero])


def _given_split(case: Case) -> Keys:
    """A list of layers settles the stages and their chunks."""
    task = job_of(case).task
    if task.pp_layers is None:
        return {}
    pp = max(len(task.pp_layers) // task.vpp, 1) if left_out(case, "pp") else task.pp
    vpp = max(len(task.pp_layers) // pp, 1) if left_out(case, "vpp") else task.vpp
    return {"pp": pp, "vpp": vpp}


def _sequence_parallel(case: Case, bases: Table) -> Iterator[tuple[Keys, Table]]:
    """Yield each setting of the switch with its bases. Where tp is 1 it keeps its default."""
    job = job_of(case)
    default = job.task.sequence_parallel
    settings = {default: bases}
    needed = bool(job.model.experts) and job.conventions.sharding.experts_need_sequence_parallel
    if left_out(case, "sequence_parallel") and not needed:
        settings[not default] = taken(bases, bases["tp"] > 1)
    for on in sorted(settings, reverse=True):  # the likelier winner first, to prune the other
        yield {"sequence_parallel": on}, settings[on]


def _dense(case: Case, vpps: Sequence[int]) -> Table:
    """Return the degrees that tile the GPUs, with the micro-batches that divide each's share."""
    job, world = job_of(case), _world(case)
    degrees, batch = divisors(world), int(job.global_batch)
    table = {"stage": np.array([float(world)])}
    table = _varied(case, table, "pp", table["stage"], degrees)
    table["stage"] = world / table["pp"]
    table = _varied(case, table, "tp", table["stage"], degrees)
    table["replicas"] = table["stage"] / table["tp"]
    table["shard_options"] = count_divisors(degrees, table["replicas"])
    most = np.ceil(total_layers(job.blocks) / table["pp"]).clip(1)  # a layer to a chunk
    table["most_vpp"] = np.where(table["pp"] > 1, most if vpps else job.task.vpp, 1)
    table["vpp_options"] = thinner(vpps, table["most_vpp"]).sum(axis=1)
    table = _varied(case, table, "cp", table["replicas"], degrees)
    dp = table["replicas"] / table["cp"]
    share = np.where(batch % dp == 0, batch / dp, 1)
    del table["stage"]
    sizes = divisors(batch) if job.task.max_num_tokens is None else [1]  # a budget settles it
    return _varied(case, table, "micro_batch", share, sizes)


def _experts(case: Case) -> Table:
    """Return the degrees of the experts that tile a stage, in order of pp."""
    world = _world(case)
    degrees, table = divisors(world), {"stage": np.array([float(world)])}
    table = _varied(case, table, "pp", table["stage"], degrees)
    table = _varied(case, table, "ep", world / table["pp"], degrees)
    table = _varied(case, table, "etp", world / table["pp"] / table["ep"], degrees)
    return {key: table[key] for key in ("pp", "ep", "etp")}


def _with_experts(case: Case, group: CandidateGroup, experts: Table) -> CandidateGroup:
    """Add the experts' degrees to a group. The two tables are screened apart, since nearly all
    of their product can be illegal."""

    def beside(dense: Table, chosen: Array | slice) -> Table:
        pp = experts["pp"][chosen]
        first, last = (np.searchsorted(pp, dense["pp"], side) for side in ("left", "right"))
        return dense | {"expert_options": last - first, "first_expert": first}

    illegal: dict[str, list[Table]] = {}
    legal, faults = _screened(case, group, group.dense)
    for reason, rows in faults:
        illegal.setdefault(reason, []).append(beside(taken(group.dense, rows), slice(None)))
    dense = taken(group.dense, legal)
    legal, faults = _screened(case, group, experts)
    for reason, rows in faults:
        illegal.setdefault(reason, []).append(beside(dense, rows))
    dense = beside(dense, legal)
    check_size(dense["expert_options"].sum())
    return replace(
        group,
        dense=taken(dense, dense["expert_options"] > 0),
        experts=taken(experts, legal),
        illegal={reason: _tally(tables) for reason, tables in illegal.items()},
    )


def _screened(
    case: Case, group: CandidateGroup, rows: Table
) -> tuple[Array, list[tuple[str, Array]]]:
    """Return the rows that may be legal at some stage of ZeRO, and why the others are not."""
    keys, count = group.keys(rows), length(rows)
    unchosen = [key for key in group.free if key not in keys]
    first = group.variants[0].get("recompute")
    verdicts = [
        screened(case.having(variant), keys, count, unchosen, lambda evaluation: evaluation.rules())
        for variant in group.variants
        if variant.get("recompute") == first
    ]
    legal = np.any([passed for passed, _ in verdicts], axis=0)
    return legal, [(reason, where & ~legal) for reason, where in verdicts[0][1].items()]


def _tally(tables: Sequence[Table]) -> Table:
    """Return only the columns that it takes to count some tables' candidates."""
    names = "expert_options", "vpp_options", "shard_options"
    return {name: np.concatenate([x[name] for x in tables], dtype=np.int32) for name in names}


def _varied(case: Case, table: Table, key: str, within: Array, every: Sequence[int]) -> Table:
    values = options(case, key, every)
    check_size(count_divisors(values, within).sum())
    return with_divisors(table, key, values, within)


def _table_bytes(case: Case) -> float:
    """Return a lower bound on memory: the embedding tables', whatever the other layers do."""
    evaluation = case.evaluation
    even = case.model.has_tables and evaluation.conventions.sharding.shards == "fractional"
    if not even or evaluation.task.micro_batch is not None:
        return 0.0  # a plan, or a given micro-batch, ties the tables to the dense layers
    repeats = tuple(work.block.repeat if work.tables else 0 for work in evaluation.workload.blocks)
    return scalar(total(evaluation.memory(Stage(0, repeats, (), True, True)).values()))


def score(rows: Table, by: str, full_power_w: Num) -> Array:
    """Return scores in seconds, as the lower bounds are. On one system, cost goes with time."""
    return (
        np.asarray(rows["energy_per_step_j"] / full_power_w)
        if by == "energy"
        else rows["step_time_s"]
    )


def layout(case: Case, chosen: Keys) -> dict[str, Any]:
    """Return every layout key, given or chosen, written so that it can go back into a task."""
    job, task = job_of(case), case.task
    layout = {key: getattr(task, key) for key in LAYOUT_KEYS if key in chosen}
    if "pp_layers" in layout:
        layout["pp_layers"] = ",".join(map(str, layout["pp_layers"]))
    if job.task.has_strategies:
        lists = {key: getattr(task, key) for key in strategies.LIST_KEYS}
        return layout | {key: ",".join(map(str, items)) for key, items in lists.items() if items}
    layout |= {key: getattr(task, key) for key in ("tp", "cp", "pp", "vpp", "ep", "micro_batch")}
    if job.task.max_num_tokens is not None:
        del layout["micro_batch"]
    layout |= {"dp": job.degrees.dp, "shard_degree": job.degrees.shard}
    if not case.model.has_tables:
        layout |= {key: getattr(job.task, key) for key in SWITCH_KEYS}
        layout["recompute_layers"] = np.nan if (n := job.task.recompute_layers) is None else n
    if case.model.experts:
        layout["etp"] = job.degrees.etp
    return {key: layout[key] for key in LAYOUT_KEYS if key in layout}
