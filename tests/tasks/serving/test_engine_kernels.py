"""What engines add to kernels, against the order that causes must keep."""

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.validation.accuracy import load_runs
from perfmodel.validation.objective import Objective

MOE = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 151936,
}


def step_ms(model=MOE, gpu="h100-sxm", calibration=None, **keys):
    task = {"mode": "decode", "input_len": 128, "output_len": 128, "batch": 1, **keys}
    system = {"gpu": gpu, "num_devices": keys.get("pp", 1)}
    return pm.simulate(model, system, task, calibration=calibration).tpot_ms


def test_the_checkpoint_says_whether_fp8_has_blocks_and_many_experts_do_by_default():
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    whole, blocks = (
        step_ms(MOE | {"quantization_config": fp8 | extra}, weights="fp8")
        for extra in ({}, {"weight_block_size": [128, 128]})
    )
    assert whole < blocks == pytest.approx(step_ms(weights="fp8"))


def test_int4_gains_less_where_the_memory_outruns_the_widening():
    a100, b200 = (
        step_ms("llama3-70b", gpu) / step_ms("llama3-70b", gpu, weights="int4")
        for gpu in ("a100-sxm-80gb", "b200")
    )
    assert 1 < b200 < a100 < 4
    assert a100 > 2.5


@pytest.mark.parametrize(
    ("gpu", "engine", "model", "pays"),
    [
        ("mi300x", "vllm", MOE, True),
        ("tpu-v7", "sglang", MOE, True),
        ("mi300x", "other", MOE, False),
        ("mi300x", "vllm", "llama3-8b", False),
        ("h100-sxm", "vllm", MOE, False),
    ],
)
def test_only_ported_expert_layers_pay_for_the_port(gpu, engine, model, pays):
    free, dear = (
        step_ms(model, gpu, {"serving.ported_experts_s": x}, engine=engine) for x in (0, 1e-3)
    )
    assert dear - free == pytest.approx(48 * pays)


def test_uneven_microbatches_slow_a_loaded_pipeline_and_no_lone_request():
    def ratio(**keys):
        uneven, even = (
            step_ms(calibration={"serving.uneven_microbatches": x}, **keys) for x in (1, 0)
        )
        return uneven / even

    assert ratio(pp=4) == ratio(batch=64) == 1
    assert 1.2 < ratio(pp=4, batch=64) < 4


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_the_default_is_the_newest_and_quickest_year(engine):
    old, new = (step_ms(engine=engine, year=year, batch=32) for year in (2025, 2026))
    assert step_ms(engine=engine, batch=32) == new < old


@pytest.mark.parametrize(
    "name", ["serving.weight_only.blackwell", "serving.read.blackwell", "serving.mixer.decode"]
)
def test_a_stored_value_of_a_retired_constant_still_acts(name):
    model = MOE | {"model_type": "qwen3_next"}
    less, more = (step_ms(model, "b200", {name: x}, weights="int4", batch=64) for x in (1, 1.5))
    assert less < more


def test_a_fit_counts_each_figure_of_a_run_once(tmp_path):
    figures = "ttft_ms,tpot_ms,output_tokens_per_s,itl_p99_ms"
    table = tmp_path / "runs.csv"
    table.write_text(
        f"model,gpu,num_gpus,input_len,output_len,batch,metric,{figures}\n"
        "llama3-8b,h100-sxm,1,1024,256,16,tpot_ms,90,9,1700,35\n"
    )
    assert np.count_nonzero(Objective(load_runs(table, None)).weights()) == 4
