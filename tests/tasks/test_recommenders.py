"""Sparse tables: their plan, their tiers, and published runs."""

import ast
import json

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.lowering.tables.ids import cache_curve, distinct_rows

SHARDINGS = ["table_wise", "column_wise", "row_wise", "table_row_wise", "replicated"]


def dlrm(*tables, **keys):
    sizes = {"dense_features": 16, "bottom_mlp": [64], "top_mlp": [256, 1], "interaction": "concat"}
    return {"type": "DLRM", **sizes, "tables": list(tables), **keys}


def cluster(gpus, gib=80, **keys):
    return {"gpu": {"base": "h100-sxm", "hbm_gib": gib}, "num_devices": gpus, **keys}


def op(result, name, column="bytes"):
    rows = result.operations
    return rows[rows["name"] == name][column].iloc[0]


def random_tables(rng, count):
    return [
        {
            "rows": int(10 ** rng.uniform(1, 7.7)),
            "width": int(2 ** rng.integers(4, 9)),
            "pooling": int(10 ** rng.uniform(0, 2)),
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("sharding", "lookups", "sent"),
    [
        ("table_wise", 10, 128),
        ("column_wise", 13 / 4, 128),
        ("row_wise", 13 / 4, 512),
        ("replicated", 13 / 4, 0),
    ],
)
def test_each_sharding_loads_the_worst_rank_as_worked_by_hand(sharding, lookups, sent):
    model = dlrm({"rows": 10**6, "pooling": 10}, {"rows": 10**6, "count": 3}, embedding_dim=128)
    result = pm.simulate(model, cluster(4), {"global_batch": 64, "sharding": sharding})
    held = result.details.workload.blocks[0].tables
    assert (held.looked_up_bytes, held.sent) == (lookups * 512, sent)
    assert set(result.table_plan.sharding) == {sharding}


@pytest.mark.parametrize("seed", range(8))
def test_auto_never_loses_and_memory_never_slows_it(seed):
    rng = np.random.default_rng(seed)
    model = dlrm(*random_tables(rng, rng.integers(3, 60)), id_skew=rng.choice([0, 1.05]))
    gpus, task = int(rng.choice([4, 16, 64])), {"global_batch": 16384}
    sizes = {"system.gpu.hbm_gib": [12, 16, 24, 40, 80, 400]}
    table = pm.sweep(model, cluster(gpus), task, {"task.sharding": ["auto", *SHARDINGS], **sizes})
    times = table.step_time_s.where(table.fits.astype(bool), np.inf).to_numpy().reshape(6, -1)
    assert (times[0] <= times.min(axis=0) * 1.0001).all()
    assert (times[0, 1:] <= times[0, :-1] * 1.0001).all()
    alone = pm.simulate(model, cluster(gpus, 16), task)
    assert table.step_time_s[1] == pytest.approx(alone.step_time_s)


@pytest.mark.parametrize("keys", [{}, {"sharding": "table_row_wise"}, {"sharding_group_size": 8}])
def test_the_plan_holds_every_table_once_and_the_fullest_rank_is_the_results(keys):
    tables = random_tables(np.random.default_rng(1), 40)
    result = pm.simulate(
        dlrm(*tables), cluster(16), {"global_batch": 8192, "optimizer": "sgd", **keys}
    )
    plan = result.table_plan
    sizes = plan.groupby("table", sort=False)["bytes"].sum()
    assert sizes.tolist() == pytest.approx([4 * x["rows"] * x["width"] for x in tables])
    by_rank = plan.explode("ranks").groupby("ranks")[["bytes", "load"]].sum()
    assert len(by_rank) == 16
    assert by_rank["load"].mean() == pytest.approx(1)
    assert by_rank["bytes"].max() == pytest.approx(result.memory_bytes["weights"], rel=0.01)


def test_distinct_rows_are_those_that_nvidia_counted():
    found = distinct_rows(np.array([1_677_721, 26_843_545.0]), np.full(2, 1.05), np.array(104_857))
    assert found == pytest.approx([35_028, 43_372], rel=0.04)


def test_the_cache_misses_as_a_simulated_lru_does():
    rows, batch, rng = 20_000, 2000, np.random.default_rng(0)
    chance = np.diff(np.log(np.arange(1, rows + 2)))
    last_seen, missed = np.full(rows, -1), []
    for step in range(60):
        cached = np.argsort(last_seen)[-4000:]
        ids = rng.choice(rows, batch, p=chance / chance.sum())
        missed.append(len(np.setdiff1d(ids, cached)))
        last_seen[ids] = step * batch + np.arange(batch)
    held, misses = cache_curve(np.array([rows * 1.0]), np.ones(1), np.array(batch))
    assert np.interp(4000, held[:, 0], misses[:, 0]) == pytest.approx(
        np.mean(missed[20:]), rel=0.06
    )


@pytest.mark.parametrize(("optimizer", "backward_ms"), [("sgd", 5.63), ("adam", 16.1)])
def test_uncached_host_tables_take_what_torchrecs_did(optimizer, backward_ms):
    model = dlrm({"rows": 26_843_545, "width": 128, "count": 10}, id_skew=1.05)
    task = {"global_batch": 104_857, "emb_optimizer": optimizer, "table_tier": "host"}
    result = pm.simulate(model, cluster(1), task)
    assert op(result, "fetch rows", "time_s") == pytest.approx(7.9e-3, rel=0.1)
    assert op(result, "update host rows", "time_s") * 1e3 == pytest.approx(backward_ms, rel=0.1)


def test_tables_larger_than_all_hbm_get_a_time_and_skew_helps():
    big, task = {"rows": 10**9, "width": 64, "pooling": 20, "count": 4}, {"global_batch": 65536}
    uniform, skewed = (pm.simulate(dlrm(big, id_skew=x), cluster(8), task) for x in (0, 1.05))
    assert uniform.fits
    assert set(uniform.table_plan.tier) == {"cached"}
    assert uniform.host_memory_bytes == pytest.approx(4 * 64e9 * 4 / 8)
    assert uniform.cache_hit_rate < 0.6 < skewed.cache_hit_rate
    assert skewed.step_time_s < uniform.step_time_s / 2
    assert not pm.simulate(dlrm(big), cluster(8, host_memory_gib=16), task).fits
    assert not pm.simulate(dlrm(big), cluster(8), {**task, "table_tier": "hbm"}).fits


@pytest.mark.parametrize(("dtype", "width"), [("fp32", 4), ("bf16", 2), ("int8", 1.25)])
def test_the_exchange_has_its_own_type(dtype, width):
    task = {"global_batch": 65536, "exchange_dtype": dtype}
    result = pm.simulate("dlrm_a", "zionex_128", task)
    assert op(result, "embedding exchange") == 4096 * 94 * 512 * width
    assert op(result, "distribute ids") == 4096 * 15 * 512 * 8


def test_2d_sharding_exchanges_within_a_group_and_averages_across():
    model, task = dlrm({"rows": 10**6, "width": 64, "count": 64}), {"global_batch": 65536}
    flat, grouped = (
        pm.simulate(model, cluster(32), {**task, "sharding": "table_wise", **x})
        for x in ({}, {"sharding_group_size": 8, "table_sync_steps": 10})
    )
    assert op(grouped, "embedding exchange", "ranks") == 8
    assert op(grouped, "average tables") == 4 * flat.details.workload.blocks[0].tables.stored_bytes
    assert op(grouped, "average tables", "count") == 0.1
    assert grouped.table_plan.ranks[0] == (0, 1, 2, 3)


def test_zionex_has_its_real_rate_except_under_madmax():
    assert pm.load_system("zionex_128").nic_bytes_per_s == 25e9
    assert pm.simulate("dlrm_a", "zionex_128", "dlrm_train").step_time_s == pytest.approx(
        0.07296, abs=1e-5
    )


# At the NICs' full rate, the stand-in's traffic alone takes 52 of the 55 ms that Meta measured.
MISSED = pytest.mark.xfail(reason="DLRM-A's rate is predicted 24% too low", strict=True)


@pytest.mark.parametrize(
    ("name", "measured", "within"),
    [pytest.param("a", 1.2e6, 0.2, marks=MISSED), ("a", 1.2e6, 0.25), ("b", 3.4e6, 0.35)],
)
def test_metas_production_runs(name, measured, within):
    result = pm.simulate(f"dlrm_{name}", "zionex_128", f"dlrm_{name}_production")
    assert result.samples_per_s == pytest.approx(measured, rel=within)


def test_hstus_step_is_nvidias():
    result = pm.simulate(
        "hstu-ranking", cluster(16), {"global_batch": 512, "optimizer": "adam", "cache_ratio": 0.1}
    )
    assert result.step_time_s == pytest.approx(0.187, rel=0.15)
    rows = result.operations.query("name in ('uvqk', 'o', 'attention')")
    assert rows.eval("flops * count").sum() == pytest.approx(
        32 * 8 * (2 * 4099 * 1024 * 5120 + 2048 * 4099**2)
    )


def test_balancing_jagged_lengths_gains_as_measured():
    task = {"global_batch": 512, "seq_len": 4096, "mean_seq_len": 1000}
    uneven, even = (
        pm.simulate("hstu-ranking", cluster(16), {**task, "balance_lengths": x})
        for x in (False, True)
    )
    assert uneven.step_time_s / even.step_time_s == pytest.approx(1.53, rel=0.1)


def test_serve_gives_the_largest_batch_on_the_fewest_gpus():
    plan = pm.serve("dlrm-dcnv2", "h100-8", latency_ms=10)
    row = plan.best.iloc[0]
    assert plan.best.gpus.is_monotonic_increasing
    task = plan.task(row)
    at, past = (
        pm.simulate("dlrm-dcnv2", plan.system(row), {**task, "global_batch": x})
        for x in (row.batch, round(row.batch * 1.02 / 8) * 8)
    )
    assert at.step_time_s <= 0.01 < past.step_time_s
    small = dlrm({"rows": 10**7, "width": 128})
    assert "no batch meets" in pm.serve(small, "h100-8", latency_ms=0.001).limit


def test_constraints_for_torchrec_are_python_that_keeps_a_name_as_text():
    name = 'it\'s "odd"\n'
    model = dlrm({"rows": 10**7, "width": 128, "name": name}, {"rows": 5, "width": 8})
    result = pm.simulate(model, cluster(8), {"global_batch": 4096, "sharding": "table_row_wise"})
    constraints = ast.parse(str(pm.report.launch_flags(result, "torchrec"))).body[-1].value
    assert [key.value for key in constraints.keys] == [name, "table_1"]
    assert "data_parallel" in ast.unparse(constraints.values[1])


def test_runs_of_any_type_are_read_from_json_lines_and_fitted(tmp_path):
    jobs = [
        ("dlrm_a", "zionex_128", "dlrm_a_production"),
        ("llama3-70b", "h100-512", "llama3-70b-pretrain"),
    ]
    lines = [
        {
            "model": m,
            "system": s,
            "task": t,
            "measured": {"samples_per_s": pm.simulate(m, s, t).samples_per_s / 1.25},
        }
        for m, s, t in jobs
    ]
    lines.insert(1, {"model": "nothing", "system": "h100-8", "task": {}})
    (path := tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rows = pm.validate(path).rows
    assert rows.error.tolist() == pytest.approx([0.2, np.nan, 0.2], nan_ok=True)
    assert "nothing" in rows.reason[1]
    assert pm.validate(path, calibration=pm.calibrate(path)).scores["error"] < 0.1


def test_nvidias_synthetic_models(shared):
    rows = pm.validate(shared / "field" / "recommenders.jsonl").rows
    synthetic = rows[rows["id"].str.startswith("tfde")]
    assert len(synthetic) == 8
    assert synthetic.error.mean() < 0.25
