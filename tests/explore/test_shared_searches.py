"""Points of a sweep that share a search each get what they would get alone."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.config import with_key

SYSTEM = {"gpu": "h100-sxm", "num_devices": 8, "gpus_per_node": 4, "prices": "illustrative"}
DENSE = {"type": "LLM", "hidden_size": 2048, "num_hidden_layers": 7, "num_attention_heads": 16}
DENSE |= {"intermediate_size": 8192, "vocab_size": 32000}
EXPERTS = {**pm.load_model("mixtral-8x7b").config, "num_hidden_layers": 3, "hidden_size": 1024}
JOB = {"global_batch": 16, "seq_len": 4096, "cp": 1}
MEMORY, NIC = "system.gpu.hbm_gib", "system.nic_gbps_per_gpu"
FAULTY = {"network": {"failed": ["nic3"], "degraded": {"nic5": 0.5}}}
SWEEPS = {
    "rates and memory": (DENSE, {}, JOB | {"zero": 1}, {MEMORY: [5, 80], NIC: [10, 800]}, {}),
    "schedules": (
        DENSE,
        {},
        JOB | {"framework": "other", "zero": 1, "tp": 1},
        {MEMORY: [7, 12], "calibration.training.stall": [0.3]},
        {},
    ),
    "offload, and no fit": (
        "llama3-8b",
        {"num_devices": 1},
        {"global_batch": 2, "seq_len": 2048, "framework": "hf"},
        {MEMORY: [1, 20, 60, 400], "system.host_memory_gib": [8, 400]},
        {},
    ),
    "limits": (
        EXPERTS,
        {},
        JOB | {"zero": 1, "recompute": "none"},
        {NIC: [1, 30, 800]},
        {"by": "energy", "where": ["step_time_s < 0.2", "ep >= 2"], "breakdown": True},
    ),
    "prices, and a key that is not shared": (
        DENSE,
        {},
        JOB | {"zero": 3, "tp": 1},
        {"system.prices.dollars_per_kwh": [0, 1], "system.num_devices": [4, 8]},
        {"by": "cost"},
    ),
    "serving": (
        "llama3-8b",
        {},
        {"type": "inference", "input_len": 512, "batch": 64},
        {MEMORY: [1, 12, 80], "system.gpu.hbm_gbytes_per_s": [500, 4000]},
        {},
    ),
    "tables": (
        "dlrm-criteo",
        {},
        {
            "global_batch": 8192,
            "sharding": "auto",
            "mlp_parallel": "ddp",
            "mlp_parallel_degree": "8",
        },
        {MEMORY: [12, 80]},
        {},
    ),
    "a faulty fabric": (
        DENSE,
        FAULTY,
        JOB | {"zero": 0, "recompute": "none", "tp": 4},
        {NIC: [10, 800]},
        {},
    ),
}
CLOSE_CALLS = ["chance_better", "stressed_step_time_s", "too_close_to_call", "preferred"]


@pytest.mark.parametrize("name", SWEEPS)
def test_each_row_is_what_a_search_finds_alone(name):
    model, system, task, over, goal = SWEEPS[name]
    by, goal = goal.get("by", "time"), {key: x for key, x in goal.items() if key != "by"}
    table = pm.sweep(model, SYSTEM | system, task, over, best=by, **goal)
    for row, values in zip(table.to_dict("records"), product(*over.values()), strict=True):
        point = {"system": SYSTEM | system, "calibration": {}}
        for key, value in zip(over, values, strict=True):
            kind, _, path = key.partition(".")
            point[kind] = with_key(point[kind], path, value) if kind == "system" else {path: value}
        constants = point["calibration"] or None
        alone = pm.search(model, point["system"], task, by=by, top=1, calibration=constants, **goal)
        assert row["valid"] == bool(len(alone)) != bool(row["reason"])
        for first in alone.drop(columns=CLOSE_CALLS, errors="ignore").to_dict("records"):
            for key, stated in first.items():
                value = float("nan") if stated is None else stated
                same = value if isinstance(value, str) else pytest.approx(value, nan_ok=True)
                assert row.get(key, 0.0) == same, key


def test_a_row_does_not_depend_on_the_other_points(tmp_path):
    job = JOB | {"zero": 0, "tp": 1, "recompute": "none"}
    over = {"calibration.training.stall": [0.05, 0.3], NIC: range(10, 410, 10)}
    whole = pm.sweep(DENSE, SYSTEM, job, over, best="time")
    with ThreadPoolExecutor(2) as executor:
        pm.sweep_to_file(
            DENSE, SYSTEM, job, over, tmp_path / "all.parquet", best="time", executor=executor
        )
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "all.parquet"), whole)
    few = pm.sweep(DENSE, SYSTEM, job, over | {NIC: [10]}, best="time")
    pd.testing.assert_frame_equal(few, whole[::40].reset_index(drop=True), check_dtype=False)


def test_layouts_that_a_fault_cuts_in_two_leave_a_reason():
    system = SYSTEM | {"network": {"failed": ["nic0", "nic1", "nic2", "nic3"]}}
    job = JOB | {"zero": 0, "recompute": "none", "tp": 4, "pp": 1, "micro_batch": 1}
    table = pm.sweep(DENSE, system, job, {NIC: [10, 800]}, best="time")
    assert not table.valid.any() and table.reason.str.contains("disconnected").all()


def test_each_search_is_a_chunk_whatever_the_order_of_the_keys(tmp_path):
    job = JOB | {"zero": 0, "tp": 1, "pp": 1, "recompute": "none"}
    over = {MEMORY: [40, 80], "system.num_devices": [4, 8, 16]}
    tables = []
    for keys in (over, dict(reversed(over.items()))):
        done, out = [], tmp_path / "best.parquet"
        report = lambda count, _: done.append(count)  # noqa: E731, B023
        pm.sweep_to_file(DENSE, SYSTEM, job, keys, out, best="time", progress=report)
        assert done == [0, 2, 4, 6]
        tables.append(pd.read_parquet(out))
        assert list(zip(*(tables[-1][key] for key in keys), strict=True)) == [
            *product(*keys.values())
        ]
    assert sorted(tables[0].step_time_s) == sorted(tables[1].step_time_s)


def test_host_memory_acts_where_the_search_offloads():
    system = SYSTEM | {"gpu": {"base": "h100-sxm", "hbm_gib": 80}, "num_devices": 1}
    over = {"system.host_memory_gib": [16, 512]}
    table = pm.sweep("llama3-8b", system, {"global_batch": 1, "seq_len": 2048}, over, best="time")
    assert (table.valid.tolist(), table.attrs["warnings"]) == ([False, True], [])
