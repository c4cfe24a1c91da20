from dataclasses import replace

import numpy as np
import pytest

from perfmodel.config import with_arrays
from perfmodel.constants import priors, shipped, unfitted
from perfmodel.costs.kernels import attention_s, gemm_s, lookup_s, matmul_s, memory_pass_s
from perfmodel.operations import DTYPE_BYTES, Attention, Gemm, Lookup, MemoryPass
from perfmodel.systems.accelerators import Accelerator, catalogue

H100, A100 = Accelerator(base="h100-sxm"), Accelerator(base="a100-sxm-80gb")
# 1e14 FLOP/s, 1e12 bytes/s; and 2 x 128 x 256 = 256 squared outputs to a wave.
TOY = Accelerator(bf16_tflops=100, fp8_tflops=200, hbm_gib=80, hbm_gbytes_per_s=1000, sm_count=2)
GPUS = [TOY, *(Accelerator(base=name) for name in catalogue())]
PRICE = {Gemm: gemm_s, Attention: attention_s, MemoryPass: memory_pass_s, Lookup: lookup_s}
SIZES = {
    Gemm: ("m", "n", "k", "count"),
    Attention: ("batch", "queries", "keys", "heads", "kv_heads"),
    MemoryPass: ("size_bytes",),
    Lookup: ("size_bytes", "other_bytes", "distinct"),
}


def ideal(**changes):
    """Constants with every efficiency at 1 and every overhead at 0, but for `changes`."""
    names = [name for name, prior in priors().items() if prior.set == "kernels"]
    values = {name: float("efficiency" in name or "factor" in name) for name in names}
    values |= {name: changes[stem] for name in names if (stem := name.split(".")[0]) in changes}
    return unfitted().updated(values)


def attention(phase="prefill", kernel="flash3", **changes):
    sizes = {"batch": 1, "queries": 1 if phase == "decode" else 1024, "keys": 1024}
    shape = {"heads": 8, "kv_heads": 2, "qk_dim": 128, "v_dim": 128, "causal": True}
    return Attention("attention", phase, kernel, **sizes | shape | changes)


def samples(gpu, rows=200):
    """Operations of every variety that `gpu` can run, with seeded sizes over many decades."""
    rng = np.random.default_rng(0)

    def size(most):
        return np.round(np.exp(rng.uniform(0, np.log(most), rows)))

    for dtype in filter(gpu.supports, DTYPE_BYTES):
        yield Gemm("g", size(1e5), size(1e5), size(1e5), dtype)
    for weights in ("int4", "nf4", "fp4", "int8", "fp8"):
        yield Gemm("g", size(1e5), size(1e5), size(1e5), "bf16", weights)
    for role in ("expert", "scores", "convolution"):
        yield Gemm("g", size(1e4) / 3, 8 * size(1e3), 8 * size(1e3), "bf16", None, size(256), role)
    for window in (None, 1000):
        queries, kv_heads = size(1e4), size(8)
        sizes = {"batch": size(256), "keys": 2 * queries + size(1e5), "window": window}
        sizes |= {"heads": kv_heads * size(16), "kv_heads": kv_heads}
        for kernel in ("flash1", "flash2", "flash3"):
            yield attention("prefill", kernel, queries=queries, **sizes)
            yield attention("backward", kernel, queries=queries, causal=False, **sizes)
        yield attention("decode", kv_dtype="fp8", **sizes)
        yield attention("decode", qk_dim=576, v_dim=512, latent=True, **sizes)
    for kind in ("elementwise", "softmax", "cast", "permute", "optimizer"):
        yield MemoryPass("pass", size(1e10), kind)
    for update in (False, True):
        yield Lookup("rows", size(1e10), size(1e8), 256, update, rng.uniform(0, 0.5, rows))


def time_s(op, gpu=H100):
    return PRICE[type(op)](op, gpu, shipped())


