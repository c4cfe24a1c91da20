"""A search stays small in memory, says how far it has come, and is refused past its size."""

import sys
import tracemalloc

import pytest

import perfmodel as pm
from perfmodel.cli import progress

LENGTHS = {"input_len": 512, "output_len": 64}


def h100(gpus, **keys):
    return {"gpu": "h100-sxm", "num_devices": gpus, **keys}


def test_a_count_with_many_divisors_takes_little_memory():
    task = {"global_batch": 46080, "seq_len": 512, "zero": 1, "recompute": "full"}
    tracemalloc.start()
    table = pm.search("deepseek-v3", h100(5760), task | {"ep_overlap": False}, top=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(table) == 1 and table.attrs["candidates"] > 1e9 > 2 * peak_bytes


def test_a_search_past_its_size_is_refused_with_a_way_out():
    task = {"global_batch": 720720, "seq_len": 512}
    with pytest.raises(pm.ConfigError, match=r"past 2,000,000; give some of them"):
        pm.search("mixtral-8x7b", h100(720720), task)
    rows = pm.sweep("gpt2", h100(720720), task, {"system.gpu.hbm_gib": [40, 80]}, best="time")
    assert rows.reason.str.contains("past 2,000,000").all()
    with pytest.raises(pm.ConfigError, match="ask for the top few"):
        pm.search("deepseek-v3", "h800-2048", {"global_batch": 15360}, top=None)
    with pytest.raises(pm.ConfigError, match="past 2,000; give one of tp"):
        pm.serve("deepseek-v3", h100(3603600, gpus_per_node=720), **LENGTHS)
    with pytest.raises(pm.ConfigError, match="past 65,536"):
        pm.serve("dlrm-criteo", h100(720720), latency_ms=10)


@pytest.mark.parametrize(
    "run",
    [
        lambda **keys: pm.search("gpt2", h100(8), {"global_batch": 8, "zero": 1}, **keys),
        lambda **keys: pm.serve("llama3-8b", [h100(2), h100(8)], **LENGTHS, **keys),
        lambda **keys: pm.serve("dlrm-criteo", h100(2), latency_ms=10, **keys),
    ],
)
def test_progress_rises_to_its_total(run):
    calls = []
    run(progress=lambda done, total: calls.append(done / total))
    assert len(calls) > 1 and calls == sorted(calls) and calls.index(1) == len(calls) - 1
    with pytest.raises(pm.ConfigError, match="give a function"):
        run(progress=True)


@pytest.mark.parametrize("terminal", [False, True])
def test_the_command_shows_a_bar_only_on_a_terminal(terminal, monkeypatch, cli):
    monkeypatch.setattr(progress, "_PATIENCE_S", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    keys = "--set", "task.global_batch=8", "--set", "task.zero=0", "--json"
    printed = cli("search", "-m", "gpt2", "-s", "h100-8", *keys)
    assert ("searching" in printed.err) == terminal and "searching" not in printed.out
