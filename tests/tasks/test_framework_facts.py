"""What Megatron-LM and PyTorch FSDP are known to hold and send, worked by hand."""

import pytest

import perfmodel as pm
from perfmodel.parallel import RankGenerator, get_world
from perfmodel.parallel.ranks import rank_lists
from perfmodel.systems import seats

# Untied, with a vocabulary that needs no padding, so that sums come out exactly.
MODEL = pm.load_model("llama2-7b")
PARAMS, HIDDEN, LAYERS, TOKENS = MODEL.params, 4096, 32, 2048
ROOT = (2 * 32000 + 1) * HIDDEN  # the embedding, the head and the last norm


def train(devices=8, model=MODEL, **keys):
    task = {"seq_len": TOKENS, "global_batch": 32, **keys}
    return pm.simulate(model, {"gpu": "h100-sxm", "num_devices": devices}, task)


def state_per_param(result):
    return sum(result.memory_bytes[part] for part in ("weights", "gradients", "optimizer")) / PARAMS


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 18),
        ({"zero": 1}, 6 + 12 / 8),
        ({"precision": "fp16"}, 20 - 4),  # the fp32 gradient exists only during the update
        ({"precision": "fp16", "zero": 1}, 4 + 12 / 8),
        ({"precision": "fp32"}, 16),
        ({"precision": "fp32", "zero": 1}, 8 + 8 / 8),
        ({"zero": 3}, 16 / 8),
        ({"zero": 3, "shard_degree": 4}, 16 / 4),
        ({"zero": 1, "cp": 2}, 6 + 12 / 8),
        ({"master_weights": False}, 8),
        ({"optimizer": "sgd"}, 10),
    ],
)
def test_bytes_held_per_parameter(keys, expected):
    assert state_per_param(train(**keys)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 8),
        ({"grad_dtype": "bf16"}, 4),
        ({"zero": 1}, 4 + 2),
        # In each of four micro-batches. FSDP's root unit stays gathered for backward.
        ({"zero": 3}, 4 * (2 + 2 * (1 - ROOT / PARAMS) + 4)),
        ({"zero": 2}, 4 * (2 + 4)),
    ],
)
def test_bytes_sent_per_parameter(keys, expected):
    assert train(**keys).domains["dp"].bytes == pytest.approx(expected * PARAMS * 7 / 8)


def test_tensor_parallelism_sums_activations_twice_a_layer_in_each_pass():
    collectives = 4 * LAYERS + 2  # and once each for the embedding and the head
    each = TOKENS * HIDDEN * 2 * 2 * 7 / 8
    assert train(tp=8).domains["tp"].bytes == pytest.approx(32 * collectives * each)


def test_a_pipeline_message_is_cut_by_cp_and_tp():
    table = train(pp=2, tp=2, cp=2, sequence_parallel=True).operations
    assert set(table[table["domain"] == "pp"]["bytes"]) == {TOKENS * HIDDEN * 2 / 4}


@pytest.mark.parametrize("vpp", [1, 2, 4])
def test_the_bubble_of_equal_stages(vpp):
    result = train(4, {**MODEL.config, "vocab_size": 128}, pp=4, vpp=vpp)
    busy_s = result.step_time_s - result.bubble_s - result.breakdown_s["optimizer"]
    assert result.bubble_s / busy_s == pytest.approx((4 - 1) / (32 * vpp), rel=0.01)


def test_live_microbatches_by_stage():
    def activations(**keys):
        return [stage.memory_bytes["activations"] for stage in train(4, pp=4, **keys).stages]

    plain, interleaved = activations(), activations(vpp=2)
    one = plain[0] - plain[1]
    assert plain[0] / one == pytest.approx(4, rel=0.02)
    assert interleaved[0] / plain[0] == pytest.approx(1 + (4 - 1) / (4 * 2), rel=0.02)


def test_megatron_pads_the_vocabulary():
    table = train(tp=8, model="llama3-8b").operations.set_index("name")
    assert table.loc["head", "flops"] == pytest.approx(2 * TOKENS * HIDDEN * 129_024 / 8)


def test_more_tp_ranks_than_kv_heads_depends_on_the_framework():
    assert "qkv regather" in set(train(16, "llama3-70b", tp=16).operations["name"])
    with pytest.raises(pm.ConfigError, match="torchtitan can run tp 1, 2, 4 or 8"):
        train(16, "llama3-70b", tp=16, zero=3)


def test_an_expert_layer_routes_then_gathers_over_etp():
    result = train(16, "mixtral-8x7b", tp=2, ep=4, dispatcher="nccl")
    table = result.operations.query("`pass` == 'forward' and domain in ['ep', 'etp']")
    assert list(table["category"]) == ["all_to_all", "all_gather", "reduce_scatter", "all_to_all"]
    assert table["bytes"].iloc[0] == TOKENS / 2 * 2 * HIDDEN * 2


