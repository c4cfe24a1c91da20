import json
import pickle
import re
from xml.etree import ElementTree

import pandas as pd
import pytest
from PIL import Image

import perfmodel as pm
from perfmodel.files import presets
from perfmodel.redaction import publishable
from perfmodel.tasks.provenance import of_result, published

JOB = "gpt2", "h100-8", {"global_batch": 16, "seq_len": 256}
TOKEN = "hf_" + "Ab1" * 10


def again(made, **task):
    keys = {key: made.get(key) for key in ("cost_model", "calibration")}
    return pm.simulate(made["model"], made["system"], made["task"] | task, **keys)


@pytest.mark.parametrize("task", presets("task"))
def test_provenance_gives_the_same_prediction(task):
    model, system = re.match(r"For (\S+) on ([^\s:]+):", pm.load_task(task).note).groups()
    result = pm.simulate(model, system, task)
    made = json.loads(json.dumps(of_result(result), allow_nan=False))
    assert made["version"] == pm.__version__
    assert again(made).step_time_s == result.step_time_s


def test_no_key_that_matters_is_left_out_of_a_checkpoints_config(shared):
    folders = (shared / "reference" / name for name in ("hf", "zoo"))
    files = [path for folder in folders for path in folder.rglob("*.json")]
    loaded = 0
    for path in files:
        try:
            model = pm.load_model(path)
        except pm.ConfigError:
            continue
        copy = pm.load_model(published(model))
        assert (copy.layers, copy.checkpoint) == (model.layers, model.checkpoint), path
        assert copy.params == model.params
        loaded += 1
    assert loaded > 40


def test_a_calibration_is_recorded_by_what_it_changes():
    name = next(x for x in pm.load_calibration().values if x.startswith("serving.queue"))
    value = pm.load_calibration().values[name] * 0.99
    made = of_result(pm.simulate(*JOB, calibration={name: value}))
    assert made["calibration"] == {"format": 1, "constants": {name: value}}
    assert "calibration" not in of_result(pm.simulate(*JOB))


def test_secrets_notes_and_folders_are_left_out(tmp_path):
    (lengths := tmp_path / "jane doe" / "lengths.csv").parent.mkdir()
    lengths.write_text("length\n100\n200\n")
    model = {"model_type": "llama", "num_hidden_layers": 2, "_name_or_path": "/home/jane/ckpt"}
    model |= {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 1024}
    model |= {"vocab_size": 1000, "token": TOKEN, "tracker": {"login": "jane:hunter2"}}
    task = JOB[2] | {"lengths": str(lengths), "note": "jane's", "name": f"run {TOKEN}"}
    made = of_result(pm.simulate(model, "h100-8", task))
    assert made["task"]["lengths"] == "lengths.csv"
    assert not re.search(f"jane|hunter2|{TOKEN}|{tmp_path.name}", json.dumps(made))


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("/home/jane/a.csv has 3 requests/s", "a.csv has 3 requests/s"),
        ("system=/Users/Jane Doe/cfg/x.json task.tp=2", "system=x.json task.tp=2"),
        (r"in C:\Users\jane\x.json", "in x.json"),
        ("'~/runs/x.json' and ../jane/y.json", "'x.json' and y.json"),
        *((x, x) for x in ("meta-llama/Llama-3-8B", "tokens/s/GPU", "1 / 2 / 3", "$/M tok, $/h")),
        ("./assets/hf/tokenizer", "./assets/hf/tokenizer"),
    ],
)
def test_folders_are_told_from_other_slashes(text, left):
    assert publishable(text) == left


def test_parquet_files_carry_it(tmp_path):
    pm.sweep_to_file(*JOB, {"task.tp": [1, 2]}, tmp_path / "streamed.parquet")
    (table := pm.sweep(*JOB, {"task.tp": [1, 2]})).to_parquet(tmp_path / "whole.parquet")
    for name in ("streamed", "whole"):
        made = pd.read_parquet(tmp_path / f"{name}.parquet").attrs["provenance"]
        assert (made["version"], made["over"]) == (pm.__version__, {"task.tp": [1, 2]})
        assert again(made, tp=2).step_time_s == pytest.approx(table["step_time_s"][1])
    assert pickle.loads(pickle.dumps(table)).attrs["provenance"] == made


def test_figures_carry_it(tmp_path):
    result = pm.simulate(*JOB)
    for ending in ("png", "svg", "pdf"):
        pm.report.save_figure(pm.report.plot_traffic(result=result), tmp_path / f"a.{ending}", 30)
    svg = ElementTree.parse(tmp_path / "a.svg").find(".//{*}description").text
    pdf = re.search(rb"/Subject \((\{.*?\})\)", (tmp_path / "a.pdf").read_bytes())[1]
    with Image.open(tmp_path / "a.png") as png:
        for text in (png.info["Description"], svg, pdf):
            assert json.loads(text) == of_result(result)
