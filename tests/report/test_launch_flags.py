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
            "megatron",
            {**DENSE, "tp": 2, "pp": 2, "vpp": 4, "cp": 2, "zero": 1, "shard_degree": 8},
            {
                "tensor-model-parallel-size": "2",
                "num-virtual-stages-per-pipeline-rank": "4",
                "cp-comm-type": "p2p",
                "num-distributed-optimizer-instances": "2",
                "global-batch-size": "64",
            },
        ),
        (
            "megatron",
            {**DENSE, "pp": 2, "pp_layers": [17, 15], "order": "pp-dp", "recompute": "full"},
            {
                "pipeline-model-parallel-layout": "Et*17|t*15,L",
                "use-tp-pp-dp-mapping": "",
                "recompute-granularity": "full",
            },
        ),
        (
            "torchtitan",
            {**DENSE, "zero": 3, "cp": 2, "shard_degree": 16, "recompute": "per_op"},
            {
                "parallelism.data_parallel_replicate_degree": "4",
                "parallelism.data_parallel_shard_degree": "8",
                "training.local_batch_size": "1",
                "activation_checkpoint.selective_ac_option": "op",
            },
        ),
        (
            "torchtitan",
            {**DENSE, "zero": 2, "pp": 4, "pp_layers": [8, 9, 9, 6]},
            {
                "parallelism.pipeline_parallel_layers_per_stage": "9",
                "parallelism.pipeline_parallel_first_stage_less_layers": "1",
                "parallelism.pipeline_parallel_last_stage_less_layers": "3",
                "parallelism.fsdp_reshard_after_forward": "never",
                "training.local_batch_size": "4",
            },
        ),
        (
            "vllm",
            {**SERVE, "tp": 4, "weights": "fp8"},
            {"tensor-parallel-size": "4", "max-num-seqs": "16", "kv-cache-dtype": "fp8"},
        ),
        ("sglang", {**SERVE, "tp": 2, "pp": 2}, {"pp-size": "2", "context-length": "1024"}),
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


def test_megatrons_layout_places_the_prediction_module():
    task = {**DENSE, "pp": 2, "ep": 8, "pp_layers": [32, 30]}
    found = flags("megatron", task, "deepseek-v3")
    assert found["pipeline-model-parallel-layout"] == "Et*32|t*29,m*1,L"


@pytest.mark.parametrize(
    ("framework", "task", "message"),
    [
        ("megatron", {**DENSE, "tp": 2, "order": "dp-tp"}, "order dp-tp"),
        ("megatron", {**DENSE, "type": "finetune", "lora_rank": 8}, "lora_rank"),
        ("torchtitan", {**DENSE, "zero": 1}, "zero 1"),
        ("torchtitan", {**DENSE, "zero": 3, "pp": 4, "pp_layers": [9, 7, 8, 8]}, "uneven"),
        ("lmdeploy", {**SERVE, "pp": 2}, "pp 2"),
        ("vllm", {**SERVE, "tp": 4, "dp": 2}, "mlp_tp 4 beside attn_tp 2"),
        ("vllm", DENSE, "use megatron, torchtitan or torchrec"),
        ("megatron", {**DENSE, "type": "inference"}, "forward pass"),
        ("vlm", SERVE, "did you mean 'vllm'"),
    ],
)
def test_what_a_framework_cannot_express_is_named(framework, task, message):
    with pytest.raises(pm.ConfigError, match=message):
        flags(framework, task)
