"""The layouts that a search tries: every value of the keys that a task leaves out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations, product
from typing import Any, TypeAlias, get_args

import numpy as np

from perfmodel.arrays import Array, divisors
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Case
from perfmodel.explore.floors import table_bytes
from perfmodel.tasks.config import DEGREE_KEYS, LAYER_GROUPS, Recompute, Sharding, Task
from perfmodel.tasks.job import Job, has_experts, has_tables, make_job
from perfmodel.tasks.pipeline import total_layers
from perfmodel.tasks.serving.layouts import candidates

Table: TypeAlias = dict[str, Array]  # columns of equal length
Keys: TypeAlias = Mapping[str, Any]

_CORE_KEYS = ("pp", "tp", "cp", "micro_batch", "ep", "etp")
_DENSE_STRATEGIES = ("ddp", "fsdp", "tp")


@dataclass(frozen=True, eq=False)
class Family:
    """Candidates: each variant, with each row of `cores`, with each of its `vpp` and shard groups.

    The variants differ only in `zero` and `recompute`, and the first recomputes least. So they
    share a floor under their time, as they do with any `vpp` and `shard_degree`: see `floors`.
    """

    variants: Sequence[Keys]
    cores: Table = field(default_factory=lambda: {"only": np.ones(1)})
    free: tuple[str, ...] = ()  # the task keys among the columns of `cores`; and these two:
    vpps: Sequence[int] = ()
    shard_degrees: Sequence[int] = ()
    dense: Table | None = None  # the cores without ep and etp; their column `dense` indexes it
    least_bytes: float = 0.0  # that any of them needs

    def keys(self, rows: Table) -> Table:
        return {key: rows[key] for key in (*self.free, "vpp", "shard_degree") if key in rows}

    def with_vpp(self, rows: Table) -> Table:
        if not self.vpps:
            return rows
        return extended(rows, "vpp", self.vpps, _thinner(self.vpps, rows["most_vpp"]))

    def with_shards(self, rows: Table, variant: Keys) -> Table:
        if not (self.shard_degrees and variant["zero"]):
            return rows
        options = self.shard_degrees
        return extended(rows, "shard_degree", options, _divide(options, rows["replicas"]))

    def counts(self, rows: Table, variant: Keys) -> Array:
        """The candidates that each row stands for."""
        each = np.ones(length(rows))
        if self.vpps and "vpp" not in rows:
            each *= rows["vpp_options"]
        if self.shard_degrees and variant["zero"] and "shard_degree" not in rows:
            each *= rows["shard_options"]
        return each


def length(table: Table) -> int:
    return len(next(iter(table.values())))


def taken(table: Table, rows: Array | slice) -> Table:
    return {key: column[rows] for key, column in table.items()}


def extended(table: Table, key: str, options: Sequence[int], allowed: Array) -> Table:
    """Each row, once for each of the options that its row of `allowed` marks."""
    rows, chosen = np.nonzero(allowed)
    return {**taken(table, rows), key: np.array(options, float)[chosen]}


def _divide(options: Sequence[int], values: Array) -> Array:
    """Which options divide each value."""
    distinct, index = np.unique(values, return_inverse=True)
    return np.asarray((distinct[:, None] % np.array(options, float) == 0)[index])


def _thinner(vpps: Sequence[int], layers: Array) -> Array:
    """Which values make a stage's largest chunk thinner. The others only add sends."""
    distinct, index = np.unique(layers, return_inverse=True)
    each, vpp = distinct[:, None], np.array(vpps, float)
    return np.asarray(
        ((vpp == 1) | (np.ceil(each / vpp) < np.ceil(each / (vpp - 1).clip(1))))[index]
    )


def job_of(case: Case) -> Job:
    assert isinstance(case.task, Task)
    framework = "madmax" if case.cost_model == "madmax" else None
    return make_job(case.model, case.system, case.task, framework)


