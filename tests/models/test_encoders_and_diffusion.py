"""Counts of encoders, encoder-decoders and diffusion transformers."""

import csv

import pytest

from perfmodel import ConfigError, inspect_model, load_model

BERT, T5 = {"model_type": "bert"}, {"model_type": "t5"}
DIT, SD3 = {"_class_name": "DiTTransformer2DModel"}, {"_class_name": "SD3Transformer2DModel"}
FLUX, WAN = {"_class_name": "FluxTransformer2DModel"}, {"_class_name": "WanTransformer3DModel"}
PRESETS = {x: x for x in ("bert-base", "modernbert-base", "t5-v1.1-xxl", "flux.1-dev")}
PRESETS |= {"dit-xl-2-256": "dit-xl-2", "wan2.2-t2v-a14b": "wan2.2-t2v-a14b"}


def flops(model, seq_len=None):
    return inspect_model(model, seq_len)["forward_flops_unmasked"]


@pytest.mark.parametrize("name", [*PRESETS, "t5-small", "qwen-image-edit", "sd3-medium"])
def test_files_and_presets_count_as_the_published_models(shared, name):
    with (shared / "reference/zoo/counts.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["name"] == name)
    for source in filter(None, (shared / f"reference/zoo/configs/{name}.json", PRESETS.get(name))):
        counts = inspect_model(source, int(row["seq_len"]))
        assert counts["params"] == pytest.approx(int(row["params"]), rel=1e-6)
        assert counts["kv_bytes_per_token"] == int(row["kv_bytes_per_token_bf16"])
        assert counts["forward_flops_unmasked"] == pytest.approx(int(row["fwd_flops"]), rel=1e-3)


def test_the_field_file_of_dit_loads(shared):
    model = load_model(shared / "field/models/dit-xl-2.json")
    assert model.params == pytest.approx(load_model("dit-xl-2").params, rel=1e-4)


SD35 = SD3 | {"qk_norm": "rms_norm", "num_layers": 24, "num_attention_heads": 24}
WAN_30 = WAN | {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
WAN_5B = WAN_30 | {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48}
DIT_B = DIT | {"num_layers": 12, "num_attention_heads": 12, "attention_head_dim": 64}


@pytest.mark.parametrize(
    ("config", "seq_len", "params", "expected"),
    [  # from diffusers' modules on the meta device
        (DIT_B | {"sample_size": 64}, None, 147427600, 212758953984),
        (SD35 | {"dual_attention_layers": list(range(13))}, None, 2243171520, 11249573707776),
        (SD35 | {"num_layers": 38, "num_attention_heads": 38}, 4429, 8056627520, 31121114907648),
        (FLUX, 1536, 11891178560, 21502579703808),
        (WAN_30, 32760, 1418996800, 283001787777024),
        (WAN_5B | {"out_channels": 48}, None, 4999787712, 101149564207104),
    ],
)
def test_other_diffusion_models(config, seq_len, params, expected):
    assert load_model(config).params == params
    assert flops(config, seq_len) == pytest.approx(expected, rel=1e-4)


def test_bert_by_hand():
    d, s, vocab = 768, 128, 30522
    body = (vocab + 512 + 2 + 2) * d + 12 * (12 * d * d + 13 * d)
    stack, dense = 12 * s * (24 * d * d + 4 * s * d), d * d + d
    for name, params, head in (
        ("ForMaskedLM", dense + 2 * d + vocab, 2 * s * d * (d + vocab)),
        ("Model", dense, 2 * d * d),
        ("ForSequenceClassification", dense + 2 * d + 2, 2 * d * (d + 2)),
        ("ForTokenClassification", 2 * d + 2, 2 * s * d * 2),
    ):
        config = BERT | {"architectures": [f"Bert{name}"]}
        assert (load_model(config).params, flops(config, s)) == (body + params, stack + head)


def test_modernbert_sees_a_window_in_two_layers_of_three():
    for model in ("modernbert-base", {"model_type": "modernbert"}):
        counts = inspect_model(model, 8192)
        spared = counts["forward_flops_unmasked"] - counts["forward_flops"]
        assert spared == 14 * 8192 * 4 * 768 * (8192 - 128)


def test_t5_by_hand_with_heads_wider_than_the_model():
    d, inner, ffn, s, vocab = 1024, 32 * 128, 16384, 64, 32128
    config = T5 | {"d_model": d, "d_kv": 128, "d_ff": ffn, "num_layers": 24, "num_heads": 32}
    matrices = 24 * (3 * 4 * d * inner + 2 * 2 * d * ffn) + vocab * d
    counts = inspect_model(config, s)
    assert counts["params"] == matrices + (24 * 5 + 2) * d + 2 * 32 * 32 == 2_851_598_336
    assert counts["forward_flops_unmasked"] == 2 * s * matrices + 24 * 3 * 4 * s * s * inner
    assert counts["kv_bytes_per_token"] == 24 * 2 * inner * 2
    assert load_model(config | {"tie_word_embeddings": False}).params == (
        counts["params"] + vocab * d
    )


def test_the_encoder_of_t5_alone():
    model = load_model(T5 | {"architectures": ["T5EncoderModel"]})
    assert (model.params, model.generates) == (35_330_816, False)


def test_modulation_runs_once_for_a_sample():
    d, layers = 1152, 28
    one, two = (flops("dit-xl-2", s) - layers * 4 * s * s * d for s in (256, 512))
    assert 2 * one - two == pytest.approx(2 * d * (layers * (7 * d + 256) + 2 * d))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (BERT | {"is_decoder": True}, "is_decoder"),
        (BERT | {"add_cross_attention": True}, "add_cross_attention"),
        (BERT | {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        (BERT | {"architectures": ["BertForRanking"]}, "BertForRanking"),
        ({"model_type": "modernbert", "sparse_prediction": True}, "sparse_prediction"),
        ({"model_type": "bart", "architectures": ["BartForCausalLM"]}, "BartForCausalLM"),
        ({"model_type": "bart", "tie_word_embeddings": False}, "tie_word_embeddings"),
        (T5 | {"d_kv": -1}, "d_kv"),
        (DIT | {"norm_type": "ada_norm_single"}, "norm_type"),
        ({"_class_name": "Transformer2DModel", "sample_size": 32}, "norm_type"),
        (DIT | {"num_single_layers": 2}, "num_single_layers"),
        (WAN | {"image_dim": 1280}, "image_dim"),
        (WAN | {"patch_size": [1, 2, 4]}, "patch_size"),
    ],
)
def test_what_is_not_modelled_is_refused(config, named):
    with pytest.raises(ConfigError, match=named):
        load_model(config)


def test_a_joint_sequence_must_be_longer_than_its_prompt():
    with pytest.raises(ConfigError, match="512 tokens"):
        inspect_model("flux.1-dev", 512)
