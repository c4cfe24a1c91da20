"""Every row that `serve` shows holds when it is simulated, with any seed."""

import numpy as np
import pytest

import perfmodel as pm

LOAD = {"input_len": 1024, "output_len": 64}
SYSTEMS = [
    {"gpu": "h100-sxm", "num_devices": 8, "price_per_gpu_hour": 30},
    {"gpu": "a100-sxm-80gb", "num_devices": 8, "price_per_gpu_hour": 1},
]


def again(plan, row, seed, model="llama3-8b"):
    return pm.simulate(model, plan.system(row), plan.task(row) | {"seed": seed})


@pytest.fixture(scope="module")
def plan():
    return pm.serve("llama3-8b", SYSTEMS, request_rate=60, ttft_p99_ms=400, tpot_ms=25, **LOAD)


def test_each_row_meets_its_targets_when_simulated(plan):
    assert len(plan.best.groupby(["system", "pools"])) == 4
    for _, row in plan.best.iterrows():
        result = pm.simulate("llama3-8b", plan.system(row), plan.task(row))
        assert result.num_devices == row.gpus
        assert result.ttft_p99_ms == pytest.approx(row.ttft_p99_ms)
        assert result.ttft_p99_ms <= 400
        assert result.tpot_ms <= 25


def test_no_row_is_sized_far_past_its_need(plan):
    """With one replica fewer, some seed misses a target or comes within a fifth of one."""
    row = plan.best.query("pools == 'together' and replicas > 1").iloc[0].copy()
    row["gpus"] -= row.gpus // row.replicas
    runs = [again(plan, row, seed) for seed in range(5)]
    shares = [(x.ttft_p99_ms / 400, x.tpot_ms / 25, 60 / x.max_request_rate) for x in runs]
    assert np.max(shares) > 0.8


def test_priced_systems_are_ranked_by_cost(plan):
    assert plan.best.dollars_per_hour.is_monotonic_increasing
    assert plan.best.gpus.iloc[0] > plan.best.gpus.min()


def test_every_system_is_shown_and_of_equal_gpus_the_cheaper_is_first():
    cheap = {"gpu": "a100-sxm-80gb", "num_devices": 1, "price_per_gpu_hour": 1}
    systems = [SYSTEMS[0], cheap, {"gpu": "l40s", "num_devices": 1}]
    plan = pm.serve("llama3-8b", systems, request_rate=1, tp=1, pp=1, top=3, **LOAD)
    assert plan.best.system.tolist() == ["a100-sxm-80gb", "h100-sxm", "l40s"]
    assert any("not by cost: l40s has no price" in line for line in plan.warnings)


def test_a_finite_run_costs_what_simulate_gives():
    """Its last answers take longer to come than all its requests took to arrive."""
    plan = pm.serve("llama3-8b", SYSTEMS[0], request_rate=200, num_requests=40, pp=1, **LOAD)
    assert plan.best.gpus.is_monotonic_increasing
    for _, row in plan.best.iterrows():
        result = again(plan, row, 0)
        assert row.output_tokens_per_s == pytest.approx(result.output_tokens_per_s)
        assert row.dollars_per_million_tokens == pytest.approx(result.dollars_per_million_tokens)
        assert row.requests_per_s < 100


def test_an_impossible_target_is_not_chased_with_gpus():
    plan = pm.serve("llama3-8b", SYSTEMS[0], request_rate=5, tpot_p99_ms=0.5, **LOAD)
    assert plan.best.empty
    assert "p99 TPOT" in plan.limit
    assert plan.nearest_miss.gpus.item() <= 64


@pytest.mark.parametrize("target", [{"ttft_p99_ms": 500}, {"ttft_ms": 150}])
def test_without_a_rate_each_row_holds_on_seeds_that_it_was_not_sized_on(target):
    keys = {"input_len": 2048, "output_len": 64, "length_spread": 1.0, "tp": 1, "pp": 1}
    plan = pm.serve("llama3-8b", SYSTEMS[0], **keys, **target)
    assert set(plan.best.pools) == {"together", "separate"}
    ((name, limit_ms),) = target.items()
    for _, row in plan.best.iterrows():
        times_ms = sorted(getattr(again(plan, row, seed), name) for seed in range(100, 104))
        assert 0.5 * limit_ms < times_ms[-2] <= limit_ms
        assert times_ms[-1] <= 1.1 * limit_ms


def test_a_burst_gets_the_gpus_that_absorb_it(tmp_path):
    """One GPU serves this trace's mean rate a hundred times over."""
    times_s = np.sort([*np.arange(0, 3600, 60.0), *np.linspace(1800, 1800.5, 200)])
    rows = "".join(f"{time_s},4096,16\n" for time_s in times_s)
    (path := tmp_path / "burst.csv").write_text(f"arrival_s,input_tokens,output_tokens\n{rows}")
    plan = pm.serve("llama3-8b", SYSTEMS[0], requests=path, ttft_p99_ms=500, tp=1, pp=1)
    row = plan.best.iloc[0].copy()
    assert row.gpus > 200 * 4096 * 2 * 6.98e9 / 989e12  # the burst's FLOPs, within a second
    assert again(plan, row, 0).ttft_p99_ms <= 500
    row["gpus"] -= 1
    assert again(plan, row, 0).ttft_p99_ms > 500


def test_the_command_sizes_and_draws(cli, tmp_path):
    flags = ["--input-len=512", "--output-len=32", "--request-rate=10", "--ttft-p99-ms=500"]
    outcome = cli("serve", "-m", "llama3-8b", "-s", "h100-8", "-s", "h200-64", *flags)
    assert outcome.code == 0
    assert all(word in outcome.out for word in ("h100-8", "h200-64", "GPUs", "p99"))
    assert cli("run", "-m", "llama3-70b", "-s", "h100-8", "-t", "llama3-70b-chat").code == 0
    assert {"front.png", "latency.png"} <= {x.name for x in (tmp_path / "figures").iterdir()}
