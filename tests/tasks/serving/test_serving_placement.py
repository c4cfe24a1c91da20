"""DistConfig's collectives, as LMDeploy's source has them, and formats by module."""

import pytest

import perfmodel as pm
from perfmodel.costs.serving import idle_share

H200 = {"gpu": "h200-sxm", "num_devices": 8}


def decode(model, system=H200, **keys):
    return pm.simulate(model, system, {"mode": "decode", "routing": "balanced", **keys})


def sent(result):
    """By name and kind: how often each collective runs in a step, over its ranks and bytes."""
    table = result.operations.dropna(subset="domain")
    return {
        key: (round(rows["count"].sum()), rows["ranks"].iloc[0], rows["bytes"].iloc[0])
        for key, rows in table.groupby(["name", "category"])
    }


def test_default_mode_has_two_all_reduces_a_layer():
    found = sent(decode("llama3-8b", tp=8, batch=16))
    for name in ("attention output", "mlp output"):
        assert found[name, "all_reduce"] == (32, 8, 16 * 4096 * 2)
    assert not decode("llama3-8b", batch=16).domains


def test_dp_tp_gathers_over_one_group_and_scatters_over_another():
    found = sent(decode("llama3-8b", tp=8, dp=4, batch=16))
    assert found["attention output", "all_reduce"] == (32, 2, 4 * 4096 * 2)
    assert found["mlp input", "all_gather"] == (32, 4, 16 * 4096 * 2)
    assert found["mlp output", "reduce_scatter"] == (32, 8, 2 * 16 * 4096 * 2)


def test_dp_tp_experts_gather_three_tensors():
    found = sent(decode("mixtral-8x7b", tp=8, dp=8, batch=16))
    assert sorted(found) == [
        ("expert ids", "all_gather"),
        ("expert weights", "all_gather"),
        ("experts input", "all_gather"),
        ("experts output", "reduce_scatter"),
    ]


def test_expert_parallelism_splits_dispatches_combines_and_rejoins():
    found = sent(decode("deepseek-v3", tp=2, dp=4, ep=8, batch=32, weights="fp8"))
    assert found["dispatch", "all_to_all"] == (58, 8, 4 * 8 * 7168)  # in fp8
    assert found["combine", "all_to_all"] == (58, 8, 4 * 8 * 7168 * 2)
    assert found["rejoin tokens", "all_gather"] == (58, 2, 8 * 7168 * 2)
    assert found["mlp output", "all_reduce"][0] == 3  # the shared expert is replicated
    one_token = sent(decode("deepseek-v3", tp=2, dp=4, ep=8, batch=4, weights="fp8"))
    assert ("rejoin tokens", "all_gather") not in one_token


def test_a_shared_expert_shares_the_routed_all_reduce():
    found = sent(decode("deepseek-v3", tp=8, ep=8, batch=8))
    assert (found["experts output", "all_reduce"][0], found["mlp output", "all_reduce"][0]) == (
        58,
        3,
    )
    assert ("dispatch", "all_to_all") not in found
    found = sent(decode("deepseek-v3", tp=8, ep=8, batch=8, engine="lmdeploy"))
    assert (found["dispatch", "all_to_all"][0], found["mlp output", "all_reduce"][0]) == (58, 61)


def test_two_batch_overlap_keeps_the_bytes_and_doubles_the_calls():
    system = {"gpu": "h200-sxm", "num_devices": 32}

    def pair(**keys):
        keys = {"dp": 32, "ep": 32, "weights": "fp8", **keys}
        return [decode("deepseek-v3", system, enable_microbatch=x, **keys) for x in (False, True)]

    plain, halved = pair(mode="prefill", input_len=4096, batch=128)
    assert halved.domains["ep"].bytes == pytest.approx(plain.domains["ep"].bytes)
    assert sent(halved)["dispatch", "all_to_all"][0] == 116
    assert halved.ttft_ms < 0.9 * plain.ttft_ms
    plain, halved = pair(batch=128)
    assert halved.tpot_ms > plain.tpot_ms  # small batches read the weights twice for nothing
    plain, halved = pair(batch=32)
    assert halved.tpot_ms == plain.tpot_ms  # one request a rank cannot be halved