def test_gemm_by_hand():
    constants = ideal(
        kernel_floor_s=2e-6,
        gemm_efficiency=0.8,
        hbm_efficiency=0.5,
        gemm_wave_loss=0.5,
        gemm_epilogue_share=0.25,
        gemm_step_s=1e-9,
        gemm_split_depth=1000,
    )
    # 1e6 outputs, and 0.5 x 256 x 1000 wasted: 2 x 2000 x 1.128e6 / 8e13 = 56.4 us.
    # A quarter of writing 2 MB is 0.5 us, and 1000 steps take 1 us. Moving 10 MB takes 20 us.
    expected_us = 2 + np.hypot(56.4 + 0.5 + 1, 20)
    op = Gemm("g", 1000, 1000, 2000, "bf16")
    assert gemm_s(op, TOY, constants) == pytest.approx(expected_us * 1e-6)


def test_fp8_casts_its_input_in_a_kernel_of_its_own():
    op, constants = Gemm("g", 1000, 64, 2000, "fp8"), ideal(kernel_floor_s=2e-6)
    cast_s = gemm_s(op, TOY, constants) - matmul_s(op, TOY, constants)
    assert cast_s == pytest.approx(2e-6 + 6e-6)  # reads 4 MB and writes 2 MB


def test_each_expert_pads_its_rows_and_reads_its_weights():
    op = Gemm("g", 10, 1000, 1000, "bf16", count=2.5, role="expert")
    # 2.5 x (10 + 90) rows are 5 us; 5 MB of weights and 0.1 MB of activations are 5.1 us.
    constants = ideal(expert_padding_rows=90, expert_floor_s=1e-6)
    assert gemm_s(op, TOY, constants) == pytest.approx((1 + np.hypot(5, 5.1)) * 1e-6)


def test_prefill_by_hand():
    # 8 heads x 1024 x (512 + 88) scores, and a tail of 1 x 2 x 128 x 1024, at 512 FLOPs each.
    compute_s = (8 * 1024 * 600 + 262144) * 512 / 1e14
    memory_s = 1024 * (8 + 2) * 256 * 2 / 1e12
    constants = ideal(
        attention_overhead_keys=60, attention_diagonal_keys=28, attention_tail_waves=1
    )
    assert attention_s(attention(), TOY, constants) == pytest.approx(np.hypot(compute_s, memory_s))


def test_backward_runs_five_matmuls_for_forwards_two():
    long = {"queries": 65536, "keys": 65536}
    forward, backward = (attention(phase, **long) for phase in ("prefill", "backward"))
    ratio = attention_s(backward, TOY, ideal()) / attention_s(forward, TOY, ideal())
    assert ratio == pytest.approx(2.5, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "cache_bytes"),
    [
        ({}, 1024 * 2 * 256 * 2),
        ({"kv_dtype": "fp8"}, 1024 * 2 * 256),
        ({"window": 128}, 128 * 2 * 256 * 2),
        ({"latent": True, "qk_dim": 576, "v_dim": 512, "kv_heads": 1}, 1024 * 576 * 2),
    ],
)
def test_decode_reads_the_cache_once(changes, cache_bytes):
    op = attention("decode", heads=2, **changes)
    assert attention_s(op, TOY, ideal()) == pytest.approx(cache_bytes / 1e12, rel=2e-3)


def test_memory_pass_by_hand():
    constants = ideal(kernel_floor_s=2e-6, pass_efficiency=0.8)
    assert memory_pass_s(MemoryPass("p", 8e6, kernels=3), TOY, constants) == pytest.approx(16e-6)


