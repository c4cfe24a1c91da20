"""The error on measured runs must not drift. docs/accuracy.md has the current figures."""

import json
import runpy
from pathlib import Path

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.cli import main
from perfmodel.validation.accuracy import REFERENCE

MODELS = REFERENCE.parent / "models"


@pytest.fixture(scope="module")
def reference():
    return pd.read_csv(REFERENCE, dtype=str)


def test_the_projects_own_table():
    found = pm.validate()
    assert found.scores["predicted"] == found.scores["rows"] == 36
    assert found.scores["error"] < 0.06
    assert found.scores["memory_error"] < 0.08
    assert found.rows["error"].max() < 0.2


@pytest.mark.xfail(
    reason="it is 5.7%: the constants are the usual job's, not a tuned one's", strict=True
)
def test_tuned_runs_are_within_five_percent():
    assert pm.validate().scores["error"] < 0.05


def test_the_manual_quotes_the_errors_on_unseen_runs():
    root = Path(__file__).parents[2]
    table = runpy.run_path(str(root / "benchmarks" / "accuracy.py"))["table"]()
    assert table in (root / "docs" / "accuracy.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "at_most", "at_least"),
    [
        (
            "training",
            {"error": 0.095, "moe_error": 0.135, "memory_error": 0.06, "regret": 0.085},
            {"oom_caught": 0.93, "completed_fit": 0.97},
        ),
        ("inference", {"error": 0.095}, {"ttft_within_2x": 0.8}),
        ("dlrm", {"error": 0.09}, {}),
        ("vit", {"error": 0.06}, {}),
    ],
)
def test_the_full_tables(shared, name, at_most, at_least):
    found = pm.validate(shared / "measurements" / f"{name}.csv")
    scores = found.scores
    assert scores["predicted"] == scores["rows"]
    assert {key: scores[key] for key, most in at_most.items() if scores[key] > most} == {}
    assert {key: scores[key] for key, least in at_least.items() if scores[key] < least} == {}
    if name == "training":
        assert found.families.set_index("family").loc["simumax-b200", "memory_error"] < 0.02


def test_scores_worked_by_hand(reference):
    table = reference.iloc[[0, 1, 2, 3]].assign(family=["a", "a", "a", "b"], sweep="all")
    table.loc[3, "tp"] = "5"
    predicted = pm.validate(table, models=MODELS).rows["predicted_step_time_s"]
    table["step_time_s"] = (predicted * [1, 1 / 1.3, 0.1, 1]).fillna(9.0)
    found = pm.validate(table, models=MODELS)
    # Errors of 0, 30% and a capped 100%; and 100% for the row with no prediction.
    assert found.scores["error"] == pytest.approx((1.3 / 3 + 1) / 2)
    assert found.scores["regret"] == pytest.approx(predicted[0] / (predicted[2] * 0.1) - 1)
    assert "must divide" in found.rows["reason"][3]


def test_each_row_is_what_simulate_gives(reference):
    predicted = pm.validate().rows["predicted_step_time_s"]
    system_keys = ["gpu", "num_gpus", "gpus_per_node", "nic_gbps_per_gpu"]
    for index, row in reference.iloc[::3].iterrows():
        task = row["year":"compiled"].drop(["model", *system_keys]).dropna().to_dict()
        path = MODELS / f"{row['model']}.json"
        result = pm.simulate(
            path if path.exists() else row["model"], row[system_keys].dropna().to_dict(), task
        )
        assert result.step_time_s == pytest.approx(predicted[index])


