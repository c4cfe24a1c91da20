"""Every model type under every task, and what fine-tuning, tables and speech should do."""

import pytest

import perfmodel as pm

SYSTEM = {"gpu": "h100-sxm", "num_devices": 8}
TYPES = {
    "DLRM": ("dlrm-dcnv2", {"global_batch": 65536}, {"freeze_emb": True, "freeze_bot_mlp": True}),
    "DLRM_Transformer": ("dlrm_a_transformer", {"global_batch": 4096}, {"freeze_emb": True}),
    "DLRM_MoE": ("dlrm_a_moe", {"global_batch": 4096, "ep": 8}, {"freeze_emb": True}),
    "LLM": ("llama3-8b", {"global_batch": 8, "seq_len": 4096}, {"lora_rank": 16}),
    "LLM_MoE": (
        "mixtral-8x7b",
        {"global_batch": 8, "seq_len": 4096, "ep": 8},
        {"freeze_layers": 16},
    ),
    "ViT": ("vit-l16", {"global_batch": 1024}, {"freeze_layers": 12}),
    "Seamless": ("seamless-m4t-v2-large", {"global_batch": 512}, {"freeze": ["speech_encoder"]}),
}


@pytest.mark.parametrize("name", TYPES)
def test_tuning_costs_less_than_pretraining_and_inference_less_again(name):
    model, keys, tuning = TYPES[name]
    assert pm.load_model(model).type == name
    tasks = {"type": "pretrain"}, {"type": "finetune", **tuning}, {"type": "inference"}
    # Decoding is a chain of small steps, so compare speech on one token.
    keys = {**keys, "output_tokens": 1} if name == "Seamless" else keys
    keys = {**keys, "table_tier": "hbm"} if name.startswith("DLRM") else keys  # a cache fills HBM
    full, tuned, forward = (pm.simulate(model, SYSTEM, keys | task) for task in tasks)
    assert full.step_time_s > tuned.step_time_s > forward.step_time_s > 0
    assert full.peak_memory_bytes > tuned.peak_memory_bytes > forward.peak_memory_bytes


def tune(**keys):
    return pm.simulate(
        "llama3-8b", SYSTEM, {"type": "finetune", "global_batch": 8, "seq_len": 2048, **keys}
    )


def flops(result, suffix):
    table = result.operations.query("category == 'gemm' and not name.str.contains('lora')")
    return (table["flops"] * table["count"])[table["name"].str.endswith(suffix)].sum()


def test_lora_trains_and_sends_only_its_adapters():
    adapters = 32 * 8 * ((4096 + 4096) + (4096 + 1024))
    result = tune(lora_rank=8, lora_targets=["q", "v"])
    assert result.memory_bytes["optimizer"] == pytest.approx(12 * adapters)
    assert result.domains["dp"].bytes == pytest.approx(adapters * 4 * 2 * 7 / 8)
    assert flops(result, "wgrad") == 0


def test_qlora_stores_the_layers_in_four_bits():
    layers = 32 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336)
    keys = {"lora_rank": 8, "seq_len": 8192}  # long enough that the host keeps up
    plain, quantised = tune(**keys), tune(**keys, quantize="nf4")
    saved = plain.memory_bytes["weights"] - quantised.memory_bytes["weights"]
    assert saved == pytest.approx(layers * (2 - 0.53125))
    assert quantised.step_time_s > plain.step_time_s


def test_gradients_stop_at_the_lowest_trained_layer():
    whole, upper, lower = tune(), tune(freeze_layers=16), tune(min_frozen_layer=16)
    half = 2 * 2048 * 16 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336)
    assert flops(upper, "dgrad") == pytest.approx(flops(whole, "dgrad") - half)
    assert flops(lower, "dgrad") == pytest.approx(flops(whole, "dgrad"))
    assert flops(lower, "wgrad") == pytest.approx(flops(whole, "wgrad") - half)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"freeze": ["emb", "transformer", "head"]}, "everything is frozen"),
        ({"freeze": ["transfomer"]}, "did you mean 'transformer'"),
        ({"lora_rank": 8, "lora_targets": ["gate_"]}, "did you mean 'gate'"),
        ({"quantize": "nf4"}, "needs lora_rank"),
    ],
)
def test_tuning_that_makes_no_sense_is_refused(keys, message):
    with pytest.raises(pm.ConfigError, match=message):
        tune(**keys)


def test_the_exchange_overlaps_the_bottom_mlp():
    task = {"global_batch": 65536}
    hidden = pm.simulate("dlrm_a", "zionex_128", task).domains["emb"]
    blocking = pm.simulate("dlrm_a", "zionex_128", task | {"framework": "tensorflow2-nvidia"})
    assert hidden.exposed_s < hidden.time_s
    assert blocking.domains["emb"].exposed_s == pytest.approx(blocking.domains["emb"].time_s)


def test_a_larger_image_has_more_patches():
    small, large = (
        pm.simulate(
            "vit-b16", SYSTEM, {"global_batch": 8, "image_size": size}
        ).operations.set_index("name")
        for size in (224, 384)
    )
    assert large.loc["q", "flops"] / small.loc["q", "flops"] == pytest.approx(577 / 197)


def test_speech_to_speech_is_mostly_a_host_bound_decoder():
    """PyTorch's profile of SeamlessM4T v2 at batch 1 gives the text decoder 61% of the time."""
    task = {"type": "inference", "target": "speech", "input_seconds": 10, "output_tokens": 32}
    result = pm.simulate("seamless-m4t-v2-large", {"gpu": "a100-sxm-80gb", "num_devices": 1}, task)
    assert set(result.modules_s) == {"speech_encoder", "text_decoder", "t2u", "vocoder"}
    assert result.modules_s["text_decoder"] > 0.5 * result.step_time_s
    assert "host" in result.bottleneck
    assert result.real_time_factor == pytest.approx(result.step_time_s / 10)
