"""Seeded properties over chips that do not exist, across six orders of magnitude."""

import re

import numpy as np
import pandas as pd
import pytest

import perfmodel as pm

JOBS = [
    ("llama3-8b", {"seq_len": 4096, "global_batch": 32, "tp": 2, "pp": 2, "zero": 1}),
    ("mixtral-8x7b", {"seq_len": 2048, "global_batch": 32, "ep": 8, "precision": "fp8"}),
    ("llama3-8b", {"mode": "decode", "batch": 16, "input_len": 2000, "tp": 4}),
    ("mixtral-8x7b", {"mode": "static", "batch": 4, "input_len": 2000, "tp": 2, "weights": "fp8"}),
    ("llama3-70b", {"mode": "decode", "batch": 64, "input_len": 500, "tp": 16, "weights": "int4"}),
]
RATES = {"bf16_tflops": 1000, "hbm_gbytes_per_s": 3000, "scaleup_gbytes_per_s": 400}
RESOURCES = {f"gpu.{key}": value for key, value in RATES.items()}
RESOURCES |= {"gpu.peak_scale": 1, "gpu.fp8_tflops": 2000, "gpu.tdp_w": 1e5, "gpu.hbm_gib": 1e3}
RESOURCES |= {"nic_gbps_per_gpu": 400, "host_speed": 1, "network.wan_gbps": 100}
FACTORS = np.geomspace(1e-3, 1e3, 181)  # steps of 8%


def invented(seed):
    rng = np.random.default_rng(seed)
    chip = {key: value * 10 ** rng.uniform(-3, 3) for key, value in RATES.items()}
    chip |= {"hbm_gib": 1e3, "fp8_tflops": 2 * chip["bf16_tflops"]}
    chip |= [{"base": "h100-sxm"}, {"base": "b200"}, {"architecture": "hopper"}, {}][seed % 4]
    if seed % 3 == 0:
        chip["tdp_w"] = 300 * 10 ** rng.uniform(0, 2)
    system = {"gpu": chip, "num_devices": 32, "prices": "illustrative"}
    system["network"] = {"sites": 2, "wan_gbps": 10 ** rng.uniform(-1, 5)}
    return system | ({"power_limit_w": 2e4} if seed % 2 else {})


def along(job, system, key, usual):
    over = {f"system.{key}": usual * FACTORS}
    table = pm.sweep(job[0], system, job[1], over)
    return table[table["valid"] & table["fits"]]


@pytest.mark.parametrize("seed", range(12))
def test_more_of_a_resource_is_never_slower_nor_free_and_nothing_jumps(seed):
    job, system = JOBS[seed % len(JOBS)], invented(seed)
    for key, usual in RESOURCES.items():
        if key == "gpu.tdp_w" and "power_limit_w" in system and "base" not in system["gpu"]:
            # Without its joules, more TDP for the same peaks describes a less efficient chip.
            table = along(job, system | {"gpu": system["gpu"] | {"pj_per_flop": 0.5}}, key, usual)
        else:
            table = along(job, system, key, usual)
        if key == "gpu.tdp_w":  # just above idle, a watt is most of what there is to work with
            table = table.iloc[12:]
        assert len(table) > 80
        step = np.log(FACTORS[1] / FACTORS[0])
        assert np.diff(np.log(table["step_time_s"])).max() < 1e-6, key
        assert (np.diff(table["capital_dollars"]) > 0).all(), key
        for column in ("step_time_s", "gpu_power_w", "power_w", "capital_dollars"):
            assert np.abs(np.diff(np.log(table[column]))).max() < 2 * step, (key, column)


@pytest.mark.parametrize("chip", [{"base": "b200"}, {"architecture": "blackwell"}])
@pytest.mark.parametrize(
    "task",
    [
        *({"global_batch": 8, "precision": x} for x in ("fp8", "tf32")),
        *({"mode": "prefill", "batch": 8, "weights": x} for x in ("fp8", "fp4")),
    ],
)
def test_a_peak_that_a_matmul_does_not_use_takes_none_of_its_watts(chip, task):
    chip = chip | {"hbm_gib": 500, "hbm_gbytes_per_s": 8000, "tdp_w": 1000}
    chip |= {"tf32_tflops": 1100, "fp8_tflops": 4500, "fp4_tflops": 9000}
    system = {"gpu": chip | {"bf16_tflops": 2250}, "num_devices": 1}
    over = {"system.gpu.bf16_tflops": 2250 * FACTORS[60:121]}
    assert pm.sweep("llama3-8b", system, task, over)["step_time_s"].diff().max() < 1e-12


def test_a_higher_cap_is_never_slower():
    for job in JOBS:
        table = along(job, {"gpu": "h100-sxm", "num_devices": 32}, "power_limit_w", 1e3)
        assert table["step_time_s"].is_monotonic_decreasing
        assert (table["gpu_power_w"] <= table["system.power_limit_w"] * (1 + 1e-12)).all()


def peaks(**keys):
    gpu = pm.load_system({"gpu": {"base": "b200", **keys}, "num_devices": 1}).gpu
    return gpu.tf32_tflops, gpu.bf16_tflops, gpu.fp8_tflops, gpu.fp4_tflops


