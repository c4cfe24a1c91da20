"""Size a deployment for its traffic. The closed form proposes, and a replay decides."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np

from perfmodel.arrays import integer, scalar
from perfmodel.errors import ConfigError
from perfmodel.explore.search.pools import POOL_KEYS, SWITCHES, Pools
from perfmodel.explore.search.progress import Meter
from perfmodel.explore.search.targets import LATENCIES
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.case import Case
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.disaggregated import BATCHES_AHEAD, MOST_UTILISATION, usable_rate
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS
from perfmodel.tasks.serving.replay.evaluation import ReplayedServing
from perfmodel.tasks.serving.replay.pools import steady_task

if TYPE_CHECKING:
    import pandas as pd

Row: TypeAlias = dict[str, Any]

_LAYOUT = [*LAYOUT_KEYS, *SWITCHES]
_HOPE = 1.05  # a replay may beat the closed form by this much
_TRIED = {"together": 4, "separate": 2}  # layouts, on each system
_MOST_HEADROOM = 8  # times the replicas that the closed form asks for: past this, more won't help
_TAIL_WAITS = 5  # the 99th percentile of an exponential wait, over its mean
_RATE_STEP = 0.97
_FIGURES = (*LATENCIES, "max_request_rate", "kv_transfer_ms")


def resized(system: System, gpus: int) -> System:
    return load_system({**system.given(), "num_devices": gpus})


def layout_keys(row: Mapping[Any, Any], prefix: str = "") -> Row:
    """A pool's task keys, from a row's cells."""
    keys: Row = {prefix + key: int(row[prefix + key]) for key in LAYOUT_KEYS}
    return keys | {prefix + key: bool(row[prefix + key]) for key in SWITCHES}


def deployment_keys(row: Mapping[Any, Any]) -> Row:
    keys = {key: value for key, value in layout_keys(row).items() if value}
    if row["pools"] == "together":
        return keys
    return keys | {"prefill_gpus": int(row["prefill_gpus"])} | layout_keys(row, "prefill_")


class Trial(NamedTuple):
    row: Row
    passes: Sequence[bool]  # for each count that is searched


def least(trial: Callable[[list[int]], Trial], starts: list[int], limits: list[int]) -> Trial:
    """The trial at the least counts that pass, or else the last that failed. Each count has a
    verdict of its own, so all gallop and bisect in the same trials."""
    fails, passes = [0] * len(starts), [math.inf] * len(starts)
    counts, done = list(map(min, starts, limits)), {}
    while True:
        if (key := tuple(counts)) not in done:
            done[key] = trial(counts)
        found = done[key]
        for at, (count, passed) in enumerate(zip(key, found.passes, strict=True)):
            if passed:
                passes[at] = count
            elif count >= limits[at]:
                return found
            else:
                fails[at], passes[at] = count, passes[at] if passes[at] > count else math.inf
            stride = max(abs(count - starts[at]), math.ceil(count / 16))
            if passes[at] == math.inf:
                counts[at] = min(count + stride, limits[at])
            elif fails[at]:
                counts[at] = math.ceil((fails[at] + passes[at]) / 2)
            else:
                counts[at] = max(count - stride, 1)
        if tuple(counts) == key:
            return found


@dataclass(eq=False)
class Sizing:
    """On one system. `rows` gathers the deployments that were replayed, whether or not they met
    the targets."""

    pools: Pools
    task: ServingTask  # with its traffic
    rate: float | None
    tail_len: int  # the 99th percentile of its prompts
    rows: list[Row] = field(default_factory=list)

    def run(self, proposed: "pd.DataFrame") -> list[Row]:
        for kind, tries in _TRIED.items():
            if self.rate is None:
                self._fill(proposed[proposed["pools"] == kind].head(tries))
            else:
                self._grow(self._candidates(kind), kind)
        return self.rows

    def _replayed(self, row: Row, system: System, rate: float | None = None) -> Trial:
        """Prefill answers for TTFT and decode for TPOT; each must also keep up."""
        pools, targets = self.pools, self.pools.targets
        keys = deployment_keys(row) | ({"mode": "rate", "request_rate": rate} if rate else {})
        task = self.task.model_copy(update=keys)
        case = Case(pools.base.model, system, task, constants=pools.constants)
        replay = cast(ReplayedServing, case.checked())
        found, offered = replay.traffic(), rate or self.rate or 0.0
        room = 1.0 if targets.limits("ttft") else MOST_UTILISATION
        kinds = [""] if row["pools"] == "together" else ["ttft", "tpot"]
        excesses = [
            max(targets.excess(found, kind), offered / (room * most))
            for kind, most in zip(kinds, replay.pool_rates, strict=True)
        ]
        row = row | {name: scalar(found[name]) for name in _FIGURES if name in found}
        row |= {"batch": round(scalar(found["running_batch"])), "requests_per_s": offered}
        return Trial(row | {"excess": max(excesses)}, [each <= 1 for each in excesses])

    # Without a rate: the most that the system's GPUs serve.

    def _fill(self, proposed: "pd.DataFrame") -> None:
        for row in cast(list[Row], proposed.to_dict("records")):

            def trial(steps: list[int], row: Row = row) -> Trial:
                rate = row["requests_per_s"] * _RATE_STEP ** (steps[0] - 8)
                found = self._replayed(row, self.pools.base.system, float(f"{rate:.3g}"))
                return Trial(found.row, [all(found.passes)])

            self.rows.append(
                least(trial, [10], [round(math.log(1 / _MOST_HEADROOM, _RATE_STEP))]).row
            )

    # With one: the fewest replicas that serve it.

    def _candidates(self, kind: str) -> list[list[Row]]:
        """The pools of each, the likeliest winner first."""
        if kind == "together":
            return [[each] for each in self._sized("both", "ttft", "tpot")]
        pairs = product(self._sized("prefill", "ttft")[:2], self._sized("decode", "tpot")[:2])
        return sorted(map(list, pairs), key=lambda pools: _gpus(pools, "replicas"))

    @cached_property
    def _longest(self) -> Pools:
        """The same layouts, with the prompt that is the tail of TTFT."""
        base = self.pools.base
        keys = {"input_len": self.tail_len, "length_spread": 0.0, "max_model_len": None}
        longest = replace(base, task=steady_task(base.task, **keys))
        return replace(self.pools, base=longest, meter=Meter())

    def _sized(self, phases: str, *kinds: str) -> list[Row]:
        """Each layout with its `fewest` possible `replicas`, and its likely ones: their queue may
        need more. If none can meet the targets, the nearest alone."""
        import pandas as pd

        table, targets = pd.DataFrame(getattr(self.pools, phases)), self.pools.targets
        if table.empty:
            return []
        limits = [each for kind in kinds for each in targets.limits(kind).items()]
        alone = dict.fromkeys(LATENCIES, table["tpot_ms"])
        alone["ttft_ms"] = alone["ttft_p99_ms"] = _lone_ttft_ms(table, table)
        if "ttft_p99_ms" in dict(limits):
            alone["ttft_p99_ms"] = _lone_ttft_ms(
                pd.DataFrame(getattr(self._longest, phases)), table
            )
        # Under a rate, arrivals wait about half as long as those of a closed loop.
        waits_ms = (table["ttft_ms"] - table.groupby(_LAYOUT)["ttft_ms"].transform("min")) / 2
        loaded = {x: ms + waits_ms * x.startswith("ttft") for x, ms in alone.items()}
        hoped, likely = (
            np.max([0 * waits_ms, *(each[name] / ms for name, ms in limits)], axis=0)
            for each in (alone, loaded)
        )
        needed, bar = self.rate / table["requests_per_s"], max(_HOPE, hoped.min())
        headroom = np.clip(likely / np.maximum(hoped, 1), 1, None) ** 4
        if phases == "prefill":  # its queue is M/G/1, whose tail is a few times its mean
            most, spread = table["requests_per_s"].to_numpy(), self.task.length_spread
            spare_ms = [(ms - alone[x]) / (_TAIL_WAITS if "p99" in x else 1) for x, ms in limits]
            spare_ms = np.min([np.full_like(most, np.inf), *spare_ms], axis=0)
            headroom = np.maximum(headroom, most / usable_rate(most, spare_ms, spread))
        counts = {"fewest": needed / _HOPE, "replicas": needed * headroom.clip(1, _MOST_HEADROOM)}
        sizes = table.assign(**counts, hopeless=bar > _HOPE)[hoped <= bar]
        sizes = sizes.groupby(_LAYOUT, as_index=False).min()
        sizes = sizes.assign(load=sizes.eval("replicas * gpus"), **np.ceil(sizes[list(counts)]))
        sizes = sizes.assign(whole=sizes.eval("replicas * gpus"))
        return cast(list[Row], sizes.sort_values(["whole", "pp", "load"]).to_dict("records"))

    def _grow(self, candidates: list[list[Row]], kind: str) -> None:
        """A layout is grown only for as long as it could match the best so far."""
        best, tries = math.inf, _TRIED[kind]
        for pools in candidates:
            if (spare := best - _gpus(pools, "fewest") - (kind == "separate")) < 0:
                continue
            starts = [int(pool["replicas"]) for pool in pools]
            growth = 1 if any(pool["hopeless"] for pool in pools) else _MOST_HEADROOM
            limits = [
                int(min(x["replicas"] * growth, x["fewest"] + np.floor(spare / x["gpus"])))
                for x in pools
            ]

            def trial(counts: list[int], pools: list[Row] = pools) -> Trial:
                row: Row = {**_joined(pools, counts), "pools": kind}
                return self._replayed(row, resized(self.pools.base.system, row["gpus"]))

            try:
                found = least(trial, starts, limits)
            except ConfigError:  # the fabric cannot have that size, or the replay is too long
                if not self.rows and pools is candidates[-1]:
                    raise
                continue
            self.rows.append(found.row)
            best = min(best, found.row["gpus"]) if all(found.passes) else best
            if not (tries := tries - 1):
                return


def _lone_ttft_ms(priced: "pd.DataFrame", table: "pd.DataFrame") -> "pd.Series":
    """For each row of `table`, its layout's TTFT with no step in progress to wait for."""
    lone_ms = (priced["ttft_ms"] - priced["tpot_ms"]).where(
        priced["tpot_ms"] > 0, priced["ttft_ms"] / (1 + BATCHES_AHEAD)
    )
    least_ms = lone_ms.groupby([priced[key] for key in _LAYOUT]).min().rename("lone_ms")
    return table.join(least_ms, on=_LAYOUT)["lone_ms"].fillna(0.0)


def _gpus(pools: list[Row], count: str) -> int:
    return sum(integer(pool["gpus"] * pool[count]) for pool in pools)


def _joined(pools: list[Row], counts: list[int]) -> Row:
    """A deployment's row, from its pools' and their replicas."""
    sized = [
        {key: pool[key] for key in POOL_KEYS} | {"replicas": n, "gpus": n * int(pool["gpus"])}
        for pool, n in zip(pools, counts, strict=True)
    ]
    row = {f"prefill_{key}": value for pool in sized[:-1] for key, value in pool.items()}
    row |= {"prefill_batch": row["prefill_batch"] * counts[0]} if row else {}
    return row | sized[-1] | {"gpus": sum(pool["gpus"] for pool in sized)}
