"""Counts against those taken from the real modules, and from MAD-Max."""

import csv
import json
import math

import pytest

from perfmodel.files import presets
from perfmodel.models import Sample, inspect_model, load_model
from perfmodel.models.counts import block_flops


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def counted(shared):
    return {row["name"]: row for row in read_rows(shared / "reference/hf_counts.csv")}


def check_counts(model, row):
    found = inspect_model(model, int(row["seq_len"]) if row["seq_len"] else None)
    for key in ("params", "active_params"):
        expected = int(row[key])
        assert found[key] == pytest.approx(expected, rel=1e-4), row["name"]
    if row["kv_bytes_per_token_bf16"]:
        assert found["kv_bytes_per_token"] == int(row["kv_bytes_per_token_bf16"]), row["name"]
    if row["fwd_flops"]:
        expected = pytest.approx(int(row["fwd_flops"]), rel=1e-4)
        assert found["forward_flops_unmasked"] == expected, row["name"]


def test_hugging_face_configs(shared, counted):
    for name, row in counted.items():
        check_counts(load_model(shared / f"reference/hf/{name}.json"), row)


def test_presets_count_as_the_published_models(counted):
    names = counted.keys() & presets("model").keys()
    assert len(names) >= 20
    for name in names:
        check_counts(load_model(name), counted[name])


def test_every_measured_model_loads_and_agrees_with_its_preset(shared):
    for path in (shared / "measurements/models").glob("*.json"):
        model = load_model(path)
        assert 0 < model.active_params <= model.params
        if path.stem in presets("model"):
            assert load_model(path.stem).params == model.params, path.stem


def test_madmax_parameters_are_exact(shared, cases):
    counts = {case["model"]: case["expected"]["params"] for case in cases("madmax_cases")}
    for path, params in counts.items():
        model = load_model(shared / "reference/madmax" / path)
        assert (model.params, model.madmax_format) == (params, True), path
    for name in ("dlrm", "dlrm_moe", "dlrm_transformer"):
        stem = name.replace("dlrm", "dlrm_a")
        assert load_model(stem).params == counts[f"model_cfgs/{name}/{stem}.json"]


def test_measured_recommenders_load_from_their_columns(shared):
    columns = (
        "dense_features bottom_mlp top_mlp interaction cross_layers cross_rank num_tables "
        "embedding_dim table_rows table_lookups total_rows lookups_per_sample embedding_dtype"
    )
    for row in read_rows(shared / "measurements/dlrm.csv"):
        model = load_model(
            {"type": "DLRM"} | {key: row[key] for key in columns.split() if row[key]}
        )
        lookups = model.blocks[0].layers[0]
        assert lookups.count_params(1) == int(row["total_rows"]) * int(row["embedding_dim"])
        assert lookups.inputs == int(row["lookups_per_sample"])


def test_measured_vits_have_their_sequence_length(shared):
    columns = ("layers", "hidden", "heads", "ffn", "mlp", "patch", "image_size")
    for row in read_rows(shared / "measurements/vit.csv"):
        model = load_model({"type": "ViT"} | {key: row[key] for key in columns})
        assert model.blocks[1].tokens(Sample(**model.sample)) == int(row["seq_len"])


@pytest.mark.parametrize("name", ["seamless-m4t-large", "seamless-m4t-v2-large"])
def test_seamless_modules(shared, name):
    reference = json.loads((shared / "reference/seamless.json").read_text())[name]
    model = load_model(name)

    def flops(module, **keys):
        blocks = [block for block in model.blocks if block.name == module]
        return sum(block.repeat * block_flops(block, Sample(**keys), False) for block in blocks)

    def counted(*prefixes):
        parts = [value for key, value in reference["fwd_flops"].items() if key.startswith(prefixes)]
        return pytest.approx(sum(parts), rel=2e-3)

    assert flops("speech_encoder", input_seconds=10) == counted("speech_encoder/frames=500")
    assert flops("speech_encoder", input_seconds=30) == counted("speech_encoder/frames=1500")
    assert flops("text_encoder", source="text") == counted("text_encoder/")
    assert flops("text_decoder") == counted("text_decoder/", "lm_head/")
    assert flops("t2u", target="speech") == counted("t2u_")
    assert flops("vocoder", target="speech") == counted("vocoder_")
    for module, theirs in (("speech_encoder",) * 2, ("t2u", "t2u_model"), ("vocoder",) * 2):
        params = math.fsum(
            block.repeat * layer.count_params(1)
            for block in model.blocks
            if block.name == module
            for layer in block.layers
        )
        assert params == pytest.approx(reference["params"][theirs]["unique"], rel=1e-3)