def test_redundant_experts_cost_memory_and_even_the_load():
    keys = {"dp": 8, "ep": 8, "mode": "prefill", "batch": 64, "routing": "real"}
    plain, spread = (decode("deepseek-v3", enable_eplb=x, **keys) for x in (False, True))
    assert spread.params_per_device - plain.params_per_device == 58 * 4 * 3 * 7168 * 2048
    assert spread.ttft_ms < plain.ttft_ms < decode("deepseek-v3", expert_load=3, **keys).ttft_ms


def test_discarded_degrees_and_idle_switches_are_reported():
    warnings = " ".join(decode("llama3-8b", tp=2, mlp_tp=4, enable_eplb=True).warnings)
    assert "mlp_tp = 4 is discarded" in warnings
    assert "enable_eplb has no effect" in warnings


def test_simulations_agree_with_the_reference_cases(cases):
    system = {"gpu": "h200-sxm", "num_devices": 4096}
    model = pm.load_model("deepseek-v3")
    for case in cases("dist_config")[::4]:
        keys = {key: value for key, value in case["given"].items() if value is not None}
        task, expected = {"engine": "other", "mode": "decode", **keys}, case["expected"]
        if expected and expected["attn_tp"] * keys.get("dp", 1) == expected["world_size"]:
            assert pm.simulate(model, system, task).replicas == 4096 // expected["world_size"]
        else:
            with pytest.raises(pm.ConfigError):
                pm.simulate(model, system, task)


def test_an_int4_moe_is_stored_as_its_checkpoint_is():
    """Mixtral's AWQ checkpoint, of 24.7 GB, quantises attention; Kimi K2 Thinking's does not."""

    def weights(model, **keys):
        return decode(model, weights="int4", **keys).memory_bytes["weights"]

    assert weights("mixtral-8x7b") == pytest.approx(24.7e9, rel=0.03)
    assert weights("kimi-k2") == weights("kimi-k2", attention_weights="bf16", mlp_weights="bf16")


def test_a_four_bit_moe_can_keep_attention_wider():
    experts = 32 * 8 * 3 * 4096 * 14336
    result = decode("mixtral-8x7b", weights="int4", attention_weights="bf16")
    expected = experts * 0.53125 + (result.params - experts) * 2
    assert result.memory_bytes["weights"] == pytest.approx(expected)
    attention = 32 * 4096 * (2 * 4096 + 2 * 1024)
    narrower = decode("mixtral-8x7b", weights="int4", attention_weights="fp8")
    assert narrower.memory_bytes["weights"] == pytest.approx(expected - attention)


def test_weight_only_formats_speed_up_decode_but_not_prefill():
    def times(weights):
        result = decode("llama3-8b", mode="static", input_len=4096, weights=weights)
        return result.ttft_ms, result.tpot_ms

    plain, fp8, int4 = map(times, ("bf16", "fp8", "int4"))
    assert fp8[0] < plain[0] < int4[0]
    assert int4[1] < fp8[1] < plain[1]


def test_distinct_experts_follow_the_urn_when_routing_is_uniform():
    assert idle_share(8 / 256, 32, 1e9) == pytest.approx((1 - 8 / 256) ** 32)
    assert idle_share(8 / 256, 1, 1.0) == 1 - 8 / 256
    assert idle_share(8 / 256, 32, 1.0) > idle_share(8 / 256, 32, 10.0)


def test_pcie_cards_share_a_host_unless_a_network_is_given():
    system = {"gpu": "l40s", "num_devices": 4, "gpus_per_node": 1}
    assert decode("llama3-8b", system, tp=4).domains["tp"].link == "pcie"
    networked = {**system, "nic_gbps_per_gpu": 100}
    assert decode("llama3-8b", networked, tp=4).domains["tp"].link == "nic"
