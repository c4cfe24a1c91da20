"""Constraints, keys that move together, swept constants and the parts of a step."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.config import with_key
from perfmodel.constants import priors, shipped
from perfmodel.explore.search.training_candidates import LAYOUT_KEYS
from perfmodel.explore.sweep import run as sweeping
from perfmodel.files import read_config
from perfmodel.systems.cluster import with_system_keys

H100 = {"gpu": "h100-sxm", "num_devices": 16, "price_per_gpu_hour": 2}
TRAIN = {"global_batch": 64, "seq_len": 1024}
SERVE = {"type": "inference", "input_len": 512, "output_len": 64, "tp": 2}
SMALL = "gpt2", H100, TRAIN
SCALE = "system.gpu.peak_scale"

SWEEPS = {
    "dense": (
        "llama3-8b",
        H100,
        {**TRAIN, "zero": 1},
        {
            ("system.num_devices", "task.global_batch"): [(16, 64), (0, 8), (32, 256), (64, 0)],
            ("task.tp", "task.pp", "task.cp"): [(1, 1, 1), (2, 4, 1), (3, 1, 1), (4, 2, 2)],
            SCALE: [0.5, 8],
            "calibration.training.network": [1.0, 1.4],
        },
    ),
    "mixed": (
        "mixtral-8x7b",
        H100,
        {**TRAIN, "ep": 4},
        {
            ("system.gpu", "system.nic_gbps_per_gpu", "task.zero"): [
                ("a100-sxm-80gb", 100, 1),
                ("h100-sxm", 400, 3),
            ],
            (SCALE, "constants.training.stall", "task.pp"): [
                (1, 0.1, 1),
                (2, 0.2, 2),
                (-1, 0.1, 2),
            ],
        },
    ),
    "fixed": (
        "llama3-8b",
        H100,
        {**TRAIN, "pp_layers": [12, 20]},
        {("task.pp", "task.tp"): [(2, 1), (4, 1), (2, 4)], SCALE: [1, 3]},
    ),
    "serving": (
        "llama3-8b",
        H100,
        {**SERVE, "mode": "concurrency", "batch": 32},
        {
            ("task.tp", "task.pp"): [(1, 1), (2, 2), (4, 1)],
            "calibration.serving.runtime_gib": [2, 4],
            SCALE: [1, 4],
        },
    ),
    "tables": (
        "dlrm-a",
        {"gpu": "a100-sxm-80gb", "num_devices": 128},
        {"global_batch": 65536},
        {"calibration.lookup_factor.read": [1, 2], SCALE: [1, 2]},
    ),
}


def simulated(configs, point):
    """One point, with its factors written out by hand."""
    keys = {k: read_config(k, x)[0] for k, x in zip(("system", "task"), configs[1:], strict=True)}
    constants = {}
    for key, value in point.items():
        kind, _, path = key.partition(".")
        if kind in ("calibration", "constants"):
            constants[path] = value
        elif kind == "system" and key != SCALE:
            keys[kind] = with_system_keys(keys[kind], {path: value})
        elif key != SCALE:
            keys[kind] = with_key(keys[kind], path, value)
    for key, peak in pm.load_system(keys["system"]).gpu:
        if key.endswith(("_tflops", "_tops")) and peak:
            keys["system"] = with_key(keys["system"], f"gpu.{key}", peak * point.get(SCALE, 1))
    return pm.simulate(configs[0], keys["system"], keys["task"], calibration=constants)


def assert_same(row, result):
    parts = {k.removeprefix("breakdown."): x for k, x in row.items() if k.startswith("breakdown.")}
    assert row["step_time_s"] == pytest.approx(result.step_time_s, rel=1e-9)
    assert row["peak_memory_bytes"] == pytest.approx(result.peak_memory_bytes, rel=1e-9)
    assert parts == pytest.approx(dict.fromkeys(parts, 0) | result.breakdown_s, abs=1e-11)
    assert sum(parts.values()) == pytest.approx(row["step_time_s"], rel=1e-6)
    assert row["bottleneck"] == max(result.breakdown_s, key=result.breakdown_s.get)


@pytest.mark.parametrize("name", SWEEPS)
def test_each_row_is_what_simulate_says(name):
    *configs, over = SWEEPS[name]
    table = pm.sweep(*configs, over, breakdown=True)
    axes = [
        [dict(zip(key, x, strict=True)) if isinstance(key, tuple) else {key: x} for x in values]
        for key, values in over.items()
    ]
    assert table.valid.any()
    for row, each in zip(table.to_dict("records"), product(*axes), strict=True):
        point = {key: value for part in each for key, value in part.items()}
        assert {key: row[key] for key in point} == point
        try:
            result = simulated(configs, point)
        except pm.ConfigError:
            assert (row["valid"], bool(row["reason"]), row["bottleneck"]) == (False, True, "")
        else:
            assert row["valid"], row["reason"]
            assert_same(row, result)


@pytest.mark.parametrize("name", ["dense", "mixed", "serving"])
def test_every_constant_can_be_an_array(name):
    configs = SWEEPS[name][:3]
    low = {x: float(np.clip(shipped()(x) * 0.97, p.low, p.high)) for x, p in priors().items()}
    high = {x: float(np.clip(shipped()(x) * 1.03, p.low, p.high)) for x, p in priors().items()}
    keys = tuple(f"calibration.{x}" for x in low)
    over = {keys: [tuple(low.values()), tuple(high.values())], "task.tp": [1, 2, 4]}
    plan = sweeping.plan_sweep(configs, over, None, 0.1, None, None, False, breakdown=True)
    rows = next(plan.frames(plan.chunks, None, 1)).to_dict("records")
    for row, (values, tp) in zip(rows, product((low, high), (1, 2, 4)), strict=True):
        assert_same(row, pm.simulate(*configs[:2], configs[2] | {"tp": tp}, calibration=values))


def test_numeric_keys_that_move_together_take_one_pass(monkeypatch):
    from perfmodel.explore.sweep import vectorize

    passes, figures = [], vectorize.figures
    monkeypatch.setattr(vectorize, "figures", lambda *x: passes.append(1) or figures(*x))
    sizes = [(8 * n, 64 * n) for n in range(1, 9)]
    over = {("system.num_devices", "task.global_batch"): sizes, SCALE: [1, 2]}
    assert pm.sweep(*SMALL, over | {"calibration.training.network": [1, 1.2]}).valid.all()
    assert len(passes) == 1


def test_a_row_over_budget_stays_with_its_reason():
    over = {"system.price_per_gpu_hour": [None, 1, 2, 4], "task.tp": [1, 5]}
    step_s = pm.simulate(*SMALL).step_time_s
    budget = 16 * 3 / 3600 * step_s  # 16 GPUs at $3 an hour
    table = pm.sweep(*SMALL, over, where=f"dollars_per_step <= {budget}")
    legal = table[table["task.tp"] == 1]
    assert legal.valid.tolist() == [False, True, True, False]
    assert legal.reason.iloc[3] == f"does not meet dollars_per_step <= {budget}"
    assert legal.step_time_s.tolist() == pytest.approx([step_s] * 4)
    assert not table[table["task.tp"] == 5].reason.str.contains("meet").any()
    between = pm.sweep(*SMALL, over, where={"dollars_per_step": (budget / 2, budget)})
    assert between.valid.tolist() == [False] * 4 + [True] + [False] * 3
    keyed = pm.sweep(*SMALL, over, where=["system.price_per_gpu_hour > 1", "fits == true"])
    assert keyed.valid.sum() == 2


FIXED = {"tp_overlap": False, "pp_balance": "layers", "pp_schedule": "1f1b", "recompute": "none"}


@pytest.mark.parametrize("by", ["time", "energy"])
def test_a_constrained_search_is_exact(by):
    configs = "llama3.2-1b", H100, TRAIN | FIXED
    every = pm.search(*configs, by=by, top=None)
    most = every.peak_memory_bytes.quantile(0.1)
    meeting = every[(every.peak_memory_bytes <= most) & (every.dp >= 2) & (every.pp != 1)]
    where = [f"peak_memory_bytes <= {most}", "dp >= 2", "pp != 1"]
    found = pm.search(*configs, by=by, top=3, where=where, breakdown=True)
    assert meeting.index[0] > 0
    assert found.step_time_s.tolist() == pytest.approx(meeting.step_time_s[:3].tolist())
    assert found.attrs["candidates"] == every.attrs["candidates"]
    assert_same(found.iloc[0].to_dict(), pm.simulate(*configs[:2], found.attrs["task"]))
    row = pm.sweep(*configs, {SCALE: [1]}, best=by, where=where, breakdown=True).iloc[0]
    assert row.step_time_s == pytest.approx(found.step_time_s[0])
    assert row.bottleneck == found.bottleneck[0]


def test_a_layout_that_meets_a_limit_only_with_a_switch_is_found():
    configs = "llama3-8b", H100, TRAIN | {"tp": 8, "cp": 1, "zero": 1}
    free = pm.search(*configs, top=1)
    assert free.tp_overlap[0]
    found = pm.search(*configs, where={"step_time_s": free.step_time_s[0] * 1.0001})
    assert found.step_time_s[0] == pytest.approx(free.step_time_s[0])
    assert not found.duplicated([key for key in LAYOUT_KEYS if key in found]).any()


def test_no_layout_meets_the_limit():
    configs = "gpt2", H100, TRAIN | {"pp": 1, "cp": 1}
    found = pm.search(*configs, where="mfu > 1")
    assert found.empty
    assert found.attrs["warnings"] == ["no layout that fits meets mfu > 1"]
    table = pm.sweep(*configs, {SCALE: [1, 2]}, best="time", where="mfu > 1")
    assert set(table.reason) == {"no layout that fits meets mfu > 1"}


def test_a_limit_on_the_machine_ends_a_search_but_keeps_a_designs_figures():
    where = {"capacity_bytes": 50 * 2**30}
    found = pm.search(*SMALL, where=where)
    assert found.attrs["warnings"] == ["no layout that fits meets capacity_bytes <= 53687091200"]
    assert "cannot be among the best" not in found.attrs["rejected"]
    over = {"system.gpu.hbm_gib": [40, 80]}
    table = pm.sweep(*SMALL, over, best="time", where=where)
    assert table.valid.tolist() == [True, False]
    assert table.reason[1] == "does not meet capacity_bytes <= 53687091200"
    assert table.step_time_s[1] == pytest.approx(pm.search(*SMALL, top=1).step_time_s[0])


def test_a_search_for_serving_takes_limits_and_gives_parts():
    configs = "llama3-8b", H100, {"input_len": 512, "output_len": 64, "type": "inference"}
    found = pm.search(*configs, where="tp >= 4", breakdown=True)
    assert (found.tp >= 4).all()
    assert_same(found.iloc[0].to_dict(), pm.simulate(*configs[:2], found.attrs["task"]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": "step_tme_s < 1"}, "did you mean 'step_time_s'"),
        ({"where": "step_tme_s < 1", "best": "time"}, "did you mean 'step_time_s'"),
        ({"where": "breakdown.dp < 1"}, "needs breakdown=True"),
        ({"where": "mfu = 1"}, "write a column"),
        ({"where": "0 < mfu < 1"}, "each constraint on its own"),
        ({"where": "mfu < 2kW"}, "plain number"),
        ({"where": "mfu == high"}, "holds numbers"),
        ({"where": "cost_model < 1"}, "holds words"),
        ({"where": {"mfu": (2, 1)}}, "swap them"),
        ({"where": {"mfu": "1"}}, "give the most"),
        ({"where": 3}, "give a text"),
        ({"breakdown": "no"}, "True or False"),
        ({"over": {("task.tp", "task.pp"): [(1, 2), 4]}}, "must hold 2 values"),
        ({"over": {("task.tp", "task.pp"): [(1, 2)], "task.tp": [1]}}, "give it once"),
        ({"over": {"calibration.restart": [1]}}, "did you mean 'restart_s'"),
        ({"over": {SCALE: ["fast"]}}, "finite number"),
        ({"calibration": {"restart": 1}}, "did you mean 'restart_s'"),
        ({"calibration": {"hbm_efficiency": 50}}, "must be"),
    ],
)
def test_bad_input_is_named(keys, message):
    with pytest.raises(pm.ConfigError, match=message):
        pm.sweep(*SMALL, **{"over": {"system.nic_gbps_per_gpu": [100]}} | keys)


def test_a_search_names_an_unknown_column():
    with pytest.raises(pm.ConfigError, match="did you mean 'mfu'"):
        pm.search(*SMALL, where="mfus > 0.1")


def test_constants_are_bounded_and_one_without_effect_is_named():
    over = {"calibration.training.network": [1, 1.2, 1e9], "calibration.serving.queue": [0.5, 0.6]}
    table = pm.sweep(*SMALL, over)
    assert table.reason[4].startswith("calibration: training.network = 1000000000.0: must be")
    assert table.attrs["warnings"] == ["calibration.serving.queue has no effect on this job"]


def test_a_calibration_dict_has_two_forms():
    values = {"training.network": 1.3}
    for each in (values, {"format": 1, "constants": values}):
        assert pm.load_calibration(each).values == shipped().values | values


def test_parts_on_disk_keep_their_columns_and_notice_new_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "CHUNK_POINTS", 2)
    over = {("task.tp", "task.pp"): [(5, 1), (1, 1), (2, 2)], SCALE: [1, 2]}
    keys, out = {"where": "task.pp < 2", "breakdown": True}, tmp_path / "out.parquet"

    def stop(done, _):
        if done >= 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pm.sweep_to_file(*SMALL, over, out, progress=stop, **keys)
    for change in ({"where": "task.pp < 3"}, {"breakdown": False}, {"calibration": {"send_us": 9}}):
        with pytest.raises(pm.ConfigError, match="another sweep"):
            pm.sweep_to_file(*SMALL, over, out, **keys | change)
    pm.sweep_to_file(*SMALL, over, out, **keys)
    pd.testing.assert_frame_equal(pd.read_parquet(out), pm.sweep(*SMALL, over, **keys))


def test_the_commands_take_all_of_it(cli, tmp_path):
    def run(*words):
        outcome = cli(*words)
        assert outcome.code == 0
        return outcome.out

    spec = dict(zip(("model", "system", "task"), SMALL, strict=True))
    spec |= {"over": {f"{SCALE},system.gpu.tdp_w": [[1, 700], [2, 1000]]}, "breakdown": True}
    (tmp_path / "spec.json").write_text(json.dumps(spec | {"where": {"system.gpu.tdp_w": 800}}))
    flags = "--over", "task.tp,task.pp=1:2,2:1", "--where", "bubble_s > 0", "--json"
    rows = json.loads(run("sweep", str(tmp_path / "spec.json"), *flags))
    assert [row["valid"] for row in rows] == [True, False, False, False]
    assert rows[0]["breakdown.bubble"] == pytest.approx(rows[0]["bubble_s"])
    job = "-m", "gpt2", "-s", "h100-8", "--set", "task.global_batch=64"
    assert "bottleneck" in run("search", *job, "--where", "tp >= 2", "--breakdown")
