"""The unstated switches that would move an answer."""

import pytest

import perfmodel as pm
from perfmodel.report.summary import facts

NODE = {"gpu": "h100-sxm", "num_devices": 8}
TRAINING = {"seq_len": 4096, "global_batch": 16, "tp": 2, "zero": 1}
SERVING = {"input_len": 8192, "output_len": 512}


@pytest.mark.parametrize(
    ("model", "task", "expected"),
    [
        ("llama3-8b", TRAINING, "recompute"),
        ("mixtral-8x7b", {"type": "inference", "global_batch": 8, "ep": 8}, "routing"),
        ("llama3-8b", SERVING | {"batch": 256}, "kv_cache"),
    ],
)
def test_each_change_is_what_stating_the_key_gives(model, task, expected):
    result = pm.simulate(model, NODE, task)
    assert expected in [each.key for each in result.assumptions]
    for key, assumed, other, change in result.assumptions:
        same, changed = (pm.simulate(model, NODE, task | {key: x}) for x in (assumed, other))
        assert same.samples_per_s == pytest.approx(result.samples_per_s)
        assert result.samples_per_s / changed.samples_per_s - 1 == pytest.approx(change)
        assert abs(change) > 0.05
        assert key not in [each.key for each in same.assumptions]


def test_reports_name_them_and_the_dict_does_not():
    result = pm.simulate("llama3-8b", NODE, TRAINING)
    assert "assumptions" not in result.to_dict() | vars(result)
    assert "recompute=none (full: +" in facts(result)["Assumed"]
    assert "Assumed" in result._repr_html_()


def test_a_replay_is_judged_by_its_capacity():
    replay = pm.simulate("llama3-8b", NODE, SERVING | {"request_rate": 1, "num_requests": 20})
    queued = pm.simulate("llama3-8b", NODE, SERVING | {"mode": "offline"})
    assert replay.assumptions == queued.assumptions != []


def test_madmax_assumes_nothing():
    result = pm.simulate("dlrm_a", "zionex_128", "dlrm_train", cost_model="madmax")
    assert result.assumptions == []
    assert "Assumed" not in facts(result)
