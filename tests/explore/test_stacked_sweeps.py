"""Model sizes and GPUs share a pass, and each row is still what its point gives alone."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.config import with_key
from perfmodel.explore import batch
from perfmodel.explore.sweep import parquet, space, vectorize
from perfmodel.explore.sweep import run as sweeping
from perfmodel.files import read_config
from perfmodel.models import Block, Layer, Model, embedding, head
from perfmodel.models.parts import Part
from perfmodel.systems.accelerators import catalogue
from perfmodel.systems.cluster import with_system_keys

SEEDS = 36
SYSTEM = {"gpu": "h100-sxm", "num_devices": 32, "gpus_per_node": 8, "price_per_gpu_hour": 2}
TRAIN = {"global_batch": 96, "seq_len": 1024}
GPUS = ["a100-sxm-80gb", "h100-sxm", "h200-sxm", "gh200", "b200"]
DEPTHS = {"num_hidden_layers": [1, 2, 5, 8, 13, 24]}
WIDTHS = {"hidden_size": [1024, 1536, 2000, 4096], "vocab_size": [1000, 32000, 50257]}
HEADS = {"num_attention_heads": [8, 12, 16, 32], "num_key_value_heads": [1, 4, 8]}
DENSE = DEPTHS | WIDTHS | HEADS | {"intermediate_size": [1, 1000, 4096, 14336]}
ROUTED = {"num_experts_per_tok": [1, 2, 6], "moe_intermediate_size": [500, 768, 2048]}
LATENT = {"kv_lora_rank": [128, 512], "q_lora_rank": [256, 1536], "v_head_dim": [64, 128, 256]}
DEEPSEEK = DEPTHS | WIDTHS | ROUTED | {"n_routed_experts": [8, 24, 64]}
LLMS = {
    "gpt2": DEPTHS | WIDTHS | {"num_attention_heads": [4, 8, 12]},
    "llama3.2-1b": DENSE,
    "mistral-7b": DENSE,
    "qwen2.5-32b-awq": DENSE,
    "llava-1.5-7b": DEPTHS | WIDTHS,
    "mixtral-8x7b": DENSE | {"n_routed_experts": [2, 6, 16], "num_experts_per_tok": [1, 2, 4]},
    "gpt-oss-120b": DENSE | {"n_routed_experts": [4, 32]},
    "deepseek-v3": DEEPSEEK | LATENT | {"first_k_dense_replace": [0, 1, 2, 3]},
    "deepseek-v3.2": DEEPSEEK | LATENT | {"index_n_heads": [16, 64]},
    "deepseek-v4-flash": WIDTHS | ROUTED | {"head_dim": [256, 512]},
    "qwen3-next-80b-a3b": DEPTHS | WIDTHS | ROUTED | {"scan.groups": [2, 16, 32]},
    "nemotron-3-nano-30b-a3b": WIDTHS | ROUTED | {"scan.heads": [16, 24, 64]},
}
TRAINING = {
    "zero": [0, 1, 2, 3],
    "framework": ["megatron", "torchtitan", "deepspeed", "other", "fsdp"],
    "precision": ["fp8", "fp16", "fp32"],
    "recompute": ["full", "attention", "modules", "per_op"],
    "attention": ["flash2", "flash3", "unfused"],
    "pp_balance": ["flops"],
    "pp_schedule": ["gpipe", "zbv", "dualpipe", "dualpipev"],
    "cp_kind": ["all_to_all", "all_gather"],
    "optimizer": ["muon"],
    "sequence_parallel": [False, True],
    "ep_overlap": [True],
    "routing": ["real"],
    "offload_optimizer": [True],
    "train_tokens": [1e9],
}
TUNING = {"lora_rank": [16], "freeze_layers": [2], "freeze": [["emb"]]}
SERVING = {
    "mode": ["static", "prefill", "decode"],
    "engine": ["vllm", "sglang", "trtllm"],
    "weights": ["fp8", "int4", "fp4", "int8"],
    "kv_cache": ["fp8"],
    "routing": ["real", "balanced"],
    "enable_microbatch": [True],
}
DEGREES = {"tp": [1, 2, 3, 4, 8], "pp": [1, 2, 4, 8], "ep": [1, 2, 8]}


def point_configs(configs, point):
    data = dict(zip(("model", "system", "task"), configs, strict=True))
    data |= {kind: point[kind] for kind in data if kind in point}
    data = {kind: read_config(kind, source)[0] for kind, source in data.items()}
    for key in sorted(point.keys() - data.keys(), key=len):
        kind, _, path = key.partition(".")
        if kind == "system":
            data[kind] = with_system_keys(data[kind], {path: point[key]})
        else:
            data[kind] = with_key(data[kind], path, point[key])
    return data


def points(over):
    for values in product(*over.values()):
        point = {}
        for key, value in zip(over, values, strict=True):
            point |= dict(zip(key, value, strict=True)) if isinstance(key, tuple) else {key: value}
        yield point


def without_idle_parts(table):
    """A batch may list a part of the step that only its illegal rows spend time on."""
    parts = table.filter(like="breakdown.")
    return table.drop(columns=[x for x in parts if not (parts[x] > 1e-12).any()])


def check(configs, over, monkeypatch, **keys):
    """Every row against the sweep that loops, and some against `simulate`. Returns the passes."""
    passes, figures = [], vectorize.figures
    with monkeypatch.context() as patch:
        patch.setattr(sweeping.SweepPlan, "warnings", lambda *_: [])
        patch.setattr(vectorize, "figures", lambda *x: passes.append(1) or figures(*x))
        table, count = pm.sweep(*configs, over, **keys), len(passes)
        patch.setattr(vectorize, "can_stack", lambda case: False)
        looped = pm.sweep(*configs, over, **keys)
    table, looped = map(without_idle_parts, (table, looped))
    pd.testing.assert_frame_equal(table, looped, check_like=True, rtol=1e-9, atol=1e-12)
    listed = list(points(over))
    for index, row in table.sample(frac=1, random_state=0).groupby("valid").head(2).iterrows():
        data = point_configs(configs, listed[index])
        if not row.valid:
            with pytest.raises(pm.ConfigError) as refusal:
                pm.simulate(**data)
            assert str(refusal.value).startswith(row.reason)
            continue
        result, others = (
            pm.simulate(**data),
            ("valid", "reason", "bottleneck", "cost_model", *listed[0]),
        )
        expected = {x: getattr(result, x) for x in table if "." not in x and x not in others}
        expected = {name: math.nan if x is None else x for name, x in expected.items()}
        found = row[list(expected)].to_dict()
        assert found == pytest.approx(expected, rel=1e-9, abs=1e-12, nan_ok=True)
    return count


def drawn(draw, choices, count):
    return {key: draw.choice(choices[key]) for key in draw.sample(sorted(choices), count)}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_stacks_equal_their_points(seed, monkeypatch):
    draw, name = random.Random(seed), list(LLMS)[seed % len(LLMS)]
    sizes, degrees, special = LLMS[name], dict(DEGREES), draw.random() < 0.5
    if (kind := seed // len(LLMS) % 3) == 2:
        task = {"type": "inference", "input_len": 700, "output_len": 50, "batch": 48}
        task |= drawn(draw, SERVING, 2) | ({"acceptance_rate": 0.7} if special else {})
        degrees |= {"dp": [1, 2], "speculative_tokens": [0, 2]} if special else {}
    else:
        task = TRAIN | drawn(draw, TRAINING, 3)
        task |= {"type": "finetune", **drawn(draw, TUNING, 2)} if kind and special else {}
        degrees |= {"vpp": [1, 2], "cp": [1, 2]}
    axes = [(f"model.{x}", draw.sample(sizes[x], 2)) for x in draw.sample(sorted(sizes), 2)]
    axes += [(f"task.{x}", values) for x, values in degrees.items()]
    axes.append(("system.gpu", draw.sample(GPUS, 2)))
    draw.shuffle(axes)
    check((name, SYSTEM, task), dict(axes), monkeypatch, breakdown=draw.random() < 0.25)


LAYOUTS = {"task.tp": [1, 2, 3], "task.pp": [1, 4]}
GPT = "gpt2", SYSTEM, TRAIN
SERVE = {"type": "inference", "input_len": 512, "output_len": 64, "batch": 32}
LAYERS, HIDDEN = "model.num_hidden_layers", "model.hidden_size"
SHEET = {"bf16_tflops": 500, "hbm_gib": 64, "hbm_gbytes_per_s": 2000, "scaleup_gbytes_per_s": 200}
MIXTRAL = {"model_type": "mixtral", "hidden_size": 1024, "intermediate_size": 2048}
MIXTRAL |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 32000}
DLRM, RANK = ("dlrm-dcnv2", "h100-8", {"global_batch": 4096}), "model.cross_rank"
LISTS = {"mlp_parallel": ["tp", "fsdp"], "mlp_parallel_degree": [2, 4]}
ONE_PASS = {
    "tables": (DLRM, {RANK: [128, 512], "system.gpu": GPUS[1:3], "task.global_batch": [8, 65536]}),
    "tables in host memory": (
        ("dlrm-dcnv2", {"gpu": "h100-sxm", "num_devices": 1}, DLRM[2]),
        {RANK: [128, 512, 2048], "system.gpu": GPUS[:3]},
    ),
    "strategy lists": ((*DLRM[:2], DLRM[2] | LISTS), {RANK: [128, 512]}),
    "HSTU": (
        ("hstu-ranking", "h100-8", "hstu-jagged"),
        {"model.layers": [2, 8], "model.heads": [2, 4], "system.gpu": GPUS[1:3]},
    ),
    "diffusion": (
        ("dit-xl-2", SYSTEM, {"global_batch": 96}),
        {"model.num_layers": [4, 8], "model.num_attention_heads": [8, 16], "task.tp": [1, 2]},
    ),
    "joint diffusion": (
        ("flux.1-dev", "h100-8", "flux-inference"),
        {"model.num_layers": [4, 8], "model.attention_head_dim": [64, 128]},
    ),
    "video": (
        ("wan2.2-t2v-a14b", "h100-8", "wan-inference"),
        {"model.num_layers": [4, 8], "model.ffn_dim": [4096, 8192]},
    ),
    "sizes and GPUs": (GPT, {LAYERS: [3, 7, 12], "system.gpu": GPUS[::2], HIDDEN: [768, 1536]}),
    "holes": (GPT, {HIDDEN: [768, 1000, 1280], "model.num_attention_heads": [4, 8, 12]}),
    "a diagonal": (GPT, {HIDDEN: [768, 770], "model.num_attention_heads": [12, 10]}),
    "zipped": (
        GPT,
        {
            (LAYERS, HIDDEN, "task.global_batch", "system.num_devices"): [
                (4, 384, 48, 8),
                (6, 770, 48, 8),
                (9, 768, 96, 16),
                (30, 1536, 192, 96),
            ],
            ("system.gpu", "system.nic_gbps_per_gpu"): [("h100-sxm", 100), ("b200", 800)],
        },
    ),
    "whole models": (GPT, {"model": ["llama2-7b", "llama2-70b", "llama3-8b", "llama3-405b"]}),
    "whole systems": (GPT, {"system": ["a100-1024", "h100-512"], "task.global_batch": [1024]}),
    "datasheets": (
        GPT,
        {
            "system.gpu": [SHEET, SHEET | {"architecture": "hopper", "sm_count": 90}],
            "system.gpu.hbm_gib": [1, 80],
        },
    ),
    "Hugging Face's keys": (
        (MIXTRAL, SYSTEM, TRAIN | {"ep": 2}),
        {
            "model.num_local_experts": [3, 4, 16],
            LAYERS: [4, 6],
            "model.num_experts_per_tok": [1, 3],
        },
    ),
    "served": (("llama3-8b", SYSTEM, SERVE), {LAYERS: [2, 5, 32], "system.gpu": GPUS[:3]}),
    "ViT": (("vit-b16", SYSTEM, {"global_batch": 96}), {"model": ["vit-b16", "vit-l16"]}),
    "encoder": (("bert-base", SYSTEM, {"global_batch": 96}), {LAYERS: [3, 9], HIDDEN: [384, 768]}),
    "T5": (("t5-v1.1-xxl", SYSTEM, {"global_batch": 96}), {HIDDEN: [512, 4096]}),
}


@pytest.mark.parametrize("name", ONE_PASS)
def test_one_structure_takes_one_pass(name, monkeypatch):
    configs, over = ONE_PASS[name]
    assert check(configs, over | LAYOUTS, monkeypatch) == 1


@pytest.mark.parametrize(
    ("model", "system", "task"),
    [
        ("gpt2", {"prices": "illustrative"}, TRAIN | {"precision": "fp8"}),
        ("gpt2", {"gpus_per_node": 8}, TRAIN | {"framework": "other", "attention": "flash3"}),
        ("mixtral-8x7b", {"gpus_per_node": 8}, TRAIN | {"ep": 2, "zero": 1}),
        ("llama3.2-1b", {}, SERVE | {"weights": "fp8"}),
    ],
)
def test_gpus_of_any_kind(model, system, task, monkeypatch):
    gpus = sorted(random.Random(str(task)).sample(sorted(catalogue()), 10) + GPUS[:2])
    configs = model, {"gpu": "h100-sxm", "num_devices": 16, **system}, task
    check(configs, {"system.gpu": gpus, "task.tp": [2, 8]}, monkeypatch)


@dataclass(frozen=True)
class Halved(Part):
    width: int


@pm.extend.lower.register
def _halved(part: Halved, context) -> pm.extend.LoweredPart:
    return pm.extend.LoweredPart(output_bytes=context.tokens * int(part.width / 2))


def test_a_users_part_gets_plain_numbers():
    def halving(width):
        body = Block("body", (Layer("mlp", width, width, (Halved(width),)),), 4, depth=1)
        words, logits = embedding(100, width), head(width, 100, None)
        return Model((Block("emb", (words,)), body, Block("head", (logits,))), {"seq_len": 128})

    models = [halving(64), halving(128)]
    table = pm.sweep(None, SYSTEM, TRAIN, {"model": models})
    expected = [pm.simulate(model, SYSTEM, TRAIN).step_time_s for model in models]
    assert table.step_time_s.tolist() == pytest.approx(expected, rel=1e-9)


APART = {
    "tables of two widths": (DLRM, {"model.embedding_dim": [64, 128], RANK: [256, 512]}),
    "a word table under mp": (
        ("gpt2", SYSTEM, TRAIN | {"emb_parallel": ["mp"], "emb_parallel_degree": [32]}),
        {HIDDEN: [384, 768]},
    ),
    "given split": (
        ("gpt2", SYSTEM, TRAIN | {"pp": 2, "pp_layers": [5, 7], "pp_balance": "flops"}),
        {LAYERS: [11, 12], HIDDEN: [384, 768]},
    ),
    "errors that name a member": (
        ("gpt2", SYSTEM, TRAIN | {"type": "finetune", "freeze_layers": 5, "precision": "fp8"}),
        {LAYERS: [3, 4, 8], "system.gpu": ["a100-sxm-40gb", *GPUS[:3]]},
    ),
    "longest requests": (
        ("llama3-8b", SYSTEM, SERVE | {"mode": "decode", "length_spread": 0.9}),
        {"model.max_position_embeddings": [600, 8192], LAYERS: [4, 8]},
    ),
    "zipped, and refused": (
        ("gpt2", SYSTEM, TRAIN | {"precision": "fp8"}),
        {(LAYERS, "system.gpu"): list(zip([2, 3, 4, 5, 6, 7], GPUS[:3] * 2, strict=True))},
    ),
    "a refused task beside holes": (
        GPT,
        {HIDDEN: [768, 1000], "model.num_attention_heads": [8, 12], "task.tp": [0, 2]},
    ),
}


@pytest.mark.parametrize("name", APART)
def test_what_cannot_share_a_pass(name, monkeypatch):
    check(*APART[name], monkeypatch)


def test_a_block_of_one_row(monkeypatch):
    monkeypatch.setattr(batch, "BATCH_ROWS", 1)
    check(GPT, {HIDDEN: [768, 1536], "system.gpu": GPUS[:2], "task.pp": [1, 2]}, monkeypatch)


def test_constants_and_peaks_vary_beside_gpus():
    over = {
        "system.gpu": GPUS[:2],
        "calibration.gemm_efficiency.hopper": [0.5, 0.7],
        "system.gpu.peak_scale": [1, 2],
    }
    unpriced, priced = (pm.sweep(*GPT, over | {"system.gpu": [gpu]}) for gpu in GPUS[:2])
    each = pd.concat([unpriced, priced])[priced.columns]
    pd.testing.assert_frame_equal(pm.sweep(*GPT, over), each.reset_index(drop=True), rtol=1e-9)


def test_constants_vary_beside_a_recommenders_sizes():
    over = {RANK: [128, 512], "calibration.gemm_efficiency.hopper": [0.5, 0.7]}
    each = pd.concat(pm.sweep(*DLRM, over | {RANK: [rank]}) for rank in over[RANK])
    pd.testing.assert_frame_equal(pm.sweep(*DLRM, over), each.reset_index(drop=True), rtol=1e-9)


def test_chunks_load_each_model_once_and_keep_the_order(monkeypatch, tmp_path):
    over = {"task.tp": [1, 2, 5], "task.zero": [0, 1], LAYERS: [2, 3, 4, 5, 6], "task.pp": [1, 2]}
    whole, loaded = pm.sweep(*GPT, over), []
    monkeypatch.setattr(sweeping, "CHUNK_POINTS", 13)
    monkeypatch.setattr(parquet, "_FEWEST_ROWS", 1)
    with ThreadPoolExecutor(1) as pool:
        pd.testing.assert_frame_equal(pm.sweep(*GPT, over, executor=pool), whole, rtol=1e-9)
    pm.sweep_to_file(*GPT, over, tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), whole, rtol=1e-9)
    plan = sweeping.plan_sweep(GPT, over | {"task.zero": [1]}, None, 0.1, None, None, False)
    assert len(plan.chunks) == 3
    monkeypatch.setitem(space.LOADERS, "model", lambda x: loaded.append(1) or pm.load_model(x))
    plan.whole(None)
    assert len(loaded) == 5


def test_a_two_way_pipeline_of_one_replica_is_alike_beside_other_rows():
    model = {**pm.load_model("mixtral-8x7b").config, "num_hidden_layers": 8}
    system = {"gpu": "h200-sxm", "num_devices": 32}
    task = {"global_batch": 96, "seq_len": 1024, "pp_schedule": "dualpipe", "tp": 4, "pp": 8}
    task |= {"sequence_parallel": True}
    table = pm.sweep(model, system, task, {"task.tp": [4, 1]})
    assert table.valid.all()
    alone = pm.simulate(model, system, task)
    assert table.step_time_s[0] == pytest.approx(alone.step_time_s, rel=1e-9)
