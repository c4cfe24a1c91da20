"""The five modes against sums worked by hand, and properties of random deployments."""

import json
import random

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.config import with_arrays
from perfmodel.tasks.case import Case

MODES = ("static", "concurrency", "offline", "prefill", "decode")
ONE = {"gpu": "h100-sxm", "num_devices": 1, "price_per_gpu_hour": 3.6}


def run(system=ONE, model="llama3-8b", **keys):
    return pm.simulate(model, system, {"input_len": 1024, "output_len": 256, **keys})


def test_serving_keys_tell_serving_from_a_forward_pass():
    assert isinstance(run(), pm.ServingResult)
    forward = pm.simulate("llama3-8b", ONE, {"type": "inference", "global_batch": 1})
    assert not isinstance(forward, pm.ServingResult)
    task = pm.load_task({"mode": "decode", "precision": "fp8", "global_batch": 4})
    assert (task.weights, task.batch) == ("fp8", 4)


def test_static_is_prefill_then_decode():
    static, prefill, decode = (run(mode=m, batch=16) for m in ("static", "prefill", "decode"))
    assert static.ttft_ms == pytest.approx(prefill.ttft_ms)
    assert static.e2e_s * 1e3 == pytest.approx(prefill.ttft_ms + 255 * decode.tpot_ms)
    assert decode.output_tokens_per_s == pytest.approx(16e3 / decode.tpot_ms)
    # $3.60 an hour is a tenth of a cent a second.
    assert static.dollars_per_million_tokens == pytest.approx(1e3 / static.output_tokens_per_s)


def test_each_phase_is_near_its_roofline_and_says_which():
    result = run(mode="static", batch=1, input_len=4096)
    assert 1 < result.tpot_ms / (15.0e9 / 3.35e12 * 1e3) < 2
    assert 1 < result.ttft_ms / (4096 * 2 * 6.98e9 / 989e12 * 1e3) < 2
    assert {name: each.bound for name, each in result.phases.items()} == {
        "prefill": "compute",
        "decode": "memory",
    }
    assert run(model="gpt2", mode="prefill", input_len=8).phases["prefill"].bound == "host"
    slow = {"gpu": "h100-sxm", "num_devices": 16, "nic_gbps_per_gpu": 10}
    assert run(slow, tp=16, mode="prefill").phases["prefill"].bound == "communication"


def test_concurrency_obeys_littles_law_and_stalls_for_prefill():
    result = run(batch=64)
    assert result.samples_per_s * result.e2e_s == pytest.approx(64)
    assert result.e2e_s * 1e3 == pytest.approx(result.ttft_ms + 255 * result.tpot_ms)
    assert result.tpot_ms > 1.2 * run(batch=64, mode="decode").tpot_ms
    assert run(batch=1).tpot_ms == pytest.approx(run(batch=1, mode="decode").tpot_ms)
    assert any("factor-of-two" in warning for warning in result.warnings)


def test_requests_past_the_cache_queue():
    most = run().max_batch
    full, over = run(batch=most), run(batch=2 * most)
    assert (over.fits, over.running_batch) == (True, most)
    assert full.tpot_ms < over.tpot_ms < 1.1 * full.tpot_ms  # preemption repeats some prefill
    assert over.ttft_ms - full.ttft_ms == pytest.approx(over.e2e_s * 1e3 / 2, rel=0.02)
    assert run(batch=64, max_num_seqs=8).running_batch == 8


def test_an_endless_queue_is_the_limit_of_long_ones():
    endless, long = run(mode="offline"), run(mode="offline", batch=10**6)
    assert endless.output_tokens_per_s == pytest.approx(long.output_tokens_per_s, rel=0.01)


def test_replicas_multiply_throughput():
    one, four = run(batch=16), run({**ONE, "num_devices": 4}, batch=64)
    assert (four.replicas, four.tpot_ms) == (4, one.tpot_ms)
    assert four.output_tokens_per_s == pytest.approx(4 * one.output_tokens_per_s)


def test_a_pipeline_adds_room_and_throughput_but_no_speed():
    system = {**ONE, "num_devices": 4}
    one, lone, busy = (
        run(mode="decode"),
        *(run(system, mode="decode", pp=4, batch=b) for b in (1, 4)),
    )
    assert 1 < lone.tpot_ms / one.tpot_ms < 1.05
    assert 3 < busy.output_tokens_per_s / one.output_tokens_per_s < 4
    assert busy.max_batch > 4 * one.max_batch
    assert [stage.layers for stage in run(system, pp=3).stages] == [11, 11, 10]


def test_cached_prefixes_and_chunks():
    whole, hit = (run(mode="prefill", input_len=8192, prefix_hit_rate=x) for x in (0, 0.75))
    assert 0.25 < hit.ttft_ms / whole.ttft_ms < 0.35  # the last quarter attends to the most
    cut = run(mode="prefill", input_len=8192, max_num_tokens=2048)
    assert cut.ttft_ms == pytest.approx(4 * cut.step_time_s * 1e3)
    few = {"mode": "prefill", "input_len": 8192, "max_num_seqs": 1}  # so no sampler hides them
    small, large = (run(**few, max_num_tokens=x).memory_bytes["activations"] for x in (2048, 16384))
    assert small < large / 2
    uncut = run(mode="prefill", input_len=8192, max_num_tokens=2048, chunked_prefill=False)
    assert uncut.ttft_ms == whole.ttft_ms


