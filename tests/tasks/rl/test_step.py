"""An RL step, against arithmetic by hand and against the tasks that its phases are made of."""

import json
import pickle

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.constants import priors
from perfmodel.tasks.rl.responses import Responses

GIB = 2**30
NODE = {"gpu": "h100-sxm", "num_devices": 8, "price_per_gpu_hour": 2}
TASK = {"type": "rl", "samples_per_step": 64, "input_len": 128, "output_len": 384}
TASK |= {"max_output_len": 2048, "reference": True}
EQUAL = {"max_output_len": 384, "train": {"micro_batch": 2, "global_batch": 32}}
# RL's own constants, at the values with which they add nothing.
BARE = {
    name: 1.0 if prior.unit == "ratio" else prior.low
    for name, prior in priors().items()
    if name.startswith("rl.")
}


def run(model="llama3-8b", system=NODE, calibration=BARE, **keys):
    return pm.simulate(model, system, TASK | keys, calibration=calibration)


def test_equal_lengths_give_the_training_and_serving_tasks_own_answers():
    phase_s = run(**EQUAL).phase_s
    layout = {"framework": "fsdp", "zero": 3, "seq_len": 512, "micro_batch": 2}
    update = layout | {"global_batch": 32, "recompute": "full", "grad_dtype": "fp32"}
    update["framework"] = {"base": "fsdp", "loss": "fused"}
    forward = layout | {"type": "inference", "global_batch": 64}
    served = {"type": "inference", "mode": "offline", "input_len": 128, "output_len": 384}
    served |= {"batch": 64, "num_requests": 64}
    update, forward, served = (pm.simulate("llama3-8b", NODE, x) for x in (update, forward, served))
    assert phase_s["update"] == pytest.approx(2 * update.step_time_s, rel=2e-3)
    assert phase_s["logprob"] == pytest.approx(forward.step_time_s, rel=2e-3)
    assert phase_s["rollout"] == pytest.approx(served.e2e_s, rel=2e-3)


def test_one_long_response_sets_a_small_batchs_rollout():
    decode = {"type": "inference", "mode": "decode", "input_len": 128, "output_len": 2048}
    each_s = pm.simulate("llama3-8b", NODE, decode).tpot_ms / 1e3
    long_tail = run(length_spread=2)
    assert long_tail.cases["rollout"].requests.output_tokens.max() == 2048
    assert long_tail.phase_s["rollout"] == pytest.approx(2048 * each_s, rel=0.05)
    shorter_mean = run(length_spread=2, output_len=300)
    assert shorter_mean.phase_s["rollout"] == pytest.approx(long_tail.phase_s["rollout"], rel=0.02)


@pytest.mark.parametrize("seed", range(8))
def test_responses_have_the_stated_mean_under_their_cap(seed):
    draw = np.random.default_rng(seed)
    cap = int(2 ** draw.uniform(8, 15))
    mean, spread = cap * draw.uniform(0.05, 1), draw.uniform(0, 2)
    lengths = Responses(mean, spread, cap).queue(2000, 2000)
    assert lengths.mean() == pytest.approx(mean, rel=0.01)
    assert 1 <= lengths.min() <= lengths.max() <= cap


def test_a_small_cache_slows_the_rollout_and_a_shared_prompt_relieves_it():
    keys = {"samples_per_step": 512, "input_len": 4096, "offload_between_phases": True}
    roomy, tight = (run(**keys, rollout={"memory_fraction": x}) for x in (0.8, 0.27))
    shared = run(**keys, rollout={"memory_fraction": 0.27}, samples_per_prompt=16)
    assert tight.phase_s["rollout"] > 1.3 * roomy.phase_s["rollout"]
    assert shared.phase_s["rollout"] < roomy.phase_s["rollout"]
    assert shared.phase_s["update"] == tight.phase_s["update"]


def test_colocated_phases_follow_each_other_and_only_rewards_leave_gpus_idle():
    result = run(critic=True, reward_s=3, steps=500)
    order = ["weight_sync", "rollout", "reward", "logprob", "reference", "values"]
    assert list(result.phase_s) == [*order, "critic_update", "update"]
    assert result.step_time_s == pytest.approx(sum(result.phase_s.values()))
    assert result.breakdown_s == result.phase_s
    assert result.waiting_share == pytest.approx(3 / result.step_time_s)
    assert result.dollars == pytest.approx(500 * result.step_time_s / 3600 * 8 * 2)
    assert 100 < result.gpu_power_w < 700


