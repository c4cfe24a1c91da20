import runpy
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.files import presets, read_keys

STUDY = Path(__file__).parents[2] / "benchmarks" / "madmax_gains.py"


@pytest.mark.parametrize(("kind", "published"), [("pretrain", 2.24), ("inference", 5.27)])
def test_the_papers_headline_gains(kind, published):
    fitting, _ = runpy.run_path(STUDY)["gains"]("dlrm_a_moe", kind, "madmax")
    assert fitting == pytest.approx(published, rel=0.01)


@pytest.mark.parametrize("kind", ["model", "system"])
def test_each_file_of_the_artifact_has_a_preset(shared, kind):
    ours = [read_keys(path).items() for path in presets(kind).values()]
    files = list((shared / "reference" / "madmax" / f"{kind}_cfgs").rglob("*.json"))
    assert files
    for path in files:
        theirs = {key: value for key, value in read_keys(path).items() if key != "name"}
        assert any(all(item in own for item in theirs.items()) for own in ours), path


def test_the_papers_llama_has_its_stated_size():
    assert pm.load_model("madmax-llama-65b").params == pytest.approx(65.2e9, rel=0.01)
