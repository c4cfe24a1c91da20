import json
import shlex

import pytest

import perfmodel as pm
from perfmodel.report import launch_flags

DENSE = {"seq_len": 4096, "global_batch": 64, "micro_batch": 1}
SERVE = {"input_len": 1000, "output_len": 24, "batch": 256}


def flags(framework, task, model="llama3-8b"):
    """Each flag's values, as a shell would pass them."""
    found = {}
    for word in shlex.split(str(launch_flags(pm.simulate(model, "h200-64", task), framework))):
        if word.startswith("--"):
            found[flag := word[2:]] = ""
        else:
            found[flag] = f"{found[flag]} {word}".strip()
    return found


@pytest.mark.parametrize(
    ("framework", "task", "wanted"),
    [
        (
            "vllm",
            {**SERVE, "tp": 4, "weights": "fp8"},
            {"tensor-parallel-size": "4", "max-num-seqs": "16", "kv-cache-dtype": "fp8"},
        ),
        (
            "sglang",
            {**SERVE, "tp": 2, "pp": 2},
            {
                "pp-size": "2",
            },
        ),
        ("lmdeploy", {**SERVE, "kv_cache": "int8"}, {"tp": "1", "quant-policy": "8"}),
    ],
)
def test_a_layout_becomes_flags(framework, task, wanted):
    found = flags(framework, task)
    assert {flag: found.get(flag) for flag in wanted} == wanted


def test_each_engine_counts_attention_ranks_its_own_way():
    task = {**SERVE, "dp": 8, "ep": 16, "mlp_tp": 2, "enable_eplb": True, "weights": "fp8"}
    vllm = flags("vllm", task, "deepseek-v3")
    assert (vllm["tensor-parallel-size"], vllm["data-parallel-size"]) == ("2", "8")
    assert json.loads(vllm["eplb-config"]) == {"num_redundant_experts": 32}
    sglang = flags("sglang", task, "qwen3-235b-a22b")
    assert (sglang["tp-size"], sglang["attn-dp-size"], sglang["ep-size"]) == ("16", "8", "16")
    assert (vllm["max-num-seqs"], sglang["max-running-requests"]) == ("8", "64")


@pytest.mark.parametrize(
    ("framework", "task", "message"),
    [
        ("lmdeploy", {**SERVE, "pp": 2}, "pp 2"),
        ("vllm", {**SERVE, "tp": 4, "dp": 2}, "mlp_tp 4 beside attn_tp 2"),
        ("vllm", DENSE, "use megatron, torchtitan"),
        ("megatron", {**DENSE, "type": "inference"}, "forward pass"),
        ("vlm", SERVE, "did you mean 'vllm'"),
    ],
)
def test_what_a_framework_cannot_express_is_named(framework, task, message):
    with pytest.raises(pm.ConfigError, match=message):
        flags(framework, task)
