import random

import numpy as np
import pytest

from perfmodel.errors import ConfigError
from perfmodel.parallel import RankGenerator, get_world
from perfmodel.parallel.ranks import grid_axes, parse_order


def test_reference_cases(cases):
    for case in cases("rank_groups"):
        groups = RankGenerator(**case["given"]).get_ranks(case["token"], case["independent_ep"])
        assert groups == case["expected"], case["given"]


def test_groups_are_slices_of_a_reshaped_array():
    rng = random.Random(0)
    for _ in range(100):
        order = rng.sample(["tp", "cp", "dp", "pp"], 4)
        sizes = {name: rng.randint(1, 4) for name in order}
        varied = rng.sample(order, rng.randint(1, 4))
        shape = [sizes[name] for name in reversed(order)]
        grid = np.arange(np.prod(shape)).reshape(shape)
        moved = np.moveaxis(grid, [3 - order.index(name) for name in varied], range(len(varied)))
        slices = moved.reshape(np.prod([sizes[name] for name in varied]), -1).T
        generator = RankGenerator(ep=1, order="-".join(order), **sizes)
        assert generator.get_ranks("-".join(varied)) == sorted(np.sort(slices).tolist())


def test_the_expert_grid_is_the_dense_one_when_etp_is_tp():
    given = {"tp": 2, "ep": 4, "dp": 8, "pp": 2, "cp": 1}
    assert RankGenerator.for_experts(**given) == RankGenerator(**given)


def test_experts_fold_over_tensor_and_context_ranks():
    grid = RankGenerator.for_experts(tp=2, ep=4, dp=2, pp=2, cp=2, etp=1)
    assert grid.get_ranks("ep", True)[:2] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert grid.get_ranks("dp", True)[0] == [0, 4]
    assert grid.get_ranks("pp", True)[0] == [0, 8]
    with pytest.raises(ConfigError, match="different pipeline groups"):
        RankGenerator.for_experts(2, 4, 2, 2, 2, etp=1, order="tp-cp-pp-ep-dp")


def test_strides_of_arrays():
    sizes = {"tp": np.array([[1], [2]]), "dp": np.array([3, 4]), "pp": 2}
    axes = grid_axes(sizes, parse_order("tp-cp-ep-dp-pp"))
    assert axes["pp"].stride.tolist() == [[3, 4], [6, 8]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ep": 3}, "ep = 3 must divide dp = 8"),
        ({"order": "ep-tp-dp-pp"}, "stand beside"),
        ({"order": "tp-ep-dp"}, "leaves out pp = 4"),
        ({"order": "tp-tp-ep-dp-pp"}, "twice"),
        ({"order": "tp-ep-dp-xx"}, "'xx' is not an axis"),
        ({"tp": 0}, "tp = 0"),
        ({"tp": 2**20}, "tp x cp x dp x pp"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ConfigError, match=message):
        RankGenerator(**{"tp": 2, "ep": 8, "dp": 8, "pp": 4, "cp": 1} | changes)


def test_ep_needs_its_own_axis():
    with pytest.raises(ConfigError, match="independent_ep"):
        RankGenerator(2, 8, 8, 4, 1).get_ranks("ep")


def test_world():
    world = get_world(13, 32, 8, worker=2, workers_per_device=4)
    assert world == (1, 4, 13, 32, 5, 8, 54, 128, 22, 32, 2, 4)


@pytest.mark.parametrize("arguments", [(32, 32, 8), (-1, 32, 8), (0, 12, 8), (0, 8, 8, 4, 4)])
def test_a_place_outside_the_world(arguments):
    with pytest.raises(ConfigError):
        get_world(*arguments)
