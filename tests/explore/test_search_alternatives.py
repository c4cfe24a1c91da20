"""A search offloads or idles GPUs where that is quicker, and names a better batch or count."""

import re

import pytest

import perfmodel as pm

MODEL = {"type": "LLM", "hidden_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 16}
MODEL |= {"intermediate_size": 8192, "vocab_size": 32000}
PLAIN = {"seq_len": 2048, "global_batch": 64, "framework": "fsdp", "zero": 3, "recompute": "none"}


def node(gpus, **keys):
    return {"gpu": "h100-sxm", "num_devices": gpus, "price_per_gpu_hour": 2, **keys}


def test_gpus_that_no_layout_divides_stay_idle_and_are_paid_for():
    task = PLAIN | {"train_tokens": 1e9}
    seven, four = (pm.search(MODEL, node(gpus), task, top=1) for gpus in (7, 4))
    assert (seven.world_size.item(), seven.idle_gpus.item()) == (4, 3)
    assert seven.step_time_s.item() == pytest.approx(four.step_time_s.item())
    assert "4 of the 7 GPUs" in seven.attrs["warnings"][0]
    again = pm.simulate(MODEL, node(7), seven.attrs["task"])
    assert again.gpu_hours == pytest.approx(7 * 24 * again.days)
    assert again.dollars == pytest.approx(2 * again.gpu_hours)
    assert again.dollars == pytest.approx(7 / 4 * four.dollars.item())
    assert "gpu_hours" in pm.sweep(MODEL, node(7), task, {"system.num_devices": [7]}, best="time")


def test_a_second_node_behind_a_slow_network_stays_idle():
    one, two = (pm.search(MODEL, node(n, nic_gbps_per_gpu=0.1), PLAIN, top=3) for n in (8, 16))
    assert two.step_time_s[0] == pytest.approx(one.step_time_s[0])
    assert two.world_size[0] == 8
    busy = pm.search(MODEL, node(16, nic_gbps_per_gpu=0.1), PLAIN, top=1, where="idle_gpus == 0")
    assert busy.step_time_s.item() > two.step_time_s[0]


def test_offload_is_chosen_where_it_makes_room_for_a_quicker_step():
    host = {"host_gbytes_per_s": 2000, "host_update_gparams_per_s": 500}
    task = {"seq_len": 8192, "global_batch": 16, "framework": "hf", "zero": 1, "cp": 1}
    task |= {"offload_params": False, "offload_activations": False}
    kept = pm.simulate(MODEL, node(1), task | {"offload_optimizer": True}).peak_memory_bytes
    system = node(1, gpu={"base": "h100-sxm", "hbm_gib": 1.13 * kept / 2**30}, **host)
    free, forced, barred = (
        pm.search(MODEL, system, task | keys, top=1)
        for keys in ({}, {"offload_optimizer": True}, {"offload_optimizer": False})
    )
    assert free.step_time_s.item() == pytest.approx(forced.step_time_s.item())
    assert barred.empty or free.step_time_s.item() < barred.step_time_s.item()


def test_a_batch_that_the_gpus_divide_is_named_with_its_true_gain():
    given = pm.search(MODEL, node(8), PLAIN | {"global_batch": 62}, top=1)
    batch, gain = re.search(r"global_batch (\d+), .* (\d+)%", given.attrs["warnings"][-1]).groups()
    other = pm.search(MODEL, node(8), PLAIN | {"global_batch": int(batch)}, top=1)
    assert abs(int(batch) / 62 - 1) <= 0.15
    assert round(100 * (1 - given.samples_per_s.item() / other.samples_per_s.item())) == int(gain)
    assert not other.attrs["warnings"]


def test_fewer_gpus_are_named_where_they_are_cheaper():
    wide, narrow = (
        pm.search(MODEL, node(n, nic_gbps_per_gpu=25), PLAIN, by="cost", top=1) for n in (16, 8)
    )
    gain = 1 - narrow.dollars_per_step.item() / wide.dollars_per_step.item()
    assert f"on 8 GPUs the cost would be {gain:.0%} lower" in wide.attrs["warnings"][0]


def test_long_fine_tuning_under_hf_gets_context_parallelism():
    task = {"type": "finetune", "framework": "hf", "fused_loss": True, "seq_len": 65536}
    best = pm.search("qwen3-32b", node(16), task | {"global_batch": 16}, top=1).attrs["task"]
    assert best["cp"] > 1 and not best.get("offload_activations")
