"""Choose a router and a host tier, for a load whose requests share prefixes.

Layouts are sized with the likeliest choice. Every other is then replayed on the best deployment,
and those that also hold there are searched in their turn.
"""

from collections.abc import Callable
from itertools import product

from perfmodel.arrays import scalar
from perfmodel.explore.serve.targets import LATENCIES, Targets
from perfmodel.explore.serve.trials import Row, Trial
from perfmodel.systems.cluster import USUAL_HOST_GIB, System
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.replay.cached import CachedServing
from perfmodel.tasks.serving.replay.routers import ROUTERS

CHOICE_KEYS = ("router", "kv_offload_gib")
_TIER_SHARE = 0.5  # of a host's memory. The rest is left to the engine, and to loading weights
_SAME_RATE = 1.02  # a choice must gain more than this, unless it does without the tier


def likeliest(task: ServingTask, system: System, replica_gpus: int) -> Row:
    """Return the choice that usually serves most. A key that the task gives is kept."""
    host_gib = scalar(system.host_memory_gib or USUAL_HOST_GIB)
    choice = {
        "router": "sticky" if task.turns > 1 else "cache_aware",
        "kv_offload_gib": float(int(_TIER_SHARE * host_gib * replica_gpus)),
    }
    if task.kv_offload_ratio:
        choice["kv_offload_gib"] = 0.0
    if not task.prefix_caching:
        choice = {"router": "least_loaded", "kv_offload_gib": 0.0}
    return choice | {key: getattr(task, key) for key in task.model_fields_set & choice.keys()}


def compared(
    best: Row,
    task: ServingTask,
    targets: Targets,
    replayed: Callable[[Row], CachedServing],
    searched: Callable[[Row], Trial],
) -> tuple[Row, list[Row]]:
    """Return the best row under any choice, and how each choice does in the place of `best`'s."""
    routers = [best["router"]] if "router" in task.model_fields_set else [best["router"], *ROUTERS]
    tiers = [best["kv_offload_gib"], *[0.0] * ("kv_offload_gib" not in task.model_fields_set)]
    winner, table = best, list[Row]()
    for choice in product(dict.fromkeys(routers), dict.fromkeys(tiers)):
        row = best | dict(zip(CHOICE_KEYS, choice, strict=True))
        replay = replayed(row)
        if replay.caches == 1 and row["router"] != best["router"]:
            continue
        figures = replay.measure(replay.play())  # a longer sample would only miss by more
        if holds := targets.excess(figures) <= 1 or row == best:
            figures = replay.measured
        shown = {name: figures[name] for name in ("cache_hit_rate", "host_hit_rate", *LATENCIES)}
        shown["requests_per_s"] = figures["samples_per_s"]
        if row != best and (holds := holds and _keeps_up(shown, table[0])):
            other = searched(row)
            if holds := all(other.passes) and _keeps_up(other.row, best):
                winner = other.row if _beats(other.row, winner) else winner
        table.append({key: row[key] for key in ("gpus", *CHOICE_KEYS)} | shown | {"holds": holds})
    return winner, table


def _keeps_up(row: Row, other: Row) -> bool:
    """Fewer GPUs take longer to finish a load that ends, and that is no fault."""
    fewer = "gpus" in row and row["gpus"] < other["gpus"]
    return bool(fewer or row["requests_per_s"] * _SAME_RATE >= other["requests_per_s"])


def _beats(row: Row, other: Row) -> bool:
    if row["gpus"] != other["gpus"]:
        return bool(row["gpus"] < other["gpus"])
    needed = 1 / _SAME_RATE if row["kv_offload_gib"] < other["kv_offload_gib"] else _SAME_RATE
    return bool(row["requests_per_s"] > needed * other["requests_per_s"])
