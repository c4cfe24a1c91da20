"""Any config gives a finite result within the roofline's bounds, or a ConfigError."""

import json
import random
from dataclasses import replace

import pytest

import perfmodel as pm
from perfmodel.files import presets
from perfmodel.frameworks.conventions import frameworks
from perfmodel.systems.accelerators import catalogue

MODELS = [pm.load_model(name) for name in presets("model")]
SWITCH = True, False
COMMON = {
    "framework": frameworks("framework"),
    "year": (2020, 2024, 2026),
    "precision": ("fp32", "tf32", "bf16", "fp16", "fp8", "int8"),
    "attention": ("unfused", "flash1", "flash2", "flash3"),
    "micro_batch": (1, 2, 3),
    "seq_len": (1, 77, 4096, 2**20),
    "image_size": (16, 100, 518),
    "source": ("speech", "text"),
    "target": ("speech", "text"),
    "input_seconds": (0.01, 30, 600),
    "output_tokens": (1, 300),
    "zero": (0, 1, 2, 3),
    "cp_kind": ("ring", "all_to_all", "all_gather"),
    "sharding": ("table_wise", "column_wise", "row_wise", "table_row_wise", "replicated"),
    "pp_balance": ("flops",),
    "routing": ("real",),
    "dispatcher": ("nccl", "deepep"),
    "qos": ("auto", "best", "{tp:low,dp:high}"),
    **dict.fromkeys(
        ("compiled", "sequence_parallel", "tp_overlap", "dp_overlap", "ep_overlap"), SWITCH
    ),
}
DEGREES = {
    **dict.fromkeys(("tp", "pp", "vpp", "cp", "ep", "etp", "shard_degree"), (1, 2, 2, 3, 4, 8)),
    "order": ("tp-cp-pp-ep-dp", "pp-dp-ep-cp-tp", "tp-dp"),
}
TRAINING = {
    "recompute": ("attention", "modules", "moe", "per_op", "half", "full"),
    "optimizer": ("sgd", "adagrad", "rowwise_adagrad"),
    "master_weights": SWITCH,
    "train_tokens": (1e9,),
}
TUNING = {
    "lora_rank": (1, 64),
    "freeze_layers": (1, 1000),
    "min_frozen_layer": (0, 3),
    **dict.fromkeys(("freeze_emb", "freeze_top_mlp", "freeze_transformer"), SWITCH),
}
SERVING = {
    "mode": ("static", "concurrency", "offline", "prefill", "decode"),
    "engine": ("vllm", "sglang", "trtllm", "lmdeploy"),
    "weights": ("bf16", "fp8", "fp4", "int4", "int8"),
    **dict.fromkeys(("tp", "dp", "ep", "pp"), (1, 2, 3, 4, 8)),
    **dict.fromkeys(("enable_microbatch", "enable_eplb"), SWITCH),
}
NONSENSE = (0, -1, 0.5, 1e300, float("nan"), "", "many", [], {}, True, [1, 2])


def some_of(rng, options, chance):
    return {key: rng.choice(values) for key, values in options.items() if rng.random() < chance}


def random_task(rng, devices):
    kind = rng.choice(("pretrain", "finetune", "inference", "serving"))
    if kind == "serving":
        sizes = {key: rng.choice((1, 64, 5000)) for key in ("input_len", "output_len", "batch")}
        return {"type": "inference", **sizes, **some_of(rng, SERVING, 0.4)}
    task = {"type": kind, "global_batch": devices * rng.choice((1, 6, 48))}
    task |= some_of(rng, COMMON, 0.2)
    task |= some_of(rng, TRAINING, 0.25 * (kind != "inference"))
    task |= some_of(rng, TUNING, 0.25 * (kind == "finetune"))
    if rng.random() < 0.8:
        return task | some_of(rng, DEGREES, 0.25)
    inner = rng.choice((1, 2, 8))
    for group in rng.sample(("emb", "mlp", "transformer"), rng.choice((1, 2, 3))):
        strategies = ("mp", "ddp") if group == "emb" else ("tp", "ddp", "fsdp")
        task[f"{group}_parallel"] = rng.choices(strategies, k=2)
        task[f"{group}_parallel_degree"] = [inner, devices // inner]
    return task


def check(seed):
    """Whether the seed's configs were legal."""
    rng = random.Random(seed)
    devices = rng.choice((1, 6, 8, 8, 24, 64, 64, 1024))
    system = {"gpu": rng.choice(sorted(catalogue())), "num_devices": devices}
    system |= some_of(rng, {"gpus_per_node": (1, 4, 72), "nic_gbps_per_gpu": (1, 800)}, 0.3)
    task = random_task(rng, devices)
    if rng.random() < 0.15:
        config = rng.choice((system, task))
        config[rng.choice(sorted(config))] = rng.choice(NONSENSE)
    cost_model = "madmax" if rng.random() < 0.15 else None
    try:
        result = pm.simulate(rng.choice(MODELS), system, task, cost_model=cost_model)
    except pm.ConfigError:
        return False
    # Warnings try the job again for each key, so take thirty times as long as all the rest.
    json.dumps((replace(result, warnings=[]) if seed % 10 else result).to_dict(), allow_nan=False)
    assert result.step_time_s > 0
    assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s, rel=1e-6)
    assert sum(result.memory_bytes.values()) == pytest.approx(result.peak_memory_bytes)
    assert min(result.memory_bytes.values()) >= 0
    assert all(0 <= each.exposed_s <= each.time_s * (1 + 1e-9) for each in result.domains.values())
    assert result.mfu > 0
    assert result.mfu <= 1 or cost_model == "madmax"  # which leaves attention and the head unpriced
    return True


@pytest.mark.parametrize("batch", range(8))
def test_a_result_or_a_config_error_and_nothing_else(batch):
    legal = [check(seed) for seed in range(100 * batch, 100 * (batch + 1))]
    assert 15 < sum(legal) < 85
