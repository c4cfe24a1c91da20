from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

import perfmodel as pm
from perfmodel.files import presets, read_keys

ROOT = Path(__file__).parents[2]
KINDS = ("model", "system", "task")
SHEET = {"bf16_tflops": 900, "hbm_gb": 96, "hbm_gbytes_per_s": 3000}


@cache
def published(kind):
    return Draft202012Validator(read_keys(ROOT / f"schemas/{kind}.json"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_published_schema_is_current_and_accepts_every_preset(cli, kind):
    assert cli("schema", kind).json == published(kind).schema, "run `make schemas`"
    Draft202012Validator.check_schema(published(kind).schema)
    refused = [
        n for n, path in presets(kind).items() if not published(kind).is_valid(read_keys(path))
    ]
    assert refused == []


@pytest.mark.parametrize(
    ("kind", "config", "valid"),
    [
        ("system", {"type": "GPU", "gpu": "h100-sxm", "num_gpus": 1e3}, True),
        ("system", {"gpu": {"base": "b200", "hbm_gib": 90}, "num_devices": 8}, True),
        ("system", {"gpu": SHEET, "num_devices": 1}, True),
        ("system", {"gpu": "b200", "num_devices": 8, "network": {"slow_gpus": {"5": 0.8}}}, True),
        ("system", {"gpu": "b200", "num_devices": 8, "flops_util": 0.5}, True),
        ("system", {"gpu": "h1000", "num_devices": 8}, False),
        ("system", {"gpu": {"hbm_gib": 90}, "num_devices": 8}, False),
        ("system", {"gpu": "b200"}, False),
        ("system", {"num_devices": 8, "num_nodes": 1}, False),
        ("task", {"tp": None, "qos": {"tp": "high"}, "pp_layers": 4}, True),
        ("task", {"input_len": 100, "precision": "fp8", "engine": "sglang"}, True),
        ("task", {"tp": 0}, False),
        ("task", {"framework": "megatorn"}, False),
        ("task", {"input_len": 100, "zero": 1}, False),
        ("model", {"type": "Seamless"}, True),
        ("model", {"type": "LLM", "hidden_size": 64}, False),
        ("model", {"model_type": "zamba"}, False),
    ],
)
def test_the_schema_and_the_loader_agree(kind, config, valid):
    assert published(kind).is_valid(config) == valid
    load = getattr(pm, f"load_{kind}")
    if valid:
        load(config)
    else:
        with pytest.raises(pm.ConfigError):
            load(config)


def test_madmaxs_and_hugging_faces_own_files_are_valid(shared):
    for kind in KINDS:
        for path in (shared / f"reference/madmax/{kind}_cfgs").rglob("*.json"):
            published(kind).validate(read_keys(path))
    for path in (shared / "measurements/models").rglob("*.json"):
        published("model").validate(read_keys(path))


def test_the_reference_names_every_system_and_task_key():
    page = (ROOT / "docs/configs.md").read_text(encoding="utf-8")
    system = published("system").schema
    keys = {*system["properties"], *system["$defs"]["Accelerator"]["properties"]}
    keys |= set(published("task").schema["anyOf"][0]["properties"])
    assert [key for key in sorted(keys) if f"`{key}`" not in page] == []
