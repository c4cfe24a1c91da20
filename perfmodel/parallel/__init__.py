"""Which rank holds what, and who talks to whom."""

from perfmodel.parallel.dist_config import DistConfig, TPMode
from perfmodel.parallel.qos import ParallelCommDomain, Qos
from perfmodel.parallel.ranks import RankGenerator
from perfmodel.parallel.sharding import ShardingType, get_shard_endpoints, shard_param
from perfmodel.parallel.world import World, get_world

__all__ = [
    "DistConfig",
    "ParallelCommDomain",
    "Qos",
    "RankGenerator",
    "ShardingType",
    "TPMode",
    "World",
    "get_shard_endpoints",
    "get_world",
    "shard_param",
]
