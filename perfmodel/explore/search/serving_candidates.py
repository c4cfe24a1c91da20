"""Candidate deployments: pools of like replicas, alone or paired for prefill and decode."""

from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import Array, Num, integer
from perfmodel.config import with_arrays
from perfmodel.constants import Constants
from perfmodel.costs.base import CostModel
from perfmodel.explore.pareto import pareto
from perfmodel.explore.search.candidates import CandidateGroup, Keys, Table, left_out
from perfmodel.tasks.case import Case
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.disaggregated import pool_figures, split_gpus
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS, candidates, legal
from perfmodel.tasks.serving.metrics import Serving

if TYPE_CHECKING:
    import pandas as pd

SWITCHES = ("enable_microbatch", "enable_eplb")
POOL_KEYS = (*LAYOUT_KEYS, *SWITCHES, "replicas", "batch")

# Requests on each attention rank: a step of 9% at most, up to 2048.
_RUNNING = np.unique(np.round(2 ** (np.arange(89) / 8))).astype(int)
_PROMPTS = 2 ** np.arange(8)


def groups(case: Case) -> list[CandidateGroup]:
    system = case.system
    every = candidates(case.model, integer(system.num_devices), integer(system.node_size))
    if not (free := tuple(key for key in every if left_out(case, key))):
        return [CandidateGroup([{}])]
    distinct = np.unique(np.stack([every[key] for key in free]), axis=1).astype(float)
    return [CandidateGroup([{}], dict(zip(free, distinct, strict=True)), free)]


def score(rows: Table, by: str, full_power_w: Num) -> Array:
    return rows["energy_per_token_j"] if by == "energy" else 1 / rows["samples_per_s"]


def layout(case: Case, chosen: Keys) -> dict[str, Any]:
    return {key: getattr(case.task, key) for key in LAYOUT_KEYS}


def layouts(base: Deployment) -> dict[str, Array]:
    """The legal degrees that the budget has room for. Those that the task gives are kept."""
    system, task = base.system, base.task
    tried = candidates(base.model, integer(system.num_devices), integer(system.node_size))
    for key in task.model_fields_set.intersection(LAYOUT_KEYS):
        tried[key] = np.full_like(tried[key], getattr(task, key))
    tried = dict(zip(tried, np.unique(np.stack(list(tried.values())), axis=1), strict=True))
    batch = replace(base, task=with_arrays(task, tried))
    usable = legal(batch) & (batch.replica_gpus <= system.num_devices)
    return {key: degrees[usable] for key, degrees in tried.items()}


def pools(
    base: Deployment, degrees: dict[str, Array], mode: str, constants: Constants
) -> "pd.DataFrame":
    """Every layout at every batch that its cache holds. Counts and rates are one replica's."""
    import pandas as pd

    task, frames = base.task, []
    given = task.model_fields_set
    options = [[getattr(task, key)] if key in given else [False, True] for key in SWITCHES]
    for values in product(*options):
        switches = dict(zip(SWITCHES, values, strict=True))
        optional = any(on and key not in given for key, on in switches.items())
        rows = (degrees["ep"] > 1) | (not optional)
        if rows.any():
            chosen = {key: each[rows, None] for key, each in degrees.items()}
            frames.append(pd.DataFrame(_pool(base, {**chosen, **switches}, mode, constants)))
    return pd.concat(frames, ignore_index=True)


def _pool(
    base: Deployment, keys: dict[str, Any], mode: str, constants: Constants
) -> dict[str, Array]:
    each_layout = replace(base, task=with_arrays(base.task, {**keys, "mode": mode}))
    batch = keys["dp"] * (_PROMPTS if mode == "prefill" else _RUNNING)
    loaded = with_arrays(each_layout.task, {"batch": batch * each_layout.replicas})
    pool = Serving(base.model, base.system, loaded, CostModel(), constants)
    found = pool.columns() if mode == "concurrency" else pool_figures(pool)
    found.setdefault("requests_per_s", found["samples_per_s"] / each_layout.replicas)
    table = {
        **keys,
        "gpus": each_layout.replica_gpus,
        "replicas": each_layout.replicas,
        "batch": batch,
    }
    table |= {
        x: found[x]
        for x in ("ttft_ms", "tpot_ms", "kv_transfer_ms", "requests_per_s")
        if x in found
    }
    held = np.logical_and(found["fits"], pool.state.admitted >= pool.state.offered)
    usable, *cells = np.broadcast_arrays(held, *table.values())
    return {key: each[usable] for key, each in zip(table, cells, strict=True)}


def together(pool: "pd.DataFrame") -> "pd.DataFrame":
    """Replicas that each run both phases."""
    totals = {key: pool[key] * pool["replicas"] for key in ("gpus", "batch", "requests_per_s")}
    return pool.assign(pools="together", **totals)


def separate(
    prefill: "pd.DataFrame", decode: "pd.DataFrame", gpus: int, ttft_ms: float
) -> "pd.DataFrame":
    """A prefill pool beside a decode pool, with the GPUs split so that their rates match."""
    prefill = prefill.assign(own_ms=prefill["ttft_ms"] + prefill["kv_transfer_ms"])
    timely = prefill[prefill["own_ms"] <= ttft_ms] if (prefill["own_ms"] <= ttft_ms).any() else None
    rows = set(prefill.groupby("gpus")["own_ms"].idxmin())
    rows |= set() if timely is None else set(timely.groupby("gpus")["requests_per_s"].idxmax())
    senders = prefill.loc[sorted(rows)].add_prefix("prefill_")
    fronts = (pareto(each, "tpot_ms", "requests_per_s") for _, each in decode.groupby("gpus"))
    receivers = decode.loc[[row for front in fronts for row in front.index]]
    pairs = receivers.merge(senders, how="cross")
    pairs = pairs[pairs["gpus"] + pairs["prefill_gpus"] <= gpus]

    sizes = pairs[["prefill_gpus", "gpus"]].to_numpy(float).T
    rates = pairs[["prefill_requests_per_s", "requests_per_s"]].to_numpy(float).T
    counts = split_gpus(sizes, rates, gpus)
    transfer_ms = pairs[["kv_transfer_ms", "prefill_kv_transfer_ms"]].max(axis=1)
    return pairs.assign(
        pools="separate",
        prefill_replicas=counts[0],
        replicas=counts[1],
        prefill_batch=pairs["prefill_batch"] * counts[0],
        batch=pairs["batch"] * counts[1],
        gpus=(counts * sizes).sum(axis=0),
        requests_per_s=(counts * rates).min(axis=0),
        kv_transfer_ms=transfer_ms,
        ttft_ms=pairs["prefill_ttft_ms"] + transfer_ms,
    )
