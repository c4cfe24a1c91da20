"""Engines' caches and defaults, against their start-up logs and their source."""

import json

import pytest

import perfmodel as pm

GIB = 2**30
SHORT = {"input_len": 512, "output_len": 128, "kv_cache": "bf16"}
VLLM_19 = {"year": 2026, "memory_fraction": 0.95, "max_model_len": 8192}
VLLM_25 = {"year": 2025, "memory_fraction": 0.9, "max_model_len": 16000}
VLLM_31 = {"year": 2026, "memory_fraction": 0.92, "max_model_len": 40960, "weights": "fp8"}
VLLM_V0 = {"year": 2024, "memory_fraction": 0.9}
SGLANG = {"engine": "sglang", "year": 2026, "memory_fraction": 0.9}

# Tokens that engines logged, by the GitHub repository that published them.
LOGGED = {
    "llm-d-incubation/llm-d-planner": [
        ("llama3.1-8b", "h100-sxm", VLLM_19, 476_000),
        ("llama3.1-8b", "h100-sxm", VLLM_19 | {"pp": 2}, 1_075_312),
        ("qwen2.5-7b", "h100-sxm", VLLM_19 | {"tp": 4}, 5_043_280),
        ("mixtral-8x7b", "h100-sxm", VLLM_19 | {"tp": 2}, 465_936),
        ("llama3.1-8b", "h100-sxm", VLLM_25, 420_905),
        ("qwen3-32b", "h100-sxm", VLLM_25, 18_227),
    ],
    "DaisukeTakai/eval_dataset": [
        ("qwen3-32b", "h100-sxm", VLLM_25 | {"tp": 8, "kv_cache": "fp8"}, 3_644_816),
    ],
    "richajoy/moe-agentic-serving-benchmark": [
        ("qwen3-235b-a22b", "h100-sxm", VLLM_31 | {"tp": 4, "ep": 4}, 294_016),
    ],
    "AUGMXNT/MI300-testing": [
        ("llama3-8b", "mi300x", VLLM_V0 | {"max_model_len": 8192}, 1_261_424),
        ("mixtral-8x7b", "mi300x", VLLM_V0 | {"max_model_len": 32768}, 627_392),
    ],
    "Scicom-AI-Enterprise-Organization/llm-benchmaq": [
        ("llama3.1-70b", "h100-sxm", SGLANG | {"tp": 4}, 481_117),
        ("qwen3-8b", "h100-sxm", SGLANG | {"tp": 8}, 3_944_182),
    ],
}


def system(gpu, task):
    return {"gpu": gpu, "num_devices": task.get("tp", 1) * task.get("pp", 1)}


def run(model="llama3.1-8b", gpu="h100-sxm", **task):
    return pm.simulate(model, system(gpu, task), SHORT | task)


def deployment(gpu, model="llama3.2-1b", **task):
    return run(model, gpu, **task).details.deployment


def imported(tmp_path, command, model, gpu, **task):
    (tmp_path / "serve.sh").write_text(command)
    settings = {f"task.{key}": value for key, value in (SHORT | task).items()}
    return pm.simulate(*pm.import_job(tmp_path / "serve.sh").configs(model, gpu, settings))


