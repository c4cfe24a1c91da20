"""Hybrids, sparse attention and towers, against counts of the real modules."""

import csv
import json

import pytest

import perfmodel as pm
from perfmodel.files import presets
from perfmodel.models import Sample, forward_flops, inspect_model
from perfmodel.models.huggingface import table

# Column: our key, and how near it must be.
COUNTS = {
    **{key: (key, 0.002) for key in ("params", "active_params", "lm_params", "vision_params")},
    "kv_bytes_per_token_bf16": ("kv_bytes_per_token", 0),
    "state_elements": ("state_elements", 0),
    "fwd_flops": ("forward_flops_unmasked", 0.01),
}
LLAMA = {"model_type": "llama", "hidden_size": 512, "num_hidden_layers": 4, "vocab_size": 1000}
LLAMA |= {"num_attention_heads": 8, "intermediate_size": 1024}


def test_checkpoints_and_their_presets_count_as_their_modules(shared):
    with (shared / "reference/zoo/counts.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        path = shared / f"reference/zoo/configs/{row['name']}.json"
        for source in [path, *presets("model").keys() & {row["name"]}]:
            found = inspect_model(source, int(row["seq_len"]) if row["seq_len"] else None)
            for column, (key, near) in COUNTS.items():
                if row[column]:
                    assert found[key] == pytest.approx(int(row[column]), rel=near), (source, key)
            if matmuls := row["fwd_flops_without_scan"]:
                assert 1 <= found["forward_flops_unmasked"] / int(matmuls) < 1.05, source


def test_a_class_default_loads_right_or_is_refused(shared):
    right = 0
    for line in (shared / "reference/zoo/defaults.jsonl").read_text().splitlines():
        row = json.loads(line)
        try:
            model = pm.load_model(row["config"])
        except pm.ConfigError:
            continue
        for key in ("params", "active_params"):
            assert getattr(model, key) == pytest.approx(row[key], rel=0.002), row["name"]
        right += 1
    assert right >= 125


def test_every_row_names_rules_and_rows_that_exist():
    for name in table.names():
        row = table.architecture(name)
        assert isinstance(row.reads, set)
        assert (row.type or table.architecture(row.language).type) in pm.models.model_types()
        assert not row.tower or table.architecture(row.tower).type == "ViT"


def test_a_towers_flops_are_those_of_its_modules():
    """Counted by PyTorch on transformers' LLaVA, for one image."""
    model = pm.load_model("llava-1.5-7b")
    text, both = (Sample(seq_len=600, image_size=336, images_per_sample=n) for n in (0, 2))
    assert forward_flops(model, both) - forward_flops(model, text) == 2 * 406_077_407_232
    assert model.image_tokens(both) == 2 * 24 * 24


@pytest.mark.parametrize(
    ("name", "head"),
    [("ForCausalLM", 512 * 1000), ("ForSequenceClassification", 512 * 3), ("Model", 0)],
)
def test_the_class_decides_the_head(name, head):
    config = LLAMA | {"architectures": [f"Llama{name}"], "id2label": dict(enumerate("abc"))}
    layer = 4 * 512 * 512 + 3 * 512 * 1024 + 2 * 512
    assert pm.load_model(config).params == 1000 * 512 + 4 * layer + 512 + head


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk": 2048},
        {"attention_chunk_size": 8192},
        {"mamba_d_state": 128},
        {"moe_num_experts": 8},
        {"num_kv_shared_layers": 2},
        {"num_recurrent_loops": 3},
        {"vision_config": {"hidden_size": 64}},
    ],
)
def test_an_architectural_key_that_a_type_lacks_is_refused(keys):
    with pytest.raises(pm.ConfigError, match=f"{next(iter(keys))} = .* own format"):
        pm.load_model(LLAMA | keys)


def test_private_keys_restated_sizes_and_unset_features_pass():
    extra = {"_num_hidden_layers": 9, "n_layers": 4, "num_experts": None, "use_mamba": False}
    assert pm.load_model(LLAMA | extra).params == pm.load_model(LLAMA).params


def test_layers_have_sizes_of_their_own():
    wider = pm.load_model(LLAMA | {"intermediate_size": [1024, 1024, 3072, 1024]})
    assert wider.params - pm.load_model(LLAMA).params == 3 * 512 * 2048


def test_a_users_type_may_not_have_a_built_in_name():
    with pytest.raises(pm.ConfigError, match="'CLIP' is already registered"):
        pm.register_model("CLIP")(lambda keys: pm.load_model(LLAMA))


def test_a_hub_name_is_fetched_and_a_mistyped_path_is_not(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA))
    asked = []
    monkeypatch.setattr(hub, "hf_hub_download", lambda *names: asked.append(names) or str(path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert pm.load_model("some-lab/Tiny-1.5B").name == "Tiny-1.5B"
    for slip in ("models/tiny", "configs/tiny.json", "a/b/c"):
        with pytest.raises(pm.ConfigError, match="is not a file"):
            pm.load_model(slip)
    assert asked == [("some-lab/Tiny-1.5B", "config.json")]
