from collections import defaultdict
from itertools import pairwise

import pytest

import perfmodel as pm
from perfmodel.report import trace

TASK = {"seq_len": 1024, "global_batch": 8, "tp": 2, "pp": 2, "zero": 1}


def tracks(result):
    events = trace.chrome_trace(result)["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    found = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            found[event["pid"] - 1, names[event["tid"]]].append(event)
    return found


def test_each_stage_and_stream_has_a_track_whose_slices_do_not_overlap():
    found = tracks(pm.simulate("llama3.2-1b", "h100-8", TASK))
    wanted = {(stage, name) for stage in (0, 1) for name in ("passes", "compute", "tp", "dp")}
    assert wanted <= set(found)
    for events in found.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(events))


def test_the_trace_is_as_long_as_the_step_in_microseconds():
    found = tracks(pm.simulate("dlrm_a", "zionex_128", "dlrm_train"))
    assert max(e["ts"] + e["dur"] for e in found[0, "compute"]) == pytest.approx(72_960, abs=5)


def test_a_long_trace_keeps_every_pass_and_the_operations_at_both_ends(monkeypatch):
    monkeypatch.setattr(trace, "MAX_OPERATIONS", 2000)
    result = pm.simulate("llama3.2-1b", "h100-8", {**TASK, "global_batch": 64})
    found = tracks(result)
    assert sum(len(each) for (_, name), each in found.items() if name != "passes") == 2000
    assert sum(event["cat"] == "backward" for event in found[0, "passes"]) == 32
    assert "optimizer" in {event["cat"] for event in found[0, "compute"]}
    assert not trace.chrome_trace(result)["otherData"]["every_operation"]


def test_a_notebook_shows_tables_with_names_escaped():
    model = {**pm.load_model("dlrm_a").config, "name": "<script>alert(1)</script>"}
    page = pm.simulate(model, "zionex_128", "dlrm_train")._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert ">72.96 ms</td>" in page
