"""The tables of a serving plan: their columns, their order, and which rows they keep."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import Array, scalar
from perfmodel.explore.pareto import unbeaten
from perfmodel.explore.search.candidates import Table, length, taken
from perfmodel.explore.serve.caching import CHOICE_KEYS
from perfmodel.explore.serve.pools import POOL_KEYS, SWITCHES, Pools
from perfmodel.explore.serve.targets import Targets
from perfmodel.explore.serve.trials import Row
from perfmodel.results.bill import bill
from perfmodel.systems.cluster import System
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS

if TYPE_CHECKING:
    import pandas as pd

_PREFILL_COLUMNS = tuple(f"prefill_{key}" for key in (*POOL_KEYS, "gpus"))
_COLUMNS = ("pools", "gpus", *POOL_KEYS, *_PREFILL_COLUMNS, "kv_transfer_ms", "ttft_ms", "tpot_ms")
_UNDER_A_RATE = ("ttft_p99_ms", "tpot_p99_ms", "max_request_rate")
_PER_GPU, _PER_USER = _SPEEDS = "tokens_per_s_per_gpu", "tokens_per_s_per_user"
_RATES = ("requests_per_s", "output_tokens_per_s", *_SPEEDS)
_LATER_COLUMNS = (
    *(*CHOICE_KEYS, "cache_hit_rate"),
    *_UNDER_A_RATE,
    "excess",
    *_RATES,
    "dollars_per_million_tokens",
    "dollars_per_hour",
)


def proposals(system: str, pools: Pools, grows: bool) -> "pd.DataFrame":
    """Return the closed form's deployments that may be shown or tried, the best first."""
    table = _with_rates(pools.filling(grows), pools, grows)
    table["excess"] = pools.targets.mean_excess(table)
    table = taken(table, _worth_keeping(table, pools.targets))
    return _frame(table | {"pools": np.where(table["separate"], "separate", "together")}, system)


def tried(system: str, rows: list[Row], pools: Pools, grows: bool) -> "pd.DataFrame":
    """Return the rows that were replayed. Percentiles are shown only if all had a rate."""
    import pandas as pd

    hidden = () if grows or pools.targets.has_tails else _UNDER_A_RATE
    table = {str(x): cells.to_numpy() for x, cells in pd.DataFrame(rows).items() if x not in hidden}
    return _frame(_with_rates(table, pools, grows), system)


def ranked(table: "pd.DataFrame", by_cost: bool, one_load: bool = False) -> "pd.DataFrame":
    """Rows that all serve `one_load` go by what they take, however soon they finish it."""
    if one_load:
        taken_first = ["dollars_per_hour", "gpus"] if by_cost else ["gpus", "dollars_per_hour"]
        order = [name for name in (*taken_first, "tpot_ms", "ttft_ms") if name in table]
        return table.sort_values(order, kind="stable")
    order = ["dollars_per_million_tokens" if by_cost else _PER_GPU, "tpot_ms", "ttft_ms"]
    return table.sort_values(order, ascending=[by_cost, True, True], kind="stable")


def best_rows(table: "pd.DataFrame", top: int) -> "pd.DataFrame":
    """Return `top` rows. The best of each system, and then of each kind of pools, go in first."""
    table = table.drop_duplicates(["system", "pools", *LAYOUT_KEYS])
    groups = ["system", "pools"], ["pools"], ["system"]
    repeats = (table.duplicated(keys).to_numpy() for keys in groups)
    return table.iloc[np.sort(np.lexsort(tuple(repeats))[:top])]


def front_rows(table: "pd.DataFrame") -> "pd.DataFrame":
    """Return the rows that no other of their system and kind of pools beats on both speeds."""
    speeds = table[list(_SPEEDS)].to_numpy()
    groups: dict[tuple[str, str], list[int]] = {}
    for row, group in enumerate(zip(table["system"], table["pools"], strict=True)):
        groups.setdefault(group, []).append(row)
    return table.iloc[[rows[x] for rows in groups.values() for x in unbeaten(-speeds[rows])]]


