"""Prices, formats, rates and words mean what a user takes them to mean."""

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.extend import CostModel
from perfmodel.operations import Gemm

SMALL = {"seq_len": 512, "global_batch": 8, "train_tokens": 1e9}


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("system.gpu", ["H100-SXM", "b200"]),
        ("system.gpu.base", ["h100-sxm", "b200"]),
        ("system.gpu", [{"base": "h100-sxm"}, {"base": "h100-sxm", "bf16_tflops": 4000}]),
    ],
)
def test_a_price_lapses_with_its_gpu(key, values):
    table = pm.sweep("gpt2", "h100-8", SMALL, {key: values})
    assert table.dollars[0] == pytest.approx(3 * table.gpu_hours[0])
    assert np.isnan(table.dollars[1]) and table.days[1] > 0
    assert "price_per_gpu_hour" in table.attrs["warnings"][0]


def test_a_price_that_comes_with_the_new_gpu_holds(cli):
    over = {("system.price_per_gpu_hour", "system.gpu"): [(2, "a100-sxm-80gb"), (5, "b200")]}
    table = pm.sweep("gpt2", "h100-8", SMALL, over)
    assert list(table.dollars / table.gpu_hours) == pytest.approx([2, 5])
    job = "run", "-m", "gpt2", "-s", "h100-8", "--json", "--no-figures"
    job += "--set", "task.global_batch=8"
    assert cli(*job, "--set", "system.gpu=b200").json["dollars_per_step"] is None
    priced = cli(*job, "--set", "system.price_per_gpu_hour=9", "--set", "system.gpu=b200").json
    assert priced["dollars_per_step"] == pytest.approx(8 * 9 * priced["step_time_s"] / 3600)


@pytest.mark.parametrize(
    ("task", "costs"),
    [
        (SMALL, ["days", "gpu_hours", "dollars", "dollars_per_step", "energy_kwh"]),
        ({"input_len": 512}, ["dollars_per_million_tokens", "energy_per_token_j"]),
    ],
)
def test_a_job_that_does_not_fit_costs_nothing_that_looks_like_an_answer(task, costs):
    result = pm.simulate("llama3-70b", "h100-8", task)
    assert not result.fits and all(getattr(result, name) is None for name in costs)
    assert not any("no effect" in line for line in result.warnings)
    table = pm.sweep("llama3-70b", "h100-8", task, {"system.gpu.hbm_gib": [80, 8000]})
    assert table[costs].notna().to_numpy().tolist() == [[x] * len(costs) for x in (False, True)]


@pytest.mark.parametrize(("precision", "tflops"), [("bf16", 989), ("fp8", 1979)])
def test_mfu_names_its_peak(precision, tflops):
    for task in (SMALL, {"input_len": 512}):
        result = pm.simulate("gpt2", "h100-8", task | {"precision": precision})
        assert result.mfu_precision == precision
        assert result.mfu_peak_flops == pytest.approx(tflops * 1e12, rel=1e-3)


@pytest.mark.parametrize(("name", "params"), [("deepseek-v3", 671e9), ("kimi-k2", 1026e9)])
def test_a_preset_is_served_as_released_and_trained_from_16_bits(name, params):
    served = pm.simulate(name, "h200-8", {"input_len": 1000, "tp": 8})
    assert 8 * served.memory_bytes["weights"] == pytest.approx(params, rel=0.03)
    tuned = {"type": "finetune", "lora_rank": 8, "global_batch": 8, "seq_len": 512, "ep": 8}
    plain = {**pm.load_model(name).config, "quantization_config": None}
    for task in (tuned, tuned | {"type": "pretrain", "lora_rank": None}):
        ours, wide = (pm.simulate(model, "h200-8", task) for model in (name, plain))
        assert ours.peak_memory_bytes == pytest.approx(wide.peak_memory_bytes)


@pytest.mark.parametrize("cost_model", ["madmax", "calibrated"])
def test_restating_a_systems_own_values_changes_nothing(cost_model):
    job = "dlrm_a", "zionex_128", "dlrm_train"
    over = {"nic_gbps_per_gpu": 200, "gpus_per_node": 8, "gpu.scaleup_gbytes_per_s": 300}
    over |= {"gpu.hbm_gbytes_per_s": 1555, "utilisation.ibroce_util": 0.56, "num_devices": 128}
    table = pm.sweep(*job, {f"system.{k}": [x] for k, x in over.items()}, cost_model=cost_model)
    assert table.step_time_s[0] == pytest.approx(
        pm.simulate(*job, cost_model=cost_model).step_time_s
    )


def test_a_stored_system_with_a_nic_rate_of_madmaxs_own_still_opens():
    system = pm.load_system("zionex_128").given()
    del system["nic_gbps_per_gpu"], system["utilisation"]["nic_share"]
    system["gpu"]["default_nic_gbps"], system["utilisation"]["default_nic_gbps"] = 200, 100
    stored, preset = (pm.simulate("dlrm_a", x, "dlrm_train") for x in (system, "zionex_128"))
    assert stored.step_time_s == pytest.approx(preset.step_time_s)


def test_where_reads_a_word_in_any_case_and_refuses_one_that_it_does_not_know():
    over = {"task.recompute": ["none", "full"], "task.precision": ["bf16"]}
    where = ["task.recompute != Full", "task.precision == bfloat16"]
    assert list(pm.sweep("gpt2", "h100-8", SMALL, over, where=where).valid) == [True, False]
    for text in ("task.recompute != ful", "task.recompute != 0", "bottleneck != gem"):
        with pytest.raises(pm.ConfigError, match="not a value of that column"):
            pm.sweep("gpt2", "h100-8", SMALL, over, where=text, breakdown=True)
    for text in ("recompute != ful", "pp_schedule != 1f1", "mlp_parallel != fsdb"):
        with pytest.raises(pm.ConfigError, match="not a value of that column"):
            pm.search("gpt2", "h100-8", SMALL, where=text)


class Slower(CostModel):
    calls = 0

    def kernel_s(self, op):
        Slower.calls += 1
        return 1.5 * super().kernel_s(op)


class BySize(CostModel):
    def kernel_s(self, op):
        return super().kernel_s(op) * (2 if isinstance(op, Gemm) and op.k > 500 else 1)


class ByName(CostModel):
    def kernel_s(self, op):
        gpu = self.system.gpu
        return super().kernel_s(op) * (1 + (gpu.architecture == "hopper") + ("a100" in gpu.name))


@pytest.mark.parametrize("costs", [Slower(), BySize(), ByName()])
def test_a_users_cost_model_gets_the_right_row_for_each_model_and_gpu(costs):
    over = {"model.hidden_size": [384, 768], "system.gpu": ["a100-sxm-80gb", "h100-sxm"]}
    table = pm.sweep("gpt2", {"num_devices": 8}, SMALL, over, cost_model=costs)
    for width, gpu, step_s in table[[*over, "step_time_s"]].itertuples(index=False):
        job = {**pm.load_model("gpt2").config, "hidden_size": width}, {"gpu": gpu, "num_devices": 8}
        assert step_s == pytest.approx(pm.simulate(*job, SMALL, cost_model=costs).step_time_s)


def test_a_users_cost_model_prices_many_models_in_one_pass():
    calls = []
    for widths in ([384, 768], range(384, 3840, 192)):
        Slower.calls = 0
        pm.sweep("gpt2", "h100-8", SMALL, {"model.hidden_size": widths}, cost_model=Slower())
        calls.append(Slower.calls)
    assert calls[1] < 1.5 * calls[0]
