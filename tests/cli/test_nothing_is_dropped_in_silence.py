"""What a user gives takes effect, or they are told why not."""

from pathlib import Path

import pandas as pd
import pytest

import perfmodel as pm

H100 = {"gpu": "h100-sxm", "num_devices": 1}
SERVE = {"type": "inference", "input_len": 1000, "output_len": 200}
RUN = {"model": "llama3-8b", "gpu": "h100-sxm", "num_gpus": 8, "seq_len": 8192, "global_batch": 64}


def test_calibrate_names_the_columns_and_rows_that_it_leaves_out(cli):
    runs = pd.DataFrame({**RUN, "tp": [2, 3], "stages": 1, "step_time_s": 9.0})
    runs.to_csv("runs.csv", index=False)
    outcome = cli("calibrate", "runs.csv")
    assert outcome.code == 0
    assert "column 'stages' is not a key" in outcome.err
    assert "row 2 is not fitted: tp x cp x pp must divide" in outcome.err


def test_calibrate_refuses_milliseconds_given_as_seconds(cli):
    pd.DataFrame({**RUN, "step_time_s": [9.0, 9000.0]}).to_csv("runs.csv", index=False)
    assert "row 2: step_time_s = 9000" in cli("calibrate", "runs.csv").err
    assert not Path("calibration.json").exists()


def test_a_serving_row_with_both_latencies_is_scored_on_tpot():
    run = {"model": "llama3-8b", "gpu": "h100-sxm", "num_gpus": 1, "input_len": 1024}
    table = pd.DataFrame([{**run, "output_len": 256, "batch": 1, "ttft_ms": 130, "tpot_ms": 9}])
    assert pm.validate(table).rows["measured"].tolist() == [9]


def test_the_generic_engine_is_a_known_one_in_a_table():
    run = {"model": "llama3-8b", "gpu": "h100-sxm", "num_gpus": 1, "input_len": 1024}
    assert pm.validate(pd.DataFrame([{**run, "engine": "other"}])).warnings == []


def test_a_key_cannot_be_swept_twice(cli):
    configs = "-m", "llama3-8b", "-s", "h100-8", "-t", "llama3-8b-pretrain"
    outcome = cli("sweep", *configs, "--over", "task.tp=1,2", "--over", "task.tp=4")
    assert outcome.code and "given twice" in outcome.err


def test_a_serving_search_tries_the_stages_that_divide_its_gpus():
    found = pm.search("deepseek-v3", {**H100, "num_devices": 20}, SERVE)
    assert 5 in set(found["pp"])


def test_a_serving_search_refuses_a_margin_that_it_would_not_keep():
    with pytest.raises(pm.ConfigError, match="memory_fraction"):
        pm.search("llama3-8b", H100, SERVE, margin=0.5)


def test_a_shortfall_names_the_memory_fraction():
    result = pm.simulate("llama3-8b", H100, {**SERVE, "memory_fraction": 0.15})
    assert "85% that memory_fraction leaves unused" in result.warnings[0]


def test_a_serving_key_in_a_speech_task_is_named_as_the_cause():
    task = {"type": "inference", "input_seconds": 5, "output_len": 9}
    with pytest.raises(pm.ConfigError, match="'output_len' makes this an LLM serving task"):
        pm.simulate("whisper-large-v3", H100, task)


def test_long_audio_says_what_length_of_text_it_assumes():
    result = pm.simulate("whisper-large-v3", H100, {"type": "inference", "input_seconds": 3600})
    assert any("output_tokens is taken as" in each for each in result.warnings)


def test_a_table_plan_leaves_a_small_gpu_room_for_its_runtime():
    system = {"gpu": "v100-sxm-16gb", "num_devices": 16}
    assert pm.simulate("dlrm-dcnv2", system, {"global_batch": 65536, "precision": "fp16"}).fits
