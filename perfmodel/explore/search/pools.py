"""Deployments in closed form: pools of like replicas, alone or paired for prefill and decode."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import Array, integer
from perfmodel.config import with_arrays
from perfmodel.constants import Constants
from perfmodel.costs.base import CostModel
from perfmodel.explore.batch import broken
from perfmodel.explore.pareto import pareto
from perfmodel.explore.search.targets import Targets
from perfmodel.lowering.constraints import enforce
from perfmodel.tasks.serving.constraints import rules
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.disaggregated import (
    pool_figures,
    queue_wait_ms,
    split_gpus,
    usable_rate,
)
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS, candidates, legal
from perfmodel.tasks.serving.metrics import Serving

if TYPE_CHECKING:
    import pandas as pd

SWITCHES = ("enable_microbatch", "enable_eplb")
POOL_KEYS = (*LAYOUT_KEYS, *SWITCHES, "replicas", "batch")

# Requests on each attention rank: a step of 9% at most, up to 2048.
_RUNNING = np.unique(np.round(2 ** (np.arange(89) / 8))).astype(int)
_PROMPTS = 2 ** np.arange(8)


@dataclass(eq=False)
class Pools:
    """Every legal layout on one system, at every batch that its cache holds. In the tables of
    `both`, `prefill` and `decode`, counts and rates are one replica's."""

    base: Deployment
    constants: Constants
    targets: Targets
    refused: set[str] = field(default_factory=set)  # why layouts that fit were left out

    @cached_property
    def _degrees(self) -> dict[str, Array]:
        """Those that the task gives are kept."""
        base, system, task = self.base, self.base.system, self.base.task
        tried = candidates(base.model, integer(system.num_devices), integer(system.node_size))
        for key in task.model_fields_set.intersection(LAYOUT_KEYS):
            tried[key] = np.full_like(tried[key], getattr(task, key))
        tried = dict(zip(tried, np.unique(np.stack(list(tried.values())), axis=1), strict=True))
        batch = replace(base, task=with_arrays(task, tried))
        if not (usable := legal(batch) & (batch.replica_gpus <= system.num_devices)).any():
            enforce(rules(base))  # the degrees that were given are at fault
        return {key: degrees[usable] for key, degrees in tried.items()}

    @cached_property
    def both(self) -> "pd.DataFrame":
        return self._table("concurrency")

    @cached_property
    def prefill(self) -> "pd.DataFrame":
        return self._table("prefill")

    @cached_property
    def decode(self) -> "pd.DataFrame":
        return self._table("decode")

    def _table(self, mode: str) -> "pd.DataFrame":
        import pandas as pd

        task, frames = self.base.task, []
        given = task.model_fields_set
        options = [[getattr(task, key)] if key in given else [False, True] for key in SWITCHES]
        for values in product(*options):
            switches = dict(zip(SWITCHES, values, strict=True))
            optional = any(on and key not in given for key, on in switches.items())
            if (rows := (self._degrees["ep"] > 1) | (not optional)).any():
                chosen = {key: each[rows, None] for key, each in self._degrees.items()}
                frames.append(pd.DataFrame(self._priced({**chosen, **switches}, mode)))
        return pd.concat(frames, ignore_index=True)

    def _priced(self, keys: dict[str, Any], mode: str) -> dict[str, Array]:
        base = self.base
        layouts = replace(base, task=with_arrays(base.task, {**keys, "mode": mode}))
        batch = keys["dp"] * (_PROMPTS if mode == "prefill" else _RUNNING)
        loaded = with_arrays(layouts.task, {"batch": batch * layouts.replicas})
        pool = Serving(base.model, base.system, loaded, CostModel(), self.constants)
        found = pool.columns() if mode == "concurrency" else pool_figures(pool)
        found.setdefault("requests_per_s", found["samples_per_s"] / layouts.replicas)
        table = {**keys, "gpus": layouts.replica_gpus, "replicas": layouts.replicas, "batch": batch}
        figures = ("ttft_ms", "tpot_ms", "kv_transfer_ms", "requests_per_s")
        table |= {name: found[name] for name in figures if name in found}
        # Requests that arrive at random are `batch` in flight on average, give or take its root.
        swings = mode != "prefill" and bool(self.targets.limits("ttft"))
        needed = batch + swings * np.sqrt(batch - 1)
        held = pool.state.cache.max_requests * keys["dp"] >= needed
        held = held & np.logical_and(found["fits"], pool.state.admitted >= pool.state.offered)
        launchable, faults = broken(pool.launch_rules(base.task.model_fields_set))
        self.refused.update(reason for reason, where in faults if np.any(where & held))
        held = held & launchable
        usable, *cells = np.broadcast_arrays(held, *table.values())
        return {key: each[usable] for key, each in zip(table, cells, strict=True)}

    def filling(self) -> "pd.DataFrame":
        """Deployments that fill the system, with counts and rates over all its GPUs."""
        import pandas as pd

        pool = self.both
        totals = {key: pool[key] * pool["replicas"] for key in ("gpus", "batch", "requests_per_s")}
        tables = [pool.assign(pools="together", **totals)]
        tables += [self._separate()] if len(self.prefill) and len(self.decode) else []
        return pd.concat(tables, ignore_index=True)

    def senders(self) -> "pd.DataFrame":
        """Prefill replicas, with the rate that leaves their queue the headroom that TTFT needs."""
        pool, spread = self.prefill, self.base.task.length_spread
        own_ms = pool["ttft_ms"] + pool["kv_transfer_ms"]
        spare_ms = (self.targets.least_ms("ttft") - own_ms).to_numpy()
        usable = usable_rate(pool["requests_per_s"].to_numpy(), spare_ms, spread)
        return pool.assign(own_ms=own_ms, timely=spare_ms > 0, usable_per_s=usable)

    def _separate(self) -> "pd.DataFrame":
        """A prefill pool beside a decode pool, with the GPUs split so that their rates match."""
        prefill, decode, gpus = self.senders(), self.decode, integer(self.base.system.num_devices)
        rows = set(prefill.groupby("gpus")["own_ms"].idxmin())
        rows |= set(prefill[prefill["timely"]].groupby("gpus")["usable_per_s"].idxmax())
        fronts = (pareto(each, "tpot_ms", "requests_per_s") for _, each in decode.groupby("gpus"))
        receivers = decode.loc[[row for front in fronts for row in front.index]]
        pairs = receivers.merge(prefill.loc[sorted(rows)].add_prefix("prefill_"), how="cross")
        pairs = pairs[pairs["gpus"] + pairs["prefill_gpus"] <= gpus]

        sizes = pairs[["prefill_gpus", "gpus"]].to_numpy(float).T
        rates = pairs[["prefill_usable_per_s", "requests_per_s"]].to_numpy(float).T
        counts = split_gpus(sizes, rates, gpus)
        rate, most = (counts * rates).min(axis=0), pairs["prefill_requests_per_s"].to_numpy()
        wait_ms = queue_wait_ms(most, rate / counts[0], self.base.task.length_spread)
        transfer_ms = pairs[["kv_transfer_ms", "prefill_kv_transfer_ms"]].max(axis=1)
        return pairs.assign(
            pools="separate",
            prefill_replicas=counts[0],
            replicas=counts[1],
            prefill_batch=pairs["prefill_batch"] * counts[0],
            batch=pairs["batch"] * counts[1],
            gpus=(counts * sizes).sum(axis=0),
            prefill_gpus=counts[0] * sizes[0],
            requests_per_s=rate,
            kv_transfer_ms=transfer_ms,
            ttft_ms=pairs["prefill_ttft_ms"] + transfer_ms + wait_ms,
        )