def test_validate_finds_logged_caches_within_a_gib(tmp_path):
    lines = [
        {"source": source, "model": model, "system": system(gpu, task), "task": SHORT | task}
        | {"measured": {"kv_capacity_tokens": tokens}}
        for source, logs in LOGGED.items()
        for model, gpu, task, tokens in logs
    ]
    (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    scored = pm.validate(tmp_path / "logs.jsonl")
    assert (scored.kind, scored.scores["predicted"]) == ("capacity", 12)
    assert scored.rows["error"].max() < 0.06
    assert scored.scores["kv_within_gib"] == scored.scores["started_fit"] == 1
    with pytest.raises(pm.ConfigError, match="no fit moves"):
        pm.calibrate(tmp_path / "logs.jsonl")


def test_the_communitys_logs(shared):
    scores = pm.validate(shared / "community/kv_capacity.jsonl").scores
    assert scores["error"] < 0.06
    assert scores["refusals_caught"] == scores["started_fit"] == 1


def test_the_sampler_takes_from_the_cache_on_every_rank():
    """In 2025 it holds 38 bytes for each of Llama 3's 128,256 words, for each request."""
    for tp in (1, 4):
        few, many = (run(**VLLM_25, tp=tp, max_num_seqs=n).kv_capacity_tokens for n in (512, 1024))
        assert (few - many) * 131_072 / tp == pytest.approx(512 * 38 * 128_256)


def test_a_72b_model_on_two_h100s_has_the_cache_of_its_log():
    sizes = {"hidden_size": 8192, "num_hidden_layers": 80, "intermediate_size": 29568}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    model = pm.load_model("qwen2.5-7b").config | sizes | heads
    assert run(model, **VLLM_19, tp=2).kv_capacity_tokens == pytest.approx(19_920, rel=0.15)


def test_gpt_oss_loads_padded():
    """vLLM's issue 33155 shows 64.4 GiB, of a checkpoint of 60.7."""
    assert run("gpt-oss-120b").memory_bytes["weights"] / GIB == pytest.approx(64.4, rel=0.02)


def test_only_vllm_must_hold_the_models_whole_context(tmp_path):
    def on_an_l4(command):
        return imported(tmp_path, command, "llama3.1-8b", "l4")

    refused = on_an_l4("vllm serve m --gpu-memory-utilization 0.9")
    assert not refused.fits
    assert "will not start" in refused.warnings[0]
    assert on_an_l4("vllm serve m --max-model-len auto").fits
    assert on_an_l4("lmdeploy serve api_server m --session-len 131072").fits
    assert on_an_l4("sglang serve --model-path m --mem-fraction-static 0.85").fits


def test_an_imported_command_has_the_defaults_of_its_year(tmp_path):
    command = "vllm serve m --max-model-len 4096"
    for year, fraction in (2025, 0.9), (2026, 0.92):
        unstated = imported(tmp_path, command, "qwen3-32b", "h100-sxm", year=year)
        stated = run("qwen3-32b", year=year, memory_fraction=fraction)
        assert unstated.kv_capacity_tokens == pytest.approx(stated.kv_capacity_tokens)
    # Left to itself, it neither lifts its limit on requests nor raises its fraction.
    assert imported(tmp_path, command, "llama3.2-1b", "l40s", batch=600).running_batch == 256
    assert not imported(tmp_path, f"{command} -tp 2", "llama3-70b", "h100-sxm", year=2025).fits
    assert run("llama3-70b", tp=2, year=2025, max_model_len=4096).fits


def test_sglang_computes_its_fraction():
    """SGLang 1.0.1 itself resolves 0.903 for Qwen3-8B on an H200."""
    assert deployment("h200-sxm", "qwen3-8b", engine="sglang").usual_fraction == pytest.approx(
        0.903, abs=0.001
    )
    assert deployment("h100-sxm", engine="sglang").usual_fraction <= 0.875
    assert deployment("rtx-4090", engine="sglang").usual_fraction <= 0.713
    assert 0 < run(gpu="rtx-4090", engine="sglang").kv_capacity_tokens < 10_000


def test_sglang_keeps_states_in_a_pool_of_their_own():
    """Each of Qwen3-Next's 36 scans holds 32 x 128 x 128 in fp32, and 8,192 x 3 in 16 bits."""
    result = run("qwen3-next-80b-a3b", "b200", engine="sglang", memory_fraction=0.9)
    tokens_bytes = result.kv_capacity_tokens * 12 * 2 * 2 * 256 * 2
    slot_bytes = 36 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)
    assert result.max_batch == 0.9 * tokens_bytes // (5 * slot_bytes)


def test_sglang_gives_sliding_windows_a_pool_that_grows_with_the_other():
    """Scicom's log of gpt-oss-120b at tp 4 has 996,064 tokens in 15.39 GiB."""
    result = run("gpt-oss-120b", **SGLANG, tp=4, input_len=12_000)
    token_bytes = result.details.state.cache.pool_bytes / result.kv_capacity_tokens
    assert token_bytes == pytest.approx(15.39 * GIB / 996_064, rel=1e-3)


@pytest.mark.parametrize(
    ("engine", "gpu", "tokens", "requests"),
    [
        ("vllm", "a100-sxm-80gb", 2048, 256),
        ("vllm", "a800-sxm-80gb", 8192, 1024),
        ("vllm", "b200", 16384, 1024),
        ("vllm", "tpu-v6e", 1024, 256),
        ("vllm", "tpu-v5e", 512, 256),
        ("vllm", "tpu-v5p", 256, 256),
        ("sglang", "t4", 2048, 2048),
        ("sglang", "rtx-4090", 4096, 2048),
        ("lmdeploy", "l40s", 8192, 128),
        ("lmdeploy", "a800-sxm-80gb", 8192, 384),
        ("lmdeploy", "h200-sxm", 8192, 1024),
    ],
)
def test_default_limits_follow_the_gpu(engine, gpu, tokens, requests):
    served = deployment(gpu, engine=engine, mode="offline")
    assert (served.token_budget, served.max_seqs) == (tokens, requests)


def test_a_shard_may_not_cut_an_fp8_block():
    """vLLM's issue 17569: experts 1,536 wide at tp 8. Later releases refine the blocks."""
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model = pm.load_model("qwen3-235b-a22b").config | {"quantization_config": blocks}
    with pytest.raises(pm.ConfigError, match="1536 over 8 ranks"):
        run(model, tp=8, year=2025)
    assert run(model, tp=8, ep=8, year=2025).fits
    assert run(model, tp=8).fits
    with pytest.raises(pm.ConfigError, match="fp8 blocks in mlp"):
        run("deepseek-v3", tp=32, engine="sglang")
