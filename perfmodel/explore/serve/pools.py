"""Price deployments in closed form: pools of like replicas, alone or paired for prefill and decode.

Every legal layout is priced at every batch of a ladder, in a few passes through the engine.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from perfmodel.arrays import integer
from perfmodel.config import with_arrays
from perfmodel.constants import Constants
from perfmodel.costs.base import CostModel
from perfmodel.explore.batch import blocks, broken
from perfmodel.explore.search.candidates import (
    Table,
    TooManyCandidatesError,
    joined,
    length,
    taken,
)
from perfmodel.explore.search.progress import Meter
from perfmodel.explore.serve.pairs import separate
from perfmodel.explore.serve.targets import Targets
from perfmodel.lowering.constraints import enforce
from perfmodel.systems.cluster import System
from perfmodel.tasks.serving.constraints import rules
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.disaggregated import pool_figures
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS, candidates, legal
from perfmodel.tasks.serving.metrics import Serving

MAX_LAYOUTS = 2000  # of a replica, on one system
SWITCHES = ("enable_microbatch", "enable_eplb")
POOL_KEYS = (*LAYOUT_KEYS, *SWITCHES, "replicas", "replica_gpus", "batch")

# Requests on each attention rank: a step of 9% at most, up to 2048.
_RUNNING = np.unique(np.round(2 ** (np.arange(89) / 8))).astype(int)
_PROMPTS = 2 ** np.arange(8)
_BATCH_LAYOUTS = 256  # each at all of those batches


@dataclass(eq=False)
class Pools:
    """Every legal layout on one system, at every batch that its cache holds. In the tables of
    `both`, `prefill` and `decode`, counts and rates are one replica's."""

    base: Deployment
    constants: Constants
    targets: Targets
    meter: Meter = field(default_factory=Meter)  # of its `passes`
    refused: set[str] = field(default_factory=set)  # why layouts that fit were left out
    under_rate: bool = False  # whether `both` is to be run under a rate, as separate pools are
    prefill_system: System | None = None  # that of a prefill pool with a GPU or a price of its own

    @cached_property
    def _degrees(self) -> Table:
        """The legal degrees of a replica. A degree that the task gives is not varied."""
        base, system, task = self.base, self.base.system, self.base.task
        tried = candidates(base.model, integer(system.num_devices), integer(system.node_size))
        for key in task.model_fields_set.intersection(LAYOUT_KEYS):
            tried[key] = np.full_like(tried[key], getattr(task, key))
        tried = dict(zip(tried, np.unique(np.stack(list(tried.values())), axis=1), strict=True))
        batch = replace(base, task=with_arrays(task, tried))
        if not (usable := legal(batch) & (batch.replica_gpus <= system.num_devices)).any():
            enforce(rules(base))  # the degrees that were given are at fault
        if (count := int(usable.sum())) > MAX_LAYOUTS:
            raise TooManyCandidatesError(
                f"serve: {system.num_devices:,} GPUs have {count:,} layouts of a replica, past "
                f"{MAX_LAYOUTS:,}; give one of tp, dp, ep and pp, such as pp 1"
            )
        return taken(tried, usable)

    @cached_property
    def _batches(self) -> list[dict[str, Any]]:
        """The keys of each pass. Of the switches, only `enable_microbatch` changes the operations
        of a step, and so needs passes of its own."""
        task, degrees, passes = self.base.task, self._degrees, []
        given = task.model_fields_set
        options = [[getattr(task, key)] if key in given else [False, True] for key in SWITCHES]
        for microbatch in options[0]:
            tables = []
            for eplb in options[1]:
                switches = zip(SWITCHES, (microbatch, eplb), strict=True)
                optional = any(on and key not in given for key, on in switches)
                rows = degrees | {"enable_eplb": np.full(length(degrees), eplb)}
                tables.append(taken(rows, (degrees["ep"] > 1) | (not optional)))
            rows = joined(tables)
            for (cut,) in blocks([length(rows)], _BATCH_LAYOUTS):
                keys = {key: column[cut, None] for key, column in rows.items()}
                passes.append(keys | {"enable_microbatch": microbatch})
        return passes

    @property
    def passes(self) -> int:
        """The passes through the engine that the three tables take."""
        return 3 * len(self._batches)

    @cached_property
    def both(self) -> Table:
        return self._table("concurrency")

    @cached_property
    def prefill(self) -> Table:
        if self.prefill_system is None:
            return self._table("prefill")
        own = replace(self.base, system=self.prefill_system)
        return replace(self, base=own, prefill_system=None).prefill

    @cached_property
    def decode(self) -> Table:
        return self._table("decode")

    def _table(self, mode: str) -> Table:
        return joined([self._priced(keys, mode) for keys in self._batches])

    def _priced(self, keys: dict[str, Any], mode: str) -> Table:
        """Return one pass's rows that fit in memory and that the engine can launch."""
        base = self.base
        layouts = replace(base, task=with_arrays(base.task, {**keys, "mode": mode}))
        batch = keys["dp"] * (_PROMPTS if mode == "prefill" else _RUNNING)
        loaded = with_arrays(layouts.task, {"batch": batch * layouts.replicas})
        pool = Serving(base.model, base.system, loaded, CostModel(), self.constants)
        traffic = pool.traffic() if mode == "concurrency" else pool_figures(pool)
        traffic.setdefault("requests_per_s", traffic["samples_per_s"] / layouts.replicas)
        table = {**keys, "gpus": layouts.replica_gpus, "replicas": layouts.replicas, "batch": batch}
        table["replica_gpus"] = layouts.replica_gpus
        figures = ("ttft_ms", "tpot_ms", "kv_transfer_ms", "requests_per_s")
        table |= {name: traffic[name] for name in figures if name in traffic}
        # Requests that arrive at random are `batch` in flight on average, give or take its root.
        swings = mode != "prefill" and bool(self.targets.limits("ttft"))
        needed = batch + swings * np.sqrt(batch - 1)
        held = pool.state.cache.max_requests * keys["dp"] >= needed
        held = held & np.logical_and(traffic["fits"], pool.state.admitted >= pool.state.offered)
        if mode == "decode" or (mode == "concurrency" and self.under_rate):
            held = held & (batch <= layouts.profiled_seqs * keys["dp"])  # no batch lifts the cap
        launchable, faults = broken(pool.launch_rules())
        self.refused.update(reason for reason, where in faults if np.any(where & held))
        held = held & launchable
        usable, *cells = np.broadcast_arrays(held, *table.values())
        self.meter.add()
        return {key: column[usable] for key, column in zip(table, cells, strict=True)}

    def filling(self, grows: bool) -> Table:
        """Return the deployments that fill the system, with counts and rates over all its GPUs. A
        column that only separate pools have is NaN for the others."""
        pool, base = self.both, self.base
        totals = {key: pool[key] * pool["replicas"] for key in ("gpus", "batch", "requests_per_s")}
        together = pool | totals | {"separate": np.zeros(length(pool), bool)}
        if not (length(self.prefill) and length(self.decode)):
            return together
        gpus, spread = integer(base.system.num_devices), base.task.length_spread
        pairs = separate(self.prefill, self.decode, gpus, self.targets, spread, grows)
        pairs["separate"] = np.ones(length(pairs), bool)
        return joined([dict.fromkeys(pairs, np.full(length(pool), np.nan)) | together, pairs])
