import numpy as np
import pytest

from perfmodel.errors import ConfigError
from perfmodel.parallel import DistConfig, TPMode
from perfmodel.parallel.dist_config import resolve, rules


def test_reference_cases(cases):
    for case in cases("dist_config"):
        if case["expected"] is None:
            with pytest.raises(ConfigError):
                DistConfig(**case["given"])
            continue
        config = DistConfig(**case["given"])
        for key, expected in case["expected"].items():
            assert getattr(config, key) == (TPMode[expected] if "mode" in key else expected), case


def test_reference_cases_as_arrays(cases):
    batches = {}
    for case in cases("dist_config"):
        batches.setdefault(frozenset(case["given"]), []).append(case)
    for keys, batch in batches.items():
        given = {key: np.array([case["given"][key] for case in batch]) for key in keys}
        given = dict.fromkeys(("dp", "ep", "tp"), np.ones(len(batch))) | given
        degrees = resolve(**given)
        legal = np.all([rule.value % rule.divisor == 0 for rule in rules(given["dp"], degrees)], 0)
        assert legal.tolist() == [case["expected"] is not None for case in batch]
        for key, values in degrees._asdict().items():
            assert values[legal].tolist() == [c["expected"][key] for c in batch if c["expected"]]


def test_degree_and_mode_by_layer():
    config = DistConfig(dp=4, ep=8, tp=8)
    assert [config.get_tp_by_layer(layer) for layer in ("attn", "mlp", "moe", None)] == [
        (2, TPMode.DEFAULT),
        (8, TPMode.DP_TP),
        (1, TPMode.DEFAULT),
        (1, TPMode.DEFAULT),
    ]
    with pytest.raises(ConfigError, match="did you mean 'attn'"):
        config.get_tp_by_layer("atn")


def test_a_discarded_degree_is_reported():
    config = DistConfig(tp=8, mlp_tp=2)
    assert config.mlp_tp == 8
    assert "mlp_tp = 2 is discarded" in config.warnings[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dp": 0}, "dp = 0"),
        ({"tp": 2.5}, "tp = 2.5"),
        ({"dp": 2, "tp": 2, "dp_rank": 2}, "dp_rank = 2"),
        ({"dp": 3, "tp": 8}, "dp = 3 must divide world_size = 8; try dp 1, 2 or 4"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(ConfigError, match=message):
        DistConfig(**given)
