"""Quantised checkpoints, recurrent state and images, in whole jobs."""

import numpy as np
import pytest

import perfmodel as pm

GIB = 2**30
H100 = {"gpu": "h100-sxm", "num_devices": 1}
SERVE = {"input_len": 1024, "batch": 1}
LLAMA = dict(pm.load_model("llama3.1-8b").config)
MATRICES = 32 * (4096 * (2 * 4096 + 2 * 1024) + 3 * 4096 * 14336)
REST = 2 * (8_030_261_248 - MATRICES)


def weights(model, task=SERVE, system=H100):
    return pm.simulate(model, system, task).memory_bytes["weights"]


def tensors(bits, kind, **more):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": kind, **more}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("method", "each"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 0.5 + 2.5 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 1),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 1 + 4 / 128**2),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5 / 8),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5 / 8),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 4.127 / 8),  # QLoRA's paper
        (tensors(4, "int", group_size=32), 0.5 + 2 / 32),
        (tensors(8, "float"), 1),
    ],
)
def test_each_method_stores_its_matrices_with_their_scales(method, each):
    model, expected = LLAMA | {"quantization_config": method}, each * MATRICES + REST
    for task in (SERVE, {"type": "inference", "global_batch": 1}):
        assert weights(model, task) == pytest.approx(expected, rel=1e-4)
    assert weights(model, SERVE | {"weights": "bf16"}) == 2 * 8_030_261_248


def test_a_4_bit_32b_model_fits_a_24_gb_card():
    result = pm.simulate("qwen2.5-32b-awq", "a10", SERVE | {"max_num_tokens": 1024})
    assert result.fits and result.precision == "int4"
    assert result.memory_bytes["weights"] / GIB == pytest.approx(18, abs=0.2)


def test_gpt_oss_fits_the_h100_that_it_was_made_for():
    result = pm.simulate("gpt-oss-120b", H100, SERVE)
    assert result.fits
    assert result.memory_bytes["weights"] / GIB == pytest.approx(64.4, rel=0.01)  # vLLM's log


def test_matrices_that_a_checkpoint_leaves_out_stay_in_16_bits():
    """What vLLM loads of Llama 3.1 405B FP8."""
    spared = [f"model.layers.{i}.self_attn.{x}_proj" for i in range(126) for x in "qkvo"]
    spared += [f"model.layers.{i}.mlp.{x}_proj" for i in (0, 125) for x in ("gate", "up", "down")]
    method = {"quant_method": "fbgemm_fp8", "modules_to_not_convert": spared}
    model = {**pm.load_model("llama3-405b").config, "quantization_config": method}
    assert weights(model, SERVE | {"tp": 8}, "h100-8") / GIB == pytest.approx(57.75, rel=0.02)


@pytest.mark.parametrize(
    ("entry", "params"),
    [
        ("re:.*self_attn.*", 32 * 4096 * 10240),
        ("model.layers.*.mlp.down_proj", 32 * 4096 * 14336),
        ("model.layers.1", MATRICES / 32),  # and not layers 10 to 19
        ("language_model.model.layers.3.self_attn*", 4096 * 10240),
        ("gate", 0),  # a router, not gate_proj
    ],
)
def test_modules_are_named_as_checkpoints_name_them(entry, params):
    model = LLAMA | {"quantization_config": {"quant_method": "fp8", "ignored_layers": [entry]}}
    assert weights(model) == pytest.approx(MATRICES + REST + params)


def test_adapters_train_on_the_stored_weights_and_full_training_says_that_it_does_not():
    lora = {"type": "finetune", "lora_rank": 8, "global_batch": 1}
    assert weights("qwen2.5-32b-awq", lora) / GIB == pytest.approx(18.1, abs=0.2)
    result = pm.simulate("qwen2.5-32b-awq", H100, {"type": "finetune", "global_batch": 1})
    assert result.memory_bytes["weights"] / GIB > 60
    assert any("training widens it" in text for text in result.warnings)


def test_an_unknown_method_is_not_guessed():
    model = LLAMA | {"quantization_config": {"quant_method": "aqlm"}}
    with pytest.raises(pm.ConfigError, match="'aqlm' are not known; state the task's weights"):
        weights(model)
    assert weights(model, SERVE | {"weights": "fp8"}) == MATRICES + REST


def test_a_hybrids_state_is_per_request_and_sets_the_batch():
    """Qwen3.5-27B."""
    scan = {"kind": "gated_delta", "heads": 48, "groups": 16, "key_dim": 128, "state_dtype": "fp32"}
    model = {"type": "LLM", "hidden_size": 5120, "num_hidden_layers": 64, "vocab_size": 248320}
    model |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "scan": scan}
    model |= {
        "intermediate_size": 17408,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    }
    counts = pm.models.inspect_model(model)
    assert (counts["kv_bytes_per_token"], counts["state_elements"]) == (65_536, 39_223_296)
    state_bytes = 4 * 48 * 48 * 128 * 128 + 2 * 48 * 3 * 10240
    for length in (16, 4096):
        result = pm.simulate(model, H100, {"mode": "prefill", "input_len": length, "batch": 2})
        assert result.memory_bytes["kv_cache"] == 2 * (state_bytes + 65_536 * length)
    short = pm.simulate(model, H100, {"input_len": 8, "output_len": 8})
    assert short.to_dict()["max_batch"] < 30 * GIB / state_bytes


