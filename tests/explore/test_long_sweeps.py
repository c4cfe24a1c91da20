"""Streaming, resuming and executors, from Python and the command line."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.explore.sweep import run as sweeping

CONFIGS = "gpt2", "h100-8", {"global_batch": 64}
OVER = {"task.tp": [5, 1, 2], "system.price_per_gpu_hour": [None, 2], "task.pp": [1, 2]}
SPEC = dict(zip(("model", "system", "task"), CONFIGS, strict=True)) | {"over": OVER}


@pytest.fixture(scope="module")
def expected():
    return pm.sweep(*CONFIGS, OVER)


@pytest.fixture
def spec(tmp_path, monkeypatch, expected):
    monkeypatch.setattr(sweeping, "CHUNK_POINTS", 2)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.json").write_text(json.dumps(SPEC))
    return "spec.json"


def same(table, expected):
    pd.testing.assert_frame_equal(table, expected, check_like=True, rtol=1e-9)


def stop_after(points):
    def progress(done, _):
        if done >= points:
            raise KeyboardInterrupt

    return progress


def test_a_stopped_sweep_resumes_with_no_row_lost_or_doubled(spec, expected, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        pm.sweep_to_file(*CONFIGS, OVER, "out.parquet", progress=stop_after(6))
    assert not (tmp_path / "out.parquet").exists()
    with pytest.raises(pm.ConfigError, match="another sweep"):
        pm.sweep_to_file(*CONFIGS, {"task.tp": [1]}, "out.parquet")
    seen = []
    with ThreadPoolExecutor(2) as pool:
        pm.sweep_to_file(
            *CONFIGS, OVER, "out.parquet", executor=pool, progress=lambda n, _: seen.append(n)
        )
    assert seen == [6, 8, 10, 12]
    same(pd.read_parquet("out.parquet"), expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.parquet", spec]


def test_a_killed_sweep_resumes(cli, spec, expected, tmp_path):
    args = ["sweep", spec, "--out", "out.parquet"]
    code = (
        "import time, perfmodel.cli as cli, perfmodel.explore.sweep.run as s; s.CHUNK_POINTS = 2;"
        "rows = s._rows; s._rows = lambda *a: (time.sleep(0.3), rows(*a))[1];"
        f"cli.main({[*args, '--workers', '1']})"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while process.poll() is None and not list(tmp_path.glob("*.parts/*-1.parquet")):
            time.sleep(0.02)
        process.kill()
    assert cli(*args, "--workers", "2").code == 0
    same(pd.read_parquet("out.parquet"), expected)


def test_a_dask_cluster_gives_the_same_table(cli, spec, expected):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        address = cluster.scheduler_address
        assert cli("sweep", spec, "--scheduler", address, "--out", "out.parquet").code == 0
    same(pd.read_parquet("out.parquet"), expected)


def test_names_stay_text_in_a_spreadsheet(cli, spec):
    names = "system.name==1+1,plain,@x"
    assert cli("sweep", spec, "--over", names, "--out", "out.csv", "--workers", "1").code == 0
    table = pd.read_csv("out.csv")
    assert len(table) == 36 and table["system.name"][:3].tolist() == ["'=1+1", "plain", "'@x"]


@pytest.mark.parametrize(
    ("span", "values"),
    [
        ({"start": 100, "stop": 800, "factor": 2}, [100, 200, 400, 800]),
        ({"start": 100, "stop": 350, "step": 100}, [100, 200, 300]),
        ({"start": 1, "stop": 2, "count": 3}, [1, 1.5, 2]),
    ],
)
def test_spans(cli, span, values):
    flags = "-m", "llama3-8b", "-s", "h100-8", "-t", "llama3-8b-pretrain", "--json"
    rows = cli("sweep", *flags, "--over", f"system.nic_gbps_per_gpu={json.dumps(span)}").json
    assert [row["system.nic_gbps_per_gpu"] for row in rows] == values


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--over", "task.tp"], "write KEY=VALUES"),
        (["--over", "task.tpp=1,2"], "did you mean 'tp'"),
        (["--over", 'task.cp={"start": 1, "stop": 1e12, "step": 1}'], "1,000,000,000,000 values"),
        (["--over", 'task.cp={"start": 1, "stop": 8}'], "one of step, factor and count"),
        (["--set", "task.tp=2"], "the sweep varies it"),
        (["--cost-model", "flat", "--workers", "1"], "not known"),
    ],
)
def test_bad_input_exits_2(cli, spec, args, message):
    outcome = cli("sweep", spec, *args)
    assert outcome.code == 2
    assert message in outcome.err


def test_search_shows_the_best_and_saves_the_winner(cli):
    flags = "-m", "llama3-8b", "-s", "h100-8", "-t", "llama3-8b-pretrain", "--set", "task.tp=null"
    outcome = cli("search", *flags, "--save", "best.json", "--out", "best.csv")
    assert outcome.code == 0
    assert "against the best" in outcome.out and "Candidates" in outcome.out
    best = pm.simulate("llama3-8b", "h100-8", "best.json")
    assert best.step_time_s == pytest.approx(pd.read_csv("best.csv").step_time_s.min())


def test_search_says_what_would_fit(cli):
    flags = "-m", "llama3-70b", "-s", "h100-8", "-t", "llama3-8b-pretrain"
    outcome = cli("search", *flags)
    assert outcome.code == 0
    assert "The fewest GPUs that would do" in outcome.out
    found = cli("search", *flags, "--json").json
    assert all(each["offload_optimizer"] for each in found["layouts"]) and found["fewest_gpus"] > 8


def stopped(*configs, **keys):
    with pytest.raises(KeyboardInterrupt):
        pm.sweep_to_file(*configs, OVER, "out.parquet", progress=stop_after(6), **keys)


def test_a_second_sweep_to_one_file_is_refused_and_costs_the_first_nothing(spec, expected):
    def second(done, _):
        with pytest.raises(pm.ConfigError, match="another sweep is writing"):
            pm.sweep_to_file(*CONFIGS, OVER, "out.parquet")

    pm.sweep_to_file(*CONFIGS, OVER, "out.parquet", progress=second)
    same(pd.read_parquet("out.parquet"), expected)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:900] + b"?" * 8 + x[908:]])
def test_a_damaged_part_is_computed_again(spec, expected, tmp_path, damage):
    stopped(*CONFIGS)
    for part in tmp_path.glob("*.parts/*-[02].parquet"):
        part.write_bytes(damage(part.read_bytes()))
    pm.sweep_to_file(*CONFIGS, OVER, "out.parquet")
    same(pd.read_parquet("out.parquet"), expected)


def test_a_changed_graph_or_version_is_noticed(spec, tmp_path, monkeypatch):
    graph = tmp_path / "fabric.json"
    pm.systems.export_graph(pm.load_system("h100-8"), graph)
    text, system = graph.read_text(), {"gpu": "h100-sxm", "num_devices": 8}
    configs = CONFIGS[0], system | {"network": {"graph": str(graph)}}, CONFIGS[2]
    stopped(*configs)
    graph.write_text(text.replace("450", "45"))
    with pytest.raises(pm.ConfigError, match="before a file"):
        pm.sweep_to_file(*configs, OVER, "out.parquet")
    graph.write_text(text)
    with monkeypatch.context() as patch, pytest.raises(pm.ConfigError, match="perfmodel changed"):
        patch.setattr("importlib.metadata.version", lambda name: "99")
        pm.sweep_to_file(*configs, OVER, "out.parquet")
    pm.sweep_to_file(*configs, OVER, "out.parquet")


def test_a_changed_extension_is_noticed(spec):
    def flat(time_s):
        return type("Flat", (pm.extend.CostModel,), {"kernel_s": lambda *_: time_s})()

    stopped(*CONFIGS, cost_model=flat(1e-3))
    with pytest.raises(pm.ConfigError, match="another sweep"):
        pm.sweep_to_file(*CONFIGS, OVER, "out.parquet", cost_model=flat(2e-3))


def test_replacing_a_table_keeps_its_link_and_mode(cli, spec, tmp_path):
    (real := tmp_path / "real.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(real)
    assert cli("sweep", spec, "--out", link, "--workers", "1").code == 0
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert len(pd.read_csv(real)) == 12


def test_a_cluster_that_goes_away_is_an_error_that_keeps_the_parts(
    cli, spec, tmp_path, monkeypatch
):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    cluster = distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, **options
    )
    frame = sweeping.SweepPlan._frame
    monkeypatch.setattr(sweeping.SweepPlan, "_frame", lambda *x: (cluster.close(), frame(*x))[1])
    outcome = cli("sweep", spec, "--scheduler", cluster.scheduler_address, "--out", "out.csv")
    assert (outcome.code, "went away" in outcome.err) == (2, True)
    assert list(tmp_path.glob("out.csv.parts/*.parquet"))