def _worth_keeping(table: Table, targets: Targets) -> Array:
    """Return the rows that are on a front, each layout's best batch among the rows nearest to the
    targets, and the best of each kind of layout."""
    order = np.lexsort([table["ttft_ms"], table["tpot_ms"], -table[_PER_GPU]])
    separate, excess = table["separate"][order], table["excess"][order]
    degrees = [table[key][order] for key in LAYOUT_KEYS]
    near = np.flatnonzero(excess <= max(1, excess.min(initial=np.inf)))
    kept = np.zeros(len(order), bool)
    kept[near[_firsts([column[near] for column in (separate, *degrees)])]] = True
    kept[_firsts([separate, *(degree > 1 for degree in degrees[1:])])] = True
    speeds = np.stack([table[name][order] for name in _SPEEDS], axis=1)
    timely = table["ttft_ms"][order] <= targets.least_ms("ttft")
    for pools in (separate, ~separate):
        rows = np.flatnonzero(pools & timely if timely.any() else pools)
        kept[rows[unbeaten(-speeds[rows])]] = True
    return np.asarray(order[kept])


def _firsts(columns: Sequence[Array]) -> Array:
    """Return the first row with each combination of some whole numbers."""
    sizes = [int(column.max(initial=0)) + 1 for column in columns]
    codes = np.ravel_multi_index([column.astype(int) for column in columns], sizes)
    return np.asarray(np.unique(codes, return_index=True)[1])


def _with_rates(table: Table, pools: Pools, grows: bool) -> Table:
    """Add throughput and cost. GPUs that a budget leaves idle count against a deployment."""
    system, output_per_s = pools.base.system, table["requests_per_s"] * pools.base.task.output_len
    paid = table["gpus"] if grows else np.full(length(table), system.num_devices)
    table = table | {"output_tokens_per_s": output_per_s, _PER_GPU: output_per_s / paid}
    table[_PER_USER] = 1e3 / table["tpot_ms"]
    apart = table.get("prefill_gpus", 0 * paid).astype(float)
    if (hourly := dollars_per_hour(pools, paid, apart)) is not None:
        table["dollars_per_million_tokens"] = hourly / 3600 * 1e6 / output_per_s
        table["dollars_per_hour"] = hourly
    return table


def dollars_per_hour(pools: Pools, gpus: Array, prefill_gpus: Array) -> Array | None:
    """Return what so many GPUs cost; NaN where a prefill pool's have no price."""

    def price(system: System) -> float:
        hourly = bill(system).dollars_per_hour
        return np.nan if hourly is None else scalar(hourly / system.num_devices)

    if np.isnan(usual := price(pools.base.system)):
        return None
    extra = price(pools.prefill_system or pools.base.system) - usual
    return np.asarray(usual * gpus + np.where(prefill_gpus > 0, extra * prefill_gpus, 0))


def _frame(table: Table, system: str) -> "pd.DataFrame":
    """Return the table with its columns in order, each with its type."""
    import pandas as pd

    blank = np.full(length(table), np.nan)
    columns: dict[str, Any] = {name: table.get(name, blank) for name in _COLUMNS}
    columns |= {name: table[name] for name in _LATER_COLUMNS if name in table}
    columns |= {
        name: columns[name].astype(int) for name in ("gpus", "replicas", "replica_gpus", "batch")
    }
    for name in _PREFILL_COLUMNS:
        absent = np.isnan(values := columns[name].astype(float))
        values = np.where(absent, 0, values)
        columns[name] = (
            pd.arrays.BooleanArray(values > 0, absent)
            if name.endswith(SWITCHES)
            else pd.arrays.IntegerArray(values.astype(int), absent)
        )
    return pd.DataFrame(columns | {"system": system})
