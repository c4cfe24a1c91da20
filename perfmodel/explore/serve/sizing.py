"""Size deployments for their traffic. The closed form proposes layouts, and replays decide.

Without a rate, a system's GPUs are fixed, and each layout's load is lowered until it meets the
targets. With a rate, the load is fixed, and each layout gets the fewest replicas that meet them.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from perfmodel.arrays import integer, scalar
from perfmodel.errors import ConfigError
from perfmodel.explore.search.progress import Meter
from perfmodel.explore.serve.caching import compared, likeliest
from perfmodel.explore.serve.pools import POOL_KEYS, SWITCHES, Pools
from perfmodel.explore.serve.targets import LATENCIES
from perfmodel.explore.serve.trials import Row, Trial, confirmed, least
from perfmodel.lowering.constraints import enforce
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.serving.disaggregated import BATCHES_AHEAD, MOST_UTILISATION, usable_rate
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS
from perfmodel.tasks.serving.replay.cached import CachedServing
from perfmodel.tasks.serving.replay.conversations import Conversations, replay_class
from perfmodel.tasks.serving.replay.evaluation import ClosedFormServing, ReplayedServing
from perfmodel.tasks.serving.replay.pools import steady_task

if TYPE_CHECKING:
    import pandas as pd

_LAYOUT = [*LAYOUT_KEYS, *SWITCHES]
_HOPE = 1.05  # a replay may beat the closed form by this much
_TRIED = {"together": 4, "separate": 2}  # layouts, on each system
_MOST_HEADROOM = 8  # times the replicas that the load's peak asks for: past this, more won't help
_TAIL_WAITS = 5  # the 99th percentile of an exponential wait, over its mean
# The loads that are tried on a fixed system, as shares of the one that the closed form proposes.
_LOAD_SHARES = 0.97 ** np.arange(-7, 114)
_PROPOSED = 7  # the place of 1 among them
_FIRST_RATE = 11  # and of the rate that is tried first, where a queue needs headroom


def resized(system: System, gpus: int) -> System:
    return load_system({**system.given(), "num_devices": gpus})


def layout_keys(row: Mapping[Any, Any], prefix: str = "") -> Row:
    """Return a pool's task keys, from a row's cells."""
    keys: Row = {prefix + key: int(row[prefix + key]) for key in LAYOUT_KEYS}
    return keys | {prefix + key: bool(row[prefix + key]) for key in SWITCHES}


def replica_gpus(row: Mapping[Any, Any], prefix: str = "") -> int:
    return int(row[f"{prefix}replica_gpus"])


def _apart(row: Row) -> bool:
    return bool(row["pools"] == "separate")


def _prefixes(row: Row) -> list[str]:
    """Return those of each pool's columns, in the order that a request meets the pools."""
    return ["prefill_", ""] if _apart(row) else [""]


def choice_keys(row: Mapping[Any, Any]) -> Row:
    """Return a row's router and host tier, if it has been replayed with a prefix cache."""
    if not isinstance(row.get("router"), str):
        return {}
    return {"router": row["router"], "kv_offload_gib": float(row["kv_offload_gib"])}


def deployment_keys(row: Mapping[Any, Any]) -> Row:
    """Return the task keys of all of a row's pools."""
    keys = {key: value for key, value in layout_keys(row).items() if value} | choice_keys(row)
    if row["pools"] == "together":
        return keys
    return keys | {"prefill_gpus": int(row["prefill_gpus"])} | layout_keys(row, "prefill_")


