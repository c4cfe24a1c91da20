"""DeepSpeed inference's sharding: uneven shards of whole, aligned chunks."""

from enum import Enum

import numpy as np

from perfmodel.arrays import Array, Num, ceil
from perfmodel.config import MAX_COUNT
from perfmodel.errors import ConfigError
from perfmodel.parallel.checks import check_divides, index, whole


class ShardingType(Enum):
    OUTER_DIMENSION = 0  # the output features
    INNER_DIMENSION = 1  # the input features


def largest_shard(units: Num, shards: Num) -> Num:
    """The most whole units, such as heads, that any shard holds. It sets time and memory."""
    return ceil(units / shards)


def get_shard_endpoints(
    dim_size: int, shard_rank: int, num_shards: int, granularity: int = 32
) -> tuple[int, int]:
    """A shard's start and end. The lowest ranks take one each of the chunks that are left over."""
    size, chunk = whole("dim_size", dim_size, most=MAX_COUNT), whole("granularity", granularity)
    shards = whole("num_shards", num_shards)
    rank = index("shard_rank", shard_rank, "num_shards", shards)
    check_divides("granularity", chunk, "dim_size", size)
    chunks = size // chunk
    most = int(largest_shard(chunks, shards))
    full_shards = chunks - (most - 1) * shards

    def start(shard: int) -> int:
        return chunk * (shard * (most - 1) + min(shard, full_shards))

    return start(rank), start(rank + 1)


def shard_param(
    param: Array | None,
    shard_mode: ShardingType,
    shard_rank: int,
    num_shards: int,
    num_concatenated_matrices: int = 1,
    granularity: int = 32,
    bias_dims: int = 1,
) -> Array | None:
    """One rank's slice of a weight ([experts,] out, in) or of a bias with `bias_dims` axes.

    Each part of a fused matrix is cut separately, and the cuts are joined again.
    """
    index("shard_rank", shard_rank, "num_shards", whole("num_shards", num_shards))
    if not isinstance(shard_mode, ShardingType):
        raise ConfigError(
            f"shard_mode = {shard_mode!r}: must be ShardingType.OUTER_DIMENSION or INNER_DIMENSION"
        )
    if param is None or num_shards == 1:
        return param
    if np.ndim(param) < whole("bias_dims", bias_dims):
        raise ConfigError(
            f"param has shape {np.shape(param)}; it needs at least bias_dims = {bias_dims} axes"
        )
    outer = shard_mode is ShardingType.OUTER_DIMENSION
    axis = -2 if outer and np.ndim(param) > bias_dims else -1
    parts, size = (
        whole("num_concatenated_matrices", num_concatenated_matrices),
        np.shape(param)[axis],
    )
    check_divides("num_concatenated_matrices", parts, "the size of the cut axis", size)
    start, end = get_shard_endpoints(size // parts, shard_rank, num_shards, granularity)
    kept = np.add.outer(np.arange(0, size, size // parts), np.arange(start, end))
    return np.take(param, kept.ravel(), axis=axis)
