"""Ranges on days, dollars and memory, and the doubt that is left when two designs are compared."""

import numpy as np
import pytest
from scipy import stats

import perfmodel as pm
from perfmodel.results import chances

SYSTEM = {"gpu": "h100-sxm", "num_devices": 32, "nic_gbps_per_gpu": 50, "price_per_gpu_hour": 2}
TASK = {"seq_len": 4096, "global_batch": 256, "zero": 1, "tp": 2, "train_tokens": 1e11}
SERVED = {"input_len": 512, "output_len": 64, "batch": 16}
ONE_GPU = {"gpu": "h100-sxm", "num_devices": 1, "price_per_gpu_hour": 2}


def run(system=None, **keys):
    return pm.simulate("llama3-8b", SYSTEM | (system or {}), TASK | keys)


@pytest.fixture(scope="module")
def slow():
    return run()


@pytest.fixture(scope="module")
def quick():
    return run({"nic_gbps_per_gpu": 400})


def ends(result, name):
    return [getattr(result, f"{name}_{end}") / getattr(result, name) for end in ("low", "high")]


def test_days_and_dollars_have_the_range_of_the_time(slow):
    for name in ("days", "dollars", "dollars_per_step"):
        assert ends(slow, name) == pytest.approx(ends(slow, "step_time_s"))
    served = pm.simulate("llama3-8b", ONE_GPU, SERVED)
    assert served.dollars_per_million_tokens_high == pytest.approx(
        2 / 3600 * 1e6 / served.output_tokens_per_s_low
    )
    assert slow.peak_memory_bytes_low < slow.peak_memory_bytes < slow.peak_memory_bytes_high


def test_a_sweep_has_the_ends_and_a_job_that_does_not_fit_has_none(slow):
    table = pm.sweep("llama3-8b", SYSTEM, TASK, over={"task.micro_batch": [1, 16]})
    assert list(table["fits"]) == [True, False]
    for name in ("days_low", "dollars_high"):
        assert table[name][0] == pytest.approx(getattr(slow, name))
        assert np.isnan(table[name][1])
    assert run(micro_batch=16).days_high is None


def test_the_range_is_wider_on_a_gpu_that_fewer_sources_measured():
    """The three share an architecture and their peaks, and the last is known by them alone."""
    gpus = "a100-sxm-80gb", "a100-pcie-80gb", "a100-pcie-40gb"
    results = [pm.simulate("llama3-8b", ONE_GPU | {"gpu": gpu}, SERVED) for gpu in gpus]
    widths = [each.tpot_ms_high / each.tpot_ms_low for each in results]
    assert widths[0] < 0.9 * widths[1] < 0.9**2 * widths[2]


def test_a_quicker_fabric_surely_wins_though_the_ranges_overlap(slow, quick):
    assert quick.step_time_s_high > slow.step_time_s_low
    assert pm.chance_better(quick, slow) > 0.95
    low, high = pm.ratio_range(quick, slow)
    assert low < quick.step_time_s / slow.step_time_s < high < 1


def test_chances_are_seeded_and_add_up(slow, quick):
    other = run(tp=4)
    assert pm.chance_better(slow, run()) == 0.5
    assert pm.chance_better(other, slow) == pm.chance_better(run(tp=4), run())
    assert pm.chance_better(other, slow) + pm.chance_better(slow, other) == pytest.approx(1)
    for by in ("samples_per_s", "mfu", "days", "dollars"):
        assert pm.chance_better(other, slow, by) == pytest.approx(pm.chance_better(other, slow))
    assert pm.chance_better(other, slow, by="peak_memory_bytes") > 0.95


def test_less_cancels_between_designs_that_share_less(slow):
    designs = {"price_per_gpu_hour": 3}, {"gpu": "h200-sxm"}, {"gpu": "mi300x"}
    widths = [np.ptp(np.log(pm.ratio_range(run(system), slow))) for system in designs]
    assert widths == sorted(widths)
    assert pm.chance_better(slow, run({"price_per_gpu_hour": 2.2}), by="dollars") > 0.99


def test_each_jobs_own_error_is_students():
    shares = (np.arange(64) + 0.5) / 64
    assert np.sort(chances._own_errors()) == pytest.approx(stats.t(4).ppf(shares))


def test_replays_and_chosen_priorities_are_compared_too(slow):
    load = {"input_len": 512, "output_len": 64, "request_rate": 2, "num_requests": 30}
    old, new = (pm.simulate("llama3-8b", ONE_GPU | {"gpu": x}, load) for x in ("l40s", "h100-sxm"))
    assert pm.chance_better(new, old, by="tpot_p99_ms") > 0.95
    assert pm.chance_better(run({"nic_gbps_per_gpu": 400}, qos="auto"), slow) > 0.9


def test_rl_steps_are_compared_and_their_runs_have_ranges():
    task = {"type": "rl", "samples_per_step": 64, "input_len": 200, "output_len": 200, "steps": 9}
    system = ONE_GPU | {"num_devices": 2}
    short, long = (pm.simulate("llama3.2-1b", system, task | {"output_len": n}) for n in (200, 800))
    assert pm.chance_better(short, long, by="dollars") > 0.9
    assert ends(short, "days") == pytest.approx(ends(short, "step_time_s"))


def test_what_cannot_be_compared_says_why(slow):
    with pytest.raises(pm.ConfigError, match="step_time_s"):
        pm.chance_better(slow, slow, by="step_time")
    with pytest.raises(pm.ConfigError, match="no dollars, since it does not fit"):
        pm.chance_better(slow, run(micro_batch=16), by="dollars")
    with pytest.raises(pm.ConfigError, match="no ttft_ms"):
        pm.chance_better(slow, slow, by="ttft_ms")
    with pytest.raises(pm.ConfigError, match="a dict cannot be compared"):
        pm.chance_better(slow.to_dict(), slow)


def test_compare_prints_the_chance(cli):
    job = "compare", "-m", "llama3-70b", "-s", "h100-512", "-t", "llama3-70b-pretrain"
    job += "system.nic_gbps_per_gpu=50", "--no-figures"
    base, slower = cli(*job, "--json").json
    rate = slower["against_first"]["samples_per_s"]
    assert rate["low"] < slower["samples_per_s"] / base["samples_per_s"] < rate["high"] < 1
    assert rate["chance_better"] < 0.01
    assert "<1%" in cli(*job).out


def test_a_figure_draws_the_band_of_a_ratio(slow, quick):
    low, high = pm.ratio_range(quick, slow)
    band = pm.report.plot_ratio({50: slow, 400: quick}).collections[0].get_paths()[0].vertices
    assert {y for x, y in band if x == 400} == {low, high}
    bars = pm.report.plot_ratio({"slow": slow, "quick": quick}).collections[0].get_segments()
    assert list(bars[0][:, 0]) == [low, high]
