"""No command prints a line wider than its terminal, and nothing is lost to make it so."""

import os
import random
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest
from rich.cells import cell_len
from rich.console import Console

import perfmodel as pm
from perfmodel.report.tables import Column, FittedTable

LLAMA = "-m llama3-70b -s h100-512 -t llama3-70b-pretrain"
SMALL = "-m llama3.2-1b -s 4xh100"
LOAD = "--input-len 256 --output-len 16 --no-figures"
COMMANDS = [
    f"run {SMALL}",
    f"run {LLAMA} --set qos=auto --explain --no-figures",
    "run -m llama3-70b -s h100-8 -t llama3-70b-serve --no-figures",
    "run -m qwen2.5-7b -s h100-8 -t qwen2.5-7b-ppo --explain --no-figures",
    "search -m qwen2.5-7b -s h100-8 -t qwen2.5-7b-ppo --breakdown",
    f"search {LLAMA} --set tp=null --set cp=null --breakdown --rejected",
    "search -m dlrm-criteo -s h100-8 --batch 4096",
    f"sweep {LLAMA} --over nic_gbps_per_gpu=100,400 --over tp=3,4 --breakdown",
    f"serve {SMALL} -s l40s-8 {LOAD} --request-rate 5 --turns 2 --set pp=1 --tpot-p99-ms 50",
    "serve -m vit-b16 -s h100 --latency-ms 10 --no-figures",
    f"compare {LLAMA} --no-figures base zero=2 zero=3 tp=8 tp=2 pp=8 nic_gbps_per_gpu=100",
    f"advise {LLAMA} --measured 20",
    "topology -m mixtral-8x7b -s h200-64 -t mixtral-8x7b-pretrain --no-figures",
    "validate finetuning",
    "inspect gemma3-4b",
    "list",
    "serve --help",
]


def assert_fits(cli, monkeypatch, words):
    for width in (80, 200):
        monkeypatch.setenv("COLUMNS", str(width))
        done = cli(*words)
        assert done.code == 0 and done.out, done.err
        assert [line for line in done.out.splitlines() if cell_len(line) > width] == []
        assert "\u2026" not in done.out


@pytest.mark.parametrize("command", COMMANDS)
def test_output_fits_80_and_200_columns(cli, monkeypatch, command):
    assert_fits(cli, monkeypatch, shlex.split(command))


def test_a_profile_and_an_import_fit(cli, monkeypatch, shared):
    trace = shared / "reference/profiles/qwen1.5-0.5b-forward-h100.json.gz"
    job = "-m", "qwen2.5-0.5b", "--set", "type=inference", "--batch", 16, "--seq-len", 559
    assert_fits(cli, monkeypatch, ["profile", trace, *job, "--no-figures"])
    assert_fits(cli, monkeypatch, ["import", shared / "reference/jobs/vllm_cmd/config_file.sh"])


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_notes_and_flags_wrap_on_a_terminal(tmp_path):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "perfmodel", "run", *LLAMA.split(), "--emit", "megatron"]
    streams = {"stdout": theirs, "stderr": theirs, "env": os.environ | {"COLUMNS": "60"}}
    printed = b""
    with subprocess.Popen([*command, "--no-figures"], cwd=tmp_path, **streams):
        os.close(theirs)
        with suppress(OSError):  # Linux ends a terminal's output so
            while part := os.read(ours, 2**16):
                printed += part
    os.close(ours)
    assert b"--tensor-model-parallel-size 4" in printed and b"note: " in printed
    assert max(map(len, printed.decode().splitlines())) <= 60


@pytest.mark.parametrize("seed", range(20))
def test_any_table_fits_and_keeps_every_cell(seed):
    draw = random.Random(seed)

    def text(longest):
        return "".join(draw.choices("ab_ \u6f22", k=draw.randint(0, longest)))

    columns = [
        Column(text(30), [f"{text(draw.choice([3, 60]))} <{n}{row}>" for row in "XYZ"], n % 2)
        for n in range(draw.randint(1, 15))
    ]
    console = Console(width=draw.choice([60, 80, 200]))
    with console.capture() as printed:
        console.print(FittedTable(columns, keys=draw.randint(0, 3), ruled=True), crop=False)
    assert max(map(cell_len, printed.get().splitlines())) <= console.width
    assert all(f"<{n}{row}>" in printed.get() for n in range(len(columns)) for row in "XYZ")


def test_a_search_puts_what_decides_first_and_counts_losers_in_a_line(cli):
    task = {"global_batch": 8, "seq_len": 256, "zero": 0, "recompute": "none", "pp": 1}
    assert list(pm.search("gpt2", "h100-2", task))[:2] == ["step_time_s", "tokens_per_s"]
    assert next(iter(pm.search("gpt2", "h100-2", task, by="energy"))) == "energy_per_step_j"
    served = pm.search("gpt2", "h100-2", {"input_len": 64, "batch": 8})
    assert list(served)[:3] == ["tokens_per_s_per_gpu", "ttft_ms", "tpot_ms"]
    job = "search", "-m", "gpt2", "-s", "h100-8", "--batch", 8, "--zero", 0, "--pp", 1
    brief, full = cli(*job).out, cli(*job, "--rejected").out
    assert brief.splitlines()[-1].startswith("Candidates") and "must divide" not in brief
    assert "must divide" in full.partition("Candidates")[2]
