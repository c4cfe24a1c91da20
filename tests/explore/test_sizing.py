"""`serve` under a rate: every row that it shows holds when it is simulated."""

import pytest

import perfmodel as pm

LOAD = {"input_len": 1024, "output_len": 64}
SYSTEMS = [
    {"gpu": "h100-sxm", "num_devices": 8, "price_per_gpu_hour": 30},
    {"gpu": "a100-sxm-80gb", "num_devices": 8, "price_per_gpu_hour": 1},
]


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


def test_one_replica_fewer_misses_them(plan):
    row = plan.best.query("pools == 'together' and replicas > 1").iloc[0].copy()
    row["gpus"] -= row.gpus // row.replicas
    result = pm.simulate("llama3-8b", plan.system(row), plan.task(row))
    assert result.ttft_p99_ms > 400 or result.tpot_ms > 25 or result.max_request_rate < 60


def test_priced_systems_are_ranked_by_cost(plan):
    assert plan.best.dollars_per_hour.is_monotonic_increasing
    assert plan.best.gpus.iloc[0] > plan.best.gpus.min()


def test_an_impossible_target_is_not_chased_with_gpus():
    plan = pm.serve("llama3-8b", SYSTEMS[0], request_rate=5, tpot_p99_ms=0.5, **LOAD)
    assert plan.best.empty
    assert "p99 TPOT" in plan.limit
    assert plan.nearest_miss.gpus.item() <= 64


def test_without_a_rate_a_prefill_pool_has_headroom():
    keys = {"input_len": 2048, "output_len": 256, "ttft_ms": 500, "tpot_ms": 30, "weights": "fp8"}
    plan = pm.serve("llama3-70b", "h100-8", **keys)
    row = plan.best.query("pools == 'separate'").iloc[0]
    assert pm.simulate("llama3-70b", "h100-8", plan.task(row)).ttft_ms < 500


def test_the_command_sizes_and_draws(cli, tmp_path):
    flags = ["--input-len=512", "--output-len=32", "--request-rate=10", "--ttft-p99-ms=500"]
    outcome = cli("serve", "-m", "llama3-8b", "-s", "h100-8", "-s", "h200-64", *flags)
    assert outcome.code == 0
    assert all(word in outcome.out for word in ("h100-8", "h200-64", "GPUs", "p99"))
    assert cli("run", "-m", "llama3-70b", "-s", "h100-8", "-t", "llama3-70b-chat").code == 0
    assert {"front.png", "latency.png"} <= {x.name for x in (tmp_path / "figures").iterdir()}
