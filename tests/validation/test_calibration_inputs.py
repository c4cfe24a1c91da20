"""A fit swallows no slip, and moves only what its measurements bear on."""

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.constants import prior_of, priors, shipped
from perfmodel.validation.collectives import read_nccl_tests

SYSTEM = {"gpu": "h100-sxm", "num_devices": 16}
RUN = {"model": "gpt2", "gpu": "h100-sxm", "num_gpus": 8, "seq_len": 1024, "global_batch": 64}
GEMM = {"gpu": "h100-sxm", "dtype": "bf16", "m": 4096, "n": 4096, "k": 4096, "time_us": 230}
REDUCE = {"gpu": "h100-sxm", "op": "all_reduce", "num_gpus": 8, "size_bytes": 2**27, "time_us": 670}
ATTENTION = {"gpu": "h100-sxm", "kernel": "fa2", "phase": "prefill", "causal": True, "batch": 1}
ATTENTION |= {"dtype": "bf16", "kv_dtype": "bf16", "heads": 32, "kv_heads": 8, "head_dim": 128}
ATTENTION |= {"seq_len": 4096, "time_us": 500}
DISPATCH = {"gpu": "h100-sxm", "kernel": "deepep-normal", "dtype": "fp8", "num_gpus": 8, "topk": 8}
DISPATCH |= {"num_nodes": 1, "tokens_per_gpu": 4096, "hidden": 7168, "reported_gbytes_per_s": 300}


def result(time_us=670.0, wrong=0, wrong_in_place=0):
    return f" 134217728 33554432 float sum -1 {time_us} 200.0 350.0 {wrong} 670.0 200.0 350.0 {wrong_in_place}\n"  # noqa: E501


def log(*lines, groups=(0,) * 8):
    ranks = [f"#  Rank {i} Group {x} Pid 1 on h{i // 8} device 0\n" for i, x in enumerate(groups)]
    header = "#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
    return "".join(["# all_reduce_perf\n", *ranks, header, *lines])


def calibrate(folder, text):
    (folder / "nccl.log").write_text(text)
    return pm.calibrate(folder / "nccl.log", system=SYSTEM)


def moved(fit):
    return {name for name, value in fit.values.items() if value != shipped().values.get(name)}


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize("row", [GEMM, ATTENTION, REDUCE, DISPATCH])
def test_a_timing_in_the_wrong_unit_is_refused(row, factor):
    column = list(row)[-1]
    with pytest.raises(pm.ConfigError, match=f"row 2: {column} = .*check its unit"):
        pm.calibrate(pd.DataFrame([row, row | {column: row[column] * factor}]))


@pytest.mark.parametrize(
    ("row", "key", "cell"),
    [
        (GEMM, "m", True),
        (GEMM, "time_us", True),
        (GEMM, "k", 4.096),
        (ATTENTION, "kernel", "banana"),
        (REDUCE, "library", "banana"),
        (REDUCE, "nic_gbps_per_gpu", "#N/A"),
        (DISPATCH, "op", "banana"),
    ],
)
def test_a_bad_cell_among_timings_is_refused(row, key, cell):
    with pytest.raises(pm.ConfigError, match=f"row 2: {key} = "):
        pm.calibrate(pd.DataFrame([row, row | {key: cell}]))


OF_A_SITE = {"site", "own_site"}  # with what is left of the doubt


@pytest.mark.parametrize(
    ("row", "sets"),
    [
        (RUN | {"step_time_s": 0.1}, OF_A_SITE),
        (RUN | {"model": "llama3-8b", "step_time_s": 2.0}, OF_A_SITE),  # said not to fit
        (RUN | {"peak_mem_gib": 8, "mem_kind": "reserved"}, {"memory"}),
        (GEMM, {"kernels"}),
        (REDUCE, {"collectives"}),
    ],
)
def test_only_what_is_measured_moves(row, sets):
    names = moved(pm.calibrate(pd.DataFrame([row])))
    assert {prior_of(name, "fit").set for name in names} == sets
    assert not [name for name in names if name.endswith(("ampere", "blackwell", "nanotron"))]