def test_staleness_overlaps_the_pools_but_for_the_weight_sync():
    turns, ahead = (run(rollout={"num_devices": 4}, max_staleness=n) for n in (0, 1))
    times = turns.phase_s
    training_s = times["logprob"] + times["reference"] + times["update"]
    assert turns.step_time_s == pytest.approx(sum(times.values()))
    assert ahead.phase_s == times
    assert ahead.step_time_s == pytest.approx(
        times["weight_sync"] + max(times["rollout"], training_s)
    )
    assert sum(ahead.breakdown_s.values()) == pytest.approx(ahead.step_time_s)
    waited_s = abs(times["rollout"] - training_s)
    assert ahead.waiting_share == pytest.approx(waited_s / 2 / ahead.step_time_s)
    further = run(rollout={"num_devices": 4}, max_staleness=4)
    assert times["rollout"] / 4 < further.phase_s["rollout"] < times["rollout"] / 2


def test_weights_cross_the_network_no_quicker_than_a_nodes_nics_allow():
    def sync_s(gbps):
        system = NODE | {"num_devices": 16, "nic_gbps_per_gpu": gbps}
        return run(system=system, rollout={"num_devices": 8}).phase_s["weight_sync"]

    least_s = 8.03e9 * 2 / (8 * 10e9 / 8)
    assert least_s < sync_s(10) < 2 * least_s
    assert sync_s(400) < least_s / 10


def test_what_the_trainer_keeps_can_crowd_the_engine_out_unless_it_is_offloaded():
    keys = {"rollout": {"memory_fraction": 0.85}, "train": {"max_num_tokens": 4096}}
    kept, offloaded = (run(**keys, offload_between_phases=x) for x in (False, True))
    beside = kept.phases["rollout"].memory_bytes
    assert beside["policy weights"] + beside["policy optimizer"] == pytest.approx(
        8.03e9 * 12 / 8, rel=0.01
    )
    assert {name for name, x in kept.phases.items() if x.verdict != "fits"} == {"rollout"}
    assert (kept.fits, kept.dollars_per_step) == (False, None)
    assert "the rollout phase does not fit" in kept.warnings[0]
    assert offloaded.fits
    assert offloaded.host_memory_bytes == pytest.approx(8.03e9 * 14 / 8, rel=0.01)
    assert offloaded.phase_s["update"] > kept.phase_s["update"] + 2 * 8.03e9 * 12 / 8 / 64e9
    small_host = NODE | {"host_memory_gib": 8}
    assert not run(system=small_host, **keys, offload_between_phases=True).fits


def test_an_engine_that_is_given_no_fraction_takes_what_the_trainer_leaves():
    for offloads in (False, True):
        rollout = run(offload_between_phases=offloads).phases["rollout"]
        assert 0.85 < rollout.peak_memory_bytes / rollout.capacity_bytes < 0.93


def test_other_frameworks_move_the_state_once_round_the_rollout():
    result = run(framework="nemo-rl", train={"tp": 2})
    assert list(result.phases)[:4] == ["offload", "weight_sync", "rollout", "reload"]
    assert "policy optimizer" not in result.phases["rollout"].memory_bytes
    assert "policy optimizer" in result.phases["logprob"].memory_bytes


def test_under_lora_the_base_is_the_reference_and_only_adapters_are_sent():
    apart = {"rollout": {"num_devices": 4}, "calibration": None}
    full, lora = run(**apart), run(**apart, train={"lora_rank": 16})
    assert lora.host_memory_bytes == 0
    assert lora.phase_s["weight_sync"] < full.phase_s["weight_sync"] / 10
    assert lora.phase_s["logprob"] > lora.phase_s["reference"]
    assert lora.phase_s["rollout"] > full.phase_s["rollout"]


def test_a_critic_or_a_reference_may_be_another_model():
    own, small = run(critic=True), run(critic="llama3.2-1b", reference="llama3.2-1b")
    for name in ("reference", "values", "critic_update"):
        assert small.phase_s[name] < own.phase_s[name] / 2
    assert small.phase_s["update"] == own.phase_s["update"]


def test_the_rollout_may_have_another_gpu_at_its_own_price():
    pool = {"num_devices": 4, "gpu": "h200-sxm"}
    same, other = run(rollout={"num_devices": 4}), run(rollout=pool | {"price_per_gpu_hour": 3})
    assert other.phase_s["rollout"] < 0.9 * same.phase_s["rollout"]
    assert other.phase_s["update"] == same.phase_s["update"]
    assert other.phases["rollout"].capacity_bytes > 130 * GIB
    assert other.dollars_per_step / other.step_time_s * 3600 == pytest.approx(4 * 2 + 4 * 3)
    assert run(rollout=pool).dollars_per_step is None