def families(case: Case) -> Iterator[Family]:
    if not isinstance(task := case.task, Task):
        yield _serving_family(case)
        return
    job = job_of(case)
    if task.global_batch is None and not any(task.strategy(g)[2] for g in LAYER_GROUPS):
        raise ConfigError("task: a search needs 'global_batch', in samples per step")
    in_degrees = not task.model_fields_set.isdisjoint({*DEGREE_KEYS, "zero", "order"})
    by_group = task.has_strategies or (has_tables(case.model) and not in_degrees)
    planned = has_tables(case.model) and job.conventions.shards != "fractional"
    for tables in _choices(case, "sharding", get_args(Sharding)) if planned else [{}]:
        yield from (_strategy_families if by_group else _degree_families)(case, tables)


def _serving_family(case: Case) -> Family:
    system = case.system
    every = candidates(case.model, system.num_devices, int(system.node_size))
    if not (free := tuple(key for key in every if _left_out(case, key))):
        return Family([{}])
    distinct = np.unique(np.stack([every[key] for key in free]), axis=1).astype(float)
    return Family([{}], dict(zip(free, distinct, strict=True)), free)


def _choices(case: Case, key: str, every: Sequence[Any]) -> list[Keys]:
    return [{key: value} for value in _options(case, key, every)]


def _options(case: Case, key: str, every: Sequence[Any]) -> list[Any]:
    """The value that the task gives, or else those that its framework can run."""
    if key in case.task.model_fields_set:
        return [getattr(case.task, key)]
    runs = job_of(case).conventions.runs
    return [value for value in every if key not in runs or value in runs[key]]


def _recomputes(case: Case) -> list[Keys]:
    """The policies that have something to drop."""
    job = job_of(case)
    if not job.task.trains or not total_layers(job.blocks):
        return [{}]
    biased = any(layer.scores and layer.scores.position_products for layer in job.model.layers)
    acts = {"attention": job.task.attention == "unfused" or biased, "moe": has_experts(job.model)}
    return _choices(case, "recompute", [p for p in get_args(Recompute) if acts.get(p, True)])


def _strategy_families(case: Case, tables: Keys) -> Iterator[Family]:
    """A strategy for each layer group: one level, or one inside a node and another across."""
    task, used = job_of(case).task, {block.group for block in case.model.blocks}

    def choices(group: str) -> list[Keys]:
        if group not in used or task.strategy(group)[0]:
            return [{}]
        keys = f"{group}_parallel", f"{group}_parallel_degree"
        return [dict(zip(keys, each, strict=True)) for each in _strategies(case, group)]

    # MAD-Max's format has no key for recomputation.
    recomputes = [{}] if case.cost_model == "madmax" else _recomputes(case)
    for emb in choices("emb"):
        least_bytes = table_bytes(case.having({**tables, **emb}))
        for mlp, transformer in product(choices("mlp"), choices("transformer")):
            keys = {**tables, **emb, **mlp, **transformer}
            yield Family([{**keys, **each} for each in recomputes], least_bytes=least_bytes)


