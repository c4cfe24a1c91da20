"""Traces as publishers write them and spreadsheets save them. No unit is guessed in silence."""

import json

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.tasks.serving.replay import traces
from perfmodel.tasks.serving.replay.requests import peak_rate, recorded

ROWS = [(0.0, 1200, 20), (0.25, 900, 5), (1.5, 40, 60)]
OURS = "arrival_s,input_tokens,output_tokens"
BARE = "timestamp,input_tokens,output_tokens"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens"


def csv(header, time=lambda t: t):
    return "\n".join([header, *(f"{time(t)},{i},{o}" for t, i, o in ROWS)])


def lines(scale, **more):
    rows = ({"timestamp": t * scale, "input_length": i, "output_length": o} for t, i, o in ROWS)
    return "\n".join(json.dumps(row | more) for row in rows)


@pytest.fixture
def task(tmp_path):
    def write(text, **keys):
        (path := tmp_path / "trace.txt").write_text(text)
        traces._read.cache_clear()
        return pm.load_task({"requests": path, **keys})

    return write


def warnings(task):
    return pm.simulate("llama3-8b", "h100-sxm", task).warnings


READ = {
    "ours": csv(OURS),
    "unit in the name": csv("Time (ms),input_tokens,output_tokens", lambda t: t * 1e3),
    "azure": csv(AZURE, lambda t: f"2023-11-16 18:15:0{t:.7f}"),
    "day first": csv(AZURE, lambda t: f"16/11/2023 18:15:0{t:.3f}"),
    "either first, in one day": csv(AZURE, lambda t: f"01/02/2023 18:15:0{t:.3f}"),
    "mooncake": lines(1e3, hash_ids=[1]),
    "bailian": lines(1, hash_ids=[1], chat_id=7),
    "burstgpt": csv("Timestamp,Request tokens,Response tokens"),
    "vidur": csv("arrived_at,num_prefill_tokens,num_decode_tokens"),
    **{f"unix x {n}": csv(BARE, lambda t, n=n: (1.7e9 + t) * n) for n in (1, 1e3, 1e6, 1e9)},
    "title and total": f"Requests in May\n\n{csv(OURS)}\n\nTotal,2140,85\n",
    "thousands": csv(OURS).replace("1200", '"1,200"'),
    "semicolons": csv(OURS).replace(",", ";").replace(".", ","),
    "unsorted": f"{OURS}\n11.5,40,60\n10,1200,20\n10.25,900,5",
}


@pytest.mark.parametrize("name", READ)
def test_a_trace_gives_the_same_requests_however_it_was_written(task, name):
    assert pytest.approx(np.array(ROWS), abs=1e-5) == np.array(recorded(task(READ[name]))[:3]).T


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        (csv(BARE), "s"),
        (csv(BARE, lambda t: t * 1e3), "ms"),
        (lines(1), "s"),  # Mooncake's names, but its times are whole
        (csv(BARE, lambda t: 45246.5 + t / 86400), "days"),
        (csv(OURS, lambda t: (1.7e9 + t) * 1e3), "ms"),  # the name and the size disagree
    ],
)
def test_a_unit_that_the_file_leaves_open_must_be_given(task, text, unit):
    with pytest.raises(pm.ConfigError, match="set trace_time_unit"):
        recorded(task(text))
    given = recorded(task(text, trace_time_unit=unit)).arrival_s
    assert given == pytest.approx([0, 0.25, 1.5], abs=1e-5)
    assert recorded(task(text, request_rate=4)).arrival_s[-1] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{OURS}\n0,10,5\n1,#N/A,5", "request 2: input_tokens = #N/A"),
        (f"{OURS}\n0,10,5\n,10,5", r"request 2: arrival_s = \(empty\)"),
        (f"{OURS}\n0,10.000,5\n1,20.000,5", "decimals or thousands"),
        (f"{AZURE}\n01/02/2024 23:59:58,9,9\n02/02/2024 00:00:01,9,9", "day or the month"),
        (f"{AZURE}\n11/16/2023 18:15,9,9\n11/16/2023 18:15,9,9", "has no seconds"),
        (f"{AZURE}\n15:46.7,9,9\n15:50.1,9,9", "a date such as"),
        (f"time,{OURS}\n0,0,1,1", "both give the times"),
    ],
)
def test_an_unclear_trace_is_refused_with_its_cause(task, text, message):
    with pytest.raises(pm.ConfigError, match=message):
        recorded(task(text))


def test_a_trace_past_the_limit_is_refused(task, monkeypatch):
    monkeypatch.setattr(traces, "MAX_REQUESTS", 2)
    with pytest.raises(pm.ConfigError, match="limit of 2 requests"):
        recorded(task(csv(OURS)))


def test_warnings_name_what_was_inferred_or_left_unread_and_no_key_that_was_not_given(task):
    assert not any("effect" in x for x in warnings(task(csv(OURS), mode="prefill")))
    assert not any("effect" in x or "read" in x for x in warnings(task(csv(OURS))))
    said = "\n".join(warnings(task(lines(1e3, NumImages=2), seed=3)))
    assert all(x in said for x in ("not read: numimages", "as milliseconds", "seed has no effect"))
    dated = task(READ["azure"], trace_time_unit="ms")
    assert "trace_time_unit has no effect on this job" in warnings(dated)


def test_the_peak_rate_clears_a_burst_within_its_slack():
    times_s = np.sort([*np.arange(0.0, 1000, 10), *[505.0] * 64])
    assert peak_rate(times_s, 2.0) == pytest.approx(64 / 2)
