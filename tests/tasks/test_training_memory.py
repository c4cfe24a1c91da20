"""Training memory against what frameworks document and what published runs held."""

import pytest

from perfmodel import simulate

GIB = 2**30
LLAMA = {"global_batch": 64, "micro_batch": 1, "seq_len": 4096}


def run(model="llama3-8b", gpu="h100-sxm", gpus=8, **task):
    return simulate(model, {"gpu": gpu, "num_gpus": gpus}, LLAMA | task)


def cache_gib(result):
    return (result.reserved_bytes - result.allocated_bytes) / GIB


def test_a_dense_models_cache_stops_growing_with_its_activations():
    """torchtitan's runs of Llama 3 reserve under 10 GiB beyond their tensors, at any length."""
    short, long = (run(gpu="b200", zero=3, seq_len=n) for n in (8192, 16384))
    assert long.allocated_bytes > 1.5 * short.allocated_bytes
    assert cache_gib(long) == pytest.approx(cache_gib(short))


def test_xla_has_no_cache_and_fits_a_published_recipe():
    """tpu-recipes trains Llama 3.1 405B on 512 Trillium chips, a sequence of 8192 on each."""
    task = {"framework": "maxtext", "zero": 3, "recompute": "full", "seq_len": 8192}
    result = run("llama3-405b", "tpu-v6e", 512, global_batch=512, offload_activations=True, **task)
    assert result.fits
    assert cache_gib(result) == 0


def test_deepspeeds_bf16_optimizer_shards_its_state_without_zero():
    plain, sharded = (run(framework="deepspeed", tp=2, zero=stage) for stage in (0, 1))
    assert plain.allocated_bytes == pytest.approx(sharded.allocated_bytes)


def test_fp16_gradients_are_widened_only_for_the_update():
    """Megatron's guide gives 20 bytes a parameter, four of them after the activations have gone."""
    task = {"precision": "fp16", "grad_dtype": "bf16", "zero": 0, "tp": 8}
    idle, busy = (run(seq_len=n, **task) for n in (128, 16384))
    params = 8.03e9 / 8
    assert idle.allocated_bytes == pytest.approx(20 * params, rel=0.02)
    assert busy.memory_bytes["optimizer"] == pytest.approx(12 * params, rel=0.02)


@pytest.mark.parametrize(("room", "said"), [(1.01, True), (0.99, False)])
def test_the_warning_says_when_only_the_reserve_rules_a_job_out(room, said):
    hbm_gib = room * run(tp=2).allocated_bytes / GIB
    result = run(gpu={"base": "h100-sxm", "hbm_gib": hbm_gib}, tp=2)
    assert not result.fits
    assert ("only the estimated reserve" in result.warnings[0]) == said
