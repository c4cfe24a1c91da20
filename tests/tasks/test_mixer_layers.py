"""Scans, short convolutions, and chunked, sparse and compressed attention, from layer to result."""

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.errors import ConfigError
from perfmodel.extend import Attention, Collective, CostModel, Gemm, Lookup
from perfmodel.frameworks.conventions import conventions
from perfmodel.lowering.data_parallel import CommPolicy
from perfmodel.lowering.exchanges import Exchanges
from perfmodel.lowering.layer import lower_layer
from perfmodel.lowering.options import (
    Batch,
    Format,
    Gradients,
    Kernels,
    Options,
    Precision,
    Recomputation,
    Sequences,
)
from perfmodel.models import Block, Model, layers, load_model, mixers, register_model, registry
from perfmodel.models.parts import Indexer, Lengths, Scan
from perfmodel.operations import Axis, Group
from perfmodel.parallel.layout import Layout, Plan
from perfmodel.program import operations
from perfmodel.systems.cluster import load_system

H = 1024
MLA = layers.latent_attention(H, 16, q_rank=256, kv_rank=512, nope_dim=128, rope_dim=64, v_dim=128)


def compressed(pooling):
    sizes = {"dim": 512, "rope_dim": 64, "q_rank": 256, "o_groups": 8, "o_rank": 128}
    return mixers.compressed_attention(H, 16, window=128, pooling=pooling, **sizes)


def picked(layer, indexer):
    return mixers.sparse(layer, indexer.top_k, mixers.indexing(H, 256, indexer, True))


LAYERS = {
    "mamba2": mixers.recurrent(H, Scan("decay", 32, 2, 128, 64, 128, params=96), 4),
    "mamba": mixers.recurrent(H, Scan("selective", 2048, 1, 16, 1), 4, step_rank=64),
    "gdn": mixers.recurrent(H, Scan("delta", 16, 4, 128, 128, state_dtype="fp32"), 4),
    "kda": mixers.recurrent(H, Scan("channel_delta", 8, 8, 128, 128), 4),
    "lightning": mixers.recurrent(H, Scan("decay", 8, 8, 128, 128, 256), 0),
    "conv": mixers.gated_convolution(H, 3),
    "chunked": layers.attention(H, 8, window=1024, chunked=True),
    "dsa": picked(MLA, Indexer(8, 128, 512)),
    "blocks": picked(layers.attention(H, 8, kv_heads=2), Indexer(4, 128, 512)),
    "csa": picked(compressed(4), Indexer(8, 128, 256, 4)),
    "hca": compressed(128),
    "window": compressed(0),
}
every_layer = pytest.mark.parametrize("name", LAYERS)
TRAIN = {"global_batch": 8, "micro_batch": 1, "seq_len": 4096, "framework": "megatron"}


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(registry.TYPES, "entries", dict(registry.TYPES.entries))

    @register_model("Mixer")
    def build(config: dict) -> Model:
        pair = LAYERS[config["layer"]], layers.mlp(H, 4 * H)
        body = tuple(layers.residual(each, layers.norm(H)) for each in pair)
        blocks = (
            Block("emb", (layers.embedding(8192, H),), group="emb"),
            Block("transformer", body, repeat=4, depth=1),
            Block("head", (layers.head(H, 8192, layers.norm(H)),), group="emb"),
        )
        return Model(blocks, sample={"seq_len": 4096})

    return lambda name: load_model({"type": "Mixer", "layer": name})


def lowered(name, *sequences, tp=1, cp=1, framework="other", cp_kind="ring", recompute="none"):
    sequences = sequences or (Sequences(1, 4096, 4096),)
    plan = Plan(1, tp=Group((Axis(tp, 1),), 8), cp=Group((Axis(cp, tp),), 8))
    rules = conventions(framework, None, "framework")
    policy = CommPolicy(Model(()), load_system("h100-8"), rules, Layout({}, plan, 8, 1), 2.0)
    precision, kernels = Precision(Format("bf16", "bf16"), "bf16"), Kernels("flash3", "fused")
    exchanges = Exchanges(2.0, rules.sharding, cp_kind)
    options = Options(policy, precision, kernels, exchanges, Recomputation(recompute))
    batch = Batch(sum(each.batch * each.queries for each in sequences) / cp, sequences)
    return lower_layer(LAYERS[name], plan, options, Gradients(True, True), batch)


