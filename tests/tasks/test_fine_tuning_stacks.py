"""The Hugging Face stack, optimizers and the second memory tier, against sums and measurements."""

import pytest

import perfmodel as pm

GIB = 2**30
PARAMS = 8_030_261_248  # of Llama 3 8B
JOB = {"type": "finetune", "framework": "hf", "seq_len": 2048, "global_batch": 8, "micro_batch": 1}


def run(system="h100-8", model="llama3-8b", **keys):
    return pm.simulate(model, system, JOB | keys)


def node(**keys):
    return {"gpu": "h100-sxm", "num_devices": 8, **keys}


@pytest.mark.parametrize(
    ("model", "micro_batch", "published_gib"),
    [("llama2-7b", 2, 12.74), ("llama3-8b", 2, 16.21), ("mistral-7b", 2, 13.31)],
)
def test_qlora_takes_the_memory_that_litgpt_published(model, micro_batch, published_gib):
    keys = {"seq_len": 512, "lora_rank": 32, "lora_targets": ["q", "v"], "quantize": "nf4"}
    result = run("a10", model, micro_batch=micro_batch, master_weights=False, year=2024, **keys)
    assert result.allocated_bytes / GIB == pytest.approx(published_gib, rel=0.12)


def test_a_fused_loss_frees_twelve_bytes_a_logit():
    plain, fused = (run(seq_len=16384, zero=3, fused_loss=x).memory_bytes for x in (False, True))
    assert plain["logits"] == pytest.approx(12 * 16384 * 128256)
    assert fused["logits"] < plain["logits"] / 16


def test_8_bit_adam_saves_six_bytes_a_parameter():
    adam, small = (run(optimizer=x).memory_bytes["optimizer"] for x in ("adam", "adam8bit"))
    assert (adam - small) / PARAMS == pytest.approx(6, rel=0.01)


def test_muon_keeps_one_state_for_the_layers_and_takes_longer():
    adam, muon = (run(optimizer=x) for x in ("adam", "muon"))
    saved = adam.memory_bytes["optimizer"] - muon.memory_bytes["optimizer"]
    assert saved == pytest.approx(4 * (PARAMS - 2 * 128256 * 4096), rel=0.01)
    assert muon.step_time_s > adam.step_time_s


def test_a_lone_gpu_has_no_nccl_buffers():
    keys = {"lora_rank": 8, "seq_len": 128}
    assert (
        run("h100-sxm", **keys).memory_bytes["runtime"] < GIB < run(**keys).memory_bytes["runtime"]
    )


def test_a_short_micro_batch_waits_for_the_host():
    short, longer = (run("h100-sxm", lora_rank=8, seq_len=n) for n in (32, 128))
    assert short.step_time_s == pytest.approx(longer.step_time_s, rel=0.05)
    assert "host" in short.bottleneck


def test_an_offloaded_optimizer_holds_sixteen_bytes_a_parameter_on_the_host():
    result = run(zero=2, offload_optimizer=True)
    assert result.memory_bytes["optimizer"] == 0
    assert result.host_memory_bytes == pytest.approx(16 * PARAMS / 8, rel=0.01)


def test_the_update_runs_at_the_hosts_rate():
    slow, fast = (
        run(node(host_update_gparams_per_s=rate), zero=2, offload_optimizer=True) for rate in (1, 2)
    )
    assert slow.step_time_s - fast.step_time_s == pytest.approx(PARAMS / 8 / 2e9, rel=0.01)


def test_offloaded_weights_cross_a_slow_link_twice_a_micro_batch():
    system = {"gpu": "h100-sxm", "num_devices": 1, "host_gbytes_per_s": 1}
    result = run(system, lora_rank=8, global_batch=1, offload_params=True)
    floor_s = 2 * (2 * (PARAMS - 128256 * 4096)) / 1e9
    assert floor_s < result.step_time_s < 1.35 * floor_s


def test_the_verdict_covers_the_host():
    result = run(node(host_memory_gib=8), zero=3, offload_optimizer=True)
    assert result.peak_memory_bytes < result.capacity_bytes
    assert (result.fits, result.verdict) == (False, "does not fit")
    assert "host memory" in result.warnings[0]


@pytest.mark.parametrize("key", ["offload_optimizer", "offload_params", "offload_activations"])
def test_offload_trades_time_for_memory_and_sweeps_as_it_simulates(key):
    plain, moved = run(zero=3), run(zero=3, **{key: True})
    assert moved.peak_memory_bytes < plain.peak_memory_bytes
    assert sum(moved.breakdown_s.values()) == pytest.approx(moved.step_time_s)
    over = {"system.host_gbytes_per_s": [1, 8, 64]}
    times = pm.sweep("llama3-8b", "h100-8", JOB | {"zero": 3, key: True}, over).step_time_s
    assert times.is_monotonic_decreasing
    assert times.iloc[-1] == pytest.approx(moved.step_time_s)


def test_recomputing_some_layers_lies_between_none_and_all():
    keys = {"framework": "megatron", "zero": 1}
    none, full = (run(recompute=policy, **keys) for policy in ("none", "full"))
    quarter = run(recompute_layers=8, **keys)
    added_s = quarter.step_time_s - none.step_time_s
    assert added_s == pytest.approx((full.step_time_s - none.step_time_s) / 4, rel=0.1)
    assert full.peak_memory_bytes < quarter.peak_memory_bytes < none.peak_memory_bytes


@pytest.mark.parametrize("framework", ["hf", "fsdp"])
def test_the_foreach_update_passes_over_the_state_once_for_each_kernel(framework):
    def passes(year):
        task = {"type": "finetune", "framework": framework, "year": year, "global_batch": 1}
        result = pm.simulate("llama3.2-1b", "h100-sxm", task | {"seq_len": 256})
        moved = result.operations.query("name == 'optimizer'")["bytes"].sum()
        return moved / (4 * result.params)

    # Clipping takes 3; then the fused kernel 7, or the eight foreach kernels 20.
    assert (passes(2025), passes(2024)) == pytest.approx((10, 23), rel=0.01)
