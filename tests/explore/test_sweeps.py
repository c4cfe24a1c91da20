"""A sweep's rows are what `simulate` says of each point."""

import math
import subprocess
import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.config import with_key
from perfmodel.explore import batch
from perfmodel.files import read_config
from perfmodel.systems.cluster import with_system_keys

H100 = {"gpu": "h100-sxm", "num_devices": 32, "price_per_gpu_hour": 2}
TRAIN = {"global_batch": 96, "seq_len": 2048}
RATES = {"system.nic_gbps_per_gpu": [50, 400], "system.gpu.hbm_gbytes_per_s": [900, 3000.5]}
DEGREES = {"task.tp": [1, 2, 3, 16], "task.pp": [1, 2, 4], "task.cp": [1, 2]}
SERVE = {"type": "inference", "input_len": 512, "output_len": 64}

SWEEPS = {
    "dense": ("llama3-8b", H100, TRAIN, {**DEGREES, "task.vpp": [1, 2], **RATES}),
    "zero": (
        "llama3.2-1b",
        H100,
        {**TRAIN, "train_tokens": 1e9},
        {"task.zero": [0, 1, 2, 3], **DEGREES, "task.shard_degree": [1, 2, 4], **RATES},
    ),
    "switches": (
        "gpt2",
        H100,
        {**TRAIN, "seq_len": 1024, "zero": 1, "attention": "unfused", "tp_overlap": True},
        {
            "task.cp_kind": ["ring", "all_to_all", "all_gather"],
            "task.sequence_parallel": [False, True],
            **DEGREES,
            "task.micro_batch": [1, 3],
        },
    ),
    "frameworks": (
        "llama2-7b",
        H100,
        {**TRAIN, "zero": 1},
        {"task.framework": ["other", "nanotron", "deepspeed", "fsdp"], **DEGREES},
    ),
    "sizes": (
        "mistral-7b",
        {"gpu": "a100-sxm-80gb"},
        {"zero": 3, "recompute": "full"},
        {
            "system.num_devices": [1, 4, 12, 48, 1024],
            "task.global_batch": [48, 1024],
            "task.seq_len": [100, 16384],
            "task.tp": [1, 4],
            "task.pp": [1, 3],
            "system.gpu.hbm_gib": [16, 80],
        },
    ),
    "experts": (
        "deepseek-v3",
        {**H100, "num_devices": 128},
        {"global_batch": 256, "seq_len": 4096, "zero": 1, "routing": "real", "precision": "fp8"},
        {"task.ep": [1, 8, 32], "task.etp": [1, 2], **DEGREES, "task.ep_overlap": [False, True]},
    ),
    "experts on shared tokens": (
        "mixtral-8x7b",
        H100,
        {**TRAIN, "framework": "other", "zero": 3},
        {"task.ep": [1, 2, 8], "task.etp": [1, 2], **DEGREES},
    ),
    "fabrics": (
        "llama3-8b",
        {**H100, "num_devices": 96, "network": {"nodes_per_leaf": 2}},
        {**TRAIN, "zero": 1, "framework": "other"},
        {
            "system.gpu": ["h100-sxm", "mi300x"],
            "system.gpus_per_node": [4, 8],
            "system.network.topology": ["rail", "rail_only", "fat_tree"],
            "system.network.oversubscription": [1, 4],
            "system.gpu.scaleup_gbytes_per_s": [50, 450],
            "task.tp": [1, 3, 8],
            "task.pp": [1, 2],
        },
    ),
    "faults": (
        "llama3.2-1b",
        {**H100, "network": {"degraded": {"nic3": 0.25}, "slow_gpus": {"12": 0.5}}},
        {**TRAIN, "zero": 1},
        {"system.num_devices": [8, 16, 32], "task.tp": [1, 8], "task.pp": [1, 2], **RATES},
    ),
    "given split": (
        "llama3-8b",
        H100,
        {**TRAIN, "pp_layers": [7, 9, 9, 7]},
        {**DEGREES, "task.vpp": [1, 2]},
    ),
    "qos": (
        "llama3.2-1b",
        H100,
        {**TRAIN, "zero": 1},
        {"task.qos": ["auto", "{tp:low,dp:high}"], "task.tp": [2, 3], "task.pp": [1, 2], **RATES},
    ),
    "lora": (
        "llama3-8b",
        H100,
        {**TRAIN, "type": "finetune", "quantize": "nf4"},
        {"task.lora_rank": [8, 64], "task.freeze_layers": [0, 8], **DEGREES},
    ),
    "forward": ("qwen3-8b", H100, {**TRAIN, "type": "inference"}, {**DEGREES, **RATES}),
    "model keys": (
        "gpt2",
        H100,
        {"global_batch": 64},
        {"model.num_hidden_layers": [2, 0, 48], "task.pp": [1, 2, 8]},
    ),
    "dlrm": (
        "dlrm-dcnv2",
        H100,
        {"precision": "fp16"},
        {
            "task.sharding": ["auto", "row_wise"],
            "system.num_devices": [1, 8, 32],
            "task.global_batch": [4096, 65536],
            "system.gpu.hbm_gib": [16, 80],
            "task.tp": [1, 2],
        },
    ),
    "madmax": (
        "dlrm_a_transformer",
        "zionex_128",
        "dlrm_transformer_train",
        {**RATES, "system.utilisation.flops_util": [0.3, 0.9]},
    ),
    "madmax keys": ("dlrm_a", "zionex_128", "dlrm_train", {"system.ibroce_bw": [1e10, 5e10]}),
    "vit": (
        "vit-l16",
        H100,
        {"global_batch": 256, "loader_workers": 4},
        {"task.image_size": [224, 384], "task.loader_samples_per_s": [10, 1e4], **DEGREES},
    ),
    "kernel by length": (
        "vit-b16",
        H100,
        {"type": "inference", "framework": "fastertransformer", "global_batch": 32},
        {"task.image_size": [224, 384]},
    ),
    "speech": (
        "seamless-m4t-v2-large",
        H100,
        {"global_batch": 64, "target": "speech"},
        {
            "task.type": ["pretrain", "inference"],
            "task.input_seconds": [2.5, 30],
            "task.output_seconds": [1, 20],
            "task.tp": [1, 2],
            "task.pp": [1, 2],
        },
    ),
    "serving": (
        "llama3-70b",
        "h100-8",
        SERVE,
        {
            "task.mode": ["static", "concurrency", "offline", "prefill", "decode"],
            "task.tp": [1, 3, 4, 8],
            "task.pp": [1, 2],
            "task.batch": [1, 64, 2048],
            "system.gpu.hbm_gib": [80, 141],
        },
    ),
    "long axes": (
        "llama3-8b",
        H100,
        {**TRAIN, "zero": 1},
        {
            "task.global_batch": [96 * n for n in range(1, 14)],
            "task.seq_len": [512 * n for n in range(1, 14)],
            "task.tp": [1, 3, 8],
            "task.pp": [1, 4],
        },
    ),
    "long axis on faults": (
        "llama3.2-1b",
        {**H100, "network": {"degraded": {"nic3": 0.25}}},
        {**TRAIN, "zero": 1, "pp": 2, "pp_layers": [9, 7]},
        {"task.global_batch": [32 * n for n in range(1, 14)], "task.tp": [1, 8]},
    ),
    "long axis of requests": (
        "llama3-70b",
        "h100-8",
        {**SERVE, "mode": "concurrency"},
        {"task.batch": list(range(1, 260, 20)), "task.tp": [2, 3, 8]},
    ),
    "serving experts": (
        "qwen3-235b-a22b",
        "h200-64",
        {**SERVE, "batch": 256, "acceptance_rate": 0.7},
        {
            "task.tp": [1, 8],
            "task.dp": [1, 2, 8],
            "task.ep": [1, 8, 16],
            "task.speculative_tokens": [0, 2],
            "task.prefix_hit_rate": [0, 0.5],
        },
    ),
}
POINTS_CHECKED = 10


