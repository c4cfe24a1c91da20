import json

import pandas as pd
import pytest

from perfmodel.cli.output import print_frame, write_table

LLAMA = ("-m", "llama3-70b", "-s", "h100-512", "-t", "llama3-70b-pretrain", "--no-figures")


def test_inspect_gives_the_published_counts(cli):
    counts = cli("inspect", "llama3-8b", "--seq-len", 128, "--json").json
    assert counts["params"] == 8_030_261_248
    assert counts["kv_bytes_per_token"] == 2 * 32 * 8 * 128 * 2
    assert counts["sample"] == {"seq_len": 128}
    assert "8.03 B (8,030,261,248)" in cli("inspect", "llama3-8b").out


def test_list_names_presets_gpus_and_types(cli):
    names = cli("list", "--json").json
    assert "llama3-70b" in names["models"]
    assert "h100-sxm" in names["gpus"]
    text = cli("list").out
    assert all(name in text for each in names.values() for name in each)
    assert list(cli("list", "tasks", "--json").json) == ["tasks"]


def test_compare_sets_one_run_beside_the_base(cli):
    table = cli("compare", "task.mlp_parallel=ddp", "--no-figures").out
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines()}
    assert rows["step"] == ["72.96", "ms", "54.00", "ms"]
    assert rows["relative"][-1] == "1.35x"


def test_compare_changes_keys_and_whole_configs(cli):
    runs = cli("compare", *LLAMA, "task.tp=8 task.pp=2", "system=h200-64,task.cp=1", "--json").json
    assert [runs[0]["layout"][key] for key in ("tp", "pp", "cp")] == [8, 2, 2]
    assert (runs[1]["system"], runs[1]["layout"]["cp"]) == ("h200-64", 1)
    assert "run 'task.tp=3'" in cli("compare", *LLAMA, "task.tp=3").err


def test_topology_gives_megatrons_groups_and_each_ranks_seat(cli):
    found = cli("topology", *LLAMA, "--json").json
    assert found["groups"]["tp"][1] == [4, 5, 6, 7]
    assert found["groups"]["pp"][1] == [1, 129, 257, 385]
    assert found["ranks"][13] == {"rank": 13, "device": 13, "node": 1, "node_device": 5}
    row = cli("topology", *LLAMA, "--rank", 141).out.splitlines()[-1]
    assert row.split() == ["141", "141", "17", "5", "1", "1", "1", "1"]


def test_topology_follows_the_rank_map_on_part_of_a_node(cli):
    job = ("-m", "vit-b16", "-s", "h100-8", "-t", "vit-pretrain", "--no-figures")
    changes = ("--set", "system.num_devices=2", "--set", "system.network.rank_to_device=[1,0]")
    seats = cli("topology", *job, *changes, "--json").json["ranks"]
    assert [seat["device"] for seat in seats] == [1, 0]


def test_an_exported_graph_loads_beside_its_system_file(cli, tmp_path):
    job = ("-m", "llama3-8b", "-t", "llama3-8b-pretrain", "--set", "task.global_batch=64")
    assert cli("topology", *job, "-s", "h200-64", "--export", "lab/net.graphml").code == 0
    assert (tmp_path / "figures/fabric.png").exists()
    own = {"gpu": "h200-sxm", "num_devices": 64, "network": {"graph": "net.graphml"}}
    (tmp_path / "lab/system.json").write_text(json.dumps(own))
    regular, loaded = (
        cli("run", *job, "-s", system, "--set", "system.name=x", "--no-figures", "--json").json
        for system in ("h200-64", "lab/system.json")
    )
    assert loaded["step_time_s"] == pytest.approx(regular["step_time_s"], rel=0.01)


@pytest.mark.parametrize(
    ("args", "message"), [(("--rank", 512), "0 to 511"), (("--highlight", "tpp"), "'tp'")]
)
def test_topology_refuses_what_the_job_lacks(cli, args, message):
    done = cli("topology", *LLAMA, *args)
    assert (done.code, done.out) == (2, "")
    assert message in done.err


def test_tables_keep_text_as_text(tmp_path, capsys):
    table = pd.DataFrame({"id": ["=1+1", "[red]x"], "value": [-1.5, None]})
    write_table(table, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().splitlines() == ["id,value", "'=1+1,-1.5", "[red]x,"]
    write_table(table, tmp_path / "t.parquet")
    assert pd.read_parquet(tmp_path / "t.parquet")["id"].tolist() == ["=1+1", "[red]x"]
    print_frame(table)
    assert "[red]x" in capsys.readouterr().out
    print_frame(table, as_json=True)
    assert json.loads(capsys.readouterr().out)[1] == {"id": "[red]x", "value": None}


def test_help_gives_each_commands_summary_whole(cli):
    assert "..." not in cli("--help").out.partition("Commands:")[2]


def test_a_language_model_on_the_default_system_is_told_so(cli):
    job = "run", "-m", "gpt2", "--set", "task.global_batch=8", "--no-figures"
    assert "the default, zionex_128" in cli(*job).err
    assert cli(*job, "-s", "h100-8").err == ""


def test_a_round_figure_keeps_its_columns_decimals(capsys):
    print_frame(pd.DataFrame({"dollars": [25.9, 30.0], "batch": [8.0, 16.0]}))
    assert capsys.readouterr().out.split()[-4:] == ["25.90", "8", "30.00", "16"]