def ops(steps):
    return {step.op.name: step.op for step in operations(steps)}


def flops(steps):
    return sum(x.op.flops * x.times for x in operations(steps) if not isinstance(x.op, Collective))


@pytest.mark.parametrize("name", ["mamba2", "gdn", "kda", "lightning", "chunked", "csa", "hca"])
@pytest.mark.parametrize("cp", [1, 2])
def test_the_operations_have_the_parts_flops(name, cp):
    parts = [part for part in LAYERS[name].parts if type(part).__name__ != "ShortConv"]
    each = sum(part.flops(Lengths(4096, 4096)) for part in parts)
    assert flops(lowered(name, cp=cp).forward) == pytest.approx(4096 * each / cp)


@every_layer
def test_one_rank_holds_every_parameter(name):
    weights = lowered(name).dense
    assert weights.params == LAYERS[name].count_params(1) == weights.stored_bytes / 2


def test_ranks_past_a_scans_groups_hold_copies_of_them():
    layer = lowered("mamba2", tp=4)
    # 8 heads of 64 and one group of 128: x, z, B, C and dt; the convolution; A, D, dt; the norm.
    assert layer.dense.params == H * (2 * 512 + 256 + 8) + 768 * 5 + 24 + 64 + 512 * H
    assert (ops(layer.forward)["scan"].heads, ops(layer.forward)["scan"].groups) == (8, 1)


def test_decode_moves_the_state_and_keeps_one_for_each_draft():
    state, token = 16 * 128 * 128 * 4, 2 * (4 + 16) * 128 * 2
    for queries, context in (1, 100), (1, 100_000), (3, 100):
        scan = ops(lowered("gdn", Sequences(5, queries, context, "decode")).forward)["scan"]
        assert scan.moved_bytes == 5 * ((1 + queries) * state + queries * token)


def test_a_mixed_step_runs_a_kernel_for_each_phase():
    mixed = Sequences(1, 512, 512), Sequences(8, 1, 4096, "decode")
    assert {"scan prefill", "scan decode"} <= set(ops(lowered("gdn", *mixed).forward))
    found = ops(lowered("dsa", *mixed).forward)
    assert found["sparse attention decode"].context == 512
    assert found["indexer decode"].context == 4095.5


def test_mamba_sums_its_steps_and_keys_in_the_middle_of_the_layer():
    layer = lowered("mamba", tp=2)
    for steps in layer.forward, layer.backward:
        assert ops(steps)["x output"].size_bytes == 4096 * (64 + 2 * 16) * 2
    assert "x output" not in ops(lowered("mamba").forward)


@pytest.mark.parametrize("kind", ["ring", "all_gather", "all_to_all"])
def test_context_parallelism_ignores_its_kind(kind):
    found = ops(lowered("gdn", cp=2, cp_kind=kind).forward)
    assert (found["scan"].heads, found["scan"].queries) == (8, 4096)
    assert found["qkv by heads"].size_bytes == 2048 * (24 * 128 + 16) * 2
    found = ops(lowered("conv", cp=2, cp_kind=kind).forward)
    assert [x.size_bytes for x in found.values() if isinstance(x, Collective)] == [2 * H * 2]
    steps = operations(lowered("dsa", cp=2, cp_kind=kind).forward)
    sent = [(x.op.kind, x.op.size_bytes) for x in steps if isinstance(x.op, Collective)]
    assert sent == [("all_gather", 4096 * 128 * 2), ("all_gather", 4096 * 576 * 2)]


def test_sparse_mla_is_absorbed_in_prefill_and_its_indexer_is_replicated():
    found = ops(lowered("dsa", tp=4).forward)
    assert found["sparse attention"].flops == 4096 * 2 * 4 * (576 + 512) * (512 - 512**2 / 8192)
    assert found["indexer"].flops == 4096 * 2 * 8 * 128 * 2048