def simulate_point(configs, point):
    data = {kind: read_config(kind, source)[0] for kind, source in configs.items()}
    for key, value in point.items():
        kind, _, path = key.partition(".")
        if kind == "system":
            data[kind] = with_system_keys(data[kind], {path: value})
        else:
            data[kind] = with_key(data[kind], path, value)
    return pm.simulate(**data)


@pytest.mark.parametrize("name", SWEEPS)
def test_each_row_equals_simulate(name):
    model, system, task, over = SWEEPS[name]
    table = pm.sweep(model, system, task, over)
    points = [dict(zip(over, values, strict=True)) for values in product(*over.values())]
    assert table[list(over)].to_dict("records") == points
    assert table.valid.any()
    shuffled = table.sample(frac=1, random_state=0)
    for index, row in shuffled.groupby("valid").head(POINTS_CHECKED).iterrows():
        configs = {"model": model, "system": system, "task": task}
        if not row.valid:
            with pytest.raises(pm.ConfigError) as refusal:
                simulate_point(configs, points[index])
            assert row.reason and str(refusal.value).startswith(row.reason)
            assert math.isnan(row.step_time_s) and not row.fits
            continue
        result = simulate_point(configs, points[index])
        assert row.cost_model == result.cost_model
        figures = row.drop([*over, "valid", "reason", "cost_model"]).to_dict()
        expected = {key: getattr(result, key) for key in figures}
        expected = {key: math.nan if value is None else value for key, value in expected.items()}
        assert figures == pytest.approx(expected, rel=1e-9, abs=1e-12, nan_ok=True), points[index]


