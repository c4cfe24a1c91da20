"""What a new process loads, and that every way in finds what other modules register."""

import inspect
import json
import pickle
import subprocess
import sys

import pytest

import perfmodel as pm
from perfmodel.cli.search import search
from perfmodel.launch import TARGETS
from perfmodel.models.registry import TYPES

HEAVY = (
    *("perfmodel.engine", "perfmodel.lowering", "perfmodel.tasks", "perfmodel.models"),
    *("numpy", "pandas", "matplotlib"),
)


def in_a_new_process(script, given=b""):
    done = subprocess.run([sys.executable, "-c", script], input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_help_and_list_load_no_engine():
    in_a_new_process(f"""
import sys
from perfmodel.cli import COMMANDS, main
for args in (["--help"], ["list"], *([name, "--help"] for name in COMMANDS)):
    try:
        main(args)
    except SystemExit as stop:
        assert stop.code == 0, args
assert not (loaded := set({HEAVY}) & set(sys.modules)), loaded
""")


def test_help_states_what_the_functions_take(cli):
    assert f"flags for {', '.join(TARGETS)}." in " ".join(cli("run", "--help").out.split())
    ours, theirs = (inspect.signature(x).parameters for x in (search, pm.search))
    for name in ("by", "margin", "top"):
        assert ours[name].default == theirs[name].default


def test_list_names_the_built_in_types_without_loading_them():
    listed = in_a_new_process("from perfmodel.cli import main; main(['list', '--json'])")
    assert json.loads(listed)["model_types"] == sorted(x.name for x in TYPES.built_in.values())


def test_list_names_a_type_that_a_script_added(cli, monkeypatch):
    monkeypatch.setattr(TYPES, "entries", dict(TYPES.entries))
    pm.register_model("Mine")(lambda config: None)
    assert "Mine" in cli("list", "--json").json["model_types"]


def test_every_public_name_loads_on_first_use():
    in_a_new_process("""
import perfmodel as pm
assert set(pm.__all__) <= set(dir(pm)) and set(pm.report.__all__) <= set(dir(pm.report))
assert pm.systems.graph and pm.parallel.DistConfig and pm.models.Model
assert not hasattr(pm, "simulat") and not hasattr(pm, "no.such")
from perfmodel import *
from perfmodel.report import *
assert simulate is pm.simulate and plot_memory is report.plot_memory
""")


@pytest.mark.parametrize(
    "script",
    [
        "from perfmodel.models import load_model; assert load_model('dlrm_a').madmax_format",
        "from perfmodel import load_system; assert load_system('zionex_128').madmax_format",
    ],
)
def test_madmaxs_files_load_by_any_way_in(script):
    in_a_new_process(script)


def test_a_pickled_result_explains_itself_in_a_new_process():
    result = pm.simulate("dlrm_a", "zionex_128", "dlrm_train")
    script = """
import pickle, sys
result = pickle.load(sys.stdin.buffer)
assert result.explain() and "<table" in result._repr_html_() and result.timeline.end_s
"""
    in_a_new_process(script, pickle.dumps(result))