def test_lookup_by_hand():
    constants = ideal(lookup_row_overhead_bytes=64, lookup_repeat_cost=0.2)
    gather = Lookup("rows", 1e9, 1e8, row_bytes=128, distinct=0.5)
    # Rows cost 1.5 times their size. Half move once (twice in an update); half cost a fifth.
    assert lookup_s(gather, TOY, constants) == pytest.approx((1.5 * 0.6 + 0.1) * 1e-3)
    update = replace(gather, update=True)
    assert lookup_s(update, TOY, constants) == pytest.approx((1.5 * 1.1 + 0.1) * 1e-3)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_nothing_beats_the_roofline(gpu):
    for op in samples(gpu):
        if isinstance(op, Gemm):
            least_bytes = op.count * op.n * op.k * DTYPE_BYTES[op.weight_dtype or op.dtype]
        elif isinstance(op, Attention):
            least_bytes = op.batch * op.context * op.kv_heads * op.qk_dim * DTYPE_BYTES[op.kv_dtype]
        else:
            least_bytes = op.size_bytes * getattr(op, "distinct", 1)
        assert np.all(time_s(op, gpu) > least_bytes / gpu.memory_bytes_per_s)
        if isinstance(op, Gemm | Attention):
            assert np.all(time_s(op, gpu) > op.flops / gpu.peak_flops(op.dtype))


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_more_work_is_never_quicker(gpu):
    for op in samples(gpu):
        for name in SIZES[type(op)]:
            # Whole factors keep an aligned head dimension aligned.
            factor = 2 if getattr(op, "role", "") == "scores" else 1.01
            more = replace(op, **{name: getattr(op, name) * factor})
            assert np.all(time_s(more, gpu) >= time_s(op, gpu)), (op.name, name)


@pytest.mark.parametrize("key", ["bf16_tflops", "fp8_tflops", "hbm_gbytes_per_s"])
def test_a_slower_datasheet_is_never_quicker(key):
    slower = with_arrays(H100, {key: getattr(H100, key) * np.array([[1], [0.9], [0.1]])})
    for op in samples(H100):
        assert np.all(np.diff(np.broadcast_to(time_s(op, slower), (3, 200)), axis=0) >= 0)


def test_large_kernels_scale_with_the_datasheet():
    double = Accelerator(base="h100-sxm", bf16_tflops=2 * 989, hbm_gbytes_per_s=2 * 3350)
    for op in (
        Gemm("g", 16384, 16384, 16384, "bf16"),
        attention(queries=65536, keys=65536),
        attention("decode", batch=1024, keys=16384),
    ):
        assert time_s(op) / time_s(op, double) == pytest.approx(2, rel=0.01)


def test_an_absent_operation_is_free_and_a_batch_matches_plain_numbers():
    for op in samples(H100, rows=3):
        names = SIZES[type(op)]
        plain = replace(op, **{name: float(np.ravel(getattr(op, name))[0]) for name in names})
        assert type(time_s(plain)) is float
        assert time_s(plain) == pytest.approx(time_s(op)[0])
        zeros = [names[:2]] if isinstance(op, Lookup) else [[name] for name in names[:4]]
        for absent in zeros:
            assert time_s(replace(plain, **dict.fromkeys(absent, 0))) == 0
            assert not np.any(time_s(replace(op, **dict.fromkeys(absent, np.zeros(3)))))


def test_four_bit_weights_speed_decode_and_slow_prefill():
    def ratio(m, weights):
        op = Gemm("g", m, 16384, 8192, "bf16")
        return time_s(replace(op, weight_dtype=weights)) / time_s(op)

    assert 0.27 < ratio(1, "int4") < 0.5
    assert 1 < ratio(8192, "int4") < 1.5
    assert 1 < ratio(8192, "nf4") < 1.1  # expanded once, however many rows follow


def test_only_a_misaligned_head_dimension_is_slow():
    def scores_s(length, head_dim):
        return time_s(Gemm("g", length, length, head_dim, "fp16", count=64, role="scores"), A100)

    assert scores_s(2048, 108) > 4 * scores_s(2048, 112)
    assert scores_s(197, 64) < scores_s(200, 64)


def test_newer_attention_kernels_are_quicker_where_they_exist():
    ops = [attention(kernel=f"flash{n}", queries=8192, keys=8192, heads=32) for n in (1, 2, 3)]
    assert time_s(ops[0]) > time_s(ops[1]) > time_s(ops[2])
    assert time_s(ops[0], A100) > time_s(ops[1], A100) == time_s(ops[2], A100)


def test_few_heads_or_sequences_leave_the_gpu_idle():
    few, many = (attention(queries=4096, keys=4096, heads=heads) for heads in (2, 64))
    assert time_s(few) > 2 * time_s(many) / 32
    one, several = attention("decode", keys=65536), attention("decode", keys=4096, batch=16)
    assert time_s(one) > 1.1 * time_s(several)
