"""Layouts that are too close to call, and the one that is preferred among them."""

import json
import math
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.constants import priors, shipped

SYSTEM = {"gpu": "h100-sxm", "num_devices": 64, "price_per_gpu_hour": 2}
TRAINING = {"seq_len": 8192, "global_batch": 128}
SERVING = {"input_len": 512, "output_len": 64}
WORSE = {
    name: shipped()(name) * math.exp(2 * prior.sigma)
    for name, prior in priors().items()
    if name.replace("_", ".").endswith(("site.network", "site.host"))
}


@pytest.mark.parametrize("by", ["time", "cost", "energy"])
def test_the_preferred_layout_is_the_quickest_close_one_at_a_worse_site(by):
    table = pm.search("llama3-70b", SYSTEM, TRAINING, by=by, top=100)
    ranked = table["energy_per_step_j" if by == "energy" else "step_time_s"]
    close = table[table["too_close_to_call"]]
    assert ranked.is_monotonic_increasing
    assert list(close.index) == list(table["stressed_step_time_s"].dropna().index)
    assert 1 < len(close) <= 64
    chance = table["chance_better"].dropna()
    assert chance[0] == 0.5
    unsure = (chance > 0.2) | (ranked[chance.index] <= 1.03 * ranked[0])
    assert list(close.index) == list(chance.index[unsure])
    assert (close["stressed_step_time_s"] > close["step_time_s"]).all()
    (chosen,) = table[table["preferred"]].itertuples()
    assert chosen.stressed_step_time_s == pytest.approx(close["stressed_step_time_s"].min())
    for name, row in (("task", 0), ("preferred", chosen.Index)):
        for column, site in (("step_time_s", None), ("stressed_step_time_s", WORSE)):
            alone = pm.simulate("llama3-70b", SYSTEM, table.attrs[name], calibration=site)
            assert table[column][row] == pytest.approx(alone.step_time_s)


def test_a_layouts_chance_is_that_of_its_result():
    table = pm.search("llama3-8b", SYSTEM, TRAINING | {"pp": 1, "cp": 1, "zero": 1}, top=10)
    last = table.dropna(subset="chance_better").iloc[-1]
    first = table.attrs["task"]
    keys = {key: last[key] for key in first if key in table and key not in TRAINING}
    results = (pm.simulate("llama3-8b", SYSTEM, task) for task in (first | keys, first))
    assert last["chance_better"] < 0.5
    assert last["chance_better"] == pytest.approx(pm.chance_better(*results), abs=0.05)


@pytest.mark.parametrize("load", [{"batch": 64}, {"request_rate": 2, "num_requests": 30}])
def test_serving_layouts_are_stressed_too(load):
    system = {"gpu": "h100-sxm", "num_devices": 2}
    table = pm.search("llama3-8b", system, SERVING | load)
    alone = pm.simulate("llama3-8b", system, table.attrs["preferred"], calibration=WORSE)
    stressed_s = table["stressed_step_time_s"][table["preferred"]].item()
    assert stressed_s == pytest.approx(alone.step_time_s)


def test_nothing_is_preferred_where_nothing_is_kept():
    table = pm.search("llama3-8b", SYSTEM, TRAINING | {"pp": 1}, where="step_time_s < 1e-6")
    assert table["preferred"].empty
    assert "preferred" not in table.attrs


def test_the_command_saves_the_first_unless_asked_for_the_preferred(cli):
    Path("system.json").write_text(json.dumps(SYSTEM))
    job = "search", "-m", "llama3-70b", "-s", "system.json", "--set", f"task={json.dumps(TRAINING)}"
    job += "--set", "task.tp=4", "--set", "task.cp=1"
    found = cli(*job, "--save", "first.json", "--json").json
    shown = cli(*job, "--save", "preferred.json", "--preferred").out
    assert json.loads(Path("first.json").read_text()) == found["task"]
    assert json.loads(Path("preferred.json").read_text()) == found["preferred"]
    assert found["layouts"][-1]["stressed_step_time_s"] is None
    assert "too close to call" in shown
    assert ("as the first, but" in shown) == (found["task"] != found["preferred"])
    assert "--preferred has no effect" in cli(*job, "--top", 1, "--preferred").err
