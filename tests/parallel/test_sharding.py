import random

import numpy as np
import pytest

from perfmodel.errors import ConfigError
from perfmodel.parallel import ShardingType, get_shard_endpoints, shard_param
from perfmodel.parallel.sharding import largest_shard

OUTER, INNER = ShardingType.OUTER_DIMENSION, ShardingType.INNER_DIMENSION


def test_28_heads_over_8_ranks():
    assert get_shard_endpoints(28 * 128, 4, 8, 128) == (2048, 2432)
    assert largest_shard(28, np.array([4, 8, 32])).tolist() == [7, 4, 1]


def test_shards_are_numpys_uneven_split():
    rng = random.Random(0)
    for _ in range(200):
        chunks, shards, chunk = rng.randint(1, 40), rng.randint(1, 12), rng.choice([1, 32])
        sizes = [chunk * len(part) for part in np.array_split(np.arange(chunks), shards)]
        found = [get_shard_endpoints(chunks * chunk, rank, shards, chunk) for rank in range(shards)]
        assert found == [(sum(sizes[:rank]), sum(sizes[: rank + 1])) for rank in range(shards)]


def test_the_axis_that_is_cut():
    weight = np.arange(2 * 64 * 96).reshape(2, 64, 96)
    assert np.array_equal(shard_param(weight, OUTER, 1, 2), weight[:, 32:])
    assert np.array_equal(shard_param(weight, INNER, 1, 2), weight[..., 64:])
    bias = weight[:, 0]
    assert np.array_equal(shard_param(bias, OUTER, 0, 2, bias_dims=2), bias[:, :64])


def test_each_part_of_a_fused_matrix_is_cut():
    assert shard_param(np.arange(12), OUTER, 1, 2, 3, 2).tolist() == [2, 3, 6, 7, 10, 11]


def test_nothing_to_cut():
    weight = np.ones((3, 5))
    assert shard_param(None, OUTER, 0, 2) is None
    assert shard_param(weight, INNER, 0, 1) is weight


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((OUTER, 2, 2), "shard_rank = 2"),
        ((INNER, 0, 2), "granularity = 32 must divide dim_size = 48"),
        ((OUTER, 0, 2, 3), "num_concatenated_matrices = 3"),
        (("outer", 0, 2), "shard_mode"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ConfigError, match=message):
        shard_param(np.ones((64, 48)), *arguments)