def test_speculation_yields_a_geometric_sum_of_tokens():
    plain = run(mode="decode")
    for rate, tokens in ((0, 1), (0.5, 1.875), (1, 4)):
        result = run(mode="decode", speculative_tokens=3, acceptance_rate=rate)
        assert result.tpot_ms == pytest.approx(result.step_time_s * 1e3 / tokens)
        assert result.step_time_s > plain.step_time_s
    assert result.memory_bytes["weights"] > plain.memory_bytes["weights"]


def random_task(rng):
    tp, dp, ep = rng.choice([(1, 1, 1), (8, 1, 1), (8, 4, 1), (4, 1, 4), (1, 8, 8), (2, 4, 8)])
    return {
        **{"tp": tp, "dp": dp, "ep": ep, "pp": rng.choice([1, 1, 2, 3])},
        "batch": rng.choice([1, 3, 64, 5000]),
        "input_len": rng.choice([1, 500, 30_000]),
        "output_len": rng.choice([1, 2, 400]),
        "prefix_hit_rate": rng.choice([0, 0.5, 1]),
        "speculative_tokens": rng.choice([0, 3]),
        "acceptance_rate": rng.choice([0, 0.7, 1]),
    }


@pytest.mark.parametrize("seed", range(20))
def test_random_deployments_add_up_and_a_batch_equals_its_rows(seed):
    rng = random.Random(seed)
    model = pm.load_model(rng.choice(["deepseek-v3", "gpt-oss-120b", "mixtral-8x7b"]))
    system = pm.load_system({"gpu": rng.choice(["h200-sxm", "b200"]), "num_devices": 32})
    shared = {
        "mode": MODES[seed % 5],
        "engine": rng.choice(["vllm", "sglang", "trtllm", "lmdeploy"]),
        "weights": rng.choice(["bf16", "fp8", "fp4", "int8", "int4"]),
        **{key: rng.random() < 0.5 for key in ("enable_microbatch", "enable_eplb")},
    }
    rows = [random_task(rng) for _ in range(6)]
    arrays = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    batch = with_arrays(pm.load_task(shared), arrays)
    columns = Case(model, system, batch).evaluation.reported()
    for index, row in enumerate(rows):
        result = pm.simulate(model, system, {**shared, **row})
        for name, column in columns.items():
            alone = np.nan if getattr(result, name) is None else getattr(result, name)
            assert np.broadcast_to(column, 6)[index] == pytest.approx(alone, nan_ok=True), name
        assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s)
        assert sum(result.memory_bytes.values()) == pytest.approx(result.peak_memory_bytes)
        assert result.fits == (result.peak_memory_bytes <= result.capacity_bytes)
        assert 0 < result.mfu < 1
        assert min(result.ttft_ms, result.tpot_ms) >= 0
        json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("mode", ["static", "concurrency", "prefill", "decode"])
def test_more_work_is_never_quicker(mode, engine):
    sizes = 2 ** np.arange(12)
    arrays = {"batch": sizes[:, None], "input_len": 4 * sizes}
    task = with_arrays(pm.load_task({"mode": mode, "engine": engine}), arrays)
    model, system = pm.load_model("llama3-8b"), pm.load_system(ONE)
    times = Case(model, system, task).evaluation.columns()["e2e_s"]
    assert all((np.diff(times, axis=axis) > 0).all() for axis in (0, 1))


def test_the_timeline_is_one_step_of_each_kind():
    result = run({**ONE, "num_devices": 4}, tp=2, pp=2, batch=1)
    assert result.timeline.end_s == pytest.approx(
        sum(x.step_time_s for x in result.phases.values())
    )
    assert result.comm_domains[0].rank_list == [[0, 1], [2, 3]]


def test_serving_draws_power_between_idle_and_the_boards_limit():
    result = pm.simulate("llama3-70b", "h100-8", "llama3-70b-serve")
    watts = result.energy_per_token_j * result.output_tokens_per_s
    assert watts == pytest.approx(result.energy_per_step_j / result.step_time_s)
    assert 8 * 140 < watts < 8 * 700
    ranked = pm.search("llama3-70b", "h100-8", {"input_len": 512, "batch": 64}, by="energy")
    assert ranked.energy_per_token_j.is_monotonic_increasing


def test_a_pipelines_sends_contend_with_its_layers_traffic_as_qos_says():
    system = {"gpu": "h100-sxm", "num_devices": 16, "gpus_per_node": 4, "nic_gbps_per_gpu": 50}
    task = {"mode": "prefill", "input_len": 4096, "batch": 8, "tp": 8, "pp": 2}
    plain, first, last, best = (
        pm.simulate("llama3-70b", system, task | {"qos": qos})
        for qos in (None, "{pp:high,tp:low}", "{pp:low,tp:high}", "best")
    )
    assert first.domains["pp"].time_s < plain.domains["pp"].time_s < last.domains["pp"].time_s
    assert best.step_time_s <= min(each.step_time_s for each in (plain, first, last))
