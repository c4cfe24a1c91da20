"""What `make calibrate` must end with."""

from perfmodel.constants import priors, shipped, source_counts
from perfmodel.validation.fitting import at_bounds


def test_no_constant_was_driven_to_a_bound():
    assert at_bounds(shipped().values) == []
    assert at_bounds({"training.matmul": priors()["training.matmul"].high}) == ["training.matmul"]


def test_a_constant_of_language_models_runs_moves_only_on_two_sources():
    moved = [
        name
        for name, prior in priors().items()
        if prior.set in ("training", "serving", "memory") and shipped()(name) != prior.value
    ]
    assert len(moved) > 50
    assert [name for name in moved if source_counts()[name] < 2] == []
