"""Predictions follow causes, and a few runs tell one site's from the usual."""

import json

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.costs.algorithms import reached
from perfmodel.systems.accelerators import catalogue

TASK = {"framework": "megatron", "seq_len": 4096, "global_batch": 64, "zero": 1, "tp": 2}
ONE_NODE = {"gpu": "h100-sxm", "num_devices": 8}
FOUR_NODES = {"gpu": "h100-sxm", "num_devices": 32, "nic_gbps_per_gpu": 200}


def run(system=ONE_NODE, model="llama3-8b", calibration=None, **keys):
    return pm.simulate(model, system, TASK | keys, calibration=calibration)


def width(result):
    low, high = result.step_time_range_s
    return high / low


def table(*runs):
    """Each run is a system, task keys and a time."""
    rows = [
        {"model": "llama3-8b", **system, **TASK, **keys, "step_time_s": time_s}
        for system, keys, time_s in runs
    ]
    return pd.DataFrame(rows)


@pytest.mark.parametrize("name", ["gb300", "h20", "rtx-4090", "a10", "h100-pcie", "mi325x"])
def test_a_gpu_by_name_and_its_datasheet_agree(name):
    sheet = {key: x for key, x in catalogue()[name].items() if key not in ("name", "source")}
    named, inline = (run({"gpu": gpu, "num_devices": 4}) for gpu in (name, sheet))
    assert inline.step_time_s == pytest.approx(named.step_time_s, rel=1e-9)


def test_the_base_of_an_invented_chip_does_not_move_it():
    chip = {"bf16_tflops": 2400, "hbm_gbytes_per_s": 8000, "tdp_w": 1300}
    times = [
        run({"gpu": chip | {"base": base}, "num_devices": 4}).step_time_s
        for base in ("b200", "gb200", "b300", "gb300")
    ]
    assert max(times) < 1.03 * min(times)


def test_a_limit_on_expert_groups_bounds_the_nodes_that_a_token_visits():
    # DeepSeek-V3: 8 copies, in 4 of 8 groups, on 8 nodes.
    assert 8 * reached(8, 8, (4, 8)) == pytest.approx(4 * (1 - 0.75**8))
    assert 8 * reached(8, 8) == pytest.approx(8 * (1 - 0.875**8))


def test_the_range_is_wide_where_a_job_leans_on_more_than_its_kernels():
    stated = {"compiled": False, "recompute": "none", "sequence_parallel": True, "dp_overlap": True}
    large = run(micro_batch=2, **stated)
    slow = FOUR_NODES | {"nic_gbps_per_gpu": 25}
    assert width(run(micro_batch=2, tp=1, **stated)) < min(width(large), 1.35)
    assert width(run(slow, micro_batch=2, **stated)) > 1.1 * width(large)
    assert width(run(seq_len=128, **stated)) > 1.1 * width(large)
    assert width(run(micro_batch=2)) > width(large)


def test_calibration_narrows_the_range_of_its_own_kind_of_job():
    runs = [(ONE_NODE, {"tp": tp}, 1.1 * run(tp=tp).step_time_s) for tp in (1, 2, 4)]
    fit = pm.calibrate(table(*runs))
    assert width(run(calibration=fit)) < 0.98 * width(run())
    served = ("llama3-8b", ONE_NODE, {"type": "inference", "input_len": 512, "output_len": 64})
    assert pm.simulate(*served, calibration=fit).ranges == pm.simulate(*served).ranges


def test_a_slow_network_is_not_blamed_on_the_kernels():
    slow = FOUR_NODES | {"nic_gbps_per_gpu": 40}
    runs = [(FOUR_NODES, {"tp": tp}, run(slow, tp=tp).step_time_s) for tp in (1, 2)]
    assert runs[0][2] > 1.5 * run(FOUR_NODES, tp=1).step_time_s
    fit = pm.calibrate(table(*runs, (ONE_NODE, {}, run().step_time_s)))
    assert run(calibration=fit).step_time_s == pytest.approx(run().step_time_s, rel=0.04)
    unseen = {"tp": 2, "global_batch": 128}
    expected = run(slow, **unseen).step_time_s
    assert run(FOUR_NODES, calibration=fit, **unseen).step_time_s == pytest.approx(
        expected, rel=0.1
    )


