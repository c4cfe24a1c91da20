"""What `serve` returns for a language model: its tables, and the configs of each row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from perfmodel.arrays import integer
from perfmodel.config import Config
from perfmodel.display import Displayed
from perfmodel.errors import ConfigError
from perfmodel.explore.serve.sizing import choice_keys, deployment_keys, layout_keys, resized
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.phases.pools import split
from perfmodel.tasks.serving.config import CONVERSATION_KEYS
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.replay.pools import steady_task

if TYPE_CHECKING:
    import pandas as pd

Row: TypeAlias = "Mapping[str, Any] | pd.Series"
PoolName: TypeAlias = Literal["prefill", "decode"]


@dataclass(frozen=True, eq=False)
class ServingPlan(Displayed):
    """Each table has a row for a deployment. `pools` is "together" or "separate"; in separate
    pools the plain layout columns are the decode pool's, beside `prefill_tp` and the like."""

    best: "pd.DataFrame"  # that meet the targets, the best first; a row for each layout
    front: "pd.DataFrame"  # throughput against speed per user within the TTFT target, by `pools`
    nearest_miss: "pd.DataFrame"  # one row if something fits but nothing meets the targets
    limit: str  # why nothing does; empty if something does
    ttft_ms: float | None
    tpot_ms: float | None
    warnings: list[str]
    _bases: dict[str, Deployment] = field(repr=False)  # by the `system` column
    ttft_p99_ms: float | None = None
    tpot_p99_ms: float | None = None
    request_rate: float | None = None  # if given, `best` is by GPUs or cost and not by throughput
    caching: "pd.DataFrame | None" = None  # each router and host tier, on each system's best layout
    hourly: "pd.DataFrame | None" = None  # the best row's GPUs for each hour of a long trace
    _prefill_keys: Mapping[str, Any] = field(default_factory=dict, repr=False)
    _mean_turn: Mapping[str, Any] = field(default_factory=dict, repr=False)  # in closed form

    def system(self, row: Row, pool: PoolName | None = None) -> System:
        """Return the system of one row. For a rate, it has as many GPUs as the row needs."""
        system = self._base(row).system
        system = resized(system, int(row["gpus"])) if self.request_rate else system
        return (prefill_system(system, self._prefill_keys) if pool == "prefill" else None) or system

    def task(self, row: Row, pool: PoolName | None = None) -> dict[str, Any]:
        """Return the task of one row, for `simulate` on its `system`.

        Of separate pools, `pool` gives one alone, whose replicas then fill the system.
        """
        base, cells = self._base(row), dict(row)
        if pool is not None and (row["pools"] != "separate" or pool not in ("prefill", "decode")):
            raise ConfigError(
                f"pool = {pool!r}: only separate pools have a 'prefill' and a 'decode' task; this "
                f"deployment's pools are {row['pools']}"
            )
        given = {"type": "inference", **base.task.given()}
        if pool is None and (row["pools"] == "separate" or "ttft_p99_ms" in cells):
            rate = {} if self.request_rate and "ttft_p99_ms" in cells else _rate(row)
            own = self._prefill_keys if row["pools"] == "separate" else {}
            own = {key: x.given() if isinstance(x, Config) else x for key, x in own.items()}
            return {**given, **deployment_keys(cells), **own, "mode": "rate", **rate}
        prefix = "prefill_" * (pool == "prefill")
        keys = {k.removeprefix(prefix): x for k, x in layout_keys(cells, prefix).items() if x}
        steady = steady_task(base.task, **keys)
        filled = Deployment(base.model, self.system(row, pool), steady).replicas
        batch = max(int(row[f"{prefix}batch"] // row[f"{prefix}replicas"]), 1) * integer(filled)
        alone = ("router", "kv_offload_gib", *CONVERSATION_KEYS) if pool else ()
        given = given | choice_keys(cells) | dict(self._mean_turn if pool else {})
        given = {k: x for k, x in given.items() if k not in ("request_rate", "arrivals", *alone)}
        return {**given, **keys, "mode": pool or "concurrency", "batch": batch}

    def _base(self, row: Row) -> Deployment:
        return self._bases[row["system"]] if "system" in row else next(iter(self._bases.values()))


def _rate(row: Row) -> dict[str, float]:
    return {"request_rate": float(row["requests_per_s"])}


def prefill_system(system: System, keys: Mapping[str, Any]) -> System | None:
    """Return a system of the same size, with a prefill pool's own GPU and price."""
    if not keys:
        return None
    own = keys.get("prefill_gpu"), keys.get("prefill_price_per_gpu_hour")
    return load_system(
        split(system, ("prefill", "decode"), system.num_devices, *own)[0].system.given()
    )
