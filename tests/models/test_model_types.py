"""The shapes of the model types, against published figures and sums worked by hand."""

import random
from dataclasses import replace

import numpy as np
import pytest

from perfmodel.models import (
    Sample,
    default_sample,
    forward_flops,
    inspect_model,
    kv_bytes_per_token,
    load_model,
)


def changed(preset, **keys):
    return load_model({**load_model(preset).config, **keys})


def unrolled(model, name="transformer"):
    return [layer for b in model.blocks if b.name == name for layer in b.layers * b.repeat]


def test_llama_70b_weighs_141_gb_in_16_bits():
    assert 2 * load_model("llama3.1-70b").params == pytest.approx(141.1e9, abs=0.05e9)


def test_deepseek_experts_are_narrow_and_gated():
    model = load_model("deepseek-v3")
    shared, routed = unrolled(model)[-2:]
    assert shared.joined and (routed.experts, routed.top_k) == (256, 8)
    assert shared.core == routed.core
    assert shared.count_params(1) == 3 * 7168 * 2048
    assert model.params == pytest.approx(671.0e9, abs=0.05e9)


@pytest.mark.parametrize(
    ("name", "size"), [("llama3-70b", 327_680), ("qwen3-8b", 147_456), ("deepseek-v3", 70_272)]
)
def test_kv_bytes(name, size):
    assert kv_bytes_per_token(load_model(name)) == size


def test_half_of_gpt_oss_caches_only_its_window():
    scores = [layer.scores for layer in unrolled(load_model("gpt-oss-120b")) if layer.scores]
    elements = sum(score.cached_elements * (score.window or 65_536) for score in scores)
    assert elements / 2**30 == pytest.approx(1.13, abs=0.005)


def test_causal_attention_is_half_the_square():
    s, h, f, layers, vocab = 16_384, 4096, 11_008, 32, 32_000
    matmuls = 2 * s * (layers * (4 * h * h + 3 * h * f) + h * vocab)
    found = inspect_model(load_model("llama2-7b"), s)
    assert found["forward_flops"] == matmuls + layers * 2 * s * s * h
    assert found["forward_flops_unmasked"] == matmuls + layers * 4 * s * s * h


def test_multi_token_prediction_is_for_training_only():
    model = load_model("deepseek-v3")
    assert [(block.name, block.repeat, block.training_only) for block in model.blocks] == [
        ("emb", 1, False),
        ("transformer", 3, False),
        ("transformer", 58, False),
        ("mtp", 1, True),
        ("head", 1, False),
        ("head", 1, True),
    ]
    assert model.params == changed("deepseek-v3", num_nextn_predict_layers=0).params


def test_blocks_unroll_to_the_configured_layers():
    rng = random.Random(0)
    for _ in range(100):
        layers, dense, step = rng.randint(1, 70), rng.randint(0, 4), rng.randint(1, 3)
        pattern = rng.choices(["sliding_attention", "full_attention"], k=rng.randint(1, 6))
        model = changed(
            "gpt-oss-120b",
            num_hidden_layers=layers,
            layer_types=pattern,
            first_k_dense_replace=dense,
            moe_layer_freq=step,
        )
        stack = unrolled(model)
        assert sum(block.depth * block.repeat for block in model.blocks) == layers
        assert [layer.scores.window == 128 for layer in stack[::2]] == [
            kind == "sliding_attention" for kind in (pattern * layers)[:layers]
        ]
        assert [layer.experts > 1 for layer in stack[1::2]] == [
            index >= dense and index % step == 0 for index in range(layers)
        ]


def test_a_pattern_of_windows_takes_one_block_and_a_remainder():
    blocks = load_model({"model_type": "gemma3_text", "num_hidden_layers": 62}).blocks[1:-1]
    assert [(block.repeat, block.depth) for block in blocks] == [(10, 6), (2, 1)]


