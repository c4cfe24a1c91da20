"""No public figure passes the datasheet, for any kind of task and under any calibration."""

import random

import pytest

import perfmodel as pm
from perfmodel.constants import priors
from perfmodel.extend import CostModel, MeasuredGemms

# The quickest that a file may make each constant.
QUICKEST = {
    name: prior.high if "efficiency" in name else prior.low
    for name, prior in priors().items()
    if prior.set not in ("memory", "ranges", "failures") and not name.endswith("_gib")
}
SPLIT = {"tp": (1, 2), "pp": (1, 2), "zero": (0, 1, 3), "seq_len": (512, 8192)}
SERVED = {"tp": (1, 4), "input_len": (64, 4096), "batch": (1, 64), "mode": ("static", "decode")}
JOBS = {
    "dense": ("llama3-8b", {"type": ("pretrain",), **SPLIT}),
    "experts": ("mixtral-8x7b", {"ep": (2, 8), "ep_overlap": (True, False), "zero": (1, 3)}),
    "tuning": ("llama3-8b", {"type": ("finetune",), "lora_rank": (8,), "zero": (0, 3)}),
    "vision": ("vit-l16", {"type": ("pretrain", "inference")}),
    "recommender": ("dlrm_a", {"type": ("pretrain", "inference"), "zero": (0, 3)}),
    "serving": ("llama3-8b", {"type": ("inference",), **SERVED}),
    "serving experts": ("mixtral-8x7b", {"type": ("inference",), **SERVED}),
}


def draw(kind, seed):
    """A job on one GPU to a node, so that all traffic crosses a NIC."""
    rng, (model, choices) = random.Random(seed), JOBS[kind]
    system = {"gpu": rng.choice(("a100-sxm-80gb", "h100-sxm", "b200")), "num_devices": 8}
    system |= {"gpus_per_node": 1, "nic_gbps_per_gpu": rng.choice((10, 100, 800))}
    task = {key: rng.choice(values) for key, values in choices.items()}
    if "input_len" not in task:
        task["global_batch"] = rng.choice((8, 32)) * (512 if kind == "recommender" else 1)
    return model, system, task


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", JOBS)
def test_no_kernel_link_or_step_beats_the_datasheet(kind, seed):
    model, system, task = draw(kind, seed)
    calibration = QUICKEST if seed % 2 else None
    result = pm.simulate(model, system, task, cost_model="calibrated", calibration=calibration)
    gpu, slack = pm.load_system(system).gpu, 1 + 1e-9
    kernels = result.operations.query(
        "category in ('gemm', 'attention', 'elementwise', 'optimizer', 'embedding')"
    )
    assert (kernels["bytes"] / kernels["each_s"]).max() <= gpu.hbm_gbytes_per_s * 1e9 * slack
    assert (kernels["flops"] / kernels["each_s"]).max() <= gpu.bf16_tflops * 1e12 * slack
    nic_bytes_per_s = system["nic_gbps_per_gpu"] * 1e9 / 8 * slack
    for domain in result.domains.values():
        assert domain.bytes / domain.time_s <= nic_bytes_per_s
    if "pp" not in result.domains:  # else the bytes are one stage's, and not the mean's
        sent_bytes = sum(domain.bytes for domain in result.domains.values())
        assert sent_bytes / result.step_time_s <= nic_bytes_per_s
    assert result.mfu < 1


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("kind", "switch"),
    [
        ("dense", "dp_overlap"),
        ("dense", "tp_overlap"),
        ("experts", "dp_overlap"),
        ("experts", "ep_overlap"),
    ],
)
def test_overlap_is_never_slower_than_none(kind, switch, seed):
    model, system, task = draw(kind, seed)
    task |= {"tp": 2, "sequence_parallel": True}
    on, off = (pm.simulate(model, system, task | {switch: x}).step_time_s for x in (True, False))
    assert on <= off * (1 + 1e-9)


def test_a_measured_step_that_beats_the_datasheet_is_refused(tmp_path):
    """An 8B model's 8 x 8,192 tokens are 3 PFLOPs, which eight H100s cannot do in 0.3 s."""
    path = tmp_path / "runs.csv"
    path.write_text(
        "model,gpu,num_gpus,seq_len,global_batch,zero,step_time_s\n"
        "llama3-8b,h100-sxm,8,8192,8,1,0.3\n"
    )
    with pytest.raises(pm.ConfigError, match=r"datasheet's peak.*whole optimizer step"):
        pm.calibrate(path)


def gemm_times(time_us, gpu="h100-sxm"):
    """Those of Llama 3 8B's forward pass on 4,096 tokens, given a timing of its head's shape."""
    head = {"gpu": gpu, "dtype": "bf16", "m": 4096, "n": 128256, "k": 4096, "time_us": time_us}
    job = "llama3-8b", "h100-sxm", {"global_batch": 1, "seq_len": 4096}
    result = pm.simulate(*job, cost_model=CostModel(kernels=MeasuredGemms([head])))
    return result.operations.query("category == 'gemm' and `pass` == 'forward'")


def test_a_measured_gemm_precedes_the_curve_for_its_shape_and_gpu_alone():
    slow, slower, elsewhere = gemm_times(1e4), gemm_times(2e4), gemm_times(1e4, "b200")
    assert list(slow["source"]).count("measured") == 1
    assert sorted(set((slower["each_s"] / slow["each_s"]).round(9))) == [1, 2]
    assert set(elsewhere["source"]) == {"curve"}


def test_a_measured_gemm_stops_at_the_peak():
    head = gemm_times(1.0).query("source == 'measured'").iloc[0]
    peak_flops = pm.load_system("h100-sxm").gpu.bf16_tflops * 1e12
    assert head["each_s"] == pytest.approx(2 * 4096 * 128256 * 4096 / peak_flops)