@pytest.mark.parametrize("order", ["tp-cp-ep-dp-pp", "tp-pp-ep-dp-cp", "pp-dp-ep-cp-tp"])
def test_the_engine_uses_the_rank_generators_groups(order):
    result = train(32, "mixtral-8x7b", tp=2, pp=2, ep=4, order=order)
    ranks = RankGenerator(tp=2, ep=4, dp=8, pp=2, cp=1, order=order)
    for name in ("tp", "pp", "dp", "ep"):
        expected = ranks.get_ranks(name, independent_ep=name == "ep")
        assert rank_lists(result.details.groups[name]) == expected


def test_the_fabric_seats_ranks_as_world_does():
    seated = seats(pm.load_system({"gpu": "h100-sxm", "num_devices": 32}))
    assert [seat.node for seat in seated] == [
        get_world(rank, 32, 8).global_node for rank in range(32)
    ]


def test_the_input_pipeline_bounds_the_step():
    fed = train()
    starved = train(loader_workers=2, loader_samples_per_s=0.1)
    assert starved.step_time_s == pytest.approx(32 / (8 * 2 * 0.1))
    assert starved.input_stall_s == pytest.approx(starved.step_time_s - fed.step_time_s)
    assert "input pipeline" in starved.bottleneck


def test_the_cost_of_a_whole_run():
    system = {"gpu": "h100-sxm", "num_devices": 8, "price_per_gpu_hour": 2.5}
    task = {"seq_len": 1000, "global_batch": 8, "train_tokens": 8e9, "zero": 1}
    result = pm.simulate(MODEL, system, task)
    hours = 1e6 * result.step_time_s / 3600
    assert (result.days, result.gpu_hours, result.dollars) == pytest.approx(
        (hours / 24, 8 * hours, 20 * hours)
    )
    assert 0.2 * 5.6 * hours < result.energy_kwh <= 5.6 * hours


MOE = {"tp": 2, "pp": 2, "cp": 2, "ep": 4, "zero": 1, "global_batch": 64, "seq_len": 8192}


@pytest.mark.parametrize(
    ("keys", "slower"),
    [
        ({"precision": "fp8"}, False),
        ({"tp_overlap": True}, False),
        ({"ep_overlap": True}, False),
        ({"compiled": True}, False),
        ({"grad_dtype": "bf16"}, False),
        ({"vpp": 2}, False),
        ({"dp_overlap": False}, True),
        ({"routing": "balanced"}, False),
        ({"attention": "flash2"}, True),
        ({"attention": "unfused"}, True),
        ({"dispatcher": "nccl"}, True),
        ({"year": 2022}, True),
        ({"pp_layers": [20, 12]}, True),
        ({"order": "pp-dp-ep-cp-tp"}, True),
        *(
            ({"recompute": mode}, True)
            for mode in ("attention", "modules", "moe", "per_op", "half", "full")
        ),
    ],
)
def test_each_key_moves_the_step_the_way_it_should(keys, slower):
    base, changed = (
        train(64, "mixtral-8x7b", **{**MOE, **each}).step_time_s for each in ({}, keys)
    )
    assert changed > base if slower else changed < base


def test_more_recomputation_keeps_less():
    modes = "none", "modules", "per_op", "full"
    kept = [train(recompute=mode).memory_bytes["activations"] for mode in modes]
    assert kept == sorted(set(kept), reverse=True)


def test_activations_match_the_count_of_korthikanti_et_al():
    """s b h (34 + 5 a s / h) / t bytes a layer, with sequence parallelism and unfused attention."""
    keys = {"tp": 8, "sequence_parallel": True, "attention": "unfused", "global_batch": 1}
    shallow, deep = (
        train(model={**pm.load_model("gpt3-175b").config, "num_hidden_layers": layers}, **keys)
        for layers in (1, 2)
    )
    added = deep.memory_bytes["activations"] - shallow.memory_bytes["activations"]
    assert added == pytest.approx(2048 * 12288 * (34 + 5 * 96 * 2048 / 12288) / 8)


@pytest.mark.parametrize(
    ("model", "depth", "keys", "saved_bytes"),
    [
        (
            {
                "type": "LLM",
                "hidden_size": 256,
                "intermediate_size": 896,
                "num_attention_heads": 4,
                "vocab_size": 1024,
            },
            "num_hidden_layers",
            {"seq_len": 128},
            3_414_016,
        ),
        (
            {"type": "ViT", "hidden": 256, "ffn": 1024, "heads": 4, "patch": 16, "image_size": 64},
            "layers",
            {},
            279_344,
        ),
        (
            {"type": "ViT", "hidden": 256, "ffn": 1024, "heads": 4, "patch": 16, "image_size": 64},
            "layers",
            {"type": "finetune", "freeze_transformer": True},
            174_896,
        ),
    ],
)
def test_a_layer_keeps_what_autograd_saves(model, depth, keys, saved_bytes):
    """Counted by saved-tensor hooks on transformers 5.27's Llama and ViT: bf16, SDPA, batch 2."""
    task = {"framework": "pytorch", "global_batch": 4, "micro_batch": 2, **keys}
    task["master_weights"] = False
    two, three = (
        pm.simulate(
            {**model, depth: layers}, {"gpu": "h100-sxm", "num_devices": 1}, task
        ).memory_bytes["activations"]
        for layers in (2, 3)
    )
    assert three - two == pytest.approx(saved_bytes, rel=0.01)
