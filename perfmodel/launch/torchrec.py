"""A plan of tables, as the constraints of TorchRec's planner."""

from itertools import groupby

from perfmodel.arrays import scalar
from perfmodel.launch.flags import LaunchFlags
from perfmodel.results.result import Result
from perfmodel.results.table_plan import Shard

_SHARDINGS = {"replicated": "data_parallel", "grid": "grid_shard"}
_KERNELS = {"hbm": "fused", "cached": "fused_uvm_caching", "host": "fused_uvm"}
_HEADER = """from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.distributed.types import CacheParams

constraints = {"""


def torchrec(result: Result) -> LaunchFlags:
    launch, task = LaunchFlags(), result.details.task
    launch.refuse("a model without sparse tables", not (shards := result.details.table_plan()))
    held = next((work.tables for work in result.details.workload.blocks if work.tables), None)
    ratio = 0.0
    if held and held.cache_bytes:
        ratio = task.cache_ratio or min(scalar(held.cache_bytes / held.host_weight_bytes), 1)
    firsts = (next(own) for _, own in groupby(shards, lambda shard: shard.table))
    launch.document = "\n".join([_HEADER, *(_constraint(each, ratio) for each in firsts), "}"])
    launch.notes.append("give them to EmbeddingShardingPlanner, which then picks the ranks")
    if task.exchange_dtype:
        launch.notes.append(f"set QCommsConfig's two precisions to {task.exchange_dtype.upper()}")
    if task.sharding_group_size:
        launch.notes.append(
            f"use DMPCollection with sharding_group_size={task.sharding_group_size}"
        )
    return launch


def _constraint(shard: Shard, cache_ratio: float) -> str:
    kernel = "dense" if shard.sharding == "replicated" else _KERNELS[shard.tier]
    keys = {
        "sharding_types": repr([_SHARDINGS.get(shard.sharding, shard.sharding)]),
        "compute_kernels": repr([kernel]),
        "pooling_factors": repr([float(shard.pooling)]),
    }
    if shard.sharding in ("column_wise", "grid"):
        keys["min_partition"] = str(round(shard.columns))
    if shard.tier == "cached":
        keys["cache_params"] = f"CacheParams(load_factor={cache_ratio:.3g})"
    return f"    {shard.table!r}: ParameterConstraints({', '.join(map('='.join, keys.items()))}),"
