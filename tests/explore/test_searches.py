"""A search finds what brute force finds, and each of its rows is what `simulate` says."""

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.explore.search.training_candidates import LAYOUT_KEYS

SMALL = {"gpu": {"base": "h100-sxm", "hbm_gib": 12}, "num_devices": 8, "gpus_per_node": 4}
SMALL |= {"nic_gbps_per_gpu": 100, "price_per_gpu_hour": 2}
TASK = {"global_batch": 16, "seq_len": 4096}
DENSE = {"type": "LLM", "hidden_size": 2048, "num_hidden_layers": 7, "num_attention_heads": 16}
DENSE |= {"intermediate_size": 8192, "vocab_size": 32000}
EXPERTS = {**pm.load_model("mixtral-8x7b").config, "num_hidden_layers": 3, "hidden_size": 1024}
POWERS = [1, 2, 4, 8]


def layout_of(table, index):
    return table[[key for key in LAYOUT_KEYS if key in table]].to_dict("records")[index]


@pytest.mark.parametrize(
    ("model", "given", "over"),
    [
        (DENSE, {"recompute": "none"}, {"zero": [0, 1, 2, 3]}),
        (EXPERTS, {"zero": 1, "recompute": "full"}, {"ep": POWERS, "etp": POWERS}),
    ],
)
def test_the_winner_is_that_of_a_plain_sweep(model, given, over):
    over = dict.fromkeys(("tp", "pp", "cp", "shard_degree"), POWERS) | over
    over |= {"vpp": range(1, 10), "micro_batch": [*POWERS, 16], "sequence_parallel": [False, True]}
    given = given | {"tp_overlap": False, "ep_overlap": False, "pp_balance": "layers"}
    given |= {"framework": "other", "pp_schedule": "1f1b"}
    every = pm.sweep(model, SMALL, TASK | given, {f"task.{key}": v for key, v in over.items()})
    roomy = every[every.peak_memory_bytes <= 0.9 * every.capacity_bytes]
    assert 0 < len(roomy) < every.valid.sum()
    best = pm.search(model, SMALL, TASK | given, top=1)
    assert best.step_time_s.item() == pytest.approx(roomy.step_time_s.min(), rel=1e-9)


@pytest.mark.parametrize(
    ("model", "given", "by", "column"),
    [
        (DENSE, {}, "time", "step_time_s"),
        (DENSE, {"framework": "nanotron", "tp_overlap": True}, "cost", "dollars_per_step"),
        (DENSE, {"zero": 1, "order": "tp-cp-pp-dp"}, "energy", "energy_per_step_j"),
        (EXPERTS, {"framework": "megatron", "ep_overlap": True}, "time", "step_time_s"),
        (EXPERTS, {"zero": 3}, "energy", "energy_per_step_j"),
    ],
)
def test_pruning_keeps_the_best(model, given, by, column):
    every = pm.search(model, SMALL, TASK | given, by=by, top=None)
    best = pm.search(model, SMALL, TASK | given, by=by, top=20)
    assert "cannot be among the best" not in every.attrs["rejected"]
    assert len(best) == 20 < len(every) and (np.diff(every[column]) > -1e-9).all()
    assert best[column].tolist() == pytest.approx(every[column][:20].tolist(), rel=1e-9)
    assert best.attrs["candidates"] == every.attrs["candidates"]
    assert not every.duplicated([key for key in LAYOUT_KEYS if key in every]).any()


@pytest.mark.parametrize(
    ("model", "system", "task"),
    [
        (DENSE, SMALL, TASK),
        (DENSE, SMALL, {**TASK, "type": "inference"}),
        (DENSE, SMALL, {**TASK, "pp_layers": [2, 2, 2, 1], "zero": 1}),
        (DENSE, SMALL, {**TASK, "qos": "auto", "zero": 1, "cp": 1, "tp": 2, "pp": 1}),
        (EXPERTS, SMALL, {**TASK, "type": "finetune", "lora_rank": 8, "zero": 3}),
        ("vit-l16", SMALL, {"global_batch": 64, "zero": 0}),
        ("whisper-large-v3", "h100-8", {"global_batch": 16, "zero": 3}),
        ("dlrm-criteo", "h100-8", {"global_batch": 8192, "sharding": "auto"}),
        ("dlrm-criteo", "h100-8", {"global_batch": 8192, "tp": 1, "zero": 0}),
        (
            "dlrm_a",
            "zionex_128",
            {"emb_parallel": "mp", "emb_parallel_degree": "128", "local_emb_bs": 65536},
        ),
        ("qwen3-235b-a22b", "h200-64", {"type": "inference", "input_len": 512, "batch": 256}),
    ],
)
def test_each_row_equals_simulate(model, system, task):
    table = pm.search(model, system, task, top=30)
    assert table.valid.all() and table.fits.all()
    for index in np.linspace(0, len(table) - 1, 4).astype(int):
        result = pm.simulate(model, system, task | layout_of(table, index))
        assert result.cost_model == table.cost_model[index]
        assert result.step_time_s == pytest.approx(table.step_time_s[index], rel=1e-9)
        assert result.peak_memory_bytes == pytest.approx(table.peak_memory_bytes[index], rel=1e-9)
    saved = pm.simulate(model, system, table.attrs["task"])
    assert saved.samples_per_s == pytest.approx(table.samples_per_s.max(), rel=1e-9)