def test_dot_interaction():
    model = load_model("dlrm-criteo")
    assert [(block.name, block.waits_for) for block in model.blocks] == [
        ("emb", ()),
        ("bot_mlp", ()),
        ("interaction", ("emb",)),
        ("top_mlp", ()),
    ]
    bottom = 13 * 512 + 512 * 256 + 256 * 128
    top = (128 + 27 * 26 // 2) * 1024 + 1024 * 1024 + 1024 * 512 + 512 * 256 + 256
    biases = 512 + 256 + 128 + 1024 + 1024 + 512 + 256 + 1
    assert model.params == 204_184_588 * 128 + bottom + top + biases
    assert forward_flops(model, Sample()) == 2 * (bottom + top + 27 * 27 * 128)


def test_cross_network():
    layers = unrolled(load_model("dlrm-dcnv2"), "interaction")
    width = 27 * 128
    assert sum(layer.count_params(1) for layer in layers) == 3 * (2 * width * 512 + width)


def test_tables_of_their_own_shape():
    tables = [{"rows": 100, "count": 3}, {"rows": 7, "width": 16, "pooling": 5, "dtype": "int8"}]
    lookups = changed("dlrm-dcnv2", tables=tables, table_rows=[], table_lookups=[]).layers[0]
    assert (lookups.inputs, lookups.outputs) == (3 + 5, 3 * 128 + 16)
    assert lookups.count_params(1) == 3 * 100 * 128 + 7 * 16
    assert [table.dtype for table in lookups.core[0].tables] == ["fp32", "int8"]


def test_tables_from_totals():
    model = changed(
        "dlrm-criteo", table_rows=[], num_tables=8, total_rows=800, lookups_per_sample=20
    )
    (table,) = model.layers[0].core[0].tables
    assert (table.count, table.rows, table.pooling) == (8, 100, 2.5)


def test_recommenders_with_experts_or_a_transformer():
    plain = load_model("dlrm-criteo")
    top = unrolled(plain, "top_mlp")
    routers = 4 * sum(layer.inputs for layer in top)
    moe = changed("dlrm-criteo", type="DLRM_MoE", num_experts=4, num_active_experts=1)
    assert moe.active_params == plain.params + routers
    assert moe.params == moe.active_params + 3 * sum(layer.count_params(1) for layer in top)
    history = changed(
        "dlrm-criteo",
        type="DLRM_Transformer",
        num_transformer_layers=2,
        num_transformer_heads=4,
        attention_dim=64,
        transformer_fc_dim=256,
        transformer_seq_len=10,
    )
    extra = forward_flops(history, default_sample(history)) - forward_flops(plain, Sample())
    assert extra == 2 * (2 * 10 * 12 * 64**2 + 4 * 10**2 * 64)


def test_a_vit_follows_the_image_size():
    model = changed("vit-b16", register_tokens=4)
    assert model.blocks[1].tokens(Sample(image_size=384)) == 24**2 + 1 + 4
    assert inspect_model(model, 581)["sample"] == {"image_size": 384}


@pytest.mark.parametrize(
    ("source", "target", "modules"),
    [
        ("speech", "text", {"speech_encoder", "text_decoder"}),
        ("text", "speech", {"text_encoder", "text_decoder", "t2u", "vocoder"}),
    ],
)
def test_seamless_runs_only_the_modules_it_needs(source, target, modules):
    sample = Sample(source=source, target=target)
    blocks = load_model("seamless-m4t-v2-large").blocks
    assert {block.name for block in blocks if block.tokens(sample)} == modules


def test_only_the_first_seamless_decodes_units_one_by_one():
    def decoding(name):
        return {block.name for block in load_model(name).blocks if block.phase == "decode"}

    assert decoding("seamless-m4t-large") == {"text_decoder", "t2u"}
    assert decoding("seamless-m4t-v2-large") == {"text_decoder"}


def test_whisper_pads_to_whole_windows():
    model = load_model("whisper-large-v3")
    short, whole, double = (
        forward_flops(model, Sample(input_seconds=seconds, output_len=0)) for seconds in (3, 30, 31)
    )
    assert short == whole == double / 2


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gpt-oss-120b", "seq_len"),
        ("dinov2-giant", "image_size"),
        ("seamless-m4t-large", "input_seconds"),
        ("seamless-m4t-v2-large", "output_seconds"),
        ("whisper-large-v3", "output_len"),
    ],
)
def test_flops_of_an_array_are_those_of_each_value(name, key):
    model, sample, values = load_model(name), Sample(target="speech"), [1, 37, 300]
    together = forward_flops(model, replace(sample, **{key: np.array(values)}))
    apart = [forward_flops(model, replace(sample, **{key: value})) for value in values]
    assert together == pytest.approx(apart)