def test_a_towers_weights_always_count_and_its_work_only_with_images():
    task = {"type": "finetune", "global_batch": 8, "seq_len": 2048, "zero": 1}
    none, frozen, trained = (
        pm.simulate("llava-1.5-7b", "h100-8", task | keys)
        for keys in (
            {},
            {"images_per_sample": 2, "freeze": "vision_tower"},
            {"images_per_sample": 2},
        )
    )
    assert none.step_time_s < frozen.step_time_s < trained.step_time_s
    assert none.memory_bytes["weights"] == pytest.approx(2 * 7_063_427_072, rel=1e-3)
    tower = trained.memory_bytes["gradients"] - frozen.memory_bytes["gradients"]
    assert tower == pytest.approx(4 * 303_507_456, rel=1e-3)


def test_images_slow_prefill_and_not_decode():
    task = {"mode": "static", "input_len": 2048, "batch": 4, "image_size": 896}
    text, seen = (
        pm.simulate("qwen2.5-vl-7b", H100, task | {"images_per_sample": n}).to_dict()
        for n in (0, 1)
    )
    assert seen["ttft_ms"] > 1.2 * text["ttft_ms"]
    assert seen["tpot_ms"] == pytest.approx(text["tpot_ms"])


@pytest.mark.parametrize("task", [{"input_len": 1000}, {"seq_len": 1000, "global_batch": 1}])
def test_a_sequence_must_hold_its_images(task):
    with pytest.raises(pm.ConfigError, match="2 of 336 pixels a side make 1152"):
        pm.simulate("llava-1.5-7b", H100, task | {"images_per_sample": 2})


@pytest.mark.parametrize("task", [{"input_len": 4096}, {"seq_len": 4096, "global_batch": 8}])
@pytest.mark.parametrize(
    ("model", "images"),
    [
        ("qwen2.5-vl-7b", True),
        ("llama3.2-1b", True),
        ("nemotron-3-nano-30b-a3b", False),
        ("deepseek-v4-flash", False),
    ],
)
def test_a_sweeps_rows_are_simulates(model, images, task):
    over = {"task.tp": [1, 2], "task.pp": [1, 2]}
    over |= {"task.image_size": [224, 672], "task.images_per_sample": [0, 3]} if images else {}
    table = pm.sweep(model, "h100-8", task, over)
    for row in table.to_dict("records"):
        keys = {key.removeprefix("task."): row[key] for key in over}
        result = pm.simulate(model, "h100-8", task | keys)
        figures = result.step_time_s, result.peak_memory_bytes
        assert np.allclose((row["step_time_s"], row["peak_memory_bytes"]), figures, rtol=1e-9)


def test_an_embedding_model_is_served_only_in_prefill():
    model = LLAMA | {"head": "none"}
    with pytest.raises(pm.ConfigError, match="generates no tokens; set mode to prefill"):
        pm.simulate(model, H100, SERVE)
    assert weights(model, SERVE | {"mode": "prefill"}) == 2 * (8_030_261_248 - 128_256 * 4096)


def group(bits, *targets):
    return {"targets": list(targets), "weights": {"num_bits": bits}}


def groups(*listed):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": dict(zip("abc", listed, strict=False)),
    }


ATTENTION, HALF = 32 * 4096 * 10240, MATRICES / 2
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": -1}


@pytest.mark.parametrize(
    ("method", "size"),
    [
        (groups(group(4, "Linear"), group(8, r"re:.*layers\.31\..*")), HALF + HALF / 32),
        (groups(group(8, "re:.*down_proj"), group(4, "Linear")), HALF + 32 * 4096 * 14336 / 2),
        (groups(group(4, "Linear"), group(8, "re:.*v_proj")), HALF + 32 * 4096 * 1024 / 2),
        (groups(group(4, "LlamaDecoderLayer"), group(8, "Embedding")), HALF),
        (groups(group(8, "LlamaMLP")), MATRICES + ATTENTION),
        (groups(group(8, "Linear")) | {"ignore": ["LlamaAttention"]}, MATRICES + ATTENTION),
        (groups(group(8, "Linear")) | {"ignore": ["re:.*k_proj"]}, MATRICES + 32 * 4096 * 1024),
        ({"config_groups": {"W4A16": ["Linear"]}}, HALF + MATRICES * 2 / 128),
        ({"quant_method": "awq", "w_bit": 8, "q_group_size": -1}, MATRICES),
        (GPTQ | {"dynamic": {r"+:.*\.0\..*self_attn.*": {"bits": 8}}}, HALF + ATTENTION / 64),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp"]]}, HALF + 1.5 * ATTENTION),
    ],
)
def test_each_matrix_has_the_format_of_the_group_that_names_it(method, size):
    assert weights(LLAMA | {"quantization_config": method}) == pytest.approx(size + REST)


def test_older_files_keep_their_format_under_other_keys():
    method = groups(group(4, "Linear"))
    config = {"model_type": "llama", **{k: x for k, x in LLAMA.items() if k != "type"}}
    for older in (method, {"sparsity_config": {"format": "dense"}, "quantization_config": method}):
        assert weights(config | {"compression_config": older}) == pytest.approx(HALF + REST)


@pytest.mark.parametrize("target", ["Lineer", "re:.*no_such_proj"])
def test_a_target_that_names_no_matrix_is_refused(target):
    with pytest.raises(pm.ConfigError, match="name no matrix"):
        pm.load_model(LLAMA | {"quantization_config": groups(group(4, target))})