def test_given_keys_stay_and_the_framework_limits_the_rest():
    table = pm.search(DENSE, SMALL, {**TASK, "framework": "nanotron", "tp": 2}, top=None)
    assert set(table.tp) == {2} and set(table.vpp) == set(table.cp) == {1}
    assert set(table.zero) == {0, 1} and set(table.recompute) == {"none", "full"}


def test_a_switch_with_nothing_to_act_on_is_tried_once():
    table = pm.search(DENSE, SMALL, {**TASK, "zero": 0, "recompute": "full"}, top=None)
    assert not table[table.tp == 1].sequence_parallel.any() and table.sequence_parallel.any()
    assert set(table[table.pp == 1].vpp) == {1}
    assert (table.shard_degree == table.dp * table.cp).all()


def test_an_illegal_given_degree_is_the_reason_for_every_candidate():
    table = pm.search(DENSE, SMALL, {**TASK, "tp": 3, "zero": 1, "recompute": "none"})
    assert table.empty and table.attrs["nearest_miss"] is None
    assert list(table.attrs["rejected"]) == ["tp x cp x pp must divide num_devices"]


def test_tables_that_cannot_fit_rule_out_only_their_own_layouts():
    system = {**SMALL, "gpu": {"base": "h100-sxm", "hbm_gib": 24}}
    task = {"global_batch": 4096, "sharding": "row_wise", "table_tier": "hbm"}
    table = pm.search("dlrm-criteo", system, task)
    dense = {"mlp_parallel": "ddp", "mlp_parallel_degree": "8", "emb_parallel": "mp,ddp"}
    task |= dense
    halved = pm.simulate("dlrm-criteo", system, {**task, "emb_parallel_degree": "4,2"})
    assert not halved.fits and set(table.emb_parallel_degree) == {"8"}


def test_the_margin_is_left_free():
    table = pm.search(DENSE, SMALL, {**TASK, "zero": 1}, margin=0.4)
    assert (table.peak_memory_bytes <= 0.6 * 12 * 2**30).all()
    assert table.attrs["rejected"]["fits, but not with the margin"] > 0


def test_with_none_that_fits_it_gives_the_nearest_miss_and_the_fewest_gpus():
    task = {"global_batch": 96, "seq_len": 4096, "framework": "megatron"}
    task |= {"offload_optimizer": False}

    def on(gpus):
        return pm.search("llama3-70b", {"gpu": "h100-sxm", "num_devices": gpus}, task, top=1)

    table = on(8)
    miss, fewest = table.attrs["nearest_miss"], table.attrs["fewest_gpus"]
    result = pm.simulate("llama3-70b", "h100-8", miss["task"])
    assert table.empty and not result.fits
    assert result.peak_memory_bytes == pytest.approx(miss["peak_memory_bytes"])
    assert fewest * 80e9 > 70e9 * 16  # mixed-precision Adam holds 16 bytes a parameter at least
    assert len(on(fewest)) == 1 and on(fewest - 8).empty


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ({}, {}, "needs 'global_batch'"),
        (TASK, {"by": "speed"}, "choose from cost, energy, time"),
        (TASK, {"by": "cost"}, "price_per_gpu_hour"),
        (TASK, {"margin": 10}, "a share below 1"),
        (TASK, {"top": 0}, "whole number from 1"),
        ({**TASK, "precision": "fp8"}, {}, "has no fp8 rate"),
    ],
)
def test_bad_searches_are_refused(task, options, message):
    with pytest.raises(pm.ConfigError, match=message):
        pm.search("gpt2", {"gpu": "a100-sxm-80gb", "num_devices": 8}, task, **options)