def test_a_fabric_that_is_slow_at_scale_is_not_slow_everywhere():
    large = FOUR_NODES | {"num_devices": 1024}
    jobs = [{"tp": tp, "global_batch": 1024} for tp in (1, 2)]
    slow_s = [run(large | {"nic_gbps_per_gpu": 40}, **keys).step_time_s for keys in jobs]
    fit = pm.calibrate(table(*((large, *each) for each in zip(jobs, slow_s, strict=True))))
    assert run(large, calibration=fit, **jobs[0]).step_time_s == pytest.approx(slow_s[0], rel=0.1)
    assert run(calibration=fit).step_time_s == pytest.approx(run().step_time_s, rel=0.05)

    def slowdown(system):
        both = (run(system, calibration=x, **jobs[0]).domains["dp"].time_s for x in (fit, None))
        return next(both) / next(both)

    assert 1 < slowdown(FOUR_NODES | {"num_devices": 16}) < 0.6 * slowdown(large)


def test_two_runs_move_offsets_alone_and_most_for_jobs_like_them(tmp_path):
    runs = [(ONE_NODE, {"tp": tp}, 1.3 * run(tp=tp).step_time_s) for tp in (1, 2)]
    pm.calibrate(table(*runs)).save(path := tmp_path / "ours.json")
    assert all("site_" in x or "doubt_" in x for x in json.loads(path.read_text())["constants"])
    unlike = {"gpu": "b200", "num_devices": 8}, {"framework": "torchtitan", "precision": "fp8"}
    same, other = (
        run(system, calibration=path, **keys).step_time_s / run(system, **keys).step_time_s
        for system, keys in ((ONE_NODE, {"seq_len": 8192}), unlike)
    )
    assert same == pytest.approx(1.3, rel=0.05)
    assert 1 < other < 1.15
    gpus = {"system.gpu": ["h100-sxm", "b200"]}
    swept = pm.sweep("llama3-8b", ONE_NODE, TASK, over=gpus, calibration=path)
    for gpu, row in zip(gpus["system.gpu"], swept.itertuples(), strict=True):
        alone = run(ONE_NODE | {"gpu": gpu}, calibration=path)
        assert row.step_time_s_high == pytest.approx(alone.step_time_s_high)
    assert "site_factor.training-compute-gpu-hopper" in run(calibration=path).explain()
    with pytest.raises(pm.ConfigError, match="unknown constant"):
        pm.load_calibration({"site_factor.training-kernels-gpu-hopper": 1.1})


def test_runs_that_cannot_tell_two_causes_apart_say_so():
    fit = pm.calibrate(table((FOUR_NODES, {}, 2 * run(FOUR_NODES).step_time_s)))
    assert any("cannot separate the kernels from the network" in text for text in fit.warnings)


@pytest.mark.parametrize("name", ["training", "serving"])
def test_validate_gives_each_prediction_its_range(name):
    rows = pm.validate(name).rows
    columns = [x.removesuffix("_low") for x in rows if x.endswith("_low")]
    assert len(columns) >= 3
    for column in columns:
        known = rows[rows[column] > 0]
        assert known[column].between(known[f"{column}_low"], known[f"{column}_high"]).all()


def test_a_retired_constant_keeps_its_effect():
    """The first release shipped 1.154 for this GPU, so its file says 10% slower."""
    system = {"gpu": "gb300", "num_devices": 4}
    stored = {"training.matmul.gb300": 1.154 * 1.1}
    slower, usual = (run(system, calibration=x).breakdown_s["gemm"] for x in (stored, None))
    assert slower == pytest.approx(1.1 * usual, rel=1e-3)
    other = {"gpu": "b200", "num_devices": 4}
    assert run(other, calibration=stored).step_time_s == run(other).step_time_s


def test_one_sites_constants_are_opted_into():
    keys = {"framework": "nanotron", "pp": 4, "tp": 8}
    site = run(FOUR_NODES, calibration="ultrascale-playbook", **keys)
    assert site.step_time_s > 1.1 * run(FOUR_NODES, **keys).step_time_s