def test_a_fit_from_the_priors_is_what_its_file_holds(tmp_path):
    runs = pd.DataFrame(RUN | {"family": ["a", "b"], "step_time_s": [0.1, 0.11]})
    fit = pm.calibrate(runs, from_priors=True)
    fit.save(tmp_path / "fit.json")
    assert {priors()[name].set for name in moved(fit)} == {"training", "memory", "ranges"}
    assert pm.load_calibration(tmp_path / "fit.json").values == pytest.approx(fit.values, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (result("nan"), "line 12, "),
        (result("670,5"), "line 12, "),
        (result()[:30], "line 12, "),
        (result(9000, wrong=3), "line 12 is not fitted: #wrong = 3"),
        (result(9000, wrong_in_place=4), "#wrong = 4"),
        (log(result(9000), "# Out of bounds values : 9 FAILED\n"), "failed test"),
        (log("h0: Test NCCL failure common.cu:958 'internal error'\n"), "failed test"),
        (log(result()).replace("all_reduce", "broadcast"), "does not price broadcast"),
    ],
)
def test_what_a_log_cannot_give_is_named_and_not_fitted(tmp_path, text, named):
    fit = calibrate(tmp_path, log(result(), text))
    assert fit.errors["rows"].tolist() == [1]
    assert len(fit.warnings) == 1
    assert named in fit.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log(result(0.67)), "line 11: time_us = 0.67"),
        (log(result(wrong=1)), "no usable nccl-tests results"),
        (log(result(), groups=[0, 0, 0, 1]), "split the ranks evenly"),
        ("+ NCCL_TESTS_SPLIT='MOD 8'\n" + log(result(), groups=()), "names its group"),
    ],
)
def test_a_log_that_would_mislead_is_refused(tmp_path, text, message):
    with pytest.raises(pm.ConfigError, match=message):
        calibrate(tmp_path, text)


@pytest.mark.parametrize(
    ("groups", "shape"),
    [([i % 8 for i in range(16)], [2, 2, 1]), ([i // 8 for i in range(16)], [8, 1, 8])],
)
def test_a_split_test_times_one_group(tmp_path, groups, shape):
    (path := tmp_path / "nccl.log").write_text(log(result(), groups=groups))
    table, _ = read_nccl_tests(path, pm.load_system(SYSTEM))
    assert table[["num_gpus", "num_nodes", "gpus_per_domain"]].to_numpy().tolist() == [shape]


def test_each_file_of_a_folder_is_fitted_or_named(cli, tmp_path):
    pd.DataFrame([GEMM | {"clock": 1}]).to_csv("gemm.tsv", sep="\t", index=False)
    pd.DataFrame([RUN | {"peak_mem_gib": 5}]).to_csv("memory.csv", index=False)
    pd.DataFrame([RUN]).to_csv("planned.csv", index=False)
    (tmp_path / "nccl.log").write_text(log(result()))
    (tmp_path / "notes.txt").write_text("busbw was low")
    first, second = cli("calibrate", ".", "--json"), cli("calibrate", ".", "-s", "h100-8", "--json")
    assert [row["table"] for row in first.json] == ["gemm.tsv", "memory.csv"]
    for named in ("nccl.log is skipped", "notes.txt is skipped", "planned.csv is", "'clock'"):
        assert named in first.err
    assert "nccl.log" in [row["table"] for row in second.json]


def test_a_system_or_models_that_nothing_uses_is_named(tmp_path):
    table = pd.DataFrame([GEMM])
    models, system = pm.calibrate(table, system="h100-8", models=tmp_path).warnings
    assert "--models" in models
    assert "(-s)" in system
    assert "--models" in pm.validate(pd.DataFrame([RUN]), models=tmp_path).warnings[0]
    for key in ("system", "models"):
        with pytest.raises(pm.ConfigError, match="nosuch"):
            pm.calibrate(table, **{key: "nosuch"})
