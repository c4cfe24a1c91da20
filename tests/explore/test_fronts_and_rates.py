import numpy as np
import pandas as pd
import pytest

import perfmodel as pm


@pytest.mark.parametrize("columns", ["a", "ab", "abc", "abcd"])
def test_the_front_is_the_rows_that_none_beats(columns):
    table = pd.DataFrame(np.random.default_rng(1).integers(0, 9, (80, 4)), columns=list("abcd"))
    costs = table[list(columns)].to_numpy() * ([1] * (len(columns) - 1) + [-1])
    unbeaten = {
        tuple(row) for row in costs if not any((r <= row).all() and (r < row).any() for r in costs)
    }
    front = pm.pareto(table, minimize=list(columns[:-1]), maximize=columns[-1])
    assert sorted(map(tuple, costs[front.index])) == sorted(unbeaten)


def test_rows_that_do_not_fit_or_lack_a_value_are_not_on_the_front():
    table = pd.DataFrame({"time": [1, 2, 3, np.nan], "cost": [1, 3, 2, 0]})
    table["fits"] = [False, True, True, True]
    assert pm.pareto(table, ["time", "cost"]).index.tolist() == [1, 2]
    assert pm.pareto(table[:1], ["time", "cost"]).empty
    with pytest.raises(pm.ConfigError, match="did you mean 'time'"):
        pm.pareto(table, "tme")


def test_flat_rates_account_for_the_whole_step():
    """With no latency, scaling every rate scales the step, so the elasticities add up to 1."""
    table = pm.sensitivity("dlrm_a", "zionex_128", "dlrm_train", factor=1.001)
    assert table.elasticity.sum() == pytest.approx(1, abs=1e-3)


def test_one_node_does_not_feel_the_network():
    task = {"global_batch": 8, "seq_len": 4096, "tp": 8}
    table = pm.sensitivity("llama3-8b", "h100-8", task, factor=2).set_index("resource")
    assert table.elasticity["scale_out"] == 0 < table.elasticity["scale_up"]
    system = {"gpu": {"base": "h100-sxm", "hbm_gbytes_per_s": 6700}, "num_devices": 8}
    doubled = pm.simulate("llama3-8b", system, task)
    assert table.faster_s["memory_bandwidth"] == pytest.approx(doubled.step_time_s)


def test_decoding_is_bound_by_memory():
    task = {"type": "inference", "mode": "decode", "batch": 1, "tp": 4}
    table = pm.sensitivity("llama3-70b", "h100-8", task).set_index("resource")
    assert table.elasticity.idxmax() == "memory_bandwidth"