def test_padding_epochs_and_the_old_log_probs_are_paid_for_as_asked():
    plain = run(samples_per_step=512).phase_s
    padded = run(samples_per_step=512, train={"seq_len": 2176}).phase_s
    assert padded["update"] == pytest.approx(plain["update"] * 2176 / 512, rel=0.2)
    twice = run(samples_per_step=512, ppo_epochs=2, logprob=False).phase_s
    assert twice["update"] == pytest.approx(2 * plain["update"], rel=1e-3)
    assert "logprob" not in twice


def test_a_result_is_plain_data_and_its_operations_are_every_phases():
    result = run()
    assert json.loads(json.dumps(result.to_dict()))["phase_s"] == result.phase_s
    assert pickle.loads(pickle.dumps(result)).phase_s == result.phase_s
    phases = {name.split()[0] for name in result.operations["pass"]}
    assert phases == {"rollout", "logprob", "reference", "update"}


def test_a_sections_key_without_effect_is_named():
    idle = run(train={"dispatcher": "deepep", "zero": 3}, rollout={"enable_eplb": True, "tp": 2})
    names = [line.split()[0] for line in idle.warnings if "no effect" in line]
    assert names == ["rollout.enable_eplb", "train.dispatcher"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_staleness": 1}, "need rollout.num_devices"),
        ({"rollout": {"gpu": "h200-sxm"}}, "need rollout.num_devices"),
        ({"rollout": {"num_devices": 8}}, "must leave GPUs to train"),
        ({"rollout": {"tp": 3}}, "in rollout, tp must divide"),
        ({"rollout": {"batch": 3}}, "no use for 'batch'"),
        ({"rollout": {"memory_fracton": 0.5}}, "memory_fraction"),
        ({"train": {"global_batch": 48}}, "must divide samples_per_step"),
        ({"train": {"seq_len": 1024}}, "must hold the longest sample"),
        ({"train": {"tp": 0}}, "tp = 0"),
        ({"samples_per_prompt": 5}, "must divide samples_per_step"),
        ({"output_len": 4096}, "at most max_output_len"),
        ({"critic": "vit-b16"}, "needs language models"),
        ({"critic": 3}, "true, false, or a model"),
        ({"samples_per_step": 10**7}, "262144"),
        ({"type": "grpo"}, "rl"),
    ],
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises(pm.ConfigError, match=message):
        run(**keys)


def test_the_operations_of_an_update_count_six_flops_for_each_weight_and_token():
    result = run(**EQUAL | {"train": EQUAL["train"] | {"recompute": "none"}})
    rows = result.operations.query("category == 'gemm'")
    flops = rows.eval("flops * count").groupby(rows["pass"].str.split().str[0]).sum()
    weights, tokens = result.params - 128256 * 4096, 64 * 512 / 8  # the embedding is a lookup
    assert flops["update"] == pytest.approx(6 * weights * tokens, rel=0.01)
    assert flops["logprob"] == pytest.approx(2 * weights * tokens, rel=0.01)


def test_padding_is_paid_for():
    def share(padding):
        result = run(length_spread=0.2, train={"micro_batch": 4, "padding": padding})
        return result.cases["update"].padding_share

    assert share("max_length") == pytest.approx(1 - 512 / (128 + 2048))
    extra = 1.03 * 0.2 * 384  # the longest of four normal draws is 1.03 deviations up
    assert share("longest") == pytest.approx(extra / (512 + extra), rel=0.1)


def test_verl_keeps_one_16_bit_copy_of_the_logits():
    train = {"micro_batch": 32, "recompute": "none"}  # so that the peak is at the loss
    memory = run(samples_per_step=256, max_output_len=384, train=train).cases["update"].memory_bytes
    assert memory["logits"] == pytest.approx(32 * 512 * 128256 * 2, rel=0.05)


def test_a_quick_host_link_does_not_make_an_offload_quick():
    def offload_s(rate):
        system = NODE | {"host_gbytes_per_s": rate}
        return run(system=system, calibration=None, framework="nemo-rl").phase_s["offload"]

    state_bytes = 8.03e9 * (2 + 4 + 12 / 8)
    assert 3.5e9 < state_bytes / offload_s(64) < 14e9  # within twice miles' 7 GB/s
    assert 0.8 < offload_s(450) / offload_s(64) < 1