def test_narrower_peaks_follow_unless_they_are_given():
    assert peaks(bf16_tflops=4500) == (1125, 4500, 9000, 18000)
    assert peaks(bf16_tflops=4500, fp8_tflops=4500) == (1125, 4500, 4500, 9000)
    assert peaks(fp8_tflops=9000) == (1125, 2250, 9000, 18000)
    assert peaks(bf16_tflops=4500, peak_scale=2) == (2250, 9000, 18000, 36000)


def test_a_scaled_datasheet_is_saved_and_swept_as_it_was_written():
    chip = {"base": "h100-sxm", "peak_scale": 3, "tdp_w": 700}
    system = pm.load_system({"gpu": chip, "num_devices": 8})
    assert system.given()["gpu"] == chip
    task = {"global_batch": 8, "precision": "fp8"}
    for key, value in (("bf16_tflops", 500), ("peak_scale", 2)):
        row = pm.sweep("gpt2", system, task, {f"system.gpu.{key}": [100, value]}).iloc[1]
        alone = pm.simulate("gpt2", {"gpu": chip | {key: value}, "num_devices": 8}, task)
        assert (row.step_time_s, row.mfu) == pytest.approx((alone.step_time_s, alone.mfu))


def test_a_chip_without_fixed_costs_decodes_at_its_memorys_rate():
    chip = {"bf16_tflops": 1e5, "hbm_gib": 44, "hbm_gbytes_per_s": 1e6, "memory_kind": "sram"}
    bare = chip | {"kernel_floor_us": 0, "launch_us": 0, "runtime_gib": 0.5}
    task = {"mode": "decode", "batch": 1, "engine": "other", "memory_fraction": 1}
    gpu, wafer = (
        pm.simulate("llama3-8b", {"gpu": x, "num_devices": 1}, task) for x in (chip, bare)
    )
    reading_s = 2 * 7.5e9 / 1e15
    assert reading_s < wafer.step_time_s < 2 * reading_s < gpu.step_time_s / 20
    assert wafer.memory_bytes["runtime"] == pytest.approx(0.5 * 2**30)


def test_a_slow_host_and_no_peer_access_each_slow_what_leans_on_them():
    def step_s(gpu, gpus, task, **keys):
        return pm.simulate("gpt2", {"gpu": gpu, "num_devices": gpus, **keys}, task).step_time_s

    small = {"global_batch": 1, "seq_len": 32}
    ratio = step_s("h100-sxm", 1, small, host_speed=0.5) / step_s("h100-sxm", 1, small)
    assert 1.8 < ratio <= 2
    wide = {"global_batch": 8, "micro_batch": 8, "tp": 2}
    assert step_s("rtx-4090", 2, wide, peer_access=True) < step_s("rtx-4090", 2, wide)
    assert step_s("l40s", 2, wide, peer_access=False) > step_s("l40s", 2, wide)


def test_points_may_be_a_table_or_a_list():
    points = [
        {"task.tp": 1, "system.power_limit_w": 400},
        {"task.tp": 2, "system.power_limit_w": None},
    ]
    job = "llama3-8b", "h100-8", {"global_batch": 8, "zero": 1}
    listed, tabled = (pm.sweep(*job, x) for x in (points, pd.DataFrame(points)))
    alone = pm.simulate(*job[:2], job[2] | {"tp": 2})
    assert listed["step_time_s"].tolist() == tabled["step_time_s"].tolist()
    assert listed["step_time_s"][1] == pytest.approx(alone.step_time_s)
    with pytest.raises(pm.ConfigError, match="only one of points 1 and 2"):
        pm.sweep(*job, [points[0], {"task.tp": 2}])


@pytest.mark.parametrize(("by", "end"), [("peak_memory_bytes", "min"), ("max:gpu_power_w", "max")])
def test_the_best_by_a_column_is_its_best_among_all_layouts(by, end):
    task = {"global_batch": 8, "pp": 1, "cp": 1, "zero": 1, "recompute": "none"}
    job = "gpt2", "h100-8", task | {"tp_overlap": False, "world_size": 8}
    column = by.rpartition(":")[2]
    best = pm.sweep(*job, {"system.host_speed": [1]}, best=by)[column][0]
    assert best == pytest.approx(pm.search(*job, top=None)[column].agg(end))


def test_sensitivity_to_capacity_shows_where_the_cache_is_full():
    def elasticity(batch):
        task = {"input_len": 4000, "output_len": 500, "batch": batch}
        table = pm.sensitivity("llama3-8b", "h100-sxm", task).set_index("resource")
        return table["elasticity"]["memory_capacity"]

    assert elasticity(4) == 0 < elasticity(1000)


@pytest.mark.parametrize("seed", range(5))
def test_an_explanation_has_no_efficiency_above_one_and_only_constants_that_can_be_set(seed):
    model, task = JOBS[seed]
    for system in (invented(seed), {"gpu": "h20", "num_devices": 32}):
        text = " ".join(pm.simulate(model, system, task).explain().split())
        assert all(float(x) <= 1 for x in re.findall(r"s / ([\d.]+);", text))
        assert all(int(x) <= 100 for x in re.findall(r"(\d+)%", text))
        named = re.findall(r"([\w.-]+) = ([\d.e+-]+) \(", text.partition("CONSTANTS")[2])
        assert named
        pm.load_calibration({name: float(value) for name, value in named})