def test_one_kv_head_is_not_gathered_again():
    assert "qkv regather" not in ops(lowered("hca", tp=4, framework="megatron").forward)


def test_a_chunk_is_a_sequence_of_its_own():
    op = ops(lowered("chunked").forward)["attention"]
    assert (op.batch, op.queries, op.keys) == (4, 1024, 1024)
    op = ops(lowered("chunked", Sequences(1, 1, 5000, "decode")).forward)["attention"]
    assert op.keys == 513


def test_what_a_scan_saves_and_repeats():
    # The input; the convolution's; x, B, C and dt; the gate's two; the output matrix's.
    saved = 4096 * 2 * (H + 2560 + (2560 + 32) + 2 * 2048 + 2048)
    for policy in "none", "attention":
        layer = lowered("mamba2", recompute=policy)
        assert layer.saved_bytes == saved
        assert "scan" not in ops(layer.backward)
    layer = lowered("mamba2", recompute="full")
    assert layer.saved_bytes == 4096 * 2 * H
    assert {"scan", "short conv", "scan backward"} <= set(ops(layer.backward))


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("mamba2", {"tp": 4}, "32 heads and 2 groups of scan heads; megatron can run tp 1 or 2"),
        ("gdn", {"tp": 2, "cp": 4}, "key heads of a scan: 2 x 4 does not divide 4.*use cp 2"),
    ],
)
def test_a_rule_gives_a_way_out(model, name, keys, message):
    with pytest.raises(ConfigError, match=message):
        pm.simulate(model(name), "h100-8", TRAIN | keys)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("mamba2", {"type": "inference", "batch": 4, "engine": "vllm", "tp": 8}),
        ("mamba", TRAIN | {"tp": 8}),
        ("hca", TRAIN | {"tp": 8, "framework": "torchtitan"}),
        ("hca", TRAIN | {"tp": 2, "attention": "unfused"}),
    ],
)
def test_legal_layouts(model, name, task):
    assert pm.simulate(model(name), "h100-8", task).step_time_s > 0


@every_layer
@pytest.mark.parametrize(
    ("task", "axes"),
    [
        (TRAIN, {"tp": [1, 2], "cp": [1, 2], "seq_len": [256, 8192]}),
        (
            {"type": "inference", "batch": 16, "acceptance_rate": 0.8},
            {"tp": [1, 2], "speculative_tokens": [1, 3], "input_len": [100, 20_000]},
        ),
    ],
    ids=["training", "serving"],
)
def test_a_sweep_agrees_with_single_runs(model, name, task, axes):
    built = model(name)
    table = pm.sweep(built, "h100-8", task, {f"task.{key}": x for key, x in axes.items()})
    assert len(table) == 8
    for row in table.to_dict("records"):
        alone = pm.simulate(built, "h100-8", task | {key: row[f"task.{key}"] for key in axes})
        assert row["step_time_s"] == pytest.approx(alone.step_time_s)


@pytest.mark.parametrize("name", ["mamba", "gdn", "csa"])
def test_a_search_finds_the_best_of_a_sweep(model, name):
    task = TRAIN | {"pp": 1, "zero": 1, "global_batch": 2}
    table = pm.sweep(
        model(name), "h100-8", task, {"task.tp": [1, 2, 4, 8], "task.cp": [1, 2, 4, 8]}
    )
    best = pm.search(model(name), "h100-8", task, top=1)
    assert best["step_time_s"].iloc[0] <= np.nanmin(table["step_time_s"]) * (1 + 1e-9)


class FourKinds(CostModel):
    """It knows GEMMs, attention, lookups and memory passes."""

    def kernel_s(self, op):
        if isinstance(op, Gemm | Attention):
            return op.flops / 5e14
        return (op.moved_bytes if isinstance(op, Lookup) else op.size_bytes) / 2e12


@every_layer
def test_reports_and_other_cost_models_take_the_new_kernels(model, name):
    for cost_model in None, "madmax", FourKinds():
        result = pm.simulate(model(name), "h100-8", {"global_batch": 8}, cost_model=cost_model)
        assert result.step_time_s > 0
        assert list(result.timeline.spans())
        assert len(result.operations)
