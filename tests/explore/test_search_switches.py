import pytest

import perfmodel as pm

JOB = {"seq_len": 4096, "global_batch": 32}
CLUSTER = {"gpu": "h100-sxm", "num_devices": 16, "nic_gbps_per_gpu": 25}


def test_the_winner_is_near_that_of_a_sweep_over_every_switch():
    job = JOB | {"framework": "other", "zero": 1, "cp": 1, "micro_batch": 1, "recompute": "none"}
    over = {"tp": [1, 2, 4, 8], "pp": [1, 2, 4, 8], "vpp": [1, 2, 4, 8]}
    over |= {"tp_overlap": [False, True], "sequence_parallel": [False, True]}
    over |= {"pp_balance": ["layers", "flops"], "pp_schedule": ["1f1b", "zb1p", "zb2p", "zbv"]}
    every = pm.sweep("llama3-8b", CLUSTER, job, {f"task.{key}": v for key, v in over.items()})
    roomy = every[every.peak_memory_bytes <= 0.9 * every.capacity_bytes]
    best = pm.search("llama3-8b", CLUSTER, job, top=1)
    assert best.step_time_s.item() <= 1.01 * roomy.step_time_s.min()
    assert pm.simulate("llama3-8b", CLUSTER, best.attrs["task"]).step_time_s == pytest.approx(
        best.step_time_s.item()
    )
    assert pm.search("llama3-8b", CLUSTER, job).attrs["task"] == best.attrs["task"]


def test_it_recomputes_no_more_layers_than_it_must():
    job = {"seq_len": 8192, "global_batch": 512, "framework": "fsdp", "offload_activations": False}
    task = pm.search("llama3-70b", "h100-512", job, top=1).attrs["task"]
    fewer = task | {"recompute_layers": task["recompute_layers"] - 1}
    verdicts = [pm.simulate("llama3-70b", "h100-512", each).verdict for each in (task, fewer)]
    assert verdicts == ["fits", "marginal"]


@pytest.mark.parametrize(("framework", "has_cp"), [("fsdp", False), ("hf", True)])
def test_a_stack_without_model_parallelism_gets_none(framework, has_cp):
    table = pm.search("llama3-8b", CLUSTER, JOB | {"framework": framework}, top=None)
    assert (table[["tp", "pp", "vpp"]] == 1).all(axis=None)
    assert (table.cp > 1).any() == has_cp


def test_megatron_gets_only_what_it_starts_with():
    table = pm.search(
        "mixtral-8x7b", "h200-64", JOB | {"global_batch": 256, "framework": "megatron"}
    )
    assert set(table.pp_schedule) == {"1f1b"}
    assert table.ep_overlap.any()
    assert table.query("ep_overlap and pp > 1 and vpp == 1").empty
    assert table.query("tp_overlap and not sequence_parallel").empty


def test_offload_comes_only_where_it_is_needed_or_quicker():
    job = JOB | {"framework": "hf"}
    assert "offload_optimizer" not in pm.search("llama3-8b", "h100-8", job)
    alone = {"gpu": "h100-sxm", "num_devices": 1}
    table = pm.search("llama3-8b", alone | {"host_memory_gib": 200}, job)
    assert table.offload_optimizer.all()
    assert "offload" in table.attrs["warnings"][0]
    assert pm.search("llama3-8b", alone | {"host_memory_gib": 32}, job).empty
