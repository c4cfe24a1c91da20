"""Programs and files from each release, in a folder named for its commit, still work."""

import json
import runpy
from pathlib import Path

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.constants import shipped
from perfmodel.files import read_data

HERE = Path(__file__).parent
FIRST, SECOND = HERE / "b1f6587", HERE / "88150f1"


@pytest.mark.parametrize("listed", [*HERE.glob("*/surface.json")], ids=lambda x: x.parent.name)
def test_every_name_argument_flag_and_key_is_still_there(listed):
    now = runpy.run_path(str(HERE / "surface.py"))["surface"]()
    then = json.loads(listed.read_text())
    assert then.keys() - now.keys() == set()
    assert {name: lost for name in then if (lost := set(then[name]) - set(now[name]))} == {}


@pytest.mark.parametrize("kind", ["model", "system", "task"])
def test_every_preset_is_still_there(kind, cli):
    names = json.loads((FIRST / "presets.json").read_text())[f"{kind}s"]
    assert set(names) <= set(cli("list", "--json").json[f"{kind}s"])


def test_a_calibration_opens_whole():
    stored = json.loads((FIRST / "calibration.json").read_text())["constants"]
    loaded = pm.load_calibration(FIRST / "calibration.json")
    assert len(stored) > 10
    for name, value in stored.items():
        old = read_data("retired.toml").get(name)  # it keeps its ratio to what was shipped
        assert loaded(name) == pytest.approx(
            value * shipped()(old["like"]) / old["was"] if old else value
        )


def test_configs_a_saved_task_and_a_graph_run():
    result = pm.simulate(*(FIRST / f"{kind}.json" for kind in ("model", "system", "saved_task")))
    saved = json.loads((FIRST / "saved_task.json").read_text())
    assert result.params == 8_030_261_248
    assert {key: getattr(result.details.task, key) for key in saved} == saved
    assert result.details.system.network.graph.endswith("fabric.graphml")


@pytest.mark.parametrize("name", ["fabric.graphml", "fabric.json"])
def test_a_graph_opens_whole(name):
    system = {"gpu": "h100-sxm", "num_devices": 16}
    stored = pm.load_system(system | {"network": {"graph": str(FIRST / name)}})
    edges = [
        pm.systems.graph(x).edges(data="gbytes_per_s") for x in (stored, pm.load_system(system))
    ]
    assert sorted((*sorted(x[:2]), x[2]) for x in edges[0]) == sorted(
        (*sorted(x[:2]), x[2]) for x in edges[1]
    )


@pytest.mark.parametrize("name", ["sweep.csv", "sweep.parquet"])
def test_a_spec_gives_the_rows_of_its_stored_table_and_that_can_be_drawn(name, cli):
    stored = (pd.read_csv if name.endswith("csv") else pd.read_parquet)(FIRST / name)
    again = pd.DataFrame(cli("sweep", FIRST / "spec.json", "--json", "--workers", 1).json)
    keys = ["task.tp", "task.seq_len", "valid"]
    assert set(stored) <= set(again)
    assert stored[keys].to_numpy().tolist() == again[keys].to_numpy().tolist()
    assert len(pm.pareto(stored, "step_time_s", "samples_per_s"))
    assert pm.report.plot_heatmap(stored, "task.tp", "task.seq_len").images


def test_yaml_and_toml_configs_run():
    result = pm.simulate(SECOND / "model.yaml", SECOND / "system.toml", SECOND / "task.yaml")
    assert result.params == 1_235_814_400
    assert (result.num_devices, result.details.system.network.oversubscription) == (16, 2)
    assert result.dollars_per_step == pytest.approx(result.step_time_s * 16 * 2.5 / 3600)
    # All but the 128,256 x 2,048 frozen embedding has Adam's 12 bytes, in 16 shards.
    trained = result.params - 128_256 * 2048
    assert result.memory_bytes["optimizer"] == pytest.approx(12 * trained / 16, rel=0.01)


@pytest.mark.parametrize("name", ["imported_megatron", "imported_vllm"])
def test_imported_configs_run(name):
    saved = {path.stem: json.loads(path.read_text()) for path in (SECOND / name).iterdir()}
    task = saved["task"] | ({} if "model" in saved else {"input_len": 512})
    system = saved["system"] | {"gpu": "h100-sxm"}
    result = pm.simulate(saved.get("model", "llama3-8b"), system, task)
    assert result.fits
    assert {key: getattr(result.details.given, key) for key in task} == task


def test_json_lines_of_runs_are_scored_and_their_calibration_still_meets_them():
    """That release fitted the calibration to these runs, one of them host-bound, within 5%."""
    runs = SECOND / "runs.jsonl"
    assert pm.validate(runs).scores["error"] > 0.2
    assert pm.validate(runs, calibration=SECOND / "calibration.json").scores["error"] < 0.1
