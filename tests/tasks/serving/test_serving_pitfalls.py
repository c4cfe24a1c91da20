"""What users of other estimators found wrong, with values worked by hand."""

import pytest

import perfmodel as pm

GIB = 2**30


def run(model, gpus=8, gpu="h100-sxm", **keys):
    task = {"type": "inference", "mode": "static", "batch": 1, **keys}
    return pm.simulate(model, {"gpu": gpu, "num_devices": gpus}, task)


def test_the_data_type_counts_once():
    assert run("llama3.1-70b", 1, weights="fp16").memory_bytes["weights"] == pytest.approx(
        141.1e9, rel=1e-3
    )


@pytest.mark.parametrize(
    ("model", "per_token"),
    [("llama3-70b", 327_680), ("qwen3-8b", 147_456), ("deepseek-v3", 70_272)],
)
def test_cache_bytes_per_token(model, per_token):
    result = run(model, 1, input_len=900, output_len=100)
    assert result.kv_bytes_per_request == result.memory_bytes["kv_cache"] == 1000 * per_token


def test_a_sliding_window_bounds_the_cache():
    result = run("gpt-oss-120b", 1, input_len=65_535, output_len=1, kv_cache="fp8")
    assert result.memory_bytes["kv_cache"] / GIB == pytest.approx(1.13, abs=0.005)


def test_ranks_past_the_kv_heads_hold_copies_and_mla_is_never_cut():
    def cache(model, tp):
        return run(model, 16, tp=tp, input_len=999, output_len=1).memory_bytes["kv_cache"] / 1000

    assert [cache("llama3-70b", tp) for tp in (4, 8, 16)] == [81_920, 40_960, 40_960]
    assert cache("deepseek-v3", 16) == 70_272


def test_experts_are_split_by_ep():
    assert run("mixtral-8x7b", dp=8, ep=8).params_per_device == pytest.approx(7.24e9, rel=1e-3)


def test_a_job_that_cannot_start_names_one_that_can():
    result = run("llama3-405b", 1)
    assert (result.fits, result.verdict, result.max_batch) == (False, "does not fit", 0)
    short = (result.peak_memory_bytes - result.capacity_bytes) / GIB
    assert f"{short:.1f} GiB short" in result.warnings[0]
    # 812 GB of weights need more than ten GPUs of 85 GB.
    assert "tp 4, pp 3, on 12 GPUs" in result.warnings[0]
    assert run("llama3-405b", 12, tp=4, pp=3).fits


def test_capacity_is_what_everything_else_leaves():
    result = run("llama3-70b", 4, tp=4, input_len=3000, output_len=1000)
    memory = result.memory_bytes
    left = result.capacity_bytes - memory["weights"] - memory["activations"] - memory["runtime"]
    assert memory["runtime"] > 0.75 * memory["activations"]  # the margin that vLLM leaves
    assert memory["activations"] > 0
    assert result.kv_capacity_tokens == pytest.approx(left / 81_920)
    full, over = (
        run("llama3-70b", 4, tp=4, input_len=3000, output_len=1000, batch=result.max_batch + more)
        for more in (0, 1)
    )
    assert (full.fits, over.fits) == (True, False)
    assert full.peak_memory_bytes <= full.capacity_bytes < over.peak_memory_bytes


def test_tp_crosses_nodes_only_past_the_domain():
    assert run("llama3-70b", 16, tp=16).domains["tp"].crosses_nodes
    assert not run("llama3-70b", 16, tp=8).domains["tp"].crosses_nodes
    assert not run("llama3-70b", 16, "gb200", tp=16).domains["tp"].crosses_nodes


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("qwen2.5-7b", {"tp": 8}, "28 heads.*vllm can run tp 1, 2 or 4"),
        ("llama3-70b", {"tp": 3}, "64 heads.*vllm can run tp 1, 2, 4 or 8"),
        ("llama3-8b", {"batch": 0}, "batch = 0"),
        ("llama3-8b", {"input_len": float("nan")}, "input_len = nan"),
        ("llama3-8b", {"output_length": 5}, "did you mean 'output_len'"),
        ("llama3-8b", {"engine": "vlm"}, "did you mean 'vllm'"),
        ("llama3-8b", {"dp": 2}, "dp = 2 must divide world_size = 1.*replicas"),
        ("llama3-8b", {"tp": 8, "dp": 2, "attn_tp": 2}, "some ranks would have no batch"),
        ("llama3-8b", {"tp": 8, "pp": 2}, "the system has 8"),
        ("llama3-8b", {"ep": 2}, "ep needs experts"),
        ("llama3-8b", {"speculative_tokens": 2}, "needs acceptance_rate"),
        ("dlrm_a", {}, "only a language model"),
    ],
)
def test_nonsense_is_refused_with_a_way_out(model, keys, message):
    with pytest.raises(pm.ConfigError, match=message):
        run(model, **keys)


def test_madmax_cannot_serve():
    with pytest.raises(pm.ConfigError, match="use 'calibrated'"):
        pm.simulate("llama3-8b", "h100-8", {"mode": "decode"}, cost_model="madmax")


@pytest.mark.parametrize("gpu", ["h20", "rtx-4090"])
def test_hidden_overheads_do_not_beat_the_peak(gpu):
    assert 0.7 < run("llama3-8b", 1, gpu, mode="prefill", input_len=16384).mfu < 1


def test_the_server_takes_in_a_first_wave_one_by_one():
    task = {"type": "inference", "batch": 64, "num_requests": 64, "input_len": 8, "output_len": 2}
    result = pm.simulate("llama3-8b", {"gpu": "h100-sxm", "num_devices": 1}, task)
    assert result.ttft_p99_ms > 63 * pm.load_calibration()("serving.intake_s") * 1e3
