"""Slips, odd files and outputs that could do harm."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.constants import shipped
from perfmodel.files import DATA, check_output, keeping_inputs, replacing
from perfmodel.parallel import DistConfig, Qos
from perfmodel.report.formatting import printable
from perfmodel.validation.tables import read_table

SYSTEM = {"gpu": "h100-sxm", "num_devices": 16}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 512,
    "vocab_size": 1024,
}
RUNS = "model,gpu,num_gpus,global_batch\nllama3-8b,h100-sxm,8,8\n"
JOB = ("-m", "llama3-8b", "-s", "h100-8", "-t", "task.json", "--no-figures")


@pytest.mark.parametrize(
    "command",
    [
        ("run", *JOB, "--trace", "task.json"),
        ("run", *JOB, "--json", "--trace", "link.json"),
        ("topology", *JOB, "--export", "task.json"),
        ("validate", "runs.csv", "--out", "runs.csv"),
    ],
)
def test_an_output_never_takes_the_place_of_an_input(cli, command):
    files = {"task.json": '{"global_batch": 8}', "runs.csv": RUNS}
    for name, text in files.items():
        Path(name).write_text(text)
    Path("link.json").symlink_to("task.json")
    outcome = cli(*command)
    assert (outcome.code, outcome.out) == (2, "")
    assert "is an input" in outcome.err
    assert {name: Path(name).read_text() for name in files} == files


def test_a_rebuild_may_replace_the_shipped_constants_but_not_a_users_starting_point():
    with keeping_inputs():
        shipped.__wrapped__()
        check_output(DATA / "fitted.json")
        pm.load_calibration(DATA / "fitted.json")
        with pytest.raises(pm.ConfigError, match="is an input"):
            check_output(DATA / "fitted.json")


def test_a_write_that_fails_leaves_the_earlier_file(tmp_path):
    (path := tmp_path / "result.csv").write_text("earlier")
    path.chmod(0o600)

    def fail():
        with replacing(path) as draft:
            draft.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fail()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])
    with replacing(path) as draft:
        draft.write_text("later")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("later", 0o600)


def test_a_table_is_not_written_under_another_formats_name(cli):
    outcome = cli("validate", "--out", "rows.xlsx")
    assert outcome.code == 2
    assert ".csv or .parquet" in outcome.err


def test_set_refuses_a_key_that_a_hugging_face_config_skips(cli):
    Path("config.json").write_text(json.dumps(LLAMA))
    Path("task.json").write_text('{"global_batch": 8}')
    run = ("run", *JOB, "-m", "config.json", "--json", "--set")
    outcome = cli(*run, "model.num_layers=2")
    assert outcome.code == 2
    assert "did you mean 'num_hidden_layers'" in outcome.err
    assert cli(*run, "model.num_hidden_layers=2").json["params"] < pm.load_model(LLAMA).params


def test_small_conveniences(cli):
    assert cli("--version").out == f"perfmodel {version('perfmodel')}\n"
    assert cli("inspect", "gpt2", "--seq-len", "1e3", "--json").json["sample"]["seq_len"] == 1000
    assert cli("inspect", "gpt2", "--seq-len", "1.5").code == 2
    Path("runs.csv").write_text(RUNS)
    assert "no figure" in cli("validate", "runs.csv", "--figures-dir", "figures").err
    assert DistConfig(tp=8.0) == DistConfig(tp=8)
    assert Qos.manual({"tp": "low"}) == Qos.manual("{tp:low}")
    assert pm.load_model(LLAMA | {"model_type": "Llama", "note": None}).type == "LLM"
    assert printable("a\u202eb") == "a?b"


def test_a_null_leaves_a_system_key_to_its_default():
    plain = pm.load_system(SYSTEM).fabric
    for keys in ({"network": None}, {"network": {"oversubscription": None}}, {"num_gpus": 16}):
        assert pm.load_system(SYSTEM | keys).fabric == plain


@pytest.mark.parametrize(
    ("load", "source", "message"),
    [
        (pm.load_system, SYSTEM | {"gpu": "A100"}, "'a100-sxm-40gb' or 'a100-sxm-80gb'"),
        (pm.load_system, SYSTEM | {"oversubscription": 2}, "as network.oversubscription"),
        (pm.load_system, SYSTEM | {"num_gpus": 8}, "mean the same"),
        (pm.load_system, SYSTEM | {"gpus_per_node": 8, "num_nodes": 4}, "set num_devices"),
        (pm.load_task, {"batch_size": 8}, "did you mean 'global_batch'"),
        (pm.load_task, {"attention": "fused"}, "did you mean 'flash2'"),
        (pm.load_task, {"price_per_gpu_hour": 2}, "a key of the system"),
        (pm.load_task, {"input_len": 8, "num_gpus": 2}, "a key of the system"),
        (pm.load_task, {"tp": 1e30}, "far too large"),
        (pm.load_task, {"qos": "none"}, "^task: qos = 'none': write"),
        (pm.load_task, {"mlp_parallel": ["ddp"] * 65}, "limit of 64 items"),
        (pm.load_task, {"pp_layers": [1] * 10**5}, "limit of 32,768 items"),
        (pm.load_task, {"pp_layers": ["x"] * 10**5}, "^task: pp_layers.0 = [^;]*$"),
        (pm.load_task, {"x" * 10**5: 1}, r"^.{,1500}$"),
        (pm.load_model, "meta-llama/Llama-3.1-8B", "did you mean 'llama3.1-8b'"),
        (pm.load_model, LLAMA | {f"k{i}": 1 for i in range(5000)}, "limit of 4096 keys"),
        (pm.load_calibration, {"format": 1}, "a calibration is a path"),
        (read_table, 3, "a table is a path"),
    ],
)
def test_a_slip_is_named_with_its_way_out(load, source, message):
    with pytest.raises(pm.ConfigError, match=message):
        load(source)


@pytest.mark.parametrize("load", [pm.load_model, pm.load_system, pm.load_task])
def test_a_dict_nests_no_deeper_than_a_file(load):
    deep, loop = [], {}
    for _ in range(5000):
        deep = [deep]
    loop["network"] = loop
    for source in ({"type": deep}, loop):
        with pytest.raises(pm.ConfigError, match="nested deeper than the limit of 32"):
            load(source)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"global_batch;step_time_s\n2.000;1,5\n", "differ in their decimal mark"),
        (b"PK\x03\x04\x00\x00", "save it as CSV"),
        (b"c," * 2000 + b"\n1\n", "limit of 1024 columns"),
        (b"model,global_batch,step_time_s\ngpt2,8,inf\n", "must be a finite number"),
    ],
    ids=["marks", "workbook", "wide", "infinite"],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, data, message):
    (path := tmp_path / "runs.csv").write_bytes(data)
    with pytest.raises(pm.ConfigError, match=message):
        pm.validate(path)


def test_validate_says_why_rows_are_missing_under_json_too(cli):
    Path("runs.csv").write_text("sep=,\n" + RUNS + "llama3-8b,h100-sxm,8,many\n")
    outcome = cli("validate", "runs.csv", "--json")
    assert (outcome.json["rows"], outcome.json["predicted"]) == (2, 1)
    assert "global_batch = 'many'" in outcome.err
