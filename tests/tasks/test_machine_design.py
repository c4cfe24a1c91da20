"""Cost, power, ranges and explanations for hardware that does not exist yet."""

import re

import pytest

import perfmodel as pm
from perfmodel.constants import priors

TASK = {"seq_len": 4096, "global_batch": 64, "tp": 2, "zero": 1}


def run(gpus=16, gpu=(), **keys):
    system = {"gpu": {"base": "h100-sxm", **dict(gpu)}, "num_devices": gpus, **keys}
    return pm.simulate("llama3-8b", system, TASK)


def test_capital_power_and_cost_are_sums_worked_by_hand():
    prices = {"dollars": {"tflops": 10, "hbm_gib": 100, "nic_gbps": 2}, "lifetime_years": 2}
    prices |= {"watts": {"tflops": 0.5, "host": 100}, "pue": 1.5, "dollars_per_kwh": 0.1}
    result = run(
        gpu={"bf16_tflops": 1000, "fp8_tflops": 2000, "int8_tops": 2000, "hbm_gib": 80},
        prices=prices,
    )
    assert result.capital_dollars == pytest.approx(16 * (10_000 + 8000 + 800))
    assert result.power_w == pytest.approx(16 * 600 * 1.5)
    hourly = 300_800 / (2 * 8766) + 14.4 * 0.1
    assert result.dollars_per_step == pytest.approx(hourly * result.step_time_s / 3600)
    assert 0.5 < result.energy_per_step_j / (result.power_w * result.step_time_s) < 1


def test_eight_times_the_flops_costs_money_and_power():
    fast = {"bf16_tflops": 8 * 989}
    stock, faster = (run(gpu=each, prices="illustrative") for each in ({}, fast))
    assert faster.capital_dollars > 3 * stock.capital_dollars
    assert faster.energy_per_step_j > 0.5 * stock.energy_per_step_j  # a FLOP costs what it did
    assert faster.power_w > 2 * stock.power_w
    assert any("give prices" in line for line in run(gpu=fast, price_per_gpu_hour=2).warnings)


def test_an_oversubscribed_fabric_is_cheaper():
    systems = (
        {
            "gpu": "h100-sxm",
            "num_devices": 1024,
            "prices": "illustrative",
            "network": {"oversubscription": x},
        }
        for x in (1, 4)
    )
    full, thin = (pm.simulate("llama3-8b", each, {**TASK, "global_batch": 512}) for each in systems)
    assert thin.capital_dollars < full.capital_dollars
    assert thin.power_w < full.power_w


def test_prices_and_ranges_sweep_as_they_simulate():
    system = {"gpu": "h100-sxm", "num_devices": 16, "prices": "illustrative"}
    over = {"system.prices.dollars.tflops": [5, 20], "system.gpu.bf16_tflops": [989, 9890]}
    row = pm.sweep("llama3-8b", system, TASK, over).iloc[1]
    alone = run(
        gpu={"bf16_tflops": 9890}, prices={"base": "illustrative", "dollars": {"tflops": 5}}
    )
    assert row.capital_dollars == pytest.approx(alone.capital_dollars)
    assert (row.step_time_s_low, row.step_time_s_high) == pytest.approx(alone.step_time_range_s)
    assert row.tokens_per_s_high * row.step_time_s_low == pytest.approx(64 * 4096)


@pytest.mark.parametrize(
    ("key", "rate"),
    [("bf16_tflops", 989), ("hbm_gbytes_per_s", 3350), ("scaleup_gbytes_per_s", 450)],
)
def test_the_range_widens_with_the_distance_and_says_why(key, rate):
    near, far, farther = (run(gpu={key: rate * factor}) for factor in (1, 10, 100))
    widths = [x.step_time_s_high / x.step_time_s_low for x in (near, far, farther)]
    assert widths[0] * 1.2 < widths[1] < widths[2]
    assert not any("extrapolates" in line for line in near.warnings)
    assert any("extrapolates" in line and key in line for line in far.warnings)


def test_a_link_that_the_job_does_not_use_widens_nothing():
    assert not any("extrapolates" in line for line in run(8, nic_gbps_per_gpu=10**5).warnings)


@pytest.mark.parametrize(
    "job",
    [
        ("llama3-70b", "h100-512", "llama3-70b-pretrain"),
        ("llama3-70b", "h100-8", "llama3-70b-chat"),
        ("llama3-70b", "h100-8", "llama3-70b-offload"),
        ("dlrm_a", "zionex_128", "dlrm_a_production"),
        ("dlrm_a", "zionex_128", "dlrm_train"),
    ],
)
def test_an_explanation_covers_each_large_part_and_sources_each_constant(job):
    result = pm.simulate(*job)
    text = " ".join(result.explain().split())
    for name, time_s in result.breakdown_s.items():
        assert f"{name.upper()}: " in text or time_s < 0.02 * result.step_time_s
    body, _, sources = text.partition("CONSTANTS")
    applied = set(re.findall(r"([\w.-]+) = ", body)) & set(priors())
    assert bool(applied) == (result.cost_model == "calibrated")
    assert all(f"{name} = " in sources and priors()[name].source in sources for name in applied)


def test_a_matmuls_formula_has_its_sizes_and_the_datasheets_peak(cli):
    outcome = cli(
        "run",
        "-m",
        "llama3-8b",
        "-s",
        "h100-8",
        "--set",
        "task.global_batch=8",
        "--set",
        "task.seq_len=4096",
        "--explain",
        "--no-figures",
    )
    text = " ".join(outcome.out.split())  # the terminal wraps it
    assert "2 x m 4,096 x n 28,672 x k 4,096 = 962 GFLOP; at 989 TFLOP/s, 972.8 us" in text