@dataclass(eq=False)
class Sizing:
    """The search on one system. It returns each layout that it tried, as a row whose `excess` is
    at most 1 if it meets the targets."""

    pools: Pools
    load: ReplayedServing  # the task with its traffic, in no layout yet
    prefill_keys: Mapping[str, Any] = field(default_factory=dict)  # a separate pool's GPU and price
    window: tuple[slice, int] | None = None  # the rows of its trace to replay, and their lead-in

    def rows(self, proposed: "pd.DataFrame") -> list[Row]:
        """`proposed` has the closed form's deployments that fill the system, the best first."""
        rows: list[Row] = []
        for kind in _TRIED:
            if self.load.offered_rate:
                rows += self._grown(kind, required=not rows)
            else:
                rows += self._loaded(proposed, kind, _held_rates(rows))
        return rows

    def _evaluation(
        self, row: Row, system: System, **load: Any
    ) -> ClosedFormServing | ReplayedServing:
        keys = deployment_keys(row) | load | dict(self.prefill_keys if _apart(row) else {})
        task = self.load.given.model_copy(update=keys)
        kind = replay_class(task) if task.replayed else ClosedFormServing
        evaluation = kind(self.load.model, system, task, self.load.cost_model, self.load.constants)
        if self.window:
            cast(ReplayedServing, evaluation).narrow(*self.window)
        enforce(evaluation.rules())
        return evaluation

    # The router and the host tier.

    def _system(self, prefix: str) -> System:
        return (self.pools.prefill_system if prefix else None) or self.pools.base.system

    def _chosen(self, row: Row) -> Row:
        if not isinstance(self.load, CachedServing):
            return row
        prefix = _prefixes(row)[0]
        return row | likeliest(self.load.given, self._system(prefix), replica_gpus(row, prefix))

    def compared(self, best: Row) -> tuple[Row, list[Row]]:
        """Return the best deployment under any router and tier, and how each does on `best`."""
        return compared(best, self.load.given, self.pools.targets, self._replayed, self._searched)

    def _closed_loop(self, kind: str) -> bool:
        return kind == "together" and not self.pools.targets.has_tails

    def _replayed(self, row: Row) -> CachedServing:
        system, load = self.pools.base.system, {"batch": row["batch"]}
        if self.load.offered_rate:
            system, load = resized(system, row["gpus"]), {}
        elif not self._closed_loop(row["pools"]):
            load = {"mode": "rate", "request_rate": row["requests_per_s"]}
        return cast(CachedServing, self._evaluation(row, system, **load))

    def _searched(self, row: Row) -> Trial:
        if self.load.offered_rate:
            return self.fewest(row, self.replicas(row), self.replicas(row))
        return (self._largest_batch if self._closed_loop(row["pools"]) else self._highest_rate)(row)

    # Without a rate: the most that the system's GPUs serve.

    def _loaded(self, proposed: "pd.DataFrame", kind: str, rivals: list[float]) -> Iterator[Row]:
        """Try the likeliest layouts that could be shown, and as many again while the next could
        still be the best. `rivals` are the rates of the other kind's rows that hold.

        The best of a kind is always shown, unless there is no target: separate pools are then
        worth their replay only if they could win.
        """
        targets, held = self.pools.targets, list[float]()
        closed_loop = self._closed_loop(kind)
        tries = max(_TRIED[kind], targets.top if closed_loop else 0)
        likeliest_rows = proposed.take(np.flatnonzero(proposed["pools"] == kind)[: 2 * tries])
        for place, row in enumerate(cast(list[Row], likeliest_rows.to_dict("records"))):
            ahead = sum(rate >= row["requests_per_s"] for rate in held)
            others = sum(rate >= row["requests_per_s"] for rate in rivals)
            if ahead and (place >= tries or ahead + others >= targets.top):
                return
            if others and not targets.limits():
                return
            tried = self._searched(self._chosen(row)).row
            held += _held_rates([tried])
            yield tried

    def _largest_batch(self, row: Row) -> Trial:
        if not (self.pools.targets.limits() or self.load.given.replayed):
            return Trial(row, [True])  # it has `simulate`'s figures, and nothing to miss
        most = row["batch"] / row["replicas"]
        if self.load.given.converses:  # the closed form knows nothing of those that pause
            peak = cast(Conversations, self._evaluation(row, self.pools.base.system)).peak
            pausing = row["requests_per_s"] / row["replicas"] * self.load.given.think_time_s
            most = peak.conversations if peak else most + pausing
        on_replica = np.ceil(most * _LOAD_SHARES[_PROPOSED:] - 1e-9)
        batches = np.unique([*on_replica, 1])[::-1] * row["replicas"]

        def trial(places: list[int]) -> Trial:
            batch = int(batches[places[0] - 1])
            evaluation = self._evaluation(row, self.pools.base.system, batch=batch)
            return confirmed(row, evaluation, self.pools.targets)

        return least(trial, [1], [len(batches)])

    def _highest_rate(self, row: Row) -> Trial:
        rates = [float(f"{rate:.3g}") for rate in row["requests_per_s"] * _LOAD_SHARES]
        light = rates[-1]  # at which a cache keeps its hits
        priced = self._evaluation(row, self.pools.base.system, mode="rate", request_rate=light)
        replay = cast(ReplayedServing, priced)
        most = MOST_UTILISATION * replay.max_request_rate
        rates = [rate for rate in rates if rate <= most] or rates[-1:]

        def trial(places: list[int]) -> Trial:
            loaded = replay.under(request_rate=rates[places[0] - 1])
            outcome = confirmed(row, loaded, self.pools.targets)
            return Trial(outcome.row, [all(outcome.passes)])

        targets = self.pools.targets
        first = _FIRST_RATE if targets.limits("ttft") or targets.has_tails else _PROPOSED
        return least(trial, [max(first + len(rates) - len(_LOAD_SHARES), 1)], [len(rates)])

    # With a rate: the fewest replicas that serve it.

    def _grown(self, kind: str, required: bool) -> list[Row]:
        """Grow each layout for as long as it could match the best so far. If rows are `required`
        and none can be tried, raise the reason."""
        rows: list[Row] = []
        fewest_gpus, refusal = math.inf, None
        for pools in self._candidates(kind):
            if (spare := fewest_gpus - _gpus(pools, "fewest") - (kind == "separate")) < 0:
                continue
            starts = [int(pool["replicas"]) for pool in pools]
            growth = 1 if any(pool["hopeless"] for pool in pools) else _MOST_HEADROOM
            limits = [
                int(min(pool["replicas"] * growth, pool["fewest"] + np.floor(spare / pool["gpus"])))
                for pool in pools
            ]
            try:
                outcome = self.fewest(self._chosen(_joined(pools, kind)), starts, limits)
            except ConfigError as error:  # the fabric cannot have that size, or the replay is long
                refusal = error
                continue
            rows.append(outcome.row)
            if all(outcome.passes):
                fewest_gpus = min(fewest_gpus, outcome.row["gpus"])
            if len(rows) == _TRIED[kind] - self.load.given.converses:  # they take long to replay
                break
        if refusal and required and not rows:
            raise refusal
        return rows

    def fewest(self, row: Row, starts: list[int], limits: list[int]) -> Trial:
        """Return the trial of a row's layouts with the fewest replicas in each pool that hold."""

        @cache
        def trial(*replicas: int) -> Trial:
            sized = self.resized_row(row, list(replicas))
            system = resized(self.pools.base.system, sized["gpus"])
            return confirmed(sized, self._evaluation(sized, system), self.pools.targets)

        return least(lambda n: trial(*self.replicas(self.resized_row(row, n))), starts, limits)

    @staticmethod
    def replicas(row: Row) -> list[int]:
        return [int(row[f"{prefix}replicas"]) for prefix in _prefixes(row)]

    def resized_row(self, row: Row, replicas: list[int]) -> Row:
        """Return a row with so many replicas in each pool, and more if whole nodes have room."""
        sized = row | {"gpus": 0}
        for prefix, count in zip(_prefixes(row), replicas, strict=True):
            each = replica_gpus(row, prefix)
            node = integer(self._system(prefix).node_size) if self.pools.targets.whole_nodes else 1
            gpus = math.ceil(count * each / node) * node
            sized[f"{prefix}replicas"] = gpus // each
            if prefix:
                batch = row["prefill_batch"] // row["prefill_replicas"] * (gpus // each)
                sized |= {"prefill_gpus": gpus, "prefill_batch": batch}
            sized["gpus"] += gpus
        return sized

    def _candidates(self, kind: str) -> list[list[Row]]:
        """Return the pools of each candidate, the likeliest winner first."""
        if kind == "together":
            return [[pool] for pool in self._sized("both", "ttft", "tpot")]
        pairs = product(self._sized("prefill", "ttft")[:2], self._sized("decode", "tpot")[:2])
        return sorted(map(list, pairs), key=lambda pools: _gpus(pools, "replicas"))

    @cached_property
    def _longest(self) -> Pools:
        """The same layouts, with the prompt that is the tail of TTFT."""
        base = self.pools.base
        keys = {"input_len": self.load.tail_len, "length_spread": 0.0, "max_model_len": None}
        longest = replace(base, task=steady_task(base.task, **keys))
        return replace(self.pools, base=longest, meter=Meter(), refused=set())

    def _peak_rate(self, kinds: tuple[str, ...]) -> float:
        """Return the rate that a pool must serve to ride out bursts within its targets."""
        targets, tokens = self.pools.targets, scalar(self.pools.base.task.output_len)
        slack_ms = min(targets.least_ms(kind) * (tokens if kind == "tpot" else 1) for kind in kinds)
        return self.load.peak_rate(slack_ms / 1e3)

    def _sized(self, phases: str, *kinds: str) -> list[Row]:
        """Return each layout of a pool, with its `fewest` possible replicas and its likely number
        of `replicas`. If none can meet the targets even when idle, return the nearest alone."""
        import pandas as pd

        table, targets = pd.DataFrame(getattr(self.pools, phases)), self.pools.targets
        if table.empty:
            return []
        limits = [limit for kind in kinds for limit in targets.limits(kind).items()]
        unqueued = dict.fromkeys(LATENCIES, table["tpot_ms"])
        unqueued["ttft_ms"] = unqueued["ttft_p99_ms"] = _lone_ttft_ms(table, table)
        if "ttft_p99_ms" in dict(limits):
            longest = pd.DataFrame(getattr(self._longest, phases))
            unqueued["ttft_p99_ms"] = _lone_ttft_ms(longest, table)
        # Under a rate, arrivals wait about half as long as those of a closed loop.
        waits_ms = (table["ttft_ms"] - table.groupby(_LAYOUT)["ttft_ms"].transform("min")) / 2
        queued = {x: ms + waits_ms if x.startswith("ttft") else ms for x, ms in unqueued.items()}
        least_excess, likely_excess = (
            np.max([0 * waits_ms, *(times_ms[name] / ms for name, ms in limits)], axis=0)
            for times_ms in (unqueued, queued)
        )
        most = table["requests_per_s"].to_numpy()
        headroom = np.clip(likely_excess / np.maximum(least_excess, 1), 1, None) ** 4
        if phases == "prefill":  # its queue is M/G/1, whose tail is a few times its mean
            spares = [(ms - unqueued[x]) / (_TAIL_WAITS if "p99" in x else 1) for x, ms in limits]
            spare_ms = np.min([np.full_like(most, np.inf), *spares], axis=0)
            headroom = np.maximum(
                headroom, most / usable_rate(most, spare_ms, self.load.given.length_spread)
            )
        rate, bar = self.load.offered_rate or 0.0, max(_HOPE, least_excess.min())
        likely_rate = rate * headroom.clip(1 / MOST_UTILISATION, _MOST_HEADROOM)
        if bar <= _HOPE:
            likely_rate = np.maximum(likely_rate, self._peak_rate(kinds))
        counts = {"fewest": rate / most / _HOPE, "replicas": likely_rate / most}
        sizes = table.assign(**counts, hopeless=bar > _HOPE)[least_excess <= bar]
        sizes = sizes.groupby(_LAYOUT, as_index=False).min()
        sizes = sizes.assign(load=sizes.eval("replicas * gpus"), **np.ceil(sizes[list(counts)]))
        sizes = sizes.assign(whole=sizes.eval("replicas * gpus"))
        return cast(list[Row], sizes.sort_values(["whole", "pp", "load"]).to_dict("records"))


def _held_rates(rows: list[Row]) -> list[float]:
    return [row["requests_per_s"] for row in rows if row["excess"] <= 1]


def _lone_ttft_ms(priced: "pd.DataFrame", table: "pd.DataFrame") -> "pd.Series":
    """Return, for each row of `table`, its layout's TTFT with no step in progress to wait for."""
    lone_ms = (priced["ttft_ms"] - priced["tpot_ms"]).where(
        priced["tpot_ms"] > 0, priced["ttft_ms"] / (1 + BATCHES_AHEAD)
    )
    least_ms = lone_ms.groupby([priced[key] for key in _LAYOUT]).min().rename("lone_ms")
    return table.join(least_ms, on=_LAYOUT)["lone_ms"].fillna(0.0)


def _gpus(pools: list[Row], count: str) -> int:
    return sum(integer(pool["gpus"] * pool[count]) for pool in pools)


def _joined(pools: list[Row], kind: str) -> Row:
    """Return the row of a deployment with one replica in each of its pools."""
    ones = [{key: pool[key] for key in POOL_KEYS} | {"replicas": 1} for pool in pools]
    row = {f"prefill_{key}": value for pool in ones[:-1] for key, value in pool.items()}
    return row | ones[-1] | {"pools": kind}
