"""Each cell of a table is read as meant, or named."""

import random

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.validation.accuracy import load_runs

GPUS = {"gpu": "h100-sxm", "num_gpus": 8}
TRAIN = {"model": "gpt2", **GPUS, "seq_len": 1024, "global_batch": 64, "step_time_s": 0.125}
SERVE = {"model": "llama3-8b", **GPUS, "input_len": 100, "output_len": 100, "tpot_ms": 5}
VIT = {"layers": 2, "hidden": 64, "heads": 2, "ffn": 64, "patch": 16, **GPUS, "global_batch": 64}
HEADER = "model,gpu,num_gpus,seq_len,global_batch,step_time_s"
ROW = "gpt2,h100-sxm,8,1024,64,0.125"


def validate(folder, text):
    (folder / "runs.csv").write_text(text, encoding="utf-8")
    return pm.validate(folder / "runs.csv")


@pytest.mark.parametrize("cell", ["#N/A", "NA", "null", "n/a", "NaN", "#DIV/0!", "-"])
@pytest.mark.parametrize("key", ["tp", "recompute", "framework", "nic_gbps_per_gpu", "mem_kind"])
def test_a_placeholder_in_a_key_is_not_the_default(tmp_path, key, cell):
    reasons = validate(tmp_path, f"{HEADER},{key}\n{ROW},{cell}\n{ROW},\n").rows["reason"]
    assert f"{key} = " in reasons[0]
    assert reasons[1] == ""


@pytest.mark.parametrize(
    ("row", "key"),
    [(TRAIN, "metric"), (TRAIN, "mode"), (SERVE, "metric"), (SERVE, "mode"), (VIT, "mode")],
)
def test_an_unknown_word_stops_its_own_row_alone(row, key):
    reasons = pm.validate(pd.DataFrame([row | {key: "banana"}, row])).rows["reason"]
    assert f"{key} = 'banana'" in reasons[0]
    assert reasons[1] == ""


@pytest.mark.parametrize("bad", [{"step_time_s": True}, {"oom": 2}, {"peak_mem_gib": "#REF!"}])
def test_a_bad_measurement_is_refused(bad):
    with pytest.raises(pm.ConfigError, match=f"row 2: {min(bad)} = "):
        pm.validate(pd.DataFrame([TRAIN, TRAIN | bad]))


def test_a_placeholder_for_a_measurement_is_named():
    found = pm.validate(pd.DataFrame([TRAIN, TRAIN | {"step_time_s": "#N/A"}]))
    assert found.rows["measured"].notna().tolist() == [True, False]
    assert "row 2: step_time_s = '#N/A'" in found.warnings[0]


def test_type_and_mode_say_the_same():
    rows = [{"mode": "INFER"}, {"type": "inference"}, {}, {"mode": "train", "type": "inference"}]
    found = pm.validate(pd.DataFrame([VIT | row for row in rows])).rows
    times = found["predicted_step_time_s"]
    assert times[0] == times[1] < times[2]
    assert "disagree" in found["reason"][3]


def test_a_serving_table_takes_trainings_names():
    names = {"weights": "fp8", "batch": 32, "engine": "sglang"}
    aliases = {"precision": "fp8", "global_batch": 32, "framework": "sglang-0.4"}
    own, other = (pm.validate(pd.DataFrame([SERVE | keys])) for keys in (names, aliases))
    pd.testing.assert_frame_equal(own.rows, other.rows)
    assert other.warnings == []


@pytest.mark.parametrize(
    "text",
    [
        f'Our runs; "May\nExported,2025-05-01\ngpu,h100-sxm\n,,,,,\n{HEADER}\n{ROW}\n',
        f"Runs, May, second try\n{HEADER}\n{ROW}\n".replace(",", ";").replace(".", ","),
        f"{HEADER.replace('_', ' ').title()}\n{ROW},,\nTotal,,8,,,0.125\n",
        f"{HEADER}\n{HEADER}\n" + ROW.replace("1024", '"1,024"'),
        f"{HEADER}\n" + ROW.replace("1024", "1\u00a0024"),
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, text):
    found = validate(tmp_path, text)
    pd.testing.assert_frame_equal(found.rows, pm.validate(pd.DataFrame([TRAIN])).rows)
    assert found.warnings == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER}\n{ROW}\n{ROW.replace('.', ',')}\n", "row 2: '125', in column 7, is under no"),
        (f"{HEADER},,tp\n{ROW},2,1\n", "under no header"),
        (f"{ROW}\n{HEADER}\n{ROW}\n", "line 1 is a row above the header"),
        ("gpu;global_batch\nh100-sxm;2.048\n", "decimals or thousands"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, message):
    with pytest.raises(pm.ConfigError, match=message):
        validate(tmp_path, text)


def test_numbered_rows_are_read(tmp_path):
    found = validate(tmp_path, pd.DataFrame([TRAIN]).to_csv())
    assert found.scores["predicted"] == 1
    assert "no header" in found.warnings[0]


TRAINING_KEYS = {
    "tp": [1, 2, 3],
    "pp": [1, 2, 4],
    "vpp": [1, 2],
    "global_batch": [32, 64],
    "micro_batch": [1, 2],
    "seq_len": [512, 4096],
    "pp_layers": [None, "8;8;8;8"],
    "framework": ["megatron", "deepspeed"],
}
SERVING_KEYS = {
    "tp": [1, 2, 3],
    "pp": [1, 2],
    "batch": [8, 512],
    "input_len": [100, 6000],
    "prefix_hit_rate": [0, 0.5],
    "speculative_tokens": [0, 2],
    "acceptance_rate": [0.5, 0.8],
    "memory_fraction": [0.5, 0.9],
    "mode": ["static", "concurrency"],
}


@pytest.mark.parametrize(
    ("choices", "column"), [(TRAINING_KEYS, "step_time_s"), (SERVING_KEYS, "tpot_ms")]
)
def test_batched_rows_equal_simulate(choices, column):
    draw = random.Random(0).choice
    tasks = [{key: draw(values) for key, values in choices.items()} for _ in range(80)]
    sizes = [{"num_gpus": draw([8, 16]), "gpus_per_node": draw([4, 8])} for _ in tasks]
    table = pd.concat([pd.DataFrame(tasks), pd.DataFrame(sizes)], axis=1)
    table = table.assign(model="llama3-8b", gpu="h100-sxm")
    assert max(len(rows) for rows, _ in load_runs(table, None)[0].batches) > 3
    found = pm.validate(table).rows
    for task, size, (_, row) in zip(tasks, sizes, found.iterrows(), strict=True):
        job = "llama3-8b", GPUS | size, task
        if row["reason"]:
            with pytest.raises(pm.ConfigError):
                pm.simulate(*job)
        else:
            assert row[f"predicted_{column}"] == pytest.approx(getattr(pm.simulate(*job), column))
