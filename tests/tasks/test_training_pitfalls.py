"""Faults that users found in other estimators, each with the right answer."""

import pytest

import perfmodel as pm

GB = 1e9


def h100(num_devices, **keys):
    return {"gpu": "h100-sxm", "num_devices": num_devices, **keys}


def train(model, system, **keys):
    return pm.simulate(model, system, {"seq_len": 2048, "global_batch": 64, **keys})


def llama(**keys):
    return {**pm.load_model("llama3-8b").config, **keys}


def test_the_data_type_is_applied_once():
    task = {"type": "inference", "precision": "fp16", "global_batch": 1, "seq_len": 128}
    result = pm.simulate("llama3.1-70b", h100(1), task)
    assert result.memory_bytes["weights"] == pytest.approx(141.1 * GB, rel=1e-3)


def test_the_peak_is_more_than_the_model_state():
    small, large = (train("llama3-8b", h100(8), zero=3, micro_batch=size) for size in (1, 2))
    assert large.peak_memory_bytes > small.peak_memory_bytes
    assert all(
        small.memory_bytes[part] > 0 for part in ("activations", "logits", "gathered", "runtime")
    )
    assert sum(small.memory_bytes.values()) == pytest.approx(small.peak_memory_bytes)


def test_each_zero_stage_shards_one_thing_more():
    runs = [train("llama3-8b", h100(8), zero=zero, framework="other") for zero in range(4)]
    for part, first_sharded in (("optimizer", 1), ("gradients", 2), ("weights", 3)):
        whole = runs[0].memory_bytes[part]
        expected = [whole / 8 if zero >= first_sharded else whole for zero in range(4)]
        assert [run.memory_bytes[part] for run in runs] == pytest.approx(expected)
    assert [run.memory_bytes["gathered"] > 0 for run in runs] == [False, False, False, True]


def test_causal_attention_counts_half_the_square():
    result = train("llama3-8b", h100(8), seq_len=16384, global_batch=8)
    operations = result.operations.set_index("name")
    assert operations.loc["attention", "flops"] == 2 * 16384**2 * 4096
    assert result.mfu < 1
    assert "causal" in result.flop_convention


def test_experts_are_split_by_ep_and_their_activations_are_not():
    whole, split = (train("mixtral-8x7b", h100(8), ep=ep) for ep in (4, 8))
    assert split.params_per_device == pytest.approx(7.24e9, rel=1e-3)
    assert split.memory_bytes["activations"] == pytest.approx(whole.memory_bytes["activations"])


def test_a_job_that_cannot_start_says_by_how_much():
    result = train("llama3-405b", h100(1), global_batch=1)
    assert (result.fits, result.verdict) == (False, "does not fit")
    short_gib = (result.peak_memory_bytes - result.capacity_bytes) / 2**30
    assert f"{short_gib:,.1f} GiB short" in result.warnings[0]


def test_a_batch_that_does_not_divide_is_offered_the_nearest():
    with pytest.raises(pm.ConfigError, match=r"dp 23 does not divide 32.*23 or 46"):
        train("gpt3-175b", h100(1472), tp=8, pp=8, global_batch=32)


def test_the_operation_table_explains_a_collective():
    table = train("llama3-8b", h100(8), tp=8).operations
    row = table[table["name"] == "mlp output"].iloc[0]
    assert (row["category"], row["bytes"], row["ranks"]) == ("all_reduce", 2048 * 4096 * 2, 8)
    assert row["algorithm"]
    assert row["link"] == "scale-up"


@pytest.mark.parametrize(
    ("system", "tp", "crossing"),
    [
        (h100(16), 16, {"tp"}),
        (h100(16), 8, {"dp"}),
        ({"gpu": "gb200", "num_devices": 32}, 16, set()),
    ],
)
def test_the_link_follows_from_where_the_ranks_are(system, tp, crossing):
    domains = train("llama3-70b", system, tp=tp).domains
    assert {name for name, domain in domains.items() if domain.crosses_nodes} == crossing


def test_embedding_state_and_the_backward_exchange_are_counted():
    model = {**pm.load_model("dlrm-criteo").config, "tables": [{"rows": 10_000_000, "width": 128}]}
    model = {
        key: value for key, value in model.items() if not key.startswith(("table_", "num_t", "emb"))
    }
    task = {"global_batch": 8192, "optimizer": "adam"}
    memory = pm.simulate(model, h100(1), task).memory_bytes
    assert memory["weights"] + memory["optimizer"] == pytest.approx(15.36 * GB, rel=0.005)
    table = pm.simulate(model, h100(2), task).operations
    assert set(table[table["category"] == "all_to_all"]["pass"]) == {"forward", "backward"}


def test_a_layout_rule_offers_the_degrees_that_work():
    with pytest.raises(pm.ConfigError, match=r"28 heads.*megatron can run tp 1, 2 or 4"):
        train("qwen2.5-7b", h100(8), tp=8)
    uneven = train("qwen2.5-7b", h100(8), tp=8, framework="other")
    assert uneven.shard_imbalance == pytest.approx(4 / 3.5 - 1)


def test_layers_are_not_rounded_away():
    even, odd = (train(llama(num_hidden_layers=layers), h100(8), pp=8) for layers in (96, 97))
    assert sorted(stage.layers for stage in odd.stages) == [12] * 7 + [13]
    assert odd.step_time_s > even.step_time_s


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"global_batch": 0}, "global_batch = 0"),
        ({"global_batch": -1}, "global_batch = -1"),
        ({"seq_len": float("nan")}, "seq_len = nan"),
        ({"tp": True}, "tp = True"),
        ({"micro_bach": 1}, "did you mean 'micro_batch'"),
        ({"recompute": "ful"}, "did you mean 'full'"),
        ({"tp": 3}, "does not divide 8"),
        ({"dp": 4}, "dp is 4, not 8"),
        ({"ep": 2}, "ep needs experts"),
        ({"pp": 2, "pp_layers": [16, 15]}, "sum to 32"),
        ({"pp": 4, "vpp": 2, "global_batch": 6}, "multiples of pp"),
        ({"lora_rank": 8}, "needs type finetune"),
        ({"precision": "fp4"}, "has no fp4 rate"),
    ],
)
def test_nonsense_is_refused_by_name(keys, message):
    with pytest.raises(pm.ConfigError, match=message):
        train("llama3-8b", h100(8), **keys)


def test_a_sequence_past_the_models_positions_is_a_warning():
    assert any("positions" in text for text in train("gpt2", h100(8), seq_len=4096).warnings)
