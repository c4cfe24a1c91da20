"""Random serving jobs, which the three engines' NAME_jobs.py share."""

import random
from typing import Any

from harness import Job

import perfmodel as pm
from perfmodel.launch import launch_flags

# Packages that every engine's argument code imports.
SERVER_PACKAGES = (
    *("aiohttp", "cloudpickle", "einops", "fastapi", "msgspec", "openai", "partial-json-parser"),
    *("pillow", "prometheus_client", "psutil", "pybase64", "pyzmq", "requests", "sentencepiece"),
    *("tiktoken", "uvicorn"),
)
CAPABILITIES = {
    "t4": [7, 5],
    "a100-sxm-80gb": [8, 0],
    "l40s": [8, 9],
    "h100-sxm": [9, 0],
    "h200-sxm": [9, 0],
    "b200": [10, 0],
}


def _config(architecture: str, kind: str, *sizes: int, **more: Any) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    names += ("num_key_value_heads", "vocab_size", "max_position_embeddings")
    keys = {"architectures": [f"{architecture}ForCausalLM"], "model_type": kind}
    return keys | dict(zip(names, sizes, strict=True)) | {"torch_dtype": "bfloat16"} | more


_QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_DEEPSEEK = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
_DEEPSEEK |= {"qk_rope_head_dim": 64, "n_routed_experts": 256, "num_experts_per_tok": 8}
_DEEPSEEK |= {"moe_intermediate_size": 2048, "n_shared_experts": 1, "first_k_dense_replace": 3}
_DEEPSEEK |= {"num_nextn_predict_layers": 1, "n_group": 8, "topk_group": 4}
_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {
    "llama-1b": _config("Llama", "llama", 2048, 8192, 16, 32, 8, 128256, 131072),
    "llama-70b": _config("Llama", "llama", 8192, 28672, 80, 64, 8, 128256, 8192),
    "qwen3-8b": _config("Qwen3", "qwen3", 4096, 12288, 36, 32, 8, 151936, 40960, head_dim=128),
    "mixtral": _config(
        "Mixtral", "mixtral", 4096, 14336, 32, 32, 8, 32000, 32768, num_local_experts=8
    ),
    "qwen3-30b-a3b": _config(
        "Qwen3Moe", "qwen3_moe", 2048, 6144, 48, 32, 4, 151936, 40960, head_dim=128, **_QWEN_EXPERTS
    ),
    "deepseek-v3": _config(
        *("DeepseekV3", "deepseek_v3", 7168, 18432, 61, 128, 128, 129280, 163840),
        **_DEEPSEEK,
        quantization_config=_BLOCKS,
    ),
}
_SOMETIMES = {
    "weights": ("fp8", "fp16"),
    "kv_cache": ("fp8", "bf16"),
    "max_num_tokens": (512, 4096, 32768),
    "max_num_seqs": (1, 8, 512, 3000),
    "max_model_len": (8192, 32768),
    "chunked_prefill": (False,),
    "prefix_hit_rate": (0.5,),
    "speculative_tokens": (1, 3),
    "pp": (2, 4),
}


def _task(rng: random.Random, has_experts: bool) -> dict[str, Any]:
    stage = rng.choice([1, 2, 4, 8, 16])
    task = {"tp": stage, "input_len": rng.choice([128, 1024, 6000]), "output_len": 256}
    task |= {"mode": rng.choice(["concurrency", "offline", "static", "prefill", "decode"])}
    task |= {"batch": rng.choice([1, 8, 100, 2000])}
    if has_experts:
        dp, ep = rng.choice([1, min(2, stage), stage]), rng.choice([1, stage, stage])
        task |= {"dp": dp, "ep": ep, "tp": rng.choice([stage, stage // dp]) if ep > 1 else stage}
        task |= {key: rng.random() < 0.25 for key in ("enable_eplb", "enable_microbatch")}
    task |= {key: rng.choice(values) for key, values in _SOMETIMES.items() if rng.random() < 0.2}
    return task | ({"acceptance_rate": 0.7} if "speculative_tokens" in task else {})


def serving_job(rng: random.Random, engine: str) -> Job | None:
    """Return a job that is said to fit, as `--emit` writes it for an engine."""
    name, gpu = rng.choice(list(MODELS)), rng.choice(list(CAPABILITIES))
    model = pm.load_model(MODELS[name])
    system = pm.load_system({"gpu": gpu, "num_devices": rng.choice([8, 16, 32])})
    task = _task(rng, model.has_experts) | {"engine": engine}
    result = pm.simulate(model, system, task)
    if not result.fits:
        return None
    launch, keys = launch_flags(result, engine), result.details.deployment.task
    faked = {"name": system.gpu.device_name, "gib": system.gpu.hbm_gib}
    given = {"config": MODELS[name], "flags": launch.args, "env": launch.env}
    given["gpu"] = faked | {"capability": CAPABILITIES[gpu]}
    sizes = {key: MODELS[name][key] for key in ("hidden_size", "vocab_size")}
    given["draft"] = MODELS["llama-1b"] | sizes | {"num_hidden_layers": 1}
    expected = {"gpus": int(result.details.deployment.replica_gpus), "dp": keys.dp, "pp": keys.pp}
    expected |= {"spreads_experts": keys.ep > 1, "speculative_tokens": keys.speculative_tokens}
    return Job(f"{name} on {system.num_devices} {gpu} with {task}: {launch}", given, expected)