def _strategies(case: Case, group: str) -> list[tuple[tuple[str, ...], tuple[int, ...]]]:
    world, node = case.system.num_devices, case.system.node_size
    inner = [size for size in divisors(world)[1:-1] if world <= node or size % node == 0]
    if group == "emb":
        nested = [(("mp", "ddp"), (size, world // size)) for size in inner]
        return [(("mp",), (world,)), *nested, (("ddp",), (world,))][: 1 if world == 1 else None]
    flat = [((strategy,), (world,)) for strategy in _DENSE_STRATEGIES[: 1 if world == 1 else None]]
    sizes = [size for size in inner if size <= node]
    pairs = permutations(_DENSE_STRATEGIES, 2)
    return [*flat, *((pair, (size, world // size)) for pair in pairs for size in sizes)]


def _degree_families(case: Case, tables: Keys) -> Iterator[Family]:
    fixed = {**tables, **_given_split(case)}
    # ZeRO's stage may choose the framework. A forward pass has only its weights to shard.
    every = job_of(case).task.trains or not _left_out(case, "zero")
    for stages in ((1, 0), (3, 2)) if every else ((0,), (3,)):
        zeros = [zero for zero in stages if _runs_at(case, zero)]
        if not zeros:
            continue
        own = case.having({**fixed, "zero": zeros[0]})
        vpps = _left_to_vary(own, "vpp", range(1, total_layers(job_of(own).blocks) // 2 + 2))
        dense = _cores(own, vpps) if has_experts(case.model) else None
        cores = _cores(own, vpps) if dense is None else _with_experts(own, dense)
        free = tuple(key for key in _CORE_KEYS if _left_out(own, key))
        shards = _left_to_vary(own, "shard_degree", divisors(case.system.num_devices))
        for switch, rows in _sequence_parallel(own, cores):
            variants = [
                {**fixed, "zero": zero, **switch, **recompute}
                for recompute in _recomputes(own)
                for zero in zeros
            ]
            yield Family(variants, rows, free, vpps, shards, dense)


def _left_out(case: Case, key: str) -> bool:
    return key not in case.task.model_fields_set


def _left_to_vary(case: Case, key: str, every: Sequence[int]) -> list[int]:
    return _options(case, key, every) if _left_out(case, key) else []


def _runs_at(case: Case, zero: int) -> bool:
    if not _left_out(case, "zero"):
        return zero == job_of(case).task.zero
    return zero in job_of(case.having({"zero": zero})).conventions.runs.get("zero", [zero])


def _given_split(case: Case) -> Keys:
    """A list of layers settles the stages and their chunks."""
    task = job_of(case).task
    if task.pp_layers is None:
        return {}
    pp = max(len(task.pp_layers) // task.vpp, 1) if _left_out(case, "pp") else task.pp
    vpp = max(len(task.pp_layers) // pp, 1) if _left_out(case, "vpp") else task.vpp
    return {"pp": pp, "vpp": vpp}


def _sequence_parallel(case: Case, cores: Table) -> Iterator[tuple[Keys, Table]]:
    """Each setting of the switch. Where tp is 1 it does nothing, and keeps its default."""
    job = job_of(case)
    default = job.task.sequence_parallel
    yield {"sequence_parallel": default}, cores
    needed = has_experts(job.model) and job.conventions.experts_need_sequence_parallel
    if _left_out(case, "sequence_parallel") and not needed:
        yield {"sequence_parallel": not default}, taken(cores, cores["tp"] > 1)


def _cores(case: Case, vpps: Sequence[int]) -> Table:
    """The degrees that tile the GPUs, each with the micro-batches that divide its share."""
    job, world = job_of(case), case.system.num_devices
    degrees, batch = divisors(world), int(job.global_batch)
    table = {"stage": np.array([float(world)])}
    table = _varied(case, table, "pp", table["stage"], degrees)
    table["stage"] = world / table["pp"]
    table = _varied(case, table, "tp", table["stage"], degrees)
    table["replicas"] = table["stage"] / table["tp"]
    table["shard_options"] = _divide(degrees, table["replicas"]).sum(axis=1).clip(1)
    most = np.ceil(total_layers(job.blocks) / table["pp"]).clip(1)  # a layer to a chunk
    table["most_vpp"] = np.where(table["pp"] > 1, most if vpps else job.task.vpp, 1)
    table["vpp_options"] = _thinner(vpps, table["most_vpp"]).sum(axis=1)
    table = _varied(case, table, "cp", table["replicas"], degrees)
    dp = table["replicas"] / table["cp"]
    share = np.where(batch % dp == 0, batch / dp, 1)
    return _varied(case, table, "micro_batch", share, divisors(batch))


def _with_experts(case: Case, dense: Table) -> Table:
    degrees = divisors(case.system.num_devices)
    table = dense | {"dense": np.arange(length(dense))}
    table = _varied(case, table, "ep", table["stage"], degrees)
    return _varied(case, table, "etp", table["stage"] / table["ep"], degrees)


def _varied(case: Case, table: Table, key: str, within: Array, every: Sequence[int]) -> Table:
    """Each row with the values that divide its `within`. A row with none, as a given value may
    leave, stays in for the rules to say why."""
    options = _options(case, key, every)
    allowed = _divide(options, within)
    allowed[:, 0] |= ~allowed.any(axis=1)
    return extended(table, key, options, allowed)
