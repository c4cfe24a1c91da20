"""Size a deployment for its traffic. The closed form proposes, and a replay decides."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np

from perfmodel.arrays import integer, scalar
from perfmodel.errors import ConfigError
from perfmodel.explore.search.pools import POOL_KEYS, SWITCHES, Pools
from perfmodel.explore.search.targets import LATENCIES
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.case import Case
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.disaggregated import MOST_UTILISATION
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS
from perfmodel.tasks.serving.lengths import longest_over_mean
from perfmodel.tasks.serving.replay.evaluation import ReplayedServing

if TYPE_CHECKING:
    import pandas as pd

Row: TypeAlias = dict[str, Any]

_LAYOUT = [*LAYOUT_KEYS, *SWITCHES]
_HOPE = 1.05  # a replay may beat the closed form by this much
_TRIED = {"together": 8, "separate": 3}  # layouts, on each system
_MOST_HEADROOM = 16  # times the replicas that the closed form asks for: past this, more won't help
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
    rows: list[Row] = field(default_factory=list)

    def run(self, proposed: "pd.DataFrame") -> list[Row]:
        for kind, tries in _TRIED.items():
            if self.rate is None:
                self._fill(proposed[proposed["pools"] == kind].head(tries // 2))
            else:
                self._grow(sorted(self._candidates(kind), key=_hoped_gpus)[:tries], kind)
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

    def _candidates(self, kind: str) -> Iterator[list[Row]]:
        """The pools of each, with as few replicas as the closed form allows."""
        pools = self.pools
        if kind == "together":
            yield from ([each] for each in self._fewest(pools.both, "ttft", "tpot"))
        elif len(pools.prefill) and len(pools.decode):
            senders = self._fewest(pools.senders().eval("requests_per_s = usable_per_s"), "ttft")
            receivers = self._fewest(pools.decode, "tpot")
            yield from ([x, y] for x in senders[:2] for y in receivers[:2])

    def _fewest(self, table: "pd.DataFrame", *kinds: str) -> list[Row]:
        """Each layout at its best batch. If none can meet the targets, the nearest alone."""
        targets, task = self.pools.targets, self.pools.base.task
        alone_ms = table.groupby(_LAYOUT)["ttft_ms"].transform("min")
        # Of uniform lengths the longest are the tail; of others, about three quarters of that.
        longest = longest_over_mean(task.length_spread) ** 0.75 if targets.ttft_p99_ms else 1
        figures = {"ttft_ms": alone_ms / 1.5, "ttft_p99_ms": alone_ms / 1.5 * longest}
        figures |= dict.fromkeys(("tpot_ms", "tpot_p99_ms"), table["tpot_ms"] / _HOPE)
        limits = [each for kind in kinds for each in targets.limits(kind).items()]
        excess = np.max([0 * alone_ms, *(figures[name] / ms for name, ms in limits)], axis=0)
        table = table[excess <= max(1, excess.min(initial=np.inf))]
        table = table.loc[table.groupby(_LAYOUT)["requests_per_s"].idxmax()]
        needed = cast(float, self.rate) / table["requests_per_s"]
        table = table.assign(replicas=np.ceil(needed / _HOPE), load=needed * table["gpus"])
        rows = cast(list[Row], table.sort_values("load").to_dict("records"))
        return sorted(rows, key=lambda row: _hoped_gpus([row]))

    def _grow(self, candidates: list[list[Row]], kind: str) -> None:
        """A layout is grown only for as long as it could match the best so far."""
        best = math.inf
        for pools in candidates:
            starts = [int(pool["replicas"]) for pool in pools]
            if (spare := best - _hoped_gpus(pools) - (kind == "separate")) < 0:
                return
            limits = [
                int(min(count * _MOST_HEADROOM, count + np.floor(spare / pool["gpus"])))
                for count, pool in zip(starts, pools, strict=True)
            ]

            def trial(counts: list[int], pools: list[Row] = pools) -> Trial:
                row = _joined(pools, counts) | {"pools": kind}
                return self._replayed(row, resized(self.pools.base.system, row["gpus"]))

            try:
                found = least(trial, starts if best == math.inf else limits, limits)
            except ConfigError:  # the fabric cannot have that size, or the replay is too long
                if not self.rows and pools is candidates[-1]:
                    raise
                continue
            self.rows.append(found.row)
            best = min(best, found.row["gpus"]) if all(found.passes) else best


def _hoped_gpus(pools: list[Row]) -> int:
    return sum(integer(pool["gpus"] * pool["replicas"]) for pool in pools)


def _joined(pools: list[Row], counts: list[int]) -> Row:
    """A deployment's row, from its pools' and their replicas."""
    sized = [
        {key: pool[key] for key in POOL_KEYS} | {"replicas": n, "gpus": n * int(pool["gpus"])}
        for pool, n in zip(pools, counts, strict=True)
    ]
    row = {f"prefill_{key}": value for pool in sized[:-1] for key, value in pool.items()}
    row |= {"prefill_batch": row["prefill_batch"] * counts[0]} if row else {}
    return row | sized[-1] | {"gpus": sum(pool["gpus"] for pool in sized)}
