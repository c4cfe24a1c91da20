"""Candidate deployments: pools of like replicas, alone or paired for prefill and decode."""

from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import Array, Num, maximum
from perfmodel.config import with_arrays
from perfmodel.constants import Constants
from perfmodel.explore.fronts import pareto
from perfmodel.operations import Axis, Collective, Group
from perfmodel.tasks.serving.cycle import Cycle
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.figures import columns
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS, candidates, legal

if TYPE_CHECKING:
    import pandas as pd

SWITCHES = ("enable_microbatch", "enable_eplb")
POOL_KEYS = (*LAYOUT_KEYS, *SWITCHES, "replicas", "batch")

# Requests on each attention rank: a step of 9% at most, up to 2048.
_RUNNING = np.unique(np.round(2 ** (np.arange(89) / 8))).astype(int)
_PROMPTS = 2 ** np.arange(8)
_BATCHES_AHEAD = 0.5  # a prompt arrives, on average, halfway through the batch before it


def layouts(base: Deployment) -> dict[str, Array]:
    """The legal degrees that the budget has room for. Those that the task gives are kept."""
    system, task = base.system, base.task
    tried = candidates(base.model, system.num_devices, int(system.node_size))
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
    placed = replace(base, task=with_arrays(base.task, {**keys, "mode": mode}))
    batch = keys["dp"] * (_PROMPTS if mode == "prefill" else _RUNNING)
    loaded = with_arrays(placed.task, {"batch": batch * placed.replicas})
    cycle = Cycle(replace(base, task=loaded), constants)
    found = columns(cycle)
    requests_per_s = found["samples_per_s"] / placed.replicas
    table = {**keys, "gpus": placed.replica_gpus, "replicas": placed.replicas, "batch": batch}
    table |= {key: found[key] for key in ("ttft_ms", "tpot_ms")}
    if mode != "concurrency":  # each attention rank's links carry one request's cache at a time
        transfer_s = _kv_transfer_s(cycle)
        requests_per_s = requests_per_s / maximum(requests_per_s * transfer_s / keys["dp"], 1)
        table["kv_transfer_ms"] = transfer_s * 1e3
    if mode == "prefill":
        front_ms = 1e3 * constants("serving.front_s")
        table["ttft_ms"] = found["ttft_ms"] * (1 + _BATCHES_AHEAD) + front_ms
    table["requests_per_s"] = requests_per_s
    held = np.logical_and(found["fits"], cycle.admitted >= cycle.offered)
    usable, *cells = np.broadcast_arrays(held, *table.values())
    return {key: each[usable] for key, each in zip(table, cells, strict=True)}


def _kv_transfer_s(cycle: Cycle) -> Num:
    """Each GPU moves its own share of a prompt's cache, to or from the other half of the ranks."""
    deployment = cycle.deployment
    size_bytes: Num = 0.0
    for stage in deployment.stages:
        share = cycle.budget.sequence_bytes(stage, deployment.task.input_len)
        size_bytes = maximum(size_bytes, share)
    half = max(deployment.system.num_devices // 2, 1)
    pairs = Group((Axis(2, half),), 2 * half)
    return cycle.pricing.time_s(Collective("kv transfer", "send_recv", "kv", pairs, size_bytes))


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
    counts = _split(sizes, rates, gpus)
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


def _split(sizes: Array, rates: Array, gpus: int) -> Array:
    """Replicas in each of two pools. In the best split, one of them is next to the count at which
    the rates would match, and the other has the GPUs that are left."""
    matched = gpus / (sizes / rates).sum(axis=0) / rates
    beside_first = (gpus - np.ceil(matched[0]) * sizes[0]) // sizes[1]
    seconds = np.stack([np.floor(matched[1]), np.ceil(matched[1]), beside_first])
    firsts = (gpus - np.clip(seconds, 1, (gpus - sizes[0]) // sizes[1]) * sizes[1]) // sizes[0]
    seconds = (gpus - firsts * sizes[0]) // sizes[1]
    best = np.minimum(firsts * rates[0], seconds * rates[1]).argmax(axis=0)
    return np.stack([np.choose(best, counts) for counts in (firsts, seconds)])