def test_describing_columns_are_enough(reference, tmp_path):
    bare = reference.drop(columns=["family", "source", "step_time_s", "peak_mem_gib"])
    bare.to_csv(tmp_path / "runs.csv", index=False)
    with pytest.raises(SystemExit) as stop:
        main(
            [
                "validate",
                str(tmp_path / "runs.csv"),
                "--models",
                str(MODELS),
                "--out",
                str(tmp_path / "out.csv"),
            ]
        )
    written = pd.read_csv(tmp_path / "out.csv")
    assert stop.value.code == 0
    assert list(written["id"]) == list(reference["id"])
    assert (
        written[["predicted_step_time_s", "predicted_peak_mem_gib", "predicted_oom"]]
        .notna()
        .all(axis=None)
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_by_a_spreadsheet(reference, tmp_path, encoding):
    table = reference.iloc[::5].drop(columns="source")
    saved = table.replace({"true": "TRUE", "false": "FALSE"}).rename(
        columns=lambda name: f" {name.upper()}"
    )
    saved[" STEP_TIME_S"] = table["step_time_s"].str.replace(".", ",")
    saved[" GPU"] = table["gpu"].str.upper() + " "
    lines = saved.to_csv(sep=";", index=False).splitlines()
    lines.insert(3, ";" * (len(table.columns) - 1))
    (tmp_path / "runs.csv").write_text("\r\n".join(["", *lines, ""]), encoding=encoding, newline="")
    clean = pm.validate(table, models=MODELS)
    pd.testing.assert_frame_equal(
        pm.validate(tmp_path / "runs.csv", models=MODELS).rows, clean.rows
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a table"),
        ("a,b\n1,2\n", "not a table of runs"),
        ("model,global_batch,Model\nx,1,y\n", "two columns named 'model'"),
        ("model,global_batch,step_time_s\ngpt2,8,fast\n", "row 1: step_time_s = 'fast'"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, text, message):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(pm.ConfigError, match=message):
        pm.validate(tmp_path / "runs.csv")


def test_five_runs_of_a_slower_cluster_lower_the_error_on_its_others(reference, tmp_path):
    cluster = reference[reference["gpu"] == "a100-sxm-80gb"].assign(family="ours")
    cluster["step_time_s"] = cluster["step_time_s"].astype(float) * 1.25
    five, others = cluster.iloc[::3].head(5), cluster.drop(cluster.index[::3][:5])
    fit = pm.calibrate(five, models=MODELS)
    assert fit.errors["error_after"][0] < fit.errors["error_before"][0] / 3

    fit.save(tmp_path / "ours.json")
    before, after = (
        pm.validate(others, models=MODELS, calibration=each).scores["error"]
        for each in (None, tmp_path / "ours.json")
    )
    assert after < before / 2


def test_leaving_a_family_out_hides_its_measurements(reference):
    table = reference.groupby("family").head(2).query("gpu == 'a100-sxm-80gb'")
    doubled = table.assign(step_time_s=table["step_time_s"].astype(float) * [2, 2, 1, 1])
    plain, changed = (
        pm.validate(each, models=MODELS, leave_one_family_out=True).rows["predicted"]
        for each in (table, doubled)
    )
    assert list(changed[:2]) == pytest.approx(list(plain[:2]))
    assert (changed[2:] > 1.2 * plain[2:]).all()


def test_nccl_tests_output_calibrates_the_network(tmp_path):
    sizes = [2**power for power in range(24, 33)]
    lines = [f"{size} {size // 4} float sum -1 {size / 100e3:.1f} 100.0 193.75 0" for size in sizes]
    title = "# Collective test starting: all_reduce_perf"
    header = "#  size count type redop root time algbw busbw #wrong"
    (tmp_path / "nccl.txt").write_text("\n".join([title, header, *lines]))
    system = {"gpu": "h100-sxm", "num_devices": 32}
    fit = pm.calibrate(tmp_path / "nccl.txt", system=system)
    assert fit.errors["error_after"][0] < fit.errors["error_before"][0] / 2
    job = "llama3-8b", system, {"global_batch": 32}
    slower, usual = (
        pm.simulate(*job, calibration=each).domains["dp"].time_s for each in (fit, None)
    )
    assert slower > 1.3 * usual
    with pytest.raises(pm.ConfigError, match="needs the system"):
        pm.calibrate(tmp_path / "nccl.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format": 3, "constants": {}}, "format = 3"),
        ({"format": 1, "constants": {"runtime_gb": 3}}, "did you mean 'runtime_gib'"),
        ({"format": 1, "constants": {"runtime_gib": 300}}, "must be 0.5 to 12"),
    ],
)
def test_a_bad_calibration_file_is_refused(tmp_path, content, message):
    (tmp_path / "fit.json").write_text(json.dumps(content))
    with pytest.raises(pm.ConfigError, match=message):
        pm.load_calibration(tmp_path / "fit.json")


def test_what_a_table_cannot_say_is_a_warning(reference):
    found = pm.validate(reference.head(2).assign(date="May", framework="ours"), models=MODELS)
    assert found.scores["predicted"] == 2
    assert [text.split("'")[1] for text in found.warnings] == ["date", "ours"]
    with pytest.raises(pm.ConfigError, match="scored = 'maybe'"):
        pm.validate(reference.head(2).assign(scored="maybe"), models=MODELS)
