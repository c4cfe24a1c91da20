import json
import pickle
import re
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.errors import ConfigError
from perfmodel.files import presets
from perfmodel.models import (
    Block,
    Model,
    dense,
    inspect_model,
    load_model,
    model_types,
    register_model,
    registry,
)

GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}
TYPES = sorted(entry.name for entry in pm.models.registry.TYPES.built_in.values())


@pytest.fixture
def private_registry(monkeypatch):
    monkeypatch.setattr(registry.TYPES, "entries", dict(registry.TYPES.entries))


def test_every_type_has_a_preset():
    assert sorted({load_model(name).type for name in presets("model")}) == TYPES
    assert set(TYPES) <= set(model_types())


@pytest.mark.parametrize("source", [*presets("model"), GPT2], ids=str)
def test_a_model_survives_its_config_and_pickling(source):
    model = load_model(source)
    assert inspect_model(load_model(model.config)) == inspect_model(model)
    assert inspect_model(pickle.loads(pickle.dumps(model))) == inspect_model(model)


def test_a_model_keeps_its_own_copy_of_the_config():
    config = dict(load_model("dlrm-criteo").config)
    model = load_model(config)
    config["top_mlp"].append(1)
    assert len(model.config["top_mlp"]) == 5


def test_a_folder_names_its_model(tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "small/config.json").write_text(json.dumps(GPT2))
    model = load_model(tmp_path / "small")
    assert (model.name, model.type, model.params) == ("small", "LLM", 124_439_808)


@pytest.mark.parametrize("key", ["n_layer", "num_hidden_layers"])
def test_a_hugging_face_config_takes_either_spelling(key):
    assert load_model(GPT2 | {key: 5}).blocks[1].repeat == 5


def test_gpt2_has_dropout_unless_told_otherwise():
    assert load_model(GPT2).layers[1].scores.dropout
    assert not load_model(GPT2 | {"attn_pdrop": 0}).layers[1].scores.dropout


def test_madmax_byte_sizes_set_the_precision():
    model = load_model("dlrm_a")
    assert (model.precision, model.embedding_dtype, model.madmax_format) == ("tf32", "fp16", True)
    speech = load_model({"type": "Seamless", "bytes_per_nonemb_param": 2, "bytes_per_emb_param": 4})
    assert (speech.precision, speech.embedding_dtype) == ("bf16", "fp32")


@pytest.mark.parametrize(
    ("base", "keys", "message"),
    [
        ("llama3-8b", {"hiden_size": 8}, "did you mean 'hidden_size'"),
        ("llama3-8b", {"num_hidden_layers": -2}, "num_hidden_layers = -2"),
        ("llama3-8b", {"num_hidden_layers": 10**9}, "num_hidden_layers = 1000000000"),
        ("llama3-8b", {"hidden_size": float("nan")}, "hidden_size = nan"),
        (
            "llama3-8b",
            {"num_key_value_heads": 7},
            "must divide num_attention_heads = 32; try 4 or 8",
        ),
        ("llama3-8b", {"type": "Mamba"}, "choose from CLIP, Captured, DLRM, "),
        ("llama3-8b", {"name": 3}, "name = 3: must be text"),
        ("mixtral-8x7b", {"num_experts_per_tok": 9}, "at most n_routed_experts = 8"),
        ("deepseek-v3", {"head_dim": 64}, "remove head_dim"),
        ("dlrm_a", {"bytes_per_emb_param": 3}, "bytes_per_emb_param = 3"),
        ("dlrm-criteo", {"embedding_dim": 64}, "vectors of one width"),
        ("dlrm-criteo", {"table_lookups": [1, 2]}, "table_lookups lists 2 values"),
        ("dlrm-criteo", {"total_rows": 5}, "add up to 204184588"),
        ("vit-b16", {"heads": 7}, "heads = 7 must divide hidden = 768"),
        ("seamless-m4t-large", {"upsample_rates": [2]}, "must pair up"),
        ("whisper-large-v3", {"encoder_layers": 2}, "no use for 'encoder_layers'"),
        (GPT2, {"model_type": "rwkv"}, "unknown; the nearest of"),
        (GPT2, {"model_type": "zamba"}, "in perfmodel's own format"),
        (GPT2, {"n_embd": "wide"}, "n_embd = 'wide'"),
        (GPT2, {"n_head": 7}, "n_head = 7 must divide n_embd = 768"),
        (GPT2, {"num_hiden_layers": 2}, "did you mean 'num_hidden_layers'"),
        (GPT2, {"add_cross_attention": True}, "add_cross_attention = True"),
        (GPT2, {"num_local_experts": 8}, "num_local_experts = 8"),
        (GPT2, {"layer_types": ["linear_attention"]}, "needs 'scan'"),
    ],
)
def test_bad_keys_are_named(base, keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_model({**load_model(base).config, **keys})


def test_no_value_gives_a_traceback():
    refused = 0
    for base in ("deepseek-v3", "dlrm-dcnv2", "dlrm_a_moe", "vit-b16", "whisper-large-v3", GPT2):
        config = load_model(base).config
        for key in config:
            for value in (None, 0, -1, 1.5, 1e30, "x", "", [], [0], {"a": 1}, True):
                try:
                    assert load_model({**config, key: value}).params > 0
                except ConfigError:
                    refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("name", "seq_len", "message"),
    [("gpt2", 0, "seq_len = 0"), ("vit-b16", 200, "197 or"), ("dlrm_a", 8, "no sequence")],
)
def test_a_length_that_the_model_cannot_take(name, seq_len, message):
    with pytest.raises(ConfigError, match=message):
        inspect_model(load_model(name), seq_len)


def test_a_type_without_a_schema_gets_a_dict(private_registry):
    @register_model("Square")
    def square(config):
        return Model((Block("body", (dense(config["width"], config["width"]),)),))

    assert load_model({"type": "square", "width": 5}).params == 25
    with pytest.raises(ConfigError, match="'width' is required"):
        load_model({"type": "Square"})
    with pytest.raises(ConfigError, match="already registered"):
        register_model("llm")(square)
    register_model("SQUARE")(lambda config: square({"width": 2}))  # as when a cell runs again
    assert load_model({"type": "square"}).params == 4


def test_the_documented_type(private_registry):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    scope = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], scope)
    h, vocab = 1024, 30522
    assert scope["model"].params == (vocab + 512) * h + 24 * (12 * h * h + 4 * h) + 2 * h
