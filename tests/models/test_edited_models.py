"""A model that a script has edited is the same model to every function."""

import json
from dataclasses import replace

import pytest

import perfmodel as pm
from perfmodel.files import presets

JOB = "h100-8", {"global_batch": 8}


def shallower(model):
    return replace(model, blocks=tuple(replace(x, repeat=min(x.repeat, 16)) for x in model.blocks))


def with_other_config(model):
    model.config["num_hidden_layers"] = 16
    return model


@pytest.mark.parametrize("edit", [shallower, with_other_config])
def test_simulate_and_sweep_both_take_the_edit(edit):
    model = edit(pm.load_model("llama3-8b"))
    meant = pm.load_model({**pm.load_model("llama3-8b").config, "num_hidden_layers": 16})
    step_s = pm.simulate(meant, *JOB).step_time_s
    assert pm.simulate(model, *JOB).step_time_s == step_s
    assert pm.sweep(model, *JOB, {"task.zero": [0]})["step_time_s"][0] == pytest.approx(step_s)


def test_what_needs_its_keys_refuses_an_edited_model(tmp_path):
    model = shallower(pm.load_model("llama3-8b"))
    with pytest.raises(pm.ConfigError, match="was edited"):
        pm.sweep(model, *JOB, {"model.hidden_size": [2048]})
    with pytest.raises(pm.ConfigError, match="as it was loaded"):
        model.save(tmp_path / "model.json")
    with pytest.raises(pm.ConfigError, match="as it was loaded"):
        pm.load_task({"type": "finetune", "objective": "distill", "teacher": model})


def test_a_new_name_is_no_edit():
    model = pm.load_model(replace(pm.load_model("llama3-8b"), name="mine"))
    assert (model.config["name"], model.config["num_hidden_layers"]) == ("mine", 32)


def test_every_preset_may_be_edited():
    for name in presets("model"):
        assert not pm.load_model(replace(pm.load_model(name), max_positions=7)).config


def test_an_edit_to_one_load_of_a_preset_reaches_no_other():
    before_s = pm.simulate("llama3-8b", *JOB).step_time_s
    pm.load_model("llama3-8b").sample["seq_len"] = 128
    assert pm.simulate("llama3-8b", *JOB).step_time_s == before_s


def test_a_file_that_changes_is_read_again(tmp_path):
    keys, path = pm.load_model("llama3-8b").config, tmp_path / "model.json"
    for layers in (2, 3):
        path.write_text(json.dumps({**keys, "num_hidden_layers": layers}))
        assert sum(x.repeat * x.depth for x in pm.load_model(path).blocks) == layers


def test_an_edit_to_one_field_of_a_result_reaches_no_other():
    result = pm.simulate("llama3-8b", "h100-8", {"global_batch": 8, "tp": 2})
    result.domains.clear()
    assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s)
