import html
import json
import re

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.report.formatting import duration
from perfmodel.report.web import tables
from perfmodel.report.web.parts import Picture

JOB = "gpt2", "h100-8", {"global_batch": 16, "seq_len": 256}
FLAGS = "-m", "gpt2", "-s", "h100-8", "--set", "task.global_batch=16", "--set", "task.seq_len=256"
MARKUP = "</script><img src=x onerror=alert(1)>{{7*7}}"


@pytest.fixture(autouse=True)
def undrawn(monkeypatch):
    """Saving figures takes most of a page's time. The test in a browser looks at real ones."""
    from matplotlib import pyplot

    def picture(caption, ax):
        pyplot.close(ax.figure)
        return Picture(caption, "", 100)

    for module in ("results", "tables"):
        monkeypatch.setattr(f"perfmodel.report.web.{module}.picture", picture)


def section(text, name):
    inner = re.search(rf'<(section|pre) id="{name}">(.*?)</\1>', text, re.DOTALL)[2]
    return html.unescape(re.sub(r"<[^>]*>", " ", inner))


def cells(text):
    data = json.loads(re.search(r'id="data">(.*?)</script>', text)[1])
    return {column["key"]: column["values"] for column in data["columns"]}


@pytest.fixture
def page(cli, tmp_path):
    def write(*args):
        done = cli(*args, "--html", "out/page.html")
        assert done.code == 0, done.err
        return (tmp_path / "out" / "page.html").read_text()

    return write


def test_a_run_gives_its_answer_range_flags_and_configs(page):
    text, result = page("run", *FLAGS, "--no-figures"), pm.simulate(*JOB)
    for time_s in (result.step_time_s, *result.step_time_range_s):
        assert duration(time_s, 3) in section(text, "answer")
    assert str(pm.report.launch_flags(result, "megatron")) in section(text, "launch")
    made = json.loads(section(text, "provenance"))
    assert (made["version"], made["task"]) == (pm.__version__, JOB[2])
    assert "<script" not in text


@pytest.mark.parametrize(
    ("job", "word"),
    [
        (("qwen3-32b", "h200-64", "qwen3-32b-grpo"), "actor_rollout_ref"),
        (("dlrm_a", "zionex_128", "dlrm_inference"), "madmax cost model, which has no ranges"),
        (("llama3-8b", "h100-8", {"type": "inference", "input_len": 8, "output_len": 8}), "vLLM"),
        (("vit-b16", "h100-8", {"type": "inference", "global_batch": 8}), "There are none"),
    ],
)
def test_each_kind_of_task_has_a_page(job, word, tmp_path):
    pm.report.write_page(pm.simulate(*job), tmp_path / "a.html")
    assert word in (tmp_path / "a.html").read_text()


def test_a_model_and_some_gpus_have_a_page(page):
    answer = section(page("run", "-m", "gpt2", "-s", "h100"), "answer")
    assert "Serving: fits on 1 GPU" in answer and "perfmodel serve -m gpt2" in answer


def test_a_search_has_its_rows_and_its_winners_flags(page, tmp_path):
    text = page("search", *FLAGS, "--top", 20, "--out", "rows.parquet")
    table = pd.read_parquet(tmp_path / "rows.parquet")
    assert cells(text)["step_time_s"] == pytest.approx(list(table["step_time_s"]), rel=1e-5)
    made = table.attrs["provenance"]
    again = pm.search(made["model"], made["system"], made["task"], **made["search"])
    best = pm.simulate(*JOB[:2], again.attrs["task"])
    assert str(pm.report.launch_flags(best, best.framework)) in section(text, "launch")


def test_a_search_that_finds_nothing_says_what_would_do(page):
    text = page("search", "-m", "llama3-70b", "-s", "h100", "--set", "task.global_batch=64")
    assert "The fewest GPUs that would do" in section(text, "answer")


@pytest.mark.parametrize("out", [(), ("--out", "rows.csv")])
def test_a_long_sweep_keeps_its_best_rows_and_says_so(page, monkeypatch, out):
    monkeypatch.setattr(tables, "MOST_ROWS", 2)
    text = page("sweep", *FLAGS, "--over", "task.tp=4,5,1,2", *out)
    assert cells(text)["task.tp"] == [1, 2]
    assert "The best 2 of 4 rows" in section(text, "rows")
    assert "task.tp = 1" in section(text, "answer")
    assert "--tensor-model-parallel-size 1" in section(text, "launch")


def test_a_stored_table_gets_no_flags_of_another_row(tmp_path):
    table = pm.sweep(*JOB, {"task.tp": [1, 2]})[1:].reset_index(drop=True)
    pm.report.write_page(table, tmp_path / "a.html")
    text = (tmp_path / "a.html").read_text()
    assert "task.tp = 2" in section(text, "answer") and 'id="launch"' not in text


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (("gpt2", "--input-len", 64, "--output-len", 8, "--tpot", 50), "The best deployment is"),
        (("gpt2", "--input-len", 64, "--output-len", 8, "--tpot", 1e-3), "Targets: time per"),
        (("vit-b16", "--latency", 20), "Latency"),
    ],
)
def test_a_plan_has_a_page(page, args, words):
    text = page("serve", "-s", "h100", "--no-figures", "-m", *args)
    assert words in section(text, "answer") and "front" in cells(text)["role"]


def test_users_text_stays_text_and_their_folders_stay_home(page, tmp_path):
    (system := tmp_path / "mine.json").write_text(json.dumps({"gpu": "h100-sxm", "num_devices": 8}))
    named = "--set", f"model.name={MARKUP}"
    compared = page("compare", *FLAGS, *named, "--no-figures", f"system={system}")
    swept = page("sweep", *FLAGS[:2], *FLAGS[4:], *named, "--over", f"system={system},h100-8")
    assert "mine.json" in section(compared, "answer") and "mine.json" in cells(swept)["system"]
    for text in (compared, swept):
        assert "<img src=x" not in text and tmp_path.name not in text
        assert json.dumps(MARKUP) in section(text, "provenance")


def test_bad_requests_are_refused(cli, tmp_path):
    assert "must end in .html" in cli("run", *FLAGS, "--html", "task.json").err
    with pytest.raises(pm.ConfigError, match="not list"):
        pm.report.write_page([], tmp_path / "a.html")
    assert not list(tmp_path.iterdir())