def test_batches_and_chunks_of_any_size_give_one_table(monkeypatch):
    over = {"task.zero": [0, 1], "task.tp": [1, 2, 5], **RATES}
    whole = pm.sweep("gpt2", H100, TRAIN, over)
    monkeypatch.setattr(batch, "BATCH_ROWS", 3)
    monkeypatch.setattr("perfmodel.explore.sweep.run.CHUNK_POINTS", 9)
    seen = []
    pieces = pm.sweep("gpt2", H100, TRAIN, over, progress=lambda *counts: seen.append(counts))
    pd.testing.assert_frame_equal(pieces, whole, rtol=1e-9)
    assert seen == [(8, 24), (12, 24), (20, 24), (24, 24)]


def test_a_refused_value_is_a_row_with_its_reason():
    over = {"task.tp": [0, 2, 2.5], "system.nic_gbps_per_gpu": [-1, 100, math.nan]}
    table = pm.sweep("gpt2", H100, TRAIN, over)
    assert table.valid.tolist() == [False] * 4 + [True] + [False] * 4
    assert "tp = 0" in table.reason[1] and "tp = 2.5" in table.reason[7]
    assert "nic_gbps_per_gpu = -1" in table.reason[3] and table.reason[4] == ""


def test_whole_configs_by_name_object_or_keys():
    systems = ["h100-8", pm.load_system("a100-8"), {**H100, "name": "mine"}]
    over = {"system": systems, "model": ["gpt2", "llama3-8b"]}
    table = pm.sweep(None, None, pm.load_task(TRAIN), over)
    assert table.system.tolist()[::2] == ["h100-8", "a100-8", "mine"]
    assert table.step_time_s[3] == pytest.approx(
        pm.simulate("llama3-8b", "a100-8", TRAIN).step_time_s
    )


def test_columns_that_only_some_points_have():
    table = pm.sweep("gpt2", H100, TRAIN, {"system.price_per_gpu_hour": [None, 3600]})
    assert math.isnan(table.dollars_per_step[0])
    assert table.dollars_per_step[1] == pytest.approx(32 * table.step_time_s[1])


def test_a_table_with_no_valid_point_still_has_its_main_columns():
    table = pm.sweep("gpt2", H100, TRAIN, {"task.tp": [5, 7]})
    assert not table.valid.any() and not table.fits.any() and table.step_time_s.isna().all()


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"task.tpp": [1, 2]}, "did you mean 'tp'"),
        ({"system.gpu.hbm_gbytes": [1, 2]}, "unknown key 'gpu.hbm_gbytes'"),
        ({"model.hiden_size": [64]}, "did you mean 'hidden_size'"),
        ({"tp": [1, 2]}, "as in task.tp"),
        ({"task.tp": 4}, "must be a list"),
        ({"task.recompute": "full"}, "must be a list"),
        ({"task.tp": []}, "has no values"),
        ({"task.tp": range(10**30)}, "values, past"),
        (dict.fromkeys(("task.tp", "task.pp", "task.cp"), range(1, 1001)), "1,000,000,000 points"),
        (dict.fromkeys(("model.hidden_size", "task.year"), range(2000)), "4,000,000 combinations"),
    ],
)
def test_bad_sweeps_are_refused_at_once(over, message):
    with pytest.raises(pm.ConfigError, match=message):
        pm.sweep("gpt2", H100, TRAIN, over)


def test_a_key_that_hugging_faces_reader_would_skip_is_refused():
    config = {"model_type": "llama", "hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 999}
    config |= {"num_attention_heads": 4, "intermediate_size": 512}
    table = pm.sweep(config, H100, TRAIN, {"model.num_hidden_layers": np.array([2, 4])})
    assert table.params[1] > table.params[0]
    with pytest.raises(pm.ConfigError, match=r"model\.num_layer"):
        pm.sweep(config, H100, TRAIN, {"model.num_layer": [2, 4]})


def test_the_best_layout_at_each_point_is_what_search_finds():
    system = H100 | {"host_memory_gib": 8}
    table = pm.sweep("llama3-8b", system, TRAIN, {"system.num_devices": [1, 8]}, best="time")
    best = pm.search("llama3-8b", {**H100, "num_devices": 8}, TRAIN, top=1).iloc[0]
    best = best.drop(["chance_better", "stressed_step_time_s", "too_close_to_call", "preferred"])
    assert table.reason.tolist() == ["no layout fits", ""]
    assert table.iloc[1][best.index].dropna().to_dict() == best.dropna().to_dict()


def test_importing_the_package_leaves_pandas_unloaded():
    code = "import sys, perfmodel; assert perfmodel.sweep and 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
